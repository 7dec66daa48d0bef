//! Every kind of write, beside the plain collection behind HAProxy.

use bson::{DateTime, Document, doc};

use crate::command::Command;
use crate::dataset::{Dataset, LARGE, PERIODS, SMALL, Shape};
use crate::lab::Lab;
use crate::measure::{Workload, compare};
use crate::report::{print_row, print_table};

type Row<'a> = (&'static str, &'a Dataset, Workload<'a>);

pub async fn run() {
    let events = Dataset::new("events", Shape::Event, 5_000, SMALL);
    let orders = Dataset::new("orders", Shape::Order, 5_000, SMALL);
    let sessions = Dataset::new("sessions", Shape::Session, 5_000, SMALL);
    let large = Dataset::new("large", Shape::Session, 200, LARGE);
    let lab = Lab::start().await;
    lab.load(&[&events, &orders, &sessions, &large]).await;

    print_table(
        "Writes, µs",
        &format!(
            "One connection, {PERIODS} periods of {} documents of about 200 bytes, or of {} of 16 \
             kB. To touch is to set the time to now, which moves a document that lies in a closed \
             period. A speed above 1 is faster than the plain collection behind HAProxy.",
            events.per_period, large.per_period
        ),
        &["Plain", "mongoroll", "Speed", "Backend commands"],
    );
    // Inserts come last: the other rows know which documents there are.
    let rows = [event_rows(&events), session_rows(&sessions, &large), insert_rows(&events, &orders, &sessions, &large)];
    for (work, dataset, workload) in rows.iter().flatten() {
        let commands_before = lab.backend_commands().await;
        let figures = compare(1, &[(&lab.plain(dataset), workload), (&lab.rolling(dataset), workload)]);
        let commands = lab.backend_commands().await - commands_before;
        let (plain, proxy) = (figures[0].micros(), figures[1].micros());
        print_row(work, &[plain, proxy, plain / proxy, commands / figures[1].operations as f64]);
    }
}

fn event_rows(events: &Dataset) -> Vec<Row<'_>> {
    let update = |name: &str, n| Command::update_one(name, events.by_id(events.any(n)), count());
    let update_many = |name: &str, n| Command::update_many(name, doc! { "user": events.user(n) }, count(), PERIODS);
    let transaction = move |name: &str, n| {
        Command::transaction(vec![Command::insert(name, events.new_documents(1)), update(name, n)])
    };
    let delete = |name: &str, n| Command::delete_one(name, events.by_id(events.any(n)));
    vec![
        ("Update by ObjectId", events, Workload::new(update)),
        ("`updateMany`, one document in each period", events, Workload::new(update_many)),
        ("Transaction: insert, update by ObjectId", events, Workload::of_several(transaction)),
        ("Delete by ObjectId", events, Workload::new(delete).limited_to(events.len())),
    ]
}

fn session_rows<'a>(sessions: &'a Dataset, large: &'a Dataset) -> Vec<Row<'a>> {
    let active = |n| sessions.by_id(sessions.in_open_period(n));
    let read_then_touch =
        move |name: &str, n| vec![Command::find_one(name, active(n)), Command::update_one(name, active(n), touch())];
    let counter = move |name: &str, n| Command::find_and_upsert(name, active(n), count_from_now());
    let upsert_old = |name: &str, n| Command::upsert(name, sessions.by_id(sessions.any(n)), count_from_now());
    let upsert_new = |name: &str, _| Command::upsert(name, sessions.by_new_id(), touch());
    vec![
        ("Touch in the open period", sessions, touches(sessions)),
        ("Touch in the open period, 16 kB", large, touches(large)),
        ("Session store: read, then touch", sessions, Workload::of_several(read_then_touch)),
        ("`findAndModify` counter in the open period", sessions, Workload::new(counter)),
        ("Upsert by random string `_id`, found in any period", sessions, Workload::new(upsert_old)),
        ("Upsert by random string `_id`, new", sessions, Workload::new(upsert_new)),
        ("Move", sessions, moves(sessions)),
        ("Move, 16 kB", large, moves(large)),
    ]
}

fn insert_rows<'a>(
    events: &'a Dataset,
    orders: &'a Dataset,
    sessions: &'a Dataset,
    large: &'a Dataset,
) -> Vec<Row<'a>> {
    let rows = [
        ("Insert with an ObjectId", events, 1),
        ("Insert with a unique key", orders, 1),
        ("Insert by random string `_id`", sessions, 1),
        ("Insert by random string `_id`, 16 kB", large, 1),
        ("Insert 1,000 with ObjectIds", events, 1000),
        ("Insert 1,000 with a unique key", orders, 1000),
        ("Insert 1,000 by random string `_id`", sessions, 1000),
        ("Insert 100 by random string `_id`, 16 kB each", large, 100),
    ];
    let row = |(work, dataset, batch): (_, &'a Dataset, _)| {
        let insert = move |name: &str, _| Command::insert(name, dataset.new_documents(batch));
        (work, dataset, Workload::new(insert))
    };
    rows.map(row).into()
}

fn touches(dataset: &Dataset) -> Workload<'_> {
    Workload::new(|name, n| Command::update_one(name, dataset.by_id(dataset.in_open_period(n)), touch()))
}

fn moves(dataset: &Dataset) -> Workload<'_> {
    Workload::new(|name, n| Command::update_one(name, dataset.by_id(dataset.in_closed_period(n)), touch()))
        .limited_to(dataset.closed_len())
}

fn count() -> Document {
    doc! { "$inc": { "hits": 1 } }
}

fn count_from_now() -> Document {
    doc! { "$inc": { "hits": 1 }, "$setOnInsert": { "ts": DateTime::now() } }
}

/// Counts as well, so that it modifies the document even twice in a millisecond.
fn touch() -> Document {
    doc! { "$inc": { "hits": 1 }, "$set": { "ts": DateTime::now() } }
}
