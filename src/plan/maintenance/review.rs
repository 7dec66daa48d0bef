//! When to look at what has expired in a period, and what may then be done with it.

use super::Backlog;
use crate::{
    model::{CLOCK_MARGIN, Cutoff, Format, FormerRule, Layout, Period, Retention, Slot},
    value::{DAY, Millis},
};

/// A period whose many survivors will have expired within this many period lengths is not swept.
pub const PATIENCE_IN_PERIODS: Millis = 32;
/// After so many failed carries, a period is swept.
const CARRY_TRIES: i32 = 3;
/// The usual pause between two reviews of a period that could not be retired.
const REVIEW_PAUSE: Millis = 10 * 60_000;

#[derive(Debug, PartialEq)]
pub enum Review {
    /// Nobody has written for a whole retention, and only a closed period can be retired. So unless the open period is
    /// empty, roll to this slot.
    Close(Slot),
    /// The period cannot be retired, so delete its expired documents one by one.
    Sweep,
    /// Retire it if all its documents have expired, and else sweep it. Its survivors could go nowhere else.
    RetireIfExpired,
    /// Retire it, wait, or sweep it, as its [`super::Forecast`] says. It need not wait beyond the time `patience`.
    Retire { patience: Millis },
    /// It is an adopted base that is not due yet. Retire it, sweep its backlog, or leave it, as that says.
    Backlog(Backlog),
}

impl Review {
    pub fn of(layout: &Layout, period: &Period, now: Millis) -> Self {
        let (rule, cutoff) = (&layout.rule, Review::cutoff(layout, period, now));
        let (closes, edge) = (rule.closes_periods(), first_edge(layout, period, now));
        if period.name == layout.open().name {
            // Where the documents' own retentions have set the length of periods, the rule's says nothing of them.
            let time = if has_short_own_retentions(layout) { Some(now) } else { edge };
            let slot = time.and_then(|time| layout.period_length().slot(time)).filter(|_| closes && layout.has_room());
            return slot.map_or(Review::Sweep, Review::Close);
        }
        if let Some(backlog) = Backlog::of(layout, period, now) {
            return Review::Backlog(backlog);
        }
        if !closes || layout.room() == 0 || (rule.keeps_forever() && !period.has_earlier_expiry()) {
            return Review::RetireIfExpired;
        }
        // Clients may push the times of a dated period ever further, so its patience counts from when it came due.
        let due = period.closed_at.map(|closed| closed + edge.map_or(0, |edge| cutoff.now - edge));
        let since = due.filter(|_| !layout.is_of_survivors(period)).map_or(cutoff.now, |due| due.min(cutoff.now));
        Review::Retire { patience: since + PATIENCE_IN_PERIODS * layout.period_length().longest() }
    }

    /// What has expired in `period` by every proxy's idea of the time.
    pub fn cutoff<'p>(layout: &Layout, period: &'p Period, now: Millis) -> Cutoff<'p> {
        layout.cutoff(period, now - CLOCK_MARGIN)
    }

    /// How long to wait for the next review, if this one leaves the period as it is.
    pub fn pause(&self, layout: &Layout) -> Millis {
        // A write that gives an empty open period something to expire also asks for a roll.
        if matches!(self, Review::Close(_)) { DAY } else { layout.period_length().longest().min(REVIEW_PAUSE) }
    }

    /// The pause until `time`, before which a forecast expects nothing more of `period` to expire. A review may read all of
    /// the period, so the longer that has stayed, the longer the pause may be.
    pub fn pause_until(&self, layout: &Layout, period: &Period, now: Millis, time: Option<Millis>) -> Millis {
        let longest = self.pause(layout).max(age(period, now) / 4);
        time.map_or(longest, |time| time.saturating_add(CLOCK_MARGIN).saturating_sub(now).clamp(1, longest))
    }
}

fn has_short_own_retentions(layout: &Layout) -> bool {
    layout.rule.ttl_field.is_some() && layout.period_length().longest() < layout.rule.period.longest()
}

fn age(period: &Period, now: Millis) -> Millis {
    period.closed_at.map_or(0, |closed| (now - closed).max(0))
}

/// Whether the survivors of `period` may be copied by a [`crate::model::Carry`], if they are too many to copy at once.
/// A TTL index on another field would delete an outdated copy, and so give a live document a delete event.
pub fn may_carry(layout: &Layout, period: &Period) -> bool {
    layout.format >= Format::V2 && period.failed_carries < CARRY_TRIES && !layout.has_other_ttl()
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
        _ if layout.is_carried(period) || period.expires_early_at > Some(now - CLOCK_MARGIN) => false,
        None if period.expires_early_at.is_some() => true,
        _ if period.is_next() || (is_empty && layout.is_base(period)) => false,
        _ if layout.rule.closes_periods() && period.is_open() && is_closing => false,
        // No pause is that long, so a wrong clock has set it.
        Some(at) => at <= now || at > now + 2 * DAY + age(period, now),
        None => {
            let edge = first_edge(layout, period, now);
            // Where documents expire only by a retention of their own, no time says when to look.
            let has_ended = period.is_closed() || period.slot.is_none_or(|slot| slot.end <= now);
            let is_timeless =
                has_ended && ((edge.is_none() && layout.rule.ttl_field.is_some()) || has_short_own_retentions(layout));
            let has_backlog = Backlog::of(layout, period, now).is_some();
            let has_expired = layout.review_time(period).is_some_and(|time| Some(time) <= edge);
            is_empty || is_timeless || has_expired || has_backlog || had_expired_formerly(layout, period)
        }
    }
}

/// Whether the times of `period` had expired in some class of a former rule. The present rule may never reach them.
fn had_expired_formerly(layout: &Layout, period: &Period) -> bool {
    let Some(own_time) = layout.review_time(period).filter(|_| period.is_closed()) else { return false };
    period.former_rules.iter().any(|FormerRule { rule, until }| {
        // The zone knows only the present time field. The slot was chosen by the former one.
        let by_slot = period.slot.map(|slot| slot.end).or(period.closed_at);
        let time = by_slot.filter(|_| rule.time_field != layout.rule.time_field).unwrap_or(own_time);
        Some(time) <= rule.edge_of_any(*until)
    })
}

/// Whether no review of `period` will ever come due, so that it must be checked for having been emptied by clients.
pub fn may_be_emptied(layout: &Layout, period: &Period) -> bool {
    let is_unreviewed = layout.rule.retentions().all(|kept| kept == Retention::Forever) && period.review_at.is_none();
    is_unreviewed && period.is_closed() && !layout.is_base(period)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        doc,
        model::{TTL, testing::layout},
    };

    #[test]
    fn no_carry_begins_where_a_ttl_index_would_delete_copies() {
        for (field, expected) in [("ts", true), ("other", false)] {
            let layout = layout("", vec![doc! { "name": "ttl", "key": doc! { field: 1 }, TTL: 30 * 86_400 }], 2);
            assert_eq!(may_carry(&layout, &layout.periods[0]), expected, "{field}");
        }
    }
}
