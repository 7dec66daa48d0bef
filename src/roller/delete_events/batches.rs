//! Writing the `_id`s of expired documents to the oplog in batches.
//!
//! The batches also stay in their collection for as long as their period does. They are the only exact record of what
//! has been reported, and are read when a filter cannot tell.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bson::oid::ObjectId;
use futures_util::TryStreamExt;

use crate::{
    array,
    catalog::Level,
    doc,
    model::{BatchRun, Events, Layout},
    plan::delete_events::{batch, forgetting},
    roller::{
        Job,
        aside::remove_matching,
        steps::{ACKNOWLEDGEMENT_WAIT, Io},
    },
    value::{
        ArrayBuf, Doc, DocBuf, Millis,
        filter::{among_ids, both, no_match},
    },
};

/// A stream expands one batch at a time, so these bound its memory.
const MOST_IDS: usize = 5000;
const MOST_BYTES: usize = 1 << 20;
/// The `_id` of the document that names the one writer whose batches may commit.
const WRITER: &str = "writer";
/// How long one step removes reported documents.
const REMOVAL_TIME: Duration = Duration::from_secs(2);

/// Reports the documents of the period `name` that match `filter`, after which it has the filter `reported`,
/// which was made at the time `at`.
///
/// False if that is not safe now, and nothing was sent. A write that began before they expired, or a transaction, could
/// still give one of them a later time, or give its `_id` to another document.
pub async fn send(job: &Job<'_>, name: &str, filter: Doc<'_>, reported: &DocBuf, at: Millis) -> Result<bool> {
    if job.late_writes().await?.is_some() {
        return Ok(false);
    }
    let (layout, run) = (job.layout()?, BatchRun { id: ObjectId::new(), period: name.to_owned() });
    let batches = match layout.batches() {
        Some(batches) => batches.clone(),
        None => job.free_name(&layout.helper_name("expired")).await?,
    };
    let begun = job.change(|layout| {
        layout.note_reported(at);
        if let Some(watch) = &mut layout.watch {
            (watch.batches, watch.unfinished) = (Some(batches.clone()), Some(run.clone()));
        }
    });
    let is_safe = job.settle_within(begun.await?.version, Level::Read, ACKNOWLEDGEMENT_WAIT).await?
        && job.late_writes().await?.is_none()
        && job.await_majority().await?;
    if is_safe {
        write(job, &run, filter).await?;
    }
    end_run(job, |layout| {
        if is_safe {
            layout.edit(name, |period| period.reported = Some(reported.clone()));
        }
    })
    .await?;
    Ok(is_safe)
}

async fn end_run(job: &Job<'_>, edit: impl Fn(&mut Layout)) -> Result<()> {
    job.change(|layout| {
        edit(layout);
        layout.watch.iter_mut().for_each(|watch| watch.unfinished = None);
    })
    .await?;
    job.announce().await
}

fn collection(job: &Job) -> Result<String> {
    job.layout()?.batches().cloned().context("the collection of batches has been discarded")
}

/// Makes this job the one writer of batches. A proxy that has lost the job may have one under way, which then has either
/// committed or never will. Gives a filter that matches for as long as no other job has done the same.
async fn become_writer(job: &Job<'_>) -> Result<DocBuf> {
    let writer = doc! { "_id": WRITER, "job": ObjectId::new() };
    let statement = doc! { "q": doc! { "_id": WRITER }, "u": &writer, "upsert": true };
    job.db()?.run(doc! { "update": collection(job)?, "updates": array![statement] }).await.map(|_| writer)
}

async fn write(job: &Job<'_>, run: &BatchRun, filter: Doc<'_>) -> Result<()> {
    let (batches, writer) = (collection(job)?, become_writer(job).await?);
    let count = doc! { "q": writer, "u": doc! { "$inc": doc! { "batches": 1 } } };
    let check = doc! { "update": &batches, "updates": array![count] };
    let scan =
        doc! { "find": &run.period, "filter": filter, "projection": doc! { "_id": 1 }, "batchSize": 4 * MOST_IDS };
    let mut rows = std::pin::pin!(job.catalog.upstream.stream(job.namespace.db(), scan).await?);
    loop {
        let (mut found, mut bytes) = (Vec::new(), 0);
        while found.len() < MOST_IDS
            && bytes < MOST_BYTES
            && let Some(row) = rows.try_next().await?
        {
            bytes += row.size();
            found.push(row);
        }
        if found.is_empty() {
            return Ok(());
        }
        let found: Vec<_> = found.iter().map(DocBuf::as_doc).collect();
        let parts = job.catalog.split_replaced(job.layout()?, &run.period, &found, Events::Expiry).await?;
        let Some((due, _)) = parts.iter().find(|(_, events)| *events == Events::Expiry) else { continue };
        let ids: ArrayBuf = due.iter().filter_map(|row| row.get("_id")).collect();
        let insert = doc! { "insert": &batches, "documents": array![batch(run, &ids)] };
        let commands = vec![insert, check.clone()];
        let is_written = job.db()?.transact(Events::Hidden, commands, Some(1)).await?;
        ensure!(is_written, "another proxy has taken over the delete events");
        metrics::counter!("mongoroll_batched_delete_events_total").increment(ids.len() as u64);
    }
}

/// Ends a run of batches that was cut short. The documents that it has reported are removed, and the others are due again.
pub async fn give_up(job: &Job<'_>) -> Result<()> {
    let layout = job.layout()?;
    let Some(run) = layout.unfinished_batches() else { return Ok(()) };
    become_writer(job).await?;
    let expired = layout.period(&run.period).and_then(|period| layout.timed_out(period, job.catalog.upstream.now()));
    let is_done = remove_listed(job, &run.period, doc! { "run": run.id }, expired.unwrap_or_else(no_match)).await?;
    if is_done { end_run(job, |_| {}).await } else { Ok(()) }
}

/// If the filter `reported` of the period `name` is outdated, removes the documents that batches have reported, and then
/// that filter. Until then a document that has been backdated looks like one of them. Says whether it is done.
pub async fn remove_outdated(job: &Job<'_>, name: &str) -> Result<bool> {
    let (layout, now) = (job.layout()?, job.catalog.upstream.now());
    let period = layout.period(name).filter(|period| layout.has_outdated_report(period, now));
    let Some(reported) = period.and_then(|period| period.reported.clone()) else { return Ok(true) };
    let is_done = remove_listed(job, name, doc! { "period": name }, reported).await?;
    if is_done {
        job.change(|layout| layout.edit(name, |period| period.reported = None)).await?;
        job.announce().await?;
    }
    Ok(is_done)
}

/// Removes the batches that match `which`, each after its documents. Says whether none is left.
///
/// Only documents that are `expired` go. A live one can have taken a listed `_id`, as in the base during an unroll.
async fn remove_listed(job: &Job<'_>, name: &str, which: DocBuf, expired: DocBuf) -> Result<bool> {
    let (Some(batches), started) = (job.layout()?.batches().cloned(), Instant::now()) else { return Ok(true) };
    while started.elapsed() < REMOVAL_TIME {
        let Some(batch) = job.db()?.rows(doc! { "find": &batches, "filter": &which, "limit": 1 }).await?.pop() else {
            return Ok(true);
        };
        let listed = both(among_ids(batch.as_doc().array("ids").values()).as_doc(), Some(expired.as_doc()));
        if remove_matching(job, name, listed.as_doc(), None, Events::Hidden).await?.1 {
            forget(job, batch.as_doc().only(&["_id"]).as_doc()).await?;
        }
    }
    Ok(false)
}

/// Deletes the batches that match `which`.
pub async fn forget(job: &Job<'_>, which: Doc<'_>) -> Result<()> {
    let Some(batches) = job.layout()?.batches().cloned() else { return Ok(()) };
    job.db()?.run(forgetting(&batches, which)).await.map(drop)
}
