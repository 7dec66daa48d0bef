//! Pins: which layouts the requests, cursors and transactions of this proxy still work from.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use slab::Slab;

use super::{Catalog, Snapshot};
use crate::model::Namespace;

/// How much of a proxy's earlier work a change waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// None: new requests use the change.
    Seen,
    /// Writes in flight.
    Write,
    /// Reads, cursors and transactions as well.
    Read,
}

struct Held {
    snapshot: Arc<Snapshot>,
    /// None for a transaction, which may go on to any collection.
    namespace: Option<Namespace>,
    level: Level,
}

#[derive(Clone, Default)]
pub(super) struct Pins(Arc<Mutex<Slab<Held>>>);

impl Pins {
    pub fn has_write(&self) -> bool {
        self.0.lock().iter().any(|(_, held)| held.level == Level::Write)
    }
}

/// The oldest version of one collection that work of one level still uses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Behind {
    pub namespace: Namespace,
    pub level: Level,
    pub version: i64,
}

impl Behind {
    /// Whether this keeps `version` of `namespace` from settling at `level`.
    pub fn blocks(&self, namespace: &Namespace, version: i64, level: Level) -> bool {
        self.namespace == *namespace && self.version < version && self.level <= level
    }
}

/// Holds back the settling of later versions until it is dropped.
pub struct Pin {
    pub snapshot: Arc<Snapshot>,
    /// The unbroken stretch of lease under which it was taken, if any.
    term: Option<u64>,
    pins: Pins,
    key: usize,
}

impl Pin {
    /// Stops holding back changes that wait only for writes.
    pub fn lower_to_read(&self) {
        self.pins.0.lock()[self.key].level = Level::Read;
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.pins.0.lock().remove(self.key);
    }
}

impl Catalog {
    /// Pins the current snapshot. Without a lease, that means reading the catalog first.
    pub async fn pin(&self, namespace: Option<&Namespace>, level: Level) -> Result<Pin> {
        let term = self.lease.term();
        if term.is_none() {
            Box::pin(self.refresh()).await?;
        }
        // Loaded under the lock, so that no acknowledgement can miss this pin.
        let mut pins = self.pins.0.lock();
        let snapshot = self.snapshot();
        let key = pins.insert(Held { snapshot: snapshot.clone(), namespace: namespace.cloned(), level });
        Ok(Pin { snapshot, term, pins: self.pins.clone(), key })
    }

    /// Whether the other proxies have had to respect `pin` ever since it was taken.
    pub fn covers(&self, pin: &Pin) -> bool {
        pin.term.is_some() && pin.term == self.lease.term()
    }

    /// Whether `pin` was taken under a lease that has since lapsed.
    pub fn has_lapsed(&self, pin: &Pin) -> bool {
        pin.term.is_some() && !self.covers(pin)
    }

    /// What this proxy cannot acknowledge yet.
    pub(super) fn behind(&self) -> Vec<Behind> {
        let pins = self.pins.0.lock();
        let current = self.snapshot();
        let mut oldest = BTreeMap::new();
        for (_, held) in pins.iter().filter(|(_, held)| !Arc::ptr_eq(&held.snapshot, &current)) {
            let all = held.namespace.is_none().then(|| current.entries().map(|layout| &layout.namespace));
            for namespace in held.namespace.iter().chain(all.into_iter().flatten()) {
                let version = held.snapshot.version(namespace);
                if version < current.version(namespace) {
                    let least = oldest.entry((namespace.clone(), held.level)).or_insert(version);
                    *least = version.min(*least);
                }
            }
        }
        oldest.into_iter().map(|((namespace, level), version)| Behind { namespace, level, version }).collect()
    }
}
