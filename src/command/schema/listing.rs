//! `listCollections` and `listIndexes`, which show the base as the application made it, and no period.

use crate::{
    catalog::{Level, Snapshot},
    command::read::cursors,
    doc,
    exec::{
        Answer, Call, Result,
        cursor::{Rows, drain},
    },
    model::Namespace,
    value::{Doc, DocBuf},
};

/// Every row of the request's own command, which the server judges.
async fn listed(call: &mut Call<'_>) -> Result<Vec<DocBuf>> {
    call.check_wellformed()?;
    let request = call.request();
    drain(&mut call.exchange, doc! { (request.name): request.target }.and(request.arguments(&[]).as_doc())).await
}

async fn answer(call: &mut Call<'_>, namespace: Namespace, rows: Vec<DocBuf>) -> Result<Answer> {
    cursors::open_unpinned(call, namespace, Rows::Ready(rows.into())).await.map(Answer::Body)
}

pub async fn collections(call: &mut Call<'_>) -> Result<Answer> {
    let (db, catalog) = (call.request().db, &call.proxy.catalog);
    let before = call.pin(Level::Read).await?.snapshot.clone();
    if before.in_db(db).next().is_none() {
        return Ok(Answer::Relay(None));
    }
    let mut rows = listed(call).await?;
    let name = |row: &DocBuf| Namespace::new(db, row.as_doc().str("name").unwrap_or_default());
    let hide = |rows: &mut Vec<DocBuf>, snapshot: &Snapshot| rows.retain(|row| snapshot.owner_of(&name(row)).is_none());
    hide(&mut rows, &before);
    let named: Vec<_> =
        before.in_db(db).filter(|layout| layout.rule.name.is_some() || layout.rule.split_by.is_some()).collect();
    // Another proxy may be making a period that it has not announced yet.
    if rows.iter().map(name).any(|row| {
        before.namesake_of(&row).is_some() || named.iter().any(|layout| layout.slot_named(row.collection()).is_some())
    }) {
        call.refresh().await?;
        hide(&mut rows, &catalog.snapshot());
    }
    for row in &mut rows {
        if let (Some(options), Some(layout)) = (row.as_doc().doc("options"), before.rolling(&name(row))) {
            *row = row.as_doc().set("options", layout.declared_options(options));
        }
    }
    answer(call, Namespace::new(db, "$cmd.listCollections"), rows).await
}

pub async fn indexes(call: &mut Call<'_>) -> Result<Answer> {
    let mut layout = call.scope(Level::Read).await?.current;
    if layout.is_base_only() && !layout.has_disabled_ttl() {
        return Ok(Answer::Relay(None));
    }
    let rows = listed(call).await?;
    // The proxy that has made an index may not have waited for this one.
    if rows.iter().filter_map(|index| index.as_doc().str("name")).any(|name| layout.template.index(name).is_none()) {
        call.refresh().await?;
        layout = call.proxy.catalog.layout(&layout.namespace).unwrap_or(layout);
    }
    // An index that was built on the base directly is not in force until the periods have it too.
    let is_in_force = |index: &Doc| {
        layout.is_base_only() || index.str("name").is_none_or(|name| layout.template.index(name).is_some())
    };
    let rows = rows.iter().map(DocBuf::as_doc).filter(is_in_force).map(|index| layout.declared_index(index));
    answer(call, call.namespace(), rows.collect()).await
}
