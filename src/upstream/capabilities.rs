//! What the upstream can do. The rest of the proxy asks this, and never for a product or version.

use super::stage_limit::within_stage_limit;
use crate::{
    model::{Template, VALIDATION, fence_as_filter, idle_validation, is_fence, open_validator},
    value::{Doc, DocBuf},
};

/// What a server is to a driver. A replica set has a name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Topology {
    Standalone,
    ReplicaSet(std::sync::Arc<str>),
    Router,
}

/// Amazon DocumentDB, by what its release has added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DocumentDb {
    has_unions: bool,
    has_retryable_writes: bool,
}

impl DocumentDb {
    /// Reads the answer to `getEngineVersion`. Releases up to 8.0.1 give only an engine's number, below 5.
    pub fn of_engine(version: &str) -> Self {
        let release: Vec<u32> = version.split(['.', '+']).take(3).map_while(|number| number.parse().ok()).collect();
        let is_from = |first: [u32; 3]| release[..] >= first[..];
        DocumentDb { has_unions: is_from([8, 0, 3]), has_retryable_writes: is_from([8, 0, 2]) }
    }
}

/// What probes have shown an engine to have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probed {
    pub unions: bool,
    pub facets: bool,
    pub change_streams: bool,
    pub zero_counts: bool,
}

/// How much of MongoDB a deployment offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tier {
    /// All of it, as a server of one's own or a dedicated Atlas cluster does.
    Dedicated,
    /// A free or Flex cluster of Atlas, which has lower limits and refuses some commands.
    Shared,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    MongoDb(Tier),
    Amazon(DocumentDb),
    /// Any other, such as the open-source DocumentDB. It is taken to lack whatever was not probed.
    Other(Probed),
}

impl Default for Engine {
    fn default() -> Self {
        Engine::MongoDb(Tier::Dedicated)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capabilities {
    pub topology: Topology,
    pub(super) wire_version: i32,
    pub(super) engine: Engine,
}

/// Defines capabilities that the engines which match a pattern have, and the others lack.
macro_rules! only_on {
    ($engines:pat => $($(#[$doc:meta])* $name:ident,)*) => {
        $($(#[$doc])* pub fn $name(&self) -> bool {
            matches!(self.engine, $engines)
        })*
    };
}

impl Capabilities {
    only_on! { Engine::MongoDb(_) =>
        /// Whether `{$meta: "sortKey"}` gives the key by which the server sorted a row.
        has_sort_keys,
        /// Whether `{$meta: "recordId"}` gives a row's place in the order of storage.
        has_record_ids,
        /// Whether its accumulators beyond sums and extremes are known to work as MongoDB's, also after a `$sort`.
        has_known_accumulators,
        /// Whether a collection can have Atlas Search indexes, which `listIndexes` does not show.
        may_have_search_indexes,
        /// Whether it has capped collections, and so tailable cursors.
        has_capped_collections,
        /// Whether a collection has a UUID, which tells it from an earlier one of its name.
        has_collection_uuids,
        /// Whether one retryable write can be spread over several commands by `stmtIds`.
        has_statement_ids,
        /// Whether it is known which harmless commands it refuses, and with which codes.
        has_exact_errors,
        /// Whether one read may keep a cursor open on each of many periods.
        has_cheap_cursors,
        /// Whether `count` without a filter reads no documents.
        has_cheap_counts,
        /// Whether a small `$sample` is known to read only the documents that it gives.
        has_cheap_samples,
        /// Whether a `$unionWith` is known to cost less than a command for each period.
        has_cheap_unions,
        /// Whether commands may be sent on a socket before the earlier ones have been answered.
        takes_pipelined_commands,
        /// Whether a `delete` is known to take a `hint`.
        takes_delete_hints,
        /// Whether a write takes `let`, with `$$NOW` in it.
        takes_variables,
        /// Whether `validationLevel` can be `moderate`.
        has_moderate_validation,
        /// Whether index builds beyond a few wait in the server for their turn.
        queues_index_builds,
        /// Whether `listCollections` takes a filter on `type`.
        filters_listings_by_type,
        /// Whether a scan can go backwards, by `$natural: -1`.
        scans_backwards,
        /// Whether a `find` is known to take `allowDiskUse`.
        takes_disk_use_in_find,
    }

    only_on! { Engine::MongoDb(Tier::Dedicated) =>
        /// Whether `$currentOp` shows the open transactions of idle sessions.
        lists_idle_sessions,
        /// Whether it has index filters, as `planCacheSetFilter` sets them.
        has_index_filters,
        /// Whether an index can be hidden from the query planner.
        has_hidden_indexes,
        /// Whether a collection can name one of WiredTiger's block compressors.
        has_block_compressors,
    }

    only_on! { Engine::MongoDb(_) | Engine::Other(_) =>
        /// Whether change streams, if it has them, work without being switched on for each collection.
        watches_all_collections,
    }

    only_on! { Engine::MongoDb(_) | Engine::Other(Probed { facets: true, .. }) =>
        /// Whether it has `$facet`, which can make a row out of an empty or missing collection.
        has_facets,
    }

    only_on! { Engine::Other(Probed { zero_counts: true, .. }) =>
        /// Whether a `$count` of no documents gives a row with 0, where MongoDB gives none.
        gives_zero_counts,
    }

    only_on! { Engine::MongoDb(_) | Engine::Amazon(_) =>
        /// Whether an empty array and `undefined` sort before null. On the open-source DocumentDB they tie with it.
        sorts_undefined_first,
        /// Whether a fence also refuses the writes that were waiting for the collection while it rose. The open-source
        /// DocumentDB can read a collection's validator before it waits for the lock.
        fences_waiting_writes,
        /// Whether a transaction reads from one snapshot, and fails if it writes to what has changed since. On the
        /// open-source DocumentDB each statement sees all that has been committed.
        has_snapshot_transactions,
        /// Whether a write error aborts its transaction, so that a commit may be sent before the replies are in.
        aborts_on_write_errors,
        /// Whether it checks the user's rights even for a command that turns out to have nothing to do.
        authorises_every_command,
        /// Whether `createIndexes` on an empty collection is quick. The open-source DocumentDB leaves it to a job that
        /// runs every two seconds and waits for all open transactions, unless the command itself makes the collection.
        indexes_empty_collections_at_once,
    }

    only_on! { Engine::Amazon(_) =>
        /// Whether an `updateMany` or `deleteMany` changes all its documents or none.
        has_atomic_statements,
        /// Whether a cursor's `maxTimeMS` starts again with each `getMore`.
        limits_time_per_batch,
    }

    fn is_mongodb(&self) -> bool {
        matches!(self.engine, Engine::MongoDb(_))
    }

    fn is_shared_tier(&self) -> bool {
        self.engine == Engine::MongoDb(Tier::Shared)
    }

    /// Whether it is MongoDB's own router. Other engines only present themselves as one.
    pub fn is_mongos(&self) -> bool {
        self.is_router() && self.is_mongodb()
    }

    pub fn is_router(&self) -> bool {
        self.topology == Topology::Router
    }

    /// Whether one server takes all writes, so that any write can wait for the write concern of those before it, and
    /// can answer for their retry. Behind a router, only the shards that a command reaches do so.
    pub fn has_one_write_history(&self) -> bool {
        !self.is_router()
    }

    /// Whether a read that sees a write also sees every earlier one, in whichever database.
    pub fn shows_writes_in_order(&self) -> bool {
        self.has_one_write_history() && self.is_mongodb()
    }

    /// Whether all writes go to one oplog, so that a rollback takes a write only together with all later ones.
    pub fn has_one_oplog(&self) -> bool {
        self.is_mongodb() && matches!(self.topology, Topology::ReplicaSet(_))
    }

    /// Whether a read at `majority` waits until a majority has the collection's latest definition (before 7.0).
    pub fn delays_majority_reads(&self) -> bool {
        self.wire_version < 21
    }

    /// Whether `maxTimeMS` stops a command that waits for a collection's lock. A sharded cluster goes on with it.
    pub fn limits_lock_waits(&self) -> bool {
        !self.is_mongos()
    }

    /// Whether a transaction can be sent with its commit, and then fails as a whole if its first command does. A router
    /// commits the rest if it has refused that command itself.
    pub fn takes_grouped_inserts(&self) -> bool {
        self.takes_pipelined_commands() && !self.is_router()
    }

    pub fn has_change_streams(&self) -> bool {
        let lacks_them = matches!(self.engine, Engine::Other(Probed { change_streams: false, .. }));
        self.topology != Topology::Standalone && !lacks_them
    }

    pub fn has_transactions(&self) -> bool {
        self.topology != Topology::Standalone
    }

    /// Whether it has `$unionWith`, and `$lookup` with both a join and a pipeline.
    pub fn has_unions(&self) -> bool {
        match self.engine {
            Engine::MongoDb(_) => true,
            Engine::Amazon(release) => release.has_unions,
            Engine::Other(probed) => probed.unions,
        }
    }

    /// Whether a view can unite periods, and judge their documents by `$$NOW`.
    pub fn has_live_views(&self) -> bool {
        self.has_unions() && !matches!(self.engine, Engine::Amazon(_))
    }

    /// Whether a filter of `listCollections` can have operators on `name`.
    pub fn filters_listings_by_name_operators(&self) -> bool {
        !self.is_shared_tier()
    }

    /// The most bytes in the name of a collection of `db`.
    pub fn longest_name(&self, db: &str) -> usize {
        let longest_namespace: usize = match self.topology {
            _ if self.is_shared_tier() => 95,
            Topology::Router => 235,
            _ => 255,
        };
        longest_namespace.saturating_sub(db.len() + 1)
    }

    /// The most collections in all databases together, if there is a limit that periods could reach.
    pub fn most_collections(&self) -> Option<usize> {
        self.is_shared_tier().then_some(500)
    }

    /// The most stages in one pipeline.
    fn most_stages(&self) -> usize {
        if self.is_shared_tier() { 50 } else { 1000 }
    }

    /// Whether it has retryable writes without `stmtIds`, so that a statement's position may do for its id.
    pub fn may_record_by_position(&self) -> bool {
        matches!(self.engine, Engine::Amazon(release) if release.has_retryable_writes)
    }

    /// Whether `drop` can be told which collection it is meant for (6.0).
    pub fn drops_by_uuid(&self) -> bool {
        self.has_collection_uuids() && self.wire_version >= 17
    }

    /// Whether a write can be told which collection it is meant for (7.0).
    pub fn writes_by_uuid(&self) -> bool {
        self.shows_writes_in_order() && self.wire_version >= 21
    }

    /// Whether `$group` has `$top` and `$bottom` (6.0).
    pub fn has_top_accumulators(&self) -> bool {
        self.has_known_accumulators() && self.wire_version >= 17
    }

    /// Whether a `find` can start at a record id, by `$_resumeAfter`.
    pub fn seeks_record_ids(&self) -> bool {
        self.is_mongodb() && !self.is_router() && !self.is_shared_tier()
    }

    /// Whether an `update` statement can have a `sort` (8.0).
    pub fn has_sorted_updates(&self) -> bool {
        self.is_mongodb() && self.wire_version >= 25
    }

    /// Whether `w: ""` asks for no acknowledgement (5.0), where later servers look for a tag set of that name.
    pub fn reads_empty_w_as_zero(&self) -> bool {
        self.wire_version < 17
    }

    /// Whether the reply to a retried write lists the statements that were answered from the session's record (6.0).
    pub fn lists_retried_statements(&self) -> bool {
        self.has_statement_ids() && self.wire_version >= 17
    }

    /// Whether `$merge` takes a row that lacks an `on` field, unless the index on that is sparse (8.1).
    pub fn merges_on_null(&self) -> bool {
        self.wire_version >= 26
    }

    /// Whether the `bulkWrite` command exists (8.0).
    pub fn has_bulk_write(&self) -> bool {
        self.is_mongodb() && self.wire_version >= 25
    }

    /// Whether a shard's process aborts on a retryable insert of several documents, if the same
    /// transaction number has written to another collection (8.0).
    pub fn needs_session_per_insert_target(&self) -> bool {
        self.is_mongos() && self.wire_version >= 25
    }

    /// Whether a duplicate key's error gives collation keys in hexadecimal, with the collation (6.0).
    pub fn encodes_collation_keys(&self) -> bool {
        self.wire_version >= 17
    }

    /// Whether a duplicate key's message says that a string is a collation key (7.0).
    pub fn names_collation_keys(&self) -> bool {
        self.wire_version >= 21
    }

    /// `command` with the write concern that waits least, in place of the deployment's default. A read takes none, and
    /// a router changes a collection's definition only with a majority.
    pub fn without_replication_wait(&self, command: DocBuf) -> DocBuf {
        let name = command.as_doc().first().map_or(&b""[..], |(name, _)| name);
        let takes_one = name != b"find" && (!self.is_router() || matches!(name, b"insert" | b"update" | b"delete"));
        command.with("writeConcern", takes_one.then(|| crate::doc! { "w": 1 }))
    }

    /// The validation `options` of a `create` or `collMod`, as this upstream takes them. Amazon DocumentDB is not known to
    /// take an empty validator, and the open-source one lacks the fence's `$jsonSchema` keywords.
    pub fn validation(&self, options: Doc) -> DocBuf {
        match self.engine {
            Engine::Amazon(_) if options.doc("validator").is_some_and(Doc::is_empty) => {
                options.set("validator", open_validator())
            }
            Engine::Other(_) if is_fence(options) => options.set("validator", fence_as_filter()),
            _ => options.to_buf(),
        }
    }

    /// [`Self::validation`] for a period. Under any validator, an empty one too, the open-source DocumentDB runs an
    /// `updateMany` on its first reading of each document, which overwrites a concurrent update. The base keeps that risk,
    /// since a validator that the application gives it later would inherit the action `warn`.
    pub fn period_validation(&self, options: Doc) -> DocBuf {
        match matches!(self.engine, Engine::Other(_)) && options.only(&VALIDATION) == Template::default().validation() {
            true => idle_validation().and(options.without(&VALIDATION).as_doc()),
            false => self.validation(options),
        }
    }

    /// Whether a command may name a collation. Amazon DocumentDB 5.0 refuses even the simple one.
    pub fn has_collations(&self) -> bool {
        !matches!(self.engine, Engine::Amazon(_)) || self.wire_version >= 25
    }

    /// `command` as this upstream takes it.
    pub(super) fn adapt(&self, command: DocBuf) -> DocBuf {
        let command = within_stage_limit(command, self.most_stages());
        let is_simple = |collation: Doc| collation.str("locale") == Some("simple");
        match !self.has_collations() && command.as_doc().doc("collation").is_some_and(is_simple) {
            true => command.as_doc().without(&["collation"]),
            false => command,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Capabilities {
        /// MongoDB 7.0.
        pub fn mongodb(topology: Topology) -> Self {
            Capabilities { topology, wire_version: 21, engine: Engine::default() }
        }

        pub fn replica_set() -> Self {
            Self::mongodb(Topology::ReplicaSet("rs0".into()))
        }

        pub fn documentdb(engine: &str) -> Self {
            Capabilities { engine: Engine::Amazon(DocumentDb::of_engine(engine)), ..Self::replica_set() }
        }

        pub fn atlas_free_cluster() -> Self {
            Capabilities { engine: Engine::MongoDb(Tier::Shared), ..Self::replica_set() }
        }

        pub fn open_source_documentdb() -> Self {
            let engine = Engine::Other(Probed { unions: true, facets: true, change_streams: false, zero_counts: true });
            Capabilities { engine, ..Self::mongodb(Topology::Router) }
        }
    }

    #[test]
    fn each_engine_gets_a_fence_that_is_known_again() {
        let fence = crate::model::Fence::Full.options();
        for (can, is_schema) in [
            (Capabilities::replica_set(), true),
            (Capabilities::documentdb("2.0.1"), true),
            (Capabilities::open_source_documentdb(), false),
        ] {
            let options = can.validation(fence.as_doc());
            assert!(is_fence(options.as_doc()), "{can:?}");
            assert_eq!(options.as_doc().doc("validator").unwrap().has("$jsonSchema"), is_schema, "{can:?}");
        }
    }

    #[test]
    fn lifted_fence_leaves_no_validator_in_force_on_the_open_source_documentdb() {
        let own = Template::new(crate::doc! { "validator": crate::doc! { "n": 1 } }, Vec::new());
        for (template, action) in [(Template::default(), "warn"), (own, "error")] {
            let lifted = Capabilities::open_source_documentdb().period_validation(template.validation().as_doc());
            assert_eq!(lifted.as_doc().str("validationAction"), Some(action));
            assert_eq!(Template::new(lifted, Vec::new()).validation(), template.validation());
        }
    }

    #[test]
    fn documentdb_has_unions_from_8_0_3() {
        for (engine, has_unions) in [("2.0.1", false), ("8.0.2", false), ("8.0.3", true), ("8.1.0+1", true)] {
            assert_eq!(Capabilities::documentdb(engine).has_unions(), has_unions, "{engine}");
        }
    }
}
