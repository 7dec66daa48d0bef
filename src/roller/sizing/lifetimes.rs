//! Reading the lifetimes of the documents that arrive in the open period.

use std::collections::HashMap;

use anyhow::Result;
use bson::Uuid;

use crate::{
    doc,
    model::{Layout, Namespace, Span},
    plan::sizing::{Lifetimes, MOST_LIFETIMES, may_choose_period},
    roller::Roller,
    value::{DocBuf, path},
};

pub struct Arrivals {
    /// The open period at the last look, and how many documents it had.
    open: Option<Uuid>,
    documents: i64,
    lifetimes: Lifetimes,
}

pub async fn watch(roller: &Roller, layout: &Layout, all: &mut HashMap<Namespace, Arrivals>) -> Result<()> {
    let (namespace, open, now) = (&layout.namespace, layout.open(), roller.catalog.upstream.now());
    if !may_choose_period(layout) || !roller.rules.load().leave_period_out(namespace) {
        all.remove(namespace);
        return if layout.chosen_period.is_some() { choose(roller, layout, None).await } else { Ok(()) };
    }
    let (db, new) =
        (roller.collections(namespace), || Arrivals { open: None, documents: 0, lifetimes: Lifetimes::new(now) });
    let (seen, documents) = (all.entry(namespace.clone()).or_insert_with(new), db.estimate(&open.name).await?);
    let arrivals = documents - if seen.open == open.uuid { seen.documents } else { 0 };
    (seen.open, seen.documents) = (open.uuid, documents);
    if arrivals <= 0 {
        return Ok(());
    }
    // The greatest `_id`s are the latest if they rise, and otherwise a sample of the open period.
    let order = if roller.catalog.upstream.can().await.scans_backwards() { "$natural" } else { "_id" };
    let latest = doc! {
        "find": &open.name,
        "sort": doc! { order: -1 },
        "projection": path::projection(layout.rule.expiry_paths()),
        "limit": MOST_LIFETIMES.min(arrivals as usize),
    };
    match seen.lifetimes.note(layout, arrivals, db.rows(latest).await?.iter().map(DocBuf::as_doc), now) {
        Some(length) => choose(roller, layout, Some(length)).await,
        None => Ok(()),
    }
}

async fn choose(roller: &Roller, layout: &Layout, length: Option<Span>) -> Result<()> {
    let store = |latest: &mut Layout| {
        if latest.rule == layout.rule {
            latest.choose_period(length);
        }
    };
    let length = roller.catalog.change(&layout.namespace, store).await?.period_length();
    tracing::info!(namespace = %layout.namespace, "new periods are {length} long");
    roller.catalog.announce().await.map(drop)
}
