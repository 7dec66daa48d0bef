//! The periods that a write tries in turn. Once it has missed in a few, one read tells which of the
//! following are worth a command.

use std::collections::VecDeque;

use super::{Attempt, statement::Statement, writer::Writer};
use crate::{
    cursor::{Scan, Selection},
    doc,
    route::{Period, pipeline},
    upstream::Role,
    value::{Doc, Value},
};

/// After this many misses in a row, more are likely.
const MISSES: usize = 2;
/// How many periods one read covers. For fewer, it costs as much as it saves.
const SCOUTED: std::ops::RangeInclusive<usize> = 3..=32;

pub struct Tour<'w> {
    left: VecDeque<&'w Period>,
    /// The periods given since the last hit.
    misses: usize,
    may_scout: bool,
}

impl<'w> Tour<'w> {
    pub fn new(periods: Vec<&'w Period>) -> Self {
        Tour { left: periods.into(), misses: 0, may_scout: true }
    }

    /// Notes that the period last given had a match.
    pub fn hit(&mut self) {
        self.misses = 0;
    }

    pub async fn next(
        &mut self,
        writer: &mut Writer<'w, '_>,
        statement: &Statement<'_>,
    ) -> Attempt<Option<&'w Period>> {
        while self.misses >= MISSES && self.may_scout {
            // Documents move into the others, so those are always tried.
            let closed = self.left.iter().copied().take(*SCOUTED.end()).take_while(|period| period.is_closed());
            let closed: Vec<_> = closed.collect();
            if !SCOUTED.contains(&closed.len()) {
                break;
            }
            let Some(matching) = Box::pin(writer.scout(statement, &closed)).await? else {
                self.may_scout = false;
                break;
            };
            // The search for one document ends at its first match.
            let known = matching.first().filter(|_| !statement.multi).map_or(closed.len(), |first| first + 1);
            let mut places = 0..;
            self.left.retain(|_| places.next().is_some_and(|place| place >= known || matching.contains(&place)));
            if !matching.is_empty() {
                break;
            }
        }
        self.misses += 1;
        Ok(self.left.pop_front())
    }
}

impl Writer<'_, '_> {
    /// The places of those `periods` that have a match, or of the first if one will do. None if a read cannot tell.
    async fn scout(&mut self, statement: &Statement<'_>, periods: &[&Period]) -> Attempt<Option<Vec<usize>>> {
        // These can match other documents each time.
        let varies = |value: Value| value.as_doc().is_some_and(|doc| doc.has("$expr") || doc.has("$sampleRate"));
        let can = self.call.exchange.can();
        let is_possible = can.is_mongodb()
            && can.has_unions()
            && !self.in_transaction()
            && !pipeline::mentions(statement.filter.into(), &varies);
        let arguments = self.query(statement).arguments.as_doc().without(&["sort"]);
        let scan = Scan { selection: Selection::Filter(statement.filter.to_buf()), arguments };
        let Some(branch) = scan.branch(Some(1)).filter(|branch| is_possible && pipeline::fits(periods, branch)) else {
            return Ok(None);
        };
        let named = |period: &Period| {
            branch.clone().with(doc! { "$project": doc! { "_id": doc! { "$literal": &period.name } } })
        };
        let stages =
            pipeline::union_of(self.view(), periods, &named).with((!statement.multi).then(|| doc! { "$limit": 1 }));
        let command = scan.union_command(periods[0], stages, periods.len() + 1);
        self.call.exchange.touch(periods.len() - 1);
        let reply = self.call.exchange.send(Role::Aside, command, None).await?;
        let place = |row: Doc| periods.iter().position(|period| row.str("_id") == Some(&period.name));
        // The user may have no right to read. Any other failure is left for the writes to meet.
        let cursor = reply.body().doc("cursor").filter(|cursor| cursor.int("id") == Some(0));
        Ok(cursor.and_then(|cursor| cursor.array("firstBatch").docs().map(place).collect()))
    }
}
