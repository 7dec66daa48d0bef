//! The upstream's clock, carried forward between readings on this host's uptime.

mod judge;

use std::time::Duration;

use arc_swap::ArcSwap;
use rustix::time::{ClockId, clock_gettime};

pub use self::judge::{ClockDoubt, Jump};
use self::judge::{Judge, Reading};
use crate::value::{Millis, Moment};

/// The time since this host started. Nobody can set it, and unlike an `Instant` it goes on while the host is suspended.
pub fn uptime() -> Duration {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    const CLOCK: ClockId = ClockId::Boottime;
    // On macOS this clock counts sleep, and `Instant` uses another.
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    const CLOCK: ClockId = ClockId::Monotonic;
    Duration::try_from(clock_gettime(CLOCK)).unwrap_or_default()
}

fn millis(uptime: Duration) -> Millis {
    uptime.as_millis() as Millis
}

pub struct Clock(ArcSwap<Judge>);

impl Clock {
    /// `max_skew` is how far this host's clock may be from the upstream's.
    pub fn new(max_skew: Duration) -> Self {
        Clock(ArcSwap::from_pointee(Judge::new(millis(max_skew))))
    }

    pub(super) fn moment(&self) -> Moment {
        let (judge, uptime) = (self.0.load(), millis(uptime()));
        Moment { shown: judge.shown(uptime), instead: judge.doubt().map(|_| judge.trusted(uptime)) }
    }

    /// What the upstream's clock shows at an uptime of this host.
    pub fn shown_at(&self, uptime: Duration) -> Millis {
        self.0.load().shown(millis(uptime))
    }

    pub(super) fn trusted(&self) -> Millis {
        self.0.load().trusted(millis(uptime()))
    }

    pub(super) fn doubt(&self) -> Option<ClockDoubt> {
        self.0.load().doubt()
    }

    /// Takes in that the upstream has just answered with `time`, when asked at the uptime `asked`.
    pub(super) fn observe(&self, time: Millis, asked: Duration) {
        let host = jiff::Timestamp::now().as_millisecond();
        let reading = Reading { upstream: time, host, asked: millis(asked), answered: millis(uptime()) };
        self.update(|judge| judge.observe(reading));
    }

    /// Takes in what the catalog knows from before this process started: the latest time that a proxy stored,
    /// and a jump that one saw.
    pub fn recall(&self, last_stored: Option<Millis>, jump: Option<Jump>) {
        self.update(|judge| judge.recall(last_stored, jump, millis(uptime())));
    }

    /// Trusts the upstream's clock as it is after `jump`, because an operator says that it is right.
    pub fn accept(&self, jump: Jump) {
        self.update(|judge| judge.accept(jump));
    }

    fn update(&self, change: impl Fn(&mut Judge)) {
        let before = self.0.rcu(|old| {
            let mut new = **old;
            change(&mut new);
            new
        });
        let kind = |doubt: Option<ClockDoubt>| doubt.as_ref().map(std::mem::discriminant);
        match self.doubt() {
            doubt if kind(doubt) == kind(before.doubt()) => {}
            Some(doubt) => tracing::warn!("{doubt}"),
            None => tracing::info!("the database's clock is trusted again, and expiry goes on"),
        }
    }
}
