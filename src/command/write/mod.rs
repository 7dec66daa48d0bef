//! Writes. Each statement is attempted under one pinned layout; whatever is in its way is a
//! [`Stall`], which is cleared with no pin held, and then it is attempted again.

mod batch;
mod bulk;
mod foresight;
mod insert;
mod insertion;
mod located;
mod many;
mod moves;
mod probe;
mod recall;
mod remove;
mod repair;
mod scout;
mod single;
mod statement;
mod tour;
mod upsert;
mod work;
mod writer;

pub use self::{
    batch::{find_and_modify, modify},
    bulk::bulk,
    insert::insert,
};
use crate::{model::Slot, upstream::Fault, value::DocBuf, wire::Refusal};

/// The server's `maxWriteBatchSize`.
const MAX_BATCH: usize = 100_000;

/// How often a write is tried whose key is held by documents that others remove before it can.
const MOST_TRIES: usize = 16;

/// Why an attempt did not end with an outcome.
enum Stop {
    /// The whole command fails.
    Fault(Fault),
    /// This statement fails, with this write error.
    Failed(DocBuf),
    Stall(Stall),
}

enum Stall {
    /// What the attempt had found is out of date.
    Again,
    /// Another transaction has the document.
    Contended,
    /// The layout of this version forbids the write, or the period of this name has a fence.
    Blocked {
        version: i64,
        fenced: Option<String>,
    },
    Roll(Slot),
    /// Times must be allowed to change in this period.
    Loosen(String),
    /// A time set in place must not fall under this period's floor.
    RemoveFloor(String),
    /// An expired holder of a key must go, and may not be destroyed yet.
    OpenAside,
    AllowMoves,
    HoldMoves,
}

type Attempt<T> = Result<T, Stop>;

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        Stop::Fault(fault)
    }
}

impl From<std::io::Error> for Stop {
    fn from(error: std::io::Error) -> Self {
        Stop::Fault(error.into())
    }
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Stop::Fault(refusal.into())
    }
}

impl From<Stall> for Stop {
    fn from(stall: Stall) -> Self {
        Stop::Stall(stall)
    }
}
