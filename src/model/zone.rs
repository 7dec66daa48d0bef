//! What is known of a closed period.

use serde::{Deserialize, Serialize};

use super::KeyFilter;
use crate::value::{Millis, ValueBuf};

/// Bounds on a closed period's documents. They stay true because a closed period gains nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Zone {
    /// The bounds of all readable times; none if no document has one.
    pub times: Option<Times>,
    /// Whether a document may have no readable time, or a retention of its own.
    pub undated: bool,
    /// The time field, `_id`, and the first field of each unique index.
    pub ranges: Vec<Range>,
    pub filters: Vec<KeyFilter>,
    /// How many documents it had, by the server's estimate.
    pub documents: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Times {
    pub earliest: Millis,
    pub latest: Millis,
}

/// The least and greatest sort key of one field, in BSON order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Range {
    pub path: String,
    pub min: ValueBuf,
    pub max: ValueBuf,
}

impl Zone {
    pub fn is_empty(&self) -> bool {
        self.times.is_none() && !self.undated
    }

    pub fn range(&self, path: &[u8]) -> Option<&Range> {
        self.ranges.iter().find(|range| range.path.as_bytes() == path)
    }
}
