//! Reading documents so that they can then be moved in one round trip.
//!
//! The reads run in a transaction of the proxy's own. If a document turns out to need a move, the same transaction
//! inserts it as it was read and removes the original. Its commit is not waited for: the client's statement follows on
//! the same socket, goes to the open period, and misses unless the move has worked.

use super::{Attempt, Attempted, Stop, moves};
use crate::{
    exec::cursor::Source,
    model::{CLOCK_MARGIN, Events, Period},
    plan::{Sequence, moves::MovePlan, with_deadline},
    upstream::{Role, accepted},
    value::{Doc, DocBuf, Millis},
    wire::{Reply, WriteReply},
};

/// Whoever has one must [`Snapshot::close`] it, however the attempt ends.
#[derive(Default)]
pub enum Snapshot {
    /// Reads run in the client's session.
    #[default]
    None,
    /// The first read starts the transaction.
    Wanted,
    /// The transaction of this session has only read. `kills` close its cursors, which outlive it otherwise.
    Open { session: DocBuf, kills: Vec<DocBuf> },
    /// The commit of so many moves has been sent.
    Committing { session: DocBuf, moved: usize },
}

impl Snapshot {
    /// One that is wanted if documents can move right now.
    pub fn for_moves(attempt: &Attempt) -> Self {
        let (cx, can) = (attempt.cx, attempt.cx.can);
        let suits = can.has_transactions() && can.has_one_write_history() && can.takes_pipelined_commands();
        let is_free = cx.layout().rule.closes_periods() && !cx.in_transaction && moves::await_moves(attempt).is_ok();
        if suits && is_free { Snapshot::Wanted } else { Snapshot::None }
    }

    /// The replies to `finds`, in one round trip, failed ones too. No cursor is left open.
    pub async fn read(&mut self, attempt: &mut Attempt<'_, '_>, finds: Vec<DocBuf>) -> Attempted<Vec<Reply>> {
        let deadline = last_start(attempt)?.filter(|_| finds.len() > 1);
        let limited = |find: DocBuf| deadline.map(|deadline| with_deadline(find.as_doc(), deadline)).unwrap_or(find);
        let finds: Vec<_> = finds.into_iter().map(limited).collect();
        if let Some(replies) = self.read_within(attempt, &finds).await? {
            return Ok(replies);
        }
        let exchange = &mut attempt.call.exchange;
        let replies = exchange.send_all(finds.into_iter().map(|find| (Role::Read, find, None)).collect()).await?;
        for reply in replies.iter().filter(|reply| cursor_of(reply) != 0) {
            Source::from_reply(0, reply, false).cursor.kill(exchange).await?;
        }
        Ok(exchange.time_left().map(|_| replies)?)
    }

    /// None if there is no transaction, or it has failed.
    async fn read_within(&mut self, attempt: &mut Attempt<'_, '_>, finds: &[DocBuf]) -> Attempted<Option<Vec<Reply>>> {
        let exchange = &mut attempt.call.exchange;
        let (session, starts) = match self {
            Snapshot::Wanted if !finds.is_empty() => (exchange.new_own_transaction(Events::Hidden), true),
            Snapshot::Open { session, .. } => (session.clone(), false),
            _ => return Ok(None),
        };
        let mut commands = Vec::new();
        for find in finds.iter().cloned() {
            commands.push((exchange.within_own(session.as_doc(), starts && commands.is_empty(), find)?, None));
        }
        let replies = exchange.send_all_apart(&commands).await?;
        exchange.touch(finds.len());
        if starts {
            *self = Snapshot::Open { session, kills: Vec::new() };
        }
        if let Snapshot::Open { kills, .. } = self {
            let open = replies.iter().filter(|reply| cursor_of(reply) != 0);
            kills.extend(open.filter_map(|reply| Source::from_reply(0, reply, false).cursor.kill_command()));
        }
        if replies.iter().all(Reply::is_ok) { Ok(Some(replies)) } else { self.release(attempt).await.map(|()| None) }
    }

    pub fn is_open(&self) -> bool {
        matches!(self, Snapshot::Open { .. })
    }

    /// Ends a transaction that will move nothing. This must come before a write: a change of definition that waits for
    /// the transaction's locks would hold that write back.
    pub async fn release(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<()> {
        if let Snapshot::Open { session, kills } = self {
            attempt.call.exchange.post_own(session.as_doc(), "abortTransaction", kills).await?;
        }
        if !matches!(self, Snapshot::Committing { .. }) {
            *self = Snapshot::None;
        }
        Ok(())
    }

    /// Moves documents that it has read. False if it has not, for whatever cause; a [`moves::Move`] then deals with that.
    /// True says only that the commit has been sent.
    pub async fn move_to_open(
        &mut self,
        attempt: &mut Attempt<'_, '_>,
        moving: &[(&Period, Doc<'_>)],
        bypasses_validation: bool,
    ) -> Attempted<bool> {
        let Snapshot::Open { session, kills } = &*self else { return Ok(false) };
        let (cx, plan) = (attempt.cx, MovePlan::new(moving, bypasses_validation));
        attempt.admit(cx.layout().open(), bypasses_validation).await?;
        attempt.admit_all(&plan.sources.iter().map(|(period, _)| *period).collect::<Vec<_>>(), false).await?;
        let docs: Vec<_> = moving.iter().map(|(_, doc)| *doc).collect();
        let mut writes: Vec<(DocBuf, Sequence)> = vec![(plan.insert(cx), Some(("documents", &docs[..])))];
        writes.extend(plan.removals(cx).map(|removal| (removal, None)));

        // A command that the server refuses without running it aborts nothing, and the commit would keep the other half
        // of the move. So the commit follows the replies.
        let (exchange, mut commands) = (&mut attempt.call.exchange, Vec::new());
        for (write, docs) in writes {
            commands.push((exchange.within_own(session.as_doc(), false, write)?, docs));
        }
        let replies = exchange.send_all_apart(&commands).await?;
        let has_failed = replies.iter().any(|reply| WriteReply(reply.body()).first_error().is_some());
        // Nobody waits for a proxy without a lease, so it may have missed that moves are held.
        if has_failed || !attempt.has_lease() {
            return self.release(attempt).await.map(|()| false);
        }
        attempt.call.exchange.post_own(session.as_doc(), "commitTransaction", kills).await?;
        *self = Snapshot::Committing { session: session.clone(), moved: moving.len() };
        Ok(true)
    }

    /// `has_matched` says that a statement has since found its document in the open period. Gives whether that shows
    /// documents to have moved.
    pub async fn close(mut self, attempt: &mut Attempt<'_, '_>, has_matched: bool) -> Attempted<bool> {
        let Snapshot::Committing { session, moved } = &self else { return self.release(attempt).await.map(|()| false) };
        if has_matched {
            metrics::counter!("mongoroll_moves_total").increment(*moved as u64);
        } else {
            // The server may have refused the commit. And nothing must be in flight once the attempt has ended.
            attempt.call.exchange.end_own(session.as_doc(), "abortTransaction").await?;
        }
        attempt.note_gain(attempt.cx.layout().open(), WriteReply(Doc::EMPTY), &[]).await.map(|()| has_matched)
    }
}

/// Under `maxTimeMS`, the time after which the server must start no more commands. Each one that is pipelined would have
/// the whole limit anew. The margin is for the clocks, so that the request has run out of time when one is refused.
pub fn last_start(attempt: &Attempt) -> Attempted<Option<Millis>> {
    let left = attempt.call.exchange.time_left()?.filter(|_| attempt.cx.can.takes_variables());
    Ok(left.map(|left| attempt.call.proxy.catalog.upstream.moment().shown + left.as_millis() as Millis + CLOCK_MARGIN))
}

fn cursor_of(reply: &Reply) -> i64 {
    reply.body().doc("cursor").and_then(|cursor| cursor.int("id")).unwrap_or(0)
}

/// The rows in the reply to a `find`, and whether it had more.
pub fn rows_of(reply: &Reply) -> Attempted<(Doc<'_>, bool)> {
    accepted(reply.clone()).map_err(|refusal| Stop::of_read(refusal.into()))?;
    Ok((reply.body().doc("cursor").unwrap_or(Doc::EMPTY).array("firstBatch"), cursor_of(reply) != 0))
}
