//! Reporting how the database differs from the catalog, and accepting that.

use anyhow::{Context, Result};

use crate::{
    model::Namespace,
    plan::audit::filter,
    roller::{Roller, audit, schema, steps::lower_fence},
};

/// Brings the layout in line with the database. Gives a line for each period that is missing, each collection that may
/// be a period, and each key that is held twice.
pub async fn examine(roller: &Roller, namespace: &Namespace) -> Result<Vec<String>> {
    let job = roller.take(namespace).await?;
    audit::collection(&job).await?;
    let layout = job.layout()?;
    let duplicates = schema::duplicates(&job, &layout, |_| true).await?;
    let mut unlisted: Vec<_> = job.db()?.list(filter(&layout)).await?.into_keys().collect();
    job.release().await?;

    unlisted.retain(|name| layout.slot_named(name).is_some() && layout.hidden_names().all(|listed| listed != name));
    unlisted.sort();
    let missing = layout.periods.iter().filter(|period| period.uuid.is_none() && !layout.is_base(period));
    let mut lines: Vec<_> = missing.map(|period| format!("missing: {}", period.name)).collect();
    lines.extend(
        unlisted.iter().map(|name| format!("not attached: {name}; `mongoroll period attach` would make it a period")),
    );
    lines.extend(duplicates.iter().filter_map(|error| Some(format!("duplicate: {}", error.0.as_doc().str("errmsg")?))));
    let advice = match duplicates.len() {
        0 => return Ok(lines),
        schema::MOST_DUPLICATES => "There may be more duplicates. Delete these through the proxy, and repair again.",
        _ => "Both holders of each key stay until you delete one.",
    };
    lines.push(advice.into());
    Ok(lines)
}

/// Accepts what [`examine`] found: measures all periods anew, and lets expiry go on.
pub async fn accept(roller: &Roller, namespace: &Namespace) -> Result<()> {
    let job = roller.take(namespace).await?;
    let layout = job.layout()?;
    let (open, mut uuid) = (layout.open(), layout.open().uuid);
    if uuid.is_none() && !layout.is_base(open) {
        let remade = job.db()?.create(&open.name, &layout.period_template()).await;
        uuid = Some(remade.context("cannot make the open period again")?);
    }
    // A dump may have recorded a fence, which no catalog accounts for.
    for period in layout.periods.iter() {
        job.with_lock(|| lower_fence(&job, &period.name)).await?;
    }
    schema::mark_disabled_ttl(&roller.catalog, &layout).await?;
    // What the periods have refused is tried again.
    roller.catalog.edit_conflicts(namespace, |conflicts| conflicts.indexes.clear()).await?;
    job.change(|layout| {
        layout.edit(&open.name, |open| open.uuid = uuid);
        layout.edit_periods(|all| all.retain(|period| period.uuid.is_some() || period.name == namespace.collection()));
        layout.periods.iter_mut().for_each(|period| period.review_at = None);
        layout.mismatch = None;
        layout.forget_zones(|_| true);
        layout.alter();
    })
    .await?;
    job.release().await?;
    roller.finish(namespace, None).await
}
