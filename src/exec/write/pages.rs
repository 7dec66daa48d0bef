//! The `_id`s of a statement's matches, a page at a time, so that memory stays bounded.

use std::collections::HashSet;

use super::{Attempt, Attempted, Stop, WriteStep};
use crate::{
    array, doc,
    exec::cursor::{Merge, Rows},
    plan::{Statement, pipeline::Window, read::Query},
    value::{Doc, DocBuf, ValueBuf, filter::both},
};

/// The most `_id`s held at once. They are fewer if they do not fit in one reply.
const PAGE: usize = 25_000;

/// Each attempt turns to the next page by `_id`. No update changes those, so no document is met twice or missed.
pub struct Page {
    pub ids: Vec<ValueBuf>,
    pub is_last: bool,
    /// It ends at the greatest `_id` at the start, so that later inserts cannot keep the statement running for ever.
    filter: DocBuf,
    arguments: DocBuf,
    /// The last page, if any. Under a collation `_id`s can tie, so the next page starts at its last one.
    previous: Vec<ValueBuf>,
}

/// `filter` with a bound on `_id`. Unlike a query operator, an expression compares values of different types.
fn bounded(filter: Doc, operator: &str, id: Option<&ValueBuf>) -> DocBuf {
    let bound = id.map(|id| doc! { "$expr": doc! { operator: array!["$_id", doc! { "$literal": id }] } });
    both(filter, bound.as_ref().map(DocBuf::as_doc))
}

impl Page {
    /// The only page of matches that are known already.
    pub fn of(ids: Vec<ValueBuf>) -> Self {
        Page { ids, is_last: true, filter: DocBuf::new(), arguments: DocBuf::new(), previous: Vec::new() }
    }

    /// All matches in the order in which they are stored, if they fit one page; else the first page by `_id`.
    pub async fn first(attempt: &mut Attempt<'_, '_>, statement: &Statement<'_>) -> Attempted<Self> {
        let Query { filter, arguments, .. } = statement.query();
        let (ids, is_last) = matching_ids(attempt, Query::new(filter, arguments.clone()), PAGE).await?;
        let by_id = |direction: i32| arguments.clone().with("sort", doc! { "_id": direction });
        let mut page = Page { ids, is_last, filter: DocBuf::new(), arguments: by_id(1), previous: Vec::new() };
        if !is_last {
            let (greatest, _) = matching_ids(attempt, Query::new(filter, by_id(-1)), 1).await?;
            page.filter = bounded(filter, "$lte", greatest.first());
            page.attempt(attempt).await?;
        }
        Ok(page)
    }
}

impl WriteStep for Page {
    type Output = ();

    async fn attempt(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<()> {
        let filter = bounded(self.filter.as_doc(), "$gte", self.previous.last());
        let (found, is_all) = matching_ids(attempt, Query::new(filter.as_doc(), self.arguments.clone()), PAGE).await?;
        let done: HashSet<_> = self.previous.iter().map(bytes_of).collect();
        self.ids = found.iter().filter(|id| !done.contains(&bytes_of(id))).cloned().collect();
        (self.previous, self.is_last) = (found, is_all);
        let cause = "a write to more `_id`s than fit one reply and are equal under its collation; narrow the filter";
        if self.ids.is_empty() && !is_all { Err(Stop::unsupported(cause)) } else { Ok(()) }
    }
}

fn bytes_of(id: &ValueBuf) -> (u8, &[u8]) {
    (id.as_value().tag as u8, id.as_value().bytes)
}

/// The `_id`s of as many live matches as `limit` and one reply allow, and whether it is known that there are no more.
pub async fn matching_ids(
    attempt: &mut Attempt<'_, '_>,
    query: Query<'_>,
    limit: usize,
) -> Attempted<(Vec<ValueBuf>, bool)> {
    let (routing, context, only_id) = (attempt.cx.routing, attempt.call.context(), doc! { "_id": 1 });
    let query = Query { projection: only_id.as_doc(), window: Window { skip: 0, limit: Some(limit as i64) }, ..query };
    let plan = match query.arguments.as_doc().has("sort") {
        true => query.find(routing, context, false).map_err(Stop::unsupported)?,
        false => query.find_in(routing, context, &routing.candidates(&query.selector(routing))),
    };
    let mut rows = Rows::Merged(Box::new(Merge::new(routing, plan)));
    let batch = rows.batch(&mut attempt.call.exchange, usize::MAX).await.map_err(Stop::of_read)?;
    let (is_all, mut seen) = (rows.is_done() && batch.len() < limit, HashSet::new());
    rows.close(&mut attempt.call.exchange).await?;
    // A document that moves meanwhile can be met twice.
    let ids = batch.as_doc().docs().filter(|row| seen.insert(row.bytes())).map(|row| ValueBuf::new(row.get("_id")));
    Ok((ids.collect(), is_all))
}
