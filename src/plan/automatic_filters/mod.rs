//! Automatic key filters: where one would pay, and which ones a write must withdraw.

mod demand;
#[cfg(test)]
mod tests;
mod withdrawal;

pub use self::{
    demand::{Demand, Wanted, scan_for_keys},
    withdrawal::withdrawal_for,
};
