//! When a period is expected to be dropped. A forecast only: the roller decides. Pure.

use jiff::{Timestamp, ToSpan, tz::Offset};

use crate::{
    model::{Layout, Period, Retention, Span},
    value::Millis,
};

/// When the last of the period's own documents expires. None for one that is not dropped by the clock:
/// an empty or open base, a period of survivors, or any during an unroll.
pub fn expires_at(layout: &Layout, period: &Period) -> Option<Millis> {
    let Retention::For(retention) = layout.rule.retention else { return None };
    let is_empty = period.zone.as_ref().is_some_and(|zone| zone.is_empty());
    if layout.is_unrolling() || period.slot.is_none() && (is_empty || !layout.is_base(period)) {
        return None;
    }
    let last = layout.review_time(period).or(period.slot.map(|slot| slot.end)).or(period.closed_at)?;
    // Nothing is dropped before it has closed, however old its documents are.
    after(retention, last).max(period.closed_at)
}

fn after(span: Span, time: Millis) -> Option<Millis> {
    let Span::Months(months) = span else { return time.checked_add(span.longest()) };
    let then = Offset::UTC.to_datetime(Timestamp::from_millisecond(time).ok()?).checked_add(months.months()).ok()?;
    let then = Offset::UTC.to_timestamp(then).ok()?.as_millisecond();
    // A shorter month has no 31st, so that day expires when the month after it begins.
    if span.before(then) >= time { Some(then) } else { Span::Months(1).slot(then).map(|month| month.end) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_expires_at_the_first_instant_whose_edge_reaches_it() {
        let month = Span::Months(1);
        for time in (0..400).map(|day| day * 86_400_000 + 3_600_000) {
            let expiry = after(month, time).unwrap();
            assert!(month.before(expiry - 1) < time && time <= month.before(expiry), "{time}");
        }
    }
}
