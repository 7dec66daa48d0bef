//! The backend commands that serve one request. Sessions, concerns and deadlines are stamped here
//! and nowhere else.

use std::{
    io,
    time::{Duration, Instant},
};

use super::{
    Capabilities, Link, Request,
    request::{API_FIELDS, Kind, is_ambient, verdict, without_defaults, writes_output},
};
use crate::{
    array, doc,
    model::Namespace,
    value::{ArrayBuf, Doc, DocBuf, Value, ValueBuf},
    wire::{Refusal, Reply, WriteReply, was_not_run},
};

/// The most bytes of commands that are sent before any reply is read.
const PIPELINED_BYTES: usize = 16 * 1024;

/// Why a request did not get its answer.
pub enum Fault {
    /// A socket failed, and the client's connection must close as a direct one would.
    Io(io::Error),
    Refused(Refusal),
    /// The server must judge the request before the proxy acts on it. Nothing has been done yet.
    Unusual,
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Fault::Io(error)
    }
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        Fault::Refused(refusal)
    }
}

/// The reply, if the command succeeded.
pub fn accepted(reply: Reply) -> Result<Reply, Refusal> {
    if reply.is_ok() { Ok(reply) } else { Err(Refusal(reply.body().to_buf())) }
}

/// What a backend command is to the request, which decides how much of the envelope it carries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It reads for the request: same session, transaction and read concern.
    Read,
    /// It writes for the request: all of the envelope.
    Write,
    /// It writes for the request, and a later command will wait for the write concern.
    EarlyWrite,
    /// It is a write that only asks whether the request has inserted into its collection before.
    Recall,
    /// It continues or closes a cursor.
    Cursor,
    /// It only has to come from the same user: no session.
    Aside,
}

impl Role {
    fn is_write(self) -> bool {
        matches!(self, Role::Write | Role::EarlyWrite | Role::Recall)
    }
}

pub struct Exchange<'a> {
    pub link: &'a mut Link,
    pub request: &'a Request<'a>,
    /// The collection being worked on, whose database need not be the request's.
    pub namespace: Option<Namespace>,
    /// The request's, or that of the command that opened the cursor being read.
    pub read_concern: Option<ValueBuf>,
    /// That of the command that opened the cursor being read.
    pub read_preference: Option<DocBuf>,
    pub deadline: Option<Instant>,
    /// The last reply, which has the highest cluster time since all come from one server.
    last: Option<Reply>,
    /// Whether a command has gone out in the request's session.
    started: bool,
    concern_error: Option<DocBuf>,
    /// The last command was a write that failed as a whole, so the server has labelled its error.
    pub write_failed: bool,
    /// Whether a backend command may have changed data, or has started the client's transaction. From then on the
    /// client must not be told that nothing was done.
    pub has_effect: bool,
    /// The client's transaction had to end, but the server did not run the abort.
    pub abort_was_refused: bool,
    /// Hashes of the collections that commands have named.
    named: smallvec::SmallVec<[u64; 4]>,
}

impl<'a> Exchange<'a> {
    pub fn new(link: &'a mut Link, request: &'a Request<'a>) -> Self {
        let budget = request.max_time.and_then(Value::as_int).filter(|millis| (1..=i32::MAX.into()).contains(millis));
        let deadline = budget.map(|millis| Instant::now() + Duration::from_millis(millis.unsigned_abs()));
        let read_concern = request.read_concern.map(ValueBuf::new);
        Exchange {
            link,
            request,
            namespace: None,
            read_concern,
            deadline,
            read_preference: None,
            last: None,
            started: false,
            concern_error: None,
            write_failed: false,
            has_effect: false,
            abort_was_refused: false,
            named: Default::default(),
        }
    }

    pub fn can(&self) -> &Capabilities {
        &self.link.member.can
    }

    /// Whether the database has taken the request's last command.
    pub fn has_succeeded(&self) -> bool {
        self.last.as_ref().is_some_and(Reply::is_ok)
    }

    /// The last reply, for [`Exchange::note_reply`].
    pub fn into_reply(self) -> Option<Reply> {
        self.last
    }

    /// Takes in the cluster time of a reply that came on another socket.
    pub fn note_reply(&mut self, reply: Reply) {
        let time = |reply: &Reply| {
            reply.body().get("operationTime").map(|time| u64::from_le_bytes(time.bytes.try_into().unwrap_or_default()))
        };
        if self.last.as_ref().is_none_or(|last| time(last) < time(&reply)) {
            self.last = Some(reply);
        }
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
        self.request.start_transaction.is_some() && !self.started
    }

    /// The time left of `maxTimeMS`, if there is a limit.
    pub fn time_left(&self) -> Result<Option<Duration>, Refusal> {
        let left = |deadline: Instant| deadline.checked_duration_since(Instant::now());
        self.deadline.map(|deadline| left(deadline).ok_or_else(Refusal::out_of_time)).transpose()
    }

    /// The session that records retryable inserts into one collection, where the client's cannot.
    /// Every proxy derives the same one.
    fn insert_session(&self, role: Role, command: Doc) -> Option<DocBuf> {
        if !self.can().needs_session_per_insert_target() || !self.request.is_retryable_write() {
            return None;
        }
        let (_, collection) = command.first().filter(|(name, _)| *name == b"insert" || role == Role::Recall)?;
        let session = self.request.session?.as_doc()?;
        let parts = [session.get("id")?.bytes, collection.bytes, self.db().as_bytes()];
        Some(session.set("id", bson::Uuid::from_bytes(xxhash_rust::xxh3::xxh3_128(&parts.concat()).to_le_bytes())))
    }

    fn stamp(&mut self, role: Role, command: DocBuf) -> Result<DocBuf, Refusal> {
        let named = command.as_doc().first().map_or(0, |(_, target)| xxhash_rust::xxh3::xxh3_64(target.bytes));
        if role != Role::Cursor && self.link.usage.pruned > 0 && !self.named.contains(&named) {
            self.named.push(named);
            self.touch(1);
        }
        let mut command = self.can().adapt(command);
        let request = self.request;
        let is_write = role.is_write();
        if role != Role::Aside {
            match self.insert_session(role, command.as_doc()) {
                Some(session) => command.push("lsid", session),
                None => command.push("lsid", request.session),
            }
            if is_write || request.in_transaction() {
                command.push("txnNumber", request.txn_number);
                command.push("autocommit", request.autocommit);
            }
            if !self.started {
                command.push("startTransaction", request.start_transaction);
            }
            if role != Role::Cursor && !(self.started && request.in_transaction()) {
                command.push("readConcern", &self.read_concern);
            }
        }
        if is_write || (request.write_concern.is_some() && writes_output(command.as_doc())) {
            // The proxy needs to hear of a fence even when the client wants to hear nothing.
            match request.is_unacknowledged() || (role == Role::EarlyWrite && !request.in_transaction()) {
                true => command.push("writeConcern", doc! { "w": 1 }),
                false => command.push("writeConcern", request.write_concern),
            }
        }
        if role != Role::Cursor {
            // The first command gets the client's own value, so that the server judges it.
            // So do all if it is zero, which lifts the deployment's default.
            match (self.last.is_none() && request.name != "getMore")
                || request.max_time.and_then(Value::as_int) == Some(0)
            {
                true => command.push("maxTimeMS", request.max_time),
                false => command.push("maxTimeMS", self.time_left()?.map(|left| left.as_millis() as i64 + 1)),
            }
        }
        if role == Role::Aside || (role == Role::Read && request.kind.is_write() && !request.in_transaction()) {
            command = without_defaults(command);
        }
        command.push("$db", self.db());
        command.extend(request.body().iter().skip(1).filter(|(name, _)| is_ambient(name) && *name != b"$db"));
        // A `getMore` has no read preference, and may open another period.
        if role == Role::Read && request.read_preference.is_none() {
            let anywhere = self.link.member.is_secondary.then(|| doc! { "mode": "secondaryPreferred" });
            command.push("$readPreference", anywhere.as_ref().or(self.read_preference.as_ref()));
        }
        self.started |= role != Role::Aside;
        Ok(command)
    }

    /// Sends a command, with a sequence of documents if it has one, and gives whatever comes back.
    pub async fn send(
        &mut self,
        role: Role,
        command: DocBuf,
        sequence: Option<(&str, &[Doc<'_>])>,
    ) -> Result<Reply, Fault> {
        let command = self.stamp(role, command)?;
        let reply = self.link.run(command.as_doc(), sequence).await?;
        Ok(self.conclude(role, command.as_doc(), sequence, reply).await?)
    }

    /// Takes in the reply to `command`. An overloaded server admits or refuses a request as a whole, so once it has
    /// admitted one of the request's commands, the others are repeated until it admits them too.
    async fn conclude(
        &mut self,
        role: Role,
        command: Doc<'_>,
        sequence: Option<(&str, &[Doc<'_>])>,
        mut reply: Reply,
    ) -> io::Result<Reply> {
        let mut has_run = !was_not_run(reply.body());
        if !has_run && self.last.as_ref().is_some_and(|last| !was_not_run(last.body())) {
            reply = Box::pin(self.link.repeat_if_overloaded(reply, command, sequence, self.deadline)).await?;
            has_run = !was_not_run(reply.body());
        }
        self.has_effect = self.has_effect
            || has_run
                && match role {
                    Role::Aside => false,
                    _ if self.request.start_transaction.is_some() => true,
                    Role::Write | Role::EarlyWrite => !WriteReply(reply.body()).matched_nothing(),
                    Role::Read => self.request.kind == Kind::Aggregate && writes_output(command),
                    Role::Recall | Role::Cursor => false,
                };
        Ok(self.take_in(role, reply))
    }

    /// Runs a complete command that is no part of the client's session.
    pub async fn run_apart(&mut self, command: DocBuf, sequence: Option<(&str, &[Doc<'_>])>) -> io::Result<Reply> {
        self.link.run_patiently(command.as_doc(), sequence, self.deadline).await
    }

    /// Has the server judge the request in a form that can have no effect.
    pub async fn dry_run(&mut self) -> Result<(), Fault> {
        self.link.send(&self.request.dry_run(false)).await?;
        let reply = self.link.reply().await?;
        let cursor = reply.body().doc("cursor").unwrap_or(Doc::EMPTY);
        if let Some((id, (db, name))) =
            cursor.int("id").filter(|id| *id != 0).zip(cursor.str("ns").and_then(|ns| ns.split_once('.')))
        {
            self.run_apart(doc! { "killCursors": name, "cursors": array![id], "$db": db }, None).await?;
        }
        let verdict = verdict(&reply, self.can().has_exact_errors());
        if verdict.is_err() && self.request.in_transaction() && !was_not_run(reply.body()) {
            // Some errors end a transaction and some do not. Meeting this one inside it lets the server decide.
            self.link.send(&self.request.dry_run(true)).await?;
            self.link.reply().await?;
        }
        Ok(verdict?)
    }

    /// Sends a `getMore` without waiting. [`Exchange::cursor_reply`] must come before any other command.
    pub async fn ask_cursor(&mut self, command: DocBuf) -> Result<(), Fault> {
        let command = self.stamp(Role::Cursor, command)?;
        Ok(self.link.ask(command.as_doc(), None).await?)
    }

    pub async fn cursor_reply(&mut self) -> Result<Reply, Fault> {
        let reply = self.link.reply().await?;
        Ok(accepted(self.take_in(Role::Cursor, reply))?)
    }

    /// Runs reads that must all succeed, sending each without waiting for the one before where that is safe.
    pub async fn run_all(&mut self, commands: Vec<DocBuf>) -> Result<Vec<Reply>, Fault> {
        let mut replies = Vec::with_capacity(commands.len());
        // The first reply can fix a snapshot. And both sides would wait if the commands filled the socket.
        let is_small = commands.iter().map(DocBuf::size).sum::<usize>() < PIPELINED_BYTES;
        if self.request.in_transaction()
            || self.request.reads_snapshot()
            || !is_small
            || !self.can().takes_pipelined_commands()
        {
            for command in commands {
                replies.push(self.run(Role::Read, command).await?);
            }
            return Ok(replies);
        }
        let commands =
            commands.into_iter().map(|command| self.stamp(Role::Read, command)).collect::<Result<Vec<_>, _>>()?;
        for (command, reply) in commands.iter().zip(self.link.run_all(&commands).await?) {
            replies.push(accepted(self.conclude(Role::Read, command.as_doc(), None, reply).await?)?);
        }
        Ok(replies)
    }

    fn take_in(&mut self, role: Role, reply: Reply) -> Reply {
        if role != Role::EarlyWrite && self.concern_error.is_none() && reply.body().has("writeConcernError") {
            self.concern_error = Some(reply.body().only(&["writeConcernError", "errorLabels"]));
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
        self.write_failed = role.is_write() && !reply.is_ok();
        self.last = Some(reply.clone());
        reply
    }

    /// Sends the request as it is.
    pub async fn forward(&mut self) -> io::Result<Reply> {
        self.started = true;
        self.link.send(&self.request.message.awaiting_reply()).await?;
        let reply = self.link.reply().await?;
        self.has_effect |= !was_not_run(reply.body());
        Ok(reply)
    }

    /// Sends a command that must succeed.
    pub async fn run(&mut self, role: Role, command: DocBuf) -> Result<Reply, Fault> {
        Ok(accepted(self.send(role, command, None).await?)?)
    }

    /// The time of the snapshot being read, once the server has chosen it.
    pub fn snapshot_time(&self) -> Option<Value<'_>> {
        self.read_concern.as_ref()?.as_value().as_doc()?.get("atClusterTime").filter(|_| self.request.reads_snapshot())
    }

    /// Ends the client's transaction, as the server does when a statement fails.
    pub async fn abort_transaction(&mut self) -> io::Result<()> {
        // A statement that the server has not run leaves the transaction open, and the driver repeats it.
        let is_repeated =
            self.write_failed && !self.has_effect && self.last.as_ref().is_some_and(|last| was_not_run(last.body()));
        if self.request.in_transaction() && !self.is_before_transaction() && !is_repeated {
            // The server refuses an abort whose API version is not the transaction's.
            let session = self.request.body().only(&[["lsid", "txnNumber", "autocommit"], API_FIELDS].concat());
            let reply = self.end_own(session.as_doc(), "abortTransaction").await?;
            self.abort_was_refused = was_not_run(reply.body());
        }
        Ok(())
    }

    /// Starts a transaction of the proxy's own with `command`, under the client's rights. Gives the
    /// fields that continue it.
    pub async fn begin_own(&mut self, command: DocBuf) -> io::Result<(DocBuf, Reply)> {
        let session = self.link.next_own_transaction();
        let reply = self.continue_own(session.as_doc(), command.with("startTransaction", true), None).await?;
        Ok((session, reply))
    }

    pub async fn continue_own(
        &mut self,
        session: Doc<'_>,
        command: DocBuf,
        sequence: Option<(&str, &[Doc<'_>])>,
    ) -> io::Result<Reply> {
        let command = self.can().adapt(command).and(session).with("$db", self.db());
        self.run_apart(command, sequence).await
    }

    /// Commits or aborts. The client's own write follows it in the oplog, and waits for both.
    pub async fn end_own(&mut self, session: Doc<'_>, how: &str) -> io::Result<Reply> {
        self.run_apart(doc! { how: 1, "writeConcern": doc! { "w": 1 }, "$db": "admin" }.and(session), None).await
    }

    /// Completes a reply with `ok`, the first write concern error and the latest cluster time.
    pub fn finish(&self, mut body: DocBuf) -> DocBuf {
        let own: smallvec::SmallVec<[&str; 4]> =
            ["ok", "errorLabels", "$clusterTime"].into_iter().filter(|key| body.as_doc().has(key)).collect();
        if let Some(error) = self.concern_error.as_ref().filter(|_| !body.as_doc().has("writeConcernError")) {
            body = body.and(error.as_doc().without(&own).as_doc());
        }
        if self.has_effect && (own.contains(&"errorLabels") || self.concern_error.is_some()) {
            // That label speaks of one backend command, and the driver would take it for the whole request.
            let labels = body.as_doc().array("errorLabels").values();
            let labels: ArrayBuf = labels.filter(|label| label.as_str() != Some("NoWritesPerformed")).collect();
            body = body.as_doc().set("errorLabels", (!labels.is_empty()).then_some(labels));
        }
        if !own.contains(&"ok") {
            body.push("ok", 1.0);
        }
        if let Some(last) = self.last.as_ref().filter(|_| !own.contains(&"$clusterTime")) {
            body.extend(
                last.body()
                    .iter()
                    .filter(|(name, _)| matches!(*name, b"$clusterTime" | b"operationTime" | b"recoveryToken")),
            );
        }
        body
    }
}
