//! Dropping a retired collection.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Io, replicated};
use crate::{
    catalog::Level,
    model::{DelayCause, Retired},
    value::Millis,
};

const READER_WAIT: Duration = Duration::from_millis(250);

/// Waits a moment for the writes that began before `version`, and until `grace_until` for cursors and transactions too.
pub async fn await_requests(io: &impl Io, version: i64, grace_until: Option<Millis>) -> Result<()> {
    let (level, cause) = match grace_until > Some(io.clock().now) {
        true => (Level::Read, DelayCause::Readers),
        false => (Level::Write, DelayCause::SlowProxy),
    };
    ensure!(io.settle_within(version, level, READER_WAIT).await?, cause);
    Ok(())
}

/// Drops `retired`, or empties it if it is the base, once nothing reads it. Does nothing if it must stay for now.
pub async fn drop_retired(io: &impl Io, retired: &Retired) -> Result<()> {
    if !retired.is_reserved() {
        await_requests(io, retired.since, retired.grace_until()).await?;
        replicated(io).await?;
    }
    if (retired.has_expired() && !io.follow_direct_changes().await?) || !io.layout()?.may_drop(retired) {
        return Ok(());
    }
    destroy(io, retired).await?;
    unlist(io, &[retired]).await
}

/// Drops or empties the collection of `retired`, unless another has taken its name.
pub async fn destroy(io: &impl Io, retired: &Retired) -> Result<()> {
    let (namespace, name) = (io.layout()?.namespace.clone(), &retired.name);
    match io.describe(name).await? {
        Some(found) if retired.uuid.is_none() || retired.uuid == found.uuid || name == namespace.collection() => {
            ensure!(io.destroy(retired, found.uuid).await?, DelayCause::Transactions)
        }
        Some(_) => {
            tracing::warn!(%namespace, period = name, "not dropped: the collection of that name is not the one that the catalog lists")
        }
        None => {}
    }
    Ok(())
}

/// Takes collections that have been destroyed out of the layout.
pub async fn unlist(io: &impl Io, gone: &[&Retired]) -> Result<()> {
    let is_kept = |other: &Retired| gone.iter().all(|gone| gone.name != other.name);
    let layout = io.change(|layout| layout.retired.retain(is_kept)).await?;
    for retired in gone.iter().filter(|retired| !retired.is_reserved()) {
        metrics::counter!("mongoroll_periods_dropped_total").increment(1);
        tracing::info!(namespace = %layout.namespace, period = retired.name, "dropped");
    }
    Ok(())
}
