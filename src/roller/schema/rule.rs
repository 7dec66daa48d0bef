//! Changing the rule of a collection that rolls, so that nothing comes back which had expired.

use anyhow::Result;
use futures_util::{FutureExt, TryStreamExt};

use crate::{
    array,
    catalog::{Catalog, Mark},
    doc,
    model::{Layout, Period, Rule, UniqueIndex, collation_or_simple},
    plan::rules::{self as plan, Takeover},
    roller::{Job, aside::remove_expired, concurrently},
    value::{
        Doc, DocBuf, Millis,
        filter::{both, by_ids},
        path,
    },
};

/// How many documents have their keys looked up with one command.
const BATCH: usize = 500;

/// To be called before a change that may let the base's TTL run again. Afterwards the layout no longer shows that the
/// TTL was disabled by a proxy, and not by somebody who wants expiry stopped.
pub async fn mark_disabled_ttl(catalog: &Catalog, layout: &Layout) -> Result<()> {
    if layout.has_disabled_ttl() { catalog.set_mark(Mark::DisabledTtl, &layout.namespace, true).await } else { Ok(()) }
}

/// Makes `rule` the layout's. If it follows a TTL, `since` is the earliest time at which that TTL may have been set.
///
/// On a plain collection, what was live when a TTL was made longer stays. Here the old retention has gone on hiding
/// documents, so those that it has hidden since come back.
pub async fn set_rule(job: &Job<'_>, rule: &Rule, has_data: bool, since: Option<Millis>) -> Result<()> {
    let (old, now) = (job.layout()?, job.catalog.upstream.now());
    mark_disabled_ttl(job.catalog, &old).await?;
    if !has_data || old.rule.covers(rule) {
        return job.change(|layout| plan::set_rule(layout, rule, Takeover::Now)).await.map(drop);
    }
    // The TTL was still the old one when documents were last reported as deleted, and those must not come back.
    let time = since.map_or(now, |since| since.max(old.reported_at().unwrap_or(since)).min(now));
    // Where the base takes late documents, it cannot hide old times, so those that have expired are removed.
    if let Some(expired) = old.rule.expired(old.rule.cutoff(time)).filter(|_| !rule.closes_periods()) {
        while !remove_expired(job, job.namespace.collection(), expired.as_doc(), None).await?.1 {}
    }
    if since.is_none() || !rule.closes_periods() {
        return job.change(|layout| plan::set_rule(layout, rule, Takeover::AtRoll(time))).await.map(drop);
    }
    remove_displaced(job, &old, time).await?;
    job.change(|layout| plan::set_rule(layout, rule, Takeover::Since(time))).await?;
    // The second pass finds the keys that were taken during the first.
    job.settle().await?;
    remove_displaced(job, &old, time).await
}

/// Removes the documents that have expired under `old` since `time`, and whose unique key a writer has given to another
/// document meanwhile. They must not come back.
async fn remove_displaced(job: &Job<'_>, old: &Layout, time: Millis) -> Result<()> {
    let each = (0..old.periods.len()).map(|at| remove_displaced_from(job, old, at, time).boxed());
    concurrently::try_all(job, each.collect()).await.map(drop)
}

async fn remove_displaced_from(job: &Job<'_>, old: &Layout, at: usize, time: Millis) -> Result<()> {
    let live_then = |period| doc! { "$nor": old.rule.expired(old.cutoff(period, time)).map(|expired| array![expired]) };
    let (period, has_gained) =
        (&old.periods[at], |later: &&Period| later.closed_at.is_none_or(|closed| closed >= time));
    let later: Vec<_> = old.periods[at + 1..].iter().filter(has_gained).collect();
    let expired = old.rule.expired(old.cutoff(period, job.catalog.upstream.now()));
    let Some(expired) = expired.filter(|_| !later.is_empty()) else { return Ok(()) };
    let lookups: Vec<_> =
        old.template.unique().iter().flat_map(|index| later.iter().map(move |at| (index, *at))).collect();
    let returning = both(expired.as_doc(), Some(live_then(period).as_doc()));
    let fields = path::projection(old.template.key_paths().chain(["_id"]));
    let scan = doc! { "find": &period.name, "filter": &returning, "projection": fields };
    let rows = job.catalog.upstream.stream(job.namespace.db(), scan).await?;
    let mut batches = std::pin::pin!(rows.try_chunks(BATCH));
    while let Some(batch) = batches.try_next().await.map_err(|error| error.1)? {
        for &(index, other) in &lookups {
            let takers = sharing_keys(job, index, &batch, other, live_then(other).as_doc()).await?;
            let displaced = sharing_keys(job, index, &takers, period, returning.as_doc()).await?;
            let filter = both(by_ids(displaced.iter().map(DocBuf::as_doc)).as_doc(), Some(returning.as_doc()));
            while !displaced.is_empty() && !remove_expired(job, &period.name, filter.as_doc(), None).await?.1 {}
        }
    }
    Ok(())
}

/// The documents of `period` that match `filter` and have a key of `index` in common with one of `docs`.
async fn sharing_keys(
    job: &Job<'_>,
    index: &UniqueIndex,
    docs: &[DocBuf],
    period: &Period,
    filter: Doc<'_>,
) -> Result<Vec<DocBuf>> {
    let keys: Vec<_> = docs.iter().flat_map(|doc| index.keys(doc.as_doc())).collect();
    if keys.is_empty() {
        return Ok(Vec::new());
    }
    let find = doc! {
        "find": &period.name,
        "filter": both(index.holders_of(&keys.iter().collect::<Vec<_>>()).as_doc(), Some(filter)),
        "projection": path::projection(index.paths().chain(["_id"])),
        "collation": collation_or_simple(index.collation()),
    };
    job.db()?.rows(find).await
}
