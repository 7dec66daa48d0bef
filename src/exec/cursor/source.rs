//! One backend cursor, and the command that opens it on a period.

use std::{collections::VecDeque, ops::Range};

use bytes::Bytes;

use super::Order;
use crate::{
    array, doc,
    model::Period,
    plan::{
        Routing,
        pipeline::{self, Window},
    },
    upstream::{Exchange, Fault, Role},
    value::{ArrayBuf, Doc, DocBuf, Tag, Value, ValueBuf},
    wire::Reply,
};

/// The command that each period gets.
pub struct Scan {
    pub selection: Selection,
    /// Sort, projection, hint and the like.
    pub arguments: DocBuf,
}

pub enum Selection {
    /// A `find` on the period's live documents.
    Filter(DocBuf),
    /// An `aggregate` on the period's live documents.
    Stages(ArrayBuf),
    /// An `aggregate` on this collection, which needs nothing added and may read any period.
    Prepared(ValueBuf, ArrayBuf),
}

impl Scan {
    /// The stages that do to one period what the scan does, if it can be part of a `$unionWith`.
    /// That takes no hint, and no operator or projection that only `find` has.
    pub fn branch(&self, limit: Option<i64>) -> Option<ArrayBuf> {
        let arguments = self.arguments.as_doc();
        if !arguments.without(&["sort", "projection", "collation", "let", "allowDiskUse"]).as_doc().is_empty() {
            return None;
        }
        let filter = match &self.selection {
            Selection::Filter(filter) => filter.as_doc(),
            Selection::Stages(stages) => return Some(stages.clone()),
            Selection::Prepared(..) => return None,
        };
        let [sort, projection] = ["sort", "projection"].map(|key| arguments.doc(key).filter(|doc| !doc.is_empty()));
        let only_picks =
            projection.is_none_or(|fields| fields.iter().all(|(path, how)| !path.contains(&b'$') && how.is_switch()));
        let needs_find = pipeline::mentions(filter.into(), &|value| {
            value.as_doc().is_some_and(|doc| {
                ["$where", "$near", "$nearSphere", "$geoNear"].iter().any(|operator| doc.has(operator))
            })
        });
        (only_picks && !needs_find && sort.is_none_or(|sort| !sort.has("$natural"))).then(|| {
            let stages = array![doc! { "$match": filter }, sort.map(|sort| doc! { "$sort": sort })];
            stages.with(limit.map(|limit| doc! { "$limit": limit })).with(projection.map(|fields| {
                doc! {
                    "$project": fields,
                }
            }))
        })
    }

    /// The command that runs `stages`, a union that starts on `first`.
    pub fn union_command(&self, first: &Period, stages: ArrayBuf, batch: usize) -> DocBuf {
        let command = doc! { "aggregate": &first.name, "pipeline": stages, "cursor": doc! { "batchSize": batch } };
        command.with("allowDiskUse", true).and(self.arguments.as_doc().only(&["collation", "let"]).as_doc())
    }

    /// A pipeline has its window built in; a `find` is given one. If the caller `sifts` the rows,
    /// it finds expired documents too.
    pub fn command(&self, routing: &Routing, period: &Period, window: Window, batch: usize, sifts: bool) -> DocBuf {
        let mut command = DocBuf::with_capacity(512);
        match &self.selection {
            Selection::Filter(filter) => {
                command.push("find", &period.name);
                match sifts {
                    true => command.push("filter", filter),
                    false => command.push("filter", routing.live(period, filter.as_doc())),
                }
                command.extend([("skip", (window.skip > 0).then_some(window.skip)), ("limit", window.limit)]);
                // A server may keep its cursor open if the batch ends just at the limit.
                command.push("batchSize", batch + usize::from(Some(batch as i64) == window.limit));
            }
            Selection::Stages(stages) => {
                command.push("aggregate", &period.name);
                command.push("pipeline", pipeline::on_live(routing, period, stages.as_doc()));
            }
            Selection::Prepared(collection, stages) => {
                command.push("aggregate", collection);
                command.push("pipeline", stages);
            }
        }
        if !matches!(self.selection, Selection::Filter(_)) {
            command.push("cursor", doc! { "batchSize": batch });
        }
        command.and(self.arguments.as_doc())
    }
}

#[derive(Clone, Copy)]
pub(super) struct Row<'a> {
    pub doc: Doc<'a>,
    /// What [`Order`] compares.
    pub key: Doc<'a>,
}

pub(super) struct Source {
    /// The period's place in the layout.
    pub period: usize,
    /// Zero once the server has no more.
    id: i64,
    collection: String,
    /// The array of the last batch.
    batch: Bytes,
    /// Where in it each row and its key start.
    rows: Vec<(u32, u32)>,
    taken: usize,
    /// [`Order::lead`] of the next row: its type, and where it is in the batch.
    lead: (Tag, Range<usize>),
    /// Later batches that have been fetched already.
    ahead: VecDeque<Reply>,
    /// The mean size of the rows of the last batch that had any.
    pub row_size: Option<usize>,
    /// Its batches may have expired documents, which are dropped.
    sifts: bool,
    /// How many of the batch were.
    pub dropped: usize,
}

/// Whether the database refused a command before running it, so that the driver will repeat the request.
pub fn is_repeatable(fault: &Fault) -> bool {
    let Fault::Refused(refusal) = fault else { return false };
    let has_label = |label| refusal.0.as_doc().array("errorLabels").values().any(|own| own.as_str() == Some(label));
    refusal.0.as_doc().int("code") == Some(391) || (has_label("SystemOverloadedError") && has_label("RetryableError"))
}

fn id_in(reply: &Reply) -> i64 {
    reply.body().doc("cursor").and_then(|cursor| cursor.int("id")).unwrap_or(0)
}

impl Source {
    pub async fn open(exchange: &mut Exchange<'_>, period: usize, command: DocBuf, keyed: bool) -> Result<Self, Fault> {
        let reply = exchange.run(Role::Read, command).await?;
        Ok(Self::from_reply(period, &reply, keyed))
    }

    pub fn from_reply(period: usize, reply: &Reply, keyed: bool) -> Self {
        let mut source = Source {
            period,
            id: 0,
            collection: String::new(),
            batch: Bytes::new(),
            rows: Vec::new(),
            taken: 0,
            lead: (Tag::Null, 0..0),
            ahead: VecDeque::new(),
            row_size: None,
            sifts: false,
            dropped: 0,
        };
        source.id = id_in(reply);
        source.take(reply, "firstBatch", keyed);
        source
    }

    fn take(&mut self, reply: &Reply, field: &str, keyed: bool) {
        let cursor = reply.body().doc("cursor").unwrap_or(Doc::EMPTY);
        if self.id != 0 && self.collection.is_empty() {
            self.collection = cursor.str("ns").and_then(|ns| ns.split_once('.')).unwrap_or_default().1.to_owned();
        }
        let batch = cursor.array(field);
        let offset = |doc: Doc| (doc.bytes().as_ptr().addr() - batch.bytes().as_ptr().addr()) as u32;
        let key = |doc| if keyed { Doc::get(doc, Order::KEY).and_then(Value::nested).unwrap_or(doc) } else { doc };
        self.rows.clear();
        self.rows.extend(batch.docs().map(|doc| (offset(doc), offset(key(doc)))));
        (self.batch, self.taken) = (reply.share(batch), 0);
        self.row_size = self.batch.len().checked_div(self.rows.len()).or(self.row_size);
    }

    /// A source just opened, with only its live rows. `sifts` is as it was for [`Scan::command`].
    pub fn sifting(mut self, sifts: bool, routing: &Routing) -> Self {
        self.sifts = sifts;
        self.sift(routing);
        self
    }

    /// Takes the expired documents out of a new batch, unless the server has left them out.
    pub fn sift(&mut self, routing: &Routing) {
        if self.sifts {
            let (period, all) = (&routing.layout.periods[self.period], self.rows.len());
            self.rows
                .retain(|(at, _)| Doc::at(&self.batch[*at as usize..]).is_some_and(|doc| routing.is_live(period, doc)));
            self.dropped = all - self.rows.len();
        }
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
        self.lead = (tag, start..start + bytes.len());
    }

    pub fn lead(&self) -> Value<'_> {
        Value { tag: self.lead.0, bytes: &self.batch[self.lead.1.clone()] }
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
        Doc::at(&self.batch).zip(self.last_row()).filter(|_| self.taken == 0 && self.dropped == 0)
    }

    pub fn batch(&self) -> Doc<'_> {
        Doc::at(&self.batch).unwrap_or(Doc::EMPTY)
    }

    pub fn has_cursor(&self) -> bool {
        self.id != 0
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

    /// Asks for another batch. [`Source::receive`] must be the next to use the socket.
    pub async fn ask(&mut self, exchange: &mut Exchange<'_>, batch: Option<usize>) -> Result<(), Fault> {
        exchange.ask_cursor(doc! { "getMore": self.id, "collection": &self.collection, "batchSize": batch }).await
    }

    pub async fn receive(&mut self, exchange: &mut Exchange<'_>) -> Result<(), Fault> {
        // A `getMore` that ran and failed has ended the server's cursor.
        let reply = exchange.cursor_reply().await.inspect_err(|fault| {
            if !is_repeatable(fault) {
                self.id = 0;
            }
        })?;
        self.id = id_in(&reply);
        self.ahead.push_back(reply);
        Ok(())
    }

    pub async fn refill(
        &mut self,
        exchange: &mut Exchange<'_>,
        batch: Option<usize>,
        keyed: bool,
    ) -> Result<(), Fault> {
        if !self.has_ahead() {
            self.ask(exchange, batch).await?;
            self.receive(exchange).await?;
        }
        if let Some(reply) = self.ahead.pop_front() {
            self.take(&reply, "nextBatch", keyed);
        }
        Ok(())
    }

    /// Fetches all the rest, or at least `bytes` of it.
    pub async fn read_ahead(&mut self, exchange: &mut Exchange<'_>, bytes: usize) -> Result<(), Fault> {
        while self.has_cursor() && self.bytes_ahead() < bytes {
            self.ask(exchange, None).await?;
            self.receive(exchange).await?;
        }
        Ok(())
    }

    pub fn kill_command(&self) -> Option<DocBuf> {
        self.has_cursor().then(|| doc! { "killCursors": &self.collection, "cursors": array![self.id] })
    }

    pub async fn kill(&mut self, exchange: &mut Exchange<'_>) -> Result<(), Fault> {
        if let Some(command) = self.kill_command() {
            self.id = 0;
            exchange.send(Role::Cursor, command, None).await?;
        }
        Ok(())
    }
}

/// Every row of the cursor that `command` opens, for results known to be small.
pub async fn drain(exchange: &mut Exchange<'_>, command: DocBuf) -> Result<Vec<DocBuf>, Fault> {
    let mut source = Source::open(exchange, 0, command, false).await?;
    let mut rows = Vec::new();
    loop {
        rows.extend(source.batch().docs().map(Doc::to_buf));
        if !source.is_open() {
            return Ok(rows);
        }
        source.refill(exchange, None, false).await?;
    }
}

/// Has the server check `command`, which must ask for no rows, and kills the cursor that it may open.
pub async fn dry_run(exchange: &mut Exchange<'_>, command: DocBuf) -> Result<(), Fault> {
    Source::open(exchange, 0, command, false).await?.kill(exchange).await
}
