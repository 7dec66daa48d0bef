//! Commands under the proxy's own user, through the driver: for the catalog, maintenance and subcommands.

use anyhow::Result;
use bson::RawDocumentBuf;
use futures_util::{Stream, TryStreamExt};
use mongodb::{ClientSession, action::Action};

use super::{Backoff, Member, Upstream, request::without_defaults};
use crate::{
    doc,
    model::{Events, Size},
    value::{Doc, DocBuf},
    wire::{Code, Refusal, WriteReply},
};

fn from_driver(raw: &RawDocumentBuf) -> DocBuf {
    Doc::at(raw.as_bytes()).unwrap_or(Doc::EMPTY).to_buf()
}

/// Keeps the server's own reply, where there was one, as a [`Refusal`].
fn keep_reply(error: mongodb::error::Error) -> anyhow::Error {
    match error.server_response() {
        Some(reply) => Refusal(from_driver(reply)).into(),
        None => (*error.kind).into(),
    }
}

/// Waits if the command is to be repeated, and gives its error if not. The driver gives up after two repeats, which
/// would leave an index on only some periods whenever the server is busy.
async fn outlast_overload(error: mongodb::error::Error, backoff: &mut Backoff) -> Result<()> {
    let error = keep_reply(error);
    match refusal_of(&error) {
        Some(reply) if backoff.wait(reply).await => Ok(()),
        _ => Err(error),
    }
}

fn fail_on_write_error(reply: DocBuf) -> Result<DocBuf> {
    let written = WriteReply(reply.as_doc());
    let error = written.errors().next().map(|(_, error)| error).or(written.concern_error().map(Doc::to_buf));
    match error {
        Some(error) => Err(Refusal::of_write_error(error.as_doc()).into()),
        None => Ok(reply),
    }
}

/// The server's reply behind an error of [`Upstream::run`] or another method here.
pub fn refusal_of(error: &anyhow::Error) -> Option<Doc<'_>> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.0.as_doc())
}

impl Upstream {
    /// Runs a command. A write error or a write concern error fails it too.
    pub async fn run(&self, db: &str, command: DocBuf) -> Result<DocBuf> {
        fail_on_write_error(self.attempt(db, command).await?)
    }

    /// Runs writes in one transaction, of which change streams show `events`, or one by one on a standalone
    /// server. The transaction is aborted if the last write's `n` is not as `expected`. Says whether it committed.
    pub async fn transact(
        &self,
        db: &str,
        events: Events,
        commands: Vec<DocBuf>,
        expected: Option<usize>,
    ) -> Result<bool> {
        if !self.can().await.has_transactions() {
            for command in commands {
                self.run(db, command).await?;
            }
            return Ok(true);
        }
        // Proxies know these transactions by their number, which the driver does not let one choose. So the fields are
        // written by hand, in a session that the driver uses for nothing else.
        let mut sessions = self.own_sessions.lock().await;
        let (session, number) = match &mut sessions[events as usize] {
            Some(started) => started,
            none => none.insert((
                self.one_socket.as_ref().unwrap_or(&self.client).start_session().causal_consistency(false).await?,
                events.first_number(),
            )),
        };
        *number += 1;
        let transaction = doc! { "txnNumber": *number, "autocommit": false };
        let write_all = async {
            let mut count = None;
            for (at, command) in commands.into_iter().enumerate() {
                let command = command.and(transaction.as_doc()).with("startTransaction", (at == 0).then_some(true));
                count = fail_on_write_error(self.run_in(db, command, Some(session)).await?)?.as_doc().int("n");
            }
            anyhow::Ok(expected.is_none_or(|expected| count == Some(expected as i64)))
        };
        let commits = write_all.await;
        // Elsewhere a transaction that has failed stays open, and keeps its locks.
        if commits.is_err() && self.can().await.aborts_on_write_errors() {
            return commits;
        }
        let end = if matches!(commits, Ok(true)) { "commitTransaction" } else { "abortTransaction" };
        let end = doc! { end: 1, "writeConcern": self.own_concern().await }.and(transaction.as_doc());
        let ended = self.run_in("admin", end, Some(session)).await.and_then(fail_on_write_error);
        commits.and_then(|commits| ended.map(|_| commits))
    }

    /// Runs a command, whose reply may have write errors.
    pub async fn attempt(&self, db: &str, command: DocBuf) -> Result<DocBuf> {
        self.run_in(db, without_defaults(command), None).await
    }

    pub(super) async fn run_in(
        &self,
        db: &str,
        command: DocBuf,
        mut session: Option<&mut ClientSession>,
    ) -> Result<DocBuf> {
        let db = session.as_ref().map_or_else(|| self.client.database(db), |session| session.client().database(db));
        let command = RawDocumentBuf::from_bytes(command.as_doc().bytes().to_vec())?;
        let mut backoff = Backoff::default();
        loop {
            let run = db.run_raw_command(command.clone());
            match run.optional(session.as_deref_mut(), |run, session| run.session(session)).await {
                Ok(reply) => return Ok(from_driver(&RawDocumentBuf::try_from(reply)?)),
                Err(error) => outlast_overload(error, &mut backoff).await?,
            }
        }
    }

    /// Runs a command on `member`, as it is: a read that names no read concern gets the deployment's default.
    pub async fn run_on(&self, member: &Member, db: &str, command: DocBuf) -> Result<DocBuf> {
        let db = self.client.database(db);
        let run = db.run_raw_command(RawDocumentBuf::from_bytes(command.as_doc().bytes().to_vec())?);
        let reply = run.selection_criteria(member.selected()).await.map_err(keep_reply)?;
        fail_on_write_error(from_driver(&RawDocumentBuf::try_from(reply)?))
    }

    /// Runs a command whose effect must last wherever a later change of the catalog does.
    pub async fn run_durably(&self, db: &str, command: DocBuf) -> Result<DocBuf> {
        self.run(db, command.with("writeConcern", self.own_concern().await)).await
    }

    /// Where one server takes all writes, a later write to it that lasts implies the earlier ones.
    async fn own_concern(&self) -> DocBuf {
        if self.can().await.has_one_write_history() {
            doc! { "w": 1 }
        } else {
            doc! { "w": "majority" }
        }
    }

    /// Runs a command that opens a cursor.
    pub async fn stream(&self, db: &str, command: DocBuf) -> Result<impl Stream<Item = Result<DocBuf>> + use<>> {
        let command = RawDocumentBuf::from_bytes(without_defaults(command).as_doc().bytes().to_vec())?;
        let mut backoff = Backoff::default();
        let cursor = loop {
            match self.client.database(db).run_raw_cursor_command(command.clone()).await {
                Ok(cursor) => break cursor,
                Err(error) => outlast_overload(error, &mut backoff).await?,
            }
        };
        Ok(cursor.with_type::<RawDocumentBuf>().map_ok(|row| from_driver(&row)).map_err(keep_reply))
    }

    /// By the `collStats` command, which mongos and DocumentDB also answer with one total.
    pub async fn size_of(&self, db: &str, collection: &str) -> Result<Size> {
        let stats = match self.run(db, doc! { "collStats": collection }).await {
            Err(error) if refusal_of(&error).is_some_and(|error| Code::NamespaceNotFound.is_in(error)) => doc! {},
            stats => stats?,
        };
        let figure = |name| stats.as_doc().get(name).and_then(|value| value.as_f64()).unwrap_or(0.0).max(0.0) as i64;
        Ok(Size {
            documents: figure("count"),
            data_bytes: figure("size"),
            disk_bytes: figure("storageSize") + figure("totalIndexSize"),
        })
    }

    /// All that a cursor gives, for results known to be small.
    pub async fn rows(&self, db: &str, command: DocBuf) -> Result<Vec<DocBuf>> {
        self.stream(db, command).await?.try_collect().await
    }
}
