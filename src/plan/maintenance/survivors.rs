//! Finding a period's survivors at the two ends of an index on the time.
//!
//! The expired times are one range of that index. Later times sort above it, and every other value, a missing one too,
//! above or below. So a read from each end, up to the first expired time, meets every survivor. It needs no negation,
//! for which Amazon DocumentDB uses no index.

use crate::{
    doc,
    model::{Cutoff, Rule, collation_or_simple},
    upstream::Capabilities,
    value::{Doc, DocBuf, ValueBuf, compare, path},
};

/// The field in which a row gives its place in the order of storage.
const RECORD_ID: &str = "__mongoroll_record";

pub struct IndexEnds<'a> {
    rule: &'a Rule,
    last_expired: ValueBuf,
    /// The arguments of a `find` that are the same at both ends.
    arguments: DocBuf,
}

/// Whether `index` holds every document, in the order of `field`.
fn orders_all_by(index: Doc, field: &str) -> bool {
    let key = index.doc("key").unwrap_or(Doc::EMPTY);
    // A text, geospatial or wildcard field makes an index sparse.
    key.first().is_some_and(|(first, _)| first == field.as_bytes())
        && key.iter().all(|(path, how)| how.as_f64().is_some() && !path.ends_with(b"$**"))
        && !(index.flag("sparse") || index.flag("hidden") || index.has("partialFilterExpression"))
}

impl<'a> IndexEnds<'a> {
    /// None if no index among the period's own `indexes` tells survivors from expired documents.
    pub fn of(rule: &'a Rule, cutoff: Cutoff, indexes: &[DocBuf], can: &Capabilities) -> Option<Self> {
        let is_decided_by_range = rule.time_format.is_ordered() && rule.has_one_retention();
        let last_expired = rule.time_format.last_value_at(cutoff.edge?).filter(|_| is_decided_by_range)?;
        let usable = indexes.iter().map(DocBuf::as_doc).filter(|index| orders_all_by(*index, &rule.time_field));
        let index = usable.min_by_key(|index| index.doc("key").map(|key| key.iter().count()))?;
        let record_id = can.has_record_ids().then(|| doc! { "$meta": "recordId" });
        let arguments = doc! {
            "projection": path::projection(rule.paths_at(cutoff)).with(RECORD_ID, record_id),
            "hint": index.get("name").filter(|_| !index.flag("clustered")),
            "collation": can.has_collations().then(|| collation_or_simple(index.doc("collation"))),
        };
        Some(IndexEnds { rule, last_expired, arguments })
    }

    /// The command that reads `limit` rows from the low end (1) or from the high end (-1).
    pub fn find(&self, period: &str, direction: i32, limit: usize) -> DocBuf {
        let sort = doc! { (&self.rule.time_field): direction };
        doc! { "find": period, "sort": sort, "limit": limit, "batchSize": limit + 1 }.and(self.arguments.as_doc())
    }

    /// Whether a read that has come to `row` has passed all survivors at its end. A document with an array of times
    /// shows nothing, since it may have sorted by any of them.
    pub fn has_reached_expired(&self, row: Doc) -> bool {
        path::sole(row, self.rule.time_field.as_bytes()).is_some_and(|time| {
            self.rule.time_format.read(time).is_some() && compare(time, self.last_expired.as_value()).is_le()
        })
    }

    /// The place of `row` in the order of storage, where the server tells it.
    pub fn record_id(row: Doc) -> Option<i64> {
        row.int(RECORD_ID)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        array,
        model::testing::{noon, rule},
        value::{Date, Value},
    };

    fn ends<'a>(rule: &'a Rule, index: &DocBuf) -> Option<IndexEnds<'a>> {
        IndexEnds::of(rule, rule.cutoff(noon(20_030)), std::slice::from_ref(index), &Capabilities::replica_set())
    }

    #[test]
    fn only_an_index_of_every_document_by_a_time_that_decides_is_read() {
        let on = |key: DocBuf| doc! { "key": key, "name": "index" };
        let plain = on(doc! { "ts": -1 });
        for (keys, index, is_read) in [
            ("", plain.clone(), true),
            ("time_format = 'epoch_ms'", on(doc! { "ts": 1, "host": 1 }), true),
            ("", on(doc! { "host": 1, "ts": 1 }), false),
            ("", on(doc! { "ts": 1, "place": "2dsphere" }), false),
            ("", on(doc! { "ts": 1, "tags.$**": 1 }), false),
            ("", plain.clone().with("sparse", true), false),
            ("", plain.clone().with("hidden", true), false),
            ("", plain.clone().with("partialFilterExpression", doc! { "n": 1 }), false),
            ("time_format = 'iso8601'", plain.clone(), false),
            ("ttl_field = 'ttl'", plain.clone(), false),
            ("retention_for = [{ match.n = 1, retention = '90d' }]", plain.clone(), false),
            ("retention = 'forever'", plain, false),
        ] {
            assert_eq!(ends(&rule(keys), &index).is_some(), is_read, "{keys} {index:?}");
        }
    }

    #[test]
    fn read_stops_only_at_a_single_expired_time() {
        let (rule, edge) = (rule("time_field = 'at.time'"), noon(20_000));
        let ends = ends(&rule, &doc! { "key": doc! { "at.time": 1 } }).unwrap();
        for (row, stops) in [
            (doc! { "at": doc! { "time": Date(edge) } }, true),
            (doc! { "at": doc! { "time": Date(edge + 1) } }, false),
            (doc! { "at": doc! { "time": 1 } }, false),
            (doc! { "at": doc! { "time": array![Date(edge), Value::NULL] } }, false),
            (doc! { "at": array![1, doc! { "time": Date(edge) }] }, false),
            (doc! {}, false),
        ] {
            assert_eq!(ends.has_reached_expired(row.as_doc()), stops, "{row:?}");
        }
    }
}
