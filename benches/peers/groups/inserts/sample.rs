//! One wait of a client.

use std::time::Duration;

use bson::DateTime;

pub struct Sample {
    pub sent: DateTime,
    pub took: Duration,
    pub documents: usize,
}
