//! An `updateMany` or `deleteMany` changes all its documents or none. For that, `mongod` runs it in a transaction.

use std::io;

use mongoroll::value::{ArrayBuf, Doc, DocBuf};
use mongoroll::{array, doc};

use super::commands::Command;
use super::connection::Connection;
use super::frame::Message;

const WRITE_CONFLICT: i64 = 112;

fn is_of_many(statement: Doc) -> bool {
    statement.flag("multi") || statement.int("limit") == Some(0)
}

/// The list of the command's statements, if one of them needs a transaction that the command does not have.
pub fn list_of(command: Command) -> Option<&'static str> {
    let list = ["updates", "deletes"].into_iter().find(|list| command.body.has(list))?;
    (!command.body.has("txnNumber") && command.body.array(list).docs().any(is_of_many)).then_some(list)
}

impl Connection {
    /// Runs the statements one by one, and sums their replies up.
    pub async fn run_atomically(&mut self, command: Doc<'_>, list: &str) -> io::Result<DocBuf> {
        let (mut counts, mut lists, mut last) = ([0; 2], [ArrayBuf::default(), ArrayBuf::default()], DocBuf::new());
        for (at, statement) in command.array(list).docs().enumerate() {
            let alone = command.set(list, array![statement]);
            last = match is_of_many(statement) {
                true => self.run_in_transaction(alone.as_doc()).await?,
                false => self.run(&Message::new(alone)).await?,
            };
            let reply = last.as_doc();
            if !reply.flag("ok") {
                return Ok(last);
            }
            for (sum, field) in counts.iter_mut().zip(["n", "nModified"]) {
                *sum += reply.int(field).unwrap_or(0) as i32;
            }
            for (all, field) in lists.iter_mut().zip(["upserted", "writeErrors"]) {
                all.extend(reply.array(field).docs().map(|entry| entry.set("index", at as i32)));
            }
            if reply.has("writeErrors") && command.get("ordered").is_none_or(|ordered| ordered.is_truthy()) {
                break;
            }
        }
        let [upserted, errors] = lists.map(|all| (!all.is_empty()).then_some(all));
        let modified = (list == "updates").then_some(counts[1]);
        let sums = doc! { "n": counts[0], "nModified": modified, "upserted": upserted, "writeErrors": errors };
        Ok(sums.and(last.as_doc().only(&["ok", "operationTime"]).as_doc()))
    }

    async fn run_in_transaction(&mut self, command: Doc<'_>) -> io::Result<DocBuf> {
        loop {
            let session = doc! { "lsid": doc! { "id": bson::Uuid::new() }, "txnNumber": 1_i64, "autocommit": false };
            let first = command.without(&["lsid", "writeConcern"]).and(session.as_doc()).with("startTransaction", true);
            let reply = self.run(&Message::new(first)).await?;
            let commit = doc! { "commitTransaction": 1, "writeConcern": doc! { "w": 1 }, "$db": "admin" };
            let committed = self.run(&Message::new(commit.and(session.as_doc()))).await?;
            let (fields, is_done) = (reply.as_doc(), committed.as_doc().flag("ok"));
            let has_failed = !fields.flag("ok") || fields.has("writeErrors");
            if is_done || (has_failed && !fields.has("errorLabels") && fields.int("code") != Some(WRITE_CONFLICT)) {
                return Ok(reply);
            }
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    }
}
