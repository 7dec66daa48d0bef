//! Measuring how far away a server is.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use crate::model::Distance;

/// The nanoseconds of the quickest answer that a server has given on any socket. No round trip to it takes longer, and
/// a busy moment of either host does not make it seem far.
pub(super) struct QuickestAnswer(AtomicU64);

impl Default for QuickestAnswer {
    fn default() -> Self {
        QuickestAnswer(u64::MAX.into())
    }
}

impl QuickestAnswer {
    pub fn note(&self, time: Duration) {
        let nanos = time.as_nanos() as u64;
        if nanos < self.0.load(Relaxed) {
            self.0.fetch_min(nanos, Relaxed);
        }
    }

    /// Zero until the server has answered.
    pub fn distance(&self) -> Distance {
        Distance(Duration::from_nanos(Some(self.0.load(Relaxed)).filter(|nanos| *nanos < u64::MAX).unwrap_or(0)))
    }
}
