//! Finding the periods whose ranges can hold a value, without looking at each.

use std::{collections::BTreeSet, sync::OnceLock};

use super::{Layout, Period, automatic_filter::FilterFields};
use crate::value::{Millis, Value, compare};

/// The ranges of one path over a layout's periods, which are known by their places.
struct Ranges {
    path: String,
    /// Those that may hold anything.
    unknown: Vec<usize>,
    /// Each of the others, with the one that has the greatest value up to it, and the least from it on.
    /// Both only ever rise, so they can be searched.
    known: Vec<[usize; 3]>,
    /// Neither end of a range is ever below that of an earlier one.
    rises: bool,
}

/// Made when it is first needed. A copy is empty, since a layout is copied to be changed.
#[derive(Default)]
pub struct RangeIndex {
    ranges: OnceLock<Vec<Ranges>>,
    /// For each period, the edge at which all of it has expired.
    pub ends: OnceLock<Vec<Option<Millis>>>,
    pub(super) former_paths: OnceLock<BTreeSet<String>>,
    pub(super) filter_fields: OnceLock<FilterFields>,
}

impl Clone for RangeIndex {
    fn clone(&self) -> Self {
        Self::default()
    }
}

impl Layout {
    /// The paths whose ranges a zone records.
    pub fn ranged_paths(&self) -> impl Iterator<Item = &str> {
        let keys = self.template.unique().iter().filter_map(|index| index.fields.first());
        [&self.rule.time_field].into_iter().chain(keys).map(String::as_str)
    }

    /// The least and greatest sort key that `path` can have in `period`, if known.
    pub fn range<'p>(&self, period: &'p Period, path: &[u8]) -> Option<(Value<'p>, Value<'p>)> {
        let is_unbounded = period.unbounded_since.is_some() && path == self.rule.time_field.as_bytes();
        let range = period.zone.as_ref().filter(|_| !is_unbounded)?.range(path)?;
        Some((range.min.as_value(), range.max.as_value()))
    }

    fn ends(&self, at: usize, path: &str) -> (Value<'_>, Value<'_>) {
        self.range(&self.periods[at], path.as_bytes()).unwrap_or((Value::NULL, Value::NULL))
    }

    fn ranges_of(&self, path: &str) -> Ranges {
        let (known, unknown): (Vec<_>, _) =
            (0..self.periods.len()).partition(|at| self.range(&self.periods[*at], path.as_bytes()).is_some());
        let mut known: Vec<_> = known.into_iter().map(|at| [at; 3]).collect();
        for next in 1..known.len() {
            let (highest, back) = (known[next - 1][1], known.len() - 1 - next);
            if compare(self.ends(highest, path).1, self.ends(known[next][0], path).1).is_gt() {
                known[next][1] = highest;
            }
            let lowest = known[back + 1][2];
            if compare(self.ends(lowest, path).0, self.ends(known[back][0], path).0).is_lt() {
                known[back][2] = lowest;
            }
        }
        let rises = known.iter().all(|[at, highest, lowest]| at == highest && at == lowest);
        Ranges { path: path.to_owned(), unknown, known, rises }
    }

    fn ranges(&self, path: &[u8]) -> Option<&Ranges> {
        let all = self.index.ranges.get_or_init(|| self.ranged_paths().map(|path| self.ranges_of(path)).collect());
        all.iter().find(|ranges| ranges.path.as_bytes() == path)
    }

    /// If the ranges of `path` rise from period to period: the places of those that have none.
    pub fn rises(&self, path: &[u8]) -> Option<&[usize]> {
        self.ranges(path).filter(|ranges| ranges.rises).map(|ranges| &ranges.unknown[..])
    }

    /// The places, in order, of all periods that can have a value of `path` between these, and of
    /// few others where the values rise with time. None if zones say nothing of that path.
    pub fn places_between(&self, path: &[u8], least: Option<Value>, greatest: Option<Value>) -> Option<Vec<usize>> {
        let Ranges { path, unknown, known, .. } = self.ranges(path)?;
        let start = least.map_or(0, |least| {
            known.partition_point(|[_, highest, _]| compare(self.ends(*highest, path).1, least).is_lt())
        });
        let later = &known[start..];
        let count = greatest.map_or(later.len(), |greatest| {
            later.partition_point(|[.., lowest]| compare(self.ends(*lowest, path).0, greatest).is_le())
        });
        let mut places: Vec<_> = later[..count].iter().map(|[at, ..]| *at).chain(unknown.iter().copied()).collect();
        places.sort();
        Some(places)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use crate::{
        model::{Range, Zone, testing},
        value::ValueBuf,
    };

    proptest! {
        #[test]
        fn no_period_whose_range_meets_the_values_is_left_out(
            ranges in prop::collection::vec(prop::option::of((0..30, 0..8)), 0..12), least in 0..40, width in 0..5,
        ) {
            let zone = |(min, length): (i32, i32)| {
                Zone { ranges: vec![Range { path: "_id".into(), min: ValueBuf::new(min), max: ValueBuf::new(min + length) }], ..Zone::default() }
            };
            let mut layout = testing::layout("", Vec::new(), ranges.len() as i64 + 1);
            layout.periods.iter_mut().zip(&ranges).for_each(|(period, range)| period.zone = range.map(zone));

            let [from, to] = [least, least + width].map(ValueBuf::new);
            let places = layout.places_between(b"_id", Some(from.as_value()), Some(to.as_value())).unwrap();

            for (at, range) in ranges.iter().enumerate() {
                let meets = range.is_none_or(|(min, length)| min <= least + width && min + length >= least);
                prop_assert!(!meets || places.contains(&at));
            }
            prop_assert!(places.is_sorted());
        }
    }
}
