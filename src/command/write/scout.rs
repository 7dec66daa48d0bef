//! One read that tells a write which closed periods are worth a command of their own.

use std::ops::RangeInclusive;

use super::{Attempt, writer::Writer};
use crate::{
    array, doc,
    model::Period,
    plan::pipeline,
    upstream::Role,
    value::{Doc, DocBuf},
    wire::MAX_DOCUMENT,
};

/// How many periods one read covers. For fewer, it costs as much as it saves.
pub const SCOUTED: RangeInclusive<usize> = 3..=32;

impl Writer<'_, '_> {
    /// Whether so many periods can be scouted, with filters of `bytes` in all.
    pub fn can_scout(&self, periods: usize, bytes: usize) -> bool {
        let has_unions = self.call.exchange.can().has_cheap_unions() && !self.in_transaction();
        has_unions && SCOUTED.contains(&periods) && bytes < MAX_DOCUMENT / 16
    }

    /// The places of those `periods` that have a match for their `filter`, or of only the first that has. None if
    /// the read fails: the user may have no right to it, and any other failure is left for the write to meet.
    pub async fn scout(
        &mut self,
        periods: &[&Period],
        filter: impl Fn(&Period) -> DocBuf,
        options: Doc<'_>,
        only_first: bool,
    ) -> Attempt<Option<Vec<usize>>> {
        let one = doc! { "$limit": 1 };
        let branch = |period: &Period| {
            let name = doc! { "_id": doc! { "$literal": &period.name } };
            array![doc! { "$match": filter(period) }, &one, doc! { "$project": name }]
        };
        let command = doc! {
            "aggregate": &periods[0].name,
            "pipeline": pipeline::union_of(periods, &branch).with(only_first.then_some(&one)),
            "cursor": doc! { "batchSize": periods.len() + 1 },
        };
        self.call.exchange.touch(periods.len() - 1);
        let reply = self.call.exchange.send(Role::Aside, command.and(options), None).await?;
        let place = |row: Doc| periods.iter().position(|period| row.str("_id") == Some(&period.name));
        let cursor = reply.body().doc("cursor").filter(|cursor| cursor.int("id") == Some(0));
        Ok(cursor.and_then(|cursor| cursor.array("firstBatch").docs().map(place).collect()))
    }
}
