//! The plan for a `count`, or for a pipeline that ends by counting.

use super::{FanOut, Query, Scan, Selection};
use crate::{
    doc,
    model::Period,
    plan::{Context, Routing, pipeline::Window},
    value::DocBuf,
};

#[derive(Debug, PartialEq)]
pub struct CountPlan {
    pub parts: FanOut,
    pub method: Counting,
    /// The skip and limit that cut the total.
    pub window: Window,
    /// The other fields of the result's one row, and the name of the count in it.
    pub row: (DocBuf, Vec<u8>),
    /// At most one document matches, and it must be counted even if it is moving.
    pub is_exact: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Counting {
    /// Period by period, until there are so many.
    UpTo(i64),
    /// All periods at once.
    Sum,
    /// The periods' sizes, less the counts of [`CountPlan::expired`].
    AllLessExpired,
}

impl Query<'_> {
    pub fn count(&self, routing: &Routing, context: Context) -> CountPlan {
        let selector = self.selector(routing);
        let periods = routing.search_order(&selector, false);
        let method = match if selector.is_point { Some(1) } else { self.window.end() } {
            Some(enough) => Counting::UpTo(enough),
            None if self.filter.is_empty() => Counting::AllLessExpired,
            None => Counting::Sum,
        };
        let scan = |selection| Scan { selection, arguments: self.arguments.clone() };
        let parts = |selection| FanOut::new(routing, context, &periods, scan(selection));
        let is_all = method == Counting::AllLessExpired;
        let each = parts(if is_all { Selection::Size } else { Selection::Count(self.filter.to_buf()) });
        // For two periods, two commands are as quick as a union.
        let branch = (method == Counting::Sum && periods.len() > 2).then(|| each.scan.branch(None)).flatten();
        let united = branch.map(|branch| parts(Selection::Pipeline(branch.with(doc! { "$count": "n" }))));
        let parts = united.filter(|parts| parts.unites).unwrap_or(each);
        CountPlan { parts, method, window: self.window, row: (DocBuf::new(), b"n".into()), is_exact: selector.is_point }
    }
}

impl CountPlan {
    /// A `count` of the expired documents of each period that can have some.
    pub fn expired(&self, routing: &Routing) -> Vec<DocBuf> {
        let count = |period: &Period| {
            let count = doc! { "count": &period.name, "query": routing.expired(period)? };
            Some(routing.layout.with_usable_hint(period, count.and(self.parts.scan.arguments.as_doc())))
        };
        routing.periods(&self.parts.periods).into_iter().filter_map(count).collect()
    }

    /// The result for `total` matches. Like `$count`, it has no row for none.
    pub fn result(self, total: i64) -> Option<DocBuf> {
        let ((others, name), count) = (self.row, self.window.count(total));
        (count > 0).then(|| others.with(name, count as usize))
    }
}
