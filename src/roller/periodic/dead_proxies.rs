//! Clearing up after proxies that died.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use anyhow::Result;

use crate::{
    array,
    catalog::Catalog,
    doc,
    model::{Fence, Format, Layout, Period, SHOWN_TRANSACTIONS},
    roller::{Collections, Roller},
    value::ArrayBuf,
};

/// Removes the leases, holds and carries of dead proxies. Says whether this proxy is the oldest of those that live and make
/// the periodic checks.
pub async fn clear_up(roller: &Arc<Roller>) -> Result<bool> {
    let catalog = &roller.catalog;
    // Holds are read before leases, so that a new proxy's hold is not taken for a dead one's.
    let snapshot = catalog.snapshot();
    let (live, dead): (Vec<_>, Vec<_>) = catalog.leases().await?.into_iter().partition(|lease| lease.is_live);
    for layout in snapshot.layouts() {
        let orphans: Vec<_> =
            layout.move_holds.iter().filter(|hold| live.iter().all(|lease| lease.id != hold.proxy)).collect();
        if !orphans.is_empty() {
            catalog
                .change(&layout.namespace, |layout| layout.move_holds.retain(|hold| !orphans.contains(&hold)))
                .await?;
            catalog.announce().await?;
        }
    }
    for layout in snapshot.layouts() {
        if layout.carry.as_ref().is_some_and(|carry| live.iter().all(|lease| lease.id != carry.proxy)) {
            let abandon = |latest: &mut Layout| {
                if latest.carry == layout.carry {
                    latest.abandon_carry();
                }
            };
            catalog.change(&layout.namespace, abandon).await?;
            catalog.announce().await?;
        }
    }
    // One proxy is enough for this, and it is not needed where nothing has died and nothing moves.
    let is_first = live.iter().all(|lease| !lease.serves || lease.format < Format::V2 || lease.id >= catalog.id);
    roller.is_oldest.store(is_first, Relaxed);
    let may_be_stuck = !dead.is_empty() || (is_first && snapshot.layouts().any(|layout| layout.moves_since.is_some()));
    if may_be_stuck && let Err(error) = abort_stuck_moves(catalog).await {
        tracing::debug!("moves that were cut short are left to time out: {error:#}");
    }
    if !dead.is_empty() {
        catalog.record_late_writes().await?;
    }
    for lease in &dead {
        catalog.remove_lease(lease).await?;
    }
    if is_first {
        lift_outdated_fences(roller).await?;
    }
    Ok(is_first)
}

/// Lifts the fences that have stood against a dead proxy's late inserts for long enough.
async fn lift_outdated_fences(roller: &Arc<Roller>) -> Result<()> {
    let catalog = &roller.catalog;
    let Some(until) = catalog.late_writes_until().await? else { return Ok(()) };
    let (snapshot, now, longest) = (catalog.snapshot(), catalog.upstream.now(), catalog.longest_late_write());
    // A roll that read the record just before it ran out may only now be raising its fence.
    let mut is_done = until + longest < now;
    for db in snapshot.layouts().map(|layout| layout.namespace.db()).collect::<BTreeSet<_>>() {
        let stored = Collections::new(&catalog.upstream, db).list(doc! {}).await?;
        for layout in snapshot.in_db(db) {
            let is_outdated = |period: &&Period| {
                stored.get(&period.name).is_some_and(|found| Fence::of(found.options.as_doc()) == Some(Fence::Inserts))
                    && period.closed_at.is_some_and(|closed| until.min(closed + longest) < now)
            };
            for period in layout.periods.iter().filter(is_outdated) {
                roller.report_fence(&layout.namespace, &period.name);
                is_done = false;
            }
        }
    }
    if is_done { catalog.forget_late_writes(until).await } else { Ok(()) }
}

/// A move that was cut short keeps its document locked until the server's limit on transactions.
/// Aborting one that is merely slow makes it start again.
async fn abort_stuck_moves(catalog: &Catalog) -> Result<()> {
    let can = catalog.upstream.can().await;
    if !can.has_transactions() || !can.lists_idle_sessions() {
        return Ok(());
    }
    let stuck = doc! {
        "transaction.parameters.txnNumber": doc! { "$gte": SHOWN_TRANSACTIONS },
        "transaction.timeInactiveMicros": doc! { "$gt": catalog.lease_length().as_micros() as i64 / 2 },
    };
    let pipeline = array![
        doc! { "$currentOp": doc! { "allUsers": true, "idleSessions": true } },
        doc! { "$match": stuck },
        doc! { "$project": doc! { "_id": 0, "lsid": 1 } },
    ];
    let patterns =
        catalog.upstream.rows("admin", doc! { "aggregate": 1, "pipeline": pipeline, "cursor": doc! {} }).await?;
    // No pattern, or an empty one, would kill every session.
    let patterns: ArrayBuf = patterns.iter().filter(|pattern| pattern.as_doc().has("lsid")).collect();
    if !patterns.is_empty() {
        catalog.upstream.run("admin", doc! { "killAllSessionsByPattern": patterns }).await?;
    }
    Ok(())
}
