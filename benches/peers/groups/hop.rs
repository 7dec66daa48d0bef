//! What the hop itself costs on the commonest operations, beside HAProxy and mongos.

use bson::doc;

use crate::command::{Command, Expect};
use crate::connection::Connection;
use crate::dataset::{Dataset, PERIODS, SMALL, Shape};
use crate::hops::Cluster;
use crate::lab::{CACHE_GB, Lab};
use crate::measure::{Peer, Workload, compare};
use crate::report::{print_row, print_table};

pub async fn run() {
    let lab = Lab::start().await;
    let cluster = Cluster::start(CACHE_GB).await;
    let events = Dataset::new("events", Shape::Event, 10_000, SMALL);
    events.load(&cluster.mongos.address, events.name);
    Connection::open(&cluster.shard.address).run(Command::admin(doc! { "fsync": 1 }));
    lab.load(&[&events]).await;

    let haproxy = lab.plain(&events);
    let direct = Peer { address: lab.upstream.address(), hop: None, ..haproxy.clone() };
    let mongos = Peer::behind(&cluster.mongos, events.name);
    let rolling = lab.rolling(&events);
    let relayed = Peer { collection: events.name.into(), ..rolling.clone() };

    let find = Workload::new(|name, n| Command::find_one(name, events.by_id(events.any(n))));
    let latest = Workload::new(|name, _| {
        Command::new(doc! { "find": name, "filter": {}, "sort": { "ts": -1 }, "limit": 50 })
            .expecting(Expect::found(50, doc! { "ts": events.time(events.len() - 1) }))
    });
    let update =
        Workload::new(|name, n| Command::update_one(name, events.by_id(events.any(n)), doc! { "$inc": { "hits": 1 } }));
    let insert = Workload::new(|name, _| Command::insert(name, events.new_documents(1)));
    let rows = [
        ("Relay (find on a plain collection)", &relayed, &find),
        ("Find by `_id`", &rolling, &find),
        ("Latest 50", &rolling, &latest),
        ("Update by `_id`", &rolling, &update),
        ("Insert", &rolling, &insert),
    ];

    print_table(
        "Operations per second",
        &format!(
            "{PERIODS} periods of {} events with three secondary indexes. The other peers have \
             them in one collection.",
            events.per_period
        ),
        &["Connections", "Direct", "HAProxy", "mongos", "mongoroll", "÷ HAProxy", "÷ mongos"],
    );
    let mut cpu_rows = Vec::new();
    for (work, proxy, workload) in rows {
        for connections in [1, 16] {
            let peers = [&direct, &haproxy, &mongos, proxy].map(|peer| (peer, workload));
            let figures = compare(connections, &peers);
            let work = format!("{work} | {connections}");
            let speeds = with_ratios([1, 2, 3].map(|peer| figures[peer].per_second));
            print_row(&work, &[&[figures[0].per_second], &speeds[..]].concat());
            cpu_rows.push((work, [1, 2, 3].map(|peer| figures[peer].hop_cpu_micros)));
        }
    }

    print_table(
        "CPU of the hop per operation, µs",
        "User and system time of the process in between, in the same rounds.",
        &["Connections", "HAProxy", "mongos", "mongoroll", "÷ HAProxy", "÷ mongos"],
    );
    for (work, figures) in cpu_rows {
        print_row(&work, &with_ratios(figures));
    }
}

fn with_ratios([haproxy, mongos, proxy]: [f64; 3]) -> [f64; 5] {
    [haproxy, mongos, proxy, proxy / haproxy, proxy / mongos]
}
