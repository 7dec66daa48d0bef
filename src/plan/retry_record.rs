//! Which periods can tell whether a retryable write has been done before.
//!
//! A replica set answers a retry from the session's record, whatever collection it names. In a sharded cluster only
//! the shard that did the write has the record, and each period has its keys on other shards.

use super::{Selector, WriteContext};
use crate::{model::Period, value::Millis};

/// How long the server keeps a session's record, and so how late a retry can come.
const RECORD_LIFE: Millis = 30 * 60_000;

fn has_just_closed(cx: WriteContext, period: &Period) -> bool {
    period.closed_at.is_some_and(|closed| closed + RECORD_LIFE > cx.routing.trusted_now())
}

/// Whether this is a retryable insert of which only the period of its first try would know.
pub fn is_per_period(cx: WriteContext) -> bool {
    cx.is_retryable() && (cx.layout().template.sharding.is_some() || cx.can.needs_session_per_insert_target())
}

/// The periods to ask about an insert whose key a document in `holder` has. That may be its own, and may have moved.
pub fn holders_of_insert<'a>(cx: WriteContext<'a>, holder: &'a Period) -> Vec<&'a Period> {
    if !is_per_period(cx) {
        return vec![cx.layout().open()];
    }
    cx.layout().periods.iter().filter(|period| period.name == holder.name || has_just_closed(cx, period)).collect()
}

/// The periods to ask about an update or delete; none if the shard that gets it would know of a first try.
pub(super) fn holders_for<'a>(cx: WriteContext<'a>, selector: &Selector) -> Vec<&'a Period> {
    let layout = cx.layout();
    if layout.template.sharding.is_none() || !cx.is_retryable() {
        return Vec::new();
    }
    // A period that was measured since the first try may have lost the document by then.
    let is_recent = |period: &Period| has_just_closed(cx, period);
    let may_differ = !selector.is_point || layout.moves_since.is_some() || layout.periods.iter().any(is_recent);
    let periods = layout
        .periods
        .iter()
        .filter(|period| may_differ && (is_recent(period) || selector.reaches(cx.routing, period)));
    Some(periods.collect::<Vec<_>>()).filter(|periods| periods.len() > 1).unwrap_or_default()
}
