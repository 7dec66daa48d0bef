//! One rolling collection's status, read from its layout. Pure.

use std::collections::HashMap;

use serde::Serialize;

use super::{Size, Sizes, Time, expiry::expires_at};
use crate::{
    model::{self, Layout, Namespace, Rule, State},
    plan::maintenance::{self, Clock, Obstacle},
};

#[derive(Serialize)]
pub struct Collection<'a> {
    pub namespace: &'a Namespace,
    #[serde(flatten)]
    pub rule: &'a Rule,
    #[serde(flatten)]
    pub size: Option<Size>,
    /// Times at or before this have expired.
    pub edge: Option<Time>,
    /// The start of the oldest period.
    pub oldest: Option<Time>,
    pub next_drop: Option<Time>,
    pub overdue_seconds: i64,
    pub paused: bool,
    pub needs_repair: Option<&'a str>,
    pub unrolling: bool,
    pub period_limit_reached: bool,
    #[serde(serialize_with = "in_words")]
    pub obstacles: Vec<Obstacle>,
    /// Changes of its definition or its config that are not in force, each with the way out.
    pub conflicts: Vec<String>,
    pub periods: Vec<Period<'a>>,
    pub leftovers: Vec<Leftover<'a>>,
}

#[derive(Serialize)]
pub struct Period<'a> {
    pub name: &'a str,
    pub state: State,
    #[serde(flatten)]
    pub size: Option<Size>,
    /// The stretch that it is named for. The base and a period of survivors have none.
    pub start: Option<Time>,
    pub end: Option<Time>,
    /// The times of its documents, once it is closed and measured.
    pub earliest: Option<Time>,
    pub latest: Option<Time>,
    pub drop_at: Option<Time>,
    /// It is kept for documents that have outlived their period.
    pub has_survivors: bool,
}

/// A collection of expired documents that no request reads any more, and that has not been dropped yet.
#[derive(Serialize)]
pub struct Leftover<'a> {
    pub name: &'a str,
    #[serde(flatten)]
    pub size: Option<Size>,
    pub waits_for_archive: bool,
    /// It is no period, but holds documents that had to make room for others.
    pub was_set_aside: bool,
}

fn in_words<S: serde::Serializer>(obstacles: &[Obstacle], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(obstacles.iter().map(|obstacle| (obstacle.label(), obstacle.to_string())))
}

pub(super) fn leftovers(layout: &Layout) -> impl Iterator<Item = Leftover<'_>> {
    let new = |name, waits_for_archive, was_set_aside| Leftover { name, size: None, waits_for_archive, was_set_aside };
    // The others are names reserved for a period being made.
    let retired = layout.retired.iter().filter(|left| !left.is_reserved() || left.unarchived);
    let aside = layout.aside.iter().map(move |aside| new(aside.name.as_str(), layout.rule.archive.is_some(), true));
    retired
        .map(move |left| {
            new(left.name.as_str(), left.unarchived, left.contents == Some(crate::model::Contents::SetAside))
        })
        .chain(aside)
}

impl<'a> Collection<'a> {
    pub fn new(layout: &'a Layout, sizes: &Sizes, clock: &Clock) -> Self {
        let mut collection = Collection { size: sizes.total(layout), ..Self::unmeasured(layout, clock) };
        collection.periods.iter_mut().for_each(|period| period.size = sizes.of(&layout.namespace, period.name));
        collection.leftovers.iter_mut().for_each(|left| left.size = sizes.of(&layout.namespace, left.name));
        collection
    }

    pub fn with_conflicts(self, all: &HashMap<Namespace, Vec<String>>) -> Self {
        Collection { conflicts: all.get(self.namespace).cloned().unwrap_or_default(), ..self }
    }

    pub fn unmeasured(layout: &'a Layout, clock: &Clock) -> Self {
        let now = clock.now;
        let periods: Vec<_> = layout.periods.iter().map(|period| Period::new(layout, period)).collect();
        // A period that was looked at and kept is late only if the next look is.
        let looks = layout
            .periods
            .iter()
            .filter_map(|period| expires_at(layout, period).map(|at| Time(period.review_at.unwrap_or(at))));
        // The archive reports its own lag.
        let drops = layout.retired.iter().filter(|left| !left.unarchived);
        let due = looks.chain(drops.filter_map(|left| left.grace_until().map(Time))).min();
        Collection {
            namespace: &layout.namespace,
            rule: &layout.rule,
            size: None,
            edge: layout.rule.retention.edge(now).map(Time),
            oldest: periods.iter().filter_map(|period| period.start.or(period.earliest)).min(),
            next_drop: periods.iter().filter_map(|period| period.drop_at).min(),
            overdue_seconds: due.map_or(0, |due| due.seconds_until(now).max(0)),
            paused: layout.paused,
            needs_repair: layout.mismatch.as_deref(),
            unrolling: layout.is_unrolling(),
            period_limit_reached: !layout.has_room(),
            obstacles: maintenance::plan(layout, &Default::default(), clock).obstacles,
            conflicts: Vec::new(),
            leftovers: leftovers(layout).collect(),
            periods,
        }
    }
}

impl<'a> Period<'a> {
    fn new(layout: &Layout, period: &'a model::Period) -> Self {
        let times = period.zone.as_ref().and_then(|zone| zone.times).filter(|_| period.unbounded_since.is_none());
        let (expiry, was_kept) = (expires_at(layout, period), period.review_at.is_some());
        let is_heir = period.slot.is_none() && !layout.is_base(period);
        Period {
            name: &period.name,
            state: period.state(),
            size: None,
            start: period.slot.map(|slot| Time(slot.start)),
            end: period.slot.map(|slot| Time(slot.end)),
            earliest: times.map(|times| Time(times.earliest)),
            latest: times.map(|times| Time(times.latest)),
            drop_at: expiry.filter(|_| !was_kept).map(Time),
            has_survivors: period.is_closed() && (is_heir || was_kept && expiry.is_some()),
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::value::{DAY, Millis};
    use crate::{
        config::Config,
        model::{Slot, Template, Times, Zone},
    };

    /// A period for each day since 1970 began, the last one open, under a retention of 30 days.
    pub fn daily(name: &str, days: i64) -> Layout {
        let config =
            "upstream = 'u'\n[[collection]]\nnamespace = 'app.*'\ntime_field = 'ts'\nretention = '30d'\nperiod = '1d'";
        let namespace = Namespace::new("app", name);
        let rule = Config::parse(config, |_| None).unwrap().rules.find(&namespace).unwrap().clone();
        let mut layout = Layout::new(namespace, rule, Template::default(), 255);
        let period = |day: i64| {
            let slot = Slot { start: day * DAY, end: (day + 1) * DAY, part: 0 };
            let period = model::Period::new(format!("{name}_p{day}"), None, Some(slot));
            if day + 1 < days { period.closed(slot.end) } else { period }
        };
        layout.edit_periods(|periods| *periods = (0..days).map(period).collect());
        layout
    }

    fn zone(latest: Millis) -> Option<Zone> {
        Some(Zone { times: Some(Times { earliest: 0, latest }), ..Zone::default() })
    }

    fn forecast(layout: &Layout, now: Millis) -> (Option<Time>, i64) {
        let collection = Collection::unmeasured(layout, &Clock { now, doubt: None });
        (collection.next_drop, collection.overdue_seconds)
    }

    #[test]
    fn drop_is_due_when_the_last_document_expires_unless_that_is_a_survivor() {
        let mut layout = daily("events", 3);
        layout.periods.iter_mut().next().unwrap().zone = zone(DAY / 2);
        assert_eq!(forecast(&layout, 30 * DAY), (Some(Time(30 * DAY + DAY / 2)), 0));
        layout.periods.iter_mut().next().unwrap().zone = zone(900 * DAY);
        assert_eq!(forecast(&layout, 31 * DAY + 7000), (Some(Time(31 * DAY - 1)), 7));
    }

    #[test]
    fn period_kept_for_its_survivors_is_overdue_only_when_nobody_looks_again() {
        let mut layout = daily("events", 3);
        layout.periods.iter_mut().next().unwrap().review_at = Some(31 * DAY + 60_000);
        assert_eq!(forecast(&layout, 31 * DAY + 50_000), (Some(Time(32 * DAY)), 0));
        assert_eq!(forecast(&layout, 31 * DAY + 70_000).1, 10);
    }

    #[test]
    fn leftover_is_overdue_after_its_deadline_unless_it_waits_for_the_archive() {
        let mut layout = daily("events", 3);
        layout.edit_periods(|periods| drop(periods.remove(0)));
        layout.retire("events_p0", None, model::Contents::All, Some(DAY));
        assert_eq!(forecast(&layout, DAY + 3000).1, 3);
        layout.retired[0].unarchived = true;
        let collection = Collection::unmeasured(&layout, &Clock { now: DAY + 3000, doubt: None });
        assert_eq!((collection.overdue_seconds, collection.leftovers[0].waits_for_archive), (0, true));
    }
}
