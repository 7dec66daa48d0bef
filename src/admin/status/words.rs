//! A collection's status in words, for the terminal and the page alike. Pure.

use super::{Collection, Notice, Size, Time, units};
use crate::value::Millis;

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

impl Collection<'_> {
    fn is_halted(&self) -> bool {
        self.obstacles.iter().any(|notice| notice.halts_drops)
    }

    /// When a drop that is due at `time` will happen.
    fn drop_in_words(&self, time: Time, now: Millis) -> String {
        match time.seconds_until(now) {
            _ if self.is_halted() => "held back".into(),
            1.. => format!("due {}", time.relative_to(now)),
            _ => time.relative_to(now),
        }
    }

    fn retired_drop_in_words(&self, waits_for_archive: bool) -> String {
        let words = match waits_for_archive {
            _ if self.is_halted() => "held back",
            true => "once archived",
            false => "once nothing uses it",
        };
        words.into()
    }

    /// When disk space is next freed.
    pub fn next_drop_in_words(&self, now: Millis) -> Option<String> {
        match &self.retired[..] {
            [] => self.next_drop.map(|time| self.drop_in_words(time, now)),
            all => Some(self.retired_drop_in_words(all.iter().all(|retired| retired.waits_for_archive))),
        }
    }

    /// What is worth knowing and needs no mending: where what is written makes the collection differ from its rule.
    pub fn remarks(&self, now: Millis) -> impl Iterator<Item = String> {
        let is_noticed = self.obstacles.iter().any(|notice| notice.cause == Notice::UNDATED);
        let undated = self.undated.filter(|undated| undated.count.documents > 0 && !is_noticed);
        let undated = undated.map(|undated| undated.in_words(&self.rule.time_field));
        let kept = |since: Time| {
            format!("The last {} fit `max_size`, and are kept.", units::duration(since.seconds_until(now).max(0)))
        };
        let chosen = |length| format!("New periods are {length} long, to suit the lifetimes that are written.");
        self.kept_since.map(kept).into_iter().chain(self.chosen_period.map(chosen)).chain(undated)
    }

    /// What an operator should know, the gravest first.
    pub fn notices(&self) -> impl Iterator<Item = Notice> {
        let conflicts = self.conflicts.iter().map(|text| Notice::new("conflict", text.clone()));
        self.obstacles.iter().cloned().chain(conflicts)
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
            let state = if retired.was_set_aside { "set aside" } else { "retired" };
            row(retired.name, state, retired.size, [None; 2], self.retired_drop_in_words(retired.waits_for_archive))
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
