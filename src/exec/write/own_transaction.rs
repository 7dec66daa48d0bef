//! Transactions of the proxy's own, under the client's rights: for a move, a dry run, or the removal of what no client
//! can see. Change streams know them by their session, and leave them out.

use super::{Attempt, Attempted, Retry, Stop};
use crate::{
    model::Period,
    plan::Sequence,
    value::DocBuf,
    wire::{Code, Refusal, Reply, WriteReply},
};

pub struct OwnTransaction<'t, 'w, 'a> {
    attempt: &'t mut Attempt<'w, 'a>,
    /// The fields that continue it.
    session: DocBuf,
    /// The period of its last write, whose fence an error may be.
    period: &'t Period,
    pub reply: Reply,
}

impl<'t, 'w, 'a> OwnTransaction<'t, 'w, 'a> {
    /// Starts one with `command`, which writes to `period`.
    pub async fn begin(attempt: &'t mut Attempt<'w, 'a>, period: &'t Period, command: DocBuf) -> Attempted<Self> {
        attempt.admit(period, false).await?;
        let (session, reply) = attempt.call.exchange.begin_own(command).await?;
        OwnTransaction { attempt, session, period, reply }.checked().await
    }

    pub async fn write(self, period: &'t Period, command: DocBuf, sequence: Sequence<'_>) -> Attempted<Self> {
        let reply = self.attempt.call.exchange.continue_own(self.session.as_doc(), command, sequence).await?;
        OwnTransaction { period, reply, ..self }.checked().await
    }

    pub async fn abort(&mut self) -> Attempted<()> {
        Ok(self.attempt.call.exchange.end_own(self.session.as_doc(), "abortTransaction").await.map(drop)?)
    }

    pub async fn commit(mut self) -> Attempted<()> {
        // Nobody waits for a proxy without a lease, so a hold may have settled since it looked.
        let (attempt, version) = (&*self.attempt, self.attempt.cx.current.version);
        if attempt.check_lease().is_err()
            || (!attempt.has_lease() && attempt.call.latest(attempt.scope).await?.version != version)
        {
            return self.abort().await.and(Err(Stop::AGAIN));
        }
        self.reply = self.attempt.call.exchange.end_own(self.session.as_doc(), "commitTransaction").await?;
        self.checked().await.map(drop)
    }

    /// Lets the last reply pass, or ends the transaction and says why.
    async fn checked(mut self) -> Attempted<Self> {
        let Some(error) = WriteReply(self.reply.body()).first_error() else { return Ok(self) };
        self.abort().await?;
        let refusal = Refusal::of_write_error(error.as_doc().without(&["errorLabels"]).as_doc());
        Err(match error.as_doc() {
            error if self.attempt.met_fence(self.period, error) => self.attempt.blocked(Some(self.period)),
            // Another proxy took this one for dead, and ended its transaction.
            error if Code::Interrupted.is_in(error) && !self.attempt.has_lease() => Stop::AGAIN,
            error if error.has("errorLabels") && !refusal.is_retryable() => Stop::Retry(Retry::Backoff),
            _ => Stop::of_read(refusal.into()),
        })
    }
}
