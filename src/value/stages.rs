//! What every layer needs to know of a pipeline: what its stages do, and how to start one from rows in hand.

use super::{ArrayBuf, Doc, Put, Value, filter::no_match};
use crate::{array, doc};

pub fn is_output(stage: Doc) -> bool {
    stage.has("$out") || stage.has("$merge")
}

pub fn end_in_output(stages: Doc) -> bool {
    stages.docs().last().is_some_and(is_output)
}

/// Whether `stages` read metadata, such as a text score, which a document loses when it leaves the server.
pub fn read_metadata(stages: &[Doc]) -> bool {
    stages.iter().any(|stage| mentions((*stage).into(), &|value| value.as_doc().is_some_and(|doc| doc.has("$meta"))))
}

/// A stage's name and argument. A malformed stage has no name, and goes to the server as it is.
pub fn parts(stage: Doc<'_>) -> (&[u8], Value<'_>) {
    stage.first().filter(|_| stage.iter().nth(1).is_none()).unwrap_or((b"", Value::NULL))
}

/// Stages that turn any collection into the documents of the array that `rows` evaluates to.
/// Unlike `$documents`, they keep the collection's collation.
pub fn from_rows(rows: impl Put) -> ArrayBuf {
    let nothing = doc! { "$match": no_match() };
    with_rows(array![nothing, doc! { "$facet": doc! { "none": array![doc! { "$limit": 1 }] } }], rows)
}

/// `stages`, which give one document, and then those that replace it by `rows`.
pub fn with_rows(stages: ArrayBuf, rows: impl Put) -> ArrayBuf {
    let stages = stages.with(doc! { "$project": doc! { "row": rows } }).with(doc! { "$unwind": "$row" });
    stages.with(doc! { "$replaceRoot": doc! { "newRoot": "$row" } })
}

/// Whether `found` holds for `value` or anything in it.
pub fn mentions(value: Value, found: &impl Fn(Value) -> bool) -> bool {
    found(value) || value.nested().is_some_and(|doc| doc.values().any(|value| mentions(value, found)))
}
