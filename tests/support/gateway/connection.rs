//! One client's connection, and the socket to `mongod` on which its login is relayed.

use std::io;
use std::sync::Arc;

use mongodb::Client;
use mongoroll::doc;
use mongoroll::value::{Doc, DocBuf};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::commands::{self, Command};
use super::frame::Message;
use super::refusal::{Objection, Verdict, require};
use super::tables::WITHHELD_FROM_HELLO;
use super::{Instance, replies};

/// Ends when either side hangs up or sends what is not a message.
pub async fn serve(mut client: TcpStream, instance: Arc<Instance>, direct: Client) -> io::Result<()> {
    let backend = TcpStream::connect(&instance.backend).await?;
    client.set_nodelay(true)?;
    backend.set_nodelay(true)?;
    let mut connection = Connection { instance, direct, backend };
    loop {
        let mut request = Message::read(&mut client).await?;
        let reply = connection.answer(&mut request).await?;
        if request.expects_reply {
            client.write_all(&request.encode_reply(reply.as_doc())).await?;
        }
    }
}

struct Connection {
    instance: Arc<Instance>,
    /// For what the gateway must know whatever the client's rights.
    direct: Client,
    backend: TcpStream,
}

impl Connection {
    async fn answer(&mut self, request: &mut Message) -> io::Result<DocBuf> {
        let whole = request.command();
        let command = Command::new(whole.as_doc());
        if let Err(objection) = self.admit(command, request.size()).await {
            return self.refuse(command, objection).await;
        }
        if let Some(body) = self.translate(command) {
            request.body = body;
        }
        let reply = self.run(request).await;
        self.instance.quotas.lock().settle(command, reply.as_ref().map_or(Doc::EMPTY, DocBuf::as_doc));
        let reply = self.instance.switches.lock().settle(command, reply?);
        Ok(replies::reshape(&self.instance, command, reply.as_doc()))
    }

    async fn admit(&self, command: Command<'_>, size: usize) -> Verdict {
        commands::check(self.instance.version, command)?;
        if let Some(collection) = command.collection().filter(|_| command.in_transaction()) {
            let database = self.direct.database(command.database);
            let found = database.list_collection_names().filter(bson::doc! { "name": collection }).await;
            // If `mongod` cannot say, the command itself will find out why.
            require(!found.is_ok_and(|names| names.is_empty()), "non-existent collection in transaction")?;
        }
        self.instance.switches.lock().admit(command)?;
        self.instance.quotas.lock().admit(command, size)
    }

    /// Assumed: a refusal ends the transaction, as any error does in MongoDB.
    async fn refuse(&mut self, command: Command<'_>, objection: Objection) -> io::Result<DocBuf> {
        let refusal = objection.to(command.body);
        let reply = refusal.reply();
        self.instance.refusals.lock().push(refusal);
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
            _ => self.instance.switches.lock().translate(command),
        }
    }

    async fn run(&mut self, request: &Message) -> io::Result<DocBuf> {
        self.backend.write_all(&request.encode()).await?;
        Ok(if request.expects_reply { Message::read(&mut self.backend).await?.body } else { DocBuf::new() })
    }
}
