//! The order in which sorted rows of several periods are merged.

use std::cmp::Ordering;

use crate::{
    plan::pipeline::is_plain_sort,
    value::{Doc, DocBuf, Value, compare, path},
};

#[derive(Debug, PartialEq)]
pub struct Order {
    fields: Vec<Field>,
    /// The keys are the server's, in [`Order::KEY`] of each row, and not the row's own fields.
    pub is_keyed: bool,
    /// Strings sort by a collation, so a zone's bounds on them do not hold.
    collated: bool,
    /// The sort is on the documents' stored fields, which zones describe.
    is_on_stored_fields: bool,
}

#[derive(Debug, PartialEq)]
struct Field {
    /// None for metadata, such as a text score, which sorts downwards.
    path: Option<Vec<u8>>,
    descending: bool,
}

impl Order {
    /// The field in which a row carries `{$meta: "sortKey"}`.
    pub const KEY: &str = "__mongoroll_key";

    /// The server is asked for its keys unless they are top-level fields of rows that come whole.
    pub fn new(sort: Doc, collated: bool, rows_are_whole: bool) -> Self {
        let field = |(path, direction): (&[u8], Value)| Field {
            path: direction.as_f64().map(|_| path.to_vec()),
            descending: direction.as_f64().is_none_or(|direction| direction < 0.0),
        };
        let is_keyed = collated || !rows_are_whole || !is_plain_sort(sort);
        Order { fields: sort.iter().map(field).collect(), is_keyed, collated, is_on_stored_fields: true }
    }

    /// For a server that gives no keys. The rows must have all the fields.
    pub fn by_own_fields(sort: Doc, collated: bool) -> Self {
        Order { is_keyed: false, ..Order::new(sort, collated, true) }
    }

    /// Whether `row` cannot be placed, since only the server can compare its key.
    pub fn cannot_compare(&self, row: Doc) -> bool {
        let is_collatable = |field: &Field| {
            field.path.as_ref().is_some_and(|path| {
                path::index_keys(row, &[path]).iter().flatten().flatten().any(|value| value.is_collatable())
            })
        };
        self.collated && !self.is_keyed && self.fields.iter().any(is_collatable)
    }

    /// Nearest first, as `$near` gives its matches.
    pub fn by_distance() -> Self {
        Order::new(crate::doc! { (Self::KEY): 1 }.as_doc(), false, true).on_stored_fields(false)
    }

    /// Zones say nothing of fields that earlier stages may have computed.
    pub fn on_stored_fields(self, is_on_stored_fields: bool) -> Self {
        Order { is_on_stored_fields, ..self }
    }

    /// The metadata that each row must carry in [`Order::KEY`], if any.
    pub fn key_projection(&self) -> Option<&'static str> {
        let is_by_distance = self.leading().is_some_and(|(path, _)| path == Self::KEY.as_bytes());
        match self.fields.iter().any(|field| field.path.is_none()) {
            _ if self.is_keyed => Some("sortKey"),
            true => Some("textScore"),
            false => is_by_distance.then_some("geoNearDistance"),
        }
    }

    /// The `$sort` that gives this order, if rows carry their own keys.
    pub(super) fn stage(&self) -> Option<DocBuf> {
        let keys =
            self.fields.iter().filter_map(|field| Some((field.path.as_ref()?, if field.descending { -1 } else { 1 })));
        self.key_projection().is_none().then(|| crate::doc! { "$sort": keys.collect::<DocBuf>() })
    }

    /// The first field and whether it descends, if it is a field of the documents.
    pub(super) fn leading(&self) -> Option<(&[u8], bool)> {
        self.fields.first().and_then(|field| Some((field.path.as_deref()?, field.descending)))
    }

    /// `key` is a row's [`Order::KEY`] if the order is keyed, and else the row.
    fn part<'a>(&self, key: Doc<'a>, at: usize, path: &[u8], descending: bool) -> Value<'a> {
        if self.is_keyed {
            return key.values().nth(at).unwrap_or(Value::NULL);
        }
        path::sort_key(key, path, descending)
    }

    pub fn compare(&self, a: Doc, b: Doc) -> Ordering {
        self.compare_leads(self.lead(a), self.lead(b)).then_with(|| self.compare_rest(a, b))
    }

    /// The order of keys whose leads are equal.
    pub fn compare_rest(&self, a: Doc, b: Doc) -> Ordering {
        let mut fields = self.fields.iter().enumerate().skip(1).map(|(at, field)| {
            let (path, descending) = (field.path.as_deref().unwrap_or(Self::KEY.as_bytes()), field.descending);
            let order = compare(self.part(a, at, path, descending), self.part(b, at, path, descending));
            if descending { order.reverse() } else { order }
        });
        fields.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    }

    pub fn descends(&self) -> bool {
        self.leading().is_some_and(|(_, descending)| descending)
    }

    /// The first part of `key`, which decides most comparisons.
    pub fn lead<'a>(&self, key: Doc<'a>) -> Value<'a> {
        self.fields.first().map_or(Value::NULL, |field| {
            self.part(key, 0, field.path.as_deref().unwrap_or(Self::KEY.as_bytes()), field.descending)
        })
    }

    pub fn compare_leads(&self, a: Value, b: Value) -> Ordering {
        if self.fields.first().is_some_and(|field| field.descending) { compare(b, a) } else { compare(a, b) }
    }

    pub(super) fn trusts_all_bounds(&self) -> bool {
        self.is_on_stored_fields && !self.collated
    }

    /// Whether the rows of a period are known not to come before this bound of its zone.
    pub(super) fn trusts(&self, bound: Value) -> bool {
        self.is_on_stored_fields && !(self.collated && bound.is_collatable())
    }

    /// Whether the row with `key` comes before every row of a period that starts at `bound`.
    pub(super) fn precedes(&self, key: Doc, bound: Value) -> bool {
        self.leading().is_some_and(|(path, descending)| {
            compare(self.part(key, 0, path, descending), bound)
                == if descending { Ordering::Greater } else { Ordering::Less }
        })
    }
}
