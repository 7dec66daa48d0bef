//! Every kind of write, beside the plain collection behind HAProxy.

use std::collections::BTreeMap;

use bson::{DateTime, Document, doc};

use crate::command::{Command, count, touch};
use crate::dataset::{Dataset, PERIODS};
use crate::lab::assert_same_writes;
use crate::measure::{Contest, Parity, Peer, Workload};
use crate::report::Table;
use crate::rounds::Figures;
use crate::selection::Selection;
use crate::stock::Stock;
use crate::summary::{Summary, Target};
use crate::workloads::{insert, update_by_id};

/// The least speed that will do where keys are random.
const RANDOM_KEYS: Target = Target::AtLeast(0.7);

const WITH_PREDICATE: &str = "Upsert by random string `_id`, new, with no proxy";

#[derive(Clone, Copy)]
enum Goal {
    None,
    OneCommand,
    Speed,
    HalfSpeed,
    /// The speed, under this name in the chart.
    Headline(&'static str),
}

type Row<'a> = (&'static str, &'a Dataset, Workload<'a>, Goal);

pub async fn run(selection: &Selection, stock: &Stock, summary: &Summary) {
    let mut table = Table::new(
        "Writes, µs",
        &format!(
            "One connection, {PERIODS} periods of {} events, of {} documents with random keys, or \
             of {} of 16 kB. To touch is to set the time to now, which moves a document that lies \
             in a closed period. A speed above 1 is faster than the plain collection behind HAProxy.",
            stock.events.per_period, stock.sessions.per_period, stock.large.per_period
        ),
        &["Plain", "mongoroll", "Speed", "Backend commands"],
    );
    let rows = [
        merge_rows(&stock.events),
        event_rows(&stock.events),
        session_rows(&stock.sessions, &stock.large),
        insert_rows(stock),
    ];
    let mut written = BTreeMap::new();
    for (work, dataset, workload, goal) in rows.iter().flatten().filter(|row| selection.wants(row.0)) {
        let lab = stock.lab_with(dataset).await;
        let (rolling, plain) = (lab.rolling(dataset), lab.plain(dataset));
        let peers = [(&rolling, workload), (&plain, workload)];
        let (figures, commands) = Contest::new(1, Parity::Operations, &peers).run_and_count(&lab.proxy).await;
        let speed = figures[0].per_second / figures[1].per_second;
        table.row(work, &[figures[1].micros(), figures[0].micros(), speed, commands]);
        match goal {
            Goal::None => {}
            Goal::OneCommand => summary.judge(work, "backend commands", commands, Target::AtMost(1.0)),
            Goal::HalfSpeed => summary.judge(work, "speed ÷ plain", speed, Target::AtLeast(0.5)),
            Goal::Speed | Goal::Headline(_) => summary.judge(work, "speed ÷ plain", speed, RANDOM_KEYS),
        }
        if let Goal::Headline(name) = goal {
            summary.headline(name, "plain", speed);
        }
        written.insert(&dataset.name, [rolling, plain]);
    }
    if selection.wants(WITH_PREDICATE) {
        let [with, without] = predicate_alone(stock).await;
        let note = "Both are behind HAProxy, on one collection with the same data.";
        Table::new("What the expiry predicate costs the server, µs", note, &["Without", "With", "Speed"])
            .row(WITH_PREDICATE, &[without.micros(), with.micros(), with.per_second / without.per_second]);
    }
    for peers in written.values() {
        assert_same_writes(&peers.each_ref());
    }
}

/// What the expiry predicate costs the server: new upserts behind HAProxy, with it and without.
async fn predicate_alone(stock: &Stock) -> [Figures; 2] {
    let (sessions, lab) = (&stock.sessions, stock.lab_with(&stock.sessions).await);
    let live = doc! { "$nor": [{ "ts": { "$lte": sessions.time(0) } }, { "_id": { "$exists": false } }] };
    let [with, without] = [live, doc! {}].map(|predicate| {
        let filter = move || sessions.by_new_id().into_iter().chain(predicate.clone()).collect();
        Workload::new(move |name, _| Command::upsert(name, filter(), touch()))
    });
    let peer = Peer::behind(&lab.haproxy, "upserted");
    sessions.load(&peer);
    let figures = Contest::new(1, Parity::Operations, &[(&peer, &with), (&peer, &without)]).run().await;
    [figures[0], figures[1]]
}

fn event_rows(events: &Dataset) -> Vec<Row<'_>> {
    let update_many = |name: &str, n| Command::update_many(name, events.by_user(n), count(), PERIODS);
    let by_token = move |n| events.by_token(events.any(n));
    let update_one = move |name: &str, n| Command::update_one(name, by_token(n), count());
    let update_few = move |name: &str, n| Command::update_many(name, by_token(n), count(), 1);
    let transaction = |name: &str, n| {
        let update = Command::update_one(name, events.by_id(events.any(n)), count());
        Command::transaction(vec![Command::insert(name, events.new_documents(1)), update])
    };
    let delete = |name: &str, n| Command::delete_one(name, events.by_id(events.any(n)));
    vec![
        ("Update by ObjectId", events, update_by_id(events), Goal::OneCommand),
        ("Update one by a key with no filter", events, Workload::new(update_one), Goal::None),
        ("`updateMany`, one document in all", events, Workload::new(update_few), Goal::None),
        ("`updateMany`, one document in each period", events, Workload::new(update_many), Goal::None),
        ("Transaction: insert, update by ObjectId", events, Workload::of_several(transaction), Goal::None),
        // Last, since the others know which documents there are.
        ("Delete by ObjectId", events, Workload::new(delete).limited_to(events.len()), Goal::OneCommand),
    ]
}

/// Each row of a `$merge` adds one to the hits of its match.
fn merge_rows(events: &Dataset) -> Vec<Row<'_>> {
    const ROWS: u64 = 1000;
    fn merge<'a>(row: impl Fn(u64) -> Document + 'a) -> Workload<'a> {
        Workload::new(move |name, n| {
            let rows: Vec<_> = (n * ROWS..(n + 1) * ROWS).map(&row).collect();
            let merge = doc! { "into": name, "whenMatched": [{ "$set": { "hits": { "$add": ["$hits", 1] } } }] };
            let pipeline = vec![doc! { "$documents": { "$literal": rows } }, doc! { "$merge": merge }];
            Command::new(doc! { "aggregate": 1, "pipeline": pipeline, "cursor": {}, "writeConcern": { "w": 1 } })
        })
    }
    let new = |_| Document::try_from(events.new_document(DateTime::now())).expect("a document");
    let rows = [
        ("`$merge` of 1,000 rows, found in the open period", merge(|n| events.by_id(events.in_open_period(n)))),
        ("`$merge` of 1,000 rows, found in any period", merge(|n| events.by_id(events.any(n)))),
        ("`$merge` of 1,000 rows, new", merge(new)),
    ];
    rows.map(|(work, workload)| (work, events, workload, Goal::HalfSpeed)).into()
}

fn session_rows<'a>(sessions: &'a Dataset, large: &'a Dataset) -> Vec<Row<'a>> {
    let active = |n| sessions.by_id(sessions.in_open_period(n));
    let read_then_touch = Workload::of_several(move |name, n| {
        vec![Command::find_one(name, active(n)), Command::update_one(name, active(n), touch())]
    });
    let counter = move |name: &str, n| Command::find_and_upsert(name, active(n), count_from_now());
    let upsert_old = |name: &str, n| Command::upsert(name, sessions.by_id(sessions.any(n)), count_from_now());
    let upsert_new = |name: &str, _| Command::upsert(name, sessions.by_new_id(), touch());
    vec![
        ("Touch in the open period", sessions, touches(sessions), Goal::None),
        ("Touch in the open period, 16 kB", large, touches(large), Goal::None),
        ("Session store: read, then touch", sessions, read_then_touch, Goal::Headline("Session store")),
        ("`findAndModify` counter in the open period", sessions, Workload::new(counter), Goal::None),
        ("Upsert by random string `_id`, found in any period", sessions, Workload::new(upsert_old), Goal::Speed),
        ("Upsert by random string `_id`, new", sessions, Workload::new(upsert_new), Goal::Speed),
        ("Move", sessions, moves(sessions), Goal::None),
        ("Move, 16 kB", large, moves(large), Goal::None),
    ]
}

fn insert_rows(stock: &Stock) -> Vec<Row<'_>> {
    let Stock { events, orders, sessions, large, .. } = stock;
    let rows = [
        ("Insert with an ObjectId", events, 1, Goal::None),
        ("Insert with a unique key", orders, 1, Goal::None),
        ("Insert by random string `_id`", sessions, 1, Goal::Speed),
        ("Insert by random string `_id`, 16 kB", large, 1, Goal::Speed),
        ("Insert 1,000 with ObjectIds", events, 1000, Goal::None),
        ("Insert 1,000 with a unique key", orders, 1000, Goal::None),
        ("Insert 1,000 by random string `_id`", sessions, 1000, Goal::Speed),
        ("Insert 100 by random string `_id`, 16 kB each", large, 100, Goal::Speed),
    ];
    rows.map(|(work, dataset, batch, goal)| (work, dataset, insert(dataset, batch), goal)).into()
}

fn touches(dataset: &Dataset) -> Workload<'_> {
    Workload::new(|name, n| Command::update_one(name, dataset.by_id(dataset.in_open_period(n)), touch()))
}

fn moves(dataset: &Dataset) -> Workload<'_> {
    Workload::new(|name, n| Command::update_one(name, dataset.by_id(dataset.in_closed_period(n)), touch()))
        .limited_to(dataset.closed_len())
}

fn count_from_now() -> Document {
    doc! { "$inc": { "hits": 1 }, "$setOnInsert": { "ts": DateTime::now() } }
}
