//! A generation's position in the change stream, and its snapshot: every live document, read while changes go on.

use std::time::Duration;

use anyhow::Result;
use bson::{Document, doc};
use serde::{Deserialize, Serialize};

use super::{
    files::{Files, Row},
    walk::{Visit, Walk},
};
use crate::{
    archive::{
        archiver::{Archiver, IDLE},
        db::{Scan, catalog_collection, driver_error},
        task::{TASKS, Task, TaskLock},
    },
    catalog::Catalog,
    model::Archive,
    value::{Doc, DocBuf, Millis},
};

#[derive(Clone, Serialize, Deserialize)]
pub struct Position {
    pub url: String,
    /// The time at which the generation began, which is also its name.
    pub generation: Millis,
    /// The `$changeStream` option that goes on from here.
    pub start: DocBuf,
    /// Every change before this time is stored.
    pub reached: Millis,
}

pub async fn stored_position(archiver: &Archiver, url: &str) -> Result<Option<Position>> {
    Ok(TaskLock::<Position>::peek(archiver, Task::Changes).await?.filter(|position| position.url == url))
}

/// How far the snapshots have come.
#[derive(Clone, Serialize, Deserialize)]
struct SnapshotProgress {
    url: String,
    /// The last generation whose snapshot is whole.
    complete: Option<Millis>,
    /// The generation that `walk` is for.
    generation: Millis,
    walk: Walk,
}

pub async fn last_complete_generation(archiver: &Archiver, url: &str) -> Result<Option<Millis>> {
    let progress = TaskLock::<SnapshotProgress>::peek(archiver, Task::Snapshot).await?;
    Ok(progress.filter(|progress| progress.url == url).and_then(|progress| progress.complete))
}

/// Has every stream to `url` store its snapshot again, since a store that replaces another may lack it.
pub async fn redo_snapshots(catalog: &Catalog, url: &str) -> Result<()> {
    let snapshots = doc! { "state.url": url, "state.walk": { "$exists": true } };
    let forget = doc! { "$unset": { "state": true, "ticket": true } };
    catalog_collection::<Document>(catalog, TASKS).update_many(snapshots, forget).await.map(drop).map_err(driver_error)
}

pub async fn store_snapshot(archiver: &Archiver) -> Result<Duration> {
    let Some(archive) = archiver.archive().filter(|archive| archive.stream) else { return Ok(IDLE) };
    let generation = stored_position(archiver, &archive.url).await?.map(|position| position.generation);
    if generation <= last_complete_generation(archiver, &archive.url).await? {
        return Ok(Duration::from_millis(archive.stream_interval.longest().min(60_000).unsigned_abs()) / 4);
    }
    archiver.store(&archive.url).await?;
    let _permit = archiver.shared.snapshots.acquire().await?;
    TaskLock::with(archiver, Task::Snapshot, async |lock| advance(archiver, &archive, lock).await).await.map(|()| IDLE)
}

/// Goes on with the current generation's snapshot, until it is whole or that generation has ended.
async fn advance(archiver: &Archiver, archive: &Archive, lock: &mut TaskLock<SnapshotProgress>) -> Result<()> {
    let current =
        async || anyhow::Ok(stored_position(archiver, &archive.url).await?.map(|position| position.generation));
    let stored = lock.state.clone().filter(|progress| progress.url == archive.url);
    let complete = stored.as_ref().and_then(|progress| progress.complete);
    let Some(generation) = current().await?.filter(|generation| Some(*generation) > complete) else { return Ok(()) };
    let walk = stored.filter(|progress| progress.generation == generation).map(|progress| progress.walk);
    let mut progress =
        SnapshotProgress { url: archive.url.clone(), complete, generation, walk: walk.unwrap_or_default() };
    while let Some(visit) = progress.walk.next(archiver).await? {
        if current().await? != Some(generation) || archiver.archive().as_ref() != Some(archive) {
            return Ok(());
        }
        // If the period is dropped meanwhile, the next try finds its survivors.
        copy(archiver, archive, &visit, generation).await?;
        progress.walk.leave(&visit);
        lock.save(Some(progress.clone())).await?;
    }
    let mut files = Files::new(archiver, &archive.url, generation);
    files.add(Row::end_of_snapshot(archiver.now())).await?;
    files.flush().await?;
    tracing::info!(namespace = %archiver.namespace, generation, "stored a snapshot for the stream of changes");
    lock.save(Some(SnapshotProgress { complete: Some(generation), walk: Walk::default(), ..progress })).await
}

async fn copy(archiver: &Archiver, archive: &Archive, visit: &Visit, generation: Millis) -> Result<()> {
    let (db, live) = (archiver.db(), visit.live(archiver, Doc::EMPTY));
    let mut scan = Scan::whole(&db, &visit.period.name, live.as_doc(), None, archive.max_mb_per_s).await?;
    let mut files = Files::new(archiver, &archive.url, generation);
    while let Some(batch) = scan.next().await? {
        let now = archiver.now();
        for document in batch.docs() {
            files.add(Row::of_snapshot(document, now)).await?;
        }
    }
    files.flush().await
}
