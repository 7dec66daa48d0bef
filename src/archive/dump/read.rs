//! Reading an archive back, and checking it against its manifest.

use std::io::{self, BufRead, BufReader, Read};

use anyhow::{Result, ensure};
use bytes::{Buf, Bytes};
use flate2::{bufread::MultiGzDecoder, read::GzDecoder};
use futures_util::{StreamExt, stream};
use object_store::{ObjectStoreExt, path::Path};
use tokio::sync::mpsc;

use super::manifest::{Checksum, Manifest, Volume};
use crate::{
    archive::{
        json,
        store::{Store, StoreError, store_error},
    },
    value::{Doc, DocBuf},
    wire::MAX_DOCUMENT,
};

/// A file is fetched in ranges, so that no request stays open while its reader is busy.
const RANGE_BYTES: u64 = 2 << 20;
const RANGES_AHEAD: usize = 3;
const BATCH_BYTES: usize = 2 << 20;
const BATCH_DOCUMENTS: usize = 5000;

/// Takes the documents that are read, in batches.
type Batches = mpsc::Sender<Vec<DocBuf>>;

fn damaged(key: &Path, how: impl std::fmt::Display) -> StoreError {
    StoreError(format!("{key} is damaged: {how}"))
}

/// Reads all of an archive, and fails unless it is as its manifest says.
pub async fn verify(store: &Store, manifest: &Manifest) -> Result<()> {
    verify_volumes(store, manifest).await?;
    verify_parquet(store, manifest).await
}

pub(super) async fn verify_parquet(store: &Store, manifest: &Manifest) -> Result<()> {
    for (key, file) in manifest.parquet_files() {
        let stored = download(store, &key, None).await?;
        ensure!(stored.into_file(file.key.clone()) == *file, damaged(&key, "its checksum differs"));
    }
    Ok(())
}

/// [`verify`] for all that a restore reads.
pub async fn verify_volumes(store: &Store, manifest: &Manifest) -> Result<()> {
    for volume in &manifest.volumes {
        verify_volume(store, manifest, volume).await?;
    }
    Ok(())
}

pub(super) async fn verify_volume(store: &Store, manifest: &Manifest, volume: &Volume) -> Result<()> {
    metadata_file(store, manifest, volume).await?;
    unpack(store, manifest, volume, None).await
}

/// Gives `each` the documents in batches. Damage may show only after some have been given.
pub async fn read(
    store: &Store,
    manifest: &Manifest,
    mut each: impl AsyncFnMut(Vec<DocBuf>) -> Result<()>,
) -> Result<()> {
    for volume in &manifest.volumes {
        read_volume(store, manifest, volume, &mut each).await?;
    }
    Ok(())
}

/// [`read`] for one volume.
pub async fn read_volume(
    store: &Store,
    manifest: &Manifest,
    volume: &Volume,
    mut each: impl AsyncFnMut(Vec<DocBuf>) -> Result<()>,
) -> Result<()> {
    let (sender, mut batches) = mpsc::channel::<Vec<DocBuf>>(1);
    let taking = async {
        while let Some(batch) = batches.recv().await {
            if !batch.is_empty() {
                each(batch).await?;
            }
        }
        Ok(())
    };
    tokio::try_join!(unpack(store, manifest, volume, Some(sender)), taking).map(drop)
}

async fn read_metadata(store: &Store, manifest: &Manifest) -> Result<DocBuf> {
    let Some(volume) = manifest.volumes.first() else { return Ok(DocBuf::new()) };
    json::parse(&io::read_to_string(GzDecoder::new(&*metadata_file(store, manifest, volume).await?))?)
}

pub async fn read_indexes(store: &Store, manifest: &Manifest) -> Result<Vec<DocBuf>> {
    Ok(read_metadata(store, manifest).await?.as_doc().array("indexes").docs().map(Doc::to_buf).collect())
}

/// The collation that the collection had, under which a filter is to be evaluated.
pub async fn read_collation(store: &Store, manifest: &Manifest) -> Result<Option<DocBuf>> {
    let metadata = read_metadata(store, manifest).await?;
    Ok(metadata.as_doc().doc("options").and_then(|options| options.doc("collation")).map(Doc::to_buf))
}

pub(super) async fn metadata_file(
    store: &Store,
    manifest: &Manifest,
    Volume { metadata, .. }: &Volume,
) -> Result<Bytes> {
    let key = manifest.key(&metadata.key);
    let bytes = store.get(&key).await?.ok_or_else(|| damaged(&key, "it is missing"))?;
    let found = Checksum::of(&bytes).into_file(metadata.key.clone());
    ensure!(found == *metadata, damaged(&key, "its checksum differs"));
    Ok(bytes)
}

async fn unpack(store: &Store, manifest: &Manifest, volume: &Volume, out: Option<Batches>) -> Result<()> {
    let (key, (sender, ranges)) = (manifest.key(&volume.data.key), mpsc::channel(1));
    let unpacking = tokio::task::spawn_blocking(|| split(Download { ranges, current: Bytes::new() }, out));
    let stored = download(store, &key, Some(sender)).await?;
    let counts = unpacking.await?.map_err(|error| damaged(&key, error))?;
    ensure!(stored.into_file(volume.data.key.clone()) == volume.data, damaged(&key, "its checksum differs"));
    ensure!(counts == (volume.documents, volume.bson_bytes), damaged(&key, "its count of documents differs"));
    Ok(())
}

async fn download(store: &Store, key: &Path, sender: Option<mpsc::Sender<Bytes>>) -> Result<Checksum> {
    let size = store.size(key).await?.ok_or_else(|| damaged(key, "it is missing"))?;
    let fetch = |start: u64| {
        let (objects, key) = (store.objects.clone(), key.clone());
        tokio::spawn(async move { objects.get_range(&key, start..size.min(start + RANGE_BYTES)).await })
    };
    let mut ranges = stream::iter((0..size).step_by(RANGE_BYTES as usize)).map(fetch).buffered(RANGES_AHEAD);
    let mut checksum = Checksum::default();
    while let Some(range) = ranges.next().await {
        let range = range?.map_err(store_error)?;
        checksum.add(&range);
        if let Some(sender) = &sender
            && sender.send(range).await.is_err()
        {
            break;
        }
    }
    Ok(checksum)
}

/// A file as it arrives, for a thread that may block.
struct Download {
    ranges: mpsc::Receiver<Bytes>,
    current: Bytes,
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.is_empty() {
            self.current = self.ranges.blocking_recv().unwrap_or_default();
        }
        (&mut self.current).reader().read(buffer)
    }
}

/// Counts the documents of a compressed file and their bytes, and sends them on if asked to.
fn split(file: Download, out: Option<Batches>) -> io::Result<(u64, u64)> {
    const BUFFER: usize = 256 << 10;
    let mut file = BufReader::with_capacity(BUFFER, MultiGzDecoder::new(BufReader::with_capacity(BUFFER, file)));
    let malformed = || io::Error::other("it holds something that is not a document");
    let (mut counts, mut bytes, mut batch, mut batch_bytes) = ((0, 0), Vec::new(), Vec::new(), 0);
    let send = |batch| out.as_ref().map_or(Ok(()), |out| out.blocking_send(batch).map_err(io::Error::other));
    while !file.fill_buf()?.is_empty() {
        let mut head = [0; 4];
        file.read_exact(&mut head)?;
        // The server stores documents a little over the limit that it sets for clients.
        let length = Some(u32::from_le_bytes(head) as usize).filter(|length| (5..2 * MAX_DOCUMENT).contains(length));
        let length = length.ok_or_else(malformed)?;
        counts = (counts.0 + 1, counts.1 + length as u64);
        if out.is_none() {
            skip(&mut file, length - head.len())?;
            continue;
        }
        if !batch.is_empty() && (batch_bytes + length > BATCH_BYTES || batch.len() == BATCH_DOCUMENTS) {
            send(std::mem::take(&mut batch))?;
            batch_bytes = 0;
        }
        bytes.resize(length, 0);
        Read::chain(head.as_slice(), &mut file).read_exact(&mut bytes)?;
        batch.push(Doc::at(&bytes).ok_or_else(malformed)?.to_buf());
        batch_bytes += length;
        if length > BATCH_BYTES {
            bytes = Vec::new();
            mimalloc::collect(true);
            // No more is read until the receiver is done with a large document. It then takes the first of these
            // empty batches, which makes room for the second.
            [std::mem::take(&mut batch), Vec::new(), Vec::new()].into_iter().try_for_each(send)?;
            batch_bytes = 0;
        }
    }
    send(batch).map(|()| counts)
}

fn skip(file: &mut impl BufRead, mut bytes: usize) -> io::Result<()> {
    while bytes > 0 {
        let step = file.fill_buf()?.len().min(bytes);
        if step == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        file.consume(step);
        bytes -= step;
    }
    Ok(())
}
