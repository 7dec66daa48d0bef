//! Why the last attempt at maintenance did not get through, as the proxy that made it tells the others.

use serde::{Deserialize, Serialize};

use crate::value::Millis;

/// A delay that no attempt has confirmed for this long has ended, or its proxy has died.
const FORGOTTEN_AFTER: Millis = 10_000;
/// The length of the first drain. Later ones are longer, and so are the pauses between them.
const FIRST_DRAIN: Millis = 3000;
/// Drains start short again after this. The last is then longer than the server lets a transaction live.
const DRAIN_CYCLE: Millis = 64 * FIRST_DRAIN;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum DelayCause {
    #[error(
        "Rolls and drops wait for open transactions. New ones are held back until those have ended. \
         `db.currentOp()` lists them."
    )]
    Transactions,
    #[error(
        "Rolls and drops wait for a write that does not end, or for a proxy that does not answer. \
         `db.currentOp()` shows such a write; restart such a proxy."
    )]
    SlowProxy,
    #[error("A drop waits for a cursor or a transaction that still reads the period, for ten minutes at most.")]
    Readers,
    #[error(
        "Rolls wait until the last writes of a proxy that died can no longer arrive, which takes 30 leases. \
         They then go on by themselves."
    )]
    LateWrites,
    #[error("Expiry drops nothing while no majority of the replica set takes writes. Bring a secondary back.")]
    NoMajority,
    #[error("Rolls and drops wait for an index build. Let it end, or abort it with `dropIndexes`.")]
    IndexBuild,
    #[error("Rolls wait, since the cluster is near its limit on collections. Drop some, or lengthen `period`.")]
    CollectionLimit,
    #[error("Maintenance failed and will be tried again. The proxies' logs have the cause.")]
    Failure,
}

/// Only a hint: version 0.1.0 ignores and erases it, which costs a drain at most.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Delay {
    pub cause: DelayCause,
    pub since: Millis,
    confirmed: Millis,
}

impl Delay {
    /// The delay after an attempt at `now` that failed for `cause`.
    pub fn after(previous: Option<Delay>, cause: DelayCause, now: Millis) -> Self {
        let same = previous.filter(|previous| previous.cause == cause && previous.lasts(now));
        Delay { cause, since: same.map_or(now, |same| same.since), confirmed: now }
    }

    pub fn lasts(&self, now: Millis) -> bool {
        (now - self.confirmed).abs() < FORGOTTEN_AFTER
    }

    /// Whether it is too soon for any proxy to try for the lock again, since each try holds the writers up.
    pub fn is_lock_just_tried(&self, now: Millis) -> bool {
        let pause = if self.drains_transactions(now) { 400 } else { 2000 };
        self.cause == DelayCause::Transactions && (0..pause).contains(&(now - self.confirmed))
    }

    /// Whether transactions must wait before they first touch the collection, so that the open ones can end and
    /// maintenance gets its lock. Drains leave pauses, since one abandoned transaction can outlast several.
    pub fn drains_transactions(&self, now: Millis) -> bool {
        let elapsed = (now - self.since).max(0) % DRAIN_CYCLE / FIRST_DRAIN;
        let is_in_drain = elapsed.checked_ilog2().is_none_or(|log| log % 2 == 1);
        self.cause == DelayCause::Transactions && self.lasts(now) && is_in_drain
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drains_grow_until_one_outlasts_any_transaction() {
        let mut delay = None;
        let draining = (0..192).filter(|second| {
            let now = second * 1000;
            delay.insert(Delay::after(delay, DelayCause::Transactions, now)).drains_transactions(now)
        });
        let expected: Vec<_> = (0..3).chain(6..12).chain(24..48).chain(96..192).collect();
        assert_eq!(draining.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn drain_ends_when_no_attempt_confirms_it() {
        let delay = Delay::after(None, DelayCause::Transactions, 0);
        assert!(delay.drains_transactions(9000) && !delay.drains_transactions(10_000));
        assert!(!Delay::after(None, DelayCause::SlowProxy, 0).drains_transactions(0));
    }
}
