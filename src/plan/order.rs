//! The order in which sorted rows of several periods are merged.

use std::cmp::Ordering;

use crate::{
    doc,
    value::{Doc, DocBuf, Tag, Value, compare, path},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    fields: Vec<Field>,
    /// The `$meta` that each row must carry in [`Order::KEY`], if any.
    pub metadata: Option<&'static str>,
    /// Rows are compared by the server's sort keys, which they carry, and not by their own fields.
    pub is_keyed: bool,
    /// Strings sort by a collation, so a zone's bounds on them do not hold.
    collated: bool,
    /// The sort is on the documents' stored fields, which zones describe, and not on what earlier stages computed.
    pub(super) is_on_stored_fields: bool,
    /// An empty array and `undefined` sort before null, and do not tie with it.
    pub(super) has_undefined_first: bool,
}

#[derive(Clone, Debug, PartialEq)]
struct Field {
    /// [`Order::KEY`] for a text score or a distance.
    path: Vec<u8>,
    descending: bool,
}

/// Whether a sort is on top-level fields, so that a row's keys can be read off it.
pub fn is_plain_sort(sort: Doc) -> bool {
    sort.iter().all(|(path, direction)| !path.contains(&b'.') && direction.as_f64().is_some())
}

impl Order {
    /// The field in which a row carries [`Order::metadata`].
    pub const KEY: &str = "__mongoroll_key";

    /// The server is asked for its keys unless they are top-level fields that the rows show as they are stored.
    pub fn new(sort: Doc, collated: bool, rows_show_keys: bool) -> Self {
        let order = Order::by_own_fields(sort, collated);
        let is_keyed = collated || !rows_show_keys || !is_plain_sort(sort);
        if is_keyed { Order { is_keyed, metadata: Some("sortKey"), ..order } } else { order }
    }

    /// For a server that gives no keys. The rows must have all the fields.
    pub fn by_own_fields(sort: Doc, collated: bool) -> Self {
        let field = |(path, direction): (&[u8], Value)| match direction.as_f64() {
            Some(direction) => Field { path: path.to_vec(), descending: direction < 0.0 },
            None => Field { path: Self::KEY.into(), descending: true },
        };
        let metadata = sort.values().any(|direction| direction.as_f64().is_none()).then_some("textScore");
        let fields = sort.iter().map(field).collect();
        Order { fields, metadata, is_keyed: false, collated, is_on_stored_fields: true, has_undefined_first: true }
    }

    /// Nearest first, as `$near` gives its matches.
    pub fn by_distance() -> Self {
        Order { metadata: Some("geoNearDistance"), ..Order::by_own_fields(doc! { (Self::KEY): 1 }.as_doc(), false) }
    }

    /// Whether `row` cannot be placed, since only the server can compare its key.
    pub fn cannot_compare(&self, row: Doc) -> bool {
        let is_collatable = |field: &Field| {
            path::index_keys(row, &[&field.path]).iter().flatten().flatten().any(|value| value.is_collatable())
        };
        self.collated && !self.is_keyed && self.fields.iter().any(is_collatable)
    }

    /// The `$sort` that gives this order, unless it needs metadata.
    pub(super) fn stage(&self) -> Option<DocBuf> {
        let keys = self.fields.iter().map(|field| (&field.path, if field.descending { -1 } else { 1 }));
        self.metadata.is_none().then(|| doc! { "$sort": keys.collect::<DocBuf>() })
    }

    /// The first field and whether it descends, if it is a field of the documents.
    pub fn leading(&self) -> Option<(&[u8], bool)> {
        let first = self.fields.first().filter(|field| field.path != Self::KEY.as_bytes())?;
        Some((&first.path, first.descending))
    }

    pub fn descends(&self) -> bool {
        self.leading().is_some_and(|(_, descending)| descending)
    }

    /// One part of `key`, which is a row's [`Order::KEY`] if the order is keyed, and else the row.
    fn part<'a>(&self, key: Doc<'a>, at: usize) -> Value<'a> {
        match self.fields.get(at).filter(|_| !self.is_keyed) {
            Some(field) => match path::sort_key(key, &field.path, field.descending) {
                value if value.tag == Tag::Undefined && !self.has_undefined_first => Value::NULL,
                value => value,
            },
            None => key.values().nth(at).unwrap_or(Value::NULL),
        }
    }

    fn compare_parts(&self, at: usize, a: Value, b: Value) -> Ordering {
        if self.fields.get(at).is_some_and(|field| field.descending) { compare(b, a) } else { compare(a, b) }
    }

    /// The first part of `key`, which decides most comparisons.
    pub fn lead<'a>(&self, key: Doc<'a>) -> Value<'a> {
        self.part(key, 0)
    }

    pub fn compare_leads(&self, a: Value, b: Value) -> Ordering {
        self.compare_parts(0, a, b)
    }

    /// The order of two keys whose first `equal` parts are known to be equal.
    pub fn compare(&self, a: Doc, b: Doc, equal: usize) -> Ordering {
        let mut parts = (equal..self.fields.len()).map(|at| self.compare_parts(at, self.part(a, at), self.part(b, at)));
        parts.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }

    /// The first `count` of `rows`, which must not be keyed. Equal rows stay in their order.
    pub fn first<'a>(&self, rows: Doc<'a>, count: usize) -> impl Iterator<Item = Doc<'a>> + use<'a> {
        let mut rows: Vec<_> = rows.docs().collect();
        rows.sort_by(|a, b| self.compare(*a, *b, 0));
        rows.into_iter().take(count)
    }

    /// Whether a zone's `bound` on the first field, or else any bound, holds for the rows in this order.
    pub(super) fn trusts(&self, bound: Option<Value>) -> bool {
        self.is_on_stored_fields && !(self.collated && bound.is_none_or(Value::is_collatable))
    }
}
