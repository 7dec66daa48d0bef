//! Following a base that a client has renamed. The rule goes with it, as a TTL index would.

use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;

use super::views::record_views;
use crate::{
    catalog::{Level, Mark},
    doc,
    model::{Layout, Namespace, Retired, Rule, names::numbered},
    plan::audit::Listing,
    roller::{Job, concurrently},
};

/// Moves the periods and the layout to `to`, in place of any that it has. Periods are known by their UUIDs, so every
/// part can be done again.
pub(super) async fn follow(job: &Job<'_>, to: &Namespace) -> Result<()> {
    let (from, catalog) = (job.layout()?, job.catalog);
    if !from.exists() && catalog.layout(to).is_some() {
        return Ok(());
    }
    catalog.add(catalog.new_layout(to, &from.rule.renamed(), from.template.clone()).await).await?;
    if catalog.has_mark(Mark::AppliedRule, &job.namespace).await? {
        catalog.set_mark(Mark::AppliedRule, to, true).await?;
    }
    let is_ours = |uuid: Option<bson::Uuid>| uuid.is_some() && from.periods.iter().any(|period| period.uuid == uuid);
    let clear = |layout: &mut Layout| {
        layout.edit_periods(|periods| periods.retain(|period| !is_ours(period.uuid)));
        layout.clear_all();
    };
    let target = catalog.change(to, clear).await?;
    let stored = job.db()?.list(doc! {}).await?;
    let (names, db) = (new_names(&from, &target, &stored), job.db()?);
    let moving =
        from.periods.iter().zip(&names).filter(|(period, name)| !from.is_base(period) && !stored.contains_key(*name));
    let renames = moving.map(|(period, name)| {
        let (old, new) = (job.namespace.sibling(&period.name), to.sibling(name));
        job.with_lock(move || db.run_briefly(doc! { "renameCollection": old.as_str(), "to": new.as_str() })).boxed()
    });
    concurrently::try_all(job, renames.collect()).await?;
    let mut periods = Vec::new();
    for (period, name) in from.periods.iter().zip(names) {
        // Versions and key filters belong to one collection, so what depends on them is made anew.
        let mut period = period.clone();
        (period.name, period.zone, period.zone_reset) = (name, None, 0);
        period.automatic_filters.clear();
        period.reported = None;
        period.unbounded_since = period.unbounded_since.map(|_| target.version);
        period.index_drop.iter_mut().for_each(|drop| drop.since = target.version);
        periods.push(period);
    }
    let retired_base = from.retired.iter().find(|retired| retired.name == job.namespace.collection());
    let renamed = catalog.change_on(job.primary.as_ref(), to, |layout| {
        let (name, since) = (to.collection().to_owned(), layout.version);
        layout.retired.extend(retired_base.map(|base| Retired { name, since, ..base.clone() }));
        // The archive under this name is the operator's, and no client's rename may shorten or end it.
        let archive = layout.rule.archive.take().or(from.coming_rule().archive.clone());
        let view = layout.rule.direct_view.take().or(from.coming_rule().renamed().direct_view);
        let archived = |rule: &Rule| Rule { archive: archive.clone(), direct_view: view.clone(), ..rule.clone() };
        (layout.rule, layout.next_rule) = (archived(&from.rule), from.next_rule.as_ref().map(archived));
        (layout.paused, layout.mismatch) = (layout.paused || from.paused, from.mismatch.clone());
        layout.template = from.template.clone();
        layout.edit_periods(|own| own.clone_from(&periods));
        if layout.watch.is_some() {
            // These periods may be from a collection that nobody watched.
            layout.announce_watch();
        }
        layout.invalidate_reads();
    });
    catalog.settle(to, renamed.await?.version, Level::Seen, Duration::MAX).await?;
    record_views(catalog, to.db()).await?;
    let emptied = job.change(|layout| {
        layout.edit_periods(Vec::clear);
        layout.clear();
    });
    emptied.await.map(drop)
}

/// The name that each period of `from` gets under `target`, or has got already.
fn new_names(from: &Layout, target: &Layout, stored: &Listing) -> Vec<String> {
    let mut names: Vec<String> = Vec::new();
    for period in from.periods.iter() {
        let stem = match period.name.strip_prefix(&from.prefix) {
            _ if from.is_base(period) => target.namespace.collection().to_owned(),
            Some(rest) => [&target.prefix, rest].concat(),
            None => format!("{}_{}", target.prefix, period.name),
        };
        let is_free = |name: &String| {
            from.is_base(period) || stored.get(name).map_or(!names.contains(name), |found| found.uuid == period.uuid)
        };
        let name = numbered(&stem).find(is_free).unwrap_or_default();
        names.push(name);
    }
    names
}
