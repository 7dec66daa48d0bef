//! Runs the plans of writes.
//!
//! A write is a series of steps, such as one backend `insert` or one statement. The [`Executor`] gives each step an
//! attempt under one pinned layout. If something is in its way, the attempt ends with a retry cause, which is waited
//! out with no pin held, and the step is attempted again.

mod apply;
mod atomic;
mod attempt;
mod bulk;
mod by_ids;
mod document;
mod executor;
mod filters;
mod find;
mod first_match;
mod group;
mod insert;
mod key_batch;
mod many;
mod marks;
mod matches;
mod moves;
mod own_transaction;
mod pages;
mod receipts;
mod removal;
mod repair;
mod retryable;
mod search;
mod snapshot;
mod statements;
mod stop;
mod unique;
mod wait;

pub(super) use self::wait::through_election;
use self::{
    apply::apply,
    attempt::{Attempt, WriteStep},
    stop::{Attempted, Failure, MOST_TRIES, Retry, Stop, in_doubt},
};
pub use self::{
    apply::{Outcome, relay_statement},
    executor::Executor,
    group::InsertGroups,
    insert::Inserts,
    retryable::check_retryable,
    statements::{run_statement, run_statements},
};
