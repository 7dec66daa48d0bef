//! The documents that have no readable time, and so never expire.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;
use strum::{EnumIter, IntoEnumIterator};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{
    Size,
    sample::{Estimate, Sample},
};
use crate::{
    model::{Layout, Period, Rule},
    upstream::{Upstream, refusal_of},
    value::{Doc, Tag, path},
};

/// How long a sample is used while its period changes by less than a tenth.
const CHANGING_LIFE: Duration = Duration::from_secs(30);
/// How long a sample that found some is used while its period's size stays the same, as it does when numbers become dates.
const UNCHANGED_LIFE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Undated {
    #[serde(flatten)]
    pub count: Estimate,
    /// What most of them have in the time field.
    pub holding: Holding,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, EnumIter)]
#[serde(rename_all = "snake_case")]
pub enum Holding {
    Other,
    Dates,
    Numbers,
    Strings,
    Nothing,
}

impl Holding {
    fn of(doc: Doc, field: &str) -> Self {
        let mut holding = Holding::Nothing;
        path::visit(doc, field.as_bytes(), &mut |value| {
            holding = match value.tag {
                Tag::Null => Holding::Nothing,
                Tag::String => Holding::Strings,
                Tag::DateTime => Holding::Dates,
                _ if value.as_f64().is_some() => Holding::Numbers,
                _ => Holding::Other,
            }
        });
        holding
    }
}

impl Undated {
    fn in_sample(sample: &Sample, rule: &Rule) -> Self {
        let is_undated = |doc: Doc| rule.time_of(doc).is_none();
        let holdings: Vec<_> =
            sample.docs().filter(|doc| is_undated(*doc)).map(|doc| Holding::of(doc, &rule.time_field)).collect();
        let commonest = Holding::iter().max_by_key(|kind| holdings.iter().filter(|other| *other == kind).count());
        Undated { count: sample.estimate(is_undated), holding: commonest.unwrap_or(Holding::Nothing) }
    }

    pub fn in_words(self, time_field: &str) -> String {
        let holding = match self.holding {
            Holding::Nothing => "is missing or null",
            Holding::Strings => "holds a string that the rule cannot read",
            Holding::Numbers => "holds a number that the rule cannot read",
            Holding::Dates => "holds a date, where the rule expects another format",
            Holding::Other => "holds something that is not a time",
        };
        format!("No readable time in {}, which will never expire: `{time_field}` {holding}.", self.count)
    }

    pub fn mend(self) -> &'static str {
        match self.holding {
            Holding::Nothing | Holding::Other => "correct the rule's `time_field`, or give those documents a time",
            Holding::Strings => "store dates, or set `time_format = \"iso8601\"` if the strings have that form",
            Holding::Numbers => "store dates, or set `time_format` to `\"epoch_s\"` or `\"epoch_ms\"`",
            Holding::Dates => "take `time_format` out of the rule",
        }
    }
}

/// What a sample of one period has shown.
#[derive(Clone, Copy)]
pub(super) struct Sampled {
    /// None if the database refused to give one.
    pub undated: Option<Undated>,
    pub taken: Instant,
    size: Size,
    /// The [`time_key`] of the rule by which it was judged.
    time_key: u64,
}

/// Differs between rules that read a document's time differently.
fn time_key(rule: &Rule) -> u64 {
    xxh3_64_with_seed(rule.time_field.as_bytes(), rule.time_format as u64)
}

impl Sampled {
    pub async fn take(upstream: &Upstream, layout: &Layout, period: &str, size: Size) -> Result<Self> {
        let (rule, db) = (&layout.rule, layout.namespace.db());
        let fields = path::projection([rule.time_field.as_str()].into_iter());
        let undated = match Sample::draw(upstream, db, period, size, fields).await {
            Err(error) if refusal_of(&error).is_some() => None,
            sample => Some(Undated::in_sample(&sample?, rule)),
        };
        Ok(Sampled { undated, taken: Instant::now(), size, time_key: time_key(rule) })
    }

    pub fn is_by(&self, rule: &Rule) -> bool {
        self.time_key == time_key(rule)
    }

    /// `size` is the period's present one. A period that does not change, and had only dated documents, is sampled once.
    pub fn is_outdated(&self, rule: &Rule, size: Size) -> bool {
        let has_changed = (size.documents, size.data_bytes) != (self.size.documents, self.size.data_bytes);
        let was_clean = self.undated.is_some_and(|undated| undated.count.documents == 0);
        !self.is_by(rule)
            || 10 * (size.documents - self.size.documents).abs() > self.size.documents
            || (has_changed && self.taken.elapsed() >= CHANGING_LIFE)
            || (!was_clean && self.taken.elapsed() >= UNCHANGED_LIFE)
    }
}

/// The estimate for a collection, from each period's size and sample. A period of a stretch of time that has no sample
/// is taken to be like the others of that kind. The base and periods of survivors are like no other, and need their own.
pub(super) fn total(periods: &[(&Period, Size, Option<Undated>)]) -> Option<Undated> {
    let periods = || periods.iter().filter(|(_, size, _)| size.documents > 0);
    let usual: Estimate =
        periods().filter_map(|(period, _, found)| period.slot.and(*found)).map(|found| found.count).sum();
    let estimates = periods().map(|(period, size, found)| {
        let known = found.map(|found| found.count).or(period.slot.filter(|_| usual.of > 0).map(|_| usual))?;
        let is_exact = found.is_some() && known.is_exact && known.of == size.documents;
        Some(Estimate {
            documents: (known.share() * size.documents as f64).round() as i64,
            of: size.documents,
            is_exact,
        })
    });
    let most = periods().filter_map(|(_, _, found)| *found).max_by_key(|found| found.count.documents);
    Some(Undated { count: estimates.sum::<Option<_>>()?, holding: most.map_or(Holding::Nothing, |most| most.holding) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing::{day, rule};

    fn size(documents: i64) -> Size {
        Size { documents, ..Size::default() }
    }

    fn found(documents: i64, of: i64) -> Option<Undated> {
        Some(Undated { count: Estimate { documents, of, is_exact: true }, holding: Holding::Strings })
    }

    #[test]
    fn period_without_a_sample_counts_like_the_other_dated_ones_and_not_like_survivors() {
        let [dated, survivors] = [Some(day(0)), None].map(|slot| Period::new("p".into(), None, slot));
        let count = |periods: &[_]| total(periods).map(|all| (all.count.documents, all.count.of, all.count.is_exact));
        let (kept, newest) = ((&survivors, size(50), found(50, 50)), (&dated, size(100), found(10, 100)));

        assert_eq!(count(&[kept, newest, (&dated, size(0), None)]), Some((60, 150, true)));
        assert_eq!(count(&[kept, newest, (&dated, size(1000), None)]), Some((160, 1150, false)));
        assert_eq!(count(&[kept, (&dated, size(1000), None)]), None);
        assert_eq!(count(&[(&survivors, size(50), None), newest]), None);
    }

    #[test]
    fn period_is_sampled_again_when_it_or_the_time_field_has_changed() {
        let (own, taken) = (rule(""), Instant::now());
        let sampled = Sampled { undated: found(0, 100), taken, size: size(100), time_key: time_key(&own) };
        assert_eq!([100, 105, 120, 50].map(|now| sampled.is_outdated(&own, size(now))), [false, false, true, true]);
        for keys in ["time_field = 'at'", "time_format = 'epoch_s'"] {
            assert!(sampled.is_outdated(&rule(keys), size(100)), "{keys}");
        }
    }
}
