//! Finishing an alteration: the catalog follows the base, and then the periods follow the catalog.

use anyhow::Result;
use bson::Uuid;
use futures_util::FutureExt;

use super::{base, client::ClientChange, periods, rename};
use crate::{
    model::{Alteration, Layout, Namespace, Period},
    roller::{
        Job, Roller, TICK, concurrently, purge,
        steps::{delay_of, destroy, drop_retired, raise_fence, unlist},
    },
    wire::Refusal,
};

/// In how many milliseconds a period is usually retired once it has expired early.
const RETIRED_WITHIN: u64 = 2000;

/// Finishes the layout's alteration, for which no client waits.
pub async fn conform(job: &Job<'_>) -> Result<()> {
    finish_alteration(job, None).await.map(drop)
}

/// Makes the catalog and the periods follow the base. If a period refuses an index of the `client`'s, its command is
/// undone, and this gives the server's reason.
pub async fn finish_alteration(job: &Job<'_>, client: Option<&ClientChange>) -> Result<Option<Refusal>> {
    match &job.layout()?.altering {
        Some(Alteration::Drop { base, .. }) if has_lost_base(job, *base).await? => drop_periods(job).await?,
        Some(Alteration::Rename { to, base }) if base.is_some() && has_lost_base(job, *base).await? => {
            rename::follow(job, to).await?
        }
        _ => {}
    }
    let retried = base::follow(job, client).await?;
    let failure = periods::follow(job, client, &retried).await?;
    let before = job.layout()?;
    base::follow_new_ttl(job).await?;
    // The rule has taken over an index that the periods were given with its TTL.
    if job.layout()?.period_template() != before.period_template() {
        job.change(|layout| {
            layout.altering = None;
            layout.alter();
        })
        .await?;
        periods::follow(job, None, &[]).await?;
    }
    // A retired base takes nothing while it waits to be emptied.
    if job.layout()?.has_retired_base() {
        job.with_lock(|| raise_fence(job, job.namespace.collection())).await?;
    }
    let layout = job.change(|layout| layout.altering = None).await?;
    for scratch in layout.retired.iter().filter(|retired| retired.is_reserved()) {
        delay_of(drop_retired(job, scratch).await)?;
    }
    Ok(failure)
}

/// Finishes taking in direct changes, so that they are not mistaken for a part of what the caller does next.
pub async fn catch_up(job: &Job<'_>) -> Result<()> {
    while base::take_in(job).await? {
        conform(job).await?;
    }
    Ok(())
}

/// Deletes the documents that `period` hides from an earlier, shorter retention, so that its times may change in place.
pub async fn purge_hidden_times(roller: &Roller, namespace: &Namespace, period: &str) -> Result<()> {
    let job = loop {
        let job = roller.take(namespace).await?;
        // A purge before the moment of an early expiry would miss those documents, and they would then come back. Just
        // after that moment the period is retired, which costs far less than a purge.
        let moment = job.layout()?.period(period).and_then(|period| period.expires_early_at);
        if moment.is_none_or(|moment| moment.abs_diff(roller.catalog.upstream.now()) > RETIRED_WITHIN) {
            break job;
        }
        job.release().await?;
        tokio::time::sleep(2 * TICK).await;
    };
    catch_up(&job).await?;
    if job.layout()?.period(period).is_some() {
        purge(&job, period).await?;
    }
    job.change(|layout| {
        let version = layout.version;
        layout.edit(period, Period::forget_earlier_expiry);
        layout.edit(period, |period| period.unbounded_since = Some(version));
        layout.invalidate_reads();
    })
    .await?;
    job.release().await
}

async fn has_lost_base(job: &Job<'_>, uuid: Option<Uuid>) -> Result<bool> {
    Ok(job.db()?.describe(job.namespace.collection()).await?.is_none_or(|base| base.uuid != uuid))
}

async fn drop_periods(job: &Job<'_>) -> Result<()> {
    let layout = job.change(Layout::clear_all).await?;
    job.settle().await?;
    // Those that must wait, for a majority or for a transaction that holds them, are hidden and go later.
    if !job.catalog.await_majority().await? {
        return Ok(());
    }
    let due: Vec<_> = layout.retired.iter().filter(|retired| layout.may_drop(retired)).collect();
    let destroyed = due.iter().map(|retired| destroy(job, retired).map(delay_of).boxed()).collect();
    let delays = concurrently::try_all(job, destroyed).await?;
    let gone: Vec<_> = due.into_iter().zip(delays).filter(|(_, delay)| delay.is_none()).map(|(gone, _)| gone).collect();
    unlist(job, &gone).await
}
