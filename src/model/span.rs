//! Lengths of time as people write them, and the UTC grid that they cut.

use std::{fmt, str::FromStr};

use jiff::{Timestamp, ToSpan, civil::Date, tz::Offset};
use serde::{Deserialize, Serialize};

use super::Slot;
use crate::value::Millis;

const DAY: i64 = 86_400;
const WEEK: i64 = 7 * DAY;
/// Keeps every sum of a span and a real time inside the calendar.
const MAX_YEARS: i64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Span {
    Seconds(i64),
    /// Calendar months.
    Months(i64),
}

/// Each unit's spellings, the usual one first, from the longest unit to the shortest.
const UNITS: [(&[&str], Span); 7] = [
    (&["y", "yr", "yrs", "year", "years"], Span::Months(12)),
    (&["mo", "month", "months"], Span::Months(1)),
    (&["w", "wk", "week", "weeks"], Span::Seconds(WEEK)),
    (&["d", "day", "days"], Span::Seconds(DAY)),
    (&["h", "hr", "hrs", "hour", "hours"], Span::Seconds(3600)),
    (&["min", "mins", "minute", "minutes"], Span::Seconds(60)),
    (&["s", "sec", "secs", "second", "seconds"], Span::Seconds(1)),
];

impl Span {
    /// The length, with a month taken as 31 days.
    pub fn longest(self) -> Millis {
        match self {
            Span::Seconds(seconds) => seconds * 1000,
            Span::Months(months) => (months / 12 * 366 + months % 12 * 31) * DAY * 1000,
        }
    }

    /// The length, with a month taken as 28 days.
    pub fn shortest(self) -> Millis {
        match self {
            Span::Seconds(seconds) => seconds * 1000,
            Span::Months(months) => (months / 12 * 365 + months % 12 * 28) * DAY * 1000,
        }
    }

    /// The latest time that is at least this long before `now`. It never goes back as `now` advances.
    pub fn before(self, now: Millis) -> Millis {
        let Span::Months(months) = self else { return now.saturating_sub(self.longest()) };
        let calendar = || {
            let now = Offset::UTC.to_datetime(Timestamp::from_millisecond(now).ok()?);
            let then = now.checked_sub(months.months()).ok()?;
            // The 31st has no twin in a shorter month: all of that month has passed by then.
            let then = if then.day() < now.day() { then.end_of_day() } else { then };
            Some(Offset::UTC.to_timestamp(then).ok()?.as_millisecond())
        };
        calendar().unwrap_or(Millis::MIN)
    }

    /// The first instant that `time` is at least this long before.
    pub fn after(self, time: Millis) -> Option<Millis> {
        let Span::Months(months) = self else { return time.checked_add(self.longest()) };
        let then =
            Offset::UTC.to_datetime(Timestamp::from_millisecond(time).ok()?).checked_add(months.months()).ok()?;
        let then = Offset::UTC.to_timestamp(then).ok()?.as_millisecond();
        // A shorter month has no 31st, so that day expires when the month after it begins.
        if self.before(then) >= time { Some(then) } else { Span::Months(1).slot(then).map(|month| month.end) }
    }

    /// The cell of this span's grid that holds `time`; none outside the years 1 to 9998.
    /// Weeks start on Monday.
    pub fn slot(self, time: Millis) -> Option<Slot> {
        let date = Offset::UTC.to_datetime(Timestamp::from_millisecond(time).ok()?);
        if !(1..9999).contains(&date.year()) {
            return None;
        }
        match self {
            Span::Seconds(seconds) => {
                let origin = if seconds % WEEK == 0 { 4 * DAY * 1000 } else { 0 };
                let start = time - (time - origin).checked_rem_euclid(seconds * 1000)?;
                Some(Slot { start, end: start + seconds * 1000, part: 0 })
            }
            Span::Months(months) => {
                let month = i64::from(date.year()) * 12 + i64::from(date.month()) - 1;
                let first = month - month.checked_rem(months)?;
                let start = |month: i64| {
                    let date = Date::new((month / 12) as i16, (month % 12 + 1) as i8, 1).ok()?;
                    Some(Offset::UTC.to_timestamp(date.into()).ok()?.as_millisecond())
                };
                Some(Slot { start: start(first)?, end: start(first + months)?, part: 0 })
            }
        }
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_lowercase();
        let (number, unit) = lower.split_at(lower.find(|c: char| !c.is_ascii_digit()).unwrap_or(lower.len()));
        let unit = unit.trim();
        if unit == "m" {
            return Err(format!(
                "\"{text}\" is ambiguous: write \"{number}min\" for minutes or \"{number}mo\" for months"
            ));
        }
        let known = UNITS.iter().find(|(names, _)| names.contains(&unit));
        let (Some((_, unit)), false) = (known, number.is_empty()) else {
            return Err(format!(
                "\"{text}\" is not a length of time: write a whole number and a unit, as in 90s, 15min, 6h, 30d, \
                 2w, 6mo or 1y"
            ));
        };
        let times = |size: &i64, most| number.parse::<i64>().ok()?.checked_mul(*size).filter(|total| *total <= most);
        let span = match unit {
            Span::Seconds(size) => times(size, MAX_YEARS * 366 * DAY).map(Span::Seconds),
            Span::Months(size) => times(size, MAX_YEARS * 12).map(Span::Months),
        };
        span.ok_or_else(|| format!("\"{text}\" is longer than {MAX_YEARS} years"))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let whole = UNITS.iter().find_map(|(names, unit)| match (*self, *unit) {
            (Span::Seconds(total), Span::Seconds(size)) | (Span::Months(total), Span::Months(size)) => {
                (total > 0 && total % size == 0).then(|| (total / size, names[0]))
            }
            _ => None,
        });
        let (count, unit) = whole.unwrap_or((0, "s"));
        write!(f, "{count}{unit}")
    }
}

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        span.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(text: &str) -> Millis {
        text.parse::<Timestamp>().unwrap().as_millisecond()
    }

    fn span(text: &str) -> Span {
        text.parse().unwrap()
    }

    #[test]
    fn time_expires_at_the_first_instant_whose_edge_reaches_it() {
        let month = Span::Months(1);
        for time in (0..400).map(|day| day * 86_400_000 + 3_600_000) {
            let expiry = month.after(time).unwrap();
            assert!(month.before(expiry - 1) < time && time <= month.before(expiry), "{time}");
        }
    }

    #[test]
    fn spans_read_as_people_write_them() {
        for text in ["30d", "30D", "30 days", " 720 Hours "] {
            assert_eq!(span(text).to_string(), "30d");
        }
        for (text, cause) in [("5m", "ambiguous"), ("30", "a unit"), ("1.5h", "whole"), ("99999y", "longer")] {
            assert!(text.parse::<Span>().unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn slots_follow_the_calendar() {
        let time = at("2027-02-17T10:30:00Z");
        for (length, start, end) in [
            ("6h", "2027-02-17T06:00:00Z", "2027-02-17T12:00:00Z"),
            ("1w", "2027-02-15T00:00:00Z", "2027-02-22T00:00:00Z"),
            ("3mo", "2027-01-01T00:00:00Z", "2027-04-01T00:00:00Z"),
        ] {
            assert_eq!(span(length).slot(time), Some(Slot { start: at(start), end: at(end), part: 0 }));
        }
        assert_eq!(span("1d").slot(Millis::MAX), None);
    }

    #[test]
    fn edge_of_months_never_goes_back() {
        let hours = (0..24 * 400).map(|hour| span("1mo").before(at("2027-01-01T00:00:00Z") + hour * 3_600_000));
        assert!(hours.is_sorted());
        assert_eq!(span("1mo").before(at("2027-03-15T08:00:00Z")), at("2027-02-15T08:00:00Z"));
    }
}
