//! What `max_size` asks of maintenance, and what it has cost so far.
//!
//! A period *expires early* at one moment of the upstream's clock. From then on it is judged as at the end of time, so
//! only the documents that never expire are live in it. It is then retired like any other.

use serde::{Deserialize, Serialize};

use super::{CLOCK_MARGIN, Layout};
use crate::value::Millis;

/// The start of the year 9000, after every time that any format can state in the calendar.
pub const END_OF_TIME: Millis = 221_845_392_000_000;

/// What the latest measurement of the periods calls for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trimming {
    /// The open period, if it has its share of the cap and is to be closed.
    pub full: Option<String>,
    /// The oldest periods, which are to expire early.
    pub surplus: Vec<String>,
    pub overflow: Option<Overflow>,
}

/// Why a collection stays over its cap.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum Overflow {
    #[error("Documents that never expire fill `max_size`. Raise it, delete some, or give them a time and a retention.")]
    Permanent,
    #[error(
        "Over `max_size`: the oldest period is so large that it goes only once the others fill 70% of the cap. \
         `mongoroll period drop` drops it now."
    )]
    LargePeriod,
}

/// How far early expiry has reached.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trimmed {
    /// No document that was written after this has expired early.
    pub written_until: Millis,
    /// The latest time of those that have, future ones aside.
    pub dated_until: Millis,
}

impl Trimming {
    pub(super) fn is_default(&self) -> bool {
        *self == Trimming::default()
    }
}

impl Layout {
    /// Has the surplus periods expire at the time `at`.
    pub fn expire_surplus(&mut self, at: Millis) {
        for name in std::mem::take(&mut self.trimming.surplus) {
            let period = self.period(&name).filter(|period| period.expires_early_at.is_none());
            let Some((period, closed_at)) = period.and_then(|period| Some((period, period.closed_at?))) else {
                continue;
            };
            let latest = period.zone.as_ref().and_then(|zone| zone.times).map_or(closed_at, |times| times.latest);
            let before = self.trimmed.unwrap_or(Trimmed { written_until: Millis::MIN, dated_until: Millis::MIN });
            let (written_until, dated_until) =
                (closed_at.max(before.written_until), latest.min(closed_at).max(before.dated_until));
            self.trimmed = Some(Trimmed { written_until, dated_until });
            self.expire_early(&name, at);
        }
    }

    /// Has the period `name` expire at the time `at`, if it is closed and has no such time yet.
    pub fn expire_early(&mut self, name: &str, at: Millis) {
        let period = self.period(name).filter(|period| period.is_closed() && period.expires_early_at.is_none());
        let Some(period) = period else { return };
        // Its copies would bring documents back.
        if self.is_carried(period) {
            self.abandon_carry();
        }
        self.edit(name, |period| (period.expires_early_at, period.review_at) = (Some(at), Some(at + CLOCK_MARGIN)));
    }

    /// The time since which documents are kept, if `max_size` has made that later than the rule's retention would.
    pub fn kept_since(&self, now: Millis) -> Option<Millis> {
        let since = self.trimmed.filter(|_| self.rule.max_size.is_some())?.dated_until;
        (Some(since) > self.rule.edge_of_all(now)).then_some(since)
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        doc,
        model::testing::{layout, noon, rule},
        value::{DAY, Date},
    };

    #[test]
    fn at_its_moment_a_surplus_period_keeps_only_what_never_expires() {
        let keys =
            "max_size = '1GB'\nttl_field = 'ttl'\nretention_for = [{ match.audit = true, retention = 'forever' }]";
        let (mut layout, moment, ts) = (layout(keys, Vec::new(), 3), noon(2), Date(noon(0)));
        layout.trimming.surplus = vec!["p0".into(), "p2".into()];
        layout.expire_surplus(moment);

        let is_live = |doc, period: usize, now| layout.rule.is_live(doc, layout.cutoff(&layout.periods[period], now));
        let docs = [
            (doc! { "ts": ts }, false),
            (doc! { "ts": Date(noon(900)) }, false),
            (doc! { "ts": ts, "ttl": 86_400_000 }, false),
            (doc! { "ts": ts, "ttl": -1 }, true),
            (doc! { "ts": ts, "audit": true }, true),
            (doc! {}, true),
        ];
        for (doc, survives) in &docs {
            let verdicts = [(0, moment - 1), (0, moment), (2, moment)].map(|(at, now)| is_live(doc.as_doc(), at, now));
            assert_eq!(verdicts, [true, *survives, true], "{doc:?}");
        }
        assert_eq!(layout.kept_since(moment), Some(DAY - 1));
    }

    #[test]
    fn rule_that_keeps_for_ever_brings_back_nothing_that_has_expired_early() {
        let (mut layout, now, doc) = (layout("max_size = '1GB'", Vec::new(), 3), noon(2), doc! { "ts": Date(noon(0)) });
        layout.trimming.surplus = vec!["p0".into()];
        layout.expire_surplus(now);
        for keys in ["retention = 'forever'", "retention = '10d'", "retention = 'forever'"] {
            let new = rule(keys);
            if layout.rule.covers(&new) {
                layout.take_rule(new)
            } else {
                layout.lengthen(new, now)
            }
            let is_live = |at: usize| layout.rule.is_live(doc.as_doc(), layout.cutoff(&layout.periods[at], now));
            assert_eq!([0, 1].map(is_live), [false, true], "{keys}");
        }
    }
}
