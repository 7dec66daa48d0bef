//! Turning a rolling collection back into a plain one.
//!
//! The periods' documents go to the base in batches, oldest first. Each batch moves while no
//! request runs on the collection, so every read is exact; requests wait for it.

mod batches;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;

pub(super) use self::batches::unfreeze;
use super::{Job, Roller, TICK, aside, schema, steps};
use crate::{
    catalog::{Catalog, Level},
    doc,
    model::{Layout, Namespace, Period, Unroll},
    plan::Routing,
    value::{Doc, DocBuf},
};

const BATCH: usize = 1000;
/// How long requests are kept waiting for those before them to end.
const FREEZE_WAIT: Duration = Duration::from_millis(250);

pub enum Progress {
    Moved(usize),
    Waiting(Wait),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    /// A cursor or a transaction is open, and nothing can move under it. The proxies close cursors that stay idle.
    Readers,
    /// A retired period cannot be dropped until a proxy has archived it.
    Archive,
}

impl Wait {
    fn for_retired(layout: &Layout) -> Self {
        if layout.retired.iter().any(|retired| retired.unarchived) { Wait::Archive } else { Wait::Readers }
    }
}

pub struct Unroller<'a> {
    pub roller: &'a Roller,
    pub namespace: &'a Namespace,
    pub report: &'a dyn Fn(Progress),
}

impl Unroller<'_> {
    /// Starts an unroll or goes on with one, at up to `rate` documents a second. Says whether the
    /// plain collection has a TTL index that does the rule's work.
    pub async fn run(&self, rate: u32) -> Result<bool> {
        let Unroller { roller, namespace, .. } = *self;
        self.begin().await?;
        let batch = BATCH.min(rate as usize);
        loop {
            let layout = roller.rolling(namespace)?;
            let Some(period) = layout.periods.iter().find(|period| !layout.is_base(period)) else {
                match self.end().await? {
                    Some(has_ttl) => return Ok(has_ttl),
                    None => continue,
                }
            };
            let mut moved = 0;
            let mut ids = std::pin::pin!(live_ids(&roller.catalog, &layout, period).await?.try_chunks(batch));
            while let Some(mut ids) = ids.try_next().await.map_err(|error| error.1)? {
                while !ids.is_empty() {
                    let started = Instant::now();
                    let taken = self.frozen(async |job| batches::move_batch(job, &period.name, &ids).await).await?;
                    ids.drain(..taken);
                    moved += taken;
                    (self.report)(Progress::Moved(taken));
                    let due = Duration::from_secs_f64(taken as f64 / f64::from(rate));
                    tokio::time::sleep(due.saturating_sub(started.elapsed())).await;
                }
            }
            // An open period goes on gaining, so the last of it moves as it is taken off the list.
            if moved <= batch || period.is_closed() {
                self.frozen(async |job| batches::unlist(job, &period.name).await).await?;
            }
        }
    }

    async fn begin(&self) -> Result<()> {
        let Unroller { roller, namespace, .. } = *self;
        let base = namespace.collection();
        ensure!(
            !roller.rolling(namespace)?.is_halted(),
            "the expiry of {namespace} is stopped; run `mongoroll resume` or `mongoroll repair` first, as `mongoroll status` says"
        );
        loop {
            roller.finish(namespace, None).await?;
            let job = self.take_up_to_date().await?;
            let layout = job.layout()?;
            // A base that has been retired must be emptied before it takes anything.
            if layout.has_retired_base() || layout.next().is_some() {
                job.release().await?;
                (self.report)(Progress::Waiting(Wait::for_retired(&layout)));
                tokio::time::sleep(TICK).await;
                continue;
            }
            if !layout.is_base_only() {
                schema::ensure_base(&job, &layout).await?;
            }
            // It may have kept a fence against late inserts.
            job.with_lock(|| steps::lower_fence(&job, base)).await?;
            aside::purge(&job, base).await?;
            let now = roller.catalog.upstream.now();
            job.change(|layout| {
                if layout.period(base).is_none() {
                    layout.edit_periods(|periods| periods.insert(0, Period::base(namespace).closed(now)));
                }
                layout.edit(base, Period::forget_earlier_expiry);
                layout.forget_zones(|period| period.name == base);
                layout.abandon_carry();
                layout.unroll = Unroll::Running;
            })
            .await?;
            return job.release().await;
        }
    }

    /// Lets a collection whose unroll was cut short roll on.
    pub async fn cancel(&self) -> Result<()> {
        let job = self.roller.take(self.namespace).await?;
        job.change(|layout| layout.unroll = Unroll::NotBegun).await?;
        job.release().await
    }

    /// Runs `work` while nothing else runs on the collection.
    async fn frozen<T>(&self, work: impl AsyncFn(&Job) -> Result<T>) -> Result<T> {
        let Unroller { roller, namespace, .. } = *self;
        loop {
            let job = self.take().await?;
            let layout = job.layout()?;
            // A proxy that has died is waited for before anyone else has to wait.
            let mut outcome = None;
            if roller.catalog.settle(namespace, layout.version, Level::Read, FREEZE_WAIT).await? {
                let frozen = job.change(|layout| layout.unroll = Unroll::Frozen(None)).await?;
                if roller.catalog.settle(namespace, frozen.version, Level::Read, FREEZE_WAIT).await? {
                    outcome = Some(work(&job).await);
                    // A subcommand's change waits for a majority, but proxies see it sooner. A read at `majority` must
                    // not run until the batch has moved for it too.
                    job.change(|_| {}).await?;
                }
                unfreeze(&job, matches!(outcome, Some(Err(_)))).await?;
            }
            job.release().await?;
            match outcome {
                Some(outcome) => return outcome,
                None => (self.report)(Progress::Waiting(Wait::Readers)),
            }
            let version = roller.catalog.snapshot().version(namespace);
            roller.catalog.settle(namespace, version, Level::Read, Duration::MAX).await?;
        }
    }

    /// An unroll destroys what has expired, so it needs the right time, and the TTL that the base has now.
    async fn take_up_to_date(&self) -> Result<Job<'_>> {
        loop {
            self.roller.catalog.upstream.ensure_trusted_clock()?;
            let job = self.roller.take(self.namespace).await?;
            schema::catch_up(&job).await?;
            if job.layout()?.next_rule.is_none() {
                return Ok(job);
            }
            job.release().await?;
            self.roller.finish(self.namespace, None).await?;
        }
    }

    async fn take(&self) -> Result<Job<'_>> {
        let job = self.take_up_to_date().await?;
        let layout = job.layout()?;
        if !layout.is_unrolling() || layout.is_halted() {
            job.release().await?;
            anyhow::bail!("the unroll of {} was cancelled, or the collection was paused or dropped", self.namespace);
        }
        Ok(job)
    }

    /// None if the collection has a period again, or documents set aside.
    async fn end(&self) -> Result<Option<bool>> {
        let Unroller { roller, namespace, .. } = *self;
        // Under an archive each pass leaves more to wait for, so what expires after the second is the TTL index's.
        let mut passes = 0;
        let job = loop {
            let job = self.take().await?;
            if !job.layout()?.is_base_only() {
                return job.release().await.map(|()| None);
            }
            if passes < 2 || !job.layout()?.sets_aside() {
                aside::purge(&job, namespace.collection()).await?;
            }
            if job.layout()?.grouping.receipts.is_some() {
                job.change(Layout::discard_receipts).await?;
            }
            if job.layout()?.batches().is_some() {
                job.change(Layout::discard_batches).await?;
            }
            if steps::close_aside(&job).await? && job.layout()?.retired.is_empty() {
                break job;
            }
            job.release().await?;
            passes += 1;
            // The periods are dropped, after they have been archived if the rule says so.
            roller.finish(namespace, None).await?;
            let waits = |layout: &Layout| layout.is_unrolling() && !layout.is_halted() && !layout.retired.is_empty();
            while let Some(layout) = roller.rolling(namespace).ok().filter(|layout| waits(layout)) {
                (self.report)(Progress::Waiting(Wait::for_retired(&layout)));
                tokio::time::sleep(TICK).await;
                roller.catalog.refresh().await?;
                roller.finish(namespace, None).await?;
            }
        };
        let has_ttl = batches::restore_ttl(&job).await.context("cannot give the collection its TTL index")?;
        let ended = job.change(|layout| {
            layout.owner = None;
            if layout.aside.is_none() && layout.next_aside.is_none() {
                layout.unroll = Unroll::Done;
                layout.views.clear();
                layout.live_views.clear();
            }
        });
        let ended = ended.await?;
        if !ended.is_unrolled() {
            // A write has begun to set documents aside, and the next pass retires them.
            return roller.open_aside(namespace).await.map(|_| None);
        }
        roller.catalog.settle(namespace, ended.version, Level::Seen, Duration::MAX).await?;
        Ok(Some(has_ttl))
    }
}

async fn live_ids(
    catalog: &Catalog,
    layout: &std::sync::Arc<Layout>,
    period: &Period,
) -> Result<impl futures_util::Stream<Item = Result<DocBuf>> + use<>> {
    let live = Routing::new(layout.clone(), catalog.upstream.now()).live(period, Doc::EMPTY);
    let find = doc! { "find": &period.name, "filter": live, "projection": doc! { "_id": 1 }, "batchSize": BATCH };
    catalog.upstream.stream(layout.namespace.db(), find).await
}
