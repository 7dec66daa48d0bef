//! The proxy's resident memory while it streams far more data than it may hold.

use bson::doc;

use crate::command::{Command, Expect};
use crate::connection::Connection;
use crate::dataset::{Dataset, PERIODS, Shape};
use crate::lab::Lab;
use crate::procfs::{peak_resident_megabytes, resident_megabytes};
use crate::proxy::Proxy;
use crate::report::Table;
use crate::selection::Selection;

pub async fn run(selection: &Selection) {
    let events = Dataset::new("events", Shape::Event, 10_000_000 / PERIODS).with_text(0);
    let name = events.rolling_name();
    let everything = |first| Expect::found(events.len(), first);
    let scan = |sort| Command::new(doc! { "find": &name, "sort": sort });
    let aggregate = |pipeline| Command::aggregate(&name, pipeline);
    let newest = doc! { "ts": events.time(events.len() - 1) };
    let first_user = events.by_user(0);
    let project_and_sort = vec![doc! { "$project": { "user": 1, "ts": 1 } }, doc! { "$sort": { "user": 1 } }];
    let group = vec![doc! { "$group": { "_id": "$user", "n": { "$sum": 1 } } }];
    let per_user = Expect::found(events.per_period, doc! { "n": PERIODS as i32 });
    let rows = [
        ("Scan sorted by time", scan(doc! { "ts": -1 }), everything(newest)),
        ("Scan sorted by another field", scan(doc! { "user": 1 }), everything(first_user.clone())),
        ("`$project`, then `$sort`", aggregate(project_and_sort), everything(first_user)),
        ("`$group` by user", aggregate(group), per_user),
    ];
    let rows: Vec<_> = rows.into_iter().filter(|row| selection.wants(row.0)).collect();
    if rows.is_empty() {
        return;
    }
    let lab = Lab::start(&[&events]).await;
    lab.load_rolling(&events).await;

    let mut table = Table::new(
        "Resident memory of the proxy, MB",
        &format!("{} events in {PERIODS} periods, and a new proxy for each row.", events.len()),
        &["Before", "Peak"],
    );
    for (work, command, answer) in rows {
        let proxy = Proxy::start(&lab.config).await;
        let before = resident_megabytes(proxy.process());
        let mut connection = Connection::open(&proxy.server.address);
        let request = connection.encode(command.expecting(answer));
        connection.send(&request);
        table.row(work, &[before, peak_resident_megabytes(proxy.process())]);
    }
}
