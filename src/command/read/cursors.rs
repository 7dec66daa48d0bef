//! Opening, continuing and killing the cursors that the proxy holds.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
    time::Instant,
};

use bytes::Bytes;

use crate::{
    catalog::{Level, Pin},
    command::{Answer, stream},
    doc,
    exec::{
        Call, Result, Scope,
        cursor::{FIRST_BATCH, Lookup, Parked, Rows, is_repeatable},
    },
    model::{Layout, Namespace},
    upstream::{Fault, Role},
    value::{ArrayBuf, Doc, DocBuf, Tag, Value, ValueBuf},
    wire::{Code, Refusal},
};

const MAX_CURSORS: usize = 20_000;

/// A count in a command: absent, or a number from zero up. Anything else is `Err`.
pub fn amount(doc: Doc, key: &str) -> Result<Option<i64>, ()> {
    match doc.get(key).filter(|value| !matches!(value.tag, Tag::Null | Tag::Undefined)) {
        None => Ok(None),
        Some(value) => value.as_int().filter(|amount| *amount >= 0).map(Some).ok_or(()),
    }
}

/// The size of the first batch of a command that has a `cursor` option.
pub fn first_batch_size(command: Doc, default: usize) -> Result<usize, ()> {
    Ok(amount(command.doc("cursor").unwrap_or(Doc::EMPTY), "batchSize")?.map_or(default, |size| size as usize))
}

/// Whether an `aggregate` has the `cursor` option, or else an `explain` in its place.
pub fn has_cursor_option(command: Doc) -> bool {
    command.doc("cursor").is_some() || command.has("explain")
}

/// How a read makes its first batch.
pub struct Opening {
    pub batch_size: usize,
    pub single_batch: bool,
    /// It must miss no document that moves, if it fits one batch.
    pub exact: bool,
}

impl Default for Opening {
    fn default() -> Self {
        Opening { batch_size: FIRST_BATCH, single_batch: false, exact: false }
    }
}

/// The level at which to read: once a read has had to start again, it holds changes back.
pub fn level_of(attempt: usize) -> Level {
    if attempt == 0 { Level::Read } else { Level::Write }
}

/// The reply with the first batch of `rows`. None if the read must start again.
pub async fn open(
    call: &mut Call<'_>,
    scopes: Vec<Scope>,
    mut rows: Rows,
    opening: &Opening,
) -> Result<Option<DocBuf>> {
    let batch = next_batch(call, &mut rows, opening.batch_size).await?;
    let is_done = opening.single_batch || rows.is_done();
    let stands = call.all_stand(&scopes, opening.exact && is_done).await;
    if is_done || !matches!(stands, Ok(true)) {
        rows.close(&mut call.exchange).await?;
    }
    if !stands? {
        return Ok(None);
    }
    let (namespace, mut id) = (call.namespace(), 0);
    if !is_done {
        scopes.iter().for_each(|scope| scope.pin.lower_to_read());
        let pinned = scopes.into_iter().map(|scope| (scope.routing.layout, scope.pin)).collect();
        id = Box::pin(park(call, namespace.clone(), rows, pinned)).await?;
    }
    Ok(Some(reply(call, "firstBatch", &batch, id, &namespace, None)))
}

/// The reply with the first batch of rows that depend on no period.
pub async fn open_unpinned(
    call: &mut Call<'_>,
    namespace: Namespace,
    mut rows: Rows,
    batch_size: usize,
) -> Result<DocBuf> {
    let batch = rows.batch(&mut call.exchange, batch_size).await?;
    let token = resume_token(&rows, &batch);
    let id = if rows.is_done() { 0 } else { park(call, namespace.clone(), rows, Vec::new()).await? };
    Ok(reply(call, "firstBatch", &batch, id, &namespace, token))
}

fn resume_token(rows: &Rows, batch: &ArrayBuf) -> Option<DocBuf> {
    if let Rows::Stream(stream) = rows { stream.token_after(batch.as_doc()).map(Doc::to_buf) } else { None }
}

async fn next_batch(call: &mut Call<'_>, rows: &mut Rows, size: usize) -> Result<ArrayBuf> {
    let batch = rows.batch(&mut call.exchange, size).await;
    if matches!(batch, Err(Fault::Refused(_))) {
        Box::pin(rows.close(&mut call.exchange)).await?;
    }
    batch
}

fn reply(
    call: &Call,
    field: &str,
    batch: &ArrayBuf,
    id: i64,
    namespace: &Namespace,
    resume_token: Option<DocBuf>,
) -> DocBuf {
    DocBuf::with_capacity(batch.size() + 512).with_inner("cursor", |cursor| {
        let cursor = cursor.with(field, batch).with("postBatchResumeToken", resume_token).with("id", id);
        cursor.with("ns", namespace.as_str()).with("atClusterTime", call.exchange.snapshot_time())
    })
}

fn transaction_of(call: &Call) -> Option<i64> {
    call.request().txn_number.and_then(Value::as_int).filter(|_| call.request().in_transaction())
}

async fn park(
    call: &mut Call<'_>,
    namespace: Namespace,
    mut rows: Rows,
    pinned: Vec<(Arc<Layout>, Pin)>,
) -> Result<i64> {
    if call.proxy.cursors.count() >= MAX_CURSORS {
        rows.close(&mut call.exchange).await?;
        let cause = format!("mongoroll has {MAX_CURSORS} cursors open; close those that are no longer read");
        return Err(Code::ExceededMemoryLimit.refuse(cause).into());
    }
    let parked = Parked {
        namespace,
        rows,
        pinned,
        client: call.exchange.link.client,
        session: call.request().session.map(ValueBuf::new),
        transaction: transaction_of(call),
        read_concern: call.exchange.read_concern.clone(),
        read_preference: call.request().read_preference.map(Doc::to_buf),
        budget: call.exchange.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())),
        never_times_out: call.request().body().flag("noCursorTimeout"),
    };
    Ok(call.proxy.cursors.add(call.exchange.link.user().await?, parked))
}

/// Why `getMore` may not continue this cursor, with the server's codes.
fn mismatch(call: &Call, id: i64, cursor: &Parked) -> Option<Refusal> {
    let request = call.request();
    let namespace = Namespace::new(request.db, request.body().str("collection").unwrap_or_default());
    let other = |code, what| {
        Some(Refusal::at_location(code, format!("Cannot run getMore on cursor {id}, which was created {what}")))
    };
    match (
        (cursor.session.as_ref().map(ValueBuf::as_value), request.session),
        (cursor.transaction, transaction_of(call)),
    ) {
        _ if namespace != cursor.namespace => Some(Code::Unauthorized.refuse(format!(
            "Requested getMore on namespace '{namespace}', but cursor belongs to a different namespace {}",
            cursor.namespace
        ))),
        ((None, Some(_)), _) => other(50736, "outside a session, in a session"),
        ((Some(_), None), _) => other(50737, "in a session, without an lsid"),
        ((Some(own), Some(given)), _) if own != given => {
            Some(Code::Unauthorized.refuse("Cursor session id is not the same as the operation context's session id"))
        }
        (_, (None, Some(_))) => other(50739, "outside a transaction, in a transaction"),
        (_, (Some(_), None)) => other(50740, "in a transaction, without a txnNumber"),
        (_, (own, given)) if own != given => other(50741, "in another transaction"),
        _ if request.max_time.is_some() && !matches!(cursor.rows, Rows::Stream(_)) => {
            Some(Code::BadValue.refuse("cannot set maxTimeMS on getMore command for a non-awaitData cursor"))
        }
        _ => None,
    }
}

/// Has the server check a `getMore` that is not as drivers send it. The server parses a command before it looks
/// for the cursor, which it does not have.
async fn check_get_more(call: &mut Call<'_>) -> Result<()> {
    let (request, arguments) = (call.request(), call.request().arguments(&[]));
    let (size, collection) = (arguments.as_doc().get("batchSize"), arguments.as_doc().str("collection"));
    let is_count = |value: Value| {
        value.as_f64().is_some_and(|count| (0.0..=i32::MAX.into()).contains(&count) && count.fract() == 0.0)
    };
    if collection.is_some_and(|name| !name.is_empty())
        && arguments.as_doc().iter().count() == 1 + usize::from(size.is_some())
        && [size, request.max_time].into_iter().flatten().all(is_count)
    {
        return Ok(());
    }
    // Outside the session, since the error would abort a transaction.
    let command = request.body().without(&["lsid", "txnNumber", "autocommit"]);
    let reply = call.exchange.link.run(command.as_doc(), None).await?;
    if Code::CursorNotFound.is_in(reply.body()) { Ok(()) } else { Err(Refusal(reply.body().to_buf()).into()) }
}

/// The id of a cursor, which the server takes in no other type.
fn cursor_id(value: Value) -> Option<i64> {
    value.as_int().filter(|_| value.tag == Tag::Int64)
}

pub async fn get_more(call: &mut Call<'_>) -> Result<Answer> {
    let (request, cursors) = (call.request(), &call.proxy.cursors);
    let Some(id) = cursor_id(request.target).filter(|id| cursors.has(*id)) else {
        return stream::relay_more(call).await;
    };
    check_get_more(call).await?;
    let size = request.body().int("batchSize");
    let mut cursor = match cursors.take(id, &call.exchange.link.user().await?) {
        Lookup::Found(cursor) => cursor,
        Lookup::InUse => return Err(Code::CursorInUse.refuse(format!("cursor id {id} is already in use")).into()),
        Lookup::Foreign => {
            return Err(Code::Unauthorized
                .refuse(format!("cursor id {id} was not created by the authenticated user"))
                .into());
        }
        Lookup::Unknown => return Ok(Answer::Relay(None)),
    };
    if let Some(refusal) = mismatch(call, id, &cursor) {
        cursors.put_back(id, cursor);
        return Err(refusal.into());
    }
    cursor.client = call.exchange.link.client;
    call.exchange.read_concern = cursor.read_concern.clone();
    call.exchange.read_preference = cursor.read_preference.clone();
    call.exchange.deadline = cursor.budget.map(|budget| Instant::now() + budget);
    let batch =
        continue_rows(call, &mut cursor, size.filter(|size| *size > 0).map_or(usize::MAX, |size| size as usize)).await;
    cursor.budget = call.exchange.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let (namespace, token) =
        (cursor.namespace.clone(), batch.as_ref().ok().and_then(|batch| resume_token(&cursor.rows, batch)));
    let has_ended = batch.as_ref().map_or_else(|fault| !is_repeatable(fault), |_| cursor.rows.is_done());
    let ended = if has_ended { Some(cursor) } else { cursors.put_back(id, cursor) };
    let id = if ended.is_some() {
        cursors.remove(id);
        0
    } else {
        id
    };
    if let (Some(mut cursor), false) = (ended, matches!(batch, Err(Fault::Io(_)))) {
        cursor.rows.close(&mut call.exchange).await?;
    }
    Ok(Answer::Body(reply(call, "nextBatch", &batch?, id, &namespace, token)))
}

async fn continue_rows(call: &mut Call<'_>, cursor: &mut Parked, size: usize) -> Result<ArrayBuf> {
    let unread = match &mut cursor.rows {
        Rows::Merged(merge) => Some(merge.unread()),
        Rows::Ready(_) => None,
        Rows::Stream(stream) => {
            call.exchange.deadline = None;
            stream::advance(call, stream, size).await.map(|()| None)?
        }
    };
    let batch = cursor.rows.batch(&mut call.exchange, size).await?;
    for (layout, _) in &cursor.pinned {
        let latest =
            call.proxy.catalog.pin(Some(&layout.namespace), Level::Read).await.map_err(crate::exec::unavailable)?;
        let Some(latest) =
            latest.snapshot.entry(layout.namespace.as_str()).filter(|latest| latest.version != layout.version)
        else {
            continue;
        };
        // A period that was dropped before it was opened has read as empty.
        let only = unread.as_ref().filter(|(own, _)| cursor.pinned.len() == 1 && own.namespace == layout.namespace);
        let is_needed = |at: usize| only.is_none_or(|(_, unread)| unread.contains(&at));
        if layout
            .periods
            .iter()
            .enumerate()
            .any(|(at, period)| is_needed(at) && !latest.still_has(period, call.proxy.catalog.upstream.now()))
        {
            let cause = "collection dropped, or part of it expired more than ten minutes ago; run the query again";
            return Err(Code::QueryPlanKilled.refuse(cause).into());
        }
    }
    Ok(batch)
}

pub async fn kill(call: &mut Call<'_>) -> Result<Answer> {
    let (request, cursors) = (call.request(), &call.proxy.cursors);
    let ids = request.body().array("cursors").values();
    if !ids.clone().filter_map(cursor_id).any(|id| cursors.has(id)) {
        return Ok(Answer::Relay(None));
    }
    let (user, mut own, mut others) = (call.exchange.link.user().await?, BTreeSet::new(), ArrayBuf::default());
    for value in ids {
        if !cursor_id(value).is_some_and(|id| cursors.belongs_to(id, &user) && own.insert(id)) {
            others.push(value);
        }
    }
    // The server goes first, so that a command that it refuses kills nothing.
    let mut command = doc! { "killCursors": request.target };
    for (name, value) in request.arguments(&[]).as_doc().iter() {
        if name == b"cursors" { command.push(name, &others) } else { command.push(name, value) }
    }
    let reply = call.exchange.run(Role::Cursor, command).await?;
    for &id in &own {
        let found = cursors.take(id, &user);
        cursors.remove(id);
        if let Lookup::Found(mut cursor) = found {
            cursor.rows.close(&mut call.exchange).await?;
        }
    }
    let mut killed: ArrayBuf = own.iter().collect();
    killed.extend(reply.body().array("cursorsKilled").values());
    Ok(Answer::Body(reply.body().set("cursorsKilled", killed)))
}

/// Forgets the cursors of sessions that their user ends, and keeps those of sessions that are refreshed.
pub async fn tend_sessions(call: &mut Call<'_>) -> Result<Answer> {
    let (request, cursors) = (call.request(), &call.proxy.cursors);
    if let Some(sessions) = request.target.as_array().filter(|_| cursors.count() > 0) {
        let user = call.exchange.link.user().await?;
        let named: HashSet<_> = sessions.values().map(|session| session.bytes).collect();
        let is_named = |owner: &Bytes, cursor: &Parked| {
            *owner == user && cursor.session.as_ref().is_some_and(|id| named.contains(id.as_value().bytes))
        };
        if request.name == "refreshSessions" { cursors.refresh(is_named) } else { drop(cursors.forget(is_named)) }
    }
    Ok(Answer::Relay(None))
}
