//! The reads that come before an `updateMany` or `deleteMany`, all in one round trip: the search for its matches, and
//! for what it must erase.

use std::time::{Duration, Instant};

use super::{Attempt, Attempted, Stop, removal::Erasure, snapshot::rows_of};
use crate::{
    exec::cursor::Source,
    plan::many::{IdSearch, Row},
    upstream::Role,
    value::{Doc, DocBuf},
    wire::{Code, Reply},
};

/// Runs the `erasure` and the `search`, as far as they are given, and gives the matches. None also if they are too many,
/// or the search has failed in a way that is left for the write to meet.
pub async fn search_beside<'w>(
    attempt: &mut Attempt<'w, '_>,
    search: Option<&IdSearch<'w>>,
    erasure: Option<Erasure<'_>>,
) -> Attempted<Option<Vec<Row<'w>>>> {
    let first = search.map_or(&[][..], |search| &search.first);
    let mut replies = match erasure {
        Some(erasure) => erasure.run_beside(attempt, first).await?.1,
        None => read_all(attempt, first).await?,
    };
    let Some(search) = search else { return Ok(None) };
    for command in search.then.chunks(1) {
        replies.append(&mut read_all(attempt, command).await?);
    }
    let mut batches = Vec::new();
    for reply in &replies {
        match rows_of(reply) {
            Err(Stop::Fault(fault)) if !Code::Unauthorized.is_in(reply.body()) => return Err(fault.into()),
            _ => batches.push(whole_result(reply)),
        }
    }
    Ok(batches.into_iter().collect::<Option<Vec<_>>>().and_then(|batches| search.rows(attempt.cx, &batches)))
}

/// The rows of a read, if it succeeded and they are all in its first batch.
pub fn whole_result(reply: &Reply) -> Option<Doc<'_>> {
    reply.body().doc("cursor").filter(|cursor| cursor.int("id") == Some(0)).map(|cursor| cursor.array("firstBatch"))
}

/// Whether a read has found nothing. Its failure is the statement's.
pub fn has_no_rows(reply: &Reply) -> Attempted<bool> {
    rows_of(reply).map(|(rows, has_more)| rows.is_empty() && !has_more)
}

/// The replies to `reads`, whether they succeed or not. No cursor stays open.
pub async fn read_all(attempt: &mut Attempt<'_, '_>, reads: &[DocBuf]) -> Attempted<Vec<Reply>> {
    let (exchange, is_shared) = (&mut attempt.call.exchange, reads.len() > 1 && !attempt.cx.in_transaction);
    // The server runs them one after another, so they share `maxTimeMS`. One that needs more then runs alone.
    let (deadline, left) = (exchange.deadline, exchange.time_left()?.filter(|_| is_shared));
    let share = |left: Duration| Instant::now() + left / reads.len() as u32 + Duration::from_millis(5);
    exchange.deadline = left.map(share).or(deadline);
    let sent = exchange.send_all(reads.iter().map(|read| (Role::Read, read.clone(), None)).collect()).await;
    exchange.deadline = deadline;
    let mut replies = sent?;
    for reply in &replies {
        Source::from_reply(0, reply, false).cursor.kill(exchange).await?;
    }
    for (reply, read) in replies.iter_mut().zip(reads) {
        if left.is_some() && Code::MaxTimeMSExpired.is_in(reply.body()) {
            *reply = exchange.send(Role::Read, read.clone(), None).await?;
            Source::from_reply(0, reply, false).cursor.kill(exchange).await?;
        }
    }
    Ok(replies)
}
