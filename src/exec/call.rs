//! One request in progress, and the collection that it is about.

use std::{sync::Arc, time::Duration};

use super::{Proxy, Result, lag, transaction, unavailable, unsupported};
use crate::{
    catalog::{Level, Pin, Snapshot},
    model::Namespace,
    plan::{Context, Routing, Stamp},
    roller::rules,
    upstream::{Exchange, Fault, Request},
    value::DocBuf,
    wire::{Code, Refusal},
};

pub enum Answer {
    /// The database must get the request as it is. The pin is to be held until it has replied.
    Relay(Option<Pin>),
    Body(DocBuf),
}

pub struct Call<'a> {
    pub proxy: &'a Proxy,
    pub exchange: Exchange<'a>,
    pub transaction: Option<transaction::Key>,
    /// Whether the server has accepted a dry run of the request.
    pub is_judged: bool,
    /// The pin under which the collection was found to be rolling, until the first scope takes it.
    pub(super) pin: Option<(Pin, Level)>,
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

    /// Awaits `work`, and gives it up when `maxTimeMS` has passed. It must not use the client's socket.
    pub async fn in_time<T>(&self, work: impl Future<Output = T>) -> Result<T, Refusal> {
        match self.exchange.deadline {
            Some(deadline) => tokio::time::timeout_at(deadline.into(), work).await.map_err(|_| Refusal::out_of_time()),
            None => Ok(work.await),
        }
    }

    /// Awaits work under the proxy's own rights that must not be left half done. It goes on when `maxTimeMS` has passed.
    pub async fn detached(
        &self,
        work: impl Future<Output = anyhow::Result<()>> + Send + 'static,
    ) -> Result<(), Refusal> {
        self.in_time(tokio::spawn(work)).await?.unwrap_or_else(|panic| Err(panic.into())).map_err(unavailable)
    }

    /// Reads the catalog again.
    pub async fn refresh(&self) -> Result<(), Refusal> {
        self.in_time(self.proxy.catalog.refresh()).await?.map_err(unavailable)
    }

    /// Pins the catalog for work on `namespace`, or on any collection.
    pub async fn pin_catalog(&self, namespace: Option<&Namespace>, level: Level) -> Result<Pin, Refusal> {
        let catalog = &self.proxy.catalog;
        match catalog.pin_if_leased(namespace, level) {
            Some(pin) => Ok(pin),
            None => Box::pin(self.in_time(catalog.pin_on(&self.exchange.link.member, namespace, level)))
                .await?
                .map_err(unavailable),
        }
    }

    /// Pins the catalog, once an unroll lets requests run on the collection.
    pub async fn pin(&self, level: Level) -> Result<Pin, Refusal> {
        let (catalog, namespace) = (&self.proxy.catalog, self.exchange.namespace.as_ref());
        loop {
            let pin = self.pin_catalog(namespace, level).await?;
            let Some(frozen) = namespace.and_then(|namespace| pin.snapshot.freezing(namespace)).cloned() else {
                return Ok(pin);
            };
            drop(pin);
            Box::pin(self.in_time(catalog.changed(&frozen.namespace, frozen.version, Duration::from_millis(100))))
                .await?;
        }
    }

    /// The snapshot in which [`Call::pin_collection`] looked.
    pub fn snapshot(&self) -> Option<Arc<Snapshot>> {
        self.pin.as_ref().map(|(pin, _)| pin.snapshot.clone())
    }

    /// What the collection that [`Call::pin_collection`] looked at sets in each document that is written.
    pub fn stamp(&self) -> Option<Stamp> {
        let layout = self.pin.as_ref()?.0.snapshot.layout(self.exchange.namespace.as_ref()?)?;
        layout.rule.stamp.then(|| Stamp::of(&layout.rule, self.proxy.catalog.upstream.now()))?
    }

    pub fn take_pin(&mut self) -> Option<Pin> {
        self.pin.take().map(|(pin, _)| pin)
    }

    /// Makes `namespace` the request's collection, and says whether it rolls. If the request may
    /// insert, an empty collection that a rule matches starts rolling now.
    pub async fn pin_collection(&mut self, namespace: Namespace, level: Level, may_insert: bool) -> Result<bool> {
        (self.exchange.namespace, self.pin) = (Some(namespace.clone()), None);
        let mut pin = self.pin(level).await?;
        if level == Level::Write && pin.snapshot.layout(&namespace).is_none() {
            if let Some(owner) = pin.snapshot.owner_of(&namespace) {
                let cause = format!("a write to one of its periods; write to {}", owner.namespace);
                return Err(unsupported(cause).into());
            }
            if may_insert && self.proxy.roller.rules.may_start(&namespace) {
                drop(pin);
                Box::pin(self.authorise_write()).await?;
                let (roller, started) = (self.proxy.roller.clone(), namespace.clone());
                Box::pin(self.detached(Box::pin(async move { rules::start(&roller, &started).await }))).await?;
                pin = self.pin(level).await?;
            }
        }
        // A secondary that has not yet followed an unroll to its end lacks documents in the base.
        if self.exchange.link.member.is_secondary
            && let Some(unrolled) = pin.snapshot.entry(namespace.as_str()).filter(|entry| entry.is_unrolled())
        {
            Box::pin(lag::on_secondary(self, &pin, Routing::new(unrolled.clone(), 0))).await?;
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
        if self.is_judged || self.request().is_usual(self.exchange.can()) { Ok(()) } else { Err(Fault::Unusual) }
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
}
