//! Change streams that cover a rolling collection.
//!
//! The server gives the raw events of the whole database, or cluster, which outlives every period.
//! The proxy makes them logical, and the server then runs the client's own stages on each batch.

use std::time::{Duration, Instant};

use super::{
    Answer,
    read::{cursors, find::Query},
};
use crate::{
    array,
    catalog::Level,
    doc,
    exec::{
        Call, Result, Watched,
        cursor::{FIRST_BATCH, Rows, Stream, drain, dry_run, stages_for},
        unavailable, unsupported,
    },
    model::{Namespace, collation_or_simple},
    plan::{
        Routing,
        event::{self, Mark},
        pipeline::Window,
    },
    upstream::{Fault, OWN_TRANSACTIONS, Role},
    value::{ArrayBuf, Doc, DocBuf, Tag, Value, filter::by_id},
    wire::{Code, MAX_DOCUMENT, Reply},
};

impl Watched {
    fn covers_rolling(&self, call: &Call) -> bool {
        let (snapshot, roller) = (call.proxy.catalog.snapshot(), &call.proxy.roller);
        match self {
            Watched::Collection(namespace) => {
                snapshot.rolling(namespace).is_some()
                    || (snapshot.layout(namespace).is_none() && roller.may_start(namespace))
            }
            Watched::Database(db) => snapshot.in_db(db).next().is_some() || roller.rules.load().reach(db),
            Watched::Cluster => snapshot.layouts().next().is_some() || !roller.rules.load().is_empty(),
        }
    }
}

/// A `getMore` of a cursor that the proxy does not hold. If it is a stream whose collection has
/// begun to roll, it would miss events, so the driver is made to resume it.
pub async fn relay_more(call: &mut Call<'_>) -> Result<Answer> {
    let (id, streams) = (call.request().target.as_int().unwrap_or(0), &call.proxy.relayed_streams.0);
    let Some(watched) = streams.get_mut(&id).map(|mut stream| {
        stream.1 = Instant::now();
        stream.0.clone()
    }) else {
        return Ok(Answer::Relay(None));
    };
    let reply = call.exchange.forward().await?;
    call.pin(Level::Read).await?;
    if reply.is_ok() && watched.covers_rolling(call) {
        return Err(Code::CursorNotFound
            .refuse("the watched collection has begun to roll; resume the change stream")
            .into());
    }
    Ok(Answer::Body(reply.body().to_buf()))
}

pub async fn open(call: &mut Call<'_>) -> Result<Answer> {
    let (request, command) = (call.request(), call.request().body());
    let mut stages = command.array("pipeline").docs();
    let Some(options) = stages.next().and_then(|stage| stage.doc("$changeStream")).filter(|_| !command.flag("explain"))
    else {
        return Ok(Answer::Relay(None));
    };
    let watched = match request.target.as_str() {
        Some(collection) => Watched::Collection(Namespace::new(request.db, collection)),
        None if options.flag("allChangesForCluster") => Watched::Cluster,
        None => Watched::Database(request.db.to_owned()),
    };
    call.pin(Level::Read).await?;
    if !watched.covers_rolling(call) {
        let reply = call.exchange.forward().await?;
        let id = reply.body().doc("cursor").and_then(|cursor| cursor.int("id"));
        id.map(|id| call.proxy.relayed_streams.0.insert(id, (watched, Instant::now())));
        return Ok(Answer::Body(reply.body().to_buf()));
    }
    call.check_wellformed()?;
    let (Ok(batch_size), true) = (cursors::first_batch_size(command, FIRST_BATCH), cursors::has_cursor_option(command))
    else {
        return Err(call.malformed().await);
    };
    let (arguments, mut stages): (_, ArrayBuf) = (request.arguments(&["pipeline", "cursor"]), stages.collect());
    if !stages.is_empty() || arguments.as_doc().has("collation") {
        check_stages(call, &stages, &arguments).await?;
    }
    let splits = |stage: Doc| stage.has("$changeStreamSplitLargeEvent");
    let mut own = ArrayBuf::default();
    own.push(match &watched {
        Watched::Collection(namespace) => narrowing(call, namespace).await,
        Watched::Database(_) => None,
        Watched::Cluster => Some(doc! { "$match": doc! { "ns.db": doc! { "$ne": call.proxy.catalog.name() } } }),
    });
    if stages.as_doc().docs().any(splits) {
        if stages.len() > 1 {
            return Err(unsupported(
                "$changeStreamSplitLargeEvent after other stages; filter the events in the application",
            )
            .into());
        }
        own.extend(std::mem::take(&mut stages).as_doc().values());
    }
    let mut stream = Stream {
        id: 0,
        collection: request.target.as_str().map(str::to_owned),
        options: options.without(&["resumeAfter", "startAfter", "startAtOperationTime"]),
        own_stages: own,
        stages,
        arguments,
        before_lookup: Default::default(),
        before_stages: Default::default(),
        ready: Default::default(),
        restart_after: None,
        resume_token: None,
    };

    let mut start = options.only(&["resumeAfter", "startAfter", "startAtOperationTime"]);
    let marked =
        ["resumeAfter", "startAfter"].into_iter().find_map(|key| Some((key, Mark::take_off(options.doc(key)?)?)));
    if let Some((key, (mark, token))) = &marked {
        if *mark == Mark::Invalidate && *key == "resumeAfter" {
            let cause = "Attempting to resume a change stream using 'resumeAfter' is not allowed from an invalidate \
                         notification";
            return Err(Code::InvalidResumeToken.refuse(cause).into());
        }
        start = start.as_doc().set(key, token);
    }
    let reply = begin(call, &stream, start, batch_size).await?;
    match marked {
        Some((_, (Mark::Last, token))) => {
            stream.id = reply.body().doc("cursor").and_then(|cursor| cursor.int("id")).unwrap_or(0);
            end(call, &mut stream, vec![event::invalidate(token.as_doc(), None)]).await?;
        }
        _ => drop(take(call, &mut stream, &reply).await?),
    }
    if let Err(fault) = catch_up(call, &mut stream).await {
        stream.close(&mut call.exchange).await?;
        return Err(fault);
    }
    let namespace = Namespace::new(request.db, request.target.as_str().unwrap_or("$cmd.aggregate"));
    cursors::open_unpinned(call, namespace, Rows::Stream(Box::new(stream)), batch_size).await.map(Answer::Body)
}

/// The stage that picks the events of `namespace`, by its layout or else by the rule that it will get.
async fn narrowing(call: &Call<'_>, namespace: &Namespace) -> Option<DocBuf> {
    let (catalog, rule) = (&call.proxy.catalog, || call.proxy.roller.rule_for(namespace));
    Some(match catalog.snapshot().entry(namespace.as_str()) {
        Some(layout) => event::narrowing(layout),
        None => event::narrowing(&catalog.new_layout(namespace, &rule()?, Default::default()).await),
    })
}

/// Has the server say whether the client's stages and collation are allowed in a change stream.
async fn check_stages(call: &mut Call<'_>, stages: &ArrayBuf, arguments: &DocBuf) -> Result<()> {
    let request = call.request();
    let cluster = request
        .body()
        .array("pipeline")
        .docs()
        .next()
        .and_then(|stage| stage.doc("$changeStream")?.get("allChangesForCluster"));
    let mut pipeline = array![doc! { "$changeStream": doc! { "allChangesForCluster": cluster } }];
    pipeline.extend(stages.as_doc().values());
    let command = doc! { "aggregate": request.target, "pipeline": pipeline, "cursor": doc! { "batchSize": 0 } };
    dry_run(&mut call.exchange, command.and(arguments.as_doc())).await
}

async fn begin(call: &mut Call<'_>, stream: &Stream, start: DocBuf, batch_size: usize) -> Result<Reply> {
    let mut stages = array![doc! { "$changeStream": start.and(stream.options.as_doc()) }];
    stages.extend(stream.own_stages.as_doc().values());
    let command = doc! { "aggregate": 1, "pipeline": stages, "cursor": doc! { "batchSize": batch_size } };
    call.exchange.run(Role::Read, command.and(stream.arguments.as_doc().without(&["collation"]).as_doc())).await
}

/// Lets the driver resume after a failure of the proxy's own commands that a failover can cause.
fn resumable(fault: Fault) -> Fault {
    match fault {
        Fault::Refused(refusal) if refusal.is_retryable() => refusal.labelled("ResumableChangeStreamError").into(),
        fault => fault,
    }
}

/// Waits for the next events, unless some are ready.
pub async fn advance(call: &mut Call<'_>, stream: &mut Stream, batch_size: usize) -> Result<()> {
    let started = Instant::now();
    let patience =
        Duration::from_millis(call.request().max_time.and_then(Value::as_int).unwrap_or(1000).unsigned_abs());
    catch_up(call, stream).await.map_err(resumable)?;
    while stream.ready.is_empty() && stream.id != 0 {
        let left = patience.saturating_sub(started.elapsed());
        let command = doc! {
            "getMore": stream.id,
            "collection": Stream::BACKEND,
            "batchSize": (batch_size != usize::MAX).then_some(batch_size),
            "maxTimeMS": call.request().max_time.map(|_| left.as_millis() as i64 + 1),
        };
        let reply = call.exchange.run(Role::Cursor, command).await?;
        let had_events = take(call, stream, &reply).await.map_err(resumable)?;
        catch_up(call, stream).await.map_err(resumable)?;
        // Events that were all left out are no reason to answer early.
        if !had_events || started.elapsed() > patience {
            break;
        }
    }
    Ok(())
}

/// Queues the logical events of a batch of the server's. Says whether it had any events.
async fn take(call: &mut Call<'_>, stream: &mut Stream, reply: &Reply) -> Result<bool> {
    let cursor = reply.body().doc("cursor").unwrap_or(Doc::EMPTY);
    let batch = cursor.get("firstBatch").or(cursor.get("nextBatch")).and_then(Value::as_array).unwrap_or(Doc::EMPTY);
    (stream.id, stream.resume_token) =
        (cursor.int("id").unwrap_or(0), cursor.doc("postBatchResumeToken").map(Doc::to_buf));
    let snapshot = call.proxy.catalog.pin(None, Level::Read).await.map_err(unavailable)?.snapshot.clone();
    if let Some(collection) = &stream.collection {
        let wanted = narrowing(call, &Namespace::new(call.request().db, collection)).await;
        if wanted.as_ref().map(DocBuf::as_doc) != stream.own_stages.as_doc().docs().next() {
            return Err(Code::CursorNotFound
                .refuse("the watched collection has periods of new names; resume the change stream")
                .into());
        }
    }

    for event in batch
        .docs()
        .filter_map(|event| event::logical(event, |db, name| snapshot.logical_name(db, name), OWN_TRANSACTIONS))
    {
        // The server's filter goes by patterns, which another collection's name can fit.
        let names = |own: &String| {
            ["ns", "to"].iter().any(|key| event.as_doc().doc(key).is_some_and(|ns| ns.str("coll") == Some(own)))
        };
        if event.as_doc().has("ns") && !stream.collection.as_ref().is_none_or(names) {
            continue;
        }
        let (fields, token) = (event.as_doc(), event.as_doc().doc("_id").unwrap_or(Doc::EMPTY));
        match fields.str("operationType").unwrap_or_default() {
            "drop" | "rename" if stream.collection.is_some() => {
                let last =
                    vec![fields.set("_id", Mark::Last.put_on(token)), event::invalidate(token, fields.get("wallTime"))];
                return end(call, stream, last).await.map(|()| true);
            }
            // The database was dropped, but the collection was not in it.
            "invalidate" if stream.collection.is_some() => stream.restart_after = Some(token.to_buf()),
            _ => stream.before_lookup.push_back(event),
        }
    }
    Ok(!batch.is_empty())
}

async fn end(call: &mut Call<'_>, stream: &mut Stream, last_events: Vec<DocBuf>) -> Result<()> {
    stream.resume_token = last_events.last().and_then(|event| event.as_doc().doc("_id")).map(Doc::to_buf);
    stream.before_lookup.extend(last_events);
    stream.close(&mut call.exchange).await
}

/// Makes all queued events ready for the client.
async fn catch_up(call: &mut Call<'_>, stream: &mut Stream) -> Result<()> {
    let looks_up = stream.options.as_doc().str("fullDocument") == Some("updateLookup");
    while let Some(event) = stream.before_lookup.front_mut() {
        if looks_up && event.as_doc().str("operationType") == Some("update") {
            *event = look_up(call, event.as_doc()).await?;
        }
        stream.before_stages.extend(stream.before_lookup.pop_front());
    }
    run_stages(call, stream).await?;
    if let Some(token) = &stream.restart_after {
        let reply = begin(call, stream, doc! { "startAfter": token }, 0).await?;
        stream.id = reply.body().doc("cursor").and_then(|cursor| cursor.int("id")).unwrap_or(0);
        stream.restart_after = None;
    }
    Ok(())
}

/// An update event with the document as it is now. The server looks only in the event's own period,
/// from which the document may have moved, and does not know that it may have expired.
async fn look_up(call: &mut Call<'_>, event: Doc<'_>) -> Result<DocBuf> {
    let ns = event.doc("ns").unwrap_or(Doc::EMPTY);
    let namespace = Namespace::new(ns.str("db").unwrap_or_default(), ns.str("coll").unwrap_or_default());
    let (Some(layout), Some(found)) =
        (call.proxy.catalog.snapshot().rolling(&namespace).cloned(), event.get("fullDocument"))
    else {
        return Ok(event.to_buf());
    };
    let routing = Routing::at(layout, call.proxy.catalog.upstream.moment());
    if found.as_doc().is_some_and(|doc| routing.is_live(routing.layout.open(), doc)) {
        return Ok(event.to_buf());
    }
    let filter = by_id(event.doc("documentKey").and_then(|key| key.get("_id")));
    let query = Query {
        filter: filter.as_doc(),
        projection: Doc::EMPTY,
        window: Window { skip: 0, limit: Some(1) },
        arguments: DocBuf::new(),
    };
    let own = call.exchange.namespace.replace(namespace);
    let found = async {
        let scope = call.scope(Level::Write).await?;
        query.merge(&scope.routing, false, call.exchange.can())?.first(&mut call.exchange).await
    }
    .await;
    call.exchange.namespace = own;
    Ok(event.set("fullDocument", found?.as_ref().map_or(Value::NULL, |(_, doc)| doc.as_doc().into())))
}

/// Queues what the client's stages make of the events that wait for them.
async fn run_stages(call: &mut Call<'_>, stream: &mut Stream) -> Result<()> {
    if stream.stages.is_empty() {
        stream.ready.append(&mut stream.before_stages);
    }
    while let Some(first) = stream.before_stages.front() {
        let (mut rows, mut events) = (array![first], stream.before_stages.iter().skip(1).peekable());
        while let Some(next) = events.next_if(|next| rows.size() + next.size() < MAX_DOCUMENT / 2) {
            rows.push(next);
        }
        // A collection that does not exist reads as empty, and needs the rights that the stream does.
        let ns = first.as_doc().doc("ns").filter(|_| call.request().db == "admin");
        let own = call
            .exchange
            .namespace
            .replace(Namespace::new(ns.and_then(|ns| ns.str("db")).unwrap_or(call.request().db), "mongoroll"));
        let existing =
            first.as_doc().doc("ns").and_then(|ns| ns.str("coll")).filter(|_| !call.exchange.can().has_facets());
        let mut stages = stages_for(&call.exchange, &rows);
        stages.extend(stream.stages.as_doc().values());
        let arguments = stream.arguments.as_doc();
        let command = doc! {
            "aggregate": existing.unwrap_or("mongoroll_events"),
            "pipeline": stages,
            "cursor": doc! { "batchSize": i32::MAX },
            "collation": collation_or_simple(arguments.doc("collation")),
            "let": arguments.get("let"),
        };
        let results = drain(&mut call.exchange, command).await;
        call.exchange.namespace = own;
        let results = results?;
        let mut tokens = rows.as_doc().docs().map(|event| event.get("_id"));
        let keeps_token = |row: &DocBuf| {
            tokens.any(|token| {
                token.is_some_and(|token| token.tag == Tag::EmbeddedDocument) && token == row.as_doc().get("_id")
            })
        };
        if !results.iter().all(keeps_token) {
            let cause =
                "Encountered an event whose _id field, which contains the resume token, was modified by the pipeline";
            return Err(Code::ChangeStreamFatalError.refuse(cause).labelled("NonResumableChangeStreamError").into());
        }
        stream.before_stages.drain(..rows.len());
        stream.ready.extend(results);
    }
    Ok(())
}
