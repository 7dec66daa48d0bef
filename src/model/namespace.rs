//! The name of a collection, with its database.

use std::{borrow::Borrow, fmt, sync::Arc};

use serde::{Deserialize, Serialize};

/// `db.collection`. A database name has no dot, so the first one divides the two.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Namespace(Arc<str>);

impl Namespace {
    pub fn new(db: &str, collection: &str) -> Self {
        Namespace([db, ".", collection].concat().into())
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (db, collection) = text.split_once('.')?;
        (!db.is_empty() && !collection.is_empty()).then(|| Namespace(text.into()))
    }

    pub fn db(&self) -> &str {
        self.0.split_once('.').unwrap_or_default().0
    }

    pub fn collection(&self) -> &str {
        self.0.split_once('.').unwrap_or_default().1
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Another collection in the same database.
    pub fn sibling(&self, collection: &str) -> Self {
        Self::new(self.db(), collection)
    }

    /// Whether the server keeps this collection for itself.
    pub fn is_internal(&self) -> bool {
        matches!(self.db(), "admin" | "local" | "config")
            || self.collection().starts_with("system.")
            || self.collection().starts_with("enxcol_.")
            || self.0.contains(['$', '\0'])
    }
}

impl Borrow<str> for Namespace {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}
