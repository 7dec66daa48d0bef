//! Transactions that the proxy starts or ends on a client's socket, and so under that client's rights.

use std::io;

use super::{Exchange, request::API_FIELDS};
use crate::{
    doc,
    value::{Doc, DocBuf},
    wire::{Attached, Reply, was_not_run},
};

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

    /// Starts a transaction of the proxy's own with `command`. Gives the fields that continue it.
    pub async fn begin_own(&mut self, command: DocBuf) -> io::Result<(DocBuf, Reply)> {
        let session = self.link.next_own_transaction();
        let reply = self.continue_own(session.as_doc(), command.with("startTransaction", true), None).await?;
        Ok((session, reply))
    }

    pub async fn continue_own(&mut self, session: Doc<'_>, command: DocBuf, docs: Attached<'_>) -> io::Result<Reply> {
        self.run_apart(self.can().adapt(command).and(session).with("$db", self.db()), docs).await
    }

    /// Runs `how`, a commit or an abort. The client's own write follows it in the oplog, and waits for both.
    pub async fn end_own(&mut self, session: Doc<'_>, how: &str) -> io::Result<Reply> {
        self.run_apart(doc! { how: 1, "writeConcern": doc! { "w": 1 }, "$db": "admin" }.and(session), None).await
    }
}
