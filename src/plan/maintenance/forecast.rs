//! When the survivors of a period will expire, and so whether to wait for them, copy them, or sweep around them.
//!
//! Copying a document costs the server less than deleting one. So survivors are copied once they are at most half of a
//! period, and each is then copied about twice at most, however its period shrinks.

use crate::{
    model::{Cutoff, Rule},
    value::{Doc, Millis},
};

/// So few survivors are not worth waiting for.
const NEGLIGIBLE: i64 = 16;
/// Survivors are not copied if three in four of them expire within this many period lengths.
const SOON_IN_PERIODS: Millis = 2;
/// A period of survivors that has this many documents is small, whatever the other periods have.
const SMALL: i64 = 100_000;

pub struct Forecast {
    now: Millis,
    /// When each live document that was read expires, in order.
    ends: Vec<Millis>,
    /// For how many of the period's documents each of those stands.
    weight: f64,
    documents: i64,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// Leave the period alone until this time.
    Wait(Millis),
    Copy,
    /// Neither would spare deleting the expired documents one by one.
    TooMany,
}

impl Forecast {
    /// From all `survivors` of a period that has so many `documents`.
    pub fn exact<'a>(rule: &Rule, cutoff: Cutoff, survivors: impl Iterator<Item = Doc<'a>>, documents: i64) -> Self {
        let live = survivors.filter(|doc| rule.is_live(*doc, cutoff));
        let mut ends: Vec<_> = live.map(|doc| rule.end_of(doc).unwrap_or(Millis::MAX)).collect();
        ends.sort_unstable();
        Forecast { now: cutoff.now, documents: documents.max(ends.len() as i64), ends, weight: 1.0 }
    }

    /// From a random `sample` of its documents.
    pub fn sampled(rule: &Rule, cutoff: Cutoff, sample: Doc, documents: i64) -> Self {
        let weight = documents as f64 / sample.docs().count().max(1) as f64;
        Forecast { weight, ..Forecast::exact(rule, cutoff, sample.docs(), documents) }
    }

    pub fn survivors(&self) -> i64 {
        (self.ends.len() as f64 * self.weight) as i64
    }

    /// When the next document expires, if one does.
    pub fn next_end(&self) -> Option<Millis> {
        self.ends.first().copied().filter(|end| *end != Millis::MAX)
    }

    /// The first time at which at most so many documents are live.
    fn time_of(&self, survivors: i64) -> Millis {
        let expired = self.ends.len().saturating_sub((survivors as f64 / self.weight) as usize);
        expired.checked_sub(1).map_or(self.now, |last| self.ends[last])
    }

    /// For periods of this `length`, if the period need not wait beyond the time `patience`.
    pub fn verdict(&self, length: Millis, patience: Millis) -> Verdict {
        let (survivors, half) = (self.survivors(), self.documents / 2);
        let soon = patience.min(self.now + SOON_IN_PERIODS * length);
        let is_worth_waiting = survivors > NEGLIGIBLE.max(self.documents / NEGLIGIBLE);
        if is_worth_waiting && self.time_of(survivors / 4) <= soon {
            Verdict::Wait(self.ends[..self.ends.partition_point(|end| *end <= soon)].last().copied().unwrap_or(soon))
        } else if survivors <= half {
            Verdict::Copy
        } else if is_worth_waiting && self.time_of(half) <= patience {
            Verdict::Wait(self.time_of(half))
        } else {
            Verdict::TooMany
        }
    }

    /// Whether the period of survivors that comes just before, with so many documents, is to be copied along with
    /// `copied` others. Sizes then halve from each such period to the next, so there are few of them, and a document is
    /// copied once for each doubling. One that is larger than the period under review is left alone.
    pub fn takes_along(&self, earlier: i64, copied: i64) -> bool {
        earlier <= 2 * copied && earlier <= self.documents.max(SMALL)
    }
}

#[cfg(test)]
mod tests {
    use super::{Verdict::*, *};
    use crate::{
        doc,
        model::testing::rule,
        value::{ArrayBuf, DAY, Date},
    };

    /// At time zero, for a period of a million documents of which each thousandth expires on the day that `day` gives.
    fn forecast(day: impl Fn(i64) -> Option<i64>) -> Forecast {
        let sample: ArrayBuf = (0..1000).map(|at| doc! { "ts": day(at).map(|day| Date(day * DAY)) }).collect();
        let rule = rule("retention = '0s'");
        Forecast::sampled(&rule, rule.cutoff(0), sample.as_doc(), 1_000_000)
    }

    #[test]
    fn survivors_are_copied_when_that_is_cheaper_than_sweeping_and_waiting_gains_little() {
        // How many in a thousand survive, and until which day.
        for (survivors, until, expected) in [
            (50, None, Copy),
            (50, Some(1), Copy),
            (500, Some(20), Copy),
            (400, Some(2), Wait(2 * DAY)),
            (600, Some(20), Wait(20 * DAY)),
            (600, Some(40), TooMany),
            (600, None, TooMany),
        ] {
            let forecast = forecast(|at| if at < survivors { until } else { Some(-1) });
            assert_eq!(forecast.verdict(DAY, 32 * DAY), expected, "{survivors} until {until:?}");
        }
        assert_eq!(forecast(|at| Some(1 + at / 50)).verdict(DAY, 32 * DAY), Wait(10 * DAY));
        assert_eq!(forecast(|_| Some(1)).verdict(DAY, 0), TooMany);
    }

    #[test]
    fn merging_keeps_periods_of_survivors_few_and_copies_each_document_seldom() {
        let (forecast, mut kept, mut copies) = (forecast(|_| None), Vec::new(), 0);
        for _ in 0..91 {
            let mut copied = 20_000;
            while let Some(earlier) = kept.pop_if(|earlier| forecast.takes_along(*earlier, copied)) {
                copied += earlier;
            }
            kept.push(copied);
            copies += copied;
            assert!(kept.len() <= 7, "{kept:?}");
        }
        assert!(copies <= 6 * 91 * 20_000, "{copies}");
    }
}
