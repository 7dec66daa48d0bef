//! Runs a change stream: reads the server's events, and makes them ready for the client.

mod lookup;
mod stages;

use std::time::{Duration, Instant};

use super::{
    Call, Result,
    cursor::{Stream, cursor_id_in, is_repeatable},
    unavailable,
};
use crate::{
    catalog::Level,
    doc,
    model::Namespace,
    plan::{
        event,
        stream::{Delivery, StreamPlan, start_of},
    },
    upstream::{Fault, OWN_TRANSACTIONS, Role},
    value::{Doc, DocBuf, Value},
    wire::{Code, Reply},
};

/// The stage that picks the events of `namespace`, by its layout or else by the rule that it will get.
pub async fn narrowing(call: &Call<'_>, namespace: &Namespace) -> Option<DocBuf> {
    let (catalog, rule) = (&call.proxy.catalog, || call.proxy.roller.rules.rule_for(namespace));
    Some(match catalog.snapshot().entry(namespace.as_str()) {
        Some(layout) => event::narrowing(layout),
        None => event::narrowing(&catalog.new_layout(namespace, &rule()?, Default::default()).await),
    })
}

/// Opens a stream where the client's `$changeStream` options say.
pub async fn open(call: &mut Call<'_>, plan: StreamPlan, options: Doc<'_>, size: usize) -> Result<Stream> {
    let (start, invalidate) = start_of(options)?;
    // A stream that has only its `invalidate` left is opened too, so that the server authorises it.
    let reply = call.exchange.run(Role::Read, plan.command(start, size)).await?;
    let mut stream = Stream::new(plan, &reply);
    let opened = async {
        match invalidate {
            Some(last) => end(call, &mut stream, &[last]).await?,
            None => drop(queue_events(call, &mut stream, &reply).await?),
        }
        catch_up(call, &mut stream).await
    };
    match opened.await {
        Err(Fault::Refused(refusal)) => stream.close(&mut call.exchange).await.and(Err(refusal.into())),
        opened => opened.map(|()| stream),
    }
}

/// Waits for the next events, unless some are ready.
pub async fn advance(call: &mut Call<'_>, stream: &mut Stream, size: usize) -> Result<()> {
    let (started, max_time) = (Instant::now(), call.request().max_time);
    let patience = Duration::from_millis(max_time.and_then(Value::as_int).unwrap_or(1000).unsigned_abs());
    catch_up(call, stream).await.map_err(resumable)?;
    while stream.ready.is_empty() && stream.id != 0 {
        let command = doc! {
            "getMore": stream.id,
            "collection": Stream::BACKEND,
            "batchSize": (size != usize::MAX).then_some(size),
            "maxTimeMS": max_time.map(|_| patience.saturating_sub(started.elapsed()).as_millis() as i64 + 1),
        };
        let reply = call.exchange.run(Role::Cursor, command).await?;
        let had_events = queue_events(call, stream, &reply).await.map_err(resumable)?;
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
    (stream.id, stream.resume_token) =
        (cursor.int("id").unwrap_or(0), cursor.doc("postBatchResumeToken").map(Doc::to_buf));
    let snapshot = call.proxy.catalog.pin(None, Level::Read).await.map_err(unavailable)?.snapshot.clone();
    if let Some(collection) = &stream.plan.collection {
        let wanted = narrowing(call, &Namespace::new(call.request().db, collection)).await;
        if wanted.as_ref().map(DocBuf::as_doc) != stream.plan.server_stages.as_doc().docs().next() {
            let cause = "the watched collection has periods of new names; resume the change stream";
            return Err(Code::CursorNotFound.refuse(cause).into());
        }
    }
    let logical = |event| event::logical(event, |db, name| snapshot.logical_name(db, name), OWN_TRANSACTIONS);
    for event in batch.docs().filter_map(logical) {
        match stream.plan.delivery(event) {
            Delivery::Skip => {}
            Delivery::Give(event) => stream.before_lookup.push_back(event),
            Delivery::End(last) => return end(call, stream, &last).await.map(|()| true),
            Delivery::Restart(token) => stream.restart_after = Some(token),
        }
    }
    Ok(!batch.is_empty())
}

async fn end(call: &mut Call<'_>, stream: &mut Stream, last_events: &[DocBuf]) -> Result<()> {
    stream.resume_token = last_events.last().and_then(|event| event.as_doc().doc("_id")).map(Doc::to_buf);
    stream.before_lookup.extend(last_events.iter().cloned());
    stream.close(&mut call.exchange).await
}

/// Makes all queued events ready for the client.
async fn catch_up(call: &mut Call<'_>, stream: &mut Stream) -> Result<()> {
    // Lookups and stages run on other collections than the stream's own.
    let own = call.exchange.namespace.take();
    let done = async {
        lookup::run(call, stream).await?;
        stages::run(call, stream).await
    };
    let done = done.await;
    call.exchange.namespace = own;
    done?;
    if let Some(token) = &stream.restart_after {
        let reply = call.exchange.run(Role::Read, stream.plan.command(doc! { "startAfter": token }, 0)).await?;
        (stream.id, stream.restart_after) = (cursor_id_in(&reply), None);
    }
    Ok(())
}
