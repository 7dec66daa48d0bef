//! Transactions of the proxy's own, under the client's rights: for a move, a dry run, or the removal of what no client
//! can see. Change streams know them by their session, and leave them out.

use super::{
    attempt::Attempt,
    stop::{Attempted, Retry, Stop},
};
use crate::{
    model::{Period, is_fence_error},
    plan::Removal,
    upstream::Role,
    value::{Doc, DocBuf},
    wire::{Code, Refusal, Reply, WriteReply},
};

pub struct OwnTransaction {
    /// The fields that continue it.
    session: DocBuf,
}

impl OwnTransaction {
    /// Starts one with `command`, which writes to `period`.
    pub async fn begin(attempt: &mut Attempt<'_, '_>, period: &Period, command: DocBuf) -> Attempted<(Self, Reply)> {
        attempt.admit(period, false)?;
        let (session, reply) = attempt.call.exchange.begin_own(command).await?;
        let transaction = OwnTransaction { session };
        let reply = transaction.check(attempt, period, reply).await?;
        Ok((transaction, reply))
    }

    pub async fn write(
        &self,
        attempt: &mut Attempt<'_, '_>,
        period: &Period,
        command: DocBuf,
        sequence: Option<(&str, &[Doc<'_>])>,
    ) -> Attempted<Reply> {
        let reply = attempt.call.exchange.continue_own(self.session.as_doc(), command, sequence).await?;
        self.check(attempt, period, reply).await
    }

    pub async fn abort(&self, attempt: &mut Attempt<'_, '_>) -> Attempted<()> {
        Ok(attempt.call.exchange.end_own(self.session.as_doc(), "abortTransaction").await.map(drop)?)
    }

    pub async fn commit(self, attempt: &mut Attempt<'_, '_>, period: &Period) -> Attempted<()> {
        // Nobody waits for a proxy without a lease, so a hold may have settled since it looked.
        if attempt.check_lease().is_err()
            || (!attempt.has_lease() && attempt.call.latest(attempt.scope).await?.version != attempt.cx.current.version)
        {
            self.abort(attempt).await?;
            return Err(Stop::Retry(Retry::Again));
        }
        let reply = attempt.call.exchange.end_own(self.session.as_doc(), "commitTransaction").await?;
        self.check(attempt, period, reply).await.map(drop)
    }

    /// Lets a reply pass, or ends the transaction and says why.
    async fn check(&self, attempt: &mut Attempt<'_, '_>, period: &Period, reply: Reply) -> Attempted<Reply> {
        let Some(error) = WriteReply(reply.body()).first_error() else { return Ok(reply) };
        self.abort(attempt).await?;
        let refusal = Refusal::of_write_error(error.as_doc().without(&["errorLabels"]).as_doc());
        Err(match error.as_doc() {
            error if attempt.met_fence(period, error) => attempt.blocked(Some(period)),
            // Another proxy took this one for dead, and ended its transaction.
            error if Code::Interrupted.is_in(error) && !attempt.has_lease() => Stop::Retry(Retry::Again),
            error if error.has("errorLabels") && !refusal.is_retryable() => Stop::Retry(Retry::Backoff),
            _ => Stop::of_read(refusal.into()),
        })
    }
}

/// Runs `removal` on `period`: `within` the client's transaction, or else in one of the proxy's own where there are
/// such. Gives how many documents went: none if another writer has set one of them aside first.
pub async fn remove(
    attempt: &mut Attempt<'_, '_>,
    period: &Period,
    removal: Removal,
    within: bool,
) -> Attempted<usize> {
    let mut commands = removal.commands(attempt.cx.can).into_iter();
    if attempt.cx.can.has_transactions() && !within {
        let (transaction, mut reply) =
            OwnTransaction::begin(attempt, period, commands.next().unwrap_or_default()).await?;
        for command in commands {
            reply = transaction.write(attempt, period, command, None).await?;
        }
        let removed = WriteReply(reply.body()).count();
        return match removal.copies.is_none_or(|copies| copies == removed) {
            true => transaction.commit(attempt, period).await.map(|()| removed),
            false => transaction.abort(attempt).await.map(|()| 0),
        };
    }
    attempt.admit(period, false)?;
    let (role, mut removed) = (if within { Role::Write } else { Role::NoSession }, 0);
    for command in commands {
        attempt.check_lease()?;
        let reply = attempt.call.exchange.run(role, command).await.map_err(Stop::of_read)?;
        match WriteReply(reply.body()).first_error() {
            Some(error) if is_fence_error(error.as_doc(), || true) => return Err(attempt.blocked(None)),
            Some(error) => return Err(Stop::Failed(error)),
            None => removed = WriteReply(reply.body()).count(),
        }
    }
    Ok(removed)
}
