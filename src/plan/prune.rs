//! Pruning: what a filter demands of the fields that zones describe, and which periods can meet that.

use std::cmp::Ordering;

use smallvec::SmallVec;

use super::Routing;
use crate::{
    model::{Layout, Period, Placement, Times, hash_key},
    value::{DAY, Doc, Millis, Tag, TimeFormat, Value, compare},
};

/// What a filter demands, as far as zones can tell. Whatever is not understood demands nothing.
pub struct Selector<'a> {
    demands: Demands<'a>,
    /// The keys with filters that the filter confines, each with the hashes of the values allowed.
    keys: SmallVec<[(FilteredKey, Hashes); 1]>,
    /// The filter names a whole unique key, so at most one document matches.
    pub is_point: bool,
}

/// A key that periods can have filters of, by its place in the layout's list of its kind.
#[derive(Clone, Copy)]
enum FilteredKey {
    Unique(usize),
    /// One of the rule's `lookup_keys`.
    Declared(usize),
    Automatic(usize),
}

type Hashes = SmallVec<[u64; 1]>;
type Demands<'a> = SmallVec<[Demand<'a>; 2]>;

enum Demand<'a> {
    /// One of these lists is met in full.
    Any(Vec<Demands<'a>>),
    /// The field has one of these values, which are sorted.
    In(&'a [u8], Vec<Value<'a>>),
    Compare(Comparison<'a>),
}

/// Each comparison stands alone: on an array, different elements can meet different ones.
struct Comparison<'a> {
    path: &'a [u8],
    /// How the field must compare with the value.
    wanted: Ordering,
    or_equal: bool,
    value: Value<'a>,
    /// The value's time, if the path is the time field.
    time: Option<Millis>,
}

/// The value that a filter's field must equal, if the condition says so.
pub fn equality(condition: Value<'_>) -> Option<Value<'_>> {
    match operators(condition) {
        Some(operators) => operators.get("$eq"),
        None => (condition.tag != Tag::RegularExpression).then_some(condition),
    }
}

fn operators(condition: Value<'_>) -> Option<Doc<'_>> {
    let is_operator = |name: &[u8]| name.starts_with(b"$") && !matches!(name, b"$ref" | b"$id" | b"$db");
    condition.as_doc().filter(|doc| doc.first().is_some_and(|(name, _)| is_operator(name)))
}

/// Whether matching this value means having it as a sort key.
pub(super) fn is_plain(value: Value) -> bool {
    !matches!(value.tag, Tag::Array | Tag::Null | Tag::Undefined | Tag::RegularExpression | Tag::MinKey | Tag::MaxKey)
}

struct Reader<'l> {
    layout: &'l Layout,
    collated: bool,
    /// The fields to read besides those that zones describe.
    fields: &'l [String],
}

impl Reader<'_> {
    fn usable(&self, value: Value) -> bool {
        is_plain(value) && !(self.collated && value.is_collatable())
    }

    fn read<'a>(&self, filter: Doc<'a>, demands: &mut Demands<'a>) {
        for (name, condition) in filter.iter() {
            let clauses = || condition.as_array().unwrap_or(Doc::EMPTY).docs();
            let demand = |(operator, value): (&[u8], Value<'a>)| self.demand(name, operator, value);
            match (name, operators(condition)) {
                (b"$and", _) => clauses().for_each(|clause| self.read(clause, demands)),
                (b"$or", _) => demands.push(Demand::Any(clauses().map(|clause| self.demands(clause)).collect())),
                _ if !self.is_zoned(name) => {}
                (_, None) => demands.extend(demand((b"$eq", condition))),
                (_, Some(tests)) => demands.extend(tests.iter().filter_map(demand)),
            }
        }
    }

    fn demands<'a>(&self, filter: Doc<'a>) -> Demands<'a> {
        let mut demands = Demands::new();
        self.read(filter, &mut demands);
        demands
    }

    fn is_zoned(&self, path: &[u8]) -> bool {
        let zoned = self.layout.ranged_paths().chain(self.layout.rule.zoned_paths());
        zoned.chain(self.fields.iter().map(String::as_str)).any(|zoned| zoned.as_bytes() == path)
    }

    fn demand<'a>(&self, path: &'a [u8], operator: &[u8], value: Value<'a>) -> Option<Demand<'a>> {
        let (wanted, or_equal) = match operator {
            b"$eq" => (Ordering::Equal, true),
            b"$gt" => (Ordering::Greater, false),
            b"$gte" => (Ordering::Greater, true),
            b"$lt" => (Ordering::Less, false),
            b"$lte" => (Ordering::Less, true),
            b"$in" => {
                let mut values: Vec<_> = value.as_array()?.values().collect();
                values.sort_by(|a, b| compare(*a, *b));
                return values.iter().all(|value| self.usable(*value)).then_some(Demand::In(path, values));
            }
            _ => return None,
        };
        let rule = &self.layout.rule;
        let time = rule.time_format.place(value).filter(|_| path == rule.time_field.as_bytes());
        self.usable(value).then_some(Demand::Compare(Comparison { path, wanted, or_equal, value, time }))
    }
}

impl<'a> Selector<'a> {
    /// `collation` is the command's own, if it has one.
    pub fn new(layout: &Layout, filter: Doc<'a>, collation: Option<Doc>) -> Self {
        Self::with_fields(layout, filter, collation, &layout.filter_fields().built)
    }

    /// A selector whose [`Selector::values_of`] also knows these `fields`.
    pub(super) fn with_fields(layout: &Layout, filter: Doc<'a>, collation: Option<Doc>, fields: &[String]) -> Self {
        // Zones are measured under the collection's collation, and compared as bytes.
        let reader = Reader { layout, fields, collated: collation.is_some() || layout.template.collation().is_some() };
        let mut selector = Selector { demands: reader.demands(filter), keys: SmallVec::new(), is_point: false };
        for (place, index) in layout.template.unique().iter().enumerate() {
            // A multikey compound index allows two documents with the same values in other pairs.
            if index.fields.len() > 1 && index.fields.iter().any(|field| field.contains('.')) {
                continue;
            }
            let value = |field| filter.get(field).and_then(equality).filter(|value| is_plain(*value));
            if let Some(key) = index.fields.iter().map(value).collect::<Option<SmallVec<[_; 2]>>>() {
                let same_collation = collation.is_none() && (index.is_id() || !reader.collated);
                let is_unique = layout.has_built(index.name())
                    && index.partial().is_none()
                    && !index.spec().has("prepareUnique")
                    && layout.rule.placement == Placement::Current;
                selector.is_point |= is_unique && (same_collation || !key.iter().any(|value| value.is_collatable()));
                if key.iter().all(|value| reader.usable(*value)) {
                    selector.keys.push((FilteredKey::Unique(place), [hash_key(&key)].into()));
                }
            } else if let [field] = &index.fields[..] {
                selector.confine(FilteredKey::Unique(place), field);
            }
        }
        for (place, field) in layout.rule.lookup_keys.iter().enumerate() {
            selector.confine(FilteredKey::Declared(place), field);
        }
        for (place, field) in layout.filter_fields().built.iter().enumerate() {
            selector.confine(FilteredKey::Automatic(place), field);
        }
        selector
    }

    /// The values, if any, to which the filter confines `field`.
    pub(super) fn values_of(&self, field: &str) -> Option<&[Value<'a>]> {
        self.demands.iter().find_map(|demand| demand.allowed(field))
    }

    /// Notes the values allowed for a key of one field.
    fn confine(&mut self, key: FilteredKey, field: &str) {
        let hashes = self.values_of(field).map(|values| values.iter().map(|value| hash_key(&[*value])).collect());
        self.keys.extend(hashes.map(|hashes| (key, hashes)));
    }

    /// Paths that must have a value between two, either of which may be open.
    pub fn spans(&self) -> impl Iterator<Item = (&[u8], Option<Value<'a>>, Option<Value<'a>>)> {
        self.demands.iter().filter_map(|demand| match demand {
            Demand::In(path, values) => Some((*path, values.first().copied(), values.last().copied())),
            Demand::Compare(Comparison { path, wanted, value, .. }) => {
                Some((*path, wanted.is_ge().then_some(*value), wanted.is_le().then_some(*value)))
            }
            Demand::Any(_) => None,
        })
    }

    /// Whether the filter names values of a key that has filters, and so probably matches few documents.
    pub fn is_lookup(&self) -> bool {
        !self.keys.is_empty()
    }

    /// Whether `period` may hold a document that matches, live or not.
    pub fn reaches(&self, routing: &Routing, period: &Period) -> bool {
        let may_hold = |(key, hashes): &(FilteredKey, Hashes)| key.may_be_in(routing, period, hashes);
        // For one key, its filter rules out the most for the least.
        match self.keys.iter().all(|(_, hashes)| hashes.len() == 1) {
            true => self.keys.iter().all(may_hold) && meets(&self.demands, routing, period),
            false => meets(&self.demands, routing, period) && self.keys.iter().all(may_hold),
        }
    }
}

impl FilteredKey {
    /// Whether `period` may hold a value of this key that has one of `hashes`.
    fn may_be_in(self, routing: &Routing, period: &Period, hashes: &[u64]) -> bool {
        let layout = &routing.layout;
        let filter = match self {
            FilteredKey::Unique(at) => routing.key_filter(period, &layout.template.unique()[at].fields),
            // It is changed in place where times are.
            FilteredKey::Declared(_) if period.unbounded_since.is_some() => None,
            FilteredKey::Declared(at) => routing.key_filter(period, &layout.rule.lookup_keys[at..=at]),
            FilteredKey::Automatic(at) => routing.automatic_filter(period, &layout.filter_fields().built[at]),
        };
        filter.is_none_or(|bits| hashes.iter().any(|hash| bits.contains_hash(*hash)))
    }
}

impl Routing {
    /// The periods that may hold a match, live or not, oldest first.
    pub(super) fn reached_by(&self, selector: &Selector) -> Vec<&Period> {
        let reaches = |period: &&Period| selector.reaches(self, period);
        match selector.spans().find_map(|(path, least, greatest)| self.between(path, least, greatest)) {
            Some(near) => near.into_iter().filter(reaches).collect(),
            None => self.layout.periods.iter().filter(reaches).collect(),
        }
    }

    /// The periods that may hold a match, oldest first. There is always one, so that the database
    /// judges every request.
    pub fn candidates(&self, selector: &Selector) -> Vec<&Period> {
        let (all, demands_nothing) = (&self.layout.periods, selector.demands.is_empty() && selector.keys.is_empty());
        let mut periods;
        if demands_nothing && self.trusts_zones {
            let ends = self.layout.index.ends.get_or_init(|| all.iter().map(|period| self.end(period)).collect());
            periods = Vec::with_capacity(ends.len());
            periods.extend(all.iter().zip(ends).filter(|(_, end)| **end > self.edge).map(|(period, _)| period));
        } else {
            periods = self.reached_by(selector);
            periods.retain(|period| self.may_hold_live(period));
        }
        if periods.is_empty() {
            periods.push(self.layout.open());
        }
        periods
    }

    /// Whether a document may move from one of `periods` to another. The open one may have closed by now.
    pub fn moves_among(&self, periods: &[&Period]) -> bool {
        self.layout.moves_since.is_some() && periods.len() > 1
    }

    /// The candidates in the order in which to look for one document.
    ///
    /// Any match will do, so the oldest is taken, as a plain collection would. If there can be only
    /// one, or `recent` says that matches gather in the open period, the likeliest period comes first.
    /// Where documents move, the open period comes last as well.
    pub fn search_order(&self, selector: &Selector, recent: bool) -> Vec<&Period> {
        let mut periods = self.candidates(selector);
        let moves = self.moves_among(&periods);
        if selector.is_point || recent {
            let closed = periods.iter().filter(|period| period.is_closed()).count();
            let open = periods[closed..].to_vec();
            // A zone that singles out one period is seldom wrong, unless the document has moved.
            if recent || moves || closed > 1 {
                periods.reverse();
                periods.extend(open.into_iter().filter(|_| moves));
            } else {
                periods[..closed].reverse();
            }
        }
        periods
    }

    /// Why a plan has kept or pruned `period`, in the words of `explain`.
    pub fn pruning_reason(&self, selector: &Selector, period: &Period, is_kept: bool) -> &'static str {
        let lacks_key = |(key, hashes): &(FilteredKey, Hashes)| {
            matches!(key, FilteredKey::Automatic(_)) && !key.may_be_in(self, period, hashes)
        };
        match period.zone.as_ref() {
            _ if is_kept && !period.is_closed() => "it is open",
            None if is_kept => "it has not been measured yet",
            _ if is_kept => "its zone allows a match",
            Some(zone) if zone.is_empty() => "it is empty",
            _ if !self.may_hold_live(period) => "all of it has expired",
            _ if selector.keys.iter().any(lacks_key) => "its automatic key filter lacks the value",
            _ => "the filter lies outside its zone",
        }
    }
}

impl<'a> Demand<'a> {
    /// The values of which `field` must have one, if that is the demand.
    fn allowed(&self, field: &str) -> Option<&[Value<'a>]> {
        match self {
            Demand::In(path, values) if *path == field.as_bytes() => Some(values),
            Demand::Compare(test) if test.path == field.as_bytes() && test.wanted.is_eq() => {
                Some(std::slice::from_ref(&test.value))
            }
            _ => None,
        }
    }

    fn fits_part(&self, routing: &Routing, period: &Period) -> bool {
        let Some((split, slot)) = routing.layout.rule.split_by.as_ref().zip(period.slot) else { return true };
        self.allowed(&split.field).is_none_or(|values| values.iter().any(|value| split.part_of(*value) == slot.part))
    }
}

fn meets(demands: &Demands, routing: &Routing, period: &Period) -> bool {
    demands.iter().all(|demand| match demand {
        _ if !demand.fits_part(routing, period) => false,
        Demand::Any(clauses) => clauses.iter().any(|clause| meets(clause, routing, period)),
        Demand::In(path, values) => routing.range(period, path).is_none_or(|(min, max)| {
            let from_min = values.partition_point(|value| compare(*value, min).is_lt());
            values.get(from_min).is_some_and(|value| compare(*value, max).is_le())
        }),
        Demand::Compare(test) => test.fits_times(routing, period) && test.fits_range(routing, period),
    })
}

impl Comparison<'_> {
    /// Whether something between bounds that compare with the value as `min` and `max` can pass.
    fn fits(&self, min: impl Fn() -> Ordering, max: impl Fn() -> Ordering, or_equal: bool) -> bool {
        let above = || if or_equal { max().is_ge() } else { max().is_gt() };
        let below = || if or_equal { min().is_le() } else { min().is_lt() };
        (self.wanted.is_lt() || above()) && (self.wanted.is_gt() || below())
    }

    fn fits_range(&self, routing: &Routing, period: &Period) -> bool {
        let Some((min, max)) = routing.range(period, self.path) else { return true };
        self.fits(|| compare(min, self.value), || compare(max, self.value), self.or_equal)
    }

    /// Many values share one time, so a strict comparison can still pass at the bound.
    fn fits_times(&self, routing: &Routing, period: &Period) -> bool {
        let Some(time) = self.time else { return true };
        let rule = &routing.layout.rule;
        let (time, times) = match period.slot {
            _ if rule.time_format.is_ordered() => {
                // Seconds in a field of milliseconds are unreadable, and less than every time.
                let has_lesser = rule.time_format == TimeFormat::EpochMs && self.wanted.is_lt();
                (time, routing.times(period).filter(|known| !(has_lesser && known.undated)).map(|known| known.times))
            }
            // Strings sort by their dates, but within a day by how they are written.
            Some(slot) if rule.placement == Placement::Time => {
                let days = Times { earliest: slot.start.div_euclid(DAY), latest: (slot.end - 1).div_euclid(DAY) };
                (time.div_euclid(DAY), Some(Some(days)))
            }
            _ => return true,
        };
        let fits = |times: Times| self.fits(|| times.earliest.cmp(&time), || times.latest.cmp(&time), true);
        times.is_none_or(|times| times.is_some_and(fits))
    }
}

#[cfg(test)]
mod tests {
    use bson::{Document, doc};

    use super::*;
    use crate::{
        model::testing::{layout, noon},
        plan::read::testing::{date, four_days, moving, raw, still},
    };

    fn kept(routing: &Routing, filter: &Document) -> String {
        let filter = raw(filter);
        let periods = routing.candidates(&Selector::new(&routing.layout, filter.as_doc(), None));
        periods.iter().map(|period| period.name.as_str()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn period_is_pruned_only_where_its_zone_rules_a_match_out() {
        let all = "p0 p1 p2 p3";
        for (filter, expected) in [
            (doc! { "n": 1 }, all),
            (doc! { "ts": date(1) }, "p1 p3"),
            (doc! { "ts": { "$gte": date(2) } }, "p2 p3"),
            (doc! { "ts": { "$gt": date(0), "$lt": date(1) } }, "p0 p1 p3"),
            (doc! { "_id": { "$gt": 199 } }, "p2 p3"),
            (doc! { "_id": { "$gte": 199.0 } }, "p1 p2 p3"),
            (doc! { "_id": { "$in": [5, 205] } }, "p0 p2 p3"),
            (doc! { "_id": { "$in": [] } }, "p3"),
            (doc! { "$or": [{ "_id": 5 }, { "ts": date(2) }] }, "p0 p2 p3"),
            (doc! { "$and": [{ "_id": 5 }, { "ts": date(2) }] }, "p3"),
            (doc! { "$or": [{ "_id": 5 }, { "n": 1 }] }, all),
            (doc! { "$nor": [{ "_id": 5 }] }, all),
            (doc! { "_id": { "$ne": 5 } }, all),
            (doc! { "ts": null }, all),
            (doc! { "ts": [date(1)] }, all),
            (doc! { "_id": { "$in": [5, null] } }, all),
        ] {
            assert_eq!(kept(&still(), &filter), expected, "{filter}");
        }
    }

    #[test]
    fn pruning_goes_by_what_is_known_of_each_period() {
        let unbounded = four_days(|layout| layout.edit_periods(|periods| periods[0].unbounded_since = Some(1)));
        let later = |rule| Routing::new(layout(rule, Vec::new(), 4).into(), noon(31));
        for (routing, filter, expected) in [
            (unbounded.clone(), doc! { "ts": date(1) }, "p0 p1 p3"),
            (unbounded, doc! { "_id": 150 }, "p1 p3"),
            (still().without_zones(), doc! { "_id": 150 }, "p0 p1 p2 p3"),
            (later(""), doc! {}, "p1 p2 p3"),
            (later("placement = 'time'"), doc! { "ts": date(2) }, "events p2"),
        ] {
            assert_eq!(kept(&routing, &filter), expected, "{filter}");
        }
    }

    #[test]
    fn one_document_is_looked_for_in_the_likeliest_period_first() {
        for (routing, filter, recent, expected) in [
            (still(), doc! { "n": 1 }, false, &[0, 1, 2, 3][..]),
            (still(), doc! { "n": 1 }, true, &[3, 2, 1, 0]),
            (moving(), doc! { "n": 1 }, true, &[3, 2, 1, 0, 3]),
            (still(), doc! { "_id": 150 }, false, &[1, 3]),
            (still().without_zones(), doc! { "_id": 150 }, false, &[3, 2, 1, 0]),
            (moving(), doc! { "_id": 350 }, false, &[3]),
        ] {
            let raw = raw(&filter);
            let periods = routing.search_order(&Selector::new(&routing.layout, raw.as_doc(), None), recent);
            assert_eq!(routing.positions(&periods), expected, "{filter}");
        }
    }

    #[test]
    fn filter_is_a_point_only_on_a_whole_key_that_is_unique_across_periods() {
        let indexes = [
            doc! { "name": "pair", "key": { "a": 1, "b": 1 }, "unique": true },
            doc! { "name": "some", "key": { "c": 1 }, "unique": true, "partialFilterExpression": { "n": 1 } },
        ];
        let collation = raw(&doc! { "locale": "en" });
        for (rule, filter, is_collated, expected) in [
            ("", doc! { "_id": "a" }, false, true),
            ("", doc! { "_id": "a" }, true, false),
            ("", doc! { "_id": { "$eq": 1 } }, true, true),
            ("", doc! { "a": 1, "b": 2 }, false, true),
            ("", doc! { "a": 1 }, false, false),
            ("", doc! { "a": 1, "b": null }, false, false),
            ("", doc! { "c": 1 }, false, false),
            ("placement = 'time'", doc! { "_id": 1 }, false, false),
        ] {
            let (layout, raw) = (layout(rule, indexes.iter().map(raw).collect(), 2), raw(&filter));
            let selector = Selector::new(&layout, raw.as_doc(), is_collated.then(|| collation.as_doc()));
            assert_eq!(selector.is_point, expected, "{filter}");
        }
    }
}
