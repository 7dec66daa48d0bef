//! The store: a prefix in a bucket, or a directory.

pub mod keys;
pub mod owner;
mod s3;

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use metrics::Counter;
use object_store::{Error, ObjectStore, ObjectStoreExt, local::LocalFileSystem, path::Path, prefix::PrefixStore};
use tokio::io::AsyncWriteExt;

use crate::model::Archive;

/// The version of everything in a store. A later one is refused.
pub const FORMAT: u32 = 1;
/// The level of gzip. Level 1 is faster still, but its files are far larger.
pub const COMPRESSION: flate2::Compression = flate2::Compression::new(2);

/// The store is out of reach, refuses, or gives back something else than it was given.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StoreError(pub String);

/// Of an S3 error's body only the code is kept: the rest can repeat the request, session token included.
pub fn store_error(error: impl std::error::Error) -> anyhow::Error {
    let text = error.to_string();
    let Some(body) = text.find("<?xml").or(text.find("<Error")) else {
        let root = std::iter::successors(error.source(), |cause| cause.source()).last().map(ToString::to_string);
        let root = root.filter(|root| !text.contains(root)).map(|root| format!(": {root}"));
        return StoreError(text + &root.unwrap_or_default()).into();
    };
    let code = text.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>")).unwrap_or_default().0;
    StoreError([&text[..body], code].concat()).into()
}

fn if_found<T>(outcome: object_store::Result<T>) -> Result<Option<T>> {
    if let Err(Error::NotFound { .. }) = outcome { Ok(None) } else { outcome.map(Some).map_err(store_error) }
}

fn differs(key: &Path) -> StoreError {
    StoreError(format!("{key} does not read back as it was written"))
}

/// `object_store` writes a file as `name#1`, with the first free number, and renames it when it is whole.
fn remove_partial_files(folder: &std::path::Path) -> std::io::Result<()> {
    for entry in std::fs::read_dir(folder)? {
        let (entry, is_number) = (entry?, |text: &str| text.parse::<u32>().is_ok());
        if entry.file_type()?.is_dir() {
            remove_partial_files(&entry.path())?;
        } else if entry.file_name().to_string_lossy().rsplit_once('#').is_some_and(|(_, suffix)| is_number(suffix)) {
            std::fs::remove_file(entry.path())?;
        }
    }
    // This fails unless the folder is empty.
    std::fs::remove_dir(folder).ok();
    Ok(())
}

#[derive(Clone)]
pub struct Store {
    pub url: String,
    pub objects: Arc<dyn ObjectStore>,
    directory: Option<LocalFileSystem>,
    /// Counts the bytes written.
    pub written: Counter,
}

impl Store {
    /// A directory must exist: were it made here, a volume that is not mounted would go unnoticed.
    pub fn open(url: &str) -> Result<Self> {
        let location = Archive::locate(url).map_err(anyhow::Error::msg)?;
        let (url, written) = (url.to_owned(), Counter::noop());
        if let Some(bucket) = location.bucket {
            let objects = Arc::new(PrefixStore::new(s3::connect(&bucket).map_err(store_error)?, location.prefix));
            return Ok(Store { url, objects, directory: None, written });
        }
        let path = std::path::Path::new("/").join(location.prefix.as_ref());
        ensure!(path.is_dir(), StoreError(format!("{} is not a directory; create or mount it", path.display())));
        let directory = LocalFileSystem::new_with_prefix(path).map_err(store_error)?.with_fsync(true);
        Ok(Store { url, objects: Arc::new(directory.clone()), directory: Some(directory), written })
    }

    /// None if there is no such object.
    pub async fn get(&self, key: &Path) -> Result<Option<Bytes>> {
        let Some(found) = if_found(self.objects.get(key).await)? else { return Ok(None) };
        found.bytes().await.map(Some).map_err(store_error)
    }

    /// Reads one of the store's JSON files. None if there is no such object.
    pub async fn get_json<T: serde::de::DeserializeOwned>(&self, key: &Path) -> Result<Option<T>> {
        #[derive(serde::Deserialize)]
        struct Versioned {
            format: u32,
        }
        let Some(bytes) = self.get(key).await? else { return Ok(None) };
        let damaged = || StoreError(format!("{key} is damaged"));
        let Versioned { format } = serde_json::from_slice(&bytes).with_context(damaged)?;
        if format > FORMAT {
            bail!("{key} has format {format}, and this version reads up to {FORMAT}; upgrade mongoroll");
        }
        serde_json::from_slice(&bytes).map(Some).with_context(damaged)
    }

    /// None if there is no such object.
    pub async fn size(&self, key: &Path) -> Result<Option<u64>> {
        Ok(if_found(self.objects.head(key).await)?.map(|found| found.size))
    }

    /// Must precede each write. A write to a directory makes the folders that it lacks, and with the volume
    /// unmounted it would make them on the disk underneath.
    pub async fn ensure_mounted(&self) -> Result<()> {
        let is_there = self.directory.is_none() || self.size(&keys::OWNER.into()).await?.is_some();
        ensure!(is_there, StoreError(format!("{} has lost its {}; is it still mounted?", self.url, keys::OWNER)));
        Ok(())
    }

    /// Overwrites `owner.json`. In a directory this cannot make a marker where there is none, whenever the volume is
    /// unmounted: either the check fails, or the draft is on the volume and so cannot be renamed.
    async fn replace_marker(&self, bytes: Vec<u8>) -> Result<()> {
        let key = Path::from(keys::OWNER);
        let Some(directory) = &self.directory else {
            return self.objects.put(&key, bytes.into()).await.map(drop).map_err(store_error);
        };
        let marker = directory.path_to_filesystem(&key).map_err(store_error)?;
        let draft = marker.with_extension(format!("json#{}", rand::random::<u64>()));
        let replacing = async {
            let mut file = tokio::fs::File::create(&draft).await.map_err(store_error)?;
            file.write_all(&bytes).await.and(file.flush().await).and(file.sync_all().await).map_err(store_error)?;
            self.ensure_mounted().await?;
            tokio::fs::rename(&draft, &marker).await.map_err(store_error)
        };
        let outcome = replacing.await;
        if outcome.is_err() {
            tokio::fs::remove_file(&draft).await.ok();
        }
        outcome
    }

    /// Writes a small object under a new key, and reads it back. One that differs is not left there.
    pub async fn put(&self, key: &Path, bytes: Bytes) -> Result<()> {
        if !self.write_and_compare(key, bytes).await? {
            self.delete(key).await?;
            bail!(differs(key));
        }
        Ok(())
    }

    /// Replaces a small object in one step, and reads it back.
    pub async fn replace(&self, key: &Path, bytes: Bytes) -> Result<()> {
        ensure!(self.write_and_compare(key, bytes).await?, differs(key));
        Ok(())
    }

    async fn write_and_compare(&self, key: &Path, bytes: Bytes) -> Result<bool> {
        self.ensure_mounted().await?;
        self.objects.put(key, bytes.clone().into()).await.map_err(store_error)?;
        self.written.increment(bytes.len() as u64);
        Ok(self.get(key).await? == Some(bytes))
    }

    /// Deletes an object, if it exists, and in a directory the folder that this leaves empty.
    pub async fn delete(&self, key: &Path) -> Result<()> {
        if_found(self.objects.delete(key).await)?;
        if let Some(file) = self.directory.as_ref().and_then(|directory| directory.path_to_filesystem(key).ok()) {
            for folder in file.ancestors().skip(1).take(key.parts_count().saturating_sub(keys::SHARED_DEPTH + 1)) {
                tokio::fs::remove_dir(folder).await.ok();
            }
        }
        Ok(())
    }

    /// Deletes all that an unfinished write left in a folder of its own.
    pub async fn clear(&self, folder: &Path) -> Result<()> {
        let Some(directory) = &self.directory else {
            for key in self.keys(folder).await? {
                self.delete(&key).await?;
            }
            return Ok(());
        };
        // A half-written file is not an object yet, so a listing would miss it.
        match tokio::fs::remove_dir_all(directory.path_to_filesystem(folder).map_err(store_error)?).await {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(store_error(error)),
            _ => Ok(()),
        }
    }

    /// In a directory, deletes the files in `folder` whose writer died. No listing shows those. Nobody may be writing there.
    pub async fn remove_partial_files(&self, folder: &Path) -> Result<()> {
        let Some(directory) = &self.directory else { return Ok(()) };
        let folder = directory.path_to_filesystem(folder).map_err(store_error)?;
        let remove = move || if folder.is_dir() { remove_partial_files(&folder) } else { Ok(()) };
        tokio::task::spawn_blocking(remove).await?.map_err(store_error)
    }

    /// Every key in a folder, at any depth.
    pub async fn keys(&self, folder: &Path) -> Result<Vec<Path>> {
        self.objects.list(Some(folder)).map(|found| Ok(found.map_err(store_error)?.location)).try_collect().await
    }

    /// The folders directly in a folder, in order.
    pub async fn folders(&self, folder: &Path) -> Result<Vec<Path>> {
        let mut folders = self.objects.list_with_delimiter(Some(folder)).await.map_err(store_error)?.common_prefixes;
        folders.sort();
        Ok(folders)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn error_keeps_the_code_and_not_the_echoed_request() {
        let reply = "403: <?xml?><Error><Code>SignatureDoesNotMatch</Code><CanonicalRequest>token:hunter2</Error>";
        assert_eq!(store_error(std::io::Error::other(reply)).to_string(), "403: SignatureDoesNotMatch");
    }
}
