//! A layout at one instant: which documents are live, and where a new one belongs.

use std::sync::Arc;

use super::{Layout, Period, Placement, Selector, Slot, State, Times};
use crate::{
    array, doc,
    value::{Doc, DocBuf, Millis, Tag, TimeFormat, Value},
};

#[derive(Clone)]
pub struct View {
    pub layout: Arc<Layout>,
    pub now: Millis,
    /// The retention edge at `now`.
    edge: Option<Millis>,
    /// A zone says nothing of the time before it was measured, which a snapshot may read.
    trusts_zones: bool,
}

/// What is known of a period's times.
pub struct Known {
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

/// Where a new document belongs.
pub enum Home<'a> {
    In(&'a Period),
    /// In a period that is yet to be made; failing that, in [`Layout::open`].
    New(Slot),
}

/// A filter for one `_id`, whatever its value looks like.
pub fn by_id(id: Option<Value>) -> DocBuf {
    doc! { "_id": doc! { "$eq": id } }
}

/// A filter that demands both.
pub fn both(filter: Doc, other: Option<Doc>) -> DocBuf {
    match other {
        None => filter.to_buf(),
        Some(other) if other.iter().any(|(name, _)| filter.get(name).is_some()) => {
            doc! { "$and": array![filter, other] }
        }
        Some(other) => DocBuf::with_capacity(filter.bytes().len() + other.bytes().len()).and(filter).and(other),
    }
}

impl View {
    pub fn new(layout: Arc<Layout>, now: Millis) -> Self {
        View { edge: layout.rule.retention.edge(now), layout, now, trusts_zones: true }
    }

    pub fn without_zones(self) -> Self {
        View { trusts_zones: false, ..self }
    }

    fn edge(&self, period: &Period) -> Option<Millis> {
        self.edge.max(period.floor)
    }

    pub(super) fn times(&self, period: &Period) -> Option<Known> {
        if let (Placement::Time, Some(slot)) = (self.layout.rule.placement, period.slot) {
            return Some(Known { times: Some(Times { earliest: slot.start, latest: slot.end - 1 }), undated: false });
        }
        let zone = period.zone.as_ref().filter(|_| self.trusts_zones && period.loose_since.is_none())?;
        Some(Known { times: zone.times, undated: zone.undated })
    }

    /// The least and greatest sort key that `path` can have in `period`, if known.
    pub fn range<'p>(&self, period: &'p Period, path: &[u8]) -> Option<(Value<'p>, Value<'p>)> {
        let loose = period.loose_since.is_some() && path == self.layout.rule.time_field.as_bytes();
        let range = period.zone.as_ref().filter(|_| self.trusts_zones && !loose)?.range(path)?;
        Some((range.min.as_value(), range.max.as_value()))
    }

    /// Whether `period` may hold the key with this hash, in the index on `fields`.
    pub fn may_hold_key(&self, period: &Period, fields: &[String], hash: u64) -> bool {
        let filter = period
            .zone
            .as_ref()
            .filter(|_| self.trusts_zones)
            .and_then(|zone| zone.filters.iter().find(|filter| filter.fields == fields));
        filter.and_then(|filter| filter.bits.get()).is_none_or(|bits| bits.contains_hash(hash))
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

    pub fn may_hold_live(&self, period: &Period) -> bool {
        self.times(period).is_none_or(|known| {
            known.undated || known.times.is_some_and(|times| Some(times.latest) > self.edge(period))
        })
    }

    /// A filter for the expired documents of `period`; none if it can have none.
    pub fn expired(&self, period: &Period) -> Option<DocBuf> {
        let edge = self.edge(period)?;
        let possible = self.times(period).is_none_or(|known| known.times.is_some_and(|times| times.earliest <= edge));
        possible.then(|| self.layout.rule.expired_at(edge))?
    }

    /// `filter`, narrowed to the live documents of `period`.
    ///
    /// The second clause never holds. It keeps the planner from rewriting the first as a scan of
    /// the time index, which would reorder unsorted results.
    pub fn live(&self, period: &Period, filter: Doc) -> DocBuf {
        let never = || doc! { "_id": doc! { "$exists": false } };
        let live = self.expired(period).map(|expired| doc! { "$nor": array![expired, never()] });
        both(filter, live.as_ref().map(DocBuf::as_doc))
    }

    pub fn is_live(&self, period: &Period, doc: Doc) -> bool {
        self.edge(period).is_none_or(|edge| self.layout.rule.time_of(doc).is_none_or(|time| time > edge))
    }

    /// The periods that may hold a match, oldest first. There is always one, so that the database
    /// judges every request.
    pub fn candidates(&self, selector: &Selector) -> Vec<&Period> {
        let mut periods: Vec<_> = self.layout.periods.iter().filter(|period| selector.admits(self, period)).collect();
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

    /// Where `doc` belongs.
    pub fn home_of(&self, doc: Doc) -> Home<'_> {
        let rule = &self.layout.rule;
        // The server is about to give it an ObjectId, which states the present.
        let assigned = (rule.time_field == "_id" && rule.time_format == TimeFormat::ObjectId && !doc.has("_id"))
            .then_some(self.now);
        self.home_at(match rule.placement {
            Placement::Current => rule.time_of(doc).or(assigned),
            Placement::Time => rule.sole_time_of(doc),
        })
    }

    /// Where a document of this time belongs.
    pub fn home_at(&self, time: Option<Millis>) -> Home<'_> {
        let (layout, open) = (&self.layout, self.layout.open());
        let Some(time) = time else { return Home::In(open) };
        let slot = match layout.rule.placement {
            Placement::Current => {
                let time = time.max(self.edge.unwrap_or(Millis::MIN)).min(self.now);
                (open.slot.is_none_or(|slot| time >= slot.end) && (layout.has_room() || layout.next().is_some()))
                    .then_some(time)
            }
            Placement::Time if Some(time) <= self.edge => None,
            Placement::Time => {
                match layout.periods.iter().rfind(|period| period.slot.is_some_and(|slot| slot.holds(time))) {
                    Some(period) if period.state == State::Next => Some(time),
                    Some(period) if Some(time) > period.floor => return Home::In(period),
                    Some(_) => None,
                    // Far-future times must not use up the periods that the present will need.
                    None => (layout.has_room() && (time <= self.now || layout.room() > layout.rule.max_periods / 2))
                        .then_some(time),
                }
            }
        };
        slot.and_then(|time| layout.rule.period.slot(time)).map_or(Home::In(open), Home::New)
    }
}
