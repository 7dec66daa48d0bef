//! A clerk: runs one collection's duties in this proxy, tries them again, and says how they stand.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use metrics::{Counter, counter, gauge};
use strum::{EnumIter, IntoEnumIterator, IntoStaticStr};
use tokio::sync::{Mutex, Semaphore};

use super::{
    TICK, backlog,
    claim::Claim,
    inventory::Inventory,
    period, prune,
    store::{Store, StoreError, owner},
    stream,
};
use crate::{
    catalog::Catalog,
    model::{Alteration, Archive, Layout, Namespace},
    value::Millis,
};

/// How long a duty that does not apply waits before it looks again.
pub const IDLE: Duration = Duration::from_secs(1);
/// A stalled network volume gives no error.
const STORE_PATIENCE: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, PartialEq, Eq, Hash, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Duty {
    Probe,
    Inventory,
    Backlog,
    Periods,
    Changes,
    Snapshot,
    Prune,
}

/// A store, its identity, and when it was last found to be this catalog's.
type Owned = Option<(Store, String, Instant)>;

/// What the clerks of one proxy share. The permits bound its memory and its connections.
pub struct Office {
    catalog: Arc<Catalog>,
    stores: RefCell<HashMap<String, Rc<Mutex<Owned>>>>,
    pub dumps: Semaphore,
    pub snapshots: Semaphore,
    pub streams: Semaphore,
}

impl Office {
    pub fn new(catalog: Arc<Catalog>) -> Self {
        let [dumps, snapshots, streams] = [1, 1, 2].map(Semaphore::new);
        Office { catalog, stores: RefCell::default(), dumps, snapshots, streams }
    }
}

struct Failure {
    /// Its message without the ids and times that differ from try to try.
    gist: String,
    is_the_stores: bool,
}

pub struct Clerk {
    pub office: Rc<Office>,
    pub catalog: Arc<Catalog>,
    pub namespace: Namespace,
    /// When the oldest leftover that awaits its archive was first seen.
    pub waiting_since: Cell<Option<Millis>>,
    /// Every change before this time is in the store.
    pub streamed_until: Cell<Millis>,
    pub failures: Counter,
    written: Counter,
    /// The duties whose last try failed.
    failing: RefCell<HashMap<Duty, Failure>>,
    has_probed: Cell<bool>,
}

impl Clerk {
    pub fn start(office: &Rc<Office>, namespace: &Namespace) -> Rc<Self> {
        let labels = [("namespace", namespace.to_string())];
        counter!("mongoroll_archive_stream_gaps_total", &labels).increment(0);
        let clerk = Rc::new(Clerk {
            office: office.clone(),
            catalog: office.catalog.clone(),
            namespace: namespace.clone(),
            waiting_since: Cell::new(None),
            streamed_until: Cell::new(office.catalog.upstream.now()),
            failures: counter!("mongoroll_archive_failures_total", &labels),
            written: counter!("mongoroll_archive_written_bytes_total", &labels),
            failing: RefCell::default(),
            has_probed: Cell::new(false),
        });
        for duty in Duty::iter() {
            tokio::task::spawn_local(clerk.clone().repeat(duty));
        }
        clerk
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
    pub fn is_in_flux(&self, layout: &Layout) -> bool {
        matches!(layout.altering, Some(Alteration::Drop { .. }))
            || self.catalog.snapshot().freezing(&self.namespace).is_some_and(|from| from.renamed_to().is_some())
    }

    /// The store at `url`, if it is still the one that was found to be this catalog's within the length of a lease.
    pub async fn store(&self, url: &str) -> Result<Store> {
        let slot = self.office.stores.borrow_mut().entry(url.to_owned()).or_default().clone();
        let mut owned = slot.lock().await;
        let checking = async {
            // After a failure there is none, so that the credentials are read again.
            let store = match owned.take() {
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
        let checked = tokio::time::timeout(STORE_PATIENCE, checking).await.map_err(hangs)??;
        Ok(owned.insert(checked).0.clone().counting(self.written.clone()))
    }

    /// Lists the archives that a store has already, once for each store. The claim's state is that store's identity.
    async fn take_inventory(&self) -> Result<Duration> {
        let Some(archive) = self.archive() else { return Ok(IDLE) };
        let store = self.store(&archive.url).await?;
        let identity = owner::identity(&store).await?.context("the store has lost its marker")?;
        if Claim::<String>::peek(self, Duty::Inventory).await?.as_ref() != Some(&identity) {
            let work = async |claim: &mut Claim<String>| {
                Inventory::of(&self.catalog).add_existing(&store, &identity, &self.namespace).await?;
                claim.save(Some(identity.clone())).await
            };
            Claim::with(self, Duty::Inventory, work).await?;
        }
        Ok(self.catalog.lease_length() * 3)
    }

    /// Says how long to wait before the next time.
    async fn perform(&self, duty: Duty) -> Result<Duration> {
        match duty {
            Duty::Probe => match self.archive() {
                Some(archive) => self.store(&archive.url).await.map(|_| self.catalog.lease_length() * 3),
                None => Ok(IDLE),
            },
            Duty::Inventory => self.take_inventory().await,
            Duty::Backlog => backlog::watch(self).await,
            Duty::Periods => period::archive_pending(self).await,
            Duty::Changes => stream::store_changes(self).await,
            Duty::Snapshot => stream::store_snapshot(self).await,
            Duty::Prune => prune::prune(self).await,
        }
    }

    async fn repeat(self: Rc<Self>, duty: Duty) {
        let mut backoff = TICK;
        loop {
            self.catalog.await_lease().await;
            let started = Instant::now();
            let outcome = self.perform(duty).await;
            self.record(duty, outcome.as_ref().err());
            backoff = if outcome.is_ok() { TICK } else { self.catalog.lease_length().min(backoff * 2) };
            // Long work that fails at its end must not keep the database busy all the time.
            let is_heavy = matches!(duty, Duty::Periods | Duty::Snapshot);
            let rest = if is_heavy { started.elapsed().clamp(backoff, LONGEST_PAUSE) } else { backoff };
            tokio::time::sleep(outcome.unwrap_or(rest)).await;
        }
    }

    fn record(&self, duty: Duty, error: Option<&anyhow::Error>) {
        let (mut failing, namespace, name) = (self.failing.borrow_mut(), &self.namespace, <&str>::from(duty));
        self.has_probed.set(self.has_probed.get() || duty == Duty::Probe);
        match (error, failing.remove(&duty)) {
            (None, None) => {}
            (None, Some(_)) => tracing::info!(%namespace, duty = name, "archiving works again"),
            (Some(error), last) => {
                let message = format!("{error:#}");
                let gist = message.replace(|c: char| c.is_ascii_hexdigit(), "");
                if last.is_none_or(|last| last.gist != gist) {
                    tracing::warn!(%namespace, duty = name, "archiving failed and will be tried again: {message}");
                }
                self.failures.increment(1);
                failing.insert(duty, Failure { gist, is_the_stores: error.is::<StoreError>() });
            }
        }
    }

    pub fn report(&self) {
        let labels = [("namespace", self.namespace.to_string())];
        let age = |since: Option<Millis>| since.map_or(0.0, |since| (self.now() - since).max(0) as f64 / 1000.0);
        let pending = self.layout().map_or(0, |layout| period::pending(&layout).count());
        let streams = self.archive().is_some_and(|archive| archive.stream);
        gauge!("mongoroll_archive_pending_periods", &labels).set(pending as f64);
        gauge!("mongoroll_archive_lag_seconds", &labels).set(age(self.waiting_since.get()));
        gauge!("mongoroll_archive_stream_lag_seconds", &labels).set(age(streams.then(|| self.streamed_until.get())));
        if self.has_probed.get() {
            let is_down = self.failing.borrow().values().any(|failure| failure.is_the_stores);
            gauge!("mongoroll_archive_store_up", &labels).set(u8::from(!is_down));
        }
    }
}
