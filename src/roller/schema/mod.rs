//! Keeping the catalog and the periods like the base, whose options and indexes are the truth.
//!
//! A change reaches the base from a client through a proxy, or on a direct connection. [`base`] puts it into the
//! catalog, under a mark that lets any proxy finish the work, and [`periods`] then applies it to each period.

pub mod base;
mod client;
mod lengthen;
pub mod periods;
pub mod search;

use anyhow::Result;
use bson::Uuid;

pub use self::{
    base::{base_twin, ensure_base, take_in},
    client::{await_rule, begin_alteration, catch_up, dry_run},
    search::has_search_indexes,
};
use super::{
    Job,
    steps::{delay_of, drop_retired, raise_fence},
};
use crate::{
    model::{Alteration, Layout},
    plan::schema::periods::new_indexes,
    value::ValueBuf,
    wire::Refusal,
};

/// What a client has just done to the base.
pub struct ClientChange {
    /// The layout from before the command, with each TTL as the command declared it.
    pub declared: Layout,
    /// The indexes that it asked for.
    pub indexes: Vec<String>,
    pub commit_quorum: Option<ValueBuf>,
}

/// Finishes the layout's alteration, for which no client waits.
pub async fn conform(job: &Job<'_>) -> Result<()> {
    finish_alteration(job, None).await.map(drop)
}

/// Makes the catalog and the periods follow the base. If a period refuses an index of the `client`'s, its command is
/// undone, and this gives the server's reason.
pub async fn finish_alteration(job: &Job<'_>, client: Option<&ClientChange>) -> Result<Option<Refusal>> {
    match &job.layout()?.altering {
        Some(Alteration::Drop { base }) if has_lost_base(job, *base).await? => drop_periods(job).await?,
        Some(Alteration::Rename { to, base }) if base.is_some() && has_lost_base(job, *base).await? => {
            job.follow_rename(to).await?
        }
        _ => {}
    }
    let retried = base::follow(job, client).await?;
    complete(job, client, &retried).await
}

/// Takes in what was done to the base directly, and has the periods follow at once unless they must build an index.
pub async fn take_in_without_builds(job: &Job<'_>) -> Result<()> {
    take_in(job).await?;
    let layout = job.layout()?;
    if layout.altering.is_some() && new_indexes(&layout, &[]).is_empty() {
        complete(job, None, &[]).await?;
    }
    Ok(())
}

/// The part of an alteration that follows [`base::follow`].
async fn complete(job: &Job<'_>, client: Option<&ClientChange>, retried: &[String]) -> Result<Option<Refusal>> {
    let failure = periods::follow(job, client, retried).await?;
    base::follow_new_ttl(job).await?;
    // A retired base takes nothing while it waits to be emptied.
    while has_retired_base(&*job.layout()?) && !raise_fence(job, job.namespace.collection()).await? {}
    for scratch in job.change(|layout| layout.altering = None).await?.retired.iter().filter(|left| left.is_reserved()) {
        delay_of(drop_retired(job, scratch).await)?;
    }
    Ok(failure)
}

fn has_retired_base(layout: &Layout) -> bool {
    layout.retired.iter().any(|retired| retired.name == layout.namespace.collection())
}

async fn has_lost_base(job: &Job<'_>, uuid: Option<Uuid>) -> Result<bool> {
    Ok(job.db()?.describe(job.namespace.collection()).await?.is_none_or(|base| base.uuid != uuid))
}

async fn drop_periods(job: &Job<'_>) -> Result<()> {
    let layout = job.change(Layout::clear_all).await?;
    job.settle().await?;
    for retired in &layout.retired {
        // One that a transaction holds is hidden, and goes later.
        delay_of(drop_retired(job, retired).await)?;
    }
    Ok(())
}
