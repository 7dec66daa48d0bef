//! Reads the change stream in passes, with no cursor open between them. The position is stored only after the
//! changes before it, so a pass that is cut short gives duplicates and never a gap.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, ensure};

use super::{
    files::{Files, Row, time_of_event},
    generation::{Position, last_complete_generation, stored_position},
    walk::Walk,
};
use crate::{
    archive::{
        archiver::{Archiver, IDLE, TICK},
        db::{Batch, Scan, code_of},
        store::Store,
        task::{Task, TaskLock},
    },
    array,
    catalog::{Level, Snapshot},
    doc,
    model::{Archive, CLOCK_MARGIN},
    plan::stream,
    value::{Doc, DocBuf, Millis, Value, filter::among_ids},
};

const BATCH_EVENTS: usize = 1000;
/// How long the server waits for an event before a pass ends.
const QUIET: Duration = Duration::from_millis(50);
/// How long a pass waits for a router, which gives no event until it has heard from every shard.
const ROUTER_WAIT: Millis = 2000;
/// How long before the stored position an event that follows it can have happened.
const EVENT_SLACK: Millis = 60_000;
/// The stream cannot go on from its position: `CappedPositionLost` (Amazon DocumentDB), `InvalidResumeToken`,
/// `ChangeStreamFatalError`, `ChangeStreamHistoryLost`, and `BSONObjectTooLarge` for an event over 16 MB.
const POSITION_LOST: [i32; 5] = [136, 260, 280, 286, 10334];

pub async fn store_changes(archiver: &Archiver) -> Result<Duration> {
    pass_if_due(archiver, Millis::MIN).await
}

/// If the stream goes to `store`, returns once that has every change made before this call.
pub async fn catch_up(archiver: &Archiver, store: &Store) -> Result<()> {
    let needed = archiver.now() + CLOCK_MARGIN;
    let goes_there = |archive: &Archive| archive.stream && Archive::locate(&archive.url) == Archive::locate(&store.url);
    while let Some(archive) = archiver.archive().filter(goes_there)
        && stored_position(archiver, &archive.url).await?.is_some_and(|position| position.reached < needed)
    {
        tokio::time::sleep(Duration::from_millis((needed - archiver.now()).max(0).unsigned_abs()).max(TICK)).await;
        pass_if_due(archiver, needed).await?;
    }
    Ok(())
}

/// A pass is due after `stream_interval`, and while the stream has not reached `needed`.
async fn pass_if_due(archiver: &Archiver, needed: Millis) -> Result<Duration> {
    let Some(archive) = archiver.archive().filter(|archive| archive.stream) else {
        archiver.streamed_until.set(archiver.now());
        return Ok(IDLE);
    };
    ensure!(
        archiver.catalog.upstream.can().await.has_change_streams(),
        "`archive.stream` needs change streams, which a standalone server lacks; make it a replica set, even of one \
         member, or remove `stream`"
    );
    let wait = |position: Option<&Position>| {
        let reached = position.inspect(|position| archiver.streamed_until.set(position.reached))?.reached;
        let reached = Some(reached).filter(|reached| *reached >= needed)?;
        // A position in the future was stored under a wrong clock.
        let passed = u64::try_from(archiver.now() + CLOCK_MARGIN - reached).ok()?.saturating_sub(CLOCK_MARGIN as u64);
        archive.stream_interval.longest().unsigned_abs().checked_sub(passed).map(Duration::from_millis)
    };
    if let Some(wait) = wait(stored_position(archiver, &archive.url).await?.as_ref()) {
        return Ok(wait.min(Duration::from_secs(60)));
    }
    archiver.store(&archive.url).await?;
    let _permit = archiver.shared.streams.acquire().await?;
    let work = async |lock: &mut TaskLock<Position>| {
        let stored = lock.state.clone().filter(|position| position.url == archive.url);
        let is_due = wait(stored.as_ref()).is_none();
        let mut pass = Pass { archiver, archive: &archive, lock, narrowing: stream::narrowing(&*archiver.layout()?) };
        let Some(position) = stored else { return pass.begin_now().await };
        match if is_due { pass.follow(position).await } else { Ok(()) } {
            Err(error) if code_of(&error).is_some_and(|code| POSITION_LOST.contains(&code)) => {
                pass.restart_after_gap(&error).await
            }
            outcome => outcome,
        }
    };
    TaskLock::with(archiver, Task::Changes, work).await.map(|()| TICK)
}

struct Pass<'a> {
    archiver: &'a Archiver,
    archive: &'a Archive,
    lock: &'a mut TaskLock<Position>,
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

impl Pass<'_> {
    async fn open(&self, start: Doc<'_>, first_batch: usize) -> Result<Scan> {
        let stages = array![doc! { "$changeStream": start.set("fullDocument", "updateLookup") }, &self.narrowing,];
        let command = doc! { "aggregate": 1, "pipeline": stages, "cursor": doc! { "batchSize": first_batch } };
        let db = self.archiver.db();
        Scan::open(&db, command, BATCH_EVENTS, Some(QUIET)).await.context("cannot open a change stream")
    }

    async fn save(&mut self, position: &Position) -> Result<()> {
        self.lock.save(Some(position.clone())).await?;
        self.archiver.streamed_until.set(position.reached);
        Ok(())
    }

    /// Starts a generation. The snapshot starts once a majority has this record, and so every write before it.
    async fn begin(&mut self, start: DocBuf, reached: Millis) -> Result<()> {
        let generation = self.archiver.now().max(self.lock.state.as_ref().map_or(0, |last| last.generation + 1));
        self.save(&Position { url: self.archive.url.clone(), generation, start, reached }).await
    }

    async fn begin_now(&mut self) -> Result<()> {
        let now = self.archiver.now();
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

    async fn restart_after_gap(&mut self, error: &anyhow::Error) -> Result<()> {
        self.begin_now().await?;
        self.archiver.gaps.increment(1);
        self.archiver.note_gap("its stream of changes could not resume; enlarge the oplog, or keep a proxy running");
        // Only the code is logged, since the server's message can quote an `_id`.
        tracing::error!(
            namespace = %self.archiver.namespace,
            code = code_of(error),
            "the change stream cannot go on where it stopped, so some changes are missing from the archive; a new \
             snapshot repairs the current state"
        );
        Ok(())
    }

    /// The rows of a batch. If the collection is dropped or renamed in it, they stop there, and the
    /// second value is the `$changeStream` option that goes on after that event.
    fn rows(&self, batch: &Batch, snapshot: &Snapshot, reached: Millis) -> (Vec<Row>, Option<DocBuf>) {
        let (mut rows, owner) = (Vec::new(), |db: &str, name: &str| snapshot.logical_name(db, name));
        // The archive keeps what has expired, whether or not somebody watches the collection.
        let changes = batch.docs().filter(|event| !stream::is_of_expiry(*event));
        for event in changes.filter_map(|event| stream::logical(event, owner)) {
            let (fields, token) = (event.as_doc(), event.as_doc().get("_id"));
            // Somebody else's collection may be named like a period.
            let is_ours =
                |key| fields.doc(key).and_then(|ns| ns.str("coll")) == Some(self.archiver.namespace.collection());
            let end = match fields.str("operationType").unwrap_or_default() {
                "insert" | "update" | "replace" | "delete" if is_ours("ns") => None,
                "drop" | "rename" if is_ours("ns") || is_ours("to") => Some(doc! { "resumeAfter": token }),
                "invalidate" => Some(doc! { "startAfter": token }),
                _ => continue,
            };
            // The server dates an event by its own clock, which may have been wrong just then.
            let at = time_of_event(fields).max(reached - EVENT_SLACK).min(self.archiver.now() + CLOCK_MARGIN);
            rows.push(Row { event, at });
            if end.is_some() {
                return (rows, end);
            }
        }
        (rows, None)
    }

    /// Stores the changes from `position` to the time at which this began.
    async fn follow(&mut self, mut position: Position) -> Result<()> {
        let (archiver, began) = (self.archiver, self.archiver.now());
        let mut files = Files::new(archiver, &position.url, position.generation);
        let mut scan = self.open(position.start.as_doc(), BATCH_EVENTS).await?;
        let (is_router, mut is_first) = (archiver.catalog.upstream.can().await.is_router(), true);
        while let Some(batch) = scan.next().await? {
            let snapshot = archiver.catalog.pin(None, Level::Read).await?.snapshot.clone();
            // The batch may lack the events of periods with new names.
            if snapshot.layout(&archiver.namespace).is_none_or(|layout| stream::narrowing(layout) != self.narrowing) {
                break;
            }
            let (rows, end) = self.rows(&batch, &snapshot, position.reached);
            let (last, token) = (batch.docs().last().map(time_of_event), token_after(&batch).map(Doc::to_buf));
            drop(batch);
            let stored = files.stored;
            add_with_documents(archiver, rows, &mut files).await?;
            if let Some(start) = end {
                files.flush().await?;
                return self.begin(start, position.reached).await;
            }
            // The token of an `invalidate` must stay a `startAfter`.
            if let Some(token) = token.filter(|token| position.start.as_doc().doc("startAfter") != Some(token.as_doc()))
            {
                position.start = doc! { "resumeAfter": token };
            }
            let token_time = position.start.as_doc().docs().next().and_then(time_of_token).filter(|_| is_router);
            // A first batch does not wait for events, so its being empty says nothing.
            let is_quiet = !is_first
                && token_time.is_none_or(|token_time| token_time > began || archiver.now() > began + ROUTER_WAIT);
            if last.map_or(is_quiet, |time| time > began) {
                position.reached = token_time.map_or(began, |token_time| token_time.min(began));
                break;
            }
            if files.stored > stored {
                files.flush().await?;
                position.reached = position.reached.max(last.unwrap_or(0));
                self.save(&position).await?;
            }
            is_first = false;
        }
        files.flush().await?;
        let is_old = self.archive.retention.edge(began).is_some_and(|edge| position.generation <= edge);
        if is_old && last_complete_generation(archiver, &position.url).await? == Some(position.generation) {
            return self.begin(position.start, position.reached).await;
        }
        self.save(&position).await
    }
}

/// Adds `rows` to `files`, in any order. An update whose document has moved to another period gets it from there.
async fn add_with_documents(archiver: &Archiver, rows: Vec<Row>, files: &mut Files<'_>) -> Result<()> {
    let mut lacking: HashMap<Vec<u8>, Vec<Row>> = HashMap::new();
    let key = |id: Option<Value>| doc! { "": id }.as_doc().bytes().to_vec();
    for row in rows {
        if row.lacks_document() { lacking.entry(key(row.id())).or_default().push(row) } else { files.add(row).await? }
    }
    let (db, mut walk) = (archiver.db(), Walk::default());
    while !lacking.is_empty()
        && let Some(visit) = walk.next(archiver).await?
    {
        let ids = among_ids(lacking.values().filter_map(|rows| rows[0].id()));
        let filter = visit.live(archiver, ids.as_doc());
        let mut scan = Scan::picked(&db, &visit.period.name, filter.as_doc()).await?;
        while let Some(batch) = scan.next().await? {
            for document in batch.docs() {
                for row in lacking.remove(&key(document.get("_id"))).unwrap_or_default() {
                    files.add(row.with_document(document)).await?;
                }
            }
        }
        walk.leave(&visit);
    }
    for row in lacking.into_values().flatten() {
        files.add(row).await?;
    }
    Ok(())
}
