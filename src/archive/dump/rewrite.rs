//! Taking documents out of a finished archive.
//!
//! The new files get new names, and one write of the manifest puts them in the place of the old. So the archive is
//! whole at every moment.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::{
    manifest::Manifest,
    parquet,
    read::{metadata_file, read_volume, verify_parquet, verify_volume},
    write::Writer,
};
use crate::{archive::store::Store, value::DocBuf};

/// For each volume, the positions of some of its documents, in order.
pub type Positions = Vec<Vec<u64>>;

/// Writes anew, without the documents at `unwanted`, each volume and Parquet file that has some, and checks them. Gives the manifest,
/// which is not stored yet. Tells `advance` of the documents read.
pub async fn without(store: &Store, old: &Manifest, unwanted: &Positions, advance: impl Fn(u64)) -> Result<Manifest> {
    let (mut new, mut partitions) = (old.clone(), HashSet::new());
    new.volumes.clear();
    if unwanted.iter().all(|positions| !positions.is_empty()) {
        (new.earliest_ms, new.latest_ms) = (None, None);
    }
    for (volume, positions) in old.volumes.iter().zip(unwanted) {
        if positions.is_empty() {
            new.volumes.push(volume.clone());
            advance(volume.documents);
            continue;
        }
        let first_new = new.volumes.len();
        let mut writer = Writer::revising(store, new, metadata_file(store, old, volume).await?);
        let mut read = 0;
        let copy = async |batch: Vec<DocBuf>| {
            let numbered = batch.iter().map(DocBuf::as_doc).zip(read..);
            let (gone, kept): (Vec<_>, Vec<_>) = numbered.partition(|(_, at)| positions.binary_search(at).is_ok());
            partitions.extend(gone.into_iter().map(|(doc, _)| parquet::partition_of(old, doc)));
            writer.write(kept.into_iter().map(|(doc, _)| doc)).await?;
            read += batch.len() as u64;
            advance(batch.len() as u64);
            Ok(())
        };
        if let Err(error) = read_volume(store, old, volume, copy).await {
            writer.abort().await;
            return Err(error);
        }
        new = writer.finish().await?;
        for written in &new.volumes[first_new..] {
            verify_volume(store, &new, written).await?;
        }
    }
    let removed: usize = unwanted.iter().map(Vec::len).sum();
    ensure!(new.documents() + removed as u64 == old.documents(), "the new volumes lack documents that must stay");
    if let Some(copy) = &old.parquet {
        new.parquet = Some(parquet::rewrite(store, &new, copy, partitions).await?);
        verify_parquet(store, &new).await?;
    }
    Ok(new)
}
