//! Bulks and single writes whose documents lie in many periods: their results, and the round trips that they take.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use bson::{Document, doc};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, Twins, Wire, hours_ago, new_session_id};
use crate::support::{Spec, eventually};

const CLIENT: &str = "the counted client";
const PERIODS: i64 = 5;

/// Relays to `upstream`, and counts how often the connection of [`CLIENT`] sends something after it has had a reply.
async fn counting_relay(upstream: String) -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, round_trips) = (listener.local_addr().unwrap().to_string(), Arc::new(AtomicUsize::new(0)));
    let count = round_trips.clone();
    tokio::spawn(async move {
        while let Ok((proxy, _)) = listener.accept().await {
            let (mut from_proxy, mut to_proxy) = proxy.into_split();
            let (mut from_server, mut to_server) = TcpStream::connect(&upstream).await.unwrap().into_split();
            let (count, was_answered) = (count.clone(), AtomicBool::new(true));
            tokio::spawn(async move {
                let up = async {
                    let (mut buffer, mut is_counted) = (vec![0; 1 << 20], false);
                    while let Ok(length @ 1..) = from_proxy.read(&mut buffer).await {
                        is_counted |= buffer[..length].windows(CLIENT.len()).any(|bytes| bytes == CLIENT.as_bytes());
                        count.fetch_add(usize::from(is_counted && was_answered.swap(false, SeqCst)), SeqCst);
                        to_server.write_all(&buffer[..length]).await.ok();
                    }
                };
                let down = async {
                    let mut buffer = vec![0; 1 << 20];
                    to_proxy.as_ref().set_nodelay(true).unwrap();
                    while let Ok(length @ 1..) = from_server.read(&mut buffer).await {
                        was_answered.store(true, SeqCst);
                        to_proxy.write_all(&buffer[..length]).await.ok();
                    }
                };
                tokio::select! { () = up => {}, () = down => {} }
            });
        }
    });
    (address, round_trips)
}

/// Document `id` lies in period `id % PERIODS`, of which all are closed. `code` is unique, and `token` is not indexed.
async fn spread_out(server: Server) -> Twins {
    let twins = Twins::empty(server).await;
    let index = doc! { "key": { "code": 1 }, "name": "code", "unique": true, "sparse": true };
    twins.both(doc! { "createIndexes": EVENTS, "indexes": [index] }).await;
    for period in 0..PERIODS {
        let ts = twins.scene.next_hour();
        let document = |id: i64| doc! { "_id": id, "ts": ts, "n": 0, "token": id, "code": id };
        let documents: Vec<_> = (0..40).map(|at| document(at * PERIODS + period)).collect();
        twins.scene.store_apart(&documents).await;
        twins.plain.ok(doc! { "insert": EVENTS, "documents": documents }).await;
    }
    // The first move and the first delete are announced, and an update of the time rolls to the present.
    twins.both(updates(true, [set(199, doc! { "ts": hours_ago(1) })])).await;
    twins.both(doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": 198 }, "limit": 1 }] }).await;
    twins.scene.settled().await;
    twins
}

/// It names the connection [`CLIENT`].
fn hello() -> Document {
    let client =
        doc! { "application": { "name": CLIENT }, "driver": { "name": "t", "version": "1" }, "os": { "type": "t" } };
    doc! { "hello": 1, "client": client }
}

fn updates(ordered: bool, statements: impl IntoIterator<Item = Document>) -> Document {
    doc! { "update": EVENTS, "updates": statements.into_iter().collect::<Vec<_>>(), "ordered": ordered }
}

fn count(id: i64) -> Document {
    doc! { "q": { "_id": id }, "u": { "$inc": { "n": 1 } } }
}

fn set(id: i64, fields: Document) -> Document {
    doc! { "q": { "_id": id }, "u": { "$set": fields } }
}

fn retryable(mut command: Document) -> Document {
    command.extend(doc! { "lsid": new_session_id(), "txnNumber": 1_i64, "writeConcern": { "w": "majority" } });
    command
}

async fn assert_same_reply(twins: &Twins, reply: &Document, command: &Document) {
    let expected = twins.plain.reply(command.clone()).await;
    for path in
        ["n", "nModified", "upserted", "value", "writeErrors.0.index", "writeErrors.0.code", "writeErrors.1.index"]
    {
        assert_eq!(reply.at(path), expected.at(path), "{path} of {command}: {reply}");
    }
}

fn everything() -> Document {
    doc! { "find": EVENTS, "sort": { "_id": 1 }, "batchSize": 1000 }
}

#[tokio::test]
async fn writes_take_a_few_round_trips_whatever_their_periods_and_statements() {
    let twins = spread_out(Server::ReplicaSet).await;
    let (scene, now) = (&twins.scene, hours_ago(1));
    let (relay, round_trips) = counting_relay(scene.upstream.address().to_owned()).await;
    let upstream = format!("{}&directConnection=true", scene.upstream.uri().replace(scene.upstream.address(), &relay));
    let (proxy, _) = scene.another_proxy(&scene.config_with(HOURLY).set("upstream", &upstream)).await;
    let mut wire = Wire::connect(proxy.address(), scene.name()).await.unwrap();
    wire.run(hello()).await.succeeded();

    let touch = |id| set(id, doc! { "ts": now });
    let upsert = |token: i64| {
        let update = doc! { "$inc": { "n": 1 }, "$setOnInsert": { "_id": token } };
        doc! { "q": { "token": token }, "u": update, "upsert": true }
    };
    let replace = |id: i64| doc! { "q": { "code": id }, "u": { "code": id, "ts": now }, "upsert": true };
    let take = |update: Document| {
        doc! { "findAndModify": EVENTS, "query": { "n": 0 }, "sort": { "token": -1 }, "update": update }
    };
    let deletes: Vec<_> =
        [130, 900, 131, 901, 902, 132, 133, 903].map(|id| doc! { "q": { "_id": id }, "limit": 1 }).into();
    for (command, most) in [
        // These teach the connection that its documents are in closed periods.
        (updates(true, [touch(0)]), 9),
        (updates(true, [touch(1)]), 9),
        (updates(true, [touch(2)]), 3),
        (updates(true, [upsert(13)]), 2),
        (updates(true, [upsert(1000)]), 2),
        (take(doc! { "$inc": { "n": 1 } }), 2),
        (take(doc! { "$inc": { "n": 1 }, "$set": { "ts": now } }), 3),
        (updates(false, (10..60).map(count)), 2),
        (updates(true, (10..60).chain(10..20).map(count)), 2),
        (updates(false, (60..80).map(touch)), 3),
        (
            updates(
                true,
                (80..100)
                    .chain(80..82)
                    .map(|id| doc! { "q": { "_id": id }, "u": { "$set": { "ts": now }, "$inc": { "n": 1 } } }),
            ),
            3,
        ),
        (updates(true, (100..110).chain(1001..1011).map(upsert)), 2),
        (updates(false, (110..120).map(replace)), 3),
        (updates(true, (120..130).map(|id| set(id, doc! { "code": id + 5000 }))), 4),
        (doc! { "delete": EVENTS, "deletes": deletes }, 2),
    ] {
        let (before, sent) = (round_trips.load(SeqCst), retryable(command.clone()));
        let reply = wire.run(sent.clone()).await;
        let taken = round_trips.load(SeqCst) - before;
        assert!((1..=most).contains(&taken), "{taken} round trips for {command}");
        assert_same_reply(&twins, &reply, &command).await;
        let again = scene.wire().await.run(sent).await;
        assert_eq!((again.at("n"), again.at("upserted")), (reply.at("n"), reply.at("upserted")), "retry of {command}");
    }
    // Neither of these has a record of the client's to go by.
    let transaction = doc! { "lsid": new_session_id(), "txnNumber": 1_i64, "autocommit": false };
    let first = transaction.clone().into_iter().chain(doc! { "startTransaction": true }).collect();
    let by_token = doc! { "q": { "token": 143 }, "u": { "$inc": { "n": 1 } } };
    for (command, session) in [
        (updates(true, (140..160).map(count)), doc! {}),
        (updates(true, (140..160).map(count)), first),
        (updates(true, [by_token]), transaction.clone()),
    ] {
        let before = round_trips.load(SeqCst);
        let reply = wire.run(command.clone().into_iter().chain(session).collect()).await;
        // A connection's first transaction also asks who is logged in.
        assert!(round_trips.load(SeqCst) - before <= 3, "{command}");
        assert_same_reply(&twins, &reply, &command).await;
    }
    wire.run(doc! { "commitTransaction": 1, "$db": "admin" }.into_iter().chain(transaction).collect())
        .await
        .succeeded();
    twins.same_rows(everything()).await;
}

#[tokio::test]
async fn ordered_bulk_stops_at_its_first_error_and_an_unordered_one_does_not() {
    let twins = spread_out(Server::ReplicaSet).await;
    let mut wire = twins.scene.wire().await;
    let (unchanged, missing) = (|id| set(id, doc! { "token": id }), || count(900));
    let fails = |id: i64| doc! { "q": { "_id": id }, "u": { "$push": { "n": 1 } } };
    let invalid = || doc! { "q": { "_id": 901 }, "u": { "$unknown": { "n": 1 } } };
    let duplicate = || doc! { "q": { "_id": 902 }, "u": { "$set": { "code": 7 } }, "upsert": true };
    let unmet = |id: i64| doc! { "q": { "_id": id, "n": -1 }, "u": { "$inc": { "n": 1 } } };
    for statements in [
        vec![count(0), count(1), fails(2), count(3), fails(4), count(5)],
        vec![count(0), unchanged(1), count(2), missing(), count(3), unmet(6), fails(4), count(5)],
        vec![count(0), count(5), unchanged(10), count(15), missing(), count(20), count(25), count(1)],
        vec![count(0), missing(), invalid(), count(1), count(2)],
        vec![count(0), count(1), duplicate(), count(2), count(3)],
        vec![count(0), count(5), fails(10), count(15), count(20), unchanged(1), missing()],
    ] {
        for (ordered, is_retryable) in [(true, true), (true, false), (false, true), (false, false)] {
            let mut command = updates(ordered, statements.clone());
            command.insert("maxTimeMS", if is_retryable { 0 } else { 60_000 });
            let reply = wire.run(if is_retryable { retryable(command.clone()) } else { command.clone() }).await;
            assert_same_reply(&twins, &reply, &command).await;
            twins.same_rows(everything()).await;
        }
    }
}

#[tokio::test]
async fn ordered_bulk_in_a_transaction_is_not_run_out_of_order_under_overload() {
    let twins = spread_out(Server::Private(Spec::replica_set(1))).await;
    let scene = &twins.scene;
    let data = doc! {
        "failCommands": ["update"],
        "namespace": format!("{}.{}", scene.name(), scene.home(0).await),
        "errorCode": 462,
        "errorLabels": ["SystemOverloadedError", "RetryableError"],
    };
    let fail = doc! { "configureFailPoint": "failCommand", "mode": { "times": 1 }, "data": data };
    scene.direct.client().database("admin").ok(fail).await;

    let mut bulk = updates(true, [set(0, doc! { "n": 1 }), count(1), set(0, doc! { "n": 2 })]);
    bulk.extend(doc! { "lsid": new_session_id(), "txnNumber": 1_i64, "autocommit": false, "startTransaction": true });
    let reply = scene.wire().await.run(bulk).await;
    assert!(reply.is_transient(), "{reply}");
    twins.same_rows(everything()).await;
}

/// The server refuses such a command without aborting its transaction, and may refuse the next ones too.
#[tokio::test]
async fn move_of_which_one_half_is_refused_is_not_committed() {
    let scene = Scene::hourly(Server::Private(Spec::replica_set(1))).await;
    let documents: Vec<_> = (0..8).map(|id| doc! { "_id": id, "n": 0, "ts": hours_ago(9) }).collect();
    scene.store_apart(&documents).await;
    let touch = |id: i64| doc! { "q": { "_id": id }, "u": { "$set": { "ts": hours_ago(1) }, "$inc": { "n": 1 } } };
    scene.app.ok(updates(true, [touch(0)])).await;
    scene.settled().await;
    let (closed, open, admin) = (scene.home(1).await, scene.home(0).await, scene.direct.client().database("admin"));

    for (ids, command, period) in
        [(1..2, "insert", &open), (2..3, "delete", &closed), (3..5, "insert", &open), (5..7, "delete", &closed)]
    {
        let data =
            doc! { "failCommands": [command], "namespace": format!("{}.{period}", scene.name()), "errorCode": 8000 };
        let fail = |mode: bson::Bson| doc! { "configureFailPoint": "failCommand", "mode": mode, "data": &data };
        let before = admin.ok(fail(doc! { "times": 1 }.into())).await.number("count");
        scene.app.ok(updates(false, ids.map(touch))).await;
        assert!(admin.ok(fail("off".into())).await.number("count") > before, "no {command} was refused");
    }

    // No read could have told that the insert was missing.
    let commands = ["insert", "aggregate", "getMore"];
    let data = doc! { "failCommands": &commands[..], "appName": CLIENT, "errorCode": 8000 };
    let fail = |mode: &str| doc! { "configureFailPoint": "failCommand", "mode": mode, "data": &data };
    let mut wire = Wire::connect(scene.proxy.address(), scene.name()).await.unwrap();
    wire.run(hello()).await.succeeded();
    admin.ok(fail("alwaysOn")).await;
    wire.run(updates(true, [touch(7)])).await;
    admin.ok(fail("off")).await;
    assert_eq!(scene.app.ids(doc! { "_id": 7 }).await, [7]);
    scene.app.ok(doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": 7 }, "limit": 1 }] }).await;

    assert_eq!(scene.app.ids(doc! { "n": 1 }).await, [0, 1, 2, 3, 4, 5, 6]);
    assert_eq!(scene.holders(doc! {}).await, [open]);
    let idle = [
        doc! { "$currentOp": { "idleCursors": true } },
        doc! { "$match": { "type": "idleCursor", "ns": { "$regex": EVENTS } } },
    ];
    assert_eq!(admin.rows(doc! { "aggregate": 1, "pipeline": &idle[..], "cursor": {} }).await, []);
}

#[tokio::test]
async fn large_documents_that_are_all_touched_come_to_stay_where_they_are_and_small_ones_move() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    for (first, size) in [(0, 4000), (1000, 10)] {
        let ts = scene.next_hour();
        let documents: Vec<_> =
            (first..first + 250).map(|id| doc! { "_id": id, "ts": ts, "text": "x".repeat(size) }).collect();
        scene.store_apart(&documents).await;
    }
    let touch = |ids: std::ops::Range<i64>| updates(false, ids.map(|id| set(id, doc! { "ts": hours_ago(1) })));
    let (large, small) = (scene.home(0).await, scene.home(1000).await);
    scene.app.ok(touch(1000..1240)).await;
    scene.settled().await;
    scene.app.ok(touch(0..240)).await;

    let layout = doc! { "count": "collections", "query": { "periods": { "$elemMatch": { "name": &large, "loose_since": { "$gt": 0 } } } } };
    eventually("its times are unbounded", async || scene.catalog().ok(layout.clone()).await.number("n") == Some(1))
        .await;
    // A transaction's update waits until every proxy knows.
    let mut session = scene.app.session().await;
    session.begin();
    session.run(touch(240..241)).await.succeeded();
    session.commit().await.succeeded();
    for ids in [241..242, 242..250, 1240..1250] {
        scene.app.ok(touch(ids)).await;
    }

    assert_eq!(scene.holders(doc! { "_id": { "$gte": 240, "$lt": 250 } }).await, [large]);
    assert!(!scene.holders(doc! {}).await.contains(&small));
    assert_eq!(scene.app.ids(doc! { "ts": hours_ago(1) }).await.len(), 500);
}
