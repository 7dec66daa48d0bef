//! The `_id`s of a statement's matches, a page at a time, so that memory stays bounded.

use std::collections::HashSet;

use super::{
    attempt::{Attempt, Step},
    find,
    stop::{Attempted, Stop},
};
use crate::{
    array, doc,
    plan::{Statement, pipeline::Window, read::Query},
    value::{Doc, DocBuf, ValueBuf, filter::both},
};

/// The most `_id`s held at once. They are fewer if they do not fit in one reply.
const PAGE: usize = 25_000;

#[derive(Default)]
pub struct Page {
    pub ids: Vec<ValueBuf>,
    pub rest: Option<Rest>,
}

/// The matches that are left, by their `_id`s. No update changes those, so no document is met twice or missed.
pub struct Rest {
    filter: DocBuf,
    /// The statement's collation, hint and `let`.
    arguments: DocBuf,
    /// The last page, if any. Under a collation `_id`s can tie, so the next page starts at its last one.
    previous: Vec<ValueBuf>,
    /// The greatest at the start. Later inserts must not keep the statement running for ever.
    last: ValueBuf,
}

impl Page {
    /// All matches in the order in which they are stored, if they fit one page; else the first page by `_id`.
    pub async fn first(attempt: &mut Attempt<'_, '_>, statement: &Statement<'_>) -> Attempted<Self> {
        let Query { filter, arguments, .. } = statement.query();
        let (ids, is_all) = matching_ids(attempt, filter, arguments.clone(), PAGE).await?;
        if is_all {
            return Ok(Page { ids, rest: None });
        }
        let (mut greatest, _) =
            matching_ids(attempt, filter, arguments.clone().with("sort", doc! { "_id": -1 }), 1).await?;
        let Some(last) = greatest.pop() else { return Ok(Page::default()) };
        Rest { filter: filter.to_buf(), arguments, previous: Vec::new(), last }.attempt(attempt).await
    }
}

impl Step for Rest {
    type Output = Page;

    async fn attempt(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<Page> {
        // Unlike a query operator, an expression compares values of different types.
        let bound = |operator: &str, id: &ValueBuf| doc! { "$expr": doc! { operator: array!["$_id", doc! { "$literal": id }] } };
        let range =
            doc! { "$and": array![self.previous.last().map(|id| bound("$gte", id)), bound("$lte", &self.last)] };
        let (filter, sorted) =
            (both(self.filter.as_doc(), Some(range.as_doc())), self.arguments.clone().with("sort", doc! { "_id": 1 }));
        let (found, is_all) = matching_ids(attempt, filter.as_doc(), sorted, PAGE).await?;
        let done: HashSet<_> = self.previous.iter().map(bytes_of).collect();
        let ids: Vec<_> = found.iter().filter(|id| !done.contains(&bytes_of(id))).cloned().collect();
        if ids.is_empty() && !is_all {
            return Err(Stop::unsupported(
                "a write to more `_id`s than fit one reply and are equal under its collation; narrow the filter",
            ));
        }
        let (filter, arguments, last) = (self.filter.clone(), self.arguments.clone(), self.last.clone());
        Ok(Page { ids, rest: (!is_all).then_some(Rest { filter, arguments, previous: found, last }) })
    }
}

fn bytes_of(id: &ValueBuf) -> (u8, &[u8]) {
    (id.as_value().tag as u8, id.as_value().bytes)
}

/// The `_id`s of up to `limit` live matches, and whether it is known that there are no more.
pub async fn matching_ids(
    attempt: &mut Attempt<'_, '_>,
    filter: Doc<'_>,
    arguments: DocBuf,
    limit: usize,
) -> Attempted<(Vec<ValueBuf>, bool)> {
    let (only_id, window) = (doc! { "_id": 1 }, Window { skip: 0, limit: Some(limit as i64) });
    let (rows, is_all) =
        find::first_batch(attempt, &Query { filter, projection: only_id.as_doc(), window, arguments }).await?;
    let mut seen = HashSet::new();
    let ids = rows.as_doc().docs().filter(|row| seen.insert(row.bytes())).map(|row| ValueBuf::new(row.get("_id")));
    Ok((ids.collect(), is_all && rows.len() < limit))
}
