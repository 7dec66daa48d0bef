//! Has the server run the client's stages on logical events, so that they see logical names and looked-up documents.

use crate::{
    array, doc,
    exec::{
        Call, Result,
        cursor::{Stream, drain, stages_for},
    },
    model::{Namespace, collation_or_simple},
    plan::{pipeline, stream::StreamPlan},
    value::{ArrayBuf, Doc, DocBuf},
    wire::{Code, MAX_DOCUMENT},
};

/// Makes ready what the client's stages give for the events that wait for them.
pub async fn run(call: &mut Call<'_>, stream: &mut Stream) -> Result<()> {
    if stream.plan.client_stages.is_empty() {
        stream.ready.append(&mut stream.before_stages);
    }
    while let Some(first) = stream.before_stages.front() {
        let (mut events, mut later) = (array![first], stream.before_stages.iter().skip(1).peekable());
        while let Some(next) = later.next_if(|next| events.size() + next.size() < MAX_DOCUMENT / 2) {
            events.push(next);
        }
        let results = run_on(call, &stream.plan, &events).await?;
        stream.before_stages.drain(..events.len());
        stream.ready.extend(results);
    }
    Ok(())
}

async fn run_on(call: &mut Call<'_>, plan: &StreamPlan, events: &ArrayBuf) -> Result<Vec<DocBuf>> {
    // A collection that does not exist reads as empty, and needs the same rights as the stream.
    let (ns, own_db) =
        (events.as_doc().docs().next().and_then(|first| first.doc("ns")).unwrap_or(Doc::EMPTY), call.request().db);
    let collection = ns.str("coll").filter(|_| !call.exchange.can().has_facets()).unwrap_or("mongoroll_events");
    call.exchange.namespace =
        Some(Namespace::new(ns.str("db").filter(|_| own_db == "admin").unwrap_or(own_db), collection));
    let mut stages = stages_for(&call.exchange, events);
    stages.extend(plan.client_stages.as_doc().values());
    let arguments = plan.arguments.as_doc();
    let options = doc! { "collation": collation_or_simple(arguments.doc("collation")), "let": arguments.get("let") };
    let command = pipeline::command(collection, &stages, i32::MAX as usize).and(options.as_doc());
    let results = drain(&mut call.exchange, command).await?;

    let mut tokens = events.as_doc().docs().filter_map(|event| event.doc("_id"));
    if !results.iter().all(|row| tokens.any(|token| Some(token) == row.as_doc().doc("_id"))) {
        let cause =
            "Encountered an event whose _id field, which contains the resume token, was modified by the pipeline";
        return Err(Code::ChangeStreamFatalError.refuse(cause).labelled("NonResumableChangeStreamError").into());
    }
    Ok(results)
}
