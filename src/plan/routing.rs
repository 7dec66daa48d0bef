//! A layout at one instant: which documents are live, and where a new one belongs.

use std::sync::Arc;

use crate::{
    array, doc,
    model::{Bits, Cutoff, Layout, Period, Placement, Slot, Times},
    value::{Doc, DocBuf, Millis, Moment, Tag, TimeFormat, Value, filter::both},
};

#[derive(Clone)]
pub struct Routing {
    pub layout: Arc<Layout>,
    pub now: Millis,
    /// While the upstream's clock is in doubt, the time that it should show in place of `now`.
    instead: Option<Millis>,
    /// Times at or before this have expired in every class.
    pub(super) edge: Option<Millis>,
    /// A zone says nothing of the time before it was measured, which a snapshot may read.
    pub(super) trusts_zones: bool,
    /// An automatic filter can be withdrawn, and lacks the keys that were gone when it was built.
    trusts_automatic_filters: bool,
}

/// What is known of a period's times.
pub struct KnownTimes {
    pub times: Option<Times>,
    pub undated: bool,
}

pub enum Bound<'a> {
    Key(Value<'a>),
    Date([u8; 8]),
}

impl Bound<'_> {
    pub fn as_value(&self) -> Value<'_> {
        match self {
            Bound::Key(key) => *key,
            Bound::Date(bytes) => Value { tag: Tag::DateTime, bytes },
        }
    }
}

/// The period in which a new document belongs.
pub enum TargetPeriod<'a> {
    Existing(&'a Period),
    /// One that is yet to be made; failing that, [`Layout::open`].
    New(Slot),
}

impl Routing {
    pub fn new(layout: Arc<Layout>, now: Millis) -> Self {
        Routing {
            edge: layout.rule.edge_of_all(now),
            layout,
            now,
            instead: None,
            trusts_zones: true,
            trusts_automatic_filters: true,
        }
    }

    /// For a client's request.
    pub fn at(layout: Arc<Layout>, moment: Moment) -> Self {
        Self::new(layout, moment.shown).doubting(moment)
    }

    pub fn doubting(self, moment: Moment) -> Self {
        Routing { instead: moment.instead, ..self }
    }

    /// Makes sure that a write takes nothing for expired only because the upstream's clock is ahead. It would
    /// give such a document's keys to another, or miss it, and the document will show again.
    pub fn prepare_for_writing(&mut self) {
        if self.trusted_now() < self.now {
            (self.now, self.edge) = (self.trusted_now(), self.trusted_edge());
        }
    }

    pub fn moment(&self) -> Moment {
        Moment { shown: self.now, instead: self.instead }
    }

    pub fn is_clock_in_doubt(&self) -> bool {
        self.instead.is_some()
    }

    /// The time by which documents are placed, so that a wrong clock makes no period.
    pub fn trusted_now(&self) -> Millis {
        self.instead.unwrap_or(self.now)
    }

    fn trusted_edge(&self) -> Option<Millis> {
        self.instead.map_or(self.edge, |now| self.layout.rule.edge_of_all(now))
    }

    /// The same instant, under another version of the layout.
    pub fn of_layout(&self, layout: Arc<Layout>) -> Self {
        // An older version may list an automatic filter that has been withdrawn for a write which the read waits for.
        let trusts_automatic_filters = self.trusts_automatic_filters && layout.version == self.layout.version;
        Routing { trusts_zones: self.trusts_zones, trusts_automatic_filters, ..Self::at(layout, self.moment()) }
    }

    pub fn without_zones(self) -> Self {
        Routing { trusts_zones: false, ..self }
    }

    pub fn without_automatic_filters(self) -> Self {
        Routing { trusts_automatic_filters: false, ..self }
    }

    pub fn cutoff<'p>(&self, period: &'p Period) -> Cutoff<'p> {
        self.layout.cutoff(period, self.now)
    }

    pub(super) fn times(&self, period: &Period) -> Option<KnownTimes> {
        let rule = &self.layout.rule;
        if let (Placement::Time, Some(slot)) = (rule.placement, period.slot) {
            let (early, late) = rule.time_format.slack();
            let times = Times { earliest: slot.start - early, latest: slot.end - 1 + late };
            return Some(KnownTimes { times: Some(times), undated: rule.ttl_field.is_some() });
        }
        let zone = period.zone.as_ref().filter(|_| self.trusts_zones && period.unbounded_since.is_none())?;
        Some(KnownTimes { times: zone.times, undated: zone.undated })
    }

    /// The least and greatest sort key that `path` can have in `period`, if known.
    pub fn range<'p>(&self, period: &'p Period, path: &[u8]) -> Option<(Value<'p>, Value<'p>)> {
        self.layout.range(period, path).filter(|_| self.trusts_zones)
    }

    /// The hashes that `period` may hold of the key on `fields`, if known.
    pub fn key_filter<'p>(&self, period: &'p Period, fields: &[String]) -> Option<&'p Bits> {
        let zone = period.zone.as_ref().filter(|_| self.trusts_zones)?;
        zone.filters.iter().find(|filter| filter.fields == fields)?.bits.get()
    }

    /// As [`Routing::key_filter`], for the automatic filter of `field`.
    pub fn automatic_filter<'p>(&self, period: &'p Period, field: &str) -> Option<&'p Bits> {
        period
            .automatic_filter(field)
            .filter(|_| self.trusts_zones && self.trusts_automatic_filters)?
            .built()?
            .bits
            .get()
    }

    /// The first sort key that `path` can have in `period`, going up or down, if known.
    pub fn bound<'p>(&self, period: &'p Period, path: &[u8], descending: bool) -> Option<Bound<'p>> {
        let rule = &self.layout.rule;
        if let (Placement::Time, TimeFormat::Date, Some(slot)) = (rule.placement, rule.time_format, period.slot) {
            let time = if descending { slot.end - 1 } else { slot.start };
            return (path == rule.time_field.as_bytes()).then(|| Bound::Date(time.to_le_bytes()));
        }
        self.range(period, path).map(|(min, max)| Bound::Key(if descending { max } else { min }))
    }

    /// The retention edge from which nothing in `period` is live; none if it is empty or all of it is hidden.
    pub(super) fn end(&self, period: &Period) -> Option<Millis> {
        let Some(KnownTimes { times, undated: false }) = self.times(period) else { return Some(Millis::MAX) };
        times.map(|times| times.latest).filter(|latest| Some(*latest) > period.hidden_until)
    }

    pub fn may_hold_live(&self, period: &Period) -> bool {
        self.end(period) > self.edge
    }

    /// A filter for the expired documents of `period`; none if it can have none.
    pub fn expired(&self, period: &Period) -> Option<DocBuf> {
        let earliest = |known: KnownTimes| known.times.map_or(Millis::MAX, |times| times.earliest);
        self.layout.rule.expired_from(self.times(period).map_or(Millis::MIN, earliest), self.cutoff(period))
    }

    /// The paths that [`Routing::is_live`] reads in a document of `period`.
    pub fn expiry_paths<'a>(&'a self, period: &'a Period) -> impl Iterator<Item = &'a str> {
        self.layout.rule.paths_at(self.cutoff(period))
    }

    /// `filter`, narrowed to the live documents of `period`, for a command under any collation.
    pub fn live(&self, period: &Period, filter: Doc) -> DocBuf {
        self.without_expired(period, self.narrowed(period, filter, true).as_ref().map_or(filter, DocBuf::as_doc))
    }

    /// The same for a command whose own `collation` is known. Without one, a long list of strings is cut down too.
    pub fn live_under(&self, period: &Period, filter: Doc, collation: Option<Doc>) -> DocBuf {
        let narrowed = self.narrowed(period, filter, collation.is_some());
        self.without_expired(period, narrowed.as_ref().map_or(filter, DocBuf::as_doc))
    }

    /// The second clause never holds. It keeps the planner from rewriting the first as a scan of
    /// the time index, which would reorder unsorted results. A range of time is read from that index anyway, and
    /// without the clause the server need not fetch the documents that it only counts or skips.
    fn without_expired(&self, period: &Period, filter: Doc) -> DocBuf {
        let never = || (!self.is_time_range(filter)).then(|| doc! { "_id": doc! { "$exists": false } });
        let live = self.expired(period).map(|expired| doc! { "$nor": array![expired, never()] });
        both(filter, live.as_ref().map(DocBuf::as_doc))
    }

    /// A filter for the live documents of `period`, for a read in the order of their times.
    pub fn live_in_time_order(&self, period: &Period) -> DocBuf {
        doc! { "$nor": self.expired(period).map(|expired| array![expired]) }
    }

    fn is_time_range(&self, filter: Doc) -> bool {
        fn is_range(tests: Value) -> bool {
            let bounds = |(operator, operand): (&[u8], Value)| match operator {
                b"$not" => is_range(operand),
                _ => matches!(operator, b"$gt" | b"$gte" | b"$lt" | b"$lte"),
            };
            tests.as_doc().is_some_and(|tests| !tests.is_empty() && tests.iter().all(bounds))
        }
        let is_on_time = |(name, tests): (&[u8], Value)| match name {
            b"$and" => tests.as_array().is_some_and(|all| all.docs().all(|clause| self.is_time_range(clause))),
            _ => name == self.layout.rule.time_field.as_bytes() && is_range(tests),
        };
        !filter.is_empty() && filter.iter().all(is_on_time)
    }

    pub fn is_live(&self, period: &Period, doc: Doc) -> bool {
        self.layout.rule.is_live(doc, self.cutoff(period))
    }

    /// [`Layout::rises`], where zones are what bounds the periods.
    pub fn rises(&self, path: &[u8]) -> Option<&[usize]> {
        self.layout.rises(path).filter(|_| self.trusts_zones && self.layout.rule.placement == Placement::Current)
    }

    /// [`Layout::places_between`], as periods.
    pub fn between(&self, path: &[u8], least: Option<Value>, greatest: Option<Value>) -> Option<Vec<&Period>> {
        Some(self.periods(&self.trusts_zones.then(|| self.layout.places_between(path, least, greatest))??))
    }

    /// The positions in the layout of `periods`, by which a plan names them.
    pub fn positions(&self, periods: &[&Period]) -> Vec<usize> {
        periods.iter().map(|period| self.layout.position(period)).collect()
    }

    /// The periods at `positions` in the layout.
    pub fn periods<'p>(&self, positions: impl IntoIterator<Item = &'p usize>) -> Vec<&Period> {
        positions.into_iter().map(|at| &self.layout.periods[*at]).collect()
    }

    /// The period in which `doc` belongs.
    pub fn target_of(&self, doc: Doc) -> TargetPeriod<'_> {
        let rule = &self.layout.rule;
        if rule.placement == Placement::Time {
            let Some((time, part)) = rule.place_of(doc) else { return TargetPeriod::Existing(self.layout.open()) };
            return self.target_by_time(time, part);
        }
        // The server is about to give it an ObjectId, which states the present.
        let gets_id = rule.time_field == "_id" && rule.time_format == TimeFormat::ObjectId && !doc.has("_id");
        self.target_at(rule.time_of(doc).or(gets_id.then_some(self.now)))
    }

    /// Where a document of this time belongs, unless it is placed by time.
    pub fn target_at(&self, time: Option<Millis>) -> TargetPeriod<'_> {
        let (layout, open) = (&self.layout, self.layout.open());
        let time = time.map(|time| time.max(self.trusted_edge().unwrap_or(Millis::MIN)).min(self.trusted_now()));
        let rolls = |time: &Millis| {
            open.slot.is_none_or(|slot| *time >= slot.end)
                && layout.rule.placement == Placement::Current
                && (layout.may_roll() || layout.next().is_some())
        };
        let slot = time.filter(rolls).and_then(|time| layout.period_length().slot(time));
        slot.map_or(TargetPeriod::Existing(open), TargetPeriod::New)
    }

    /// Whether `slot` follows the open period's, and began so lately that its documents may as well go there.
    pub fn has_just_begun(&self, slot: Slot) -> bool {
        let follows = self.layout.open().slot.is_some_and(|open| open.end == slot.start);
        follows && self.trusted_now() - slot.start < ((slot.end - slot.start) / 4).min(1000)
    }

    fn target_by_time(&self, time: Millis, part: u16) -> TargetPeriod<'_> {
        let (layout, rule) = (&self.layout, &self.layout.rule);
        let (early, late) = rule.time_format.slack();
        let is_own = |period: &&Period| period.slot.is_some_and(|slot| slot.holds(time) && slot.part == part);
        let is_wanted = match layout.periods.iter().rfind(is_own) {
            _ if Some(time.saturating_add(late)) <= self.trusted_edge() || layout.is_unrolling() => false,
            Some(period) if period.is_next() => true,
            Some(period) if Some(time - early) > period.hidden_until => return TargetPeriod::Existing(period),
            Some(_) => false,
            // Far-future times must not use up the periods that the present will need.
            None => layout.has_room() && (time <= self.trusted_now() || layout.room() > rule.max_periods / 2),
        };
        let slot = rule.period.slot(time).filter(|_| is_wanted);
        slot.map_or(TargetPeriod::Existing(layout.open()), |slot| TargetPeriod::New(Slot { part, ..slot }))
    }
}

#[cfg(test)]
mod tests {
    use bson::doc;

    use super::*;
    use crate::{
        model::testing::{day, layout, noon},
        plan::read::testing::{date, raw},
    };

    #[test]
    fn expiry_filter_goes_only_to_periods_that_may_need_it() {
        let routing = Routing::new(layout("", Vec::new(), 4).into(), noon(31));
        let state = |period| (routing.may_hold_live(period), routing.expired(period).is_some());
        let states: Vec<_> = routing.layout.periods.iter().map(state).collect();
        assert_eq!(states, [(false, true), (true, true), (true, false), (true, true)]);
    }

    #[test]
    fn new_document_goes_to_the_open_period_or_to_that_of_its_time() {
        let by_time = "placement = 'time'";
        for (rule, time, expected) in [
            ("", None, Ok("p3")),
            ("", Some(1), Ok("p3")),
            ("", Some(4), Err(day(4))),
            // A time in the future counts as now.
            ("", Some(99), Err(day(5))),
            (by_time, None, Ok("events")),
            (by_time, Some(1), Ok("p1")),
            (by_time, Some(99), Err(day(99))),
            (by_time, Some(-40), Ok("events")),
        ] {
            let routing = Routing::new(layout(rule, Vec::new(), 4).into(), noon(5));
            let target = match routing.target_of(raw(&doc! { "ts": time.map(date) }).as_doc()) {
                TargetPeriod::Existing(period) => Ok(period.name.as_str()),
                TargetPeriod::New(slot) => Err(slot),
            };
            assert_eq!(target, expected, "day {time:?} under {rule:?}");
        }
    }
}
