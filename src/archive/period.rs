//! Archiving a retired collection: write it, read it back, add the manifest, and only then allow the drop.
//!
//! Each attempt has a folder of its own, which the task's record names. The next holder of the lock deletes the
//! folder of an attempt that did not finish, once it has made sure that the attempt never will.

use std::{num::NonZeroU32, time::Duration};

use anyhow::{Context, Result, ensure};
use bson::Uuid;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    archiver::{Archiver, IDLE, TICK},
    db::{Scan, count_expired, expired_in, uuid_of},
    dump::{self, Manifest, Writer},
    inventory::Inventory,
    store::{Store, StoreError, keys, owner},
    task::{LockLost, Task, TaskLock},
};
use crate::{
    catalog::Level,
    doc,
    model::{Archive, Layout, Retired},
};

/// How fast the base is read unless the rule says otherwise. An adopted one can hold years of data.
const BASE_MB_PER_S: u32 = 50;

#[derive(Serialize, Deserialize)]
pub struct Attempt {
    url: String,
    id: String,
    /// The retired collection's name, and the version that retired it.
    name: String,
    since: i64,
}

pub type Lock = TaskLock<Attempt>;

#[derive(Debug, thiserror::Error)]
#[error("the layout has changed")]
struct LayoutChanged;

/// The retired collections that await their archives.
pub fn pending(layout: &Layout) -> impl Iterator<Item = &Retired> {
    layout.retired.iter().filter(|retired| retired.unarchived)
}

/// The pending collections that can be archived now. A pause does not stop that, since it destroys nothing.
/// A doubt of the clock does, since an archive's name and its own retention rest on the time.
fn due<'a>(archiver: &Archiver, layout: &'a Layout) -> impl Iterator<Item = &'a Retired> {
    let is_sure = layout.mismatch.is_none()
        && !archiver.is_being_replaced(layout)
        && archiver.catalog.upstream.clock_doubt().is_none();
    pending(layout).filter(move |_| is_sure)
}

pub async fn archive_pending(archiver: &Archiver) -> Result<Duration> {
    if !archiver.layout().is_ok_and(|layout| due(archiver, &layout).next().is_some()) {
        return Ok(TICK);
    }
    let archive = archiver.archive().context("expired documents await an archive that the rule no longer has")?;
    // The store is checked before the permit is taken, so that one which is down keeps no other collection waiting.
    archiver.store(&archive.url).await?;
    let _permit = archiver.shared.dumps.acquire().await?;
    let work = async |lock: &mut Lock| {
        let (layout, mut outcome) = (archiver.latest_layout().await?, Ok(()));
        for retired in pending(&layout) {
            match (PeriodDump { archiver, archive: &archive, layout: &layout, retired }).run(lock).await {
                Err(error) if error.is::<StoreError>() || error.is::<LockLost>() => return Err(error),
                // What is wrong with one collection does not hold up the others.
                done => outcome = outcome.and(done.with_context(|| format!("cannot archive {}", retired.name))),
            }
        }
        outcome
    };
    TaskLock::with(archiver, Task::Periods, work).await.map(|()| IDLE)
}

async fn discard(archiver: &Archiver, store: &Store, id: &str) -> Result<()> {
    Inventory::of(&archiver.catalog).remove(id).await?;
    let folder = keys::archive(&archiver.namespace, id);
    owner::forget_writes(&archiver.catalog, [&keys::within(&folder, keys::MANIFEST)]).await?;
    dump::discard(store, &archiver.namespace, id).await
}

/// Deletes what the last holder of the lock left of an attempt, unless that became a finished archive.
pub async fn discard_unfinished(archiver: &Archiver, lock: &mut Lock) -> Result<()> {
    let is_in_store = |attempt: &&Attempt| archiver.archive().is_some_and(|archive| archive.url == attempt.url);
    let Some(attempt) = lock.state.as_ref().filter(is_in_store) else { return Ok(()) };
    // The attempt's proxy may only be paused. Raising the version means that its `allow_drop` has either
    // happened and shows in this layout, or will fail.
    let layout = archiver.catalog.change(&archiver.namespace, |_| {}).await?;
    let (store, folder) = (archiver.store(&attempt.url).await?, keys::archive(&archiver.namespace, &attempt.id));
    let waiting = pending(&layout).find(|retired| (&retired.name, retired.since) == (&attempt.name, attempt.since));
    let found = uuid_of(&archiver.catalog.upstream, &archiver.namespace.sibling(&attempt.name)).await?;
    let will_be_redone =
        waiting.zip(found).is_some_and(|(retired, uuid)| retired.uuid.is_none_or(|listed| listed == uuid));
    if will_be_redone || store.get(&keys::within(&folder, keys::MANIFEST)).await?.is_none() {
        // The manifest may only seem to be missing, because the volume has just gone.
        owner::check(&store, &archiver.catalog).await?;
        discard(archiver, &store, &attempt.id).await?;
    }
    lock.save(None).await
}

/// The archiving of one retired collection.
struct PeriodDump<'a> {
    archiver: &'a Archiver,
    archive: &'a Archive,
    layout: &'a Layout,
    retired: &'a Retired,
}

impl PeriodDump<'_> {
    async fn run(&self, lock: &mut Lock) -> Result<()> {
        let PeriodDump { archiver, retired, .. } = *self;
        let (catalog, namespace) = (&archiver.catalog, &archiver.namespace);
        discard_unfinished(archiver, lock).await?;
        if !catalog.settle(namespace, retired.since, Level::Write, catalog.lease_length()).await?
            || !catalog.await_majority().await?
            || !self.is_due(&*archiver.latest_layout().await?)
        {
            return Ok(());
        }
        let Some(uuid) = self.uuid(&retired.name).await? else {
            if self.allow_drop(lock).await? {
                archiver.failures.increment(1);
                archiver.note_gap(&format!(
                    "somebody dropped {} before it was archived; restore it from a backup",
                    retired.name
                ));
                tracing::error!(%namespace, period = retired.name, "not archived: somebody has dropped it");
            }
            return Ok(());
        };
        ensure!(
            retired.uuid.is_none_or(|listed| listed == uuid),
            "the collection of that name is not the one that the catalog lists; run `mongoroll repair`"
        );
        let (store, inventory) = (archiver.store(&self.archive.url).await?, Inventory::of(catalog));
        // It may have an archive already, if the check before its drop failed only because the store was away.
        if inventory.is_stored(&store, namespace, retired).await? {
            return self.allow_drop(lock).await.map(drop);
        }
        for damaged in inventory.made_from(namespace, retired).await? {
            discard(archiver, &store, &damaged.id).await?;
        }
        let id = keys::new_id(archiver.now());
        let attempt =
            Attempt { url: self.archive.url.clone(), id: id.clone(), name: retired.name.clone(), since: retired.since };
        lock.save(Some(attempt)).await?;
        let outcome = match self.write_and_check(&store, &id, uuid, lock).await {
            Ok(Some(documents)) => match self.allow_drop(lock).await {
                Ok(true) => {
                    tracing::info!(%namespace, period = retired.name, documents, "archived");
                    return lock.save(None).await;
                }
                // The catalog may have stored that the drop is allowed, so the archive must stay.
                Err(error) if !error.is::<LockLost>() => return Err(error),
                refused => refused.map(drop),
            },
            unfinished => unfinished.map(drop),
        };
        outcome.and(discard(archiver, &store, &id).await)
    }

    fn is_due(&self, layout: &Layout) -> bool {
        due(self.archiver, layout).any(|retired| self.is_same(retired))
    }

    fn is_same(&self, retired: &Retired) -> bool {
        (&retired.name, retired.since, retired.unarchived) == (&self.retired.name, self.retired.since, true)
    }

    async fn uuid(&self, name: &str) -> Result<Option<Uuid>> {
        uuid_of(&self.archiver.catalog.upstream, &self.archiver.namespace.sibling(name)).await
    }

    /// Gives the number of documents archived; none if a client erased some meanwhile.
    async fn write_and_check(&self, store: &Store, id: &str, uuid: Uuid, lock: &Lock) -> Result<Option<u64>> {
        let PeriodDump { archiver, layout, retired, .. } = *self;
        let (catalog, namespace) = (&archiver.catalog, &archiver.namespace);
        let mut writer = Writer::new(store, Manifest::new(id, layout, &retired.name), dump::encode_metadata(layout)?);
        if let Err(error) = self.copy(&mut writer).await {
            writer.abort().await;
            return Err(error);
        }
        let mut manifest = writer.finish().await?;
        if self.archive.parquet && manifest.documents() > 0 {
            dump::add_parquet(store, &mut manifest).await?;
        }
        dump::verify(store, &manifest).await?;
        // Behind the fence documents can only be deleted, so the same number means the same documents.
        let count = count_expired(&catalog.upstream, namespace, retired).await?;
        if count != manifest.documents() || self.uuid(&retired.name).await? != Some(uuid) {
            tracing::info!(%namespace, period = retired.name, "changed while it was archived");
            return Ok(None);
        }
        if manifest.documents() > 0 {
            lock.confirm().await?;
            archiver.store(&store.url).await?;
            manifest.written = Timestamp::from_millisecond(archiver.now())?;
            dump::publish(store, &manifest).await?;
            let identity = owner::confirm_write(store, catalog, &manifest.key(keys::MANIFEST)).await?;
            Inventory::of(catalog).add(&manifest, &identity, Some(retired)).await?;
        }
        Ok(Some(manifest.documents()))
    }

    async fn copy(&self, writer: &mut Writer<'_>) -> Result<()> {
        let (db, expired) = (self.archiver.db(), expired_in(self.retired));
        // The Parquet copy is made from the dump, and its rows are to be in the order of time.
        let on_disk = self.archiver.catalog.upstream.can().await.takes_disk_use_in_find().then_some(true);
        let sort = doc! { (expired.path_to(&self.layout.rule.time_field)): 1 };
        let by_time = self.archive.parquet.then(|| doc! { "sort": sort, "allowDiskUse": on_disk });
        let (name, is_base) = (&self.retired.name, self.retired.name == self.layout.namespace.collection());
        let cap = self.archive.max_mb_per_s.or(NonZeroU32::new(BASE_MB_PER_S).filter(|_| is_base));
        let mut scan = Scan::whole(&db, name, expired.filter(), by_time, cap).await?;
        let mut next = scan.next().await?;
        while let Some(batch) = next {
            let docs = batch.docs().map(|row| expired.document(row));
            // The next batch is fetched meanwhile, unless two would take much memory.
            if batch.is_large() {
                writer.write(docs).await?;
                drop(batch);
                // The allocator would keep the last few such batches for a while.
                mimalloc::collect(true);
                next = scan.next().await?;
            } else {
                (next, ()) = tokio::try_join!(scan.next(), writer.write(docs))?;
            }
        }
        Ok(())
    }

    /// Lets the roller drop the collection. Says whether it did: not if the collection is no longer due.
    ///
    /// The change is made only to a version that was read before the lock was confirmed. A proxy that
    /// takes the lock later raises the version before it deletes anything.
    async fn allow_drop(&self, lock: &Lock) -> Result<bool> {
        let archiver = self.archiver;
        loop {
            let seen = archiver.latest_layout().await?;
            if !self.is_due(&seen) {
                return Ok(false);
            }
            lock.confirm().await?;
            let allowed = archiver.catalog.try_change(&archiver.namespace, |layout| {
                ensure!(layout.version == seen.version + 1, LayoutChanged);
                let same = layout.retired.iter_mut().filter(|retired| self.is_same(retired));
                same.for_each(|retired| retired.unarchived = false);
                Ok(())
            });
            match allowed.await {
                Err(error) if error.is::<LayoutChanged>() => {}
                Err(error) => return Err(error),
                Ok(_) => return archiver.catalog.announce().await.map(|_| true),
            }
        }
    }
}
