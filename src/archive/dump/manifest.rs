//! The manifest: what an archive holds. It is written last, so an archive without one is unfinished.

use std::collections::BTreeMap;

use jiff::Timestamp;
use object_store::path::Path;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{
    archive::store::{FORMAT, keys},
    model::{Layout, Namespace},
    value::{Doc, Millis, TimeFormat, hex, path},
};

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    format: u32,
    pub id: String,
    pub namespace: Namespace,
    /// The collection that the documents were in.
    pub period: String,
    pub written: Timestamp,
    time_field: String,
    time_format: TimeFormat,
    /// The range of the documents' times; none if no document has one.
    pub earliest_ms: Option<Millis>,
    pub latest_ms: Option<Millis>,
    pub volumes: Vec<Volume>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub parquet: Option<Parquet>,
}

/// The same documents for query engines.
#[derive(Clone, Serialize, Deserialize)]
pub struct Parquet {
    pub files: Vec<ParquetFile>,
    /// A hash of the files' schema.
    pub schema: String,
    pub types: ColumnTypes,
}

/// The type of each column of this and earlier archives, by a hash of its path, since a field's name can be personal data.
pub type ColumnTypes = BTreeMap<String, String>;

#[derive(Clone, Serialize, Deserialize)]
pub struct ParquetFile {
    pub rows: u64,
    #[serde(flatten)]
    pub file: File,
}

/// A directory that `mongorestore` reads.
#[derive(Clone, Serialize, Deserialize)]
pub struct Volume {
    pub documents: u64,
    /// Before compression.
    pub bson_bytes: u64,
    pub data: File,
    pub metadata: File,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct File {
    /// In the archive's folder, or for a Parquet file in the collection's folder of those.
    pub key: String,
    pub bytes: u64,
    pub sha256: String,
}

/// The size and checksum of the bytes that have passed.
#[derive(Default)]
pub struct Checksum {
    pub bytes: u64,
    hash: Sha256,
}

impl Checksum {
    pub fn of(bytes: &[u8]) -> Self {
        Checksum { bytes: bytes.len() as u64, hash: Sha256::new_with_prefix(bytes) }
    }

    pub fn add(&mut self, bytes: &[u8]) {
        self.bytes += bytes.len() as u64;
        self.hash.update(bytes);
    }

    pub fn into_file(self, key: String) -> File {
        File { key, bytes: self.bytes, sha256: hex(&self.hash.finalize()) }
    }
}

/// The times from `from` and before `to`.
#[derive(Clone, Copy, Default)]
pub struct Range {
    pub from: Option<Millis>,
    pub to: Option<Millis>,
}

impl Range {
    /// Whether this overlaps `earliest..=latest`. Undated documents are only in the range without bounds.
    pub fn meets(self, earliest: Option<Millis>, latest: Option<Millis>) -> bool {
        self.from.is_none_or(|from| latest.is_some_and(|latest| latest >= from))
            && self.to.is_none_or(|to| earliest.is_some_and(|earliest| earliest < to))
    }
}

impl Manifest {
    pub fn new(id: &str, layout: &Layout, period: &str) -> Self {
        Manifest {
            format: FORMAT,
            id: id.to_owned(),
            namespace: layout.namespace.clone(),
            period: period.to_owned(),
            written: Timestamp::UNIX_EPOCH,
            time_field: layout.rule.time_field.clone(),
            time_format: layout.rule.time_format,
            earliest_ms: None,
            latest_ms: None,
            volumes: Vec::new(),
            parquet: None,
        }
    }

    pub fn folder(&self) -> Path {
        keys::archive(&self.namespace, &self.id)
    }

    /// The key of a file in this archive's folder.
    pub fn key(&self, file: &str) -> Path {
        keys::within(&self.folder(), file)
    }

    pub fn documents(&self) -> u64 {
        self.volumes.iter().map(|volume| volume.documents).sum()
    }

    pub fn parquet_key(&self, file: &str) -> Path {
        keys::within(&keys::parquet(&self.namespace), file)
    }

    /// Each file of the Parquet copy, with its key in the store.
    pub fn parquet_files(&self) -> impl Iterator<Item = (Path, &File)> {
        let files = self.parquet.iter().flat_map(|parquet| &parquet.files);
        files.map(|ParquetFile { file, .. }| (self.parquet_key(&file.key), file))
    }

    /// Each file that it lists, with its key in the store.
    pub fn files(&self) -> impl Iterator<Item = (Path, &File)> {
        let files = self.volumes.iter().flat_map(|volume| [&volume.data, &volume.metadata]);
        files.map(|file| (self.key(&file.key), file)).chain(self.parquet_files())
    }

    /// The earliest time that a document states. The manifest has its own time field, since it outlives the rule.
    pub(super) fn time_of(&self, doc: Doc) -> Option<Millis> {
        let mut earliest = None;
        path::visit(doc, self.time_field.as_bytes(), &mut |value| {
            earliest = earliest.into_iter().chain(self.time_format.meant(value)).min()
        });
        earliest
    }

    /// Widens the range of times to hold `doc`.
    pub fn widen_times(&mut self, doc: Doc) {
        let time = self.time_of(doc);
        (self.earliest_ms, self.latest_ms) = (self.earliest_ms.into_iter().chain(time).min(), self.latest_ms.max(time));
    }

    /// Whether the time of `doc`, if it has one, is in the range of this archive's times.
    pub fn spans(&self, doc: Doc) -> bool {
        self.time_of(doc).is_none_or(|time| (self.earliest_ms..=self.latest_ms).contains(&Some(time)))
    }

    pub fn is_within(&self, doc: Doc, range: Range) -> bool {
        let time = self.time_of(doc);
        range.meets(time, time)
    }
}
