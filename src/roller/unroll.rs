//! Turning a rolling collection back into a plain one.
//!
//! The periods' documents go to the base in batches, oldest first. Each batch moves while no
//! request runs on the collection, so every read is exact; requests wait for it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt};

use super::{Job, Roller, TICK, collections::failed_with, retire::Survivors};
use crate::{
    array,
    catalog::Level,
    doc,
    route::{Contents, Layout, Merging, Namespace, PARKED, Period, Retention, State, View, by_ids},
    value::{ArrayBuf, Doc, DocBuf},
    wire::{Code, MAX_DOCUMENT},
};

const BATCH: usize = 1000;
/// How long requests are kept waiting for those before them to end.
const FREEZE_WAIT: Duration = Duration::from_millis(250);

pub enum Progress {
    Moved(usize),
    /// A cursor or a transaction is open, and nothing can move under it.
    Waiting,
}

impl Roller {
    /// Starts an unroll or goes on with one, at up to `rate` documents a second. Says whether the
    /// plain collection has a TTL index that does the rule's work.
    pub async fn unroll(&self, namespace: &Namespace, rate: u32, report: impl Fn(Progress)) -> Result<bool> {
        self.begin_unroll(namespace).await?;
        let batch = BATCH.min(rate as usize);
        loop {
            let layout = self.rolling(namespace)?;
            let Some(period) = layout.periods.iter().find(|period| !layout.is_base(period)) else {
                match self.end_unroll(namespace, &report).await? {
                    Some(has_ttl) => return Ok(has_ttl),
                    None => continue,
                }
            };
            let mut moved = 0;
            let mut ids =
                std::pin::pin!(self.live_ids(&layout, period).await?.try_chunks(batch).map_err(|error| error.1));
            while let Some(mut ids) = ids.try_next().await? {
                while !ids.is_empty() {
                    let started = Instant::now();
                    let taken =
                        self.frozen(namespace, &report, async |job| job.merge(&period.name, &ids).await).await?;
                    ids.drain(..taken);
                    moved += taken;
                    report(Progress::Moved(taken));
                    let due = Duration::from_secs_f64(taken as f64 / f64::from(rate));
                    tokio::time::sleep(due.saturating_sub(started.elapsed())).await;
                }
            }
            // An open period goes on gaining, so the last of it moves as it is taken off the list.
            if moved <= batch || period.is_closed() {
                self.frozen(namespace, &report, async |job| job.unlist(self, &period.name).await).await?;
            }
        }
    }

    async fn live_ids(
        &self,
        layout: &std::sync::Arc<Layout>,
        period: &Period,
    ) -> Result<impl futures_util::Stream<Item = Result<DocBuf>> + use<>> {
        let live = View::new(layout.clone(), self.catalog.upstream.now()).live(period, Doc::EMPTY);
        let find = doc! { "find": &period.name, "filter": live, "projection": doc! { "_id": 1 }, "batchSize": BATCH };
        self.catalog.upstream.stream(layout.namespace.db(), find).await
    }

    async fn begin_unroll(&self, namespace: &Namespace) -> Result<()> {
        let base = namespace.collection();
        ensure!(!self.rolling(namespace)?.is_halted(), "{namespace} is paused, or waits for `mongoroll repair`");
        loop {
            self.finish(namespace, None).await?;
            let job = self.take(namespace).await?;
            let layout = job.layout()?;
            // A base that has been retired must be emptied before it takes anything.
            if layout.leftovers.iter().any(|left| left.name == base) || layout.next().is_some() {
                job.release().await?;
                tokio::time::sleep(TICK).await;
                continue;
            }
            if !layout.is_base_only() {
                job.ensure_base(&layout).await?;
            }
            job.purge(base).await?;
            let now = self.catalog.upstream.now();
            job.change(|layout| {
                if layout.period(base).is_none() {
                    layout
                        .periods
                        .insert(0, Period { state: State::Closed, closed_at: Some(now), ..Period::base(namespace) });
                }
                layout.edit(base, |base| base.floor = None);
                layout.forget_zones(|period| period.name == base);
                layout.unrolling = true;
            })
            .await?;
            return job.release().await;
        }
    }

    /// Lets a collection whose unroll was cut short roll on.
    pub async fn cancel_unroll(&self, namespace: &Namespace) -> Result<()> {
        let job = self.take(namespace).await?;
        job.change(|layout| layout.unrolling = false).await?;
        job.release().await
    }

    /// Runs `work` while nothing else runs on the collection.
    async fn frozen<T>(
        &self,
        namespace: &Namespace,
        report: &impl Fn(Progress),
        work: impl AsyncFn(&Job) -> Result<T>,
    ) -> Result<T> {
        loop {
            let job = self.take_unrolling(namespace).await?;
            let layout = job.layout()?;
            // A proxy that has died is waited for before anyone else has to wait.
            let mut outcome = None;
            if self.catalog.settle(namespace, layout.version, Level::Read, FREEZE_WAIT).await? {
                let frozen = job.change(|layout| layout.merging = Some(Merging::default())).await?;
                if self.catalog.settle(namespace, frozen.version, Level::Read, FREEZE_WAIT).await? {
                    outcome = Some(work(&job).await);
                }
                job.thaw(matches!(outcome, Some(Err(_)))).await?;
            }
            job.release().await?;
            match outcome {
                Some(outcome) => return outcome,
                None => report(Progress::Waiting),
            }
            self.catalog
                .settle(namespace, self.catalog.snapshot().version(namespace), Level::Read, Duration::MAX)
                .await?;
        }
    }

    async fn take_unrolling(&self, namespace: &Namespace) -> Result<Job<'_>> {
        let job = self.take(namespace).await?;
        let layout = job.layout()?;
        if !layout.unrolling || layout.is_halted() {
            job.release().await?;
            anyhow::bail!("the unroll of {namespace} was cancelled, or the collection was paused or dropped");
        }
        Ok(job)
    }

    /// None if the collection has a period again.
    async fn end_unroll(&self, namespace: &Namespace, report: &impl Fn(Progress)) -> Result<Option<bool>> {
        // Under an archive each pass leaves more to wait for, so what expires after the second is the TTL index's.
        let mut passes = 0;
        let job = loop {
            let job = self.take_unrolling(namespace).await?;
            if !job.layout()?.is_base_only() {
                return job.release().await.map(|()| None);
            }
            if passes < 2 || !job.layout()?.sets_aside() {
                job.purge(namespace.collection()).await?;
            }
            if job.close_aside().await? && job.layout()?.leftovers.is_empty() {
                break job;
            }
            job.release().await?;
            passes += 1;
            // The periods are dropped, after they have been archived if the rule says so.
            self.finish(namespace, None).await?;
            while self
                .rolling(namespace)
                .is_ok_and(|layout| layout.unrolling && !layout.is_halted() && !layout.leftovers.is_empty())
            {
                report(Progress::Waiting);
                tokio::time::sleep(TICK).await;
                self.catalog.refresh().await?;
                self.finish(namespace, None).await?;
            }
        };
        let has_ttl = job.restore_ttl().await.context("cannot give the collection its TTL index")?;
        let ended = job.change(|layout| {
            (layout.unrolled, layout.unrolling, layout.owner) = (true, false, None);
            layout.views.clear();
        });
        self.catalog.settle(namespace, ended.await?.version, Level::Seen, Duration::MAX).await?;
        Ok(Some(has_ttl))
    }
}

impl Job<'_> {
    /// Moves the first of `ids` from a period to the base, and gives how many it has dealt with.
    async fn merge(&self, name: &str, ids: &[DocBuf]) -> Result<usize> {
        let (view, base) = (View::new(self.layout()?, self.catalog.upstream.now()), self.namespace.collection());
        let period = view.layout.period(name).context("the period has gone")?;
        let mut taken = ids.len();
        let docs = loop {
            let wanted = view.live(period, by_ids(ids[..taken].iter().map(DocBuf::as_doc)).as_doc());
            let rows = self
                .catalog
                .upstream
                .stream(self.namespace.db(), doc! { "find": name, "filter": wanted, "batchSize": BATCH + 1 });
            let (mut rows, mut docs, mut bytes) = (std::pin::pin!(rows.await?), Vec::new(), 0);
            while bytes <= MAX_DOCUMENT / 2
                && let Some(row) = rows.try_next().await?
            {
                bytes += row.size();
                docs.push(row);
            }
            if bytes <= MAX_DOCUMENT / 2 || taken == 1 {
                break docs;
            }
            taken = (docs.len() / 2).max(1);
        };
        if docs.is_empty() {
            return Ok(taken);
        }
        // They come by `_id`, and go in as they were stored.
        let mut by_id: std::collections::HashMap<_, _> =
            docs.iter().map(|doc| (doc.as_doc().only(&["_id"]).as_doc().bytes().to_vec(), doc)).collect();
        let ordered: ArrayBuf = ids[..taken].iter().filter_map(|id| by_id.remove(id.as_doc().bytes())).collect();
        let filter = by_ids(ordered.as_doc().docs());
        self.change(|layout| {
            let version = layout.version;
            layout.edit(name, |period| period.drained = version);
            layout.merging = Some(Merging { period: name.to_owned(), filter: filter.clone() });
        })
        .await?;
        let bypass = view.layout.template.strict_validator().map(|_| true);
        let commands = vec![
            doc! { "insert": base, "documents": ordered, "bypassDocumentValidation": bypass },
            doc! { "delete": name, "deletes": array![doc! { "q": filter, "limit": 0 }] },
        ];
        match self.db()?.run_unseen(commands).await {
            // The next pass takes them.
            Err(error) if failed_with(&error, Code::DuplicateKey) && self.purge(base).await? => {
                self.drop_copied().await?
            }
            moved => moved.context("cannot move a batch to the plain collection")?,
        }
        Ok(taken)
    }

    /// Takes a period off the list, if what it still holds is little enough to move at once.
    async fn unlist(&self, roller: &Roller, name: &str) -> Result<()> {
        let layout = self.layout()?;
        let Some(period) = layout.period(name) else { return Ok(()) };
        let rest: Vec<_> = roller.live_ids(&layout, period).await?.take(BATCH).try_collect().await?;
        if !rest.is_empty() {
            self.merge(name, &rest).await?;
        }
        if period.name != layout.open().name {
            return self.retire(period, Survivors::None).await.map(drop);
        }
        self.change(|layout| layout.edit(name, |period| period.fenced = true)).await?;
        let live = layout.rule.surviving(layout.cutoff(period, self.catalog.upstream.now()));
        if self.raise_fence(name).await? && !self.db()?.has_match(name, live.as_doc()).await? {
            self.change(|layout| {
                layout.periods = vec![Period::base(&self.namespace)];
                layout.leave(name, period.uuid, Contents::All, 1);
                layout.reshape();
            })
            .await?;
        }
        Ok(())
    }

    /// Lets requests go on. If the batch `was_cut_short`, part of it may be in both places.
    pub(super) async fn thaw(&self, was_cut_short: bool) -> Result<()> {
        if was_cut_short {
            self.drop_copied().await?;
        }
        self.change(|layout| layout.merging = None).await?;
        self.catalog.announce().await.map(drop)
    }

    /// Deletes from the batch's period the documents that the base has, byte for byte.
    async fn drop_copied(&self) -> Result<()> {
        let Some(Merging { period, filter }) = self.layout()?.merging.clone().filter(|batch| !batch.period.is_empty())
        else {
            return Ok(());
        };
        let copies = self.db()?.rows(doc! { "find": self.namespace.collection(), "filter": &filter }).await?;
        let copies: std::collections::HashSet<_> = copies.iter().map(|copy| copy.as_doc().bytes()).collect();
        let originals = self.db()?.rows(doc! { "find": &period, "filter": filter }).await?;
        let copied = by_ids(originals.iter().map(DocBuf::as_doc).filter(|original| copies.contains(original.bytes())));
        self.db()?
            .run_unseen(vec![doc! { "delete": period, "deletes": array![doc! { "q": copied, "limit": 0 }] }])
            .await
    }

    /// Makes the base's TTL index keep what the rule kept, where one can. Says whether one can.
    async fn restore_ttl(&self) -> Result<bool> {
        let (layout, base) = (self.layout()?, self.namespace.collection());
        let rule = &layout.rule;
        if let Some(seconds) = layout.own_expiry() {
            return self.db()?.run(doc! { "collMod": base, "expireAfterSeconds": seconds }).await.map(|_| true);
        }
        let seconds = match rule.retention {
            Retention::For(span) if rule.is_like_a_ttl_index() && rule.time_field != "_id" => {
                (span.longest() / 1000).min(PARKED.into()) as i32
            }
            _ => return Ok(false),
        };
        let is_on_time = |index: &Doc| rule.ttl_of(index.set("expireAfterSeconds", 0).as_doc()).is_some();
        let wanted = doc! { "key": doc! { (&rule.time_field): 1 }, "name": format!("{}_1", rule.time_field) };
        let index = layout.template.indexes().find(is_on_time);
        if let Some(index) = index {
            let change =
                doc! { "collMod": base, "index": doc! { "name": index.get("name"), "expireAfterSeconds": seconds } };
            match self.db()?.run(change).await {
                // Before MongoDB 5.1, an index that has no TTL cannot be given one.
                Err(_) if !index.has("expireAfterSeconds") => {
                    self.db()?.run(doc! { "dropIndexes": base, "index": index.get("name") }).await?
                }
                changed => return changed.map(|_| true),
            };
        }
        let index = index.unwrap_or(wanted.as_doc()).set("expireAfterSeconds", seconds);
        self.db()?.run(doc! { "createIndexes": base, "indexes": array![index] }).await.map(|_| true)
    }
}
