//! Measuring the periods of a collection that has `max_size`.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use bson::Uuid;

use crate::{
    model::{END_OF_TIME, Layout, Period},
    plan::sizing::{Measured, trimming},
    roller::Roller,
    value::Millis,
};

/// Two of the server's usual intervals between checkpoints.
const FLUSHED_AFTER: Millis = 120_000;
/// How long a measurement of a closed period is used, until the period has reached the disk and afterwards.
const UNFLUSHED_LIFE: Duration = Duration::from_secs(1);
const FLUSHED_LIFE: Duration = Duration::from_secs(60);

struct Reading {
    measured: Measured,
    taken: Instant,
}

/// The measurements of the closed periods, by their names and UUIDs.
#[derive(Default)]
pub struct Disk(HashMap<(String, Option<Uuid>), Reading>);

impl Disk {
    pub async fn watch(&mut self, roller: &Roller, layout: &Layout, cap: i64) -> Result<()> {
        self.0.retain(|(name, _), _| layout.period(name).is_some_and(Period::is_closed));
        let mut measured = Vec::new();
        for period in layout.periods.iter() {
            measured.push(self.measure(roller, layout, period).await?);
        }
        let (catalog, wanted) = (&roller.catalog, trimming(layout, cap, &measured, roller.catalog.upstream.now()));
        if wanted == layout.trimming {
            return Ok(());
        }
        let store = |latest: &mut Layout| {
            if (&latest.rule, latest.last_dropped) == (&layout.rule, layout.last_dropped) {
                latest.trimming = wanted.clone();
            }
        };
        catalog.change(&layout.namespace, store).await?;
        catalog.announce().await.map(drop)
    }

    async fn measure(&mut self, roller: &Roller, layout: &Layout, period: &Period) -> Result<Measured> {
        let (upstream, key) = (&roller.catalog.upstream, (period.name.clone(), period.uuid));
        let life = |last: &Reading| if last.measured.is_flushed { FLUSHED_LIFE } else { UNFLUSHED_LIFE };
        let last = match self.0.get(&key) {
            Some(last) if last.taken.elapsed() < life(last) => return Ok(last.measured),
            last => last.map(|last| last.measured),
        };
        let size = upstream.size_of(layout.namespace.db(), &period.name).await?;
        let Some(closed_at) = period.closed_at else {
            return Ok(Measured { size, is_flushed: false, can_expire: true });
        };
        // A closed period grows on disk at the first checkpoint after its last write.
        let has_grown = last.is_some_and(|last| last.is_flushed || size.disk_bytes > last.size.disk_bytes);
        let expiring = layout.rule.expired(layout.cutoff(period, END_OF_TIME));
        let can_expire = match (last.filter(|last| last.size.data_bytes == size.data_bytes), expiring) {
            (Some(unchanged), _) => unchanged.can_expire,
            (None, Some(expiring)) => {
                roller.collections(&layout.namespace).has_match(&period.name, expiring.as_doc()).await?
            }
            (None, None) => false,
        };
        let measured =
            Measured { size, is_flushed: has_grown || closed_at + FLUSHED_AFTER < upstream.now(), can_expire };
        self.0.insert(key, Reading { measured, taken: Instant::now() });
        Ok(measured)
    }
}
