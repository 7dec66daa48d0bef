//! What a client saw. Times are milliseconds on this machine's clock, which the servers share.

/// Counters exist from the start and are kept alive.
pub const COUNTERS: i64 = 12;
/// How long a claim lives after the time that names it.
pub const RETENTION: i64 = 3_000;

#[derive(Clone, Debug)]
pub struct Event {
    pub began: i64,
    pub ended: i64,
    pub outcome: Outcome,
}

#[derive(Clone, Debug)]
pub enum Outcome {
    /// `value` is none if the counter was not found.
    Incremented {
        counter: i64,
        value: Option<i64>,
    },
    /// `values` has an element for each document found.
    ReadCounter {
        counter: i64,
        values: Vec<i64>,
    },
    /// An attempt to be the one who stores the key `slot`.
    Claimed {
        slot: i64,
        token: i64,
        won: bool,
    },
    ReadClaim {
        slot: i64,
        tokens: Vec<i64>,
    },
    /// One write has put a new mark on `targets` counters, and a read that followed found so many `copies` of it on each.
    Marked {
        targets: i64,
        /// The matches that the write reported. None if its client could not learn what became of it.
        matched: Option<i64>,
        copies: Vec<usize>,
    },
    /// A process was down or paused, or the primary stepped down.
    Fault,
    /// An error that a plain collection would not give and a driver would not retry.
    Failed(String),
}
