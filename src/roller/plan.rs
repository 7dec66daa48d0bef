//! What maintenance a layout is due. Pure.

use std::collections::BTreeSet;

use crate::{
    model::{CLOCK_MARGIN, Layout, Period, Placement, Retired, Slot, Unroll},
    value::Millis,
};

/// The longest that documents are gathered aside before they are archived.
const ASIDE_LIFE: Millis = 60 * 60_000;

/// What this proxy's requests have asked for.
#[derive(Default)]
pub struct Wishes {
    /// The [`Layout::last_dropped`] under which they were made. A roll must not bring a dropped collection back.
    pub cleared: i64,
    pub slots: BTreeSet<Slot>,
    /// Periods on which a write met a fence that the catalog does not account for.
    pub fenced: BTreeSet<String>,
}

#[derive(Debug, PartialEq, strum::IntoStaticStr)]
pub enum Step {
    /// Make the periods follow the base.
    Conform,
    /// End a period's fence and hold.
    Lift(String),
    Heal(String),
    Measure(String),
    /// Make and list the next period.
    Prepare(Slot),
    /// Close the open period and open the next.
    Switch,
    Drop(Retired),
    /// Look at what has expired in a period, and retire or sweep it.
    Review(String),
    /// Hand on what has been set aside.
    CloseAside,
    /// Let requests go on after an unroll that was cut short.
    Thaw,
    /// Nothing is due, but the collection has an owner, who may be dead.
    Release,
}

impl Step {
    pub fn delays_roll(&self) -> bool {
        matches!(self, Step::Conform | Step::Lift(_) | Step::Prepare(_) | Step::Switch)
    }
}

/// Whether a document of `slot` has its period, or one that is later.
pub fn has_reached(layout: &Layout, slot: Slot) -> bool {
    match layout.rule.placement {
        Placement::Current => layout.open().slot.is_some_and(|open| open.end >= slot.end),
        Placement::Time => layout.periods.iter().any(|period| period.is_open() && period.slot == Some(slot)),
    }
}

/// The step that an interrupted job left, and that must come before any other.
pub fn unfinished(layout: &Layout) -> Option<Step> {
    if matches!(layout.unroll, Unroll::Frozen(_)) {
        return Some(Step::Thaw);
    }
    if layout.is_fencing() {
        return Some(Step::Switch);
    }
    let blocked = layout.periods.iter().find(|period| period.is_blocked());
    blocked.map(|period| Step::Lift(period.name.clone())).or(layout.altering.as_ref().map(|_| Step::Conform))
}

/// The most pressing step of each kind that is due, the most pressing first.
pub fn due(layout: &Layout, wishes: &Wishes, now: Millis) -> Vec<Step> {
    if let Some(step) = unfinished(layout) {
        return vec![step];
    }
    let release = layout.owner.map(|_| Step::Release);
    if !layout.template.can_roll() {
        return release.into_iter().collect();
    }
    let first = |wanted: &dyn Fn(&Period) -> bool| {
        layout.periods.iter().find(|period| wanted(period)).map(|period| period.name.clone())
    };
    let roll = match (layout.next(), &layout.next_rule) {
        (Some(_), _) => Some(Step::Switch),
        (None, Some(rule)) => layout.open().slot.or(rule.period.slot(now)).map(Step::Prepare),
        (None, None) => wishes.slots.last().copied().filter(|_| layout.may_roll()).map(Step::Prepare),
    };
    // A longer retention that waits for its roll already protects what it will keep.
    let destroys = layout.next_rule.is_none() && !layout.is_halted();
    // One that has been looked at before comes after those that have not.
    let reviews =
        layout.periods.iter().filter(|period| destroys && !layout.is_unrolling() && needs_review(layout, period, now));
    let review = reviews.min_by_key(|period| period.review_at).map(|period| period.name.clone());
    // Periods that are being restored may still gain.
    let is_steady = |period: &Period| layout.mismatch.is_none() && !(layout.is_base(period) && layout.base_gains(now));
    let may_go = |left: &&Retired| layout.may_drop(left);
    let aside = layout
        .aside
        .as_ref()
        .filter(|aside| destroys && aside.opened + layout.rule.period.longest().min(ASIDE_LIFE) <= now);
    let steps = [
        wishes.fenced.first().cloned().map(Step::Heal),
        first(&|period| period.is_closed() && period.zone.is_none() && is_steady(period)).map(Step::Measure),
        roll,
        layout.retired.iter().filter(may_go).min_by_key(|left| left.cause).cloned().map(Step::Drop),
        aside.map(|_| Step::CloseAside),
        review.map(Step::Review),
        release,
    ];
    steps.into_iter().flatten().collect()
}

fn needs_review(layout: &Layout, period: &Period, now: Millis) -> bool {
    let is_empty = period.zone.as_ref().is_some_and(|zone| zone.is_empty());
    match period.review_at {
        _ if is_empty && layout.is_base(period) => false,
        Some(at) => at <= now,
        None => {
            let edge = layout.cutoff(period, now - CLOCK_MARGIN).edge;
            // Where only a retention of their own ends documents, no time says when to look.
            let is_timeless = edge.is_none()
                && layout.rule.ttl_field.is_some()
                && !period.is_next()
                && (period.is_closed() || period.slot.is_none_or(|slot| slot.end <= now));
            is_empty || is_timeless || layout.review_time(period).is_some_and(|time| Some(time) <= edge)
        }
    }
}
