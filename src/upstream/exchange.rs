//! The backend commands that serve one request, on its client's socket.

use std::{
    io,
    time::{Duration, Instant},
};

use super::{
    Capabilities, Link, Request, Role,
    envelope::{Envelope, backend_concern},
    replies::Replies,
    request::{Kind, verdict},
};
use crate::{
    array, doc,
    model::Namespace,
    value::{ArrayBuf, Doc, DocBuf, Value, ValueBuf, stages::end_in_output},
    wire::{Attached, Refusal, Reply, WriteReply, encode_request, was_not_run, wrote_nothing},
};

/// Why a request did not get its answer.
#[derive(Debug, thiserror::Error)]
#[error("the request failed")]
pub enum Fault {
    /// A socket failed, and the client's connection must close as a direct one would.
    Io(#[from] io::Error),
    Refused(#[from] Refusal),
    /// The server must judge the request before the proxy acts on it. Nothing has been done yet.
    Unusual,
}

/// The reply, if the command succeeded.
pub fn accepted(reply: Reply) -> Result<Reply, Refusal> {
    if reply.is_ok() { Ok(reply) } else { Err(Refusal(reply.body().to_buf())) }
}

pub struct Exchange<'a> {
    pub link: &'a mut Link,
    pub request: &'a Request<'a>,
    /// The collection being worked on, whose database need not be the request's.
    pub namespace: Option<Namespace>,
    /// The request's read concern, or that of the command that opened the cursor being read.
    pub read_concern: Option<ValueBuf>,
    /// The read preference of the command that opened the cursor being read.
    pub read_preference: Option<DocBuf>,
    pub deadline: Option<Instant>,
    /// The whole `maxTimeMS` of the request, or of the command that opened the cursor being read.
    pub time_limit: Option<Duration>,
    pub replies: Replies,
    /// The last command was a write that failed as a whole, so the server has labelled its error.
    pub write_failed: bool,
    /// The client's transaction had to end, but the server did not run the abort.
    pub abort_was_refused: bool,
    /// Of the commands that were last sent together, the server refused one unrun and ran a later one.
    pub was_reordered: bool,
    /// The session and number under which writes are sent as retryable ones, although the client's is none.
    pub(super) own_record: Option<DocBuf>,
    /// Whether a command has gone out in the request's session.
    has_started: bool,
    /// Hashes of the names of the periods that have been counted as touched.
    touched: smallvec::SmallVec<[u64; 4]>,
}

impl<'a> Exchange<'a> {
    pub fn new(link: &'a mut Link, request: &'a Request<'a>) -> Self {
        let limit = request.max_time.and_then(Value::as_int).filter(|millis| (1..=i32::MAX.into()).contains(millis));
        let time_limit = limit.map(|millis| Duration::from_millis(millis.unsigned_abs()));
        Exchange {
            link,
            request,
            namespace: None,
            read_concern: request.read_concern.map(ValueBuf::new),
            read_preference: None,
            deadline: time_limit.map(|limit| Instant::now() + limit),
            time_limit,
            replies: Replies::default(),
            write_failed: false,
            abort_was_refused: false,
            was_reordered: false,
            own_record: None,
            has_started: false,
            touched: Default::default(),
        }
    }

    pub fn can(&self) -> &Capabilities {
        &self.link.member.can
    }

    /// Counts periods that the request reads other than by a command on this socket.
    pub fn touch(&mut self, periods: usize) {
        let usage = &mut self.link.usage;
        (usage.touched, usage.pruned) = (usage.touched + periods, usage.pruned.saturating_sub(periods));
    }

    pub fn db(&self) -> &str {
        self.namespace.as_ref().map_or(self.request.db, Namespace::db)
    }

    /// Whether the request opens a transaction that the server has not yet heard of.
    pub fn is_before_transaction(&self) -> bool {
        self.request.start_transaction.is_some() && !self.has_started
    }

    /// The time left of `maxTimeMS`, if there is a limit.
    pub fn time_left(&self) -> Result<Option<Duration>, Refusal> {
        let left = |deadline: Instant| deadline.checked_duration_since(Instant::now());
        self.deadline.map(|deadline| left(deadline).ok_or_else(Refusal::out_of_time)).transpose()
    }

    /// The time of the snapshot being read, once the server has chosen it.
    pub fn snapshot_time(&self) -> Option<Value<'_>> {
        self.read_concern.as_ref()?.as_value().as_doc()?.get("atClusterTime").filter(|_| self.request.reads_snapshot())
    }

    /// Sends a command, and gives whatever comes back.
    pub async fn send(&mut self, role: Role, command: DocBuf, docs: Attached<'_>) -> Result<Reply, Fault> {
        if self.lacks_statement_ids(role) {
            return Box::pin(self.send_by_position(role, command, docs)).await;
        }
        self.send_as(role, command, docs, None).await
    }

    /// Sends a command as it is, in another `session` than the client's if one is given.
    pub(super) async fn send_as(
        &mut self,
        role: Role,
        command: DocBuf,
        docs: Attached<'_>,
        session: Option<DocBuf>,
    ) -> Result<Reply, Fault> {
        let mut command = self.enclose(role, command)?;
        if let Some(session) = session {
            command = command.as_doc().set("lsid", session);
        }
        let reply = self.link.run(command.as_doc(), docs).await?;
        Ok(self.conclude(role, command.as_doc(), docs, reply).await?)
    }

    /// Sends a command that must succeed.
    pub async fn run(&mut self, role: Role, command: DocBuf) -> Result<Reply, Fault> {
        Ok(accepted(self.send(role, command, None).await?)?)
    }

    /// Sends commands without waiting for each other's replies, and gives whatever comes back. One that the server
    /// refuses for overload is repeated after the others have run. If it refuses the one that starts the client's
    /// transaction, that is the only reply.
    pub async fn send_all(&mut self, commands: Vec<(Role, DocBuf, Attached<'_>)>) -> Result<Vec<Reply>, Fault> {
        if commands.iter().any(|(role, ..)| self.lacks_statement_ids(*role)) {
            let mut replies = Vec::new();
            for (role, command, docs) in commands {
                replies.push(Box::pin(self.send(role, command, docs)).await?);
            }
            return Ok(replies);
        }
        self.send_each(commands, |reply| reply).await
    }

    /// As [`Exchange::send_all`], with what `keep` makes of each reply as it arrives.
    pub(super) async fn send_each(
        &mut self,
        commands: Vec<(Role, DocBuf, Attached<'_>)>,
        keep: impl FnMut(Reply) -> Reply,
    ) -> Result<Vec<Reply>, Fault> {
        let (starts_transaction, mut roles, mut sent) = (self.is_before_transaction(), Vec::new(), Vec::new());
        for (role, command, docs) in commands {
            roles.push(role);
            sent.push((self.enclose(role, command)?, docs));
        }
        let mut replies = self.link.run_each(&sent, keep).await?;
        if starts_transaction && replies.first().is_some_and(|first| was_not_run(first.body())) {
            replies.truncate(1);
        }
        let mut order: Vec<_> = (0..replies.len()).collect();
        order.sort_by_cached_key(|at| was_not_run(replies[*at].body()));
        self.was_reordered = !order.is_sorted();
        for at in order {
            let waits = !self.request.in_transaction() && !self.request.is_unacknowledged(self.can());
            if roles[at] == Role::EarlyWrite && waits && was_not_run(replies[at].body()) {
                // The command that was to wait for this one's write concern may have run already.
                (roles[at], sent[at].0) =
                    (Role::Write, sent[at].0.as_doc().set("writeConcern", backend_concern(self.request, self.can())));
            }
            replies[at] = self.conclude(roles[at], sent[at].0.as_doc(), sent[at].1, replies[at].clone()).await?;
        }
        Ok(replies)
    }

    /// Sends a `getMore` without waiting. [`Exchange::cursor_reply`] must come before any other command.
    pub async fn ask_cursor(&mut self, command: DocBuf) -> Result<(), Fault> {
        let command = self.enclose(Role::Cursor, command)?;
        Ok(self.link.send(&encode_request(command.as_doc(), None)).await?)
    }

    pub async fn cursor_reply(&mut self) -> Result<Reply, Fault> {
        let reply = self.link.reply().await?;
        self.replies.add(Role::Cursor, &reply);
        Ok(accepted(reply)?)
    }

    /// Sends the request as it is.
    pub async fn forward(&mut self) -> io::Result<Reply> {
        self.has_started = true;
        let reply = self.link.run_frame(&self.request.message.awaiting_reply()).await?;
        self.replies.has_effect |= !wrote_nothing(reply.body());
        Ok(reply)
    }

    /// Runs a complete command that is no part of the client's session, and repeats it under overload.
    pub async fn run_apart(&mut self, command: DocBuf, docs: Attached<'_>) -> io::Result<Reply> {
        let reply = self.link.run(command.as_doc(), docs).await?;
        self.link.repeat_if_overloaded(reply, command.as_doc(), docs, self.deadline).await
    }

    /// Has the server judge the request in a form that can have no effect.
    pub async fn dry_run(&mut self) -> Result<(), Fault> {
        let reply = self.link.run_frame(&self.request.dry_run(false)).await?;
        let cursor = reply.body().doc("cursor").unwrap_or(Doc::EMPTY);
        if let Some(id) = cursor.int("id").filter(|id| *id != 0) {
            let (db, name) = cursor.str("ns").and_then(|namespace| namespace.split_once('.')).unwrap_or_default();
            self.run_apart(doc! { "killCursors": name, "cursors": array![id], "$db": db }, None).await?;
        }
        let verdict = verdict(&reply, self.can().has_exact_errors());
        if verdict.is_err() && self.request.in_transaction() && !was_not_run(reply.body()) {
            // Some errors end a transaction and some do not. Meeting this one inside it lets the server decide.
            self.link.run_frame(&self.request.dry_run(true)).await?;
        }
        Ok(verdict?)
    }

    /// Puts `command` in its envelope, and counts the period that it names.
    fn enclose(&mut self, role: Role, command: DocBuf) -> Result<DocBuf, Refusal> {
        let name = command.as_doc().first().map_or(0, |(_, target)| xxhash_rust::xxh3::xxh3_64(target.bytes));
        if role != Role::Cursor && self.link.usage.pruned > 0 && !self.touched.contains(&name) {
            self.touched.push(name);
            self.touch(1);
        }
        let lacks_preference = self.request.read_preference.is_none();
        let anywhere =
            (lacks_preference && self.link.member.is_secondary).then(|| doc! { "mode": "secondaryPreferred" });
        let envelope = Envelope {
            request: self.request,
            can: self.can(),
            db: self.db(),
            read_concern: self.read_concern.as_ref(),
            read_preference: anywhere.as_ref().or(self.read_preference.as_ref()).filter(|_| lacks_preference),
            time_left: match role {
                // A cursor must be closed although the time has run out.
                Role::Cursor => None,
                // Each later batch of this cursor will have the limit that it is opened with.
                Role::Read if self.can().limits_time_per_batch() && self.opens_clients_cursor(command.as_doc()) => {
                    self.time_left()?.and(self.time_limit)
                }
                _ => self.time_left()?,
            },
            has_started: self.has_started,
        };
        let mut command = envelope.around(role, command);
        if let Some(session) = &self.own_record {
            command = command.as_doc().without(&["lsid"]).and(session.as_doc());
        }
        self.has_started |= role != Role::NoSession;
        Ok(command)
    }

    fn opens_clients_cursor(&self, command: Doc) -> bool {
        !self.request.kind.is_write() && command.first().is_some_and(|(name, _)| matches!(name, b"find" | b"aggregate"))
    }

    /// Takes in the reply to `command`. An overloaded server admits or refuses a request as a whole, so once it has
    /// admitted one of the request's commands, the others are repeated until it admits them too.
    async fn conclude(
        &mut self,
        role: Role,
        command: Doc<'_>,
        docs: Attached<'_>,
        mut reply: Reply,
    ) -> io::Result<Reply> {
        let mut is_ok = reply.is_ok();
        if !is_ok && self.replies.has_run() == Some(true) {
            reply = Box::pin(self.link.repeat_if_overloaded(reply, command, docs, self.deadline)).await?;
            is_ok = reply.is_ok();
        }
        if !self.replies.has_effect && (is_ok || !was_not_run(reply.body())) {
            self.replies.has_effect = match role {
                Role::NoSession => false,
                _ if self.request.start_transaction.is_some() => true,
                Role::Write | Role::EarlyWrite => {
                    !(WriteReply(reply.body()).matched_nothing() || wrote_nothing(reply.body()))
                }
                Role::Read => self.request.kind == Kind::Aggregate && end_in_output(command.array("pipeline")),
                Role::RetryLookup | Role::Cursor => false,
            };
        }
        if role == Role::Read && self.request.reads_snapshot() {
            // Every period is read at the time that the server chose for the first.
            let at = reply.body().doc("cursor").unwrap_or(reply.body()).get("atClusterTime");
            let concern = self.read_concern.as_ref().and_then(|concern| concern.as_value().as_doc());
            if let (Some(concern), Some(at)) = (concern, at) {
                self.read_concern =
                    Some(ValueBuf::new(concern.without(&["afterClusterTime"]).as_doc().set("atClusterTime", at)));
            }
        }
        if self.own_record.is_some() && reply.body().has("errorLabels") {
            // The client could not retry under this session.
            let labels = reply.body().array("errorLabels").values();
            let labels: ArrayBuf = labels.filter(|label| label.as_str() != Some("RetryableWriteError")).collect();
            reply = Reply::from(reply.body().set("errorLabels", (!labels.is_empty()).then_some(labels)).as_doc());
        }
        self.write_failed = role.is_write() && !is_ok;
        self.replies.add(role, &reply);
        Ok(reply)
    }
}
