//! The statements of an `update`, `delete` or `findAndModify`: alone by their plans, or several in one command.

use std::collections::BTreeMap;

use super::{
    apply::{Outcome, apply, relay_statement, within_lease},
    attempt::{Attempt, Step},
    erasure::Erasure,
    executor::Executor,
    many::{each_period, without_matches},
    pages::Page,
    single::{first_match, locate},
    stop::{Attempted, Failure, Retry, Stop, in_doubt},
};
use crate::{
    array, doc,
    exec::{Call, Result},
    plan::{
        Change, Form, Statement, erasure, missed_deadline, named_id, numbering, seeding,
        update::{Method, UpdatePlan},
    },
    upstream::{Role, accepted},
    value::{
        Doc, DocBuf, ValueBuf,
        filter::{among_ids, both, by_id, no_match},
    },
    wire::{BatchResult, Code, MAX_DOCUMENT, WriteReply},
};

/// Statements in one backend command. Those after an error are sent again.
const GROUP: usize = 1000;

/// Runs the statements of one command, of which there is at least one.
pub async fn run_statements(call: &mut Call<'_>, statements: &[Statement<'_>], ordered: bool) -> Result<BatchResult> {
    let (Statement { form, id, multi, .. }, request) = (statements[0], call.request());
    // A router waits for the write concern only on the shards that a command reaches.
    let defers_concern = (statements.len() > 1 || multi) && !call.exchange.can().is_router();
    let (mut executor, mut result, mut at) = (Executor::new(call), BatchResult::default(), 0);
    executor.progress.defers_concern = defers_concern;
    while at < statements.len() && (result.errors.is_empty() || !ordered) {
        if at + 1 < statements.len() {
            match Box::pin(executor.run(&mut Group { statements, first: at, result: &mut result })).await {
                Err(Stop::Fault(fault)) => return Err(fault),
                Ok(0) | Err(Stop::Failed(_)) => {}
                Ok(ended) => {
                    at += ended;
                    continue;
                }
            }
        }
        let outcome = run_statement(&mut executor, &statements[at]).await?;
        (result.count, result.modified) = (result.count + outcome.count, result.modified + outcome.modified);
        result.upserted.extend(outcome.upserted.map(|id| (at, id)));
        result.errors.extend(outcome.error.map(|error| (at, error)));
        at += 1;
    }
    if defers_concern && executor.progress.writes > 1 && !request.in_transaction() {
        // A write that changes nothing waits for the write concern of all that the server has done.
        let entry = if form == Form::Delete {
            doc! { "limit": 1 }
        } else {
            doc! { "u": doc! {} }
        };
        let command =
            doc! { (form.name()): call.namespace().collection(), (form.list()): array![entry.with("q", no_match())] };
        call.exchange
            .run(Role::Write, command.with("stmtIds", numbering(request.is_retryable_write(), [id].into_iter())))
            .await?;
    }
    Ok(result)
}

pub async fn run_statement(executor: &mut Executor<'_, '_>, statement: &Statement<'_>) -> Result<Outcome> {
    let is_single_only = matches!(statement.change, Change::Replace(_)) || statement.fields.has("sort");
    if statement.multi && (is_single_only || executor.call.request().is_retryable_write()) {
        // The server refuses this, so it is sent where it can do no harm.
        return Box::pin(relay_statement(executor.call, statement, no_match().as_doc(), false)).await;
    }
    let outcome = match run_to_end(executor, statement).await {
        Ok(outcome) => outcome,
        Err(Stop::Failed(error)) => Outcome::failed(statement.form.word(error.as_doc())),
        Err(Stop::Fault(fault)) => return Err(fault),
    };
    if outcome.error.is_some() {
        executor.call.exchange.abort_transaction().await?;
    }
    Ok(outcome)
}

/// How far the first step of a statement has come.
pub enum Begun {
    Done(Outcome),
    /// It has deleted the document with this `_id`, whose old versions must go too.
    Deleted(Outcome, ValueBuf),
    ById(Page),
}

async fn run_to_end(executor: &mut Executor<'_, '_>, statement: &Statement<'_>) -> Result<Outcome, Failure> {
    match executor.run(&mut { *statement }).await? {
        Begun::Done(outcome) => Ok(outcome),
        Begun::Deleted(outcome, id) => {
            let filter = by_id(Some(id.as_value()));
            Box::pin(executor.run(&mut Erasure { filter: filter.as_doc(), options: Doc::EMPTY }))
                .await
                .map(|()| outcome)
        }
        Begun::ById(page) => Box::pin(run_by_id(executor, statement, page)).await,
    }
}

/// Updates the matches one by one. Deletes them in batches, each followed by its old versions.
async fn run_by_id(
    executor: &mut Executor<'_, '_>,
    statement: &Statement<'_>,
    mut page: Page,
) -> Result<Outcome, Failure> {
    let (mut total, is_delete) = (Outcome::default(), statement.is_delete());
    loop {
        for ids in page.ids.chunks(if is_delete { erasure::BATCH } else { 1 }) {
            let among = among_ids(ids.iter().map(ValueBuf::as_value));
            let filter = if is_delete {
                both(statement.filter, Some(among.as_doc()))
            } else {
                statement.pinned_to(Some(ids[0].as_value()))
            };
            let mut part =
                Statement { filter: filter.as_doc(), multi: is_delete, upsert: false, is_part: true, ..*statement };
            if let Begun::Done(outcome) = executor.run(&mut part).await? {
                total.add(outcome);
            }
            if total.error.is_some() {
                return Ok(total);
            } else if is_delete {
                executor.run(&mut Erasure { filter: among.as_doc(), options: Doc::EMPTY }).await?;
            }
        }
        let Some(mut rest) = page.rest else { return Ok(total) };
        page = executor.run(&mut rest).await?;
    }
}

impl Step for Statement<'_> {
    type Output = Begun;

    async fn attempt(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<Begun> {
        let plan = UpdatePlan::new(attempt.cx, self);
        attempt.request_rolls(plan.roll)?;
        for period in plan.record_holders {
            // This changes nothing, and gives the first result if the period's shard has one on record.
            let recorded = Box::pin(apply(attempt, self, period, seeding(self.filter).as_doc(), false)).await?;
            if recorded.is_final() {
                return Ok(Begun::Done(recorded));
            }
        }
        if plan.erases_expired {
            let options = self.query().arguments.as_doc().only(&["collation", "let"]);
            Box::pin(Erasure { filter: self.filter, options: options.as_doc() }.run(attempt)).await?;
        }
        Ok(match plan.method {
            Method::FirstMatch(periods, on_miss) => {
                Begun::Done(first_match(attempt, self, plan.writes, periods, on_miss).await?)
            }
            Method::EachPeriod { periods, holds_moves } => {
                Begun::Done(Box::pin(each_period(attempt, self, plan.writes, periods, holds_moves)).await?)
            }
            Method::Locate => {
                let (outcome, id) = Box::pin(locate(attempt, self, plan.writes)).await?;
                // A retry finds no document, and may follow a try that ended before the old versions were erased.
                match id
                    .or(named_id(self.filter).map(ValueBuf::new))
                    .filter(|_| plan.erases_versions && outcome.count > 0)
                {
                    Some(id) => Begun::Deleted(outcome, id),
                    None => Begun::Done(outcome),
                }
            }
            Method::ById => match Box::pin(Page::first(attempt, self)).await? {
                page if page.ids.is_empty() => Begun::Done(Box::pin(without_matches(attempt, self)).await?),
                page => Begun::ById(page),
            },
        })
    }

    /// Its upsert has been taken back. Another attempt finds the holder of the key, unless the server has the upsert on record.
    fn amend(&mut self, result: &mut Attempted<Begun>, taken_back: BTreeMap<usize, DocBuf>, is_retryable: bool) {
        if let Some(error) = taken_back.into_values().next() {
            *result = Err(if is_retryable { Stop::Failed(error) } else { Stop::Retry(Retry::Again) });
        }
    }
}

/// The statements from `first` on that need only the open period, and so go in one command.
struct Group<'g> {
    statements: &'g [Statement<'g>],
    first: usize,
    result: &'g mut BatchResult,
}

impl Step for Group<'_> {
    /// How many of them have ended. The next one may have to run alone.
    type Output = usize;

    async fn attempt(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<usize> {
        let (cx, statements, open) = (attempt.cx, &self.statements[self.first..], attempt.cx.layout().open());
        let (mut entries, mut bytes) = (Vec::new(), 0);
        for statement in statements.iter().take(GROUP) {
            let plan = UpdatePlan::new(cx, statement);
            if plan.sole_period(cx, statement).is_none_or(|period| period.name != open.name) {
                break;
            }
            attempt.request_rolls(plan.roll)?;
            let entry = statement.entry(cx.routing.live(open, statement.filter).as_doc(), statement.upsert);
            bytes += entry.size();
            if bytes > MAX_DOCUMENT {
                break;
            }
            entries.push(entry);
        }
        if entries.len() < 2 || !attempt.has_lease() {
            return Ok(0);
        }
        let (statements, Statement { form, options, .. }) = (&statements[..entries.len()], statements[0]);
        let ids = numbering(cx.is_retryable(), statements.iter().map(|statement| statement.id));
        let command = within_lease(
            attempt,
            doc! { (form.name()): &open.name, "ordered": true, "stmtIds": ids }.and(options),
            statements,
        );
        let entries: Vec<_> = entries.iter().map(DocBuf::as_doc).collect();
        let reply = accepted(attempt.write(open, form == Form::Update, command, Some((form.list(), &entries))).await?)?;

        let reply = WriteReply(reply.body());
        let ended = match reply.errors().next() {
            None => entries.len(),
            Some((_, error)) if cx.in_transaction() && attempt.met_fence(open, error.as_doc()) => {
                return Err(attempt.blocked(Some(open)));
            }
            // These may not stand when the statement runs alone.
            Some((at, error)) if attempt.met_fence(open, error.as_doc()) || missed_deadline(error.as_doc()) => at,
            Some((at, error)) if !cx.in_transaction() && Code::DuplicateKey.is_in(error.as_doc()) => at,
            Some((at, error)) => {
                self.result.errors.insert(self.first + at, error);
                at + 1
            }
        };
        self.result.add(self.first, reply);
        // Without a lease, a statement may have missed a document in a period that opened meanwhile.
        if !attempt.progress.late.is_empty() || (ended > 0 && !attempt.stands().await?) {
            Err(in_doubt().into())
        } else {
            Ok(ended)
        }
    }
}
