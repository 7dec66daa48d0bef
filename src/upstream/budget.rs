//! The bound on the memory that large messages hold, in flight or in cursors.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use bytes::Bytes;
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;

/// A smaller message is not counted: a connection has only a few, and connections are limited.
pub const LARGE: usize = 64 * 1024;
/// How long a message waits for room.
const WAIT_LIMIT: Duration = Duration::from_secs(5);
/// How long a client may take over a large message while others wait for room.
const SLOW: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Budget {
    limit: AtomicUsize,
    used: AtomicUsize,
    /// Has a token out for each message that waits for room.
    waiting: TaskTracker,
    freed: Notify,
}

/// Counts against the budget until it is dropped.
pub struct Charge(Arc<Budget>, usize);

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.used.fetch_sub(self.1, SeqCst);
        self.0.freed.notify_waiters();
    }
}

impl Charge {
    /// `frame`, holding this charge for as long as any part of it is in use.
    pub fn attach(self, frame: Bytes) -> Bytes {
        struct Charged(Bytes, #[expect(dead_code, reason = "kept to be dropped")] Charge);
        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        Bytes::from_owner(Charged(frame, self))
    }
}

impl Budget {
    pub fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes, SeqCst);
    }

    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    /// Whether so little is used that memory may be spent on reading ahead.
    pub fn is_ample(&self) -> bool {
        self.used() < self.limit.load(SeqCst) / 8
    }

    /// Counts bytes that are in memory already.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        self.used.fetch_add(bytes, SeqCst);
        Charge(self.clone(), bytes)
    }

    /// As [`Budget::charge`], unless the bytes are too few to be counted.
    pub fn charge_if_large(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        (bytes > LARGE).then(|| self.charge(bytes))
    }

    /// Waits for room; none if it does not come. Requests may fill only three quarters of the budget, so that
    /// there is room for their replies, which free them.
    pub async fn reserve(self: &Arc<Self>, bytes: usize, is_request: bool) -> Option<Charge> {
        let limit = self.limit.load(SeqCst) / 4 * if is_request { 3 } else { 4 };
        let wait = async {
            let mut waiter = None;
            loop {
                let freed = self.freed.notified();
                let take = |used| (used + bytes <= limit).then_some(used + bytes);
                if self.used.fetch_update(SeqCst, SeqCst, take).is_ok() {
                    return Charge(self.clone(), bytes);
                }
                waiter.get_or_insert_with(|| self.waiting.token());
                freed.await;
            }
        };
        tokio::time::timeout(WAIT_LIMIT, wait).await.ok()
    }

    /// Runs a transfer to or from a client, and ends it if it is slow while its memory is needed.
    pub async fn unless_slow<T>(&self, transfer: impl Future<Output = std::io::Result<T>>) -> std::io::Result<T> {
        let needed = async {
            tokio::time::sleep(SLOW).await;
            while self.waiting.is_empty() && self.used() <= self.limit.load(SeqCst) {
                tokio::time::sleep(SLOW / 8).await;
            }
        };
        tokio::select! {
            biased;
            outcome = transfer => outcome,
            () = needed => Err(std::io::Error::new(std::io::ErrorKind::InvalidData, "it is slow, and `max_buffered_mb` is reached")),
        }
    }
}
