//! Unique keys across periods: when the index is built, under races, and after expiry.

use bson::{Document, doc};
use futures_util::future::join_all;

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, code, expired, hours_ago};

fn unique_key() -> Document {
    doc! { "key": { "key": 1 }, "unique": true, "sparse": true }
}

#[tokio::test]
async fn unique_index_over_duplicates_in_two_periods_is_refused_and_leaves_no_trace() {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.spread([doc! { "_id": 0, "key": 7 }, doc! { "_id": 1, "key": 8 }, doc! { "_id": 2, "key": 7.0 }]).await;

    let refusal = scene.app.create_index("key", unique_key()).await;

    assert_eq!(refusal.code(), Some(code::DUPLICATE_KEY), "{refusal}");
    assert_eq!((refusal.number("keyPattern.key"), refusal.number("keyValue.key")), (Some(1), Some(7)));
    for collection in scene.direct.collections().await {
        assert_eq!(scene.direct.rows(doc! { "listIndexes": &collection }).await.len(), 1, "in {collection}");
    }
}

#[tokio::test]
async fn unique_index_built_late_guards_closed_periods_and_ignores_the_expired() {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.spread([doc! { "_id": 0, "key": 7 }]).await;
    scene.app.insert(doc! { "_id": 1, "key": 7, "ts": expired() }).await.succeeded();
    scene.spread([doc! { "_id": 2, "key": 8 }]).await;

    scene.app.create_index("key", unique_key()).await.succeeded();

    assert_eq!(scene.app.insert(doc! { "key": 7 }).await.code(), Some(code::DUPLICATE_KEY));
    let stolen = scene.app.update_one(doc! { "_id": 2 }, doc! { "$set": { "key": 7 } }).await;
    assert_eq!(stolen.code(), Some(code::DUPLICATE_KEY));
    scene.app.ok(doc! { "dropIndexes": EVENTS, "index": "key" }).await;
    scene.app.insert(doc! { "key": 7 }).await.succeeded();
}

#[tokio::test]
async fn expired_document_never_blocks_its_key() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.app.create_index("key", unique_key()).await.succeeded();
    scene.fill(1).await;
    for (first, closed) in [(10, true), (20, false)] {
        let holders = (first..first + 4).map(|id| doc! { "_id": id, "key": id, "ts": expired() });
        scene.events().insert_many(holders).await.unwrap();
        if closed {
            scene.roll().await;
        }

        scene.app.insert(doc! { "_id": first }).await.succeeded();
        scene.app.insert(doc! { "key": first + 1 }).await.succeeded();
        let events = scene.events();
        let upsert = events.update_one(doc! { "key": first + 2 }, doc! { "$inc": { "n": 1 } }).upsert(true);
        assert!(upsert.await.unwrap().upserted_id.is_some());
        scene.app.update_one(doc! { "_id": first }, doc! { "$set": { "key": first + 3 } }).await.succeeded();
    }
}

/// Eight clients on two proxies count hits on the same fresh keys, while a ninth rolls.
async fn racing_upserts_leave_one_document(server: Server) {
    const KEYS: i32 = 40;
    let scene = Scene::hourly(server).await;
    scene.app.create_index("key", unique_key()).await.succeeded();
    scene.fill(1).await;
    let (_proxy, other) = scene.another_proxy(&scene.config).await;
    let racers = [&scene.app, &other].repeat(4).into_iter().map(async |app| {
        for key in 1..=KEYS {
            let filter = doc! { if key % 2 == 0 { "_id" } else { "key" }: key };
            let events = app.collection::<Document>(EVENTS);
            events.update_one(filter, doc! { "$inc": { "hits": 1 } }).upsert(true).await.unwrap();
        }
    });

    tokio::join!(join_all(racers), scene.keep_rolling(4));

    let counted = scene.app.find(doc! { "hits": { "$exists": true } }).await;
    assert_eq!(counted.iter().filter_map(|row| row.number("hits")).collect::<Vec<_>>(), [8; KEYS as usize]);
}

#[tokio::test]
async fn racing_upserts_leave_one_document_on_a_standalone() {
    racing_upserts_leave_one_document(Server::Standalone).await;
}

#[tokio::test]
async fn racing_upserts_leave_one_document_on_a_replica_set() {
    racing_upserts_leave_one_document(Server::Authenticated).await;
}

#[tokio::test]
async fn documents_racing_for_one_key_from_different_periods_have_one_winner() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.app.create_index("key", unique_key()).await.succeeded();
    scene.fill(5).await;

    let updates = (0..5).map(|id| scene.app.update_one(doc! { "_id": id }, doc! { "$set": { "key": 7 } }));
    let mut codes: Vec<_> = join_all(updates).await.iter().map(Reply::code).collect();

    codes.sort_unstable();
    assert_eq!(codes, [&[None][..], &[Some(code::DUPLICATE_KEY); 4]].concat());
    assert_eq!(scene.app.ids(doc! { "key": 7 }).await.len(), 1);
}

#[tokio::test]
async fn key_of_a_deleted_document_is_free_again() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(3).await;

    scene.events().delete_one(doc! { "_id": 0 }).await.unwrap();

    scene.app.insert(doc! { "_id": 0, "ts": hours_ago(1) }).await.succeeded();
}
