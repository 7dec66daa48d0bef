//! Updating a document that has been read, or upserting one: predict its keys, probe them, move it, and write.

use super::{Attempt, Attempted, Outcome, Stop, apply, find, snapshot::Snapshot};
use super::{moves::Move, own_transaction::OwnTransaction, removal::retry_false_duplicate, unique::KeyProbe};
use crate::{
    doc,
    model::Period,
    plan::{DocumentPlan, Prediction, Statement, UpsertPlan, one_of, probes_after, probes_for, seeding},
    upstream::Fault,
    value::filter::{both, no_match},
    value::{Doc, DocBuf},
    wire::Code,
};

/// Changes `before`, which `snapshot` has found in `period`. Ends the attempt if it is no longer as it was found.
pub async fn change<'w>(
    attempt: &mut Attempt<'w, '_>,
    statement: &Statement<'_>,
    period: &'w Period,
    before: Doc<'_>,
    snapshot: &mut Snapshot,
) -> Attempted<Outcome> {
    if period.is_next() {
        // The roll is further on than this proxy knows, and the open period's keys would not be probed.
        return Err(attempt.blocked(None));
    }
    let filter = statement.pinned_to(before.get("_id"));
    let prediction = Prediction::of_update(attempt.cx, statement, period, before);
    let write = DocumentWrite { attempt, statement, period, before: Some(before), filter, prediction };
    Some(write.run(snapshot).await?).filter(Outcome::is_final).ok_or(Stop::AGAIN)
}

/// Ends an upsert that has found no match in the other periods. `filter` may still match in its target.
pub async fn upsert(attempt: &mut Attempt<'_, '_>, statement: &Statement<'_>, filter: Doc<'_>) -> Attempted<Outcome> {
    let UpsertPlan { target, prediction } = UpsertPlan::new(attempt.cx, statement);
    attempt.request_rolls(target.roll)?;
    let (period, filter) = (target.period, filter.to_buf());
    DocumentWrite { attempt, statement, period, before: None, filter, prediction }.run(&mut Snapshot::None).await
}

struct DocumentWrite<'d, 'w, 'a> {
    attempt: &'d mut Attempt<'w, 'a>,
    statement: &'d Statement<'d>,
    period: &'w Period,
    /// None for an upsert.
    before: Option<Doc<'d>>,
    filter: DocBuf,
    prediction: Prediction,
}

impl DocumentWrite<'_, '_, '_> {
    async fn run(mut self, snapshot: &mut Snapshot) -> Attempted<Outcome> {
        let (prepared, is_upsert) = (self.prepare(snapshot).await, self.before.is_none());
        let DocumentWrite { attempt, statement, period, before, mut filter, prediction } = self;
        let mut statement = *statement;
        let fields;
        match prepared {
            Err(Stop::Failed(error)) => {
                snapshot.release(attempt).await?;
                // It may be a retry of a statement that succeeded, or match in the open period by now. Either way the
                // database must authorise it.
                let (filter, open) = (if is_upsert { filter } else { no_match() }, attempt.cx.layout().open());
                // A failed read has ended the client's transaction, and the driver must not be told to run it again.
                let has_ended = |error: &DocBuf| Code::NoSuchTransaction.is_in(error.as_doc());
                return match apply(attempt, &statement, open, filter.as_doc(), false).await {
                    Err(Stop::Fault(Fault::Refused(refusal))) if has_ended(&refusal.0) => Err(Stop::Failed(error)),
                    Ok(done) if done.error.as_ref().map_or(done.count == 0, has_ended) => Err(Stop::Failed(error)),
                    done => done,
                };
            }
            Ok(Some(after)) if prediction.is_volatile() => {
                if is_upsert {
                    // The result is that of an insert, so it must not be applied to a match.
                    let outcome = apply(attempt, &statement, period, filter.as_doc(), false).await?;
                    if outcome.is_final() {
                        return Ok(outcome);
                    }
                    filter = seeding(filter.as_doc());
                }
                fields = statement.with_result(before.unwrap_or(Doc::EMPTY), after.as_doc());
                statement.fields = fields.as_doc();
            }
            prepared => drop(prepared?),
        }
        let outcome = apply(attempt, &statement, period, filter.as_doc(), is_upsert).await?;
        let own = before.and_then(|before| before.get("_id"));
        let written = own.or(outcome.upserted.as_ref().map(|id| id.as_value())).filter(|_| outcome.error.is_none());
        if let Some(id) = written.filter(|_| prediction == Prediction::Afterwards)
            && let Some(after) = find::by_own_id(attempt, period, id).await?
        {
            let probes = probes_after(attempt.cx, after.as_doc());
            KeyProbe { attempt, docs: &[after.as_doc()], own }.require_free(&probes, period).await?;
        }
        Ok(outcome)
    }

    /// Does all that must come before the write. Gives the document that it will leave, if that has been predicted.
    async fn prepare(&mut self, snapshot: &mut Snapshot) -> Attempted<Option<DocBuf>> {
        if matches!(self.prediction, Prediction::DryRun { .. }) {
            // A session has one transaction at a time.
            snapshot.release(self.attempt).await?;
        }
        let (cx, after) = (self.attempt.cx, self.predict().await?);
        let (predicted, statement) = (after.as_ref().map(DocBuf::as_doc), self.statement);
        let plan =
            |before| (before, DocumentPlan::new(cx, statement, self.period, before, &self.prediction, predicted));
        let plan = self.before.map(plan);
        if let Some(doc) = predicted.filter(|_| plan.as_ref().is_none_or(|(_, plan)| plan.probes_keys)) {
            let (own, target) = self.before.map_or((None, self.period), |doc| (doc.get("_id"), cx.layout().open()));
            let probes = probes_for(cx, &[doc], target);
            KeyProbe { attempt: self.attempt, docs: &[doc], own }.require_free(&probes, target).await?;
        }
        if let Some((doc, plan)) = plan {
            let moving = Move { from: self.period, doc, bypasses_validation: statement.bypasses_validation() };
            self.period = moving.relocate(self.attempt, plan.relocation, snapshot).await?;
        }
        Ok(after)
    }

    /// Also narrows the filter to documents for which the prediction holds.
    async fn predict(&mut self) -> Attempted<Option<DocBuf>> {
        let (statement, mut guard) = (self.statement, self.before.map(|before| one_of([before].into_iter())));
        let after = match &self.prediction {
            Prediction::Unneeded | Prediction::Afterwards => return Ok(None),
            Prediction::Impossible(cause) => return Err(Stop::unsupported(cause)),
            Prediction::Literal { after, guard: same_keys } => {
                guard = Some(same_keys.clone());
                Some(after.clone())
            }
            Prediction::Read { .. } => {
                let options = doc! { "collation": statement.fields.get("collation"), "let": statement.variables() };
                let stages = statement.change.reshaping_stages().unwrap_or(Doc::EMPTY);
                find::evaluate(self.attempt, self.before.unwrap_or(Doc::EMPTY), stages, options).await?
            }
            Prediction::DryRun { .. } => self.run_and_abort().await?,
        };
        self.filter = both(self.filter.as_doc(), guard.as_ref().map(DocBuf::as_doc));
        after.map(Some).ok_or(Stop::AGAIN)
    }

    /// The document that the statement would leave, learnt by running it and aborting.
    async fn run_and_abort(&mut self) -> Attempted<Option<DocBuf>> {
        let (statement, filter, upsert) = (self.statement, self.filter.as_doc(), self.before.is_none());
        let command = doc! {
            "findAndModify": &self.period.name,
            "query": if upsert { seeding(filter) } else { self.attempt.cx.routing.live(self.period, filter) },
            "update": statement.fields.get(statement.form.update_field()),
            "upsert": upsert,
            "new": true,
            "let": statement.variables(),
            "bypassDocumentValidation": statement.bypasses_validation().then_some(true),
        };
        let command = command.and(statement.fields.only(&["arrayFilters", "collation"]).as_doc());
        let error = match OwnTransaction::begin(self.attempt, self.period, command).await {
            Ok(mut run) => return run.abort().await.map(|()| run.reply().body().doc("value").map(Doc::to_buf)),
            Err(Stop::Failed(error)) => error,
            Err(stop) => return Err(stop),
        };
        retry_false_duplicate(self.attempt, self.period, error.as_doc()).await.and(Err(Stop::Failed(error)))
    }
}
