//! Keeping the server's `DISTINCT_SCAN`, which reads one index entry for each group, as for each host's latest document.

use super::{argument, parts};
use crate::{
    array, doc,
    model::Period,
    plan::Routing,
    value::{Doc, DocBuf, Tag, Value, filter::both},
};

/// `filter` narrowed to the live documents of `period`, if an index can give the first document for each value of `key`
/// by a `DISTINCT_SCAN`.
///
/// The server takes that plan only if the index's bounds decide the whole filter, which [`Routing::live`] is written to
/// prevent. It bounds the time only beside a condition on the index's first field, so that gets one that always holds.
pub fn live_within_bounds(routing: &Routing, period: &Period, filter: Doc, key: &[u8]) -> Option<DocBuf> {
    let has_key_and_time = |index: Doc| {
        let fields = index.doc("key").unwrap_or(Doc::EMPTY);
        let is_whole = !index.has("partialFilterExpression") && !index.flag("sparse") && !index.flag("hidden");
        is_whole && fields.first().is_some_and(|(first, _)| first == key) && fields.has(&routing.layout.rule.time_field)
    };
    routing.layout.template.indexes().find(|index| has_key_and_time(*index))?;
    let always = doc! { "$not": doc! { "$lt": Value { tag: Tag::MinKey, bytes: &[] } } };
    let live = doc! { key: always, "$nor": routing.expired(period).map(|expired| array![expired]) };
    Some(both(filter, Some(live.as_doc())))
}

/// The field by which `stages` group, if they sort by it first or not at all, and need one document of each group.
pub(super) fn grouped_field<'a>(mut stages: impl Iterator<Item = Doc<'a>>) -> Option<&'a [u8]> {
    let first = stages.next();
    let sort = argument(first.as_ref(), "$sort");
    let group = argument(if sort.is_some() { stages.next() } else { first }.as_ref(), "$group")?;
    let key = group.str("_id")?.strip_prefix('$')?.as_bytes();
    let operators = group.iter().filter(|(name, _)| *name != b"_id").map(|(_, spec)| Some(parts(spec.as_doc()?).0));
    let takes_only = |wanted: &[u8]| operators.clone().all(|operator| operator == Some(wanted));
    let needs_one = match sort {
        Some(sort) => sort.first()?.0 == key && (takes_only(b"$first") || takes_only(b"$last")),
        None => operators.clone().next().is_none(),
    };
    needs_one.then_some(key)
}
