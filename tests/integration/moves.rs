//! Updates of the time, which bring a document into the current period.

use bson::{DateTime, bson, doc};
use futures_util::future::join_all;
use mongodb::options::ReturnDocument;

use crate::fixture::{Commands, EVENTS, Reply, SECOND, Scene, Server, expired, from_now, hours_ago};

#[tokio::test]
async fn update_of_the_time_moves_the_document_and_any_other_leaves_it() {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.fill(3).await;
    let (first, second, last) = (scene.home(0).await, scene.home(1).await, scene.home(2).await);

    scene.app.update_one(doc! { "_id": 0 }, doc! { "$inc": { "n": 1 } }).await.succeeded();
    scene.app.update_one(doc! { "_id": 1 }, doc! { "$set": { "ts": DateTime::now() } }).await.succeeded();

    assert_eq!(scene.home(0).await, first);
    assert!(scene.home(1).await > last, "it was in {second}, and an update of the time counts as now");
}

/// The oracle cannot judge these: each side would read the clock for itself.
async fn servers_clock_sets_the_time(server: Server) {
    let scene = Scene::hourly(server).await;
    scene.fill(5).await;
    let updates = [
        bson!({ "$currentDate": { "ts": true } }),
        bson!([{ "$set": { "ts": "$$NOW" } }]),
        bson!([{ "$set": { "ts": { "$subtract": ["$$NOW", "$$lag"] } } }]),
    ];
    let began = from_now(-SECOND);

    for (id, update) in (0..).zip(updates) {
        let command = doc! {
            "findAndModify": EVENTS,
            "query": { "_id": id },
            "update": update,
            "new": true,
            "let": { "lag": 1 },
        };
        let time = scene.app.ok(command).await.at("value.ts").cloned();
        assert_eq!(scene.app.ids(doc! { "_id": id, "ts": time }).await, [id]);
    }
    scene.events().update_many(doc! { "_id": { "$gte": 3 } }, doc! { "$currentDate": { "ts": true } }).await.unwrap();

    assert_eq!(scene.app.ids(doc! { "ts": { "$gte": began } }).await, [0, 1, 2, 3, 4]);
}

#[tokio::test]
async fn servers_clock_sets_the_time_on_a_standalone() {
    servers_clock_sets_the_time(Server::Standalone).await;
}

#[tokio::test]
async fn servers_clock_sets_the_time_on_a_replica_set() {
    servers_clock_sets_the_time(Server::ReplicaSet).await;
}

#[tokio::test]
async fn time_set_backwards_expires_the_document_after_returning_it() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(2).await;

    let events = scene.events();
    let update = events.find_one_and_update(doc! { "_id": 0 }, doc! { "$set": { "ts": expired() } });
    let after = update.return_document(ReturnDocument::After).await.unwrap();

    assert_eq!(after, Some(doc! { "_id": 0, "n": 0, "ts": expired() }));
    assert_eq!(scene.app.ids(doc! {}).await, [1]);
}

#[tokio::test]
async fn racing_touches_count_once_each_and_no_reader_misses_a_document() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(6).await;
    let (_proxy, other) = scene.another_proxy(&scene.config).await;
    let clients = [&scene.app, &other].repeat(3).into_iter().map(async |app| {
        for id in 0..6 {
            let touch = doc! { "$inc": { "n": 1 }, "$set": { "ts": hours_ago(1) } };
            assert_eq!(app.update_one(doc! { "_id": id }, touch).await.succeeded().number("n"), Some(1));
            assert_eq!(app.ids(doc! {}).await, [0, 1, 2, 3, 4, 5]);
        }
    });

    join_all(clients).await;

    assert_eq!(scene.app.ids(doc! { "n": 6 }).await, [0, 1, 2, 3, 4, 5]);
}

#[tokio::test]
async fn update_many_counts_once_on_documents_that_move_meanwhile() {
    const DOCUMENTS: i64 = 90;
    const ROUNDS: i32 = 10;
    let scene = Scene::hourly(Server::ReplicaSet).await;
    let documents = (0..DOCUMENTS).map(|id| doc! { "_id": id, "n": 0, "ts": hours_ago(9 - id / 15) });
    scene.events().insert_many(documents).await.unwrap();
    let (_proxy, other) = scene.another_proxy(&scene.config).await;
    let mover = async {
        for id in 0..DOCUMENTS {
            other.update_one(doc! { "_id": id }, doc! { "$set": { "ts": DateTime::now() } }).await.succeeded();
        }
    };
    let counter = async {
        for _ in 0..ROUNDS {
            let result = scene.events().update_many(doc! {}, doc! { "$inc": { "n": 1 } }).await.unwrap();
            assert_eq!(result.modified_count, DOCUMENTS as u64);
        }
    };

    tokio::join!(mover, counter);

    assert_eq!(scene.app.find(doc! { "n": { "$ne": ROUNDS } }).await, []);
}

#[tokio::test]
async fn cursor_sees_every_untouched_document_once_while_others_move_and_periods_roll() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(6).await;
    let mut cursor = scene.events().find(doc! {}).sort(doc! { "_id": 1 }).batch_size(2).await.unwrap();

    scene.roll().await;
    for id in [0, 4] {
        scene.app.update_one(doc! { "_id": id }, doc! { "$set": { "ts": DateTime::now() } }).await.succeeded();
    }

    let mut ids = Vec::new();
    while cursor.advance().await.unwrap() {
        ids.push(cursor.current().get_i32("_id").unwrap());
    }
    ids.retain(|id| ![0, 4].contains(id));
    assert_eq!(ids, [1, 2, 3, 5]);
}
