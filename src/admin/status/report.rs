//! A collection's status in words, for the terminal and the page alike. Pure.

use super::{Collection, Size, Time, units};
use crate::{plan::maintenance::Obstacle, value::Millis};

/// The headings of [`Collection::rows`], and whether each column holds amounts.
pub const COLUMNS: [(&str, bool); 8] = [
    ("period", false),
    ("state", false),
    ("documents", true),
    ("data", true),
    ("on disk", true),
    ("from (UTC)", false),
    ("to (UTC)", false),
    ("drop", false),
];

/// A drop takes a moment, and a dead proxy's lease can hold it up. A longer delay than this gets a notice.
const TOLERATED_DELAY_SECONDS: i64 = 60;

impl Collection<'_> {
    fn is_halted(&self) -> bool {
        self.obstacles.iter().any(Obstacle::halts_expiry)
    }

    /// When a drop that is due at `time` will happen.
    pub fn drop_in_words(&self, time: Time, now: Millis) -> String {
        match time.0 <= now {
            _ if self.is_halted() => "held back".into(),
            true => format!("due {}", time.relative_to(now)),
            false => time.relative_to(now),
        }
    }

    /// How the collection is kept, where what is written has made that differ from its rule.
    pub fn adjustments(&self, now: Millis) -> impl Iterator<Item = String> {
        let kept = |since: Time| {
            format!("The last {} fit `max_size`, and are kept.", units::duration(since.seconds_until(now).max(0)))
        };
        let chosen = |length| format!("New periods are {length} long, to suit the lifetimes that are written.");
        self.kept_since.map(kept).into_iter().chain(self.chosen_period.map(chosen))
    }

    /// What an operator should know, the gravest first.
    pub fn notices(&self) -> Vec<String> {
        let is_late = self.overdue_seconds > TOLERATED_DELAY_SECONDS && !self.is_halted();
        let overdue = is_late.then(|| {
            format!("A drop is {} overdue. See that a proxy runs, and its log.", units::duration(self.overdue_seconds))
        });
        self.obstacles.iter().map(Obstacle::to_string).chain(overdue).chain(self.conflicts.clone()).collect()
    }

    /// A row for each retired collection and period, oldest first.
    pub fn rows(&self, now: Millis) -> Vec<[String; COLUMNS.len()]> {
        let row = |name: &str, state: &str, size: Option<Size>, times: [Option<Time>; 2], drop: String| {
            let amounts = |size: Size| {
                [units::count(size.documents), units::bytes(size.data_bytes), units::bytes(size.disk_bytes)]
            };
            let [documents, data, disk] = size.map_or_else(|| ["?"; 3].map(String::from), amounts);
            let [from, to] = times.map(|time| time.map(|time| time.to_string()).unwrap_or_default());
            [name.to_owned(), state.to_owned(), documents, data, disk, from, to, drop]
        };
        let retired = self.retired.iter().map(|retired| {
            let drop = match (self.is_halted(), retired.waits_for_archive) {
                (true, _) => "held back",
                (_, true) => "once archived",
                _ => "once nothing uses it",
            };
            let state = if retired.was_set_aside { "set aside" } else { "retired" };
            row(retired.name, state, retired.size, [None; 2], drop.into())
        });
        let periods = self.periods.iter().map(|period| {
            let drop = match period.drop_at {
                Some(time) => self.drop_in_words(time, now),
                None if period.has_survivors => "kept for survivors".into(),
                None => String::new(),
            };
            let times = [period.start.or(period.earliest), period.end.or(period.latest)];
            row(period.name, period.state.into(), period.size, times, drop)
        });
        retired.chain(periods).collect()
    }
}
