//! Maintenance under the proxy's own rights: roll, measure, carry, drop, and keep periods alike.
//!
//! There is no leader. [`plan`] reads from a layout what is due, any proxy may take the collection
//! as a [`Job`] and do it, and every step can be finished by another proxy.

mod aside;
mod audit;
mod collections;
mod conform;
mod desk;
mod duplicates;
mod enact;
mod job;
mod manual;
mod measure;
mod patrol;
mod plan;
mod proposal;
mod rename;
mod retire;
mod roll;
mod sessions;
mod unroll;
mod views;

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use arc_swap::ArcSwap;
use dashmap::DashMap;
use futures_util::FutureExt;
use tokio::sync::Semaphore;

pub use self::{
    collections::Collections,
    duplicates::MOST_DUPLICATES,
    job::Job,
    manual::droppable,
    proposal::{Action, Proposal},
    retire::PATIENCE_IN_PERIODS,
    unroll::Progress,
    views::record_views,
};
use self::{desk::Desk, plan::Step};
use crate::{
    catalog::{Catalog, Level},
    config::Rules,
    model::{Layout, Namespace, Period, Placement, Rule, Slot},
    value::Doc,
};

const TICK: Duration = Duration::from_millis(250);
/// How long a write waits for a roll that is slow but not known to be blocked.
const ROLL_PATIENCE: Duration = Duration::from_secs(5);
/// How many collections one proxy tends at a time.
const CONCURRENT_JOBS: usize = 8;

pub struct Roller {
    pub catalog: Arc<Catalog>,
    pub rules: ArcSwap<Rules>,
    desks: DashMap<Namespace, Arc<Desk>>,
    jobs: Semaphore,
    /// Collections that match a rule but could not start by themselves, and when that was found.
    declined: DashMap<Namespace, Instant>,
    /// Configured rules that wait for `apply`.
    waiting: DashMap<Namespace, Rule>,
    /// This is the one proxy that does what only one need do.
    leads: AtomicBool,
}

impl Roller {
    pub fn new(catalog: Arc<Catalog>, rules: Rules) -> Arc<Self> {
        Arc::new(Roller {
            catalog,
            rules: ArcSwap::from_pointee(rules),
            desks: DashMap::new(),
            jobs: Semaphore::new(CONCURRENT_JOBS),
            declined: DashMap::new(),
            waiting: DashMap::new(),
            leads: AtomicBool::new(false),
        })
    }

    fn desk(&self, namespace: &Namespace) -> Arc<Desk> {
        self.desks.entry(namespace.clone()).or_default().clone()
    }

    /// Tends every collection, for as long as it is polled.
    pub async fn run(self: Arc<Self>) {
        self.catalog.serves.store(true, Relaxed);
        let tend = async {
            loop {
                for layout in self.catalog.snapshot().layouts() {
                    self.tend(&layout.namespace);
                }
                tokio::time::sleep(TICK).await;
            }
        };
        tokio::join!(
            tend,
            sessions::bury_dead_proxies(&self.catalog, &self.leads),
            self.patrol(),
            self.catalog.load_filters()
        );
    }

    /// Lets the jobs in progress end, so that other proxies need not finish them, and starts no more.
    pub async fn quiesce(&self) {
        tokio::time::timeout(ROLL_PATIENCE, self.jobs.acquire_many(CONCURRENT_JOBS as u32)).await.ok();
        self.jobs.close();
    }

    /// Starts a task on `namespace` if something is due and none is running.
    fn tend(self: &Arc<Self>, namespace: &Namespace) {
        let desk = self.desk(namespace);
        if self.catalog.term().is_none()
            || self.next_step(&desk, namespace).is_none()
            || std::mem::replace(&mut desk.state.lock().tending, true)
        {
            return;
        }
        let (roller, namespace) = (self.clone(), namespace.clone());
        tokio::spawn(async move {
            // A panic must not leave the collection untended for good.
            let work = AssertUnwindSafe(roller.work(&desk, &namespace)).catch_unwind().await;
            if let Err(error) = work.unwrap_or_else(|_| Err(anyhow!("it panicked"))) {
                metrics::counter!("mongoroll_maintenance_failures_total").increment(1);
                tracing::warn!(%namespace, "maintenance failed and will be tried again: {error:#}");
            }
            desk.state.lock().tending = false;
        });
    }

    fn next_step(&self, desk: &Desk, namespace: &Namespace) -> Option<Step> {
        let snapshot = self.catalog.snapshot();
        // The job that renames another collection to this name changes this layout too.
        let layout = snapshot
            .layout(namespace)
            .filter(|_| snapshot.freezing(namespace).is_none_or(|from| from.namespace == *namespace))?;
        let halted = self.catalog.upstream.clock_doubt().map(|_| Layout { paused: true, ..Layout::clone(layout) });
        desk.state.lock().next_step(halted.as_ref().unwrap_or(layout), self.catalog.upstream.now())
    }

    async fn work(&self, desk: &Desk, namespace: &Namespace) -> Result<()> {
        let Ok(_permit) = self.jobs.acquire().await else { return Ok(()) };
        let Some(first) = self.next_step(desk, namespace) else { return Ok(()) };
        // A cursor can hold a drop back for minutes, which is no reason to keep taking the collection.
        if let Step::Drop(left) = &first
            && left.awaits_readers(self.catalog.upstream.now())
            && self.catalog.is_awaited(namespace, left.since, Level::Read, 0).await?
        {
            desk.state.lock().rest(&first);
            return Ok(());
        }
        // A client's index build can have it for hours, which must not use up a permit.
        let Ok(turn) = desk.turn.clone().try_lock_owned() else { return Ok(()) };
        let Some(job) = Job::take(&self.catalog, namespace, turn).await? else {
            return Ok(());
        };
        let mut outcome = Ok(());
        while outcome.is_ok()
            && let Some(step) = self.next_step(desk, namespace).filter(|step| *step != Step::Release)
        {
            let done = job.perform(&step).await;
            if desk.state.lock().record(&step, matches!(done, Ok(true))) && done.is_ok() {
                tracing::warn!(
                    %namespace,
                    step = <&str>::from(&step),
                    "maintenance is held up by a transaction, a cursor, a write that does not end, or a slow proxy"
                );
            }
            outcome = done.map(drop);
        }
        outcome.and(job.release().await)
    }

    /// Asks for the period of `slot`, and `waits` for it unless the roll is blocked. Says whether it came.
    pub async fn reach(self: &Arc<Self>, namespace: &Namespace, slot: Slot, waits: bool) -> bool {
        let (desk, started) = (self.desk(namespace), Instant::now());
        while let Some(layout) = self.catalog.layout(namespace) {
            if plan::has_reached(&layout, slot) {
                return true;
            }
            desk.state.lock().wishes_for(&layout).slots.insert(slot);
            self.tend(namespace);
            if !waits {
                return false;
            }
            // Others read periods placed by time by name, so those are worth a dead proxy's lease.
            let blocked = match layout.rule.placement {
                Placement::Current => {
                    // An index build may have the collection for hours.
                    let patience = if layout.altering.is_some() { ROLL_PATIENCE / 5 } else { ROLL_PATIENCE };
                    desk.state.lock().stalled || started.elapsed() > patience
                }
                Placement::Time => started.elapsed() > ROLL_PATIENCE + self.catalog.lease_length(),
            };
            if blocked || self.catalog.term().is_none() || !layout.may_roll() && layout.next().is_none() {
                break;
            }
            self.catalog.changed(namespace, layout.version, Duration::from_millis(50)).await;
        }
        desk.state.lock().stalled = true;
        false
    }

    /// Whether the period of `slot` has been asked for.
    pub fn is_reaching(&self, layout: &Layout, slot: Slot) -> bool {
        layout.next().is_some()
            || self.desks.get(&layout.namespace).is_some_and(|desk| desk.state.lock().wishes.slots.contains(&slot))
    }

    /// Reports a fence that the catalog does not account for, as a restored dump can have.
    pub fn report_fence(self: &Arc<Self>, namespace: &Namespace, period: &str) {
        self.desk(namespace).state.lock().wishes.fenced.insert(period.to_owned());
        self.tend(namespace);
    }

    /// Forgets what is known of a period that was written to after it had closed. If it had even been
    /// dropped or emptied, it is listed again. Gives the version that says so.
    pub async fn distrust(&self, namespace: &Namespace, period: &Period) -> Result<i64> {
        let db = Collections::new(&self.catalog.upstream, namespace.db());
        let (found, has_data) = (db.describe(&period.name).await?, db.has_match(&period.name, Doc::EMPTY).await?);
        let now = self.catalog.upstream.now();
        let changed = self.catalog.change(namespace, |layout| {
            let is_retired = |uuid| {
                layout
                    .retired
                    .iter()
                    .any(|left| left.name == period.name && (left.uuid == uuid || layout.is_base(period)))
            };
            if let Some(found) = found
                .as_ref()
                .filter(|found| has_data && layout.period(&period.name).is_none() && !is_retired(found.uuid))
            {
                layout.retired.retain(|left| left.name != period.name);
                let found = Period::new(period.name.clone(), found.uuid, period.slot).closed(now);
                layout.edit_periods(|periods| periods.insert(0, found));
                layout.alter();
            }
            layout.forget_zones(|other| other.name == period.name);
            Ok(())
        });
        Ok(changed.await?.version)
    }

    /// Takes `namespace` for a change by a client or an operator, with nothing left half done.
    /// Waits for as long as another job runs.
    pub async fn take(&self, namespace: &Namespace) -> Result<Job<'_>> {
        loop {
            let turn = self.desk(namespace).turn.clone().lock_owned().await;
            if let Some(job) = Job::take(&self.catalog, namespace, turn).await? {
                job.finish_unfinished(false).await?;
                return Ok(job);
            }
            self.catalog.changed(namespace, self.catalog.snapshot().version(namespace), TICK).await;
        }
    }

    /// Does all that is due on `namespace` now, for a subcommand that will not stay.
    async fn finish(&self, namespace: &Namespace, slot: Option<Slot>) -> Result<()> {
        let desk = self.desk(namespace);
        desk.state.lock().wishes.slots.extend(slot);
        loop {
            self.work(&desk, namespace).await?;
            let is_done = |layout: Arc<Layout>| {
                plan::unfinished(&layout).is_none() && layout.next_rule.is_none() && layout.next().is_none()
            };
            if self.catalog.layout(namespace).is_none_or(is_done) && desk.state.lock().wishes.slots.is_empty() {
                return Ok(());
            }
            tokio::time::sleep(TICK).await;
        }
    }
}
