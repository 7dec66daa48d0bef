//! Measuring how many documents a collection's TTL indexes must delete.
//!
//! The server counts TTL deletes only for all collections together, and makes them in a burst once a minute. So each
//! second this counts the documents that expire in the next one. Looking further ahead would miss documents that live
//! only briefly, and count sessions that will be extended.

use std::time::Duration;

use crate::{
    doc,
    model::{Namespace, Template, TtlIndex},
    upstream::Upstream,
    value::{ArrayBuf, Date, DocBuf, Millis, filter::both},
};

const STEP: Millis = 1000;
/// Ends a count that cannot use its index, as when that is hidden.
const TIME_LIMIT_MS: i32 = 3000;

/// The documents that expire in the [`STEP`] after `start`.
fn expiring(template: &Template, start: Millis) -> DocBuf {
    let by_index = |ttl: TtlIndex| {
        let edge = start - ttl.seconds * 1000;
        let range = doc! { (ttl.field): doc! { "$gt": Date(edge), "$lte": Date(edge + STEP) } };
        both(range.as_doc(), ttl.members.as_ref().map(|members| members.source()))
    };
    doc! { "$or": template.indexes().filter_map(TtlIndex::of).map(by_index).collect::<ArrayBuf>() }
}

/// Documents a second, over the next `seconds`. None if they cannot be counted.
pub async fn measure(upstream: &Upstream, namespace: &Namespace, template: &Template, seconds: u32) -> Option<f64> {
    let (start, mut ticks) = (upstream.now(), tokio::time::interval(Duration::from_millis(STEP.unsigned_abs())));
    let mut total = 0;
    for step in 0..Millis::from(seconds) {
        ticks.tick().await;
        let query = expiring(template, start + step * STEP);
        let count = doc! { "count": namespace.collection(), "query": query, "maxTimeMS": TIME_LIMIT_MS };
        let counted = upstream.run(namespace.db(), count).await;
        let counted =
            counted.inspect_err(|error| tracing::warn!("cannot count what expires in {namespace}: {error:#}"));
        total += counted.ok()?.as_doc().int("n")?;
    }
    Some(total as f64 / f64::from(seconds))
}
