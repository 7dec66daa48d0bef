//! The upstream's clock, carried forward between readings on this host's uptime.

mod judge;

use std::time::Duration;

use anyhow::{Context, Result};
use rustix::time::{ClockId, clock_gettime};

pub(super) use self::judge::Judge;
use self::judge::Reading;
pub use self::judge::{ClockDoubt, Jump};
use super::Upstream;
use crate::{
    doc,
    value::{Millis, Moment, TimeFormat},
};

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

impl Upstream {
    /// The time to store, and to destroy by. It is the upstream's, but does not follow a jump that is in doubt.
    pub fn now(&self) -> Millis {
        self.clock.load().trusted(millis(uptime()))
    }

    /// The time for a client's request.
    pub fn moment(&self) -> Moment {
        let (judge, uptime) = (self.clock.load(), millis(uptime()));
        Moment { shown: judge.shown(uptime), instead: judge.doubt().map(|_| judge.trusted(uptime)) }
    }

    /// What the upstream's clock shows at an uptime of this host.
    pub fn clock_at(&self, uptime: Duration) -> Millis {
        self.clock.load().shown(millis(uptime))
    }

    /// Why nothing may be destroyed for its age just now, if that is so.
    pub fn clock_doubt(&self) -> Option<ClockDoubt> {
        self.clock.load().doubt()
    }

    pub fn ensure_trusted_clock(&self) -> Result<()> {
        self.clock_doubt().map_or(Ok(()), |doubt| Err(anyhow::Error::msg(doubt)))
    }

    /// Corrects [`Upstream::now`] by a reading of the upstream's clock. The same reply tells of an election.
    pub async fn read_clock(&self) -> Result<()> {
        let asked = millis(uptime());
        let hello = self.run("admin", doc! { "hello": 1 }).await?;
        self.elections.note_hello(hello.as_doc());
        // The open-source DocumentDB gives a number.
        let time = hello.as_doc().get("localTime").and_then(|time| TimeFormat::Date.read(time).or(time.as_int()));
        let upstream = time.context("the upstream does not tell its time")?;
        let host = jiff::Timestamp::now().as_millisecond();
        let reading = Reading { upstream, host, asked, answered: millis(uptime()) };
        self.update_clock(|judge| judge.observe(reading));
        Ok(())
    }

    /// Takes in what the catalog knows from before this process started: the latest time that a proxy stored,
    /// and a jump that one saw.
    pub fn recall_clock(&self, last_stored: Option<Millis>, jump: Option<Jump>) {
        self.update_clock(|judge| judge.recall(last_stored, jump, millis(uptime())));
    }

    /// Trusts the upstream's clock as it is after `jump`, because an operator says that it is right.
    pub fn accept_clock(&self, jump: Jump) {
        self.update_clock(|judge| judge.accept(jump));
    }

    fn update_clock(&self, change: impl Fn(&mut Judge)) {
        let before = self.clock.rcu(|old| {
            let mut new = **old;
            change(&mut new);
            new
        });
        let kind = |doubt: Option<ClockDoubt>| doubt.as_ref().map(std::mem::discriminant);
        match self.clock_doubt() {
            doubt if kind(doubt) == kind(before.doubt()) => {}
            Some(doubt) => tracing::warn!("{doubt}"),
            None => tracing::info!("the database's clock is trusted again, and expiry goes on"),
        }
    }
}
