//! Erasing the matches that have expired and are still in the database.

use anyhow::{Result, bail, ensure};
use futures_util::TryStreamExt;

use crate::{
    archive::{
        archiver::{Archiver, TICK},
        expired::{Expired, count_rows},
        filter::Filter,
    },
    catalog::{Level, Marked},
    doc,
    model::{Contents, Layout},
    plan::{ERASURE_BATCH, Removal, Routing, delete_events},
    upstream::refusal_of,
    value::{Doc, DocBuf, filter::both},
    wire::Code,
};

/// Maintenance can move a match to another collection during a pass, so passes go on until one finds none.
const MOST_PASSES: usize = 40;
/// A cursor or a transaction has lost its collection, or met another writer: `NamespaceNotFound`, `WriteConflict`,
/// `QueryPlanKilled` and `NoSuchTransaction`.
const OVERTAKEN: [i64; 4] = [Code::NamespaceNotFound as i64, Code::WriteConflict as i64, 175, 251];

pub struct Database<'a> {
    pub archiver: &'a Archiver,
    pub filter: &'a Filter<'a>,
}

impl Database<'_> {
    /// None if the collection no longer rolls.
    async fn routing(&self) -> Result<Option<Routing>> {
        let Archiver { catalog, namespace, .. } = self.archiver;
        catalog.refresh().await?;
        let Some(layout) = catalog.layout(namespace) else { return Ok(None) };
        ensure!(layout.mismatch.is_none(), "the catalog does not match the database; run `mongoroll repair` first");
        Ok(Some(Routing::new(layout, self.archiver.now()).without_zones()))
    }

    pub async fn count_live(&self) -> Result<u64> {
        let (Some(routing), mut count) = (self.routing().await?, 0) else { return Ok(0) };
        for period in routing.layout.periods.iter() {
            let live = doc! { "$match": routing.live(period, self.filter.query) };
            count += count_rows(self.filter.upstream, &routing.layout, &period.name, [live]).await?;
        }
        Ok(count)
    }

    pub async fn count_expired(&self) -> Result<u64> {
        let (Some(routing), mut count) = (self.routing().await?, 0) else { return Ok(0) };
        for expired in Expired::all(&routing) {
            count += expired.count(self.filter.upstream, self.filter.query, None).await?;
        }
        Ok(count)
    }

    /// Gives how many documents it erased.
    pub async fn erase(&self) -> Result<u64> {
        // Live matches may keep expiring, so all passes go by one time.
        let (now, mut erased) = (self.archiver.now(), 0);
        for _ in 0..MOST_PASSES {
            let Some(latest) = self.routing().await? else { return Ok(erased) };
            let (routing, before) = (Routing::new(latest.layout, now).without_zones(), erased);
            match self.pass(&routing, &mut erased).await {
                Ok(()) if erased == before => return Ok(erased),
                Ok(()) => {}
                Err(error) if is_overtaken(&error) => tokio::time::sleep(TICK).await,
                Err(error) => return Err(error),
            }
        }
        bail!(
            "expired documents that match keep arriving or changing, or their period is being retired; \
             stop what writes them, keep a proxy running, and run this again"
        )
    }

    async fn pass(&self, routing: &Routing, erased: &mut u64) -> Result<()> {
        for Expired { name, contents, .. } in Expired::all(routing) {
            match contents {
                Contents::SetAside => self.erase_set_aside(&routing.layout, name, erased).await?,
                _ => self.erase_in_place(&routing.layout, name, contents.filter(), erased).await?,
            }
        }
        Ok(())
    }

    async fn erase_in_place(&self, layout: &Layout, name: &str, expired: Doc<'_>, erased: &mut u64) -> Result<()> {
        let matching = both(self.filter.query, Some(expired));
        let find = doc! { "find": name, "filter": &matching, "projection": doc! { "_id": 1 } };
        let rows = self.filter.upstream.stream(layout.namespace.db(), find).await?;
        let mut batches = std::pin::pin!(rows.try_chunks(ERASURE_BATCH));
        while let Some(rows) = batches.try_next().await.map_err(|error| error.1)? {
            // The delete tests the filter again, since a live document may have taken one of the `_id`s.
            *erased += self.remove(layout, name, rows.iter().map(DocBuf::as_doc).collect(), matching.as_doc()).await?;
        }
        Ok(())
    }

    async fn erase_set_aside(&self, layout: &Layout, name: &str, erased: &mut u64) -> Result<()> {
        let rows = self.filter.upstream.stream(layout.namespace.db(), doc! { "find": name }).await?;
        let mut batches = std::pin::pin!(rows.try_ready_chunks(ERASURE_BATCH));
        while let Some(rows) = batches.try_next().await.map_err(|error| error.1)? {
            let docs: Vec<_> = rows.iter().map(|row| Contents::SetAside.document(row.as_doc())).collect();
            let verdicts = self.filter.matches(&docs, layout.template.collation()).await?;
            let matching = rows.iter().zip(verdicts).filter(|(_, is_match)| *is_match).map(|(row, _)| row.as_doc());
            *erased += self.remove(layout, name, matching.collect(), Doc::EMPTY).await?;
        }
        Ok(())
    }

    /// Deletes those of `rows` that match `guard`, and gives the number of rows. Only a document that is still due its
    /// delete event gives one.
    async fn remove(&self, layout: &Layout, name: &str, rows: Vec<Doc<'_>>, guard: Doc<'_>) -> Result<u64> {
        if rows.is_empty() {
            return Ok(0);
        }
        // The pin keeps a batch of delete events from beginning meanwhile.
        let (catalog, upstream) = (&self.archiver.catalog, self.filter.upstream);
        let pin = catalog.pin(Some(&layout.namespace), Level::Write).await?;
        let latest = pin.snapshot.layout(&layout.namespace).cloned().unwrap_or_else(|| layout.clone().into());
        if latest.is_batching(name) {
            bail!(Code::WriteConflict.refuse("delete events are being written"));
        }
        // A carry has made its last copies by now, and would not see this delete.
        if latest.period(name).is_some_and(|period| period.retiring) {
            bail!(Code::WriteConflict.refuse("the period is being retired"));
        }
        let marks = catalog.mark_for_maintenance(&latest, name).await?;
        for (guard, events) in delete_events::split(&latest, name, guard) {
            for (rows, events) in catalog.split_replaced(latest.clone(), name, &rows, events).await? {
                let removal = Removal::new(name, rows.into_iter(), guard.as_doc(), Doc::EMPTY);
                upstream.transact(layout.namespace.db(), events, removal.commands(&upstream.can().await), None).await?;
            }
        }
        marks.into_iter().for_each(Marked::end);
        Ok(rows.len() as u64)
    }
}

fn is_overtaken(error: &anyhow::Error) -> bool {
    refusal_of(error).and_then(|refusal| refusal.int("code")).is_some_and(|code| OVERTAKEN.contains(&code))
}
