//! One client's connection, and the socket to `mongod` on which its login is relayed.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use mongodb::Client;
use mongoroll::doc;
use mongoroll::value::{Doc, DocBuf};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::commands::{self, Command};
use super::frame::Message;
use super::pipelines::only_negates;
use super::refusal::{Objection, Verdict, require};
use super::roles::Rights;
use super::tables::WITHHELD_FROM_HELLO;
use super::time_limits::opens_limited_cursor;
use super::{Instance, Version, atomic, replies};

/// Ends when either side hangs up or sends what is not a message.
pub async fn serve(mut client: TcpStream, instance: Arc<Instance>, direct: Client) -> io::Result<()> {
    let backend = TcpStream::connect(&instance.backend).await?;
    client.set_nodelay(true)?;
    backend.set_nodelay(true)?;
    let mut connection = Connection { instance, direct, backend, rights: None };
    loop {
        let mut request = Message::read(&mut client).await?;
        let reply = connection.answer(&mut request).await?;
        if request.expects_reply {
            client.write_all(&request.encode_reply(reply.as_doc())).await?;
        }
    }
}

pub struct Connection {
    instance: Arc<Instance>,
    /// For what the gateway must know whatever the client's rights.
    direct: Client,
    backend: TcpStream,
    rights: Option<Rights>,
}

impl Connection {
    async fn answer(&mut self, request: &mut Message) -> io::Result<DocBuf> {
        let whole = request.command();
        let command = Command::new(whole.as_doc());
        if let Err(objection) = self.admit(command, request.size()).await {
            return self.refuse(command, objection).await;
        }
        let (cluster, started) = (self.instance.cluster.clone(), Instant::now());
        let reply = self.execute(command, request).await;
        self.instance.quotas.lock().settle(command, reply.as_ref().map_or(Doc::EMPTY, DocBuf::as_doc));
        let reply = cluster.switches.lock().settle(command, reply?);
        let mut reply = cluster.time_limits.lock().settle(command, reply, started.elapsed());
        if matches!(command.name, "saslContinue" | "logout") {
            let status = self.run(&Message::new(doc! { "connectionStatus": 1, "$db": "admin" })).await?;
            self.rights = Rights::of(status.as_doc());
        } else if let Some(rights) = self.rights.as_ref().filter(|_| command.body.flag("showPrivileges")) {
            reply = if command.name == "connectionStatus" { rights.shown_in(reply.as_doc()) } else { reply };
        }
        Ok(replies::reshape(&self.instance, command, reply.as_doc()))
    }

    async fn execute(&mut self, command: Command<'_>, request: &mut Message) -> io::Result<DocBuf> {
        let cluster = self.instance.cluster.clone();
        let behaviour = *cluster.behaviour.lock();
        if let Some(list) = atomic::list_of(command) {
            return self.run_atomically(command.body, list).await;
        }
        if matches!(command.name, "find" | "getMore") && command.body.has("comment") {
            tokio::time::sleep(behaviour.read_time).await;
        }
        if let Some(body) = self.translate(command) {
            request.body = body;
        }
        if opens_limited_cursor(command) {
            request.body = request.body.as_doc().without(&["maxTimeMS"]);
        }
        if !behaviour.records_misses || !command.body.has("txnNumber") || command.in_transaction() {
            return self.run(request).await;
        }
        let write = command.body.only(&["lsid", "txnNumber"]).as_doc().bytes().to_vec();
        if let Some(miss) = cluster.misses.lock().get(&write) {
            return Ok(miss.clone());
        }
        let reply = self.run(request).await?;
        cluster.misses.lock().extend((reply.as_doc().int("n") == Some(0)).then(|| (write, reply.clone())));
        Ok(reply)
    }

    async fn admit(&self, command: Command<'_>, size: usize) -> Verdict {
        commands::check(self.instance.cluster.version, command)?;
        self.rights.as_ref().map_or(Ok(()), |rights| rights.check(command))?;
        if let Some(collection) = command.collection().filter(|_| command.in_transaction()) {
            let database = self.direct.database(command.database);
            let found = database.list_collection_names().filter(bson::doc! { "name": collection }).await;
            // If `mongod` cannot say, the command itself will find out why.
            require(!found.is_ok_and(|names| names.is_empty()), "non-existent collection in transaction")?;
        }
        self.instance.cluster.switches.lock().admit(command)?;
        self.instance.quotas.lock().admit(command, size)
    }

    /// Assumed: a refusal ends the transaction, as any error does in MongoDB.
    async fn refuse(&mut self, command: Command<'_>, objection: Objection) -> io::Result<DocBuf> {
        let is_answer = matches!(objection, Objection::StreamsOff);
        let refusal = objection.to(command.body);
        let reply = refusal.reply();
        self.instance.cluster.refusals.lock().extend((!is_answer).then_some(refusal));
        if command.in_transaction() {
            self.instance.quotas.lock().end_transaction(command);
            let transaction = command.body.only(&["lsid", "txnNumber", "autocommit"]);
            self.run(&Message::new(doc! { "abortTransaction": 1, "$db": "admin" }.and(transaction.as_doc()))).await?;
        }
        Ok(reply)
    }

    /// What `mongod` runs in place of the command, if that differs.
    fn translate(&self, command: Command) -> Option<DocBuf> {
        match command.name {
            _ if command.is_hello() => Some(command.body.without(WITHHELD_FROM_HELLO)),
            "getEngineVersion" => Some(doc! { "ping": 1, "$db": command.database }),
            // Assumed: what `listCollections` gives can be given back.
            "create" => Some(command.body.without(&["autoIndexId", "capped"])),
            "find" if self.needs_scan(command.body) => Some(command.body.set("hint", doc! { "$natural": 1 })),
            _ => self.instance.cluster.switches.lock().translate(command),
        }
    }

    /// Whether the first query planner, which is 5.0's unless another is chosen, would read the whole collection.
    fn needs_scan(&self, find: Doc) -> bool {
        let is_free = !["hint", "sort", "min", "max"].iter().any(|option| find.has(option));
        self.instance.cluster.version == Version::V5_0 && is_free && find.doc("filter").is_some_and(only_negates)
    }

    pub async fn run(&mut self, request: &Message) -> io::Result<DocBuf> {
        self.backend.write_all(&request.encode()).await?;
        Ok(if request.expects_reply { Message::read(&mut self.backend).await?.body } else { DocBuf::new() })
    }
}
