//! One backend cursor, and the batch that it last gave.

use std::{collections::VecDeque, ops::Range};

use bytes::Bytes;

use crate::{
    array, doc,
    plan::{Routing, read::Order},
    upstream::{Exchange, Fault, Role, accepted},
    value::{ArrayBuf, Doc, DocBuf, Tag, Value},
    wire::{MAX_DOCUMENT, Reply, was_not_run},
};

/// Whether a row of `size` bytes may join `batch`. The first always may.
pub(super) fn fits(batch: &ArrayBuf, size: usize) -> bool {
    batch.is_empty() || batch.size() + size <= MAX_DOCUMENT
}

#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub doc: Doc<'a>,
    /// What [`Order`] compares.
    pub key: Doc<'a>,
}

/// A cursor on the server.
#[derive(Default)]
pub struct BackendCursor {
    /// Zero once the server has no more.
    pub id: i64,
    pub collection: String,
}

impl BackendCursor {
    pub fn get_more(&self, batch: Option<usize>) -> DocBuf {
        doc! { "getMore": self.id, "collection": &self.collection, "batchSize": batch }
    }

    pub fn kill_command(&self) -> Option<DocBuf> {
        (self.id != 0).then(|| doc! { "killCursors": &self.collection, "cursors": array![self.id] })
    }

    /// A refusal is no matter, since the server also ends idle cursors.
    pub async fn kill(&mut self, exchange: &mut Exchange<'_>) -> Result<(), Fault> {
        let Some(command) = self.kill_command() else { return Ok(()) };
        self.id = 0;
        exchange.send(Role::Cursor, command, None).await.map(drop)
    }
}

#[derive(Default)]
pub struct Source {
    /// The period's position in the layout.
    pub period: usize,
    pub cursor: BackendCursor,
    /// The array of the last batch.
    batch: Bytes,
    /// Where in it each row and its key start.
    rows: Vec<(u32, u32)>,
    taken: usize,
    /// [`Order::lead`] of the next row: its type, and where it is in the batch.
    lead: Option<(Tag, Range<usize>)>,
    /// Later batches that have been fetched already.
    ahead: VecDeque<Reply>,
    /// The mean size of the rows of the last batch that had any.
    pub row_size: Option<usize>,
    /// Its rows carry the server's sort keys in [`Order::KEY`].
    is_keyed: bool,
    /// Its batches may have expired documents, which are dropped.
    has_expired: bool,
    /// How many rows were dropped from the last batch.
    pub dropped: usize,
    /// Its rows no longer come in the order of its batch.
    is_reordered: bool,
}

/// Whether the database refused a command before running it, so that the driver will repeat the request.
pub fn is_repeatable(fault: &Fault) -> bool {
    matches!(fault, Fault::Refused(refusal) if was_not_run(refusal.0.as_doc()))
}

pub fn cursor_id_in(reply: &Reply) -> i64 {
    reply.body().doc("cursor").and_then(|cursor| cursor.int("id")).unwrap_or(0)
}

impl Source {
    pub async fn open(exchange: &mut Exchange<'_>, period: usize, command: DocBuf, keyed: bool) -> Result<Self, Fault> {
        Ok(Self::from_reply(period, &exchange.run(Role::Read, command).await?, keyed))
    }

    pub fn from_reply(period: usize, reply: &Reply, is_keyed: bool) -> Self {
        let mut source = Source { period, is_keyed, ..Source::default() };
        source.cursor.id = cursor_id_in(reply);
        source.take(reply, "firstBatch");
        source
    }

    fn take(&mut self, reply: &Reply, field: &str) {
        let cursor = reply.body().doc("cursor").unwrap_or(Doc::EMPTY);
        if self.has_cursor() && self.cursor.collection.is_empty() {
            let (_, collection) = cursor.str("ns").and_then(|ns| ns.split_once('.')).unwrap_or_default();
            self.cursor.collection = collection.to_owned();
        }
        let batch = cursor.array(field);
        let offset = |doc: Doc| (doc.bytes().as_ptr().addr() - batch.bytes().as_ptr().addr()) as u32;
        let key =
            |doc| if self.is_keyed { Doc::get(doc, Order::KEY).and_then(Value::nested).unwrap_or(doc) } else { doc };
        self.rows.clear();
        self.rows.extend(batch.docs().map(|doc| (offset(doc), offset(key(doc)))));
        (self.batch, self.taken) = (reply.share(batch), 0);
        self.row_size = self.batch.len().checked_div(self.rows.len()).or(self.row_size);
    }

    /// A source just opened, with only its live rows. `with_expired` says whether its command finds expired ones too.
    pub fn with_expired(mut self, with_expired: bool, routing: &Routing) -> Self {
        self.has_expired = with_expired;
        self.drop_expired(routing);
        self
    }

    /// Takes the expired documents out of a new batch, unless the server has left them out.
    pub fn drop_expired(&mut self, routing: &Routing) {
        if self.has_expired {
            let (period, all) = (&routing.layout.periods[self.period], self.rows.len());
            let is_live = |doc| routing.is_live(period, doc);
            self.rows.retain(|(at, _)| Doc::at(&self.batch[*at as usize..]).is_some_and(is_live));
            self.dropped = all - self.rows.len();
        }
    }

    /// Sorts the rows of a source that has all of them in its batch.
    pub fn sort(&mut self, order: &Order) {
        let key = |(_, key): &(u32, u32)| Doc::at(&self.batch[*key as usize..]).unwrap_or(Doc::EMPTY);
        let mut keyed: Vec<_> = self.rows.iter().map(|row| (order.lead(key(row)), *row)).collect();
        keyed.sort_by(|a, b| order.compare_leads(a.0, b.0).then_with(|| order.compare(key(&a.1), key(&b.1), 1)));
        self.rows = keyed.into_iter().map(|(_, row)| row).collect();
        self.is_reordered = !self.rows.is_sorted();
    }

    /// The row that comes `ahead` places after the next.
    pub fn peek(&self, ahead: usize) -> Option<Row<'_>> {
        self.row(self.taken + ahead)
    }

    fn row(&self, at: usize) -> Option<Row<'_>> {
        let (doc, key) = *self.rows.get(at)?;
        Some(Row { doc: Doc::at(&self.batch[doc as usize..])?, key: Doc::at(&self.batch[key as usize..])? })
    }

    pub fn next(&self) -> Option<Row<'_>> {
        self.row(self.taken)
    }

    pub fn last_row(&self) -> Option<Row<'_>> {
        self.row(self.rows.len().checked_sub(1)?)
    }

    pub fn note_lead(&mut self, order: &Order) {
        let Value { tag, bytes } = self.next().map_or(Value::NULL, |row| order.lead(row.key));
        let start = bytes.first().and_then(|first| self.batch.element_offset(first)).unwrap_or(0);
        self.lead = Some((tag, start..start + bytes.len()));
    }

    pub fn lead(&self) -> Value<'_> {
        self.lead.clone().map_or(Value::NULL, |(tag, range)| Value { tag, bytes: &self.batch[range] })
    }

    /// How many rows it has ready.
    pub fn left(&self) -> usize {
        self.rows.len() - self.taken
    }

    pub fn advance(&mut self, rows: usize) {
        self.taken += rows;
        // An idle cursor must not keep a batch that it has given.
        if self.left() == 0 {
            (self.batch, self.taken) = (Bytes::new(), 0);
            self.rows.clear();
        }
    }

    /// The batch as the server sent it, and its last row, if no row has been taken.
    pub fn untouched(&self) -> Option<(Doc<'_>, Row<'_>)> {
        Doc::at(&self.batch).zip(self.last_row()).filter(|_| self.taken == 0 && self.dropped == 0 && !self.is_reordered)
    }

    pub fn batch(&self) -> Doc<'_> {
        Doc::at(&self.batch).unwrap_or(Doc::EMPTY)
    }

    pub fn has_cursor(&self) -> bool {
        self.cursor.id != 0
    }

    /// Whether there may be another batch.
    pub fn is_open(&self) -> bool {
        self.has_cursor() || self.has_ahead()
    }

    pub fn bytes_ahead(&self) -> usize {
        self.ahead.iter().map(|reply| reply.body().bytes().len()).sum()
    }

    pub fn has_ahead(&self) -> bool {
        !self.ahead.is_empty()
    }

    pub fn receive(&mut self, reply: Result<Reply, Fault>) -> Result<(), Fault> {
        // A `getMore` that ran and failed has ended the server's cursor.
        if !reply.as_ref().is_err_and(is_repeatable) {
            self.cursor.id = reply.as_ref().map_or(0, cursor_id_in);
        }
        reply.map(|reply| self.ahead.push_back(reply))
    }

    pub async fn refill(&mut self, exchange: &mut Exchange<'_>, batch: Option<usize>) -> Result<(), Fault> {
        if !self.has_ahead() {
            self.receive(exchange.run(Role::Cursor, self.cursor.get_more(batch)).await)?;
        }
        if let Some(reply) = self.ahead.pop_front() {
            self.take(&reply, "nextBatch");
        }
        Ok(())
    }

    /// Has each of `sources` fetch its next batch ahead of time, all in one round trip.
    pub async fn fetch_all(exchange: &mut Exchange<'_>, sources: Vec<&mut Source>, batch: usize) -> Result<(), Fault> {
        let commands = sources.iter().map(|source| (Role::Cursor, source.cursor.get_more(Some(batch)), None));
        let replies = exchange.send_all(commands.collect()).await?;
        let receive = |(source, reply): (&mut Source, _)| source.receive(accepted(reply).map_err(Fault::from)).err();
        // A cursor that has failed for good must end the read, whatever became of the others.
        let faults: Vec<_> = sources.into_iter().zip(replies).filter_map(receive).collect();
        faults.into_iter().min_by_key(is_repeatable).map_or(Ok(()), Err)
    }

    /// Fetches all the rest, or at least `bytes` of it.
    pub async fn read_ahead(&mut self, exchange: &mut Exchange<'_>, bytes: usize) -> Result<(), Fault> {
        while self.has_cursor() && self.bytes_ahead() < bytes {
            self.receive(exchange.run(Role::Cursor, self.cursor.get_more(None)).await)?;
        }
        Ok(())
    }

    /// Gives each batch to `wants_more`, and leaves no cursor open.
    pub async fn read(
        mut self,
        exchange: &mut Exchange<'_>,
        mut wants_more: impl FnMut(Doc) -> bool,
    ) -> Result<(), Fault> {
        let mut outcome = Ok(());
        while outcome.is_ok() && wants_more(self.batch()) && self.is_open() {
            outcome = self.refill(exchange, None).await;
        }
        self.cursor.kill(exchange).await.and(outcome)
    }
}

/// Every row of the cursor that `command` opens, for results known to be small.
pub async fn drain(exchange: &mut Exchange<'_>, command: DocBuf) -> Result<Vec<DocBuf>, Fault> {
    let mut rows = Vec::new();
    let keep_all = |batch: Doc| {
        rows.extend(batch.docs().map(Doc::to_buf));
        true
    };
    Source::open(exchange, 0, command, false).await?.read(exchange, keep_all).await.map(|()| rows)
}

/// Has the server check `command`, which must ask for no rows, and kills the cursor that it may open.
pub async fn dry_run(exchange: &mut Exchange<'_>, command: DocBuf) -> Result<(), Fault> {
    Source::open(exchange, 0, command, false).await?.cursor.kill(exchange).await
}
