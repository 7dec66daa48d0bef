//! The collection that a restore fills. Inserting loses nothing and may be repeated.

use std::collections::HashSet;

use anyhow::{Result, bail};
use bson::Document;
use mongodb::{
    Client, Collection, Database,
    options::{DatabaseOptions, WriteConcern},
};
use sha2::{Digest, Sha256};

use crate::{
    archive::db::{Scan, driver_error, raw},
    doc,
    model::{Contents, Namespace},
    value::{ArrayBuf, Doc, DocBuf, Tag, filter::by_ids, hex},
    wire::{Code, WriteReply},
};

pub struct Target {
    db: Database,
    name: String,
}

impl Target {
    pub fn new(client: &Client, namespace: &Namespace) -> Self {
        let durable = DatabaseOptions::builder().write_concern(WriteConcern::majority()).build();
        Target { db: client.database_with_options(namespace.db(), durable), name: namespace.collection().to_owned() }
    }

    pub fn companion(&self, suffix: &str) -> Collection<Document> {
        self.db.collection(&format!("{}_{suffix}", self.name))
    }

    /// Where a document goes whose `_id` another has taken.
    pub fn versions(&self) -> Collection<Document> {
        self.companion("versions")
    }

    pub async fn has(&self, name: &str) -> Result<bool> {
        Ok(!self.db.list_collection_names().filter(bson::doc! { "name": name }).await.map_err(driver_error)?.is_empty())
    }

    /// Sets no options: a validator, or a collation under which two `_id`s are equal, could refuse a document.
    pub async fn create(&self) -> Result<()> {
        self.db.create_collection(&self.name).await.map_err(driver_error)
    }

    pub async fn insert(&self, docs: &[Doc<'_>]) -> Result<()> {
        let refused = self.insert_new(&self.name, docs).await?;
        if refused.is_empty() {
            return Ok(());
        }
        let mut holders = Scan::picked(&self.db, &self.name, by_ids(refused.iter().copied()).as_doc()).await?;
        let mut present = HashSet::new();
        while let Some(batch) = holders.next().await? {
            present.extend(batch.docs().map(fingerprint));
        }
        let others = refused.iter().map(|doc| (fingerprint(*doc), doc)).filter(|(hash, _)| !present.contains(hash));
        let rows: Vec<_> = others.map(|(hash, doc)| doc! { "_id": hash, (Contents::SET_ASIDE): doc }).collect();
        let rows: Vec<_> = rows.iter().map(DocBuf::as_doc).collect();
        self.insert_new(self.versions().name(), &rows).await.map(drop)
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

    pub async fn index(&self, mut indexes: Vec<Document>) -> Result<()> {
        indexes.retain(|index| index.get_str("name").is_ok_and(|name| name != "_id_"));
        if !indexes.is_empty() {
            self.db
                .run_command(bson::doc! { "createIndexes": &self.name, "indexes": indexes })
                .await
                .map_err(driver_error)?;
        }
        Ok(())
    }

    /// How many documents the target has, and how many its collection of versions.
    pub async fn counts(&self) -> Result<(u64, u64)> {
        let count = async |of: Collection<Document>| of.count_documents(Document::new()).await.map_err(driver_error);
        Ok((count(self.db.collection(&self.name)).await?, count(self.versions()).await?))
    }
}

fn fingerprint(doc: Doc) -> String {
    hex(&Sha256::digest(doc.bytes()))
}
