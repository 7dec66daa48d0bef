//! Waiting on conditions.

use std::time::{Duration, Instant};

/// Long enough for a loaded machine; only a failing test waits it out.
const PATIENCE: Duration = Duration::from_secs(30);
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Awaits `work`, and panics naming `what` if that takes longer than any one step of a test may.
pub async fn in_time<T>(what: &str, work: impl IntoFuture<Output = T>) -> T {
    const LIMIT: Duration = Duration::from_secs(300);
    let outcome = tokio::time::timeout(LIMIT, Box::pin(work.into_future())).await;
    outcome.unwrap_or_else(|_| panic!("waited {LIMIT:?} in vain for {what}"))
}

/// Polls until `condition` holds, and panics naming `what` if it never does.
pub async fn eventually(what: &str, condition: impl AsyncFnMut() -> bool) {
    eventually_within(PATIENCE, what, condition).await;
}

pub async fn eventually_within(limit: Duration, what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let started = Instant::now();
    while !condition().await {
        assert!(started.elapsed() < limit, "waited {limit:?} in vain until {what}");
        // A long wait leaves the cores to the tests that run beside it.
        tokio::time::sleep((started.elapsed() / 16).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
    }
}
