//! One rolling collection's status, read from its layout. Pure.

use serde::Serialize;

use super::{Notice, Overview, Size, Sizes, Time, Undated, expiry::expires_at, notices};
use crate::{
    model::{self, Contents, Layout, Namespace, Rule, Span, State},
    plan::maintenance::Now,
};

#[derive(Serialize)]
pub struct Collection<'a> {
    pub namespace: &'a Namespace,
    #[serde(flatten)]
    pub rule: &'a Rule,
    #[serde(flatten)]
    pub size: Option<Size>,
    /// When the oldest of the figures in `size` was read.
    pub measured_at: Option<Time>,
    pub undated: Option<Undated>,
    /// Times at or before this have expired.
    pub edge: Option<Time>,
    /// Documents are kept only since this later time, because of `max_size`.
    pub kept_since: Option<Time>,
    /// The length of new periods, if the lifetimes that are written have made it differ from the rule's.
    pub chosen_period: Option<Span>,
    /// The start of the oldest period.
    pub oldest: Option<Time>,
    /// When the next period will have expired.
    pub next_drop: Option<Time>,
    /// What the next drop frees: the retired collections if there are some, and else the periods of `next_drop`.
    pub next_drop_disk_bytes: Option<i64>,
    pub overdue_seconds: i64,
    pub paused: bool,
    pub needs_repair: Option<&'a str>,
    pub unrolling: bool,
    pub period_limit_reached: bool,
    /// The gravest first.
    #[serde(serialize_with = "by_cause")]
    pub obstacles: Vec<Notice>,
    /// Changes of its definition or its config that are not in force, each with the way out.
    pub conflicts: Vec<String>,
    pub periods: Vec<Period<'a>>,
    #[serde(rename = "leftovers")]
    pub retired: Vec<Retired<'a>>,
}

#[derive(Serialize)]
pub struct Period<'a> {
    pub name: &'a str,
    pub state: State,
    #[serde(flatten)]
    pub size: Option<Size>,
    /// The stretch of time that the period is named for. The base and a period of survivors have none.
    pub start: Option<Time>,
    pub end: Option<Time>,
    /// The times of its documents, once it is closed and measured.
    pub earliest: Option<Time>,
    pub latest: Option<Time>,
    pub drop_at: Option<Time>,
    /// The period is kept for survivors: documents that expire later than their period.
    pub has_survivors: bool,
}

/// A retired collection: it holds expired documents, no request reads it any more, and it waits to be dropped.
#[derive(Serialize)]
pub struct Retired<'a> {
    pub name: &'a str,
    #[serde(flatten)]
    pub size: Option<Size>,
    pub waits_for_archive: bool,
    /// It was never a period, but holds expired documents whose unique keys new documents needed.
    pub was_set_aside: bool,
}

fn by_cause<S: serde::Serializer>(notices: &[Notice], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(notices.iter().map(|notice| (notice.cause, &notice.text)))
}

pub(super) fn retired(layout: &Layout) -> impl Iterator<Item = Retired<'_>> {
    let new = |name, waits_for_archive, was_set_aside| Retired { name, size: None, waits_for_archive, was_set_aside };
    // A name that is only reserved for a period being made holds nothing.
    let listed = layout.retired.iter().filter(|retired| !retired.is_reserved() || retired.unarchived);
    let aside = layout.aside.iter().map(move |aside| new(aside.name.as_str(), layout.rule.archive.is_some(), true));
    listed
        .map(move |retired| new(&retired.name, retired.unarchived, retired.contents == Some(Contents::SetAside)))
        .chain(aside)
}

impl<'a> Collection<'a> {
    pub fn new(layout: &'a Layout, clock: &Now, sizes: &Sizes, overview: &Overview) -> Self {
        let (namespace, mut collection) = (&layout.namespace, Self::unmeasured(layout, clock));
        collection.periods.iter_mut().for_each(|period| period.size = sizes.of(namespace, period.name));
        collection.retired.iter_mut().for_each(|retired| retired.size = sizes.of(namespace, retired.name));
        collection.size = sizes.total(layout);
        collection.measured_at = sizes.age(layout).map(|age| Time(clock.now - age.as_millis() as i64));
        collection.undated = sizes.undated(layout);
        collection.next_drop_disk_bytes = collection.size_of_next_drop().map(|size| size.disk_bytes);
        collection.conflicts = overview.conflicts_of(namespace);
        collection.obstacles = notices::of(layout, clock, &collection, overview);
        collection
    }

    pub fn goes_next(&self, period: &Period) -> bool {
        self.retired.is_empty() && period.drop_at.is_some() && period.drop_at == self.next_drop
    }

    fn size_of_next_drop(&self) -> Option<Size> {
        let periods = self.periods.iter().filter(|period| self.goes_next(period)).map(|period| period.size);
        let mut sizes = self.retired.iter().map(|retired| retired.size).chain(periods).peekable();
        sizes.peek()?;
        sizes.sum()
    }

    fn unmeasured(layout: &'a Layout, clock: &Now) -> Self {
        let now = clock.now;
        let periods: Vec<_> = layout.periods.iter().map(|period| Period::new(layout, period)).collect();
        // A period that was reviewed and kept for its survivors is overdue only if its next review is.
        let review = |period: &model::Period| expires_at(layout, period).map(|at| period.review_at.unwrap_or(at));
        // The archive reports its own lag.
        let drops = layout.retired.iter().filter(|retired| !retired.unarchived).filter_map(model::Retired::grace_until);
        let due = layout.periods.iter().filter_map(review).chain(drops).min().map(Time);
        Collection {
            namespace: &layout.namespace,
            rule: &layout.rule,
            size: None,
            measured_at: None,
            undated: None,
            next_drop_disk_bytes: None,
            edge: layout.rule.retention.edge(now).map(Time),
            kept_since: layout.kept_since(now).map(Time),
            chosen_period: layout.chosen_period,
            oldest: periods.iter().filter_map(|period| period.start.or(period.earliest)).min(),
            next_drop: periods.iter().filter_map(|period| period.drop_at).min(),
            overdue_seconds: due.map_or(0, |due| due.seconds_until(now).max(0)),
            paused: layout.paused,
            needs_repair: layout.mismatch.as_deref(),
            unrolling: layout.is_unrolling(),
            period_limit_reached: !layout.has_room(),
            obstacles: Vec::new(),
            conflicts: Vec::new(),
            retired: retired(layout).collect(),
            periods,
        }
    }
}

impl<'a> Period<'a> {
    fn new(layout: &Layout, period: &'a model::Period) -> Self {
        let times = period.zone.as_ref().and_then(|zone| zone.times).filter(|_| period.unbounded_since.is_none());
        let (expiry, was_kept) = (expires_at(layout, period), period.review_at.is_some());
        let is_survivors_period = layout.is_of_survivors(period);
        Period {
            name: &period.name,
            state: period.state(),
            size: None,
            start: period.slot.map(|slot| Time(slot.start)),
            end: period.slot.map(|slot| Time(slot.end)),
            earliest: times.map(|times| Time(times.earliest)),
            latest: times.map(|times| Time(times.latest)),
            drop_at: expiry.filter(|_| !was_kept).map(Time),
            has_survivors: period.is_closed() && (is_survivors_period || was_kept && expiry.is_some()),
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
        let collection = Collection::unmeasured(layout, &Now { now, doubt: None });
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
    fn retired_collection_is_overdue_after_its_deadline_unless_it_waits_for_the_archive() {
        let mut layout = daily("events", 3);
        layout.edit_periods(|periods| drop(periods.remove(0)));
        layout.retire("events_p0", None, model::Contents::All, Some(DAY));
        assert_eq!(forecast(&layout, DAY + 3000).1, 3);
        layout.retired[0].unarchived = true;
        let collection = Collection::unmeasured(&layout, &Now { now: DAY + 3000, doubt: None });
        assert_eq!((collection.overdue_seconds, collection.retired[0].waits_for_archive), (0, true));
    }
}
