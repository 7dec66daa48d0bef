//! A filter with its options, and the plans that find its matches or their distinct values.

use xxhash_rust::xxh3::Xxh3;

use super::{FIRST_BATCH, FanOut, Matches, MergePlan, Order, ReadPlan, Scan, Selection, scan::only_picks};
use crate::{
    doc,
    model::Period,
    plan::{
        Context, Planned, Routing, Selector, context::is_backwards, equality, order::is_plain_sort, pipeline::Window,
    },
    value::{Doc, DocBuf, Value, path},
};

/// A `find`, `count` or `distinct`, or the search for the document that a write is to change.
pub struct Query<'a> {
    pub filter: Doc<'a>,
    pub projection: Doc<'a>,
    pub window: Window,
    /// Sort, hint, collation and whatever else each period gets unchanged.
    pub arguments: DocBuf,
}

/// Whether a filter orders its matches by distance.
fn is_near(filter: Doc) -> bool {
    let is_operator = |tests: Doc| ["$near", "$nearSphere", "$geoNear"].iter().any(|name| tests.has(name));
    filter.values().filter_map(Value::as_doc).any(is_operator) || filter.array("$and").docs().any(is_near)
}

impl<'a> Query<'a> {
    /// The query for all whole documents that match.
    pub fn new(filter: Doc<'a>, arguments: DocBuf) -> Self {
        Query { filter, projection: Doc::EMPTY, window: Window::default(), arguments }
    }

    fn collation(&self) -> Option<Doc<'_>> {
        self.arguments.as_doc().doc("collation").filter(|collation| !collation.is_empty())
    }

    fn is_collated(&self, routing: &Routing) -> bool {
        self.collation().is_some() || routing.layout.template.collation().is_some()
    }

    pub fn selector(&self, routing: &Routing) -> Selector<'a> {
        Selector::new(&routing.layout, self.filter, self.collation())
    }

    /// The sort, unless it is none or the natural one.
    pub(super) fn sort(&self) -> Option<Doc<'_>> {
        self.arguments.as_doc().doc("sort").filter(|sort| !sort.is_empty() && !sort.has("$natural"))
    }

    /// Whether some matches come before others, so that any will not do.
    pub fn is_ordered(&self) -> bool {
        self.sort().is_some() || is_backwards(self.arguments.as_doc()) || is_near(self.filter)
    }

    /// Whether the rows will be few, and whole, so that the proxy can tell the expired ones itself. The server then
    /// runs the filter and the sort on expired documents too, so they must be such that no document can make them fail.
    fn may_drop_expired(&self, routing: &Routing, selector: &Selector) -> bool {
        let is_few = match self.sort() {
            None => selector.is_point || selector.is_lookup(),
            Some(sort) => {
                let time = &routing.layout.rule.time_field;
                let is_latest = sort.iter().count() == 1 && sort.int(time) == Some(-1) && is_plain_sort(sort);
                is_latest && self.window.end().is_some_and(|end| end <= FIRST_BATCH as i64)
            }
        };
        let are_whole = self.projection.is_empty() && !self.arguments.as_doc().flag("returnKey");
        is_few && are_whole && self.filter.iter().all(|(name, _)| !name.starts_with(b"$"))
    }

    /// Whether an index gives the matches in order, since the filter fixes its first fields and the sort is on its next.
    fn is_indexed(&self, routing: &Routing) -> bool {
        let is_simple = self.filter.iter().all(|(name, _)| !name.starts_with(b"$"))
            && ["hint", "collation"].iter().all(|option| !self.arguments.as_doc().has(option));
        let names_values = |test: Value| equality(test).is_some() || test.as_doc().is_some_and(|test| test.has("$in"));
        let serves = |index: Doc| {
            let fields = || index.doc("key").into_iter().flat_map(Doc::iter).map(|(field, _)| field);
            let fixed = fields().take_while(|field| self.filter.get(field).is_some_and(names_values)).count();
            let sorts = |sort: Doc| {
                sort.iter().map(|(field, _)| field).zip(0..).all(|(field, at)| fields().nth(fixed + at) == Some(field))
            };
            let is_whole = || {
                let is_dropped = routing.layout.has_dropped_index(|name| index.str("name") == Some(name));
                !(index.has("partialFilterExpression") || index.flag("hidden") || is_dropped)
            };
            fixed > 0 && self.sort().is_none_or(sorts) && is_whole()
        };
        is_simple && !self.filter.is_empty() && routing.layout.template.indexes().any(serves)
    }

    /// [`MergePlan::shape`].
    fn shape(&self, routing: &Routing) -> Option<u64> {
        let mut hash = Xxh3::with_seed(self.window.end()? as u64);
        hash.update(self.sort()?.bytes());
        hash.update(routing.layout.namespace.as_str().as_bytes());
        self.filter.iter().for_each(|(field, _)| hash.update(field));
        Some(hash.digest())
    }

    /// Whether each row shows the fields that it is sorted by, as they are stored.
    fn shows_sort(&self, sort: Doc) -> bool {
        let keeps_them = || widened(self.projection, sort).is_some_and(|(_, hidden)| hidden.is_empty());
        !self.arguments.as_doc().flag("returnKey")
            && (self.projection.is_empty() || (only_picks(self.projection) && keeps_them()))
    }

    /// Refuses a `find` whose result is defined by an index that one of `periods` does without.
    fn check_index_keys(&self, routing: &Routing, periods: &[&Period]) -> Planned<()> {
        let (layout, arguments) = (&routing.layout, self.arguments.as_doc());
        let has_bound = |option| arguments.doc(option).is_some_and(|bound| !bound.is_empty());
        if !(arguments.flag("returnKey") || has_bound("min") || has_bound("max")) {
            return Ok(());
        }
        let lacking = periods.iter().find_map(|period| match arguments.has("hint") {
            true => layout.dropped_hint(period, arguments),
            false => period.dropped_indexes.first().map(String::as_str).filter(|_| arguments.flag("returnKey")),
        });
        lacking.map_or(Ok(()), |index| {
            Err(format!(
                "`min`, `max` or `returnKey` on periods that do without the index {index}; filter by a later time, hint \
                 another index, or take this one out of `index_retention`"
            ))
        })
    }

    fn scan(&self, projection: DocBuf) -> Scan {
        let arguments =
            self.arguments.clone().with("projection", (!projection.as_doc().is_empty()).then_some(projection));
        Scan { selection: Selection::Find(self.filter.to_buf()), arguments }
    }

    /// The plan that finds the matches in `periods`, one period after another.
    pub fn find_in(&self, routing: &Routing, context: Context, periods: &[&Period]) -> MergePlan {
        let scan = self.scan(self.projection.to_buf());
        MergePlan::new(routing, periods, scan, None, self.window).expecting(Matches::Many, routing, context)
    }

    /// The plan that finds the matches. `recent` is for a query that takes any one match, when matches gather in
    /// the open period.
    pub fn find(&self, routing: &Routing, context: Context, recent: bool) -> Planned<MergePlan> {
        let (selector, arguments) = (self.selector(routing), self.arguments.as_doc());
        let is_single = selector.is_point || (recent && !self.is_ordered());
        let mut periods =
            if is_single { routing.search_order(&selector, recent) } else { routing.candidates(&selector) };
        self.check_index_keys(routing, &periods)?;
        let (is_spread, gives_keys) = (periods.len() > 1 && !is_single, arguments.flag("returnKey"));
        let (mut projection, mut order, mut hidden) = (self.projection.to_buf(), None, Vec::new());
        match self.sort() {
            _ if !is_spread => {}
            Some(sort) if !context.can.has_sort_keys() => {
                let cause = "a sort on DocumentDB by a field of which the projection leaves a part; project all of it";
                (projection, hidden) = widened(self.projection, sort).ok_or(cause)?;
                order = Some(Order::by_own_fields(sort, self.is_collated(routing)));
            }
            Some(sort) => order = Some(Order::new(sort, self.is_collated(routing), self.shows_sort(sort))),
            None if is_near(self.filter) => order = Some(Order::by_distance()),
            None if is_backwards(arguments) => periods.reverse(),
            None => {}
        }
        let moves = is_spread && routing.moves_among(&periods) && !gives_keys;
        let keeps_id = keeps_id(self.projection).filter(|_| moves);
        if keeps_id == Some(false) {
            projection = projection.as_doc().without(&["_id"]);
            hidden.push("_id".into());
        }
        if let Some(key) = order.as_ref().and_then(|order| order.metadata) {
            projection.push(Order::KEY, doc! { "$meta": key });
        }
        let matches = match selector.is_lookup() && self.window.limit.is_none() && context.can.has_cheap_cursors() {
            _ if is_single => Matches::One,
            // While documents move, a sorted read must finish with each period before it opens the next.
            true if !(moves && self.sort().is_some()) => Matches::Few,
            _ => Matches::Many,
        };
        let mut scan = self.scan(projection);
        if self.sort().is_some() {
            scan.arguments = context.allowing_large_sorts(&routing.layout, scan.arguments);
        }
        let mut plan = MergePlan::new(routing, &periods, scan, order, self.window).expecting(matches, routing, context);
        plan.hidden.extend(hidden);
        plan.is_indexed = periods.len() > 1 && (selector.is_point || self.is_indexed(routing));
        plan.shape = (plan.is_indexed && is_spread).then(|| self.shape(routing)).flatten();
        // Where any one match will do, an expired one could stand in for a live one of the same period.
        plan.drops_expired =
            plan.server_skip == 0 && (selector.is_point || !is_single) && self.may_drop_expired(routing, &selector);
        if keeps_id.is_some() {
            plan.allow_for_moves(routing);
        }
        Ok(plan)
    }

    pub fn distinct(&self, routing: &Routing, context: Context) -> ReadPlan {
        let scan = Scan { selection: Selection::Distinct(self.filter.to_buf()), arguments: self.arguments.clone() };
        let parts = FanOut::new(routing, context, &routing.candidates(&self.selector(routing)), scan);
        ReadPlan::Distinct { parts, collated: self.is_collated(routing) }
    }
}

/// A projection that also keeps what `sort` needs, and the top-level fields to take out again; none
/// if the client's leaves a part of one.
pub(super) fn widened(projection: Doc, sort: Doc) -> Option<(DocBuf, Vec<String>)> {
    let (mut wide, mut hidden) = (projection.to_buf(), Vec::<String>::new());
    let is_kept = |value: Value| value.is_switch() && value.is_truthy();
    let picks = |(name, how): (&[u8], Value)| {
        is_kept(how) && (name != b"_id" || projection.iter().count() == 1)
            || how.as_doc().is_some_and(|how| how.has("$elemMatch"))
    };
    let includes = projection.iter().any(picks);
    for (field, _) in sort.iter().filter(|(_, direction)| direction.as_f64().is_some()) {
        let root = path::split(field).0;
        let named: Vec<_> = projection.iter().filter(|(name, _)| path::split(name).0 == root).collect();
        let covers = |(name, how): &(&[u8], Value)| {
            is_kept(*how) && field.strip_prefix(*name).is_some_and(|rest| rest.first().is_none_or(|dot| *dot == b'.'))
        };
        let root = String::from_utf8_lossy(root).into_owned();
        match named[..] {
            _ if named.iter().any(covers) || hidden.contains(&root) => continue,
            [] if !includes || root == "_id" => continue,
            [] => wide.push(&root, 1),
            [(name, how)] if name == root.as_bytes() && how.is_switch() => wide = wide.as_doc().without(&[&root]),
            _ if !includes && named.iter().all(|(name, _)| !path::overlap(name, field)) => continue,
            _ => return None,
        }
        hidden.push(root);
    }
    Some((wide, hidden))
}

/// Whether a projection keeps `_id`, by which a moved document is recognised. None if it gives another value for it.
pub(super) fn keeps_id(projection: Doc) -> Option<bool> {
    let Some((path, how)) = projection.iter().find(|(path, _)| path::split(path).0 == b"_id") else {
        return Some(true);
    };
    (path == b"_id" && how.is_switch()).then(|| how.is_truthy())
}
