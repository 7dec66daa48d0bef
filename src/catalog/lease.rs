//! This proxy's lease: renewing it, and acknowledging changes under it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use bson::{DateTime, Document, doc};
use futures_util::TryStreamExt;
use serde::Deserialize;
use tokio::time::{sleep, timeout};

use super::{Catalog, Level, NewerFormat, patiently, pin::Behind};
use crate::{model::ProxyId, value::Millis};

const POLL: Duration = Duration::from_millis(100);

/// What the other proxies see of one.
#[derive(Deserialize)]
pub struct LeaseRecord {
    #[serde(rename = "_id")]
    pub id: ProxyId,
    pub renewed: DateTime,
    millis: Millis,
    pub serves: bool,
    pub(super) epoch: i64,
    pub(super) behind: Vec<Behind>,
}

impl LeaseRecord {
    pub fn is_live(&self, now: Millis) -> bool {
        self.renewed.timestamp_millis() + self.millis > now
    }
}

pub(super) struct Lease {
    length: Duration,
    origin: Instant,
    /// Microseconds after `origin`.
    valid_until: AtomicU64,
    /// Counts the times that the lease was taken anew.
    term: AtomicU64,
}

impl Lease {
    pub fn new(length: Duration) -> Self {
        Lease { length, origin: Instant::now(), valid_until: AtomicU64::new(0), term: AtomicU64::new(0) }
    }

    pub fn term(&self) -> Option<u64> {
        let is_valid = (self.origin.elapsed().as_micros() as u64) < self.valid_until.load(SeqCst);
        is_valid.then(|| self.term.load(SeqCst))
    }

    /// The last fifth of a lease goes unused, as the margin for clocks that disagree.
    fn extend(&self, asked: Instant) {
        if self.term().is_none() {
            self.term.fetch_add(1, SeqCst);
        }
        self.valid_until.store((asked - self.origin + self.length * 4 / 5).as_micros() as u64, SeqCst);
    }
}

impl Catalog {
    pub async fn leases(&self) -> Result<Vec<LeaseRecord>> {
        patiently(async { self.unreplicated("leases").find(doc! {}).await?.try_collect().await }).await
    }

    pub async fn live_proxies(&self) -> Result<Vec<ProxyId>> {
        let now = self.upstream.now();
        Ok(self.leases().await?.iter().filter(|lease| lease.is_live(now)).map(|lease| lease.id).collect())
    }

    pub fn lease_length(&self) -> Duration {
        self.lease.length
    }

    /// Identifies the unbroken stretch of lease that this proxy is in; none without a lease.
    pub fn term(&self) -> Option<u64> {
        self.lease.term()
    }

    /// The upstream's time until which the others wait for `pin`. Without a lease they do not, and this is only a
    /// time within which a write should arrive.
    pub fn lease_end(&self, pin: &super::Pin) -> Millis {
        let now = self.upstream.now();
        let left =
            Duration::from_micros(self.lease.valid_until.load(SeqCst)).saturating_sub(self.lease.origin.elapsed());
        let left = if self.covers(pin) { left } else { self.lease.length / 2 };
        now + (left + self.lease.length / 10).as_millis() as Millis
    }

    /// Waits until [`Catalog::keep_lease`] has taken the lease.
    pub async fn await_lease(&self) {
        let started = Instant::now();
        while self.term().is_none() {
            sleep((started.elapsed() / 4).clamp(Duration::from_millis(5), POLL)).await;
        }
    }

    /// Deletes a lease, unless it has been renewed since it was read.
    pub async fn remove_lease(&self, lease: &LeaseRecord) -> Result<()> {
        patiently(
            self.unreplicated::<Document>("leases").delete_one(doc! { "_id": lease.id, "renewed": lease.renewed }),
        )
        .await
        .map(drop)
    }

    /// Gives up the lease, so that no change waits for it. [`Catalog::keep_lease`] must have stopped.
    pub async fn resign(&self) -> Result<()> {
        self.lease.valid_until.store(0, SeqCst);
        patiently(self.unreplicated::<Document>("leases").delete_one(doc! { "_id": self.id })).await.map(drop)
    }

    /// The epoch is read first: whatever it covers is then in the snapshot that pins are held against.
    fn acknowledgement(&self) -> (i64, Vec<Behind>) {
        (self.epoch.load(SeqCst), self.behind())
    }

    /// Takes or extends the lease.
    ///
    /// The lease is written before the catalog is read, and a change is stored before the leases
    /// are read. So either this proxy sees the change, or the change waits for this proxy.
    pub async fn renew(&self) -> Result<()> {
        let asked = Instant::now();
        let (epoch, behind) = self.acknowledgement();
        let millis = self.lease.length.as_millis() as Millis;
        let renewal = doc! {
            "$set": { "millis": millis, "serves": self.serves.load(SeqCst),
        "epoch": epoch, "behind": bson::serialize_to_bson(&behind)? },
            "$currentDate": { "renewed": true },
        };
        patiently(self.db.collection::<Document>("leases").update_one(doc! { "_id": self.id }, renewal).upsert(true))
            .await?;
        self.follow().await?;
        self.lease.extend(asked);
        self.upstream.read_clock().await
    }

    /// Keeps the lease and acknowledges changes. Ends only if the catalog becomes unreadable for good.
    pub async fn keep_lease(self: Arc<Self>) -> anyhow::Error {
        let keep = async {
            let mut failing = false;
            loop {
                let next_renewal = Instant::now() + self.lease.length / 4;
                let outcome = async {
                    self.renew().await?;
                    self.acknowledge_until(next_renewal).await
                };
                match outcome.await {
                    Ok(()) => failing = false,
                    Err(error) if error.is::<NewerFormat>() => return error,
                    Err(error) => {
                        if !std::mem::replace(&mut failing, true) {
                            tracing::warn!(
                                "cannot renew the lease; until that works, each request reads the catalog: {error:#}"
                            );
                        }
                        sleep(Duration::from_millis(200)).await;
                    }
                }
            }
        };
        tokio::select! { error = keep => error, never = self.listen() => never }
    }

    async fn acknowledge_until(&self, end: Instant) -> Result<()> {
        let (mut said, mut since) = (None, Instant::now());
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            let state = self.acknowledgement();
            if said.as_ref() != Some(&state) {
                let update = doc! { "$set": { "epoch": state.0, "behind": bson::serialize_to_bson(&state.1)? } };
                patiently(self.unreplicated::<Document>("leases").update_one(doc! { "_id": self.id }, update)).await?;
                (said, since) = (Some(state.clone()), Instant::now());
            }
            // Most reads end at once, but a cursor can stay for minutes.
            let pause = match state.1.iter().map(|behind| behind.level).min() {
                Some(Level::Read) => since.elapsed().clamp(Duration::from_millis(2), Duration::from_millis(200)),
                Some(_) => Duration::from_millis(2),
                None => left,
            };
            timeout(pause.min(left), self.wake.notified()).await.ok();
        }
        Ok(())
    }
}
