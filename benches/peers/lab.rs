//! One mongod with HAProxy and the proxy before it. A dataset can be stored twice: as a plain
//! collection, and under a longer name as a rolling one.

use std::time::Duration;

use bson::{Document, doc};

use crate::command::Command;
use crate::dataset::Dataset;
use crate::hops::Server;
use crate::measure::Peer;
use crate::mongod::{Mongod, SPEC};
use crate::proxy::Proxy;
use crate::support::{Config, Signal, eventually, relay};

pub struct Lab {
    pub proxy: Proxy,
    pub haproxy: Server,
    pub mongod: Mongod,
    pub config: Config,
}

impl Lab {
    /// With a rule for each of `datasets`.
    pub async fn start(datasets: &[&Dataset]) -> Self {
        Self::configured(Mongod::start(SPEC).await, |config| Dataset::with_rules(config, datasets)).await
    }

    pub async fn configured(mongod: Mongod, configure: impl FnOnce(Config) -> Config) -> Self {
        let config = configure(Config::new(&mongod.upstream.uri(), "mongoroll"));
        let (proxy, haproxy) = tokio::join!(Proxy::start(&config), Server::haproxy(mongod.address()));
        Self { proxy, haproxy, mongod, config }
    }

    /// Starts both hops again, at the far end of a slow network.
    pub async fn across_network(self, each_way: Duration) -> Self {
        self.proxy.process().signal(Signal::TERM);
        eventually("the proxy ends", async || self.proxy.process().has_exited()).await;
        let (mongod, relay) = (&self.mongod, relay::delayed(self.mongod.address(), each_way));
        let upstream = format!("{}&directConnection=true", mongod.upstream.uri().replace(mongod.address(), &relay));
        let config = self.config.set("upstream", &upstream);
        let (proxy, haproxy) = tokio::join!(Proxy::start(&config), Server::haproxy(&relay));
        Self { proxy, haproxy, mongod: self.mongod, config }
    }

    /// The plain collection, behind HAProxy.
    pub fn plain(&self, dataset: &Dataset) -> Peer<'_> {
        Peer::behind(&self.haproxy, &dataset.name)
    }

    /// The rolling collection, through the proxy.
    pub fn rolling(&self, dataset: &Dataset) -> Peer<'_> {
        Peer::behind(&self.proxy.server, &dataset.rolling_name())
    }

    pub async fn load_rolling(&self, dataset: &Dataset) {
        dataset.load(&self.rolling(dataset));
        self.settle(dataset).await;
    }

    /// Waits until the servers are done with a dataset that was just loaded.
    pub async fn settle(&self, dataset: &Dataset) {
        self.mongod.settle(&[self.proxy.process()]).await;
        let periods = self.periods(dataset).await;
        assert_eq!(periods.len() as u64, dataset.periods, "the data lies in {periods:?}");
    }

    /// The collections that hold the rolling collection's documents, oldest first.
    pub async fn periods(&self, dataset: &Dataset) -> Vec<String> {
        let pattern = doc! { "name": { "$regex": format!("^{}_p", dataset.rolling_name()) } };
        let database = self.mongod.database();
        let mut periods = Vec::new();
        for name in database.list_collection_names().filter(pattern).await.expect("list the collections") {
            if database.collection::<Document>(&name).estimated_document_count().await.expect("count") > 0 {
                periods.push(name);
            }
        }
        periods.sort();
        periods
    }
}

/// Panics unless the peers have as many documents, which have been updated as often.
pub fn assert_same_writes(peers: &[&Peer]) {
    let tally = |peer: &&Peer| {
        let totals = doc! { "$group": { "_id": 0, "documents": { "$sum": 1 }, "updates": { "$sum": "$hits" } } };
        let reply = peer.connect().run(Command::aggregate(&peer.collection, vec![totals]));
        reply.get_document("cursor").and_then(|cursor| cursor.get_array("firstBatch")).expect("a batch").clone()
    };
    let tallies: Vec<_> = peers.iter().map(tally).collect();
    assert!(tallies.iter().all(|tally| *tally == tallies[0]), "the peers' data differ: {tallies:?}");
}
