//! Erasing from the archives of periods.

use anyhow::{Context, Error, Result, anyhow, ensure};

use crate::{
    archive::{
        archiver::Archiver,
        dump::{self, Manifest, ParquetKeys, Positions},
        filter::Filter,
        inventory::Inventory,
        period::Lock,
        progress::Progress,
        store::{Store, StoreError, keys, owner},
    },
    value::DocBuf,
};

/// An archive that has been searched.
pub struct Searched {
    manifest: Manifest,
    positions: Positions,
}

impl Searched {
    pub fn matches(&self) -> u64 {
        self.positions.iter().map(|positions| positions.len() as u64).sum()
    }
}

pub struct Archives<'a> {
    pub archiver: &'a Archiver,
    pub store: &'a Store,
    pub lock: &'a Lock,
    pub progress: &'a dyn Progress,
}

impl Archives<'_> {
    /// Reads every archive. Why one cannot be read goes to `unsearched`.
    pub async fn search(&self, filter: &Filter<'_>, unsearched: &mut Vec<Error>) -> Result<Vec<Searched>> {
        let (store, namespace, mut manifests) = (self.store, &self.archiver.namespace, Vec::new());
        for folder in store.folders(&keys::archives(namespace)).await? {
            match dump::manifest_in(store, &folder).await {
                Ok(Some(manifest)) => manifests.push(manifest),
                Ok(None) if store.keys(&folder).await?.is_empty() => store.remove_partial_files(&folder).await?,
                Ok(None) => unsearched.push(anyhow!("{folder} has no manifest of its own")),
                Err(error) => unsearched.push(error),
            }
        }
        // The filter can be tried only on a dump, which somebody may have deleted because it was damaged.
        for key in ParquetKeys::list(store, namespace).await?.of_others_than(&manifests) {
            unsearched.push(anyhow!("{key} is the Parquet copy of an archive that cannot be read"));
        }
        self.progress.begin("Searching archived documents", manifests.iter().map(Manifest::documents).sum());
        let mut searched = Vec::new();
        for manifest in manifests {
            match self.positions(&manifest, filter).await {
                Ok(positions) => searched.push(Searched { manifest, positions }),
                Err(error) if error.is::<StoreError>() => unsearched.push(error),
                Err(error) => return Err(error),
            }
        }
        Ok(searched)
    }

    async fn positions(&self, manifest: &Manifest, filter: &Filter<'_>) -> Result<Positions> {
        let (collation, mut all) = (dump::read_collation(self.store, manifest).await?, Positions::new());
        for volume in &manifest.volumes {
            let (mut positions, mut read) = (Vec::new(), 0);
            let search = async |batch: Vec<DocBuf>| {
                let docs: Vec<_> = batch.iter().map(DocBuf::as_doc).collect();
                let verdicts = filter.matches(&docs, collation.as_ref().map(DocBuf::as_doc)).await?;
                positions.extend(verdicts.into_iter().zip(read..).filter_map(|(is_match, at)| is_match.then_some(at)));
                read += batch.len() as u64;
                self.progress.advance(batch.len() as u64);
                Ok(())
            };
            dump::read_volume(self.store, manifest, volume, search).await?;
            all.push(positions);
        }
        Ok(all)
    }

    pub async fn erase(&self, archives: &[Searched]) -> Result<()> {
        let (matching, others): (Vec<_>, Vec<_>) = archives.iter().partition(|archive| archive.matches() > 0);
        self.progress.begin("Rewriting archives", matching.iter().map(|archive| archive.manifest.documents()).sum());
        let parquet = ParquetKeys::list(self.store, &self.archiver.namespace).await?;
        for archive in matching {
            self.rewrite(archive, &parquet)
                .await
                .with_context(|| format!("cannot rewrite the archive {}", archive.manifest.id))?;
        }
        // An erasure that was cut short may have replaced a manifest, and left the files that held the matches.
        for archive in others {
            self.remove_unlisted(&archive.manifest, &parquet).await?;
        }
        self.store.remove_partial_files(&keys::parquet(&self.archiver.namespace)).await
    }

    async fn rewrite(&self, Searched { manifest: old, positions }: &Searched, parquet: &ParquetKeys) -> Result<()> {
        let (store, catalog) = (self.store, &self.archiver.catalog);
        let (inventory, key) = (Inventory::of(catalog), old.key(keys::MANIFEST));
        let new = dump::without(store, old, positions, |read| self.progress.advance(read)).await?;
        owner::check(store, catalog).await?;
        self.lock.confirm().await?;
        // Even a manifest of no documents is stored first, so that no manifest ever lists a file that has gone.
        dump::republish(store, &new).await?;
        let identity = owner::confirm_write(store, catalog, &key).await?;
        inventory.add(&new, &identity, None).await?;
        self.remove_unlisted(&new, parquet).await
    }

    /// Deletes the files that `manifest` does not list, and the whole archive if it has no documents left.
    async fn remove_unlisted(&self, manifest: &Manifest, parquet: &ParquetKeys) -> Result<()> {
        let (store, catalog) = (self.store, &self.archiver.catalog);
        let unlisted = dump::unlisted(store, manifest, parquet).await?;
        if !unlisted.is_empty() {
            // Had this process been paused, the files could be those of another erasure.
            self.lock.confirm().await?;
            let is_whole = dump::is_intact(store, &manifest.namespace, &manifest.id).await?;
            ensure!(is_whole, "the archive {} lacks a file that its manifest lists", manifest.id);
        }
        for key in &unlisted {
            store.delete(key).await?;
        }
        store.remove_partial_files(&manifest.folder()).await?;
        if manifest.documents() == 0 {
            Inventory::of(catalog).remove(&manifest.id).await?;
            owner::forget_writes(catalog, [&manifest.key(keys::MANIFEST)]).await?;
            dump::remove(store, manifest, parquet).await?;
        }
        Ok(())
    }
}
