//! Storing a file of any size, with no more than a few parts of it in memory.

use anyhow::Result;
use bytes::Bytes;
use object_store::{buffered::BufWriter, path::Path};
use tokio::io::AsyncWriteExt;

use super::manifest::{Checksum, File};
use crate::archive::store::{Store, store_error};

/// S3 takes 10,000 parts for an object, of 5 MiB or more.
const PART_BYTES: usize = 5 << 20;
const PIECE_BYTES: usize = 1 << 20;
/// A file that has reached this size must end soon.
pub const LARGEST_FILE: u64 = 9_990 * PART_BYTES as u64;

pub struct Upload<'a> {
    store: &'a Store,
    parts: BufWriter,
    stored: Checksum,
}

impl<'a> Upload<'a> {
    pub fn new(store: &'a Store, key: Path) -> Self {
        let parts = BufWriter::with_capacity(store.objects.clone(), key, PART_BYTES).with_max_concurrency(2);
        Upload { store, parts, stored: Checksum::default() }
    }

    pub fn size(&self) -> u64 {
        self.stored.bytes
    }

    pub async fn put(&mut self, bytes: Bytes) -> Result<()> {
        self.stored.add(&bytes);
        self.store.written.increment(bytes.len() as u64);
        self.store.ensure_mounted().await?;
        // Copies are handed over, so that the parts in flight do not keep a large buffer alive.
        for piece in bytes.chunks(PIECE_BYTES) {
            let piece = if piece.len() == bytes.len() { bytes.clone() } else { Bytes::copy_from_slice(piece) };
            self.parts.put(piece).await.map_err(store_error)?;
        }
        Ok(())
    }

    /// Gives the manifest's entry for the file, under `key`.
    pub async fn finish(mut self, key: String) -> Result<File> {
        self.store.ensure_mounted().await?;
        self.parts.shutdown().await.map_err(store_error)?;
        Ok(self.stored.into_file(key))
    }

    /// Tells the store to forget the parts.
    pub async fn abort(mut self) {
        self.parts.abort().await.ok();
    }
}
