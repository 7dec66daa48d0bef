//! Waiting before a command that an overloaded server has refused is sent again.

use std::time::{Duration, Instant};

use crate::{value::Doc, wire::is_overload};

/// Eight repeats wait for five seconds on average, and ten at most.
const MOST_REPEATS: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// The repeats of one command: exponential backoff with full jitter, as the drivers' specification has it.
#[derive(Default)]
pub struct Backoff {
    repeats: u32,
    deadline: Option<Instant>,
}

impl Backoff {
    pub fn until(deadline: Option<Instant>) -> Self {
        Backoff { repeats: 0, deadline }
    }

    /// The longest wait before the next repeat of a command that got `reply`; none if there is to be no repeat.
    fn next(&mut self, reply: Doc) -> Option<Duration> {
        if !is_overload(reply) || self.repeats == MOST_REPEATS {
            return None;
        }
        let asked = reply.int("baseBackoffMS").filter(|millis| *millis > 0).map(i64::unsigned_abs);
        let first = asked.map_or(FIRST_PAUSE, Duration::from_millis);
        self.repeats += 1;
        Some(first.saturating_mul(1 << (self.repeats - 1)).min(LONGEST_PAUSE))
    }

    /// Waits and says true if the command that got `reply` is to be sent again.
    pub async fn wait(&mut self, reply: Doc<'_>) -> bool {
        let pause = self.next(reply).map(|longest| longest.mul_f64(rand::random()));
        match pause.filter(|pause| self.deadline.is_none_or(|deadline| Instant::now() + *pause < deadline)) {
            Some(pause) => Box::pin(tokio::time::sleep(pause)).await,
            None => return false,
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{doc, value::DocBuf};

    fn pauses(reply: DocBuf) -> Vec<u128> {
        let mut backoff = Backoff::default();
        std::iter::from_fn(|| backoff.next(reply.as_doc())).map(|pause| pause.as_millis()).collect()
    }

    #[test]
    fn pauses_double_up_to_a_limit_and_end() {
        assert_eq!(pauses(doc! { "ok": 0, "code": 462 }), [100, 200, 400, 800, 1600, 2000, 2000, 2000]);
        assert_eq!(pauses(doc! { "ok": 0, "code": 462, "baseBackoffMS": 1 }), [1, 2, 4, 8, 16, 32, 64, 128]);
    }

    #[test]
    fn only_overload_is_waited_out() {
        for reply in [doc! { "ok": 1 }, doc! { "ok": 0, "code": 391 }, doc! { "ok": 0, "code": 11000 }] {
            assert!(pauses(reply).is_empty());
        }
    }
}
