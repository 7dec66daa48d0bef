//! Skipping the periods that have no match for a write.

use std::collections::VecDeque;

use super::{Attempt, Attempted};
use crate::{
    model::Period,
    plan::{SearchPlan, Statement},
    upstream::Role,
    value::Doc,
};

/// After this many misses in a row, more are likely.
const MISSES: usize = 2;

/// The positions of the plan's periods that have a match. None if the read fails: the user may have no right to it, and
/// any other failure is left for the write to meet.
pub async fn matching_periods(attempt: &mut Attempt<'_, '_>, plan: SearchPlan<'_>) -> Attempted<Option<Vec<usize>>> {
    attempt.call.exchange.touch(plan.periods.len() - 1);
    let reply = attempt.call.exchange.send(Role::NoSession, plan.command, None).await?;
    let position = |row: Doc| plan.periods.iter().position(|period| row.str("_id") == Some(&period.name));
    let cursor = reply.body().doc("cursor").filter(|cursor| cursor.int("id") == Some(0));
    Ok(cursor.and_then(|cursor| cursor.array("firstBatch").docs().map(position).collect()))
}

/// The periods that a statement tries in turn. Once it has missed in a few, those without a match are skipped.
pub struct PeriodSearch<'w, 's> {
    statement: &'s Statement<'s>,
    left: VecDeque<&'w Period>,
    /// The periods given since the last hit.
    misses: usize,
    /// False once a read has failed.
    may_skip: bool,
}

impl<'w, 's> PeriodSearch<'w, 's> {
    pub fn new(periods: Vec<&'w Period>, statement: &'s Statement) -> Self {
        PeriodSearch { statement, left: periods.into(), misses: 0, may_skip: true }
    }

    /// Notes how many matches the period last given had.
    pub fn note_hits(&mut self, hits: usize) {
        self.misses = if hits > 0 { 0 } else { self.misses };
    }

    pub async fn next(&mut self, attempt: &mut Attempt<'w, '_>) -> Attempted<Option<&'w Period>> {
        while self.misses >= MISSES && self.may_skip && Box::pin(self.skip_ahead(attempt)).await? {}
        self.misses += 1;
        Ok(self.left.pop_front())
    }

    /// Searches the next periods, and leaves out those with no match. True if none had one.
    async fn skip_ahead(&mut self, attempt: &mut Attempt<'w, '_>) -> Attempted<bool> {
        let Some(plan) = SearchPlan::for_statement(attempt.cx, self.statement, &self.left) else { return Ok(false) };
        let (searched, matching) = (plan.periods.len(), matching_periods(attempt, plan).await?);
        self.may_skip = matching.is_some();
        let Some(matching) = matching else { return Ok(false) };
        // A union reads its branches in order, so those before the first match have none.
        let known = matching.first().filter(|_| !self.statement.multi).map_or(searched, |first| first + 1);
        let mut positions = 0..;
        self.left.retain(|_| positions.next().is_some_and(|at| at >= known || matching.contains(&at)));
        Ok(matching.is_empty())
    }
}
