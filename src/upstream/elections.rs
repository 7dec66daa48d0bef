//! Noticing that a replica set has elected a primary, which may lack the last writes of the one before.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Member, Upstream};
use crate::value::{Doc, ValueBuf};

/// A replica set's primary, until the next election. A write that it takes implies all that it took before.
pub struct ElectedPrimary {
    pub member: Member,
    elections: u64,
}

impl Upstream {
    /// None unless the upstream is a replica set with one oplog.
    pub async fn elected_primary(&self) -> Option<ElectedPrimary> {
        let (elections, member) = (self.elections.count(), self.primary().await);
        member.can.has_one_oplog().then_some(ElectedPrimary { member, elections })
    }

    pub fn ensure_no_election_since(&self, primary: Option<&ElectedPrimary>) -> Result<()> {
        let is_same = primary.is_none_or(|primary| primary.elections == self.elections.count());
        ensure!(is_same, "another primary was elected, which may lack the last writes");
        Ok(())
    }
}

#[derive(Default)]
pub struct Elections {
    count: AtomicU64,
    last_id: Mutex<Option<ValueBuf>>,
    noticed: Notify,
}

impl Elections {
    /// Rises with each election, before any client's connection uses the new primary. It may rise twice for one.
    pub fn count(&self) -> u64 {
        self.count.load(SeqCst)
    }

    pub(super) fn note(&self) {
        self.count.fetch_add(1, SeqCst);
        self.noticed.notify_one();
    }

    /// Takes in a reply to `hello`. Only its `electionId` shows that the same member has been elected again.
    pub fn note_hello(&self, hello: Doc) {
        let Some(id) = hello.get("electionId") else { return };
        let mut last = self.last_id.lock();
        if last.replace(ValueBuf::new(id)).is_some_and(|last| last.as_value() != id) {
            self.note();
        }
    }

    /// Waits for an election since the last call. Only one task may.
    pub async fn next(&self) {
        self.noticed.notified().await
    }
}
