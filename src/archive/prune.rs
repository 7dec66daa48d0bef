//! Removing what is older than the archive's own retention, and nothing that the proxy did not write.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{
    archiver::{Archiver, IDLE},
    dump::{self, ParquetKeys},
    inventory::Inventory,
    store::{Store, keys, owner},
    stream,
    task::{Task, TaskLock},
};
use crate::{
    model::{Archive, Retention},
    value::Millis,
};

#[derive(Debug, thiserror::Error)]
#[error("the collection was paused, or its rule changed")]
struct Stopped;

/// The archive, if it may be pruned now.
fn prunable(archiver: &Archiver) -> Option<Archive> {
    let may_destroy = archiver.layout().is_ok_and(|layout| !layout.is_halted());
    archiver.archive().filter(|_| may_destroy && archiver.catalog.upstream.clock_doubt().is_none())
}

/// The task's state is the time of the last pruning.
pub async fn prune(archiver: &Archiver) -> Result<Duration> {
    let Some(archive @ Archive { retention: Retention::For(span), .. }) = &prunable(archiver) else { return Ok(IDLE) };
    let every = (span.shortest() / 10).clamp(1000, 3_600_000);
    // A last pruning in the future was noted under a wrong clock.
    let is_due = |last: Option<Millis>| last.is_none_or(|last| !(last..last + every).contains(&archiver.now()));
    if is_due(TaskLock::peek(archiver, Task::Prune).await?) {
        let work = async |lock: &mut TaskLock<Millis>| {
            if !is_due(lock.state) {
                return Ok(());
            }
            let pruning = Pruning { archiver, archive, edge: span.before(archiver.now()) };
            match pruning.archives().await.and(pruning.change_files().await) {
                Err(error) if error.is::<Stopped>() => Ok(()),
                Err(error) => Err(error),
                Ok(()) => lock.save(Some(archiver.now())).await,
            }
        };
        TaskLock::with(archiver, Task::Prune, work).await?;
    }
    Ok(Duration::from_millis(every.min(60_000).unsigned_abs()))
}

struct Pruning<'a> {
    archiver: &'a Archiver,
    archive: &'a Archive,
    /// What was written at or before this time goes.
    edge: Millis,
}

impl Pruning<'_> {
    /// The store, for one more deletion. Fails if pruning is no longer allowed.
    async fn store(&self) -> Result<Store> {
        let store = self.archiver.store(&self.archive.url).await?;
        let has_lease = self.archiver.catalog.term().is_some();
        ensure!(has_lease && prunable(self.archiver).as_ref() == Some(self.archive), Stopped);
        Ok(store)
    }

    async fn archives(&self) -> Result<()> {
        let (store, namespace, mut outcome) = (self.store().await?, &self.archiver.namespace, Ok(()));
        Inventory::of(&self.archiver.catalog).remove_until(namespace, self.edge).await?;
        let mut parquet = None;
        for folder in store.folders(&keys::archives(namespace)).await? {
            if folder.filename().and_then(keys::time_of_id).is_none_or(|begun| begun > self.edge) {
                continue;
            }
            match dump::manifest_in(&store, &folder).await {
                Ok(Some(manifest)) if manifest.written.as_millisecond() <= self.edge => {
                    owner::forget_writes(&self.archiver.catalog, [&manifest.key(keys::MANIFEST)]).await?;
                    let parquet = match &parquet {
                        Some(listed) => listed,
                        None => parquet.insert(ParquetKeys::list(&store, namespace).await?),
                    };
                    dump::remove(&self.store().await?, &manifest, parquet).await?;
                    tracing::info!(%namespace, archive = manifest.id, "removed an archive past its retention");
                }
                // An archive whose manifest cannot be read stays, and the others are still pruned.
                kept => outcome = outcome.and(kept.map(drop)),
            }
        }
        outcome
    }

    /// While the stream runs, a file stays until a later snapshot has made it needless for the current state.
    async fn change_files(&self) -> Result<()> {
        let needed_from = match self.archive.stream {
            true => stream::last_complete_generation(self.archiver, &self.archive.url).await?.unwrap_or(Millis::MIN),
            false => Millis::MAX,
        };
        let store = self.store().await?;
        for day in store.folders(&keys::changes(&self.archiver.namespace)).await? {
            let files = store.keys(&day).await?;
            let ours = files.iter().filter_map(|key| Some((key, keys::read_change_file(key)?)));
            let (old, kept): (Vec<_>, Vec<_>) =
                ours.partition(|(_, (written, generation))| *written <= self.edge && *generation < needed_from);
            owner::forget_writes(&self.archiver.catalog, old.iter().map(|(key, _)| *key)).await?;
            for (key, _) in &old {
                self.store().await?.delete(key).await?;
            }
            // All files of this day are kept, and those of later days are younger still.
            if old.is_empty() && !kept.is_empty() {
                break;
            }
        }
        Ok(())
    }
}
