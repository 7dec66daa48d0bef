//! Restoring a direct dump, and mending the catalog.

use std::path::Path;

use bson::doc;

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, code, expiring_after, from_now, until};
use crate::support::{Signal, eventually, find_tool, output_of};

async fn tool(scene: &Scene, name: &str, arguments: &[&str], dir: &Path) {
    let mut command = std::process::Command::new(find_tool(name, None));
    command.arg(format!("--uri={}", scene.upstream.uri())).args(arguments).current_dir(dir);
    let output = output_of(command).await;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

async fn stop(scene: &Scene) {
    scene.proxy.process().signal(Signal::TERM);
    eventually("the proxy has ended", async || scene.proxy.process().has_exited()).await;
}

#[tokio::test]
async fn dump_taken_during_a_roll_restores_whole_by_the_documented_steps() {
    let (mut scene, dir) = (Scene::hourly(Server::ReplicaSet).await, tempfile::tempdir().unwrap());
    scene.fill(2).await;
    scene.settled().await;
    // The catalog is dumped before a roll, and the data in the middle of it.
    tool(&scene, "mongodump", &["--db", scene.catalog().name()], dir.path()).await;
    scene.spread([doc! { "_id": 2 }]).await;
    stop(&scene).await;
    let fence = doc! { "$jsonSchema": { "required": ["fenced by mongoroll"], "maxProperties": 0 } };
    scene.direct.ok(doc! { "collMod": scene.home(1).await, "validator": fence }).await;
    tool(&scene, "mongodump", &["--db", scene.name()], dir.path()).await;

    tool(&scene, "mongorestore", &["--drop", "--bypassDocumentValidation"], dir.path()).await;
    let said = scene.operate("repair --yes").await;

    assert!(said.contains("is not the collection that the catalog listed") && !said.contains("duplicate"), "{said}");
    scene.replace_proxy(scene.config.clone()).await;
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1, 2]);
    assert_eq!(
        scene.app.update_one(doc! { "_id": 1 }, doc! { "$inc": { "n": 1 } }).await.succeeded().number("nModified"),
        Some(1)
    );
    assert_eq!(scene.app.insert(doc! { "_id": 2 }).await.code(), Some(code::DUPLICATE_KEY));
    assert_eq!(scene.app.collections().await, [EVENTS]);
}

#[tokio::test]
async fn replaced_period_is_read_rightly_and_nothing_is_destroyed_until_repair() {
    let scene =
        Scene::with_rule(Server::ReplicaSet, &[&expiring_after("1h")[..], &[("period", "1min")]].concat()).await;
    let doomed = from_now(-3_600_000 + 6000);
    scene.store_apart(&[doc! { "_id": 0, "ts": doomed }]).await;
    scene.store_apart(&[doc! { "_id": 1, "ts": from_now(0) }]).await;
    let period = scene.home(0).await;
    scene.settled().await;

    scene
        .direct
        .ok(doc! { "insert": "restored", "documents": [{ "_id": 0, "ts": doomed }, { "_id": 1 }, { "_id": 5 }] })
        .await;
    let [from, to] = ["restored", &period].map(|name| format!("{}.{name}", scene.name()));
    scene.direct.client().database("admin").ok(doc! { "renameCollection": from, "to": to, "dropTarget": true }).await;

    eventually("it is noticed", async || scene.app.ids(doc! { "_id": 5 }).await == [5]).await;
    until(bson::DateTime::from_millis(doomed.timestamp_millis() + 3_600_000 + 1500)).await;
    assert_eq!(scene.holders(doc! { "_id": 0 }).await, [period.as_str()]);
    assert!(scene.proxy.process().stderr().contains("mongoroll repair"));

    assert!(scene.operate("repair NS --yes").await.contains("dup key: { _id: 1 }"));
    eventually("expiry goes on", async || scene.holders(doc! { "_id": 0 }).await.is_empty()).await;
}

#[tokio::test]
async fn lost_catalog_is_rebuilt_from_the_periods() {
    let mut scene = Scene::hourly(Server::ReplicaSet).await;
    scene.app.insert(doc! { "_id": -1 }).await.succeeded();
    scene.fill(3).await;
    stop(&scene).await;
    scene.catalog().ok(doc! { "dropDatabase": 1 }).await;

    scene.replace_proxy(scene.config.clone()).await;

    eventually("the periods are read", async || scene.app.ids(doc! {}).await == [-1, 0, 1, 2]).await;
    assert!(scene.operate("repair --yes").await.contains("the catalog had no entry"));
    scene.spread([doc! { "_id": 3 }]).await;
    let order: Vec<_> =
        scene.app.rows(doc! { "find": EVENTS }).await.iter().map(|row| row.number("_id").unwrap()).collect();
    assert_eq!(order, [-1, 0, 1, 2, 3]);
}

#[tokio::test]
async fn catalog_that_is_lost_under_a_running_proxy_is_stored_again() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(2).await;
    scene.settled().await;

    scene.catalog().ok(doc! { "drop": "collections" }).await;

    let count = doc! { "count": "collections", "query": { "_id": scene.namespace() } };
    eventually("it is back", async || scene.catalog().ok(count.clone()).await.number("n") == Some(1)).await;
    let (_proxy, app) = scene.another_proxy(&scene.bare_config()).await;
    assert_eq!(app.ids(doc! {}).await, [0, 1]);
}
