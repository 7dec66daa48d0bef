//! The documents. Each is a function of its position, so a workload knows the right answers.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use bson::oid::ObjectId;
use bson::{Bson, DateTime, Document, RawBson, RawDocumentBuf, doc, rawdoc};

use crate::command::Command;
use crate::connection::Connection;
use crate::scaled;

/// Of a day each.
pub const PERIODS: u64 = 30;
pub const SERVICES: u64 = 10;
pub const SMALL: usize = 100;
pub const LARGE: usize = 16_000;

const DAY_MS: i64 = 86_400_000;
const LOAD_BATCH_BYTES: usize = 1_000_000;
/// A prime: multiplying by it scatters the numbers below any smaller bound without repeats.
const SCATTER: u64 = 2_147_483_647;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    /// An ObjectId and three secondary indexes.
    Event,
    /// A random string for `_id`.
    Session,
    /// An ObjectId and a random unique key.
    Order,
}

impl Shape {
    pub fn create_indexes(self, collection: &str, ttl_seconds: Option<i64>) -> Command {
        let mut time = doc! { "name": "ts", "key": { "ts": 1 } };
        if let Some(seconds) = ttl_seconds {
            time.insert("expireAfterSeconds", seconds);
        }
        let user = doc! { "name": "user", "key": { "user": 1, "ts": 1 } };
        let unique = self == Self::Order;
        let token = doc! { "name": "token", "key": { "token": 1 }, "unique": unique };
        let indexes = match self {
            Self::Event => vec![time, user, token],
            Self::Session => vec![time],
            Self::Order => vec![time, token],
        };
        Command::new(doc! { "createIndexes": collection, "indexes": indexes })
    }
}

/// History over [`PERIODS`] days that ends now. Every user has one document in each period.
pub struct Dataset {
    pub name: &'static str,
    pub shape: Shape,
    pub per_period: u64,
    text: String,
    now_ms: i64,
}

impl Dataset {
    /// `per_period` is the number at full scale, and `text_bytes` the length of the text field.
    pub fn new(name: &'static str, shape: Shape, per_period: u64, text_bytes: usize) -> Self {
        Self {
            name,
            shape,
            per_period: scaled(per_period).next_multiple_of(SERVICES),
            text: (0..).flat_map(|n| random_text(n, 0).into_bytes()).take(text_bytes).map(char::from).collect(),
            now_ms: DateTime::now().timestamp_millis(),
        }
    }

    pub fn len(&self) -> u64 {
        PERIODS * self.per_period
    }

    pub fn closed_len(&self) -> u64 {
        self.len() - self.per_period
    }

    /// The `n`th of a sequence that visits every position once before it repeats.
    pub fn any(&self, n: u64) -> u64 {
        scatter(n, self.len())
    }

    pub fn in_closed_period(&self, n: u64) -> u64 {
        scatter(n, self.closed_len())
    }

    pub fn in_open_period(&self, n: u64) -> u64 {
        self.closed_len() + scatter(n, self.per_period)
    }

    pub fn time(&self, position: u64) -> DateTime {
        let days_ago = (PERIODS - 1 - position / self.per_period) as i64;
        let start = (self.now_ms / DAY_MS - days_ago) * DAY_MS;
        let length = DAY_MS.min(self.now_ms - start);
        let offset = length * (position % self.per_period) as i64 / self.per_period as i64;
        DateTime::from_millis(start + offset)
    }

    pub fn user(&self, position: u64) -> i64 {
        scatter(position, self.per_period) as i64
    }

    pub fn by_id(&self, position: u64) -> Document {
        doc! { "_id": Bson::try_from(self.id(position)).expect("a valid id") }
    }

    pub fn by_token(&self, position: u64) -> Document {
        doc! { "token": token(position) }
    }

    /// A filter on an `_id` that no document has yet.
    pub fn by_new_id(&self) -> Document {
        doc! { "_id": random_text(rand::random(), 1) }
    }

    /// A document that is not part of the history, with new keys.
    pub fn new_document(&self, time: DateTime) -> RawDocumentBuf {
        let seed = rand::random();
        let id = match self.shape {
            Shape::Session => random_text(seed, 1).into(),
            Shape::Event | Shape::Order => ObjectId::new().into(),
        };
        self.document(id, time, seed)
    }

    pub fn new_documents(&self, count: usize) -> Vec<RawDocumentBuf> {
        (0..count).map(|_| self.new_document(DateTime::now())).collect()
    }

    /// Creates the indexes and inserts the history, oldest first.
    pub fn load(&self, address: &str, collection: &str) {
        let mut connection = Connection::open(address);
        connection.run(self.shape.create_indexes(collection, None));
        let historic = |position| self.document(self.id(position), self.time(position), position);
        let batch = LOAD_BATCH_BYTES / historic(0).as_bytes().len();
        for start in (0..self.len()).step_by(batch) {
            let documents = (start..self.len()).take(batch).map(historic).collect();
            connection.run(Command::insert(collection, documents));
        }
    }

    fn id(&self, position: u64) -> RawBson {
        if self.shape == Shape::Session {
            return random_text(position, 1).into();
        }
        let seconds = (self.time(position).timestamp_millis() / 1000) as u32;
        let mut bytes = [0; 12];
        bytes[..4].copy_from_slice(&seconds.to_be_bytes());
        bytes[4..].copy_from_slice(&position.to_be_bytes());
        ObjectId::from_bytes(bytes).into()
    }

    fn document(&self, id: RawBson, time: DateTime, seed: u64) -> RawDocumentBuf {
        rawdoc! {
            "_id": id,
            "ts": time,
            "user": self.user(seed),
            "service": (seed % SERVICES) as i32,
            "token": token(seed),
            "hits": 0,
            "text": self.text.as_str(),
        }
    }
}

fn scatter(n: u64, bound: u64) -> u64 {
    n % bound * SCATTER % bound
}

fn token(seed: u64) -> String {
    random_text(seed, 2)
}

fn random_text(seed: u64, stream: u64) -> String {
    let half = |half: u8| BuildHasherDefault::<DefaultHasher>::new().hash_one((seed, stream, half));
    format!("{:016x}{:016x}", half(0), half(1))
}
