//! The reply to a request that has failed, worded and labelled so that its driver does the right thing next.

use std::io;

use super::Call;
use crate::{
    doc,
    upstream::Fault,
    value::{Doc, DocBuf, filter::no_match},
    wire::{Code, Refusal, was_not_run},
};

/// The proxy's own errors, which show that a collection rolls. Only a user who may read it is to learn that.
const REVEALING: [Code; 5] = [
    Code::CommandNotSupported,
    Code::InvalidBSON,
    Code::OptionNotSupportedOnView,
    Code::OperationNotSupportedInTransaction,
    Code::SnapshotTooOld,
];

impl Call<'_> {
    /// An error document with the logical name in place of each period's.
    pub fn logical(&self, error: Doc) -> DocBuf {
        let Some(message) = error.str("errmsg") else { return error.to_buf() };
        let snapshot = self.proxy.catalog.snapshot();
        let layouts = snapshot.in_db(self.exchange.db());
        let named = layouts.filter(|layout| !layout.aliases.is_empty() || message.contains(&layout.prefix));
        error.set("errmsg", named.fold(message.to_owned(), |message, layout| layout.logical(&message)))
    }

    /// The error that the client gets for `refusal`. Ends the client's transaction where the server would have.
    pub async fn fail(&mut self, mut refusal: Refusal) -> io::Result<DocBuf> {
        let request = self.request();
        if was_not_run(refusal.0.as_doc()) {
            // The driver will repeat the request, and the server applies a retryable write only once.
            if !self.exchange.replies.has_effect || request.is_retryable_write() {
                return Ok(self.logical(refusal.0.as_doc()));
            }
            refusal = interrupted(&refusal, request.in_transaction());
        }
        if !self.exchange.replies.is_ok() && REVEALING.iter().any(|code| code.is_in(refusal.0.as_doc())) {
            let read = doc! { "find": request.target.as_str().unwrap_or("mongoroll"), "filter": no_match() };
            match self.authorise(read, &[]).await {
                Err(Fault::Refused(denial)) if Code::Unauthorized.is_in(denial.0.as_doc()) => refusal = denial,
                Err(Fault::Io(error)) => return Err(error),
                _ => {}
            }
        }
        if request.is_retryable_write() && !self.exchange.write_failed {
            refusal = refusal.of_retryable_write();
        } else if request.in_transaction() && Code::HostUnreachable.is_in(refusal.0.as_doc()) {
            refusal = refusal.transient();
        }
        // The server has ended the transaction already if the error is its own.
        if !refusal.0.as_doc().has("operationTime") {
            self.exchange.abort_transaction().await?;
        }
        Ok(self.logical(refusal.0.as_doc()))
    }
}

/// What the client is told in place of `refusal`, which promises that nothing was done, when something was.
fn interrupted(refusal: &Refusal, in_transaction: bool) -> Refusal {
    let cause = format!("the database ran part of this command and then refused the rest ({refusal})");
    match in_transaction {
        true => Code::Interrupted.refuse(format!("{cause}; retry the transaction")).transient(),
        false => Code::Interrupted.refuse(format!("{cause}; check what has been done before you run it again")),
    }
}
