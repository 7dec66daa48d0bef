//! Writes of many documents, whose work must grow only as their number does.

use bson::{Document, doc};
use xxhash_rust::xxh3::xxh3_64;

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, expired, hours_ago};

const EXPIRED: i64 = 5000;

/// How many documents the server's deletes examine while `command` removes expired ones with scattered ids.
async fn examined_by(command: Document) -> i64 {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.app.create_index("ts", doc! { "key": { "ts": 1 } }).await.succeeded();
    scene.app.create_index("text", doc! { "key": { "user": "text" } }).await.succeeded();
    scene.fill(1).await;
    let id = |at: i64| format!("{:x}", xxh3_64(&at.to_le_bytes()));
    let documents = (0..EXPIRED).map(|at| doc! { "_id": id(at), "ts": expired(), "user": "ann" });
    scene.events().insert_many(documents).await.unwrap();
    scene.direct.ok(doc! { "profile": 2 }).await;

    scene.app.ok(command).await;

    scene.direct.ok(doc! { "profile": 0 }).await;
    let deletes = scene.direct.rows(doc! { "find": "system.profile", "filter": { "op": "remove" } }).await;
    let total = |field| deletes.iter().filter_map(|entry| entry.number(field)).sum::<i64>();
    assert_eq!(total("ndeleted"), EXPIRED);
    total("docsExamined")
}

#[tokio::test]
async fn delete_many_examines_each_expired_document_once() {
    for statement in [
        doc! { "q": { "user": "ann" }, "limit": 0 },
        doc! { "q": { "$text": { "$search": "ann" } }, "limit": 0 },
        doc! { "q": { "user": "ANN" }, "limit": 0, "collation": { "locale": "en", "strength": 2 } },
    ] {
        let examined = examined_by(doc! { "delete": EVENTS, "deletes": [&statement] }).await;
        assert!(examined <= EXPIRED + 10, "{statement} examined {examined}");
    }
}

/// The expired documents all lack the key, so they are swept to let the index be built.
#[tokio::test]
async fn sweep_examines_each_expired_document_once() {
    let index = doc! { "key": { "key": 1 }, "name": "key", "unique": true };
    assert_eq!(examined_by(doc! { "createIndexes": EVENTS, "indexes": [index] }).await, EXPIRED);
}

/// The ids are so long that they take several pages, and are of two types.
#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn update_many_of_a_key_changes_each_document_once_over_several_pages() {
    const DOCUMENTS: i64 = 50;
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.app.create_index("key", doc! { "key": { "key": 1 }, "unique": true }).await.succeeded();
    for period in 0..2 {
        let documents = (period..DOCUMENTS).step_by(2).map(|key| {
            let text = format!("{}{}", key * 7 % DOCUMENTS, "x".repeat(400_000));
            let id = if key % 5 == 0 { bson::bson!({ "text": text }) } else { text.into() };
            doc! { "_id": id, "key": key, "ts": hours_ago(9 - period) }
        });
        scene.events().insert_many(documents).await.unwrap();
    }

    let result = scene.events().update_many(doc! {}, doc! { "$inc": { "key": 1000 } }).await.unwrap();

    assert_eq!((result.matched_count, result.modified_count), (DOCUMENTS as u64, DOCUMENTS as u64));
    let once = doc! { "key": { "$gte": 1000, "$lt": 2000 } };
    assert_eq!(scene.events().count_documents(once).await.unwrap(), DOCUMENTS as u64);
}
