//! The documents. Each is a function of its position, so a workload knows the right answers.

use std::sync::LazyLock;
use std::time::Duration;

use bson::oid::ObjectId;
use bson::{Bson, DateTime, Document, RawBson, RawDocumentBuf, doc, rawdoc};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::command::{Command, DATABASE, Expect, Role};
use crate::measure::Peer;
use crate::settings::scaled;
use crate::support::Config;

pub const PERIODS: u64 = 30;
pub const SERVICES: u64 = 10;
pub const DAY: Duration = Duration::from_secs(86_400);
/// Lengths of the text field.
const SMALL: usize = 100;
pub const LARGE: usize = 16_000;

const LOAD_BATCH_BYTES: usize = 1_000_000;
/// A prime: multiplying by it scatters the numbers below any smaller bound without repeats.
const SCATTER: u64 = 2_147_483_647;
/// Each document takes its text from another place in this, so that pages compress no better than real ones.
static PROSE: LazyLock<String> = LazyLock::new(|| (0..32_768).map(|n| random_text(n, 0)).collect());

/// Every shape has an index on the time.
#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    /// An ObjectId.
    Line,
    /// An ObjectId, and three secondary indexes in all.
    Event,
    /// An ObjectId and a random unique key.
    Order,
    /// An ObjectId and a random key that is one of the rule's `lookup_keys`.
    Trace,
    /// A random string for `_id`.
    Session,
    /// A random string for `_id`, and the indexes of an event.
    Message,
}

impl Shape {
    pub fn create_indexes(self, collection: &str, ttl: Option<Duration>) -> Command {
        let mut time = doc! { "name": "ts", "key": { "ts": 1 } };
        if let Some(ttl) = ttl {
            time.insert("expireAfterSeconds", ttl.as_secs() as i64);
        }
        let user = doc! { "name": "user", "key": { "user": 1, "ts": 1 } };
        let unique = self == Self::Order;
        let token = doc! { "name": "token", "key": { "token": 1 }, "unique": unique };
        let indexes = match self {
            Self::Event | Self::Message => vec![time, user, token],
            Self::Line | Self::Session => vec![time],
            Self::Order | Self::Trace => vec![time, token],
        };
        Command::new(doc! { "createIndexes": collection, "indexes": indexes })
    }

    fn has_random_id(self) -> bool {
        matches!(self, Self::Session | Self::Message)
    }
}

/// A history, and the rule that keeps it. Every user has one document in each period.
pub struct Dataset {
    pub name: String,
    pub shape: Shape,
    pub periods: u64,
    pub per_period: u64,
    pub retention: Duration,
    period: Duration,
    text_bytes: usize,
    end_ms: i64,
}

impl Dataset {
    /// Small documents over [`PERIODS`] days that end now. `per_period` is the number at full scale.
    pub fn new(name: &str, shape: Shape, per_period: u64) -> Self {
        Self {
            name: name.into(),
            shape,
            periods: PERIODS,
            per_period: scaled(per_period).next_multiple_of(SERVICES),
            retention: DAY * PERIODS as u32,
            period: DAY,
            text_bytes: SMALL,
            end_ms: DateTime::now().timestamp_millis(),
        }
    }

    pub fn with_text(self, text_bytes: usize) -> Self {
        Self { text_bytes, ..self }
    }

    pub fn over(self, periods: u64, period: Duration) -> Self {
        Self { periods, period, retention: period * periods as u32, ..self }
    }

    pub fn kept_for(self, retention: Duration) -> Self {
        Self { retention, ..self }
    }

    pub fn ended(self, ago: Duration) -> Self {
        Self { end_ms: self.end_ms - ago.as_millis() as i64, ..self }
    }

    pub fn rolling_name(&self) -> String {
        format!("rolling_{}", self.name)
    }

    /// Each rule matches whatever begins with its dataset's rolling name.
    pub fn with_rules(config: Config, datasets: &[&Self]) -> Config {
        datasets.iter().fold(config, |config, dataset| {
            let [retention, period] = [dataset.retention, dataset.period].map(|span| format!("{}s", span.as_secs()));
            let room = (2 * dataset.periods).to_string();
            let mut keys = vec![("time_field", "ts"), ("retention", &retention), ("period", &period)];
            keys.extend((dataset.periods > PERIODS).then_some(("max_periods", room.as_str())));
            keys.extend((dataset.shape == Shape::Trace).then_some(("lookup_keys", r#"["token"]"#)));
            config.rule(&format!("{DATABASE}.{}*", dataset.rolling_name()), &keys)
        })
    }

    pub fn len(&self) -> u64 {
        self.periods * self.per_period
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
        let (period_ms, age) = (self.period.as_millis() as i64, self.periods - 1 - position / self.per_period);
        let start = (self.end_ms / period_ms - age as i64) * period_ms;
        let length = period_ms.min(self.end_ms - start);
        let offset = length * (position % self.per_period) as i64 / self.per_period as i64;
        DateTime::from_millis(start + offset)
    }

    /// Even. New documents have odd users, which lie among these in an index but match no query for them.
    pub fn user(&self, position: u64) -> i64 {
        2 * scatter(position, self.per_period) as i64
    }

    pub fn by_user(&self, position: u64) -> Document {
        doc! { "user": self.user(position) }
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
        let id = if self.shape.has_random_id() { random_text(seed, 1).into() } else { ObjectId::new().into() };
        self.document(id, time, self.user(seed) + 1, seed)
    }

    pub fn new_documents(&self, count: usize) -> Vec<RawDocumentBuf> {
        (0..count).map(|_| self.new_document(DateTime::now())).collect()
    }

    /// The history in batches, oldest first.
    pub fn history(&self) -> impl Iterator<Item = Vec<RawDocumentBuf>> {
        let historic = |position| self.document(self.id(position), self.time(position), self.user(position), position);
        let batch = LOAD_BATCH_BYTES / historic(0).as_bytes().len();
        (0..self.len()).step_by(batch).map(move |start| (start..self.len()).take(batch).map(historic).collect())
    }

    /// Creates the indexes first, so that every peer's have grown as a live collection's do.
    pub fn load(&self, peer: &Peer) {
        let mut connection = peer.connect();
        connection.run(self.shape.create_indexes(&peer.collection, None));
        for documents in self.history() {
            connection.run(Command { role: Role::Plain, ..Command::insert(&peer.collection, documents) });
        }
    }

    /// The answer to a find of the latest 50, until something is inserted.
    pub fn latest_50(&self) -> Expect {
        Expect::found(50, doc! { "ts": self.time(self.len() - 1) })
    }

    fn id(&self, position: u64) -> RawBson {
        if self.shape.has_random_id() {
            return random_text(position, 1).into();
        }
        let seconds = (self.time(position).timestamp_millis() / 1000) as u32;
        let mut bytes = [0; 12];
        bytes[..4].copy_from_slice(&seconds.to_be_bytes());
        bytes[4..].copy_from_slice(&position.to_be_bytes());
        ObjectId::from_bytes(bytes).into()
    }

    fn document(&self, id: RawBson, time: DateTime, user: i64, seed: u64) -> RawDocumentBuf {
        let text_start = scatter(seed, (PROSE.len() - self.text_bytes) as u64) as usize;
        rawdoc! {
            "_id": id,
            "ts": time,
            "user": user,
            "service": (seed % SERVICES) as i32,
            "token": token(seed),
            "hits": 0,
            "text": &PROSE[text_start..][..self.text_bytes],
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
    format!("{:032x}", xxh3_128_with_seed(&seed.to_le_bytes(), stream))
}
