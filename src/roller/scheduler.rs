//! When this proxy takes a collection as a job: for the steps that are due, for a write that wants a roll, or for a
//! client's or an operator's change.

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use futures_util::FutureExt;
use parking_lot::Mutex;

use super::{CONCURRENT_JOBS, Job, Roller, TICK, automatic_filters, carry, delete_events, periodic, sizing, steps};
use crate::{
    catalog::{Catalog, Level},
    model::{DelayCause, FailureKind, Layout, Namespace, Slot},
    plan::maintenance::{Schedule, Step, has_reached, unfinished},
    value::Doc,
};

/// This proxy's own state for one collection.
#[derive(Default)]
pub(super) struct Scheduler {
    /// Held for as long as a job runs.
    turn: Arc<tokio::sync::Mutex<()>>,
    /// A task is taking the steps that are due.
    has_task: AtomicBool,
    pub schedule: Mutex<Schedule>,
}

pub(super) fn report_failure(catalog: &Catalog, namespace: &Namespace, error: &anyhow::Error) {
    catalog.failures.note(namespace, FailureKind::Maintenance, &format!("{error:#}"));
    metrics::counter!("mongoroll_maintenance_failures_total").increment(1);
    tracing::warn!(%namespace, "maintenance failed and will be tried again: {error:#}");
}

impl Roller {
    fn scheduler(&self, namespace: &Namespace) -> Arc<Scheduler> {
        self.schedulers.entry(namespace.clone()).or_default().clone()
    }

    /// Maintains every collection, for as long as it is polled.
    pub async fn run(self: Arc<Self>) {
        let maintain = async {
            loop {
                for layout in self.catalog.snapshot().layouts() {
                    self.spawn_if_due(&layout.namespace);
                }
                tokio::time::sleep(TICK).await;
            }
        };
        tokio::join!(
            maintain,
            periodic::run(&self),
            self.catalog.load_filters(),
            automatic_filters::run(&self),
            carry::run(&self),
            sizing::run(&self),
            delete_events::run(&self)
        );
    }

    /// Lets the jobs in progress end, so that other proxies need not finish them, and starts no more.
    pub async fn quiesce(&self) {
        tokio::time::timeout(Duration::from_secs(5), self.jobs.acquire_many(CONCURRENT_JOBS as u32)).await.ok();
        self.jobs.close();
    }

    /// Starts a task on `namespace` if a step is due and no task is running.
    fn spawn_if_due(self: &Arc<Self>, namespace: &Namespace) {
        let scheduler = self.scheduler(namespace);
        let is_due = self.catalog.term().is_some() && self.next_step(namespace).is_some();
        if !is_due || scheduler.has_task.swap(true, Relaxed) {
            return;
        }
        let (roller, namespace) = (self.clone(), namespace.clone());
        tokio::spawn(async move {
            // A panic must not leave the collection without maintenance for good.
            let work = AssertUnwindSafe(roller.run_due(&namespace)).catch_unwind().await;
            if let Err(error) = work.unwrap_or_else(|_| Err(anyhow!("it panicked"))) {
                report_failure(&roller.catalog, &namespace, &error);
            }
            scheduler.has_task.store(false, Relaxed);
        });
    }

    fn next_step(&self, namespace: &Namespace) -> Option<Step> {
        let snapshot = self.catalog.snapshot();
        // The job that renames another collection to this name changes this layout too.
        let is_rename_target = snapshot.freezing(namespace).is_some_and(|from| from.namespace != *namespace);
        let layout = snapshot.layout(namespace).filter(|_| !is_rename_target)?;
        self.scheduler(namespace).schedule.lock().next_step(layout, &self.catalog.clock(), Instant::now())
    }

    async fn run_due(&self, namespace: &Namespace) -> Result<()> {
        let Ok(_permit) = self.jobs.acquire().await else { return Ok(()) };
        let (scheduler, Some(first)) = (self.scheduler(namespace), self.next_step(namespace)) else { return Ok(()) };
        // A cursor can hold a drop back for minutes, which is no reason to keep taking the collection.
        if let Some(version) = first.awaits_readers_before(self.catalog.upstream.now())
            && self.catalog.is_awaited(namespace, version, Level::Read, 0).await?
        {
            scheduler.schedule.lock().delayed(&first, DelayCause::Readers, Instant::now());
            return Ok(());
        }
        // A client's index build can have it for hours, which must not use up a permit.
        let Ok(turn) = scheduler.turn.clone().try_lock_owned() else { return Ok(()) };
        match Job::take(&self.catalog, namespace, scheduler.clone(), turn).await? {
            Some(job) => steps::run_due(&job, &scheduler.schedule).await,
            None => self.pass_roll_on(namespace, &scheduler).await,
        }
    }

    /// Tells the proxy that has the collection for an index build of the roll that writes here have asked for.
    async fn pass_roll_on(&self, namespace: &Namespace, scheduler: &Scheduler) -> Result<()> {
        let slot = self.catalog.layout(namespace).and_then(|layout| scheduler.schedule.lock().roll_to_pass_on(&layout));
        if slot.is_some() {
            self.catalog.change(namespace, |layout| layout.wanted_roll = slot).await?;
            self.catalog.announce().await?;
        }
        Ok(())
    }

    /// Asks for the period of `slot`, and `waits` for it unless the roll is blocked. Says whether it came.
    pub async fn request_roll(self: &Arc<Self>, namespace: &Namespace, slot: Slot, waits: bool) -> bool {
        let (scheduler, started) = (self.scheduler(namespace), Instant::now());
        while let Some(layout) = self.catalog.layout(namespace) {
            if has_reached(&layout, slot) {
                return true;
            }
            scheduler.schedule.lock().requested(&layout).rolls.insert(slot);
            self.spawn_if_due(namespace);
            if !waits {
                return false;
            }
            let patience =
                scheduler.schedule.lock().roll_patience(&layout, self.catalog.id, self.catalog.lease_length());
            if started.elapsed() >= patience || self.catalog.term().is_none() {
                break;
            }
            self.catalog.changed(namespace, layout.version, Duration::from_millis(50)).await;
        }
        scheduler.schedule.lock().roll_is_blocked = true;
        false
    }

    /// Asks for the live view that has `search`, and waits up to `limit` for the layout to change. Says whether there is
    /// room for it.
    pub async fn request_view(
        self: &Arc<Self>,
        namespace: &Namespace,
        search: Doc<'_>,
        limit: Duration,
    ) -> Result<bool> {
        let mut layout = self.rolling(namespace)?;
        if !layout.lists_search(search) && layout.has_room_for_search() {
            layout = self.catalog.change(namespace, |layout| layout.want_search_view(search)).await?;
            self.catalog.announce().await?;
        }
        self.spawn_if_due(namespace);
        self.catalog.changed(namespace, layout.version, limit).await;
        Ok(layout.lists_search(search))
    }

    /// Whether the period of `slot` has been asked for.
    pub fn is_roll_requested(&self, layout: &Layout, slot: Slot) -> bool {
        layout.next().is_some()
            || self.scheduler(&layout.namespace).schedule.lock().requested(layout).rolls.contains(&slot)
    }

    /// Reports a fence of which the layout says nothing, as a restored dump can have.
    pub fn report_fence(self: &Arc<Self>, namespace: &Namespace, period: &str) {
        if let Some(layout) = self.catalog.layout(namespace) {
            self.scheduler(namespace).schedule.lock().requested(&layout).fenced.insert(period.to_owned());
            self.spawn_if_due(namespace);
        }
    }

    /// Reports that documents of `layout` are due their delete event.
    pub(super) fn request_delete_events(self: &Arc<Self>, layout: &Layout) {
        self.scheduler(&layout.namespace).schedule.lock().requested(layout).delete_events = layout.events_checked_at();
        self.spawn_if_due(&layout.namespace);
    }

    /// Takes `namespace` for a change by a client or an operator, with nothing left half done.
    /// Waits for as long as another job runs.
    pub async fn take(&self, namespace: &Namespace) -> Result<Job<'_>> {
        loop {
            // The lease is taken anew after each election.
            tokio::time::timeout(self.catalog.lease_length(), self.catalog.await_lease()).await.ok();
            let scheduler = self.scheduler(namespace);
            let turn = scheduler.turn.clone().lock_owned().await;
            if let Some(job) = Job::take(&self.catalog, namespace, scheduler, turn).await? {
                job.finish_unfinished(false).await?;
                return Ok(job);
            }
            self.catalog.changed(namespace, self.catalog.snapshot().version(namespace), TICK).await;
        }
    }

    /// Does all that is due on `namespace` now, for a subcommand that will not stay.
    pub(super) async fn finish(&self, namespace: &Namespace, slot: Option<Slot>) -> Result<()> {
        while let Some(layout) = self.catalog.layout(namespace) {
            self.scheduler(namespace).schedule.lock().requested(&layout).rolls.extend(slot);
            if layout.next_rule.is_some() {
                self.catalog.upstream.ensure_trusted_clock()?;
            }
            self.run_due(namespace).await?;
            let is_done = |layout: Arc<Layout>| {
                let has_rolled = slot.is_none_or(|slot| has_reached(&layout, slot));
                has_rolled && unfinished(&layout).is_none() && layout.next_rule.is_none() && layout.next().is_none()
            };
            if self.catalog.layout(namespace).is_none_or(is_done) {
                break;
            }
            tokio::time::sleep(TICK).await;
        }
        Ok(())
    }
}
