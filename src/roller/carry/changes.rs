//! Finding the survivors that clients have changed since a carry copied them.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;
use xxhash_rust::xxh3::xxh3_128;

use super::copier::{BATCH, Copier, id_of};
use crate::{
    archive::Scan,
    array, doc,
    value::{ArrayBuf, Doc},
};

/// How long the server waits for another event before it answers.
const QUIET: Duration = Duration::from_millis(10);
/// How often changes are copied while writes go on, in the hope that few are left.
const MOST_ROUNDS: usize = 10;
const FEW_CHANGES: usize = 100;
/// How often the stream is read during the copying, which can outlast an idle cursor and the oplog.
const READ_EVERY: Duration = Duration::from_secs(2);
/// Bounds the memory for the `_id`s of changed documents.
const MOST_CHANGES: usize = 1_000_000;

pub enum Changes {
    /// A change stream names them, so writes wait only for those of the last moment.
    Stream(Box<Stream>),
    /// Without one, the survivors are read again while writes wait. This has the hash of each copy, by its `_id`.
    Hashes(HashMap<Vec<u8>, u128>),
}

pub struct Stream {
    events: Scan,
    read_at: Instant,
    /// The `_id`s that events have named, and that are yet to be copied again.
    changed: HashSet<Vec<u8>>,
}

fn key_of(doc: Doc) -> Vec<u8> {
    id_of(doc).as_doc().bytes().to_vec()
}

fn hashed(doc: Doc) -> (Vec<u8>, u128) {
    (key_of(doc), xxh3_128(doc.bytes()))
}

impl Changes {
    pub async fn from_now(copier: &Copier<'_>) -> Result<Self> {
        if !copier.catalog.upstream.can().await.has_one_oplog() {
            return Ok(Changes::Hashes(HashMap::new()));
        }
        let start = copier.cluster_time().await?.context("the server tells no cluster time")?;
        let sources = doc! { "$in": copier.carry.from.iter().collect::<ArrayBuf>() };
        let stages = array![
            doc! { "$changeStream": doc! { "startAtOperationTime": start } },
            doc! { "$match": doc! { "ns.coll": sources } },
            doc! { "$project": doc! { "documentKey": 1 } },
        ];
        let command = doc! { "aggregate": 1, "pipeline": stages, "cursor": doc! { "batchSize": 0 } };
        let events = Scan::open(&copier.database(), command, BATCH, Some(QUIET)).await?;
        Ok(Changes::Stream(Stream { events, read_at: Instant::now(), changed: HashSet::new() }.into()))
    }

    pub async fn note_copied(&mut self, copier: &Copier<'_>, docs: &[Doc<'_>]) -> Result<()> {
        match self {
            Changes::Stream(stream) if stream.read_at.elapsed() > READ_EVERY => stream.read(copier).await?,
            Changes::Stream(_) => {}
            Changes::Hashes(hashes) => hashes.extend(docs.iter().copied().map(hashed)),
        }
        Ok(())
    }

    /// Does all that can be done before writes wait.
    pub async fn draw_near(&mut self, copier: &Copier<'_>) -> Result<()> {
        let Changes::Stream(stream) = self else { return Ok(()) };
        for _ in 0..MOST_ROUNDS {
            if stream.follow(copier).await? <= FEW_CHANGES {
                break;
            }
        }
        Ok(())
    }

    /// Copies every change that was made before this call.
    pub async fn catch_up(&mut self, copier: &Copier<'_>) -> Result<()> {
        match self {
            Changes::Stream(stream) => stream.follow(copier).await.map(drop),
            Changes::Hashes(hashes) => compare(hashes, copier).await,
        }
    }
}

impl Stream {
    /// Copies the changes up to the present, and gives their number.
    async fn follow(&mut self, copier: &Copier<'_>) -> Result<usize> {
        self.read(copier).await?;
        let ids: Vec<_> = self.changed.drain().filter_map(|id| Some(Doc::at(&id)?.to_buf())).collect();
        copier.copy_again(&ids).await.map(|()| ids.len())
    }

    /// Notes the changes up to the present.
    async fn read(&mut self, copier: &Copier<'_>) -> Result<()> {
        let now = copier.cluster_time().await?.and_then(|time| time.as_value().bytes.try_into().ok());
        // Tokens sort as their events do, and start with a type byte and the cluster time.
        let present = format!("82{:016X}", u64::from_le_bytes(now.context("the server tells no cluster time")?));
        copier.await_majority().await?;
        loop {
            let batch = self.events.next().await?.context("the change stream has ended")?;
            self.changed.extend(batch.docs().filter_map(|event| event.doc("documentKey")).map(key_of));
            ensure!(self.changed.len() <= MOST_CHANGES, "over {MOST_CHANGES} documents changed meanwhile");
            let reached = batch.cursor().doc("postBatchResumeToken").and_then(|token| token.str("_data"));
            // One time can have more events than a batch.
            let is_last = batch.docs().count() < BATCH && !batch.is_large();
            if reached.context("the change stream tells no position")? >= present.as_str() && is_last {
                self.read_at = Instant::now();
                return Ok(());
            }
            copier.ensure_going_on()?;
        }
    }
}

async fn compare(copied: &mut HashMap<Vec<u8>, u128>, copier: &Copier<'_>) -> Result<()> {
    let (mut found, mut changed) = (HashMap::with_capacity(copied.len()), Vec::new());
    for (name, filter) in copier.survivors()? {
        let find = doc! { "find": name, "filter": filter, "hint": doc! { "$natural": 1 }, "batchSize": 20 * BATCH };
        let mut docs = std::pin::pin!(copier.catalog.upstream.stream(copier.namespace.db(), find).await?);
        while let Some(doc) = docs.try_next().await? {
            let (id, hash) = hashed(doc.as_doc());
            if copied.remove(&id) != Some(hash) {
                changed.push(id_of(doc.as_doc()));
            }
            ensure!(found.insert(id, hash).is_none(), "two shards have documents with one _id");
            tokio::task::coop::consume_budget().await;
        }
    }
    changed.extend(copied.keys().filter_map(|gone| Doc::at(gone)).map(Doc::to_buf));
    *copied = found;
    copier.copy_again(&changed).await?;
    // The hashes tell what was sent. A standalone server that has restarted since may have lost the last of that.
    let stored = copier.count_copies().await?;
    ensure!(stored == copied.len() as i64, "{} copies were made, and {stored} are there", copied.len());
    Ok(())
}
