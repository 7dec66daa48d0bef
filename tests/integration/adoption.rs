//! A config file alone never puts data at risk: that takes `mongoroll apply`.

use bson::{DateTime, doc};

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, code, expired, expiring_after, hours_ago};
use crate::support::eventually;

/// A rule has just been configured for a collection with a live, an expired and an undated document.
async fn awaiting_adoption(server: Server) -> Scene {
    let mut scene = Scene::without_rules(server).await;
    let documents = [doc! { "_id": 0, "ts": hours_ago(300) }, doc! { "_id": 1, "ts": expired() }, doc! { "_id": 2 }];
    scene.events().insert_many(documents).await.unwrap();
    scene.restart_proxy(scene.config_with(HOURLY)).await;
    scene
}

#[tokio::test]
async fn collection_with_data_is_served_as_before_until_apply() {
    let scene = awaiting_adoption(Server::Standalone).await;

    let plan = scene.config.run(&["check"]).await;
    scene.config.run(&["apply"]).await;
    scene.app.insert(doc! { "_id": 3, "ts": hours_ago(1) }).await.succeeded();

    assert!(String::from_utf8_lossy(&plan.stdout).contains(&scene.namespace()), "{plan:?}");
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1, 2, 3]);
    assert_eq!(scene.direct.collections().await, [EVENTS]);
    assert!(scene.proxy.process().stderr().contains("mongoroll apply"), "the proxy must say what it waits for");
}

#[tokio::test]
async fn apply_adopts_in_place_under_a_running_proxy() {
    let scene = awaiting_adoption(Server::Authenticated).await;

    scene.config.run_ok(&["apply", "--yes"]).await;

    assert_eq!(scene.app.ids(doc! {}).await, [0, 2]);
    scene.spread([doc! { "_id": 3 }]).await;
    assert_eq!(scene.home(0).await, EVENTS);
    assert_eq!(scene.app.insert(doc! { "_id": 0 }).await.code(), Some(code::DUPLICATE_KEY));
    scene.app.insert(doc! { "_id": 1 }).await.succeeded();
    scene.config.run_ok(&["apply", "--yes"]).await;
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1, 2, 3]);
}

#[tokio::test]
async fn adopted_base_is_emptied_once_expired_and_keeps_its_indexes() {
    let scene = Scene::without_rules(Server::ReplicaSet).await;
    scene.events().insert_many([doc! { "_id": 0, "ts": DateTime::now() }, doc! { "_id": 1 }]).await.unwrap();
    scene.app.create_index("n", doc! { "key": { "n": 1 } }).await.succeeded();
    let indexes = scene.app.rows(doc! { "listIndexes": EVENTS }).await;
    scene.config_with(&expiring_after("1s")).run_ok(&["apply", "--yes"]).await;

    eventually("the base is empty", async || {
        scene.app.insert(doc! { "ts": DateTime::now() }).await.succeeded();
        !scene.holders(doc! {}).await.contains(&EVENTS.into())
    })
    .await;

    assert_eq!(scene.app.ids(doc! { "_id": { "$in": [0, 1] } }).await, [1]);
    assert_eq!(scene.app.rows(doc! { "listIndexes": EVENTS }).await, indexes);
}

#[tokio::test]
async fn shorter_retention_waits_for_apply() {
    let mut scene = Scene::hourly(Server::Standalone).await;
    scene.fill(2).await;
    scene.app.insert(doc! { "_id": 2, "ts": hours_ago(1) }).await.succeeded();

    scene.restart_proxy(scene.config_with(&[HOURLY, &[("retention", "1d")]].concat())).await;
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1, 2]);
    scene.config.run_ok(&["apply", "--yes"]).await;

    assert_eq!(scene.app.ids(doc! {}).await, [2]);
    eventually("the expired periods are dropped", async || scene.holders(doc! {}).await.len() == 1).await;
}

#[tokio::test]
async fn longer_retention_applies_at_once_and_brings_nothing_back() {
    let mut scene = Scene::hourly(Server::Standalone).await;
    scene.fill(1).await;
    scene.app.insert(doc! { "_id": 1, "ts": expired() }).await.succeeded();

    scene.restart_proxy(scene.config_with(&[HOURLY, &[("retention", "41d")]].concat())).await;
    scene.settled().await;
    scene.app.insert(doc! { "_id": 2, "ts": expired() }).await.succeeded();

    assert_eq!(scene.app.ids(doc! {}).await, [0, 2]);
}
