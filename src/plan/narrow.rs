//! Cutting a long `$in` down to the values that one period may hold. The server's work grows with the length of the
//! list, whatever it finds, so the whole list in each period would multiply that work by the number of periods.

use super::{Routing, prune::is_plain};
use crate::{
    model::{Period, hash_key},
    value::{ArrayBuf, Doc, DocBuf, Tag, Value, ValueBuf, compare},
};

/// A shorter filter costs the server less than it would cost the proxy to look into.
const LONG: usize = 512;

impl Routing {
    /// A filter that matches the same documents of `period` as `filter` does, if a shorter one may be found. With
    /// `may_be_collated`, the command may compare strings under a collation of its own.
    pub(super) fn narrowed(&self, period: &Period, filter: Doc, may_be_collated: bool) -> Option<DocBuf> {
        (filter.bytes().len() > LONG && period.zone.is_some()).then(|| {
            let is_collated = may_be_collated || self.layout.template.collation().is_some();
            Narrowing { routing: self, period, is_collated }.filter(filter)
        })
    }
}

struct Narrowing<'n> {
    routing: &'n Routing,
    period: &'n Period,
    /// Zones compare strings as bytes, so they then say nothing of strings.
    is_collated: bool,
}

impl Narrowing<'_> {
    fn filter(&self, filter: Doc) -> DocBuf {
        let mut narrowed = DocBuf::new();
        for (name, condition) in filter.iter() {
            match (name, condition.as_array()) {
                (b"$and", Some(clauses)) => {
                    let clause = |clause: Value| match clause.as_doc() {
                        Some(clause) => ValueBuf::new(self.filter(clause)),
                        None => ValueBuf::new(clause),
                    };
                    narrowed.push(name, clauses.values().map(clause).collect::<ArrayBuf>());
                }
                _ => match self.condition(name, condition) {
                    Some(condition) => narrowed.push(name, condition),
                    None => narrowed.push(name, condition),
                },
            }
        }
        narrowed
    }

    /// None unless `condition` has an `$in` on the first field of a unique index.
    fn condition(&self, path: &[u8], condition: Value) -> Option<DocBuf> {
        let Narrowing { routing, period, is_collated } = *self;
        let tests = condition.as_doc().filter(|tests| tests.iter().all(|(name, _)| name.starts_with(b"$")))?;
        let is_alone = tests.iter().filter(|(name, _)| *name == b"$in").count() == 1 && !tests.has("$ref");
        let values = tests.get("$in").filter(|_| is_alone)?.as_array()?;
        let mut indexes = routing.layout.template.unique().iter();
        let index = indexes.find(|index| index.fields.first().is_some_and(|first| first.as_bytes() == path))?;
        let is_whole_key = index.fields.len() == 1 && index.collation().is_none();
        let (range, bits) =
            (routing.range(period, path), routing.key_filter(period, &index.fields).filter(|_| is_whole_key));
        let may_hold = |value: &Value| {
            // The server refuses some documents in an `$in`, and must get to see them.
            let is_zoned =
                is_plain(*value) && value.tag != Tag::EmbeddedDocument && !(is_collated && value.is_collatable());
            let is_in_range = |(min, max)| compare(*value, max).is_le() && compare(*value, min).is_ge();
            !is_zoned
                || (range.is_none_or(is_in_range) && bits.is_none_or(|bits| bits.contains_hash(hash_key(&[*value]))))
        };
        Some(tests.set("$in", values.values().filter(may_hold).collect::<ArrayBuf>()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{array, doc, plan::target::testing::Scene};

    /// The period `p1` has the `_id`s from 100 to 199.
    #[test]
    fn period_gets_only_the_values_that_its_zone_allows() {
        let among = |ids: std::ops::Range<i32>, others: ArrayBuf| {
            doc! { "$in": ids.step_by(2).collect::<ArrayBuf>().and(others.as_doc().values()) }
        };
        let (all, own) = (|| among(0..300, array![]), || among(100..200, array![]));
        let odd = || array![Value::NULL, array![1], doc! { "$gt": 1 }];
        let scene = Scene::new("");
        for (period, is_collated, filter, expected) in [
            ("p1", false, doc! { "_id": all(), "n": all() }, Some(doc! { "_id": own(), "n": all() })),
            ("p1", false, doc! { "_id": all().with("$ne", 5) }, Some(doc! { "_id": own().with("$ne", 5) })),
            (
                "p1",
                false,
                doc! { "$and": array![doc! { "_id": all() }, 1] },
                Some(doc! { "$and": array![doc! { "_id": own() }, 1] }),
            ),
            ("p1", false, doc! { "_id": among(0..300, odd()) }, Some(doc! { "_id": among(100..200, odd()) })),
            ("p1", false, doc! { "_id": among(0..300, array!["a"]) }, Some(doc! { "_id": own() })),
            (
                "p1",
                true,
                doc! { "_id": among(0..300, array!["a"]) },
                Some(doc! { "_id": among(100..200, array!["a"]) }),
            ),
            ("p1", false, doc! { "$nor": array![doc! { "_id": all() }] }, None),
            ("p1", false, doc! { "_id": doc! { "a": 1 }.and(all().as_doc()) }, None),
            ("p2", false, doc! { "_id": all() }, None),
        ] {
            let narrowed = scene.routing.narrowed(scene.periods(period)[0], filter.as_doc(), is_collated);
            assert_eq!(
                narrowed.as_ref().unwrap_or(&filter),
                expected.as_ref().unwrap_or(&filter),
                "{period} {filter:?}"
            );
        }
    }
}
