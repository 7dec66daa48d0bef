//! Borrowed views of BSON documents and values.

use std::sync::LazyLock;

pub use bson::spec::ElementType as Tag;

/// The deepest nesting that MongoDB accepts in a command.
pub const MAX_DEPTH: usize = 200;

/// A BSON document or array whose outer frame has been checked.
///
/// Iteration stops at the first malformed element, so call [`Doc::is_valid`] before rewriting
/// anything that came from a client.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Doc<'a>(&'a [u8]);

/// One BSON value: its type and its encoded bytes. `==` is byte equality; see [`super::compare`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Value<'a> {
    pub tag: Tag,
    pub bytes: &'a [u8],
}

fn length_at(bytes: &[u8]) -> Option<usize> {
    usize::try_from(i32::from_le_bytes(*bytes.first_chunk()?)).ok()
}

/// Looks at eight bytes at a time, since finding the ends of names is much of what a request costs the proxy.
#[inline(always)]
fn cstring_length(bytes: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    let mut at = 0;
    while let Some(word) = bytes[at..].first_chunk().copied().map(u64::from_le_bytes) {
        // The lowest bit that is set lies in the first byte that is zero.
        match word.wrapping_sub(ONES) & !word & (ONES << 7) {
            0 => at += 8,
            zeros => return Some(at + zeros.trailing_zeros() as usize / 8),
        }
    }
    bytes[at..].iter().position(|&byte| byte == 0).map(|length| at + length)
}

/// [`Tag::from`] for every byte, which would otherwise be a call for each element.
static TAGS: LazyLock<[Option<Tag>; 256]> = LazyLock::new(|| std::array::from_fn(|byte| Tag::from(byte as u8)));

impl<'a> Doc<'a> {
    pub const EMPTY: Doc<'static> = Doc(&[5, 0, 0, 0, 0]);

    /// The document at the start of `bytes`.
    pub fn at(bytes: &'a [u8]) -> Option<Self> {
        let bytes = bytes.get(..length_at(bytes)?)?;
        (bytes.len() >= 5 && bytes.last() == Some(&0)).then_some(Doc(bytes))
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    pub fn is_empty(self) -> bool {
        self.0.len() == 5
    }

    /// The elements, without the length before and the terminator after them.
    pub(super) fn content(self) -> &'a [u8] {
        &self.0[4..self.0.len() - 1]
    }

    pub fn iter(self) -> Elements<'a> {
        Elements(self.content())
    }

    pub fn values(self) -> impl Iterator<Item = Value<'a>> + Clone {
        self.iter().map(|(_, value)| value)
    }

    /// The elements that are documents.
    pub fn docs(self) -> impl Iterator<Item = Doc<'a>> + Clone {
        self.values().filter_map(Value::as_doc)
    }

    pub fn first(self) -> Option<(&'a [u8], Value<'a>)> {
        self.iter().next()
    }

    pub fn get(self, key: impl AsRef<[u8]>) -> Option<Value<'a>> {
        let key = key.as_ref();
        self.iter().find(|(name, _)| *name == key).map(|(_, value)| value)
    }

    pub fn has(self, key: &str) -> bool {
        self.get(key).is_some()
    }

    pub fn doc(self, key: &str) -> Option<Doc<'a>> {
        self.get(key)?.as_doc()
    }

    /// The array under `key`; empty when there is none.
    pub fn array(self, key: &str) -> Doc<'a> {
        self.get(key).and_then(Value::as_array).unwrap_or(Doc::EMPTY)
    }

    pub fn str(self, key: &str) -> Option<&'a str> {
        self.get(key)?.as_str()
    }

    pub fn int(self, key: &str) -> Option<i64> {
        self.get(key)?.as_int()
    }

    /// Whether `key` is present and true, in the server's loose sense.
    pub fn flag(self, key: &str) -> bool {
        self.get(key).is_some_and(Value::is_truthy)
    }

    /// Whether every element, at every depth up to [`MAX_DEPTH`], is well framed.
    pub fn is_valid(self) -> bool {
        self.is_valid_within(MAX_DEPTH)
    }

    fn is_valid_within(self, depth: usize) -> bool {
        let mut elements = self.iter();
        let nested = |(_, value): (_, Value)| match value.tag {
            Tag::EmbeddedDocument | Tag::Array | Tag::JavaScriptCodeWithScope => {
                depth > 0 && value.nested().is_some_and(|doc| doc.is_valid_within(depth - 1))
            }
            _ => true,
        };
        elements.all(nested) && elements.0.is_empty()
    }
}

/// The `(name, value)` pairs of a document.
#[derive(Clone)]
pub struct Elements<'a>(&'a [u8]);

impl<'a> Iterator for Elements<'a> {
    type Item = (&'a [u8], Value<'a>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let (&tag, rest) = self.0.split_first()?;
        let tag = TAGS[usize::from(tag)]?;
        let (name, rest) = rest.split_at(cstring_length(rest)?);
        let rest = &rest[1..];
        let length = match tag {
            Tag::Undefined | Tag::Null | Tag::MinKey | Tag::MaxKey => 0,
            Tag::Boolean => 1,
            Tag::Int32 => 4,
            Tag::Double | Tag::DateTime | Tag::Timestamp | Tag::Int64 => 8,
            Tag::ObjectId => 12,
            Tag::Decimal128 => 16,
            Tag::String | Tag::Symbol | Tag::JavaScriptCode => 4 + length_at(rest)?,
            Tag::EmbeddedDocument | Tag::Array | Tag::JavaScriptCodeWithScope => length_at(rest)?,
            Tag::Binary => 5 + length_at(rest)?,
            Tag::DbPointer => 16 + length_at(rest)?,
            Tag::RegularExpression => {
                let pattern = cstring_length(rest)? + 1;
                pattern + cstring_length(&rest[pattern..])? + 1
            }
        };
        let (bytes, rest) = rest.split_at_checked(length)?;
        self.0 = rest;
        Some((name, Value { tag, bytes }))
    }
}

impl<'a> Value<'a> {
    pub const NULL: Value<'static> = Value { tag: Tag::Null, bytes: &[] };
    pub const UNDEFINED: Value<'static> = Value { tag: Tag::Undefined, bytes: &[] };

    /// The bytes of a fixed-size value.
    pub(super) fn fixed<const N: usize>(self) -> [u8; N] {
        self.bytes.first_chunk().copied().unwrap_or([0; N])
    }

    /// The document inside an object, an array or code with a scope.
    pub fn nested(self) -> Option<Doc<'a>> {
        match self.tag {
            Tag::EmbeddedDocument | Tag::Array => Doc::at(self.bytes),
            Tag::JavaScriptCodeWithScope => Doc::at(self.bytes.get(8 + length_at(self.bytes.get(4..)?)?..)?),
            _ => None,
        }
    }

    pub fn as_doc(self) -> Option<Doc<'a>> {
        self.nested().filter(|_| self.tag == Tag::EmbeddedDocument)
    }

    pub fn as_array(self) -> Option<Doc<'a>> {
        self.nested().filter(|_| self.tag == Tag::Array)
    }

    /// The text of a string, a symbol or code, which need not be UTF-8.
    pub fn text(self) -> &'a [u8] {
        let bytes = match self.tag {
            Tag::JavaScriptCodeWithScope => self.bytes.get(4..).unwrap_or_default(),
            _ => self.bytes,
        };
        length_at(bytes).and_then(|length| bytes.get(4..3 + length)).unwrap_or_default()
    }

    pub fn as_str(self) -> Option<&'a str> {
        (self.tag == Tag::String).then(|| str::from_utf8(self.text()).ok())?
    }

    /// A number of any type, rounded to the nearest double.
    pub fn as_f64(self) -> Option<f64> {
        match self.tag {
            Tag::Double => Some(f64::from_le_bytes(self.fixed())),
            Tag::Int32 | Tag::Int64 => self.as_int().map(|int| int as f64),
            Tag::Decimal128 => bson::Decimal128::from_bytes(self.fixed()).to_string().parse().ok(),
            _ => None,
        }
    }

    /// A number of any type, truncated as the server truncates counts and limits.
    pub fn as_int(self) -> Option<i64> {
        match self.tag {
            Tag::Int32 => Some(i32::from_le_bytes(self.fixed()).into()),
            Tag::Int64 => Some(i64::from_le_bytes(self.fixed())),
            _ => self.as_f64().map(|float| float as i64),
        }
    }

    pub fn is_nullish(self) -> bool {
        matches!(self.tag, Tag::Null | Tag::Undefined)
    }

    pub fn is_truthy(self) -> bool {
        match self.tag {
            Tag::Boolean => self.bytes != [0],
            Tag::Null | Tag::Undefined => false,
            Tag::Double => f64::from_le_bytes(self.fixed()) != 0.0,
            _ => self.as_f64() != Some(0.0),
        }
    }

    /// Whether, in a projection, this just includes or excludes a field.
    pub fn is_switch(self) -> bool {
        self.tag == Tag::Boolean || self.as_f64().is_some()
    }

    /// Whether a collation can change how this value compares.
    pub fn is_collatable(self) -> bool {
        matches!(self.tag, Tag::String | Tag::Symbol | Tag::EmbeddedDocument | Tag::Array)
    }
}

impl<'a> From<Doc<'a>> for Value<'a> {
    fn from(doc: Doc<'a>) -> Self {
        Value { tag: Tag::EmbeddedDocument, bytes: doc.0 }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{doc, value::compare};

    #[test]
    fn nesting_past_the_limit_is_invalid() {
        let nest = |depth| (0..depth).fold(doc! {}, |inner, _| doc! { "a": inner });
        assert!(nest(MAX_DEPTH).as_doc().is_valid());
        assert!(!nest(MAX_DEPTH + 1).as_doc().is_valid());
    }

    proptest! {
        #[test]
        fn name_ends_at_its_first_zero(bytes in prop::collection::vec(prop::sample::select(&[0, 1, 1, 97, 128, 255]), 0..30)) {
            prop_assert_eq!(cstring_length(&bytes), bytes.iter().position(|&byte| byte == 0));
        }

        #[test]
        fn damaged_document_is_refused_or_read_whole(at in 0..200usize, byte: u8) {
            let mut bytes = bson::rawdoc! {
                "s": "text", "d": { "a": [1, 2.5, null] }, "o": bson::oid::ObjectId::from_bytes([7; 12]),
            }.into_bytes();
            let at = at % bytes.len();
            bytes[at] = byte;
            if let Some(doc) = Doc::at(&bytes).filter(|doc| doc.is_valid()) {
                let copy = doc.without(&[]);
                prop_assert_eq!(copy.as_doc().bytes(), doc.bytes());
                prop_assert!(compare(doc.into(), doc.into()).is_eq());
            }
        }
    }
}
