//! The proxy's resident memory while it streams far more data than it may hold.

use bson::doc;

use crate::command::{Command, Expect};
use crate::connection::Connection;
use crate::dataset::{Dataset, PERIODS, Shape};
use crate::lab::Lab;
use crate::procfs::{peak_resident_megabytes, resident_megabytes};
use crate::report::{print_row, print_table};

pub async fn run() {
    let mut lab = Lab::start().await;
    let events = Dataset::new("events", Shape::Event, 10_000_000 / PERIODS, 0);
    lab.load_rolling(&events);
    lab.settle().await;

    let name = lab.rolling(&events).collection;
    let everything = |first| Expect::found(events.len(), first);
    let scan = |sort| Command::new(doc! { "find": &name, "sort": sort });
    let aggregate = |pipeline| Command::aggregate(&name, pipeline);
    let newest = doc! { "ts": events.time(events.len() - 1) };
    let first_user = doc! { "user": 0_i64 };
    let project_and_sort = vec![doc! { "$project": { "user": 1, "ts": 1 } }, doc! { "$sort": { "user": 1 } }];
    let group = vec![doc! { "$group": { "_id": "$user", "n": { "$sum": 1 } } }];
    let per_user = Expect::found(events.per_period, doc! { "n": PERIODS as i32 });
    let rows = [
        ("Scan sorted by time", scan(doc! { "ts": -1 }), everything(newest)),
        ("Scan sorted by another field", scan(doc! { "user": 1 }), everything(first_user.clone())),
        ("`$project`, then `$sort`", aggregate(project_and_sort), everything(first_user)),
        ("`$group` by user", aggregate(group), per_user),
    ];

    print_table(
        "Resident memory of the proxy, MB",
        &format!("{} events in {PERIODS} periods, and a new proxy for each row.", events.len()),
        &["Before", "Peak"],
    );
    for (work, command, answer) in rows {
        lab.restart_proxy().await;
        let before = resident_megabytes(lab.proxy.process());
        let mut connection = Connection::open(lab.proxy.address());
        let request = connection.encode(command.expecting(answer));
        connection.send(&request);
        print_row(work, &[before, peak_resident_megabytes(lab.proxy.process())]);
    }
}
