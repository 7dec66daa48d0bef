//! Where the proxy spares the server work, the answer stays the same.

use bson::{Document, doc};

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, Twins, expired, hours_ago};
use crate::support::PASSWORD;

/// An expired document before, between and after the live ones, in a closed period and in the open one.
#[tokio::test]
async fn expired_rows_neither_show_nor_use_a_limit_up() {
    let scene = Scene::with_rule(Server::Standalone, &[HOURLY, &[("lookup_keys", "['key']")]].concat()).await;
    for first in [0, 10] {
        let live = scene.next_hour();
        // An array expires by its earliest time, and sorts downwards by its latest.
        let times = [bson::bson!(live), bson::bson!([hours_ago(1), expired()]), expired().into(), live.into()];
        for (id, ts) in (first..).zip(times) {
            scene.app.insert(doc! { "_id": id, "ts": ts, "key": "k", "n": id }).await.succeeded();
        }
    }
    let ids = async |options: Document| {
        let rows = scene.app.rows(doc! { "find": EVENTS }.into_iter().chain(options).collect()).await;
        rows.iter().filter_map(|row| row.number("_id")).collect::<Vec<_>>()
    };

    for id in [1, 2, 11, 12] {
        assert_eq!(ids(doc! { "filter": { "_id": id } }).await, [0; 0]);
    }
    for size in [0, 1, 2, 101] {
        assert_eq!(ids(doc! { "filter": { "key": "k" }, "batchSize": size }).await, [0, 3, 10, 13]);
        assert_eq!(ids(doc! { "filter": { "key": "k" }, "limit": 3, "batchSize": size }).await, [0, 3, 10]);
        assert_eq!(ids(doc! { "filter": { "key": "k" }, "skip": 1, "limit": 2, "batchSize": size }).await, [3, 10]);
        assert_eq!(ids(doc! { "filter": { "_id": { "$in": [11, 12, 13] } }, "batchSize": size }).await, [13]);
        let latest =
            doc! { "filter": { "n": { "$nin": [0, 10] } }, "sort": { "ts": -1 }, "limit": 2, "batchSize": size };
        assert_eq!(ids(latest).await, [13, 3]);
    }
    let failing = doc! { "_id": 12, "$expr": { "$divide": [1, { "$subtract": ["$n", 12] }] } };
    assert_eq!(ids(doc! { "filter": failing }).await, [0; 0], "an expired document caused an error");
}

/// Past a few megabytes, batches are asked for ahead of time. Periods interleave by `n`, and open late by `ts`.
#[tokio::test]
async fn long_sorted_read_gives_each_row_once_and_in_order() {
    let twins = Twins::empty(Server::Standalone).await;
    for period in 0..4 {
        let times = [twins.scene.next_hour(), hours_ago(300 - period / 2)];
        let row = |at: i64| {
            let id = period * 300 + at;
            doc! { "_id": id, "ts": times[usize::from(at > 0)], "n": id * 7 % 1200, "text": "x".repeat(30_000) }
        };
        let documents: Vec<_> = (0..300).map(row).collect();
        twins.scene.store_apart(&documents).await;
        twins.plain.ok(doc! { "insert": EVENTS, "documents": documents }).await;
    }
    twins.scene.settled().await;

    for options in [
        doc! { "sort": { "n": 1 } },
        doc! { "sort": { "n": -1 }, "batchSize": 50, "skip": 5, "limit": 1000 },
        doc! { "sort": { "ts": 1, "n": 1 }, "batchSize": 100 },
    ] {
        let find: Document = doc! { "find": EVENTS }.into_iter().chain(options).collect();
        let ids = |rows: Vec<Document>| rows.iter().map(|row| row.number("_id")).collect::<Vec<_>>();
        assert_eq!(ids(twins.scene.app.rows(find.clone()).await), ids(twins.plain.rows(find.clone()).await), "{find}");
    }
}

/// Twelve periods of two documents, whose `tag` is their period's number.
pub async fn tagged(server: Server) -> Twins {
    let twins = Twins::empty(server).await;
    let documents =
        (0..24).map(|id| doc! { "_id": id, "ts": hours_ago(100 - id / 2), "tag": id / 2, "name": format!("n{id}") });
    let documents: Vec<_> = documents.collect();
    for period in documents.chunks(2) {
        twins.scene.store_apart(period).await;
    }
    twins.plain.ok(doc! { "insert": EVENTS, "documents": documents }).await;
    twins.scene.settled().await;
    twins
}

#[tokio::test]
async fn write_skips_the_periods_without_a_match_and_no_other() {
    let twins = tagged(Server::ReplicaSet).await;
    let count = doc! { "$inc": { "n": 1 } };
    let ignoring_case = doc! { "locale": "en", "strength": 2 };
    for statement in [
        doc! { "q": { "tag": 7 }, "u": &count },
        doc! { "q": { "tag": { "$in": [5, 9] } }, "u": &count },
        doc! { "q": { "tag": { "$in": [2, 6, 10, 11] } }, "u": &count, "multi": true },
        doc! { "q": { "name": "N15" }, "u": &count, "collation": ignoring_case, "multi": true },
        doc! { "q": { "tag": 99 }, "u": &count, "multi": true },
        doc! { "q": { "tag": 11 }, "u": &count },
    ] {
        twins.same_reply(doc! { "update": EVENTS, "updates": [statement] }, &["n", "nModified"]).await;
    }
    for (tag, limit) in [(8, 1), (4, 0), (99, 0)] {
        twins.same_reply(doc! { "delete": EVENTS, "deletes": [{ "q": { "tag": tag }, "limit": limit }] }, &["n"]).await;
    }
    twins.same_rows(doc! { "find": EVENTS }).await;

    let sent = async || twins.scene.proxy.metrics().await.total("mongoroll_backend_commands_total");
    let (mut wire, mut costs) = (twins.scene.wire().await, Vec::new());
    for _ in 0..2 {
        let before = sent().await;
        wire.run(doc! { "update": EVENTS, "updates": [{ "q": { "tag": 9 }, "u": &count }] }).await.succeeded();
        costs.push(sent().await - before);
    }
    assert!(costs.contains(&2.0), "a read and a hit should do: {costs:?}");
}

/// Only the server can compare collated keys, so no zone rules a period out.
#[tokio::test]
async fn key_that_any_period_may_hold_is_looked_for_in_one_read() {
    let twins = tagged(Server::ReplicaSet).await;
    let index =
        doc! { "key": { "name": 1 }, "name": "name", "unique": true, "collation": { "locale": "en", "strength": 2 } };
    twins.scene.app.insert(doc! { "_id": 50, "ts": expired(), "name": "gone" }).await.succeeded();
    twins.scene.store_apart(&[doc! { "_id": 51, "ts": hours_ago(50) }]).await;
    twins.both(doc! { "createIndexes": EVENTS, "indexes": [index] }).await;
    twins.scene.settled().await;
    let probes = async || twins.scene.proxy.metrics().await.total("mongoroll_probes_total");

    let before = probes().await;
    twins.both(doc! { "insert": EVENTS, "documents": [{ "_id": 100, "name": "new" }] }).await;
    assert_eq!(probes().await - before, 1.0);

    let names = ["N3", "free", "N21", "GONE"];
    let documents: Vec<_> = (101..).zip(names).map(|(id, name)| doc! { "_id": id, "name": name }).collect();
    let paths = ["n", "writeErrors.0.index", "writeErrors.1.index", "writeErrors.2"];
    twins.same_reply(doc! { "insert": EVENTS, "documents": documents, "ordered": false }, &paths).await;
    assert_eq!(twins.scene.holders(doc! { "_id": 50 }).await, [""; 0], "the expired holder is still stored");
}

#[tokio::test]
async fn user_who_may_not_read_still_writes_to_any_period() {
    let twins = tagged(Server::Authenticated).await;
    let scene = &twins.scene;
    let privilege = doc! { "resource": { "db": scene.name(), "collection": "" }, "actions": ["update"] };
    scene.direct.ok(doc! { "createRole": "blind", "privileges": [privilege], "roles": [] }).await;
    scene.direct.ok(doc! { "createUser": "blind", "pwd": PASSWORD, "roles": ["blind"] }).await;

    let reply = scene.as_user(Some("blind")).await.update_one(doc! { "tag": 9 }, doc! { "$set": { "n": 1 } }).await;

    assert_eq!(reply.succeeded().number("nModified"), Some(1));
}
