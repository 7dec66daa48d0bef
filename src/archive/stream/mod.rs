//! Every change, as JSON Lines.
//!
//! A *generation* is a position in the change stream, a snapshot begun after it, and every change
//! from there on. A new one starts when the position is lost, when the collection is dropped or
//! renamed, and when the last has outlived the archive's retention.
//!
//! The stream is read in turns, and no cursor stays open between them. The position is stored only
//! after the changes before it, so a turn that is cut short gives duplicates and never a gap.

mod files;
mod lookup;
mod row;
mod snapshot;
mod walk;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub use self::snapshot::{last_complete_generation, redo_snapshots, store_snapshot};
use self::{files::Files, row::Row};
use super::{
    TICK,
    claim::Claim,
    clerk::{Clerk, Duty, IDLE},
    scan::{Batch, Scan, code_of},
};
use crate::{
    array,
    catalog::{Level, Snapshot},
    doc,
    model::{Archive, CLOCK_MARGIN},
    plan::event,
    upstream::{Kind, OWN_TRANSACTIONS},
    value::{Doc, DocBuf, Millis},
};

const BATCH_EVENTS: usize = 1000;
/// How long the server waits for an event before a turn ends.
const QUIET: Duration = Duration::from_millis(50);
/// How long a turn waits for a router, which gives no event until it has heard from every shard.
const ROUTER_PATIENCE: Millis = 2000;
/// How long before the stored position an event that follows it can have happened.
const EVENT_SLACK: Millis = 60_000;
/// The stream cannot go on from its position: `CappedPositionLost` (Amazon DocumentDB), `InvalidResumeToken`,
/// `ChangeStreamFatalError`, `ChangeStreamHistoryLost`, and `BSONObjectTooLarge` for an event over 16 MB.
const POSITION_LOST: [i32; 5] = [136, 260, 280, 286, 10334];

#[derive(Clone, Serialize, Deserialize)]
struct Position {
    url: String,
    /// The time at which the generation began, which is also its name.
    generation: Millis,
    /// The `$changeStream` option that goes on from here.
    start: DocBuf,
    /// Every change before this time is stored.
    reached: Millis,
}

async fn position(clerk: &Clerk, url: &str) -> Result<Option<Position>> {
    Ok(Claim::<Position>::peek(clerk, Duty::Changes).await?.filter(|position| position.url == url))
}

pub async fn store_changes(clerk: &Clerk) -> Result<Duration> {
    let Some(archive) = clerk.archive().filter(|archive| archive.stream) else {
        clerk.streamed_until.set(clerk.now());
        return Ok(IDLE);
    };
    ensure!(
        clerk.catalog.upstream.can().await.kind != Kind::Standalone,
        "`archive.stream` needs change streams, which a standalone server lacks; make it a replica set, even of one \
         member, or remove `stream`"
    );
    let wait = |position: Option<&Position>| {
        let reached = position.inspect(|position| clerk.streamed_until.set(position.reached))?.reached;
        // A position in the future was stored under a wrong clock.
        let passed = u64::try_from(clerk.now() + CLOCK_MARGIN - reached).ok()?.saturating_sub(CLOCK_MARGIN as u64);
        archive.stream_interval.longest().unsigned_abs().checked_sub(passed).map(Duration::from_millis)
    };
    if let Some(wait) = wait(position(clerk, &archive.url).await?.as_ref()) {
        return Ok(wait.min(Duration::from_secs(60)));
    }
    clerk.store(&archive.url).await?;
    let _turn = clerk.office.streams.acquire().await?;
    let work = async |claim: &mut Claim<Position>| {
        let stored = claim.state.clone().filter(|position| position.url == archive.url);
        let is_due = wait(stored.as_ref()).is_none();
        let mut turn = Turn { clerk, archive: &archive, claim, narrowing: event::narrowing(&*clerk.layout()?) };
        let Some(position) = stored else { return turn.begin_now().await };
        match if is_due { turn.follow(position).await } else { Ok(()) } {
            Err(error) if code_of(&error).is_some_and(|code| POSITION_LOST.contains(&code)) => turn.mend(&error).await,
            outcome => outcome,
        }
    };
    Claim::with(clerk, Duty::Changes, work).await.map(|()| TICK)
}

struct Turn<'a> {
    clerk: &'a Clerk,
    archive: &'a Archive,
    claim: &'a mut Claim<Position>,
    narrowing: DocBuf,
}

/// The token that follows all of a batch.
fn token_after(batch: &Batch) -> Option<Doc<'_>> {
    batch.cursor().doc("postBatchResumeToken").or_else(|| batch.docs().last()?.doc("_id"))
}

/// A token of MongoDB's starts with a type byte and the seconds of its cluster time.
fn time_of_token(token: Doc) -> Option<Millis> {
    Some(Millis::from_str_radix(token.str("_data")?.get(2..10)?, 16).ok()? * 1000)
}

impl Turn<'_> {
    async fn open(&self, start: Doc<'_>, first_batch: usize) -> Result<Scan> {
        let stages = array![doc! { "$changeStream": start.set("fullDocument", "updateLookup") }, &self.narrowing,];
        let command = doc! { "aggregate": 1, "pipeline": stages, "cursor": doc! { "batchSize": first_batch } };
        let db = self.clerk.catalog.upstream.client().database(self.clerk.namespace.db());
        Scan::open(&db, command, BATCH_EVENTS, Some(QUIET)).await.context("cannot open a change stream")
    }

    async fn save(&mut self, position: &Position) -> Result<()> {
        self.claim.save(Some(position.clone())).await?;
        self.clerk.streamed_until.set(position.reached);
        Ok(())
    }

    /// Starts a generation. Its snapshot is begun only once a majority has this, and so all before it.
    async fn begin(&mut self, start: DocBuf, reached: Millis) -> Result<()> {
        let generation = self.clerk.now().max(self.claim.state.as_ref().map_or(0, |last| last.generation + 1));
        self.save(&Position { url: self.archive.url.clone(), generation, start, reached }).await
    }

    async fn begin_now(&mut self) -> Result<()> {
        let now = self.clerk.now();
        let first = self.open(Doc::EMPTY, 0).await?.next().await?.context("the change stream gave no reply")?;
        let start = match token_after(&first) {
            Some(token) => doc! { "resumeAfter": token },
            None => {
                let time = first.reply().get("operationTime").context("the change stream tells no position")?;
                doc! { "startAtOperationTime": time }
            }
        };
        self.begin(start, now).await
    }

    async fn mend(&mut self, error: &anyhow::Error) -> Result<()> {
        self.begin_now().await?;
        let namespace = &self.clerk.namespace;
        metrics::counter!("mongoroll_archive_stream_gaps_total", "namespace" => namespace.to_string()).increment(1);
        // The server's own words can quote an `_id`.
        tracing::error!(
            %namespace,
            code = code_of(error),
            "the change stream cannot go on where it stopped, so some changes are missing from the archive; a new \
             snapshot repairs the current state"
        );
        Ok(())
    }

    /// The rows of a batch. If the collection ends in it, they stop there, and the stream goes on as given.
    fn rows(&self, batch: &Batch, snapshot: &Snapshot, reached: Millis) -> (Vec<Row>, Option<DocBuf>) {
        let (mut rows, owner) = (Vec::new(), |db: &str, name: &str| snapshot.logical_name(db, name));
        for event in batch.docs().filter_map(|event| event::logical(event, owner, OWN_TRANSACTIONS)) {
            let (fields, token) = (event.as_doc(), event.as_doc().get("_id"));
            // Somebody else's collection may be named like a period.
            let is_ours =
                |key| fields.doc(key).and_then(|ns| ns.str("coll")) == Some(self.clerk.namespace.collection());
            let end = match fields.str("operationType").unwrap_or_default() {
                "insert" | "update" | "replace" | "delete" if is_ours("ns") => None,
                "drop" | "rename" if is_ours("ns") || is_ours("to") => Some(doc! { "resumeAfter": token }),
                "invalidate" => Some(doc! { "startAfter": token }),
                _ => continue,
            };
            // The server dates an event by its own clock, which may have been wrong just then.
            let at = row::time_of_event(fields).max(reached - EVENT_SLACK).min(self.clerk.now() + CLOCK_MARGIN);
            rows.push(Row::of_event(event, at));
            if end.is_some() {
                return (rows, end);
            }
        }
        (rows, None)
    }

    /// Stores the changes from `position` to the time at which this began.
    async fn follow(&mut self, mut position: Position) -> Result<()> {
        let (clerk, began) = (self.clerk, self.clerk.now());
        let mut files = Files::new(clerk, &position.url, position.generation);
        let mut scan = self.open(position.start.as_doc(), BATCH_EVENTS).await?;
        let (is_router, mut is_first) = (clerk.catalog.upstream.can().await.is_router(), true);
        while let Some(batch) = scan.next().await? {
            let snapshot = clerk.catalog.pin(None, Level::Read).await?.snapshot.clone();
            // The batch may lack the events of periods with new names.
            if snapshot.layout(&clerk.namespace).is_none_or(|layout| event::narrowing(layout) != self.narrowing) {
                break;
            }
            let (rows, end) = self.rows(&batch, &snapshot, position.reached);
            let (last, token) = (batch.docs().last().map(row::time_of_event), token_after(&batch).map(Doc::to_buf));
            drop(batch);
            let stored = files.stored();
            lookup::add_completed(clerk, rows, &mut files).await?;
            if let Some(start) = end {
                files.flush().await?;
                return self.begin(start, position.reached).await;
            }
            // The token of an `invalidate` must stay a `startAfter`.
            if let Some(token) = token.filter(|token| position.start.as_doc().doc("startAfter") != Some(token.as_doc()))
            {
                position.start = doc! { "resumeAfter": token };
            }
            let heard = position.start.as_doc().docs().next().and_then(time_of_token).filter(|_| is_router);
            // A first batch does not wait for events, so its being empty says nothing.
            let is_quiet =
                !is_first && heard.is_none_or(|heard| heard > began || clerk.now() > began + ROUTER_PATIENCE);
            if last.map_or(is_quiet, |time| time > began) {
                position.reached = heard.map_or(began, |heard| heard.min(began));
                break;
            }
            if files.stored() > stored {
                files.flush().await?;
                position.reached = position.reached.max(last.unwrap_or(0));
                self.save(&position).await?;
            }
            is_first = false;
        }
        files.flush().await?;
        let is_old = self.archive.retention.edge(began).is_some_and(|edge| position.generation <= edge);
        if is_old && last_complete_generation(clerk, &position.url).await? == Some(position.generation) {
            return self.begin(position.start, position.reached).await;
        }
        self.save(&position).await
    }
}
