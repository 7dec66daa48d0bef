//! `getMore`, `killCursors` and the session commands, for the cursors that the proxy holds.

use std::collections::{BTreeSet, HashSet};

use bytes::Bytes;

use crate::{
    command::Answer,
    doc,
    exec::{
        Call, Result,
        cursor::{IdleCursor, Lookup, Rows},
        read::cursors::{self, Batch, transaction_of},
    },
    model::Namespace,
    upstream::Role,
    value::{ArrayBuf, DocBuf, Tag, Value, ValueBuf},
    wire::{Code, Refusal},
};

pub(super) fn reply(call: &Call, field: &str, batch: &Batch) -> DocBuf {
    DocBuf::with_capacity(batch.rows.size() + 512).with_inner("cursor", |cursor| {
        let cursor = cursor.with(field, &batch.rows).with("postBatchResumeToken", &batch.resume_token);
        let cursor = cursor.with("id", batch.cursor).with("ns", batch.namespace.as_str());
        cursor.with("atClusterTime", call.exchange.snapshot_time())
    })
}

/// The reply with the first batch of rows that depend on no period.
pub async fn open_unpinned(call: &mut Call<'_>, namespace: Namespace, rows: Rows, size: usize) -> Result<DocBuf> {
    let batch = cursors::open_unpinned(call, namespace, rows, size).await?;
    Ok(reply(call, "firstBatch", &batch))
}

/// Why `getMore` may not continue this cursor, with the server's codes.
fn mismatch(call: &Call, id: i64, cursor: &IdleCursor) -> Option<Refusal> {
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

/// The cursor that a `getMore` names, if the proxy holds it.
pub fn held(call: &Call) -> Option<i64> {
    cursor_id(call.request().target).filter(|id| call.proxy.cursors.has(*id))
}

pub async fn get_more(call: &mut Call<'_>, id: i64) -> Result<Answer> {
    check_get_more(call).await?;
    let cursor = match call.proxy.cursors.take(id, &call.exchange.link.user().await?) {
        Lookup::Found(cursor) => cursor,
        Lookup::InUse => return Err(Code::CursorInUse.refuse(format!("cursor id {id} is already in use")).into()),
        Lookup::Foreign => {
            let cause = format!("cursor id {id} was not created by the authenticated user");
            return Err(Code::Unauthorized.refuse(cause).into());
        }
        Lookup::Unknown => return Ok(Answer::Relay(None)),
    };
    if let Some(refusal) = mismatch(call, id, &cursor) {
        call.proxy.cursors.put_back(id, cursor);
        return Err(refusal.into());
    }
    let size = call.request().body().int("batchSize").filter(|size| *size > 0);
    let batch = cursors::more(call, id, cursor, size.map_or(usize::MAX, |size| size as usize)).await?;
    Ok(Answer::Body(reply(call, "nextBatch", &batch)))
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
        let is_named = |owner: &Bytes, cursor: &IdleCursor| {
            *owner == user && cursor.session.as_ref().is_some_and(|id| named.contains(id.as_value().bytes))
        };
        if request.name == "refreshSessions" { cursors.refresh(is_named) } else { drop(cursors.forget(is_named)) }
    }
    Ok(Answer::Relay(None))
}
