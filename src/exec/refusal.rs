//! The errors with which the proxy itself ends a request.

use crate::{
    upstream::Fault,
    wire::{Code, Refusal},
};

pub type Result<T, E = Fault> = std::result::Result<T, E>;

pub const UNSUPPORTED: &str = "mongoroll cannot run this on a rolling collection: ";

/// The refusal for what cannot be answered rightly.
pub fn unsupported(what: impl std::fmt::Display) -> Refusal {
    metrics::counter!("mongoroll_refusals_total").increment(1);
    Code::CommandNotSupported.refuse(format!("{UNSUPPORTED}{what}"))
}

/// The refusal for a failure of the proxy's own connection to the database, which a retry may outlast.
pub fn unavailable(error: anyhow::Error) -> Refusal {
    tracing::debug!("a request needed the catalog: {error:#}");
    Code::HostUnreachable.refuse("mongoroll cannot reach its catalog in the database; its log has the cause")
}
