//! Times and amounts, as people read them. Pure.

use std::fmt;

use jiff::Timestamp;
use serde::{Serialize, Serializer};

use crate::value::{Millis, instant};

/// An instant. It shows in UTC, and is serialized as RFC 3339.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub Millis);

impl Time {
    /// A document's time can lie outside the calendar, and then shows as a number.
    pub fn format(self, pattern: &str) -> String {
        Timestamp::from_millisecond(self.0)
            .map_or_else(|_| format!("{} ms", self.0), |time| time.strftime(pattern).to_string())
    }

    pub fn seconds_until(self, now: Millis) -> i64 {
        now.saturating_sub(self.0) / 1000
    }

    pub fn relative_to(self, now: Millis) -> String {
        match self.seconds_until(now) {
            0 => "now".into(),
            seconds @ 1.. => format!("{} ago", duration(seconds)),
            seconds => format!("in {}", duration(-seconds)),
        }
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.format("%F %T"))
    }
}

impl Serialize for Time {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&instant(self.0))
    }
}

/// To two units, such as `3d 4h`.
pub fn duration(seconds: i64) -> String {
    let parts = [(seconds / 86_400, "d"), (seconds / 3600 % 24, "h"), (seconds / 60 % 60, "min"), (seconds % 60, "s")];
    let leading = parts.iter().skip_while(|(count, _)| *count == 0).take(2).filter(|(count, _)| *count > 0);
    let words: Vec<_> = leading.map(|(count, unit)| format!("{count}{unit}")).collect();
    if words.is_empty() { "0s".into() } else { words.join(" ") }
}

pub fn bytes(bytes: i64) -> String {
    indicatif::DecimalBytes(bytes.unsigned_abs()).to_string()
}

pub fn count(count: i64) -> String {
    indicatif::HumanCount(count.unsigned_abs()).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_keep_their_two_largest_units() {
        assert_eq!([0, 59, 3601, 90_061].map(duration), ["0s", "59s", "1h", "1d 1h"]);
        assert_eq!([Time(0), Time(125_000)].map(|time| time.relative_to(5000)), ["5s ago", "in 2min"]);
    }

    #[test]
    fn time_outside_the_calendar_shows_as_a_number() {
        assert_eq!(Time(Millis::MIN).to_string(), "-9223372036854775808 ms");
        assert!(Time(Millis::MIN).relative_to(1).ends_with("ago"));
    }
}
