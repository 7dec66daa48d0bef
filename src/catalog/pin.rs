//! Pins: which layouts the requests, cursors and transactions of this proxy still work from.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use slab::Slab;

use super::{Catalog, Snapshot};
use crate::model::{Level, Namespace};

pub(super) struct Pinned {
    snapshot: Arc<Snapshot>,
    /// None for a transaction, which may go on to any collection.
    namespace: Option<Namespace>,
    pub(super) level: Level,
}

pub(super) type Pins = Arc<Mutex<Slab<Pinned>>>;

/// The oldest version of one collection that work of one level still uses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VersionInUse {
    pub namespace: Namespace,
    pub level: Level,
    pub version: i64,
}

/// A request's hold on one snapshot of the layouts. No later version settles until the pin is dropped.
pub struct Pin {
    pub snapshot: Arc<Snapshot>,
    /// The [`Catalog::term`] in which it was taken; none without a lease.
    term: Option<u64>,
    pins: Pins,
    key: usize,
}

impl Pin {
    /// Stops holding back changes that wait only for writes.
    pub fn lower_to_read(&self) {
        self.pins.lock()[self.key].level = Level::Read;
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.pins.lock().remove(self.key);
    }
}

impl Catalog {
    /// Pins the current snapshot. Without a lease, that means reading the catalog first.
    pub async fn pin(&self, namespace: Option<&Namespace>, level: Level) -> Result<Pin> {
        if let Some(pin) = self.pin_if_leased(namespace, level) {
            return Ok(pin);
        }
        self.refresh().await?;
        Ok(self.pin_snapshot(None, namespace, level))
    }

    pub fn pin_if_leased(&self, namespace: Option<&Namespace>, level: Level) -> Option<Pin> {
        self.term().map(|term| self.pin_snapshot(Some(term), namespace, level))
    }

    pub(super) fn pin_snapshot(&self, term: Option<u64>, namespace: Option<&Namespace>, level: Level) -> Pin {
        // The snapshot is loaded under the lock, so that no acknowledgement of a later one can miss this pin.
        let mut pins = self.pins.lock();
        let snapshot = self.snapshot();
        let key = pins.insert(Pinned { snapshot: snapshot.clone(), namespace: namespace.cloned(), level });
        Pin { snapshot, term, pins: self.pins.clone(), key }
    }

    /// Whether this proxy has had its lease ever since `pin` was taken, so that the others have waited for the pin.
    pub fn covers(&self, pin: &Pin) -> bool {
        pin.term.is_some() && pin.term == self.term()
    }

    /// Whether `pin` was taken under a lease that has since lapsed.
    pub fn has_lapsed(&self, pin: &Pin) -> bool {
        pin.term.is_some() && !self.covers(pin)
    }

    /// The outdated layouts that this proxy's pins still use. It reports them in its lease, and changes wait for them.
    pub(super) fn old_versions_in_use(&self) -> Vec<VersionInUse> {
        let pins = self.pins.lock();
        let current = self.snapshot();
        let mut oldest = BTreeMap::new();
        for (_, pinned) in pins.iter().filter(|(_, pinned)| !Arc::ptr_eq(&pinned.snapshot, &current)) {
            let all = pinned.namespace.is_none().then(|| current.entries().map(|layout| &layout.namespace));
            for namespace in pinned.namespace.iter().chain(all.into_iter().flatten()) {
                let version = pinned.snapshot.version(namespace);
                if version < current.version(namespace) {
                    let least = oldest.entry((namespace.clone(), pinned.level)).or_insert(version);
                    *least = version.min(*least);
                }
            }
        }
        oldest.into_iter().map(|((namespace, level), version)| VersionInUse { namespace, level, version }).collect()
    }
}
