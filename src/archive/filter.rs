//! Having the server evaluate a filter on documents that it no longer stores.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;

use crate::{
    array, doc,
    model::Namespace,
    upstream::Upstream,
    value::{ArrayBuf, Doc, DocBuf},
};

/// The most bytes of documents in one command. A larger document goes alone.
const BATCH_BYTES: usize = 4 << 20;

/// The documents travel as a literal in a pipeline, so nothing is written to the database or its oplog.
pub struct Filter<'a> {
    pub upstream: &'a Upstream,
    pub query: Doc<'a>,
    /// Any collection that has a document. The pipeline starts from it, since not every server has `$documents`.
    pub source: Namespace,
}

impl Filter<'_> {
    /// Fails if the server refuses the filter. This works before `source` exists.
    pub async fn check(&self) -> Result<()> {
        let command = self.command(&[], None);
        self.upstream.rows(self.source.db(), command).await.map(drop).context("the database refuses the filter")
    }

    /// Whether each of `docs` matches.
    pub async fn matches(&self, docs: &[Doc<'_>], collation: Option<Doc<'_>>) -> Result<Vec<bool>> {
        let mut bytes = 0;
        let fit_together = |doc: &Doc, next: &Doc| {
            bytes += doc.bytes().len();
            let fits = bytes + next.bytes().len() <= BATCH_BYTES;
            bytes = if fits { bytes } else { 0 };
            fits
        };
        let mut verdicts = Vec::with_capacity(docs.len());
        for batch in docs.chunk_by(fit_together) {
            let rows = self.upstream.stream(self.source.db(), self.command(batch, collation)).await?;
            let rows: Vec<DocBuf> = rows.try_collect().await.context("the database cannot evaluate the filter")?;
            // A match is known by its bytes: an `_id` can recur, and a filter could see a field that was added.
            let matching: HashSet<_> = rows.iter().map(|row| row.as_doc().bytes()).collect();
            let before = verdicts.len();
            verdicts.extend(batch.iter().map(|doc| matching.contains(doc.bytes())));
            let recognised = verdicts[before..].iter().filter(|is_match| **is_match).count();
            ensure!(recognised == rows.len(), "the database has changed a document while it evaluated the filter");
        }
        Ok(verdicts)
    }

    fn command(&self, docs: &[Doc], collation: Option<Doc>) -> DocBuf {
        let stages = array![
            doc! { "$limit": 1 },
            doc! { "$project": doc! { "_id": 0, "row": doc! { "$literal": docs.iter().collect::<ArrayBuf>() } } },
            doc! { "$unwind": "$row" },
            doc! { "$replaceRoot": doc! { "newRoot": "$row" } },
            doc! { "$match": self.query },
        ];
        doc! { "aggregate": self.source.collection(), "pipeline": stages, "cursor": doc! {}, "collation": collation }
    }
}
