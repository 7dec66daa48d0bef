//! The commands that maintenance gives to the collections of one database.

use anyhow::{Context, Result};
use bson::Uuid;
use futures_util::TryStreamExt;

use crate::{
    array, doc,
    model::{DISABLED_TTL, Events, Layout, TTL, Template, VALIDATION, stored_ttl},
    plan::{
        Removal,
        audit::{Described, Listing},
        pipeline,
        schema::command::with_accepted_ttls,
    },
    upstream::{Upstream, refusal_of},
    value::{ArrayBuf, Doc, DocBuf},
    wire::Code,
};

/// How long a command may wait for a collection's lock. Every writer queues behind it meanwhile.
const LOCK_WAIT_MS: i32 = 100;
/// How Amazon DocumentDB refuses a change stream that has not been switched on.
const STREAMS_OFF: i64 = 136;

#[derive(Clone, Copy)]
pub struct Collections<'a> {
    upstream: &'a Upstream,
    db: &'a str,
}

/// The server's code, if `error` is its refusal.
pub fn code_of(error: &anyhow::Error) -> Option<i64> {
    refusal_of(error)?.int("code")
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

    pub async fn attempt(self, command: DocBuf) -> Result<DocBuf> {
        self.upstream.attempt(self.db, command).await
    }

    /// Removes with no change events. Says whether it was done: it is not if a document has changed or gone.
    pub async fn remove(self, removal: Removal) -> Result<bool> {
        self.remove_with(Events::Hidden, removal).await
    }

    pub async fn remove_with(self, events: Events, removal: Removal) -> Result<bool> {
        self.transact(events, removal.commands(&self.upstream.can().await), removal.copies).await
    }

    /// See [`Upstream::transact`].
    pub async fn transact(self, events: Events, commands: Vec<DocBuf>, expected: Option<usize>) -> Result<bool> {
        self.upstream.transact(self.db, events, commands, expected).await
    }

    /// Runs a command that needs a collection to itself. Says whether it got it in time.
    ///
    /// The limit would cover the wait for a majority too, and leave the outcome in doubt. The change
    /// to the catalog that follows every such command waits for both.
    pub async fn run_briefly(self, command: DocBuf) -> Result<bool> {
        let db = if command.as_doc().has("renameCollection") { "admin" } else { self.db };
        let can = self.upstream.can().await;
        let command = command.with("maxTimeMS", can.limits_lock_waits().then_some(LOCK_WAIT_MS));
        match self.upstream.run(db, can.without_replication_wait(command)).await {
            Err(error) if failed_with(&error, Code::MaxTimeMSExpired) => Ok(false),
            Err(error) if failed_with(&error, Code::NamespaceNotFound) => Ok(true),
            outcome => outcome.map(|_| true),
        }
    }

    /// The entries of `listCollections` that match `filter`. Where its `name` cannot have an operator, others come too.
    pub async fn entries(self, filter: Doc<'_>, name_only: bool) -> Result<Vec<DocBuf>> {
        let is_taken = filter.doc("name").is_none() || self.upstream.can().await.filters_listings_by_name_operators();
        let filter = filter.without(if is_taken { &[] } else { &["name"] });
        self.rows(doc! { "listCollections": 1, "nameOnly": name_only.then_some(true), "filter": filter }).await
    }

    /// [`Self::entries`] by name.
    pub async fn list(self, filter: DocBuf) -> Result<Listing> {
        let listed = self.entries(filter.as_doc(), false).await?;
        let has_uuids = self.upstream.can().await.has_collection_uuids();
        let described = |entry: Doc| {
            let uuid = entry.doc("info").and_then(|info| info.get("uuid")?.bytes.last_chunk().copied());
            let mut options = entry.doc("options").unwrap_or(Doc::EMPTY).to_buf();
            // Amazon DocumentDB spells two defaults out, and has no UUIDs: there a name is all that a collection has.
            if !has_uuids {
                options = options.as_doc().without(&["autoIndexId", "capped"]);
            }
            let uuid = uuid.or((!has_uuids).then_some([0; 16]));
            (entry.str("name").unwrap_or_default().to_owned(), Described { uuid: uuid.map(Uuid::from_bytes), options })
        };
        Ok(listed.iter().map(DocBuf::as_doc).map(described).collect())
    }

    /// The entries of `listCollections` of one `type`, whole or with names only.
    pub async fn of_type(self, kind: &str, name_only: bool) -> Result<Vec<DocBuf>> {
        let filter = doc! { "type": self.upstream.can().await.filters_listings_by_type().then_some(kind) };
        let mut listed = self.entries(filter.as_doc(), name_only).await?;
        listed.retain(|entry| entry.as_doc().str("type").unwrap_or("collection") == kind);
        Ok(listed)
    }

    /// Whether change streams have been switched on for the collection, or for all around it, where they must be. That
    /// shows when one is opened. `$listChangeStreams` would need a right on the whole cluster.
    pub async fn is_watched(self, name: &str) -> Result<bool> {
        if self.upstream.can().await.watches_all_collections() {
            return Ok(false);
        }
        let watch = pipeline::command(name, &array![doc! { "$changeStream": doc! {} }], 0);
        let is_off = |refusal: Doc| {
            refusal.int("code") == Some(STREAMS_OFF)
                || refusal.str("errmsg").is_some_and(|message| message.contains("modifyChangeStreams"))
        };
        match self.upstream.stream(self.db, watch.with("readConcern", doc! { "level": "majority" })).await {
            Err(error) if refusal_of(&error).is_some_and(is_off) => Ok(false),
            opened => opened.map(|_| true),
        }
    }

    /// Shards a collection, and switches its change streams, as `template` says.
    pub async fn register(self, name: &str, template: &Template) -> Result<()> {
        if let Some(sharding) = &template.sharding
            && self.sharding(name).await?.is_none()
        {
            let command =
                doc! { "shardCollection": format!("{}.{name}", self.db), "collation": doc! { "locale": "simple" } };
            self.upstream.run("admin", command.and(sharding.as_doc())).await?;
        }
        // A period gets a switch of its own even if its database has one, which may go while the base keeps its own.
        if template.is_watched || self.is_watched(name).await? {
            let switch = doc! { "modifyChangeStreams": 1, "database": self.db, "collection": name, "enable": template.is_watched };
            self.upstream.run("admin", switch).await?;
        }
        Ok(())
    }

    pub async fn describe(self, name: &str) -> Result<Option<Described>> {
        Ok(self.list(doc! { "name": name }).await?.into_values().next())
    }

    /// The collections of these names, and maybe others.
    pub async fn describe_all<'n>(self, names: impl Iterator<Item = &'n str>) -> Result<Listing> {
        let names = doc! { "$in": names.collect::<ArrayBuf>() };
        self.list(doc! { "name": self.upstream.can().await.filters_listings_by_type().then_some(names) }).await
    }

    /// A name that starts with `prefix`, that no collection has, and that `layout` has not given out.
    pub async fn free_name(self, layout: &Layout, prefix: &str) -> Result<String> {
        for name in layout.unused_names(prefix) {
            if self.describe(&name).await?.is_none() {
                return Ok(name);
            }
        }
        anyhow::bail!("no name that starts with {prefix} is free")
    }

    /// The `key` and `unique` with which a collection is sharded, if it is.
    async fn sharding(self, name: &str) -> Result<Option<DocBuf>> {
        if !self.upstream.can().await.is_router() {
            return Ok(None);
        }
        let find = doc! { "find": "collections", "filter": doc! { "_id": format!("{}.{name}", self.db) } };
        let found = self.upstream.rows("config", find).await.context("cannot read config.collections")?;
        let sharded =
            found.first().map(DocBuf::as_doc).filter(|entry| !entry.flag("dropped") && !entry.flag("unsplittable"));
        Ok(sharded.map(|entry| entry.only(&["key", "unique"])))
    }

    pub async fn count(self, name: &str, filter: Doc<'_>) -> Result<i64> {
        Ok(self.upstream.run(self.db, doc! { "count": name, "query": filter }).await?.as_doc().int("n").unwrap_or(0))
    }

    /// About how many documents a collection has, without reading them.
    pub async fn estimate(self, name: &str) -> Result<i64> {
        if self.upstream.can().await.has_cheap_counts() {
            return self.count(name, Doc::EMPTY).await;
        }
        match self.upstream.run(self.db, doc! { "collStats": name }).await {
            Err(error) if failed_with(&error, Code::NamespaceNotFound) => Ok(0),
            stats => Ok(stats?.as_doc().int("count").unwrap_or(0)),
        }
    }

    /// Calls `each` with every document of a collection, cut down to `fields`.
    pub async fn scan(self, name: &str, fields: DocBuf, each: impl FnMut(Doc)) -> Result<()> {
        self.scan_with(name, doc! { "projection": fields }, each).await
    }

    /// Calls `each` with every row of a `find` that has these `arguments`.
    pub async fn scan_with(self, name: &str, arguments: DocBuf, mut each: impl FnMut(Doc)) -> Result<()> {
        let scan = doc! { "find": name, "batchSize": 20_000 }.and(arguments.as_doc());
        let mut rows = std::pin::pin!(self.upstream.stream(self.db, scan).await?);
        while let Some(row) = rows.try_next().await? {
            each(row.as_doc());
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    pub async fn indexes(self, name: &str) -> Result<Vec<DocBuf>> {
        match self.rows(doc! { "listIndexes": name }).await {
            Err(error) if failed_with(&error, Code::NamespaceNotFound) => Ok(Vec::new()),
            outcome => Ok(outcome?.iter().map(|index| index.as_doc().without(&["ns"])).collect()),
        }
    }

    /// A collection's options and indexes as the server has them.
    pub async fn template(self, name: &str) -> Result<Option<Template>> {
        // The indexes are asked for at the same time, although there may be no collection, or a view.
        let (listed, indexes) = tokio::join!(self.describe(name), self.indexes(name));
        self.complete(name, listed?, indexes.ok().filter(|indexes| !indexes.is_empty())).await
    }

    /// [`Self::template`] that saves a command if the collection has been `listed` already.
    pub async fn template_of(self, name: &str, listed: Option<Described>) -> Result<Option<Template>> {
        let listed = if listed.is_some() { listed } else { self.describe(name).await? };
        self.complete(name, listed, None).await
    }

    async fn complete(
        self,
        name: &str,
        listed: Option<Described>,
        indexes: Option<Vec<DocBuf>>,
    ) -> Result<Option<Template>> {
        let Some(Described { options, .. }) = listed else { return Ok(None) };
        let indexes = match indexes {
            _ if !Template::new(options.clone(), Vec::new()).can_roll() => Vec::new(),
            Some(indexes) => indexes,
            None => self.indexes(name).await?,
        };
        let mut template = Template::new(options, indexes);
        template.sharding = self.sharding(name).await?;
        // No stream can be opened on a view.
        template.is_watched = template.can_roll() && self.is_watched(name).await?;
        Ok(Some(template))
    }

    /// Runs a command on index filters, if the server has them and the proxy's user may. They only tune queries, so no
    /// failure stops maintenance. Behind a router each shard has its own.
    pub async fn attempt_on_plans(self, command: DocBuf) -> Option<DocBuf> {
        let can = self.upstream.can().await;
        (can.has_index_filters() && !can.is_router()).then_some(())?;
        let reply = self.upstream.run(self.db, command).await;
        reply.inspect_err(|error| tracing::debug!("cannot copy index filters: {error:#}")).ok()
    }

    /// The index filters of a collection on the primary, each as the arguments of `planCacheSetFilter`.
    pub async fn index_filters(self, name: &str) -> Vec<DocBuf> {
        let listed = self.attempt_on_plans(doc! { "planCacheListFilters": name }).await.unwrap_or_default();
        listed.as_doc().array("filters").docs().map(Doc::to_buf).collect()
    }

    pub async fn has_match(self, name: &str, filter: Doc<'_>) -> Result<bool> {
        let find = doc! { "find": name, "filter": filter, "limit": 1, "projection": doc! { "_id": 1 } };
        Ok(!self.rows(find).await?.is_empty())
    }

    /// Makes a collection like `template`. As in [`Self::run_briefly`], the catalog waits for it.
    pub async fn create(self, name: &str, template: &Template) -> Result<Uuid> {
        let (options, can) = (template.options.as_doc(), self.upstream.can().await);
        let only_validates = options.without(&VALIDATION).as_doc().is_empty();
        let made =
            if only_validates && template.secondary().next().is_some() && !can.indexes_empty_collections_at_once() {
                self.index_new(name, template).await?;
                self.run(doc! { "collMod": name }.and(options)).await?;
                self.describe(name).await?
            } else {
                self.upstream.run(self.db, can.without_replication_wait(doc! { "create": name }.and(options))).await?;
                tokio::try_join!(self.describe(name), self.index_new(name, template))?.0
            };
        self.register(name, template).await?;
        made.and_then(|made| made.uuid).with_context(|| format!("{name} vanished as it was made"))
    }

    /// Gives an empty collection the indexes of `template`.
    async fn index_new(self, name: &str, template: &Template) -> Result<()> {
        let (options, can) = (template.options.as_doc(), self.upstream.can().await);
        if let Some(command) = create_indexes(name, options, template.secondary().map(Doc::to_buf)) {
            let run = |command| self.upstream.run(self.db, can.without_replication_wait(command));
            match run(command.clone()).await {
                Err(error) if failed_with(&error, Code::CannotCreateIndex) => {
                    run(with_accepted_ttls(command.as_doc(), |_| false)).await?;
                    for index in template.secondary().filter(|index| stored_ttl(*index) == Some(DISABLED_TTL.into())) {
                        run(doc! { "collMod": name, "index": index.only(&["name", TTL]) }).await?;
                    }
                }
                built => _ = built?,
            }
        }
        Ok(())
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
