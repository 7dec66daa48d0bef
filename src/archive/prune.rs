//! Removing what is older than the archive's own retention, and nothing that the proxy did not write.

use std::time::Duration;

use anyhow::{Result, bail};

use super::{
    claim::Claim,
    clerk::{Clerk, Duty, IDLE},
    dump::Shelf,
    inventory::Inventory,
    store::{Store, keys},
    stream,
};
use crate::{
    model::{Archive, Retention},
    value::Millis,
};

#[derive(Debug, thiserror::Error)]
#[error("the collection was paused, or its rule changed")]
struct Stopped;

/// The archive, if it may be pruned now.
fn prunable(clerk: &Clerk) -> Option<Archive> {
    let may_destroy = clerk.layout().is_ok_and(|layout| !layout.is_halted());
    clerk.archive().filter(|_| may_destroy && clerk.catalog.upstream.clock_doubt().is_none())
}

/// The claim's state is the time of the last pruning.
pub async fn prune(clerk: &Clerk) -> Result<Duration> {
    let Some(archive @ Archive { retention: Retention::For(span), .. }) = &prunable(clerk) else { return Ok(IDLE) };
    let every = (span.shortest() / 10).clamp(1000, 3_600_000);
    // A last pruning in the future was noted under a wrong clock.
    let is_due = |last: Option<Millis>| last.is_none_or(|last| !(last..last + every).contains(&clerk.now()));
    if is_due(Claim::peek(clerk, Duty::Prune).await?) {
        let work = async |claim: &mut Claim<Millis>| {
            if !is_due(claim.state) {
                return Ok(());
            }
            let pruning = Pruning { clerk, archive, edge: span.before(clerk.now()) };
            match pruning.archives().await.and(pruning.change_files().await) {
                Err(error) if error.is::<Stopped>() => Ok(()),
                Err(error) => Err(error),
                Ok(()) => claim.save(Some(clerk.now())).await,
            }
        };
        Claim::with(clerk, Duty::Prune, work).await?;
    }
    Ok(Duration::from_millis(every.min(60_000).unsigned_abs()))
}

struct Pruning<'a> {
    clerk: &'a Clerk,
    archive: &'a Archive,
    /// What was written at or before this time goes.
    edge: Millis,
}

impl Pruning<'_> {
    /// The store, for one more step, if that is still allowed.
    async fn store(&self) -> Result<Store> {
        let store = self.clerk.store(&self.archive.url).await?;
        if self.clerk.catalog.term().is_none() || prunable(self.clerk).as_ref() != Some(self.archive) {
            bail!(Stopped);
        }
        Ok(store)
    }

    async fn archives(&self) -> Result<()> {
        let (store, namespace, mut outcome) = (self.store().await?, &self.clerk.namespace, Ok(()));
        Inventory::of(&self.clerk.catalog).remove_until(namespace, self.edge).await?;
        for folder in store.folders(&keys::archives(namespace)).await? {
            if folder.filename().and_then(keys::time_of_id).is_none_or(|begun| begun > self.edge) {
                continue;
            }
            match Shelf::new(&store).manifest(&folder).await {
                Ok(Some(manifest)) if manifest.written.as_millisecond() <= self.edge => {
                    Shelf::new(&self.store().await?).remove(&manifest).await?;
                    tracing::info!(%namespace, archive = manifest.id, "removed an archive past its retention");
                }
                // One that cannot be read stays, and does not keep the others.
                kept => outcome = outcome.and(kept.map(drop)),
            }
        }
        outcome
    }

    /// While the stream runs, a file stays until a later snapshot has made it needless for the current state.
    async fn change_files(&self) -> Result<()> {
        let needed_from = match self.archive.stream {
            true => stream::last_complete_generation(self.clerk, &self.archive.url).await?.unwrap_or(Millis::MIN),
            false => Millis::MAX,
        };
        let store = self.store().await?;
        for day in store.folders(&keys::changes(&self.clerk.namespace)).await? {
            let files = store.keys(&day).await?;
            let ours = files.iter().filter_map(|key| Some((key, keys::read_change_file(key)?)));
            let (old, kept): (Vec<_>, Vec<_>) =
                ours.partition(|(_, (written, generation))| *written <= self.edge && *generation < needed_from);
            for (key, _) in &old {
                self.store().await?.delete(key).await?;
            }
            // The days after one that is all kept are younger.
            if old.is_empty() && !kept.is_empty() {
                break;
            }
        }
        Ok(())
    }
}
