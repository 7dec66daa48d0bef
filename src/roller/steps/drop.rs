//! Dropping a retired collection.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::Io;
use crate::{
    catalog::Level,
    model::{DelayCause, Retired},
};

const READER_WAIT: Duration = Duration::from_millis(250);

/// Drops `retired`, or empties it if it is the base, once nothing reads it. Does nothing if it must stay for now.
pub async fn drop_retired(io: &impl Io, retired: &Retired) -> Result<()> {
    let (level, cause) = match retired.awaits_readers(io.clock().now) {
        true => (Level::Read, DelayCause::Readers),
        false => (Level::Write, DelayCause::SlowProxy),
    };
    ensure!(retired.is_reserved() || io.settle_within(retired.since, level, READER_WAIT).await?, cause);
    if (retired.has_expired() && !io.follow_direct_changes().await?) || !io.layout()?.may_drop(retired) {
        return Ok(());
    }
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
    io.change(|layout| layout.retired.retain(|other| other.name != *name)).await?;
    if !retired.is_reserved() {
        metrics::counter!("mongoroll_periods_dropped_total").increment(1);
        tracing::info!(%namespace, period = name, "dropped");
    }
    Ok(())
}
