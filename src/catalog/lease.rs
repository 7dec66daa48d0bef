//! Leases: how this proxy keeps its own and acknowledges changes under it, and how it judges the others'.
//!
//! Both go by the host's uptime, so a clock that jumps cannot lengthen a lease. Only the age that a renewal has when it
//! is first seen is taken from wall clocks, and two of them must agree on it.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicI64, AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use bson::{DateTime, Document, doc};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::time::{sleep, timeout};

use super::{Catalog, Level, NewerFormat, find_all, pin::VersionInUse, with_timeout};
use crate::{
    model::{Format, ProxyId},
    upstream::uptime,
    value::Millis,
};

const POLL: Duration = Duration::from_millis(100);

/// One proxy's document in the collection `leases`.
#[derive(Deserialize)]
pub struct LeaseRecord {
    #[serde(rename = "_id")]
    pub id: ProxyId,
    /// By the upstream's clock.
    pub renewed: DateTime,
    /// The holder's trusted time at the renewal. The first release does not write it.
    pub(super) time: Option<Millis>,
    /// The holder's own wall clock at the renewal. The first release does not write it.
    host_time: Option<Millis>,
    #[serde(default)]
    pub(super) trusts_clock: bool,
    millis: Millis,
    /// It is a proxy, and no subcommand.
    pub serves: bool,
    /// The newest format that the holder can read.
    #[serde(default)]
    pub format: Format,
    pub(super) epoch: i64,
    pub(super) behind: Vec<VersionInUse>,
    /// False only once the lease is known to have gone unrenewed for its whole length.
    #[serde(skip)]
    pub is_live: bool,
}

impl LeaseRecord {
    pub(super) fn length(&self) -> Duration {
        Duration::from_millis(self.millis.unsigned_abs())
    }

    /// How long ago it was renewed at least, by the upstream's clock and by the hosts' clocks alike.
    fn age(&self, now: WallClocks) -> Duration {
        let by_hosts = self.host_time.map_or(0, |then| now.host - then);
        Duration::from_millis(by_hosts.min(now.upstream - self.renewed.timestamp_millis()).max(0).unsigned_abs())
    }

    /// Whether the lease runs at `shown` by its own dates. That is for a report, which cannot wait and watch.
    pub fn looks_live(&self, shown: Millis) -> bool {
        self.is_live && self.renewed.timestamp_millis() + self.millis > shown
    }
}

#[derive(Clone, Copy)]
struct WallClocks {
    upstream: Millis,
    host: Millis,
}

fn host_time() -> Millis {
    DateTime::now().timestamp_millis()
}

/// The times in a lease, of which one changes with each renewal.
type Renewal = (DateTime, Option<Millis>);

/// The latest renewal of each proxy that this process has seen, and the uptime by which that has run out.
#[derive(Default)]
struct SeenRenewals(HashMap<ProxyId, (Renewal, Duration)>);

impl SeenRenewals {
    /// Marks the live ones of `leases`, which were read between the uptimes `asked` and `answered`. `clocks` are those
    /// at `asked`, unless they are in doubt.
    fn judge(&mut self, leases: &mut [LeaseRecord], asked: Duration, answered: Duration, clocks: Option<WallClocks>) {
        let earlier = std::mem::take(&mut self.0);
        for lease in leases {
            let renewal = (lease.renewed, lease.time);
            let known = earlier.get(&lease.id).filter(|(seen, _)| *seen == renewal).map(|(_, end)| *end);
            let age = clocks.map_or(Duration::ZERO, |clocks| lease.age(clocks));
            let end = known.unwrap_or((answered + lease.length()).saturating_sub(age));
            lease.is_live = asked < end;
            self.0.insert(lease.id, (renewal, end));
        }
    }
}

pub(super) struct Lease {
    length: Duration,
    /// An uptime, in microseconds.
    valid_until: AtomicU64,
    /// The same by this host's wall clock. If all clocks jump ahead together, others take the lease for dead.
    valid_until_on_host: AtomicI64,
    /// The [`Catalog::elections`] under which it was renewed. A later primary may lack the renewal.
    elections: AtomicU64,
    /// Counts the times that the lease was taken anew.
    term: AtomicU64,
    others: Mutex<SeenRenewals>,
}

impl Lease {
    pub fn new(length: Duration) -> Self {
        let (valid_until, valid_until_on_host, elections, term, others) = Default::default();
        Lease { length, valid_until, valid_until_on_host, elections, term, others }
    }

    fn term(&self, elections: u64) -> Option<u64> {
        let is_valid = (uptime().as_micros() as u64) < self.valid_until.load(SeqCst)
            && host_time() < self.valid_until_on_host.load(SeqCst)
            && elections == self.elections.load(SeqCst);
        is_valid.then(|| self.term.load(SeqCst))
    }

    /// The last fifth of a lease goes unused, so that a write sent under it has time to arrive.
    fn margin(&self) -> Duration {
        self.length / 5
    }

    /// `asked` and `asked_on_host` are the uptime and the wall clock at which the renewal was sent.
    fn extend(&self, asked: Duration, asked_on_host: Millis, elections: u64) {
        if self.term(elections).is_none() {
            self.term.fetch_add(1, SeqCst);
        }
        let usable = self.length - self.margin();
        self.valid_until.store((asked + usable).as_micros() as u64, SeqCst);
        self.valid_until_on_host.store(asked_on_host + usable.as_millis() as Millis, SeqCst);
        self.elections.store(elections, SeqCst);
    }
}

impl Catalog {
    pub async fn leases(&self) -> Result<Vec<LeaseRecord>> {
        let (asked, clocks) = (uptime(), WallClocks { upstream: self.upstream.now(), host: host_time() });
        let mut leases = find_all(self.unreplicated("leases").find(doc! {}).projection(doc! { "report": 0 })).await?;
        let clocks = self.upstream.clock_doubt().is_none().then_some(clocks);
        self.lease.others.lock().judge(&mut leases, asked, uptime(), clocks);
        Ok(leases)
    }

    pub async fn live_proxies(&self) -> Result<Vec<ProxyId>> {
        Ok(self.leases().await?.iter().filter(|lease| lease.is_live).map(|lease| lease.id).collect())
    }

    pub fn lease_length(&self) -> Duration {
        self.lease.length
    }

    /// A number that stays the same for as long as this proxy has its lease without a break; none without a lease.
    pub fn term(&self) -> Option<u64> {
        self.lease.term(self.elections())
    }

    /// A time, by the clock that `$$NOW` reads, until which the other proxies are sure to wait for `pin`. Without
    /// a lease they do not wait, and this is only a time by which a write should arrive.
    pub fn lease_end(&self, pin: &super::Pin) -> Millis {
        let valid_until = match self.covers(pin) {
            true => Duration::from_micros(self.lease.valid_until.load(SeqCst)),
            false => uptime() + self.lease.length / 2,
        };
        self.upstream.clock_at(valid_until + self.lease.margin() / 2)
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
        let unrenewed = doc! { "_id": lease.id, "renewed": lease.renewed, "time": lease.time };
        with_timeout(self.unreplicated::<Document>("leases").delete_one(unrenewed)).await.map(drop)
    }

    /// Gives up the lease, so that no change waits for it. [`Catalog::keep_lease`] must have stopped.
    pub async fn resign(&self) -> Result<()> {
        self.lease.valid_until.store(0, SeqCst);
        if self.pins.lock().iter().any(|(_, pinned)| pinned.level == Level::Write) {
            self.record_late_writes().await?;
        }
        with_timeout(self.unreplicated::<Document>("leases").delete_one(doc! { "_id": self.id })).await.map(drop)
    }

    /// The epoch that this proxy has seen, and the older versions that it still uses. The epoch is read first, so
    /// that each change it covers is in the snapshot with which the pins are compared.
    fn acknowledgement(&self) -> (i64, Vec<VersionInUse>) {
        (self.epoch.load(SeqCst), self.old_versions_in_use())
    }

    /// Takes or extends the lease.
    ///
    /// The lease is written before the catalog is read, and a change is stored before the leases
    /// are read. So either this proxy sees the change, or the change waits for this proxy.
    pub async fn renew(&self) -> Result<()> {
        self.check_clock().await?;
        let elections = self.elections();
        if self.is_doubtful() {
            // The epoch may have gone back, and a higher one would acknowledge changes that are yet to come.
            self.refresh().await?;
        }
        let (asked, asked_on_host) = (uptime(), host_time());
        let (epoch, behind) = self.acknowledgement();
        let millis = self.lease.length.as_millis() as Millis;
        let renewal = doc! {
            "$set": {
                "millis": millis,
                "serves": self.serves.load(SeqCst),
                "format": i64::from(Format::NEWEST.0),
                "epoch": epoch,
                "behind": bson::serialize_to_bson(&behind)?,
                "time": self.upstream.now(),
                "host_time": asked_on_host,
                "trusts_clock": self.upstream.clock_doubt().is_none(),
            },
            "$currentDate": { "renewed": true },
        };
        let leases = self.db.collection::<Document>("leases");
        with_timeout(leases.update_one(doc! { "_id": self.id }, renewal).upsert(true)).await?;
        self.refresh_if_announced().await?;
        self.lease.extend(asked, asked_on_host, elections);
        Ok(())
    }

    /// Keeps the lease and acknowledges changes. Ends only if the catalog becomes unreadable for good.
    pub async fn keep_lease(self: Arc<Self>) -> anyhow::Error {
        let keep = async {
            let mut failing = false;
            loop {
                let next_renewal = Instant::now() + self.lease.length / 4;
                let outcome = async {
                    if self.lease.term.load(SeqCst) == 0 {
                        self.store_format().await?;
                        self.join_clock().await?;
                    }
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
        tokio::select! { error = keep => error, never = self.listen() => never, never = self.watch_majority() => never }
    }

    /// Keeps the acknowledgement in the lease up to date until the next renewal.
    async fn acknowledge_until(&self, end: Instant) -> Result<()> {
        let (mut reported, mut since) = (None, Instant::now());
        while let Some(left) = end.checked_duration_since(Instant::now()).filter(|_| self.term().is_some()) {
            let state = self.acknowledgement();
            if reported.as_ref() != Some(&state) {
                let update = doc! { "$set": { "epoch": state.0, "behind": bson::serialize_to_bson(&state.1)? } };
                with_timeout(self.unreplicated::<Document>("leases").update_one(doc! { "_id": self.id }, update))
                    .await?;
                (reported, since) = (Some(state.clone()), Instant::now());
            }
            // Most reads end at once, but a cursor can stay for minutes.
            let pause = match state.1.iter().map(|behind| behind.level).min() {
                Some(Level::Read) => since.elapsed().clamp(Duration::from_millis(2), Duration::from_millis(200)),
                Some(_) => Duration::from_millis(2),
                None => left,
            };
            tokio::select! {
                _ = timeout(pause.min(left), self.wake.notified()) => {}
                () = self.upstream.elections.next() => {}
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lease_is_dead_once_it_has_been_watched_unrenewed_whatever_its_date() {
        const YEAR: i64 = 365 * 86_400_000;
        let (id, mut seen) = (ProxyId::new(), SeenRenewals::default());
        for (case, renewed, time, asked, answered, is_live) in [
            ("first seen, with a date long past", -YEAR, None, 0, 2, true),
            ("counted from the answer, and up to the question", -YEAR, None, 11, 20, true),
            ("not renewed", -YEAR, None, 12, 21, false),
            ("renewed, with a date far ahead", YEAR, Some(1_i64), 30, 30, true),
            ("renewed while the upstream's clock stands still", YEAR, Some(2), 40, 40, true),
            ("not renewed, with a date far ahead", YEAR, Some(2), 50, 50, false),
        ] {
            let stored = doc! {
                "_id": id, "renewed": DateTime::from_millis(renewed), "time": time,
                "millis": 10_000, "serves": true, "epoch": 0, "behind": [],
            };
            let mut leases: [LeaseRecord; 1] = [bson::deserialize_from_document(stored).unwrap()];
            seen.judge(&mut leases, Duration::from_secs(asked), Duration::from_secs(answered), None);
            assert_eq!(leases[0].is_live, is_live, "{case}");
        }
    }

    #[test]
    fn lease_is_dead_at_first_sight_only_if_two_clocks_say_so() {
        for (case, host_time, upstream, host, is_live) in [
            ("old by both", Some(0_i64), 11_000, 11_000, false),
            ("not yet run out", Some(0), 9000, 9000, true),
            ("the upstream's clock has jumped", Some(0), 99_000, 1000, true),
            ("this host's clock is ahead", Some(0), 1000, 99_000, true),
            ("held by the first release", None, 99_000, 99_000, true),
        ] {
            let stored = doc! {
                "_id": ProxyId::new(), "renewed": DateTime::from_millis(0), "host_time": host_time,
                "millis": 10_000, "serves": true, "epoch": 0, "behind": [],
            };
            let mut leases: [LeaseRecord; 1] = [bson::deserialize_from_document(stored).unwrap()];
            let now = Duration::from_secs(500);
            SeenRenewals::default().judge(&mut leases, now, now, Some(WallClocks { upstream, host }));
            assert_eq!(leases[0].is_live, is_live, "{case}");
        }
    }
}
