//! A DBA changes the base, or a period, on a direct connection.

use bson::{Document, doc};

use super::{DAY_SECONDS, following, stored_index, ttl};
use crate::fixture::{Commands, DAY, EVENTS, Reply, SECOND, Scene, Server, code, from_now, until};
use crate::support::{Signal, eventually};

fn set_ttl(seconds: i64) -> Document {
    doc! { "collMod": EVENTS, "index": { "name": "ttl", "expireAfterSeconds": seconds } }
}

#[tokio::test]
async fn ttl_is_taken_in_with_no_write_and_no_roll() {
    let scene = following(Server::Standalone).await;

    scene.direct.ok(set_ttl(15 * DAY_SECONDS)).await;
    eventually("the shorter TTL applies", async || scene.app.ids(doc! {}).await == [1]).await;

    scene.direct.ok(set_ttl(i32::MAX.into())).await;
    eventually("expiry has stopped", async || scene.operate("status").await.contains("keeps 2147483647s")).await;
    scene.settled().await;
    scene.app.insert(doc! { "_id": 2, "ts": from_now(-900 * DAY) }).await.succeeded();
    assert_eq!(scene.app.ids(doc! {}).await, [1, 2]);
}

/// The lease is so long that no periodic check comes in time.
#[tokio::test]
async fn longer_ttl_saves_what_expired_before_it_was_noticed() {
    let scene = Scene::configured(Server::ReplicaSet, |config, db| {
        config.set("lease", "5min").rule(&format!("{db}.*"), &[("period", "1h")])
    })
    .await;
    scene.app.create_index("ttl", ttl(DAY_SECONDS)).await.succeeded();
    scene.app.create_index("key", doc! { "key": { "key": 1 }, "unique": true }).await.succeeded();
    let (due, event) = (from_now(4 * SECOND), |id: i32, key: i32, ts| doc! { "_id": id, "key": key, "ts": ts });
    let [long_ago, expiring] = [from_now(-DAY - 600 * SECOND), from_now(4 * SECOND - DAY)];
    // The last keeps the period from being retired until the keys have been taken.
    let last = from_now(6 * SECOND - DAY);
    let events = [event(1, 1, expiring), event(2, 2, expiring), event(3, 3, expiring), event(4, 4, last)];
    scene.app.ok(doc! { "insert": EVENTS, "documents": events.to_vec() }).await;
    scene.app.insert(event(0, 0, long_ago)).await.succeeded();
    scene.store_apart(&[event(5, 5, from_now(0))]).await;
    scene.settled().await;

    scene.direct.ok(set_ttl(2 * DAY_SECONDS)).await;
    until(due).await;
    let (by_id, by_key) = (scene.app.insert(event(2, 20, due)).await, scene.app.insert(event(30, 3, due)).await);

    eventually("the longer TTL applies", async || scene.operate("status").await.contains("keeps 2d")).await;
    scene.settled().await;
    // A slow machine may have noticed the change before the inserts.
    let keys: Vec<_> = scene.app.find(doc! {}).await.iter().filter_map(|row| row.number("key")).collect();
    let second = if by_id.code().is_none() { 20 } else { 2 };
    assert_eq!(keys, if by_key.code().is_none() { [1, second, 4, 5, 3] } else { [1, second, 3, 4, 5] });
}

#[tokio::test]
async fn index_that_a_period_refuses_is_reported_and_stops_nothing() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.spread([doc! { "_id": 0, "n": 0, "m": 0 }, doc! { "_id": 1, "n": 1, "m": 1 }]).await;
    scene.app.insert(doc! { "_id": 2, "n": 1, "m": 2 }).await.succeeded();
    let own = doc! { "key": { "own": 1 }, "name": "own" };
    scene.direct.ok(doc! { "createIndexes": scene.home(0).await, "indexes": [own] }).await;
    let unique = |field: &str| doc! { "key": { field: 1 }, "name": field, "unique": true };

    scene.direct.ok(doc! { "createIndexes": EVENTS, "indexes": [unique("n"), unique("m")] }).await;
    scene.direct.ok(doc! { "collMod": EVENTS, "validator": { "n": { "$ne": -1 } } }).await;

    eventually("status tells", async || scene.operate("status").await.contains("The index n is not in force")).await;
    eventually("the validator holds", async || {
        let reply = scene.app.update_one(doc! { "_id": 0 }, doc! { "$set": { "n": -1, "at": from_now(0) } }).await;
        reply.code() == Some(code::DOCUMENT_VALIDATION_FAILURE) || {
            scene.app.update_one(doc! { "_id": 0 }, doc! { "$set": { "n": 0 } }).await;
            false
        }
    })
    .await;
    scene.spread([doc! { "_id": 3, "n": 3, "m": 3 }]).await;
    // A roll does not wait for the build of the other index.
    scene.settled().await;
    let periods_with = async |name| stored_index(&scene, name).await.iter().flatten().count();
    assert_eq!((periods_with("n").await, periods_with("m").await, periods_with("own").await), (0, 3, 1));
    assert_eq!(scene.direct.rows(doc! { "listIndexes": EVENTS }).await.len(), 3);
    assert_eq!(scene.app.rows(doc! { "listIndexes": EVENTS }).await.len(), 2);
    assert!(scene.proxy.process().stderr().contains("The index n is not in force"));
    assert!(scene.proxy.page("/").await.1.contains("The index n is not in force"));
    eventually("a metric tells", async || scene.proxy.metrics().await.total("mongoroll_schema_conflicts") == 1.0).await;

    assert_eq!(scene.app.create_index("n", unique("n")).await.code(), Some(code::DUPLICATE_KEY));
    assert_eq!(scene.direct.rows(doc! { "listIndexes": EVENTS }).await.len(), 3);
    scene.app.update_one(doc! { "_id": 2 }, doc! { "$set": { "n": 2 } }).await.succeeded();
    scene.app.create_index("n", unique("n")).await.succeeded();
    assert_eq!(periods_with("n").await, 3);
    assert!(!scene.operate("status").await.contains("not in force"));
}

#[tokio::test]
async fn index_that_is_dropped_or_replaced_is_so_in_every_period() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(2).await;
    for name in ["a", "b"] {
        scene.app.create_index(name, doc! { "key": { name: 1 } }).await.succeeded();
    }

    scene.proxy.process().signal(Signal::STOP);
    scene.direct.ok(doc! { "dropIndexes": EVENTS, "index": ["a", "b"] }).await;
    scene.direct.create_index("b", doc! { "key": { "b": -1 } }).await.succeeded();
    scene.proxy.process().signal(Signal::CONT);

    let replaced = Some(doc! { "v": 2, "key": { "b": -1 }, "name": "b" });
    eventually("b is replaced", async || stored_index(&scene, "b").await == vec![replaced.clone(); 2]).await;
    assert_eq!(stored_index(&scene, "a").await, [None, None]);
}

/// The catalog is left as by a proxy that died when one period had built a client's unique index.
#[tokio::test]
async fn interrupted_build_is_undone_and_does_not_undo_a_stop_of_expiry() {
    let mut scene = following(Server::Standalone).await;
    scene.settled().await;
    scene.proxy.process().signal(Signal::TERM);
    eventually("the proxy has ended", async || scene.proxy.process().has_exited()).await;
    for name in [EVENTS.to_owned(), scene.home(0).await] {
        let unique = doc! { "key": { "absent": 1 }, "name": "unique", "unique": true };
        scene.direct.ok(doc! { "createIndexes": name, "indexes": [unique] }).await;
    }
    scene.edit_layout(doc! { "altering": { "change": { "keep": ["_id_", "ttl"] } } }).await;
    scene.catalog().ok(doc! { "insert": "index_builds", "documents": [{ "_id": scene.namespace() }] }).await;
    scene.direct.ok(set_ttl(i32::MAX.into())).await;

    scene.replace_proxy(scene.config.clone()).await;

    eventually("status tells", async || scene.operate("status").await.contains("unique is not in force")).await;
    assert_eq!(stored_index(&scene, "unique").await, [None, None]);
    assert!(scene.operate("status").await.contains("keeps 2147483647s"));
}

#[tokio::test]
async fn ttl_that_a_pause_has_disabled_runs_again_after_it() {
    let scene = following(Server::Standalone).await;

    for (command, seconds) in [("pause NS", i32::MAX.into()), ("resume NS --yes", 30 * DAY_SECONDS)] {
        scene.operate(command).await;

        assert_eq!(
            scene.direct.rows(doc! { "listIndexes": EVENTS }).await[1].number("expireAfterSeconds"),
            Some(seconds)
        );
        assert!(scene.operate("status").await.contains("keeps 30d"));
    }
}
