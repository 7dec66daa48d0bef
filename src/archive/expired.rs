//! Where a collection's expired documents wait in the database.

use anyhow::Result;

use crate::{
    array, doc,
    model::{Contents, Layout},
    plan::Routing,
    upstream::Upstream,
    value::{Doc, DocBuf},
};

/// A collection, and which of its documents have expired.
pub struct Expired<'a> {
    layout: &'a Layout,
    pub name: &'a str,
    pub contents: Contents,
}

impl<'a> Expired<'a> {
    /// Documents are set aside from the periods, so that collection comes last.
    pub fn all(routing: &'a Routing) -> impl Iterator<Item = Self> {
        let layout = &*routing.layout;
        let retired = layout.retired.iter().filter_map(|retired| Some((&retired.name, retired.contents.clone()?)));
        let periods = layout
            .periods
            .iter()
            .filter_map(|period| Some((&period.name, Contents::Matching(routing.expired(period)?))));
        let aside = layout.aside.iter().map(|aside| (&aside.name, Contents::SetAside));
        retired.chain(periods).chain(aside).map(move |(name, contents)| Expired { layout, name, contents })
    }

    /// How many of its expired documents match `filter`, up to `most`.
    pub async fn count(&self, upstream: &Upstream, filter: Doc<'_>, most: Option<usize>) -> Result<u64> {
        let first = match self.contents {
            Contents::SetAside => doc! { "$replaceRoot": doc! { "newRoot": format!("${}", Contents::SET_ASIDE) } },
            _ => doc! { "$match": self.contents.filter() },
        };
        let limit = most.map(|most| doc! { "$limit": most });
        count_rows(upstream, self.layout, self.name, [first, doc! { "$match": filter }].into_iter().chain(limit)).await
    }
}

/// How many rows `stages` give on one of the collections of `layout`.
pub async fn count_rows(
    upstream: &Upstream,
    layout: &Layout,
    name: &str,
    stages: impl IntoIterator<Item = DocBuf>,
) -> Result<u64> {
    let stages = array![].and(stages).with(doc! { "$count": "n" });
    let count = doc! { "aggregate": name, "pipeline": stages, "cursor": doc! {} };
    let rows = upstream.rows(layout.namespace.db(), count.with("collation", layout.template.collation())).await?;
    Ok(rows.first().and_then(|row| row.as_doc().int("n")).unwrap_or(0).unsigned_abs())
}
