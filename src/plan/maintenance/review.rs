//! When to look at what has expired in a period, and what may then be done with it.

use crate::{
    model::{CLOCK_MARGIN, Cutoff, Layout, Period, Retention, Slot},
    value::{DAY, Millis},
};

/// A period whose many survivors will have expired within this many period lengths is not swept.
pub const PATIENCE_IN_PERIODS: Millis = 32;
/// The longest pause between two reviews of a period that could not be retired.
const REVIEW_PAUSE: Millis = 10 * 60_000;

#[derive(Debug, PartialEq)]
pub enum Review {
    /// Nobody has written for a whole retention, and only a closed period can be retired. So unless the open period is
    /// empty, roll to this slot.
    Close(Slot),
    /// The period cannot be retired, so delete its expired documents one by one.
    Sweep,
    /// Retire it if all its documents have expired, and else sweep it. It is there to hold survivors.
    RetireIfExpired,
    /// Retire it, and copy its survivors elsewhere if they are few. If they are many, sweep it, unless they will be few
    /// at the time `worth_waiting_for`.
    Retire { worth_waiting_for: Option<Millis> },
}

impl Review {
    pub fn of(layout: &Layout, period: &Period, now: Millis) -> Self {
        let (rule, cutoff) = (&layout.rule, Review::cutoff(layout, period, now));
        let (closes, edge) = (rule.closes_periods(), first_edge(layout, period, now));
        if period.name == layout.open().name {
            let slot = edge.and_then(|edge| rule.period.slot(edge)).filter(|_| closes && layout.has_room());
            return slot.map_or(Review::Sweep, Review::Close);
        }
        let is_of_survivors = period.slot.is_none() && !layout.is_base(period);
        let Some(edge) = edge.filter(|_| closes && !is_of_survivors && layout.room() > 0) else {
            return Review::RetireIfExpired;
        };
        let patience = period.closed_at.map(|closed| closed + PATIENCE_IN_PERIODS * rule.period.longest());
        let later = |patience| cutoff.now + patience - edge;
        Review::Retire { worth_waiting_for: patience.filter(|patience| *patience > edge).map(later) }
    }

    /// What has expired in `period` by every proxy's idea of the time.
    pub fn cutoff<'p>(layout: &Layout, period: &'p Period, now: Millis) -> Cutoff<'p> {
        layout.cutoff(period, now - CLOCK_MARGIN)
    }

    /// How long to wait for the next review, if this one leaves the period as it is.
    pub fn pause(&self, layout: &Layout) -> Millis {
        // A write that gives an empty open period something to expire also asks for a roll.
        if matches!(self, Review::Close(_)) { DAY } else { layout.rule.period.longest().min(REVIEW_PAUSE) }
    }
}

/// Times of `period` at or before this have expired in some class, by every proxy's idea of the time.
fn first_edge(layout: &Layout, period: &Period, now: Millis) -> Option<Millis> {
    let cutoff = Review::cutoff(layout, period, now);
    cutoff.edge.max(layout.rule.edge_of_any(cutoff.now))
}

pub(super) fn is_due(layout: &Layout, period: &Period, now: Millis) -> bool {
    let is_empty = period.zone.as_ref().is_some_and(|zone| zone.is_empty());
    // A roll is under way or waits for a drop to make room, and will close it.
    let is_closing = layout.next().is_some() || !(layout.has_room() || layout.retired.is_empty());
    match period.review_at {
        _ if period.is_next() || (is_empty && layout.is_base(period)) => false,
        _ if layout.rule.closes_periods() && period.is_open() && is_closing => false,
        // No pause is that long, so a wrong clock has set it.
        Some(at) => at <= now || at > now + 2 * DAY,
        None => {
            let edge = first_edge(layout, period, now);
            // Where documents expire only by a retention of their own, no time says when to look.
            let has_ended = period.is_closed() || period.slot.is_none_or(|slot| slot.end <= now);
            let is_timeless = edge.is_none() && layout.rule.ttl_field.is_some() && has_ended;
            is_empty || is_timeless || layout.review_time(period).is_some_and(|time| Some(time) <= edge)
        }
    }
}

/// Whether no review of `period` will ever come due, so that it must be checked for having been emptied by clients.
pub fn may_be_emptied(layout: &Layout, period: &Period) -> bool {
    let is_unreviewed = layout.rule.retentions().all(|kept| kept == Retention::Forever) && period.review_at.is_none();
    is_unreviewed && period.is_closed() && !layout.is_base(period)
}
