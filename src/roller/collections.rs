//! The commands that maintenance gives to the collections of one database.

use anyhow::{Context, Result};
use bson::Uuid;

use crate::{
    array, doc,
    route::{Template, both},
    upstream::{Upstream, refusal_of},
    value::{ArrayBuf, Doc, DocBuf},
    wire::Code,
};

/// How long a command may wait for a collection's lock. Every writer queues behind it meanwhile.
const LOCK_WAIT_MS: i32 = 100;

#[derive(Clone, Copy)]
pub struct Collections<'a> {
    upstream: &'a Upstream,
    db: &'a str,
}

pub struct Described {
    pub uuid: Option<Uuid>,
    pub options: DocBuf,
}

pub fn failed_with(error: &anyhow::Error, code: Code) -> bool {
    refusal_of(error).is_some_and(|refusal| code.is_in(refusal))
}

impl<'a> Collections<'a> {
    pub fn new(upstream: &'a Upstream, db: &'a str) -> Self {
        Collections { upstream, db }
    }

    pub async fn run(self, command: DocBuf) -> Result<DocBuf> {
        self.upstream.run_durably(self.db, command).await
    }

    pub async fn rows(self, command: DocBuf) -> Result<Vec<DocBuf>> {
        self.upstream.rows(self.db, command).await
    }

    /// Runs a command that needs a collection to itself. Says whether it got it in time.
    ///
    /// The limit would cover the wait for a majority too, and leave the outcome in doubt. The change
    /// to the catalog that follows every such command waits for both.
    pub async fn run_briefly(self, command: DocBuf) -> Result<bool> {
        let db = if command.as_doc().has("renameCollection") { "admin" } else { self.db };
        match self.upstream.run(db, command.with("maxTimeMS", LOCK_WAIT_MS).with("writeConcern", doc! { "w": 1 })).await
        {
            Err(error) if failed_with(&error, Code::MaxTimeMSExpired) => Ok(false),
            Err(error) if failed_with(&error, Code::NamespaceNotFound) => Ok(true),
            outcome => outcome.map(|_| true),
        }
    }

    pub async fn describe(self, name: &str) -> Result<Option<Described>> {
        let listed = self.rows(doc! { "listCollections": 1, "filter": doc! { "name": name } }).await?;
        Ok(listed.first().map(DocBuf::as_doc).map(|entry| {
            let uuid = entry.doc("info").and_then(|info| info.get("uuid")?.bytes.last_chunk().copied());
            Described { uuid: uuid.map(Uuid::from_bytes), options: entry.doc("options").unwrap_or(Doc::EMPTY).to_buf() }
        }))
    }

    pub async fn indexes(self, name: &str) -> Result<Vec<DocBuf>> {
        match self.rows(doc! { "listIndexes": name }).await {
            Err(error) if failed_with(&error, Code::NamespaceNotFound) => Ok(Vec::new()),
            outcome => outcome,
        }
    }

    /// A collection's options and indexes as the server has them.
    pub async fn template(self, name: &str) -> Result<Option<Template>> {
        let Some(Described { options, .. }) = self.describe(name).await? else { return Ok(None) };
        let can_roll = Template::new(options.clone(), Vec::new()).can_roll();
        Ok(Some(Template::new(options, if can_roll { self.indexes(name).await? } else { Vec::new() })))
    }

    pub async fn has_match(self, name: &str, filter: Doc<'_>) -> Result<bool> {
        Ok(!self
            .rows(doc! { "find": name, "filter": filter, "limit": 1, "projection": doc! { "_id": 1 } })
            .await?
            .is_empty())
    }

    /// Makes a collection with these indexes. As in [`Self::run_briefly`], the catalog waits for it.
    pub async fn create(self, name: &str, options: Doc<'_>, indexes: impl Iterator<Item = DocBuf>) -> Result<Uuid> {
        let unhurried = doc! { "writeConcern": doc! { "w": 1 } };
        self.upstream.run(self.db, doc! { "create": name }.and(options).and(unhurried.as_doc())).await?;
        if let Some(command) = create_indexes(name, options, indexes) {
            self.upstream.run(self.db, command.and(unhurried.as_doc())).await?;
        }
        self.describe(name).await?.and_then(|made| made.uuid).with_context(|| format!("{name} vanished as it was made"))
    }

    /// Deletes up to `most` documents that match `expired`, with no change events. Gives how many it found.
    pub async fn delete_expired(self, name: &str, expired: Doc<'_>, most: usize) -> Result<usize> {
        let rows =
            self.rows(doc! { "find": name, "filter": expired, "projection": doc! { "_id": 1 }, "limit": most }).await?;
        if !rows.is_empty() {
            let ids =
                doc! { "_id": doc! { "$in": rows.iter().map(|row| row.as_doc().get("_id")).collect::<ArrayBuf>() } };
            let entry = doc! { "q": both(ids.as_doc(), Some(expired)), "limit": 0 };
            self.upstream.run_unseen(self.db, doc! { "delete": name, "deletes": array![entry] }).await?;
            metrics::counter!("mongoroll_swept_documents_total").increment(rows.len() as u64);
        }
        Ok(rows.len())
    }
}

/// The command that builds `indexes`, as `listIndexes` gave them, on a collection with `options`.
pub fn create_indexes(name: &str, options: Doc, indexes: impl Iterator<Item = DocBuf>) -> Option<DocBuf> {
    // An index listed without a collation has none, but one made without would inherit the collection's.
    let explicit = |index: DocBuf| {
        let simple = options.has("collation") && !index.as_doc().has("collation");
        index.with("collation", simple.then(|| doc! { "locale": "simple" }))
    };
    let indexes: ArrayBuf = indexes.map(explicit).collect();
    (!indexes.is_empty()).then(|| doc! { "createIndexes": name, "indexes": indexes })
}
