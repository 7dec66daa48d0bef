//! Recording which views read a rolling collection, so that no proxy lets one read the base alone.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::{
    catalog::{Catalog, Level},
    model::Namespace,
    plan::{live_view::collection_of, pipeline::named_in},
    roller::{Collections, steps::ACKNOWLEDGEMENT_WAIT},
    value::{Doc, DocBuf},
};

/// The views that read a collection which is about to roll.
pub async fn views_reading(catalog: &Catalog, namespace: &Namespace) -> Result<Vec<DocBuf>> {
    Ok(reading(namespace, &Collections::new(&catalog.upstream, namespace.db()).of_type("view", false).await?))
}

/// Those of `views` that read `namespace`, directly or through each other, by name.
fn reading(namespace: &Namespace, views: &[DocBuf]) -> Vec<DocBuf> {
    let name = |view: &'_ DocBuf| view.as_doc().str("name").unwrap_or_default().to_owned();
    let (mut read, mut found) = (BTreeSet::from([namespace.collection().to_owned()]), Vec::new());
    let reads = |view: &DocBuf, read: &BTreeSet<String>| {
        let options = view.as_doc().doc("options").unwrap_or(Doc::EMPTY);
        let mut names = named_in(options.array("pipeline")).into_iter().chain(options.str("viewOn"));
        // A live view names the periods itself.
        collection_of(options).is_none() && names.any(|name| read.contains(name))
    };
    while let Some(view) = views.iter().find(|view| !read.contains(&name(view)) && reads(view, &read)) {
        read.insert(name(view));
        found.push(view.as_doc().only(&["name", "options"]));
    }
    found.sort_by_key(name);
    found
}

/// Brings the catalog up to date with the views of `db`, and waits until every proxy knows.
pub async fn record_views(catalog: &Catalog, db: &str) -> Result<()> {
    // Read in this order, a listing that another proxy has overtaken is noticed and made again.
    let snapshot = catalog.snapshot();
    let views = Collections::new(&catalog.upstream, db).of_type("view", false).await?;
    for known in snapshot.in_db(db) {
        let views = reading(&known.namespace, &views);
        if views != known.views {
            let changed = catalog.change(&known.namespace, |layout| layout.views = views.clone()).await?;
            let limit = ACKNOWLEDGEMENT_WAIT + catalog.lease_length();
            catalog.settle(&known.namespace, changed.version, Level::Seen, limit).await?;
            return Box::pin(record_views(catalog, db)).await;
        }
    }
    Ok(())
}
