//! Transactions of the proxy's own, under the client's rights: for a move, a dry run, the removal of what no client
//! can see, or a client's write to several periods. Change streams know them by their number.

use super::{Attempt, Attempted, Retry, Stop};
use crate::{
    model::{Events, Period},
    plan::Sequence,
    upstream::Role,
    value::{DocBuf, Value},
    wire::{Code, Refusal, Reply, WriteReply, was_not_run},
};

/// One command of a transaction, and the period that it names.
pub type Step<'s> = (&'s Period, DocBuf, Sequence<'s>);

pub struct OwnTransaction<'t, 'w, 'a> {
    pub attempt: &'t mut Attempt<'w, 'a>,
    events: Events,
    /// The fields that continue it.
    session: DocBuf,
    /// Those to the commands that were last sent together.
    pub replies: Vec<Reply>,
}

impl<'t, 'w, 'a> OwnTransaction<'t, 'w, 'a> {
    fn new(attempt: &'t mut Attempt<'w, 'a>, events: Events) -> Self {
        let session = attempt.call.exchange.new_own_transaction(events);
        OwnTransaction { attempt, events, session, replies: Vec::new() }
    }

    /// Starts a hidden one with `command`, which writes to `period`.
    pub async fn begin(attempt: &'t mut Attempt<'w, 'a>, period: &Period, command: DocBuf) -> Attempted<Self> {
        attempt.admit(period, false).await?;
        Self::begin_all(attempt, Events::Hidden, &[(period, command, None)]).await
    }

    /// Starts one with `steps`, in one round trip. The caller has admitted the periods that they write to.
    pub async fn begin_all(attempt: &'t mut Attempt<'w, 'a>, events: Events, steps: &[Step<'_>]) -> Attempted<Self> {
        Self::new(attempt, events).send(steps, true).await
    }

    pub async fn write(self, period: &Period, command: DocBuf, sequence: Sequence<'_>) -> Attempted<Self> {
        self.write_all(&[(period, command, sequence)]).await
    }

    /// Sends `steps` in one round trip.
    pub async fn write_all(self, steps: &[Step<'_>]) -> Attempted<Self> {
        self.send(steps, false).await
    }

    /// Makes a write of the client's in one round trip: its `steps` and their commit. The server then ends the
    /// transaction even if the proxy is paused or cut off, where it would otherwise lock its documents for a minute.
    ///
    /// Gives the steps' replies, or none if the transaction was aborted. A step that the server refuses without running
    /// it, as under overload, aborts nothing: the others are committed, and its reply says that it failed.
    pub async fn run_for_client(attempt: &'t mut Attempt<'w, 'a>, steps: &[Step<'_>]) -> Attempted<Option<Vec<Reply>>> {
        attempt.check_lease()?;
        if !attempt.cx.can.aborts_on_write_errors() {
            return Box::pin(Self::run_and_then_commit(attempt, steps)).await;
        }
        let mut transaction = Self::new(attempt, Events::Shown);
        let (mut commands, role) = (transaction.commands(steps, true)?, transaction.attempt.progress.next_role());
        let exchange = &mut transaction.attempt.call.exchange;
        commands.push((exchange.commit_for_client(transaction.session.as_doc(), role)?, None));
        let mut replies = exchange.send_all_apart(&commands).await?;
        if was_not_run(replies[0].body()) {
            // Without its first command the transaction has not begun.
            let refusal = Refusal(replies[0].body().to_buf());
            return if exchange.replies.has_effect { Ok(None) } else { Err(refusal.into()) };
        }
        let commit = replies.remove(steps.len());
        Ok(transaction.has_committed_for_client(role, &commit).await?.then_some(replies))
    }

    /// [`Self::run_for_client`] for a server that would commit the other steps of one that has failed.
    async fn run_and_then_commit(
        attempt: &'t mut Attempt<'w, 'a>,
        steps: &[Step<'_>],
    ) -> Attempted<Option<Vec<Reply>>> {
        let committed = async {
            let mut transaction = Self::begin_all(attempt, Events::Shown, steps).await?;
            let replies = std::mem::take(&mut transaction.replies);
            transaction.commit().await.map(|()| replies)
        };
        match committed.await {
            Err(Stop::Failed(_) | Stop::Retry(Retry::Backoff)) => Ok(None),
            replies => replies.map(Some),
        }
    }

    /// The reply to the last command.
    pub fn reply(&self) -> &Reply {
        &self.replies[self.replies.len() - 1]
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
        let (role, exchange) = (self.attempt.progress.next_role(), &mut self.attempt.call.exchange);
        if self.events != Events::Shown {
            let reply = exchange.end_own(self.session.as_doc(), "commitTransaction").await?;
            return self.check(None, &reply).await;
        }
        let reply = match exchange.commit_for_client(self.session.as_doc(), role) {
            Ok(commit) => exchange.run_apart(commit, None).await?,
            Err(out_of_time) => return self.abort().await.and(Err(out_of_time.into())),
        };
        if self.has_committed_for_client(role, &reply).await? { Ok(()) } else { Err(Stop::Retry(Retry::Backoff)) }
    }

    /// False if the reply to `commit` shows that nothing was written. An error if that is unknown, as it is when a plain
    /// write is interrupted.
    async fn has_committed_for_client(&mut self, role: Role, commit: &Reply) -> Attempted<bool> {
        let is_transient = |label: Value| label.as_str() == Some("TransientTransactionError");
        let body = commit.body();
        if Code::NoSuchTransaction.is_in(body) || body.array("errorLabels").values().any(is_transient) {
            return Ok(false);
        } else if was_not_run(body) {
            return self.abort().await.map(|()| false);
        }
        self.attempt.progress.writes += 1;
        let commit = self.attempt.call.exchange.conclude_for_client(role, commit);
        // A router's coordinator decides a commit that has begun. Elsewhere the transaction may still be open.
        if !commit.is_ok() && !self.attempt.cx.can.is_router() {
            self.abort().await?;
        }
        if commit.is_ok() { Ok(true) } else { Err(Refusal(commit.body().to_buf()).into()) }
    }

    fn commands<'s>(&self, steps: &[Step<'s>], starts: bool) -> Result<Vec<(DocBuf, Sequence<'s>)>, Refusal> {
        let (exchange, session) = (&self.attempt.call.exchange, self.session.as_doc());
        let command = |(at, (_, command, docs)): (usize, &Step<'s>)| {
            Ok((exchange.within_own(session, starts && at == 0, command.clone())?, *docs))
        };
        steps.iter().enumerate().map(command).collect()
    }

    /// A step that the server refuses for overload is repeated after the others.
    async fn send(mut self, steps: &[Step<'_>], starts: bool) -> Attempted<Self> {
        let commands = match self.commands(steps, starts) {
            Ok(commands) => commands,
            Err(out_of_time) => return self.abort().await.and(Err(out_of_time.into())),
        };
        let mut replies = self.attempt.call.exchange.send_all_apart(&commands).await?;
        // Without its first command the transaction has not begun, so the others have failed too.
        let repeats_all = starts && was_not_run(replies[0].body());
        for ((reply, (command, docs)), (period, ..)) in replies.iter_mut().zip(commands).zip(steps) {
            if repeats_all || was_not_run(reply.body()) {
                *reply = self.attempt.call.exchange.run_apart(command, docs).await?;
            }
            self.check(Some(period), reply).await?;
        }
        Ok(OwnTransaction { replies, ..self })
    }

    /// Lets the reply to a command on `period` pass, or ends the transaction and says why.
    async fn check(&mut self, period: Option<&Period>, reply: &Reply) -> Attempted<()> {
        let Some(error) = WriteReply(reply.body()).first_error() else { return Ok(()) };
        self.abort().await?;
        let error = with_duplicate_code(error);
        let refusal = Refusal::of_write_error(error.as_doc().without(&["errorLabels"]).as_doc());
        Err(match error.as_doc() {
            error if period.is_some_and(|period| self.attempt.met_fence(period, error)) => self.attempt.blocked(period),
            // Another proxy took this one for dead, and ended its transaction.
            error if Code::Interrupted.is_in(error) && !self.attempt.has_lease() => Stop::AGAIN,
            error if error.has("errorLabels") && !refusal.is_retryable() => Stop::Retry(Retry::Backoff),
            // The open-source DocumentDB gives it no label.
            error if Code::WriteConflict.is_in(error) => Stop::Retry(Retry::Backoff),
            _ => Stop::of_read(refusal.into()),
        })
    }
}

/// In a transaction, the open-source DocumentDB gives the duplicate key of a `findAndModify` the code of a write conflict.
fn with_duplicate_code(error: DocBuf) -> DocBuf {
    let fields = error.as_doc();
    let is_duplicate = fields.str("errmsg").is_some_and(|message| message.starts_with("Duplicate key violation"));
    if is_duplicate { fields.without(&["codeName"]).as_doc().set("code", Code::DuplicateKey as i32) } else { error }
}
