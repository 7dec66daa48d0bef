//! Runs the steps of [`crate::plan::maintenance`]. They do all their I/O through [`Io`], so that a simulation can run
//! the same code without a server.

mod drop;
mod fence;
mod retire;
mod review;
mod roll;
#[cfg(test)]
mod simulation;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use bson::Uuid;
use parking_lot::Mutex;

pub use self::{
    drop::{await_requests, destroy, drop_retired, unlist},
    fence::{fence_on, lower_fence, raise_fence},
    retire::{Survivors, close_aside, finish_events, hold, replace, retire},
    roll::{create_reserved, prepare},
};
use crate::{
    catalog::Level,
    model::{Cutoff, Delay, DelayCause, Layout, Retired, Template, Zone},
    plan::{
        audit::Described,
        maintenance::{IndexStep, Now, Schedule, Step},
    },
    value::{ArrayBuf, DocBuf, Millis, ValueBuf},
};

/// How long requests are kept waiting for the other proxies to acknowledge a step.
pub const ACKNOWLEDGEMENT_WAIT: Duration = Duration::from_secs(1);

/// How long a request waits for proxies that are likely to answer at once, where it can go on without them.
pub const BRIEF_WAIT: Duration = Duration::from_millis(500);

/// What the owner of a collection can do to the catalog and the database. All of it fails once another has taken over.
pub trait Io {
    fn clock(&self) -> Now;
    /// This machine's monotonic clock.
    fn instant(&self) -> Instant;
    fn layout(&self) -> Result<Arc<Layout>>;
    /// Stores what `edit` makes of the layout.
    async fn change(&self, edit: impl FnMut(&mut Layout)) -> Result<Arc<Layout>>;
    /// Tells every proxy of the changes so far.
    async fn announce(&self) -> Result<()>;
    /// Waits up to `limit` until no proxy has work of `level` from before `version`. Says whether that came about.
    async fn settle_within(&self, version: i64, level: Level, limit: Duration) -> Result<bool>;
    /// If a write that a dead proxy sent may still reach the database: for how long such a write can be under way.
    async fn late_writes(&self) -> Result<Option<Millis>>;
    /// Whether a fence can refuse inserts and let updates through.
    async fn has_insert_fences(&self) -> Result<bool>;
    /// Waits a moment until a majority has every write so far. Says whether that came about.
    async fn await_majority(&self) -> Result<bool>;
    /// Whether reads at `majority` would wait for a roll that no majority has.
    async fn delays_majority_reads(&self) -> bool;

    /// Whether the deployment's limit on collections, if it has one, allows another period.
    async fn has_room_for_period(&self) -> Result<bool>;
    async fn describe(&self, name: &str) -> Result<Option<Described>>;
    /// A name that starts with `prefix`, and that no collection has.
    async fn free_name(&self, prefix: &str) -> Result<String>;
    async fn create(&self, name: &str, template: &Template) -> Result<Uuid>;
    /// Gives a collection these validation options. Says whether it did; an open transaction prevents it.
    async fn set_validation(&self, name: &str, options: DocBuf) -> Result<bool>;
    /// Drops a retired collection, or empties it if it is the base. Says whether it did, as above.
    async fn destroy(&self, retired: &Retired, uuid: Option<Uuid>) -> Result<bool>;
    async fn is_empty(&self, name: &str) -> Result<bool>;
    /// The documents that are live at `cutoff`, in their order. None if there are more than `most`, or too many bytes.
    async fn survivors(&self, name: &str, cutoff: Cutoff<'_>, most: usize) -> Result<Option<ArrayBuf>>;
    /// About how many documents a collection has.
    async fn count(&self, name: &str) -> Result<i64>;
    /// Some documents, drawn at random, with the fields that say when they expire.
    async fn sample(&self, name: &str, cutoff: Cutoff<'_>) -> Result<ArrayBuf>;
    /// Whether a carry from periods of so many documents could find out quickly enough what clients have changed.
    async fn can_carry(&self, documents: i64) -> bool;
    /// Gives the cluster time of the insert.
    async fn insert(&self, name: &str, documents: ArrayBuf) -> Result<Option<ValueBuf>>;
    /// Deletes one batch of expired documents. Gives how many it found, and whether there may be more.
    async fn sweep(&self, name: &str, cutoff: Cutoff<'_>) -> Result<(usize, bool)>;
    async fn measure(&self, name: &str) -> Result<Zone>;

    /// Makes the base, unless it exists.
    async fn ensure_base(&self) -> Result<()>;
    /// Whether the layout has the base's definition. If not, it now has or is marked to be conformed.
    async fn follow_direct_changes(&self) -> Result<bool>;
    /// Whether an empty twin can take the base's place with no loss. Search indexes cannot be copied.
    async fn may_replace_base(&self) -> Result<bool>;
    /// Takes in how the database's collections differ from the layout.
    async fn audit(&self) -> Result<()>;
    async fn conform(&self) -> Result<()>;
    async fn drop_indexes(&self, step: &IndexStep) -> Result<()>;
    async fn unfreeze(&self) -> Result<()>;
    async fn update_views(&self) -> Result<()>;

    async fn send_delete_events(&self) -> Result<()>;
    async fn give_up_batches(&self) -> Result<()>;
    /// Sends the delete events that are due in one period, if the collection is watched.
    async fn catch_up_events(&self, name: &str) -> Result<()>;
    /// Deletes the documents of a fenced period that match `leaving` and are still due their event.
    async fn finish_events(&self, name: &str, leaving: DocBuf) -> Result<()>;
}

/// Takes the steps that are due, up to the first that fails, and gives the collection up.
pub async fn run_due(io: &impl Io, schedule: &Mutex<Schedule>) -> Result<()> {
    let next = |layout: &Layout| schedule.lock().next_step(layout, &io.clock(), io.instant());
    let mut outcome = Ok(());
    while outcome.is_ok()
        && let Some(step) = next(&*io.layout()?).filter(|step| *step != Step::Release)
    {
        outcome = take(io, schedule, &step).await;
    }
    outcome.and(report(io, schedule, true).await)
}

/// Performs `step`, and notes in the schedule whether it must be tried again.
pub async fn take(io: &impl Io, schedule: &Mutex<Schedule>, step: &Step) -> Result<()> {
    let delay = delay_of(perform(io, step).await);
    match delay.as_ref().map_or(Some(DelayCause::Failure), |cause| *cause) {
        Some(cause) => schedule.lock().delayed(step, cause, io.instant()),
        None => schedule.lock().succeeded(step),
    }
    delay.map(std::mem::drop)
}

/// Tells every proxy of the steps so far, and why others must wait. With `releases`, it gives the collection up.
pub async fn report(io: &impl Io, schedule: &Mutex<Schedule>, releases: bool) -> Result<()> {
    let (cause, now) = (schedule.lock().delay(), io.clock().now);
    let stored = io.change(|layout| {
        layout.owner.take_if(|_| releases);
        layout.delay = cause.map(|cause| Delay::after(layout.delay, cause, now));
    });
    stored.await.and(io.announce().await)
}

/// Tells a step that must be tried again later from one that is done, and from one that failed.
pub fn delay_of(outcome: Result<()>) -> Result<Option<DelayCause>> {
    outcome.map(|()| None).or_else(|error| error.downcast().map(Some))
}

/// Fails with a [`DelayCause`] if something is in the step's way for now.
pub async fn perform(io: &impl Io, step: &Step) -> Result<()> {
    tracing::debug!(namespace = %io.layout()?.namespace, ?step);
    io.update_views().await?;
    match step {
        Step::Prepare(slot) => prepare(io, *slot).await,
        Step::Switch => roll::switch(io).await,
        Step::Lift(name) => fence::lift(io, name).await,
        Step::LiftUnlisted(name) => match io.layout()? {
            layout if layout.period(name).is_none() => Ok(()),
            layout if layout.open().name == *name && layout.next().is_some() => roll::switch(io).await,
            _ => fence::lift(io, name).await,
        },
        Step::Measure(name) => roll::measure(io, name).await,
        Step::SendDeleteEvents => io.send_delete_events().await,
        Step::GiveUpBatches => io.give_up_batches().await,
        Step::Review(name) => review::review(io, name).await,
        Step::ExpireEarly => retire::expire_early(io).await,
        Step::Drop(retired) => drop_retired(io, retired).await,
        Step::DropIndexes(step) => io.drop_indexes(step).await,
        Step::CloseAside => close_aside(io).await?.then_some(()).ok_or(DelayCause::Transactions.into()),
        Step::Conform => io.conform().await,
        Step::Unfreeze => io.unfreeze().await,
        Step::UpdateViews | Step::Release => Ok(()),
    }
}

/// Comes before a step that relies on what the database holds now. A rollback could undo that, and a read at `majority`
/// may not see it yet.
async fn replicated(io: &impl Io) -> Result<()> {
    ensure!(io.await_majority().await?, DelayCause::NoMajority);
    Ok(())
}

/// Waits a moment until every write in flight knows the layout as it is now. The wait grows while attempts keep failing
/// here, since slow writes can follow each other without a gap.
async fn acknowledged(io: &impl Io) -> Result<()> {
    let (layout, now) = (io.layout()?, io.clock().now);
    let delay = layout.delay.filter(|delay| delay.cause == DelayCause::SlowProxy && delay.lasts(now));
    let limit = Duration::from_millis(delay.map_or(0, |delay| now.abs_diff(delay.since) / 4));
    let limit = limit.clamp(ACKNOWLEDGEMENT_WAIT, 5 * ACKNOWLEDGEMENT_WAIT);
    ensure!(io.settle_within(layout.version, Level::Write, limit).await?, DelayCause::SlowProxy);
    Ok(())
}
