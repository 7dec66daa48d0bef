//! Lets tests take out one safeguard, to show that they notice. Release builds have no such switch.

use std::sync::LazyLock;

/// Whether `MONGOROLL_SABOTAGE` names this safeguard.
pub fn removes(safeguard: &str) -> bool {
    static REMOVED: LazyLock<Option<String>> = LazyLock::new(|| std::env::var("MONGOROLL_SABOTAGE").ok());
    cfg!(debug_assertions) && REMOVED.as_deref() == Some(safeguard)
}
