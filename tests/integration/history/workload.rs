//! What the clients do.
//!
//! A *counter* is incremented and has its time pushed ahead, so it moves, and outlives its period
//! if it is left alone. An `updateMany` or a bulk puts a *mark* on several counters, which each must get once. A *slot* is a key named for a moment, which all clients try to claim at
//! that moment and some later; it expires during the run.

use bson::{Bson, DateTime, Document, doc};

use super::client::Client;
use super::event::{COUNTERS, Event, Outcome, RETENTION};
use crate::fixture::{Commands, DAY, Dice, EVENTS, Reply, Scene, code, from_now, now_millis};

/// Milliseconds between slots.
const SLOT: i64 = 25;
/// How far late clients are behind: more than a period, and less than the retention.
const LATENESS: i64 = 1_500;

/// Counters are undated at first, and so stay in the base until their first increment.
pub async fn prepare(scene: &Scene) {
    scene.app.create_index("key", doc! { "key": { "key": 1 }, "unique": true }).await.succeeded();
    let counters: Vec<_> = (0..COUNTERS).map(|id| doc! { "_id": id, "key": id, "n": 0 }).collect();
    scene.app.ok(doc! { "insert": EVENTS, "documents": counters }).await;
}

pub struct Worker {
    client: Client,
    dice: Dice,
    last_token: i64,
    pub history: Vec<Event>,
}

impl Worker {
    pub fn new(client: Client, number: u64, seed: u64) -> Self {
        Self {
            client,
            dice: Dice::new(seed << 16 | number),
            last_token: (number as i64 + 1) << 24,
            history: Vec::new(),
        }
    }

    /// Rests for up to `millis`.
    pub async fn think(&mut self, millis: usize) {
        tokio::time::sleep(std::time::Duration::from_millis(self.dice.below(millis) as u64)).await;
    }

    pub async fn step(&mut self) {
        let age = if self.dice.percent(70) { 0 } else { self.dice.below(RETENTION as usize + 1_000) as i64 };
        let slot = (now_millis() - age) / SLOT * SLOT;
        match self.dice.below(20) {
            0..10 => self.claim(slot).await,
            10..13 => self.read_claim(slot).await,
            _ => self.step_on_counters().await,
        }
    }

    pub async fn step_on_counters(&mut self) {
        // Low numbers are hot; the highest go untouched for many periods.
        let counter = (0..4).map(|_| self.dice.below(COUNTERS as usize) as i64).min().unwrap_or(0);
        match self.dice.below(10) {
            0..4 => self.increment(counter).await,
            4 | 5 => self.read_counters(counter..=counter, doc! { "_id": counter }).await,
            6 => self.read_all_counters().await,
            kind => self.mark(counter, kind == 7).await,
        }
    }

    /// Races for slots of an earlier period, which lie between those of punctual clients.
    pub async fn step_late(&mut self) {
        let slot = (now_millis() - LATENESS) / SLOT * SLOT + 1;
        if self.dice.percent(80) {
            self.claim(slot).await;
        } else {
            self.read_claim(slot).await;
        }
    }

    /// Reads everything that should be alive.
    pub async fn audit(&mut self) {
        self.read_all_counters().await;
        let newest = now_millis() / SLOT;
        for slot in newest - RETENTION / SLOT..=newest {
            self.read_claim(slot * SLOT).await;
        }
    }

    async fn claim(&mut self, slot: i64) {
        self.last_token += 1;
        let token = self.last_token;
        // One of the two unique fields holds the slot, and the other the token, which is unique anyway.
        let mut fields = doc! { "_id": token, "key": token, "token": token, "ts": DateTime::from_millis(slot) };
        let upsert = self.dice.percent(35);
        let command = if upsert {
            fields.remove(field_of(slot));
            let update = doc! { "q": { field_of(slot): slot }, "u": { "$setOnInsert": fields }, "upsert": true };
            doc! { "update": EVENTS, "updates": [update] }
        } else {
            fields.insert(field_of(slot), slot);
            doc! { "insert": EVENTS, "documents": [fields] }
        };
        let began = now_millis();
        let reply = self.client.write(command.clone()).await;
        let outcome = match reply.code() {
            None => Outcome::Claimed { slot, token, won: !upsert || reply.contains_key("upserted") },
            Some(code::DUPLICATE_KEY) if !upsert => Outcome::Claimed { slot, token, won: false },
            Some(_) => failure(&command, &reply),
        };
        self.record(began, outcome);
    }

    async fn increment(&mut self, counter: i64) {
        let mut update = doc! { "$inc": { "n": 1 } };
        if self.dice.percent(70) {
            update.insert("$set", doc! { "ts": from_now(DAY) });
        }
        let filter = doc! { self.dice.pick(&["_id", "key"]): counter };
        let command = doc! { "findAndModify": EVENTS, "query": filter, "update": update, "new": true };
        let began = now_millis();
        let reply = self.client.write(command.clone()).await;
        let outcome = match reply.code() {
            None => Outcome::Incremented { counter, value: reply.number("value.n") },
            Some(_) => failure(&command, &reply),
        };
        self.record(began, outcome);
    }

    /// Marks the counters from `first` on, with one `updateMany` or with a bulk, some of whose statements move theirs.
    async fn mark(&mut self, first: i64, in_bulk: bool) {
        self.last_token += 1;
        // Each client keeps its last few marks in a field of its own.
        let (token, field) = (self.last_token, format!("marks{}", self.last_token >> 24));
        let push = doc! { "$push": { &field: { "$each": [token], "$slice": -8 } } };
        let filter = doc! { self.dice.pick(&["_id", "key"]): { "$gte": first, "$lt": COUNTERS } };
        let mut statement = |counter| {
            let mut update = push.clone();
            if self.dice.percent(15) {
                update.insert("$set", doc! { "ts": from_now(DAY) });
            }
            doc! { "q": { self.dice.pick(&["_id", "key"]): counter }, "u": update }
        };
        let updates: Vec<_> = match in_bulk {
            true => (first..COUNTERS).map(&mut statement).collect(),
            false => vec![doc! { "q": &filter, "u": &push, "multi": true }],
        };
        let (command, began) =
            (doc! { "update": EVENTS, "updates": updates, "ordered": self.dice.percent(50) }, now_millis());
        let reply = match in_bulk {
            true => Some(self.client.write(command.clone()).await),
            false => self.client.write_once(command.clone()).await,
        };
        let ended = now_millis();
        // A proxy says so if the end of its lease has cut a write of several documents short.
        let is_in_doubt = |reply: &Document| {
            reply.text("errmsg").is_some_and(|message| message.contains("may or may not have taken effect"))
                || (!in_bulk && reply.code().is_some_and(|code| code::RETRYABLE.contains(&code)))
        };
        let reply = reply.filter(|reply| !is_in_doubt(reply));
        if let Some(reply) = reply.as_ref().filter(|reply| reply.code().is_some()) {
            return self.record(began, failure(&command, reply));
        }
        if let Some((_, rows)) = self.find(filter).await {
            let copies = rows.iter().map(|row| row.list(&field).iter().filter(|mark| **mark == token.into()).count());
            let matched = reply.and_then(|reply| reply.number("n"));
            let outcome = Outcome::Marked { targets: COUNTERS - first, matched, copies: copies.collect() };
            self.history.push(Event { began, ended, outcome });
        }
    }

    async fn read_claim(&mut self, slot: i64) {
        if let Some((began, rows)) = self.find(doc! { field_of(slot): slot }).await {
            let tokens = rows.iter().filter_map(|row| row.number("token")).collect();
            self.record(began, Outcome::ReadClaim { slot, tokens });
        }
    }

    /// In one batch, for which the contract makes no exception.
    async fn read_all_counters(&mut self) {
        self.read_counters(0..=COUNTERS - 1, doc! { "n": { "$ne": Bson::Null } }).await;
    }

    async fn read_counters(&mut self, counters: std::ops::RangeInclusive<i64>, filter: Document) {
        let Some((began, rows)) = self.find(filter).await else {
            return;
        };
        for counter in counters {
            let copies = rows.iter().filter(|row| row.number("_id") == Some(counter));
            let values = copies.filter_map(|row| row.number("n")).collect();
            self.record(began, Outcome::ReadCounter { counter, values });
        }
    }

    /// When the read began and what it found; none if it failed, which is recorded.
    async fn find(&mut self, filter: Document) -> Option<(i64, Vec<Document>)> {
        let command = doc! { "find": EVENTS, "filter": filter };
        let began = now_millis();
        let reply = self.client.read(command.clone()).await;
        if reply.number("cursor.id") == Some(0) {
            return Some((began, reply.batch()));
        }
        self.record(began, failure(&command, &reply));
        None
    }

    fn record(&mut self, began: i64, outcome: Outcome) {
        self.history.push(Event { began, ended: now_millis(), outcome });
    }
}

/// The unique field that a slot's key is in.
fn field_of(slot: i64) -> &'static str {
    if slot / SLOT % 2 == 0 { "_id" } else { "key" }
}

fn failure(command: &Document, reply: &Document) -> Outcome {
    Outcome::Failed(format!("{command} gave {reply}"))
}
