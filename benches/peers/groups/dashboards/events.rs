//! The events of a fleet of hosts, with the fields that dashboards filter and group by. Each is a function of its
//! position in a [`Dataset`], which gives its time and its `_id`.

use bson::{DateTime, Document, RawDocumentBuf, doc};
use xxhash_rust::xxh3::xxh3_64;

use crate::command::{Command, Role, raw};
use crate::connection::Connection;
use crate::dataset::{Dataset, Shape};

const HOSTS: u64 = 200;
/// How many events a frequent user has in each period. A rare user has one.
const FREQUENT: u64 = 10;
const BATCH: usize = 5_000;

pub struct Events {
    pub dataset: Dataset,
}

pub fn host(n: u64) -> String {
    format!("host-{:03}", n % HOSTS)
}

impl Events {
    pub fn new() -> Self {
        Self { dataset: Dataset::new("events", Shape::Event, 10_000) }
    }

    /// Half of the events are those of frequent users.
    pub fn frequent_user(&self, n: u64) -> i64 {
        2 * (n % (self.dataset.per_period / 2 / FREQUENT).max(1)) as i64
    }

    pub fn rare_user(&self, n: u64) -> i64 {
        2 * (n % (self.dataset.per_period / 2)) as i64 + 1
    }

    /// A filter on a random key that one event has.
    pub fn by_trace(&self, position: u64) -> Document {
        doc! { "trace": format!("{:016x}", xxh3_64(&position.to_be_bytes())) }
    }

    /// The time so many `days` before the last event, as the `n`th refresh of a dashboard sees it. Each refresh moves
    /// on by an event, and no two have the same time.
    pub fn ago(&self, days: f64, n: u64) -> DateTime {
        let Dataset { per_period, .. } = self.dataset;
        let position = self.dataset.len() - (days * per_period as f64) as u64 + n % (per_period / 100).max(1);
        DateTime::from_millis(self.dataset.time(position).timestamp_millis() - n as i64)
    }

    /// A filter on the last `days`, both ends of which move with `n`.
    pub fn last(&self, days: f64, n: u64) -> Document {
        let now = self.dataset.time(self.dataset.len() - 1).timestamp_millis() + 1 + n as i64;
        doc! { "ts": { "$gte": self.ago(days, n), "$lt": DateTime::from_millis(now) } }
    }

    fn document(&self, position: u64) -> RawDocumentBuf {
        let mut dice = xxh3_64(&position.to_le_bytes());
        let mut roll = |sides: u64| {
            let face = dice % sides;
            dice /= sides;
            face
        };
        let (level, status, message) = match roll(100) {
            0 => ("error", 500, "connection reset by peer"),
            1 => ("error", 504, "timeout while waiting for the upstream"),
            2..10 => ("warn", 429, "too many requests from this client"),
            10..70 => ("info", 200, "request completed"),
            _ => ("debug", 304, "served from the cache"),
        };
        let user =
            if position.is_multiple_of(2) { self.frequent_user(position / 2) } else { self.rare_user(position / 2) };
        let mut event = self.dataset.by_id(position);
        event.extend(self.by_trace(position));
        event.extend(doc! {
            "ts": self.dataset.time(position),
            "host": host(position),
            "region": format!("region-{}", position % HOSTS % 9),
            "service": format!("service-{}", roll(10)),
            "level": level,
            "status": status,
            "user": user,
            // No two are equal, so that a sort by it has one right answer.
            "micros": self.dataset.any(position) as i32,
            "cpu": roll(100) as i32,
            "hits": 0,
            "message": format!("GET /orders/{}: {message}", roll(100_000)),
        });
        raw(&event)
    }

    pub fn create_indexes(connection: &mut Connection, collection: &str) {
        let indexes = [
            doc! { "name": "ts", "key": { "ts": 1 } },
            doc! { "name": "host", "key": { "host": 1, "ts": -1 } },
            doc! { "name": "user", "key": { "user": 1, "ts": 1 } },
            doc! { "name": "trace", "key": { "trace": 1 } },
            doc! { "name": "micros", "key": { "micros": 1 } },
        ];
        connection.run(Command::new(doc! { "createIndexes": collection, "indexes": &indexes[..] }));
    }

    /// Inserts the history into each of `collections`, oldest first.
    pub fn load(&self, connection: &mut Connection, collections: &[&str]) {
        for start in (0..self.dataset.len()).step_by(BATCH) {
            let batch: Vec<_> = (start..self.dataset.len()).take(BATCH).map(|at| self.document(at)).collect();
            for collection in collections {
                let mut insert = Command { role: Role::Plain, ..Command::insert(collection, batch.clone()) };
                // A time-series collection takes an ordered batch one document at a time.
                insert.body.insert("ordered", false);
                connection.run(insert);
            }
        }
    }
}
