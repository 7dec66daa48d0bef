//! The catalog's format: giving a new catalog the newest, and upgrading an old one.
//!
//! From format 2 on, `collections` holds a marker beside the layouts. An older proxy takes the marker for a layout
//! that it cannot read, and exits, even if no collection is listed. An upgrade stores the marker, waits until no older
//! proxy has a lease, and only then raises the format of each layout. Any proxy completes an upgrade that was cut short.

use anyhow::{Result, bail};
use bson::{Document, doc};

use super::{Catalog, with_timeout};
use crate::model::Format;

/// The marker's `_id`. It has no dot, so it is no collection's.
pub(super) const MARKER: &str = "*";

#[derive(Debug, thiserror::Error)]
#[error("the catalog has {0}, and this version reads up to {newest}; upgrade mongoroll", newest = Format::NEWEST)]
pub struct NewerFormat(pub(super) Format);

impl Catalog {
    /// Takes the newest format if no proxy has ever used the catalog. [`Catalog::store_format`] then records that.
    pub(super) async fn choose_format(&self) -> Result<()> {
        // The marker says how the rest is to be read, and a majority may not have it yet.
        let marker =
            with_timeout(self.unreplicated::<Document>("collections").find_one(doc! { "_id": MARKER })).await?;
        if marker.is_some() {
            self.learn_format(Format::V2);
            return Ok(());
        }
        for name in ["collections", "state", "leases", "signals"] {
            let collection = self.unreplicated::<Document>(name);
            if with_timeout(collection.find_one(doc! {}).projection(doc! { "_id": 1 })).await?.is_some() {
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
        let stored = with_timeout(self.layouts().update_one(doc! { "_id": MARKER }, raise).upsert(true)).await?;
        if stored.upserted_id.is_some() || stored.modified_count > 0 {
            self.announce().await?;
        }
        Ok(())
    }

    /// Shuts older proxies out, unless one is running. One that starts just after this look exits when it hears of it.
    pub async fn begin_upgrade(&self) -> Result<()> {
        let (now, leases) = (self.upstream.moment().shown, self.leases().await?);
        if let Some(older) = leases.iter().find(|lease| lease.format < Format::NEWEST && lease.looks_live(now)) {
            bail!("proxy {} is of an older version; replace all such proxies, then run this again", older.id);
        }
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
            self.change(&layout.namespace, |layout| layout.format = format).await?;
        }
        self.announce().await.map(|_| true)
    }
}
