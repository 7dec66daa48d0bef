//! Runs each operation through the proxy and on the oracle, and compares.

use bson::{Bson, Document, doc};
use mongodb::Database;

use super::compare::{Mismatch, Verdict, difference, listed, same_multiset, same_reply, same_sequence};
use super::operation::{Operation, Statement, Write};
use super::profile::{Profile, WIRE_6_0, oracle, wire_version};
use super::ranking::Ranking;
use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, Session, code};

const CAUSED_BY: &str = " :: caused by :: ";

/// Two clients, so that one can write between the other's write and its retry.
pub struct Pair {
    client: Client,
    other: Client,
}

impl Pair {
    pub async fn new(scene: &Scene, profile: Profile) -> Self {
        Self::through(&scene.app, &scene.app, scene, profile).await
    }

    /// Operations go to `app`. The writes in between and the reads of the contents go to `other`.
    pub async fn through(app: &Database, other: &Database, scene: &Scene, profile: Profile) -> Self {
        Self { client: Client::new(app, scene, profile).await, other: Client::new(other, scene, profile).await }
    }

    pub async fn check(&mut self, operation: &Operation) -> Verdict {
        match operation {
            Operation::Single(statement @ Statement::Write(_)) => {
                self.client.statement(statement).await?;
            }
            Operation::Single(read) => return self.client.statement(read).await.map(drop),
            Operation::Retried { write, meanwhile } => {
                let sent = self.client.write(write).await?;
                self.other.write(meanwhile).await?;
                self.client
                    .retry(sent)
                    .await
                    .map_err(|mismatch| Mismatch::Wrong(format!("on the retry, {mismatch}")))?;
            }
            Operation::Transaction { statements, commit } => self.client.transaction(statements, *commit).await?,
        }
        let everything = doc! { "find": EVENTS, "batchSize": 10_000 };
        let contents = self.other.proxy_rows(everything.clone()).await?;
        same_multiset("the contents", &contents, &self.other.oracle.rows(everything).await)
    }
}

/// A session on each side, kept in step.
struct Client {
    proxy: Session,
    oracle: Session,
    /// The oracle's database through the gateway, if there is one, where an `updateMany` or `deleteMany` is atomic.
    atomic_oracle: Option<Database>,
    namespace: String,
    profile: Profile,
    wire_version: i64,
}

/// A write as each side got it.
struct Sent {
    to_proxy: Document,
    to_oracle: Document,
    failed: bool,
}

impl Client {
    async fn new(app: &Database, scene: &Scene, profile: Profile) -> Self {
        let atomic_oracle = match &scene.gateway {
            Some(gateway) => Some(gateway.client().await.database(oracle(scene).name())),
            None => None,
        };
        Self {
            atomic_oracle,
            proxy: app.session().await,
            oracle: oracle(scene).session().await,
            namespace: scene.namespace(),
            wire_version: wire_version(scene).await,
            profile,
        }
    }

    /// Each statement may cost one attempt, for the move or the roll that it needs.
    async fn transaction(&mut self, statements: &[Statement], commit: bool) -> Verdict {
        for _ in 0..8 * statements.len() {
            match self.attempt(statements, commit).await {
                Err(Mismatch::Transient(_)) if self.proxy.in_transaction() => {
                    self.proxy.abort().await;
                    self.oracle.abort().await;
                }
                verdict => return verdict,
            }
        }
        self.attempt(statements, commit).await
    }

    async fn attempt(&mut self, statements: &[Statement], commit: bool) -> Verdict {
        self.proxy.begin();
        self.oracle.begin();
        for statement in statements {
            // An error aborts the transaction, which the commit must then report.
            // A mongos that has enough kills the cursors still at work, which may abort the transaction.
            let command = statement.command();
            let stops_early = command.contains_key("aggregate") && command.to_string().contains("$limit");
            if stops_early && matches!(self.profile.server, Server::Sharded) {
                continue;
            }
            if self.statement(statement).await? {
                // The open-source DocumentDB goes on after some errors. Through the proxy, any ends the transaction.
                if self.profile.is_external() {
                    self.oracle.abort().await;
                    self.proxy.commit().await;
                    return Ok(());
                }
                let (proxy, oracle) = (self.proxy.commit().await, self.oracle.commit().await);
                // A mongos commits a transaction whose only statement it has refused by itself.
                let is_void = matches!(self.profile.server, Server::Sharded) && oracle.code().is_none();
                return if is_void { Ok(()) } else { same_code(&proxy, &oracle) };
            }
        }
        if commit {
            same_reply(self.profile, &self.proxy.commit().await, &self.oracle.commit().await)
        } else {
            same_reply(self.profile, &self.proxy.abort().await, &self.oracle.abort().await)
        }
    }

    /// Returns whether the statement failed, as it did on both sides.
    async fn statement(&mut self, statement: &Statement) -> Verdict<bool> {
        let command = match statement {
            Statement::Write(write) => return Ok(self.write(write).await?.failed),
            Statement::Find(command)
            | Statement::Aggregate { command, .. }
            | Statement::Count(command)
            | Statement::Distinct(command) => command,
        };
        let proxy = self.proxy.drain(command.clone()).await;
        if self.is_documented_refusal(&proxy[proxy.len() - 1]) {
            return self.oracle_fails().await;
        }
        let oracle = self.oracle.drain(command.clone()).await;
        let (proxy_end, oracle_end) = (&proxy[proxy.len() - 1], &oracle[oracle.len() - 1]);
        if proxy_end.code().is_some() || oracle_end.code().is_some() {
            let mut ends = [proxy_end.clone(), oracle_end.clone()];
            // Whether the server meets a bad value while it still tries plans depends on what a collection holds.
            if ends.iter().any(|end| end.text("errmsg").is_some_and(|message| message.contains("multiplanner"))) {
                for end in &mut ends {
                    let cause =
                        end.text("errmsg").and_then(|message| message.rsplit(CAUSED_BY).next()).map(str::to_owned);
                    end.insert("errmsg", cause);
                }
            }
            return same_reply(self.profile, &ends[0], &ends[1]).map(|()| true);
        }
        let expected: Vec<_> = oracle.iter().flat_map(Reply::batch).collect();
        match statement {
            Statement::Find(_) => {
                let rows = self.batches(command, &proxy)?;
                if rows.len() != expected.len() {
                    return Err(Mismatch::new("the numbers of rows differ", listed(&rows), listed(&expected)));
                }
                Ranking::of(command, &mut self.oracle).await.allows(command, &rows)
            }
            Statement::Aggregate { sorted: true, .. } => same_sequence(&self.batches(command, &proxy)?, &expected),
            Statement::Aggregate { .. } => same_multiset("the results", &self.batches(command, &proxy)?, &expected),
            Statement::Distinct(_) => same_multiset("the values", proxy_end.list("values"), oracle_end.list("values")),
            _ => same_reply(self.profile, proxy_end, oracle_end),
        }
        .map(|()| false)
    }

    fn is_documented_refusal(&self, reply: &Document) -> bool {
        let message = reply.text("errmsg").or(reply.text("writeErrors.0.errmsg")).unwrap_or_default();
        matches!(self.profile.server, Server::DocumentDb(_) | Server::External)
            && reply.code() == Some(code::NOT_SUPPORTED)
            && message.contains("DocumentDB")
    }

    /// Ends the oracle's transaction, if it has one, as a refusal has ended the proxy's.
    async fn oracle_fails(&mut self) -> Verdict<bool> {
        Ok(self.oracle.run(doc! { "find": EVENTS, "filter": { "$unknown": 1 } }).await.code().is_some())
    }

    /// The rows of a cursor, whose batches must carry the logical name and keep to their size.
    fn batches(&self, command: &Document, replies: &[Document]) -> Verdict<Vec<Document>> {
        let size = command.number("batchSize").or(command.number("cursor.batchSize"));
        let mut rows = Vec::new();
        for (position, reply) in replies.iter().enumerate() {
            let batch = reply.batch();
            let size = size.filter(|&size| size > 0 || position == 0);
            if reply.text("cursor.ns") != Some(&self.namespace) || size.is_some_and(|size| batch.len() as i64 > size) {
                return Err(Mismatch::Wrong(format!("batch {position} is too long or misnamed: {reply}")));
            }
            rows.extend(batch);
        }
        Ok(rows)
    }

    async fn write(&mut self, write: &Write) -> Verdict<Sent> {
        let mut command = write.command.clone();
        if self.profile.retries_writes() && !self.proxy.in_transaction() && !write.many {
            self.oracle.next_txn_number();
            command.insert("txnNumber", self.proxy.next_txn_number());
        }
        let reply = self.proxy.run(command.clone()).await;
        let mut sent = Sent { to_proxy: command.clone(), to_oracle: command, failed: reply.code().is_some() };
        if self.is_documented_refusal(&reply) {
            return Ok(Sent { failed: self.oracle_fails().await?, ..sent });
        }
        let may_refuse = write.changes_key && !self.profile.has_transactions();
        if may_refuse && reply.code().is_some_and(|code| code != code::DUPLICATE_KEY) {
            // That it changed nothing shows when the contents are compared.
            return Ok(sent);
        }
        if write.picks && !sent.failed {
            self.pin_to_the_pick(&mut sent.to_oracle).await?;
        }
        self.settle(&reply, sent.to_oracle.clone()).await?;
        Ok(sent)
    }

    async fn retry(&mut self, sent: Sent) -> Verdict {
        let reply = self.proxy.run(sent.to_proxy).await;
        self.settle(&reply, sent.to_oracle).await
    }

    /// Runs a write on the oracle, compares the replies, and deletes what has expired.
    async fn settle(&mut self, reply: &Document, command: Document) -> Verdict {
        let is_alone = !self.oracle.in_transaction() && !command.contains_key("txnNumber");
        let (mut reply, mut expected) = match self.atomic_oracle.as_ref().filter(|_| is_alone) {
            Some(atomic) => (reply.clone(), atomic.reply(command).await),
            None => (reply.clone(), self.oracle.run(command).await),
        };
        // A mongos counts those shards of a failed transaction that happened to answer first, and the
        // open-source DocumentDB goes on with an unordered batch there.
        if matches!(self.profile.server, Server::Sharded | Server::External)
            && self.oracle.in_transaction()
            && expected.code().is_some()
        {
            // It also gives the duplicate key of a `findAndModify` the code of a write conflict there.
            let code = |reply: &Document| match reply.text("errmsg") {
                Some(message) if message.starts_with("Duplicate key violation") => Some(code::DUPLICATE_KEY),
                _ => reply.code(),
            };
            [reply, expected] =
                [reply, expected].map(|reply| doc! { "code": code(&reply), "errorLabels": reply.list("errorLabels") });
        }
        // A mongos lists upserts shard by shard.
        for reply in [&mut reply, &mut expected].into_iter().filter(|_| matches!(self.profile.server, Server::Sharded))
        {
            if let Ok(upserted) = reply.get_array_mut("upserted") {
                upserted.sort_by_key(|entry| entry.as_document().and_then(|entry| entry.number("index")));
            }
        }
        // MongoDB 5.0 does not explain the duplicate key of a `$merge`, as later versions and the proxy do.
        if let Some(Bson::String(message)) = reply.get_mut("errmsg").filter(|_| self.wire_version < WIRE_6_0) {
            let is_explanation = |part: &str| {
                part.starts_with("$merge") && !expected.text("errmsg").is_some_and(|own| own.contains(part))
            };
            let parts: Vec<_> = message.split(CAUSED_BY).filter(|part| !is_explanation(part)).collect();
            *message = parts.join(CAUSED_BY);
        }
        same_reply(self.profile, &reply, &expected)?;
        if reply.code().is_none() || !self.oracle.in_transaction() {
            let expired = doc! { "q": self.profile.expired_documents(), "limit": 0 };
            self.oracle.run(doc! { "delete": EVENTS, "deletes": [expired] }).await.succeeded();
        }
        Ok(())
    }

    /// Finds which allowed match the proxy has changed, and narrows the write to that one.
    async fn pin_to_the_pick(&mut self, command: &mut Document) -> Verdict {
        let (statement, filter_field) = only_statement(command);
        let filter = statement.get(filter_field).cloned().expect("a filter");
        let mut query = statement.clone();
        query.insert("filter", filter.clone());
        let allowed = Ranking::of(&query, &mut self.oracle).await.best();
        if allowed.is_empty() {
            return Ok(());
        }
        let after = self.proxy_rows(doc! { "find": EVENTS, "batchSize": 10_000 }).await?;
        let [pick] = &difference(&allowed, &after)[..] else {
            return Err(Mismatch::new(
                "not exactly one allowed match changed",
                listed(&difference(&allowed, &after)),
                listed(&allowed),
            ));
        };
        statement.insert(filter_field, doc! { "$and": [filter, { "_id": pick.get("_id") }] });
        Ok(())
    }

    async fn proxy_rows(&mut self, find: Document) -> Verdict<Vec<Document>> {
        let replies = self.proxy.drain(find.clone()).await;
        match replies.iter().find(|reply| reply.code().is_some()) {
            Some(reply) if reply.is_transient() => Err(Mismatch::Transient(reply.clone())),
            Some(reply) => Err(Mismatch::Wrong(format!("reading the contents failed: {reply}"))),
            None => self.batches(&find, &replies),
        }
    }
}

/// For errors whose messages tell the history of a session, which is not the same on both sides.
fn same_code(proxy: &Document, oracle: &Document) -> Verdict {
    if (proxy.code(), proxy.list("errorLabels")) == (oracle.code(), oracle.list("errorLabels")) {
        return Ok(());
    }
    Err(Mismatch::new("the commits after a failed statement differ", proxy, oracle))
}

/// The statement of a write that has one, and the name of its filter.
fn only_statement(command: &mut Document) -> (&mut Document, &'static str) {
    let Some(field) = ["updates", "deletes"].into_iter().find(|&field| command.contains_key(field)) else {
        return (command, "query");
    };
    let first = command.get_array_mut(field).ok().and_then(|statements| statements.first_mut());
    (first.and_then(Bson::as_document_mut).expect("a statement"), "q")
}
