//! The plan for reading several periods as one cursor: in turn when unsorted, and interleaved when sorted.

use std::collections::VecDeque;

use super::{FIRST_BATCH, FanOut, Order, ReadPlan, Scan, Selection, opening::AT_ONCE};
use crate::{
    model::Period,
    plan::{Bound, Context, Routing, UnionFor, pipeline::Window},
    value::{Doc, compare},
};

/// How many documents a filter is expected to match.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Matches {
    /// The read ends at its first row.
    One,
    /// Every period will be read and will have few rows, so they are read together from the start.
    Few,
    Many,
}

/// A cursor uses its plan up as it goes, so `periods` and `window` always say what is left to read.
#[derive(Clone, Debug, PartialEq)]
pub struct MergePlan {
    pub scan: Scan,
    /// In the order in which to open them. Each is opened only when its rows could come next.
    pub periods: VecDeque<usize>,
    pub order: Option<Order>,
    /// The skip and limit that the proxy applies.
    pub window: Window,
    /// The skip that the server applies, where there is only one period.
    pub server_skip: i64,
    /// Fields that the proxy asks for and the client did not.
    pub hidden: Vec<String>,
    pub matches: Matches,
    /// The proxy drops the expired rows, since the expiry filter would cost the server more.
    pub drops_expired: bool,
    /// A document may move and be met in two periods, so repeats are dropped by `_id`.
    pub drops_repeats: bool,
    /// How many entries at the end of `periods` are there for the second time.
    pub second_looks: usize,
    /// The most periods that one command may read.
    pub union_width: usize,
    /// The most periods to open at once.
    pub at_once: usize,
    /// An index leads to each period's first rows, so opening one costs little whatever it holds.
    pub is_indexed: bool,
    /// A hash of all but the filter's values, for an indexed read with a sort and a limit. Reads of one shape, such as the
    /// latest 20 of any user, tend to need the same number of periods.
    pub shape: Option<u64>,
    /// How many periods reads of the same shape have needed lately.
    pub needed_before: Option<usize>,
    /// The period in which a long skip is expected to end, so that the server can do the rest of it.
    pub landing: Option<usize>,
}

impl MergePlan {
    /// Without an `order`, `periods` are read as they are given.
    pub fn new(routing: &Routing, periods: &[&Period], scan: Scan, order: Option<Order>, window: Window) -> Self {
        let server_skip =
            if periods.len() == 1 && matches!(scan.selection, Selection::Find(_)) { window.skip } else { 0 };
        let mut plan = MergePlan {
            scan,
            periods: routing.positions(periods).into(),
            hidden: order.iter().filter_map(|order| order.metadata).map(|_| Order::KEY.into()).collect(),
            order,
            server_skip,
            window: Window { skip: window.skip - server_skip, ..window },
            matches: Matches::Many,
            drops_expired: false,
            drops_repeats: false,
            second_looks: 0,
            union_width: 1,
            at_once: 1,
            is_indexed: false,
            shape: None,
            needed_before: None,
            landing: None,
        };
        plan.sort_periods(routing);
        plan
    }

    /// Lets periods be opened together, as far as `context` allows, and orders rows as its upstream does.
    pub(super) fn expecting(mut self, matches: Matches, routing: &Routing, context: Context) -> Self {
        if matches != Matches::One && self.periods.len() > 1 {
            self.union_width = self.scan.union_width(routing, context, UnionFor::Rows);
        }
        if let Some(order) = &mut self.order {
            order.has_undefined_first = context.can.sorts_undefined_first();
        }
        MergePlan { matches, at_once: if context.can.has_cheap_cursors() { AT_ONCE } else { 1 }, ..self }
    }

    /// The plan for a client's read, which may spare the merge most of its work.
    pub fn with_shortcut(self, routing: &Routing, context: Context) -> ReadPlan {
        match self.first_of_each(routing) {
            Some(parts) => ReadPlan::Top { parts, merge: Box::new(self) },
            None if self.has_long_skip(routing, context) => ReadPlan::Skip(self),
            None => ReadPlan::Merge(self),
        }
    }

    /// The first rows of each period, if a few of every period are needed and can be compared as they are.
    fn first_of_each(&self, routing: &Routing) -> Option<FanOut> {
        let end = self.window.end().filter(|end| (1..=FIRST_BATCH as i64).contains(end))?;
        let needs_all = self.periods.len() > 1 && self.bound(routing, *self.periods.back()?).is_none();
        let are_plain = self.order.as_ref()?.metadata.is_none() && self.hidden.is_empty() && !self.drops_repeats;
        let stages = (needs_all && are_plain).then(|| self.scan.branch(Some(end)))??;
        let arguments = self.scan.arguments.as_doc().without(&["sort", "projection"]);
        let scan = Scan { selection: Selection::Pipeline(stages), arguments };
        Some(FanOut { scan, periods: self.periods.iter().copied().collect(), unites: false })
    }

    /// Makes the first batch exact while documents move. A document moves only to a newer period, so it is met at least
    /// once if each period is read before the next newer one.
    pub(super) fn allow_for_moves(&mut self, routing: &Routing) {
        self.drops_repeats = true;
        if self.order.is_some() {
            self.periods.make_contiguous().sort_unstable();
        } else if self.periods.front() > self.periods.back() {
            // Read backwards, the periods that can gain documents are read again at the end.
            let open: Vec<_> =
                self.periods.iter().copied().filter(|at| !routing.layout.periods[*at].is_closed()).collect();
            self.second_looks = open.len();
            self.periods.extend(open);
        }
    }

    /// A result that is longer than one batch need not be exact, and its `_id`s must not all be remembered. Says whether
    /// they may be forgotten now, which they may not once a second look has begun.
    pub fn stop_allowing_for_moves(&mut self, routing: &Routing) -> bool {
        let stops = self.drops_repeats && self.periods.len() >= self.second_looks;
        if stops {
            self.periods.truncate(self.periods.len() - self.second_looks);
            (self.drops_repeats, self.second_looks) = (false, 0);
            self.sort_periods(routing);
        }
        stops
    }

    /// Puts the periods in the order in which their rows can first come, those with no bound first.
    fn sort_periods(&mut self, routing: &Routing) {
        let Some((path, descending)) = self.order.as_ref().and_then(Order::leading) else { return };
        let is_trusted = self.order.as_ref().is_some_and(|order| order.trusts(None)) && self.periods.iter().is_sorted();
        // Periods are nearly in order already, which the sorts notice.
        if descending {
            self.periods.make_contiguous().reverse();
        }
        if let Some(unknown) = routing.rises(path).filter(|_| is_trusted) {
            return self.periods.make_contiguous().sort_by_cached_key(|at| unknown.binary_search(at).is_err());
        }
        let mut bounded: Vec<_> = self.periods.iter().map(|period| (*period, self.bound(routing, *period))).collect();
        bounded.sort_by(|(_, a), (_, b)| match (a, b) {
            (Some(a), Some(b)) if descending => compare(b.as_value(), a.as_value()),
            (Some(a), Some(b)) => compare(a.as_value(), b.as_value()),
            _ => a.is_some().cmp(&b.is_some()),
        });
        self.periods = bounded.into_iter().map(|(period, _)| period).collect();
    }

    /// The first sort key that a row of `period` can have, if known.
    pub(super) fn bound<'r>(&self, routing: &'r Routing, period: usize) -> Option<Bound<'r>> {
        let order = self.order.as_ref().filter(|_| !self.drops_repeats)?;
        let (path, descending) = order.leading()?;
        let bound = routing.bound(&routing.layout.periods[period], path, descending)?;
        order.trusts(Some(bound.as_value())).then_some(bound)
    }

    /// Whether the row with `key` comes before all rows of the periods that are still to be opened.
    pub fn precedes_unopened(&self, routing: &Routing, key: Doc) -> bool {
        self.periods.front().is_none_or(|next| self.precedes(routing, key, *next))
    }

    /// Whether the row with `key` comes before all rows of `period`. Without an order, `period` must be unopened.
    pub fn precedes(&self, routing: &Routing, key: Doc, period: usize) -> bool {
        let Some(order) = &self.order else { return true };
        self.bound(routing, period).is_some_and(|bound| order.compare_leads(order.lead(key), bound.as_value()).is_lt())
    }
}
