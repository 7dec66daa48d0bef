//! Receipts: the record that a group of retryable inserts leaves in place of one in each client's session.
//!
//! A receipt is `{_id, at, writes: {<session>: <txnNumber>}}`. Only a session's latest write can be retried, so a
//! receipt is overwritten once each of its sessions is in a later one. Their number thus follows that of the sessions.

use std::collections::HashMap;

use bson::oid::ObjectId;

use crate::{
    array, doc,
    model::RECORD_LIFE,
    value::{Date, Doc, DocBuf, Millis, filter::no_match},
};

/// A [`Ledger`] that knows more sessions than this starts again, and leaves its receipts to age.
const MOST_SESSIONS: usize = 20_000;

/// One retryable write of one client.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct WriteId {
    /// A hash of the user and the session, so that a receipt tells its reader of neither.
    session: u128,
    number: i64,
}

/// What the receipts say of a write.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    Unknown,
    Applied,
    /// Its session has gone on to the write of this number.
    Superseded(i64),
}

impl WriteId {
    pub fn new(user: &[u8], session: &[u8], number: i64) -> Self {
        WriteId { session: xxhash_rust::xxh3::xxh3_128(&[user, session].concat()), number }
    }

    fn field(self) -> String {
        format!("{:x}", self.session)
    }

    /// The `find` in `receipts` whose rows give the [`WriteId::verdict`].
    pub fn lookup(self, receipts: &str) -> DocBuf {
        let path = format!("writes.{}", self.field());
        let filter = doc! { path: doc! { "$gte": self.number } };
        doc! { "find": receipts, "filter": filter, "projection": doc! { path: 1 } }
    }

    pub fn verdict<'r>(self, rows: impl Iterator<Item = Doc<'r>>) -> Verdict {
        match rows.filter_map(|row| row.doc("writes")?.int(&self.field())).max() {
            Some(number) if number > self.number => Verdict::Superseded(number),
            Some(number) if number == self.number => Verdict::Applied,
            _ => Verdict::Unknown,
        }
    }
}

/// The command that stores the receipt `id` for `writes`.
pub fn store(receipts: &str, id: ObjectId, writes: &[WriteId], now: Millis) -> DocBuf {
    let writes: DocBuf = writes.iter().map(|write| (write.field(), write.number)).collect();
    let entry = doc! { "q": doc! { "_id": id }, "u": doc! { "at": Date(now), "writes": writes }, "upsert": true };
    doc! { "update": receipts, "updates": array![entry] }
}

/// A command that changes nothing, and needs the rights to store and to read receipts.
pub fn rights_check(receipts: &str) -> DocBuf {
    doc! { "findAndModify": receipts, "query": no_match(), "update": doc! {}, "writeConcern": doc! { "w": 1 } }
}

/// The command that deletes the receipts which no retry can need at `now`.
pub fn sweep(receipts: &str, now: Millis) -> DocBuf {
    let outdated = doc! { "at": doc! { "$lt": Date(now - RECORD_LIFE) } };
    doc! { "delete": receipts, "deletes": array![doc! { "q": outdated, "limit": 0 }], "writeConcern": doc! { "w": 1 } }
}

/// Which of the receipts that this proxy has stored are still needed.
#[derive(Default)]
pub struct Ledger {
    /// For each session, the number of its latest grouped write and the receipt for that.
    latest: HashMap<u128, (i64, ObjectId)>,
    /// For each receipt that is needed, by how many sessions.
    needed: HashMap<ObjectId, usize>,
    free: Vec<ObjectId>,
}

impl Ledger {
    /// Whether this write, or a later one of its session, has a receipt.
    pub fn has(&self, write: WriteId) -> bool {
        self.latest.get(&write.session).is_some_and(|(number, _)| *number >= write.number)
    }

    /// The `_id` for the next receipt. It is not given again unless it comes back by [`Ledger::record`].
    pub fn take(&mut self) -> ObjectId {
        self.free.pop().unwrap_or_default()
    }

    /// Takes in that the receipt `id` was committed for `writes`. With none, its transaction is known to have failed.
    pub fn record(&mut self, id: ObjectId, writes: &[WriteId]) {
        if self.latest.len() > MOST_SESSIONS {
            *self = Ledger::default();
        }
        self.needed.insert(id, 1);
        for write in writes {
            if !self.has(*write) {
                *self.needed.entry(id).or_default() += 1;
                if let Some((_, earlier)) = self.latest.insert(write.session, (write.number, id)) {
                    self.release(earlier);
                }
            }
        }
        self.release(id);
    }

    fn release(&mut self, id: ObjectId) {
        let sessions = self.needed.entry(id).or_insert(1);
        *sessions -= 1;
        if *sessions == 0 {
            self.needed.remove(&id);
            self.free.push(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn latest_write_of_every_session_keeps_its_receipt_in_bounded_space() {
        let (mut random, mut ledger, mut stored) = (StdRng::seed_from_u64(1), Ledger::default(), HashMap::new());
        let mut numbers = [0; 20];
        let write = |session: usize, number| WriteId::new(b"user", &session.to_le_bytes(), number);
        for _ in 0..2000 {
            // Some sessions are busy, and others rest for long.
            let sessions: Vec<_> = (0..numbers.len()).filter(|at| random.random_range(0..=*at) == 0).collect();
            let (id, commits) = (ledger.take(), random.random_range(0..10) > 0);
            let writes: Vec<_> = sessions.iter().filter(|_| commits).map(|at| write(*at, numbers[*at] + 1)).collect();
            if commits {
                sessions.iter().for_each(|at| numbers[*at] += 1);
                let command = store("receipts", id, &writes, 0);
                stored.insert(id, command.as_doc().array("updates").docs().next().unwrap().doc("u").unwrap().to_buf());
            }
            ledger.record(id, &writes);

            let verdict = |write: WriteId| write.verdict(stored.values().map(DocBuf::as_doc));
            for (at, number) in numbers.into_iter().enumerate().filter(|(_, number)| *number > 0) {
                let verdicts = [number - 1, number, number + 1].map(|number| verdict(write(at, number)));
                assert_eq!(verdicts, [Verdict::Superseded(number), Verdict::Applied, Verdict::Unknown]);
            }
        }
        assert!(stored.len() <= numbers.len() + 1, "{} receipts", stored.len());
    }

    #[test]
    fn session_of_another_user_is_another_session() {
        assert_ne!(WriteId::new(b"one", b"session", 1), WriteId::new(b"two", b"session", 1));
    }
}
