//! The catalog's list of finished archives, by which one that is missing from its store is noticed.

use std::{collections::HashSet, time::Duration};

use anyhow::{Context, Result};
use bson::{Document, doc};
use futures_util::TryStreamExt;
use mongodb::{Collection, IndexModel};
use serde::Deserialize;

use super::{
    archiver::{Archiver, IDLE},
    db::{catalog_collection, count_expired, driver_error, first_expired},
    dump::{self, Manifest, Range},
    store::{Store, keys, owner},
    task::{Task, TaskLock},
};
use crate::{
    catalog::Catalog,
    model::{CLOCK_MARGIN, Layout, Namespace, READER_GRACE, Retired},
    value::Millis,
};

/// How long a drop waits for the store. Rolls of that collection wait too.
const DROP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
pub struct Entry {
    #[serde(rename = "_id")]
    pub id: String,
    pub namespace: Namespace,
    pub period: String,
    written: Millis,
    earliest_ms: Option<Millis>,
    latest_ms: Option<Millis>,
}

pub struct Inventory<'a> {
    catalog: &'a Catalog,
    entries: Collection<Entry>,
}

impl<'a> Inventory<'a> {
    pub fn of(catalog: &'a Catalog) -> Self {
        Inventory { catalog, entries: catalog_collection(catalog, "archive_inventory") }
    }

    async fn find(&self, filter: Document) -> Result<Vec<Entry>> {
        self.entries.find(filter).await.map_err(driver_error)?.try_collect().await.map_err(driver_error)
    }

    /// Lists an archive as being in the store with that identity, and as made from `source` if that is known.
    pub(super) async fn add(&self, manifest: &Manifest, store: &str, source: Option<&Retired>) -> Result<()> {
        let mut fields = doc! {
            "store": store,
            "namespace": manifest.namespace.as_str(),
            "period": &manifest.period,
            "written": manifest.written.as_millisecond(),
            "earliest_ms": manifest.earliest_ms,
            "latest_ms": manifest.latest_ms,
        };
        fields.extend(source.map(|retired| ("since".to_owned(), retired.since.into())));
        let adding = self.entries.update_one(doc! { "_id": &manifest.id }, doc! { "$set": fields });
        adding.upsert(true).await.map(drop).map_err(driver_error)
    }

    pub(super) async fn remove(&self, id: &str) -> Result<()> {
        self.entries.delete_many(doc! { "_id": id }).await.map(drop).map_err(driver_error)
    }

    pub(super) async fn remove_until(&self, namespace: &Namespace, written: Millis) -> Result<()> {
        let old = doc! { "namespace": namespace.as_str(), "written": { "$lte": written } };
        self.entries.delete_many(old).await.map(drop).map_err(driver_error)
    }

    pub(super) async fn made_from(&self, namespace: &Namespace, retired: &Retired) -> Result<Vec<Entry>> {
        self.find(doc! { "namespace": namespace.as_str(), "since": retired.since, "period": &retired.name }).await
    }

    /// Whether an intact archive of `retired` is in `store`, which must be the right one.
    pub(super) async fn is_stored(&self, store: &Store, namespace: &Namespace, retired: &Retired) -> Result<bool> {
        let identity = owner::check(store, self.catalog).await?;
        for entry in self.made_from(namespace, retired).await? {
            if dump::is_intact(store, namespace, &entry.id).await? {
                return Ok(true);
            }
        }
        let Some(manifest) = self.find_unlisted(store, namespace, retired).await? else { return Ok(false) };
        self.add(&manifest, &identity, Some(retired)).await.map(|()| true)
    }

    /// The archive that the first release, which keeps no inventory, has made of `retired`. The names of periods
    /// are used again, so its date, its count and its times must fit as well.
    async fn find_unlisted(&self, store: &Store, namespace: &Namespace, retired: &Retired) -> Result<Option<Manifest>> {
        let retired_after = retired.grace_until().map_or(0, |until| until - READER_GRACE - CLOCK_MARGIN);
        let listed =
            doc! { "namespace": namespace.as_str(), "since": { "$gt": 0 }, "written": { "$gte": retired_after } };
        let listed: HashSet<_> = self.find(listed).await?.into_iter().map(|entry| entry.id).collect();
        let could_be = |id: &str| keys::time_of_id(id) >= Some(retired_after) && !listed.contains(id);
        let (upstream, folders) = (&self.catalog.upstream, store.folders(&keys::archives(namespace)).await?);
        for folder in folders.iter().rev().filter(|folder| folder.filename().is_some_and(could_be)) {
            if let Some(manifest) = dump::manifest_in(store, folder).await?
                && manifest.period == retired.name
                && first_expired(upstream, namespace, retired).await?.is_some_and(|doc| manifest.spans(doc.as_doc()))
                && count_expired(upstream, namespace, retired).await? == manifest.documents()
                && dump::is_intact(store, namespace, &manifest.id).await?
            {
                return Ok(Some(manifest));
            }
        }
        Ok(None)
    }

    /// The archives that should be in `store` and reach into `range`, but are not there.
    pub async fn missing(&self, store: &Store, namespace: Option<&Namespace>, range: Range) -> Result<Vec<Entry>> {
        let mut filter = doc! { "store": { "$in": owner::expected_identities(store, self.catalog).await? } };
        filter.extend(namespace.map(|namespace| ("namespace".to_owned(), namespace.as_str().into())));
        let mut entries = self.find(filter.clone()).await?;
        let stored = dump::list(store, namespace).await?;
        let stored: HashSet<_> = stored.iter().flatten().map(|manifest| &manifest.id).collect();
        // An archive's entry goes before its files do, so one that was removed on purpose meanwhile has none now.
        let still_listed: HashSet<_> = self.find(filter).await?.into_iter().map(|entry| entry.id).collect();
        entries.retain(|entry| {
            let is_expected = still_listed.contains(&entry.id) && !self.has_outlived_retention(entry);
            is_expected && !stored.contains(&entry.id) && range.meets(entry.earliest_ms, entry.latest_ms)
        });
        Ok(entries)
    }

    /// The first release prunes such an archive and leaves its entry.
    fn has_outlived_retention(&self, entry: &Entry) -> bool {
        let retention =
            self.catalog.layout(&entry.namespace).and_then(|layout| Some(layout.rule.archive.as_ref()?.retention));
        retention.and_then(|retention| retention.edge(self.catalog.upstream.now())) >= Some(entry.written)
    }
}

/// Lists the archives that a store has already, as after an upgrade or a take-over. This is done once for each
/// store, and the task's state is that store's identity. Each run checks the store, so a fault shows early.
pub async fn add_existing(archiver: &Archiver) -> Result<Duration> {
    let Some(archive) = archiver.archive() else { return Ok(IDLE) };
    let (store, inventory) = (archiver.store(&archive.url).await?, Inventory::of(&archiver.catalog));
    let identity = owner::identity(&store).await?.context("the store has lost its marker")?;
    let work = async |lock: &mut TaskLock<String>| {
        let index = IndexModel::builder().keys(doc! { "namespace": 1, "since": 1 }).build();
        inventory.entries.create_index(index).await.map_err(driver_error)?;
        let (manifests, layout) =
            (dump::list(&store, Some(&archiver.namespace)).await?, archiver.latest_layout().await?);
        // An archive whose period still waits may yet be discarded.
        let may_go = |period: &str| layout.retired.iter().any(|retired| retired.unarchived && retired.name == period);
        for manifest in manifests.iter().flatten().filter(|manifest| !may_go(&manifest.period)) {
            inventory.add(manifest, &identity, None).await?;
        }
        lock.save(Some(identity.clone())).await
    };
    if TaskLock::<String>::peek(archiver, Task::Inventory).await?.as_ref() != Some(&identity) {
        TaskLock::with(archiver, Task::Inventory, work).await?;
    }
    Ok(archiver.catalog.lease_length() * 3)
}

/// The last check before `retired` is dropped: its archive is in the store now, and the store is the right one.
/// If not, `retired` awaits its archive again, and the archiver retries and reports from there on.
pub async fn confirm_before_drop(catalog: &Catalog, layout: &Layout, retired: &Retired) -> Result<()> {
    let Some(archive) = layout.coming_rule().archive.as_ref().filter(|_| retired.contents.is_some()) else {
        return Ok(());
    };
    let (url, namespace) = (archive.url.clone(), &layout.namespace);
    let check = async {
        // Opening reads files, and this thread serves clients.
        let store = tokio::task::spawn_blocking(move || Store::open(&url)).await??;
        let is_stored = Inventory::of(catalog).is_stored(&store, namespace, retired).await?;
        // A collection with nothing to archive gets no archive.
        let is_safe = is_stored || first_expired(&catalog.upstream, namespace, retired).await?.is_none();
        anyhow::ensure!(is_safe, "its archive has gone from {}", store.url);
        Ok(())
    };
    let outcome = tokio::time::timeout(DROP_TIMEOUT, check).await.context("the archive's store does not answer");
    let Err(error) = outcome.flatten() else { return Ok(()) };
    let await_archive = |layout: &mut Layout| {
        let has_archive = layout.coming_rule().archive.is_some();
        layout.retired.iter_mut().filter(|other| *other == retired).for_each(|other| other.unarchived = has_archive);
    };
    catalog.change(namespace, await_archive).await?;
    catalog.announce().await?;
    Err(error.context(format!("{} is not dropped, and waits for the archive again", retired.name)))
}
