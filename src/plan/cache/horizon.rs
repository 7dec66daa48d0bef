//! Caching a period that may have expired documents, as one does that took a few with very old times. Its result holds
//! for as long as no further document of it expires.

use crate::{
    array, doc,
    model::{Cutoff, Period},
    plan::Routing,
    value::{Doc, DocBuf, Millis, filter::no_match},
};

/// A horizon is this part of a period's length, so that only a period at the edge of retention is likely to cross it.
const PART_OF_A_PERIOD: Millis = 24;
const LONGEST: Millis = 3_600_000;

/// A stretch of time that begins now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Horizon {
    from: Millis,
    until: Millis,
}

impl Horizon {
    /// None if the command that `period` gets does not depend on the time.
    pub fn of(routing: &Routing, period: &Period) -> Option<Self> {
        let layout = &routing.layout;
        let length = (layout.period_length().longest() / PART_OF_A_PERIOD).min(LONGEST);
        let horizon = || Horizon { from: routing.now, until: routing.now + length };
        (routing.expired(period) != layout.rule.old_versions()).then(horizon)
    }

    pub fn length(self) -> Millis {
        self.until - self.from
    }

    pub fn covers(self, cutoff: Cutoff) -> bool {
        (self.from..=self.until).contains(&cutoff.now)
    }

    /// The `count` that is zero if no document of `period` expires within it. `options` are those of the read.
    pub fn probe(self, routing: &Routing, period: &Period, options: Doc) -> DocBuf {
        let layout = &routing.layout;
        let [before, after] = [self.from, self.until].map(|time| layout.rule.expired(layout.cutoff(period, time)));
        let clauses = array![after.unwrap_or_else(no_match), before.map(|expired| doc! { "$nor": array![expired] })];
        doc! { "count": &period.name, "query": doc! { "$and": clauses }, "limit": 1, "collation": options.get("collation") }
    }
}
