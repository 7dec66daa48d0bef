//! The errors with which the proxy itself ends a request.

use std::time::{Duration, Instant};

use mongodb::error::ErrorKind;
use parking_lot::Mutex;
use tokio::time::error::Elapsed;

use crate::{
    upstream::{Fault, refusal_of},
    wire::{Code, Refusal},
};

pub type Result<T, E = Fault> = std::result::Result<T, E>;

pub const UNSUPPORTED: &str = "mongoroll cannot run this on a rolling collection: ";

/// The refusal for what cannot be answered rightly.
pub fn unsupported(what: impl std::fmt::Display) -> Refusal {
    metrics::counter!("mongoroll_refusals_total").increment(1);
    Code::CommandNotSupported.refuse(format!("{UNSUPPORTED}{what}"))
}

/// The refusal for a failure of work that a request needs under the proxy's own user, which a retry may outlast.
///
/// Only the log gets the cause, which can name periods and the catalog.
pub fn unavailable(error: anyhow::Error) -> Refusal {
    log_now_and_then(&error);
    let driver = error.downcast_ref().or(error.downcast_ref::<mongodb::error::Error>().map(|error| &*error.kind));
    let refused_with = match driver {
        Some(ErrorKind::Command(refusal)) => Some(refusal.code.into()),
        _ => refusal_of(&error).and_then(|refusal| refusal.int("code")),
    };
    Code::HostUnreachable.refuse(match refused_with {
        Some(code) if code == Code::Unauthorized as i64 => {
            "mongoroll's own user lacks a right that this request needs; `mongoroll check` says which".to_owned()
        }
        Some(code) => format!(
            "the database refused work that mongoroll must do for this request, with code {code}; mongoroll's log has \
             the cause"
        ),
        None if driver.is_some() || error.is::<Elapsed>() => {
            "mongoroll cannot reach its catalog in the database; its log has the cause".to_owned()
        }
        None => "mongoroll could not prepare the collection for this request; its log has the cause".to_owned(),
    })
}

/// Logs once a second at most, since an outage fails every request.
fn log_now_and_then(error: &anyhow::Error) {
    static LAST: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last = LAST.lock();
    if last.is_none_or(|last| last.elapsed() >= Duration::from_secs(1)) {
        *last = Some(Instant::now());
        tracing::warn!("a request failed, because work under the proxy's own user did: {error:#}");
    }
}
