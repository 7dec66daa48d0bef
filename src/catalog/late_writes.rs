//! The record that a proxy has gone without seeing its writes end, so that one of them may still reach the database.

use anyhow::Result;
use bson::{Document, doc};

use super::{Catalog, with_timeout};
use crate::{model::Format, value::Millis};

/// A write is taken to arrive within this many leases of its proxy's death, or never: five minutes by default.
const LEASES: Millis = 30;
const ID: &str = "late_writes";

impl Catalog {
    pub fn longest_late_write(&self) -> Millis {
        self.lease_length().as_millis() as Millis * LEASES
    }

    /// To be called before a lease is removed whose holder may have left a write under way.
    pub async fn record_late_writes(&self) -> Result<()> {
        let until = doc! { "$max": { "until": self.upstream.now() + self.longest_late_write() } };
        with_timeout(self.state::<Document>().update_one(doc! { "_id": ID }, until).upsert(true)).await.map(drop)
    }

    /// Until when the record says that a late write may arrive, if there is a record.
    pub async fn late_writes_until(&self) -> Result<Option<Millis>> {
        let record = with_timeout(self.state::<Document>().find_one(doc! { "_id": ID })).await?;
        Ok(record.and_then(|record| record.get_i64("until").ok()))
    }

    /// Deletes the record, unless it has been extended since it said `until`.
    pub async fn forget_late_writes(&self, until: Millis) -> Result<()> {
        with_timeout(self.state::<Document>().delete_one(doc! { "_id": ID, "until": until })).await.map(drop)
    }

    /// Whether a proxy of version 0.1.0 may be running, which takes a fence against inserts for a full one.
    pub async fn may_have_older_proxy(&self) -> Result<bool> {
        Ok(self.snapshot().format() < Format::V2 && self.leases().await?.iter().any(|lease| lease.format < Format::V2))
    }

    pub async fn expects_late_writes(&self) -> Result<bool> {
        // The leases are read first, since a dead proxy's is removed only after the record is made.
        let has_died = self.leases().await?.iter().any(|lease| !lease.is_live);
        Ok(has_died || self.late_writes_until().await? > Some(self.upstream.now()))
    }
}
