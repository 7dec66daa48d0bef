//! A rule with only `namespace` follows the collection's own TTL index.

use bson::{Document, doc};

use crate::fixture::{Commands, DAY, EVENTS, Reply, Scene, Server, from_now, hours_ago};
use crate::support::eventually;

async fn following(server: Server, days: i64) -> Scene {
    let scene = Scene::configured(server, |config, database| config.rule(&format!("{database}.*"), &[])).await;
    scene.app.create_index("ttl", ttl(days)).await.succeeded();
    for (id, age) in [(0, 20), (1, 10), (2, 1)] {
        scene.store_apart(&[doc! { "_id": id, "ts": from_now(-age * DAY) }]).await;
    }
    scene
}

fn ttl(days: i64) -> Document {
    doc! { "key": { "ts": 1 }, "expireAfterSeconds": days * 86_400 }
}

async fn set_ttl(scene: &Scene, days: i64) {
    scene.app.ok(doc! { "collMod": EVENTS, "index": { "name": "ttl", "expireAfterSeconds": days * 86_400 } }).await;
}

#[tokio::test]
async fn pattern_rolls_just_the_collections_that_have_a_ttl_index() {
    let scene = following(Server::Authenticated, 30).await;
    // Only the server can judge a filter on strings under a collation.
    let partial = doc! {
        "name": "p",
        "key": { "ts": 1 },
        "expireAfterSeconds": 86_400_000,
        "partialFilterExpression": { "s": "a" },
        "collation": { "locale": "fr" },
    };
    scene.app.ok(doc! { "createIndexes": "partly", "indexes": [partial] }).await;
    for name in ["plain", "partly"] {
        scene.app.ok(doc! { "insert": name, "documents": [{ "ts": hours_ago(100) }, { "ts": hours_ago(1) }] }).await;
    }

    assert_eq!(scene.periods().await.len(), 3);
    assert_eq!(scene.direct.collections().await.len(), 3 + 3);
    assert!(scene.operate("status").await.contains("30d by ts in periods of 3d"));
}

#[tokio::test]
async fn retention_follows_the_index_as_the_application_changes_it() {
    let scene = following(Server::Authenticated, 30).await;

    set_ttl(&scene, 15).await;
    assert_eq!(scene.app.ids(doc! {}).await, [1, 2]);

    set_ttl(&scene, 60).await;
    eventually("the longer retention applies", async || {
        scene.operate("period list NS").await.matches("closed").count() >= 2
    })
    .await;
    eventually("a document of 40 days is kept", async || {
        scene.app.insert(doc! { "_id": 3, "ts": from_now(-40 * DAY) }).await;
        scene.app.ids(doc! {}).await == [1, 2, 3]
    })
    .await;
    let listed = scene.app.rows(doc! { "listIndexes": EVENTS }).await;
    assert_eq!(listed[1].number("expireAfterSeconds"), Some(60 * 86_400));
}

#[tokio::test]
async fn nothing_expires_while_the_index_is_gone() {
    let scene = following(Server::Standalone, 30).await;

    scene.app.ok(doc! { "dropIndexes": EVENTS, "index": "ttl" }).await;
    eventually("an ancient document is kept", async || {
        scene.app.insert(doc! { "_id": 9, "ts": from_now(-900 * DAY) }).await;
        scene.app.ids(doc! {}).await == [0, 1, 2, 9]
    })
    .await;

    scene.app.create_index("ttl", ttl(5)).await.succeeded();
    assert_eq!(scene.app.ids(doc! {}).await, [2]);
}

#[tokio::test]
async fn dropped_collection_stays_dropped_and_then_follows_an_index_on_another_field() {
    let scene = following(Server::Standalone, 30).await;
    scene.app.ok(doc! { "drop": EVENTS }).await;
    scene.settled().await;
    eventually("nothing is stored", async || scene.direct.collections().await.is_empty()).await;

    scene.app.create_index("ttl", doc! { "key": { "expires": 1 }, "expireAfterSeconds": 0 }).await.succeeded();
    for (id, days) in [(0, -1), (1, 1)] {
        scene.app.insert(doc! { "_id": id, "expires": from_now(days * DAY) }).await.succeeded();
    }
    assert_eq!(scene.app.ids(doc! {}).await, [1]);
}
