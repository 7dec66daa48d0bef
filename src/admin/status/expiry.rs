//! When a period is expected to be dropped. A forecast only: the roller decides. Pure.

use crate::{
    model::{Layout, Period},
    value::Millis,
};

/// When the last of the period's own documents expires, in the class with the shortest retention. None for one that is not dropped by the clock:
/// an empty or open base, a period of survivors, or any during an unroll.
pub fn expires_at(layout: &Layout, period: &Period) -> Option<Millis> {
    let is_empty = period.zone.as_ref().is_some_and(|zone| zone.is_empty());
    if layout.is_unrolling() || period.slot.is_none() && (is_empty || !layout.is_base(period)) {
        return None;
    }
    let last = layout.review_time(period).or(period.slot.map(|slot| slot.end)).or(period.closed_at)?;
    // Nothing is dropped before it has closed, however old its documents are.
    layout
        .rule
        .retentions()
        .filter_map(|retention| retention.end(last))
        .min()
        .map(|end| end.max(period.closed_at.unwrap_or(end)))
}
