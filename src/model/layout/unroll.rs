//! How far a collection is on its way back to a plain one.

use serde::{Deserialize, Serialize};

use crate::value::DocBuf;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub enum Unroll {
    NotBegun,
    /// The base gains the periods' documents, and nothing rolls or retires by itself.
    Running,
    /// As well as that, requests wait while a batch moves. The batch is recorded once it is known.
    Frozen(Option<UnrollBatch>),
    /// It is a plain collection again. Its entry stays in the catalog, so that versions never go back.
    Done,
}

/// The documents of `period` that match `filter`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UnrollBatch {
    pub period: String,
    pub filter: DocBuf,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    unrolling: bool,
    merging: Option<UnrollBatch>,
    unrolled: bool,
}

impl From<Stored> for Unroll {
    fn from(stored: Stored) -> Self {
        match stored {
            Stored { unrolled: true, .. } => Unroll::Done,
            Stored { merging: Some(batch), .. } => Unroll::Frozen((!batch.period.is_empty()).then_some(batch)),
            Stored { unrolling: true, .. } => Unroll::Running,
            _ => Unroll::NotBegun,
        }
    }
}

impl From<Unroll> for Stored {
    fn from(unroll: Unroll) -> Self {
        Stored {
            unrolling: matches!(unroll, Unroll::Running | Unroll::Frozen(_)),
            unrolled: unroll == Unroll::Done,
            merging: if let Unroll::Frozen(batch) = unroll { Some(batch.unwrap_or_default()) } else { None },
        }
    }
}
