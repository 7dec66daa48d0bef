//! Restoring archives into a new collection. It needs the store and the database, and no catalog.

mod target;

use anyhow::{Context, Result};
use bson::{Document, doc};
use mongodb::{Client, Collection};

use self::target::Target;
use super::{
    db::driver_error,
    dump::{self, Manifest, Range},
    store::Store,
};
use crate::{model::Namespace, value::DocBuf};

pub struct Restore<'a> {
    store: &'a Store,
    range: Range,
    target: Target,
    /// Exists until the restore has finished. It holds the request, and how far each archive has been read.
    progress: Collection<Document>,
}

/// What a finished restore has made.
pub struct Restored {
    pub documents: u64,
    /// The collection of the documents whose `_id` was taken, and how many those are.
    pub versions: (String, u64),
}

impl<'a> Restore<'a> {
    /// Starts a restore of `source`, or picks up the same one where it was interrupted.
    pub async fn begin(
        store: &'a Store,
        source: &Namespace,
        range: Range,
        client: &Client,
        into: &Namespace,
    ) -> Result<Self> {
        let target = Target::new(client, into);
        let progress = target.companion("restoring");
        let request = doc! { "_id": "request", "source": source.as_str(), "from": range.from, "to": range.to };
        let interrupted = progress.find_one(doc! { "_id": "request" }).await.map_err(driver_error)?;
        if interrupted.is_none() {
            for name in [into.collection(), target.versions().name(), progress.name()] {
                let is_free = !target.has(name).await?;
                anyhow::ensure!(is_free, "{} exists; restore into a new collection", into.sibling(name));
            }
        }
        if target.has(into.collection()).await? {
            anyhow::ensure!(
                interrupted == Some(request),
                "{into} holds part of another restore; finish that with the same arguments, or choose another name"
            );
        } else {
            // The target is new, or was dropped after an interrupted restore. Either way the restore starts over.
            progress.delete_many(doc! { "_id": { "$ne": "request" } }).await.map_err(driver_error)?;
            progress.replace_one(doc! { "_id": "request" }, request).upsert(true).await.map_err(driver_error)?;
            target.create().await?;
        }
        Ok(Restore { store, range, target, progress })
    }

    /// Restores one archive, and tells `advance` of the documents read. The archive is verified first,
    /// so that nothing of a damaged one is inserted.
    pub async fn add(&self, manifest: &Manifest, advance: impl Fn(u64)) -> Result<()> {
        let id = doc! { "_id": &manifest.id };
        let stored = self.progress.find_one(id.clone()).await.map_err(driver_error)?;
        let done = stored.and_then(|stored| stored.get_i64("read").ok()).unwrap_or(0).unsigned_abs();
        advance(done);
        if done == manifest.documents() {
            return Ok(());
        }
        dump::verify(self.store, manifest).await?;
        let mut read = 0;
        let insert = async |batch: Vec<DocBuf>| {
            let fresh = batch.get(done.saturating_sub(read) as usize..).unwrap_or_default();
            read += batch.len() as u64;
            if !fresh.is_empty() {
                let wanted = fresh.iter().map(DocBuf::as_doc).filter(|doc| manifest.is_within(*doc, self.range));
                self.target.insert(&wanted.collect::<Vec<_>>()).await?;
                let note = self.progress.update_one(id.clone(), doc! { "$set": { "read": read as i64 } });
                note.upsert(true).await.map_err(driver_error)?;
                advance(fresh.len() as u64);
            }
            Ok(())
        };
        dump::read(self.store, manifest, insert).await
    }

    /// Builds the indexes that an archive lists.
    pub async fn index_like(&self, manifest: &Manifest) -> Result<()> {
        let built = self.target.index(dump::read_indexes(self.store, manifest).await?).await;
        built.context("the documents are restored, but not the indexes; repeat the command with --no-indexes")
    }

    pub async fn finish(self) -> Result<Restored> {
        let (documents, versions) = self.target.counts().await?;
        self.progress.drop().await.map_err(driver_error)?;
        Ok(Restored { documents, versions: (self.target.versions().namespace().to_string(), versions) })
    }
}
