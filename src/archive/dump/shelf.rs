//! The archives in a store: finding, adding and removing them.

use anyhow::Result;
use futures_util::{StreamExt, stream};
use object_store::path::Path;

use super::Manifest;
use crate::{
    archive::store::{Store, decode, keys},
    model::Namespace,
};

/// How many manifests are fetched at a time.
const FETCHES: usize = 16;

pub struct Shelf<'a> {
    pub(super) store: &'a Store,
}

impl<'a> Shelf<'a> {
    pub fn new(store: &'a Store) -> Self {
        Shelf { store }
    }

    /// The manifest of each archive of one collection, or of all, oldest first; or why it cannot be read.
    pub async fn list(&self, namespace: Option<&Namespace>) -> Result<Vec<Result<Manifest>>> {
        let mut folders = vec![namespace.map_or(keys::PERIODS.into(), keys::archives)];
        while folders.first().is_some_and(|folder| folder.parts_count() <= keys::SHARED_DEPTH) {
            for folder in std::mem::take(&mut folders) {
                folders.extend(self.store.folders(&folder).await?);
            }
        }
        let manifests = stream::iter(&folders).map(|folder| self.manifest(folder)).buffered(FETCHES);
        Ok(manifests.filter_map(async |manifest| manifest.transpose()).collect().await)
    }

    /// None for an unfinished archive, and for a copy that somebody keeps under another name.
    pub(in crate::archive) async fn manifest(&self, folder: &Path) -> Result<Option<Manifest>> {
        let key = keys::within(folder, keys::MANIFEST);
        let manifest = self.store.get(&key).await?.map(|bytes| decode::<Manifest>(&key, &bytes)).transpose()?;
        Ok(manifest.filter(|manifest| manifest.key(keys::MANIFEST) == key))
    }

    /// Whether an archive is there, with each file at its full size.
    pub(in crate::archive) async fn has(&self, namespace: &Namespace, id: &str) -> Result<bool> {
        let Some(manifest) = self.manifest(&keys::archive(namespace, id)).await? else { return Ok(false) };
        for file in manifest.files() {
            if self.store.size(&manifest.key(&file.key)).await? != Some(file.bytes) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Makes an archive count.
    pub(in crate::archive) async fn add(&self, manifest: &Manifest) -> Result<()> {
        self.store.put(&manifest.key(keys::MANIFEST), serde_json::to_vec_pretty(manifest)?.into()).await
    }

    /// Deletes what the manifest lists. It goes last itself, so that a removal that is cut short is repeated.
    pub(in crate::archive) async fn remove(&self, manifest: &Manifest) -> Result<()> {
        for file in manifest.files().map(|file| file.key.as_str()).chain([keys::MANIFEST]) {
            self.store.delete(&manifest.key(file)).await?;
        }
        Ok(())
    }

    /// Deletes an archive that never came to count, or whose documents are all still in the database.
    pub(in crate::archive) async fn discard(&self, folder: &Path) -> Result<()> {
        self.store.delete(&keys::within(folder, keys::MANIFEST)).await?;
        self.store.clear(folder).await
    }
}
