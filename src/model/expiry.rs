//! Which documents have expired: as a filter for the server, and as a test on one document.

use super::Rule;
use crate::{
    array, doc,
    value::{ArrayBuf, Doc, DocBuf, Millis, Tag, TimeFormat, Value, filter::is_number_from, iso8601},
};

/// The field that marks an old version under `lineage`.
pub const OLD_VERSION: &str = "isArchived";
/// The value of a `ttl_field` that keeps its document forever.
const KEEP: f64 = -1.0;

/// The moment at which expiry is judged.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cutoff {
    pub now: Millis,
    /// Times at or before this have expired, unless the document has a retention of its own.
    pub edge: Option<Millis>,
}

fn choose(condition: DocBuf, then: impl crate::value::Put, otherwise: impl crate::value::Put) -> DocBuf {
    doc! { "$cond": array![condition, then, otherwise] }
}

/// [`TimeFormat::read`] as an expression on `$$this`: milliseconds, or null.
fn reading(format: TimeFormat) -> DocBuf {
    const THIS: &str = "$$this";
    let has_type = |name: &str| doc! { "$eq": array![doc! { "$type": THIS }, name] };
    let matches = |regex: &str| doc! { "$regexMatch": doc! { "input": THIS, "regex": regex } };
    let (is_readable, millis) = match format {
        TimeFormat::Date => (has_type("date"), doc! { "$toLong": THIS }),
        TimeFormat::ObjectId => (has_type("objectId"), doc! { "$toLong": doc! { "$toDate": THIS } }),
        TimeFormat::EpochS => (is_number_from(THIS, f64::NEG_INFINITY), doc! { "$multiply": array![THIS, 1000.0] }),
        TimeFormat::EpochMs => (is_number_from(THIS, TimeFormat::LEAST_EPOCH_MS), doc! { "$add": array![THIS] }),
        TimeFormat::Iso8601 => {
            let is_date = doc! { "$eq": array![doc! { "$strLenBytes": THIS }, iso8601::DATE_LENGTH] };
            let local = choose(is_date, iso8601::DATE_SLACK, iso8601::LOCAL_SLACK);
            let parsed = doc! { "$dateFromString": doc! { "dateString": THIS, "onError": Value::NULL } };
            let sum = array![doc! { "$toLong": parsed }, choose(matches(iso8601::HAS_OFFSET), 0, local)];
            (choose(has_type("string"), matches(iso8601::GRAMMAR), false), doc! { "$add": sum })
        }
    };
    choose(is_readable, millis, Value::NULL)
}

/// A filter that any one of `clauses` meets; none if there are none.
fn any(clauses: impl IntoIterator<Item = DocBuf>) -> Option<DocBuf> {
    let mut clauses = clauses.into_iter().peekable();
    let first = clauses.next()?;
    if clauses.peek().is_none() {
        return Some(first);
    }
    Some(doc! { "$or": [first].into_iter().chain(clauses).collect::<ArrayBuf>() })
}

fn no_array() -> DocBuf {
    doc! { "$not": doc! { "$type": "array" } }
}

impl Rule {
    pub fn cutoff(&self, now: Millis) -> Cutoff {
        Cutoff { now, edge: self.retention.edge(now) }
    }

    /// [`Rule::time_of`] as an expression. An undated document's time is infinity.
    fn time_expression(&self) -> DocBuf {
        let listed = |value: &str| choose(doc! { "$isArray": array![value] }, value, array![value]);
        // A path gives a list within a list for each array on its way.
        let values = self.time_field.matches('.').fold(listed(&format!("${}", self.time_field)), |lists, _| {
            let flat = doc! { "$concatArrays": array!["$$value", listed("$$this")] };
            doc! { "$reduce": doc! { "input": lists, "initialValue": array![], "in": flat } }
        });
        let earliest = doc! { "$min": doc! { "$map": doc! { "input": values, "in": reading(self.time_format) } } };
        doc! { "$ifNull": array![earliest, f64::INFINITY] }
    }

    /// Whether it takes an expression to tell a time, or a range is enough.
    fn computes_time(&self) -> bool {
        self.time_format == TimeFormat::Iso8601
            || (self.time_format == TimeFormat::EpochMs && self.time_field.contains('.'))
    }

    /// Whether [`Rule::expired`] may hold `$expr`, which the server refuses in an upsert.
    pub fn computes_expiry(&self) -> bool {
        self.computes_time() || self.ttl_field.is_some()
    }

    /// A filter for the documents with a time at or before `edge`; none if there can be none.
    pub fn dated_until(&self, edge: Millis) -> Option<DocBuf> {
        let field = &self.time_field;
        let range = doc! { "$lte": self.time_format.last_value_at(edge)? };
        if self.computes_time() {
            return Some(doc! { field: range, "$expr": doc! { "$lte": array![self.time_expression(), edge] } });
        }
        if self.time_format != TimeFormat::EpochMs {
            return Some(doc! { field: range });
        }
        // In an array, one element could meet one end of the range and another the other.
        let range = range.with("$gte", TimeFormat::LEAST_EPOCH_MS);
        let by_one = array![doc! { field: no_array() }, doc! { field: doc! { "$elemMatch": &range } }];
        Some(doc! { field: range, "$or": by_one })
    }

    /// A filter for the documents that have a retention of their own.
    pub fn with_own_retention(&self) -> Option<DocBuf> {
        let field = self.ttl_field.as_ref()?;
        Some(doc! { field: no_array(), "$or": array![doc! { field: doc! { "$gte": 0 } }, doc! { field: KEEP }] })
    }

    /// A filter for the documents that no client may see; none if there can be none.
    pub fn expired(&self, cutoff: Cutoff) -> Option<DocBuf> {
        let by_rule = cutoff.edge.and_then(|edge| self.dated_until(edge));
        let by_rule = by_rule.map(|filter| filter.with("$nor", self.with_own_retention().map(|own| array![own])));
        let by_own = self.ttl_field.as_ref().and_then(|field| {
            let seconds = format!("${field}");
            let millis = doc! { "$multiply": array![&seconds, 1000.0] };
            let life = choose(is_number_from(&seconds, 0.0), millis, f64::INFINITY);
            let end = doc! { "$add": array![self.time_expression(), life] };
            let filter = doc! {
                field: doc! { "$gte": 0 },
                (&self.time_field): doc! { "$lte": self.time_format.last_value_at(cutoff.now)? },
            };
            Some(filter.with("$expr", doc! { "$lte": array![end, cutoff.now] }))
        });
        any([by_rule, by_own, self.old_versions()].into_iter().flatten())
    }

    pub fn old_versions(&self) -> Option<DocBuf> {
        self.lineage.then(|| doc! { OLD_VERSION: no_array().with("$eq", true) })
    }

    fn is_old_version(&self, doc: Doc) -> bool {
        self.lineage && doc.get(OLD_VERSION).is_some_and(|flag| flag.tag == Tag::Boolean && flag.is_truthy())
    }

    /// Whether [`Rule::expired`] does not match `doc`, which must have all of [`Rule::expiry_paths`].
    pub fn is_live(&self, doc: Doc, cutoff: Cutoff) -> bool {
        let own = self.ttl_field.as_ref().and_then(|field| doc.get(field)?.as_f64());
        let is_in_time = |time: Millis| match own {
            Some(KEEP) => true,
            Some(seconds @ 0.0..) => time as f64 + seconds * 1000.0 > cutoff.now as f64,
            _ => Some(time) > cutoff.edge,
        };
        !self.is_old_version(doc) && self.time_of(doc).is_none_or(is_in_time)
    }

    pub fn expiry_paths(&self) -> impl Iterator<Item = &str> {
        [self.time_field.as_str()]
            .into_iter()
            .chain(self.ttl_field.as_deref())
            .chain(self.lineage.then_some(OLD_VERSION))
    }
}
