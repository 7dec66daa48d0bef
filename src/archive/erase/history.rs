//! Which lines of change files go with a document that is erased. Pure.

use std::collections::BTreeMap;

use crate::{
    array,
    value::{Doc, DocBuf, MAX_DEPTH, Millis, Tag, Value, path},
};

/// One line of the history of an `_id`.
#[derive(Debug)]
pub struct Change<T> {
    /// The generation and the token, by which changes sort as they happened.
    pub position: (Millis, String),
    pub op: String,
    pub has_document: bool,
    pub is_match: bool,
    /// Where the line is stored.
    pub place: T,
}

impl<T> Change<T> {
    /// Whether `next` is a change of the same document, and not of a later one with its `_id`.
    fn goes_on_with(&self, next: &Self) -> bool {
        // A change can be stored twice, and a snapshot can hold a document whose insert sorts after it.
        let is_repeat = self.position == next.position || (self.op == "snapshot" && self.position.0 == next.position.0);
        is_repeat || (self.op != "delete" && next.op != "insert")
    }
}

/// The changes of one `_id` that must go: those of each document that ever matched, from its start up to its first
/// version after the last match. A document that has stopped matching may still be live, so that version stays.
pub fn to_erase<T>(changes: &mut [Change<T>]) -> impl Iterator<Item = &Change<T>> {
    changes.sort_by(|a, b| a.position.cmp(&b.position));
    changes.chunk_by(Change::goes_on_with).flat_map(|document| {
        let end = document
            .iter()
            .rposition(|change| change.is_match)
            .map_or(0, |last| last + 1 + document[last + 1..].iter().take_while(|change| !change.has_document).count());
        &document[..end]
    })
}

/// Whether every document matches `filter` if a part of it does. Then the fields that an update has set can be
/// searched too, which matters where the document had gone or changed again before the update was stored.
pub fn holds_for_the_whole(filter: Doc) -> bool {
    filter.iter().all(|(name, value)| match name {
        b"$and" | b"$or" => value.as_array().is_some_and(|clauses| clauses.docs().all(holds_for_the_whole)),
        _ if name.starts_with(b"$") || path::has_position(&String::from_utf8_lossy(name)) => false,
        _ => value.as_doc().map_or(is_plain(value), |operators| !operators.is_empty() && are_positive(operators)),
    })
}

fn are_positive(operators: Doc) -> bool {
    operators.iter().all(|(name, value)| match name {
        b"$eq" | b"$gt" | b"$gte" | b"$lt" | b"$lte" | b"$regex" | b"$options" => is_plain(value),
        b"$in" | b"$all" => value.as_array().is_some_and(|list| list.values().all(is_plain)),
        _ => false,
    })
}

/// Whether neither a missing field nor a part of a larger value can compare as `value` does.
fn is_plain(value: Value) -> bool {
    !value.is_nullish() && !matches!(value.tag, Tag::EmbeddedDocument | Tag::Array | Tag::MinKey | Tag::MaxKey)
}

/// What a change tells of its document by itself: the `_id`, and the `updatedFields` of an update.
/// Positions in arrays are left out of the path, since a filter reaches through an array without them.
pub fn known_part(id: Value, updated_fields: Doc) -> DocBuf {
    let mut root = Part::default();
    for (field, value) in [(&b"_id"[..], id)].into_iter().chain(updated_fields.iter()) {
        let segments = field.split(|byte| *byte == b'.').enumerate().take(MAX_DEPTH);
        let names = segments.filter(|(at, name)| *at == 0 || !name.iter().all(u8::is_ascii_digit));
        names.fold(&mut root, |part, (_, name)| part.fields.entry(name).or_default()).values.push(value);
    }
    root.document()
}

/// What is known at one path. There are several values if several elements of an array were set.
#[derive(Default)]
struct Part<'a> {
    values: Vec<Value<'a>>,
    fields: BTreeMap<&'a [u8], Part<'a>>,
}

impl Part<'_> {
    fn document(&self) -> DocBuf {
        let mut document = DocBuf::new();
        for (name, part) in &self.fields {
            match (&part.values[..], (!part.fields.is_empty()).then(|| part.document())) {
                ([], inner) => document.push(name, inner),
                ([value], None) => document.push(name, *value),
                (values, inner) => document.push(name, array![].and(values.iter().copied()).and(inner)),
            }
        }
        document
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{archive::json, doc, value::ValueBuf};

    /// Each word is a change: its token, its `op`, and `+` for a match, `-` for another version or `?` for no document.
    fn erased(history: &str) -> Vec<usize> {
        let change = |(place, word): (usize, &str)| {
            let (token, op) = (word[..1].replace('_', ""), word[1..word.len() - 1].to_owned());
            let (has_document, is_match) = (!word.ends_with('?'), word.ends_with('+'));
            Change { position: (1, token), op, has_document, is_match, place }
        };
        let mut changes: Vec<_> = history.split(' ').enumerate().map(change).collect();
        to_erase(&mut changes).map(|change| change.place).collect()
    }

    #[test]
    fn document_goes_with_its_history_and_others_with_its_id_stay() {
        for (history, expected) in [
            ("1insert+ 2update? 3delete?", &[0, 1, 2][..]),
            ("3delete? 1insert- 2update+", &[1, 2, 0]),
            ("1insert+ 2update? 3update- 4delete?", &[0, 1]),
            ("1insert- 2delete? 3insert+ 4delete? 5insert-", &[2, 3]),
            ("1insert- 2insert+", &[1]),
            ("1insert- 1insert- 2update+ 3delete? 3delete?", &[0, 1, 2, 3, 4]),
            ("_snapshot- 1insert- 2update+", &[0, 1, 2]),
            ("1insert- 2delete?", &[]),
        ] {
            assert_eq!(erased(history), expected, "{history}");
        }
    }

    #[test]
    fn part_is_searched_only_by_a_filter_that_a_missing_field_cannot_meet() {
        for (filter, expected) in [
            (r#"{"a.b": "x", "n": {"$gt": 1, "$in": [2]}}"#, true),
            (r#"{"$or": [{"a": {"$regex": "^x", "$options": "i"}}, {"b": 1}]}"#, true),
            (r#"{"a": "x", "keep": {"$ne": true}}"#, false),
            (r#"{"$or": [{"a": 1}, {"b": null}]}"#, false),
            (r#"{"a": {"$in": [1, null]}}"#, false),
            (r#"{"a": {"b": 1}}"#, false),
            (r#"{"a": {}}"#, false),
            (r#"{"a.0": 1}"#, false),
            (r#"{"$nor": [{"a": 1}]}"#, false),
        ] {
            assert_eq!(holds_for_the_whole(json::parse(filter).unwrap().as_doc()), expected, "{filter}");
        }
    }

    #[test]
    fn updated_fields_become_a_document() {
        let updated = doc! { "user.email": "a", "to.0.name": "b", "to.2.name": "c", "n": 1 };
        let expected =
            doc! { "_id": 7, "n": 1, "to": doc! { "name": array!["b", "c"] }, "user": doc! { "email": "a" } };
        assert_eq!(known_part(ValueBuf::new(7).as_value(), updated.as_doc()), expected);
    }
}
