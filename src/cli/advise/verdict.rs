//! Whether a TTL collection would gain from rolling, judged from a sample of its times. Pure.

use crate::{
    admin::status::{Size, Time},
    model::Namespace,
    value::Millis,
};

/// Deletes a second, or nearly a million a day. A TTL index that deletes fewer costs too little to be worth a proxy.
const WORTHWHILE_RATE: f64 = 10.0;
/// The server deletes once a minute, so times closer than this make one burst.
const TTL_PASS: Millis = 60_000;
/// With this share of documents expired for two passes, the TTL index is not keeping up.
const BEHIND: f64 = 0.05;
/// With more undated documents than this, periods would be swept and not dropped.
const UNDATED: f64 = 0.1;

pub struct Candidate {
    pub namespace: Namespace,
    /// The TTL index's field and its `expireAfterSeconds`.
    pub field: String,
    pub seconds: i64,
    pub size: Option<Size>,
    /// The time of each sampled document, if it has one.
    pub times: Vec<Option<Millis>>,
    /// Why a rule would be no use, whatever the data.
    pub obstacle: Option<&'static str>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// The gain starts at `from`. Until then, the documents from before the adoption are still deleted one by one.
    Gains {
        from: Time,
        is_behind: bool,
    },
    Little,
    No(&'static str),
}

impl Candidate {
    /// The middle nine tenths of the sampled times, in order, so that a few odd ones count for nothing.
    fn usual_times(&self) -> Vec<Millis> {
        let mut times: Vec<_> = self.times.iter().flatten().copied().collect();
        times.sort_unstable();
        times[times.len() / 20..times.len() - times.len() / 20].to_vec()
    }

    fn share(&self, sampled: usize) -> f64 {
        sampled as f64 / self.times.len().max(1) as f64
    }

    /// Estimated from how densely the sampled times lie, since the server counts TTL deletes only for all collections.
    pub fn deletes_per_second(&self) -> Option<f64> {
        let times = self.usual_times();
        let span = times.last()?.saturating_sub(*times.first()?).max(TTL_PASS);
        Some(self.size?.documents as f64 * self.share(times.len()) * 1000.0 / span as f64)
    }

    pub fn verdict(&self, now: Millis) -> Verdict {
        let expiry = |time: Millis| time.saturating_add(self.seconds * 1000);
        let undated = self.times.iter().filter(|time| time.is_none()).count();
        let overdue = self.times.iter().flatten().filter(|time| expiry(**time) < now - 2 * TTL_PASS).count();
        let is_behind = self.share(overdue) >= BEHIND;
        match self.obstacle {
            Some(cause) => Verdict::No(cause),
            None if self.share(undated) > UNDATED => Verdict::No("over a tenth of its documents have no date"),
            None if is_behind || self.deletes_per_second().is_some_and(|rate| rate >= WORTHWHILE_RATE) => {
                let newest = self.usual_times().last().map_or(now, |newest| now.max(*newest));
                Verdict::Gains { from: Time(expiry(newest)), is_behind }
            }
            None => Verdict::Little,
        }
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    const DAY: Millis = 86_400_000;
    pub const NOW: Millis = 100 * DAY;

    /// Written evenly over the last `days`, under a TTL of one day.
    pub fn written(name: &str, documents: i64, days: i64) -> Candidate {
        Candidate {
            namespace: Namespace::new("app", name),
            field: "ts".into(),
            seconds: 86_400,
            size: Some(Size { documents, ..Size::default() }),
            times: (0..1000).map(|n| Some(NOW - n * days * DAY / 1000)).collect(),
            obstacle: None,
        }
    }

    #[test]
    fn rate_is_that_of_the_writes_whatever_a_few_odd_times_say() {
        let mut busy = written("events", 8_640_000, 1);
        (busy.times[0], busy.times[999]) = (Some(Millis::MAX), Some(Millis::MIN));
        assert_eq!(busy.deletes_per_second().map(f64::round), Some(100.0));
        assert_eq!(busy.verdict(NOW), Verdict::Gains { from: Time(NOW + DAY), is_behind: false });
    }

    #[test]
    fn quiet_collection_gains_only_if_its_index_is_behind() {
        assert_eq!(written("events", 5000, 1).verdict(NOW), Verdict::Little);
        assert!(matches!(written("events", 5000, 2).verdict(NOW), Verdict::Gains { is_behind: true, .. }));
        assert_eq!(Candidate { times: Vec::new(), ..written("events", 0, 1) }.verdict(NOW), Verdict::Little);
    }

    #[test]
    fn many_undated_documents_rule_it_out() {
        let mut mixed = written("events", 8_640_000, 1);
        mixed.times[..200].fill(None);
        assert!(matches!(mixed.verdict(NOW), Verdict::No(_)));
    }
}
