//! Watching what is written, to choose the length of periods and to keep collections within `max_size`.
//!
//! The oldest proxy does this for all. It only notes in the layout what it has found, and maintenance acts on that.

mod disk;
mod lifetimes;

use std::{
    collections::HashMap,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use self::{disk::Disk, lifetimes::Arrivals};
use super::Roller;
use crate::model::{FailureKind, Namespace};

const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
/// However many collections there are, watching takes no more than one part in this many of the time.
const WATCHING_SHARE: u32 = 10;

/// Watches for as long as it is polled.
pub(super) async fn run(roller: &Roller) {
    let (mut disks, mut arrivals) = (HashMap::<Namespace, Disk>::new(), HashMap::<Namespace, Arrivals>::new());
    let mut took = Duration::ZERO;
    loop {
        // One slow round says little of the next.
        let longest = SHORTEST_PAUSE * (disks.len() + arrivals.len()).max(1) as u32;
        tokio::time::sleep((took * WATCHING_SHARE).clamp(SHORTEST_PAUSE, longest)).await;
        let (started, snapshot) = (Instant::now(), roller.catalog.snapshot());
        let is_on = roller.is_oldest.load(Relaxed) && roller.catalog.term().is_some();
        disks.retain(|namespace, _| is_on && snapshot.rolling(namespace).is_some());
        arrivals.retain(|namespace, _| is_on && snapshot.rolling(namespace).is_some());
        for layout in snapshot.layouts().filter(|layout| is_on && layout.template.can_roll() && !layout.is_unrolling())
        {
            let namespace = &layout.namespace;
            let mut outcome = lifetimes::watch(roller, layout, &mut arrivals).await;
            if let Some(cap) = layout.rule.max_size {
                outcome = disks.entry(namespace.clone()).or_default().watch(roller, layout, cap).await.and(outcome);
            }
            if let Err(error) = outcome {
                let cause = format!("cannot measure the periods: {error:#}");
                roller.catalog.failures.note(namespace, FailureKind::Maintenance, &cause);
            }
        }
        took = started.elapsed();
    }
}
