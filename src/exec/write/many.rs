//! An `updateMany` or `deleteMany` that each period runs as it is.

use super::{
    apply::{Outcome, apply},
    attempt::Attempt,
    document::upsert,
    find,
    moves::await_unbounded_times,
    search::PeriodSearch,
    stop::{Attempted, Retry, Stop, in_doubt},
};
use crate::{
    model::{Layout, Period},
    plan::{Statement, seeding, update::Writes},
};

/// Whatever can end the attempt for a retry comes before the first write, since an update cannot be run twice.
pub async fn each_period<'w>(
    attempt: &mut Attempt<'w, '_>,
    statement: &Statement<'_>,
    writes: Writes,
    mut periods: Vec<&'w Period>,
    holds_moves: bool,
) -> Attempted<Outcome> {
    for at in (0..periods.len()).rev().filter(|_| writes.time) {
        if periods[at].is_closed()
            && let Err(retry) = await_unbounded_times(attempt, periods[at])
        {
            // A period without a match can keep its zone.
            match find::first_in(attempt, &statement.query(), periods[at]).await? {
                Some(_) => return Err(retry),
                None => drop(periods.remove(at)),
            }
        }
    }
    let hold = attempt.progress.waits.hold.as_ref().map(|hold| hold.entry);
    let is_held = |layout: &Layout| hold.is_some_and(|hold| layout.move_holds.contains(&hold));
    if holds_moves && periods.len() > 1 && !is_held(attempt.cx.current) {
        return Err(Stop::Retry(Retry::HoldMoves));
    }
    periods.iter().try_for_each(|period| attempt.admit(period, !statement.is_delete()))?;

    let (mut search, mut total) = (PeriodSearch::new(periods), Outcome::default());
    while let Some(period) = search.next(attempt, statement).await? {
        let outcome = match apply(attempt, statement, period, statement.filter, false).await {
            Err(Stop::Retry(_)) if total.count > 0 => return Err(in_doubt().into()),
            outcome => outcome?,
        };
        if outcome.count > 0 {
            search.hit();
        }
        total.add(outcome);
        if total.error.is_some() {
            return Ok(total);
        }
    }
    // Without a lease, the others may have ended the hold or rolled, and documents may have moved past the statement.
    let lost_hold = !attempt.has_lease() && hold.is_some() && !is_held(&*attempt.call.latest(attempt.scope).await?);
    if lost_hold || !attempt.stands().await? {
        return Err(if total.count > 0 { in_doubt().into() } else { Stop::Retry(Retry::Again) });
    }
    if total.count == 0 && statement.upsert { without_matches(attempt, statement).await } else { Ok(total) }
}

/// Ends a statement that has no match: with its upsert, or with a write by which the database authorises it.
pub async fn without_matches(attempt: &mut Attempt<'_, '_>, statement: &Statement<'_>) -> Attempted<Outcome> {
    let nothing = seeding(statement.filter);
    match statement.upsert {
        true => upsert(attempt, statement, nothing.as_doc()).await,
        false => apply(attempt, statement, attempt.cx.layout().open(), nothing.as_doc(), false).await,
    }
}
