//! A database of one kind, a proxy before it, and the collections that are compared there.

use std::time::Duration;

use bson::doc;

use crate::command::{Command, DATABASE};
use crate::connection::Connection;
use crate::dataset::{Dataset, Shape};
use crate::hops::Cluster;
use crate::mongod::{CACHE_GB, Mongod, SPEC};
use crate::proxy::Proxy;
use crate::support::{Config, Process, Spec, relay};

pub const PERIOD: Duration = Duration::from_secs(3);
/// With this, a period is dropped before the next one closes, so each measured period has one roll and one drop.
pub const RETENTION: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Deployment {
    ReplicaSet,
    /// A replica set 10 ms away, from the proxy and from the peer's clients.
    Distant,
    Standalone,
    /// One shard behind a mongos, with each collection sharded by its hashed `_id`.
    Sharded,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Store {
    Ttl,
    TimeSeries,
    Rolling,
}

impl Store {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ttl => "TTL index",
            Self::TimeSeries => "time series",
            Self::Rolling => "mongoroll",
        }
    }
}

enum Database {
    Mongod(Mongod),
    Cluster(Cluster),
}

pub struct Site {
    pub proxy: Proxy,
    /// Where clients and the proxy reach the database.
    address: String,
    /// The server that stores the documents, with no network in between.
    storage: String,
    database: Database,
}

impl Site {
    pub async fn start(deployment: Deployment, events: &Dataset) -> Self {
        let database = match deployment {
            Deployment::Sharded => Database::Cluster(Cluster::start(CACHE_GB).await),
            Deployment::Standalone => Database::Mongod(Mongod::start(Spec { members: 0, ..SPEC }).await),
            Deployment::ReplicaSet | Deployment::Distant => Database::Mongod(Mongod::start(SPEC).await),
        };
        let (mut address, storage) = match &database {
            Database::Mongod(mongod) => (mongod.address().to_owned(), mongod.address().to_owned()),
            Database::Cluster(cluster) => (cluster.mongos.address.clone(), cluster.shard.address.clone()),
        };
        if deployment == Deployment::Distant {
            address = relay::delayed(&address, Duration::from_millis(10));
        }
        Connection::open(&storage).run(Command::admin(doc! { "setParameter": 1, "ttlMonitorSleepSecs": 1 }));
        let [retention, period] = [RETENTION, PERIOD].map(|span| format!("{}s", span.as_secs()));
        let log = [("time_field", "timestamp"), ("retention", &retention), ("period", &period)];
        let config = Config::new(&format!("mongodb://{address}/?directConnection=true"), "mongoroll");
        let config = Dataset::with_rules(config, &[events]).rule(&format!("{DATABASE}.rolling_log*"), &log);
        Self { proxy: Proxy::start(&config).await, address, storage, database }
    }

    pub fn address(&self, store: Store) -> &str {
        if store == Store::Rolling { &self.proxy.server.address } else { &self.address }
    }

    pub fn processes(&self) -> Vec<&Process> {
        match &self.database {
            Database::Mongod(mongod) => vec![mongod.process()],
            Database::Cluster(cluster) => vec![&cluster.mongos.process, &cluster.shard.process],
        }
    }

    /// Makes an empty collection of events.
    pub fn create(&self, store: Store, collection: &str) {
        let mut connection = Connection::open(self.address(store));
        if store == Store::TimeSeries {
            let (series, seconds) = (doc! { "timeField": "ts", "metaField": "service" }, RETENTION.as_secs() as i64);
            connection
                .run(Command::new(doc! { "create": collection, "timeseries": series, "expireAfterSeconds": seconds }));
        }
        connection.run(Shape::Event.create_indexes(collection, (store == Store::Ttl).then_some(RETENTION)));
        if matches!(self.database, Database::Cluster(_)) {
            let shard = doc! { "shardCollection": format!("{DATABASE}.{collection}"), "key": { "_id": "hashed" } };
            connection.run(Command::admin(shard));
        }
    }

    /// Drops a collection and waits for a checkpoint, so that the next measurement inherits no work.
    pub fn discard(&self, store: Store, collection: &str) {
        Connection::open(self.address(store)).run(Command::new(doc! { "drop": collection }));
        Connection::open(&self.storage).run(Command::admin(doc! { "fsync": 1 }));
    }

    /// How many documents are on disk, expired or not.
    pub fn stored(&self) -> f64 {
        let statistics = Connection::open(&self.storage).run(Command::new(doc! { "dbStats": 1 }));
        statistics.get_i64("objects").expect("a number of objects") as f64
    }
}
