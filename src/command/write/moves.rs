//! Transactions of the proxy's own, under the client's rights: a move, a rehearsal, and the removal
//! of expired holders. Change streams know them by their session, and leave them out.

use super::{
    Attempt, Stall, Stop,
    statement::{Form, Statement},
    writer::{Writer, for_statement},
};
use crate::{
    catalog::Level,
    doc,
    exec::UNSUPPORTED,
    model::{OLD_VERSION, Period},
    plan::Removal,
    value::{Doc, DocBuf, filter::by_id},
    wire::{Code, Refusal, Reply},
};

/// What a command failed with, as a whole or in its one statement.
pub fn error_of(reply: &Reply) -> Option<Doc<'_>> {
    if reply.is_ok() { reply.body().array("writeErrors").docs().next() } else { Some(reply.body()) }
}

impl Writer<'_, '_> {
    pub fn has_transactions(&self) -> bool {
        self.call.exchange.can().has_transactions()
    }

    /// Lets a reply in an own transaction pass, or ends the transaction and says why.
    async fn check(&mut self, session: Doc<'_>, period: &Period, reply: Reply) -> Attempt<Reply> {
        let Some(error) = error_of(&reply) else { return Ok(reply) };
        self.call.exchange.end_own(session, "abortTransaction").await?;
        let refusal = Refusal(doc! { "ok": 0.0 }.and(error.without(&["ok", "index", "errorLabels"]).as_doc()));
        Err(match error {
            _ if self.met_fence(period, error) => self.blocked(Some(period)),
            // Another proxy took this one for dead, and ended its transaction.
            _ if Code::Interrupted.is_in(error) && !self.call.proxy.catalog.covers(&self.scope.pin) => {
                Stall::Again.into()
            }
            _ if error.has("errorLabels") && !refusal.is_retryable() => Stall::Contended.into(),
            _ => for_statement(refusal.into()),
        })
    }

    async fn begin(&mut self, period: &Period, command: DocBuf) -> Attempt<(DocBuf, Reply)> {
        self.admit(period, false)?;
        let (session, reply) = self.call.exchange.begin_own(command).await?;
        let reply = self.check(session.as_doc(), period, reply).await?;
        Ok((session, reply))
    }

    async fn commit(&mut self, session: Doc<'_>, period: &Period) -> Attempt<()> {
        // Nobody waits for a proxy without a lease, so a hold may have settled since it looked.
        let catalog = &self.call.proxy.catalog;
        if catalog.has_lapsed(&self.scope.pin)
            || (!catalog.covers(&self.scope.pin)
                && self.call.latest(self.scope).await?.version != self.scope.current.version)
        {
            self.call.exchange.end_own(session, "abortTransaction").await?;
            return Err(Stall::Again.into());
        }
        let reply = self.call.exchange.end_own(session, "commitTransaction").await?;
        self.check(session, period, reply).await.map(drop)
    }

    /// Stalls until every reader allows for moves and no `updateMany` holds them.
    pub fn await_moves(&self) -> Attempt<()> {
        let layout = &self.scope.current;
        if !layout
            .moves_since
            .is_some_and(|since| self.call.proxy.catalog.is_settled(&layout.namespace, since, Level::Write))
        {
            return Err(Stall::AllowMoves.into());
        }
        if layout.move_holds.is_empty() { Ok(()) } else { Err(self.blocked(None)) }
    }

    /// Moves a document, unchanged, from a closed period to the open one.
    pub async fn move_to_open(&mut self, from: &Period, doc: Doc<'_>, bypass: bool) -> Attempt<()> {
        let (routing, open) = (self.routing(), self.routing().layout.open());
        self.admit(open, bypass)?;
        let filter =
            routing.layout.template.shard_of(doc).as_doc().without(&["_id"]).and(by_id(doc.get("_id")).as_doc());
        let take = doc! { "findAndModify": &from.name, "query": routing.live(from, filter.as_doc()) };
        let take = match routing.layout.rule.lineage {
            true => take
                .with("update", doc! { "$set": doc! { OLD_VERSION: true } })
                .with("bypassDocumentValidation", bypass.then_some(true)),
            false => take.with("remove", true),
        };
        let (session, taken) = self.begin(from, take).await?;
        let session = session.as_doc();
        let Some(doc) = taken.body().doc("value") else {
            self.call.exchange.end_own(session, "abortTransaction").await?;
            return Err(Stall::Again.into());
        };
        let put = self
            .call
            .exchange
            .continue_own(
                session,
                doc! { "insert": &open.name, "bypassDocumentValidation": bypass.then_some(true) },
                Some(("documents", &[doc])),
            )
            .await?;
        match self.check(session, open, put).await {
            // Whoever has its key there took it for expired.
            Err(Stop::Failed(error))
                if Code::DuplicateKey.is_in(error.as_doc()) && self.evict_named(open, error.as_doc()).await? =>
            {
                return Err(Stall::Again.into());
            }
            Err(Stop::Failed(error)) if Code::DocumentValidationFailure.is_in(error.as_doc()) => {
                let cause = "a change to a unique key of an old document that fails the validator; make it valid first";
                return Err(Stop::Failed(Code::CommandNotSupported.refuse(format!("{UNSUPPORTED}{cause}")).0));
            }
            checked => checked?,
        };
        self.commit(session, open).await?;
        metrics::counter!("mongoroll_moves_total").increment(1);
        self.note_gain(open).await
    }

    /// The document that `statement` would leave in `period`, learnt by running it and aborting.
    pub async fn rehearse(
        &mut self,
        statement: &Statement<'_>,
        period: &Period,
        filter: Doc<'_>,
        upsert: bool,
    ) -> Attempt<DocBuf> {
        let (fields, options) = (statement.fields, self.work.options.as_doc());
        let command = doc! {
            "findAndModify": &period.name,
            // An upsert is rehearsed with a filter that matches nothing.
        "query": if upsert { filter.to_buf() } else { self.routing().live(period, filter) },
            "update": fields.get(if statement.form == Form::Update { "u" } else { "update" }),
            "upsert": upsert,
            "new": true,
            "let": Some(statement.variables(options)).filter(|all| !all.as_doc().is_empty()),
        };
        let shared = ["arrayFilters", "collation", "bypassDocumentValidation"];
        let command = command.and(fields.only(&shared).as_doc()).and(options.only(&shared).as_doc());
        let (session, reply) = match self.begin(period, command).await {
            Err(Stop::Failed(error)) => {
                self.run_again_if_duplicate(period, error.as_doc()).await?;
                return Err(Stop::Failed(error));
            }
            begun => begun?,
        };
        self.call.exchange.end_own(session.as_doc(), "abortTransaction").await?;
        reply.body().doc("value").map(Doc::to_buf).ok_or(Stall::Again.into())
    }

    /// Gives how many documents went: none if another writer has set one of them aside first.
    pub async fn remove_in_own_transaction(&mut self, period: &Period, removal: Removal) -> Attempt<i64> {
        let mut commands = removal.commands(self.call.exchange.can()).into_iter();
        let (session, mut reply) = self.begin(period, commands.next().unwrap_or_default()).await?;
        for command in commands {
            reply = self.call.exchange.continue_own(session.as_doc(), command, None).await?;
            reply = self.check(session.as_doc(), period, reply).await?;
        }
        let removed = reply.body().int("n").unwrap_or(0);
        if removal.copies.is_some_and(|copies| copies as i64 != removed) {
            self.call.exchange.end_own(session.as_doc(), "abortTransaction").await?;
            return Ok(0);
        }
        self.commit(session.as_doc(), period).await.map(|()| removed)
    }
}
