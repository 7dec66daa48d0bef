//! Reads open their periods together. They give the plain collection's rows, in few round trips.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use bson::{Bson, DateTime, Document, Timestamp, bson, doc};
use mongodb::Database;

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, Twins, expired, hours_ago};
use crate::support::{Proxy, eventually, relay};

const PERIODS: i64 = 12;
const PER_PERIOD: i64 = 200;
const MARK: &str = "count my round trips";

/// A proxy far from the database, and the number of times that it has sent something for its client.
struct Far {
    app: Database,
    sends: Arc<AtomicUsize>,
    _proxy: Proxy,
}

impl Far {
    async fn from(scene: &Scene) -> Self {
        let (sends, mut is_clients) = (Arc::new(AtomicUsize::new(0)), false);
        let counter = sends.clone();
        let address = relay::watched(scene.upstream.address(), Duration::from_millis(4), move |bytes| {
            is_clients |= bytes.windows(MARK.len()).any(|window| window == MARK.as_bytes());
            counter.fetch_add(is_clients.into(), SeqCst);
        });
        let upstream = scene.upstream.uri().replace(scene.upstream.address(), &address) + "&directConnection=true";
        let config = scene.config.clone().set("upstream", &upstream);
        let (proxy, app) = scene.another_proxy(&config).await;
        // The first cursor of a connection asks who is logged in.
        app.rows(doc! { "find": EVENTS, "limit": 2, "batchSize": 1, "comment": MARK }).await;
        Self { app, sends, _proxy: proxy }
    }

    async fn round_trips<T>(&self, work: impl Future<Output = T>) -> (T, usize) {
        let before = self.sends.load(SeqCst);
        (work.await, self.sends.load(SeqCst) - before)
    }
}

fn find(options: Document) -> Document {
    doc! { "find": EVENTS }.into_iter().chain(options).collect()
}

/// No two times are equal.
fn time(id: i64) -> DateTime {
    DateTime::from_millis(hours_ago(100 - id / PER_PERIOD).timestamp_millis() + id)
}

/// Each of 100 users has two events in each period. `odd_time` can give an event another time than its own.
async fn events(server: Server, odd_time: impl Fn(i64) -> Option<Bson>) -> Twins {
    let twins = Twins::empty(server).await;
    twins.both(doc! { "createIndexes": EVENTS, "indexes": [
        { "name": "user", "key": { "user": 1, "ts": 1 } }, { "name": "n", "key": { "n": 1 } }, { "name": "ts", "key": { "ts": 1 } },
    ] }).await;
    let event = |id: i64| {
        let (ts, n) = (odd_time(id).unwrap_or(time(id).into()), id * 7 % (PERIODS * PER_PERIOD));
        doc! { "_id": id, "ts": ts, "user": id % 100, "n": n, "deep": { "n": n } }
    };
    let documents: Vec<_> = (0..PERIODS * PER_PERIOD).map(event).collect();
    for period in documents.chunks(PER_PERIOD as usize) {
        twins.scene.store_apart(period).await;
    }
    twins.plain.ok(doc! { "insert": EVENTS, "documents": documents }).await;
    twins.scene.app.insert(doc! { "_id": -1, "ts": expired(), "user": 7, "n": -1 }).await.succeeded();
    twins.scene.settled().await;
    twins
}

#[tokio::test]
async fn reads_take_few_round_trips_however_many_periods_they_need() {
    let twins = events(Server::Authenticated, |_| None).await;
    let far = Far::from(&twins.scene).await;
    let (user, all) = (doc! { "user": 7 }, PERIODS * PER_PERIOD);
    // Each with the most round trips that it may take alone, and in a transaction.
    let reads = [
        (doc! { "filter": &user, "sort": { "n": 1 } }, 1, 1),
        (doc! { "filter": &user, "sort": { "deep.n": -1 }, "projection": { "user": 1 } }, 1, 1),
        (doc! { "filter": &user, "sort": { "ts": -1 }, "limit": 9 }, 1, 1),
        (doc! { "filter": &user, "sort": { "ts": -1 }, "limit": 30 }, 1, 1),
        (doc! { "filter": &user, "sort": { "ts": 1 }, "projection": { "ts": 1, "_id": 0 } }, 1, 1),
        (doc! { "filter": &user, "hint": "user" }, 3, 3),
        (doc! { "filter": { "n": 1234 }, "limit": 1 }, 1, 1),
        (doc! { "filter": { "deep.n": { "$lt": 20 } }, "sort": { "ts": -1 }, "limit": 15 }, 4, 4),
        (doc! { "sort": { "n": 1 }, "limit": 10 }, 1, 1),
        (doc! { "sort": { "n": -1 }, "skip": 150, "limit": 10 }, 1, 1),
        (doc! { "sort": { "n": 1 }, "limit": 500, "batchSize": 10, "singleBatch": true }, 2, 2),
        (doc! { "sort": { "n": 1 } }, 2, 2),
        (doc! { "sort": { "ts": 1 } }, 4, 4),
        (doc! { "sort": { "ts": -1 }, "skip": all / 2 + 50, "limit": 20 }, 4, 5),
        (doc! { "skip": all / 2 + 50, "limit": 20 }, 3, 4),
        (doc! { "sort": { "n": 1 }, "limit": 10, "hint": "n", "maxTimeMS": 60_000 }, 3, 3),
        (doc! { "sort": { "n": 1 }, "limit": 10, "hint": "n", "readConcern": { "level": "snapshot" } }, 2, 0),
        (doc! {}, 2, 4),
    ];
    // A snapshot has only what a majority has.
    twins.plain.ok(doc! { "insert": "other", "documents": [{}], "writeConcern": { "w": "majority" } }).await;
    let mut slow = Vec::new();
    let mut check = |read: String, round_trips: usize, most| {
        slow.extend((!(1..=most).contains(&round_trips)).then(|| format!("{read} took {round_trips}")));
    };
    let mut session = far.app.session().await;
    for (options, alone, in_transaction) in reads {
        let command = find(options);
        let expected = twins.plain.rows(command.clone()).await;
        let (rows, round_trips) = far.round_trips(far.app.rows(command.clone())).await;
        assert!(!rows.is_empty() && rows == expected, "{command}");
        check(format!("{command}"), round_trips, alone);
        // The second run goes by what the first needed.
        for _ in 0..2 {
            assert_eq!(twins.scene.app.rows(command.clone()).await, expected, "{command}, near");
        }
        if in_transaction > 0 {
            session.begin();
            let (rows, round_trips) = far.round_trips(session.rows(command.clone())).await;
            assert_eq!(rows, expected, "{command} in a transaction");
            check(format!("{command} in a transaction"), round_trips, in_transaction);
            session.commit().await.succeeded();
        }
    }
    for (command, field, most) in [
        (doc! { "count": EVENTS }, "n", 2),
        (doc! { "count": EVENTS, "query": &user, "limit": 21 }, "n", 3),
        (doc! { "distinct": EVENTS, "key": "user" }, "values", 2),
        (doc! { "explain": find(doc! { "filter": &user }) }, "executionStats.nReturned", 3),
    ] {
        let (reply, round_trips) = far.round_trips(far.app.ok(command.clone())).await;
        assert_eq!(reply.at(field), twins.plain.ok(command.clone()).await.at(field), "{command}");
        check(format!("{command}"), round_trips, most);
    }
    assert_eq!(slow, [""; 0]);

    // One period fails, after others have opened cursors.
    let failing = doc! { "$expr": { "$divide": [1, { "$subtract": ["$_id", all - 1] }] } };
    let failed = far.app.reply(find(doc! { "filter": failing, "sort": { "deep.n": 1 } })).await;
    assert_eq!(failed.code(), Some(2), "{failed}");
    assert_eq!(idle_cursors(&twins.scene).await, []);

    // Events of updates whose documents have been deleted or have moved since.
    let watch = doc! { "$changeStream": { "fullDocument": "updateLookup" } };
    let opened = session.run(doc! { "aggregate": EVENTS, "pipeline": [watch], "cursor": { "batchSize": 0 } }).await;
    let near = &twins.scene.app;
    near.ok(doc! { "update": EVENTS, "updates": [{ "q": { "user": 9 }, "u": { "$inc": { "n": 1 } }, "multi": true }] })
        .await;
    for id in [9, 409, 1209] {
        near.update_one(doc! { "_id": id }, doc! { "$set": { "ts": time(all - 1) } }).await.succeeded();
    }
    let delete = doc! { "q": { "user": 9, "ts": { "$lt": time(all - 1) } }, "limit": 0 };
    near.ok(doc! { "delete": EVENTS, "deletes": [delete], "writeConcern": { "w": "majority" } }).await;
    let more = doc! { "getMore": opened.number("cursor.id"), "collection": EVENTS };
    let (reply, round_trips) = far.round_trips(session.run(more)).await;
    let looked_up = |event: &Document| (event.number("documentKey._id"), event.number("fullDocument._id"));
    let mut updates: Vec<_> = reply.succeeded().batch().iter().take(2 * PERIODS as usize).map(looked_up).collect();
    updates.sort();
    let expected = (9..all).step_by(100).map(|id| (Some(id), [9, 409, 1209].contains(&id).then_some(id)));
    assert_eq!(updates, Vec::from_iter(expected));
    assert!(round_trips <= 3, "the lookups took {round_trips}");
}

#[tokio::test]
async fn pipelines_take_few_round_trips_however_many_periods_they_need() {
    let twins = events(Server::Authenticated, |_| None).await;
    let (user, by_id) = (doc! { "$match": { "user": 7 } }, doc! { "$sort": { "_id": 1 } });
    twins.both(doc! { "create": "view", "viewOn": EVENTS, "pipeline": [&user] }).await;
    let far = Far::from(&twins.scene).await;
    let (latest, count) = (doc! { "$sort": { "ts": -1 } }, doc! { "$count": "n" });
    let group = |accumulator: Document| doc! { "$group": { "_id": "$user", "a": accumulator } };
    let join = doc! { "$lookup": { "from": EVENTS, "localField": "n", "foreignField": "_id", "as": "other" } };
    let mut slow = Vec::new();
    let mut session = far.app.session().await;
    for (collection, pipeline, hint) in [
        (EVENTS, vec![user.clone(), count.clone()], None),
        (EVENTS, vec![group(doc! { "$avg": "$n" }), by_id.clone()], None),
        (EVENTS, vec![group(doc! { "$max": "$n" }), by_id.clone()], Some(doc! { "$natural": -1 })),
        (EVENTS, vec![latest.clone(), group(doc! { "$first": "$n" }), by_id.clone()], None),
        (EVENTS, vec![latest.clone(), doc! { "$limit": 300 }, group(doc! { "$sum": 1 }), by_id.clone()], None),
        (EVENTS, vec![doc! { "$facet": { "page": [&latest, { "$limit": 3 }], "total": [&count] } }], None),
        (EVENTS, vec![doc! { "$sample": { "size": 9 } }, count.clone()], None),
        (EVENTS, vec![user.clone(), join, by_id.clone()], None),
        (EVENTS, vec![user.clone(), doc! { "$unionWith": "view" }, count.clone()], None),
        ("view", vec![doc! { "$sort": { "n": 1 } }], None),
        ("view", vec![group(doc! { "$push": "$_id" }), doc! { "$project": { "n": { "$size": "$a" } } }], None),
    ] {
        let mut command = doc! { "aggregate": collection, "pipeline": &pipeline, "cursor": {} };
        command.extend(hint.map(|hint| ("hint".to_owned(), Bson::from(hint))));
        let expected = twins.plain.rows(command.clone()).await;
        let mut runs = vec![far.round_trips(far.app.rows(command.clone())).await];
        // A transaction has no `$unionWith`. Its `$sample` sends every document back, which counts once for each 64 kB.
        if !pipeline.iter().any(|stage| stage.contains_key("$unionWith") || stage.contains_key("$sample")) {
            session.begin();
            runs.push(far.round_trips(session.rows(command.clone())).await);
            session.commit().await.succeeded();
        }
        for (rows, round_trips) in runs {
            assert!(!rows.is_empty() && rows == expected, "{command}");
            slow.extend((!(1..=4).contains(&round_trips)).then(|| format!("{command} took {round_trips}")));
        }
    }
    assert_eq!(slow, [""; 0]);
}

async fn idle_cursors(scene: &Scene) -> Vec<Document> {
    let ours = doc! { "type": "idleCursor", "ns": { "$regex": format!("^{}\\.", scene.name()) } };
    let pipeline = [doc! { "$currentOp": { "idleCursors": true, "allUsers": true } }, doc! { "$match": ours }];
    scene.direct.client().database("admin").rows(doc! { "aggregate": 1, "pipeline": &pipeline[..], "cursor": {} }).await
}

/// Some events are late, by a little or by many periods, and some have times that no range of dates matches.
#[tokio::test]
async fn long_skip_gives_the_same_page_wherever_the_rows_lie() {
    let odd_time = |id: i64| match (id / PER_PERIOD, id % PER_PERIOD) {
        (3 | 11, 1..40) => Some(DateTime::from_millis(time(id - 2 * PER_PERIOD).timestamp_millis() + 5000).into()),
        (9, 1) => Some(DateTime::from_millis(time(0).timestamp_millis() - 1).into()),
        (6, 1) => Some(bson!([time(id), DateTime::from_millis(time(1).timestamp_millis() - 9)])),
        (10 | 11, 50..60) => Some(Timestamp { time: id as u32, increment: 0 }.into()),
        (1 | 11, 60..70) => Some(format!("time {id}").into()),
        _ => None,
    };
    let twins = events(Server::Standalone, odd_time).await;
    // The zone of this period now overstates its size.
    let delete = doc! { "q": { "_id": { "$gte": 8 * PER_PERIOD + 9, "$lt": 9 * PER_PERIOD } }, "limit": 0 };
    twins.both(doc! { "delete": EVENTS, "deletes": [delete] }).await;
    for options in [
        doc! { "sort": { "ts": -1 } },
        doc! { "sort": { "ts": 1 }, "projection": { "n": 1 } },
        doc! { "sort": { "ts": -1, "n": 1 }, "filter": { "ts": { "$lt": time(10 * PER_PERIOD + 99) } } },
        doc! { "sort": { "_id": -1 }, "batchSize": 0 },
        doc! { "sort": { "$natural": -1 } },
        doc! {},
    ] {
        for skip in (500..2500).step_by(197).chain([600, 790, 800]) {
            let mut command = find(options.clone());
            command.extend(doc! { "skip": skip, "limit": 15 });
            let expected = twins.plain.rows(command.clone()).await;
            assert_eq!(twins.scene.app.rows(command.clone()).await, expected, "{command}");
        }
    }
    assert_eq!(idle_cursors(&twins.scene).await, []);
}

/// Writes to a closed period and to the open one come between the reads.
#[tokio::test]
async fn top_rows_and_the_estimated_count_come_from_the_cache_and_follow_writes() {
    let twins = Twins::filled(Server::ReplicaSet).await;
    let hits = async || twins.scene.proxy.metrics().await.total("mongoroll_cache_hits_total");
    let top = async || {
        twins.same_rows(find(doc! { "sort": { "n": -1 }, "skip": 1, "limit": 4 })).await;
        twins.same_pipeline(EVENTS, [doc! { "$sort": { "user": 1, "n": 1 } }, doc! { "$limit": 5 }]).await;
    };
    let count = async || twins.same_reply(doc! { "count": EVENTS }, &["n"]).await;
    for (id, read) in [(1, "top"), (4, "count")] {
        let read = async || if read == "top" { top().await } else { count().await };
        eventually("the cache is hit", async || {
            let before = hits().await;
            read().await;
            hits().await > before
        })
        .await;
        twins.both(doc! { "update": EVENTS, "updates": [{ "q": { "_id": id }, "u": { "$inc": { "n": 50 } } }] }).await;
        twins.both(doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": id + 1 }, "limit": 1 }] }).await;
        twins.both(doc! { "insert": EVENTS, "documents": [{ "_id": id + 20, "user": 0, "n": id + 20 }] }).await;
        read().await;
    }
}

/// The first period has a small row, so the others are opened together, and have more than the proxy will hold.
#[tokio::test]
#[ignore = "runs from tests/full"]
async fn periods_with_larger_rows_than_expected_are_opened_again() {
    let scene = Scene::hourly(Server::Standalone).await;
    for (period, size) in [0, 6, 6, 6, 6, 6].into_iter().enumerate() {
        let ts = scene.next_hour();
        let row = |n: usize| doc! { "_id": n as i64, "ts": ts, "n": n as i64, "text": "x".repeat(size << 20) };
        scene.store_apart(&[row(period), row(period + 6)]).await;
    }
    let rows = scene.app.rows(find(doc! { "sort": { "n": 1 } })).await;
    assert_eq!(rows.iter().filter_map(|row| row.number("n")).collect::<Vec<_>>(), Vec::from_iter(0..12));
    assert_eq!(idle_cursors(&scene).await, []);
}
