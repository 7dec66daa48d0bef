//! How a document states its time.

use bson::oid::ObjectId;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Date, Tag, Value, ValueBuf, iso8601};

/// Milliseconds since the Unix epoch, or between two instants.
pub type Millis = i64;

pub const DAY: Millis = 86_400_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeFormat {
    Date,
    ObjectId,
    EpochS,
    EpochMs,
    Iso8601,
}

impl TimeFormat {
    /// A smaller count of milliseconds is more likely one of seconds, and so is unreadable.
    pub const LEAST_EPOCH_MS: f64 = 1e11;

    /// The time that `value` states, if it is readable: the latest that it can mean.
    pub fn read(self, value: Value) -> Option<Millis> {
        match self {
            Self::Date => (value.tag == Tag::DateTime).then(|| i64::from_le_bytes(value.fixed())),
            Self::ObjectId => (value.tag == Tag::ObjectId).then(|| i64::from(u32::from_be_bytes(value.fixed())) * 1000),
            Self::EpochS => value.as_f64().filter(|s| !s.is_nan()).map(|s| (s * 1000.0).ceil() as Millis),
            Self::EpochMs => value.as_f64().filter(|ms| *ms >= Self::LEAST_EPOCH_MS).map(|ms| ms.ceil() as Millis),
            Self::Iso8601 => iso8601::parse(value).map(|time| time.latest),
        }
    }

    /// The time that decides which period `value` belongs in. A string's offset is ignored here.
    pub fn place(self, value: Value) -> Option<Millis> {
        if self == Self::Iso8601 { iso8601::parse(value).map(|time| time.written) } else { self.read(value) }
    }

    /// The instant that a person would read in `value`: a string without an offset counts as UTC.
    pub fn meant(self, value: Value) -> Option<Millis> {
        if self == Self::Iso8601 { iso8601::parse(value).map(|time| time.likeliest) } else { self.read(value) }
    }

    /// How much earlier, and how much later, [`Self::read`] can be than [`Self::place`].
    pub fn slack(self) -> (Millis, Millis) {
        if self == Self::Iso8601 { (iso8601::MOST_OFFSET, iso8601::DATE_SLACK) } else { (0, 0) }
    }

    /// Whether a range of values is a range of times: they sort by time, with no unreadable ones among them.
    pub fn is_ordered(self) -> bool {
        self != Self::Iso8601
    }

    /// An upper bound on the values whose time is at or before `edge`, if this format has one.
    pub fn last_value_at(self, edge: Millis) -> Option<ValueBuf> {
        Some(match self {
            Self::Date => ValueBuf::new(Date(edge)),
            Self::ObjectId => {
                let seconds = u32::try_from(edge.div_euclid(1000).min(u32::MAX.into())).ok()?;
                ValueBuf::new(ObjectId::from_parts(seconds, [0xff; 5], [0xff; 3]))
            }
            Self::EpochS => ValueBuf::new(edge as f64 / 1000.0),
            Self::EpochMs => ValueBuf::new(edge),
            Self::Iso8601 => {
                let next_day = Timestamp::from_millisecond(edge.saturating_add(iso8601::MOST_OFFSET + DAY));
                ValueBuf::new(next_day.unwrap_or(Timestamp::MAX).strftime("%Y-%m-%d").to_string())
            }
        })
    }

    /// `time` as a document of this format states it. An ObjectId is more than a time.
    pub fn write(self, time: Millis) -> Option<ValueBuf> {
        Some(match self {
            Self::ObjectId => return None,
            Self::Date => ValueBuf::new(Date(time)),
            Self::EpochS => ValueBuf::new((time + 999).div_euclid(1000)),
            Self::EpochMs => ValueBuf::new(time),
            Self::Iso8601 => ValueBuf::new(format!("{:.3}", Timestamp::from_millisecond(time).ok()?)),
        })
    }
}

/// The time of one request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Moment {
    /// What the upstream's clock shows, right or wrong. It decides which documents a client sees.
    pub shown: Millis,
    /// While that clock is in doubt, the time that it should show.
    pub instead: Option<Millis>,
}

/// An instant as people read it.
pub fn instant(time: Millis) -> String {
    Timestamp::from_millisecond(time).map_or_else(|_| format!("{time} ms"), |time| format!("{time:.0}"))
}
