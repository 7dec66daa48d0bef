//! The layout that one attempt at a request works from, and whether it still holds afterwards.

use std::sync::Arc;

use super::{Call, Result, lag, transaction, unavailable};
use crate::{
    catalog::{Level, Pin},
    model::Layout,
    plan::Routing,
    value::{ValueBuf, compare},
    wire::{Code, Refusal},
};

/// A pinned layout.
pub struct Scope {
    pub routing: Routing,
    /// The pinned layout. That of `routing` is older in a transaction, which keeps the one that it began with,
    /// and on a secondary that lags.
    pub current: Arc<Layout>,
    pub pin: Pin,
    /// Whether the data that the request sees were fixed before this scope, by a transaction.
    is_fixed: bool,
}

impl Call<'_> {
    /// Pins the collection's layout.
    pub async fn scope(&mut self, level: Level) -> Result<Scope> {
        if self.request().in_transaction() {
            self.pin = None;
            Box::pin(transaction::wait_for_maintenance(self)).await;
        }
        let pin = match self.pin.take() {
            Some((pin, held)) if held == level => pin,
            _ => self.pin(level).await?,
        };
        let current = pin.snapshot.entry(self.namespace().as_str()).cloned();
        let current = current.ok_or_else(|| Code::InternalError.refuse("the collection has left the catalog"))?;
        let moment = self.proxy.catalog.upstream.moment();
        let is_fixed = self.request().in_transaction() && !self.exchange.is_before_transaction();
        let mut routing = match self.request() {
            request if request.in_transaction() => {
                // A transaction keeps its layout, and with it filters that have been withdrawn since.
                let routing = Box::pin(transaction::routing(self, &current, moment.shown)).await?;
                routing.doubting(moment).without_automatic_filters()
            }
            request if request.reads_snapshot() => {
                let carried = current.carried_at.as_ref().map(ValueBuf::as_value);
                let times = self.exchange.snapshot_time().zip(carried);
                if times.is_some_and(|(read, carried)| compare(read, carried).is_lt()) {
                    let cause =
                        "documents have been copied out of an expiring period since this snapshot; start a new one";
                    return Err(Code::SnapshotTooOld.refuse(cause).into());
                }
                Routing::at(current.clone(), moment).without_zones()
            }
            _ => Routing::at(current.clone(), moment),
        };
        if self.exchange.link.member.is_secondary {
            routing = Box::pin(lag::on_secondary(self, &pin, routing)).await?;
        }
        let usage = &mut self.exchange.link.usage;
        usage.pruned = usage.pruned.max(routing.layout.periods.len().saturating_sub(usage.touched));
        Ok(Scope { routing, current, pin, is_fixed })
    }

    /// The latest layout. The cached one is that only while the lease under which the scope was pinned lasts.
    pub async fn latest(&self, scope: &Scope) -> Result<Arc<Layout>, Refusal> {
        let catalog = &self.proxy.catalog;
        let is_cached = catalog.covers(&scope.pin);
        if self.exchange.link.member.is_secondary
            && !(is_cached && scope.routing.layout.version == scope.current.version)
        {
            return Box::pin(lag::latest(self, &scope.routing.layout)).await;
        }
        if !is_cached {
            Box::pin(catalog.refresh()).await.map_err(unavailable)?;
        }
        Ok(catalog.snapshot().entry(scope.current.namespace.as_str()).unwrap_or(&scope.current).clone())
    }

    /// Whether what was read under `scope` stands; if not, it must be read again. An `exact` read
    /// must not have missed a document that moved, or whose time changed, meanwhile.
    pub async fn stands(&self, scope: &Scope, exact: bool) -> Result<bool, Refusal> {
        let latest = match self.proxy.catalog.covers(&scope.pin) {
            true => self.latest(scope).await?,
            false => Box::pin(self.in_time(self.latest(scope))).await??,
        };
        let read = &scope.routing.layout;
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
}
