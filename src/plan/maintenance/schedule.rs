//! What one proxy remembers of a collection between steps, and so which of the planned steps it takes next.

use std::{
    mem::{Discriminant, discriminant},
    time::{Duration, Instant},
};

use super::{Now, Requested, Step, beside_builds, has_reached, plan, unfinished};
use crate::model::{DelayCause, Layout, Placement, ProxyId, Slot};

/// The pause before a step is tried again. It doubles four times at most.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// How long a write waits for a roll that is slow but not known to be blocked.
const ROLL_PATIENCE: Duration = Duration::from_secs(5);

/// A kind of step that did not get through.
struct DelayedStep {
    kind: Discriminant<Step>,
    cause: DelayCause,
    tries: u32,
    not_before: Instant,
}

#[derive(Default)]
pub struct Schedule {
    requested: Requested,
    /// The [`Layout::last_dropped`] under which that was requested. A roll must not bring a dropped collection back.
    last_dropped: i64,
    /// A roll is wanted and blocked, so writes do not wait for it.
    pub roll_is_blocked: bool,
    /// How many steps of expiry go before the next roll, so that rolls in a row cannot starve it.
    owed_to_expiry: u8,
    delayed_steps: Vec<DelayedStep>,
}

impl Schedule {
    pub fn requested(&mut self, layout: &Layout) -> &mut Requested {
        if self.last_dropped < layout.last_dropped {
            (self.requested, self.last_dropped) = (Requested::default(), layout.last_dropped);
        }
        &mut self.requested
    }

    pub fn next_step(&mut self, layout: &Layout, clock: &Now, at: Instant) -> Option<Step> {
        let steps = plan(layout, self.outstanding(layout), clock).steps;
        self.first_ready(steps, unfinished(layout).is_none(), layout, clock, at)
    }

    pub fn next_step_beside_builds(&mut self, layout: &Layout, clock: &Now, at: Instant) -> Option<Step> {
        let steps = beside_builds(layout, self.outstanding(layout), clock);
        self.first_ready(steps, unfinished(layout) == Some(Step::Conform), layout, clock, at)
    }

    /// The roll to ask of another proxy that is altering the collection, unless it has been asked.
    pub fn roll_to_pass_on(&mut self, layout: &Layout) -> Option<Slot> {
        let asked = layout.wanted_roll.filter(|slot| !has_reached(layout, *slot));
        let slot = self.outstanding(layout).rolls.last().copied();
        slot.filter(|_| layout.altering.is_some() && layout.next().is_none() && slot > asked)
    }

    fn outstanding(&mut self, layout: &Layout) -> &Requested {
        self.requested(layout).rolls.retain(|slot| !has_reached(layout, *slot));
        self.roll_is_blocked &= !self.requested.rolls.is_empty();
        &self.requested
    }

    /// The first of `steps` that need not pause. If they `are_all` that is due, the pauses of others are forgotten.
    fn first_ready(
        &mut self,
        mut steps: Vec<Step>,
        are_all: bool,
        layout: &Layout,
        clock: &Now,
        at: Instant,
    ) -> Option<Step> {
        if are_all {
            self.delayed_steps.retain(|delayed| steps.iter().any(|step| discriminant(step) == delayed.kind));
        }
        if self.owed_to_expiry > 0 {
            steps.sort_by_key(|step| matches!(step, Step::Prepare(_) | Step::Release));
        }
        let is_lock_tried = layout.delay.is_some_and(|delay| delay.is_lock_just_tried(clock.now));
        for delayed in &self.delayed_steps {
            if delayed.not_before > at || (is_lock_tried && delayed.cause == DelayCause::Transactions) {
                steps.retain(|step| discriminant(step) != delayed.kind);
            }
        }
        steps.into_iter().next()
    }

    /// How long a write waits for the roll that it has asked for, before it goes to the open period.
    pub fn roll_patience(&self, layout: &Layout, own: ProxyId, lease: Duration) -> Duration {
        match layout.rule.placement {
            _ if !layout.may_roll() && layout.next().is_none() => Duration::ZERO,
            // Others read these periods by name, so they are worth a dead proxy's lease.
            Placement::Time => ROLL_PATIENCE + lease,
            Placement::Current if self.roll_is_blocked => Duration::ZERO,
            // Some proxy has tried the roll, and has put it off.
            Placement::Current if layout.next().is_some() && !layout.fencing => Duration::ZERO,
            // An alteration can take long, and so can whatever another proxy does. That proxy may even be dead.
            Placement::Current if layout.altering.is_some() || layout.owner.is_some_and(|owner| owner != own) => {
                ROLL_PATIENCE / 5
            }
            Placement::Current => ROLL_PATIENCE,
        }
    }

    pub fn succeeded(&mut self, step: &Step) {
        self.delayed_steps.retain(|delayed| delayed.kind != discriminant(step));
        match step {
            Step::LiftUnlisted(name) => drop(self.requested.fenced.remove(name)),
            // Twice what one period takes, so that a backlog shrinks.
            Step::Switch => self.owed_to_expiry = 4,
            Step::Review(_) | Step::Drop(_) => self.owed_to_expiry = self.owed_to_expiry.saturating_sub(1),
            _ => {}
        }
    }

    pub fn delayed(&mut self, step: &Step, cause: DelayCause, at: Instant) {
        let kind = discriminant(step);
        let previous = self.delayed_steps.extract_if(.., |delayed| delayed.kind == kind).next();
        let tries = previous.map_or(0, |previous| previous.tries + 1);
        // New transactions wait for the end of a drain, so the step must not be slow to notice it.
        let not_before = at + FIRST_PAUSE * (1 << tries.min(if cause == DelayCause::Transactions { 1 } else { 4 }));
        self.delayed_steps.push(DelayedStep { kind, cause, tries, not_before });
        self.roll_is_blocked |= matches!(step, Step::Conform | Step::Lift(_) | Step::Prepare(_) | Step::Switch);
    }

    /// Why steps wait for another try. Open transactions come first, since naming them starts a drain.
    pub fn delay(&self) -> Option<DelayCause> {
        let causes = self.delayed_steps.iter().map(|delayed| delayed.cause);
        causes.filter(|cause| *cause != DelayCause::Readers).min_by_key(|cause| *cause != DelayCause::Transactions)
    }
}
