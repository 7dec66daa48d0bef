//! Sending one statement to one period.

use super::{Attempt, Attempted, in_doubt, removal::retry_false_duplicate};
use crate::{
    exec::{Call, Result},
    model::Period,
    plan::{Form, Sequence, Statement, Writes, numbering, seeding, with_deadline},
    upstream::{Role, accepted},
    value::{Doc, DocBuf, ValueBuf},
    wire::{Refusal, Reply, WriteReply},
};

/// A retried upsert must say that it is one.
const RETRY_WITHOUT_UPSERT: i64 = 40608;

/// What came of one statement.
#[derive(Default)]
pub struct Outcome {
    /// Documents matched, deleted or upserted.
    pub count: usize,
    pub modified: usize,
    pub upserted: Option<ValueBuf>,
    pub error: Option<DocBuf>,
    /// That of a `findAndModify`, which goes to the client as it is.
    pub reply: Option<Reply>,
}

impl Outcome {
    pub fn failed(error: DocBuf) -> Self {
        Outcome { error: Some(error), ..Outcome::default() }
    }

    /// `Err` if the whole command failed. A `findAndModify` has only its one statement.
    pub(super) fn read(form: Form, reply: Reply) -> Result<Self, Refusal> {
        let reply = if form == Form::FindAndModify { reply } else { accepted(reply)? };
        let written = WriteReply(reply.body());
        let upserted = written.upserted().next().map(|(_, id)| ValueBuf::new(id));
        let (count, modified, error) = (written.count(), written.modified(), written.first_error());
        Ok(Outcome { count, modified, upserted, error, reply: (form == Form::FindAndModify).then_some(reply) })
    }

    /// Whether there is no need to look further.
    pub(super) fn is_final(&self) -> bool {
        self.count > 0 || self.error.is_some()
    }

    /// Adds the outcome of a part of the statement. The server counts nothing of a statement that failed.
    pub(super) fn add(&mut self, part: Outcome) {
        let sums = part.error.is_none().then_some((self.count + part.count, self.modified + part.modified));
        let (count, modified) = sums.unwrap_or_default();
        *self = Outcome { count, modified, ..part };
    }
}

/// Sends `entry` for a statement to the request's collection, as if that did not roll.
pub async fn relay_statement(call: &mut Call<'_>, statement: &Statement<'_>, entry: DocBuf) -> Result<Outcome> {
    let (entries, ids) = ([entry.as_doc()], numbering(call.request().is_retryable_write(), [statement.id].into_iter()));
    let (command, sequence) = statement.command(call.namespace().collection(), &entries, ids);
    Ok(Outcome::read(statement.form, call.exchange.send(Role::Write, command, sequence).await?)?)
}

/// Runs `statement` on the live documents of `period` that match `filter`, and lets it insert if `upsert`.
pub async fn apply(
    attempt: &mut Attempt<'_, '_>,
    statement: &Statement<'_>,
    period: &Period,
    filter: Doc<'_>,
    upsert: bool,
) -> Attempted<Outcome> {
    let live = attempt.cx.routing.live_under(period, filter, statement.fields.doc("collation"));
    // The server takes no `$expr` in an upsert, so then the search and the insert are two commands.
    let is_split = statement.upsert && attempt.cx.layout().rule.computes_expiry();
    let (alone, layout) = (std::slice::from_ref(statement), attempt.cx.layout());
    let entry = statement.entry_in(layout, period, live.as_doc(), upsert && !is_split);
    let mut outcome = Outcome::read(statement.form, send(attempt, alone, period, &[entry.as_doc()]).await?)?;
    // For a retry the server has the first result on record, and writes nothing.
    let is_retry = outcome.error.as_ref().is_some_and(|error| error.as_doc().int("code") == Some(RETRY_WITHOUT_UPSERT));
    if (is_retry && statement.upsert) || (upsert && is_split && !outcome.is_final()) {
        let entry = statement.entry_in(layout, period, seeding(filter).as_doc(), true);
        outcome = Outcome::read(statement.form, Box::pin(send(attempt, alone, period, &[entry.as_doc()])).await?)?;
    }
    if let Some(error) = outcome.error.as_ref().map(DocBuf::as_doc) {
        if attempt.met_fence(period, error) {
            return Err(if statement.multi { in_doubt().into() } else { attempt.blocked(Some(period)) });
        }
        // An update of many may have changed some documents, and so cannot be run again.
        if !statement.multi || upsert {
            Box::pin(retry_false_duplicate(attempt, period, error)).await?;
        }
    }
    if statement.is_delete() && !attempt.has_lease() {
        Box::pin(check_late_delete(attempt, period, outcome.count)).await?;
    }
    Ok(outcome)
}

/// A delete passes the fence. So if the lease has ended, the survivors of `period` may have been copied before it came.
pub async fn check_late_delete(attempt: &mut Attempt<'_, '_>, period: &Period, deleted: usize) -> Attempted<()> {
    let may_be_late = deleted > 0 && !attempt.has_lease();
    if may_be_late && attempt.latest().await?.period(&period.name).is_none_or(|now| now.retiring) {
        return Err(in_doubt().into());
    }
    Ok(())
}

/// Sends one command with an entry for each of `statements`.
pub async fn send(
    attempt: &mut Attempt<'_, '_>,
    statements: &[Statement<'_>],
    period: &Period,
    entries: &[Doc<'_>],
) -> Attempted<Reply> {
    let (command, sequence) = command(attempt, statements, period, entries);
    attempt.write(period, !statements[0].is_delete(), command, sequence).await
}

/// The command that runs `entries` on `period`, one for each of `statements`.
pub fn command<'e>(
    attempt: &Attempt<'_, '_>,
    statements: &[Statement<'_>],
    period: &Period,
    entries: &'e [Doc<'_>],
) -> (DocBuf, Sequence<'e>) {
    let (cx, ids) = (attempt.cx, statements.iter().map(|statement| statement.id));
    let (mut command, sequence) = statements[0].command(&period.name, entries, numbering(cx.is_retryable, ids));
    if statements.iter().any(|statement| Writes::of(cx, statement).need_deadline(cx)) {
        command = with_deadline(command.as_doc(), attempt.call.proxy.catalog.lease_end(&attempt.scope.pin));
    }
    (command, sequence)
}
