//! Clearing up after proxies that died.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;

use crate::{array, catalog::Catalog, doc, upstream::OWN_TRANSACTIONS, value::ArrayBuf};

/// Removes the leases and holds of dead proxies, for as long as it is polled. `leads` is told
/// whether this proxy is the oldest of those that live.
pub async fn bury_dead_proxies(catalog: &Catalog, leads: &AtomicBool) {
    loop {
        tokio::time::sleep(catalog.lease_length() / 2).await;
        if catalog.term().is_some()
            && let Err(error) = bury(catalog, leads).await
        {
            tracing::debug!("cannot clear up after dead proxies: {error:#}");
        }
    }
}

async fn bury(catalog: &Catalog, leads: &AtomicBool) -> Result<()> {
    // Holds are read before leases, so that a new proxy's hold is not taken for a dead one's.
    let snapshot = catalog.snapshot();
    let (live, dead): (Vec<_>, Vec<_>) = catalog.leases().await?.into_iter().partition(|lease| lease.is_live);
    for layout in snapshot.layouts() {
        let orphans: Vec<_> =
            layout.move_holds.iter().filter(|hold| live.iter().all(|lease| lease.id != hold.proxy)).collect();
        if !orphans.is_empty() {
            catalog
                .change(&layout.namespace, |layout| {
                    layout.move_holds.retain(|hold| !orphans.contains(&hold));
                    Ok(())
                })
                .await?;
            catalog.announce().await?;
        }
    }
    // One proxy is enough for this, and it is not needed where nothing has died and nothing moves.
    let is_first = live.iter().all(|lease| !lease.serves || lease.id >= catalog.id);
    leads.store(is_first, Relaxed);
    let may_be_stuck = !dead.is_empty() || (is_first && snapshot.layouts().any(|layout| layout.moves_since.is_some()));
    if may_be_stuck && let Err(error) = abort_stuck_moves(catalog).await {
        tracing::debug!("moves that were cut short are left to time out: {error:#}");
    }
    for lease in &dead {
        catalog.remove_lease(lease).await?;
    }
    Ok(())
}

/// A move that was cut short keeps its document locked until the server's limit on transactions.
/// Aborting one that is merely slow makes it start again.
async fn abort_stuck_moves(catalog: &Catalog) -> Result<()> {
    let can = catalog.upstream.can().await;
    if !can.has_transactions() || !can.lists_idle_sessions() {
        return Ok(());
    }
    let stuck = doc! {
        "transaction.parameters.txnNumber": doc! { "$gte": OWN_TRANSACTIONS },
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
