//! Runs a change stream: reads the server's events, and makes them ready for the client.

use std::time::{Duration, Instant};

use super::{
    Call, Result,
    cursor::{BackendCursor, Received, Stream, cursor_id_in, drain, is_repeatable, stages_for},
    lookup::look_up,
};
use crate::{
    array,
    catalog::Level,
    doc,
    model::{Namespace, Watched, collation_or_simple},
    plan::{
        expansion::Deletes,
        pipeline,
        stream::{self, Delivery, StreamPlan, start_of, within_batch},
    },
    upstream::{Fault, Role},
    value::{ArrayBuf, Doc, DocBuf, Value},
    wire::{Code, MAX_DOCUMENT, Reply},
};

/// The stage that picks the events of `namespace`, by its layout or else by the rule that it will get.
pub async fn narrowing(call: &Call<'_>, namespace: &Namespace) -> Option<DocBuf> {
    let (catalog, rule) = (&call.proxy.catalog, || call.proxy.roller.rules.rule_for(namespace));
    Some(match catalog.snapshot().entry(namespace.as_str()) {
        Some(layout) => stream::narrowing(layout),
        None => stream::narrowing(&catalog.new_layout(namespace, &rule()?, Default::default()).await),
    })
}

/// Opens a stream where the client's `$changeStream` options say.
pub async fn open(
    call: &mut Call<'_>,
    watched: Watched,
    plan: StreamPlan,
    options: Doc<'_>,
    size: usize,
) -> Result<Stream> {
    let (start, invalidate) = start_of(options)?;
    // A stream that has only its `invalidate` left is opened too, so that the server authorises it.
    let reply = call.exchange.run(Role::Read, plan.command(start, size)).await?;
    let cursor = BackendCursor { id: cursor_id_in(&reply), collection: "$cmd.aggregate".into() };
    let mut stream = Stream { plan, watched, cursor, within_batch: within_batch(options), ..Stream::default() };
    let opened = async {
        // Only now has the database authorised the user.
        call.in_time(tokio::spawn(start_delete_events(call, &stream.watched))).await?.ok();
        match invalidate {
            Some(last) => end(call, &mut stream, &[last]).await?,
            None => drop(queue_events(call, &mut stream, &reply).await?),
        }
        catch_up(call, &mut stream).await
    };
    match opened.await {
        Err(Fault::Refused(refusal)) => stream.cursor.kill(&mut call.exchange).await.and(Err(refusal.into())),
        opened => opened.map(|()| stream),
    }
}

/// Has what `watched` covers give delete events from now on. A stream goes on if the catalog takes no writes, and tries
/// again with each `getMore`.
fn start_delete_events(call: &Call, watched: &Watched) -> impl Future<Output = ()> + use<> {
    let (catalog, watched) = (call.proxy.catalog.clone(), watched.clone());
    async move {
        if let Err(error) = catalog.watch(&watched, 2 * catalog.lease_length()).await {
            tracing::debug!("cannot yet start delete events for a change stream: {error:#}");
        }
    }
}

/// Waits for the next events, unless some are ready.
pub async fn advance(call: &mut Call<'_>, stream: &mut Stream, size: usize) -> Result<()> {
    let (started, max_time) = (Instant::now(), call.request().max_time);
    let patience = Duration::from_millis(max_time.and_then(Value::as_int).unwrap_or(1000).unsigned_abs());
    if call.proxy.catalog.term().is_some() && !call.proxy.catalog.lacking_delete_events(&stream.watched).is_empty() {
        tokio::spawn(start_delete_events(call, &stream.watched));
    }
    catch_up(call, stream).await.map_err(resumable)?;
    while stream.ready.is_empty() && (stream.cursor.id != 0 || !stream.received.is_empty()) {
        let mut had_events = !stream.received.is_empty();
        if !had_events {
            let command = stream.cursor.get_more((size != usize::MAX).then_some(size));
            let time_left = max_time.map(|_| patience.saturating_sub(started.elapsed()).as_millis() as i64 + 1);
            let reply = call.exchange.run(Role::Cursor, command.with("maxTimeMS", time_left)).await?;
            had_events = queue_events(call, stream, &reply).await.map_err(resumable)?;
        }
        catch_up(call, stream).await.map_err(resumable)?;
        // Events that were all left out are no reason to answer early.
        if !had_events || started.elapsed() > patience {
            break;
        }
    }
    Ok(())
}

/// Lets the driver resume after a failure of the proxy's own commands that a failover can cause.
fn resumable(fault: Fault) -> Fault {
    match fault {
        fault if is_repeatable(&fault) => fault,
        Fault::Refused(refusal) if refusal.is_retryable() => refusal.labelled("ResumableChangeStreamError").into(),
        fault => fault,
    }
}

/// Queues the logical events of one of the server's batches. Says whether that had any events.
async fn queue_events(call: &mut Call<'_>, stream: &mut Stream, reply: &Reply) -> Result<bool> {
    let cursor = reply.body().doc("cursor").unwrap_or(Doc::EMPTY);
    let batch = cursor.get("firstBatch").or(cursor.get("nextBatch")).and_then(Value::as_array).unwrap_or(Doc::EMPTY);
    stream.cursor.id = cursor_id_in(reply);
    let snapshot = call.pin_catalog(None, Level::Read).await?.snapshot.clone();
    if let Some(collection) = &stream.plan.collection {
        let wanted = narrowing(call, &Namespace::new(call.request().db, collection)).await;
        if wanted.as_ref().map(DocBuf::as_doc) != stream.plan.server_stages.as_doc().docs().next() {
            let cause = "the watched collection has periods of new names; resume the change stream";
            return Err(Code::CursorNotFound.refuse(cause).into());
        }
    }
    let owner = |db: &str, name: &str| snapshot.logical_name(db, name);
    for event in batch.docs() {
        if let Some(mut deletes) =
            Deletes::of(event, owner).filter(|deletes| stream.plan.covers(deletes.header.as_doc()))
        {
            stream.within_batch.take_if(|place| deletes.resume(place));
            stream.received.push_back(Received::Deletes(deletes));
        }
        match stream::logical(event, owner).map_or(Delivery::Skip, |event| stream.plan.delivery(event)) {
            Delivery::Skip => {}
            Delivery::Give(event) => stream.received.push_back(Received::Event(event)),
            Delivery::End(last) => return end(call, stream, &last).await.map(|()| true),
            Delivery::Restart(token) => stream.restart_after = Some(token),
        }
    }
    let token = cursor.doc("postBatchResumeToken");
    stream.within_batch.take_if(|place| token.is_some_and(|token| place.is_before(token)));
    let position = stream.within_batch.as_ref().map(|place| place.token.as_doc()).or(token);
    stream.received.push_back(Received::Position(position.map(Doc::to_buf)));
    Ok(!batch.is_empty())
}

async fn end(call: &mut Call<'_>, stream: &mut Stream, last_events: &[DocBuf]) -> Result<()> {
    let position = last_events.last().and_then(|event| event.as_doc().doc("_id")).map(Doc::to_buf);
    stream.received.extend(last_events.iter().cloned().map(Received::Event).chain([Received::Position(position)]));
    stream.cursor.kill(&mut call.exchange).await
}

/// Queues what has been received, up to and including the next batch of delete events.
fn take_received(stream: &mut Stream) -> Result<()> {
    while let Some(next) = stream.received.pop_front() {
        match next {
            Received::Event(event) => stream.before_lookup.push_back(event),
            Received::Position(token) => stream.resume_token = token,
            Received::Deletes(_) if stream.plan.pre_images() == Some("required") => {
                let cause = "Change stream was configured to require a pre-image for all update, delete and replace \
                             events, but the pre-image was not found for the delete of an expired document";
                return Err(Code::NoMatchingDocument.refuse(cause).into());
            }
            Received::Deletes(deletes) => {
                stream.before_lookup.extend(deletes.events(stream.plan.pre_images().is_some()));
                if let Some(last) = stream.before_lookup.back() {
                    stream.resume_token = last.as_doc().doc("_id").map(Doc::to_buf);
                    break;
                }
            }
        }
    }
    Ok(())
}

/// Makes the next events ready for the client, once it has had those before them.
async fn catch_up(call: &mut Call<'_>, stream: &mut Stream) -> Result<()> {
    if stream.ready.is_empty() {
        take_received(stream)?;
    }
    // Lookups and stages run on other collections than the stream's own.
    let own = call.exchange.namespace.take();
    let done = work_through_queues(call, stream).await;
    call.exchange.namespace = own;
    done?;
    if let Some(token) = &stream.restart_after {
        let reply = call.exchange.run(Role::Read, stream.plan.command(doc! { "startAfter": token }, 0)).await?;
        (stream.cursor.id, stream.restart_after) = (cursor_id_in(&reply), None);
    }
    Ok(())
}

async fn work_through_queues(call: &mut Call<'_>, stream: &mut Stream) -> Result<()> {
    while !stream.before_lookup.is_empty() {
        let complete = look_up(call, &stream.plan, stream.before_lookup.make_contiguous()).await?;
        stream.before_stages.extend(stream.before_lookup.drain(..complete));
    }
    if stream.plan.client_stages.is_empty() {
        stream.ready.append(&mut stream.before_stages);
    }
    while let Some(first) = stream.before_stages.front() {
        let (mut events, mut later) = (array![first], stream.before_stages.iter().skip(1).peekable());
        while let Some(next) = later.next_if(|next| events.size() + next.size() < MAX_DOCUMENT / 2) {
            events.push(next);
        }
        stream.ready.extend(run_client_stages(call, &stream.plan, &events).await?);
        stream.before_stages.drain(..events.len());
    }
    Ok(())
}

/// The server runs them on logical events, so that they see logical names and looked-up documents.
async fn run_client_stages(call: &mut Call<'_>, plan: &StreamPlan, events: &ArrayBuf) -> Result<Vec<DocBuf>> {
    // A collection that does not exist reads as empty, and needs the same rights as the stream.
    let ns = events.as_doc().docs().next().and_then(|first| first.doc("ns")).unwrap_or(Doc::EMPTY);
    let db = ns.str("db").filter(|_| call.request().db == "admin").unwrap_or(call.request().db);
    let collection = ns.str("coll").filter(|_| !call.exchange.can().has_facets()).unwrap_or("mongoroll_events");
    call.exchange.namespace = Some(Namespace::new(db, collection));
    let stages = stages_for(&call.exchange, events).and(plan.client_stages.as_doc().values());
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
