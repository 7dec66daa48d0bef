//! The catalog's format: giving a new catalog the newest, and upgrading an old one.
//!
//! From format 2 on, `collections` holds a marker beside the layouts. An older proxy takes the marker for a layout
//! that it cannot read, and exits, even if no collection is listed. An upgrade stores the marker, waits until no older
//! proxy has a lease, and only then raises the format of each layout. Any proxy completes an upgrade that was cut short.

use anyhow::Result;
use bson::{Document, doc};

use super::{Catalog, patiently};
use crate::model::{Format, ProxyId};

/// The marker's `_id`. It has no dot, so it is no collection's.
pub(super) const MARKER: &str = "*";

#[derive(Debug, thiserror::Error)]
#[error("the catalog has {0}, and this version reads up to {newest}; upgrade mongoroll", newest = Format::NEWEST)]
pub struct NewerFormat(Format);

pub(super) fn ensure_readable(format: Format) -> Result<(), NewerFormat> {
    if format > Format::NEWEST { Err(NewerFormat(format)) } else { Ok(()) }
}

impl Catalog {
    /// Takes the newest format if no proxy has ever used the catalog. [`Catalog::store_format`] then records that.
    pub(super) async fn choose_format(&self) -> Result<()> {
        for name in ["collections", "state", "leases", "signals"] {
            if patiently(self.unreplicated::<Document>(name).find_one(doc! {}).projection(doc! { "_id": 1 }))
                .await?
                .is_some()
            {
                return Ok(());
            }
        }
        self.learn_format(Format::NEWEST);
        Ok(())
    }

    pub(super) fn learn_format(&self, format: Format) {
        if format > self.snapshot.load().target_format {
            self.snapshot.rcu(|snapshot| snapshot.with_target_format(format));
        }
    }

    /// Stores the marker if the catalog is new or has lost it. That precedes a proxy's first lease.
    pub(super) async fn store_format(&self) -> Result<()> {
        let format = self.snapshot.load().target_format;
        if format == Format::V1 {
            return Ok(());
        }
        // An older proxy reads only the entries whose `version` it has not seen.
        let raise = doc! { "$max": { "format": i64::from(format.0), "version": i64::from(format.0) } };
        let stored = patiently(self.layouts().update_one(doc! { "_id": MARKER }, raise).upsert(true)).await?;
        if stored.upserted_id.is_some() || stored.modified_count > 0 {
            self.announce().await?;
        }
        Ok(())
    }

    /// The running proxies that could not read the newest format.
    pub async fn older_proxies(&self) -> Result<Vec<ProxyId>> {
        let (now, leases) = (self.upstream.moment().shown, self.leases().await?);
        Ok(leases
            .iter()
            .filter(|lease| lease.format < Format::NEWEST && lease.looks_live(now))
            .map(|lease| lease.id)
            .collect())
    }

    /// Shuts older proxies out. One that has started since [`Catalog::older_proxies`] looked exits when it hears of it.
    pub async fn begin_upgrade(&self) -> Result<()> {
        self.learn_format(Format::NEWEST);
        self.store_format().await?;
        self.refresh().await
    }

    /// Raises the layouts to the marker's format, which must be stored. False while an older proxy still has a lease.
    pub async fn complete_upgrade(&self) -> Result<bool> {
        let snapshot = self.snapshot();
        let format = snapshot.target_format;
        if snapshot.format() == format {
            return Ok(true);
        }
        // An older proxy writes its lease before it reads the epoch. So either it sees the marker, or its lease is seen here.
        self.announce().await?;
        if self.leases().await?.iter().any(|lease| lease.is_live && lease.format < format) {
            return Ok(false);
        }
        for layout in snapshot.layouts().filter(|layout| layout.format < format) {
            self.change(&layout.namespace, |layout| {
                layout.format = format;
                Ok(())
            })
            .await?;
        }
        self.announce().await.map(|_| true)
    }
}
