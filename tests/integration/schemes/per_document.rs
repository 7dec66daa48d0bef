//! `ttl_field`: a retention of the document's own.

use bson::{Bson, bson, doc};

use crate::fixture::{Commands, DAY, EVENTS, HOURLY, Reply, Scene, Server, code, expiring_after, from_now, hours_ago};
use crate::support::eventually;

const OWN: [(&str, &str); 1] = [("ttl_field", "ttl")];

#[tokio::test]
async fn own_retention_overrides_the_collections_either_way() {
    let scene = Scene::with_rule(Server::Authenticated, &[HOURLY, &OWN].concat()).await;
    let cases = [
        (40_i64, bson!(50 * 86_400), true),
        (40, bson!(35.5 * 86_400.0), false),
        (40, bson!(-1), true),
        (40, bson!(i64::MAX), true),
        (40, bson!("-1"), false),
        (40, bson!([-1]), false),
        (5, bson!(3600), false),
        (5, bson!(0), false),
        (5, bson!(-2), true),
        (5, bson!([0]), true),
        (5, bson!(f64::NAN), true),
        (5, Bson::Null, true),
    ];
    for (id, (age, ttl, _)) in (0..).zip(&cases) {
        scene.app.insert(doc! { "_id": id, "ts": from_now(-age * DAY), "ttl": ttl }).await.succeeded();
    }
    scene.app.insert(doc! { "_id": 99, "ts": hours_ago(2) }).await.succeeded();
    scene.settled().await;

    let live: Vec<_> = (0..).zip(&cases).filter(|(_, case)| case.2).map(|(id, _)| id).collect();
    assert_eq!(scene.app.ids(doc! { "_id": { "$lt": 99 } }).await, live);
    for (id, (.., is_live)) in (0..).zip(&cases) {
        assert_eq!(scene.app.insert(doc! { "_id": id }).await.code(), is_live.then_some(code::DUPLICATE_KEY), "{id}");
    }
    scene.app.update_one(doc! { "_id": 2 }, doc! { "$unset": { "ttl": 1 } }).await.succeeded();
    assert_eq!(scene.app.ids(doc! { "_id": 2 }).await, [0; 0]);
}

#[tokio::test]
async fn longer_retention_outlives_the_period_and_the_bases_ttl_index() {
    let scene = Scene::with_rule(Server::ReplicaSet, &[&expiring_after("2s")[..], &OWN].concat()).await;
    scene.app.create_index("ttl", doc! { "key": { "ts": 1 }, "expireAfterSeconds": 2 }).await.succeeded();
    let documents = [doc! { "_id": 0, "ts": from_now(0) }, doc! { "_id": 1, "ts": from_now(0), "ttl": 3600 }];
    scene.app.ok(doc! { "insert": EVENTS, "documents": documents.to_vec() }).await;

    eventually("the period is dropped", async || scene.holders(doc! { "_id": 0 }).await.is_empty()).await;
    assert_eq!(scene.app.ids(doc! {}).await, [1]);
    let parked = scene.direct.rows(doc! { "listIndexes": EVENTS }).await;
    assert_eq!(parked[1].number("expireAfterSeconds"), Some(i32::MAX.into()));
}

#[tokio::test]
async fn under_forever_only_documents_with_their_own_retention_go() {
    let scene = Scene::with_rule(Server::Standalone, &[&expiring_after("forever")[..], &OWN].concat()).await;
    let documents = [doc! { "_id": 0, "ts": from_now(0), "ttl": 1 }, doc! { "_id": 1, "ts": from_now(0) }];
    scene.app.ok(doc! { "insert": EVENTS, "documents": documents.to_vec() }).await;

    eventually("it is swept", async || scene.holders(doc! { "_id": 0 }).await.is_empty()).await;
    assert_eq!(scene.app.ids(doc! {}).await, [1]);
}
