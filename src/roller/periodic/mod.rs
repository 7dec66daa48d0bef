//! Periodic checks for what happens on direct connections: new views, restores, and changes or writes to a base.
//!
//! One proxy makes them for all, so that the cost does not grow with their number.

mod strays;

use std::{
    collections::{HashMap, VecDeque},
    sync::atomic::Ordering::Relaxed,
    time::Instant,
};

use anyhow::Result;

use super::{Roller, audit, schema};
use crate::{
    model::{Conflicts, Namespace},
    plan::schema::base::{is_in_step, may_have_new_ttl},
    value::Millis,
};

/// The most bases that are checked in one round.
const BASES_IN_A_ROUND: usize = 200;
/// Listing collections takes no more than one part in this many of the time.
const LISTING_SHARE: u32 = 200;

/// Checks every half lease, for as long as it is polled.
pub(super) async fn run(roller: &Roller) {
    let (catalog, mut next_audit, mut pass) = (&roller.catalog, Instant::now(), Pass::default());
    loop {
        tokio::time::sleep(catalog.lease_length() / 2).await;
        if !roller.leads.load(Relaxed) || catalog.term().is_none() {
            continue;
        }
        let started = Instant::now();
        if started >= next_audit {
            if let Err(error) = audit::everything(roller).await {
                tracing::debug!("cannot compare the catalog with the database: {error:#}");
            }
            next_audit = started + (catalog.lease_length() * 2).max(started.elapsed() * LISTING_SHARE);
        }
        if let Err(error) = pass.round(roller).await {
            tracing::debug!("cannot check the bases: {error:#}");
        }
    }
}

/// One check of every base, which may take several rounds. It begins again when it has ended.
#[derive(Default)]
struct Pass {
    remaining: VecDeque<Namespace>,
    /// When it began, unless it has met a base whose TTL the catalog may not know.
    began: Option<Millis>,
    counts: HashMap<Namespace, i64>,
}

impl Pass {
    async fn round(&mut self, roller: &Roller) -> Result<()> {
        let catalog = &roller.catalog;
        if self.remaining.is_empty() {
            self.began = Some(catalog.upstream.now());
            self.remaining.extend(catalog.snapshot().layouts().map(|layout| layout.namespace.clone()));
        }
        let mut conflicts = catalog.schema_conflicts().await?;
        for namespace in self.remaining.drain(..self.remaining.len().min(BASES_IN_A_ROUND)) {
            let checked = check_definition(roller, &namespace, &conflicts.remove(&namespace).unwrap_or_default()).await;
            self.began = self.began.filter(|_| matches!(checked, Ok(true)));
            if let Err(error) = checked.and(strays::check(roller, &namespace, &mut self.counts).await) {
                tracing::debug!(%namespace, "cannot check the base: {error:#}");
            }
        }
        match self.began.filter(|_| self.remaining.is_empty()) {
            Some(began) => catalog.record_bases_checked(began).await,
            None => Ok(()),
        }
    }
}

/// Takes in changes of a base's TTL, indexes and options, unless it is busy. Says whether its TTL is known now.
pub(super) async fn check_definition(roller: &Roller, namespace: &Namespace, conflicts: &Conflicts) -> Result<bool> {
    let catalog = &roller.catalog;
    let Some(layout) = catalog.layout(namespace) else { return Ok(true) };
    let found = roller.collections(namespace).template(namespace.collection()).await?;
    let search_has_changed = !conflicts.search_indexes.is_empty()
        && schema::search_indexes_of(&catalog.upstream, namespace).await? != conflicts.search_indexes;
    if is_in_step(&layout, found.as_ref(), conflicts) && !search_has_changed {
        return Ok(true);
    }
    if layout.owner.is_some() || layout.altering.is_some() || catalog.snapshot().freezing(namespace).is_some() {
        return Ok(!may_have_new_ttl(&layout, found.as_ref(), conflicts));
    }
    let job = roller.take(namespace).await?;
    if search_has_changed {
        schema::has_search_indexes(&job).await?;
    }
    schema::take_in_without_builds(&job).await?;
    job.release().await.map(|()| true)
}
