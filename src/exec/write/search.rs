//! Finding out with one read which closed periods have a match, and so are worth a command of their own.

use std::{collections::VecDeque, ops::RangeInclusive};

use super::{Attempt, Attempted};
use crate::{
    array, doc,
    model::Period,
    plan::{Statement, UnionFor, pipeline},
    upstream::Role,
    value::{Doc, DocBuf, Value},
};

/// How many periods one read covers. For fewer, it costs as much as it saves.
pub const SEARCHED: RangeInclusive<usize> = 3..=32;
/// After this many misses in a row, more are likely.
const MISSES: usize = 2;

/// The positions of those `periods` that have a match for their filter, or of only the first that has. None if the
/// read fails: the user may have no right to it, and any other failure is left for the write to meet.
pub async fn matching_periods(
    attempt: &mut Attempt<'_, '_>,
    periods: &[&Period],
    filters: &[DocBuf],
    options: Doc<'_>,
    only_first: bool,
) -> Attempted<Option<Vec<usize>>> {
    let (one, position) = (doc! { "$limit": 1 }, |name: &str| periods.iter().position(|period| period.name == name));
    let branch = |period: &Period| {
        let name = doc! { "_id": doc! { "$literal": &period.name } };
        array![doc! { "$match": position(&period.name).map(|at| &filters[at]) }, &one, doc! { "$project": name }]
    };
    let command = doc! {
        "aggregate": &periods[0].name,
        "pipeline": pipeline::union_of(periods, &branch).with(only_first.then_some(&one)),
        "cursor": doc! { "batchSize": periods.len() + 1 },
    };
    attempt.call.exchange.touch(periods.len() - 1);
    let reply = attempt.call.exchange.send(Role::NoSession, command.and(options), None).await?;
    let cursor = reply.body().doc("cursor").filter(|cursor| cursor.int("id") == Some(0));
    Ok(cursor.and_then(|cursor| cursor.array("firstBatch").docs().map(|row| position(row.str("_id")?)).collect()))
}

/// The most periods that one read can search, each with a filter of `bytes`.
pub fn search_width(attempt: &Attempt, options: Doc, bytes: usize) -> usize {
    attempt.call.context().union_width(UnionFor::Rows, attempt.cx.layout(), options, bytes).min(*SEARCHED.end())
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
        let (statement, options) = (self.statement, self.statement.query().arguments.as_doc().without(&["sort"]));
        let width = search_width(attempt, options.as_doc(), statement.filter.bytes().len());
        // Documents move into the periods that are not closed. And a write must come last, to wait for the write concern.
        let ahead = self.left.iter().copied().take(width.min(self.left.len().saturating_sub(1)));
        let closed: Vec<_> = ahead.take_while(|period| period.is_closed()).collect();
        // These can match other documents each time.
        let varies = |value: Value| value.as_doc().is_some_and(|doc| doc.has("$expr") || doc.has("$sampleRate"));
        if !SEARCHED.contains(&closed.len())
            || !attempt.cx.can.has_one_write_history()
            || pipeline::mentions(statement.filter.into(), &varies)
        {
            return Ok(false);
        }
        let filters: Vec<_> = closed.iter().map(|period| attempt.cx.routing.live(period, statement.filter)).collect();
        let matching = matching_periods(attempt, &closed, &filters, options.as_doc(), !statement.multi).await?;
        self.may_skip = matching.is_some();
        let Some(matching) = matching else { return Ok(false) };
        // A union reads its branches in order, so those before the first match have none.
        let known = matching.first().filter(|_| !statement.multi).map_or(closed.len(), |first| first + 1);
        let mut positions = 0..;
        self.left.retain(|_| positions.next().is_some_and(|at| at >= known || matching.contains(&at)));
        Ok(matching.is_empty())
    }
}
