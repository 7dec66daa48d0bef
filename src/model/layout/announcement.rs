//! What every proxy must know of a collection before a kind of write is first made, and what that waits for.

use serde::{Deserialize, Serialize};

use super::{GroupingPhase, Layout};
use crate::{model::Withdrawal, value::Millis};

/// How much of a proxy's earlier work a change waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// No earlier work: it is enough that new requests use the change.
    Seen,
    /// Writes in flight.
    Write,
    /// Reads, cursors and transactions as well.
    Read,
}

/// For each [`Level`], the latest version of a layout that is recorded as having settled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Settled([i64; 3]);

impl Settled {
    pub fn at(&self, level: Level) -> i64 {
        self.0[level as usize]
    }

    /// A version that has settled at one level has settled at those below.
    pub fn raise(&mut self, level: Level, version: i64) {
        self.0[..=level as usize].iter_mut().for_each(|settled| *settled = version.max(*settled));
    }

    pub(super) fn is_empty(&self) -> bool {
        *self == Settled::default()
    }
}

/// Requests take shortcuts for as long as a kind of write has never been made. The first such write therefore stores
/// an announcement in the layout, and waits until that has settled. Later ones find it there, and wait for nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Announcement {
    /// Documents may move from closed periods to the open one.
    Moves,
    /// Times may change in the periods of these names, so that their zones no longer bound them.
    UnboundTimes(Vec<String>),
    /// Fields may change in closed periods, so that these automatic key filters no longer hold.
    WithdrawFilters(Withdrawal),
    /// Writers must mark closed periods. A reader that wants to cache makes this one, and it is the cache that waits.
    Marks,
    /// Retryable inserts may be grouped, so a duplicate may have a receipt. The roller makes it, with their collection.
    Groups,
    /// No further retryable inserts are grouped.
    EndOfGroups,
    /// Documents may be deleted from the time `at` on. It is made only if the phase is still the one that it is `from`.
    Deletes { from: GroupingPhase, at: Millis },
    /// Expired documents get delete events, so none may stay beside a new document with its `_id`. A stream makes this one.
    Watch,
}

impl Announcement {
    /// The version since which `layout` has it. Zero where there is nothing to announce.
    pub fn since(&self, layout: &Layout) -> Option<i64> {
        match self {
            Announcement::Moves => layout.moves_since,
            Announcement::Marks => layout.marks_since,
            Announcement::Watch => layout.watch.as_ref().map(|watch| watch.since),
            Announcement::UnboundTimes(names) => {
                let mut periods = names.iter().filter_map(|name| layout.period(name));
                periods.try_fold(0, |latest, period| Some(period.unbounded_since?.max(latest)))
            }
            Announcement::WithdrawFilters(withdrawal) => withdrawal.since(layout),
            Announcement::Groups => match layout.grouping.phase {
                GroupingPhase::On { since, .. } => Some(since),
                _ => Some(0),
            },
            Announcement::EndOfGroups => match layout.grouping.phase {
                GroupingPhase::On { .. } => None,
                GroupingPhase::Ending { since } => Some(since),
                _ => Some(0),
            },
            Announcement::Deletes { .. } => match layout.grouping.phase {
                GroupingPhase::Off { since, .. } => Some(since),
                _ => None,
            },
        }
    }

    /// Puts it into `layout`, which has its new version already.
    pub fn make(&self, layout: &mut Layout) {
        let version = layout.version;
        match self {
            Announcement::Moves => layout.moves_since = Some(version),
            Announcement::Marks => return layout.marks_since = Some(version),
            Announcement::Watch => return layout.announce_watch(),
            Announcement::UnboundTimes(names) => {
                for name in names {
                    layout.edit(name, |period| period.unbounded_since = period.unbounded_since.or(Some(version)));
                }
            }
            Announcement::WithdrawFilters(withdrawal) => return withdrawal.make(layout),
            Announcement::EndOfGroups => return layout.grouping.phase = GroupingPhase::Ending { since: version },
            Announcement::Deletes { from, at } if *from == layout.grouping.phase => {
                return layout.grouping.allow_deletes(version, *at);
            }
            Announcement::Groups | Announcement::Deletes { .. } => return,
        }
        layout.invalidate_reads();
    }

    /// The work from before it that must have ended before the write is made.
    pub fn level(&self) -> Level {
        match self {
            Announcement::Moves | Announcement::Watch => Level::Write,
            // A transaction's writes take effect when it commits.
            Announcement::Marks => Level::Read,
            Announcement::UnboundTimes(_) | Announcement::WithdrawFilters(_) => Level::Seen,
            Announcement::Groups | Announcement::EndOfGroups | Announcement::Deletes { .. } => Level::Write,
        }
    }
}
