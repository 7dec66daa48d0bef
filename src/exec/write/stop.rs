//! Why an attempt at a write ends without a result.

use std::convert::Infallible;

use crate::{
    exec::unsupported,
    model::{Announcement, Slot},
    upstream::Fault,
    value::DocBuf,
    wire::{Code, Refusal},
};

/// How often a write is tried whose key is held by documents that others remove before it can.
pub const MOST_TRIES: usize = 16;

pub enum Stop<R = Retry> {
    /// The whole command fails.
    Fault(Fault),
    /// This statement fails, with this write error.
    Failed(DocBuf),
    Retry(R),
}

/// How a step fails once it is retried no more.
pub type Failure = Stop<Infallible>;

pub type Attempted<T> = Result<T, Stop>;

/// The cause of a retry, which says what to wait for or to change in the catalog first.
pub enum Retry {
    /// What the attempt had found is out of date.
    Again,
    /// Another transaction has the document, or the write missed its deadline.
    Backoff,
    /// The layout of this version forbids the write, or the period of this name has a fence.
    Blocked { version: i64, fenced: Option<String> },
    /// The period of this slot must be opened.
    Roll(Slot),
    /// Every proxy must know this before the write is made.
    Announce(Announcement),
    /// This period hides times that the rule would keep, and so might hide the one to be written.
    UnhideTimes(String),
    /// An expired holder of a key must go, and may not be destroyed yet.
    OpenAside,
    /// No document may move while an `updateMany` runs.
    HoldMoves,
}

impl<R, E: Into<Fault>> From<E> for Stop<R> {
    fn from(error: E) -> Self {
        Stop::Fault(error.into())
    }
}

impl Stop {
    pub const AGAIN: Self = Stop::Retry(Retry::Again);

    /// Whether the socket has failed, so that nothing more can be sent.
    pub fn is_io(&self) -> bool {
        matches!(self, Stop::Fault(Fault::Io(_)))
    }

    pub fn unsupported(cause: impl std::fmt::Display) -> Self {
        Stop::Failed(unsupported(cause).0)
    }

    /// The failure of a read made for a statement is that statement's, as it would be without the read, unless it
    /// concerns the whole command.
    pub fn of_read(fault: Fault) -> Self {
        let is_general = |refusal: &Refusal| {
            let error = refusal.0.as_doc();
            let codes = [Code::Unauthorized, Code::MaxTimeMSExpired];
            refusal.is_retryable() || error.has("errorLabels") || codes.iter().any(|code| code.is_in(error))
        };
        match fault {
            Fault::Refused(refusal) if !is_general(&refusal) => Stop::Failed(refusal.0),
            fault => fault.into(),
        }
    }
}

/// The error for a write that a pause of the proxy has left in doubt. No driver retries it.
pub fn in_doubt() -> Refusal {
    Code::InternalError.refuse(
        "mongoroll was paused for longer than its lease during this write, which may or may \
         not have taken effect; read the documents to see",
    )
}
