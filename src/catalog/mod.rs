//! The catalog: the layout of every rolling collection. It is stored in a database of its own, and each proxy caches it
//! as a [`Snapshot`]. A request works from one snapshot, which it holds with a [`Pin`].
//!
//! A proxy stores a change, and then announces it by raising the *epoch*, a counter that all proxies watch. Each of them
//! reads the catalog again and writes the new epoch into its lease. The change has *settled* once all have done so
//! and ended their older requests, or lost their leases. That is why a proxy with a lease may trust its cache.

mod clock;
mod filters;
mod format;
mod generations;
mod late_writes;
mod lease;
mod marks;
mod member;
mod pin;
mod records;
mod reports;
mod settle;
mod signals;
mod snapshot;
mod store;
#[cfg(test)]
mod tests;
mod watches;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use arc_swap::ArcSwap;
use bson::{Bson, Document, RawDocumentBuf, doc, oid::ObjectId};
use dashmap::DashMap;
use futures_util::TryStreamExt;
use mongodb::{
    Collection,
    action::Find,
    options::{CollectionOptions, ReadConcern, ReturnDocument, WriteConcern},
};
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, Notify, watch};

pub use self::{
    format::NewerFormat,
    generations::{Generation, Generations, PeriodId},
    marks::Marked,
    pin::Pin,
    records::{BasesChecked, Mark},
    snapshot::Snapshot,
};
use self::{lease::Lease, pin::Pins, store::Store};
pub use crate::model::Level;
use crate::{
    model::{Format, Layout, Namespace, ProxyId, Rule, Template},
    upstream::{ElectedPrimary, Upstream, refusal_of},
    value::Doc,
    wire::{Code, WriteReply},
};

/// How long one operation on the catalog may take.
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Catalog {
    pub upstream: Arc<Upstream>,
    /// This process, as the leases and the owners of layouts name it.
    pub id: ProxyId,
    pub failures: reports::Failures,
    db: Store,
    snapshot: ArcSwap<Snapshot>,
    /// Notified whenever the snapshot gains a layout or a later version of one.
    installed: watch::Sender<()>,
    /// Every change announced up to this epoch is in the snapshot.
    epoch: AtomicI64,
    /// The [`Catalog::elections`] under which the snapshot was read.
    read_under: AtomicU64,
    /// How many refreshes have begun, and the number of the last that succeeded. Callers that wait together share one.
    refreshes: AtomicU64,
    refreshed: Mutex<u64>,
    lease: Lease,
    /// Wakes [`Catalog::keep_lease`] when there is a new epoch to acknowledge.
    wake: Notify,
    /// This proxy is tailing the collection of signals.
    listening: AtomicBool,
    /// See [`Catalog::begin_serving`].
    serves: AtomicBool,
    pins: Pins,
    marks: marks::Marks,
    /// For each collection and level, the latest version known to have settled.
    settled: DashMap<(Namespace, Level), i64>,
}

/// Gives `operation` up after [`TIMEOUT`]. It would otherwise hang for as long as the database takes no writes.
async fn with_timeout<T>(operation: impl IntoFuture<Output = mongodb::error::Result<T>>) -> Result<T> {
    let outcome = tokio::time::timeout(TIMEOUT, operation).await.context("the catalog does not answer")?;
    Ok(outcome.map_err(|error| *error.kind)?)
}

async fn find_all<T: DeserializeOwned + Send + Sync>(find: Find<'_, T>) -> Result<Vec<T>> {
    with_timeout(async { find.await?.try_collect().await }).await
}

impl Catalog {
    /// Reads the catalog in database `name`. Until [`Catalog::keep_lease`] runs, nothing is written.
    pub async fn open(upstream: Arc<Upstream>, name: &str, lease: Duration) -> Result<Arc<Self>> {
        let catalog = Arc::new(Catalog {
            db: Store::new(upstream.client(), name),
            upstream,
            id: ProxyId::new(),
            failures: Default::default(),
            snapshot: ArcSwap::default(),
            installed: watch::Sender::new(()),
            epoch: AtomicI64::new(0),
            read_under: AtomicU64::new(0),
            refreshes: AtomicU64::new(0),
            refreshed: Mutex::new(0),
            lease: Lease::new(lease),
            wake: Notify::new(),
            listening: AtomicBool::new(false),
            serves: AtomicBool::new(false),
            pins: Pins::default(),
            marks: Default::default(),
            settled: DashMap::new(),
        });
        catalog.upstream.examine(name).await?;
        catalog.upstream.read_clock().await?;
        catalog.choose_format().await?;
        catalog.choose_concerns().await;
        catalog.refresh().await?;
        catalog.recall_clock().await?;
        Ok(catalog)
    }

    /// The name of the database that holds the catalog.
    pub fn name(&self) -> &str {
        self.db.name()
    }

    fn layouts(&self) -> Collection<RawDocumentBuf> {
        self.db.collection("collections")
    }

    /// Single values and records that concern the whole catalog, each under an `_id` of its own.
    fn state<T: Send + Sync>(&self) -> Collection<T> {
        self.db.collection("state")
    }

    async fn state_value(&self, id: &str) -> Result<Bson> {
        let stored: Option<Document> = with_timeout(self.state().find_one(doc! { "_id": id })).await?;
        Ok(stored.and_then(|mut stored| stored.remove("value")).unwrap_or_default())
    }

    async fn set_state_value(&self, id: &str, value: Bson) -> Result<()> {
        let (state, set) = (self.state::<Document>(), doc! { "$set": { "value": value } });
        with_timeout(state.update_one(doc! { "_id": id }, set).upsert(true)).await.map(drop)
    }

    /// A collection whose reads see the latest write, and whose writes do not wait for a majority.
    fn unreplicated<T: Send + Sync>(&self, name: &str) -> Collection<T> {
        let options =
            CollectionOptions::builder().read_concern(ReadConcern::local()).write_concern(WriteConcern::nodes(1));
        self.db.collection_with_options(name, options.build())
    }

    /// What this proxy knows now, with no promise that it is current.
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshot.load_full()
    }

    pub fn layout(&self, namespace: &Namespace) -> Option<Arc<Layout>> {
        self.snapshot.load().layout(namespace).cloned()
    }

    /// Brings the snapshot up to date with everything stored before this call.
    pub async fn refresh(&self) -> Result<()> {
        let wanted = self.refreshes.load(SeqCst) + 1;
        let mut refreshed = self.refreshed.lock().await;
        if *refreshed >= wanted {
            return Ok(());
        }
        let number = self.refreshes.fetch_add(1, SeqCst) + 1;
        let (elections, epoch) = (self.elections(), self.stored_epoch().await?);
        if elections == self.read_under.load(SeqCst) {
            self.install_later(&self.layouts()).await?;
        } else {
            // The new primary may have rolled changes back, and their versions will be used again.
            let layouts = self.read_later(&self.layouts(), &Snapshot::default()).await?;
            self.snapshot.rcu(|old| Snapshot::default().with_target_format(old.target_format).with(&layouts));
            self.settled.clear();
            self.read_under.store(elections, SeqCst);
            self.installed.send_replace(());
        }
        self.choose_concerns().await;
        if self.epoch.swap(epoch, SeqCst) != epoch {
            self.wake.notify_one();
        }
        *refreshed = number;
        Ok(())
    }

    /// Takes those of `layouts` into the snapshot that it has only in an earlier version.
    async fn install_later(&self, layouts: &Collection<RawDocumentBuf>) -> Result<()> {
        let later = self.read_later(layouts, &self.snapshot()).await?;
        if !later.is_empty() {
            self.install(&later);
        }
        Ok(())
    }

    async fn read_later(&self, layouts: &Collection<RawDocumentBuf>, known: &Snapshot) -> Result<Vec<Arc<Layout>>> {
        let mut changed = self.stored_versions(layouts).await?;
        changed.retain(|namespace, version| *version > known.version(namespace));
        let changed: Vec<_> = changed.keys().map(Namespace::as_str).collect();
        if changed.is_empty() {
            return Ok(Vec::new());
        }
        let stored = find_all(layouts.find(doc! { "_id": { "$in": changed } })).await?;
        stored.iter().map(|stored| decode(stored, &self.snapshot())).collect()
    }

    /// Whether an election may have rolled back what the snapshot has.
    fn is_doubtful(&self) -> bool {
        self.elections() != self.read_under.load(SeqCst)
    }

    /// The version of each stored layout. Takes note of the catalog's format, which is the highest of any entry.
    async fn stored_versions(&self, layouts: &Collection<RawDocumentBuf>) -> Result<HashMap<Namespace, i64>> {
        #[derive(serde::Deserialize)]
        struct Entry {
            _id: Namespace,
            version: i64,
            format: Format,
        }
        let entries = layouts.clone_with_type::<Entry>();
        let entries = find_all(entries.find(doc! {}).projection(doc! { "version": 1, "format": 1 })).await?;
        let format = entries.iter().map(|entry| entry.format).max().unwrap_or_default();
        ensure!(format <= Format::NEWEST, NewerFormat(format));
        self.learn_format(format);
        let layouts = entries.into_iter().filter(|entry| entry._id.as_str() != format::MARKER);
        Ok(layouts.map(|entry| (entry._id, entry.version)).collect())
    }

    /// Stores again what the catalog has lost, as after a restore, and completes an upgrade that was cut short.
    pub async fn restore_lost(&self) -> Result<()> {
        self.store_format().await?;
        self.restore_layouts().await?;
        self.complete_upgrade().await.map(drop)
    }

    /// Stores again the layouts that the catalog lacks, or has only in an earlier version.
    async fn restore_layouts(&self) -> Result<()> {
        let (read_under, known) = (self.read_under.load(SeqCst), self.snapshot());
        let stored = self.stored_versions(&self.layouts()).await?;
        for layout in known.entries().filter(|layout| stored.get(&layout.namespace) < Some(&layout.version)) {
            // A rollback is no loss, since it takes the data back too.
            self.upstream.read_clock().await?;
            if self.elections() != read_under {
                return self.refresh().await;
            }
            let cause = Some("the catalog lost its entry, or went back in time".to_owned());
            let mut kept =
                Layout { version: layout.version + 1, mismatch: cause, owner: None, ..Layout::clone(layout) };
            kept.forget_zones(|_| true);
            kept.alter();
            let older = doc! { "_id": layout.namespace.as_str(), "version": { "$lt": layout.version } };
            with_timeout(self.layouts().replace_one(older, encode(&kept)?).upsert(true)).await?;
            tracing::warn!(namespace = %layout.namespace, "stored the catalog's entry again; nothing is destroyed \
                until you run `mongoroll repair`");
            self.install(&[kept.into()]);
            self.announce().await?;
        }
        Ok(())
    }

    /// Whether `mongoroll pause` was run without a name, so that collections that start to roll are paused too.
    pub async fn pauses_all(&self) -> Result<bool> {
        Ok(self.state_value("paused").await?.as_bool().unwrap_or(false))
    }

    pub async fn pause_all(&self, paused: bool) -> Result<()> {
        self.set_state_value("paused", paused.into()).await?;
        self.refresh().await
    }

    async fn refresh_if_announced(&self) -> Result<()> {
        let is_current = self.stored_epoch().await? == self.epoch.load(SeqCst) && !self.is_doubtful();
        if is_current { Ok(()) } else { self.refresh().await }
    }

    async fn stored_epoch(&self) -> Result<i64> {
        Ok(self.state_value("epoch").await?.as_i64().unwrap_or(0))
    }

    /// Tells every proxy to read the catalog again. Gives the epoch that they will acknowledge.
    pub async fn announce(&self) -> Result<i64> {
        let state = self.state::<Document>();
        let raise = state.find_one_and_update(doc! { "_id": "epoch" }, doc! { "$inc": { "value": 1_i64 } });
        let raised = with_timeout(raise.upsert(true).return_document(ReturnDocument::After)).await?;
        self.signal();
        Ok(raised.context("the epoch is missing")?.get_i64("value")?)
    }

    fn install(&self, layouts: &[Arc<Layout>]) {
        self.snapshot.rcu(|snapshot| snapshot.with(layouts));
        self.installed.send_replace(());
    }

    /// Waits until `namespace` has a later layout than `version`, or for `limit` at most.
    pub async fn changed(&self, namespace: &Namespace, version: i64, limit: Duration) {
        let mut installed = self.installed.subscribe();
        let later = installed.wait_for(|()| self.snapshot.load().version(namespace) > version);
        if tokio::time::timeout(limit, later).await.is_err() {
            // A change that nobody had to wait for may not have been announced.
            self.refresh().await.ok();
        }
    }

    /// The first layout of a collection. It is not stored until [`Catalog::add`].
    pub async fn new_layout(&self, namespace: &Namespace, rule: &Rule, template: Template) -> Layout {
        let longest_name = self.upstream.can().await.longest_name(namespace.db());
        let layout = Layout::new(namespace.clone(), rule.clone(), template, longest_name);
        Layout { format: self.snapshot.load().target_format, ..layout }
    }

    /// Stores the first layout of a rolling collection, unless another proxy has just done so.
    pub async fn add(&self, layout: Layout) -> Result<()> {
        if let Some(unrolled) = self.snapshot().entry(layout.namespace.as_str()).filter(|entry| entry.is_unrolled()) {
            let again = Layout { version: unrolled.version + 1, routing_version: unrolled.version + 1, ..layout };
            let unchanged = doc! { "_id": again.namespace.as_str(), "version": unrolled.version };
            with_timeout(self.layouts().replace_one(unchanged, encode(&again)?)).await?;
            return self.refresh().await;
        }
        let documents = crate::array![Doc::at(encode(&layout)?.as_bytes())];
        let concern = bson::serialize_to_raw_document_buf(&self.db.write_concern().cloned().unwrap_or_default())?;
        let insert = crate::doc! { "insert": self.layouts().name(), "documents": documents };
        let insert = insert.with("writeConcern", Doc::at(concern.as_bytes()));
        match tokio::time::timeout(TIMEOUT, self.upstream.run(self.name(), insert)).await? {
            Err(error) if !refusal_of(&error).is_some_and(|error| Code::DuplicateKey.is_in(error)) => Err(error),
            _ => self.refresh().await,
        }
    }

    /// Edits the latest layout and stores it by compare-and-set. `edit` sees the version already raised, and runs again
    /// if another proxy stored a change first. The change is not announced.
    pub async fn change(&self, namespace: &Namespace, mut edit: impl FnMut(&mut Layout)) -> Result<Arc<Layout>> {
        let edit = |layout: &mut Layout| {
            edit(layout);
            Ok(())
        };
        self.try_change_on(None, namespace, edit).await
    }

    /// [`Catalog::change`] that relies on earlier writes to `primary`, and so fails after an election.
    pub async fn change_on(
        &self,
        primary: Option<&ElectedPrimary>,
        namespace: &Namespace,
        mut edit: impl FnMut(&mut Layout),
    ) -> Result<Arc<Layout>> {
        let edit = |layout: &mut Layout| {
            edit(layout);
            Ok(())
        };
        self.try_change_on(primary, namespace, edit).await
    }

    /// [`Catalog::change`] with an `edit` that can refuse.
    pub async fn try_change(
        &self,
        namespace: &Namespace,
        edit: impl FnMut(&mut Layout) -> Result<()>,
    ) -> Result<Arc<Layout>> {
        self.try_change_on(None, namespace, edit).await
    }

    /// [`Catalog::change_on`] with an `edit` that can refuse.
    pub async fn try_change_on(
        &self,
        primary: Option<&ElectedPrimary>,
        namespace: &Namespace,
        mut edit: impl FnMut(&mut Layout) -> Result<()>,
    ) -> Result<Arc<Layout>> {
        loop {
            let elections = self.elections();
            if self.is_doubtful() {
                self.refresh().await?;
            }
            let old = self.layout(namespace).with_context(|| format!("{namespace} is not in the catalog"))?;
            let mut new = Layout { version: old.version + 1, ..Layout::clone(&old) };
            edit(&mut new)?;
            new.note_aliases();
            new.revision = (new.format >= Format::V2).then(ObjectId::new);
            if Box::pin(self.replace_layout(primary, &old, &new)).await? {
                let new = Arc::new(new);
                match self.elections() == elections {
                    true => self.install(std::slice::from_ref(&new)),
                    false => self.refresh().await?,
                }
                return Ok(new);
            }
            self.refresh().await?;
            let is_stuck = || self.layout(namespace).is_some_and(|known| Arc::ptr_eq(&known, &old));
            if is_stuck() {
                self.restore_layouts().await?;
            }
            if is_stuck() {
                // The catalog has another layout under the same version, so all is read anew.
                self.read_under.store(u64::MAX, SeqCst);
            }
        }
    }

    /// Stores `new` if the catalog still has `old`, and says whether it did.
    async fn replace_layout(&self, primary: Option<&ElectedPrimary>, old: &Layout, new: &Layout) -> Result<bool> {
        let unchanged = doc! { "_id": old.namespace.as_str(), "version": old.version, "revision": old.revision };
        let (layouts, new) = (self.layouts(), encode(new)?);
        let Some(ElectedPrimary { member, .. }) = primary else {
            return Ok(with_timeout(layouts.replace_one(unchanged, new)).await?.matched_count == 1);
        };
        // The driver would take a `replace_one` to the next primary, as a retry or after waiting for one.
        let unchanged = bson::serialize_to_raw_document_buf(&unchanged)?;
        let concern = bson::serialize_to_raw_document_buf(&self.db.write_concern().cloned().unwrap_or_default())?;
        let statement = crate::doc! { "q": Doc::at(unchanged.as_bytes()), "u": Doc::at(new.as_bytes()) };
        let update = crate::doc! { "update": layouts.name(), "updates": crate::array![statement] };
        let update = update.with("writeConcern", Doc::at(concern.as_bytes()));
        self.upstream.ensure_no_election_since(primary)?;
        let sent = tokio::time::timeout(TIMEOUT, self.upstream.run_on(member, self.name(), update)).await;
        // Callers take a refusal for one of their own commands on a period.
        let reply = sent.context("the catalog does not answer")?.map_err(|error| anyhow!("{error:#}"))?;
        Ok(WriteReply(reply.as_doc()).count() == 1)
    }
}

fn encode(layout: &Layout) -> Result<RawDocumentBuf> {
    Ok(bson::serialize_to_raw_document_buf(layout)?)
}

fn decode(stored: &RawDocumentBuf, known: &Snapshot) -> Result<Arc<Layout>> {
    let entry = Doc::at(stored.as_bytes()).context("the catalog has a malformed entry")?;
    let (name, format) = (entry.str("_id").unwrap_or_default(), Format(entry.int("format").unwrap_or(0).try_into()?));
    ensure!(format <= Format::NEWEST, NewerFormat(format));
    let mut layout: Layout = bson::deserialize_from_slice(stored.as_bytes())
        .with_context(|| format!("the catalog's entry for {name} is damaged"))?;
    ensure!(layout.periods.iter().any(|period| period.is_open()), "the catalog's entry for {name} has no open period");
    // This mends a list with several open periods, which 0.1.0 could store.
    layout.edit_periods(|_| {});
    if let Some(old) = known.layout(&layout.namespace) {
        filters::share(&mut layout, old);
    }
    Ok(Arc::new(layout))
}
