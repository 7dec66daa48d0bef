//! Gives update events their documents as they are now, for `fullDocument: "updateLookup"`. The server looks only in the
//! event's own period, from which the document may have moved, and does not know that it may have expired.

use super::{
    Call, Result,
    cursor::{Merge, Rows},
    unsupported,
};
use crate::{
    catalog::Level,
    model::Namespace,
    plan::{Routing, read::Query, stream::StreamPlan},
    value::{Doc, DocBuf, Value, compare, filter::among_ids},
};

/// The most documents that one read looks up.
const AT_ONCE: usize = 1000;

/// Completes the first of `events`, as many as one read can, and says how many those are.
pub async fn look_up(call: &mut Call<'_>, plan: &StreamPlan, events: &mut [DocBuf]) -> Result<usize> {
    let lacks = |(at, event): (usize, &DocBuf)| Some((at, lacks_document(call, plan, event.as_doc())?));
    let mut lacking = events.iter().enumerate().filter_map(lacks).peekable();
    let Some((_, namespace)) = lacking.peek().cloned() else { return Ok(events.len()) };
    let mut places: Vec<_> = lacking.take_while(|(_, own)| *own == namespace).map(|(at, _)| at).take(AT_ONCE).collect();
    call.exchange.namespace = Some(namespace);
    let scope = call.scope(Level::Write).await?;
    // Under a collation only the server can tell which document has which `_id`.
    places.truncate(if scope.routing.layout.template.collation().is_some() { 1 } else { AT_ONCE });
    let found = loop {
        let filter = among_ids(places.iter().map(|at| id_in(events[*at].as_doc())));
        let query = Query::new(filter.as_doc(), DocBuf::new());
        let plan = query.find(&scope.routing, call.context(), false).map_err(unsupported)?;
        let mut rows = Rows::Merged(Box::new(Merge::new(&scope.routing, plan)));
        let (batch, is_whole) = (rows.batch(&mut call.exchange, usize::MAX).await, rows.is_done());
        rows.close(&mut call.exchange).await?;
        // Only a result that fits one batch is sure to have the documents that are moving.
        match batch? {
            batch if is_whole || places.len() == 1 => break batch,
            batch => places.truncate((batch.len() / 2).clamp(1, places.len() - 1)),
        }
    };
    let mut found: Vec<_> = found.as_doc().docs().map(|doc| (doc.get("_id").unwrap_or(Value::NULL), doc)).collect();
    found.sort_by(|(a, _), (b, _)| compare(*a, *b));
    for at in &places {
        let (event, is_alone) = (events[*at].as_doc(), places.len() == 1);
        let place = if is_alone { Ok(0) } else { found.binary_search_by(|(id, _)| compare(*id, id_in(event))) };
        let document = place.ok().and_then(|place| found.get(place));
        events[*at] = event.set("fullDocument", document.map_or(Value::NULL, |(_, doc)| (*doc).into()));
    }
    Ok(places.last().map_or(events.len(), |last| last + 1))
}

fn id_in(event: Doc<'_>) -> Value<'_> {
    event.doc("documentKey").and_then(|key| key.get("_id")).unwrap_or(Value::NULL)
}

/// The rolling collection of an event for which the server has found no live document.
fn lacks_document(call: &Call, plan: &StreamPlan, event: Doc) -> Option<Namespace> {
    let (ns, found) = (event.doc("ns").filter(|_| plan.looks_up(event))?, event.get("fullDocument")?);
    let namespace = Namespace::new(ns.str("db")?, ns.str("coll")?);
    let layout = call.proxy.catalog.snapshot().rolling(&namespace)?.clone();
    let routing = Routing::at(layout, call.proxy.catalog.upstream.moment());
    (!found.as_doc().is_some_and(|doc| routing.is_live(routing.layout.open(), doc))).then_some(namespace)
}
