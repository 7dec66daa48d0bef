//! What the archiving tasks of one collection share: its layout, its store and its metrics.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use metrics::{Counter, counter};
use mongodb::Database;
use tokio::sync::{Mutex, Semaphore};

use super::store::{Store, StoreError, owner};
use crate::{
    catalog::Catalog,
    model::{Alteration, Archive, FailureKind, Layout, Namespace},
    value::Millis,
};

/// How often the cached layout is looked at for work.
pub const TICK: Duration = Duration::from_millis(250);
/// How long a task that has nothing to do waits before it looks again.
pub const IDLE: Duration = Duration::from_secs(1);
/// A stalled network volume gives no error, so the check of a store needs a time limit.
const STORE_TIMEOUT: Duration = Duration::from_secs(60);

/// A store, its identity, and when it was last found to be this catalog's.
type CheckedStore = (Store, String, Instant);

/// What the archivers of one proxy share. The permits bound its memory and its connections.
pub struct Shared {
    stores: RefCell<HashMap<String, Rc<Mutex<Option<CheckedStore>>>>>,
    pub dumps: Semaphore,
    pub snapshots: Semaphore,
    pub streams: Semaphore,
}

impl Shared {
    pub fn new() -> Self {
        let [dumps, snapshots, streams] = [1, 1, 2].map(Semaphore::new);
        Shared { stores: RefCell::default(), dumps, snapshots, streams }
    }
}

pub struct Archiver {
    pub shared: Rc<Shared>,
    pub catalog: Arc<Catalog>,
    pub namespace: Namespace,
    /// When the oldest retired collection that awaits its archive was first seen.
    pub waiting_since: Cell<Option<Millis>>,
    /// Every change before this time is in the store.
    pub streamed_until: Cell<Millis>,
    pub failures: Counter,
    pub gaps: Counter,
    written: Counter,
}

impl Archiver {
    pub fn new(catalog: &Arc<Catalog>, shared: &Rc<Shared>, namespace: &Namespace) -> Self {
        let labels = [("namespace", namespace.to_string())];
        Archiver {
            shared: shared.clone(),
            catalog: catalog.clone(),
            namespace: namespace.clone(),
            waiting_since: Cell::new(None),
            streamed_until: Cell::new(catalog.upstream.now()),
            failures: counter!("mongoroll_archive_failures_total", &labels),
            gaps: counter!("mongoroll_archive_stream_gaps_total", &labels),
            written: counter!("mongoroll_archive_written_bytes_total", &labels),
        }
    }

    pub fn db(&self) -> Database {
        self.catalog.upstream.client().database(self.namespace.db())
    }

    /// Tells operators of something that has not reached the archive, and never will.
    pub fn note_gap(&self, cause: &str) {
        self.catalog.failures.note(&self.namespace, FailureKind::ArchiveGap, cause);
    }

    pub fn now(&self) -> Millis {
        self.catalog.upstream.now()
    }

    pub fn layout(&self) -> Result<Arc<Layout>> {
        self.catalog.layout(&self.namespace).context("the collection has left the catalog")
    }

    /// The layout with every change stored before this call.
    pub async fn latest_layout(&self) -> Result<Arc<Layout>> {
        self.catalog.refresh().await?;
        self.layout()
    }

    pub fn archive(&self) -> Option<Archive> {
        self.catalog.layout(&self.namespace)?.coming_rule().archive.clone()
    }

    /// Whether the collection is being dropped or renamed, so that the layout may not say what it consists of.
    pub fn is_being_replaced(&self, layout: &Layout) -> bool {
        matches!(layout.altering, Some(Alteration::Drop { .. }))
            || self.catalog.snapshot().freezing(&self.namespace).is_some_and(|from| from.renamed_to().is_some())
    }

    /// The store at `url`, if it is still the one that was found to be this catalog's within the length of a lease.
    pub async fn store(&self, url: &str) -> Result<Store> {
        let slot = self.shared.stores.borrow_mut().entry(url.to_owned()).or_default().clone();
        let mut cached = slot.lock().await;
        let checking = async {
            // A failed check leaves the slot empty, so the next one opens the store anew, with fresh credentials.
            let store = match cached.take() {
                Some((store, identity, found)) => {
                    let is_recent = found.elapsed() < self.catalog.lease_length();
                    if is_recent && owner::identity(&store).await?.as_ref() == Some(&identity) {
                        return Ok((store, identity, found));
                    }
                    store
                }
                None => Store::open(url)?,
            };
            owner::own(&store, &self.catalog).await.map(|identity| (store, identity, Instant::now()))
        };
        let hangs = |_| StoreError(format!("{url} does not answer"));
        let checked = tokio::time::timeout(STORE_TIMEOUT, checking).await.map_err(hangs)??;
        let mut store = cached.insert(checked).0.clone();
        store.written = self.written.clone();
        Ok(store)
    }
}
