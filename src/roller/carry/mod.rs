//! Carrying many survivors to a period of their own, beside requests and other maintenance.
//!
//! The copying takes no job and holds no write back. What clients change meanwhile is copied again. Writes to the old
//! periods wait only for the last of those changes, and then the new period takes their place.

mod changes;
mod copier;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use self::{changes::Changes, copier::Copier};
use super::{
    Job, Roller, TICK,
    scheduler::report_failure,
    steps::{self, Io},
};
use crate::{
    model::{Carry, Layout, Namespace},
    plan::maintenance::may_destroy,
    value::Millis,
};

/// The longest that writes wait for the last changes to be copied.
const LONGEST_HOLD: Duration = Duration::from_secs(5);
/// How often the swap is tried while transactions or a slow proxy are in its way.
const SWAP_TRIES: usize = 20;
/// Failed carries take no more than one part in this many of the time.
const FAILURE_SHARE: Millis = 10;

/// Carries out this proxy's carries, one at a time, for as long as it is polled.
pub(super) async fn run(roller: &Roller) {
    let catalog = &roller.catalog;
    loop {
        tokio::time::sleep(TICK).await;
        let own = |layout: &Layout| {
            Some((layout.namespace.clone(), layout.carry.clone().filter(|carry| carry.proxy == catalog.id)?))
        };
        let carries: Vec<_> = catalog.snapshot().layouts().filter_map(|layout| own(layout)).collect();
        for (namespace, carry) in carries {
            let started = Instant::now();
            if let Err(error) = complete(roller, &namespace, &carry).await
                && let Err(error) = abandon(roller, &namespace, &carry, &error, started.elapsed()).await
            {
                report_failure(catalog, &namespace, &error);
            }
        }
    }
}

async fn complete(roller: &Roller, namespace: &Namespace, carry: &Carry) -> Result<()> {
    let copier = Copier::new(&roller.catalog, namespace, carry).await;
    // A carry is seen again if its end could not be stored, or was rolled back. Nobody has followed its old copies.
    ensure!(copier.count_copies().await? == 0, "it was begun before");
    let mut changes = Changes::from_now(&copier).await?;
    let copied = copier.copy_all(&mut changes).await?;
    changes.draw_near(&copier).await?;

    let job = roller.take(namespace).await?;
    let outcome = swap_patiently(&job, &copier, &mut changes).await;
    job.finish_unfinished(false).await?;
    job.release().await?;
    outcome?;
    metrics::counter!("mongoroll_carried_documents_total").increment(copied);
    tracing::info!(%namespace, period = carry.into.name, documents = copied, "carried survivors");
    Ok(())
}

async fn swap_patiently(job: &Job<'_>, copier: &Copier<'_>, changes: &mut Changes) -> Result<()> {
    for _ in 0..SWAP_TRIES {
        let Some(cause) = steps::delay_of(swap(job, copier, changes).await)? else { return Ok(()) };
        job.finish_unfinished(false).await?;
        job.back_off(cause).await?;
    }
    bail!("open transactions or a slow proxy kept the periods from being retired")
}

async fn swap(job: &Job<'_>, copier: &Copier<'_>, changes: &mut Changes) -> Result<()> {
    // A longer TTL on the base may have saved what had expired. Taking that in abandons the carry.
    job.follow_direct_changes().await?;
    for name in &copier.carry.from {
        job.catch_up_events(name).await?;
    }
    changes.draw_near(copier).await?;
    let (layout, clock) = (job.layout()?, job.clock());
    let leaving = copier.sources(&layout)?;
    ensure!(may_destroy(&layout, &clock) && copier.carry.at <= clock.now, "the upstream's clock has jumped");
    steps::hold(job, &leaving).await?;
    let caught_up = tokio::time::timeout(LONGEST_HOLD, changes.catch_up(copier)).await;
    caught_up.context("too much had changed to copy it while writes wait")??;
    for period in &leaving {
        steps::finish_events(job, period, copier.carry.at).await?;
    }
    for period in leaving.iter().copied().chain([&copier.carry.into]).filter(|period| !layout.is_base(period)) {
        let found = job.describe(&period.name).await?.and_then(|found| found.uuid);
        ensure!(found == period.uuid, "{} has been dropped or replaced on a direct connection", period.name);
    }
    // Its zone is measured afterwards, since that can take long.
    let kept = copier.carry.into.clone().closed(job.clock().now);
    let copied_at = copier.cluster_time().await?;
    copier.sources(&*job.layout()?)?;
    steps::replace(job, &leaving, copier.carry.at, Some((kept, copied_at))).await
}

/// Gives the periods back to their reviews. A carry that something else has ended, such as a new index, has not failed.
async fn abandon(
    roller: &Roller,
    namespace: &Namespace,
    carry: &Carry,
    error: &anyhow::Error,
    took: Duration,
) -> Result<()> {
    let catalog = &roller.catalog;
    let has_failed = catalog.layout(namespace).is_some_and(|layout| layout.sources_of(carry).is_some());
    if has_failed {
        report_failure(
            catalog,
            namespace,
            &anyhow::anyhow!("cannot carry the survivors of {}: {error:#}", carry.from.join(", ")),
        );
    }
    let later = catalog.upstream.now() + FAILURE_SHARE * took.as_millis() as Millis;
    let give_back = |layout: &mut Layout| {
        if layout.carry.as_ref() == Some(carry) {
            layout.abandon_carry();
        }
        for name in carry.from.iter().filter(|_| has_failed) {
            layout.edit(name, |period| {
                (period.review_at, period.failed_carries) = (Some(later), period.failed_carries + 1)
            });
        }
    };
    catalog.change(namespace, give_back).await?;
    catalog.announce().await.map(drop)
}
