//! The Parquet copy of an archive: a file for each day, made from the archive's own volumes.
//!
//! The volumes are read twice, first to choose the columns and then to write the rows. They are in the order of time,
//! so one row group and one open file are all that is ever held.

mod encode;
mod infer;
mod schema;

use std::{collections::HashSet, sync::Arc};

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;

use self::{
    encode::{Encoder, FileFormat, Row},
    infer::{Inference, known_columns},
    schema::{Struct, TIMES},
};
use super::{
    manifest::{ColumnTypes, Manifest, Parquet, ParquetFile},
    read::read,
    upload::Upload,
};
use crate::{
    archive::store::{Store, keys},
    value::{DAY, Doc, DocBuf, Millis},
};

/// A row group ends at this much BSON, or at so many rows.
const GROUP_BYTES: usize = 16 << 20;
const GROUP_ROWS: usize = 120_000;
/// The footer describes every row group, and is held until the file ends.
const FILE_GROUPS: usize = 64;

fn time_of(manifest: &Manifest, doc: Doc) -> Option<Millis> {
    manifest.time_of(doc).filter(|time| TIMES.contains(time))
}

/// The folder whose files have the row of `doc`.
pub fn partition_of(manifest: &Manifest, doc: Doc) -> String {
    keys::partition(time_of(manifest, doc))
}

/// Writes the copy of an archive. `types` are those of the columns of earlier archives.
pub async fn write(store: &Store, manifest: &Manifest, mut types: ColumnTypes) -> Result<Parquet> {
    let format = Arc::new(FileFormat::new(infer(store, manifest, &mut types).await?)?);
    let files = write_files(store, manifest, &format, &HashSet::new()).await?;
    Ok(Parquet { files, schema: hash_of(&format), types })
}

/// Writes the `changed` partitions of the copy `old` again, from what `manifest` has now.
pub async fn rewrite(
    store: &Store,
    manifest: &Manifest,
    old: &Parquet,
    mut changed: HashSet<String>,
) -> Result<Parquet> {
    // A field that is left with one type gets no new column, since a later archive may have given it another.
    let (columns, types) = (infer(store, manifest, &mut old.types.clone()).await?, old.types.clone());
    let format = Arc::new(FileFormat::new(known_columns(columns, 0, &types))?);
    let schema = hash_of(&format);
    for ParquetFile { file, .. } in &old.files {
        // The name of a column that has gone may be what was to be erased.
        if schema != old.schema || store.size(&manifest.parquet_key(&file.key)).await? != Some(file.bytes) {
            changed.insert(partition_of_key(&file.key).to_owned());
        }
    }
    let mut files = old.files.clone();
    files.retain(|kept| !changed.contains(partition_of_key(&kept.file.key)));
    let skipped = files.iter().map(|kept| partition_of_key(&kept.file.key)).collect();
    let written = write_files(store, manifest, &format, &skipped).await?;
    Ok(Parquet { files: [files, written].concat(), schema, types })
}

fn partition_of_key(key: &str) -> &str {
    key.split('/').next().unwrap_or(key)
}

fn hash_of(format: &FileFormat) -> String {
    let mut text = Vec::new();
    parquet::schema::printer::print_schema(&mut text, &format.schema);
    format!("{:016x}", xxh3_64(&text))
}

async fn infer(store: &Store, manifest: &Manifest, types: &mut ColumnTypes) -> Result<Struct> {
    let mut inference = Inference::default();
    let add = async |batch: Vec<DocBuf>| {
        batch.iter().for_each(|doc| inference.add(doc.as_doc()));
        Ok(())
    };
    read(store, manifest, add).await?;
    Ok(inference.finish(types))
}

async fn write_files(
    store: &Store,
    manifest: &Manifest,
    format: &Arc<FileFormat>,
    skipped: &HashSet<&str>,
) -> Result<Vec<ParquetFile>> {
    let mut writer = Writer { store, manifest, format, skipped, open: None, finished: Vec::new() };
    let (mut rows, mut bytes) = (Vec::new(), 0);
    let add = async |batch: Vec<DocBuf>| {
        for doc in batch {
            let size = doc.size();
            bytes += size;
            rows.push(Row::new(time_of(manifest, doc.as_doc()), doc));
            // A group that another document of this size would overfill is full.
            if rows.len() == GROUP_ROWS || bytes + size > GROUP_BYTES {
                writer.write(std::mem::take(&mut rows)).await?;
                bytes = 0;
            }
        }
        Ok(())
    };
    let outcome = match read(store, manifest, add).await {
        Ok(()) => writer.write(rows).await,
        failed => failed,
    };
    if let Some(open) = writer.open.take_if(|_| outcome.is_err()) {
        open.upload.abort().await;
    }
    outcome?;
    writer.close().await.map(|()| writer.finished)
}

struct OpenFile<'a> {
    key: String,
    rows: u64,
    upload: Upload<'a>,
    /// It is away while another thread encodes with it.
    encoder: Option<Encoder>,
}

struct Writer<'a> {
    store: &'a Store,
    manifest: &'a Manifest,
    format: &'a Arc<FileFormat>,
    skipped: &'a HashSet<&'a str>,
    open: Option<OpenFile<'a>>,
    finished: Vec<ParquetFile>,
}

impl Writer<'_> {
    /// Writes a row group for each day of `rows`.
    async fn write(&mut self, mut rows: Vec<Row>) -> Result<()> {
        // The server's order is not that of time for strings with different offsets.
        rows.sort_by_key(|row| row.time);
        let (mut rows, day) = (rows.into_iter().peekable(), |row: &Row| row.time.map(|time| time.div_euclid(DAY)));
        while let Some(first) = rows.next() {
            let (partition, first_day) = (keys::partition(first.time), day(&first));
            let others = std::iter::from_fn(|| rows.next_if(|row| day(row) == first_day));
            let group = [first].into_iter().chain(others).collect();
            if !self.skipped.contains(partition.as_str()) {
                self.write_group(&partition, group).await?;
            }
        }
        // The allocator would keep what the rows and the encoder have used for a while.
        mimalloc::collect(true);
        Ok(())
    }

    async fn write_group(&mut self, partition: &str, rows: Vec<Row>) -> Result<()> {
        let is_full =
            |open: &OpenFile| open.encoder.as_ref().is_some_and(|encoder| encoder.row_groups() == FILE_GROUPS);
        if self.open.as_ref().is_some_and(|open| partition_of_key(&open.key) != partition || is_full(open)) {
            self.close().await?;
        }
        let open = self.open.get_or_insert_with(|| {
            let key = keys::new_parquet_file(partition, &self.manifest.id);
            OpenFile { upload: Upload::new(self.store, self.manifest.parquet_key(&key)), key, rows: 0, encoder: None }
        });
        let mut encoder = open.encoder.take().map_or_else(|| Encoder::new(self.format), Ok)?;
        open.rows += rows.len() as u64;
        let encode = move || {
            let encoded = encoder.row_group(rows);
            mimalloc::collect(true);
            encoded.map(|bytes| (bytes, encoder))
        };
        let (bytes, encoder) = tokio::task::spawn_blocking(encode).await??;
        open.encoder = Some(encoder);
        open.upload.put(bytes).await
    }

    async fn close(&mut self) -> Result<()> {
        let Some(OpenFile { key, rows, mut upload, encoder: Some(encoder) }) = self.open.take() else { return Ok(()) };
        upload.put(encoder.footer()?).await?;
        self.finished.push(ParquetFile { rows, file: upload.finish(key).await? });
        Ok(())
    }
}
