//! Where `period` is left out, it follows the lifetimes that are written.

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
