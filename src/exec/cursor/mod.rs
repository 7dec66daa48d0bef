//! Cursors over several periods. A cursor owns no socket: a `getMore` may come on any connection,
//! and lends its own.

mod fan;
mod merge;
mod order;
mod rows;
mod source;
mod stream;
mod table;

use std::collections::VecDeque;

pub use self::{
    fan::{fan_out, lanes},
    merge::Merge,
    order::Order,
    rows::{on_rows, stages_for},
    source::{Scan, Selection, drain, dry_run, is_repeatable},
    stream::Stream,
    table::{Cursors, Lookup, Parked},
};
use crate::{
    upstream::{Exchange, Fault},
    value::{ArrayBuf, DocBuf},
    wire::MAX_DOCUMENT,
};

/// The server's size of a first batch.
pub const FIRST_BATCH: usize = 101;

/// What a cursor has yet to give.
pub enum Rows {
    Merged(Box<Merge>),
    Ready(VecDeque<DocBuf>),
    Stream(Box<Stream>),
}

impl From<Merge> for Rows {
    fn from(merge: Merge) -> Self {
        Rows::Merged(Box::new(merge))
    }
}

/// Whether a row of `size` bytes may join `batch`. The first always may.
fn fits(batch: &ArrayBuf, size: usize) -> bool {
    batch.is_empty() || batch.size() + size <= MAX_DOCUMENT
}

impl Rows {
    /// The next `count` rows, or as many as one reply holds.
    pub async fn batch(&mut self, exchange: &mut Exchange<'_>, count: usize) -> Result<ArrayBuf, Fault> {
        let rows = match self {
            Rows::Merged(merge) => return merge.batch(exchange, count).await,
            Rows::Ready(rows) => rows,
            Rows::Stream(stream) => &mut stream.ready,
        };
        let mut batch = ArrayBuf::default();
        while batch.len() < count && rows.front().is_some_and(|row| fits(&batch, row.size())) {
            batch.push(rows.pop_front());
        }
        Ok(batch)
    }

    pub fn is_done(&self) -> bool {
        match self {
            Rows::Merged(merge) => merge.is_done(),
            Rows::Ready(rows) => rows.is_empty(),
            Rows::Stream(stream) => stream.id == 0 && stream.ready.is_empty(),
        }
    }

    /// The commands that would kill its cursors on periods.
    pub fn kill_commands(&self) -> Vec<DocBuf> {
        if let Rows::Merged(merge) = self { merge.kill_commands() } else { Vec::new() }
    }

    /// Kills the backend cursors that are still open.
    pub async fn close(&mut self, exchange: &mut Exchange<'_>) -> Result<(), Fault> {
        match self {
            Rows::Merged(merge) => merge.close(exchange).await,
            Rows::Ready(_) => Ok(()),
            Rows::Stream(stream) => stream.close(exchange).await,
        }
    }
}
