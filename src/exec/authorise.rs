//! Having the database authorise a user, before a request causes work under the proxy's own rights.

use super::{Call, Result};
use crate::{
    array, doc,
    upstream::{Fault, refused_document},
    value::{DocBuf, filter::no_match},
    wire::{Code, Refusal},
};

/// A command on this collection needs rights on the whole database, and waits for no collection's lock.
pub(super) const NO_SUCH_COLLECTION: &str = "no such collection (mongoroll)";

fn no_update(collection: &str) -> DocBuf {
    doc! { "update": collection, "updates": array![doc! { "q": no_match(), "u": doc! {} }] }
}

impl Call<'_> {
    /// Has the database confirm that the user may run `harmless`, a command of the request's kind that changes
    /// nothing. `expected` are the errors that it gives to a user who may. It gets no field of the client's, which
    /// could make it fail before it is authorised.
    pub async fn authorise(&mut self, harmless: DocBuf, expected: &[i64]) -> Result<()> {
        if self.proxy.catalog.upstream.is_anonymous {
            return Ok(());
        }
        let (request, is_checked) = (self.request(), self.exchange.can().authorises_every_command());
        let Some(collection) = request.target.as_str().filter(|_| !is_checked && !harmless.as_doc().has("find")) else {
            return self.ask(harmless, expected).await;
        };
        // Such an engine does check the making of a collection, and an update of one that exists. A user who may write
        // may do anything there.
        let updates = request.message.documents("updates").unwrap_or_default();
        if request.name == "insert" || updates.iter().chain([&request.body()]).any(|statement| statement.flag("upsert"))
        {
            self.ask(doc! { "insert": collection, "documents": array![refused_document()] }, &[]).await?;
        }
        self.ask(no_update(collection), &[]).await
    }

    async fn ask(&mut self, harmless: DocBuf, expected: &[i64]) -> Result<()> {
        let command = self.exchange.can().without_replication_wait(harmless).with("$db", self.exchange.db());
        let command = command.with("maxTimeMS", self.exchange.time_left()?.map(|left| left.as_millis() as i64 + 1));
        let on_secondary = self.exchange.link.member.is_secondary.then(|| doc! { "mode": "secondaryPreferred" });
        let reply = self.exchange.run_apart(command.with("$readPreference", on_secondary), None).await?;
        let (error, code) = (Refusal(reply.body().to_buf()), reply.body().int("code"));
        if Code::Unauthorized.is_in(reply.body()) {
            // The server's message would quote a command that the client never sent.
            let message =
                format!("not authorized on {} to execute command {}", self.exchange.db(), self.request().name);
            return Err(Code::Unauthorized.refuse(message).into());
        }
        let knows_codes = self.exchange.can().has_exact_errors() || expected.is_empty();
        let is_expected = |code| if knows_codes { expected.contains(&code) } else { !error.is_retryable() };
        if reply.is_ok() || code.is_some_and(is_expected) { Ok(()) } else { Err(error.into()) }
    }

    /// Has the database confirm that the user may make the request's kind of write.
    pub async fn authorise_write(&mut self) -> Result<()> {
        self.authorise(self.harmless_write(), &[]).await
    }

    /// The same for a request that may have a transaction open. A change of the collection's definition may be waiting
    /// for that, and a command on the collection would queue behind the change.
    pub async fn authorise_write_without_locks(&mut self) -> Result<()> {
        let harmless = self.harmless_write();
        let name = harmless.as_doc().first().map(|(name, _)| name).unwrap_or_default();
        match self.authorise(harmless.as_doc().set(name, NO_SUCH_COLLECTION), &[]).await {
            // The user's rights may be on single collections.
            Err(Fault::Refused(_)) => self.authorise_write().await,
            outcome => outcome,
        }
    }

    /// A write of the request's kind that changes nothing.
    pub(super) fn harmless_write(&self) -> DocBuf {
        let (namespace, request) = (self.namespace(), self.request());
        // The user of a `bulkWrite` can have other rights on each of its collections.
        let [ops, targets] = ["ops", "nsInfo"].map(|list| request.message.documents(list).unwrap_or_default());
        let is_here = |at: i64| targets.get(at as usize).and_then(|info| info.str("ns")) == Some(namespace.as_str());
        let bulk_has = |kind| ops.iter().any(|op| op.int(kind).is_some_and(is_here));
        match (request.name == "insert" || bulk_has("insert")) && self.exchange.can().has_exact_errors() {
            true => doc! { "insert": namespace.collection(), "documents": array![refused_document()] },
            // A user who may delete need not be allowed to update.
            false if request.name == "delete" || request.body().flag("remove") || bulk_has("delete") => {
                doc! { "delete": namespace.collection(), "deletes": array![doc! { "q": no_match(), "limit": 0 }] }
            }
            false => no_update(namespace.collection()),
        }
    }
}
