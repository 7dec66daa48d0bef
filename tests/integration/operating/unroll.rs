//! Moving out.

use std::time::{Duration, Instant};

use bson::doc;
use futures_util::TryStreamExt;

use super::under_traffic;
use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, expired, hours_ago};
use crate::support::{Process, eventually, gateway::Version};

const DOCUMENTS: i64 = 3000;

async fn loaded(server: Server) -> Scene {
    let scene = Scene::hourly(server).await;
    scene.app.create_index("key", doc! { "key": { "key": 1 }, "unique": true, "sparse": true }).await.succeeded();
    let documents = (0..DOCUMENTS).map(|id| doc! { "_id": id, "n": 0, "key": -id, "ts": hours_ago(50 - id / 1200) });
    let documents: Vec<_> = documents.chain([doc! { "_id": -1, "ts": expired() }]).collect();
    scene.app.ok(doc! { "insert": EVENTS, "documents": documents }).await;
    scene
}

async fn assert_is_plain(scene: &Scene, documents: i64) {
    assert_eq!(scene.direct.collections().await, [EVENTS]);
    let stored = scene.direct.rows(doc! { "find": EVENTS }).await;
    assert!(stored.iter().map(|row| row.number("_id").unwrap()).eq(0..documents), "they are not all there, in order");
    let indexes = scene.direct.rows(doc! { "listIndexes": EVENTS }).await;
    assert_eq!(indexes.iter().find_map(|index| index.number("expireAfterSeconds")), Some(30 * 86_400));
    scene.app.insert(doc! { "_id": "later", "ts": hours_ago(0) }).await.succeeded();
    assert_eq!(scene.home("later").await, EVENTS);
}

#[tokio::test]
async fn unroll_under_traffic_gives_a_plain_collection_with_its_ttl_index() {
    for server in [Server::Authenticated, Server::Standalone, Server::DocumentDb(Version::V5_0)] {
        let scene = loaded(server).await;
        let documents = under_traffic(&scene, DOCUMENTS, async { drop(scene.operate("unroll NS --yes").await) }).await;
        assert_is_plain(&scene, documents).await;
    }
}

#[tokio::test]
async fn unroll_keeps_to_its_rate_and_goes_on_after_it_was_killed() {
    let scene = loaded(Server::Standalone).await;
    let (mut command, dir) = scene.config.command(&["unroll", &scene.namespace(), "--yes", "--rate", "200"]);
    let (started, unroll) = (Instant::now(), Process::spawn(&mut command, dir));
    eventually("some have moved", async || scene.direct.ok(doc! { "count": EVENTS }).await.number("n") >= Some(600))
        .await;
    assert!(started.elapsed() > Duration::from_secs(2));
    drop(unroll);

    assert_eq!(scene.app.ok(doc! { "count": EVENTS }).await.number("n"), Some(DOCUMENTS));
    scene.operate("unroll NS --yes").await;
    assert_is_plain(&scene, DOCUMENTS).await;
}

#[tokio::test]
async fn open_cursor_holds_the_unroll_back_and_misses_nothing() {
    let scene = loaded(Server::ReplicaSet).await;
    let mut session = scene.app.session().await;
    let mut reply = session.run(doc! { "find": EVENTS, "batchSize": 10 }).await;
    let read = async {
        let mut count = reply.batch().len();
        while let Some(id) = reply.number("cursor.id").filter(|id| *id != 0) {
            tokio::time::sleep(Duration::from_millis(300)).await;
            reply = session.run(doc! { "getMore": id, "collection": EVENTS, "batchSize": 500 }).await.succeeded();
            count += reply.batch().len();
        }
        count
    };

    assert_eq!(tokio::join!(read, scene.operate("unroll NS --yes")).0, DOCUMENTS as usize);
    assert_is_plain(&scene, DOCUMENTS).await;
}

/// A document is deleted from its period only if the server finds it equal to its copy.
#[tokio::test]
async fn unroll_moves_documents_with_odd_values_byte_for_byte() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    let deep = (0..90).fold(bson::rawdoc! {}, |inner, _| bson::rawdoc! { "a": inner });
    let odd = [
        bson::rawdoc! { "nan": f64::NAN, "zero": -0.0, "decimal": "NaN".parse::<bson::Decimal128>().unwrap() },
        bson::rawdoc! { "twice": 1, "twice": 2, "": bson::RawBson::Undefined, "a.b": { "$c": "$d" } },
        bson::rawdoc! { "$sortKey": [bson::RawBson::MinKey], "text": "x".repeat(15 << 20) },
        deep,
    ];
    let events = scene.events().clone_with_type::<bson::RawDocumentBuf>();
    for (id, mut document) in (0..).zip(odd) {
        document.append(bson::cstr!("_id"), id);
        document.append(bson::cstr!("ts"), hours_ago(9));
        events.insert_one(document).await.unwrap();
    }
    let all = async || events.find(doc! {}).await.unwrap().try_collect::<Vec<_>>().await.unwrap();
    let before = all().await;

    scene.operate("unroll NS --yes").await;

    assert!(before.len() == 4 && all().await == before);
    assert_eq!(scene.direct.collections().await, [EVENTS]);
}
