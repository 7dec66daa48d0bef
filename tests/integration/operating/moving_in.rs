//! From a plain collection with clients that connect directly.

use bson::doc;

use super::under_traffic;
use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, code, expired, from_now, hours_ago, setting};
use crate::support::{Config, PASSWORD, Spec, eventually};

#[tokio::test]
async fn check_shows_what_apply_would_hide_and_who_connects_directly() {
    let scene = Scene::without_rules(Server::Private(Spec::STANDALONE)).await;
    scene
        .app
        .ok(doc! { "insert": EVENTS, "documents": [{ "ts": expired() }, { "ts": expired() }, { "ts": hours_ago(1) }] })
        .await;
    let direct = mongodb::Client::with_uri_str(scene.upstream.uri() + "?appName=old-pod").await.unwrap();
    direct.database("admin").ok(doc! { "ping": 1 }).await;
    let through = mongodb::Client::with_uri_str(format!("{}?appName=new-pod", scene.proxy.uri())).await.unwrap();
    through.database("admin").ok(doc! { "ping": 1 }).await;

    let said = scene.config_with(HOURLY).run_ok(&["check"]).await;

    for expected in ["2 documents expire at once", "leave the disk within 1h", "127.0.0.1 (old-pod, mongo-rust-driver)"]
    {
        assert!(said.contains(expected), "{said}");
    }
    assert!(!said.contains("new-pod"), "{said}");
}

#[tokio::test]
async fn check_names_the_rights_that_the_proxy_lacks() {
    let scene = Scene::without_rules(Server::Authenticated).await;
    scene.upstream.create_user(scene.name(), "weak", &["readWrite"]).await;
    let uri = format!("mongodb://weak:{PASSWORD}@{}/?authSource={}", scene.upstream.address(), scene.name());

    let output = Config::new(&uri, scene.name()).rule(&scene.namespace(), HOURLY).run(&["check"]).await;

    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.contains("may not collMod on"), "{said}");
}

/// `tests/full` runs it with a million documents.
#[tokio::test]
async fn adoption_under_traffic_fails_no_request_and_copies_nothing() {
    let (mut scene, documents) =
        (Scene::without_rules(Server::ReplicaSet).await, setting("ADOPTED_DOCUMENTS", 5000) as i64);
    scene.direct.create_index("ts", doc! { "key": { "ts": 1 } }).await.succeeded();
    let old = (0..documents).map(|id| doc! { "_id": id, "n": 0, "ts": hours_ago(48) });
    scene.direct.collection(EVENTS).insert_many(old).await.unwrap();
    scene.config = scene.config_with(HOURLY);

    under_traffic(&scene, documents, async { drop(scene.operate("apply --yes").await) }).await;

    assert!(!scene.periods().await.is_empty());
    assert_eq!(scene.holders(doc! { "_id": { "$lt": documents } }).await, [EVENTS]);
}

#[tokio::test]
async fn what_is_written_around_the_proxy_shows_up_and_is_counted() {
    for is_adopted in [false, true] {
        let mut scene = Scene::without_rules(Server::ReplicaSet).await;
        if is_adopted {
            scene.direct.insert(doc! { "_id": -1, "ts": expired() }).await.succeeded();
        }
        scene.restart_proxy(scene.config_with(HOURLY)).await;
        scene.operate("apply --yes").await;
        scene.fill(2).await;
        eventually("the adopted data have gone", async || scene.holders(doc! { "_id": -1 }).await.is_empty()).await;
        scene.settled().await;

        scene.direct.ok(doc! { "insert": EVENTS, "documents": [{ "_id": 7, "ts": from_now(0) }, { "_id": 8 }] }).await;

        eventually("they show", async || scene.app.ids(doc! {}).await == [0, 1, 7, 8]).await;
        assert_eq!(scene.proxy.metrics().await.total("mongoroll_stray_documents_total"), 2.0);
        assert_eq!(scene.app.insert(doc! { "_id": 8 }).await.code(), Some(code::DUPLICATE_KEY));
        scene.direct.insert(doc! { "_id": 9 }).await.succeeded();
        assert_eq!(scene.app.ids(doc! { "_id": 9 }).await, [9]);
    }
}

#[tokio::test]
async fn output_that_replaces_the_base_is_not_taken_for_writes_around_the_proxy() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    let strays = async || scene.proxy.metrics().await.total("mongoroll_stray_documents_total");
    scene.fill(2).await;
    for (id, expected) in [(7, 1.0), (8, 2.0)] {
        scene.settled().await;
        scene.direct.insert(doc! { "_id": id }).await.succeeded();
        eventually("the write is noticed", async || strays().await >= expected).await;
        assert_eq!(strays().await, expected);
        scene.app.ok(doc! { "aggregate": EVENTS, "pipeline": [{ "$out": EVENTS }], "cursor": {} }).await;
        scene.roll().await;
    }
}
