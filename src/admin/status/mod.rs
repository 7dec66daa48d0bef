//! The state of the rolling collections, as `mongoroll status`, the page, the gauges and the log all show it.

mod collection;
mod expiry;
mod notices;
mod overview;
mod sample;
mod sizes;
mod undated;
pub mod units;
mod waiting;
mod words;

pub use self::{
    collection::{Collection, Period},
    notices::Notice,
    overview::{Overview, Proxy, loaded_rules},
    sizes::{Pace, Sizes},
    undated::Undated,
    units::Time,
    waiting::{Expiring, Waiting},
    words::COLUMNS,
};
pub use crate::model::Size;
