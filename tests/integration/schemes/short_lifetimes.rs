//! Where `period` is left out, it follows the lifetimes that are written.

use std::time::{Duration, Instant};

use bson::{Document, doc};

use crate::fixture::{Commands, DAY, EVENTS, Reply, SECOND, Scene, Server, from_now};
use crate::support::eventually;

async fn write(scene: &Scene, document: Document) {
    scene.app.ok(doc! { "insert": EVENTS, "documents": vec![document; 300] }).await;
}

#[tokio::test]
async fn codes_that_live_for_seconds_leave_the_disk_in_seconds() {
    let scene = Scene::with_rule(Server::Standalone, &[]).await;
    scene.app.create_index("ttl", doc! { "key": { "expires": 1 }, "expireAfterSeconds": 0 }).await.succeeded();
    scene.app.insert(doc! { "_id": 0, "expires": from_now(DAY) }).await.succeeded();
    write(&scene, doc! { "code": true, "expires": from_now(SECOND) }).await;

    eventually("the codes are gone", async || scene.holders(doc! { "code": true }).await.is_empty()).await;
    assert_eq!(scene.app.ids(doc! {}).await, [0]);
    assert_eq!(scene.proxy.metrics().await.total("mongoroll_swept_documents_total"), 0.0);

    write(&scene, doc! { "expires": from_now(DAY) }).await;
    eventually("periods grow again", async || scene.operate("status").await.contains("New periods are 2h long")).await;
}

#[tokio::test]
async fn own_retention_sets_the_period_too() {
    let scene =
        Scene::with_rule(Server::Standalone, &[("time_field", "ts"), ("retention", "7d"), ("ttl_field", "ttl")]).await;
    scene.app.insert(doc! { "_id": 0, "ts": from_now(0) }).await.succeeded();
    write(&scene, doc! { "ts": from_now(0), "ttl": 1 }).await;

    eventually("they are gone", async || scene.holders(doc! { "ttl": 1 }).await.is_empty()).await;
    assert_eq!(scene.app.ids(doc! {}).await, [0]);
}

/// The first documents live for an hour and the later ones for seconds, so the length is chosen twice.
#[tokio::test]
#[ignore = "runs from tests/full"]
async fn what_is_stored_stays_within_twice_what_is_live() {
    const LIFETIME: Duration = Duration::from_secs(8);
    let scene = Scene::with_rule(Server::ReplicaSet, &[]).await;
    scene.app.create_index("ttl", doc! { "key": { "expires": 1 }, "expireAfterSeconds": 0 }).await.succeeded();
    write(&scene, doc! { "expires": from_now(3600 * SECOND) }).await;
    eventually("a length is chosen", async || scene.operate("status").await.contains("New periods are 5min")).await;

    let (started, mut highest) = (Instant::now(), 0.0_f64);
    while started.elapsed() < 5 * LIFETIME {
        write(&scene, doc! { "expires": from_now(LIFETIME.as_millis() as i64) }).await;
        let live = scene.app.ok(doc! { "count": EVENTS, "query": { "expires": { "$exists": true } } }).await;
        let stored = scene.direct.ok(doc! { "dbStats": 1 }).await;
        highest =
            highest.max(stored.number("objects").expect("a count") as f64 / live.number("n").expect("a count") as f64);
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    println!("stored ÷ live: at most {highest:.2}");
    assert!(highest <= 2.0, "{highest:.2} times as many documents were stored as were live");
}
