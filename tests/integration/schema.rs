//! Creating and dropping the collection and its indexes, and its validator.

mod applied_rules;
mod conversions;
mod direct_changes;
mod search_indexes;
mod ttl_values;

use std::cell::Cell;

use bson::{Document, doc};
use futures_util::future::join_all;

use crate::fixture::{Commands, DAY, EVENTS, Reply, Scene, Server, code, from_now};
use crate::support::eventually;

const DAY_SECONDS: i64 = 86_400;

fn ttl(seconds: i64) -> Document {
    doc! { "key": { "ts": 1 }, "expireAfterSeconds": seconds }
}

/// The rule follows a TTL index of 30 days. Documents of 20 and of 10 days are in a period each.
async fn following(server: Server) -> Scene {
    let scene = Scene::configured(server, |config, database| config.rule(&format!("{database}.*"), &[])).await;
    scene.app.create_index("ttl", ttl(30 * DAY_SECONDS)).await.succeeded();
    for (id, age) in [(0, 20), (1, 10)] {
        scene.store_apart(&[doc! { "_id": id, "ts": from_now(-age * DAY) }]).await;
    }
    scene
}

/// The index of that name on each period that holds documents.
async fn stored_index(scene: &Scene, name: &str) -> Vec<Option<Document>> {
    let mut found = Vec::new();
    for period in scene.holders(doc! {}).await {
        let indexes = scene.direct.rows(doc! { "listIndexes": period }).await;
        found.push(indexes.into_iter().find(|index| index.text("name") == Some(name)));
    }
    found
}

#[tokio::test]
async fn configured_collection_is_absent_until_the_application_makes_it() {
    let scene = Scene::hourly(Server::Standalone).await;

    assert_eq!(scene.app.find(doc! {}).await, []);
    assert_eq!(scene.app.reply(doc! { "listIndexes": EVENTS }).await.code(), Some(code::NAMESPACE_NOT_FOUND));
    assert_eq!(scene.app.collections().await, [""; 0]);

    scene.fill(1).await;
    let again = scene.app.reply(doc! { "create": EVENTS, "collation": { "locale": "fr" } }).await;
    assert_eq!(again.code(), Some(code::NAMESPACE_EXISTS));
}

#[tokio::test]
async fn index_reaches_past_and_later_periods_and_is_dropped_from_all() {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.fill(2).await;

    let created = scene.app.create_index("n", doc! { "key": { "n": -1 }, "sparse": true }).await.succeeded();
    scene.spread([doc! { "_id": 2 }]).await;

    assert_eq!((created.number("numIndexesBefore"), created.number("numIndexesAfter")), (Some(1), Some(2)));
    let expected = doc! { "v": 2, "key": { "n": -1 }, "name": "n", "sparse": true };
    assert_eq!(stored_index(&scene, "n").await, vec![Some(expected); 3]);

    scene.app.ok(doc! { "dropIndexes": EVENTS, "index": "n" }).await;
    scene.spread([doc! { "_id": 3 }]).await;
    assert_eq!(stored_index(&scene, "n").await, vec![None; 4]);
}

#[tokio::test]
async fn index_created_during_rolls_reaches_every_period() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(1).await;
    let names = ["a", "b", "c"];
    let create = async {
        for name in names {
            scene.app.create_index(name, doc! { "key": { name: 1 } }).await.succeeded();
        }
    };

    tokio::join!(create, scene.keep_rolling(6));

    for name in names {
        assert!(stored_index(&scene, name).await.iter().all(Option::is_some), "a period lacks {name}");
    }
}

#[tokio::test]
async fn ttl_index_is_echoed_as_created_but_runs_on_no_period() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.app.create_index("ttl", ttl(2_592_000)).await.succeeded();
    scene.fill(2).await;

    let listed = scene.app.rows(doc! { "listIndexes": EVENTS }).await;

    assert_eq!(listed[1..], [doc! { "v": 2, "key": { "ts": 1 }, "name": "ttl", "expireAfterSeconds": 2_592_000 }]);
    assert_eq!(stored_index(&scene, "ttl").await, vec![Some(doc! { "v": 2, "key": { "ts": 1 }, "name": "ttl" }); 2]);
    scene.app.create_index("ttl", ttl(2_592_000)).await.succeeded();
    assert_eq!(scene.app.create_index("ttl", ttl(60)).await.code(), Some(code::INDEX_OPTIONS_CONFLICT));
}

#[tokio::test]
async fn dropped_collection_is_gone_and_starts_afresh() {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.app.create_index("key", doc! { "key": { "key": 1 }, "unique": true }).await.succeeded();
    scene.spread((0..3).map(|id| doc! { "_id": id, "key": id })).await;
    let (_proxy, other) = scene.another_proxy(&scene.config).await;
    assert_eq!(other.ids(doc! {}).await, [0, 1, 2]);

    scene.events().drop().await.unwrap();

    assert_eq!(other.find(doc! {}).await, []);
    assert_eq!(scene.app.collections().await, [""; 0]);
    // A drop that takes over 100 ms is put off.
    eventually("nothing is stored", async || scene.direct.collections().await.is_empty()).await;
    other.insert(doc! { "_id": 0, "key": 0, "ts": scene.next_hour() }).await.succeeded();
    scene.spread([doc! { "_id": 1, "key": 0 }]).await;
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1]);
}

#[tokio::test]
async fn dropped_database_starts_afresh() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(3).await;

    scene.app.drop().await.unwrap();

    assert_eq!(scene.direct.collections().await, [""; 0]);
    scene.fill(2).await;
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1]);
}

#[tokio::test]
async fn default_collation_holds_across_periods() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.app.ok(doc! { "create": EVENTS, "collation": { "locale": "en", "strength": 2 } }).await;
    scene.spread(["B", "c", "a"].map(|id| doc! { "_id": id })).await;

    let sorted = scene.app.find(doc! {}).await;

    assert_eq!(sorted.iter().filter_map(|row| row.text("_id")).collect::<Vec<_>>(), ["a", "B", "c"]);
    assert_eq!(scene.app.find(doc! { "_id": "b" }).await.len(), 1);
    assert_eq!(scene.app.insert(doc! { "_id": "b" }).await.code(), Some(code::DUPLICATE_KEY));
}

#[tokio::test]
async fn validator_refuses_the_invalid_and_only_those_while_periods_roll() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    let validator = doc! { "n": { "$not": { "$lt": 0 } } };
    scene.app.ok(doc! { "create": EVENTS, "validator": &validator }).await;
    scene.fill(1).await;
    let rolling = Cell::new(true);
    let roller = async {
        scene.keep_rolling(8).await;
        rolling.set(false);
    };
    let writer = async || {
        while rolling.get() {
            scene.app.insert(doc! { "n": 1 }).await.succeeded();
            scene.app.update_one(doc! { "_id": 0 }, doc! { "$inc": { "n": 1 } }).await.succeeded();
            for refusal in [
                scene.app.insert(doc! { "n": -1 }).await,
                scene.app.update_one(doc! { "_id": 0 }, doc! { "$set": { "n": -1 } }).await,
            ] {
                assert_eq!(refusal.code(), Some(code::DOCUMENT_VALIDATION_FAILURE), "{refusal}");
                assert_eq!(refusal.text("writeErrors.0.errInfo.details.operatorName"), Some("$not"), "{refusal}");
            }
        }
    };

    tokio::join!(roller, join_all([writer(), writer(), writer()]));

    assert_eq!(scene.holders(doc! { "n": -1 }).await, [""; 0]);
    let listed = scene.app.rows(doc! { "listCollections": 1 }).await;
    assert_eq!(listed[0].at("options.validator"), Some(&validator.into()));
}

#[tokio::test]
async fn document_that_bypassed_the_validator_can_still_move() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.app.ok(doc! { "create": EVENTS, "validator": { "n": { "$ne": -1 } } }).await;
    let invalid = doc! { "_id": 0, "n": -1, "ts": scene.next_hour() };
    scene.events().insert_one(invalid).bypass_document_validation(true).await.unwrap();
    scene.roll().await;

    let mended = scene.app.update_one(doc! { "_id": 0 }, doc! { "$set": { "n": 1, "ts": scene.next_hour() } }).await;

    assert_eq!(mended.succeeded().number("nModified"), Some(1));
}
