//! Comparing the catalog with the collections that the database has, as after a restore.
//!
//! Where they differ, the layout takes in what is there and trusts no zone, so that answers stay right. Nothing is
//! destroyed until an operator has run `mongoroll repair`.

use anyhow::Result;

use super::{Collections, Job, Roller, schema};
use crate::{
    catalog::Catalog,
    doc,
    model::{Layout, Namespace},
    plan::audit::{Listing, filter, matched},
};

/// The marked collections in `listing` that are neither rolling collections nor listed by one.
fn unclaimed<'a>(catalog: &Catalog, db: &str, listing: &'a Listing) -> Vec<&'a String> {
    let snapshot = catalog.snapshot();
    let is_known = |namespace: &Namespace| snapshot.layout(namespace).or(snapshot.owner_of(namespace)).is_some();
    listing.keys().filter(|name| listing[*name].is_marked() && !is_known(&Namespace::new(db, name))).collect()
}

/// `layout` as it must be to match the database; none if it does.
pub(super) async fn corrected(catalog: &Catalog, layout: &Layout) -> Result<Option<Layout>> {
    let db = Collections::new(&catalog.upstream, layout.namespace.db());
    // Names alone are quick to list, and a collection that is about to start mostly has no periods.
    if layout.is_base_only() && db.entries(filter(layout).as_doc(), true).await?.is_empty() {
        return Ok(None);
    }
    let listing = db.list(filter(layout)).await?;
    Ok(matched(layout, &listing, &unclaimed(catalog, layout.namespace.db(), &listing), catalog.upstream.now()))
}

pub(super) async fn collection(job: &Job<'_>) -> Result<()> {
    let old = job.layout()?;
    let Some(new) = corrected(job.catalog, &old).await? else { return Ok(()) };
    job.change(|layout| {
        (layout.periods, layout.retired) = (new.periods.clone(), new.retired.clone());
        layout.mismatch.clone_from(&new.mismatch);
        // A write may have opened one meanwhile.
        if old.aside.is_some() {
            layout.aside.clone_from(&new.aside);
        }
        layout.forget_zones(|_| true);
        layout.alter();
    })
    .await?;
    let cause = new.mismatch.unwrap_or_default();
    tracing::warn!(namespace = %job.namespace, "{cause}; nothing is destroyed until you run `mongoroll repair`");
    schema::conform(job).await
}

/// Brings the catalog up to date with the views and the collections of every database that has a rolling collection.
pub(super) async fn everything(roller: &Roller) -> Result<()> {
    let catalog = &roller.catalog;
    catalog.restore_lost().await?;
    let snapshot = catalog.snapshot();
    for db in snapshot.layouts().map(|layout| layout.namespace.db()).collect::<std::collections::BTreeSet<_>>() {
        schema::record_views(catalog, db).await?;
        let listing = Collections::new(&catalog.upstream, db).list(doc! {}).await?;
        let (snapshot, unclaimed) = (catalog.snapshot(), unclaimed(catalog, db, &listing));
        // A collection that has an owner may differ for a moment, and is looked at the next time.
        for layout in snapshot.in_db(db).filter(|layout| layout.owner.is_none() && layout.template.can_roll()) {
            if matched(layout, &listing, &unclaimed, 0).is_some() {
                let job = roller.take(&layout.namespace).await?;
                collection(&job).await?;
                job.release().await?;
            }
        }
    }
    Ok(())
}
