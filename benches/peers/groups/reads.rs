//! Reads beside the plain collection, and beside what one would do without a proxy: a
//! `$unionWith` over the periods, tuned by hand, or a view that hides an untuned one.

use bson::{Bson, Document, doc};

use crate::command::{Command, Expect};
use crate::dataset::{Dataset, PERIODS, SERVICES, SMALL, Shape};
use crate::lab::Lab;
use crate::measure::{Peer, Workload, compare};
use crate::report::{print_row, print_table};

enum Read {
    One(Document),
    Many {
        filter: Document,
        sort: Option<Document>,
        limit: Option<i64>,
    },
    /// Counts the documents for each value of an expression.
    CountBy(Bson),
}

impl Read {
    fn on(self, collection: &str) -> Command {
        match self {
            Self::One(filter) => Command::find_one(collection, filter),
            Self::Many { filter, sort, limit } => {
                let mut body = doc! { "find": collection, "filter": filter };
                if let Some(sort) = sort {
                    body.insert("sort", sort);
                }
                if let Some(limit) = limit {
                    body.insert("limit", limit);
                }
                Command::new(body)
            }
            Self::CountBy(key) => Command::aggregate(collection, vec![doc! { "$match": {} }, sum(key, 1)]),
        }
    }

    /// Does in each period all that can be done there.
    fn on_union(self, periods: &[String]) -> Command {
        let (branch, tail) = match self {
            Self::One(filter) => (vec![doc! { "$match": filter }], vec![doc! { "$limit": 1 }]),
            Self::Many { filter, sort, limit } => {
                let sort = sort.map(|sort| doc! { "$sort": sort });
                let limit = limit.map(|limit| doc! { "$limit": limit });
                let tail: Vec<_> = sort.into_iter().chain(limit.clone()).collect();
                let mut branch = vec![doc! { "$match": filter }];
                if limit.is_some() {
                    branch.extend(tail.clone());
                }
                (branch, tail)
            }
            Self::CountBy(key) => (vec![sum(key, 1)], vec![sum("$_id", "$n")]),
        };
        Command::aggregate(&periods[0], [union(periods, &branch), tail].concat())
    }
}

fn sum(key: impl Into<Bson>, term: impl Into<Bson>) -> Document {
    doc! { "$group": { "_id": key.into(), "n": { "$sum": term.into() } } }
}

/// A pipeline for the first period that runs `branch` in all of them.
fn union(periods: &[String], branch: &[Document]) -> Vec<Document> {
    let others = (periods[1..].iter()).map(|period| doc! { "$unionWith": { "coll": period, "pipeline": branch } });
    branch.iter().cloned().chain(others).collect()
}

struct Row<'a> {
    work: &'static str,
    dataset: &'a Dataset,
    /// The `n`th read and its answer.
    read: Box<dyn Fn(u64) -> (Read, Expect) + 'a>,
    /// A view has nothing to add where the union is not tuned either.
    with_view: bool,
}

pub async fn run() {
    let events = Dataset::new("events", Shape::Event, 10_000, SMALL);
    let orders = Dataset::new("orders", Shape::Order, 5_000, SMALL);
    let sessions = Dataset::new("sessions", Shape::Session, 5_000, SMALL);
    let lab = Lab::start().await;
    let datasets = [&events, &orders, &sessions];
    lab.load(&datasets).await;
    for dataset in datasets {
        let periods = lab.periods(dataset);
        let create = doc! { "create": view(dataset), "viewOn": &periods[0], "pipeline": union(&periods, &[]) };
        lab.connect_directly().run(Command::new(create));
    }

    print_table(
        "Reads, µs",
        &format!(
            "One connection, {PERIODS} periods of {} events, or of {} documents with random keys. \
             The other peers are behind HAProxy. A speed above 1 means that mongoroll is faster.",
            events.per_period, sessions.per_period
        ),
        &[
            "Plain",
            "`$unionWith`",
            "View",
            "mongoroll",
            "Speed to plain",
            "To `$unionWith`",
            "To view",
            "Backend commands",
        ],
    );
    for row in lookups(&events, &orders, &sessions).into_iter().chain(scans(&events)) {
        measure(&lab, &row).await;
    }
}

async fn measure(lab: &Lab, row: &Row<'_>) {
    let periods = lab.periods(row.dataset);
    let by_name = Workload::new(|name, n| {
        let (read, answer) = (row.read)(n);
        read.on(name).expecting(answer)
    });
    let by_union = Workload::new(|_, n| {
        let (read, answer) = (row.read)(n);
        read.on_union(&periods).expecting(answer)
    });
    let (rolling, plain) = (lab.rolling(row.dataset), lab.plain(row.dataset));
    let view = Peer::behind(&lab.haproxy, &view(row.dataset));
    let mut peers = vec![(&rolling, &by_name), (&plain, &by_name), (&plain, &by_union)];
    peers.extend(row.with_view.then_some((&view, &by_name)));

    let commands_before = lab.backend_commands().await;
    let figures = compare(1, &peers);
    let commands = (lab.backend_commands().await - commands_before) / figures[0].operations as f64;
    let [proxy, plain, union, view] =
        [0, 1, 2, 3].map(|peer| figures.get(peer).map_or(f64::NAN, |figures| figures.micros()));
    print_row(row.work, &[plain, union, view, proxy, plain / proxy, union / proxy, view / proxy, commands]);
}

fn view(dataset: &Dataset) -> String {
    format!("view_{}", dataset.name)
}

fn lookups<'a>(events: &'a Dataset, orders: &'a Dataset, sessions: &'a Dataset) -> Vec<Row<'a>> {
    let row = |work, dataset, read| Row { work, dataset, read, with_view: true };
    let one = |work, dataset: &'a Dataset, key: fn(&Dataset, u64) -> Document| {
        let read = move |n| {
            let filter = key(dataset, dataset.any(n));
            (Read::One(filter.clone()), Expect::found(1, filter))
        };
        row(work, dataset, Box::new(read) as Box<dyn Fn(u64) -> _>)
    };
    let latest = |_| {
        let read = Read::Many { filter: doc! {}, sort: Some(doc! { "ts": -1 }), limit: Some(50) };
        (read, Expect::found(50, doc! { "ts": events.time(events.len() - 1) }))
    };
    let of_user = |n| {
        let filter = doc! { "user": events.user(n) };
        let answer = Expect::found(PERIODS, filter.clone());
        (Read::Many { filter, sort: None, limit: None }, answer)
    };
    vec![
        row("Latest 50", events, Box::new(latest)),
        one("Find by ObjectId", events, Dataset::by_id),
        one("Find by random string `_id`", sessions, Dataset::by_id),
        one("Find by a unique key", orders, Dataset::by_token),
        one("Find one by a key that is not unique", events, Dataset::by_token),
        row("Find a user's events, one in each period", events, Box::new(of_user)),
    ]
}

fn scans(events: &Dataset) -> Vec<Row<'_>> {
    let row = |work, read| Row { work, dataset: events, read, with_view: false };
    let total = events.len();
    let scan = |sort: Option<Document>, first: Document| -> Box<dyn Fn(u64) -> _> {
        Box::new(move |_| {
            let read = Read::Many { filter: doc! {}, sort: sort.clone(), limit: None };
            (read, Expect::found(total, first.clone()))
        })
    };
    let count_by = |key: Bson, groups: u64| -> Box<dyn Fn(u64) -> _> {
        let each = doc! { "n": (total / groups) as i32 };
        Box::new(move |_| (Read::CountBy(key.clone()), Expect::found(groups, each.clone())))
    };
    vec![
        row("Full scan", scan(None, events.by_id(0))),
        row("Scan sorted by another indexed field", scan(Some(doc! { "user": 1 }), doc! { "user": 0_i64 })),
        row("`$group`", count_by("$service".into(), SERVICES)),
        row("`countDocuments`", count_by(1.into(), 1)),
    ]
}
