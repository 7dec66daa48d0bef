//! The reads that a write makes.

use std::collections::VecDeque;

use super::{Attempt, Attempted, Stop};
use crate::{
    array, doc,
    exec::cursor::{Merge, drain, on_rows},
    model::{Period, collation_or_simple},
    plan::{SearchPlan, Statement},
    upstream::Role,
    value::{Doc, DocBuf, Value, filter::by_id},
};

/// After this many misses in a row, more are likely.
const MISSES: usize = 2;

/// Every row of the cursor that `command` opens, for results known to be small.
pub async fn rows(attempt: &mut Attempt<'_, '_>, command: DocBuf) -> Attempted<Vec<DocBuf>> {
    drain(&mut attempt.call.exchange, command).await.map_err(Stop::of_read)
}

/// The document of `period` that has this `_id`, live or not.
pub async fn by_own_id(attempt: &mut Attempt<'_, '_>, period: &Period, id: Value<'_>) -> Attempted<Option<DocBuf>> {
    Ok(rows(attempt, doc! { "find": &period.name, "filter": by_id(Some(id)), "limit": 1 }).await?.pop())
}

type Found<'w> = Option<(&'w Period, DocBuf)>;

/// The statement's first match in any period, and that period. `recent` says that matches gather in the open period.
pub async fn first<'w>(attempt: &mut Attempt<'w, '_>, statement: &Statement<'_>, recent: bool) -> Attempted<Found<'w>> {
    let plan = statement.query().find(attempt.cx.routing, attempt.call.context(), recent).map_err(Stop::unsupported)?;
    let found = Merge::new(attempt.cx.routing, plan).first(&mut attempt.call.exchange).await.map_err(Stop::of_read)?;
    Ok(found.map(|(at, doc)| (&attempt.cx.layout().periods[at], doc)))
}

pub async fn first_in(attempt: &mut Attempt<'_, '_>, of: &Statement<'_>, period: &Period) -> Attempted<Option<DocBuf>> {
    let plan = of.query().find_in(attempt.cx.routing, attempt.call.context(), &[period]);
    let found = Merge::new(attempt.cx.routing, plan).first(&mut attempt.call.exchange).await.map_err(Stop::of_read)?;
    Ok(found.map(|(_, doc)| doc))
}

/// What the server makes of `doc` with `stages`.
pub async fn evaluate(
    attempt: &mut Attempt<'_, '_>,
    doc: Doc<'_>,
    stages: Doc<'_>,
    options: DocBuf,
) -> Attempted<Option<DocBuf>> {
    let (exchange, layout) = (&mut attempt.call.exchange, attempt.cx.layout());
    let (collection, stages) = on_rows(exchange, layout, &array![doc], stages).await.map_err(Stop::of_read)?;
    let command = doc! { "aggregate": collection, "pipeline": stages, "cursor": doc! {} };
    Ok(rows(attempt, command.and(options.as_doc())).await?.pop())
}

/// Whether `doc` matches `filter`, if there is one.
pub async fn satisfies(
    attempt: &mut Attempt<'_, '_>,
    doc: Doc<'_>,
    filter: Option<Doc<'_>>,
    collation: Option<Doc<'_>>,
) -> Attempted<bool> {
    let Some(filter) = filter else { return Ok(true) };
    let stages = array![doc! { "$match": filter }, doc! { "$count": "n" }];
    Ok(evaluate(attempt, doc, stages.as_doc(), doc! { "collation": collation_or_simple(collation) }).await?.is_some())
}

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
