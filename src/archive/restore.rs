//! Restoring archives into a new collection. It needs the store and the database, and no catalog.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use bson::Document;
use mongodb::{
    Collection, Database,
    options::{DatabaseOptions, WriteConcern},
};
use sha2::{Digest, Sha256};

use super::{
    db::{Scan, driver_error, raw},
    dump::{self, Manifest, Range},
    filter::Filter,
    store::Store,
};
use crate::{
    doc,
    model::{Contents, Namespace},
    upstream::Upstream,
    value::{ArrayBuf, Doc, DocBuf, Tag, filter::by_ids, hex},
    wire::{Code, WriteReply},
};

pub struct Restore<'a> {
    store: &'a Store,
    range: Range,
    filter: Option<Filter<'a>>,
    db: Database,
    target: Collection<Document>,
    /// Where a document goes whose `_id` another has taken.
    pub versions: Collection<Document>,
    /// Exists until the restore has finished. It holds the request, and how far each archive has been read.
    progress: Collection<Document>,
}

impl<'a> Restore<'a> {
    pub fn new(
        store: &'a Store,
        range: Range,
        query: Option<Doc<'a>>,
        upstream: &'a Upstream,
        into: &Namespace,
    ) -> Self {
        let durable = DatabaseOptions::builder().write_concern(WriteConcern::majority()).build();
        let db = upstream.client().database_with_options(into.db(), durable);
        let [target, versions, progress] =
            ["", "_versions", "_restoring"].map(|suffix| db.collection(&format!("{}{suffix}", into.collection())));
        let filter = query.map(|query| Filter { upstream, query, source: into.sibling(progress.name()) });
        Restore { store, range, filter, db, target, versions, progress }
    }

    /// Starts a restore of `source`, or picks up the same one where it was interrupted.
    pub async fn begin(&self, source: &Namespace) -> Result<()> {
        let Restore { range, target, versions, progress, .. } = self;
        let mut request =
            bson::doc! { "_id": "request", "source": source.as_str(), "from": range.from, "to": range.to };
        if let Some(filter) = &self.filter {
            filter.check().await?;
            request.insert("filter", fingerprint(filter.query));
        }
        let interrupted = progress.find_one(bson::doc! { "_id": "request" }).await.map_err(driver_error)?;
        if interrupted.is_none() {
            for needed in [target, versions, progress] {
                ensure!(!self.exists(needed).await?, "{} exists; restore into a new collection", needed.namespace());
            }
        }
        if self.exists(target).await? {
            let advice = "finish that with the same arguments, or choose another name";
            ensure!(interrupted == Some(request), "{} holds part of another restore; {advice}", target.namespace());
            return Ok(());
        }
        // The target is new, or was dropped after an interrupted restore. Either way the restore starts over.
        progress.delete_many(bson::doc! { "_id": { "$ne": "request" } }).await.map_err(driver_error)?;
        progress.replace_one(bson::doc! { "_id": "request" }, request).upsert(true).await.map_err(driver_error)?;
        // It gets no options: a validator, or a collation under which two `_id`s are equal, could refuse a document.
        self.db.create_collection(target.name()).await.map_err(driver_error)
    }

    async fn exists(&self, collection: &Collection<Document>) -> Result<bool> {
        let listing = self.db.list_collection_names().filter(bson::doc! { "name": collection.name() });
        Ok(!listing.await.map_err(driver_error)?.is_empty())
    }

    /// Restores one archive, and tells `advance` of the documents read. The archive is verified first,
    /// so that nothing of a damaged one is inserted.
    pub async fn add(&self, manifest: &Manifest, advance: impl Fn(u64)) -> Result<()> {
        let id = bson::doc! { "_id": &manifest.id };
        let stored = self.progress.find_one(id.clone()).await.map_err(driver_error)?;
        // An erasure since then has moved the documents to other positions.
        let total = manifest.documents() as i64;
        let stored = stored.filter(|stored| stored.get_i64("of").unwrap_or(total) == total);
        let done = stored.and_then(|stored| stored.get_i64("read").ok()).unwrap_or(0).unsigned_abs();
        advance(done);
        if done == manifest.documents() {
            return Ok(());
        }
        dump::verify_volumes(self.store, manifest).await?;
        let (collation, mut read) = (dump::read_collation(self.store, manifest).await?, 0);
        let insert = async |batch: Vec<DocBuf>| {
            let fresh = batch.get(done.saturating_sub(read) as usize..).unwrap_or_default();
            read += batch.len() as u64;
            if !fresh.is_empty() {
                let wanted = fresh.iter().map(DocBuf::as_doc).filter(|doc| manifest.is_within(*doc, self.range));
                let mut wanted: Vec<_> = wanted.collect();
                if let Some(filter) = &self.filter {
                    let mut verdicts =
                        filter.matches(&wanted, collation.as_ref().map(DocBuf::as_doc)).await?.into_iter();
                    wanted.retain(|_| verdicts.next() == Some(true));
                }
                self.insert(&wanted).await?;
                let note =
                    self.progress.update_one(id.clone(), bson::doc! { "$set": { "read": read as i64, "of": total } });
                note.upsert(true).await.map_err(driver_error)?;
                advance(fresh.len() as u64);
            }
            Ok(())
        };
        dump::read(self.store, manifest, insert).await
    }

    /// Loses no document, and may be repeated.
    async fn insert(&self, docs: &[Doc<'_>]) -> Result<()> {
        let refused = self.insert_new(self.target.name(), docs).await?;
        if refused.is_empty() {
            return Ok(());
        }
        let mut holders = Scan::picked(&self.db, self.target.name(), by_ids(refused.iter().copied()).as_doc()).await?;
        let mut present = HashSet::new();
        while let Some(batch) = holders.next().await? {
            present.extend(batch.docs().map(fingerprint));
        }
        let others = refused.iter().map(|doc| (fingerprint(*doc), doc)).filter(|(hash, _)| !present.contains(hash));
        let rows: Vec<_> = others.map(|(hash, doc)| doc! { "_id": hash, (Contents::SET_ASIDE): doc }).collect();
        let rows: Vec<_> = rows.iter().map(DocBuf::as_doc).collect();
        self.insert_new(self.versions.name(), &rows).await.map(drop)
    }

    /// Inserts `docs`, and gives back those whose `_id` was taken.
    async fn insert_new<'d>(&self, name: &str, docs: &[Doc<'d>]) -> Result<Vec<Doc<'d>>> {
        if docs.is_empty() {
            return Ok(Vec::new());
        }
        // The server would put the time in place of an empty timestamp. Older ones lack the option, and refuse.
        let has_empty_timestamp =
            docs.iter().flat_map(|doc| doc.values()).any(|value| value.tag == Tag::Timestamp && value.bytes == [0; 8]);
        let insert = doc! {
            "insert": name,
            "documents": docs.iter().collect::<ArrayBuf>(),
            "ordered": false,
            "bypassEmptyTsReplacement": has_empty_timestamp.then_some(true),
            "writeConcern": doc! { "w": "majority" },
        };
        let reply = self.db.run_raw_command(raw(&insert)?).await.map_err(driver_error)?.to_vec()?;
        let (reply, mut refused) = (WriteReply(Doc::at(&reply).unwrap_or(Doc::EMPTY)), Vec::new());
        let errors = reply.errors().map(|(at, error)| (docs.get(at), error));
        for (doc, error) in errors.chain(reply.concern_error().map(|error| (None, error.to_buf()))) {
            match doc {
                Some(doc) if Code::DuplicateKey.is_in(error.as_doc()) => refused.push(*doc),
                _ => bail!("cannot insert into {name}: {}", error.as_doc().str("errmsg").unwrap_or_default()),
            }
        }
        Ok(refused)
    }

    /// Builds the indexes that an archive lists.
    pub async fn index_like(&self, manifest: &Manifest) -> Result<()> {
        let mut indexes = dump::read_indexes(self.store, manifest).await?;
        indexes.retain(|index| index.as_doc().str("name").is_some_and(|name| name != "_id_"));
        if !indexes.is_empty() {
            let build = doc! { "createIndexes": self.target.name(), "indexes": indexes.iter().collect::<ArrayBuf>() };
            let built = self.db.run_raw_command(raw(&build)?).await.map_err(driver_error);
            built.context("the documents are restored, but not the indexes; repeat the command with --no-indexes")?;
        }
        Ok(())
    }

    /// Gives how many documents the target has, and how many its collection of versions.
    pub async fn finish(&self) -> Result<(u64, u64)> {
        let documents = self.target.count_documents(Document::new()).await.map_err(driver_error)?;
        let versions = self.versions.count_documents(Document::new()).await.map_err(driver_error)?;
        self.progress.drop().await.map_err(driver_error)?;
        Ok((documents, versions))
    }
}

fn fingerprint(doc: Doc) -> String {
    hex(&Sha256::digest(doc.bytes()))
}
