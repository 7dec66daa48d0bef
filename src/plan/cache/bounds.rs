//! The bounds of a filter's window, such as `{ts: {$gte: aWeekAgo}}`, which move from one run of a query to the next.
//!
//! A bound that all documents of a period meet is left out of that period's key. Where the window starts within a
//! period, the start is rounded up: what lies beyond that stays the same for a while, and only a sliver must be read.

use crate::{
    doc,
    model::{Layout, Period},
    plan::{
        Routing,
        pipeline::argument,
        read::{Scan, Selection},
    },
    value::{ArrayBuf, Doc, DocBuf, Millis, Tag, Value, ValueBuf, compare},
};

/// The start of a window is rounded to this part of a period's length.
const STEPS_IN_A_PERIOD: Millis = 16;

/// A comparison with a value, on a field whose range the zones record.
#[derive(Clone, Copy)]
pub struct Bound<'a> {
    path: &'a [u8],
    operator: &'a [u8],
    value: Value<'a>,
}

impl Bound<'_> {
    fn is_lower(&self) -> bool {
        self.operator.starts_with(b"$gt")
    }

    fn with(&self, value: Value) -> DocBuf {
        doc! { (self.operator): value }
    }
}

/// The bounds of a scan's filter, or of its leading `$match` stages.
pub struct Bounds<'a> {
    finder: Finder<'a>,
    scan: &'a Scan,
    all: Vec<Bound<'a>>,
    /// The scan with null in place of each bound's value.
    pub shape: Selection,
}

impl<'a> Bounds<'a> {
    pub fn of(layout: &'a Layout, scan: &'a Scan) -> Self {
        let collation = scan.arguments.as_doc().doc("collation");
        let has_own = collation.is_some_and(|collation| collation.str("locale") != Some("simple"));
        let (finder, mut all) =
            (Finder { layout, is_collated: has_own || layout.template.collation().is_some() }, vec![]);
        let shape = finder.rewrite(&scan.selection, &mut |bound| {
            all.push(bound);
            bound.with(Value::NULL)
        });
        Bounds { finder, scan, all, shape }
    }

    /// Whether every document of `period` is known to meet `bound`.
    fn all_meet(&self, routing: &Routing, period: &Period, bound: &Bound) -> bool {
        let meets = |end: Value| {
            let order = compare(end, bound.value);
            let is_beyond = if bound.is_lower() { order.is_gt() } else { order.is_lt() };
            let is_within = is_beyond || (order.is_eq() && bound.operator.ends_with(b"e"));
            is_within && self.finder.kind_of(end) == self.finder.kind_of(bound.value)
        };
        // A document that lacks the field has the sort key null, which is of no such kind.
        routing.range(period, bound.path).is_some_and(|(min, max)| meets(min) && meets(max))
    }

    pub fn any_cuts(&self, routing: &Routing, period: &Period) -> bool {
        !self.all.iter().all(|bound| self.all_meet(routing, period, bound))
    }

    /// Each bound, with its value unless every document of `period` meets it.
    pub fn that_cut(&self, routing: &Routing, period: &Period) -> DocBuf {
        let value = |bound: &Bound<'a>| if self.all_meet(routing, period, bound) { Value::NULL } else { bound.value };
        self.all.iter().map(|bound| (bound.path, bound.with(value(bound)))).collect()
    }

    /// If the window starts within `period`: the scan of the sliver up to the rounded start, and that of the rest.
    ///
    /// Only an index on the time makes a sliver cheap. With one, the order of a period's documents is also the server's
    /// to choose.
    pub fn split(&self, routing: &Routing, period: &Period) -> Option<[Scan; 2]> {
        let (Layout { rule, template, .. }, Scan { selection, arguments }) = (self.finder.layout, self.scan);
        // A `count` must give one row for each period.
        if matches!(selection, Selection::Count(_))
            || arguments.as_doc().has("hint")
            || !template.has_index_on(&rule.time_field)
        {
            return None;
        }
        let is_start = |bound: &Bound| bound.is_lower() && bound.path == rule.time_field.as_bytes();
        let place = self.all.iter().position(|bound| is_start(bound) && !self.all_meet(routing, period, bound))?;
        let rounded = self.rounded_up(self.all[place].value)?;
        let scan = |replace: &dyn Fn(Bound) -> DocBuf| {
            let mut places = 0..;
            let mut each =
                |bound: Bound| if places.next() == Some(place) { replace(bound) } else { bound.with(bound.value) };
            Scan { selection: self.finder.rewrite(selection, &mut each), arguments: arguments.clone() }
        };
        // Unlike an upper bound, the negation also keeps a document with an array of times out of one of the two.
        let sliver = scan(&|bound| bound.with(bound.value).with("$not", bound.with(rounded.as_value())));
        Some([sliver, scan(&|bound| bound.with(rounded.as_value()))])
    }

    fn rounded_up(&self, start: Value) -> Option<ValueBuf> {
        let rule = &self.finder.layout.rule;
        let (time, step) =
            (rule.time_format.place(start)?, (self.finder.layout.period_length().longest() / STEPS_IN_A_PERIOD).max(1));
        let rounded = rule.time_format.last_value_at(time.checked_add(time.checked_neg()?.rem_euclid(step))?)?;
        let is_alike = self.finder.kind_of(rounded.as_value()) == self.finder.kind_of(start);
        (is_alike && compare(rounded.as_value(), start).is_gt()).then_some(rounded)
    }
}

#[derive(Clone, Copy)]
struct Finder<'a> {
    layout: &'a Layout,
    /// Strings do not compare as the zones' bytes do.
    is_collated: bool,
}

impl Finder<'_> {
    /// A comparison matches only values of its own kind.
    fn kind_of(self, value: Value) -> Option<Tag> {
        match value.tag {
            Tag::DateTime | Tag::ObjectId => Some(value.tag),
            Tag::String if !self.is_collated => Some(Tag::String),
            // NaN sorts below every number, but is not less than any.
            _ => value.as_f64().filter(|number| !number.is_nan()).map(|_| Tag::Double),
        }
    }

    /// `selection` with the operators that `replace` gives in place of each bound.
    fn rewrite<'s>(self, selection: &'s Selection, replace: &mut impl FnMut(Bound<'s>) -> DocBuf) -> Selection {
        match selection {
            Selection::Count(filter) => Selection::Count(self.rewrite_filter(filter.as_doc(), replace)),
            Selection::Distinct(filter) => Selection::Distinct(self.rewrite_filter(filter.as_doc(), replace)),
            Selection::Pipeline(stages) => {
                let filters = stages.as_doc().values().map_while(|stage| argument(stage.as_doc().as_ref(), "$match"));
                let leading: ArrayBuf =
                    filters.map(|own| doc! { "$match": self.rewrite_filter(own, replace) }).collect();
                let later = stages.as_doc().values().skip(leading.len());
                Selection::Pipeline(leading.and(later))
            }
            Selection::Find(_) | Selection::Size | Selection::Prepared(..) => selection.clone(),
        }
    }

    fn rewrite_filter<'s>(self, filter: Doc<'s>, replace: &mut impl FnMut(Bound<'s>) -> DocBuf) -> DocBuf {
        let mut rewritten = DocBuf::new();
        for (path, condition) in filter.iter() {
            let are_clauses = |list: &Doc| path == b"$and" && list.values().all(|clause| clause.as_doc().is_some());
            let may_bound = |tests: &Doc| {
                self.layout.ranged_paths().any(|ranged| ranged.as_bytes() == path)
                    && tests.iter().all(|(name, _)| name.starts_with(b"$") && name != b"$not")
            };
            if let Some(clauses) = condition.as_array().filter(are_clauses) {
                rewritten.push(path, clauses.docs().map(|own| self.rewrite_filter(own, replace)).collect::<ArrayBuf>());
            } else if let Some(tests) = condition.as_doc().filter(may_bound) {
                let add = |all: DocBuf, (operator, value): (&'s [u8], Value<'s>)| match operator {
                    b"$gt" | b"$gte" | b"$lt" | b"$lte" if self.kind_of(value).is_some() => {
                        all.and(replace(Bound { path, operator, value }).as_doc())
                    }
                    _ => all.with(operator, value),
                };
                rewritten.push(path, tests.iter().fold(DocBuf::new(), add));
            } else {
                rewritten.push(path, condition);
            }
        }
        rewritten
    }
}
