//! The bounds of a filter's window, such as `{ts: {$gte: aWeekAgo}}`. A bound that all documents of a period meet is
//! left out of that period's key, so that a window can move and still find the results of the periods inside it.

use crate::{
    doc,
    model::{Layout, Period},
    plan::Routing,
    value::{ArrayBuf, Doc, DocBuf, Tag, Value, compare},
};

pub struct Bounds<'a> {
    layout: &'a Layout,
    /// Strings do not compare as the zones' bytes do.
    is_collated: bool,
    taken: Vec<Bound<'a>>,
}

struct Bound<'a> {
    path: &'a [u8],
    operator: &'a [u8],
    value: Value<'a>,
}

impl<'a> Bounds<'a> {
    /// `options` are the command's own, such as its collation.
    pub fn new(layout: &'a Layout, options: Doc) -> Self {
        let has_own = options.doc("collation").is_some_and(|collation| collation.str("locale") != Some("simple"));
        Bounds { layout, is_collated: has_own || layout.template.collation().is_some(), taken: Vec::new() }
    }

    /// `filter` with null in place of each bound on a field whose range the zones record.
    pub fn take_from(&mut self, filter: Doc<'a>) -> DocBuf {
        let mut rest = DocBuf::new();
        for (path, condition) in filter.iter() {
            let are_clauses = |list: &Doc| path == b"$and" && list.values().all(|clause| clause.as_doc().is_some());
            let are_operators = |tests: &Doc| tests.iter().all(|(name, _)| name.starts_with(b"$"));
            let is_ranged = self.layout.ranged_paths().any(|ranged| ranged.as_bytes() == path);
            if let Some(clauses) = condition.as_array().filter(are_clauses) {
                rest.push(path, clauses.docs().map(|clause| self.take_from(clause)).collect::<ArrayBuf>());
            } else if let Some(tests) = condition.as_doc().filter(|tests| is_ranged && are_operators(tests)) {
                let left = tests.iter().map(|(operator, value)| (operator, self.take(Bound { path, operator, value })));
                rest.push(path, left.collect::<DocBuf>());
            } else {
                rest.push(path, condition);
            }
        }
        rest
    }

    /// Gives what stays in the filter.
    fn take(&mut self, bound: Bound<'a>) -> Value<'a> {
        if !matches!(bound.operator, b"$gt" | b"$gte" | b"$lt" | b"$lte") || self.kind_of(bound.value).is_none() {
            return bound.value;
        }
        self.taken.push(bound);
        Value::NULL
    }

    /// A comparison matches only values of its own kind.
    fn kind_of(&self, value: Value) -> Option<Tag> {
        match value.tag {
            Tag::DateTime | Tag::ObjectId => Some(value.tag),
            Tag::String if !self.is_collated => Some(Tag::String),
            // NaN sorts below every number, but is not less than any.
            _ => value.as_f64().filter(|number| !number.is_nan()).map(|_| Tag::Double),
        }
    }

    /// Each bound, with its value unless every document of `period` is known to meet it.
    pub fn that_cut(&self, routing: &Routing, period: &Period) -> DocBuf {
        let entry = |bound: &Bound<'a>| {
            let meets = |end: Value| {
                let order = compare(end, bound.value);
                let is_beyond = if bound.operator.starts_with(b"$gt") { order.is_gt() } else { order.is_lt() };
                let is_within = is_beyond || (order.is_eq() && bound.operator.ends_with(b"e"));
                is_within && self.kind_of(end) == self.kind_of(bound.value)
            };
            // A document that lacks the field has the sort key null, which is of no such kind.
            let all_meet = routing.range(period, bound.path).is_some_and(|(min, max)| meets(min) && meets(max));
            (bound.path, doc! { (bound.operator): if all_meet { Value::NULL } else { bound.value } })
        };
        self.taken.iter().map(entry).collect()
    }
}
