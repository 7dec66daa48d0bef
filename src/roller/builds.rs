//! Index builds, and the maintenance that goes on beside them.
//!
//! A build can take hours, or wait for a commit quorum for ever, and its job has the collection all that time. So that
//! job itself takes the steps that come due. The server raises no fence on a collection that is building an index; such a
//! build is aborted, and starts again after the steps.

use std::{
    collections::HashMap,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::future::{BoxFuture, join};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Job, collections::create_indexes, steps};
use crate::{
    doc,
    model::Period,
    plan::maintenance::{Step, unfinished},
    value::{ArrayBuf, DocBuf},
};

/// How often a job that waits for builds looks for steps.
const POLL: Duration = Duration::from_millis(50);

struct Running {
    indexes: ArrayBuf,
    is_aborted: bool,
}

/// The builds of one job.
#[derive(Default)]
pub(super) struct Builds {
    /// By period.
    running: Mutex<HashMap<String, Running>>,
    /// Held while steps are taken. No build starts meanwhile.
    steps: tokio::sync::Mutex<()>,
    is_taking_steps: AtomicBool,
}

impl Job<'_> {
    /// Awaits `work`, and takes the steps of maintenance that come due meanwhile. They leave the base alone.
    pub fn maintaining<'w, T: Send + 'w>(
        &'w self,
        work: impl Future<Output = T> + Send + 'w,
    ) -> BoxFuture<'w, Result<T>> {
        Box::pin(async move {
            let done = CancellationToken::new();
            let work = async { (work.await, done.cancel()).0 };
            let maintain = async {
                while tokio::time::timeout(POLL, done.cancelled()).await.is_err() {
                    if let Err(error) = self.take_due_steps(&done).await {
                        super::scheduler::report_failure(self.catalog, &self.namespace, &error);
                        tokio::time::timeout(10 * POLL, done.cancelled()).await.ok();
                    }
                }
            };
            let (outcome, ()) = join(work, maintain).await;
            // The rest of the alteration would lift a fence that must still stand.
            self.finish_steps(|step| *step != Step::Conform).await.map(|()| outcome)
        })
    }

    async fn take_due_steps(&self, done: &CancellationToken) -> Result<()> {
        let (_steps, schedule) = (self.builds.steps.lock().await, &self.scheduler.schedule);
        loop {
            let layout = self.layout()?;
            let step = schedule.lock().next_step_beside_builds(&layout, &self.catalog.clock(), Instant::now());
            let is_wanted = !done.is_cancelled() || unfinished(&layout) != Some(Step::Conform);
            let Some(step) = step.filter(|_| is_wanted) else { return Ok(()) };
            self.builds.is_taking_steps.store(true, Relaxed);
            let outcome = steps::take(self, schedule, &step).await;
            self.builds.is_taking_steps.store(false, Relaxed);
            steps::report(self, schedule, false).await?;
            outcome?;
        }
    }

    /// Whether the present step is taken in the middle of an alteration.
    pub(super) fn is_beside_builds(&self) -> bool {
        self.builds.is_taking_steps.load(Relaxed)
    }

    /// Builds `indexes` on `period`, with further `options` of `createIndexes`. It does nothing if the period is retired
    /// meanwhile.
    pub(super) async fn build(&self, period: &Period, indexes: &[DocBuf], options: impl Fn() -> DocBuf) -> Result<()> {
        let (name, collection) = (&period.name, self.layout()?.template.options.clone());
        let Some(command) = create_indexes(name, collection.as_doc(), indexes.iter().cloned()) else { return Ok(()) };
        // Without it, a command that arrives after the period's drop would make the collection again.
        let command = command.with("collectionUUID", period.uuid.filter(|_| self.can.drops_by_uuid()));
        // One that is being attached is not listed yet, and has no UUID here.
        let is_retired = || Ok::<_, anyhow::Error>(period.uuid.is_some() && self.layout()?.period(name).is_none());
        loop {
            let steps = self.builds.steps.lock().await;
            if is_retired()? {
                return Ok(());
            }
            let names = indexes.iter().filter_map(|index| index.as_doc().get("name")).collect();
            self.builds.running.lock().insert(name.clone(), Running { indexes: names, is_aborted: false });
            drop(steps);
            let outcome = async { self.db()?.run(command.clone().and(options().as_doc())).await }.await;
            let is_aborted = self.builds.running.lock().remove(name).is_some_and(|build| build.is_aborted);
            if !is_aborted && !is_retired()? {
                return outcome.map(drop);
            }
        }
    }

    /// Aborts this job's build on the period `name`. Says whether it had one, and could.
    pub(super) async fn abort_build(&self, name: &str) -> Result<bool> {
        let abort = self.builds.running.lock().get_mut(name).map(|build| {
            build.is_aborted = true;
            doc! { "dropIndexes": name, "index": &build.indexes }
        });
        let Some(abort) = abort else { return Ok(false) };
        self.db()?.run_briefly(abort).await
    }
}
