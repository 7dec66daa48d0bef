//! Finding the survivors that clients have changed since a carry copied them.

use std::{collections::HashMap, time::Duration};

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

pub enum Changes {
    /// A change stream names them, so writes wait only for those of the last moment.
    Stream(Box<Scan>),
    /// Without one, the survivors are read again while writes wait. This has the hash of each copy, by its `_id`.
    Hashes(HashMap<Vec<u8>, u128>),
}

fn hashed(doc: Doc) -> (Vec<u8>, u128) {
    (id_of(doc).as_doc().bytes().to_vec(), xxh3_128(doc.bytes()))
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
        Ok(Changes::Stream(Scan::open(&copier.database(), command, BATCH, Some(QUIET)).await?.into()))
    }

    pub fn note_copied(&mut self, doc: Doc) {
        if let Changes::Hashes(hashes) = self {
            hashes.extend([hashed(doc)]);
        }
    }

    /// Does all that can be done before writes wait.
    pub async fn draw_near(&mut self, copier: &Copier<'_>) -> Result<()> {
        let Changes::Stream(stream) = self else { return Ok(()) };
        for _ in 0..MOST_ROUNDS {
            if follow(stream, copier).await? <= FEW_CHANGES {
                break;
            }
        }
        Ok(())
    }

    /// Copies every change that was made before this call.
    pub async fn catch_up(&mut self, copier: &Copier<'_>) -> Result<()> {
        match self {
            Changes::Stream(stream) => follow(stream, copier).await.map(drop),
            Changes::Hashes(hashes) => compare(hashes, copier).await,
        }
    }
}

/// Copies the changes up to the present, and gives their number.
async fn follow(stream: &mut Scan, copier: &Copier<'_>) -> Result<usize> {
    let now = copier.cluster_time().await?.and_then(|time| time.as_value().bytes.try_into().ok());
    // Tokens sort as their events do, and start with a type byte and the cluster time.
    let present = format!("82{:016X}", u64::from_le_bytes(now.context("the server tells no cluster time")?));
    let mut count = 0;
    copier.await_majority().await?;
    loop {
        let batch = stream.next().await?.context("the change stream has ended")?;
        let ids: Vec<_> = batch.docs().filter_map(|event| event.doc("documentKey")).map(id_of).collect();
        copier.copy_again(&ids).await?;
        count += ids.len();
        let reached = batch.cursor().doc("postBatchResumeToken").and_then(|token| token.str("_data"));
        // One time can have more events than a batch.
        if reached.context("the change stream tells no position")? >= present.as_str() && ids.len() < BATCH {
            return Ok(count);
        }
        copier.survivors()?;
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
    copier.copy_again(&changed).await
}
