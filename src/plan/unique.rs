//! Which periods may hold the unique keys that a write wants.

use super::Routing;
use crate::{
    model::{Key, Period, UniqueIndex, hash_key},
    value::{Doc, Tag, Value, compare},
};

/// The keys of one index that some documents want.
pub struct Wanted<'v, 'd> {
    routing: &'v Routing,
    index: &'v UniqueIndex,
    /// In order, to be held against a zone's range, each with its hash.
    bounded: Vec<(Claim<'d>, u64)>,
    /// Those of which a zone says nothing.
    unbounded: Vec<Claim<'d>>,
}

/// A key, and the place of the document that wants it.
pub type Claim<'d> = (Key<'d>, usize);

impl<'v, 'd> Wanted<'v, 'd> {
    pub fn new(routing: &'v Routing, index: &'v UniqueIndex, docs: &[Doc<'d>]) -> Self {
        let collated = index.collation().is_some() || routing.layout.template.collation().is_some();
        let is_bounded =
            |value: &Value| !(matches!(value.tag, Tag::Null | Tag::Undefined) || (collated && value.is_collatable()));
        let mut wanted = Wanted { routing, index, bounded: Vec::with_capacity(docs.len()), unbounded: Vec::new() };
        for (at, doc) in docs.iter().enumerate() {
            for key in index.keys(*doc) {
                match key.first().is_some_and(is_bounded) {
                    true => {
                        let hash = hash_key(&key);
                        wanted.bounded.push(((key, at), hash));
                    }
                    false => wanted.unbounded.push((key, at)),
                }
            }
        }
        wanted.bounded.sort_by(|((a, _), _), ((b, _), _)| compare(a[0], b[0]));
        wanted
    }

    /// Those that `period` may hold.
    pub fn within<'s>(&'s self, period: &'s Period) -> impl Iterator<Item = &'s Claim<'d>> {
        let (mut claims, fields) = (&self.bounded[..], &self.index.fields);
        let filter = self.routing.key_filter(period, fields).filter(|_| self.index.collation().is_none());
        let passes = move |(_, hash): &&(Claim, u64)| filter.is_none_or(|bits| bits.contains_hash(*hash));
        // For one key, its filter rules out the most for the least.
        if matches!(claims, [only] if !passes(&only)) {
            claims = &[];
        } else if let Some((min, max)) = fields.first().and_then(|field| self.routing.range(period, field.as_bytes())) {
            claims = &claims[..claims.partition_point(|((key, _), _)| compare(key[0], max).is_le())];
            claims = &claims[claims.partition_point(|((key, _), _)| compare(key[0], min).is_lt())..];
        }
        let passed = claims.iter().filter(passes);
        passed.map(|(claim, _)| claim).chain(&self.unbounded)
    }
}
