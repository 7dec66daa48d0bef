//! The steps of an unroll that need the collection to themselves.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt};

use super::{BATCH, live_ids};
use crate::{
    array, doc,
    model::{Contents, DISABLED_TTL, Retention, TTL, Unroll, UnrollBatch},
    plan::{Removal, Routing},
    roller::{
        Job, aside,
        collections::failed_with,
        delete_events,
        steps::{Survivors, delay_of, raise_fence, retire},
        survivors::survivors,
    },
    value::{ArrayBuf, Doc, DocBuf, filter::by_ids},
    wire::{Code, MAX_DOCUMENT},
};

/// Moves the first of `ids` from a period to the base, and gives how many it has dealt with.
pub(super) async fn move_batch(job: &Job<'_>, name: &str, ids: &[DocBuf]) -> Result<usize> {
    let (routing, base) = (Routing::new(job.layout()?, job.catalog.upstream.now()), job.namespace.collection());
    let period = routing.layout.period(name).context("the period has gone")?;
    let mut taken = ids.len();
    let mut docs = loop {
        let wanted = routing.live(period, by_ids(ids[..taken].iter().map(DocBuf::as_doc)).as_doc());
        let find = doc! { "find": name, "filter": wanted, "batchSize": BATCH + 1 };
        let rows = job.catalog.upstream.stream(job.namespace.db(), find);
        let (mut rows, mut docs, mut bytes) = (std::pin::pin!(rows.await?), Vec::new(), 0);
        while bytes <= MAX_DOCUMENT / 2
            && let Some(row) = rows.try_next().await?
        {
            bytes += row.size();
            docs.push(row);
        }
        if bytes <= MAX_DOCUMENT / 2 || taken == 1 {
            break docs;
        }
        taken = (docs.len() / 2).max(1);
    };
    if docs.is_empty() {
        return Ok(taken);
    }
    // They come by `_id`, and go in as they were stored. Two shards can have the same one.
    let places: HashMap<_, _> = ids[..taken].iter().map(|id| id.as_doc().bytes()).zip(0..).collect();
    docs.sort_by_cached_key(|doc| places.get(doc.as_doc().only(&["_id"]).as_doc().bytes()).copied());
    let ordered: ArrayBuf = docs.iter().collect();
    let filter = by_ids(ordered.as_doc().docs());
    job.change(|layout| {
        let version = layout.version;
        layout.edit(name, |period| period.last_unrolled = version);
        layout.unroll = Unroll::Frozen(Some(UnrollBatch { period: name.to_owned(), filter: filter.clone() }));
    })
    .await?;
    let bypass = routing.layout.template.strict_validator().map(|_| true);
    let copy = doc! { "insert": base, "documents": &ordered, "bypassDocumentValidation": bypass };
    match job.db()?.remove(Removal::after(copy, name, ordered.as_doc().docs())).await {
        // The next pass takes them.
        Err(error) if failed_with(&error, Code::DuplicateKey) && aside::purge(job, base).await? => {
            drop_copied(job).await?
        }
        moved => {
            ensure!(moved.context("cannot move a batch to the plain collection")?, "a batch changed as it was moved")
        }
    }
    Ok(taken)
}

/// Takes a period off the list, if what it still holds is little enough to move at once.
pub(super) async fn unlist(job: &Job<'_>, name: &str) -> Result<()> {
    let layout = job.layout()?;
    let Some(period) = layout.period(name) else { return Ok(()) };
    let rest: Vec<_> = live_ids(job.catalog, &layout, period).await?.take(BATCH).try_collect().await?;
    if !rest.is_empty() {
        move_batch(job, name, &rest).await?;
    }
    if period.name != layout.open().name {
        return delay_of(retire(job, &[period], Survivors::None).await).map(drop);
    }
    job.change(|layout| layout.edit(name, |period| period.fenced = true)).await?;
    let cutoff = layout.cutoff(period, job.catalog.upstream.now());
    if raise_fence(job, name).await? && survivors(job, name, cutoff, 0).await?.is_some() {
        delete_events::finish(job, name, Doc::EMPTY).await?;
        job.change(|layout| {
            layout.edit_periods(Vec::clear);
            layout.retire(name, period.uuid, Contents::All, None);
            layout.invalidate_reads();
        })
        .await?;
    }
    Ok(())
}

/// Lets requests go on. If the batch `was_cut_short`, part of it may be in both places.
pub async fn unfreeze(job: &Job<'_>, was_cut_short: bool) -> Result<()> {
    if was_cut_short {
        drop_copied(job).await?;
    }
    job.change(|layout| layout.unroll = Unroll::Running).await?;
    job.catalog.announce().await.map(drop)
}

/// Deletes from the batch's period the documents that the base has, byte for byte.
async fn drop_copied(job: &Job<'_>) -> Result<()> {
    let Unroll::Frozen(Some(UnrollBatch { period, filter })) = job.layout()?.unroll.clone() else {
        return Ok(());
    };
    let copies = job.db()?.rows(doc! { "find": job.namespace.collection(), "filter": &filter }).await?;
    let copies: HashSet<_> = copies.iter().map(|copy| copy.as_doc().bytes()).collect();
    let originals = job.db()?.rows(doc! { "find": &period, "filter": filter }).await?;
    let copied = originals.iter().map(DocBuf::as_doc).filter(|original| copies.contains(original.bytes()));
    job.db()?.remove(Removal::exactly(&period, copied)).await.map(drop)
}

/// Makes the base's TTL index keep what the rule kept, where one can. Says whether one can.
pub(super) async fn restore_ttl(job: &Job<'_>) -> Result<bool> {
    let (layout, base) = (job.layout()?, job.namespace.collection());
    let rule = &layout.rule;
    if let Some(seconds) = layout.own_expiry() {
        return job.db()?.run(doc! { "collMod": base, TTL: seconds }).await.map(|_| true);
    }
    if !rule.retention_for.is_empty() {
        // Indexes keep the shortest retention that matches, so they stand only for classes that were taken from them.
        let were_followed = rule.follows.retention && rule.is_like_a_ttl_index();
        for index in layout.template.indexes().filter(|index| were_followed && rule.ttl_of(*index).is_some()) {
            job.db()?
                .run(doc! { "collMod": base, "index": doc! { "name": index.get("name"), TTL: rule.ttl_of(index) } })
                .await?;
        }
        return Ok(were_followed);
    }
    let seconds = match rule.retention {
        Retention::For(span) if rule.is_like_a_ttl_index() && rule.time_field != "_id" => {
            (span.longest() / 1000).min(DISABLED_TTL.into()) as i32
        }
        _ => return Ok(false),
    };
    let is_on_time = |index: &Doc| rule.ttl_of(index.set(TTL, 0).as_doc()).is_some();
    let wanted = doc! { "key": doc! { (&rule.time_field): 1 }, "name": format!("{}_1", rule.time_field) };
    let index = layout.template.indexes().find(is_on_time);
    if let Some(index) = index {
        let change = doc! { "collMod": base, "index": doc! { "name": index.get("name"), TTL: seconds } };
        match job.db()?.run(change).await {
            // Before MongoDB 5.1, an index that has no TTL cannot be given one.
            Err(_) if !index.has(TTL) => {
                job.db()?.run(doc! { "dropIndexes": base, "index": index.get("name") }).await?
            }
            changed => return changed.map(|_| true),
        };
    }
    let index = index.unwrap_or(wanted.as_doc()).set(TTL, seconds);
    job.db()?.run(doc! { "createIndexes": base, "indexes": array![index] }).await.map(|_| true)
}
