//! Finding and sampling a database's TTL collections.

use anyhow::Result;

use super::verdict::Candidate;
use crate::{
    admin::status::Size,
    array,
    catalog::Snapshot,
    doc,
    model::{Namespace, Template},
    upstream::Upstream,
    value::{Doc, DocBuf, Millis, TimeFormat, path},
};

/// How many documents are sampled: enough for a rate to within a few percent, and few enough to need no scan.
const SAMPLE: usize = 1000;

pub async fn ttl_collections(upstream: &Upstream, catalog: &Snapshot, db: &str) -> Result<Vec<Candidate>> {
    let mut found = Vec::new();
    for entry in upstream.rows(db, doc! { "listCollections": 1 }).await? {
        let (entry, name) = (entry.as_doc(), entry.as_doc().str("name").unwrap_or_default());
        let namespace = Namespace::new(db, name);
        let options = entry.doc("options").unwrap_or(Doc::EMPTY).to_buf();
        let is_hidden = namespace.is_internal() || catalog.owner_of(&namespace).is_some();
        if is_hidden || !Template::new(options, Vec::new()).can_roll() {
            continue;
        }
        // The TTL index of a rolling collection may be disabled, and its base says nothing of its size.
        let rolling = catalog.rolling(&namespace);
        let indexes = match rolling {
            Some(layout) => layout.template.indexes().map(Doc::to_buf).collect(),
            None => upstream.rows(db, doc! { "listIndexes": name }).await?,
        };
        let ttls: Vec<_> = indexes.iter().map(DocBuf::as_doc).filter_map(ttl_of).collect();
        let Some(&(is_partial, seconds, field)) = ttls.iter().min() else { continue };
        let obstacle = [
            (rolling.is_some(), "it rolls already"),
            (is_partial, "its TTL index is partial"),
            (ttls.len() > 1, "a second TTL index would go on deleting"),
            (name.contains('*') || name.trim() != name, "no rule can name it"),
            (path::has_position(field), "its TTL index is on a position in an array"),
        ];
        let (size, times) = match rolling {
            Some(_) => (None, Vec::new()),
            None => (Some(Size::measure(upstream, db, name).await?), sample(upstream, &namespace, field).await?),
        };
        let obstacle = obstacle.into_iter().find_map(|(applies, cause)| applies.then_some(cause));
        found.push(Candidate { namespace, field: field.to_owned(), seconds, size, times, obstacle });
    }
    Ok(found)
}

/// Whether a TTL index is partial, its seconds and its field. A rule follows the index for which this sorts first.
fn ttl_of(index: Doc<'_>) -> Option<(bool, i64, &str)> {
    let field = str::from_utf8(index.doc("key")?.first()?.0).ok()?;
    let seconds = index.int("expireAfterSeconds")?.clamp(0, i32::MAX.into());
    Some((index.has("partialFilterExpression"), seconds, field))
}

/// The times by which some documents, picked at random, expire.
async fn sample(upstream: &Upstream, namespace: &Namespace, field: &str) -> Result<Vec<Option<Millis>>> {
    let pipeline = array![
        doc! { "$sample": doc! { "size": SAMPLE } },
        doc! { "$project": doc! { "_id": 0, "time": format!("${field}") } },
    ];
    let command = doc! { "aggregate": namespace.collection(), "pipeline": pipeline, "cursor": doc! {} };
    let earliest = |row: &DocBuf| {
        let mut times = Vec::new();
        path::visit(row.as_doc(), b"time", &mut |value| times.extend(TimeFormat::Date.read(value)));
        times.into_iter().min()
    };
    Ok(upstream.rows(namespace.db(), command).await?.iter().map(earliest).collect())
}
