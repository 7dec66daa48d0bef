//! Removing expired documents one by one, and setting them aside where they may not be destroyed yet.

use anyhow::{Context, Result, bail, ensure};
use bson::oid::ObjectId;
use futures_util::TryStreamExt;

use super::{Collections, Job, Roller, collections::failed_with, steps};
use crate::{
    catalog::{Catalog, Level, Marked},
    doc,
    model::{Aside, Events, Layout, Namespace},
    plan::{Removal, delete_events},
    value::{Doc, DocBuf},
    wire::{Code, MAX_DOCUMENT},
};

/// Documents removed with one command, and swept from one period in a second.
pub(super) const BATCH: usize = 1000;
/// A batch is given up if a writer takes one of its documents first, and then it takes another pass.
const PURGE_PASSES: usize = 16;

impl Roller {
    /// Gives `namespace` a collection in which expired documents can be set aside, unless it has one, and gives its name.
    pub async fn open_aside(&self, namespace: &Namespace) -> Result<String> {
        open_aside(&self.catalog, namespace).await
    }
}

/// A write waits for this, so it takes no job, which an index build can have for hours. Any number of proxies may run it
/// at once: they all make the one collection that the layout names.
async fn open_aside(catalog: &Catalog, namespace: &Namespace) -> Result<String> {
    let db = Collections::new(&catalog.upstream, namespace.db());
    catalog.refresh().await?;
    loop {
        let layout = catalog.layout(namespace).with_context(|| format!("{namespace} is not in the catalog"))?;
        match (&layout.aside, &layout.next_aside) {
            (Some(aside), _) => return Ok(aside.name.clone()),
            (None, Some((name, _))) => {
                let primary = catalog.upstream.elected_primary().await;
                let uuid = match db.create(name, &Default::default()).await {
                    Err(error) if failed_with(&error, Code::NamespaceExists) => {
                        db.describe(name).await?.and_then(|made| made.uuid).ok_or(error)?
                    }
                    made => made?,
                };
                let aside = Aside { name: name.clone(), uuid, opened: catalog.upstream.now() };
                let list = |latest: &mut Layout| {
                    if latest.next_aside == layout.next_aside {
                        (latest.aside, latest.next_aside) = (Some(aside.clone()), None);
                    }
                };
                catalog.change_on(primary.as_ref(), namespace, list).await?;
                catalog.announce().await?;
            }
            (None, None) => {
                let name = db.free_name(&layout, &layout.helper_name("aside")).await?;
                let reserve = |latest: &mut Layout| {
                    if latest.aside.is_none() && latest.hidden_names().all(|taken| taken != name) {
                        latest.next_aside.get_or_insert((name.clone(), ObjectId::new()));
                    }
                };
                catalog.change(namespace, reserve).await?;
            }
        }
    }
}

fn must_set_aside(job: &Job) -> Result<bool> {
    Ok(job.layout()?.sets_aside() || job.catalog.upstream.clock_doubt().is_some())
}

/// The name of the collection in which documents are set aside, which is made if there is none.
async fn open(job: &Job<'_>) -> Result<String> {
    let layout = job.layout()?;
    if let Some(aside) = &layout.aside {
        // A job that died while it was closing the collection has left the fence up.
        if steps::fence_on(job, &aside.name).await?.is_none() {
            return Ok(aside.name.clone());
        }
        steps::close_aside(job).await?;
    }
    open_aside(job.catalog, &job.namespace).await
}

/// Removes the documents that match `expired`, or the first `most`. Only those that are due a delete event give one.
/// Gives how many it found, and whether all of those went.
pub(super) async fn remove_expired(
    job: &Job<'_>,
    name: &str,
    expired: Doc<'_>,
    most: Option<usize>,
) -> Result<(usize, bool)> {
    let (mut found, mut is_complete) = (0, true);
    for (part, events) in delete_events::split(&*job.layout()?, name, expired) {
        if most != Some(found) {
            let removed = remove_matching(job, name, part.as_doc(), most.map(|most| most - found), events).await?;
            (found, is_complete) = (found + removed.0, is_complete && removed.1);
        }
    }
    Ok((found, is_complete))
}

/// [`remove_expired`] for documents that all give the same `events`.
pub(super) async fn remove_matching(
    job: &Job<'_>,
    name: &str,
    expired: Doc<'_>,
    most: Option<usize>,
    events: Events,
) -> Result<(usize, bool)> {
    let sets_aside = must_set_aside(job)?;
    let only_id = (!sets_aside).then(|| doc! { "_id": 1 });
    let find = doc! { "find": name, "filter": expired, "projection": only_id, "limit": most, "batchSize": BATCH + 1 };
    let mut rows = std::pin::pin!(job.catalog.upstream.stream(job.namespace.db(), find).await?);
    let (mut found, mut is_complete) = (0, true);
    let mut next = rows.try_next().await?;
    while next.is_some() {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while let Some(row) =
            next.take_if(|row| batch.is_empty() || (batch.len() < BATCH && bytes + row.size() < MAX_DOCUMENT / 4))
        {
            bytes += row.size();
            batch.push(row);
            next = rows.try_next().await?;
        }
        found += batch.len();
        let batch: Vec<_> = batch.iter().map(DocBuf::as_doc).collect();
        let mut parts = job.catalog.split_replaced(job.layout()?, name, &batch, events).await?;
        while let Some((rows, events)) = parts.pop() {
            match remove_batch(job, name, expired, &rows, sets_aside, events).await {
                // Writes that keep taking single keys must not hold the events of all others back.
                Err(error) if events == Events::Expiry && failed_with(&error, Code::WriteConflict) => {
                    match rows.len() {
                        1 => is_complete = false,
                        length => parts.extend(rows.chunks(length.div_ceil(2)).map(|half| (half.to_vec(), events))),
                    }
                }
                removed => is_complete &= removed?,
            }
        }
    }
    Ok((found, is_complete))
}

async fn remove_batch(
    job: &Job<'_>,
    name: &str,
    expired: Doc<'_>,
    rows: &[Doc<'_>],
    sets_aside: bool,
    events: Events,
) -> Result<bool> {
    ensure!(sets_aside || !must_set_aside(job)?, "destruction was stopped meanwhile");
    let docs = rows.iter().copied();
    let removal = match sets_aside {
        true => Removal::to_aside(name, docs, &open(job).await?),
        false => Removal::new(name, docs, expired, Doc::EMPTY),
    };
    let set_aside = removal.copies.unwrap_or(0);
    // The pin keeps caching from beginning between the test for a mark and the delete.
    let _pin = job.catalog.pin(Some(&job.namespace), Level::Write).await?;
    let marks = job.catalog.mark_for_maintenance(&*job.layout()?, name).await?;
    let is_done = job.db()?.remove_with(events, removal).await;
    // The server has aborted a transaction that it refuses.
    if is_done.as_ref().err().is_none_or(|error| failed_with(error, Code::WriteConflict)) {
        marks.into_iter().for_each(Marked::end);
    }
    let is_done = is_done?;
    if is_done {
        metrics::counter!("mongoroll_set_aside_documents_total").increment(set_aside as u64);
        metrics::counter!("mongoroll_swept_documents_total").increment(rows.len() as u64);
    }
    Ok(is_done)
}

/// Removes all that has expired in one collection, since no unique key may see it. Says whether
/// there was any.
pub async fn purge(job: &Job<'_>, name: &str) -> Result<bool> {
    let (layout, now) = (job.layout()?, job.catalog.upstream.now());
    let cutoff = layout.period(name).map_or(layout.rule.cutoff(now), |period| layout.cutoff(period, now));
    let Some(expired) = layout.rule.expired(cutoff) else { return Ok(false) };
    for pass in 0..PURGE_PASSES {
        if let (found, true) = remove_expired(job, name, expired.as_doc(), None).await? {
            return Ok(found > 0 || pass > 0);
        }
    }
    bail!("the expired documents of {} kept changing while they were set aside", job.namespace)
}
