//! Finishing the wait for a write concern that takes long.
//!
//! A write holds its pin until the server answers, and a pin holds back rolls and announcements. So the write itself waits
//! only [`CONCERN_WAIT`] for its concern, and the rest of the wait follows here, with no pin held.

use std::io;

use super::Call;
use crate::{
    upstream::{CONCERN_WAIT, Fault, Role},
    value::{Doc, DocBuf},
    wire::{Refusal, is_concern_timeout},
};

impl Call<'_> {
    /// `reply`, with the `writeConcernError` that the client's own `wtimeout` gives, if there still is one.
    pub async fn finish_concern(&mut self, reply: DocBuf) -> io::Result<DocBuf> {
        self.take_pin();
        let own = self.request().write_concern.and_then(|concern| concern.as_doc()).unwrap_or(Doc::EMPTY);
        let limit = own.int("wtimeout").unwrap_or(0);
        let mut error = reply.as_doc().doc("writeConcernError").map(Doc::to_buf);
        let quoted = |error: Doc| error.doc("errInfo")?.doc("writeConcern")?.int("wtimeout");
        let is_cut_short =
            |error: Doc| is_concern_timeout(error) && quoted(error) == Some(CONCERN_WAIT.as_millis() as i64);
        if error.as_ref().is_some_and(|error| is_cut_short(error.as_doc())) {
            let left = if limit > 0 { limit - CONCERN_WAIT.as_millis() as i64 } else { 0 };
            let nothing = self.harmless_write().with("writeConcern", own.set("wtimeout", left));
            error = match self.exchange.send(Role::NoSession, nothing, None).await {
                Ok(waited) if waited.is_ok() => waited.body().doc("writeConcernError").map(Doc::to_buf),
                // The write has been made, so only its concern can fail.
                Ok(failed) => Some(failed.body().only(&["code", "codeName", "errmsg"])),
                Err(Fault::Refused(Refusal(failed))) => Some(failed.as_doc().without(&["ok"])),
                Err(fault) => return Err(io::Error::other(fault)),
            };
        }
        // The second write is not retryable, so the server has not labelled its error, such as that of a step-down.
        let lacks_label = self.request().is_retryable_write() && !reply.as_doc().has("errorLabels");
        let labelled = error.clone().filter(|_| lacks_label).map(|error| Refusal(error).of_retryable_write());
        let labels = labelled.map_or_else(DocBuf::new, |labelled| labelled.0.as_doc().only(&["errorLabels"]));
        Ok(reply.as_doc().set("writeConcernError", error.map(|error| quoting(error, limit))).and(labels.as_doc()))
    }
}

/// A `writeConcernError` that quotes this `wtimeout`, and not the one that the server was given.
fn quoting(error: DocBuf, wtimeout: i64) -> DocBuf {
    let info = error.as_doc().doc("errInfo").unwrap_or(Doc::EMPTY);
    let Some(concern) = info.doc("writeConcern") else { return error };
    let concern = match i32::try_from(wtimeout) {
        Ok(wtimeout) => concern.set("wtimeout", wtimeout),
        Err(_) => concern.set("wtimeout", wtimeout),
    };
    error.as_doc().set("errInfo", info.set("writeConcern", concern))
}
