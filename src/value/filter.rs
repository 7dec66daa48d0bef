//! Builders of the query filters and expressions that many commands need.

use super::{ArrayBuf, Doc, DocBuf, Put, Sought, Value};
use crate::{array, doc};

/// A filter for one `_id`, whatever its value looks like.
pub fn by_id(id: Option<Value>) -> DocBuf {
    doc! { "_id": doc! { "$eq": id } }
}

/// A filter for the `_id`s of `docs`.
pub fn by_ids<'a>(docs: impl Iterator<Item = Doc<'a>>) -> DocBuf {
    among_ids(docs.filter_map(|doc| doc.get("_id")))
}

/// A filter for any of `ids`.
pub fn among_ids<'a>(ids: impl Iterator<Item = Value<'a>>) -> DocBuf {
    doc! { "_id": doc! { "$in": ids.map(Sought).collect::<ArrayBuf>() } }
}

/// A filter that matches nothing, reads nothing, and seeds no upsert.
pub fn no_match() -> DocBuf {
    among_ids(std::iter::empty())
}

/// A filter for the documents that match both.
pub fn both(filter: Doc, other: Option<Doc>) -> DocBuf {
    match other {
        None => filter.to_buf(),
        Some(other) if other.iter().any(|(name, _)| filter.get(name).is_some()) => {
            doc! { "$and": array![filter, other] }
        }
        Some(other) => DocBuf::with_capacity(filter.bytes().len() + other.bytes().len()).and(filter).and(other),
    }
}

/// Whether `input` is a number from `least` up. Nothing else sorts between those and infinity.
pub fn is_number_from(input: impl Put + Copy, least: f64) -> DocBuf {
    doc! { "$and": array![doc! { "$gte": array![input, least] }, doc! { "$lte": array![input, f64::INFINITY] }] }
}
