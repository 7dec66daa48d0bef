//! Noticing what happens around the proxies: new views, restores, and writes to a base.
//!
//! One proxy does it for all, so that the cost does not grow with their number.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    sync::atomic::Ordering::Relaxed,
    time::Instant,
};

use anyhow::Result;

use super::{Roller, record_views};
use crate::{
    doc,
    model::{Layout, Namespace, Period, Placement},
};

/// The most bases that are looked at in one round.
const BASES_IN_A_ROUND: usize = 200;
/// Listing collections takes no more than one part in this many of the time.
const LISTING_SHARE: u32 = 200;
/// How seldom it is recorded that writes around the proxies go on.
const STRAY_RENEWAL: i64 = 60_000;

impl Roller {
    /// Patrols, for as long as it is polled.
    pub(super) async fn patrol(&self) {
        let (mut next_listing, mut round, mut counts) = (Instant::now(), VecDeque::new(), HashMap::new());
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
            if round.is_empty() {
                let snapshot = self.catalog.snapshot();
                round.extend(
                    snapshot.layouts().filter(|layout| has_closed_base(layout)).map(|layout| layout.namespace.clone()),
                );
            }
            for namespace in round.drain(..round.len().min(BASES_IN_A_ROUND)) {
                if let Err(error) = self.look_for_strays(&namespace, &mut counts).await {
                    tracing::debug!(%namespace, "cannot look for writes around the proxies: {error:#}");
                }
            }
        }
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
