//! One mongod with HAProxy and the proxy before it. Each dataset is stored twice: as a plain
//! collection, and under a longer name as a rolling one.

use std::time::Duration;

use bson::doc;

use crate::command::{Command, DATABASE};
use crate::connection::Connection;
use crate::dataset::{Dataset, PERIODS};
use crate::hops::Server;
use crate::measure::Peer;
use crate::procfs::CpuClock;
use crate::support::{Config, Process, Proxy, Spec, Upstream, eventually_within};

/// Enough for every dataset but that of the `memory` group to stay in the cache.
pub const CACHE_GB: f64 = 4.0;
const ROLLING: &str = "rolling_";

pub struct Lab {
    pub upstream: Upstream,
    pub haproxy: Server,
    pub proxy: Proxy,
    config: Config,
}

impl Lab {
    /// With a rule that suits [`Dataset`].
    pub async fn start() -> Self {
        Self::with_rule(&format!("{PERIODS}d"), "1d").await
    }

    pub async fn with_rule(retention: &str, period: &str) -> Self {
        let spec = Spec { cache_gb: CACHE_GB, ..Spec::replica_set(1) };
        let upstream = Upstream::start(spec).await;
        let config = Config::new(&upstream.uri(), "mongoroll").rule(
            &format!("{DATABASE}.{ROLLING}*"),
            &[("time_field", "ts"), ("retention", retention), ("period", period)],
        );
        Self {
            haproxy: Server::haproxy(upstream.address()).await,
            proxy: Proxy::start(&config).await,
            upstream,
            config,
        }
    }

    pub async fn restart_proxy(&mut self) {
        self.proxy = Proxy::start(&self.config).await;
    }

    pub fn mongod(&self) -> &Process {
        self.upstream.processes().next().expect("a member")
    }

    pub fn connect_directly(&self) -> Connection {
        Connection::open(self.upstream.address())
    }

    /// The plain collection, behind HAProxy.
    pub fn plain(&self, dataset: &Dataset) -> Peer<'_> {
        Peer::behind(&self.haproxy, dataset.name)
    }

    /// The rolling collection, through the proxy.
    pub fn rolling(&self, dataset: &Dataset) -> Peer<'_> {
        Peer {
            address: self.proxy.address(),
            collection: format!("{ROLLING}{}", dataset.name),
            hop: Some(self.proxy.process()),
        }
    }

    pub async fn load(&self, datasets: &[&Dataset]) {
        for dataset in datasets {
            dataset.load(self.upstream.address(), dataset.name);
            self.load_rolling(dataset);
        }
        self.settle().await;
    }

    pub fn load_rolling(&self, dataset: &Dataset) {
        dataset.load(self.proxy.address(), &self.rolling(dataset).collection);
        let periods = self.periods(dataset);
        assert_eq!(periods.len() as u64, PERIODS, "the data lies in {periods:?}");
    }

    /// The collections that hold the rolling collection's documents, oldest first.
    pub fn periods(&self, dataset: &Dataset) -> Vec<String> {
        let mut connection = self.connect_directly();
        let pattern = format!("^{}(_p|$)", self.rolling(dataset).collection);
        let list = doc! { "listCollections": 1, "filter": { "name": { "$regex": pattern } } };
        let reply = connection.run(Command::new(list));
        let listed = reply.get_document("cursor").and_then(|cursor| cursor.get_array("firstBatch"));
        let mut names: Vec<String> = (listed.expect("a listing").iter())
            .filter_map(|entry| Some(entry.as_document()?.get_str("name").ok()?.into()))
            .collect();
        names.retain(|name| {
            let counted = connection.run(Command::new(doc! { "count": name }));
            counted.get_i32("n").expect("a count") > 0
        });
        names.sort();
        names
    }

    /// Waits out the checkpoint, and whatever the proxy still has to learn about its periods.
    pub async fn settle(&self) {
        const GLANCE: Duration = Duration::from_millis(500);
        self.connect_directly().run(Command::admin(doc! { "fsync": 1 }));
        eventually_within(Duration::from_secs(600), "the servers are idle", async || {
            let clocks = [self.mongod(), self.proxy.process()].map(CpuClock::start);
            tokio::time::sleep(GLANCE).await;
            clocks.iter().all(|clock| clock.elapsed() < GLANCE / 10)
        })
        .await;
    }

    /// How many commands the proxy has sent upstream.
    pub async fn backend_commands(&self) -> f64 {
        self.proxy.metrics().await.total("mongoroll_backend_commands_total")
    }
}
