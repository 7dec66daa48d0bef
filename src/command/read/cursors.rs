//! `getMore`, `killCursors` and the session commands, for the cursors that the proxy holds.

use std::collections::{BTreeSet, HashSet};

use bytes::Bytes;

use super::parse::first_batch_size;
use crate::{
    command::Answer,
    doc,
    exec::{
        Call, Result,
        cursor::{IdleCursor, Rows},
        read::cursors::{self, CursorBatch, transaction_of},
    },
    model::Namespace,
    upstream::Role,
    value::{ArrayBuf, DocBuf, Tag, Value, ValueBuf},
    wire::{Code, Refusal},
};

pub fn reply(call: &Call, field: &str, batch: &CursorBatch) -> DocBuf {
    DocBuf::with_capacity(batch.rows.size() + 512).with_inner("cursor", |cursor| {
        let cursor = cursor.with(field, &batch.rows).with("postBatchResumeToken", &batch.resume_token);
        let cursor = cursor.with("id", batch.cursor).with("ns", batch.namespace.as_str());
        cursor.with("atClusterTime", call.exchange.snapshot_time())
    })
}

/// The reply with the first batch of rows that depend on no period.
pub async fn open_unpinned(call: &mut Call<'_>, namespace: Namespace, mut rows: Rows) -> Result<DocBuf> {
    let size = first_batch_size(call.request().body(), usize::MAX);
    let first = rows.batch(&mut call.exchange, size).await?;
    let batch = CursorBatch { resume_token: rows.resume_token(&first), rows: first, cursor: 0, namespace };
    let batch = if rows.is_done() { batch } else { cursors::keep(call, batch, rows, Vec::new()).await? };
    Ok(reply(call, "firstBatch", &batch))
}

/// Why `getMore` may not continue this cursor, with the server's codes.
fn mismatch(call: &Call, id: i64, cursor: &IdleCursor) -> Option<Refusal> {
    let request = call.request();
    let namespace = Namespace::new(request.db, request.body().str("collection").unwrap_or_default());
    let created = |what| format!("Cannot run getMore on cursor {id}, which was created {what}");
    let other = |code, what| Refusal::at_location(code, created(what));
    let sessions = (cursor.session.as_ref().map(ValueBuf::as_value), request.session);
    Some(match (sessions, (cursor.transaction, transaction_of(call))) {
        _ if namespace.collection().is_empty() => Code::InvalidNamespace.refuse("Collection names cannot be empty"),
        _ if namespace != cursor.namespace => Code::Unauthorized.refuse(format!(
            "Requested getMore on namespace '{namespace}', but cursor belongs to a different namespace {}",
            cursor.namespace
        )),
        ((None, Some(_)), _) => other(50736, "outside a session, in a session"),
        ((Some(_), None), _) => other(50737, "in a session, without an lsid"),
        ((Some(own), Some(given)), _) if own != given => {
            Code::Unauthorized.refuse("Cursor session id is not the same as the operation context's session id")
        }
        (_, (None, Some(_))) => other(50739, "outside a transaction, in a transaction"),
        (_, (Some(_), None)) => other(50740, "in a transaction, without a txnNumber"),
        (_, (own, given)) if own != given => other(50741, "in another transaction"),
        _ if request.max_time.is_some() && !matches!(cursor.rows, Rows::Stream(_)) => {
            Code::BadValue.refuse("cannot set maxTimeMS on getMore command for a non-awaitData cursor")
        }
        _ => return None,
    })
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
    call.check_wellformed()?;
    let cursor = call.proxy.cursors.take(id, &call.exchange.link.user().await?)?;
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
    for mut cursor in own.iter().filter_map(|id| cursors.remove(*id)).collect::<Vec<_>>() {
        cursor.rows.close(&mut call.exchange).await?;
    }
    let killed = own.iter().collect::<ArrayBuf>().and(reply.body().array("cursorsKilled").values());
    Ok(Answer::Body(reply.body().set("cursorsKilled", killed)))
}

/// Forgets the cursors of sessions that their user ends, and keeps those of sessions that are refreshed.
pub async fn end_or_refresh_sessions(call: &mut Call<'_>) -> Result<Answer> {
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
