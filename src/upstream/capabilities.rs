//! What the upstream can do. The rest of the proxy asks this, and never for a product or version.

use crate::value::{Doc, DocBuf};

#[derive(Clone, PartialEq, Eq)]
pub enum Kind {
    Standalone,
    ReplicaSet(String),
    Router,
}

/// Amazon DocumentDB, by what its release has added.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct DocumentDb {
    has_unions: bool,
}

impl DocumentDb {
    /// Reads the answer to `getEngineVersion`. Releases up to 8.0.1 give only an engine's number, below 5.
    pub fn of_engine(version: &str) -> Self {
        let release: Vec<u32> = version.split(['.', '+']).take(3).map_while(|number| number.parse().ok()).collect();
        DocumentDb { has_unions: release[..] >= [8, 0, 3][..] }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Capabilities {
    pub kind: Kind,
    pub(super) wire_version: i32,
    pub(super) documentdb: Option<DocumentDb>,
}

impl Capabilities {
    /// Whether it has all that MongoDB has of: server-made sort keys, `$facet`, capped collections,
    /// cluster times, collection UUIDs, statement ids, cheap cursors and counts, and refusals that
    /// the proxy can rely on to the letter. Amazon DocumentDB has none of these.
    pub fn is_mongodb(&self) -> bool {
        self.documentdb.is_none()
    }

    pub fn is_router(&self) -> bool {
        self.kind == Kind::Router
    }

    pub fn has_transactions(&self) -> bool {
        self.kind != Kind::Standalone
    }

    /// Whether it has `$unionWith`, and `$lookup` with both a join and a pipeline.
    pub fn has_unions(&self) -> bool {
        self.documentdb.is_none_or(|release| release.has_unions)
    }

    /// The most bytes in the name of a collection of `db`.
    pub fn longest_name(&self, db: &str) -> usize {
        (if self.is_router() { 235_usize } else { 255 }).saturating_sub(db.len() + 1)
    }

    /// Whether `drop` can be told which collection it is meant for (6.0).
    pub fn drops_by_uuid(&self) -> bool {
        self.is_mongodb() && self.wire_version >= 17
    }

    /// Whether the `bulkWrite` command exists (8.0).
    pub fn has_bulk_write(&self) -> bool {
        self.is_mongodb() && self.wire_version >= 25
    }

    /// Whether a shard's process aborts on a retryable insert of several documents, if the same
    /// transaction number has written to another collection (8.0).
    pub fn needs_session_per_insert_target(&self) -> bool {
        self.is_router() && self.wire_version >= 25
    }

    /// Whether a duplicate key's error gives collation keys in hexadecimal, with the collation (6.0).
    pub fn encodes_collation_keys(&self) -> bool {
        self.wire_version >= 17
    }

    /// Whether a duplicate key's message says that a string is a collation key (7.0).
    pub fn names_collation_keys(&self) -> bool {
        self.wire_version >= 21
    }

    /// `command` as this upstream takes it. Amazon DocumentDB 5.0 refuses even the simple collation.
    pub(super) fn adapt(&self, command: DocBuf) -> DocBuf {
        let is_simple = |collation: Doc| collation.str("locale") == Some("simple");
        match self.documentdb.is_some_and(|_| self.wire_version < 25)
            && command.as_doc().doc("collation").is_some_and(is_simple)
        {
            true => command.as_doc().without(&["collation"]),
            false => command,
        }
    }
}
