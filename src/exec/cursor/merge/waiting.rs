//! The periods that a merge has not opened yet, and whether one of them could have the next row.

use std::{collections::VecDeque, sync::Arc};

use super::Merge;
use crate::{
    exec::cursor::{Order, Selection, source::Row},
    model::Layout,
    plan::Bound,
    value::compare,
};

impl Merge {
    /// Puts the periods in the order in which their rows can first come, those with no bound first.
    pub(super) fn sort_waiting(&mut self) {
        if let Some((path, descending)) = self.order.as_ref().and_then(Order::leading) {
            let is_trusted = self.seen.is_none()
                && self.order.as_ref().is_some_and(Order::trusts_all)
                && self.waiting.iter().is_sorted();
            if let Some(unknown) = self.routing.rises(path).filter(|_| is_trusted) {
                // They are in order already, but for those of which nothing is known.
                let (mut first, mut rest): (VecDeque<_>, VecDeque<_>) =
                    self.waiting.iter().partition(|at| unknown.binary_search(at).is_ok());
                if descending {
                    first.make_contiguous().reverse();
                    rest.make_contiguous().reverse();
                }
                first.append(&mut rest);
                self.waiting = first;
                return;
            }
            let mut bounded: Vec<_> = self.waiting.iter().map(|period| (*period, self.bound(*period))).collect();
            // Periods are nearly in order already, which the sort notices.
            if descending {
                bounded.reverse();
            }
            bounded.sort_by(|(_, a), (_, b)| match (a, b) {
                (Some(a), Some(b)) if descending => compare(b.as_value(), a.as_value()),
                (Some(a), Some(b)) => compare(a.as_value(), b.as_value()),
                _ => a.is_some().cmp(&b.is_some()),
            });
            self.waiting = bounded.into_iter().map(|(period, _)| period).collect();
        }
    }

    /// A result that is longer than one batch need not be exact, and must not be remembered whole.
    pub(super) fn stop_tracking(&mut self) {
        if let Some(first_looks) = self.waiting.len().checked_sub(self.second_looks).filter(|_| self.seen.is_some()) {
            self.waiting.truncate(first_looks);
            (self.seen, self.second_looks) = (None, 0);
            self.sort_waiting();
        }
    }

    pub(super) fn bound(&self, period: usize) -> Option<Bound<'_>> {
        let order = self.order.as_ref().filter(|_| self.seen.is_none())?;
        let (path, descending) = order.leading()?;
        self.routing
            .bound(&self.routing.layout.periods[period], path, descending)
            .filter(|bound| order.trusts(bound.as_value()))
    }

    /// Whether `row` comes before all that the periods not yet opened can have.
    pub(super) fn is_clear(&self, row: Row) -> bool {
        let (Some(&next), Some(order)) = (self.waiting.front(), &self.order) else { return true };
        self.bound(next).is_some_and(|bound| order.precedes(row.key, bound.as_value()))
    }

    /// Whether the next period must be opened before a row can be given.
    pub(super) fn must_open(&self) -> bool {
        !self.waiting.is_empty()
            && !self.active.last().and_then(|source| source.next()).is_some_and(|row| self.is_clear(row))
    }

    /// The layout, and the places in it of the periods that may yet be opened.
    pub fn unread(&self) -> (Arc<Layout>, Vec<usize>) {
        let layout = self.routing.layout.clone();
        match self.scan.selection {
            Selection::Prepared(..) => (layout.clone(), (0..layout.periods.len()).collect()),
            _ => (layout, self.waiting.iter().chain(&self.united).copied().collect()),
        }
    }
}
