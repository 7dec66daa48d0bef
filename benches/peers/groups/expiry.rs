//! What it costs the server to be rid of a million documents, by a TTL index and as one period.
//!
//! The proxy is charged with all that a period costs: the roll that closes it, its zone and key
//! filters, the catalog's writes and the drop. The documents have expired before they are loaded,
//! so that all of this follows at once on the first fresh one. Each peer has its own mongod, and
//! its bill runs from one checkpoint to another. mongod unlinks a dropped collection's files some
//! minutes later, which is left out.
//!
//! An automatic key filter is built only where live documents are looked up, so it is billed on
//! another mongod, and added to the cost of the same documents with ObjectIds.
//!
//! Delete events are billed on one more, on which a change stream has been opened. The stream is read only after the
//! bill, since the TTL index's bill has no reader either.

use std::time::Duration;

use bson::{Document, doc};
use futures_util::{StreamExt, TryStreamExt, future::join_all};
use mongodb::{Client, change_stream::event::OperationType};

use crate::command::{Command, DATABASE};
use crate::dataset::{DAY, Dataset, Shape};
use crate::hops::Server;
use crate::lab::Lab;
use crate::measure::{Peer, in_parallel};
use crate::mongod::{Mongod, SPEC};
use crate::procfs::{CpuClock, written_bytes};
use crate::report::Table;
use crate::selection::Selection;
use crate::settings::scaled;
use crate::summary::{Summary, Target};
use crate::support::eventually_within;

const DOCUMENTS: u64 = 1_000_000;
const PATIENCE: Duration = Duration::from_secs(900);
const WITH_OBJECT_IDS: &str = "Expiry with ObjectIds";
const WITH_LOOKUPS: &str = "Expiry with an automatic key filter";
const WITH_EVENTS: &str = "Expiry with delete events";
/// A period gets its filter after one lookup for so many documents.
const DOCUMENTS_PER_LOOKUP: u64 = 500;
const MEASURES: [&str; 3] = ["server CPU", "oplog", "disk writes"];

/// Each of [`MEASURES`], in ms or kB.
type Bill = [f64; 3];

struct Pair {
    dataset: Dataset,
    lab: Lab,
    ttl: Mongod,
    ttl_hop: Server,
}

pub async fn run(selection: &Selection, summary: &Summary) {
    let rows = [(WITH_OBJECT_IDS, Shape::Event, 0.001), ("Expiry with random ids", Shape::Message, 0.02)];
    let [with_lookups, with_events] = [WITH_LOOKUPS, WITH_EVENTS].map(|work| selection.wants(work));
    let is_wanted = |work| selection.wants(work) || ((with_lookups || with_events) && work == WITH_OBJECT_IDS);
    let rows: Vec<_> = rows.into_iter().filter(|row| is_wanted(row.0)).collect();
    let filter = if with_lookups { Some(build_automatic_filters().await) } else { None };
    let events = if with_events { Some(expire_with_events().await) } else { None };
    let pairs = join_all(rows.iter().map(|row| Pair::start(row.1))).await;
    let loads = pairs.iter().flat_map(|pair| pair.peers().map(|peer| (&pair.dataset, peer)));
    in_parallel(loads, |(dataset, peer)| dataset.load(&peer));
    for pair in &pairs {
        pair.ttl.settle(&[]).await;
        pair.lab.settle(&pair.dataset).await;
    }

    let mut by_proxy = Vec::new();
    for pair in &pairs {
        by_proxy.push((pair.expire_by_proxy().await, pair.expire_by_hand().await));
    }
    // A TTL monitor has one thread, and these take longest, so they run side by side.
    let by_ttl = join_all(pairs.iter().map(Pair::expire_by_ttl)).await;

    let mut table = Table::new(
        "The cost of expiry",
        &format!(
            "{} documents with three secondary indexes. The proxy has them in one period, and is charged \
             with closing it, building its key filters and dropping it. Each figure includes a checkpoint.",
            scaled(DOCUMENTS)
        ),
        &["Server CPU, ms", "Oplog, kB", "Disk writes, kB"],
    );
    for (((work, _, share), (proxy, by_hand)), ttl) in rows.into_iter().zip(by_proxy).zip(by_ttl) {
        table.row(&format!("{work}: TTL index"), &ttl);
        table.row(&format!("{work}: mongoroll"), &proxy);
        table.row(&format!("{work}: rolling by hand"), &by_hand);
        judge(summary, work, proxy, ttl, share);
        summary.headline(&format!("{work}, server CPU"), "a TTL index", ttl[0] / proxy[0]);
        if let Some((built, bytes_per_key)) = filter.filter(|_| work == WITH_OBJECT_IDS) {
            let total = std::array::from_fn(|at| proxy[at] + built[at]);
            table.row(&format!("{WITH_LOOKUPS}: mongoroll"), &total);
            judge(summary, WITH_LOOKUPS, total, ttl, 0.05);
            summary.judge(WITH_LOOKUPS, "bytes of the proxy's memory for a key", bytes_per_key, Target::AtMost(2.5));
        }
        if let Some(watched) = events.filter(|_| work == WITH_OBJECT_IDS) {
            table.row(&format!("{WITH_EVENTS}: mongoroll"), &watched);
            for (at, share) in [0.1, 1.0 / 3.0].into_iter().enumerate() {
                let measure = format!("{} ÷ a TTL index's", MEASURES[at]);
                summary.judge(WITH_EVENTS, &measure, watched[at] / ttl[at], Target::AtMost(share));
            }
        }
    }
}

fn judge(summary: &Summary, work: &str, proxy: Bill, ttl: Bill, share: f64) {
    for (at, measure) in MEASURES.iter().enumerate() {
        summary.judge(work, &format!("{measure} ÷ a TTL index's"), proxy[at] / ttl[at], Target::AtMost(share));
    }
}

/// The bill for the filters of one field, from the lookup that calls for them, and their bytes for each key.
/// The documents lie in two closed periods, since a lookup that touches fewer than three is not counted.
async fn build_automatic_filters() -> (Bill, f64) {
    let dataset = Dataset::new("events", Shape::Event, DOCUMENTS / 2).over(2, DAY).ended(DAY).kept_for(30 * DAY);
    let lab = Lab::start(&[&dataset]).await;
    lab.load_rolling(&dataset).await;
    let peer = lab.rolling(&dataset);
    let mut connection = peer.connect();
    connection.run(Command::insert(&peer.collection, dataset.new_documents(1)));
    lab.mongod.settle(&[lab.proxy.process()]).await;
    let mut look_up =
        || _ = connection.run(Command::new(doc! { "find": &peer.collection, "filter": { "token": "none" } }));
    (1..dataset.per_period / DOCUMENTS_PER_LOOKUP).for_each(|_| look_up());
    let built = async || lab.proxy.metric("key_filters_built_total").await;
    assert_eq!(built().await, 0.0, "filters before they pay");
    let build = async {
        let are_built = async || {
            look_up();
            tokio::time::sleep(Duration::from_millis(100)).await;
            built().await == 2.0
        };
        eventually_within(PATIENCE, "the filters are built", are_built).await;
    };
    (bill(&lab.mongod, build).await, lab.proxy.metric("key_filter_bytes").await / dataset.len() as f64)
}

fn expired_period(shape: Shape) -> Dataset {
    Dataset::new("events", shape, DOCUMENTS).over(1, DAY).ended(3 * DAY)
}

/// Inserts a fresh document, and waits until the period that this closes has been dropped.
async fn roll_and_drop(lab: &Lab, dataset: &Dataset) {
    let peer = lab.rolling(dataset);
    peer.connect().run(Command::insert(&peer.collection, dataset.new_documents(1)));
    let dropped = async || lab.proxy.metric("periods_dropped_total").await > 0.0;
    eventually_within(PATIENCE, "the period is dropped", dropped).await;
}

/// The bill for a period of a watched collection. Panics unless the stream then has an event for each document.
async fn expire_with_events() -> Bill {
    let dataset = expired_period(Shape::Event);
    let lab = Lab::start(&[&dataset]).await;
    lab.load_rolling(&dataset).await;
    lab.mongod.settle(&[lab.proxy.process()]).await;
    let uri = format!("mongodb://{}/?directConnection=true", lab.proxy.server.address);
    let client = Client::with_uri_str(uri).await.expect("a valid connection string");
    let stream = client.database(DATABASE).collection::<Document>(&dataset.rolling_name()).watch().await;
    let stream = stream.expect("open a change stream");
    let bill = bill(&lab.mongod, roll_and_drop(&lab, &dataset)).await;

    let events = stream.take(dataset.len() as usize + 1);
    let deletes = events
        .try_fold(0, async |deletes, event| Ok(deletes + u64::from(event.operation_type == OperationType::Delete)));
    let deletes = tokio::time::timeout(PATIENCE, deletes).await.expect("all events").expect("read the stream");
    assert_eq!(deletes, dataset.len(), "delete events");
    bill
}

impl Pair {
    async fn start(shape: Shape) -> Self {
        let dataset = expired_period(shape);
        let rules = [&dataset];
        let (lab, ttl) = tokio::join!(Lab::start(&rules), Mongod::start(SPEC));
        ttl.expire_every_second().await;
        Self { ttl_hop: Server::haproxy(ttl.address()).await, dataset, lab, ttl }
    }

    fn peers(&self) -> [Peer<'_>; 2] {
        [self.lab.rolling(&self.dataset), Peer::behind(&self.ttl_hop, &self.dataset.name)]
    }

    fn insert_fresh(&self, peer: &Peer) {
        peer.connect().run(Command::insert(&peer.collection, self.dataset.new_documents(1)));
    }

    async fn expire_by_proxy(&self) -> Bill {
        let mongod = &self.lab.mongod;
        let bill = self.checked_bill(mongod, roll_and_drop(&self.lab, &self.dataset)).await;
        let filters = doc! { "op": "i", "ns": "mongoroll.filters" };
        let built = mongod.oplog().count_documents(filters).await.expect("read the oplog") > 0;
        assert_eq!(built, self.dataset.shape == Shape::Message, "whether a key filter was built");
        bill
    }

    /// The least that any way of rolling costs: make the next collection, and drop the last.
    async fn expire_by_hand(&self) -> Bill {
        let mongod = Mongod::start(SPEC).await;
        let hop = Server::haproxy(mongod.address()).await;
        let [old, new] = ["old", "new"].map(|name| Peer::behind(&hop, name));
        self.dataset.load(&old);
        mongod.settle(&[]).await;
        let roll = async {
            new.connect().run(self.dataset.shape.create_indexes(&new.collection, None));
            self.insert_fresh(&new);
            old.connect().run(Command::new(doc! { "drop": &old.collection }));
        };
        self.checked_bill(&mongod, roll).await
    }

    async fn expire_by_ttl(&self) -> Bill {
        let [_, peer] = self.peers();
        let expire = async {
            self.insert_fresh(&peer);
            let index = doc! { "name": "ts", "expireAfterSeconds": self.dataset.retention.as_secs() as i64 };
            peer.connect().run(Command::new(doc! { "collMod": &peer.collection, "index": index }));
            let deleted = async || {
                // The server is charged for being asked, so it is asked seldom.
                tokio::time::sleep(Duration::from_millis(250)).await;
                self.ttl.stored().await == 1
            };
            eventually_within(PATIENCE, "the documents are deleted", deleted).await;
        };
        self.checked_bill(&self.ttl, expire).await
    }

    /// Panics unless `expire` leaves only the fresh document.
    async fn checked_bill(&self, mongod: &Mongod, expire: impl Future<Output = ()>) -> Bill {
        assert_eq!(mongod.stored().await, self.dataset.len(), "documents before expiry");
        let bill = bill(mongod, expire).await;
        assert_eq!(mongod.stored().await, 1, "documents after expiry");
        bill
    }
}

pub(super) async fn bill(mongod: &Mongod, work: impl Future<Output = ()>) -> Bill {
    mongod.checkpoint().await;
    let since = mongod.oplog_end().await;
    let (clock, written) = (CpuClock::start(mongod.process()), written_bytes(mongod.process()));
    work.await;
    mongod.checkpoint().await;
    let (cpu, written) = (clock.elapsed(), written_bytes(mongod.process()) - written);
    let logged = mongod.oplog_bytes(since).await;
    [cpu.as_secs_f64() * 1e3, logged / 1e3, written as f64 / 1e3]
}
