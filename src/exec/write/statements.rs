//! The statements of an `update`, `delete` or `findAndModify`: alone by their plans, or as a bulk.

use super::{Executor, Outcome, Stop, relay_statement};
use super::{atomic::in_transaction, bulk::run_bulk, by_ids::by_ids, by_ids::erase_versions, matches::Begun};
use crate::{
    array, doc,
    exec::{Call, Result},
    plan::{Change, Form, Statement, numbering},
    upstream::Role,
    value::filter::no_match,
};

/// Runs the statements of one command, of which there is at least one. Gives their outcomes as [`run_bulk`] does.
pub async fn run_statements(
    call: &mut Call<'_>,
    statements: &[Statement<'_>],
    ordered: bool,
    itemised: bool,
) -> Result<Vec<Outcome>> {
    let (Statement { form, id, multi, .. }, request) = (statements[0], call.request());
    let defers_concern = (statements.len() > 1 || multi) && call.exchange.can().has_one_write_history();
    let mut executor = Executor::new(call, statements);
    executor.progress.defers_concern = defers_concern;
    let outcomes = match statements {
        [only] => vec![run_statement(&mut executor, only).await?],
        _ => Box::pin(run_bulk(&mut executor, statements, ordered, itemised)).await?,
    };
    if !executor.call.exchange.can().aborts_on_write_errors() && outcomes.iter().any(|outcome| outcome.error.is_some())
    {
        executor.call.exchange.abort_transaction().await?;
    }
    if defers_concern && executor.progress.writes > 1 && !request.in_transaction() {
        // A write that changes nothing waits for the write concern of all that the server has done.
        let entry = doc! { "q": no_match() };
        let entry = if form == Form::Delete { entry.with("limit", 1) } else { entry.with("u", doc! {}) };
        let ids = numbering(request.is_retryable_write(), [id].into_iter());
        let command = doc! { (form.into_str()): call.namespace().collection(), (form.list()): array![entry] };
        call.exchange.run(Role::Write, command.with("stmtIds", ids)).await?;
    }
    Ok(outcomes)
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
        Ok(Begun::NeedsTransaction) => in_transaction(executor, statement).await,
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
