//! The brake.

use bson::{Document, doc};

use crate::fixture::{Commands, EVENTS, Reply, SECOND, Scene, Server, expiring_after, from_now, until};
use crate::support::eventually;

async fn nothing_is_destroyed(server: Server, pause: &str) {
    let scene = Scene::with_rule(server, &expiring_after("1s")).await;
    scene.app.create_index("ttl", doc! { "key": { "ts": 1 }, "expireAfterSeconds": 1 }).await.succeeded();
    scene.app.insert(doc! { "_id": "undated" }).await.succeeded();
    let (_other, app) = scene.another_proxy(&scene.bare_config()).await;
    scene.operate(pause).await;
    assert_eq!(
        scene.direct.rows(doc! { "listIndexes": EVENTS }).await[1].number("expireAfterSeconds"),
        Some(i32::MAX.into())
    );

    // The key's second holder must take the place of its first, in the same period.
    scene.app.insert(doc! { "_id": 0, "ts": from_now(0) }).await.succeeded();
    for version in 0..2 {
        app.insert(doc! { "_id": 1, "version": version, "ts": from_now(-9 * SECOND) }).await.succeeded();
    }
    until(from_now(3 * SECOND)).await;
    assert_eq!(scene.app.find(doc! {}).await, [doc! { "_id": "undated" }]);
    assert_eq!(scene.app.collections().await, [EVENTS]);

    let dir = tempfile::tempdir().unwrap();
    let file = dir.path().join("expired.bson");
    scene.operate(&format!("export NS {}", file.display())).await;
    let bytes = std::fs::read(&file).unwrap();
    let mut rest = &bytes[..];
    let exported = std::iter::from_fn(|| Document::from_reader(&mut rest).ok());
    let mut exported: Vec<_> =
        exported.map(|document| (document.number("_id").unwrap(), document.number("version"))).collect();
    exported.sort();
    assert_eq!(exported, [(0, None), (1, Some(0)), (1, Some(1))]);

    assert!(scene.refusal_of("resume").await.contains("--yes"));
    scene.operate("resume --yes").await;
    eventually("it is destroyed", async || scene.holders(doc! { "_id": { "$ne": "undated" } }).await.is_empty()).await;
}

#[tokio::test]
async fn paused_collection_loses_nothing_on_any_proxy_and_can_be_exported() {
    nothing_is_destroyed(Server::Authenticated, "pause NS").await;
}

#[tokio::test]
async fn and_so_without_transactions() {
    nothing_is_destroyed(Server::Standalone, "pause").await;
}

#[tokio::test]
async fn pause_of_all_covers_collections_that_start_later() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.operate("pause").await;
    scene.fill(2).await;

    assert!(scene.refusal_of(&format!("period drop NS {} --yes", scene.home(0).await)).await.contains("paused"));
}

#[tokio::test]
async fn clustered_bases_own_expiry_is_parked_and_shown_as_it_was_made() {
    let scene =
        Scene::with_rule(Server::Standalone, &[("time_field", "_id"), ("time_format", "date"), ("retention", "1h")])
            .await;
    scene.app.ok(doc! { "create": EVENTS, "clusteredIndex": { "key": { "_id": 1 }, "unique": true }, "expireAfterSeconds": 3600 }).await;
    scene.app.insert(doc! { "_id": from_now(0) }).await.succeeded();
    let seconds = async |db: &mongodb::Database| {
        db.rows(doc! { "listCollections": 1, "filter": { "name": EVENTS } }).await[0]
            .number("options.expireAfterSeconds")
    };

    scene.operate("pause").await;
    assert_eq!([seconds(&scene.direct).await, seconds(&scene.app).await], [Some(1_700_000_000), Some(3600)]);
    scene.operate("resume --yes").await;
    assert_eq!(seconds(&scene.direct).await, Some(3600));
}

#[tokio::test]
async fn rename_does_not_drop_what_a_pause_has_set_aside() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(1).await;
    scene.operate("pause").await;
    for _ in 0..2 {
        scene.app.insert(doc! { "_id": 1, "ts": crate::fixture::expired() }).await.succeeded();
    }

    scene
        .app
        .client()
        .database("admin")
        .ok(doc! { "renameCollection": scene.namespace(), "to": format!("{}.other", scene.name()) })
        .await;
    scene.settled().await;
    until(from_now(SECOND)).await;

    assert_eq!(scene.holders(doc! { "document._id": 1 }).await.len(), 1);
}
