//! The plan for reading several periods as one cursor: in turn when unsorted, and interleaved when sorted.

use std::collections::VecDeque;

use super::{Order, Scan, Selection};
use crate::{
    doc,
    model::Period,
    plan::{
        Bound, Context, Routing, UnionFor,
        pipeline::{self, Window},
    },
    value::{Doc, DocBuf, compare},
};

/// The most periods in one union.
const UNION: usize = 32;
/// Up to this many periods, a command for each costs less than a union.
const PIPELINED: usize = 4;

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
#[derive(Debug, PartialEq)]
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
        };
        plan.sort_periods(routing);
        plan
    }

    /// Lets periods with few rows be read together, as far as `context` allows.
    pub(super) fn expecting(mut self, matches: Matches, routing: &Routing, context: Context) -> Self {
        if matches != Matches::One && self.periods.len() > 1 {
            self.union_width = self.scan.union_width(routing, context, UnionFor::Rows).min(UNION);
        }
        MergePlan { matches, ..self }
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
    fn bound<'r>(&self, routing: &'r Routing, period: usize) -> Option<Bound<'r>> {
        let order = self.order.as_ref().filter(|_| !self.drops_repeats)?;
        let (path, descending) = order.leading()?;
        let bound = routing.bound(&routing.layout.periods[period], path, descending)?;
        order.trusts(Some(bound.as_value())).then_some(bound)
    }

    /// Whether the row with `key` comes before all rows of the periods that are still to be opened.
    pub fn precedes_unopened(&self, routing: &Routing, key: Doc) -> bool {
        let (Some(&next), Some(order)) = (self.periods.front(), &self.order) else { return true };
        self.bound(routing, next).is_some_and(|bound| order.compare_leads(order.lead(key), bound.as_value()).is_lt())
    }

    /// Whether to open all remaining periods at once.
    pub fn opens_all(&self) -> bool {
        self.matches == Matches::Few && (2..=PIPELINED).contains(&self.periods.len())
    }

    /// The command that opens the next few periods in one union, and how many those are. It is worth sending once the
    /// last `sparse` periods have had few rows each. A `limit` may be met soon, so then the unions grow by steps.
    pub fn union(&self, routing: &Routing, sparse: usize, limit: Option<i64>, batch: usize) -> Option<(DocBuf, usize)> {
        // One sparse period proves little: the open one often is, having only just begun.
        let further = if limit.is_some() { sparse.saturating_sub(1) * 8 } else { sparse * UNION };
        let count = if self.matches == Matches::Few { UNION } else { 1 + further };
        let count = count.min(self.union_width).min(self.periods.len());
        let branch = (count > 1 && self.second_looks == 0).then(|| self.scan.branch(limit))??;
        let periods = routing.periods(self.periods.range(..count));
        let mut stages = pipeline::union(routing, &periods, &branch);
        if let Some(order) = &self.order {
            // The server's sort of a union uses no index, so it needs a limit to stay cheap.
            stages.push(order.stage().filter(|_| limit.is_some())?);
        }
        // Repeats are dropped afterwards, so they must not use the limit up.
        stages.push(limit.filter(|_| !self.drops_repeats).map(|limit| doc! { "$limit": limit.max(1) }));
        Some((self.scan.union_command(periods[0], &stages, batch), count))
    }
}
