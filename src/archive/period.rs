//! Archiving leftovers: write, read back, add the manifest, and only then let the roller drop.
//!
//! Each attempt has a folder of its own, noted in the claim. Whoever comes next deletes an attempt
//! that did not get through, once it has made sure that it never will.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bson::Uuid;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    TICK,
    claim::{Claim, Lost},
    clerk::{Clerk, Duty, IDLE},
    dump::{Limits, Manifest, Metadata, Shelf, Writer},
    inventory::Inventory,
    scan::Scan,
    store::{
        Store, StoreError, keys,
        owner::{self, uuid_of},
    },
};
use crate::{
    array,
    catalog::Level,
    doc,
    model::{Archive, Contents, Layout, Retired},
};

#[derive(Serialize, Deserialize)]
struct Attempt {
    url: String,
    id: String,
    /// The leftover's name, and the version that retired it.
    name: String,
    since: i64,
}

#[derive(Debug, thiserror::Error)]
#[error("the layout has changed")]
struct Changed;

/// The leftovers that await their archives.
pub fn pending(layout: &Layout) -> impl Iterator<Item = &Retired> {
    layout.retired.iter().filter(|left| left.unarchived)
}

/// Those of them that can be archived now. A pause does not stop that, since it destroys nothing.
/// A doubt of the clock does, since an archive's name and its own retention rest on the time.
fn due<'a>(clerk: &Clerk, layout: &'a Layout) -> impl Iterator<Item = &'a Retired> {
    let is_sure =
        layout.mismatch.is_none() && !clerk.is_in_flux(layout) && clerk.catalog.upstream.clock_doubt().is_none();
    pending(layout).filter(move |_| is_sure)
}

pub async fn archive_pending(clerk: &Clerk) -> Result<Duration> {
    if !clerk.layout().is_ok_and(|layout| due(clerk, &layout).next().is_some()) {
        return Ok(TICK);
    }
    let archive = clerk.archive().context("expired documents await an archive that the rule no longer has")?;
    // A store that is down is found out before it can keep other collections waiting.
    clerk.store(&archive.url).await?;
    let _turn = clerk.office.dumps.acquire().await?;
    let work = async |claim: &mut Claim<Attempt>| {
        let (layout, mut outcome) = (clerk.latest_layout().await?, Ok(()));
        for left in pending(&layout) {
            let job = Job { clerk, archive: &archive, layout: &layout, left };
            match job.run(claim).await {
                Err(error) if error.is::<StoreError>() || error.is::<Lost>() => return Err(error),
                // What is wrong with one leftover does not hold up the others.
                done => outcome = outcome.and(done.with_context(|| format!("cannot archive {}", left.name))),
            }
        }
        outcome
    };
    Claim::with(clerk, Duty::Periods, work).await.map(|()| IDLE)
}

struct Job<'a> {
    clerk: &'a Clerk,
    archive: &'a Archive,
    layout: &'a Layout,
    left: &'a Retired,
}

impl Job<'_> {
    async fn run(&self, claim: &mut Claim<Attempt>) -> Result<()> {
        let Job { clerk, left, .. } = *self;
        let (catalog, namespace) = (&clerk.catalog, &clerk.namespace);
        self.discard_earlier_attempt(claim).await?;
        if !catalog.settle(namespace, left.since, Level::Write, catalog.lease_length()).await?
            || !self.is_due(&*clerk.latest_layout().await?)
        {
            return Ok(());
        }
        let Some(uuid) = self.uuid(&left.name).await? else {
            if self.release(claim).await? {
                clerk.failures.increment(1);
                tracing::error!(%namespace, period = left.name, "not archived: somebody has dropped it");
            }
            return Ok(());
        };
        ensure!(
            left.uuid.is_none_or(|listed| listed == uuid),
            "the collection of that name is not the one that the catalog lists; run `mongoroll repair`"
        );
        let (store, inventory) = (clerk.store(&self.archive.url).await?, Inventory::of(catalog));
        // The check before its drop has sent it back, and the store may only have been away.
        if inventory.is_stored(&store, namespace, left).await? == Some(true) {
            return self.release(claim).await.map(drop);
        }
        for damaged in inventory.made_from(namespace, left).await? {
            self.discard(&store, &damaged.id).await?;
        }
        let id = keys::new_id(clerk.now());
        let manifest = Manifest::new(&id, self.layout, &left.name);
        let attempt =
            Attempt { url: self.archive.url.clone(), id: id.clone(), name: left.name.clone(), since: left.since };
        claim.save(Some(attempt)).await?;
        let outcome = match self.write_and_check(&store, manifest, uuid, claim).await {
            Ok(Some(documents)) => match self.release(claim).await {
                Ok(true) => {
                    tracing::info!(%namespace, period = left.name, documents, "archived");
                    return claim.save(None).await;
                }
                // The release may have been stored, so the archive must stay.
                Err(error) if !error.is::<Lost>() => return Err(error),
                refused => refused.map(drop),
            },
            unfinished => unfinished.map(drop),
        };
        outcome.and(self.discard(&store, &id).await)
    }

    async fn discard(&self, store: &Store, id: &str) -> Result<()> {
        Inventory::of(&self.clerk.catalog).remove(id).await?;
        Shelf::new(store).discard(&keys::archive(&self.clerk.namespace, id)).await
    }

    fn is_due(&self, layout: &Layout) -> bool {
        due(self.clerk, layout).any(|left| self.is_it(left))
    }

    fn is_it(&self, left: &Retired) -> bool {
        (&left.name, left.since, left.unarchived) == (&self.left.name, self.left.since, true)
    }

    async fn uuid(&self, name: &str) -> Result<Option<Uuid>> {
        uuid_of(&self.clerk.catalog.upstream, &self.clerk.namespace.sibling(name)).await
    }

    fn contents(&self) -> &Contents {
        self.left.contents.as_ref().unwrap_or(&Contents::All)
    }

    async fn discard_earlier_attempt(&self, claim: &mut Claim<Attempt>) -> Result<()> {
        let clerk = self.clerk;
        let Some(attempt) = claim.state.as_ref().filter(|attempt| attempt.url == self.archive.url) else {
            return Ok(());
        };
        // Its proxy may only be paused. After this change, its release is either seen or refused.
        let layout = clerk.catalog.change(&clerk.namespace, |_| Ok(())).await?;
        let (store, folder) = (clerk.store(&attempt.url).await?, keys::archive(&clerk.namespace, &attempt.id));
        let waiting = pending(&layout).find(|left| (&left.name, left.since) == (&attempt.name, attempt.since));
        let found = self.uuid(&attempt.name).await?;
        let will_be_redone =
            waiting.zip(found).is_some_and(|(left, uuid)| left.uuid.is_none_or(|listed| listed == uuid));
        if will_be_redone || store.get(&keys::within(&folder, keys::MANIFEST)).await?.is_none() {
            // The manifest may only seem to be missing, because the volume has just gone.
            owner::check(&store, &clerk.catalog).await?;
            self.discard(&store, &attempt.id).await?;
        }
        claim.save(None).await
    }

    /// Gives the number of documents archived; none if a client erased some meanwhile.
    async fn write_and_check(
        &self,
        store: &Store,
        manifest: Manifest,
        uuid: Uuid,
        claim: &Claim<Attempt>,
    ) -> Result<Option<u64>> {
        let mut writer = Writer::new(store, manifest, Metadata::encode(self.layout)?, Limits::S3);
        if let Err(error) = self.copy(&mut writer).await {
            writer.abort().await;
            return Err(error);
        }
        let (mut manifest, shelf) = (writer.finish().await?, Shelf::new(store));
        shelf.verify(&manifest).await?;
        // Behind the fence documents can only be deleted, so the same number means the same documents.
        if self.count().await? != manifest.documents() || self.uuid(&self.left.name).await? != Some(uuid) {
            tracing::info!(namespace = %self.clerk.namespace, period = self.left.name, "changed while it was archived");
            return Ok(None);
        }
        if manifest.documents() > 0 {
            claim.confirm().await?;
            self.clerk.store(&store.url).await?;
            manifest.written = Timestamp::from_millisecond(self.clerk.now())?;
            shelf.add(&manifest).await?;
            let identity = owner::confirm_write(store, &self.clerk.catalog, &manifest.key(keys::MANIFEST)).await?;
            Inventory::of(&self.clerk.catalog).add(&manifest, &identity, Some(self.left)).await?;
        }
        Ok(Some(manifest.documents()))
    }

    async fn copy(&self, writer: &mut Writer<'_>) -> Result<()> {
        let db = self.clerk.catalog.upstream.client().database(self.clerk.namespace.db());
        let mut scan = Scan::whole(&db, &self.left.name, self.contents().filter(), self.archive.max_mb_per_s).await?;
        let mut next = scan.next().await?;
        while let Some(batch) = next {
            let docs = batch.docs().map(|row| self.contents().document(row));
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

    /// The `count` command would give an estimate.
    async fn count(&self) -> Result<u64> {
        let stages = array![doc! { "$match": self.contents().filter() }, doc! { "$count": "n" }];
        let count = doc! { "aggregate": &self.left.name, "pipeline": stages, "cursor": doc! {} };
        let rows = self.clerk.catalog.upstream.rows(self.clerk.namespace.db(), count).await?;
        Ok(rows.first().and_then(|row| row.as_doc().int("n")).unwrap_or(0).unsigned_abs())
    }

    /// Lets the roller drop the leftover. Says whether it still was this job's to release.
    ///
    /// The change is made only to a version that was read before the claim was confirmed. A proxy that
    /// takes the claim later raises the version before it deletes anything.
    async fn release(&self, claim: &Claim<Attempt>) -> Result<bool> {
        let clerk = self.clerk;
        loop {
            let seen = clerk.latest_layout().await?;
            if !self.is_due(&seen) {
                return Ok(false);
            }
            claim.confirm().await?;
            let released = clerk.catalog.change(&clerk.namespace, |layout| {
                if layout.version != seen.version + 1 {
                    bail!(Changed);
                }
                layout.retired.iter_mut().filter(|left| self.is_it(left)).for_each(|left| left.unarchived = false);
                Ok(())
            });
            match released.await {
                Err(error) if error.is::<Changed>() => {}
                Err(error) => return Err(error),
                Ok(_) => return clerk.catalog.announce().await.map(|_| true),
            }
        }
    }
}
