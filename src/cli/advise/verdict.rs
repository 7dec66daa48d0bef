//! Whether a TTL collection would gain from rolling. Pure.

use super::queries::Judged;
use crate::{
    model::{Namespace, Rule, Size},
    value::Millis,
};

/// Deletes a second, or nearly a million a day. A TTL index that deletes fewer costs too little to be worth a proxy.
const WORTHWHILE_RATE: f64 = 10.0;
/// The server deletes once a minute, so times closer than this make one burst.
const TTL_PASS: Millis = 60_000;
/// With this share of documents expired for two passes, the TTL index is not keeping up.
const BEHIND: f64 = 0.05;
/// A period with more survivors than this has its expired documents deleted one by one, and is not dropped.
const MOST_SURVIVORS: f64 = 0.5;

pub struct Candidate {
    pub namespace: Namespace,
    /// The one that follows its TTL indexes.
    pub rule: Rule,
    pub size: Size,
    /// When each sampled document expires, if it ever does.
    pub expiries: Vec<Option<Millis>>,
    /// The documents a second that expired while it was watched.
    pub measured_rate: Option<f64>,
    pub queries: Vec<Judged>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// The gain starts at `from`. Until then, the documents from before the adoption are still deleted one by one.
    Gains {
        from: Millis,
        is_behind: bool,
    },
    Little,
    MostNeverExpire,
}

impl Candidate {
    /// The middle nine tenths of the sampled expiries, in order, so that a few odd ones count for nothing.
    fn usual_expiries(&self) -> Vec<Millis> {
        let mut times: Vec<_> = self.expiries.iter().flatten().copied().collect();
        times.sort_unstable();
        times[times.len() / 20..times.len() - times.len() / 20].to_vec()
    }

    fn share(&self, sampled: usize) -> f64 {
        sampled as f64 / self.expiries.len().max(1) as f64
    }

    /// The average rate at which the stored documents will expire, if the measured one falls far short of it. It does
    /// in a collection that is younger than its TTL, at a quiet hour, and between the bursts of a batch job.
    pub fn later_rate(&self) -> Option<f64> {
        let times = self.usual_expiries();
        let span = times.last()?.saturating_sub(*times.first()?).max(TTL_PASS);
        let rate = self.size.documents as f64 * self.share(times.len()) * 1000.0 / span as f64;
        self.measured_rate.is_none_or(|measured| rate > 1.5 * measured + 0.1).then_some(rate)
    }

    pub fn verdict(&self, now: Millis) -> Verdict {
        let lasting = self.expiries.iter().filter(|expiry| expiry.is_none()).count();
        let overdue = self.expiries.iter().flatten().filter(|expiry| **expiry < now - 2 * TTL_PASS).count();
        let is_behind = self.share(overdue) >= BEHIND;
        if self.share(lasting) > MOST_SURVIVORS {
            Verdict::MostNeverExpire
        } else if is_behind || self.later_rate().or(self.measured_rate) >= Some(WORTHWHILE_RATE) {
            let written_now = self.rule.retentions().filter_map(|retention| retention.end(now));
            let from = written_now.chain(self.usual_expiries().last().copied()).max().unwrap_or(now);
            Verdict::Gains { from, is_behind }
        } else {
            Verdict::Little
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::{model::testing::rule, value::DAY};

    pub const NOW: Millis = 100 * DAY;

    /// Written evenly over the last `days`, under a TTL of one day, and watched while nothing expired.
    pub fn written(name: &str, documents: i64, days: i64) -> Candidate {
        Candidate {
            namespace: Namespace::new("app", name),
            rule: rule("retention = '1d'"),
            size: Size { documents, ..Size::default() },
            expiries: (0..1000).map(|n| Some(NOW + DAY - n * days * DAY / 1000)).collect(),
            measured_rate: Some(0.0),
            queries: Vec::new(),
        }
    }

    #[test]
    fn later_rate_is_that_of_the_writes_whatever_a_few_odd_times_say() {
        let mut busy = written("events", 8_640_000, 1);
        (busy.expiries[0], busy.expiries[999]) = (Some(Millis::MAX), Some(Millis::MIN));
        assert_eq!(busy.later_rate().map(f64::round), Some(100.0));
        assert_eq!(busy.verdict(NOW), Verdict::Gains { from: NOW + DAY, is_behind: false });
        assert_eq!(Candidate { measured_rate: Some(90.0), ..busy }.later_rate(), None);
    }

    #[test]
    fn small_collection_gains_only_if_it_turns_over_fast_or_its_index_is_behind() {
        let small = || written("events", 5000, 1);
        assert_eq!(small().verdict(NOW), Verdict::Little);
        assert!(matches!(Candidate { measured_rate: Some(32.0), ..small() }.verdict(NOW), Verdict::Gains { .. }));
        assert!(matches!(written("events", 5000, 2).verdict(NOW), Verdict::Gains { is_behind: true, .. }));
        assert_eq!(Candidate { expiries: Vec::new(), ..written("events", 0, 1) }.verdict(NOW), Verdict::Little);
    }

    #[test]
    fn documents_that_never_expire_rule_it_out_if_they_are_most() {
        let mut mixed = written("events", 8_640_000, 1);
        mixed.expiries[..600].fill(None);
        assert_eq!(mixed.verdict(NOW), Verdict::MostNeverExpire);
    }
}
