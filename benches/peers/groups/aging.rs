//! The disk that `compression` and `index_retention` save on a month of requests, and what reads of old days then cost.

use std::time::Duration;

use bson::{Bson, DateTime, Document, RawDocumentBuf, doc, oid::ObjectId, rawdoc};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::command::{Command, Role};
use crate::dataset::DAY;
use crate::lab::Lab;
use crate::measure::{Contest, Parity, Peer, Workload, in_parallel};
use crate::mongod::{Mongod, SPEC};
use crate::read::sum;
use crate::report::Table;
use crate::selection::Selection;
use crate::settings::scaled;
use crate::support::eventually_within;

const DAYS: u64 = 30;
/// The periods of the last seven days, and the open one, keep all indexes.
const OLD_DAYS: u64 = DAYS - 8;
const USERS: u64 = 5_000;
const BATCH: usize = 4_000;
const RETENTION_SECONDS: i64 = 31 * 86_400;
const CHEAPER: [(&str, &str); 2] =
    [("compression", "zstd"), ("index_retention", r#"{ user = "7d", path = "7d", trace = "7d" }"#)];

/// The collections, and what the tables call them.
const STORES: [(&str, &str); 4] = [
    ("cheaper", "mongoroll with both keys"),
    ("rolling", "mongoroll"),
    ("ttl", "TTL collection"),
    ("series", "Time series"),
];

/// A web server's log that ends now. Each request is a function of its position.
struct Log {
    per_day: u64,
    now: i64,
}

fn draw(position: u64, field: u64) -> u64 {
    xxh3_64_with_seed(&position.to_le_bytes(), field)
}

fn user(position: u64) -> String {
    format!("user{}", draw(position, 0) % USERS)
}

fn trace(position: u64) -> String {
    format!("{:016x}", draw(position, 1))
}

impl Log {
    fn len(&self) -> u64 {
        DAYS * self.per_day
    }

    fn time(&self, position: u64) -> DateTime {
        let day = DAY.as_millis() as i64;
        let start = (self.now / day - (DAYS - 1 - position / self.per_day) as i64) * day;
        DateTime::from_millis(
            start + day.min(self.now - start) * (position % self.per_day) as i64 / self.per_day as i64,
        )
    }

    fn request(&self, position: u64) -> RawDocumentBuf {
        let pick = |field, choices: &[&'static str]| choices[draw(position, field) as usize % choices.len()];
        let (time, mut id) = (self.time(position), [0; 12]);
        id[..4].copy_from_slice(&((time.timestamp_millis() / 1000) as u32).to_be_bytes());
        id[4..].copy_from_slice(&position.to_be_bytes());
        rawdoc! {
            "_id": ObjectId::from_bytes(id),
            "ts": time,
            "service": pick(2, &["checkout", "search", "accounts", "gateway", "billing"]),
            "user": user(position),
            "trace": trace(position),
            "method": pick(3, &["GET", "GET", "POST", "PUT"]),
            "path": format!("/api/v2/{}/{}", pick(4, &["orders", "items", "carts"]), draw(position, 5) % 20_000),
            "status": if draw(position, 6).is_multiple_of(50) { 500 } else { 200 },
            "millis": (draw(position, 7) % 250) as i32,
            "agent": format!("Mozilla/5.0 (X11; Linux x86_64) Gecko/20100101 Firefox/{}.0", 90 + draw(position, 8) % 50),
        }
    }

    /// Creates the indexes first, so that they have grown as a live collection's do.
    fn load(&self, peer: &Peer) {
        let (mut connection, name) = (peer.connect(), peer.collection.as_str());
        let mut time = doc! { "name": "ts", "key": { "ts": 1 } };
        match name {
            "ttl" => drop(time.insert("expireAfterSeconds", RETENTION_SECONDS)),
            "series" => {
                let series = doc! { "timeField": "ts", "metaField": "service", "granularity": "minutes" };
                let create = doc! { "create": name, "timeseries": series, "expireAfterSeconds": RETENTION_SECONDS };
                connection.run(Command::new(create));
            }
            _ => {}
        }
        let by_time = |field: &str| doc! { "name": field, "key": { field: 1, "ts": -1 } };
        let indexes = [time, by_time("user"), by_time("path"), doc! { "name": "trace", "key": { "trace": 1 } }];
        connection.run(Command::new(doc! { "createIndexes": name, "indexes": indexes }));
        for start in (0..self.len()).step_by(BATCH) {
            let requests = (start..self.len()).take(BATCH).map(|position| self.request(position)).collect();
            connection.run(Command { role: Role::Plain, ..Command::insert(name, requests) });
        }
    }

    /// A filter for the day that has `position`.
    fn day_of(&self, position: u64) -> Document {
        let first = position - position % self.per_day;
        doc! { "ts": { "$gte": self.time(first), "$lte": self.time(first + self.per_day - 1) } }
    }

    fn old(&self, n: u64) -> u64 {
        draw(n, 9) % (OLD_DAYS * self.per_day)
    }

    fn recent(&self, n: u64) -> u64 {
        self.len() - 1 - draw(n, 9) % (7 * self.per_day)
    }

    fn user_on_day(&self, position: u64) -> Document {
        self.day_of(position).into_iter().chain(doc! { "user": user(position) }).collect()
    }
}

/// The pipeline of the `n`th read of a kind.
type Pipeline = fn(&Log, u64) -> Vec<Document>;

/// A time-series collection gives fields in another order, so the rows have only one.
fn ids(filter: Document) -> Vec<Document> {
    vec![doc! { "$match": filter }, doc! { "$project": { "_id": 1 } }]
}

const READS: [(&str, Pipeline); 5] = [
    ("One user on a recent day", |log, n| ids(log.user_on_day(log.recent(n)))),
    ("One user on an old day", |log, n| ids(log.user_on_day(log.old(n)))),
    ("One user over the month", |_, n| ids(doc! { "user": user(n) })),
    ("An old request by its trace id", |log, n| ids(doc! { "trace": trace(log.old(n)) })),
    ("Requests by status on an old day, not cached", |log, n| {
        // No two reads are alike, so that the proxy's cache answers none.
        vec![
            doc! { "$match": log.day_of(log.old(n)) },
            doc! { "$match": { "millis": { "$ne": -1 - n as i64 } } },
            sum("$status", 1),
        ]
    }),
];

async fn names_of(lab: &Lab, store: &str) -> Vec<String> {
    let pattern = doc! { "name": { "$regex": format!("^{store}(_p|$)") } };
    lab.mongod.database().list_collection_names().filter(pattern).await.expect("list the collections")
}

/// The sum of a figure of `collStats` over a collection and its periods.
async fn total(lab: &Lab, store: &str, figure: &str) -> f64 {
    let mut total = 0.0;
    for name in names_of(lab, store).await {
        let stats = lab.mongod.database().run_command(doc! { "collStats": name }).await.expect("collStats");
        total += match stats.get(figure) {
            Some(Bson::Int32(number)) => f64::from(*number),
            Some(Bson::Int64(number)) => *number as f64,
            other => other.and_then(Bson::as_f64).expect("a number"),
        };
    }
    total
}

pub async fn run(selection: &Selection) {
    let wants_disk = selection.wants("Disk taken by a month of requests");
    let reads: Vec<_> = READS.into_iter().filter(|(work, _)| selection.wants(work)).collect();
    if !wants_disk && reads.is_empty() {
        return;
    }
    let log = Log { per_day: scaled(400_000 / DAYS + 1), now: DateTime::now().timestamp_millis() };
    let rule = [("time_field", "ts"), ("retention", "31d"), ("period", "1d")];
    let lab = Lab::configured(Mongod::start(SPEC).await, |config| {
        config.rule("*.rolling", &rule).rule("*.cheaper", &[&rule[..], &CHEAPER].concat())
    })
    .await;
    let peers = STORES.map(|(name, _)| match name {
        "ttl" | "series" => Peer::behind(&lab.haproxy, name),
        _ => Peer::behind(&lab.proxy.server, name),
    });
    in_parallel(&peers, |peer| log.load(peer));
    let dropped = async || total(&lab, "rolling", "nindexes").await - total(&lab, "cheaper", "nindexes").await;
    let have_aged = async || dropped().await >= 3.0 * OLD_DAYS as f64;
    eventually_within(Duration::from_secs(120), "the old periods have lost their indexes", have_aged).await;
    lab.mongod.settle(&[lab.proxy.process()]).await;

    let note = format!(
        "{} requests over {DAYS} days, with indexes on the time, the user, the path and the trace id. \"Both keys\" \
         are `compression = \"zstd\"` and an `index_retention` of 7 days for the last three.",
        log.len()
    );
    let mut table = Table::new("Disk, MB", &note, &["Data", "Indexes", "Both"]);
    for (name, title) in STORES.into_iter().filter(|_| wants_disk) {
        let (data, indexes) = (total(&lab, name, "storageSize").await, total(&lab, name, "totalIndexSize").await);
        table.row(title, &[data, indexes, data + indexes].map(|bytes| bytes / 1e6));
    }

    let note = "One connection, with all data in the cache. Lookups by trace id are timed once they have got their key filters.";
    let mut table = Table::new("Reads of old days, ms", note, &STORES.map(|(_, title)| title));
    for (work, pipeline) in reads {
        let workload = Workload::new(|collection, n| Command::aggregate(collection, pipeline(&log, n)));
        if work.contains("trace id") {
            for peer in &peers[..2] {
                let mut connection = peer.connect();
                (0..60).for_each(|n| drop(connection.run(Command::aggregate(&peer.collection, pipeline(&log, n)))));
            }
            lab.mongod.settle(&[lab.proxy.process()]).await;
        }
        let sides = peers.each_ref().map(|peer| (peer, &workload));
        let figures = Contest::new(1, Parity::Answers { sorted_by: None }, &sides).in_rounds(5).run().await;
        table.row(work, &figures.iter().map(|figures| figures.micros() / 1000.0).collect::<Vec<_>>());
    }
}
