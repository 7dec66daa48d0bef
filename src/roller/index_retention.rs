//! Dropping the indexes that old periods do without. `schema` builds them again if they come to be needed.

use anyhow::{Result, ensure};

use super::{
    Job,
    steps::{Io, await_requests},
};
use crate::{
    doc,
    model::{DelayCause, Period},
    plan::maintenance::IndexStep,
};

pub(super) async fn take(job: &Job<'_>, step: &IndexStep) -> Result<()> {
    if let IndexStep::Advance { periods, drop } = step {
        await_requests(job, drop.since, Some(drop.grace_until)).await?;
        // Somebody may just have made one of them unique, or given it a TTL.
        if !job.follow_direct_changes().await? {
            return Ok(());
        }
        let layout = job.layout()?;
        for period in periods.iter().filter_map(|name| layout.period(name)) {
            advance(job, period, drop.is_hidden).await?;
        }
    }
    let now = job.clock().now;
    job.change(|layout| step.record(layout, now)).await?;
    job.announce().await
}

/// Hides the listed indexes that `period` still has, or drops them if they `are_hidden`.
async fn advance(job: &Job<'_>, period: &Period, are_hidden: bool) -> Result<()> {
    if !are_hidden && !job.can.has_hidden_indexes() {
        return Ok(());
    }
    let found = job.db()?.indexes(&period.name).await?;
    let is_found = |name: &&String| found.iter().any(|index| index.as_doc().str("name") == Some(name.as_str()));
    for index in period.dropped_indexes.iter().filter(is_found) {
        let command = match are_hidden {
            false => doc! { "collMod": &period.name, "index": doc! { "name": index, "hidden": true } },
            true => doc! { "dropIndexes": &period.name, "index": index },
        };
        ensure!(job.db()?.run_briefly(command).await?, DelayCause::Transactions);
        if are_hidden {
            tracing::info!(namespace = %job.namespace, period = period.name, index, "dropped an index");
        }
    }
    Ok(())
}
