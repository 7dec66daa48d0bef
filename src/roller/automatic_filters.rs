//! Building automatic key filters where this proxy's requests want them.
//!
//! A build takes no job, so it holds no roll back. It lists the filter as being built, waits until every write knows of
//! that, and then reads the keys. A write that could change them withdraws the filter, and the build is then in vain.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use bson::oid::ObjectId;
use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Collections, Roller, TICK};
use crate::{
    catalog::{Catalog, Level},
    doc,
    model::{FilterState, KeyCollector, KeyFilter, Layout, Namespace, Period, READER_GRACE},
    plan::{
        Routing,
        automatic_filters::{Demand, Wanted, scan_for_keys},
    },
    value::{Doc, Millis, path},
};

/// The filters of about this many documents are listed together, since each change writes the whole layout.
const BATCH_DOCUMENTS: i64 = 1_000_000;
/// How long a build waits for the writes that began before it.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct AutomaticFilters {
    lookups: DashMap<Namespace, Arc<Lookups>>,
    is_due: Notify,
}

/// What this proxy has seen looked up in one collection, since these became the fields that are `eligible` for filters.
struct Lookups {
    eligible: Vec<String>,
    demand: Mutex<Demand>,
    /// The layout's version at the first lookup, and its time.
    first: (i64, Millis),
}

impl Lookups {
    fn new(Routing { layout, now, .. }: &Routing) -> Arc<Self> {
        let eligible = layout.filter_fields().eligible.clone();
        Arc::new(Lookups { eligible, demand: Mutex::default(), first: (layout.version, *now) })
    }

    /// Whether a transaction may be open that began before a field was eligible, and so has not recorded its updates.
    /// A cursor that is as old looks the same, and is not waited for any longer than by a drop.
    async fn may_have_older_transaction(&self, catalog: &Catalog, namespace: &Namespace) -> bool {
        let (version, time) = self.first;
        catalog.upstream.now() < time + READER_GRACE
            && catalog.is_awaited(namespace, version, Level::Read, 0).await.unwrap_or(true)
    }
}

impl AutomaticFilters {
    /// Counts a request with this filter and collation, which the database has authorised.
    pub fn note_lookup(&self, routing: &Routing, filter: Doc, collation: Option<Doc>) {
        let lookups = {
            let mut known =
                self.lookups.entry(routing.layout.namespace.clone()).or_insert_with(|| Lookups::new(routing));
            if known.eligible != routing.layout.filter_fields().eligible {
                *known = Lookups::new(routing);
            }
            known.clone()
        };
        if lookups.demand.lock().note(routing, filter, collation) {
            self.is_due.notify_one();
        }
    }
}

/// Builds filters one at a time, for as long as it is polled.
pub(super) async fn run(roller: &Roller) {
    let (catalog, filters) = (&*roller.catalog, &roller.automatic_filters);
    loop {
        filters.is_due.notified().await;
        if !may_build(catalog).await.unwrap_or(false) {
            tokio::time::sleep(catalog.lease_length() / 2).await;
            continue;
        }
        filters.lookups.retain(|namespace, _| catalog.layout(namespace).is_some());
        let all: Vec<_> = filters.lookups.iter().map(|entry| (entry.key().clone(), entry.value().clone())).collect();
        for (namespace, lookups) in &all {
            let demand = &lookups.demand;
            if !demand.lock().is_due() || lookups.may_have_older_transaction(catalog, namespace).await {
                continue;
            }
            let take_due = || demand.lock().take_due(&*catalog.layout(namespace)?);
            while let Some(wanted) = take_due() {
                let build = Build { catalog, namespace, db: roller.collections(namespace), wanted: &wanted, demand };
                if let Err(error) = build.run().await {
                    tracing::debug!(%namespace, field = wanted.field, "cannot build a key filter: {error:#}");
                }
            }
        }
        tokio::time::sleep(TICK).await;
    }
}

/// Whether a build that began now could be finished.
async fn may_build(catalog: &Catalog) -> Result<bool> {
    Ok(catalog.term().is_some() && !catalog.expects_late_writes().await? && catalog.await_majority().await?)
}

/// The filters of one field.
struct Build<'a> {
    catalog: &'a Catalog,
    namespace: &'a Namespace,
    db: Collections<'a>,
    wanted: &'a Wanted,
    demand: &'a Mutex<Demand>,
}

impl Build<'_> {
    async fn run(&self) -> Result<()> {
        let (mut batch, mut documents) = (Vec::new(), 0);
        for name in &self.wanted.periods {
            let Some(layout) = self.catalog.layout(self.namespace) else { return Ok(()) };
            let Some(period @ Period { zone: Some(zone), .. }) = layout.period(name) else { continue };
            if self.catalog.has_room_for_automatic_filters(documents + zone.documents)
                && self.lacks_most_keys(&layout, period).await?
            {
                batch.push((name.as_str(), ObjectId::new()));
                documents += zone.documents;
            }
            if documents >= BATCH_DOCUMENTS {
                self.build(std::mem::take(&mut batch)).await?;
                documents = 0;
            }
        }
        if batch.is_empty() { Ok(()) } else { self.build(batch).await }
    }

    /// Whether at least half of the latest lookups find nothing in the period.
    async fn lacks_most_keys(&self, layout: &Layout, period: &Period) -> Result<bool> {
        let (samples, mut found) = (&self.wanted.samples, 0);
        for (tried, sample) in (1..).zip(samples) {
            let find = doc! { "find": &period.name, "limit": 1, "projection": doc! { "_id": 1 }, "maxTimeMS": 5000 };
            found += self.db.rows(layout.with_usable_hint(period, find.and(sample.as_doc()))).await?.len();
            if 2 * found > samples.len() || 2 * (tried - found) >= samples.len() {
                break;
            }
        }
        Ok(2 * found <= samples.len())
    }

    /// Gives each of these periods a filter with that id.
    async fn build(&self, batch: Vec<(&str, ObjectId)>) -> Result<()> {
        let (catalog, field, term) = (self.catalog, &self.wanted.field, self.catalog.term());
        let layout = self.begin(&batch).await?;
        ensure!(catalog.settle(self.namespace, layout.version, Level::Write, PATIENCE).await?, "a write is slow");
        // Settling does not wait for a proxy that has died, but its writes may still arrive.
        ensure!(!catalog.expects_late_writes().await?, "a proxy has died");
        let mut built = Vec::new();
        for (name, id) in batch {
            let is_listed = |layout: Arc<Layout>| layout.period(name)?.automatic_filter(field)?.id();
            if catalog.layout(self.namespace).and_then(is_listed) == Some(id) {
                built.push((name, self.read_keys(&layout, name, id).await?));
            }
        }
        // A read at `majority` may still see keys that the scan has not.
        ensure!(catalog.await_majority().await?, "no majority has the latest writes");
        // An election may have rolled back a delete, and so brought back a key that was not read.
        ensure!(term.is_some() && catalog.term() == term, "this proxy's lease has lapsed");
        let finish = |layout: &mut Layout| {
            built.iter().for_each(|(name, filter)| layout.edit(name, |period| period.finish_filter(filter)));
        };
        catalog.change(self.namespace, finish).await?;
        built.iter().for_each(|(name, _)| self.demand.lock().forget(name));
        metrics::counter!("mongoroll_key_filters_built_total").increment(built.len() as u64);
        catalog.announce().await.map(drop)
    }

    /// Lists the filters as being built, in those periods that may have one and that no other proxy is at work on.
    async fn begin(&self, batch: &[(&str, ObjectId)]) -> Result<Arc<Layout>> {
        let (catalog, field, now) = (self.catalog, &self.wanted.field, self.catalog.upstream.now());
        let (live, first_pause) = (catalog.live_proxies().await?, catalog.lease_length().as_millis() as Millis);
        let is_taken = |period: &Period| {
            matches!(period.automatic_filter(field).map(|filter| &filter.state),
                Some(FilterState::Building { proxy, .. }) if *proxy != catalog.id && live.contains(proxy))
        };
        let begin = |layout: &mut Layout| {
            ensure!(layout.altering.is_none(), "the collection's indexes are changing");
            let is_free = |period: &Period| layout.may_build_filter(period, field, now) && !is_taken(period);
            let free: Vec<_> = batch.iter().filter(|(name, _)| layout.period(name).is_some_and(is_free)).collect();
            ensure!(!free.is_empty(), "another proxy was first");
            for (name, id) in free {
                layout.edit(name, |period| period.begin_filter(field, *id, catalog.id, now, first_pause));
            }
            Ok(())
        };
        catalog.try_change(self.namespace, begin).await
    }

    /// Makes and stores the filter of one period.
    async fn read_keys(&self, layout: &Layout, period: &str, id: ObjectId) -> Result<KeyFilter> {
        let (field, mut keys) = (&self.wanted.field, KeyCollector::default());
        let indexes = self.db.indexes(period).await?;
        let add_keys = |row: Doc| path::visit(row, field.as_bytes(), &mut |key| keys.add(key));
        self.db.scan_with(period, scan_for_keys(field, &indexes), add_keys).await?;
        // Otherwise the hint may have named another index, which leaves documents out.
        ensure!(self.db.indexes(period).await? == indexes, "the period's indexes have changed");
        let bits = keys.finish();
        let filter = self.catalog.store_filter(layout, id, std::slice::from_ref(field), &bits).await?;
        filter.bits.get_or_init(|| bits);
        Ok(filter)
    }
}
