//! The database, and what is asked of it directly, outside the measured work.

use std::time::{Duration, Instant};

use bson::{Document, Timestamp, doc};
use futures_util::TryStreamExt;
use mongodb::{Client, Collection, Database};

use crate::command::DATABASE;
use crate::procfs::CpuClock;
use crate::read::sum;
use crate::support::{Process, Spec, Upstream};

/// Enough for every dataset but that of the `memory` group to stay in the cache.
pub const CACHE_GB: f64 = 4.0;
pub const SPEC: Spec = Spec { cache_gb: CACHE_GB, ..Spec::replica_set(1) };

pub struct Mongod {
    pub upstream: Upstream,
    pub client: Client,
}

impl Mongod {
    pub async fn start(spec: Spec) -> Self {
        let upstream = Upstream::start(spec).await;
        Self { client: upstream.client().await, upstream }
    }

    pub fn address(&self) -> &str {
        self.upstream.address()
    }

    pub fn process(&self) -> &Process {
        self.upstream.processes().next().expect("a member")
    }

    pub fn database(&self) -> Database {
        self.client.database(DATABASE)
    }

    pub async fn admin(&self, command: Document) -> Document {
        self.client.database("admin").run_command(command).await.expect("run a command")
    }

    pub async fn checkpoint(&self) {
        self.admin(doc! { "fsync": 1 }).await;
    }

    /// By default the TTL monitor runs once a minute, which is longer than a measurement.
    pub async fn expire_every_second(&self) {
        self.admin(doc! { "setParameter": 1, "ttlMonitorSleepSecs": 1 }).await;
    }

    /// How many documents are on disk, expired or not.
    pub async fn stored(&self) -> u64 {
        let statistics = self.database().run_command(doc! { "dbStats": 1 }).await.expect("dbStats");
        statistics.get_i64("objects").expect("a number of objects") as u64
    }

    pub fn oplog(&self) -> Collection<Document> {
        self.client.database("local").collection("oplog.rs")
    }

    pub async fn oplog_end(&self) -> Timestamp {
        let last = self.oplog().find_one(doc! {}).sort(doc! { "$natural": -1 }).await.expect("read the oplog");
        last.and_then(|entry| entry.get_timestamp("ts").ok()).expect("an entry")
    }

    pub async fn oplog_bytes(&self, since: Timestamp) -> f64 {
        let size = doc! { "$toDouble": { "$bsonSize": "$$ROOT" } };
        let pipeline = [doc! { "$match": { "ts": { "$gt": since } } }, sum(0, size)];
        let total = self.oplog().aggregate(pipeline).await.expect("read the oplog").try_next().await;
        total.expect("read the oplog").map_or(0.0, |total| total.get_f64("n").expect("a total"))
    }

    /// Waits out the checkpoint, and whatever this server and `others` still have to do.
    pub async fn settle(&self, others: &[&Process]) {
        const GLANCE: Duration = Duration::from_millis(300);
        const PATIENCE: Duration = Duration::from_secs(20);
        self.checkpoint().await;
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            let clocks: Vec<_> = others.iter().copied().chain([self.process()]).map(CpuClock::start).collect();
            tokio::time::sleep(GLANCE).await;
            if clocks.iter().all(|clock| clock.elapsed() < GLANCE / 10) {
                return;
            }
        }
        eprintln!("The servers are still busy after {PATIENCE:?} without a request.");
    }
}
