//! A small language for the forms that an option of a command can have.

use std::collections::HashMap;

use smallvec::SmallVec;

use crate::value::{ArrayBuf, Doc, DocBuf, Tag, Value, ValueBuf};

/// A document with more fields is unusual, which bounds the search for a repeated one.
const MOST_FIELDS: usize = 64;

/// The names of fields that have one shape.
pub type Field = (&'static [&'static str], Shape);

/// The values of an option that every server accepts, and reads as the proxy does.
#[derive(Clone, Copy)]
pub enum Shape {
    /// The proxy passes it on without reading it.
    Any,
    Typed(Tag),
    Boolean,
    /// A whole number in this inclusive range.
    Whole(i64, i64),
    /// The `limit` of a delete: 0 or 1.
    DeleteLimit,
    OneOf(&'static [&'static str]),
    Test(fn(Value) -> bool),
    ArrayOf(&'static Shape),
    /// The server gets it as the client wrote it, so it is never normalised.
    Verbatim(&'static Shape),
    Document(Fields),
    /// A document that also passes a test of how its fields go together.
    DocumentWhere(Fields, fn(Doc) -> bool),
}

/// The fields of a document, each of which may be there once.
#[derive(Clone, Copy)]
pub struct Fields {
    pub named: &'static [&'static [Field]],
    /// The shape of every other field, if there may be others.
    pub others: Option<&'static Shape>,
}

/// Why it cannot be told what the server reads in a request.
#[derive(Debug, PartialEq)]
pub struct Unreadable(pub String);

impl Shape {
    pub fn fits(&self, value: Value) -> bool {
        match *self {
            Shape::Any => true,
            Shape::Typed(tag) => value.tag == tag,
            Shape::Boolean => value.tag == Tag::Boolean,
            Shape::Whole(least, most) => {
                let is_whole = |number: f64| number.fract() == 0.0 && (least as f64..=most as f64).contains(&number);
                value.tag != Tag::Decimal128 && value.as_f64().is_some_and(is_whole)
            }
            Shape::DeleteLimit => Shape::Whole(0, 1).fits(value),
            Shape::OneOf(words) => value.as_str().is_some_and(|word| words.contains(&word)),
            Shape::Test(test) => test(value),
            Shape::Verbatim(shape) => shape.fits(value),
            Shape::ArrayOf(each) => value.as_array().is_some_and(|array| array.values().all(|value| each.fits(value))),
            Shape::Document(fields) => value.as_doc().is_some_and(|doc| fields.fit(doc.iter())),
            Shape::DocumentWhere(fields, test) => value.as_doc().is_some_and(|doc| fields.fit(doc.iter()) && test(doc)),
        }
    }

    /// What the server reads in `value`, given that it has accepted it. None if it reads nothing there.
    pub fn normalise(&self, value: Value) -> Result<Option<ValueBuf>, Unreadable> {
        Ok(Some(match (*self, value.nested()) {
            _ if self.fits(value) => ValueBuf::new(value),
            (Shape::Verbatim(_), _) => ValueBuf::new(value),
            // The server asks this field for a number whatever its type, and all other types give 0.
            (Shape::DeleteLimit, _) => ValueBuf::new(value.as_int().unwrap_or(0)),
            _ if value.is_nullish() => return Ok(None),
            // A server that refuses the dry run's name first has not judged this.
            (Shape::Boolean | Shape::Whole(..), _) if value.as_f64().is_none() => {
                return Err(Unreadable("a flag or a count of another type; give a boolean or a number".into()));
            }
            (Shape::Boolean, _) => ValueBuf::new(value.is_truthy()),
            // The server truncates a double, but rounds a decimal.
            (Shape::Whole(..), _) if value.tag == Tag::Decimal128 => {
                ValueBuf::new(value.as_f64().unwrap_or(0.0).round_ties_even() as i64)
            }
            (Shape::Whole(..), _) => ValueBuf::new(value.as_int().unwrap_or(0)),
            (Shape::ArrayOf(each), Some(array)) if value.tag == Tag::Array => {
                ValueBuf::new(array.values().map(|value| each.normalise(value)).collect::<Result<ArrayBuf, _>>()?)
            }
            (Shape::Document(fields) | Shape::DocumentWhere(fields, _), Some(doc)) if value.as_doc().is_some() => {
                ValueBuf::new(fields.normalise(doc.iter())?)
            }
            _ => ValueBuf::new(value),
        }))
    }
}

impl Fields {
    pub const fn only(named: &'static [&'static [Field]]) -> Self {
        Fields { named, others: None }
    }

    pub const fn among_others(named: &'static [&'static [Field]]) -> Self {
        Fields { named, others: Some(&Shape::Any) }
    }

    pub fn shape_of(&self, name: &[u8]) -> Option<&'static Shape> {
        let mut named = self.named.iter().flat_map(|fields| fields.iter());
        let found = named.find(|(names, _)| names.iter().any(|known| known.as_bytes() == name));
        found.map(|(_, shape)| shape).or(self.others)
    }

    pub fn fit<'a>(&self, mut fields: impl Iterator<Item = (&'a [u8], Value<'a>)>) -> bool {
        let mut seen = SmallVec::<[&[u8]; 16]>::new();
        fields.all(|(name, value)| {
            let is_new = seen.len() < MOST_FIELDS && !seen.contains(&name);
            seen.push(name);
            is_new && self.shape_of(name).is_some_and(|shape| shape.fits(value))
        })
    }

    /// [`Shape::normalise`] for each of `fields`.
    pub fn normalise<'a>(&self, fields: impl Iterator<Item = (&'a [u8], Value<'a>)>) -> Result<DocBuf, Unreadable> {
        let (mut seen, mut normal) = (HashMap::new(), DocBuf::new());
        for (name, value) in fields {
            let shape = self.shape_of(name).unwrap_or(&Shape::Test(|_| false));
            match seen.insert(name, value) {
                None => normal.push(name, shape.normalise(value)?),
                Some(earlier) if earlier == value => {}
                // Parts of the server take the first, and others the last.
                Some(_) => {
                    let name = String::from_utf8_lossy(name);
                    return Err(Unreadable(format!("two values for `{name}`; give it once")));
                }
            }
        }
        Ok(normal)
    }
}
