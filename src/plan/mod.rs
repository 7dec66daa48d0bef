//! What to do: the decisions behind each request and each step of maintenance, as values. Pure.

mod change;
mod deadline;
pub mod event;
#[cfg(test)]
mod fuzz;
pub mod maintenance;
pub mod pipeline;
pub mod projection;
mod prune;
mod removal;
mod routing;
pub mod sources;
mod stamp;
mod unique;

pub use change::Change;
pub use deadline::{missed_deadline, with_deadline};
pub use prune::{Selector, equality};
pub use removal::{Removal, one_of};
pub use routing::{Bound, Home, Routing};
pub use stamp::Stamp;
pub use unique::{Claim, Wanted};
