//! The reasons why a collection does not roll or expire as its rule says. Each says the way out.

use super::Now;
use crate::{
    model::{Contents, DelayCause, Layout, Overflow, READER_GRACE},
    value::Millis,
};

/// Waits this short are part of ordinary work.
const ORDINARY_WAIT: Millis = 5000;

#[derive(Clone, Debug, PartialEq, thiserror::Error, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Obstacle {
    #[error("Needs repair: {0}. Nothing is dropped until `mongoroll repair`.")]
    NeedsRepair(String),
    #[error("Clock in doubt: {0}.")]
    DoubtfulClock(String),
    #[error("Paused: nothing is dropped until `mongoroll resume`.")]
    Paused,
    #[error("Being unrolled. If that was cut short, run `mongoroll unroll` again.")]
    Unrolling,
    #[error("`max_periods` is reached. Raise it or lengthen `period`.")]
    PeriodLimit,
    #[error(
        "No new period is made: {0} expired ones wait to be dropped, and count towards `max_periods`. Remove what \
         holds them back, and rolling goes on."
    )]
    #[strum(serialize = "period_limit")]
    FullOfRetired(usize),
    #[error(
        "It does not roll, since its name now belongs to a view, or to a capped, time-series or encrypted \
         collection. Drop or rename that."
    )]
    CannotRoll,
    #[error(
        "An index build, or another change of indexes or options, is under way. Until it ends, the original collection \
         is neither closed nor emptied. `db.currentOp()` shows what a build waits for, and `dropIndexes` on a direct \
         connection aborts it."
    )]
    Altering,
    #[error(
        "A client writes around the proxy, so the original collection is not emptied until ten minutes after its last \
         write. Point that client at the proxy."
    )]
    StrayWrites,
    #[error(transparent)]
    Delayed(DelayCause),
    #[error(transparent)]
    MaxSize(Overflow),
    #[error("An index is not dropped with age: {0}.")]
    IndexRetention(String),
    #[error(
        "Expired periods that wait for the archive: {0}. Each is dropped once its archive is written and verified, \
         which needs the store and a majority of the replica set."
    )]
    Archive(usize),
    #[error("The view {name} is not kept up to date: {cause}.")]
    View { name: String, cause: String },
}

impl Obstacle {
    pub(super) fn all(layout: &Layout, clock: &Now) -> Vec<Self> {
        let now = clock.now;
        let delay = layout.delay.filter(|delay| delay.lasts(now) && delay.since + ORDINARY_WAIT <= now);
        let droppable = layout.retired.iter().filter(|retired| layout.may_drop(retired) && retired.awaits_readers(now));
        let is_read =
            droppable.filter_map(|retired| retired.grace_until()).any(|end| end - READER_GRACE + ORDINARY_WAIT < now);
        let periods = layout.retired.iter().filter(|retired| retired.contents != Some(Contents::SetAside));
        let unarchived = periods.filter(|retired| retired.unarchived).count();
        let at_limit = match layout.retired.iter().filter(|retired| !retired.is_reserved()).count() {
            waiting if waiting > 0 && layout.periods.len() + 1 < layout.rule.max_periods => {
                Obstacle::FullOfRetired(waiting)
            }
            _ => Obstacle::PeriodLimit,
        };
        let all = [
            layout.mismatch.clone().map(Obstacle::NeedsRepair),
            clock.doubt.clone().map(Obstacle::DoubtfulClock),
            layout.paused.then_some(Obstacle::Paused),
            layout.is_unrolling().then_some(Obstacle::Unrolling),
            (!layout.has_room()).then_some(at_limit),
            (!layout.template.can_roll()).then_some(Obstacle::CannotRoll),
            layout.altering.as_ref().map(|_| Obstacle::Altering),
            (layout.base_gains(now) && !layout.is_unrolling()).then_some(Obstacle::StrayWrites),
            delay.map(|delay| delay.cause).or(is_read.then_some(DelayCause::Readers)).map(Obstacle::Delayed),
            layout.trimming.overflow.map(Obstacle::MaxSize),
            layout.needed_index().or_else(|| layout.unknown_index(now)).map(Obstacle::IndexRetention),
            (unarchived > 0).then_some(Obstacle::Archive(unarchived)),
            layout
                .live_views
                .iter()
                .find_map(|view| Some(Obstacle::View { name: view.name.clone(), cause: view.failure.clone()? })),
        ];
        all.into_iter().flatten().collect()
    }

    pub fn halts_expiry(&self) -> bool {
        matches!(self, Obstacle::NeedsRepair(_) | Obstacle::DoubtfulClock(_) | Obstacle::Paused)
    }

    /// Its `cause` label in the metrics.
    pub fn label(&self) -> &'static str {
        if let Obstacle::Delayed(cause) = self { cause.into() } else { self.into() }
    }
}
