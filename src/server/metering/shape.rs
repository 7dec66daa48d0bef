//! A command's shape: the fields and operators that select its documents, and none of its values. Pure.

use crate::{
    value::{Doc, Value},
    wire::Message,
};

/// A shape longer than this is cut short. That bounds its depth too.
const MAX_LENGTH: usize = 500;

pub fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_LENGTH)]
}

pub fn of(message: &Message) -> String {
    let mut shape = Shape::default();
    shape.selection(message.body);
    for name in ["documents", "updates", "deletes", "ops"] {
        let Some(batch) = message.documents(name).filter(|batch| !batch.is_empty()) else { continue };
        shape.argument(name).put(&batch.len().to_string());
        if matches!(name, "updates" | "deletes") {
            shape.selection(batch[0]);
        }
    }
    shape.0
}

#[derive(Default)]
struct Shape(String);

impl Shape {
    fn is_full(&self) -> bool {
        self.0.len() >= MAX_LENGTH
    }

    fn put(&mut self, text: &str) -> &mut Self {
        if !self.is_full() {
            self.0.push_str(clip(text));
            if self.is_full() {
                self.0.push('…');
            }
        }
        self
    }

    fn argument(&mut self, name: &str) -> &mut Self {
        let separator = if self.0.is_empty() { "" } else { ", " };
        self.put(separator).put(name).put(": ")
    }

    fn selection(&mut self, command: Doc) {
        for name in ["filter", "query", "q", "sort", "pipeline"] {
            if let Some(value) = command.get(name) {
                self.argument(name).value(name.as_bytes(), value, true);
            }
        }
    }

    /// Anything not known to hold conditions is a value, since the names inside a literal are data too.
    fn value(&mut self, name: &[u8], value: Value, is_argument: bool) {
        let is_operator = |name: &[u8]| name.starts_with(b"$");
        let holds_conditions = |doc: &Doc| match name {
            b"$match" | b"$sort" | b"$not" | b"$elemMatch" => true,
            _ => is_argument || !is_operator(name) && doc.first().is_some_and(|(first, _)| is_operator(first)),
        };
        if let Some(doc) = value.as_doc().filter(holds_conditions) {
            self.fields(doc);
        } else if let Some(list) =
            value.as_array().filter(|_| is_argument || matches!(name, b"$and" | b"$or" | b"$nor"))
        {
            self.enclose(["[", "]"], list.docs(), Self::fields);
        } else {
            self.put("?");
        }
    }

    fn fields(&mut self, doc: Doc) {
        self.enclose(["{", "}"], doc.iter(), |shape, (name, value)| {
            shape.put(&String::from_utf8_lossy(name)).put(": ").value(name, value, false);
        });
    }

    fn enclose<T>(&mut self, [open, close]: [&str; 2], items: impl Iterator<Item = T>, each: impl Fn(&mut Self, T)) {
        self.put(open);
        for (at, item) in items.enumerate() {
            if self.is_full() {
                break;
            }
            each(self.put(if at == 0 { "" } else { ", " }), item);
        }
        self.put(close);
    }
}

#[cfg(test)]
mod tests {
    use bson::{Document, doc};

    use super::*;
    use crate::wire::encode_request;

    fn shape(command: Document) -> String {
        let frame = encode_request(Doc::at(&command.to_vec().unwrap()).unwrap(), None);
        of(&Message::parse(&frame).unwrap())
    }

    #[test]
    fn fields_and_operators_show_and_values_do_not() {
        let filter = doc! {
            "$or": [{ "a": { "$in": ["secret"] } }, { "b": { "secret": 1 } }],
            "c": { "$elemMatch": { "d": { "$eq": { "$secret": 1 } } } },
        };
        assert_eq!(
            shape(doc! { "find": "c", "filter": filter, "sort": { "ts": -1 }, "comment": "secret" }),
            "filter: {$or: [{a: {$in: ?}}, {b: ?}], c: {$elemMatch: {d: {$eq: ?}}}}, sort: {ts: ?}"
        );
        assert_eq!(
            shape(doc! { "aggregate": "c", "pipeline": [{ "$match": { "a": 1 } }, { "$set": { "secret": 1 } }] }),
            "pipeline: [{$match: {a: ?}}, {$set: ?}]"
        );
    }

    #[test]
    fn batch_shows_its_length_and_its_first_filter() {
        let update = doc! { "q": { "_id": "secret" }, "u": { "$set": { "secret": 1 } } };
        assert_eq!(shape(doc! { "update": "c", "updates": [&update, &update] }), "updates: 2, q: {_id: ?}");
        assert_eq!(shape(doc! { "insert": "c", "documents": [{ "filter": { "secret": 1 } }] }), "documents: 1");
    }

    #[test]
    fn huge_filter_is_cut_short() {
        let wide: Vec<_> = (0..10_000).map(|n| doc! { "é": n }).collect();
        let shape = shape(doc! { "find": "c", "filter": { "$or": wide } });
        assert!(shape.len() < 2 * MAX_LENGTH && shape.ends_with('…'), "{shape}");
    }
}
