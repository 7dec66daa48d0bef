//! The archive's access to the database: its own records, and scans with bounded memory and a capped rate.

use std::{num::NonZeroU32, time::Duration};

use anyhow::Result;
use bson::{RawDocumentBuf, Uuid};
use futures_util::TryStreamExt;
use mongodb::{
    Collection, Database,
    action::Action,
    error::ErrorKind,
    options::{CollectionOptions, ReadConcern, WriteConcern},
    raw_batch_cursor::{RawBatch, RawBatchCursor},
};
use tokio::time::Instant;

use crate::{
    array,
    catalog::Catalog,
    doc,
    model::{Contents, Namespace, Retired},
    upstream::Upstream,
    value::{Doc, DocBuf, Value},
};

/// The size that a batch aims for. The server's own limit, 16 MB, bounds a batch of unexpectedly large documents.
const BATCH_BYTES: usize = 2 << 20;
/// From how many documents the typical size is estimated.
const SAMPLE: usize = 32;
/// A document has no sort key, as with ambiguous field names in an array; or the sort needs the disk and may not use it,
/// as on Atlas's free and Flex clusters.
const CANNOT_SORT: [i32; 3] = [2, 16746, 292];

/// The driver's error without the server's whole reply, which may hold documents.
pub fn driver_error(error: mongodb::error::Error) -> anyhow::Error {
    (*error.kind).into()
}

/// The server's code behind an error that [`driver_error`] made.
pub fn code_of(error: &anyhow::Error) -> Option<i32> {
    if let Some(ErrorKind::Command(refusal)) = error.downcast_ref() { Some(refusal.code) } else { None }
}

/// One of the archive's collections in the catalog's database.
pub fn catalog_collection<T: Send + Sync>(catalog: &Catalog, name: &str) -> Collection<T> {
    let durable =
        CollectionOptions::builder().read_concern(ReadConcern::majority()).write_concern(WriteConcern::majority());
    catalog.upstream.client().database(catalog.name()).collection_with_options(name, durable.build())
}

/// None if there is no such collection. Zeros stand for the UUID on a server that has no UUIDs, as in the catalog.
pub async fn uuid_of(upstream: &Upstream, collection: &Namespace) -> Result<Option<Uuid>> {
    let list = doc! { "listCollections": 1, "filter": doc! { "name": collection.collection() } };
    let (listed, has_uuids) =
        (upstream.rows(collection.db(), list).await?, upstream.can().await.has_collection_uuids());
    let Some(entry) = listed.first() else { return Ok(None) };
    let uuid = entry.as_doc().doc("info").and_then(|info| info.get("uuid")?.bytes.last_chunk().copied());
    Ok(uuid.or((!has_uuids).then_some([0; 16])).map(Uuid::from_bytes))
}

pub fn expired_in(retired: &Retired) -> &Contents {
    retired.contents.as_ref().unwrap_or(&Contents::All)
}

/// Counts with a pipeline, since the `count` command would give an estimate.
pub async fn count_expired(upstream: &Upstream, namespace: &Namespace, retired: &Retired) -> Result<u64> {
    let stages = array![doc! { "$match": expired_in(retired).filter() }, doc! { "$count": "n" }];
    let rows =
        upstream.rows(namespace.db(), doc! { "aggregate": &retired.name, "pipeline": stages, "cursor": doc! {} });
    Ok(rows.await?.first().and_then(|row| row.as_doc().int("n")).unwrap_or(0).unsigned_abs())
}

pub async fn first_expired(upstream: &Upstream, namespace: &Namespace, retired: &Retired) -> Result<Option<DocBuf>> {
    let contents = expired_in(retired);
    let rows = upstream.rows(namespace.db(), find(&retired.name, contents.filter()).with("limit", 1)).await?;
    Ok(rows.first().map(|row| contents.document(row.as_doc()).to_buf()))
}

pub fn raw(command: &DocBuf) -> Result<RawDocumentBuf> {
    Ok(RawDocumentBuf::from_bytes(command.as_doc().bytes().to_vec())?)
}

/// One reply of a cursor.
pub struct Batch(RawBatch);

impl Batch {
    pub fn reply(&self) -> Doc<'_> {
        Doc::at(self.0.as_raw_document().as_bytes()).unwrap_or(Doc::EMPTY)
    }

    pub fn cursor(&self) -> Doc<'_> {
        self.reply().doc("cursor").unwrap_or(Doc::EMPTY)
    }

    fn array(&self) -> Doc<'_> {
        let cursor = self.cursor();
        cursor.get("firstBatch").or(cursor.get("nextBatch")).and_then(Value::as_array).unwrap_or(Doc::EMPTY)
    }

    pub fn docs(&self) -> impl Iterator<Item = Doc<'_>> {
        self.array().docs()
    }

    pub fn is_large(&self) -> bool {
        self.size() > 2 * BATCH_BYTES
    }

    fn size(&self) -> usize {
        self.array().bytes().len()
    }
}

pub struct Scan {
    cursor: RawBatchCursor,
    bytes_per_second: Option<f64>,
    /// When the cap allows the next batch.
    due: Instant,
}

impl Scan {
    /// Runs a command that opens a cursor. `wait` is how long a tailing one waits for more.
    pub async fn open(db: &Database, command: DocBuf, batch_size: usize, wait: Option<Duration>) -> Result<Self> {
        let opening = db.run_raw_cursor_command(raw(&command)?).batch_size(batch_size.try_into()?);
        let cursor =
            opening.optional(wait, |opening, wait| opening.max_time(wait)).batch().await.map_err(driver_error)?;
        Ok(Scan { cursor, bytes_per_second: None, due: Instant::now() })
    }

    /// Reads a whole collection, or what `filter` matches of it, as a majority has it. It is sorted as the arguments in
    /// `order` say, if the server can do that.
    pub async fn whole(
        db: &Database,
        name: &str,
        filter: Doc<'_>,
        order: Option<DocBuf>,
        mb_per_second: Option<NonZeroU32>,
    ) -> Result<Self> {
        let natural = (!filter.is_empty()).then(|| doc! { "$natural": 1 });
        let sorted = order.map(|order| find(name, filter).and(order.as_doc()));
        let find = find(name, filter).with("hint", natural);
        let mut sampling =
            Self::open(db, find.clone().with("limit", SAMPLE).with("singleBatch", true), 1, None).await?;
        let typical = sampling.next().await?.map_or(1, |sample| sample.size() / sample.docs().count().max(1));
        let bytes_per_second = mb_per_second.map(|cap| f64::from(cap.get()) * 1e6);
        // Under a cap, small batches keep the load even.
        let bytes = bytes_per_second.map_or(BATCH_BYTES, |rate| BATCH_BYTES.min(rate as usize / 4));
        let batch_size = (bytes / typical).max(1);
        let open = async |find: DocBuf| Self::open(db, find.with("batchSize", batch_size), batch_size, None).await;
        let scan = match sorted {
            None => open(find).await,
            Some(sorted) => match open(sorted).await {
                Err(error) if code_of(&error).is_some_and(|code| CANNOT_SORT.contains(&code)) => open(find).await,
                outcome => outcome,
            },
        };
        Ok(Scan { bytes_per_second, ..scan? })
    }

    /// Reads the few documents that `filter` picks by `_id`.
    pub async fn picked(db: &Database, name: &str, filter: Doc<'_>) -> Result<Self> {
        Self::open(db, find(name, filter), 1000, None).await
    }

    pub async fn next(&mut self) -> Result<Option<Batch>> {
        if self.bytes_per_second.is_some() {
            tokio::time::sleep_until(self.due).await;
        }
        let asked = Instant::now();
        let batch = self.cursor.try_next().await.map_err(driver_error)?.map(Batch);
        if let (Some(batch), Some(rate)) = (&batch, self.bytes_per_second) {
            self.due = asked + Duration::from_secs_f64(batch.size() as f64 / rate);
        }
        Ok(batch)
    }
}

fn find(name: &str, filter: Doc) -> DocBuf {
    doc! { "find": name, "filter": filter, "readConcern": doc! { "level": "majority" } }
}
