//! The statements of an `update`, `delete` or `findAndModify`: alone by their plans, or several in one command.

use super::{Attempt, Attempted, Executor, Outcome, Stop, WriteStep, in_doubt, relay_statement};
use super::{apply::send, by_ids::by_ids, by_ids::erase_versions, matches::Begun};
use crate::{
    array, doc,
    exec::{Call, Result},
    plan::{Change, Form, Statement, UpdatePlan, missed_deadline, numbering},
    upstream::{Role, accepted},
    value::DocBuf,
    value::filter::no_match,
    wire::{BatchResult, Code, MAX_DOCUMENT, WriteReply},
};

/// Statements in one backend command. Those after an error are sent again.
const GROUP: usize = 1000;

/// Runs the statements of one command, of which there is at least one.
pub async fn run_statements(call: &mut Call<'_>, statements: &[Statement<'_>], ordered: bool) -> Result<BatchResult> {
    let (Statement { form, id, multi, .. }, request) = (statements[0], call.request());
    let defers_concern = (statements.len() > 1 || multi) && call.exchange.can().has_one_write_history();
    let mut executor = Executor::new(call, statements);
    executor.progress.defers_concern = defers_concern;
    let mut batch = Statements { statements, ended: 0, result: BatchResult::default() };
    while batch.ended < statements.len() && (batch.result.errors.is_empty() || !ordered) {
        let (at, has_several) = (batch.ended, batch.ended + 1 < statements.len());
        if has_several && let Err(Stop::Fault(fault)) = Box::pin(executor.run(&mut batch)).await {
            return Err(fault);
        }
        if batch.ended == at {
            let (outcome, result) = (run_statement(&mut executor, &statements[at]).await?, &mut batch.result);
            (result.count, result.modified) = (result.count + outcome.count, result.modified + outcome.modified);
            result.upserted.extend(outcome.upserted.map(|id| (at, id)));
            result.errors.extend(outcome.error.map(|error| (at, error)));
            batch.ended += 1;
        }
    }
    if defers_concern && executor.progress.writes > 1 && !request.in_transaction() {
        // A write that changes nothing waits for the write concern of all that the server has done.
        let entry = doc! { "q": no_match() };
        let entry = if form == Form::Delete { entry.with("limit", 1) } else { entry.with("u", doc! {}) };
        let ids = numbering(request.is_retryable_write(), [id].into_iter());
        let command = doc! { (form.into_str()): call.namespace().collection(), (form.list()): array![entry] };
        call.exchange.run(Role::Write, command.with("stmtIds", ids)).await?;
    }
    Ok(batch.result)
}

pub async fn run_statement(executor: &mut Executor<'_, '_>, statement: &Statement<'_>) -> Result<Outcome> {
    let is_single_only = matches!(statement.change, Change::Replace(_)) || statement.fields.has("sort");
    if statement.multi && (is_single_only || executor.call.request().is_retryable_write()) {
        // The server refuses this, so it is sent where it can do no harm.
        return Box::pin(relay_statement(executor.call, statement, statement.entry(no_match().as_doc(), false))).await;
    }
    let ended = match executor.run(&mut { *statement }).await {
        Ok(Begun::Done(outcome)) => Ok(outcome),
        Ok(Begun::Deleted(outcome, id)) => Box::pin(erase_versions(executor, id)).await.map(|()| outcome),
        Ok(Begun::ById(page)) => Box::pin(by_ids(executor, statement, page)).await,
        Err(failure) => Err(failure),
    };
    let outcome = match ended {
        Ok(outcome) => outcome,
        Err(Stop::Failed(error)) => Outcome::failed(statement.form.word(error.as_doc())),
        Err(Stop::Fault(fault)) => return Err(fault),
    };
    if outcome.error.is_some() {
        executor.call.exchange.abort_transaction().await?;
    }
    Ok(outcome)
}

struct Statements<'b> {
    statements: &'b [Statement<'b>],
    /// How many of them have ended.
    ended: usize,
    result: BatchResult,
}

impl WriteStep for Statements<'_> {
    type Output = ();

    /// Sends in one command those of the next statements that need only the open period, if there are several.
    async fn attempt(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<()> {
        let (cx, first, open) = (attempt.cx, self.ended, attempt.cx.layout().open());
        let (mut entries, mut bytes) = (Vec::new(), 0);
        for statement in self.statements[first..].iter().take(GROUP) {
            let plan = UpdatePlan::new(cx, statement);
            let entry = statement.entry(cx.routing.live(open, statement.filter).as_doc(), statement.upsert);
            bytes += entry.size();
            if bytes > MAX_DOCUMENT || plan.sole_period(cx, statement).is_none_or(|period| period.name != open.name) {
                break;
            }
            attempt.request_rolls(plan.roll)?;
            entries.push(entry);
        }
        if entries.len() < 2 || !attempt.has_lease() {
            return Ok(());
        }
        let entries: Vec<_> = entries.iter().map(DocBuf::as_doc).collect();
        let reply = accepted(send(attempt, &self.statements[first..][..entries.len()], open, &entries).await?)?;
        let reply = WriteReply(reply.body());
        self.result.add(first, reply);
        self.ended += match reply.errors().next() {
            None => entries.len(),
            Some((at, error)) => {
                let (is_fence, is_duplicate) =
                    (attempt.met_fence(open, error.as_doc()), Code::DuplicateKey.is_in(error.as_doc()));
                if is_fence && cx.in_transaction {
                    return Err(attempt.blocked(Some(open)));
                }
                // These may not stand when the statement is run again alone.
                let runs_again = !cx.in_transaction && (is_fence || is_duplicate || missed_deadline(error.as_doc()));
                self.result.errors.extend((!runs_again).then_some((first + at, error)));
                at + usize::from(!runs_again)
            }
        };
        // Without a lease, a statement may have missed a document in a period that opened meanwhile.
        match if self.ended > first { attempt.check_layout().await } else { Ok(()) } {
            checked if attempt.progress.late.is_empty() && !matches!(checked, Err(Stop::Retry(_))) => checked,
            _ => Err(in_doubt().into()),
        }
    }
}
