//! Lets a test take out one safeguard, to show that the history checker notices its absence, or one shortcut, so
//! that little data takes the long way.
//! Only a build with the cargo feature `sabotage` obeys.

use std::sync::LazyLock;

/// Whether `MONGOROLL_SABOTAGE` names this safeguard.
pub fn removes(safeguard: &str) -> bool {
    static REMOVED: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("MONGOROLL_SABOTAGE").ok());
    cfg!(feature = "sabotage") && REMOVED.as_deref() == Some(safeguard)
}
