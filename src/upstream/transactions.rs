//! Transactions that the proxy starts or ends on a client's socket, and so under that client's rights.

use std::io;

use bson::Uuid;

use super::{Exchange, Fault, Role, request::API_FIELDS};
use crate::{
    doc,
    model::{Events, OWN_TRANSACTIONS},
    value::{Doc, DocBuf},
    wire::{Attached, Refusal, Reply, was_not_run},
};

/// The sessions of one socket's own transactions, by [`Events`].
#[derive(Default)]
pub(super) struct OwnSessions {
    ids: [Uuid; 3],
    transactions: i64,
}

fn ending(session: Doc, how: &str) -> DocBuf {
    doc! { how: 1, "writeConcern": doc! { "w": 1 }, "$db": "admin" }.and(session)
}

impl Exchange<'_> {
    /// Ends the client's transaction, as the server does when a statement fails.
    pub async fn abort_transaction(&mut self) -> io::Result<()> {
        // A statement that the server has not run leaves the transaction open, and the driver repeats it.
        let is_repeated = self.write_failed && !self.replies.has_effect && self.replies.has_run() == Some(false);
        if self.request.in_transaction() && !self.is_before_transaction() && !is_repeated {
            // The server refuses an abort whose API version is not the transaction's.
            let session = self.request.body().only(&[["lsid", "txnNumber", "autocommit"], API_FIELDS].concat());
            self.abort_was_refused = was_not_run(self.end_own(session.as_doc(), "abortTransaction").await?.body());
        }
        Ok(())
    }

    /// The fields that put a command in a new transaction of the proxy's own.
    pub fn new_own_transaction(&mut self, events: Events) -> DocBuf {
        let sessions = &mut self.link.own_sessions;
        sessions.transactions += 1;
        let (id, first) = (sessions.ids[events as usize], events.first_number());
        let inherited = match events {
            Events::Hidden | Events::Expiry => DocBuf::new(),
            Events::Shown => self.request.body().only(&[&API_FIELDS[..], &["comment"]].concat()),
        };
        let session = doc! { "lsid": doc! { "id": id }, "txnNumber": first + sessions.transactions };
        session.with("autocommit", false).and(inherited.as_doc())
    }

    /// `command` as a part of the transaction `session`, or as the one that `starts` it.
    pub fn within_own(&self, session: Doc, starts: bool, command: DocBuf) -> Result<DocBuf, Refusal> {
        let mut command = self.can().adapt(command).and(session).with("maxTimeMS", self.millis_left()?);
        if starts {
            // Behind a router, only `snapshot` shows all shards at one instant, at which a document is in one period.
            // The time of the last reply keeps that instant from lying before what the request has read.
            let seen = self.replies.last.as_ref().and_then(|last| last.body().get("operationTime"));
            let concern = match self.can().is_mongos() && session.int("txnNumber") < Some(OWN_TRANSACTIONS) {
                true => doc! { "level": "snapshot", "afterClusterTime": seen },
                false => doc! { "level": "local" },
            };
            command = command.with("startTransaction", true).with("readConcern", concern);
        }
        Ok(command.with("$db", self.db()))
    }

    /// Runs complete commands that are no part of the client's session, pipelined, and repeats none.
    pub async fn send_all_apart(&mut self, commands: &[(DocBuf, Attached<'_>)]) -> io::Result<Vec<Reply>> {
        self.link.run_all(commands).await
    }

    /// [`Exchange::send_all`] for the writes of a request that is not retryable. They run as one retryable write of the
    /// proxy's own session, so that the server keeps a record of which have been done.
    pub async fn send_all_recorded(&mut self, writes: Vec<(Role, DocBuf, Attached<'_>)>) -> Result<Vec<Reply>, Fault> {
        self.own_record = Some(self.new_own_transaction(Events::Shown).as_doc().only(&["lsid", "txnNumber"]));
        let replies = self.send_all(writes).await;
        self.own_record = None;
        replies
    }

    /// Runs `how`, a commit or an abort. The client's own write follows it in the oplog, and waits for both.
    pub async fn end_own(&mut self, session: Doc<'_>, how: &str) -> io::Result<Reply> {
        self.run_apart(ending(session, how), None).await
    }

    /// Sends `how`, a commit or an abort, and what comes `afterwards`, and waits for nothing.
    pub async fn post_own(&mut self, session: Doc<'_>, how: &str, afterwards: &[DocBuf]) -> io::Result<()> {
        let afterwards = afterwards.iter().map(|command| (command.clone().with("$db", self.db()), None));
        let commands: Vec<_> = [(ending(session, how), None)].into_iter().chain(afterwards).collect();
        self.link.post(&commands).await
    }

    /// The commit of a transaction that makes the client's write, with the write concern of a write in that `role`.
    pub fn commit_for_client(&self, session: Doc, role: Role) -> Result<DocBuf, Refusal> {
        let commit = doc! { "commitTransaction": 1, "maxTimeMS": self.millis_left()?, "$db": "admin" }.and(session);
        Ok(match role == Role::EarlyWrite || self.request.is_unacknowledged(self.can()) {
            true => commit.with("writeConcern", doc! { "w": 1 }),
            false => commit.with("writeConcern", super::backend_concern(self.request, self.can())),
        })
    }

    /// Takes in the reply to such a commit. The client knows of no transaction, so it gets none of a transaction's labels
    /// and fields.
    pub fn conclude_for_client(&mut self, role: Role, commit: &Reply) -> Reply {
        let commit = Reply::from(commit.body().without(&["errorLabels", "recoveryToken"]).as_doc());
        self.replies.has_effect = true;
        self.replies.add(role, &commit);
        commit
    }

    fn millis_left(&self) -> Result<Option<i64>, Refusal> {
        Ok(self.time_left()?.map(|left| left.as_millis() as i64 + 1))
    }
}
