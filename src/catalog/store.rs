//! The read and write concerns of the catalog, and waiting for replication.
//!
//! On a replica set, the catalog and the data share one oplog. A rollback therefore takes a change of the catalog only
//! together with every write that relied on it, and a client's write that a majority has implies the changes before it.
//! So a proxy need not wait for a majority, which may be away for days. It reads the catalog anew after each election,
//! and calls [`Catalog::await_majority`] before it destroys or measures anything.

use std::{
    ops::Deref,
    sync::atomic::{AtomicU8, AtomicU64, Ordering::SeqCst},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use mongodb::{
    Client, Database,
    options::{Acknowledgment, DatabaseOptions, ReadConcern, WriteConcern},
};

use super::{Catalog, TIMEOUT};
use crate::{
    array, doc,
    model::Format,
    value::{Doc, DocBuf, Value, filter::no_match},
    wire::{Refusal, WriteReply, is_concern_timeout},
};

/// The longest wait for a majority. Without one, the server would go on waiting after the proxy has given up.
const LONGEST_WAIT: Duration = TIMEOUT.saturating_sub(Duration::from_secs(1));
const SHORTEST_WAIT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
enum Concerns {
    /// For a deployment with several oplogs, and beside proxies of 0.1.0, which read at `majority`.
    Majority,
    /// For a subcommand, whose changes must last once it has reported them.
    LocalReads,
    Local,
}

/// The catalog's database, with the concerns that are in force.
pub(super) struct Store {
    /// One for each of the [`Concerns`].
    handles: [Database; 3],
    in_force: AtomicU8,
    /// How many milliseconds a majority is waited for; zero while there is none.
    majority_wait: AtomicU64,
}

impl Store {
    pub fn new(client: &Client, name: &str) -> Self {
        let majority = WriteConcern::builder().w(Acknowledgment::Majority).w_timeout(LONGEST_WAIT).build();
        let concerns = [
            (ReadConcern::majority(), majority.clone()),
            (ReadConcern::local(), majority),
            (ReadConcern::local(), WriteConcern::nodes(1)),
        ];
        let handle = |(read, write)| {
            client
                .database_with_options(name, DatabaseOptions::builder().read_concern(read).write_concern(write).build())
        };
        let majority_wait = AtomicU64::new(SHORTEST_WAIT.as_millis() as u64);
        Store { handles: concerns.map(handle), in_force: AtomicU8::new(Concerns::Majority as u8), majority_wait }
    }

    /// Whether what has been read may be rolled back.
    fn reads_locally(&self) -> bool {
        self.in_force.load(SeqCst) != Concerns::Majority as u8
    }
}

impl Deref for Store {
    type Target = Database;

    fn deref(&self) -> &Database {
        &self.handles[usize::from(self.in_force.load(SeqCst))]
    }
}

impl Catalog {
    /// Says that this process is `mongoroll serve`, which does maintenance unasked, and not another subcommand.
    pub async fn begin_serving(&self) {
        self.serves.store(true, SeqCst);
        self.choose_concerns().await
    }

    pub(super) async fn choose_concerns(&self) {
        let concerns = match self.upstream.can().await.has_one_oplog() && self.snapshot().format() >= Format::V2 {
            false => Concerns::Majority,
            true if self.serves.load(SeqCst) => Concerns::Local,
            true => Concerns::LocalReads,
        };
        self.db.in_force.store(concerns as u8, SeqCst);
    }

    /// A number that changes whenever what this proxy has read from the catalog may have been rolled back.
    pub(super) fn elections(&self) -> u64 {
        if self.db.reads_locally() { self.upstream.elections.count() } else { 0 }
    }

    /// Waits until all writes so far meet `concern`, or else the deployment's default. Gives the `writeConcernError`.
    pub async fn await_concern(&self, concern: Option<Value<'_>>, limit: Option<Duration>) -> Result<Option<DocBuf>> {
        let elections = self.upstream.elections.count();
        // A write that changes nothing waits for all writes before it.
        let nothing = doc! {
            "delete": "state",
            "deletes": array![doc! { "q": no_match(), "limit": 1 }],
            "writeConcern": concern,
            "maxTimeMS": limit.map(|limit| limit.as_millis() as i64 + 1),
        };
        let reply = self.upstream.attempt(self.name(), nothing).await?;
        ensure!(elections == self.upstream.elections.count(), "another primary was elected meanwhile");
        Ok(WriteReply(reply.as_doc()).concern_error().map(Doc::to_buf))
    }

    /// Waits a moment until no write so far can be rolled back or is missed by a read at `majority`. Says whether that
    /// came about. It does not wait while a majority is known to be away.
    pub async fn await_majority(&self) -> Result<bool> {
        let wait = Duration::from_millis(self.db.majority_wait.load(SeqCst));
        Ok(!self.db.reads_locally() || (!wait.is_zero() && self.probe_majority(wait).await?))
    }

    async fn probe_majority(&self, wait: Duration) -> Result<bool> {
        let (started, majority) = (Instant::now(), doc! { "w": "majority", "wtimeout": wait.as_millis() as i64 });
        let concern = crate::value::ValueBuf::new(majority);
        let error = tokio::time::timeout(TIMEOUT, self.await_concern(Some(concern.as_value()), None)).await??;
        if let Some(error) = error.as_ref().map(DocBuf::as_doc).filter(|error| !is_concern_timeout(*error)) {
            return Err(Refusal::of_write_error(error).into());
        }
        // Secondaries that always lag get the time that they need.
        let next_wait = (started.elapsed() * 2).clamp(SHORTEST_WAIT, LONGEST_WAIT).as_millis() as u64;
        self.db.majority_wait.store(if error.is_none() { next_wait } else { 0 }, SeqCst);
        Ok(error.is_none())
    }

    /// Notices that a majority has come back, for as long as it is polled.
    pub(super) async fn watch_majority(&self) -> anyhow::Error {
        loop {
            tokio::time::sleep(SHORTEST_WAIT).await;
            if self.db.majority_wait.load(SeqCst) == 0 {
                self.probe_majority(LONGEST_WAIT).await.ok();
            }
        }
    }
}
