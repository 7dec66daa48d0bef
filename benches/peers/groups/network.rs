//! Every kind of command across a slow network, where the time of a request is its round trips.

use std::time::Duration;

use bson::{DateTime, Document, doc};

use crate::command::{Command, Expect, count, raw, touch};
use crate::dataset::{DAY, Dataset, PERIODS, SERVICES, Shape};
use crate::lab::{Lab, assert_same_writes};
use crate::measure::{Contest, Parity, Workload};
use crate::read::{Read, sum};
use crate::report::Table;
use crate::selection::Selection;
use crate::summary::{Summary, Target};
use crate::workloads::{find_by_id, insert, latest_50, update_by_id};

const EACH_WAY: Duration = Duration::from_millis(10);
/// The delay makes the rounds alike, so that few are needed.
const ROUNDS: u64 = 3;
const BULK: u64 = 50;
/// The most time that will do, as a multiple of the plain collection's, for a row that has no target of its own.
const FEW: f64 = 5.0;

/// The name, the work, and the most time that will do.
type Row<'a> = (&'static str, Workload<'a>, f64);

pub async fn run(selection: &Selection, summary: &Summary) {
    let datasets =
        [11, PERIODS].map(|periods| Dataset::new(&format!("p{periods}_"), Shape::Event, 1_000).over(periods, DAY));
    let rows = |dataset| {
        let reads = reads(dataset).into_iter().map(|row| (row, Parity::Answers { sorted_by: None }));
        reads.chain([writes(dataset), schema()].into_iter().flatten().map(|row| (row, Parity::Operations)))
    };
    let rows: Vec<_> = rows(&datasets[0]).zip(rows(&datasets[1])).filter(|row| selection.wants(row.0.0.0)).collect();
    if rows.is_empty() {
        return;
    }
    let lab = Lab::start(&datasets.each_ref()).await;
    for dataset in &datasets {
        dataset.load(&lab.plain(dataset));
        lab.load_rolling(dataset).await;
    }
    let lab = lab.across_network(EACH_WAY).await;
    let note = format!(
        "The proxy, and HAProxy for the plain collection, are {EACH_WAY:?} from the database each way. A period has {} \
         events, and one of each user.",
        datasets[0].per_period
    );
    let columns = ["Plain, ms", "Time ÷ plain's, 11 periods", "30 periods", "Backend commands, 30 periods"];
    let mut table = Table::new("Across a network", &note, &columns);
    for (few, many) in rows {
        let ((work, _, most), mut measured) = (&few.0, Vec::new());
        for (dataset, ((_, workload, _), parity)) in datasets.iter().zip([&few, &many]) {
            let (rolling, plain) = (lab.rolling(dataset), lab.plain(dataset));
            let mut contest = Contest::new(1, *parity, &[(&rolling, workload), (&plain, workload)]).in_rounds(ROUNDS);
            let (figures, commands) = contest.run_and_count(&lab.proxy).await;
            let times = figures[0].micros() / figures[1].micros();
            summary.judge(work, &format!("time ÷ plain's, {} periods", dataset.periods), times, Target::AtMost(*most));
            measured.push((figures[1].micros() / 1e3, times, commands));
        }
        table.row(work, &[measured[1].0, measured[0].1, measured[1].1, measured[1].2]);
    }
    for dataset in &datasets {
        assert_same_writes(&[&lab.rolling(dataset), &lab.plain(dataset)]);
    }
}

fn reads(events: &Dataset) -> Vec<Row<'_>> {
    let (periods, any) = (events.periods, |count| Expect::found(count, doc! {}));
    let read = |read: fn(&Dataset, u64) -> Read, count| {
        Workload::new(move |name, n| read(events, n).on(name).expecting(any(count)))
    };
    let sorted = read(|events, n| Read::all(events.by_user(n), Some(("token", 1))), periods);
    let top_10 = read(|_, _| Read::Many { filter: doc! {}, sort: Some(("token", -1)), limit: Some(10) }, 10);
    let latest =
        read(|events, n| Read::Many { filter: events.by_user(n), sort: Some(("ts", -1)), limit: Some(10) }, 10);
    let by_token = Workload::new(|name, n| Command::find_one(name, events.by_token(events.any(n))));
    let page = Workload::new(move |name, n| {
        let (sort, skip) = (doc! { "ts": -1 }, (events.len() / 2 + n) as i64);
        Command::new(doc! { "find": name, "sort": sort, "skip": skip, "limit": 20 }).expecting(any(20))
    });
    let count_all =
        Workload::new(|name, _| Command::new(doc! { "count": name }).expecting(Expect::Written(events.len())));
    let aggregate = |stages: fn(&str) -> Vec<Document>, count| {
        Workload::new(move |name, n| {
            let pipeline = [vec![doc! { "$match": events.by_user(n) }], stages(name)].concat();
            Command::aggregate(name, pipeline).expecting(any(count))
        })
    };
    let join = |name: &str| {
        vec![doc! { "$lookup": { "from": name, "localField": "token", "foreignField": "token", "as": "same" } }]
    };
    let distinct = Workload::new(|name, _| {
        Command::new(doc! { "distinct": name, "key": "service" }).expecting(Expect::Values(SERVICES))
    });
    let unite = |name: &str| vec![doc! { "$unionWith": { "coll": name, "pipeline": [{ "$limit": 1 }] } }];
    let by_service =
        |name: &str| Command::aggregate(name, vec![sum("$service", 1)]).expecting(Expect::found(SERVICES, doc! {}));
    let group_in_transaction = Workload::of_several(move |name, _| Command::transaction(vec![by_service(name)]));
    let hinted_group = Workload::new(move |name, _| {
        let mut command = by_service(name);
        command.body.insert("hint", "ts");
        command
    });
    let in_transaction = Workload::of_several(move |name, n| {
        Command::transaction(vec![Read::all(events.by_user(n), None).on(name).expecting(any(periods))])
    });
    vec![
        ("Find by ObjectId", find_by_id(events), 2.0),
        ("Latest 50", latest_50(events), 2.0),
        ("Find one by a secondary key", by_token, 2.0),
        ("Find a user's events", read(|events, n| Read::all(events.by_user(n), None), periods), 2.0),
        ("Find a user's events, sorted by another field", sorted, 2.0),
        ("Find a user's latest 10", latest, 2.0),
        ("Find the top 10 by an indexed field", top_10, 2.0),
        ("Find a page, skipping half of all", page, FEW),
        ("Find a user's events in a transaction", in_transaction, FEW),
        ("`estimatedDocumentCount`", count_all, FEW),
        ("`countDocuments` of a user", aggregate(|_| vec![sum(1, 1)], 1), FEW),
        ("`distinct`", distinct, FEW),
        ("`$group` of all", read(|_, _| Read::CountBy("$service".into()), SERVICES), FEW),
        ("`$lookup` from a user's events", aggregate(join, periods), FEW),
        ("`$unionWith` after a user's events", aggregate(unite, periods + 1), FEW),
        ("`$sort` of a user's events", aggregate(|_| vec![doc! { "$sort": { "token": 1 } }], periods), FEW),
        ("`$group` in a transaction", group_in_transaction, FEW),
        ("`$group` with a hint", hinted_group, FEW),
    ]
}

fn writes<'a>(events: &'a Dataset) -> Vec<Row<'a>> {
    // Each row that moves documents has its own tenth of those in closed periods.
    let share = events.closed_len() / 10;
    let own = move |tenth, n| events.by_id(events.in_closed_period(tenth * share + n));
    let by_id = move |n| events.by_id(events.any(n));
    let by_token = move |n| events.by_token(events.any(n));
    let upsert_new = |name: &str, n| Command::upsert(name, doc! { "token": format!("new {n}") }, touch());
    let moves = move |name: &str, n| Command::update_one(name, own(0, n), touch());
    let take = |sort: &'static str| {
        Workload::new(move |name, n| {
            let waiting = doc! { "service": (n % SERVICES) as i32, "taken": { "$exists": false } };
            let update = doc! { "$set": { "taken": DateTime::now() } };
            let mut command = Command::find_and_upsert(name, waiting, update);
            command.body.extend(doc! { "sort": { sort: 1 }, "upsert": false });
            command
        })
    };
    let bulk = |ordered: bool, statement: Box<dyn Fn(u64) -> Document + 'a>| {
        Workload::new(move |name, n| {
            let statements: Vec<_> = (n * BULK..(n + 1) * BULK).map(&statement).collect();
            let (verb, field) =
                if statements[0].contains_key("u") { ("update", "updates") } else { ("delete", "deletes") };
            let mut command = Command::write(verb, name, field, statements.iter().map(raw).collect());
            command.body.insert("ordered", ordered);
            command
        })
        .limited_to(share / BULK)
    };
    let counts = move |n| doc! { "q": by_id(n), "u": count() };
    let upserts = |n| doc! { "q": { "token": format!("new in bulk {n}") }, "u": touch(), "upsert": true };
    let update_many = |name: &str, n| Command::update_many(name, events.by_user(n), count(), events.periods);
    let transaction = move |name: &str, n| {
        Command::transaction(vec![Command::update_one(name, by_token(n), count()), update_many(name, n)])
    };
    let delete_many = |name: &str, n| Command::delete_many(name, events.by_user(n), events.periods);
    // `deleteMany` takes users from the first half, and these from the second.
    let (closed, half) = (events.periods - 1, events.per_period / 2);
    let doomed = move |n| events.by_id(n % closed * events.per_period + half + n / closed);
    let delete = move |name: &str, n| Command::delete_one(name, doomed(n));
    let deletes = move |n| doc! { "q": doomed(share + n), "limit": 1 };
    vec![
        ("Insert", insert(events, 1), 2.0),
        ("Update by ObjectId", update_by_id(events), 2.0),
        (
            "Update one by a secondary key",
            Workload::new(move |name, n| Command::update_one(name, by_token(n), count())),
            3.0,
        ),
        (
            "Upsert by a secondary key, found",
            Workload::new(move |name, n| Command::upsert(name, by_token(n), count())),
            3.0,
        ),
        ("Upsert by a secondary key, new", Workload::new(upsert_new), 3.0),
        ("`findAndModify`, sorted by time", take("ts"), 3.0),
        ("`findAndModify`, sorted by another field", take("token"), 3.0),
        ("`updateMany` of a user's events", Workload::new(update_many), 3.0),
        ("Transaction: update by a secondary key, `updateMany`", Workload::of_several(transaction), FEW),
        ("Unordered bulk of 50 updates by `_id`", bulk(false, Box::new(counts)), 3.0),
        ("Ordered bulk of 50 updates by `_id`", bulk(true, Box::new(counts)), FEW),
        (
            "Unordered bulk of 50 updates by a secondary key",
            bulk(false, Box::new(move |n| doc! { "q": by_token(n), "u": count() })),
            FEW,
        ),
        ("Ordered bulk of 50 new upserts", bulk(true, Box::new(upserts)), FEW),
        ("Update of the time", Workload::new(moves).limited_to(share), 3.0),
        (
            "Unordered bulk of 50 updates of the time",
            bulk(false, Box::new(move |n| doc! { "q": own(1, n), "u": touch() })),
            5.0,
        ),
        (
            "Ordered bulk of 50 updates of the time",
            bulk(true, Box::new(move |n| doc! { "q": own(2, n), "u": touch() })),
            FEW,
        ),
        ("Delete by ObjectId", Workload::new(delete).limited_to(share), 2.0),
        ("Ordered bulk of 50 deletes by `_id`", bulk(true, Box::new(deletes)), FEW),
        ("`deleteMany` of a user's events", Workload::new(delete_many).limited_to(half), 3.0),
    ]
}

fn schema<'a>() -> Vec<Row<'a>> {
    let simple = |verb: &'static str| Workload::new(move |name, _| Command::new(doc! { verb: name }));
    let existing = Workload::new(|name, _| Shape::Event.create_indexes(name, None));
    let index = Workload::of_several(|name, _| {
        let create = doc! { "createIndexes": name, "indexes": [{ "name": "service", "key": { "service": 1 } }] };
        vec![Command::new(create), Command::new(doc! { "dropIndexes": name, "index": "service" })]
    });
    let explain = Workload::new(|name, _| Command::new(doc! { "explain": { "find": name, "filter": { "user": 0 } } }));
    vec![
        ("`explain`", explain, FEW),
        ("`collStats`", simple("collStats"), FEW),
        ("`$indexStats`", Workload::new(|name, _| Command::aggregate(name, vec![doc! { "$indexStats": {} }])), FEW),
        ("`validate`", simple("validate"), FEW),
        ("`listIndexes`", simple("listIndexes"), 2.0),
        ("`createIndexes` that exist", existing, FEW),
        ("`createIndexes`, then `dropIndexes`", index, FEW),
    ]
}
