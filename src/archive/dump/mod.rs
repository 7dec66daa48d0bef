//! One archive: the documents of one retired collection in `mongodump`'s format, and a manifest, in a folder.

mod manifest;
mod read;
mod rewrite;
mod write;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use object_store::path::Path;

pub use self::{
    manifest::{Manifest, Range},
    read::{read, read_collation, read_indexes, read_volume, verify},
    rewrite::{Positions, without},
    write::{Writer, encode_metadata},
};
use super::store::{Store, keys};
use crate::model::Namespace;

/// How many manifests are fetched at a time.
const FETCHES: usize = 16;

/// The manifest of each archive of one collection, or of all, oldest first; or why it cannot be read.
pub async fn list(store: &Store, namespace: Option<&Namespace>) -> Result<Vec<Result<Manifest>>> {
    let mut folders = vec![namespace.map_or(keys::PERIODS.into(), keys::archives)];
    while folders.first().is_some_and(|folder| folder.parts_count() <= keys::SHARED_DEPTH) {
        for folder in std::mem::take(&mut folders) {
            folders.extend(store.folders(&folder).await?);
        }
    }
    let manifests = stream::iter(&folders).map(|folder| manifest_in(store, folder)).buffered(FETCHES);
    Ok(manifests.filter_map(async |manifest| manifest.transpose()).collect().await)
}

/// The manifest in `folder`. None for an unfinished archive, and for a copy that somebody keeps under another name.
pub async fn manifest_in(store: &Store, folder: &Path) -> Result<Option<Manifest>> {
    let key = keys::within(folder, keys::MANIFEST);
    Ok(store.get_json::<Manifest>(&key).await?.filter(|manifest| manifest.key(keys::MANIFEST) == key))
}

/// Whether an archive is there, with each file at its full size.
pub async fn is_intact(store: &Store, namespace: &Namespace, id: &str) -> Result<bool> {
    let Some(manifest) = manifest_in(store, &keys::archive(namespace, id)).await? else { return Ok(false) };
    for file in manifest.files() {
        if store.size(&manifest.key(&file.key)).await? != Some(file.bytes) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Writes the manifest, which makes the archive a finished one.
pub async fn publish(store: &Store, manifest: &Manifest) -> Result<()> {
    store.put(&manifest.key(keys::MANIFEST), serde_json::to_vec_pretty(manifest)?.into()).await
}

/// Puts `manifest` in the place of the archive's earlier one.
pub async fn republish(store: &Store, manifest: &Manifest) -> Result<()> {
    store.replace(&manifest.key(keys::MANIFEST), serde_json::to_vec_pretty(manifest)?.into()).await
}

/// The files that mongoroll wrote for an archive, and that its manifest does not list. Only an erasure leaves such.
pub async fn unlisted(store: &Store, manifest: &Manifest) -> Result<Vec<Path>> {
    let folder = manifest.folder();
    let mut found = store.keys(&folder).await?;
    found.retain(|key| {
        let relative = key.as_ref().get(folder.as_ref().len() + 1..).unwrap_or_default();
        keys::is_of_a_volume(&manifest.namespace, relative) && manifest.files().all(|file| file.key != relative)
    });
    Ok(found)
}

/// Deletes an archive. The manifest goes last, so that a removal that is cut short is repeated.
pub async fn remove(store: &Store, manifest: &Manifest) -> Result<()> {
    for key in unlisted(store, manifest).await? {
        store.delete(&key).await?;
    }
    for file in manifest.files().map(|file| file.key.as_str()).chain([keys::MANIFEST]) {
        store.delete(&manifest.key(file)).await?;
    }
    Ok(())
}

/// Deletes an archive that was never published, or whose documents are all still in the database.
pub async fn discard(store: &Store, folder: &Path) -> Result<()> {
    store.delete(&keys::within(folder, keys::MANIFEST)).await?;
    store.clear(folder).await
}
