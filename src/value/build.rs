//! Owned BSON, built by appending raw bytes.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};

use super::{Doc, Millis, Tag, Value};

/// Builds a [`DocBuf`] from `key: value` pairs; a value is anything that implements [`Put`].
#[macro_export]
macro_rules! doc {
    ($($key:tt : $value:expr),* $(,)?) => {
        $crate::value::DocBuf::new()$(.with(&$key, $value))*
    };
}

/// Builds an [`ArrayBuf`] from values that implement [`Put`].
#[macro_export]
macro_rules! array {
    ($($value:expr),* $(,)?) => {
        $crate::value::ArrayBuf::default()$(.with($value))*
    };
}

/// Something that can be appended to a document. `None` appends nothing.
pub trait Put {
    fn put(&self, key: &[u8], doc: &mut DocBuf);
}

/// An owned document, well formed after every call.
#[derive(Clone, PartialEq, Eq)]
pub struct DocBuf(Vec<u8>);

impl DocBuf {
    pub fn new() -> Self {
        Self::with_capacity(128)
    }

    pub fn with_capacity(capacity: usize) -> Self {
        let mut bytes = Vec::with_capacity(capacity);
        bytes.extend_from_slice(Doc::EMPTY.bytes());
        DocBuf(bytes)
    }

    pub fn as_doc(&self) -> Doc<'_> {
        Doc::at(&self.0).unwrap_or(Doc::EMPTY)
    }

    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn push(&mut self, key: impl AsRef<[u8]>, value: impl Put) {
        value.put(key.as_ref(), self);
    }

    pub fn with(mut self, key: impl AsRef<[u8]>, value: impl Put) -> Self {
        self.push(key, value);
        self
    }

    /// Appends every element of `other`.
    pub fn and(mut self, other: Doc) -> Self {
        self.append(&[other.content()]);
        self
    }

    /// Appends a document of the elements that `fill` appends, with no copy of them.
    pub fn with_inner(mut self, key: &str, fill: impl FnOnce(Self) -> Self) -> Self {
        self.element(Tag::EmbeddedDocument, key.as_bytes(), &[0; 4]);
        let start = self.size() - 5;
        let mut outer = fill(self);
        let length = (outer.size() - start) as i32;
        outer.0[start..start + 4].copy_from_slice(&length.to_le_bytes());
        outer.append(&[&[0]]);
        outer
    }

    #[inline]
    fn element(&mut self, tag: Tag, key: &[u8], bytes: &[u8]) {
        self.append(&[&[tag as u8], key, &[0], bytes]);
    }

    #[inline]
    fn append(&mut self, parts: &[&[u8]]) {
        self.0.reserve(parts.iter().map(|part| part.len()).sum());
        self.0.pop();
        for part in parts {
            self.0.extend_from_slice(part);
        }
        self.0.push(0);
        let length = self.0.len() as i32;
        self.0[..4].copy_from_slice(&length.to_le_bytes());
    }
}

impl Default for DocBuf {
    fn default() -> Self {
        Self::new()
    }
}

impl<K: AsRef<[u8]>, V: Put> Extend<(K, V)> for DocBuf {
    fn extend<I: IntoIterator<Item = (K, V)>>(&mut self, elements: I) {
        elements.into_iter().for_each(|(key, value)| self.push(key, value));
    }
}

impl<K: AsRef<[u8]>, V: Put> FromIterator<(K, V)> for DocBuf {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(elements: I) -> Self {
        let mut doc = DocBuf::new();
        doc.extend(elements);
        doc
    }
}

impl Doc<'_> {
    pub fn to_buf(self) -> DocBuf {
        DocBuf(self.bytes().to_vec())
    }

    /// A copy that lacks the given keys.
    pub fn without(self, keys: &[&str]) -> DocBuf {
        self.iter().filter(|(name, _)| !keys.iter().any(|key| key.as_bytes() == *name)).collect()
    }

    /// A copy that has just the given keys.
    pub fn only(self, keys: &[&str]) -> DocBuf {
        self.iter().filter(|(name, _)| keys.iter().any(|key| key.as_bytes() == *name)).collect()
    }

    /// A copy in which `key` has `value`, in its old place if it had one.
    pub fn set(self, key: impl AsRef<[u8]>, value: impl Put) -> DocBuf {
        let key = key.as_ref();
        let mut copy = DocBuf::with_capacity(self.bytes().len() + 64);
        let mut value = Some(value);
        for (name, old) in self.iter() {
            if name == key { copy.push(name, value.take()) } else { copy.push(name, old) }
        }
        copy.with(key, value)
    }
}

/// Stored as binary: validators and index options have keys that a stored document may not.
impl Serialize for DocBuf {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for DocBuf {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let binary = bson::Binary::deserialize(deserializer)?;
        let doc = Doc::at(&binary.bytes).filter(|doc| doc.is_valid());
        doc.map(Doc::to_buf).ok_or_else(|| D::Error::custom("malformed BSON"))
    }
}

/// An owned array.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ArrayBuf {
    doc: DocBuf,
    length: usize,
}

impl ArrayBuf {
    pub fn push(&mut self, value: impl Put) {
        let before = self.doc.size();
        self.doc.push(itoa::Buffer::new().format(self.length), value);
        self.length += usize::from(self.doc.size() > before);
    }

    pub fn with(mut self, value: impl Put) -> Self {
        self.push(value);
        self
    }

    /// Appends all of `values`.
    pub fn and(mut self, values: impl IntoIterator<Item = impl Put>) -> Self {
        self.extend(values);
        self
    }

    /// A copy of an array that has `length` elements.
    pub fn copy_of(array: Doc, length: usize) -> Self {
        ArrayBuf { doc: array.to_buf(), length }
    }

    pub fn reserve(&mut self, bytes: usize) {
        self.doc.0.reserve(bytes);
    }

    pub fn len(&self) -> usize {
        self.length
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub fn size(&self) -> usize {
        self.doc.size()
    }

    pub fn as_doc(&self) -> Doc<'_> {
        self.doc.as_doc()
    }
}

impl<V: Put> Extend<V> for ArrayBuf {
    fn extend<I: IntoIterator<Item = V>>(&mut self, values: I) {
        values.into_iter().for_each(|value| self.push(value));
    }
}

impl<V: Put> FromIterator<V> for ArrayBuf {
    fn from_iter<I: IntoIterator<Item = V>>(values: I) -> Self {
        let mut array = ArrayBuf::default();
        array.extend(values);
        array
    }
}

/// An owned value.
#[derive(Clone, PartialEq, Eq, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ValueBuf(DocBuf);

impl ValueBuf {
    pub fn new(value: impl Put) -> Self {
        ValueBuf(DocBuf::with_capacity(24).with("", value))
    }

    #[inline]
    pub fn as_value(&self) -> Value<'_> {
        // A length, the type, an empty name, the value and a terminator.
        match &self.0.0[..] {
            [_, _, _, _, tag, 0, bytes @ .., _] => Tag::from(*tag).map_or(Value::NULL, |tag| Value { tag, bytes }),
            _ => Value::NULL,
        }
    }
}

/// A BSON date.
#[derive(Clone, Copy)]
pub struct Date(pub Millis);

/// A value to look up in an index, with its arrays numbered as BSON requires. The server stores
/// arrays that are not, but its index scan for one never ends.
pub struct Sought<'a>(pub Value<'a>);

impl Sought<'_> {
    fn put_within(value: Value, depth: usize, key: &[u8], doc: &mut DocBuf) {
        let is_container = depth > 0 && matches!(value.tag, Tag::Array | Tag::EmbeddedDocument);
        let Some(nested) = value.nested().filter(|_| is_container) else { return value.put(key, doc) };
        let (mut copy, mut digits) = (DocBuf::new(), itoa::Buffer::new());
        for (at, (name, inner)) in nested.iter().enumerate() {
            let name = if value.tag == Tag::Array { digits.format(at).as_bytes() } else { name };
            Self::put_within(inner, depth - 1, name, &mut copy);
        }
        doc.element(value.tag, key, &copy.0);
    }
}

impl Put for Sought<'_> {
    fn put(&self, key: &[u8], doc: &mut DocBuf) {
        Self::put_within(self.0, super::MAX_DEPTH, key, doc);
    }
}

macro_rules! put {
    ($($type:ty => |$this:ident| ($tag:expr, $bytes:expr);)*) => {$(
        impl Put for $type {
            #[inline]
            fn put(&self, key: &[u8], doc: &mut DocBuf) {
                let $this = self;
                doc.element($tag, key, $bytes);
            }
        }
    )*};
}

put! {
    bool => |flag| (Tag::Boolean, &[u8::from(*flag)]);
    i32 => |int| (Tag::Int32, &int.to_le_bytes());
    i64 => |int| (Tag::Int64, &int.to_le_bytes());
    f64 => |float| (Tag::Double, &float.to_le_bytes());
    Date => |date| (Tag::DateTime, &date.0.to_le_bytes());
    bson::oid::ObjectId => |id| (Tag::ObjectId, &id.bytes());
    bson::Uuid => |id| (Tag::Binary, &[&[16, 0, 0, 0, 4][..], &id.bytes()].concat());
    Value<'_> => |value| (value.tag, value.bytes);
    ValueBuf => |value| (value.as_value().tag, value.as_value().bytes);
    Doc<'_> => |nested| (Tag::EmbeddedDocument, nested.bytes());
    DocBuf => |nested| (Tag::EmbeddedDocument, &nested.0);
    ArrayBuf => |array| (Tag::Array, &array.doc.0);
}

/// A count, which the server writes as a 32-bit integer when it fits.
impl Put for usize {
    fn put(&self, key: &[u8], doc: &mut DocBuf) {
        match i32::try_from(*self) {
            Ok(small) => small.put(key, doc),
            Err(_) => i64::try_from(*self).unwrap_or(i64::MAX).put(key, doc),
        }
    }
}

impl Put for str {
    fn put(&self, key: &[u8], doc: &mut DocBuf) {
        let length = (self.len() as i32 + 1).to_le_bytes();
        doc.append(&[&[Tag::String as u8], key, &[0], &length, self.as_bytes(), &[0]]);
    }
}

impl Put for String {
    fn put(&self, key: &[u8], doc: &mut DocBuf) {
        self.as_str().put(key, doc);
    }
}

impl<T: Put + ?Sized> Put for &T {
    fn put(&self, key: &[u8], doc: &mut DocBuf) {
        (**self).put(key, doc);
    }
}

impl<T: Put> Put for Option<T> {
    fn put(&self, key: &[u8], doc: &mut DocBuf) {
        if let Some(value) = self {
            value.put(key, doc);
        }
    }
}
