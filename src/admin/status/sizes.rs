//! The sizes of periods and their share of undated documents, remembered so that showing them costs the database little.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use bson::Uuid;
use dashmap::DashMap;

use super::{
    Undated,
    collection::retired,
    undated::{self, Sampled},
};
use crate::{
    model::{Layout, Namespace, Size},
    upstream::{Upstream, refusal_of},
};

/// The least times for which the size of an open and of a closed period is remembered.
const OPEN_LIFE: Duration = Duration::from_secs(5);
const CLOSED_LIFE: Duration = Duration::from_secs(600);
/// For somebody who is looking, each size makes all of them last this much longer.
const VIEWED_LIFE_PER_PART: Duration = Duration::from_millis(100);

/// How much one refresh may ask of the database.
#[derive(Clone, Copy)]
pub enum Pace {
    /// For metrics and the log: at most this many sizes, and a fifth as many samples.
    Background(usize),
    /// For somebody who is looking at the collections.
    Viewed,
}

/// A collection that takes up room: a period or a retired collection.
struct Part<'a> {
    of: &'a Namespace,
    name: &'a str,
    uuid: Option<Uuid>,
    is_closed: bool,
}

fn parts(layout: &Layout) -> impl Iterator<Item = Part<'_>> {
    let periods = layout.periods.iter().map(|period| (period.name.as_str(), period.uuid, period.is_closed()));
    let all = periods.chain(retired(layout).map(|retired| (retired.name, None, !retired.was_set_aside)));
    all.map(|(name, uuid, is_closed)| Part { of: &layout.namespace, name, uuid, is_closed })
}

#[derive(Clone, Copy)]
struct Reading {
    /// None if the database refused to tell.
    size: Option<Size>,
    taken: Instant,
    uuid: Option<Uuid>,
    was_closed: bool,
    sampled: Option<Sampled>,
}

#[derive(Default)]
pub struct Sizes {
    readings: DashMap<Namespace, HashMap<String, Reading>>,
    /// Those who ask at once share one measurement.
    turn: tokio::sync::Mutex<()>,
}

impl Sizes {
    fn reading(&self, namespace: &Namespace, period: &str) -> Option<Reading> {
        self.readings.get(namespace)?.get(period).copied()
    }

    pub fn of(&self, namespace: &Namespace, period: &str) -> Option<Size> {
        self.reading(namespace, period)?.size
    }

    /// None until every part has been measured.
    pub fn total(&self, layout: &Layout) -> Option<Size> {
        parts(layout).map(|part| self.of(part.of, part.name)).sum()
    }

    /// The age of the oldest figure in [`Sizes::total`].
    pub fn age(&self, layout: &Layout) -> Option<Duration> {
        parts(layout).filter_map(|part| self.reading(part.of, part.name)).map(|reading| reading.taken.elapsed()).max()
    }

    /// None until enough of the periods have been sampled.
    pub fn undated(&self, layout: &Layout) -> Option<Undated> {
        let periods = layout.periods.iter().map(|period| {
            let reading = self.reading(&layout.namespace, &period.name)?;
            let sampled = reading.sampled.filter(|sampled| sampled.is_by(&layout.rule));
            Some((period, reading.size?, sampled.and_then(|sampled| sampled.undated)))
        });
        undated::total(&periods.collect::<Option<Vec<_>>>()?)
    }

    /// Measures the parts whose size is unknown or old, and samples the periods that have changed.
    pub async fn refresh(&self, upstream: &Upstream, layouts: &[Arc<Layout>], pace: Pace) -> Result<()> {
        let _turn = self.turn.lock().await;
        let (most, most_samples) = match pace {
            Pace::Background(most) => (most, most / 5),
            Pace::Viewed => (usize::MAX, (3 * layouts.len()).max(100)),
        };
        for part in self.stale(layouts, pace, Instant::now()).into_iter().take(most) {
            let size = match upstream.size_of(part.of.db(), part.name).await {
                Err(error) if refusal_of(&error).is_some() => None,
                size => Some(size?),
            };
            self.note(&part, size, Instant::now());
        }
        for (layout, name, size) in self.due_for_sampling(layouts).into_iter().take(most_samples) {
            let sampled = Sampled::take(upstream, layout, name, size).await?;
            if let Some(mut readings) = self.readings.get_mut(&layout.namespace)
                && let Some(reading) = readings.get_mut(name)
            {
                reading.sampled = Some(sampled);
            }
        }
        for layout in layouts {
            let Some(mut readings) = self.readings.get_mut(&layout.namespace) else { continue };
            if readings.len() > parts(layout).count() {
                readings.retain(|name, _| parts(layout).any(|part| part.name == name));
            }
        }
        Ok(())
    }

    fn note(&self, part: &Part, size: Option<Size>, taken: Instant) {
        let sampled =
            self.reading(part.of, part.name).filter(|last| last.uuid == part.uuid).and_then(|last| last.sampled);
        let reading = Reading { size, taken, uuid: part.uuid, was_closed: part.is_closed, sampled };
        self.readings.entry(part.of.clone()).or_default().insert(part.name.to_owned(), reading);
    }

    /// The periods to sample. Those that every estimate needs come first: the base, the periods of survivors, and each
    /// collection's newest period that has documents.
    fn due_for_sampling<'a>(&self, layouts: &'a [Arc<Layout>]) -> Vec<(&'a Layout, &'a str, Size)> {
        let mut due = Vec::new();
        for layout in layouts {
            let measured = layout.periods.iter().rev().filter_map(|period| {
                let reading = self.reading(&layout.namespace, &period.name)?;
                Some((period, reading.size.filter(|size| size.documents > 0)?, reading.sampled))
            });
            for (newer, (period, size, sampled)) in measured.enumerate() {
                if sampled.is_none_or(|sampled| sampled.is_outdated(&layout.rule, size)) {
                    let rank = if period.slot.is_some() { newer } else { 0 };
                    let order = (sampled.map(|sampled| sampled.taken), rank);
                    due.push((order, (&**layout, period.name.as_str(), size)));
                }
            }
        }
        due.sort_by_key(|(order, _)| *order);
        due.into_iter().map(|(_, period)| period).collect()
    }

    /// The parts to measure: the unknown first, then the oldest. The more parts there are, the longer a size is
    /// remembered. In the background, at most one open and one closed part go stale each second.
    fn stale<'a>(&self, layouts: &'a [Arc<Layout>], pace: Pace, now: Instant) -> Vec<Part<'a>> {
        let all = || layouts.iter().flat_map(|layout| parts(layout));
        let life = |closed, least: Duration| {
            least.max(Duration::from_secs(all().filter(|part| part.is_closed == closed).count() as u64))
        };
        let (open_life, closed_life) = match pace {
            Pace::Background(_) => (life(false, OPEN_LIFE), life(true, CLOSED_LIFE)),
            Pace::Viewed => [OPEN_LIFE.max(VIEWED_LIFE_PER_PART * all().count() as u32); 2].into(),
        };
        let reading = |part: &Part| {
            let is_of_it = |reading: &Reading| (reading.uuid, reading.was_closed) == (part.uuid, part.is_closed);
            self.reading(part.of, part.name).filter(is_of_it)
        };
        let is_old = |reading: Reading| {
            now - reading.taken >= if reading.was_closed && reading.size.is_some() { closed_life } else { open_life }
        };
        let mut stale: Vec<_> = all().filter(|part| reading(part).is_none_or(is_old)).collect();
        stale.sort_by_cached_key(|part| reading(part).map(|reading| reading.taken));
        stale
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admin::status::collection::tests::daily;

    fn measure_stale(sizes: &Sizes, layouts: &[Arc<Layout>], now: Instant) -> usize {
        sizes
            .stale(layouts, Pace::Background(usize::MAX), now)
            .iter()
            .map(|part| sizes.note(part, Some(Size::default()), now))
            .count()
    }

    #[test]
    fn closed_period_is_measured_when_it_closes_and_then_rarely() {
        let (sizes, start) = (Sizes::default(), Instant::now());
        let measured = |periods, seconds| {
            measure_stale(&sizes, &[daily("events", periods).into()], start + Duration::from_secs(seconds))
        };
        assert_eq!(
            [measured(5, 0), measured(5, 1), measured(5, 10), measured(6, 11), measured(6, 700)],
            [5, 0, 1, 2, 6]
        );
    }

    #[test]
    fn closed_period_is_measured_again_within_seconds_for_somebody_who_looks() {
        let (sizes, start, layouts) = (Sizes::default(), Instant::now(), [daily("events", 30).into()]);
        measure_stale(&sizes, &layouts, start);
        let stale = |seconds| sizes.stale(&layouts, Pace::Viewed, start + Duration::from_secs(seconds)).len();
        assert_eq!([4, 5].map(stale), [0, 30]);
    }

    #[test]
    fn newest_period_of_each_collection_is_sampled_first_and_an_empty_one_never() {
        let (sizes, layouts) = (Sizes::default(), ["a", "b"].map(|name| Arc::new(daily(name, 3))));
        for part in layouts.iter().flat_map(|layout| parts(layout)) {
            let documents = (part.name != "b_p2").into();
            sizes.note(&part, Some(Size { documents, ..Size::default() }), Instant::now());
        }
        let due: Vec<_> = sizes.due_for_sampling(&layouts).into_iter().map(|(_, name, _)| name).collect();
        assert_eq!(due, ["a_p2", "b_p1", "a_p1", "b_p0", "a_p0"]);
    }

    #[test]
    fn thousand_collections_of_thirty_periods_take_two_commands_a_second() {
        let layouts: Vec<_> = (0..1000).map(|n| Arc::new(daily(&format!("c{n}"), 30))).collect();
        let (sizes, start) = (Sizes::default(), Instant::now());
        let measured = |seconds| measure_stale(&sizes, &layouts, start + Duration::from_secs(seconds));
        assert_eq!([0, 999, 1000, 29_000].map(measured), [30_000, 0, 1000, 30_000]);
    }
}
