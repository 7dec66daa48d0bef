//! A TTL's value is judged by the server, and means what it means on a plain collection.

use bson::{Bson, Document, doc};

use super::{DAY_SECONDS, following, ttl};
use crate::fixture::{Commands, DAY, EVENTS, HOURLY, Reply, Scene, Server, Twins, code, from_now};

fn odd_values() -> Vec<Bson> {
    let decimal = |text: &str| Bson::Decimal128(text.parse().unwrap());
    let doubles = [f64::NAN, f64::INFINITY, -0.5, 60.7].map(Bson::from);
    let others = [(-1).into(), i32::MAX.into(), (1_i64 << 31).into(), decimal("60.7"), "off".into(), Bson::Null];
    doubles.into_iter().chain(others).collect()
}

fn twins_of(scene: Scene) -> Twins {
    Twins { plain: scene.direct.client().database(&format!("{}_plain", scene.name())), scene }
}

/// Asserts that the command gets the same answer, and leaves the same listings. Says whether it succeeded.
async fn same_effect(twins: &Twins, command: Document) -> bool {
    let Twins { scene, plain } = twins;
    let (ours, theirs) = (scene.app.reply(command.clone()).await, plain.reply(command.clone()).await);
    for path in ["ok", "code", "expireAfterSeconds_old", "expireAfterSeconds_new", "numIndexesAfter"] {
        assert_eq!(ours.at(path), theirs.at(path), "{path} of {command}: {ours}");
    }
    if theirs.code() == Some(code::INDEX_OPTIONS_CONFLICT) {
        assert_eq!(ours.text("errmsg"), theirs.text("errmsg"));
    }
    let listed = async |db: &mongodb::Database| {
        let collections = db.rows(doc! { "listCollections": 1 }).await;
        (collections[0].at("options").cloned(), db.rows(doc! { "listIndexes": EVENTS }).await)
    };
    assert_eq!(listed(&scene.app).await, listed(plain).await, "after {command}");
    theirs.code().is_none()
}

fn create(seconds: impl Into<Bson>) -> Document {
    doc! { "createIndexes": EVENTS, "indexes": [{ "key": { "ts": 1 }, "name": "ttl", "expireAfterSeconds": seconds.into() }] }
}

fn modify(seconds: impl Into<Bson>) -> Document {
    doc! { "collMod": EVENTS, "index": { "name": "ttl", "expireAfterSeconds": seconds.into() } }
}

#[tokio::test]
async fn index_takes_the_values_that_a_plain_one_takes_and_never_outruns_the_rule() {
    let twins = Twins::empty(Server::Standalone).await;
    twins.plain.ok(doc! { "create": EVENTS }).await;
    twins.scene.fill(1).await;
    let spares_the_base = async || {
        let stored = twins.scene.direct.rows(doc! { "listIndexes": EVENTS }).await;
        assert!(stored[1].number("expireAfterSeconds") >= Some(30 * DAY_SECONDS), "{stored:?}");
    };

    for value in odd_values() {
        if same_effect(&twins, create(value)).await {
            spares_the_base().await;
            twins.both(doc! { "dropIndexes": EVENTS, "index": "ttl" }).await;
        }
    }
    twins.both(create(1000)).await;
    for value in [1000.0.into(), 1000.5.into(), i32::MAX.into(), Bson::from(5)] {
        same_effect(&twins, create(value)).await;
    }
    for value in odd_values() {
        same_effect(&twins, modify(value)).await;
        spares_the_base().await;
    }

    assert_eq!(twins.scene.app.ids(doc! {}).await, [0]);
}

#[tokio::test]
async fn clustered_collection_takes_the_values_that_a_plain_one_takes() {
    let twins = twins_of(Scene::with_rule(Server::Standalone, &[HOURLY, &[("time_field", "_id")]].concat()).await);
    let create = |seconds: i32| {
        doc! { "create": EVENTS, "clusteredIndex": { "key": { "_id": 1 }, "unique": true }, "expireAfterSeconds": seconds }
    };
    twins.both(create(1000)).await;
    twins.scene.app.insert(doc! {}).await.succeeded();

    for seconds in [1000, 5, 1_700_000_000] {
        same_effect(&twins, create(seconds)).await;
    }
    for value in [1_700_000_000.into()].into_iter().chain(odd_values()) {
        same_effect(&twins, doc! { "collMod": EVENTS, "expireAfterSeconds": value }).await;
        let stored = twins.scene.direct.rows(doc! { "listCollections": 1, "filter": { "name": EVENTS } }).await;
        assert!(stored[0].number("options.expireAfterSeconds").is_none_or(|seconds| seconds == 1_700_000_000));
    }
}

#[tokio::test]
async fn refused_index_expires_nothing() {
    let scene = following(Server::Standalone).await;
    let second = |seconds: f64| doc! { "key": { "ts": -1 }, "name": "second", "expireAfterSeconds": seconds };
    let unique = doc! { "key": { "absent": 1 }, "name": "unique", "unique": true };

    for (indexes, expected) in [(vec![second(f64::NAN)], 67), (vec![second(1.0), unique], code::DUPLICATE_KEY)] {
        let reply = scene.app.reply(doc! { "createIndexes": EVENTS, "indexes": indexes }).await;

        assert_eq!(reply.code(), Some(expected), "{reply}");
        assert_eq!(scene.app.ids(doc! {}).await, [0, 1]);
        assert_eq!(scene.direct.rows(doc! { "listIndexes": EVENTS }).await.len(), 2);
    }
}

#[tokio::test]
async fn greatest_ttl_stops_expiry_by_the_time_it_is_acknowledged() {
    for (stop, is_paused) in [(Bson::from(i32::MAX), false), (f64::INFINITY.into(), true)] {
        let scene = following(Server::Standalone).await;
        if is_paused {
            scene.operate("pause NS").await;
        }

        let stopped = scene.app.ok(modify(stop)).await;
        scene.app.insert(doc! { "_id": 2, "ts": from_now(-900 * DAY) }).await.succeeded();

        assert_eq!(stopped.number("expireAfterSeconds_old"), Some(30 * DAY_SECONDS));
        // An application that restarts makes its index again.
        assert_eq!(
            scene.app.create_index("ttl", ttl(30 * DAY_SECONDS)).await.code(),
            Some(code::INDEX_OPTIONS_CONFLICT)
        );
        assert_eq!(scene.app.ids(doc! {}).await, [0, 1, 2]);
        assert!(scene.operate("status").await.contains("in periods of 3d"));
    }
}
