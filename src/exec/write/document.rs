//! Updating a document that has been read, or upserting one: predict its keys, probe them, move it, and write.

use super::{
    apply::{Outcome, apply},
    attempt::Attempt,
    eviction::retry_false_duplicate,
    find,
    moves::Move,
    own_transaction::OwnTransaction,
    stop::{Attempted, Retry, Stop},
    unique::{KeyProbe, duplicate_error},
};
use crate::{
    doc,
    model::Period,
    plan::{
        Statement, one_of, seeding,
        unique::{Conflicts, probes_after, probes_for},
        update::{DocumentPlan, Prediction, UpsertPlan},
    },
    value::{
        Doc, DocBuf, Value,
        filter::{both, no_match},
    },
};

/// What a statement will make of a document.
struct Predicted {
    after: DocBuf,
    /// Holds while the document is as the prediction took it to be.
    guard: DocBuf,
    /// The statement would give another result next time, so this one must be sent in its place.
    is_volatile: bool,
}

/// Changes `before`, which was found in `period`. Ends the attempt if it is no longer as it was found.
pub async fn change<'w>(
    attempt: &mut Attempt<'w, '_>,
    statement: &Statement<'_>,
    period: &'w Period,
    before: Doc<'_>,
) -> Attempted<Outcome> {
    if period.is_next() {
        // The roll is further on than this proxy knows, and the open period's keys would not be probed.
        return Err(attempt.blocked(None));
    }
    let (id, cx) = (before.get("_id"), attempt.cx);
    let (filter, prediction) = (statement.pinned_to(id), Prediction::of_update(cx, statement, period, before));
    let prepared = async {
        let predicted = predict(attempt, statement, &prediction, period, filter.as_doc(), Some(before)).await?;
        let after = predicted.as_ref().map(|predicted| predicted.after.as_doc());
        let plan = DocumentPlan::new(cx, statement, period, before, &prediction, after);
        if let Some(after) = after.filter(|_| plan.probes_keys) {
            require_free_keys(attempt, after, cx.layout().open(), id).await?;
        }
        let moving = Move { from: period, doc: before, bypasses_validation: statement.bypasses_validation() };
        Ok((moving.relocate(attempt, plan.relocation).await?, predicted))
    };
    let (period, predicted) = match prepared.await {
        Err(Stop::Failed(error)) => return fail_unless_done(attempt, statement, no_match().as_doc(), error).await,
        prepared => prepared?,
    };
    let filter = both(filter.as_doc(), predicted.as_ref().map(|predicted| predicted.guard.as_doc()));
    let fixed = predicted
        .filter(|predicted| predicted.is_volatile)
        .map(|predicted| statement.with_result(before, predicted.after.as_doc()));
    let statement = Statement { fields: fixed.as_ref().map_or(statement.fields, DocBuf::as_doc), ..*statement };
    let outcome = apply(attempt, &statement, period, filter.as_doc(), false).await?;
    if let Some(id) = id.filter(|_| prediction == Prediction::Afterwards && outcome.error.is_none()) {
        probe_afterwards(attempt, period, id, false).await?;
    }
    if outcome.is_final() { Ok(outcome) } else { Err(Stop::Retry(Retry::Again)) }
}

/// Ends an upsert that has found no match in the other periods. `filter` may still match in its target.
pub async fn upsert(attempt: &mut Attempt<'_, '_>, statement: &Statement<'_>, filter: Doc<'_>) -> Attempted<Outcome> {
    let UpsertPlan { target, prediction } = UpsertPlan::new(attempt.cx, statement);
    attempt.request_rolls(target.roll)?;
    let (period, only_inserts) = (target.period, seeding(filter));
    let prepared = async {
        let predicted = predict(attempt, statement, &prediction, period, only_inserts.as_doc(), None).await?;
        if let Some(predicted) = &predicted {
            require_free_keys(attempt, predicted.after.as_doc(), period, None).await?;
        }
        Ok(predicted.filter(|predicted| predicted.is_volatile))
    };
    let volatile = match prepared.await {
        Err(Stop::Failed(error)) => return fail_unless_done(attempt, statement, filter, error).await,
        prepared => prepared?,
    };
    // A result that is sent in place of the update is that of an insert, so it must not be applied to a match.
    let outcome = apply(attempt, statement, period, filter, volatile.is_none()).await?;
    if let Some(predicted) = volatile.filter(|_| !outcome.is_final()) {
        let fields = statement.with_result(Doc::EMPTY, predicted.after.as_doc());
        return apply(
            attempt,
            &Statement { fields: fields.as_doc(), ..*statement },
            period,
            only_inserts.as_doc(),
            true,
        )
        .await;
    }
    if let Some(id) = outcome.upserted.as_ref().filter(|_| prediction == Prediction::Afterwards) {
        probe_afterwards(attempt, period, id.as_value(), true).await?;
    }
    Ok(outcome)
}

/// What the statement makes of `before`, which `filter` names in `period`; or without `before`, what it upserts.
async fn predict(
    attempt: &mut Attempt<'_, '_>,
    statement: &Statement<'_>,
    prediction: &Prediction,
    period: &Period,
    filter: Doc<'_>,
    before: Option<Doc<'_>>,
) -> Attempted<Option<Predicted>> {
    let (after, is_volatile) = match prediction {
        Prediction::Unneeded | Prediction::Afterwards => return Ok(None),
        Prediction::Literal { after, guard } => {
            return Ok(Some(Predicted { after: after.clone(), guard: guard.clone(), is_volatile: false }));
        }
        Prediction::Impossible => {
            let cause = "an update that computes a unique key, or the time under `placement = \"time\"`, where it \
                         cannot be rehearsed in a transaction; give the value with $set, or use a replica set";
            return Err(Stop::unsupported(cause));
        }
        Prediction::Read { is_volatile } => {
            let options = doc! { "collation": statement.fields.get("collation"), "let": statement.variables() };
            let stages = statement.change.reshaping_stages().unwrap_or(Doc::EMPTY);
            (find::evaluate(attempt, before.unwrap_or(Doc::EMPTY), stages, options).await?, *is_volatile)
        }
        Prediction::DryRun { is_volatile } => {
            (dry_run(attempt, statement, period, filter, before.is_none()).await?, *is_volatile)
        }
    };
    let after = after.ok_or(Stop::Retry(Retry::Again))?;
    Ok(Some(Predicted { after, guard: one_of(before.into_iter()), is_volatile }))
}

/// The document that the statement would leave in `period`, learnt by running it and aborting.
async fn dry_run(
    attempt: &mut Attempt<'_, '_>,
    statement: &Statement<'_>,
    period: &Period,
    filter: Doc<'_>,
    upsert: bool,
) -> Attempted<Option<DocBuf>> {
    let command = doc! {
        "findAndModify": &period.name,
        // The filter of an upsert matches nothing, and can take no `$expr`.
        "query": if upsert { filter.to_buf() } else { attempt.cx.routing.live(period, filter) },
        "update": statement.fields.get(statement.form.update_field()),
        "upsert": upsert,
        "new": true,
        "let": statement.variables(),
        "bypassDocumentValidation": statement.bypasses_validation().then_some(true),
    };
    let command = command.and(statement.fields.only(&["arrayFilters", "collation"]).as_doc());
    let begun = OwnTransaction::begin(attempt, period, command).await;
    if let Err(Stop::Failed(error)) = &begun {
        retry_false_duplicate(attempt, period, error.as_doc()).await?;
    }
    let (transaction, reply) = begun?;
    transaction.abort(attempt).await?;
    Ok(reply.body().doc("value").map(Doc::to_buf))
}

/// Fails if another period holds a key of `doc`, which is to be in `target`. `own` is its `_id` if it exists already.
async fn require_free_keys<'w>(
    attempt: &mut Attempt<'w, '_>,
    doc: Doc<'_>,
    target: &'w Period,
    own: Option<Value<'_>>,
) -> Attempted<()> {
    let probes = probes_for(attempt.cx, &[doc], target);
    let conflicts = KeyProbe::new(&[doc], own).before_writing(attempt, &probes, target).await?;
    fail_on(attempt, conflicts).await
}

/// Fails if a closed period holds a key of the document that the client's transaction has just written.
async fn probe_afterwards(
    attempt: &mut Attempt<'_, '_>,
    period: &Period,
    id: Value<'_>,
    is_new: bool,
) -> Attempted<()> {
    let Some(after) = find::by_own_id(attempt, period, id).await? else { return Ok(()) };
    let probes = probes_after(attempt.cx, after.as_doc());
    let conflicts = KeyProbe::new(&[after.as_doc()], (!is_new).then_some(id)).run(attempt, &probes).await?;
    fail_on(attempt, conflicts).await
}

async fn fail_on(attempt: &mut Attempt<'_, '_>, conflicts: Conflicts<'_, '_>) -> Attempted<()> {
    let Some(conflict) = conflicts.get(&0) else { return Ok(()) };
    Err(Stop::Failed(duplicate_error(attempt, conflict).await?))
}

/// Gives `error`, unless the statement is a retry of one that succeeded, or `filter` now matches in the open period.
/// Either way the database has authorised it.
async fn fail_unless_done(
    attempt: &mut Attempt<'_, '_>,
    statement: &Statement<'_>,
    filter: Doc<'_>,
    error: DocBuf,
) -> Attempted<Outcome> {
    let outcome = apply(attempt, statement, attempt.cx.layout().open(), filter, false).await?;
    if outcome.is_final() { Ok(outcome) } else { Err(Stop::Failed(error)) }
}
