//! Noticing strays: documents that a client writes to a closed base on a direct connection.

use std::collections::HashMap;

use anyhow::Result;

use crate::{
    doc,
    model::{Namespace, Period},
    plan::audit::has_closed_base,
    roller::Roller,
    value::{Doc, Millis},
};

/// How seldom the catalog is told that such writes go on.
const RENEWAL: Millis = 60_000;

/// The number of documents that a base had at the last check.
#[derive(Clone, Copy)]
pub(super) struct LastCount {
    documents: i64,
    /// Tells it from a base that has replaced it since, as after `$out`.
    closed_at: Option<Millis>,
}

/// If the base has gained documents, has every proxy read it again and trust nothing that was measured of it.
pub(super) async fn check(
    roller: &Roller,
    namespace: &Namespace,
    counts: &mut HashMap<Namespace, LastCount>,
) -> Result<()> {
    let (catalog, db, base) = (&roller.catalog, roller.collections(namespace), namespace.collection());
    let watched = || catalog.layout(namespace).filter(|layout| has_closed_base(layout));
    let Some(layout) = watched() else { return Ok(()) };
    let (listed, count) = (layout.period(base), db.estimate(base).await?);
    let (zone, closed_at) = (listed.and_then(|base| base.zone.as_ref()), listed.and_then(|base| base.closed_at));
    let last = counts.insert(namespace.clone(), LastCount { documents: count, closed_at });
    let before = match (listed, zone) {
        (None, _) => 0,
        (_, Some(zone)) => last
            .filter(|last| last.closed_at == closed_at)
            .map_or(zone.documents, |last| last.documents.min(zone.documents)),
        (_, None) if layout.stray_at.is_some() => last.map_or(count, |last| last.documents),
        (_, None) => return Ok(()),
    };
    // Deletes can hide inserts from the count, and an update of the time does not show in it.
    let (bounds, mut is_beyond) = (zone.filter(|_| listed.is_some_and(|base| base.unbounded_since.is_none())), false);
    for range in bounds.map_or(&[][..], |zone| &zone.ranges) {
        let later = doc! { (&range.path): doc! { "$gt": &range.max } };
        is_beyond |= layout.template.has_index_on(&range.path) && db.has_match(base, later.as_doc()).await?;
    }
    // A count can be off after a crash of the server.
    if !is_beyond && (count <= before || !db.has_match(base, Doc::EMPTY).await?) {
        return Ok(());
    }
    catalog.refresh().await?;
    if watched().is_none_or(|latest| latest.period(base) != listed) {
        counts.remove(namespace);
        return Ok(());
    }
    let (strays, now) = ((count - before).max(1).unsigned_abs(), catalog.upstream.now());
    metrics::counter!("mongoroll_stray_documents_total", "namespace" => namespace.to_string()).increment(strays);
    if listed.is_none() || zone.is_some() || layout.stray_at.is_none_or(|seen| seen + RENEWAL < now) {
        tracing::warn!(%namespace, "a client writes to this collection around the proxy; point it at the proxy");
        catalog.change(namespace, |layout| layout.stray_at = Some(now)).await?;
        roller.distrust(namespace, &Period::base(namespace)).await?;
        catalog.announce().await?;
    }
    Ok(())
}
