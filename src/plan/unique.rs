//! Which periods must be probed for the unique keys that a write wants.
//!
//! Closed periods gain no keys, so a key that is free there stays free, and the open period's own index settles
//! every race.

use std::collections::BTreeMap;

use super::{Routing, WriteContext};
use crate::{
    model::{Key, Period, UniqueIndex, hash_key},
    value::{Doc, Tag, TimeFormat, Value, compare},
};

/// A key, and the position of the document that wants it.
pub type Claim<'d> = (Key<'d>, usize);

/// The probes of one unique index.
#[derive(Debug, PartialEq)]
pub struct IndexProbe<'a, 'd> {
    /// The index's position among the unique ones, which is the order in which the server checks them.
    pub index_at: usize,
    claims: Vec<Claim<'d>>,
    /// Each period that may hold any of the claims, and their positions.
    periods: Vec<(&'a Period, Vec<usize>)>,
}

pub type Probes<'a, 'd> = Vec<IndexProbe<'a, 'd>>;

/// A live document holds a key that another wants.
pub struct Conflict<'a, 'd> {
    pub index_at: usize,
    pub key: Key<'d>,
    /// Where the holder is.
    pub period: &'a Period,
}

/// By the position of the document that wants the key.
pub type Conflicts<'a, 'd> = BTreeMap<usize, Conflict<'a, 'd>>;

impl Conflict<'_, '_> {
    /// Whether the server would meet this conflict first, and so report it.
    pub fn precedes(&self, other: &Self, indexes: &[UniqueIndex]) -> bool {
        self.index_at.cmp(&other.index_at).then_with(|| indexes[self.index_at].order(&self.key, &other.key)).is_lt()
    }
}

impl<'a, 'd> IndexProbe<'a, 'd> {
    /// None if the zones show that none of `periods` holds a key of `docs`.
    fn new(routing: &Routing, index_at: usize, docs: &[Doc<'d>], periods: &[&'a Period]) -> Option<Self> {
        let index = &routing.layout.template.unique()[index_at];
        let collated = index.collation().is_some() || routing.layout.template.collation().is_some();
        let is_zoned =
            |value: &Value| !(matches!(value.tag, Tag::Null | Tag::Undefined) || (collated && value.is_collatable()));
        let all = docs.iter().enumerate().flat_map(|(at, doc)| index.keys(*doc).into_iter().map(move |key| (key, at)));
        // Those that a zone can rule out come first and in order, to be held against its range.
        let (mut claims, unzoned): (Vec<_>, Vec<_>) = all.partition(|(key, _)| key.first().is_some_and(is_zoned));
        claims.sort_by(|(a, _), (b, _)| compare(a[0], b[0]));
        let hashes: Vec<_> = claims.iter().map(|(key, _)| hash_key(key)).collect();
        claims.extend(unzoned);

        let range_in = |period: &'a Period| routing.range(period, index.fields.first()?.as_bytes());
        let may_hold = |period: &'a Period| -> Vec<usize> {
            let filter = routing.key_filter(period, &index.fields).filter(|_| index.collation().is_none());
            let passes = |at: &usize| filter.is_none_or(|bits| bits.contains_hash(hashes[*at]));
            let mut within = 0..hashes.len();
            // For one key, its filter rules out the most for the least.
            if hashes.len() == 1 && !passes(&0) {
                within = 0..0;
            } else if let Some((min, max)) = range_in(period) {
                within.end = claims[..within.end].partition_point(|(key, _)| compare(key[0], max).is_le());
                within.start = claims[..within.end].partition_point(|(key, _)| compare(key[0], min).is_lt());
            }
            within.filter(passes).chain(hashes.len()..claims.len()).collect()
        };
        let periods: Vec<_> =
            periods.iter().map(|period| (*period, may_hold(period))).filter(|(_, held)| !held.is_empty()).collect();
        (!periods.is_empty()).then_some(IndexProbe { index_at, claims, periods })
    }

    /// Each period to ask, and for what.
    pub fn asks(&self) -> Vec<(&'a Period, Vec<&Claim<'d>>)> {
        self.periods.iter().map(|(period, held)| (*period, held.iter().map(|at| &self.claims[*at]).collect())).collect()
    }
}

/// The probes for the keys of `docs` in `periods`.
pub fn probes_in<'a, 'd>(routing: &Routing, docs: &[Doc<'d>], periods: &[&'a Period]) -> Probes<'a, 'd> {
    let indexes = 0..if periods.is_empty() { 0 } else { routing.layout.template.unique().len() };
    indexes.filter_map(|index_at| IndexProbe::new(routing, index_at, docs, periods)).collect()
}

/// The probes that must come before `docs` are written to `target`.
pub fn probes_for<'a, 'd>(cx: WriteContext<'a>, docs: &[Doc<'d>], target: &'a Period) -> Probes<'a, 'd> {
    let (routing, template) = (cx.routing, &cx.layout().template);
    let (ids, by_value) = (|| docs.iter().filter_map(|doc| doc.get("_id")), |a: &Value, b: &Value| compare(*a, *b));
    // Where `_id` is the only key and rises, as in a log, this leaves no period to look at.
    let has_only_ids = template.unique().len() == 1 && template.collation().is_none();
    let near = has_only_ids.then(|| routing.between(b"_id", ids().min_by(by_value), ids().max_by(by_value)));
    let periods: Vec<_> = match near.flatten() {
        Some(near) => unguarded(cx, near.into_iter(), target).collect(),
        None => unguarded(cx, cx.layout().periods.iter(), target).collect(),
    };
    let mut probes = probes_in(routing, docs, &periods);
    // An ObjectId from within the retention is taken to be new, which spares a log the round trip.
    let is_new = |id: Value| TimeFormat::ObjectId.read(id).is_some_and(|made| Some(made) > routing.edge);
    if evicts_by_time(cx) && !ids().all(is_new) {
        let expiring = |period: &&Period| period.name != target.name && routing.expired(period).is_some();
        let expiring: Vec<_> = cx.layout().periods.iter().filter(expiring).collect();
        probes.extend(IndexProbe::new(routing, 0, docs, &expiring));
    }
    probes
}

/// Under `placement = "time"` no key is probed for, except that the delete event of an expired `_id` must come before
/// its reuse.
pub(super) fn evicts_by_time(cx: WriteContext) -> bool {
    cx.places_by_time() && cx.current.watch.is_some()
}

/// The probes for a document that a transaction has written already, so that the index of its period has passed it.
pub fn probes_after<'a, 'd>(cx: WriteContext<'a>, doc: Doc<'d>) -> Probes<'a, 'd> {
    let closed = unguarded(cx, cx.layout().periods.iter(), cx.layout().open()).filter(|period| period.is_closed());
    probes_in(cx.routing, &[doc], &closed.collect::<Vec<_>>())
}

/// Whether a write to `target` may need probes, depending on its keys.
pub(super) fn may_probe(cx: WriteContext, target: &Period) -> bool {
    unguarded(cx, cx.layout().periods.iter().rev(), target).next().is_some()
}

/// Those of `periods` whose keys the indexes of `target` do not guard. A transaction does not survive a duplicate key,
/// so it must also find the expired holders in `target` itself beforehand.
fn unguarded<'a>(
    cx: WriteContext<'a>,
    periods: impl Iterator<Item = &'a Period>,
    target: &'a Period,
) -> impl Iterator<Item = &'a Period> {
    let is_on = !cx.places_by_time() && cx.probes_keys;
    // The delete event of an expired holder must come before the write, wherever that holder is. A TTL index would give
    // that event even to a stream that is opened only after the write.
    let matters = move |period: &Period| {
        cx.current.watch.is_some() || cx.routing.may_hold_live(period) || cx.layout().has_running_ttl(period)
    };
    let closed = periods.filter(move |period| is_on && period.is_closed() && matters(period));
    closed.chain((cx.in_transaction && cx.routing.expired(target).is_some()).then_some(target))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{doc, plan::target::testing::Scene, value::DocBuf};

    #[test]
    fn period_is_probed_only_for_the_keys_that_its_zone_allows() {
        let id = |id: i32| doc! { "_id": id };
        // Each probe is the index's position, the period, and the documents whose keys are asked for.
        let cases: [(&str, Vec<DocBuf>, &[&str]); 13] = [
            ("", vec![id(500)], &[]),
            ("", vec![doc! { "n": 1 }], &[]),
            ("", vec![id(150), id(500), id(7), id(5)], &["0 p0 [3, 2]", "0 p1 [0]"]),
            ("", vec![doc! { "_id": Value::NULL }, id(500)], &["0 p0 [0]", "0 p1 [0]"]),
            ("key", vec![id(5).with("k", 1)], &["0 p0 [0]", "1 p0 [0]", "1 p1 [0]"]),
            ("key expired", vec![id(5).with("k", 1)], &[]),
            ("key time", vec![id(5).with("k", 1)], &[]),
            ("transaction", vec![id(500)], &["0 p2 [0]"]),
            ("expired watched", vec![id(5), id(500)], &["0 p0 [0]"]),
            ("expired ttl", vec![id(5), id(500)], &["0 p0 [0]"]),
            ("key time expired watched", vec![id(5).with("k", 1)], &["0 events [0]", "0 p0 [0]", "0 p1 [0]"]),
            ("time watched", vec![id(5)], &["0 events [0]"]),
            ("time watched", vec![doc! { "_id": bson::oid::ObjectId::from_bytes([0x60; 12]) }], &[]),
        ];
        for (words, docs, expected) in cases {
            let (scene, docs) = (Scene::new(words), docs.iter().map(DocBuf::as_doc).collect::<Vec<_>>());
            let mut asked = Vec::new();
            for probe in probes_for(scene.context(), &docs, scene.periods("p2")[0]) {
                for (period, claims) in probe.asks() {
                    let positions: Vec<_> = claims.iter().map(|(_, at)| at).collect();
                    asked.push(format!("{} {} {positions:?}", probe.index_at, period.name));
                }
            }
            assert_eq!(asked, expected, "{words} {docs:?}");
        }
    }
}
