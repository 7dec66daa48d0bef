//! Carrying a text score past a union.

use super::{Divided, argument, mentions, parts, removing};
use crate::{
    doc,
    value::{ArrayBuf, Doc, DocBuf, Tag, Value, ValueBuf},
};

/// The field that carries a document's text score or distance past a union, which drops the metadata.
pub const SCORE: &str = "__mongoroll_score";

pub fn is_score(value: Value) -> bool {
    value.as_doc().is_some_and(|doc| doc.str("$meta") == Some("textScore"))
}

fn with_score_field(value: Value, into: &mut DocBuf, key: &[u8]) {
    let Some(doc) = value.nested().filter(|_| value.tag != Tag::JavaScriptCodeWithScope) else {
        return into.push(key, value);
    };
    if is_score(value) {
        return into.push(key, format!("${SCORE}"));
    }
    let mut copy = DocBuf::new();
    doc.iter().for_each(|(key, value)| with_score_field(value, &mut copy, key));
    into.push(key, Value { tag: value.tag, bytes: copy.as_doc().bytes() });
}

/// A tail that reads the text score from a field, for as long as that field cannot be seen.
pub fn carry_score(branch: ArrayBuf, rest: &[Doc]) -> Result<Divided, &'static str> {
    // A pipeline inside a stage has its own score.
    let reads_score =
        |stage: &Doc| !matches!(parts(*stage).0, b"$lookup" | b"$unionWith") && mentions((*stage).into(), &is_score);
    let Some(last) = rest.iter().rposition(reads_score) else {
        return Ok(Divided { branch, tail: rest.iter().collect() });
    };
    let reads_root =
        |stage: &Doc| mentions((*stage).into(), &|value| matches!(value.as_str(), Some("$$ROOT" | "$$CURRENT")));
    let keeps_score = |stage: &Doc| {
        matches!(
            parts(*stage).0,
            b"$sort" | b"$skip" | b"$limit" | b"$match" | b"$addFields" | b"$set" | b"$unwind" | b"$lookup"
        )
    };
    if !rest[..last].iter().all(keeps_score) || rest[..=last].iter().any(reads_root) || parts(rest[last]).0 == b"$facet"
    {
        return Err(
            "a text score this late in the pipeline; copy it to a field with $addFields right after the $match",
        );
    }
    let descending = ValueBuf::new(-1);
    let sort_key = |(key, how)| if is_score(how) { (SCORE.as_bytes(), descending.as_value()) } else { (key, how) };
    let mut tail = ArrayBuf::default();
    for stage in &rest[..=last] {
        let mut rewritten = DocBuf::new();
        match argument(Some(stage), "$sort") {
            Some(keys) => rewritten.push("$sort", keys.iter().map(sort_key).collect::<DocBuf>()),
            None if !reads_score(stage) => rewritten = stage.to_buf(),
            None => stage.iter().for_each(|(name, value)| with_score_field(value, &mut rewritten, name)),
        }
        tail.push(rewritten);
    }
    tail.push(removing([SCORE]));
    tail.extend(&rest[last + 1..]);
    Ok(Divided { branch: branch.with(doc! { "$addFields": doc! { SCORE: doc! { "$meta": "textScore" } } }), tail })
}
