//! Keeping to a schedule that follows the periods, which are aligned to UTC.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

/// The next moment at which a period of that length begins.
pub fn next_boundary(period: Duration) -> Instant {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().expect("a clock past 1970");
    Instant::now() + period - Duration::from_nanos((since_epoch.as_nanos() % period.as_nanos()) as u64)
}

pub fn sleep_until(moment: Instant) {
    thread::sleep(moment.saturating_duration_since(Instant::now()));
}
