//! What one proxy remembers: results, and which commands it has seen before.

use std::{collections::HashSet, sync::Arc, time::Duration};

use bson::oid::ObjectId;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use super::lru::Lru;
use crate::{
    catalog::Generation,
    model::{Cutoff, Namespace},
    plan::{
        Routing,
        cache::{Horizon, Key, Piece},
    },
    upstream::uptime,
    value::{ArrayBuf, Doc},
};

/// How long a result is used. That bounds the effect of a write that was made around the proxies, which no mark tells of.
const LONGEST_USE: Duration = Duration::from_secs(3600);
/// The commands seen get one part in this many of the memory. They have a table of their own, so that commands which
/// never come again cannot push results out.
const SEEN_SHARE: usize = 16;

/// The rows that a command gave on one period, or the merged rows of a run of periods.
#[derive(Clone)]
pub struct Entry {
    pub rows: Arc<ArrayBuf>,
    pub generation: Generation,
    /// While no document of the period expires; none if none can.
    horizon: Option<Horizon>,
    id: ObjectId,
    stored: Duration,
}

/// What is to be done about one piece of a read.
#[derive(Clone)]
pub enum Part {
    /// The database is asked.
    Read,
    /// The database is asked, and the result is worth keeping.
    Fill,
    Held(Entry),
}

pub struct Cache {
    pub(super) capacity: usize,
    results: Mutex<Lru<Entry>>,
    /// The commands that have come before, each with the uptime until which it goes without the cache.
    seen: Mutex<Lru<Duration>>,
    /// The collections whose writers are being told to mark periods.
    pub(super) starting: Arc<Mutex<HashSet<Namespace>>>,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        let seen = capacity / SEEN_SHARE;
        let (results, seen) = (Lru::new(capacity - seen).into(), Lru::new(seen).into());
        Cache { capacity, results, seen, starting: Arc::default() }
    }

    /// The result for `key`, if it holds at `cutoff`. Its generation is for the caller to check.
    pub(super) fn held(&self, key: &Key, cutoff: Cutoff) -> Option<Entry> {
        let entry = self.results.lock().get(key).filter(|entry| uptime() < entry.stored + LONGEST_USE)?;
        entry.horizon.is_none_or(|horizon| horizon.covers(cutoff)).then_some(entry)
    }

    /// What to do about each piece of one read. A result is kept from the second time on, since most queries never
    /// come again.
    pub(super) fn look_up(&self, routing: &Routing, pieces: &[Piece]) -> Vec<Part> {
        let (mut seen, mut new, now) = (self.seen.lock(), Vec::new(), uptime());
        let mut look_up = |piece: &Piece| {
            let keys = piece.keys.ok().filter(|keys| seen.get(&keys.result).is_none_or(|paused| paused <= now))?;
            let is_repeat = seen.get(&keys.sighting).is_some();
            new.extend((!is_repeat).then_some(keys.sighting));
            let held = self.held(&keys.result, routing.cutoff(&routing.layout.periods[piece.period]));
            held.map(Part::Held).or(is_repeat.then_some(Part::Fill))
        };
        let parts = pieces.iter().map(|piece| look_up(piece).unwrap_or(Part::Read)).collect();
        new.dedup();
        new.into_iter().for_each(|sighting| seen.insert(sighting, now, 0));
        parts
    }

    /// Has the command go without the cache for a while.
    pub(super) fn pause(&self, key: &Key, length: Duration) {
        self.seen.lock().insert(*key, uptime() + length, 0);
    }

    pub(super) fn keep(&self, key: Key, rows: &ArrayBuf, generation: Generation, horizon: Option<Horizon>) -> Entry {
        // A copy has no spare capacity, which would not be counted.
        let rows = Arc::new(ArrayBuf::copy_of(rows.as_doc(), rows.len()));
        let entry = Entry { rows, generation, horizon, id: ObjectId::new(), stored: uptime() };
        self.results.lock().insert(key, entry.clone(), entry.rows.size());
        entry
    }

    /// The rows of a run of periods as `merge` gives them, which are kept too.
    pub(super) fn merged(&self, run: &[&Entry], merge: impl Fn(Doc) -> Option<ArrayBuf>) -> Option<Arc<ArrayBuf>> {
        let key = run.iter().fold(Sha256::new(), |hash, entry| hash.chain_update(entry.id.bytes())).finalize().into();
        let merge_anew = || {
            let rows: ArrayBuf = run.iter().flat_map(|entry| entry.rows.as_doc().values()).collect();
            Some(self.keep(key, &merge(rows.as_doc())?, None, None))
        };
        // The key names the very entries that were merged, so it holds for as long as they do.
        let held = self.results.lock().get(&key);
        held.or_else(merge_anew).map(|entry| entry.rows)
    }

    pub fn bytes(&self) -> usize {
        let results = self.results.lock().bytes();
        results + self.seen.lock().bytes()
    }
}
