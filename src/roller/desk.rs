//! What one proxy remembers of a collection between steps, and so which due step it takes next.

use std::{
    collections::HashMap,
    mem::{Discriminant, discriminant},
    sync::Arc,
    time::Instant,
};

use parking_lot::Mutex;

use super::{
    TICK,
    plan::{self, Step, Wishes},
};
use crate::{model::Layout, value::Millis};

/// A step that has rested this often has been blocked for over a minute.
const LONG_BLOCKED: u32 = 20;

/// This proxy's own state for one collection.
#[derive(Default)]
pub struct Desk {
    /// Held for as long as a job runs.
    pub turn: Arc<tokio::sync::Mutex<()>>,
    pub state: Mutex<DeskState>,
}

#[derive(Default)]
pub struct DeskState {
    pub wishes: Wishes,
    /// A task is working through the steps.
    pub tending: bool,
    /// A roll is wanted and blocked, so writes do not wait for it.
    pub stalled: bool,
    /// `max_periods` was reached when the layout was last looked at.
    is_full: bool,
    /// How many steps of expiry go before the next roll, so that rolls in a row cannot starve it.
    owed_to_expiry: u8,
    /// Kinds of step that did not get through: until when they rest, and how often they have.
    resting: HashMap<Discriminant<Step>, (Instant, u32)>,
}

impl DeskState {
    pub fn next_step(&mut self, layout: &Layout, now: Millis) -> Option<Step> {
        self.wishes_for(layout).slots.retain(|slot| !plan::has_reached(layout, *slot));
        if !std::mem::replace(&mut self.is_full, !layout.has_room()) && self.is_full {
            tracing::warn!(
                namespace = %layout.namespace,
                "`max_periods` is reached, so rolling stops; raise it or lengthen `period`"
            );
        }
        self.stalled &= !self.wishes.slots.is_empty();
        let is_ready =
            |step: &Step| self.resting.get(&discriminant(step)).is_none_or(|(until, _)| *until <= Instant::now());
        let mut steps = plan::due(layout, &self.wishes, now);
        if self.owed_to_expiry > 0 {
            steps.sort_by_key(|step| matches!(step, Step::Prepare(_) | Step::Release));
        }
        steps.into_iter().find(is_ready)
    }

    pub fn wishes_for(&mut self, layout: &Layout) -> &mut Wishes {
        if self.wishes.cleared < layout.last_dropped {
            self.wishes = Wishes { cleared: layout.last_dropped, ..Wishes::default() };
        }
        &mut self.wishes
    }

    /// Says whether the step has just turned out to be blocked for long.
    pub fn record(&mut self, step: &Step, got_through: bool) -> bool {
        if !got_through {
            return self.rest(step) == LONG_BLOCKED;
        }
        self.resting.remove(&discriminant(step));
        match step {
            Step::Heal(name) => drop(self.wishes.fenced.remove(name)),
            // Twice what one period takes, so that a backlog shrinks.
            Step::Switch => self.owed_to_expiry = 4,
            Step::Review(_) | Step::Drop(_) => self.owed_to_expiry = self.owed_to_expiry.saturating_sub(1),
            _ => {}
        }
        false
    }

    /// Gives how often in a row its kind has not got through.
    pub fn rest(&mut self, step: &Step) -> u32 {
        let (until, tries) = self.resting.entry(discriminant(step)).or_insert((Instant::now(), 0));
        *until = Instant::now() + TICK * (1 << (*tries).min(4));
        *tries = tries.saturating_add(1);
        self.stalled |= step.delays_roll();
        *tries
    }
}
