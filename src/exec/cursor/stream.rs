//! The state of a change stream between two batches.

use std::collections::VecDeque;

use super::source::{cursor_id_in, kill};
use crate::{
    plan::stream::StreamPlan,
    upstream::{Exchange, Fault},
    value::DocBuf,
    wire::Reply,
};

pub struct Stream {
    pub plan: StreamPlan,
    /// The server's cursor; zero once it has ended.
    pub id: i64,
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

    /// The stream that the server opened with `reply`, before any event is queued.
    pub fn new(plan: StreamPlan, reply: &Reply) -> Self {
        let ([before_lookup, before_stages, ready], id) = (Default::default(), cursor_id_in(reply));
        Stream { plan, id, before_lookup, before_stages, ready, restart_after: None, resume_token: None }
    }

    pub async fn close(&mut self, exchange: &mut Exchange<'_>) -> Result<(), Fault> {
        kill(exchange, Self::BACKEND, std::mem::take(&mut self.id)).await
    }
}
