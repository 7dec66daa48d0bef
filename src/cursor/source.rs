//! One backend cursor, and the command that opens it on a period.

use std::collections::VecDeque;

use bytes::Bytes;

use super::Order;
use crate::{
    array, doc,
    route::{Period, View, pipeline, pipeline::Window},
    upstream::{Exchange, Fault, Role},
    value::{ArrayBuf, Doc, DocBuf, ValueBuf},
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
    /// A pipeline has its window built in; a `find` is given one.
    pub fn command(&self, view: &View, period: &Period, window: Window, batch: Option<usize>) -> DocBuf {
        let mut command = DocBuf::with_capacity(512);
        match &self.selection {
            Selection::Filter(filter) => {
                command.push("find", &period.name);
                command.push("filter", view.live(period, filter.as_doc()));
                command.extend([("skip", (window.skip > 0).then_some(window.skip)), ("limit", window.limit)]);
                command.push("batchSize", batch);
            }
            Selection::Stages(stages) => {
                command.push("aggregate", &period.name);
                command.push("pipeline", pipeline::on_live(view, period, stages.as_doc()));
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

pub(super) struct Row {
    doc: Bytes,
    key: Option<Bytes>,
}

impl Row {
    pub fn doc(&self) -> Doc<'_> {
        Doc::at(&self.doc).unwrap_or(Doc::EMPTY)
    }

    /// What [`Order`] compares.
    pub fn key(&self) -> Doc<'_> {
        Doc::at(self.key.as_ref().unwrap_or(&self.doc)).unwrap_or(Doc::EMPTY)
    }
}

pub(super) struct Source {
    /// The period's place in the layout.
    pub period: usize,
    /// Zero once the server has no more.
    id: i64,
    collection: String,
    pub rows: VecDeque<Row>,
    /// The mean size of the rows of the last batch that had any.
    pub row_size: Option<usize>,
}

impl Source {
    pub async fn open(exchange: &mut Exchange<'_>, period: usize, command: DocBuf, keyed: bool) -> Result<Self, Fault> {
        let reply = exchange.run(Role::Read, command).await?;
        Ok(Self::from_reply(period, &reply, keyed))
    }

    fn from_reply(period: usize, reply: &Reply, keyed: bool) -> Self {
        let mut source = Source { period, id: 0, collection: String::new(), rows: VecDeque::new(), row_size: None };
        source.take(reply, "firstBatch", keyed);
        source
    }

    fn take(&mut self, reply: &Reply, field: &str, keyed: bool) {
        let cursor = reply.body().doc("cursor").unwrap_or(Doc::EMPTY);
        self.id = cursor.int("id").unwrap_or(0);
        if self.id != 0 && self.collection.is_empty() {
            self.collection = cursor.str("ns").and_then(|ns| ns.split_once('.')).unwrap_or_default().1.to_owned();
        }
        let key = |doc: Doc| Some(reply.share(doc.get(Order::KEY)?.nested()?));
        let batch = cursor.array(field);
        self.rows.extend(batch.docs().map(|doc| Row { doc: reply.share(doc), key: keyed.then(|| key(doc)).flatten() }));
        self.row_size = batch.bytes().len().checked_div(self.rows.len()).or(self.row_size);
    }

    pub fn is_open(&self) -> bool {
        self.id != 0
    }

    pub async fn refill(
        &mut self,
        exchange: &mut Exchange<'_>,
        batch: Option<usize>,
        keyed: bool,
    ) -> Result<(), Fault> {
        // A failed `getMore` ends the server's cursor.
        let command =
            doc! { "getMore": std::mem::take(&mut self.id), "collection": &self.collection, "batchSize": batch };
        self.take(&exchange.run(Role::Cursor, command).await?, "nextBatch", keyed);
        Ok(())
    }

    pub async fn kill(&mut self, exchange: &mut Exchange<'_>) -> Result<(), Fault> {
        if self.is_open() {
            let command = doc! { "killCursors": &self.collection, "cursors": array![std::mem::take(&mut self.id)] };
            exchange.send(Role::Cursor, command, None).await?;
        }
        Ok(())
    }
}

/// Every row of the cursor that `command` opens, for results known to be small.
pub async fn drain(exchange: &mut Exchange<'_>, command: DocBuf) -> Result<Vec<DocBuf>, Fault> {
    let mut source = Source::open(exchange, 0, command, false).await?;
    while source.is_open() {
        source.refill(exchange, None, false).await?;
    }
    Ok(source.rows.iter().map(|row| row.doc().to_buf()).collect())
}
