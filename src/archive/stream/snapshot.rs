//! A generation's snapshot: every live document, read from the periods while the changes go on.

use std::time::Duration;

use anyhow::Result;
use bson::{Document, doc};
use serde::{Deserialize, Serialize};

use super::{
    files::Files,
    position,
    row::Row,
    walk::{Visit, Walk},
};
use crate::{
    archive::{
        claim::{Claim, records},
        clerk::{Clerk, Duty, IDLE},
        scan::{Scan, cause},
    },
    catalog::Catalog,
    model::Archive,
    value::{Doc, Millis},
};

#[derive(Clone, Serialize, Deserialize)]
struct Progress {
    url: String,
    /// The last generation whose snapshot is whole.
    complete: Option<Millis>,
    /// The generation that `walk` is for.
    generation: Millis,
    walk: Walk,
}

pub async fn last_complete_generation(clerk: &Clerk, url: &str) -> Result<Option<Millis>> {
    let progress = Claim::<Progress>::peek(clerk, Duty::Snapshot).await?;
    Ok(progress.filter(|progress| progress.url == url).and_then(|progress| progress.complete))
}

/// Has every stream to `url` store its snapshot again, since a store that replaces another may lack it.
pub async fn redo_snapshots(catalog: &Catalog, url: &str) -> Result<()> {
    let snapshots = doc! { "state.url": url, "state.walk": { "$exists": true } };
    let forget = doc! { "$unset": { "state": true, "ticket": true } };
    records::<Document>(catalog, "archive_duties").update_many(snapshots, forget).await.map(drop).map_err(cause)
}

pub async fn store_snapshot(clerk: &Clerk) -> Result<Duration> {
    let Some(archive) = clerk.archive().filter(|archive| archive.stream) else { return Ok(IDLE) };
    let generation = position(clerk, &archive.url).await?.map(|position| position.generation);
    if generation <= last_complete_generation(clerk, &archive.url).await? {
        return Ok(Duration::from_millis(archive.stream_interval.longest().min(60_000).unsigned_abs()) / 4);
    }
    clerk.store(&archive.url).await?;
    let _turn = clerk.office.snapshots.acquire().await?;
    Claim::with(clerk, Duty::Snapshot, async |claim| advance(clerk, &archive, claim).await).await.map(|()| IDLE)
}

/// Goes on with the current generation's snapshot, until it is whole or that generation has ended.
async fn advance(clerk: &Clerk, archive: &Archive, claim: &mut Claim<Progress>) -> Result<()> {
    let current = async || anyhow::Ok(position(clerk, &archive.url).await?.map(|position| position.generation));
    let stored = claim.state.clone().filter(|progress| progress.url == archive.url);
    let complete = stored.as_ref().and_then(|progress| progress.complete);
    let Some(generation) = current().await?.filter(|generation| Some(*generation) > complete) else { return Ok(()) };
    let walk = stored.filter(|progress| progress.generation == generation).map(|progress| progress.walk);
    let mut progress = Progress { url: archive.url.clone(), complete, generation, walk: walk.unwrap_or_default() };
    while let Some(visit) = progress.walk.next(clerk).await? {
        if current().await? != Some(generation) || clerk.archive().as_ref() != Some(archive) {
            return Ok(());
        }
        // If the period is dropped meanwhile, the next try finds its survivors.
        copy(clerk, archive, &visit, generation).await?;
        progress.walk.leave(&visit);
        claim.save(Some(progress.clone())).await?;
    }
    let mut files = Files::new(clerk, &archive.url, generation);
    files.add(Row::end_of_snapshot(clerk.now())).await?;
    files.flush().await?;
    tracing::info!(namespace = %clerk.namespace, generation, "stored a snapshot for the stream of changes");
    claim.save(Some(Progress { complete: Some(generation), walk: Walk::default(), ..progress })).await
}

async fn copy(clerk: &Clerk, archive: &Archive, visit: &Visit, generation: Millis) -> Result<()> {
    let (db, live) = (clerk.catalog.upstream.client().database(clerk.namespace.db()), visit.live(clerk, Doc::EMPTY));
    let mut scan = Scan::whole(&db, &visit.period.name, live.as_doc(), archive.max_mb_per_s).await?;
    let mut files = Files::new(clerk, &archive.url, generation);
    while let Some(batch) = scan.next().await? {
        let now = clerk.now();
        for document in batch.docs() {
            files.add(Row::of_snapshot(document, now)).await?;
        }
    }
    files.flush().await
}
