//! Cursors over several periods. A cursor owns no socket: a `getMore` may come on any connection,
//! and lends its own.

mod merge;
mod on_rows;
mod source;
mod table;

use std::collections::VecDeque;

pub(super) use self::source::{Source, cursor_id_in, is_repeatable};
pub use self::{
    merge::Merge,
    on_rows::{on_rows, stages_for},
    source::{BackendCursor, drain, dry_run},
    table::{Cursors, IdleCursor, RelayedStreams},
};
use crate::{
    model::Watched,
    plan::{
        expansion::{Deletes, WithinBatch},
        stream::StreamPlan,
    },
    upstream::{Exchange, Fault},
    value::{ArrayBuf, Doc, DocBuf},
};

/// What a cursor has yet to give.
pub enum Rows {
    Merged(Box<Merge>),
    Ready(VecDeque<DocBuf>),
    Stream(Box<Stream>),
}

/// What a change stream has made of a part of the server's reply.
pub enum Received {
    Event(DocBuf),
    Deletes(Deletes),
    /// Where to resume once all that precedes this has been given.
    Position(Option<DocBuf>),
}

/// The state of a change stream between two batches.
#[derive(Default)]
pub struct Stream {
    pub plan: StreamPlan,
    pub watched: Watched,
    pub cursor: BackendCursor,
    /// Set until the server's stream has come to the batch of delete events within which the client resumes.
    pub within_batch: Option<WithinBatch>,
    /// One reply can stand for a million delete events, so they are expanded only as the client reads on.
    pub received: VecDeque<Received>,
    /// An event passes through these three queues, and leaves one only when its command has succeeded. So a
    /// `getMore` that is refused halfway can be repeated.
    pub before_lookup: VecDeque<DocBuf>,
    pub before_stages: VecDeque<DocBuf>,
    pub ready: VecDeque<DocBuf>,
    /// Set when the server's cursor has ended at this token although the client's goes on.
    pub restart_after: Option<DocBuf>,
    /// Where to resume once all that is ready has been given.
    pub resume_token: Option<DocBuf>,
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
        while batch.len() < count && rows.front().is_some_and(|row| source::fits(&batch, row.size())) {
            batch.push(rows.pop_front());
        }
        Ok(batch)
    }

    pub fn is_done(&self) -> bool {
        match self {
            Rows::Merged(merge) => merge.is_done(),
            Rows::Ready(rows) => rows.is_empty(),
            Rows::Stream(stream) => stream.cursor.id == 0 && stream.ready.is_empty() && stream.received.is_empty(),
        }
    }

    /// The bytes of rows that it holds outside the server's replies, which the budget counts by itself.
    pub fn copied_bytes(&self) -> usize {
        match self {
            Rows::Merged(merge) => merge.copied_bytes(),
            Rows::Ready(rows) => rows.iter().map(DocBuf::size).sum(),
            Rows::Stream(_) => 0,
        }
    }

    /// Where a change stream resumes after `batch`.
    pub fn resume_token(&self, batch: &ArrayBuf) -> Option<DocBuf> {
        match self {
            Rows::Stream(stream) if stream.ready.is_empty() => stream.resume_token.clone(),
            Rows::Stream(_) => batch.as_doc().docs().last()?.doc("_id").map(Doc::to_buf),
            _ => None,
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
            Rows::Stream(stream) => stream.cursor.kill(exchange).await,
        }
    }
}
