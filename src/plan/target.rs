//! What every planner of a write is given, and which period takes a new document.

use super::{Routing, TargetPeriod};
use crate::{
    model::{Layout, Period, Placement, Slot},
    upstream::Capabilities,
    value::Millis,
};

#[derive(Clone, Copy)]
pub struct WriteContext<'a> {
    pub routing: &'a Routing,
    /// The same as the routing's layout, except in a transaction, which keeps the layout that it began with.
    pub current: &'a Layout,
    pub can: &'a Capabilities,
    pub in_transaction: bool,
    pub is_retryable: bool,
    /// The request has a `maxTimeMS`.
    pub has_time_limit: bool,
    /// False only in tests that take this safeguard out.
    pub probes_keys: bool,
    pub rolls: Rolls,
}

/// What a command knows of rolls, which decides whether it waits for another.
#[derive(Clone, Copy, Default)]
pub struct Rolls {
    /// A period began a moment ago, and the roll to it has been requested.
    pub is_under_way: bool,
    /// When the command first waited for a roll.
    pub first_wait: Option<Millis>,
    /// The last roll that it waited for did not come in time.
    pub timed_out: bool,
}

/// A roll that a write calls for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Roll {
    /// The write waits for it, and is then planned again.
    First(Slot),
    /// A transaction cannot wait, so it writes to the open period.
    AfterCommit(Slot),
}

/// The period that takes a new document.
#[derive(Debug, PartialEq)]
pub struct Target<'a> {
    pub period: &'a Period,
    pub roll: Option<Roll>,
}

impl Target<'_> {
    /// Whether a write can go to `period` now.
    pub fn is(&self, period: &Period) -> bool {
        self.period.name == period.name && !matches!(self.roll, Some(Roll::First(_)))
    }
}

impl<'a> WriteContext<'a> {
    pub fn layout(self) -> &'a Layout {
        &self.routing.layout
    }

    /// Whether an expired document that is in the way must be kept elsewhere, since nothing may be destroyed now.
    pub fn sets_aside(self) -> bool {
        self.current.sets_aside() || self.routing.is_clock_in_doubt()
    }

    /// Whether each document goes to the period of its own time. No period closes then, and no key is probed.
    pub(super) fn places_by_time(self) -> bool {
        self.layout().rule.placement == Placement::Time
    }

    pub(super) fn target(self, wanted: TargetPeriod<'a>) -> Target<'a> {
        let roll = match wanted {
            TargetPeriod::Existing(period) => return Target { period, roll: None },
            TargetPeriod::New(slot) if self.in_transaction => Some(Roll::AfterCommit(slot)),
            TargetPeriod::New(slot) => self.waits_for(slot).then_some(Roll::First(slot)),
        };
        Target { period: self.layout().open(), roll }
    }

    fn waits_for(self, slot: Slot) -> bool {
        // The present and the retention edge move on during a wait. A write that followed them would never end
        // where rolls take longer than periods.
        let began_since = |first: Millis| {
            let edge = |now| self.layout().rule.edge_of_all(now);
            let is_at_edge = edge(self.routing.now).is_some_and(|edge| slot.holds(edge));
            !self.places_by_time() && (slot.start > first || (is_at_edge && Some(slot.start) > edge(first)))
        };
        // Under live traffic, a roll goes on beside the writes.
        let goes_on_beside = self.rolls.is_under_way && self.routing.has_just_begun(slot);
        !(goes_on_beside || self.rolls.timed_out || self.rolls.first_wait.is_some_and(began_since))
    }
}

#[cfg(test)]
pub(super) mod testing {
    use super::*;
    use crate::{
        doc,
        model::testing::{layout, noon},
        upstream::Topology,
    };

    /// The periods `p0` to `p2` at noon of the last, on a replica set.
    pub struct Scene {
        pub routing: Routing,
        pub can: Capabilities,
        in_transaction: bool,
        is_retryable: bool,
        has_time_limit: bool,
    }

    impl Scene {
        /// `words` may hold `key` for a unique index on `k`, `ttl` for a TTL index on `t`, `time`, `lineage`, `sharded`,
        /// `moves`, `standalone`, `documentdb`, `retryable`, `transaction`, `limited` in time, `watched`, and
        /// `tomorrow` or `expired` for a later time.
        pub fn new(words: &str) -> Self {
            let has = |word| words.split(' ').any(|given| given == word);
            let keys = if has("time") { "placement = 'time'".into() } else { format!("lineage = {}", has("lineage")) };
            let index = has("key").then(|| doc! { "name": "k", "key": doc! { "k": 1 }, "unique": true });
            let ttl = has("ttl").then(|| doc! { "name": "t", "key": doc! { "t": 1 }, "expireAfterSeconds": 1 });
            let mut layout = layout(&keys, index.into_iter().chain(ttl).collect(), 3);
            layout.moves_since = has("moves").then_some(1);
            layout.template.sharding = has("sharded").then(|| doc! { "key": doc! { "_id": "hashed" } });
            if has("watched") {
                layout.announce_watch();
            }
            let day = [("tomorrow", 3), ("expired", 32)].iter().find(|(word, _)| has(word)).map_or(2, |(_, day)| *day);
            let can = match () {
                _ if has("standalone") => Capabilities::mongodb(Topology::Standalone),
                _ if has("sharded") => Capabilities::mongodb(Topology::Router),
                _ if has("documentdb") => Capabilities::documentdb("2.0.1"),
                _ => Capabilities::replica_set(),
            };
            let (in_transaction, is_retryable) = (has("transaction"), has("retryable"));
            Scene {
                routing: Routing::new(layout.into(), noon(day)),
                can,
                in_transaction,
                is_retryable,
                has_time_limit: has("limited"),
            }
        }

        pub fn context(&self) -> WriteContext<'_> {
            let Scene { ref routing, ref can, in_transaction, is_retryable, has_time_limit } = *self;
            let (current, rolls) = (&*routing.layout, Rolls::default());
            WriteContext {
                routing,
                current,
                can,
                in_transaction,
                is_retryable,
                has_time_limit,
                probes_keys: true,
                rolls,
            }
        }

        /// The periods whose names `names` lists.
        pub fn periods(&self, names: &str) -> Vec<&Period> {
            names.split_whitespace().map(|name| self.routing.layout.period(name).unwrap()).collect()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{testing::Scene, *};
    use crate::model::testing::{day, noon};

    #[test]
    fn write_waits_for_a_roll_unless_that_could_not_end_or_is_not_worth_it() {
        let (slot, none) = (day(3), Rolls::default());
        for (words, now, rolls, roll) in [
            ("", noon(3), none, Some(Roll::First(slot))),
            ("transaction", noon(3), none, Some(Roll::AfterCommit(slot))),
            ("", noon(3), Rolls { timed_out: true, ..none }, None),
            ("", noon(3), Rolls { first_wait: Some(noon(2)), ..none }, None),
            ("", noon(3), Rolls { first_wait: Some(noon(3)), ..none }, Some(Roll::First(slot))),
            ("time", noon(3), Rolls { first_wait: Some(noon(2)), ..none }, Some(Roll::First(slot))),
            ("", slot.start + 1, Rolls { is_under_way: true, ..none }, None),
            ("", slot.start + 1, none, Some(Roll::First(slot))),
        ] {
            let mut scene = Scene::new(words);
            scene.routing = Routing::new(scene.routing.layout, now);
            let target = WriteContext { rolls, ..scene.context() }.target(TargetPeriod::New(slot));
            assert_eq!(target, Target { period: scene.routing.layout.open(), roll }, "{words} at {now}");
        }
    }
}
