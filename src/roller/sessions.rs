//! Clearing up after proxies that died.

use anyhow::Result;

use crate::{
    array,
    catalog::{Catalog, LeaseRecord},
    doc,
    upstream::own_session_prefix,
    value::ArrayBuf,
};

/// Removes the leases and holds of dead proxies, for as long as it is polled.
pub async fn bury_dead_proxies(catalog: &Catalog) {
    loop {
        tokio::time::sleep(catalog.lease_length() / 2).await;
        if catalog.term().is_some()
            && let Err(error) = bury(catalog).await
        {
            tracing::debug!("cannot clear up after dead proxies: {error:#}");
        }
    }
}

async fn bury(catalog: &Catalog) -> Result<()> {
    // Holds are read before leases, so that a new proxy's hold is not taken for a dead one's.
    let (snapshot, now) = (catalog.snapshot(), catalog.upstream.now());
    let (live, dead): (Vec<_>, Vec<_>) = catalog.leases().await?.into_iter().partition(|lease| lease.is_live(now));
    for layout in snapshot.layouts() {
        let orphans: Vec<_> =
            layout.move_holds.iter().filter(|hold| live.iter().all(|lease| lease.id != hold.proxy)).collect();
        if !orphans.is_empty() {
            catalog
                .change(&layout.namespace, |layout| Ok(layout.move_holds.retain(|hold| !orphans.contains(&hold))))
                .await?;
            catalog.announce().await?;
        }
    }
    for lease in &dead {
        if let Err(error) = abort_moves(catalog, lease).await {
            tracing::debug!("a dead proxy's moves are left to time out: {error:#}");
        }
        catalog.remove_lease(lease).await?;
    }
    Ok(())
}

/// A move that was cut short keeps its document locked until the server's limit on transactions.
async fn abort_moves(catalog: &Catalog, lease: &LeaseRecord) -> Result<()> {
    if !catalog.upstream.primary().await.has_transactions() {
        return Ok(());
    }
    let pipeline = array![
        doc! { "$currentOp": doc! { "allUsers": true, "idleSessions": true } },
        doc! { "$match": doc! { "transaction": doc! { "$exists": true } } },
        doc! { "$project": doc! { "lsid": 1 } },
    ];
    let open = catalog.upstream.rows("admin", doc! { "aggregate": 1, "pipeline": pipeline, "cursor": doc! {} }).await?;
    let prefix = own_session_prefix(lease.id);
    let is_its = |session: &crate::value::Doc| {
        session.get("id").and_then(|id| id.bytes.get(5..)).is_some_and(|id| id.starts_with(&prefix))
    };
    let patterns: ArrayBuf = open
        .iter()
        .filter_map(|row| row.as_doc().doc("lsid"))
        .filter(is_its)
        .map(|session| doc! { "lsid": session })
        .collect();
    // With no pattern, the command would kill every session.
    if !patterns.is_empty() {
        catalog.upstream.run("admin", doc! { "killAllSessionsByPattern": patterns }).await?;
    }
    Ok(())
}
