//! The command that each period gets.

use crate::{
    array, doc,
    model::Period,
    plan::{
        Context, Routing, UnionFor,
        pipeline::{self, Window},
    },
    value::{ArrayBuf, Doc, DocBuf, Put, ValueBuf},
};

/// The size of a batch that has all rows, as far as they fit.
const WHOLE: usize = i32::MAX as usize;

#[derive(Clone, Debug, PartialEq)]
pub struct Scan {
    pub selection: Selection,
    /// Sort, projection, hint and the like.
    pub arguments: DocBuf,
}

/// A command on the live documents of a period, with its filter or its stages.
#[derive(Clone, Debug, PartialEq)]
pub enum Selection {
    Find(DocBuf),
    Count(DocBuf),
    /// The number of all its documents, expired ones too, which the server knows without reading them.
    Size,
    Distinct(DocBuf),
    Pipeline(ArrayBuf),
    /// An `aggregate` on this collection, which needs nothing added and may read any period.
    Prepared(ValueBuf, ArrayBuf),
}

/// Whether a projection only keeps or leaves out fields, and computes none.
pub(super) fn only_picks(projection: Doc) -> bool {
    projection.iter().all(|(path, how)| !path.contains(&b'$') && how.is_switch())
}

impl Scan {
    pub fn prepared(collection: impl Put, stages: ArrayBuf, arguments: DocBuf) -> Self {
        Scan { selection: Selection::Prepared(ValueBuf::new(collection), stages), arguments }
    }

    /// The command that gives all rows of `period` at once.
    pub fn for_all_rows(&self, routing: &Routing, period: &Period) -> DocBuf {
        self.command(routing, period, Window::default(), WHOLE, false)
    }

    /// A pipeline has its window built in; a `find` or `count` is given one. A `find` can be made to give `expired`
    /// documents too, for a caller that drops them itself.
    pub fn command(&self, routing: &Routing, period: &Period, window: Window, batch: usize, expired: bool) -> DocBuf {
        let collation = || self.arguments.as_doc().doc("collation");
        let live = |filter: &DocBuf| match filter.as_doc().is_empty() && self.is_sorted_by_time(routing) {
            true => routing.live_in_time_order(period),
            false => routing.live_under(period, filter.as_doc(), collation()),
        };
        let command = DocBuf::with_capacity(512);
        let command = match &self.selection {
            Selection::Find(filter) => {
                let find = command.with("find", &period.name);
                let narrowed =
                    expired.then(|| routing.narrowed(period, filter.as_doc(), collation().is_some())).flatten();
                let find = if expired {
                    find.with("filter", narrowed.as_ref().unwrap_or(filter))
                } else {
                    find.with("filter", live(filter))
                };
                let find = find.with("skip", (window.skip > 0).then_some(window.skip)).with("limit", window.limit);
                // A server may keep its cursor open if the batch ends just at the limit.
                find.with("batchSize", batch + usize::from(Some(batch as i64) == window.limit))
            }
            Selection::Count(filter) => {
                command.with("count", &period.name).with("query", live(filter)).with("limit", window.limit)
            }
            Selection::Size => command.with("count", &period.name).with("query", Doc::EMPTY),
            Selection::Distinct(filter) => {
                let query = self.distinct_within_bounds(routing, period).unwrap_or_else(|| live(filter));
                command.with("distinct", &period.name).with("query", query)
            }
            Selection::Pipeline(stages) => {
                pipeline::command(&period.name, &pipeline::on_live(routing, period, stages.as_doc()), batch)
            }
            Selection::Prepared(collection, stages) => pipeline::command(collection, stages, batch),
        };
        let command = command.and(self.arguments.as_doc());
        let target = match &self.selection {
            Selection::Prepared(name, _) => name.as_value().as_str().and_then(|name| routing.layout.period(name)),
            _ => Some(period),
        };
        match target {
            Some(target) => routing.layout.with_usable_hint(target, command),
            None => command,
        }
    }

    /// The filter of a `distinct` that an index's bounds could decide, but for the condition that hides what has expired.
    pub fn distinct_within_bounds(&self, routing: &Routing, period: &Period) -> Option<DocBuf> {
        let Selection::Distinct(filter) = &self.selection else { return None };
        let (filter, key) = (filter.as_doc(), self.arguments.as_doc().str("key")?.as_bytes());
        let is_bounded =
            filter.iter().all(|(path, _)| path == key || path == routing.layout.rule.time_field.as_bytes());
        routing.expired(period).filter(|_| is_bounded)?;
        pipeline::live_within_bounds(routing, period, filter, key)
    }

    fn is_sorted_by_time(&self, routing: &Routing) -> bool {
        let sort = self.arguments.as_doc().doc("sort").unwrap_or(Doc::EMPTY);
        sort.iter().map(|(field, _)| field).eq([routing.layout.rule.time_field.as_bytes()])
    }

    /// Whether a branch of a `$unionWith` can have the scan's options, operators and projection.
    pub(super) fn may_unite(&self) -> bool {
        let arguments = self.arguments.as_doc();
        if !arguments.without(&["sort", "projection", "collation", "let", "allowDiskUse"]).as_doc().is_empty() {
            return false;
        }
        let filter = match &self.selection {
            Selection::Find(filter) | Selection::Count(filter) => filter.as_doc(),
            Selection::Pipeline(_) => return true,
            Selection::Size | Selection::Distinct(_) | Selection::Prepared(..) => return false,
        };
        let only_in_find = |doc: Doc| ["$where", "$near", "$nearSphere", "$geoNear"].iter().any(|name| doc.has(name));
        arguments.doc("projection").is_none_or(only_picks)
            && arguments.doc("sort").is_none_or(|sort| !sort.has("$natural"))
            && !pipeline::mentions(filter.into(), &|value| value.as_doc().is_some_and(only_in_find))
    }

    /// The stages that do to one period what the scan does, if [`Scan::may_unite`].
    pub(super) fn branch(&self, limit: Option<i64>) -> Option<ArrayBuf> {
        let option = |key| self.arguments.as_doc().doc(key).filter(|doc| !doc.is_empty());
        match &self.selection {
            _ if !self.may_unite() => None,
            Selection::Find(filter) | Selection::Count(filter) => Some(array![
                doc! { "$match": filter },
                option("sort").map(|sort| doc! { "$sort": sort }),
                limit.map(|limit| doc! { "$limit": limit }),
                option("projection").map(|fields| doc! { "$project": fields }),
            ]),
            Selection::Pipeline(stages) => Some(stages.clone()),
            Selection::Size | Selection::Distinct(_) | Selection::Prepared(..) => None,
        }
    }

    /// [`Context::union_width`] for this scan.
    pub(super) fn union_width(&self, routing: &Routing, context: Context, purpose: UnionFor) -> usize {
        let size = match &self.selection {
            Selection::Find(filter) | Selection::Count(filter) | Selection::Distinct(filter) => filter.size(),
            Selection::Pipeline(stages) | Selection::Prepared(_, stages) => stages.size(),
            Selection::Size => 0,
        };
        context.union_width(purpose, &routing.layout, self.arguments.as_doc(), size + self.arguments.size())
    }

    /// The command that runs `stages`, a union of this scan's branches that starts on `first`.
    pub(super) fn union_command(&self, first: &Period, stages: &ArrayBuf, batch: usize) -> DocBuf {
        let options = self.arguments.as_doc().only(&["collation", "let"]);
        pipeline::command(&first.name, stages, batch).with("allowDiskUse", true).and(options.as_doc())
    }
}

/// One scan of several periods, whose results are read whole and then combined.
#[derive(Debug, PartialEq)]
pub struct FanOut {
    pub scan: Scan,
    pub periods: Vec<usize>,
    /// Each socket gets one `$unionWith`, and not a command for each period.
    pub unites: bool,
}

impl FanOut {
    pub(super) fn new(routing: &Routing, context: Context, periods: &[&Period], scan: Scan) -> Self {
        let unites = matches!(scan.selection, Selection::Pipeline(_))
            && scan.may_unite()
            && scan.union_width(routing, context, UnionFor::Totals) >= periods.len().max(2);
        FanOut { scan, periods: routing.positions(periods), unites }
    }

    /// The commands to share among `sockets`.
    pub fn commands(&self, routing: &Routing, sockets: usize) -> Vec<DocBuf> {
        let periods = routing.periods(&self.periods);
        if let (Selection::Pipeline(branch), true) = (&self.scan.selection, self.unites) {
            let union =
                |all: &[&Period]| self.scan.union_command(all[0], &pipeline::union(routing, all, branch), WHOLE);
            return periods.chunks(periods.len().div_ceil(sockets)).map(union).collect();
        }
        periods.iter().map(|period| self.scan.for_all_rows(routing, period)).collect()
    }
}
