//! What outlasts the groups of one user with one set of options.

use std::time::{Duration, Instant};

use crate::plan::receipt::{Ledger, WriteId};

/// A failed group costs its members more than going alone, so each failure in a row doubles a pause, up to the longest.
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long a user who may not store receipts is left alone. The database logs each refusal.
const PAUSE_WITHOUT_RIGHTS: Duration = Duration::from_secs(600);
const IDLE_LIMIT: Duration = Duration::from_secs(60);

pub struct Sender {
    pub ledger: Ledger,
    /// The database has let this user store and read receipts.
    pub has_rights: bool,
    /// The pause after the last group; zero if that succeeded.
    pause: Duration,
    paused_until: Instant,
    used: Instant,
}

impl Default for Sender {
    fn default() -> Self {
        let now = Instant::now();
        Sender { ledger: Ledger::default(), has_rights: false, pause: Duration::ZERO, paused_until: now, used: now }
    }
}

impl Sender {
    /// Whether an insert may join a group now. One that is known to be a retry would only make it fail.
    pub fn takes(&mut self, write: Option<WriteId>) -> bool {
        self.used = Instant::now();
        self.paused_until <= self.used && write.is_none_or(|write| !self.ledger.has(write))
    }

    pub fn note_success(&mut self) {
        self.pause = Duration::ZERO;
    }

    pub fn note_failure(&mut self) {
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.paused_until = self.paused_until.max(Instant::now() + self.pause);
    }

    pub fn note_lack_of_rights(&mut self) {
        self.paused_until = Instant::now() + PAUSE_WITHOUT_RIGHTS;
    }

    pub fn is_idle(&self) -> bool {
        self.used.elapsed() > IDLE_LIMIT
    }
}
