//! `fullDocument: "updateLookup"`. The server looks only in the event's own period, from which the document may have
//! moved, and does not know that it may have expired.

use crate::{
    catalog::Level,
    exec::{
        Call, Result,
        cursor::{Merge, Stream},
        unsupported,
    },
    model::Namespace,
    plan::{Routing, pipeline::Window, read::Query},
    value::{Doc, DocBuf, Value, filter::by_id},
};

/// Gives each queued update event the document as it is now.
pub async fn run(call: &mut Call<'_>, stream: &mut Stream) -> Result<()> {
    while let Some(event) = stream.before_lookup.front_mut() {
        if stream.plan.looks_up(event.as_doc())
            && let Some(corrected) = look_up(call, event.as_doc()).await?
        {
            *event = corrected;
        }
        stream.before_stages.extend(stream.before_lookup.pop_front());
    }
    Ok(())
}

/// None if the server's own lookup stands.
async fn look_up(call: &mut Call<'_>, event: Doc<'_>) -> Result<Option<DocBuf>> {
    let ns = event.doc("ns").unwrap_or(Doc::EMPTY);
    let namespace = Namespace::new(ns.str("db").unwrap_or_default(), ns.str("coll").unwrap_or_default());
    let layout = call.proxy.catalog.snapshot().rolling(&namespace).cloned();
    let Some((layout, found)) = layout.zip(event.get("fullDocument")) else { return Ok(None) };
    let routing = Routing::at(layout, call.proxy.catalog.upstream.moment());
    if found.as_doc().is_some_and(|doc| routing.is_live(routing.layout.open(), doc)) {
        return Ok(None);
    }
    let filter = by_id(event.doc("documentKey").and_then(|key| key.get("_id")));
    let query = Query { window: Window { skip: 0, limit: Some(1) }, ..Query::new(filter.as_doc(), DocBuf::new()) };
    call.exchange.namespace = Some(namespace);
    let scope = call.scope(Level::Write).await?;
    let plan = query.find(&scope.routing, call.context(), false).map_err(unsupported)?;
    let found = Merge::new(&scope.routing, plan).first(&mut call.exchange).await?;
    Ok(Some(event.set("fullDocument", found.as_ref().map_or(Value::NULL, |(_, doc)| doc.as_doc().into()))))
}
