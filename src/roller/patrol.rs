//! Noticing what happens around the proxies: new views, restores, and changes of a base or writes to it.
//!
//! One proxy does it for all, so that the cost does not grow with their number.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    sync::atomic::Ordering::Relaxed,
    time::Instant,
};

use anyhow::Result;

use super::{Roller, record_views, schema};
use crate::{
    doc,
    model::{Conflicts, Layout, Namespace, Period, Placement},
    plan::schema::base::{is_in_step, may_have_new_ttl},
    value::Millis,
};

/// The most bases that are looked at in one round.
const BASES_IN_A_ROUND: usize = 200;
/// Listing collections takes no more than one part in this many of the time.
const LISTING_SHARE: u32 = 200;
/// How seldom it is recorded that writes around the proxies go on.
const STRAY_RENEWAL: i64 = 60_000;

/// One look at every base, which may take several rounds.
#[derive(Default)]
struct Pass {
    remaining: VecDeque<Namespace>,
    /// When it began, unless it has met a base whose TTL the catalog may not know.
    began: Option<Millis>,
}

impl Roller {
    /// Patrols, for as long as it is polled.
    pub(super) async fn patrol(&self) {
        let (mut next_listing, mut pass, mut counts) = (Instant::now(), Pass::default(), HashMap::new());
        loop {
            tokio::time::sleep(self.catalog.lease_length() / 2).await;
            if !self.leads.load(Relaxed) || self.catalog.term().is_none() {
                continue;
            }
            let started = Instant::now();
            if started >= next_listing {
                if let Err(error) = self.survey().await {
                    tracing::debug!("cannot compare the catalog with the database: {error:#}");
                }
                next_listing = started + (self.catalog.lease_length() * 2).max(started.elapsed() * LISTING_SHARE);
            }
            if let Err(error) = self.check_some(&mut pass, &mut counts).await {
                tracing::debug!("cannot look for changes around the proxies: {error:#}");
            }
        }
    }

    async fn check_some(&self, pass: &mut Pass, counts: &mut HashMap<Namespace, i64>) -> Result<()> {
        if pass.remaining.is_empty() {
            pass.began = Some(self.catalog.upstream.now());
            pass.remaining.extend(self.catalog.snapshot().layouts().map(|layout| layout.namespace.clone()));
        }
        let conflicts = self.catalog.schema_conflicts().await?;
        for namespace in pass.remaining.drain(..pass.remaining.len().min(BASES_IN_A_ROUND)) {
            let checked = self.check_base(&namespace, &conflicts).await;
            pass.began = pass.began.filter(|_| matches!(checked, Ok(true)));
            if let Err(error) = checked.and(self.look_for_strays(&namespace, counts).await) {
                tracing::debug!(%namespace, "cannot look for changes around the proxies: {error:#}");
            }
        }
        match pass.began.filter(|_| pass.remaining.is_empty()) {
            Some(began) => self.catalog.record_bases_checked(began).await,
            None => Ok(()),
        }
    }

    /// Takes in what was done to a base directly, unless the collection is busy. Says whether its TTL is known now.
    pub(super) async fn check_base(&self, namespace: &Namespace, all: &HashMap<Namespace, Conflicts>) -> Result<bool> {
        let Some(layout) = self.catalog.layout(namespace) else { return Ok(true) };
        let conflicts = all.get(namespace).cloned().unwrap_or_default();
        let found = self.collections(namespace).template(namespace.collection()).await?;
        let search_has_changed = !conflicts.search_indexes.is_empty()
            && schema::search::indexes_of(&self.catalog.upstream, namespace).await? != conflicts.search_indexes;
        if is_in_step(&layout, found.as_ref(), &conflicts) && !search_has_changed {
            return Ok(true);
        }
        if layout.owner.is_some() || layout.altering.is_some() || self.catalog.snapshot().freezing(namespace).is_some()
        {
            return Ok(!may_have_new_ttl(&layout, found.as_ref(), &conflicts));
        }
        let job = self.take(namespace).await?;
        if search_has_changed {
            schema::has_search_indexes(&job).await?;
        }
        schema::take_in_without_builds(&job).await?;
        job.release().await.map(|()| true)
    }

    /// Holds the catalog against every database that has a rolling collection.
    pub async fn survey(&self) -> Result<()> {
        self.catalog.restore_lost().await?;
        let snapshot = self.catalog.snapshot();
        for db in snapshot.layouts().map(|layout| layout.namespace.db()).collect::<BTreeSet<_>>() {
            record_views(&self.catalog, db).await?;
            self.audit(db).await?;
        }
        Ok(())
    }

    /// `counts` has the number of documents that each base had at the last look.
    async fn look_for_strays(&self, namespace: &Namespace, counts: &mut HashMap<Namespace, i64>) -> Result<()> {
        let Some(layout) = self.catalog.layout(namespace).filter(|layout| has_closed_base(layout)) else {
            return Ok(());
        };
        let (db, base) = (self.collections(namespace), namespace.collection());
        let (listed, count) = (layout.period(base), db.estimate(base).await?);
        let zone = listed.and_then(|base| base.zone.as_ref());
        let last = counts.insert(namespace.clone(), count);
        let before = match (listed, zone) {
            (None, _) => 0,
            (_, Some(zone)) => last.map_or(zone.documents, |last| last.min(zone.documents)),
            (_, None) if layout.stray_at.is_some() => last.unwrap_or(count),
            (_, None) => return Ok(()),
        };
        // Deletes can hide inserts from the count, and an update of the time does not show in it.
        let mut is_beyond = false;
        for range in zone
            .iter()
            .filter(|_| listed.is_some_and(|base| base.unbounded_since.is_none()))
            .flat_map(|zone| &zone.ranges)
        {
            let later = doc! { (&range.path): doc! { "$gt": &range.max } };
            is_beyond |= layout.template.has_index_on(&range.path) && db.has_match(base, later.as_doc()).await?;
        }
        // A count can be off after a crash of the server.
        if !is_beyond && (count <= before || !db.has_match(base, crate::value::Doc::EMPTY).await?) {
            return Ok(());
        }
        self.catalog.refresh().await?;
        if self
            .catalog
            .layout(namespace)
            .is_none_or(|latest| latest.period(base) != listed || !has_closed_base(&latest))
        {
            counts.remove(namespace);
            return Ok(());
        }
        let strays = (count - before).max(1).unsigned_abs();
        metrics::counter!("mongoroll_stray_documents_total", "namespace" => namespace.to_string()).increment(strays);
        let now = self.catalog.upstream.now();
        if listed.is_none() || zone.is_some() || layout.stray_at.is_none_or(|seen| seen + STRAY_RENEWAL < now) {
            tracing::warn!(%namespace, "a client writes to this collection around the proxy; point it at the proxy");
            self.catalog
                .change(namespace, |layout| {
                    layout.stray_at = Some(now);
                    Ok(())
                })
                .await?;
            self.distrust(namespace, &Period::base(namespace)).await?;
            self.catalog.announce().await?;
        }
        Ok(())
    }
}

/// Whether readers rely on the base gaining nothing, and no maintenance is changing it.
fn has_closed_base(layout: &Layout) -> bool {
    let base = layout.namespace.collection();
    layout.rule.placement == Placement::Current
        && layout.period(base).is_none_or(Period::is_closed)
        && layout.retired.iter().all(|left| left.name != base)
        && layout.altering.is_none()
        && !layout.is_unrolling()
}
