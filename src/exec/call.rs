//! One request in progress, and the layout that it works from.

use std::{io, sync::Arc};

use super::{Proxy, Result, transaction, unavailable};
use crate::{
    array,
    catalog::{Level, Pin, Snapshot},
    doc,
    model::{Layout, Namespace},
    plan::{Context, Routing, Stamp},
    upstream::{Exchange, Fault, Request},
    value::{Doc, DocBuf, ValueBuf, compare, filter::no_match},
    wire::{Code, Refusal, was_not_run},
};

pub struct Call<'a> {
    pub proxy: &'a Proxy,
    pub exchange: Exchange<'a>,
    pub transaction: Option<transaction::Key>,
    /// Whether the server has accepted a dry run of the request.
    pub is_judged: bool,
    /// The pin under which the collection was found to be rolling, until the first scope takes it.
    pin: Option<(Pin, Level)>,
}

/// A pinned layout.
pub struct Scope {
    pub routing: Routing,
    /// The same as the view's, but for a transaction, which keeps the layout that it began with.
    pub current: Arc<Layout>,
    pub pin: Pin,
    /// Whether the data that the request sees were fixed before this scope, by a transaction.
    is_fixed: bool,
}

impl<'a> Call<'a> {
    pub fn new(proxy: &'a Proxy, exchange: Exchange<'a>) -> Self {
        Call { proxy, exchange, transaction: None, is_judged: false, pin: None }
    }

    pub fn request(&self) -> &'a Request<'a> {
        self.exchange.request
    }

    pub fn context(&self) -> Context<'_> {
        Context { can: self.exchange.can(), in_transaction: self.request().in_transaction() }
    }

    pub fn namespace(&self) -> Namespace {
        self.exchange.namespace.clone().unwrap_or_else(|| Namespace::new(self.request().db, "$cmd"))
    }

    pub async fn pin(&self, level: Level) -> Result<Pin, Refusal> {
        let (catalog, namespace) = (&self.proxy.catalog, self.exchange.namespace.as_ref());
        loop {
            let pin = catalog.pin(namespace, level).await.map_err(unavailable)?;
            let Some(frozen) = namespace.and_then(|namespace| pin.snapshot.freezing(namespace)).cloned() else {
                return Ok(pin);
            };
            drop(pin);
            self.exchange.time_left()?;
            Box::pin(catalog.changed(&frozen.namespace, frozen.version, std::time::Duration::from_millis(100))).await;
        }
    }

    /// The snapshot in which [`Call::turn_to`] looked.
    pub fn snapshot(&self) -> Option<Arc<Snapshot>> {
        self.pin.as_ref().map(|(pin, _)| pin.snapshot.clone())
    }

    /// What the collection that [`Call::turn_to`] looked at sets in each document that is written.
    pub fn stamp(&self) -> Option<Stamp> {
        let layout = self.pin.as_ref()?.0.snapshot.layout(self.exchange.namespace.as_ref()?)?;
        layout.rule.stamp.then(|| Stamp::of(&layout.rule, self.proxy.catalog.upstream.now()))?
    }

    pub fn take_pin(&mut self) -> Option<Pin> {
        self.pin.take().map(|(pin, _)| pin)
    }

    /// Makes `namespace` the request's collection, and says whether it rolls. If the request may
    /// insert, an empty collection that a rule matches starts rolling now.
    pub async fn turn_to(&mut self, namespace: Namespace, level: Level, may_insert: bool) -> Result<bool> {
        (self.exchange.namespace, self.pin) = (Some(namespace.clone()), None);
        let mut pin = self.pin(level).await?;
        if level == Level::Write && pin.snapshot.layout(&namespace).is_none() {
            if let Some(owner) = pin.snapshot.owner_of(&namespace) {
                return Err(crate::exec::unsupported(format_args!(
                    "a write to one of its periods; write to {}",
                    owner.namespace
                ))
                .into());
            }
            if may_insert && self.proxy.roller.may_start(&namespace) {
                drop(pin);
                Box::pin(async {
                    self.authorise_write().await?;
                    Ok::<_, Fault>(self.proxy.roller.start(&namespace).await.map_err(unavailable)?)
                })
                .await?;
                pin = self.pin(level).await?;
            }
        }
        let is_rolling = pin.snapshot.rolling(&namespace).is_some();
        self.pin = Some((pin, level));
        Ok(is_rolling)
    }

    /// To be called before the request is taken apart, since rewriting could turn what the server would refuse into
    /// something that it accepts.
    pub fn check_wellformed(&self) -> Result<()> {
        if !self.request().message.is_valid() {
            let cause = "the command is not valid BSON, or is nested more than 200 deep";
            return Err(Code::InvalidBSON.refuse(cause).into());
        }
        if self.is_judged || self.request().is_usual() { Ok(()) } else { Err(Fault::Unusual) }
    }

    /// Pins the collection's layout.
    pub async fn scope(&mut self, level: Level) -> Result<Scope> {
        if self.request().in_transaction() {
            self.pin = None;
            Box::pin(transaction::await_calm(self)).await;
        }
        let pin = match self.pin.take() {
            Some((pin, held)) if held == level => pin,
            _ => self.pin(level).await?,
        };
        let namespace = self.namespace();
        let current = pin
            .snapshot
            .entry(namespace.as_str())
            .cloned()
            .ok_or_else(|| Code::InternalError.refuse("the collection has left the catalog"))?;
        let moment = self.proxy.catalog.upstream.moment();
        let is_fixed = self.request().in_transaction() && !self.exchange.is_before_transaction();
        let routing = match self.request() {
            request if request.in_transaction() => {
                Box::pin(transaction::routing(self, &current, moment.shown)).await?.doubting(moment)
            }
            request if request.reads_snapshot() => {
                let carried = current.carried_at.as_ref().map(ValueBuf::as_value);
                if self
                    .exchange
                    .snapshot_time()
                    .zip(carried)
                    .is_some_and(|(read, carried)| compare(read, carried).is_lt())
                {
                    let cause =
                        "documents have been copied out of an expiring period since this snapshot; start a new one";
                    return Err(Code::SnapshotTooOld.refuse(cause).into());
                }
                Routing::at(current.clone(), moment).without_zones()
            }
            _ => Routing::at(current.clone(), moment),
        };
        let routing = if self.exchange.link.member.is_secondary {
            Box::pin(super::lag::on_secondary(self, routing)).await?
        } else {
            routing
        };
        let usage = &mut self.exchange.link.usage;
        usage.pruned = usage.pruned.max(routing.layout.periods.len().saturating_sub(usage.touched));
        Ok(Scope { routing, current, pin, is_fixed })
    }

    /// The latest layout, read from the catalog if the scope's lease does not vouch for the cache.
    pub async fn latest(&self, scope: &Scope) -> Result<Arc<Layout>, Refusal> {
        let catalog = &self.proxy.catalog;
        if !catalog.covers(&scope.pin) {
            Box::pin(catalog.refresh()).await.map_err(unavailable)?;
        }
        Ok(catalog.snapshot().entry(scope.current.namespace.as_str()).unwrap_or(&scope.current).clone())
    }

    /// Whether what was read under `scope` stands; if not, it must be read again. An `exact` read
    /// must not have missed a document that moved, or whose time changed, meanwhile.
    pub async fn stands(&self, scope: &Scope, exact: bool) -> Result<bool, Refusal> {
        let (read, latest) = (&scope.routing.layout, self.latest(scope).await?);
        if read.version == latest.version {
            return Ok(true);
        }
        let in_transaction = self.request().in_transaction();
        let shifts =
            latest.moves_since.is_some() || latest.periods.iter().any(|period| period.unbounded_since.is_some());
        let outdated =
            read.routing_version != latest.routing_version && !scope.is_fixed && (in_transaction || (exact && shifts));
        match !outdated && read.periods.iter().all(|period| latest.still_has(period, self.proxy.catalog.upstream.now()))
        {
            false if in_transaction => Err(transaction::conflict("its periods changed")),
            stands => Ok(stands),
        }
    }

    pub async fn all_stand(&self, scopes: &[Scope], exact: bool) -> Result<bool, Refusal> {
        for scope in scopes {
            if !self.stands(scope, exact).await? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Has the database confirm that the user may run `harmless`, a command of the request's kind
    /// that changes nothing. `expected` are the errors that it gives to a user who may.
    pub async fn authorise(&mut self, harmless: DocBuf, expected: &[i64]) -> Result<()> {
        if self.proxy.catalog.upstream.is_anonymous {
            return Ok(());
        }
        // With no field of the client's, which could make it fail before it is authorised.
        // Nor does it wait for the default write concern, but for a router's changes of definition, which must.
        let (fields, is_router) = (harmless.as_doc(), self.exchange.can().is_router());
        let is_unhurried = !fields.has("find") && (!is_router || fields.has("insert") || fields.has("update"));
        let harmless =
            harmless.with("writeConcern", is_unhurried.then(|| doc! { "w": 1 })).with("$db", self.exchange.db());
        let reply = self.exchange.run_apart(harmless, None).await?;
        let (error, is_known) =
            (Refusal(reply.body().to_buf()), self.exchange.can().has_exact_errors() || expected.is_empty());
        let is_expected = |code| {
            if is_known { expected.contains(&code) } else { code != Code::Unauthorized as i64 && !error.is_retryable() }
        };
        match reply.is_ok() || reply.body().int("code").is_some_and(is_expected) {
            true => Ok(()),
            // The server's message would quote a command that the client never sent.
            false if Code::Unauthorized.is_in(reply.body()) => {
                let message =
                    format!("not authorized on {} to execute command {}", self.exchange.db(), self.request().name);
                Err(Code::Unauthorized.refuse(message).into())
            }
            false => Err(error.into()),
        }
    }

    /// Has the database confirm that the user may make the request's kind of write.
    pub async fn authorise_write(&mut self) -> Result<()> {
        let (namespace, request) = (self.namespace(), self.request());
        let bulk_inserts = || request.message.documents("ops").is_some_and(|ops| ops.iter().any(|op| op.has("insert")));
        let harmless = match (request.name == "insert" || bulk_inserts()) && self.exchange.can().has_exact_errors() {
            true => doc! { "insert": namespace.collection(), "documents": array![refused_document()] },
            false => {
                doc! {
                    "update": namespace.collection(),
                    "updates": array![doc! { "q": no_match(), "u": doc! {} }],
                }
            }
        };
        self.authorise(harmless, &[]).await
    }

    /// Lets the server say what is wrong with a request whose fields the proxy cannot read.
    pub async fn malformed(&mut self) -> Fault {
        match self.check_wellformed() {
            Ok(()) if self.is_judged => {
                Code::BadValue.refuse("a field of the command has a type or value that mongoroll cannot read").into()
            }
            checked => checked.err().unwrap_or(Fault::Unusual),
        }
    }

    /// An error document with the logical name in place of each period's.
    pub fn logical(&self, error: Doc) -> DocBuf {
        let snapshot = self.proxy.catalog.snapshot();
        let Some(message) = error.str("errmsg") else { return error.to_buf() };
        error.set(
            "errmsg",
            snapshot
                .in_db(self.exchange.db())
                .filter(|layout| !layout.aliases.is_empty() || message.contains(&layout.prefix))
                .fold(message.to_owned(), |message, layout| layout.logical(&message)),
        )
    }

    /// The reply to a request that failed.
    pub async fn fail(&mut self, mut refusal: Refusal) -> io::Result<DocBuf> {
        let request = self.request();
        if was_not_run(refusal.0.as_doc()) {
            // The driver will repeat the request, and the server applies a retryable write only once.
            if !self.exchange.has_effect || request.is_retryable_write() {
                return Ok(self.exchange.finish(self.logical(refusal.0.as_doc())));
            }
            refusal = interrupted(&refusal, request.in_transaction());
        }
        // That a collection rolls is for those to learn who may read it.
        let tells = [
            Code::CommandNotSupported,
            Code::InvalidBSON,
            Code::OptionNotSupportedOnView,
            Code::OperationNotSupportedInTransaction,
            Code::SnapshotTooOld,
        ];
        if !self.exchange.has_succeeded() && tells.iter().any(|code| code.is_in(refusal.0.as_doc())) {
            let read = doc! { "find": request.target.as_str().unwrap_or("mongoroll"), "filter": no_match() };
            match self.authorise(read, &[]).await {
                Err(Fault::Refused(denial)) if Code::Unauthorized.is_in(denial.0.as_doc()) => refusal = denial,
                Err(Fault::Io(error)) => return Err(error),
                _ => {}
            }
        }
        let refusal = match refusal {
            refusal if request.is_retryable_write() && !self.exchange.write_failed => refusal.of_retryable_write(),
            refusal if request.in_transaction() && Code::HostUnreachable.is_in(refusal.0.as_doc()) => {
                refusal.transient()
            }
            refusal => refusal,
        };
        // The server has ended the transaction already if the error is its own.
        if !refusal.0.as_doc().has("operationTime") {
            self.exchange.abort_transaction().await?;
        }
        Ok(self.exchange.finish(self.logical(refusal.0.as_doc())))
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

/// A document that the server authorises, and then always refuses to insert.
pub fn refused_document() -> DocBuf {
    doc! { "_id": array![] }
}
