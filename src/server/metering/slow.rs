//! The log of slow requests.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::shape;
use crate::upstream::{Kind, Request, Usage};

/// When the database stalls every request is slow, and the log must not make that worse.
const LINES_PER_SECOND: u32 = 20;

pub struct SlowLog {
    pub threshold: Duration,
    /// When the current second began, and how many slow requests it has seen.
    second: Mutex<(Instant, u32)>,
}

impl SlowLog {
    pub fn new(threshold: Duration) -> Self {
        SlowLog { threshold, second: Mutex::new((Instant::now(), 0)) }
    }

    fn admits(&self, now: Instant) -> bool {
        let mut second = self.second.lock();
        if now.duration_since(second.0) >= Duration::from_secs(1) {
            *second = (now, 0);
        }
        second.1 += 1;
        second.1 <= LINES_PER_SECOND
    }

    #[cold]
    pub fn write(&self, request: &Request, took: Duration, usage: Usage, succeeded: bool) {
        metrics::counter!("mongoroll_slow_requests_total").increment(1);
        if !self.admits(Instant::now()) {
            return;
        }
        let collection = match request.kind {
            Kind::GetMore => request.body().str("collection"),
            // Their first field may be a value, such as a user's name.
            Kind::Unrelated | Kind::Other | Kind::Authenticate => None,
            _ => request.target.as_str(),
        };
        let namespace = collection.map_or_else(|| request.db.to_owned(), |name| format!("{}.{name}", request.db));
        tracing::info!(
            command = shape::clip(request.name),
            namespace = shape::clip(&namespace),
            shape = shape::of(request.message),
            millis = took.as_millis() as u64,
            database_millis = usage.waited.as_millis() as u64,
            periods_touched = usage.touched,
            periods_pruned = usage.pruned,
            succeeded,
            "slow request"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flood_is_cut_off_until_the_next_second() {
        let log = SlowLog::new(Duration::ZERO);
        let start = log.second.lock().0;
        let admitted = |millis| (0..100).filter(|_| log.admits(start + Duration::from_millis(millis))).count();
        assert_eq!([admitted(0), admitted(900), admitted(1000)], [20, 0, 20]);
    }
}
