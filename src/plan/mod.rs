//! What to do: the decisions behind each request and each step of maintenance, as values. Pure.

pub mod audit;
pub mod automatic_filters;
mod bulk_write;
pub mod cache;
mod change;
mod context;
pub mod delete_events;
pub mod each_period;
pub mod expansion;
#[cfg(test)]
mod fuzz;
pub mod group;
mod insert;
pub mod live_view;
pub mod maintenance;
pub mod moves;
mod narrow;
pub mod operator;
mod order;
pub mod pipeline;
mod prune;
pub mod query_settings;
pub mod read;
pub mod receipt;
mod removal;
pub mod retry_record;
mod routing;
pub mod rules;
pub mod schema;
mod search;
pub mod sizing;
mod stamp;
mod statement;
pub mod stream;
mod target;
mod unique;
mod update;

pub use bulk_write::batched_order;
pub use change::Change;
pub use context::{Context, UnionFor};
pub use insert::{InsertPlan, independent_prefix};
pub use prune::{Selector, equality};
pub use removal::{ERASURE_BATCH, ErasurePlan, Removal, one_of, owner_of};
pub use routing::{Bound, Routing, TargetPeriod};
pub use search::{MOST_KEYS, MOST_SEARCHED, SearchPlan};
pub use stamp::Stamp;
pub use statement::{
    Form, Sequence, Statement, missed_deadline, named_id, numbering, seeding, uses_operator, with_deadline,
};
pub use target::{Roll, Rolls, WriteContext};
pub use unique::{Claim, Conflict, Conflicts, Probes, probes_after, probes_for, probes_in};
pub use update::{
    DocumentPlan, KeyChanges, Method, OnMiss, Prediction, Relocation, UpdatePlan, UpsertPlan, Writes, many,
};
pub use update::{Entry, Group, Part, PartResult, PartStop, Route, Rows, Sequencing};

/// A plan, or else what cannot be answered rightly and the way out.
pub type Planned<T> = Result<T, String>;
