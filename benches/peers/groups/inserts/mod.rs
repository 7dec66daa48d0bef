//! Small inserts from many connections, flat out, while the oldest data expires. The peer is connected directly.

mod load;
mod sample;
mod site;
mod winston;

use self::load::{Concern, Load, Outcome};
use self::site::{Deployment, PERIOD, RETENTION, Site, Store};
use crate::dataset::{Dataset, Shape};
use crate::report::Table;
use crate::selection::Selection;
use crate::settings::scaled;
use crate::summary::{Summary, Target};

#[derive(Clone, Copy)]
struct Row {
    name: &'static str,
    deployment: Deployment,
    load: Load,
    peer: Store,
    /// The least speed against the peer, where one is aimed at.
    target: Option<f64>,
    /// How many periods are measured, after one that fills the window.
    periods: u64,
}

/// Those of one deployment are together.
fn rows() -> Vec<Row> {
    let load = |connections, batch, concern| Load::Commands { connections, batch, concern };
    let stock = |connections, batch| load(connections, batch, Concern::Majority);
    let row =
        |name, load| Row { name, deployment: Deployment::ReplicaSet, load, peer: Store::Ttl, target: None, periods: 1 };
    let main = |name, load, target| Row { target, periods: 3, ..row(name, load) };
    let on = |deployment, row| Row { deployment, ..row };
    vec![
        main("Stock driver, one document, 64 connections", stock(64, 1), Some(3.0)),
        main("Stock driver, one document, 16 connections", stock(16, 1), Some(1.3)),
        main("Stock driver, one document, a single connection", stock(1, 1), None),
        main("Stock driver, batches of 100, 4 connections", stock(4, 100), Some(3.0)),
        row("Batches of 2, 64 connections", stock(64, 2)),
        row("Batches of 5, 64 connections", stock(64, 5)),
        row("Batches of 10, 64 connections", stock(64, 10)),
        row("One document, `w: 1`, 64 connections", load(64, 1, Concern::One)),
        row("One document, `w: 0`, 64 connections", load(64, 1, Concern::None)),
        Row { peer: Store::TimeSeries, ..row("Against time series: one document, 64 connections", stock(64, 1)) },
        Row { peer: Store::TimeSeries, ..row("Against time series: batches of 100, 4 connections", stock(4, 100)) },
        row("winston-mongodb, 64 loggers", Load::Winston { loggers: 64 }),
        on(Deployment::Distant, main("Stock driver, one document, 16 connections, 10 ms each way", stock(16, 1), None)),
        on(Deployment::Standalone, row("Standalone: one document, 64 connections", load(64, 1, Concern::NotRetryable))),
        on(Deployment::Sharded, row("Sharded: one document, 64 connections", stock(64, 1))),
    ]
}

pub async fn run(selection: &Selection, summary: &Summary) {
    let mut table = Table::new(
        "Small inserts",
        &format!(
            "Events with three secondary indexes, retryable and with `w: \"majority\"` unless the row says otherwise. \
             Retention is {RETENTION:?} in periods of {PERIOD:?}, and the TTL monitor runs every second. The peers are \
             connected directly. One that removes less than it takes is not steady. A time-series collection removes \
             whole buckets, and none in so short a run. winston-mongodb makes only its own index."
        ),
        &["Inserted/s", "Removed/s", "p99, ms", "Database CPU per document, µs", "Inserts per group"],
    );
    let events = Dataset::new("events", Shape::Event, 10_000).over(1, PERIOD).kept_for(RETENTION);
    let rows: Vec<_> = rows().into_iter().filter(|row| selection.wants(row.name) && row.load.is_available()).collect();
    for rows in rows.chunk_by(|one, next| one.deployment == next.deployment) {
        let site = Site::start(rows[0].deployment, &events).await;
        for (number, row) in rows.iter().enumerate() {
            let length = PERIOD * scaled(row.periods) as u32;
            let peer = row.load.measure(&site, row.peer, number, &events, length).await;
            let proxy = row.load.measure(&site, Store::Rolling, number, &events, length).await;
            for (store, it) in [(row.peer, &peer), (Store::Rolling, &proxy)] {
                let figures =
                    [it.inserted_per_second, it.removed_per_second, it.p99_millis, it.cpu_micros, it.group_size];
                table.row(&format!("{}: {}", row.name, store.name()), &figures);
            }
            judge(row, &proxy, &peer, summary);
        }
    }
}

fn judge(row: &Row, proxy: &Outcome, peer: &Outcome, summary: &Summary) {
    let Some(least) = row.target else { return };
    let speed = proxy.inserted_per_second / peer.inserted_per_second;
    summary.judge(row.name, "speed ÷ a TTL collection", speed, Target::AtLeast(least));
    if matches!(row.load, Load::Commands { connections: 64, .. }) {
        summary.judge(row.name, "database CPU ÷ its", proxy.cpu_micros / peer.cpu_micros, Target::AtMost(0.2));
        summary.judge(row.name, "p99 ÷ its", proxy.p99_millis / peer.p99_millis, Target::AtMost(0.5));
        summary.headline("Single inserts, 64 connections", "a TTL index", speed);
    }
}
