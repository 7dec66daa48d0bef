//! Periodic checks for what no request tells of: dead proxies, emptied periods, and what happens on direct connections,
//! such as new views, restores, and changes or writes to a base.
//!
//! The oldest proxy makes them for all, so that the cost does not grow with their number.

mod dead_proxies;
mod strays;

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use anyhow::Result;

use super::{Roller, audit, live_views, schema};
use crate::{
    catalog::BasesChecked,
    doc,
    model::{Layout, Namespace, Period, SchemaConflicts},
    plan::{
        audit::Described,
        maintenance::may_be_emptied,
        schema::base::{has_longer_ttl, is_in_step},
    },
    value::{ArrayBuf, Doc},
};

/// The most bases that are checked in one round.
const BASES_IN_A_ROUND: usize = 200;
const PERIODS_IN_A_ROUND: usize = 25;
/// Listing collections takes no more than one part in this many of the time.
const LISTING_SHARE: u32 = 200;

/// Checks every half lease, for as long as it is polled.
pub(super) async fn run(roller: &Arc<Roller>) {
    let (mut to_check_for_emptiness, mut next_sweep) = (VecDeque::new(), Instant::now());
    let (catalog, mut next_audit, mut pass) = (&roller.catalog, Instant::now(), Pass::default());
    loop {
        tokio::time::sleep(catalog.lease_length() / 2).await;
        if catalog.term().is_none()
            || log_failure("clear up after dead proxies", dead_proxies::clear_up(roller).await) != Some(true)
        {
            continue;
        }
        let started = Instant::now();
        if started >= next_audit {
            log_failure("compare the catalog with the database", audit::everything(roller).await);
            log_failure("look for emptied periods", review_emptied(roller, &mut to_check_for_emptiness).await);
            next_audit = started + (catalog.lease_length() * 2).max(started.elapsed() * LISTING_SHARE);
        }
        if started >= next_sweep {
            log_failure("remove old receipts", roller.sweep_receipts().await);
            next_sweep = started + catalog.lease_length() * 2;
        }
        log_failure("check the bases", pass.round(roller).await);
    }
}

fn log_failure<T>(attempt: &str, outcome: Result<T>) -> Option<T> {
    outcome.inspect_err(|error| tracing::debug!("cannot {attempt}: {error:#}")).ok()
}

/// Makes a review due for those of the next `remaining` periods that clients have emptied.
async fn review_emptied(roller: &Roller, remaining: &mut VecDeque<(Namespace, String)>) -> Result<()> {
    let catalog = &roller.catalog;
    if remaining.is_empty() {
        for layout in catalog.snapshot().layouts() {
            let periods = layout.periods.iter().filter(|period| may_be_emptied(layout, period));
            remaining.extend(periods.map(|period| (layout.namespace.clone(), period.name.clone())));
        }
    }
    for (namespace, name) in remaining.drain(..remaining.len().min(PERIODS_IN_A_ROUND)) {
        if !roller.collections(&namespace).has_match(&name, Doc::EMPTY).await? {
            let make_due = |period: &mut Period| period.review_at = Some(catalog.upstream.now());
            catalog.change(&namespace, |layout| layout.edit(&name, make_due)).await?;
        }
    }
    Ok(())
}

/// One check of every base, which may take several rounds. It begins again when it has ended.
#[derive(Default)]
struct Pass {
    remaining: VecDeque<Namespace>,
    checked: BasesChecked,
    /// The collections whose disabled TTL this proxy has marked. An older proxy disables one with no mark.
    marked: HashSet<Namespace>,
    counts: HashMap<Namespace, strays::LastCount>,
}

impl Pass {
    async fn round(&mut self, roller: &Roller) -> Result<()> {
        let catalog = &roller.catalog;
        if self.remaining.is_empty() {
            self.checked = BasesChecked { at: catalog.upstream.now(), except: Vec::new() };
            self.remaining.extend(catalog.snapshot().layouts().map(|layout| layout.namespace.clone()));
            self.remaining.make_contiguous().sort();
        }
        if self.remaining.is_empty() {
            return Ok(());
        }
        let mut conflicts = catalog.schema_conflicts().await?;
        let bases: Vec<_> = self.remaining.iter().take(BASES_IN_A_ROUND).cloned().collect();
        for bases in bases.chunk_by(|a, b| a.db() == b.db()) {
            let names: ArrayBuf = bases.iter().map(Namespace::collection).collect();
            let listing = roller.collections(&bases[0]).list(doc! { "name": doc! { "$in": names } }).await;
            let mut listing = log_failure("list the bases", listing).unwrap_or_default();
            for namespace in bases {
                if let Some(layout) = catalog.layout(namespace) {
                    let listed = listing.remove(namespace.collection());
                    self.check(roller, &layout, listed, &conflicts.remove(namespace).unwrap_or_default()).await?;
                }
                self.remaining.pop_front();
            }
        }
        if self.remaining.is_empty() { catalog.record_bases_checked(&self.checked).await } else { Ok(()) }
    }

    /// Fails only if the catalog does, so that one base cannot keep the others from their checks.
    async fn check(
        &mut self,
        roller: &Roller,
        layout: &Layout,
        listed: Option<Described>,
        conflicts: &SchemaConflicts,
    ) -> Result<()> {
        let (catalog, namespace) = (&roller.catalog, &layout.namespace);
        if !layout.has_disabled_ttl() {
            self.marked.remove(namespace);
        } else if self.marked.insert(namespace.clone()) {
            schema::mark_disabled_ttl(catalog, layout).await?;
        }
        let checked = check_definition(roller, namespace, listed, conflicts).await;
        if !matches!(checked, Ok(true)) {
            self.checked.except.push((namespace.clone(), catalog.base_checked_at(layout).await?));
        }
        log_failure("check the live views", live_views::check(roller, layout).await);
        if let Err(error) = checked.and(strays::check(roller, namespace, &mut self.counts).await) {
            tracing::debug!(%namespace, "cannot check the base: {error:#}");
        }
        Ok(())
    }
}

/// Takes in changes of a base's TTL, indexes and options, unless it is busy. False if a longer TTL is left over.
pub(super) async fn check_definition(
    roller: &Roller,
    namespace: &Namespace,
    listed: Option<Described>,
    conflicts: &SchemaConflicts,
) -> Result<bool> {
    let catalog = &roller.catalog;
    let Some(layout) = catalog.layout(namespace) else { return Ok(true) };
    let found = roller.collections(namespace).template_of(namespace.collection(), listed).await?;
    let search_has_changed = !conflicts.search_indexes.is_empty()
        && schema::search_indexes_of(&catalog.upstream, namespace)
            .await?
            .is_some_and(|names| names != conflicts.search_indexes);
    if is_in_step(&layout, found.as_ref(), conflicts) && !search_has_changed {
        return Ok(true);
    }
    if layout.owner.is_some() || layout.altering.is_some() || catalog.snapshot().freezing(namespace).is_some() {
        return Ok(!has_longer_ttl(&layout, found.as_ref()));
    }
    let job = roller.take(namespace).await?;
    if search_has_changed {
        schema::has_search_indexes(&job).await?;
    }
    schema::take_in(&job).await?;
    job.release().await.map(|()| true)
}
