//! A statement that changes one document at most.

use super::{
    apply::{Outcome, apply},
    attempt::Attempt,
    document::{change, upsert},
    find,
    search::PeriodSearch,
    stop::{Attempted, Retry, Stop},
};
use crate::{
    model::Period,
    plan::{
        Statement, seeding,
        update::{OnMiss, Writes},
    },
    value::{Doc, ValueBuf},
};

/// Tries `periods` in turn under one statement id. The server keeps no record of a miss.
pub async fn first_match<'w>(
    attempt: &mut Attempt<'w, '_>,
    statement: &Statement<'_>,
    writes: Writes,
    periods: Vec<&'w Period>,
    on_miss: OnMiss,
) -> Attempted<Outcome> {
    let (mut search, mut miss) = (PeriodSearch::new(periods), None);
    while let Some(period) = search.next(attempt, statement).await? {
        if writes.time && period.is_closed() {
            // The document may have to move first.
            if let Some(doc) = Box::pin(find::first_in(attempt, &statement.query(), period)).await? {
                return Box::pin(change(attempt, statement, period, doc.as_doc())).await;
            }
        } else if miss.insert(apply(attempt, statement, period, statement.filter, false).await?).is_final() {
            return Ok(miss.unwrap_or_default());
        }
    }
    end_unmatched(attempt, statement, statement.filter, on_miss, miss).await
}

/// Reads the document before it is changed. Also gives its `_id`.
pub async fn locate(
    attempt: &mut Attempt<'_, '_>,
    statement: &Statement<'_>,
    writes: Writes,
) -> Attempted<(Outcome, Option<ValueBuf>)> {
    if let Some((period, doc)) = find::first(attempt, &statement.query(), writes.time).await? {
        return Ok((
            change(attempt, statement, period, doc.as_doc()).await?,
            doc.as_doc().get("_id").map(ValueBuf::new),
        ));
    }
    // It may only insert now: for a document that has come since, nothing was predicted.
    let on_miss = if statement.upsert { OnMiss::Upsert } else { OnMiss::Nothing };
    Ok((end_unmatched(attempt, statement, seeding(statement.filter).as_doc(), on_miss, None).await?, None))
}

/// Ends a statement that has found no match. `miss` is the last reply, if it was sent anywhere.
async fn end_unmatched(
    attempt: &mut Attempt<'_, '_>,
    statement: &Statement<'_>,
    filter: Doc<'_>,
    on_miss: OnMiss,
    miss: Option<Outcome>,
) -> Attempted<Outcome> {
    if !attempt.stands().await? {
        return Err(Stop::Retry(Retry::Again));
    }
    match (on_miss, miss) {
        (OnMiss::Upsert, _) => Box::pin(upsert(attempt, statement, filter)).await,
        (OnMiss::Nothing, Some(miss)) => Ok(miss),
        // Without an upsert too: it may be a retry, and only the database can authorise it.
        _ => apply(attempt, statement, attempt.cx.layout().open(), filter, statement.upsert).await,
    }
}
