//! The open cursors of the whole process.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use dashmap::DashMap;

use super::Rows;
use crate::{
    catalog::Pin,
    model::{Layout, Namespace, Watched},
    upstream::Charge,
    value::{DocBuf, ValueBuf},
    wire::{Code, Refusal},
};

/// The server's idle limits: that of a cursor, and that of a session, which its cursors share.
const IDLE: Duration = Duration::from_secs(10 * 60);
const IDLE_IN_SESSION: Duration = Duration::from_secs(30 * 60);

/// A cursor between two batches.
pub struct IdleCursor {
    /// What the client knows it by.
    pub namespace: Namespace,
    pub rows: Rows,
    /// For [`Rows::copied_bytes`].
    pub _charge: Option<Charge>,
    /// The layouts that it reads, and the pins that keep their periods from being dropped.
    pub pinned: Vec<(Arc<Layout>, Pin)>,
    /// The client that last read it.
    pub client: u64,
    pub session: Option<ValueBuf>,
    pub transaction: Option<i64>,
    pub read_concern: Option<ValueBuf>,
    pub read_preference: Option<DocBuf>,
    /// What is left of the `maxTimeMS` of the command that opened it.
    pub budget: Option<Duration>,
    pub never_times_out: bool,
}

struct Entry {
    user: Bytes,
    /// None while a `getMore` has it.
    idle: Option<IdleCursor>,
    used: Instant,
    /// When it last gave a batch. A refresh of its session does not count.
    read: Instant,
}

#[derive(Default)]
pub struct Cursors(DashMap<i64, Entry>);

impl Cursors {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn has(&self, id: i64) -> bool {
        self.0.contains_key(&id)
    }

    pub fn belongs_to(&self, id: i64, user: &Bytes) -> bool {
        self.0.get(&id).is_some_and(|entry| entry.user == user)
    }

    pub fn add(&self, user: Bytes, idle: IdleCursor) -> i64 {
        let id = rand::random_range(1..i64::MAX);
        self.0.insert(id, Entry { user, idle: Some(idle), used: Instant::now(), read: Instant::now() });
        id
    }

    /// Lends a cursor out until [`Cursors::put_back`] or [`Cursors::remove`].
    pub fn take(&self, id: i64, user: &Bytes) -> Result<IdleCursor, Refusal> {
        let refuse = |code: Code, cause| code.refuse(format!("cursor id {id} {cause}"));
        let mut entry = self.0.get_mut(&id).ok_or_else(|| refuse(Code::CursorNotFound, "not found"))?;
        if entry.user != user {
            return Err(refuse(Code::Unauthorized, "was not created by the authenticated user"));
        }
        entry.used = Instant::now();
        entry.idle.take().ok_or_else(|| refuse(Code::CursorInUse, "is already in use"))
    }

    /// Gives the cursor back to the caller if it was killed meanwhile.
    pub fn put_back(&self, id: i64, idle: IdleCursor) -> Option<IdleCursor> {
        let Some(mut entry) = self.0.get_mut(&id) else { return Some(idle) };
        (entry.idle, entry.used, entry.read) = (Some(idle), Instant::now(), Instant::now());
        None
    }

    /// Gives the cursor unless it is lent out.
    pub fn remove(&self, id: i64) -> Option<IdleCursor> {
        self.0.remove(&id)?.1.idle
    }

    /// Takes out the cursors that `ended` picks.
    pub fn forget(&self, ended: impl Fn(&Bytes, &IdleCursor) -> bool) -> Vec<IdleCursor> {
        let mut forgotten = Vec::new();
        self.0.retain(|_, Entry { user, idle, .. }| {
            idle.take_if(|idle| ended(user, idle)).map(|idle| forgotten.push(idle)).is_none()
        });
        forgotten
    }

    /// Restarts the idle time of the cursors that `wanted` picks.
    pub fn refresh(&self, wanted: impl Fn(&Bytes, &IdleCursor) -> bool) {
        let is_wanted = |entry: &Entry| entry.idle.as_ref().is_some_and(|idle| wanted(&entry.user, idle));
        self.0.iter_mut().filter(|entry| is_wanted(entry)).for_each(|mut entry| entry.used = Instant::now());
    }

    /// Forgets the cursors that have been idle for longer than the server allows, or than their `own_limit`.
    pub fn expire(&self, own_limit: impl Fn(&IdleCursor) -> Option<Duration>) {
        self.0.retain(|_, entry| match &entry.idle {
            Some(idle) if own_limit(idle).is_some_and(|limit| entry.read.elapsed() > limit) => false,
            Some(IdleCursor { session: None, never_times_out, .. }) => *never_times_out || entry.used.elapsed() < IDLE,
            _ => entry.used.elapsed() < IDLE_IN_SESSION,
        });
    }
}

/// The change streams that cover no rolling collection yet and so pass through, by cursor id, with their last use.
#[derive(Default)]
pub struct RelayedStreams(DashMap<i64, (Watched, Instant)>);

impl RelayedStreams {
    pub fn add(&self, id: i64, watched: Watched) {
        self.0.insert(id, (watched, Instant::now()));
    }

    /// Notes that a cursor is in use, and gives what it watches if it is a stream.
    pub fn touch(&self, id: i64) -> Option<Watched> {
        let mut stream = self.0.get_mut(&id)?;
        stream.1 = Instant::now();
        Some(stream.0.clone())
    }

    pub fn expire(&self) {
        self.0.retain(|_, (_, used)| used.elapsed() < IDLE_IN_SESSION);
    }
}
