//! What an instance has only so many of: cursors, transactions and index builds.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use mongoroll::value::Doc;

use super::commands::Command;
use super::refusal::{Objection, Verdict, require};
use super::tables::limit;

/// The bytes of a session's UUID; empty outside a session.
type Session = Vec<u8>;

fn session(lsid: Doc) -> Session {
    lsid.get("id").map(|id| id.bytes.to_vec()).unwrap_or_default()
}

fn session_of(command: Command) -> Session {
    command.body.doc("lsid").map(session).unwrap_or_default()
}

struct Transaction {
    began: Instant,
    written: usize,
}

#[derive(Default)]
pub struct Quotas {
    cursors: HashMap<i64, Session>,
    transactions: HashMap<Session, Transaction>,
    /// The namespaces on which an index is being built.
    builds: HashSet<String>,
}

impl Quotas {
    pub fn open_cursors(&self) -> usize {
        self.cursors.len()
    }

    /// Takes what a command of `size` bytes needs. [`Self::settle`] must follow if it is admitted.
    pub fn admit(&mut self, command: Command, size: usize) -> Verdict {
        if command.in_transaction() {
            self.admit_to_transaction(command, size)?;
        }
        match command.name {
            // Assumed: a query needs a free cursor even if one batch will hold its result.
            "find" | "aggregate" if self.cursors.len() >= limit::CURSORS => Err(Objection::TooManyCursors),
            "createIndexes" | "dropIndexes" if self.builds.contains(&command.namespace()) => Err(Objection::IndexBuild),
            "createIndexes" => {
                self.builds.insert(command.namespace());
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn admit_to_transaction(&mut self, command: Command, size: usize) -> Verdict {
        let session = session_of(command);
        if command.body.flag("startTransaction") {
            self.transactions.retain(|other, open| *other != session && open.began.elapsed() < limit::TRANSACTION_TIME);
            require(self.transactions.len() < limit::TRANSACTIONS, "this many open transactions")?;
            self.transactions.insert(session.clone(), Transaction { began: Instant::now(), written: 0 });
        }
        // The size of the writes as they were sent stands for that of the transaction's log.
        let is_write = matches!(command.name, "insert" | "update" | "delete" | "findAndModify");
        self.transactions.get_mut(&session).filter(|_| is_write).map_or(Ok(()), |open| {
            open.written += size;
            require(open.written < limit::TRANSACTION_BYTES, "a transaction of this size")
        })
    }

    pub fn end_transaction(&mut self, command: Command) {
        self.transactions.remove(&session_of(command));
    }

    /// Takes in the reply, which is empty if there was none.
    pub fn settle(&mut self, command: Command, reply: Doc) {
        let cursor = reply.doc("cursor").and_then(|cursor| cursor.int("id")).filter(|&id| id != 0);
        let has_failed = !reply.flag("ok") || reply.has("writeErrors");
        match (command.name, cursor) {
            ("getMore", None) => self.close(command.target.as_int()),
            ("killCursors", _) => {
                let gone = reply.array("cursorsKilled").values().chain(reply.array("cursorsNotFound").values());
                self.close(gone.filter_map(|id| id.as_int()));
            }
            ("createIndexes", _) => {
                self.builds.remove(&command.namespace());
            }
            ("commitTransaction" | "abortTransaction", _) => self.end_transaction(command),
            ("endSessions" | "killSessions", _) => {
                for ended in command.body.array(command.name).docs().map(session) {
                    self.cursors.retain(|_, owner| *owner != ended);
                    self.transactions.remove(&ended);
                }
            }
            _ if command.in_transaction() && has_failed => self.end_transaction(command),
            (_, Some(id)) if !command.in_transaction() => {
                self.cursors.insert(id, session_of(command));
            }
            _ => {}
        }
    }

    fn close(&mut self, cursors: impl IntoIterator<Item = i64>) {
        for id in cursors {
            self.cursors.remove(&id);
        }
    }
}
