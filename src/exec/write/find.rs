//! The reads that a write makes.

use super::{Attempt, Attempted, Stop};
use crate::{
    array, doc,
    exec::cursor::{Merge, drain, on_rows},
    model::{Period, collation_or_simple},
    plan::Statement,
    value::{Doc, DocBuf, Value, filter::by_id},
};

/// Every row of the cursor that `command` opens, for results known to be small.
pub async fn rows(attempt: &mut Attempt<'_, '_>, command: DocBuf) -> Attempted<Vec<DocBuf>> {
    drain(&mut attempt.call.exchange, command).await.map_err(Stop::of_read)
}

/// The document of `period` that has this `_id`, live or not.
pub async fn by_own_id(attempt: &mut Attempt<'_, '_>, period: &Period, id: Value<'_>) -> Attempted<Option<DocBuf>> {
    Ok(rows(attempt, doc! { "find": &period.name, "filter": by_id(Some(id)), "limit": 1 }).await?.pop())
}

type Found<'w> = Option<(&'w Period, DocBuf)>;

/// The statement's first match in any period, and that period. `recent` says that matches gather in the open period.
pub async fn first<'w>(attempt: &mut Attempt<'w, '_>, statement: &Statement<'_>, recent: bool) -> Attempted<Found<'w>> {
    let plan = statement.query().find(attempt.cx.routing, attempt.call.context(), recent).map_err(Stop::unsupported)?;
    let found = Merge::new(attempt.cx.routing, plan).first(&mut attempt.call.exchange).await.map_err(Stop::of_read)?;
    Ok(found.map(|(at, doc)| (&attempt.cx.layout().periods[at], doc)))
}

pub async fn first_in(attempt: &mut Attempt<'_, '_>, of: &Statement<'_>, period: &Period) -> Attempted<Option<DocBuf>> {
    let merge =
        Merge::new(attempt.cx.routing, of.query().find_in(attempt.cx.routing, attempt.call.context(), &[period]));
    Ok(merge.first(&mut attempt.call.exchange).await.map_err(Stop::of_read)?.map(|(_, doc)| doc))
}

/// What the server makes of `doc` with `stages`.
pub async fn evaluate(
    attempt: &mut Attempt<'_, '_>,
    doc: Doc<'_>,
    stages: Doc<'_>,
    options: DocBuf,
) -> Attempted<Option<DocBuf>> {
    let (exchange, layout) = (&mut attempt.call.exchange, attempt.cx.layout());
    let (collection, stages) = on_rows(exchange, layout, &array![doc], stages).await.map_err(Stop::of_read)?;
    let command = doc! { "aggregate": collection, "pipeline": stages, "cursor": doc! {} };
    Ok(rows(attempt, command.and(options.as_doc())).await?.pop())
}

/// Whether `doc` matches `filter`, if there is one.
pub async fn satisfies(
    attempt: &mut Attempt<'_, '_>,
    doc: Doc<'_>,
    filter: Option<Doc<'_>>,
    collation: Option<Doc<'_>>,
) -> Attempted<bool> {
    let Some(filter) = filter else { return Ok(true) };
    let stages = array![doc! { "$match": filter }, doc! { "$count": "n" }];
    Ok(evaluate(attempt, doc, stages.as_doc(), doc! { "collation": collation_or_simple(collation) }).await?.is_some())
}
