//! The upstream's clock, carried forward on this machine's monotonic one.

use std::{
    sync::atomic::{AtomicI64, Ordering::Relaxed},
    time::Instant,
};

use crate::value::Millis;

pub struct Clock {
    origin: Instant,
    /// The upstream's time at `origin`. Zero until the first reading, so that nothing has expired.
    offset: AtomicI64,
}

impl Clock {
    pub fn new() -> Self {
        Clock { origin: Instant::now(), offset: AtomicI64::new(0) }
    }

    fn since_origin(&self, instant: Instant) -> Millis {
        instant.duration_since(self.origin).as_millis() as Millis
    }

    pub fn now(&self) -> Millis {
        self.offset.load(Relaxed) + self.since_origin(Instant::now())
    }

    /// Takes in that the upstream read `time` between `asked` and `answered`.
    ///
    /// The clock moves only as far as that proves it wrong, so a slow answer cannot disturb it.
    pub fn observe(&self, time: Millis, asked: Instant, answered: Instant) {
        let (least, most) = (time - self.since_origin(answered), time - self.since_origin(asked) + 2);
        self.offset.store(self.offset.load(Relaxed).clamp(least, most), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn follows_the_upstream_and_ignores_a_slow_answer() {
        let clock = Clock::new();
        let at = |millis| clock.origin + Duration::from_millis(millis);
        clock.observe(5_000_010, at(9), at(10));
        assert_eq!(clock.offset.load(Relaxed), 5_000_000);
        clock.observe(5_000_100, at(90), at(9000));
        assert_eq!(clock.offset.load(Relaxed), 5_000_000);
        clock.observe(4_010_000, at(10_000), at(10_001));
        assert_eq!(clock.offset.load(Relaxed), 4_000_002);
    }
}
