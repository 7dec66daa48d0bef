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
        "Indexes or options are being changed. Until that ends, the original collection is neither closed nor emptied."
    )]
    Altering,
    #[error(transparent)]
    Delayed(DelayCause),
    #[error(transparent)]
    MaxSize(Overflow),
    #[error("Retired periods that wait for the archive: {0}.")]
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
        let all = [
            layout.mismatch.clone().map(Obstacle::NeedsRepair),
            clock.doubt.clone().map(Obstacle::DoubtfulClock),
            layout.paused.then_some(Obstacle::Paused),
            layout.is_unrolling().then_some(Obstacle::Unrolling),
            (!layout.has_room()).then_some(Obstacle::PeriodLimit),
            layout.altering.as_ref().map(|_| Obstacle::Altering),
            delay.map(|delay| delay.cause).or(is_read.then_some(DelayCause::Readers)).map(Obstacle::Delayed),
            layout.trimming.overflow.map(Obstacle::MaxSize),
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
