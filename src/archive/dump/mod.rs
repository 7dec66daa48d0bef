//! One archive: the documents of one retired collection in `mongodump`'s format, and a manifest, in a folder.

mod manifest;
mod parquet;
mod read;
mod rewrite;
mod upload;
mod write;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use object_store::path::Path;
use std::collections::{HashMap, HashSet};

pub use self::{
    manifest::{Manifest, Range},
    read::{read, read_collation, read_indexes, read_volume, verify, verify_volumes},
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
    for (key, file) in manifest.files() {
        if store.size(&key).await? != Some(file.bytes) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Gives an archive that is not published yet its Parquet copy.
pub async fn add_parquet(store: &Store, manifest: &mut Manifest) -> Result<()> {
    let mut types = Default::default();
    for folder in store.folders(&keys::archives(&manifest.namespace)).await?.iter().rev() {
        // A damaged manifest must not stop all later archives.
        let key = keys::within(folder, keys::MANIFEST);
        let earlier = store.get(&key).await?.and_then(|bytes| serde_json::from_slice::<Manifest>(&bytes).ok());
        if let Some(latest) = earlier.and_then(|earlier| earlier.parquet) {
            types = latest.types;
            break;
        }
    }
    manifest.parquet = Some(parquet::write(store, manifest, types).await?);
    Ok(())
}

/// Writes the manifest, which makes the archive a finished one.
pub async fn publish(store: &Store, manifest: &Manifest) -> Result<()> {
    store.put(&manifest.key(keys::MANIFEST), serde_json::to_vec_pretty(manifest)?.into()).await
}

/// Puts `manifest` in the place of the archive's earlier one.
pub async fn republish(store: &Store, manifest: &Manifest) -> Result<()> {
    store.replace(&manifest.key(keys::MANIFEST), serde_json::to_vec_pretty(manifest)?.into()).await
}

/// The keys of a collection's Parquet files, by the id of their archive. They are listed once for many archives, since
/// the files of one can be in the folder of any day.
pub struct ParquetKeys(HashMap<String, Vec<Path>>);

impl ParquetKeys {
    pub async fn list(store: &Store, namespace: &Namespace) -> Result<Self> {
        let mut by_archive: HashMap<_, Vec<_>> = HashMap::new();
        for key in store.keys(&keys::parquet(namespace)).await? {
            if let Some(id) = keys::archive_of_parquet_file(&key) {
                by_archive.entry(id.to_owned()).or_default().push(key);
            }
        }
        Ok(ParquetKeys(by_archive))
    }

    pub fn of_others_than(mut self, archives: &[Manifest]) -> impl Iterator<Item = Path> + use<> {
        archives.iter().for_each(|manifest| _ = self.0.remove(&manifest.id));
        self.0.into_values().flatten()
    }

    fn of(&self, id: &str) -> &[Path] {
        self.0.get(id).map_or(&[], Vec::as_slice)
    }
}

/// The files that mongoroll wrote for an archive, and that its manifest does not list. Only an erasure leaves such.
pub async fn unlisted(store: &Store, manifest: &Manifest, parquet: &ParquetKeys) -> Result<Vec<Path>> {
    let (folder, listed) = (manifest.folder(), manifest.files().map(|(key, _)| key).collect::<HashSet<_>>());
    let is_ours = |key: &Path| keys::is_of_a_volume(&manifest.namespace, &key.as_ref()[folder.as_ref().len() + 1..]);
    let found = store.keys(&folder).await?.into_iter().filter(is_ours).chain(parquet.of(&manifest.id).iter().cloned());
    Ok(found.filter(|key| !listed.contains(key)).collect())
}

/// Deletes an archive. The manifest goes last, so that a removal that is cut short is repeated.
pub async fn remove(store: &Store, manifest: &Manifest, parquet: &ParquetKeys) -> Result<()> {
    let files = unlisted(store, manifest, parquet).await?.into_iter().chain(manifest.files().map(|(key, _)| key));
    for key in files.chain([manifest.key(keys::MANIFEST)]) {
        store.delete(&key).await?;
    }
    Ok(())
}

/// Deletes an archive that was never published, or whose documents are all still in the database.
pub async fn discard(store: &Store, namespace: &Namespace, id: &str) -> Result<()> {
    let folder = keys::archive(namespace, id);
    store.delete(&keys::within(&folder, keys::MANIFEST)).await?;
    for key in ParquetKeys::list(store, namespace).await?.of(id) {
        store.delete(key).await?;
    }
    store.remove_partial_files(&keys::parquet(namespace)).await?;
    store.clear(&folder).await
}
