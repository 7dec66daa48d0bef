//! The plan for a `find` with a long skip, whose skipped rows are counted on the server and not fetched.
//!
//! The periods' sizes suggest in which of them the skip ends. All rows that come before that period's first are
//! counted, and the `find` goes on without them. Sizes are only estimates, so they decide the cost and never the result.

use std::{cmp::Ordering, collections::HashMap};

use super::{FanOut, MergePlan, Scan, Selection};
use crate::{
    array, doc,
    plan::{Bound, Context, Routing},
    value::{Doc, DocBuf, Tag, Value, ValueBuf, compare, filter::both},
};

/// Fewer rows are fetched in the time that it takes to count them.
const LONG_SKIP: i64 = 500;
/// The most periods that are asked for their size.
const MOST_UNMEASURED: usize = 64;

/// A place in the order of a merge, and the rows before it.
#[derive(Debug, PartialEq)]
pub struct Cut {
    /// Gives the number of those rows, as the sum of the fields `n`.
    pub count: FanOut,
    /// The value of the first sort key there, and the filter for the rows that have not been counted. Unsorted reads
    /// are cut between two periods, and need neither.
    key: Option<(ValueBuf, DocBuf)>,
}

/// Whether `$gt` and `$lt` compare with this value as a sort does.
fn is_range_end(value: Value) -> bool {
    match value.tag {
        Tag::DateTime | Tag::ObjectId | Tag::String | Tag::Int32 | Tag::Int64 => true,
        tag => tag == Tag::Double && value.as_f64().is_some_and(f64::is_finite),
    }
}

impl MergePlan {
    /// Whether the skip is long, and the periods' sizes tell roughly how many rows they have.
    pub(super) fn has_long_skip(&self, routing: &Routing, context: Context) -> bool {
        let (true, Selection::Find(filter)) = (self.window.skip >= LONG_SKIP, &self.scan.selection) else {
            return false;
        };
        let lead = self.order.as_ref().and_then(|order| order.leading()).map(|(path, _)| path);
        self.scan.arguments.as_doc().without(&["sort", "projection", "allowDiskUse"]).as_doc().is_empty()
            && filter.as_doc().iter().all(|(field, _)| Some(field) == lead)
            && (self.order.is_none() || self.periods.iter().any(|period| self.bound(routing, *period).is_some()))
            && !self.drops_repeats
            && routing.trusts_zones
            && context.can.has_cheap_counts()
            && !context.in_transaction
    }

    /// Whether a period's rows are likely to come where it stands in the plan. Going up, those of one without bounds are
    /// likely to come last.
    fn is_in_place(&self, routing: &Routing, period: usize) -> bool {
        self.order.as_ref().is_none_or(|order| order.descends() || self.bound(routing, period).is_some())
    }

    /// The periods whose size only the server can tell, and matters.
    pub fn unmeasured(&self, routing: &Routing) -> Vec<usize> {
        let matters =
            |period: &usize| routing.layout.periods[*period].zone.is_none() && self.is_in_place(routing, *period);
        self.periods.range(..self.periods.len() - 1).copied().filter(matters).take(MOST_UNMEASURED).collect()
    }

    /// Chooses the period in which the skip probably ends, and gives the cut before it, if rows are likely to lie there.
    /// `sizes` has those that no zone tells.
    pub fn aim(&mut self, routing: &Routing, sizes: &HashMap<usize, i64>) -> Option<Cut> {
        let size = |period: usize| {
            let zone = routing.layout.periods[period].zone.as_ref().filter(|_| self.is_in_place(routing, period));
            sizes.get(&period).copied().or(zone.map(|zone| zone.documents)).unwrap_or(0)
        };
        let mut left = self.window.skip;
        let fits = |period: &&usize| {
            left -= size(**period);
            left >= 0
        };
        let passed = self.periods.iter().take(self.periods.len() - 1).take_while(fits).count();
        let (landing, before): (_, Vec<_>) = (self.periods[passed], self.periods.range(..passed).copied().collect());
        let has_rows_before = before.iter().any(|period| size(*period) > 0);
        self.landing = Some(landing);
        let (Selection::Find(filter), true) = (&self.scan.selection, has_rows_before) else { return None };
        let count =
            |selection| FanOut { scan: Scan { selection, arguments: DocBuf::new() }, periods: before, unites: false };
        let Some(order) = &self.order else {
            // A `count` with no filter would give an estimate.
            let stages = array![doc! { "$match": filter }, doc! { "$count": "n" }];
            return Some(Cut { count: count(Selection::Pipeline(stages)), key: None });
        };
        let ((path, descending), bound) = (order.leading()?, self.bound(routing, landing)?);
        let key = Some(bound.as_value()).filter(|key| is_range_end(*key))?;
        let beyond = doc! { (if descending { "$gt" } else { "$lt" }): key };
        let [counted, rest] = [doc! { path: &beyond }, doc! { path: doc! { "$not": &beyond } }]
            .map(|range| both(filter.as_doc(), Some(range.as_doc())));
        Some(Cut { count: count(Selection::Count(counted)), key: Some((ValueBuf::new(key), rest)) })
    }

    /// Leaves out the rows before `cut`, which are `counted` in number and must all be skipped.
    pub fn pass(&mut self, routing: &Routing, cut: &Cut, counted: i64) {
        self.window.skip -= counted;
        let lead = self.order.as_ref().and_then(|order| order.leading());
        let has_no_other_rows = |period: usize| {
            let Some(((key, _), (path, descending))) = cut.key.as_ref().zip(lead) else { return true };
            let end = |descending| routing.bound(&routing.layout.periods[period], path, descending);
            // A range matches only values of its own type.
            let is_counted = |end: Bound| {
                let (end, key) = (end.as_value(), key.as_value());
                let wanted = if descending { Ordering::Greater } else { Ordering::Less };
                is_range_end(end) && end.tag == key.tag && compare(end, key) == wanted
            };
            [end(true), end(false)].into_iter().all(|end| end.is_some_and(is_counted))
        };
        let is_left = |period: &usize| !(cut.count.periods.contains(period) && has_no_other_rows(*period));
        self.periods = self.periods.iter().copied().filter(is_left).collect();
        if let Some((_, rest)) = &cut.key {
            self.scan.selection = Selection::Find(rest.clone());
        }
    }

    /// Whether the row with `key` lies before `cut` although it was not counted, as a value of another type can.
    pub fn lies_before(&self, cut: &Cut, key: Doc) -> bool {
        let order = self.order.as_ref().zip(cut.key.as_ref());
        order.is_some_and(|(order, (cut, _))| order.compare_leads(order.lead(key), cut.as_value()).is_lt())
    }
}

#[cfg(test)]
mod tests {
    use bson::doc;

    use crate::plan::read::testing::*;

    #[test]
    fn only_a_long_skip_over_all_documents_or_a_range_is_counted() {
        let newest = doc! { "ts": -1 };
        for (routing, context, command, expected) in [
            (still(), mongodb(), doc! { "skip": 500 }, true),
            (still(), mongodb(), doc! { "skip": 499 }, false),
            (still(), mongodb(), doc! { "skip": 500, "sort": &newest, "filter": { "ts": { "$lt": date(3) } } }, true),
            (still(), mongodb(), doc! { "skip": 500, "sort": &newest, "filter": { "n": 1 } }, false),
            (still(), mongodb(), doc! { "skip": 500, "sort": { "n": 1 } }, false),
            (still(), mongodb(), doc! { "skip": 500, "hint": "sparse" }, false),
            (still().without_zones(), mongodb(), doc! { "skip": 500 }, false),
            (moving(), mongodb(), doc! { "skip": 500 }, false),
            (still(), transaction(), doc! { "skip": 500 }, false),
            (still(), documentdb_8(), doc! { "skip": 500 }, false),
        ] {
            assert_eq!(find(&routing, context, &command).has_long_skip(&routing, context), expected, "{command}");
        }
    }

    #[test]
    fn periods_before_the_landing_are_counted_and_only_those_that_may_have_other_rows_stay() {
        let (routing, sizes) = (still(), (0..3).map(|period| (period, 1000)));
        for (sort, open, skip, counted, left) in [
            (doc! { "ts": -1 }, 1000, 999, &[][..], &[3, 2, 1, 0][..]),
            (doc! { "ts": -1 }, 1000, 2000, &[3, 2], &[3, 1, 0]),
            (doc! { "ts": -1 }, 1000, 9000, &[3, 2, 1], &[3, 0]),
            (doc! { "ts": 1 }, 0, 999, &[], &[3, 0, 1, 2]),
            (doc! { "ts": 1 }, 0, 1500, &[3, 0], &[3, 1, 2]),
            (doc! {}, 0, 3500, &[0, 1, 2], &[3]),
        ] {
            let mut plan = find(&routing, mongodb(), &doc! { "sort": &sort, "skip": skip });
            let cut = plan.aim(&routing, &sizes.clone().chain([(3, open)]).collect());
            assert_eq!(cut.as_ref().map_or(&[][..], |cut| &cut.count.periods), counted, "{sort} {skip}");
            cut.iter().for_each(|cut| plan.pass(&routing, cut, 900));
            assert_eq!(plan.periods, left, "{sort} {skip}");
        }
    }
}
