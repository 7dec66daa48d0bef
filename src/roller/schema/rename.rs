//! Following a base that a client has renamed. The rule goes with it, as a TTL index would.

use std::time::Duration;

use anyhow::Result;

use super::views::record_views;
use crate::{
    catalog::{Level, Mark},
    doc,
    model::{Layout, Namespace, Period, Retired, Rule},
    roller::Job,
};

/// Moves the periods and the layout to `to`, in place of any that it has. Periods are known by their UUIDs, so every
/// part can be done again.
pub(super) async fn follow(job: &Job<'_>, to: &Namespace) -> Result<()> {
    let (from, catalog) = (job.layout()?, job.catalog);
    if !from.exists() && catalog.layout(to).is_some() {
        return Ok(());
    }
    catalog.add(catalog.new_layout(to, &from.rule, from.template.clone()).await).await?;
    if catalog.has_mark(Mark::AppliedRule, &job.namespace).await? {
        catalog.set_mark(Mark::AppliedRule, to, true).await?;
    }
    let is_ours = |uuid: Option<bson::Uuid>| uuid.is_some() && from.periods.iter().any(|period| period.uuid == uuid);
    let clear = |layout: &mut Layout| {
        layout.edit_periods(|periods| periods.retain(|period| !is_ours(period.uuid)));
        layout.clear_all();
    };
    let target = catalog.change(to, clear).await?;
    let mut periods = Vec::new();
    for period in from.periods.iter() {
        let name = rename_period(job, period, &target).await?;
        // Versions and key filters belong to one collection, so what depends on them is made anew.
        let mut period = period.clone();
        (period.name, period.zone, period.zone_reset) = (name, None, 0);
        period.automatic_filters.clear();
        period.unbounded_since = period.unbounded_since.map(|_| target.version);
        periods.push(period);
    }
    let retired_base = from.retired.iter().find(|retired| retired.name == job.namespace.collection());
    let renamed = catalog.change(to, |layout| {
        let (name, since) = (to.collection().to_owned(), layout.version);
        layout.retired.extend(retired_base.map(|base| Retired { name, since, ..base.clone() }));
        // The archive under this name is the operator's, and no client's rename may shorten or end it.
        let archive = layout.rule.archive.take().or(from.coming_rule().archive.clone());
        let archived = |rule: &Rule| Rule { archive: archive.clone(), ..rule.clone() };
        (layout.rule, layout.next_rule) = (archived(&from.rule), from.next_rule.as_ref().map(archived));
        (layout.paused, layout.mismatch) = (layout.paused || from.paused, from.mismatch.clone());
        layout.template = from.template.clone();
        layout.edit_periods(|own| own.clone_from(&periods));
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

/// Gives a period the name that it has under `to`.
async fn rename_period(job: &Job<'_>, period: &Period, target: &Layout) -> Result<String> {
    let (from, to) = (job.layout()?, &target.namespace);
    if from.is_base(period) {
        return Ok(to.collection().to_owned());
    }
    let stem =
        [&target.prefix, period.name.strip_prefix(&from.prefix).unwrap_or(&format!("_{}", period.name))].concat();
    let mut name = stem.clone();
    for suffix in 2.. {
        match job.db()?.describe(&name).await? {
            Some(found) if found.uuid == period.uuid => return Ok(name),
            Some(_) => name = format!("{stem}_{suffix}"),
            None => break,
        }
    }
    let (old, new) = (job.namespace.sibling(&period.name), to.sibling(&name));
    let db = job.db()?;
    job.with_lock(|| db.run_briefly(doc! { "renameCollection": old.as_str(), "to": new.as_str() })).await?;
    Ok(name)
}
