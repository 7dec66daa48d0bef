//! What maintenance a collection is due, and what keeps it from rolling or expiring.
//!
//! The layout is the whole state, so any proxy can go on where another died:
//!
//! ```text
//! a period:  Prepare -> next -> Switch -> open -> (the next Switch) -> closed and fenced -> Lift -> Measure
//!            -> Review -> retired -> Drop
//! ```

mod backlog;
mod forecast;
mod indexes;
mod obstacle;
mod review;
mod schedule;
mod survivors;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

pub use self::{
    backlog::Backlog,
    forecast::{Forecast, Verdict},
    indexes::IndexStep,
    obstacle::Obstacle,
    review::{PATIENCE_IN_PERIODS, Review, may_be_emptied, may_carry},
    schedule::Schedule,
    survivors::IndexEnds,
};
use crate::{
    model::{Layout, Period, Placement, Retired, Slot, Unroll},
    value::Millis,
};

/// The longest that documents are set aside in one collection before it is retired.
const ASIDE_LIFE: Millis = 60 * 60_000;

/// The time as far as it is known, and why the upstream's clock cannot be trusted if it cannot.
#[derive(Clone, Default)]
pub struct Now {
    pub now: Millis,
    pub doubt: Option<String>,
}

/// What one proxy has found to be needed, beyond what the layout shows.
#[derive(Default)]
pub struct Requested {
    /// The slots for which writes want a period.
    pub rolls: BTreeSet<Slot>,
    /// Periods that have a fence of which the layout says nothing.
    pub fenced: BTreeSet<String>,
    /// The [`Layout::events_checked_at`] under which documents were found to be due their delete event.
    pub delete_events: Option<Millis>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Make and list the next period.
    Prepare(Slot),
    /// Fence and close the open period, and open the next.
    Switch,
    /// Let writes reach a period again, after a roll or a retirement that was given up.
    Lift(String),
    /// Lift a fence of which the layout says nothing, as a restored dump can have.
    LiftUnlisted(String),
    Measure(String),
    /// Give change streams the delete events of what has expired.
    SendDeleteEvents,
    /// End a run of batches of such events that was cut short.
    GiveUpBatches,
    /// Look at what has expired in a period, and retire or sweep it.
    Review(String),
    /// Set the moment at which the periods that are beyond `max_size` expire.
    ExpireEarly,
    Drop(Retired),
    /// Take from old periods the indexes that they have outlived.
    DropIndexes(IndexStep),
    /// Retire the collection in which expired documents have been set aside.
    CloseAside,
    /// Give the periods the base's options and indexes.
    Conform,
    /// Make the live views like the layout. Every other step does that first too.
    UpdateViews,
    /// Let requests go on after an unroll that was cut short.
    Unfreeze,
    /// Nothing is due, but the collection has an owner, who may be dead.
    Release,
}

impl Step {
    /// The version whose earlier cursors and transactions hold this step back at `now`, if any do.
    pub fn awaits_readers_before(&self, now: Millis) -> Option<i64> {
        match self {
            Step::Drop(retired) if retired.awaits_readers(now) => Some(retired.since),
            Step::DropIndexes(IndexStep::Advance { drop, .. }) if drop.grace_until > now => Some(drop.since),
            _ => None,
        }
    }
}

/// The one account of a collection's maintenance, which the roller runs and `status` prints.
#[derive(Debug, PartialEq)]
pub struct Plan {
    /// The next step, and then those to take if that one must wait.
    pub steps: Vec<Step>,
    /// Why the collection does not roll or expire as its rule says, the gravest first.
    pub obstacles: Vec<Obstacle>,
}

pub fn plan(layout: &Layout, requested: &Requested, clock: &Now) -> Plan {
    let steps = match unfinished(layout) {
        Some(step) => vec![step],
        None => {
            let due = layout.template.can_roll().then(|| due(layout, requested, clock, false));
            due.into_iter()
                .flatten()
                .flatten()
                .chain(update_views(layout))
                .chain(layout.owner.map(|_| Step::Release))
                .collect()
        }
    };
    Plan { steps, obstacles: Obstacle::all(layout, clock) }
}

/// The steps that the owner can take while it waits for index builds. They leave alone the base, which a client's
/// command may be changing, and the collections that the alteration itself may be using.
pub fn beside_builds(layout: &Layout, requested: &Requested, clock: &Now) -> Vec<Step> {
    match unfinished(layout) {
        Some(Step::Conform) if layout.template.can_roll() => {
            due(layout, requested, clock, true).into_iter().flatten().chain(update_views(layout)).collect()
        }
        step => step.into_iter().filter(|step| *step != Step::Conform).collect(),
    }
}

/// Whether a document of `slot` has its period, or one that is later.
pub fn has_reached(layout: &Layout, slot: Slot) -> bool {
    match layout.rule.placement {
        Placement::Current => layout.open().slot.is_some_and(|open| open.end >= slot.end),
        Placement::Time => layout.periods.iter().any(|period| period.is_open() && period.slot == Some(slot)),
    }
}

/// The step that an interrupted job left. Requests may be waiting for it, so it comes before any other.
pub fn unfinished(layout: &Layout) -> Option<Step> {
    if matches!(layout.unroll, Unroll::Frozen(_)) {
        return Some(Step::Unfreeze);
    }
    if layout.is_fencing() {
        return Some(Step::Switch);
    }
    let blocked = layout.periods.iter().find(|period| period.is_blocked());
    (blocked.map(|period| Step::Lift(period.name.clone())))
        .or(layout.unfinished_batches().map(|_| Step::GiveUpBatches))
        .or(layout.altering.as_ref().map(|_| Step::Conform))
}

/// Whether expired documents may be destroyed, or reported as deleted. A longer retention that waits for its roll
/// already protects what it will keep.
pub fn may_destroy(layout: &Layout, clock: &Now) -> bool {
    clock.doubt.is_none() && layout.next_rule.is_none() && !layout.is_halted()
}

/// The most pressing step of each kind, the most pressing kind first.
fn due(layout: &Layout, requested: &Requested, clock: &Now, is_building: bool) -> [Option<Step>; 9] {
    let (now, is_trusted) = (clock.now, clock.doubt.is_none());
    let is_in_use = |name: &str| is_building && name == layout.namespace.collection();
    // A period that is being restored or written to directly may still gain documents.
    let is_steady = |period: &Period| layout.mismatch.is_none() && !(layout.is_base(period) && layout.base_gains(now));
    let unmeasured =
        layout.periods.iter().find(|period| period.is_closed() && period.zone.is_none() && is_steady(period));
    let droppable =
        layout.retired.iter().filter(|retired| layout.may_drop(retired) && (is_trusted || !retired.has_expired()));
    let droppable = droppable.filter(|retired| !(is_in_use(&retired.name) || (is_building && retired.is_reserved())));
    let destroys = may_destroy(layout, clock);
    let has_events = requested.delete_events.is_some() && requested.delete_events == layout.events_checked_at();
    let aside_life = layout.period_length().longest().min(ASIDE_LIFE);
    let may_review = destroys && !layout.is_unrolling();
    let reviews = layout
        .periods
        .iter()
        .filter(|period| may_review && !is_in_use(&period.name) && review::is_due(layout, period, now));
    [
        requested.fenced.iter().find(|name| !is_in_use(name)).cloned().map(Step::LiftUnlisted),
        unmeasured.map(|period| Step::Measure(period.name.clone())),
        roll(layout, requested, clock).filter(|_| !layout.closing().is_some_and(|open| is_in_use(&open.name))),
        (has_events && destroys).then_some(Step::SendDeleteEvents),
        droppable.min_by_key(|retired| retired.cause).cloned().map(Step::Drop),
        layout
            .aside
            .as_ref()
            .filter(|aside| destroys && !is_building && aside.opened + aside_life <= now)
            .map(|_| Step::CloseAside),
        (may_review && !layout.trimming.surplus.is_empty()).then_some(Step::ExpireEarly),
        // A period that has been reviewed before comes after those that have not.
        reviews.min_by_key(|period| period.review_at).map(|period| Step::Review(period.name.clone())),
        (may_review && !is_building).then(|| IndexStep::due(layout, now)).flatten().map(Step::DropIndexes),
    ]
}

fn update_views(layout: &Layout) -> Option<Step> {
    layout.has_outdated_views().then_some(Step::UpdateViews)
}

/// The slot of a period that opens before the open one's has ended: the rest of that.
fn early_slot(layout: &Layout, now: Millis) -> Option<Slot> {
    let slot = layout.open().slot.or(layout.period_length().slot(now))?;
    Some(if slot.holds(now) { Slot { start: now - now.rem_euclid(1000), ..slot } } else { slot })
}

fn roll(layout: &Layout, requested: &Requested, clock: &Now) -> Option<Step> {
    let (open, now) = (layout.open().slot, clock.now);
    let never_ends = |open: Slot| open.end > now + 2 * layout.period_length().longest() && clock.doubt.is_none();
    let slot = match &layout.next_rule {
        _ if layout.next().is_some() => return Some(Step::Switch),
        // That roll records what has expired so far.
        Some(_) if clock.doubt.is_some() => None,
        Some(rule) => open.or(rule.period.slot(now)),
        None if !layout.may_roll() => None,
        // No write would ask for a roll in time: a wrong clock dated the open period, or `period` was much longer.
        None if open.is_some_and(never_ends) => layout.period_length().slot(now),
        None => {
            let is_full = layout.trimming.full.as_ref() == Some(&layout.open().name);
            let early = is_full.then(|| early_slot(layout, now)).flatten();
            requested
                .rolls
                .iter()
                .chain(&layout.wanted_roll)
                .filter(|slot| !has_reached(layout, **slot))
                .max()
                .copied()
                .or(early)
        }
    };
    slot.map(Step::Prepare)
}
