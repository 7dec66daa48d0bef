//! Times written as ISO 8601 strings.
//!
//! One without an offset could be local to any place, so it counts as the latest instant that it
//! can mean, and nothing expires early.

use jiff::{civil::DateTime, tz::Offset};

use super::{DAY, Millis, Tag, Value};

const HOUR: Millis = DAY / 24;
/// No offset that is read reaches this.
pub const MOST_OFFSET: Millis = 15 * HOUR;
/// A local time is latest at UTC-12, and a bare date lasts until its day has ended there.
pub const LOCAL_SLACK: Millis = 12 * HOUR;
pub const DATE_SLACK: Millis = DAY + LOCAL_SLACK;
pub const DATE_LENGTH: usize = 10;

/// A regular expression for the strings that [`parse`] reads. It also matches days that do not exist.
pub const GRAMMAR: &str = concat!(
    r"^[1-8][0-9]{3}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])",
    r"([T ]([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9](\.[0-9]{1,9})?)?(Z|[+-](0[0-9]|1[0-4])(:?[0-5][0-9])?)?)?\z",
);
/// Matches those strings of [`GRAMMAR`] that have an offset.
pub const HAS_OFFSET: &str = "^.{16,}[Z+-]";

pub struct Time {
    /// The date and time of day, as if they were UTC.
    pub written: Millis,
    /// The instant, with a local time taken for UTC.
    pub likeliest: Millis,
    pub latest: Millis,
}

/// Takes `lead` and then `length` digits off `text`, if it starts so.
fn number(text: &mut &[u8], lead: &[u8], length: usize) -> Option<i16> {
    let (digits, rest) = text.strip_prefix(lead)?.split_at_checked(length)?;
    digits.iter().all(u8::is_ascii_digit).then(|| {
        *text = rest;
        digits.iter().fold(0, |number, digit| number * 10 + i16::from(digit - b'0'))
    })
}

pub fn parse(value: Value) -> Option<Time> {
    let text = &mut (value.tag == Tag::String).then(|| value.text())?;
    let year = number(text, b"", 4).filter(|year| (1000..9000).contains(year))?;
    let (month, day) = (number(text, b"-", 2)?, number(text, b"-", 2)?);
    let (mut clock, mut millis, mut slack, mut ahead) = ([0; 3], 0, DATE_SLACK, 0);
    if !text.is_empty() {
        clock[0] = number(text, b"T", 2).or_else(|| number(text, b" ", 2))?;
        clock[1] = number(text, b":", 2)?;
        if let Some(second) = number(text, b":", 2) {
            clock[2] = second;
            millis = fraction(text)?;
        }
        (slack, ahead) = if text.is_empty() { (LOCAL_SLACK, 0) } else { (0, offset(text)?) };
    }
    let [hour, minute, second] = clock.map(|part| part as i8);
    let time = DateTime::new(year, month as i8, day as i8, hour, minute, second, 0).ok()?;
    let written = Offset::UTC.to_timestamp(time).ok()?.as_millisecond() + millis;
    Some(Time { written, likeliest: written - ahead, latest: written - ahead + slack })
}

fn fraction(text: &mut &[u8]) -> Option<Millis> {
    let Some(rest) = text.strip_prefix(b".") else { return Some(0) };
    let digits;
    (digits, *text) = rest.split_at(rest.iter().take_while(|byte| byte.is_ascii_digit()).count());
    let millis = digits.iter().zip([100, 10, 1]).map(|(digit, weight)| Millis::from(digit - b'0') * weight);
    (1..=9).contains(&digits.len()).then(|| millis.sum())
}

fn offset(text: &mut &[u8]) -> Option<Millis> {
    if *text == b"Z" {
        return Some(0);
    }
    let sign = if text.starts_with(b"-") { -1 } else { 1 };
    let hours = number(text, b"+", 2).or_else(|| number(text, b"-", 2))?;
    let minutes = number(text, b":", 2).or_else(|| number(text, b"", 2)).unwrap_or(0);
    (text.is_empty() && hours < 15 && minutes < 60).then(|| sign * Millis::from(hours * 60 + minutes) * 60_000)
}
