//! The catalog's format, and `apply --upgrade`. What the last release would store is written by hand.

use bson::{DateTime, Document, doc, oid::ObjectId};

use super::{formats, stop};
use crate::fixture::{Commands, HOURLY, SHORT_LEASE, Scene, Server, hours_ago};
use crate::support::{Config, Process, eventually};

/// Every collection rolls, in a catalog of format 1 that lists one.
async fn of_format_1() -> Scene {
    let rules = |config: Config, db: &str| config.set("lease", SHORT_LEASE).rule(&format!("{db}.*"), HOURLY);
    let mut scene = Scene::configured(Server::ReplicaSet, rules).await;
    scene.fill(1).await;
    scene.settled().await;
    stop(&scene.proxy).await;
    scene.catalog().ok(doc! { "delete": "collections", "deletes": [{ "q": { "_id": "*" }, "limit": 1 }] }).await;
    scene.edit_layout(doc! { "format": 1_i64 }).await;
    scene.replace_proxy(scene.config.clone()).await;
    scene
}

/// Stores a lease as the last release does, which acknowledges every change.
async fn old_lease(scene: &Scene, renewed: DateTime) -> ObjectId {
    let id = ObjectId::new();
    let lease = doc! {
        "_id": id, "renewed": renewed, "millis": 600_000_i64, "serves": false, "epoch": i64::MAX, "behind": [],
    };
    scene.catalog().ok(doc! { "insert": "leases", "documents": [lease] }).await;
    id
}

async fn resign(scene: &Scene, id: ObjectId) {
    scene.catalog().ok(doc! { "delete": "leases", "deletes": [{ "q": { "_id": id }, "limit": 1 }] }).await;
}

async fn start_collection(scene: &Scene, name: &str) {
    scene.app.ok(doc! { "insert": name, "documents": [{}] }).await;
    scene.settled().await;
}

/// Whether `status` and the page ask for the upgrade.
async fn asks_for_upgrade(scene: &Scene) -> [bool; 2] {
    let shown = [scene.operate("status").await, scene.proxy.page("/").await.1];
    shown.map(|text| {
        ["has format 1", "automatic key filters", "mongoroll apply --upgrade"].iter().all(|part| text.contains(part))
    })
}

/// The layouts, without the fields that an upgrade changes. The running proxy notes a new collection's `_id` index at a
/// time of its own.
async fn layouts(scene: &Scene) -> Vec<Document> {
    let filter = doc! { "_id": { "$ne": "*" } };
    let projection = doc! { "format": 0, "version": 0, "revision": 0, "template.indexes": 0 };
    scene.catalog().rows(doc! { "find": "collections", "filter": filter, "projection": projection }).await
}

#[tokio::test]
async fn new_catalog_has_the_newest_format_and_keeps_it_when_it_is_lost() {
    let scene = Scene::configured(Server::ReplicaSet, |config, db| {
        config.set("lease", SHORT_LEASE).rule(&format!("{db}.*"), HOURLY)
    })
    .await;
    eventually("the marker is stored", async || formats(&scene).await == [2]).await;
    start_collection(&scene, "events").await;
    assert_eq!(formats(&scene).await, [2, 2]);
    assert_eq!(asks_for_upgrade(&scene).await, [false; 2]);

    scene.catalog().ok(doc! { "dropDatabase": 1 }).await;

    eventually("it is stored again", async || formats(&scene).await == [2, 2]).await;
}

#[tokio::test]
async fn catalog_keeps_format_1_until_an_upgrade_that_changes_nothing_else() {
    let scene = of_format_1().await;
    start_collection(&scene, "later").await;
    scene.operate("apply --yes").await;
    assert_eq!(formats(&scene).await, [1, 1]);
    assert_eq!(asks_for_upgrade(&scene).await, [true; 2]);

    let old = old_lease(&scene, DateTime::now()).await;
    assert!(scene.refusal_of("apply --upgrade").await.contains(&old.to_hex()));
    assert_eq!(formats(&scene).await, [1, 1]);
    resign(&scene, old).await;

    let (before, shorter) = (layouts(&scene).await, [HOURLY, &[("retention", "1d")]].concat());
    for _ in 0..2 {
        scene.config_with(&shorter).run_ok(&["apply", "--upgrade", "--yes"]).await;
    }
    assert_eq!((formats(&scene).await, layouts(&scene).await), (vec![2, 2, 2], before));
    eventually("the proxy knows", async || asks_for_upgrade(&scene).await == [false; 2]).await;
    start_collection(&scene, "upgraded").await;
    assert_eq!(formats(&scene).await, [2; 4]);
    assert_eq!(scene.app.ids(doc! {}).await, [0]);
}

#[tokio::test]
async fn upgrade_waits_for_an_older_proxy_that_it_missed_and_is_completed_if_it_is_killed() {
    let scene = of_format_1().await;
    // Its date gets it past the first look, as a proxy does that starts just after that.
    let old = old_lease(&scene, hours_ago(2)).await;

    let (mut command, directory) = scene.config.command(&["apply", "--upgrade"]);
    let upgrade = Process::spawn(&mut command, directory);
    eventually("it waits", async || upgrade.stdout().contains("Waiting")).await;
    drop(upgrade);
    assert_eq!(formats(&scene).await, [2, 1]);
    assert_eq!(asks_for_upgrade(&scene).await, [true; 2]);

    resign(&scene, old).await;
    eventually("the proxy has completed it", async || formats(&scene).await == [2, 2]).await;
}

#[tokio::test]
async fn catalog_of_a_newer_format_is_refused_although_it_lists_nothing() {
    let scene = Scene::without_rules(Server::ReplicaSet).await;
    eventually("the marker is stored", async || formats(&scene).await == [2]).await;

    for (collection, id, update) in [
        ("collections", "*", doc! { "$set": { "format": 3_i64, "version": 3_i64 } }),
        ("state", "epoch", doc! { "$inc": { "value": 1_i64 } }),
    ] {
        scene.catalog().ok(doc! { "update": collection, "updates": [{ "q": { "_id": id }, "u": update }] }).await;
    }

    eventually("the proxy has ended", async || scene.proxy.process().has_exited()).await;
    assert!(scene.proxy.process().stderr().contains("has format 3"));
    assert_eq!(scene.config.run(&["apply", "--upgrade"]).await.status.code(), Some(76));
}
