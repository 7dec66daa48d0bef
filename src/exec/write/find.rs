//! The reads that a write makes.

use std::collections::VecDeque;

use super::snapshot::{Snapshot, rows_of};
use super::{Attempt, Attempted, Stop};
use crate::{
    array, doc,
    exec::cursor::{Merge, drain, on_rows},
    model::{Period, collation_or_simple},
    plan::{
        SearchPlan, Statement,
        pipeline::Window,
        read::{MergePlan, Order},
    },
    upstream::Role,
    value::{Doc, DocBuf, Value, filter::by_id},
};

/// The most periods that are asked for a first match in one round trip.
const READ_AT_ONCE: usize = 64;
/// After this many misses in a row, more are likely.
const MISSES: usize = 2;

/// Every row of the cursor that `command` opens, for results known to be small.
pub async fn rows(attempt: &mut Attempt<'_, '_>, command: DocBuf) -> Attempted<Vec<DocBuf>> {
    drain(&mut attempt.call.exchange, command).await.map_err(Stop::of_read)
}

/// [`rows`] for each of `finds`, in one round trip unless one has more than a batch.
pub async fn rows_of_each(attempt: &mut Attempt<'_, '_>, finds: Vec<DocBuf>) -> Attempted<Vec<Vec<DocBuf>>> {
    let mut all = Vec::new();
    if finds.len() > 1 && attempt.cx.can.takes_pipelined_commands() {
        for reply in Snapshot::None.read(attempt, finds.clone()).await? {
            let (rows, false) = rows_of(&reply)? else { break };
            all.push(rows.docs().map(Doc::to_buf).collect());
        }
    }
    for find in finds.into_iter().skip(all.len()) {
        all.push(rows(attempt, find).await?);
    }
    Ok(all)
}

/// The document of `period` that has this `_id`, live or not.
pub async fn by_own_id(attempt: &mut Attempt<'_, '_>, period: &Period, id: Value<'_>) -> Attempted<Option<DocBuf>> {
    Ok(rows(attempt, doc! { "find": &period.name, "filter": by_id(Some(id)), "limit": 1 }).await?.pop())
}

type Found<'w> = Option<(&'w Period, DocBuf)>;

/// The first row of `plan`, which searches for the statement's match, and its period. The periods are read together.
pub async fn first<'w>(
    attempt: &mut Attempt<'w, '_>,
    statement: &Statement<'_>,
    mut plan: MergePlan,
    snapshot: &mut Snapshot,
) -> Attempted<Found<'w>> {
    let (routing, periods) = (attempt.cx.routing, &attempt.cx.layout().periods);
    // An error in a period that the statement need not have reached would abort its transaction.
    if !attempt.cx.can.takes_pipelined_commands() || (attempt.cx.in_transaction && statement.filter_may_fail()) {
        let found = Merge::new(routing, plan).first(&mut attempt.call.exchange).await.map_err(Stop::of_read)?;
        return Ok(found.map(|(at, doc)| (&periods[at], doc)));
    }
    let mut best: Option<(usize, DocBuf)> = None;
    let is_settled = |plan: &MergePlan, best: &Option<(usize, DocBuf)>| {
        best.as_ref().is_some_and(|(_, row)| plan.precedes_unopened(routing, key_of(plan, row.as_doc())))
    };
    while !plan.periods.is_empty() && !is_settled(&plan, &best) {
        let next: Vec<_> = plan.periods.drain(..plan.periods.len().min(READ_AT_ONCE)).collect();
        let find = |at: &usize| plan.scan.command(routing, &periods[*at], Window { skip: 0, limit: Some(1) }, 1, false);
        let replies = snapshot.read(attempt, next.iter().map(find).collect()).await?;
        for (at, reply) in next.into_iter().zip(&replies) {
            let Some(row) = rows_of(reply)?.0.docs().next() else { continue };
            let Some(order) = &plan.order else { return Ok(Some((&periods[at], row.to_buf()))) };
            // Of equal rows the older comes first, or last going down.
            let precedes = |(other, best): &(usize, DocBuf)| {
                let age = if matches!(order.leading(), Some((_, true))) { other.cmp(&at) } else { at.cmp(other) };
                order.compare(key_of(&plan, row), key_of(&plan, best.as_doc()), 0).then(age).is_lt()
            };
            if best.as_ref().is_none_or(precedes) {
                best = Some((at, row.to_buf()));
            }
        }
    }
    let hidden: Vec<_> = plan.hidden.iter().map(String::as_str).collect();
    Ok(best.map(|(at, row)| (&periods[at], row.as_doc().without(&hidden))))
}

/// What the order of `plan` compares of `row`.
fn key_of<'r>(plan: &MergePlan, row: Doc<'r>) -> Doc<'r> {
    let is_keyed = plan.order.as_ref().is_some_and(|order| order.is_keyed);
    if is_keyed { row.get(Order::KEY).and_then(Value::nested).unwrap_or(Doc::EMPTY) } else { row }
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
