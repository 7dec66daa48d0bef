//! What the proxies tell each other of the upstream's clock, so that one that starts during a jump knows of it.

use std::time::Duration;

use anyhow::Result;
use bson::doc;
use serde::{Deserialize, Serialize};

use super::{Catalog, lease::LeaseRecord, with_timeout};
use crate::{
    plan::maintenance::Now,
    upstream::{ClockDoubt, Jump},
    value::Millis,
};

/// The `_id` of the [`JumpRecord`] in the collection `state`.
const JUMP: &str = "clock_jump";
/// A lease whose time is further than this from the present is a dead proxy's, or the clock has just jumped.
const STALE: Millis = 60_000;

/// The latest jump. It is deleted when the clock returns, and kept once an operator has accepted it.
#[derive(Serialize, Deserialize)]
struct JumpRecord {
    jump: Jump,
    accepted: bool,
}

impl Catalog {
    pub fn clock(&self) -> Now {
        Now { now: self.upstream.now(), doubt: self.upstream.clock_doubt().map(|doubt| doubt.to_string()) }
    }

    async fn stored_jump(&self) -> Result<Option<JumpRecord>> {
        with_timeout(self.state().find_one(doc! { "_id": JUMP })).await
    }

    async fn store_jump(&self, record: JumpRecord) -> Result<()> {
        with_timeout(self.state::<JumpRecord>().replace_one(doc! { "_id": JUMP }, record).upsert(true)).await.map(drop)
    }

    /// Deletes the record of `jump`, but not that of a later one.
    async fn forget_jump(&self, jump: Jump) -> Result<()> {
        let record = doc! { "_id": JUMP, "jump.to": jump.to, "accepted": false };
        with_timeout(self.state::<JumpRecord>().delete_one(record)).await.map(drop)
    }

    fn seen_jump(&self) -> Option<Jump> {
        if let Some(ClockDoubt::Jumped(jump)) = self.upstream.clock_doubt() { Some(jump) } else { None }
    }

    /// Tells this process's clock what earlier ones have stored. Gives the jump on record, unless that is accepted.
    pub(super) async fn recall_clock(&self) -> Result<Option<Jump>> {
        let (snapshot, leases) = (self.snapshot(), self.leases().await?);
        let closed = snapshot.layouts().flat_map(|layout| layout.periods.iter().filter_map(|period| period.closed_at));
        let last_stored = leases.iter().filter_map(|lease| lease.time).max().or(closed.max());
        let jump = self.stored_jump().await?.filter(|record| !record.accepted).map(|record| record.jump);
        self.upstream.recall_clock(last_stored, jump);
        Ok(jump)
    }

    /// Precedes a process's first lease, without which it destroys nothing. If the clock has only just jumped,
    /// the running proxies get the time to notice and to record that.
    pub(super) async fn join_clock(&self) -> Result<()> {
        let (now, leases) = (self.upstream.now(), self.leases().await?);
        let stale = leases.iter().filter(|lease| lease.time.is_some_and(|time| (now - time).abs() > STALE));
        tokio::time::sleep(stale.map(|lease| lease.length() / 3).max().unwrap_or(Duration::ZERO)).await;
        match self.recall_clock().await? {
            Some(over) if self.seen_jump().is_none() => self.forget_jump(over).await,
            _ => Ok(()),
        }
    }

    /// Reads the upstream's clock, and keeps the record of a jump up to date. A steady clock costs no other command.
    pub(super) async fn check_clock(&self) -> Result<()> {
        let earlier = self.seen_jump();
        self.upstream.read_clock().await?;
        let Some(jump) = self.seen_jump().or(earlier) else { return Ok(()) };
        match (self.stored_jump().await?.filter(|record| record.jump.is_like(jump)), self.seen_jump()) {
            (Some(record), None) => self.forget_jump(record.jump).await?,
            (Some(record), Some(_)) if record.accepted => self.upstream.accept_clock(record.jump),
            (_, Some(jump)) if self.is_refuted(jump).await? => self.accept_jump(jump).await?,
            (None, Some(jump)) => self.store_jump(JumpRecord { jump, accepted: false }).await?,
            _ => {}
        }
        Ok(())
    }

    /// Whether a proxy that ran before `jump` trusts the clock after it. Then it was this host's uptime that
    /// stood still, as it does while a virtual machine is paused.
    async fn is_refuted(&self, jump: Jump) -> Result<bool> {
        let is_witness = |lease: &LeaseRecord| {
            let ran_before = lease.id.timestamp().timestamp_millis() < jump.to - jump.by;
            jump.by > STALE && ran_before && lease.trusts_clock && lease.time >= Some(jump.to)
        };
        Ok(self.leases().await?.iter().any(is_witness))
    }

    /// Has every proxy trust the clock as it is after `jump`, from its next renewal on.
    pub async fn accept_jump(&self, jump: Jump) -> Result<()> {
        self.upstream.accept_clock(jump);
        self.store_jump(JumpRecord { jump, accepted: true }).await
    }
}
