//! Whether the upstream's clock can be trusted, and what the time is if it cannot. Pure.
//!
//! The clock is compared with two others. This host's uptime shows a jump, even one that every wall clock
//! makes together. This host's wall clock shows an error that was there before the proxy started.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::value::Millis;

/// A step up to this size is taken for a correction, and followed.
const LARGEST_CORRECTION: Millis = 1000;

/// One answer of the upstream. `asked` and `answered` are uptimes.
#[derive(Clone, Copy)]
pub struct Reading {
    pub upstream: Millis,
    /// This host's wall clock at `answered`.
    pub host: Millis,
    pub asked: Millis,
    pub answered: Millis,
}

/// A step of the upstream's clock, away from the trusted time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Jump {
    /// What the clock showed when the jump was noticed.
    pub to: Millis,
    /// Negative for a jump back.
    pub by: Millis,
}

impl Jump {
    /// Whether two proxies that measured these saw the same jump.
    pub fn is_like(self, other: Jump) -> bool {
        (self.by - other.by).abs() <= 2 * LARGEST_CORRECTION
    }

    /// Whether a clock that shows `shown` has made this jump, and not yet kept to it for as long as it was large.
    /// A jump that lasts longer is believed: a failover's few seconds pass by themselves, and a year does not.
    fn is_recent(self, shown: Millis) -> bool {
        (self.to - LARGEST_CORRECTION..self.to + self.by.abs()).contains(&shown)
    }
}

/// Why nothing may be destroyed for its age. It displays as the cause and the way out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClockDoubt {
    Jumped(Jump),
    /// The upstream's clock is this far ahead of this host's; negative if it is behind.
    Disagrees(Millis),
}

impl fmt::Display for ClockDoubt {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let size = |by: Millis| jiff::SignedDuration::from_secs((by.abs() + 500) / 1000);
        match *self {
            ClockDoubt::Jumped(Jump { by, .. }) => write!(
                f,
                "the database's clock has jumped {} by {:#}, so expiry destroys nothing; set that clock right, or if \
                 it is right now, run `mongoroll accept-clock`",
                if by > 0 { "ahead" } else { "back" },
                size(by),
            ),
            ClockDoubt::Disagrees(by) => write!(
                f,
                "the database's clock is {:#} {} this host's, so expiry destroys nothing; set the wrong clock right, \
                 or if it is this host's and must stay so, raise `max_clock_skew`",
                size(by),
                if by > 0 { "ahead of" } else { "behind" },
            ),
        }
    }
}

/// What a clock showed at uptime zero. A reading gives only bounds, since the answer takes time.
#[derive(Clone, Copy, Default)]
struct Offset {
    least: Millis,
    most: Millis,
}

impl Offset {
    fn exactly(offset: Millis) -> Self {
        Offset { least: offset, most: offset }
    }

    /// How far this is proven to be ahead of `other`; negative if it is behind.
    fn lead_over(self, other: Offset) -> Millis {
        (self.least - other.most).max(0) + (self.most - other.least).min(0)
    }

    /// Moved only as far as `seen` proves it wrong, so that a slow answer cannot disturb it.
    fn corrected_by(self, seen: Offset) -> Self {
        Offset { least: self.least.clamp(seen.least, seen.most), most: self.most.clamp(seen.least, seen.most) }
    }
}

#[derive(Clone, Copy)]
enum Trust {
    /// The two wall clocks have not agreed since this process started. The one that is nearer to the latest
    /// time in the catalog is taken to be right.
    Unconfirmed { last_stored: Option<Millis> },
    /// They have agreed, and the upstream's clock has kept step with the uptime since.
    Steady,
    /// The trusted time goes on from before the jump.
    Jumped { jump: Jump, before: Offset },
}

/// All offsets are zero until the first reading, so that nothing has expired.
#[derive(Clone, Copy)]
pub struct Judge {
    max_skew: Millis,
    upstream: Offset,
    host: Millis,
    trust: Trust,
}

impl Judge {
    pub fn new(max_skew: Millis) -> Self {
        Judge { max_skew, upstream: Offset::default(), host: 0, trust: Trust::Unconfirmed { last_stored: None } }
    }

    /// What the upstream's clock shows at `uptime`.
    pub fn shown(&self, uptime: Millis) -> Millis {
        self.upstream.least + uptime
    }

    /// What the time is at `uptime`, as far as can be known.
    pub fn trusted(&self, uptime: Millis) -> Millis {
        let (shown, host) = (self.shown(uptime), self.host + uptime);
        match self.trust {
            Trust::Unconfirmed { last_stored: Some(stored) } if host.abs_diff(stored) < shown.abs_diff(stored) => host,
            Trust::Unconfirmed { .. } | Trust::Steady => shown,
            Trust::Jumped { before, .. } => before.least + uptime,
        }
    }

    pub fn doubt(&self) -> Option<ClockDoubt> {
        match self.trust {
            Trust::Jumped { jump, .. } => Some(ClockDoubt::Jumped(jump)),
            _ => self.disagreement().map(ClockDoubt::Disagrees),
        }
    }

    fn disagreement(&self) -> Option<Millis> {
        Some(self.upstream.lead_over(Offset::exactly(self.host))).filter(|skew| skew.abs() > self.max_skew)
    }

    pub fn observe(&mut self, reading: Reading) {
        // Each uptime has been rounded down to a millisecond.
        let seen = Offset { least: reading.upstream - reading.answered, most: reading.upstream - reading.asked + 2 };
        let (last, has_stepped) = (self.upstream, seen.lead_over(self.upstream).abs() > LARGEST_CORRECTION);
        self.upstream = if has_stepped { seen } else { last.corrected_by(seen) };
        self.host = reading.host - reading.answered;
        let (shown, agrees) = (self.shown(reading.answered), self.disagreement().is_none());
        let after_step_from = |before: Offset| match seen.lead_over(before) {
            by if by.abs() > LARGEST_CORRECTION => Trust::Jumped { jump: Jump { to: shown, by }, before },
            _ => Trust::Steady,
        };
        self.trust = match self.trust {
            Trust::Unconfirmed { .. } if agrees => Trust::Steady,
            Trust::Steady if has_stepped => after_step_from(last),
            Trust::Jumped { before, .. } if has_stepped => after_step_from(before),
            Trust::Jumped { jump, .. } if agrees && !jump.is_recent(shown) => Trust::Steady,
            unchanged => unchanged,
        };
    }

    pub fn recall(&mut self, last_stored: Option<Millis>, jump: Option<Jump>, uptime: Millis) {
        self.trust = match (self.trust, jump.filter(|jump| jump.is_recent(self.shown(uptime)))) {
            (Trust::Unconfirmed { .. } | Trust::Steady, Some(jump)) => {
                Trust::Jumped { jump, before: Offset::exactly(self.upstream.least - jump.by) }
            }
            (Trust::Unconfirmed { .. }, None) => Trust::Unconfirmed { last_stored },
            (unchanged, _) => unchanged,
        };
    }

    pub fn accept(&mut self, accepted: Jump) {
        if matches!(self.trust, Trust::Jumped { jump, .. } if jump.is_like(accepted)) {
            self.trust = Trust::Steady;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Millis = 1000;
    const MINUTE: Millis = 60 * SECOND;
    const YEAR: Millis = 365 * 24 * 60 * MINUTE;
    /// The true time at uptime zero.
    const BOOT: Millis = 57 * YEAR;

    /// At this uptime, the upstream's clock and this host's are off by so much.
    type Errors = (Millis, Millis, Millis);

    fn read(judge: &mut Judge, (uptime, upstream, host): Errors) {
        let (upstream, host) = (BOOT + uptime + upstream, BOOT + uptime + host);
        judge.observe(Reading { upstream, host, asked: uptime, answered: uptime });
    }

    fn after(max_skew: Millis, readings: &[Errors]) -> Judge {
        let mut judge = Judge::new(max_skew);
        readings.iter().for_each(|errors| read(&mut judge, *errors));
        judge
    }

    /// The kind of doubt, and by how much the trusted time is off.
    fn verdict(judge: &Judge) -> (&'static str, Millis) {
        let doubt = match judge.doubt() {
            None => "none",
            Some(ClockDoubt::Jumped(_)) => "jumped",
            Some(ClockDoubt::Disagrees(_)) => "disagrees",
        };
        (doubt, (judge.trusted(0) - BOOT) / 10 * 10)
    }

    #[test]
    fn running_proxy_keeps_the_time_through_a_jump_until_it_is_settled() {
        let cases: [(&str, &[Errors], _); 14] = [
            ("a correction", &[(SECOND, 900, 0)], ("none", 900)),
            ("ahead", &[(SECOND, YEAR, 0)], ("jumped", 0)),
            ("back", &[(SECOND, -YEAR, 0)], ("jumped", 0)),
            ("ahead, and right again", &[(SECOND, YEAR, 0), (11 * SECOND, 0, 0)], ("none", 0)),
            ("back, and right again", &[(SECOND, -YEAR, 0), (11 * SECOND, 0, 0)], ("none", 0)),
            ("ahead twice", &[(SECOND, YEAR, 0), (2 * SECOND, 2 * YEAR, 0)], ("jumped", 0)),
            ("both clocks at once", &[(SECOND, YEAR, YEAR), (600 * MINUTE, YEAR, YEAR)], ("jumped", 0)),
            ("this host's first", &[(SECOND, 0, YEAR), (2 * SECOND, YEAR, YEAR)], ("jumped", 0)),
            ("only this host's", &[(SECOND, 0, YEAR)], ("disagrees", 0)),
            ("a failover, just now", &[(SECOND, 5000, 0), (5 * SECOND, 5000, 0)], ("jumped", 0)),
            ("a failover, a while ago", &[(SECOND, 5000, 0), (7 * SECOND, 5000, 0)], ("none", 5000)),
            ("a failover back", &[(SECOND, -5000, 0), (7 * SECOND, -5000, 0)], ("none", -5000)),
            ("lasting, and not confirmed", &[(SECOND, 5 * MINUTE, 0), (YEAR, 5 * MINUTE, 0)], ("jumped", 0)),
            ("a suspended host", &[(YEAR, 0, 0)], ("none", 0)),
        ];
        for (case, readings, expected) in cases {
            let judge = after(MINUTE, &[&[(0, 0, 0)], readings].concat());
            assert_eq!(verdict(&judge), expected, "{case}");
            let error = readings.last().unwrap().1;
            assert!((judge.shown(0) - BOOT - error).abs() <= 2, "{case}: clients must see the upstream's time");
        }
    }

    #[test]
    fn starting_proxy_asks_the_catalog_which_clock_is_right() {
        let (yesterday, ahead) = (Some(BOOT - YEAR / 365), Jump { to: BOOT + YEAR - SECOND, by: YEAR });
        let back = Jump { to: BOOT - YEAR - SECOND, by: -YEAR };
        for (case, upstream, host, stored, jump, expected) in [
            ("both are right", 0, 30 * SECOND, yesterday, None, ("none", 0)),
            ("the upstream is ahead", YEAR, 0, yesterday, None, ("disagrees", 0)),
            ("the upstream is behind", -YEAR, 0, yesterday, None, ("disagrees", 0)),
            ("this host is ahead", 0, YEAR, yesterday, None, ("disagrees", 0)),
            ("this host is behind", 0, -YEAR, yesterday, None, ("disagrees", 0)),
            ("a new catalog", 0, -YEAR, None, None, ("disagrees", 0)),
            ("both have jumped ahead", YEAR, YEAR, yesterday, Some(ahead), ("jumped", 0)),
            ("both have jumped back", -YEAR, -YEAR, yesterday, Some(back), ("jumped", 0)),
            ("a jump ahead is over", 0, 0, yesterday, Some(ahead), ("none", 0)),
            ("a jump back is over", 0, 0, yesterday, Some(back), ("none", 0)),
        ] {
            let mut judge = after(MINUTE, &[(0, upstream, host)]);
            judge.recall(stored, jump, 0);
            assert_eq!(verdict(&judge), expected, "{case}");
            read(&mut judge, (SECOND, 0, 0));
            assert_eq!(verdict(&judge), ("none", 0), "{case}, and then both are set right");
        }
    }

    #[test]
    fn host_that_may_be_skewed_still_notices_a_jump() {
        assert_eq!(verdict(&after(4 * YEAR, &[(0, 0, 3 * YEAR)])), ("none", 0));
        assert_eq!(verdict(&after(4 * YEAR, &[(0, 0, 3 * YEAR), (SECOND, YEAR, 3 * YEAR)])), ("jumped", 0));
    }

    #[test]
    fn operator_accepts_one_jump_and_no_other() {
        let mut judge = after(MINUTE, &[(0, 0, 0), (SECOND, YEAR, YEAR)]);
        judge.accept(Jump { to: BOOT, by: MINUTE });
        assert_eq!(verdict(&judge), ("jumped", 0));
        judge.accept(Jump { to: BOOT, by: YEAR + 20 });
        assert_eq!(verdict(&judge), ("none", YEAR));
    }

    #[test]
    fn slow_answer_is_no_jump_and_does_not_move_the_clock() {
        let slow = |asked| Reading { upstream: BOOT + asked, host: BOOT + asked + 9000, asked, answered: asked + 9000 };
        let mut judge = Judge::new(MINUTE);
        judge.observe(slow(0));
        read(&mut judge, (10 * SECOND, 0, 0));
        judge.observe(slow(11 * SECOND));
        assert_eq!((judge.doubt(), judge.shown(0)), (None, BOOT));
    }
}
