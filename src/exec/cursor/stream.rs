//! The state of a change stream between two batches.

use std::collections::VecDeque;

use crate::{
    array, doc,
    upstream::{Exchange, Fault, Role},
    value::{ArrayBuf, Doc, DocBuf},
};

pub struct Stream {
    /// The server's cursor; zero once it has ended.
    pub id: i64,
    /// Set if the client watches one collection.
    pub collection: Option<String>,
    /// Those of `$changeStream`, less where to start.
    pub options: DocBuf,
    /// What the server runs in the stream itself.
    pub own_stages: ArrayBuf,
    /// The client's, which run on the logical events.
    pub stages: ArrayBuf,
    pub arguments: DocBuf,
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

impl Stream {
    /// The collection that the server's cursor belongs to.
    pub const BACKEND: &str = "$cmd.aggregate";

    /// Where to resume after `batch`.
    pub fn token_after<'a>(&'a self, batch: Doc<'a>) -> Option<Doc<'a>> {
        if self.ready.is_empty() {
            self.resume_token.as_ref().map(DocBuf::as_doc)
        } else {
            batch.docs().last()?.doc("_id")
        }
    }

    pub async fn close(&mut self, exchange: &mut Exchange<'_>) -> Result<(), Fault> {
        if self.id != 0 {
            let command = doc! { "killCursors": Self::BACKEND, "cursors": array![std::mem::take(&mut self.id)] };
            exchange.send(Role::Cursor, command, None).await?;
        }
        Ok(())
    }
}
