//! Giving the change streams of a watched collection a delete event for each document that expires.

mod batches;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;

pub(super) use self::batches::{give_up, remove_outdated};
use super::{
    Job, Roller, TICK,
    aside::{BATCH, remove_matching},
    steps::{self, Io},
};
use crate::{
    doc,
    model::{Events, Layout, Namespace},
    plan::{
        Routing,
        delete_events::{Due, Way, interval, unreported},
        maintenance::may_destroy,
    },
    value::{Doc, Millis},
};

/// The most documents of one period that one step deletes, so that rolls get their turn.
const DELETES_IN_A_STEP: usize = 20 * BATCH;

/// Asks for the step wherever documents are due their event, for as long as it is polled. Taking a collection changes
/// its layout, which one that has nothing to report is spared.
pub(super) async fn run(roller: &Arc<Roller>) {
    let (catalog, mut looked_at) = (&roller.catalog, HashMap::<Namespace, Instant>::new());
    loop {
        tokio::time::sleep(TICK).await;
        let snapshot = catalog.snapshot();
        for layout in snapshot.layouts().filter(|layout| layout.watch.is_some() && catalog.term().is_some()) {
            let (namespace, interval) = (&layout.namespace, interval(layout, catalog.lease_length()));
            let is_recent = |at: Millis| (0..interval).contains(&(catalog.upstream.now() - at));
            let has_looked = |at: &Instant| at.elapsed() < Duration::from_millis(interval.unsigned_abs());
            if layout.events_checked_at().is_some_and(is_recent) || looked_at.get(namespace).is_some_and(has_looked) {
                continue;
            }
            looked_at.insert(namespace.clone(), Instant::now());
            match is_due(roller, layout).await {
                Ok(true) => roller.request_delete_events(layout),
                Ok(false) => {}
                Err(error) => tracing::debug!(%namespace, "cannot look for expired documents: {error:#}"),
            }
        }
    }
}

async fn is_due(roller: &Roller, layout: &Arc<Layout>) -> Result<bool> {
    let (catalog, clock) = (&roller.catalog, roller.catalog.clock());
    if !layout.has_delete_events() {
        return catalog.start_delete_events(&layout.namespace, TICK).await.map(|()| false);
    }
    let (routing, can) = (Routing::new(layout.clone(), clock.now), catalog.upstream.can().await);
    for period in layout.periods.iter().filter(|_| may_destroy(layout, &clock)) {
        let outdated = layout.has_outdated_report(period, clock.now);
        let Some(due) = Due::of(&routing, period, &can) else { continue };
        // The step reports a failure, which would go unseen here.
        let found = roller.collections(&layout.namespace).has_match(&period.name, due.filter.as_doc());
        if outdated || found.await.unwrap_or(true) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Reports what has expired in every period, or some of it if that takes long. The step then stays due.
pub(super) async fn send_due(job: &Job<'_>) -> Result<()> {
    // The time is read first, so that no document is reported which a longer TTL has saved.
    let now = job.clock().now;
    if !job.follow_direct_changes().await? {
        return Ok(());
    }
    let (layout, mut is_done) = (job.layout()?, true);
    for period in layout.periods.iter() {
        is_done &= send_from(job, &period.name, now).await?;
    }
    if is_done { job.change(|layout| note_check(layout, now)).await.map(drop) } else { Ok(()) }
}

fn note_check(layout: &mut Layout, now: Millis) {
    if let Some(watch) = layout.watch.as_mut().filter(|watch| watch.checked_at.is_some()) {
        watch.checked_at = Some(now);
    }
}

/// Reports what has expired in the period `name` at `now`. Says whether that is complete.
async fn send_from(job: &Job<'_>, name: &str, now: Millis) -> Result<bool> {
    let layout = job.layout()?;
    if !layout.has_delete_events() || !may_destroy(&layout, &job.clock()) {
        return Ok(true);
    }
    let is_clean = remove_outdated(job, name).await?;
    let routing = Routing::new(job.layout()?, now);
    let due = routing.layout.period(name).and_then(|period| Due::of(&routing, period, &job.can));
    let Some(Due { filter, way }) = due else { return Ok(is_clean) };
    if !job.db()?.has_match(name, filter.as_doc()).await? {
        return Ok(is_clean);
    }
    match way {
        Way::Batches { reported } if batches::send(job, name, filter.as_doc(), &reported, now).await? => {
            return Ok(true);
        }
        Way::CloseIfMany(slot)
            if has_many(job, name, filter.as_doc()).await?
                && steps::delay_of(steps::prepare(job, slot).await)?.is_none() =>
        {
            return Ok(false);
        }
        _ => {}
    }
    // A document that a write is just removing is left for the next look.
    let (found, _) = remove_matching(job, name, filter.as_doc(), Some(DELETES_IN_A_STEP), Events::Expiry).await?;
    Ok(is_clean && found < DELETES_IN_A_STEP)
}

async fn has_many(job: &Job<'_>, name: &str, filter: Doc<'_>) -> Result<bool> {
    let find = doc! { "find": name, "filter": filter, "skip": BATCH, "limit": 1, "projection": doc! { "_id": 1 } };
    Ok(!job.db()?.rows(find).await?.is_empty())
}

/// Comes before the period `name` is retired, while writes to it still go on: reports what has expired so far.
pub(super) async fn catch_up(job: &Job<'_>, name: &str) -> Result<()> {
    let now = job.clock().now;
    while job.layout()?.has_delete_events() && job.follow_direct_changes().await? && !send_from(job, name, now).await? {
    }
    Ok(())
}

/// Comes when the period `name` is fenced, to be retired with the documents that match `leaving`. Those that are
/// unreported are deleted, so that their events are true also if the retirement is given up.
pub(super) async fn finish(job: &Job<'_>, name: &str, leaving: Doc<'_>) -> Result<()> {
    let layout = job.layout()?;
    let Some(period) = layout.period(name).filter(|_| layout.has_delete_events()) else { return Ok(()) };
    let filter = unreported(&layout, period, leaving);
    while !remove_matching(job, name, filter.as_doc(), None, Events::Expiry).await?.1 {}
    batches::forget(job, doc! { "period": name }.as_doc()).await
}
