//! What to do: the decisions behind each request and each step of maintenance, as values. Pure.

mod change;
mod context;
mod deadline;
pub mod event;
#[cfg(test)]
mod fuzz;
pub mod maintenance;
pub mod pipeline;
mod prune;
pub mod read;
mod removal;
mod routing;
pub mod schema;
mod stamp;
pub mod stream;
mod unique;

pub use change::Change;
pub use context::{Context, UnionFor};
pub use deadline::{missed_deadline, with_deadline};
pub use prune::{Selector, equality};
pub use removal::{Removal, one_of};
pub use routing::{Bound, Home, Routing};
pub use stamp::Stamp;
pub use unique::{Claim, Wanted};

/// A plan, or else what cannot be answered rightly and the way out.
pub type Planned<T> = Result<T, String>;
