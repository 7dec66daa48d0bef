//! The version of what the catalog stores.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A proxy refuses a catalog of a later format than it knows. So a format says what every proxy can be relied on to do.
///
/// A feature that needs every proxy's cooperation, or a new field in the layout, must be off unless
/// `layout.format >= Format::V2`, or whichever format is the first whose proxies all have the feature. For the
/// whole catalog, ask the same of `Snapshot::format`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Format(pub u32);

impl Format {
    /// Proxies of 0.1.0 may take part. They erase the fields of a layout that they do not know.
    pub const V1: Format = Format(1);
    /// Every proxy leaves applied rules in force, keeps fences up against late writes, halts on a doubtful clock, and
    /// checks the archive's store before a drop.
    pub const V2: Format = Format(2);
    pub const NEWEST: Format = Format::V2;
}

/// What is stored without a format was stored by 0.1.0.
impl Default for Format {
    fn default() -> Self {
        Format::V1
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "format {}", self.0)
    }
}
