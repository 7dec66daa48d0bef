//! How a document states its time.

use bson::oid::ObjectId;
use serde::{Deserialize, Serialize};

use super::{Date, Tag, Value, ValueBuf};

/// Milliseconds since the Unix epoch, or between two instants.
pub type Millis = i64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeFormat {
    Date,
    ObjectId,
    EpochS,
}

impl TimeFormat {
    /// The time that `value` states, if it is readable. A greater value never has an earlier time.
    pub fn read(self, value: Value) -> Option<Millis> {
        match self {
            Self::Date => (value.tag == Tag::DateTime).then(|| i64::from_le_bytes(value.fixed())),
            Self::ObjectId => (value.tag == Tag::ObjectId).then(|| i64::from(u32::from_be_bytes(value.fixed())) * 1000),
            Self::EpochS => value.as_f64().filter(|s| !s.is_nan()).map(|s| (s * 1000.0).ceil() as Millis),
        }
    }

    /// The greatest value whose time is at or before `edge`, if there is one.
    pub fn last_value_at(self, edge: Millis) -> Option<ValueBuf> {
        Some(match self {
            Self::Date => ValueBuf::new(Date(edge)),
            Self::ObjectId => {
                let seconds = u32::try_from(edge.div_euclid(1000).min(u32::MAX.into())).ok()?;
                ValueBuf::new(ObjectId::from_parts(seconds, [0xff; 5], [0xff; 3]))
            }
            Self::EpochS => ValueBuf::new(edge as f64 / 1000.0),
        })
    }
}
