//! What the hop itself costs on the commonest operations, beside HAProxy and mongos.

use bson::doc;

use crate::command::Command;
use crate::connection::Connection;
use crate::cores::Separation;
use crate::dataset::{Dataset, PERIODS};
use crate::hops::Cluster;
use crate::lab::assert_same_writes;
use crate::measure::{Contest, Parity, Peer, Workload};
use crate::mongod::CACHE_GB;
use crate::report::Table;
use crate::selection::Selection;
use crate::stock::Stock;
use crate::summary::{Summary, Target};
use crate::workloads::{find_by_id, insert, latest_50, update_by_id};

/// Throughput has its targets at this many connections.
const BUSY: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Relay,
    Find,
    Latest,
    Update,
    Insert,
}

impl Work {
    /// Reads come first, while every peer has the same documents.
    const ALL: [Self; 5] = [Self::Relay, Self::Find, Self::Latest, Self::Update, Self::Insert];

    fn name(self, connections: usize) -> String {
        let work = ["Relay", "Find by `_id`", "Latest 50", "Update by `_id`", "Insert"][self as usize];
        format!("{work}, {connections} connection{}", if connections == 1 { "" } else { "s" })
    }

    fn on(self, events: &Dataset) -> (Workload<'_>, Parity) {
        match self {
            Self::Relay | Self::Find => (find_by_id(events), Parity::Answers { sorted_by: None }),
            Self::Latest => (latest_50(events), Parity::Answers { sorted_by: Some("ts") }),
            Self::Update => (update_by_id(events), Parity::Operations),
            Self::Insert => (insert(events, 1), Parity::Operations),
        }
    }
}

pub async fn run(selection: &Selection, stock: &Stock, summary: &Summary) {
    let all = Work::ALL.into_iter().flat_map(|work| [(work, 1), (work, BUSY)]);
    let rows: Vec<_> = all.filter(|(work, connections)| selection.wants(&work.name(*connections))).collect();
    if rows.is_empty() {
        return;
    }
    let events = &stock.events;
    let (cluster, lab) = tokio::join!(Cluster::start(CACHE_GB), stock.lab_with(events));
    let mongos = Peer::behind(&cluster.mongos, &events.name);
    events.load(&mongos);
    Connection::open(&cluster.shard.address).run(Command::admin(doc! { "fsync": 1 }));
    lab.mongod.settle(&[&cluster.shard.process]).await;
    let (plain, rolling) = (lab.plain(events), lab.rolling(events));
    let relayed = Peer::behind(&lab.proxy.server, &events.name);

    let hops = [lab.proxy.process(), &lab.haproxy.process, &cluster.mongos.process];
    let _separation = Separation::new(&hops, &[lab.mongod.process(), &cluster.shard.process]);

    let columns = ["HAProxy", "mongos", "mongoroll", "÷ HAProxy", "÷ mongos"];
    let note = format!(
        "{PERIODS} periods of {} events with three secondary indexes. The other peers have them in one \
         collection. To relay is to find by `_id` in that one through the proxy. The databases have half of \
         the cores, and the clients and hops the other half.",
        events.per_period
    );
    let mut speed_table = Table::new("Operations per second", &note, &columns);
    let mut cpu_rows = Vec::new();
    for (work, connections) in rows {
        let (name, (workload, parity)) = (work.name(connections), work.on(events));
        let proxy = if work == Work::Relay { &relayed } else { &rolling };
        let peers = [proxy, &plain, &mongos].map(|peer| (peer, &workload));
        let figures = Contest::new(connections, parity, &peers).run().await;
        let speed @ [.., to_plain, to_mongos] = with_ratios([0, 1, 2].map(|peer| figures[peer].per_second));
        let cpu @ [.., cpu_to_haproxy, cpu_to_mongos] = with_ratios([0, 1, 2].map(|peer| figures[peer].cpu_micros));
        speed_table.row(&name, &speed);

        summary.judge(&name, "CPU ÷ HAProxy's", cpu_to_haproxy, Target::AtMost(1.25));
        summary.judge(&name, "CPU ÷ mongos's", cpu_to_mongos, Target::AtMost(0.2));
        if connections == BUSY {
            summary.judge(&name, "speed ÷ plain", to_plain, Target::AtLeast(0.9));
            if work != Work::Latest {
                summary.judge(&name, "speed ÷ mongos", to_mongos, Target::AtLeast(2.0));
            }
            if matches!(work, Work::Find | Work::Insert) {
                summary.headline(&name, "plain", to_plain);
                summary.headline(&name, "mongos", to_mongos);
            }
        }
        cpu_rows.push((name, cpu));
    }
    assert_same_writes(&[&rolling, &plain, &mongos]);

    let note = "User and system time of the process in between, in the same rounds.";
    let mut cpu_table = Table::new("CPU of the hop per operation, µs", note, &columns);
    for (name, figures) in cpu_rows {
        cpu_table.row(&name, &figures);
    }
}

fn with_ratios([proxy, haproxy, mongos]: [f64; 3]) -> [f64; 5] {
    [haproxy, mongos, proxy, proxy / haproxy, proxy / mongos]
}
