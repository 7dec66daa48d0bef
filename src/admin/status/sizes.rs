//! The sizes of periods, remembered so that showing them costs the database next to nothing.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use bson::Uuid;
use dashmap::DashMap;

use super::collection::retired;
use crate::{
    model::{Layout, Namespace, Size},
    upstream::{Upstream, refusal_of},
};

/// The least times for which the size of an open and of a closed period is remembered.
const OPEN_LIFE: Duration = Duration::from_secs(5);
const CLOSED_LIFE: Duration = Duration::from_secs(600);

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

    /// Measures up to `most` of the parts whose size is unknown or old.
    pub async fn refresh(&self, upstream: &Upstream, layouts: &[Arc<Layout>], most: usize) -> Result<()> {
        let _turn = self.turn.lock().await;
        for part in self.stale(layouts, Instant::now()).into_iter().take(most) {
            let size = match upstream.size_of(part.of.db(), part.name).await {
                Err(error) if refusal_of(&error).is_some() => None,
                size => Some(size?),
            };
            self.note(&part, size, Instant::now());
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
        let reading = Reading { size, taken, uuid: part.uuid, was_closed: part.is_closed };
        self.readings.entry(part.of.clone()).or_default().insert(part.name.to_owned(), reading);
    }

    /// The parts to measure: the unknown first, then the oldest. The more parts there are, the longer a size is
    /// remembered, so that at most one open and one closed part go stale each second.
    fn stale<'a>(&self, layouts: &'a [Arc<Layout>], now: Instant) -> Vec<Part<'a>> {
        let all = || layouts.iter().flat_map(|layout| parts(layout));
        let life = |closed, least: Duration| {
            least.max(Duration::from_secs(all().filter(|part| part.is_closed == closed).count() as u64))
        };
        let (open_life, closed_life) = (life(false, OPEN_LIFE), life(true, CLOSED_LIFE));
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
        sizes.stale(layouts, now).iter().map(|part| sizes.note(part, Some(Size::default()), now)).count()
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
    fn thousand_collections_of_thirty_periods_take_two_commands_a_second() {
        let layouts: Vec<_> = (0..1000).map(|n| Arc::new(daily(&format!("c{n}"), 30))).collect();
        let (sizes, start) = (Sizes::default(), Instant::now());
        let measured = |seconds| measure_stale(&sizes, &layouts, start + Duration::from_secs(seconds));
        assert_eq!([0, 999, 1000, 29_000].map(measured), [30_000, 0, 1000, 30_000]);
    }
}
