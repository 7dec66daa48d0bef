//! How far away a server is, which decides how much work is worth doing to save a round trip.

use std::time::Duration;

/// The time of one round trip.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Distance(pub Duration);

impl Distance {
    /// Whether a round trip takes as long as opening some tens of periods.
    pub fn is_far(self) -> bool {
        self.0 >= Duration::from_micros(800)
    }
}
