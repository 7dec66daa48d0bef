//! What an operator does to a rolling collection with a subcommand: pausing expiry, and adding or dropping periods.

pub mod attach;
pub mod repair;

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{
    Job, Roller, periodic, schema,
    steps::{self, Survivors},
};
use crate::{
    catalog::Level,
    model::{Layout, Namespace, SchemaConflicts},
    plan::operator::{droppable, slot_to_add},
    value::Millis,
};

/// Stops or resumes destruction, and returns once every proxy has.
pub async fn set_paused(roller: &Roller, namespaces: &[Namespace], paused: bool) -> Result<()> {
    let catalog = &roller.catalog;
    // All are stopped before any is waited for.
    for namespace in namespaces {
        // Once the proxy has disabled the TTL, it cannot see that somebody had done so before.
        periodic::check_definition(roller, namespace, None, &SchemaConflicts::default()).await.ok();
        if let Some(layout) = catalog.layout(namespace).filter(|_| !paused) {
            schema::mark_disabled_ttl(catalog, &layout).await?;
        }
        let pause = |layout: &mut Layout| {
            layout.paused = paused;
            layout.alter();
        };
        catalog.change(namespace, pause).await?;
    }
    for namespace in namespaces {
        catalog.settle(namespace, catalog.snapshot().version(namespace), Level::Write, Duration::MAX).await?;
        // An alteration that was under way may have missed the change, so this one disables or enables the base's TTL.
        let job = roller.take(namespace).await?;
        job.change(Layout::alter).await?;
        schema::conform(&job).await?;
        job.release().await?;
    }
    Ok(())
}

/// Makes the period of `time` and `part`, or else closes the open one. Gives the new one's name.
pub async fn add_period(roller: &Roller, namespace: &Namespace, time: Millis, part: u16) -> Result<String> {
    let job = roller.take(namespace).await?;
    let prepared = prepare(&job, time, part).await;
    job.release().await?;
    let name = prepared?;
    roller.finish(namespace, None).await.map(|()| name)
}

async fn prepare(job: &Job<'_>, time: Millis, part: u16) -> Result<String> {
    let slot = slot_to_add(&*job.layout()?, time, part)?;
    while job.layout()?.next().is_none() {
        steps::prepare(job, slot).await?;
        job.finish_unfinished(true).await?;
    }
    job.layout()?.next().map(|next| next.name.clone()).context("no period was added")
}

/// Retires a period with all that it holds.
pub async fn drop_period(roller: &Roller, namespace: &Namespace, name: &str) -> Result<()> {
    let job = roller.take(namespace).await?;
    let outcome = async {
        roller.end_grouping(namespace, Duration::MAX).await?;
        retire(&job, name).await
    };
    let outcome = outcome.await;
    outcome.and(job.release().await)?;
    roller.finish(namespace, None).await
}

async fn retire(job: &Job<'_>, name: &str) -> Result<()> {
    loop {
        let layout = job.layout()?;
        let period = droppable(&layout, name)?;
        let would_lose_search = layout.is_base(period) && schema::has_search_indexes(job).await?;
        ensure!(!would_lose_search, "{name} may have Atlas Search indexes, which would go with it; drop them first");
        let Some(cause) = steps::delay_of(steps::retire(job, &[period], Survivors::Dropped).await)? else {
            return Ok(());
        };
        job.finish_unfinished(false).await?;
        job.back_off(cause).await?;
    }
}
