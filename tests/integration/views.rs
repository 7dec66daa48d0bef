//! A view of a rolling collection reads all its periods.

use bson::doc;

use crate::fixture::{Commands, EVENTS, Reply, Server, Twins};
use crate::support::eventually;

async fn assert_same_reads(twins: &Twins, view: &str) {
    twins
        .same_rows(doc! {
            "find": view,
            "filter": { "n": { "$gt": 1 } },
            "sort": { "n": -1 },
            "skip": 1,
            "limit": 5,
            "projection": { "n": 1 },
        })
        .await;
    twins.same_pipeline(view, [doc! { "$sortByCount": "$kind" }, doc! { "$sort": { "_id": 1 } }]).await;
    twins.same_reply(doc! { "count": view, "query": { "n": { "$lt": 100 } } }, &["n"]).await;
    twins.same_reply(doc! { "distinct": view, "key": "user", "query": { "user": 2 } }, &["values"]).await;
    twins
        .same_pipeline(
            "users",
            [doc! { "$lookup": { "from": view, "localField": "friends", "foreignField": "kind", "as": "seen" } }],
        )
        .await;
}

#[tokio::test]
async fn views_made_before_and_after_the_first_roll_read_every_period() {
    let twins = Twins::empty(Server::Authenticated).await;
    twins
        .both(doc! { "create": "early", "viewOn": EVENTS, "pipeline": [{ "$set": { "kind": { "$mod": ["$n", 3] } } }] })
        .await;
    let twins = twins.fill().await;
    twins.both(doc! { "create": "nested", "viewOn": "early", "pipeline": [{ "$match": { "n": { "$ne": 5 } } }] }).await;
    twins.both(doc! { "create": "joined", "viewOn": "users", "pipeline": [{ "$unionWith": "nested" }] }).await;

    for view in ["early", "nested", "joined"] {
        assert_same_reads(&twins, view).await;
    }
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn every_proxy_follows_a_view_as_it_changes() {
    let twins = Twins::filled(Server::Standalone).await;
    let (_proxy, other) = twins.scene.another_proxy(&twins.scene.bare_config()).await;
    let count = async || other.ok(doc! { "count": "view" }).await.number("n");
    let app = &twins.scene.app;

    app.ok(doc! { "create": "view", "viewOn": EVENTS, "pipeline": [] }).await;
    assert_eq!(count().await, Some(12));
    app.ok(doc! { "collMod": "view", "viewOn": "users", "pipeline": [] }).await;
    assert_eq!(count().await, Some(5));
    app.ok(doc! { "collMod": "view", "viewOn": EVENTS, "pipeline": [{ "$limit": 7 }] }).await;
    assert_eq!(count().await, Some(7));
    app.ok(doc! { "drop": "view" }).await;
    assert_eq!(count().await, Some(0));

    twins.scene.direct.ok(doc! { "create": "view", "viewOn": EVENTS, "pipeline": [] }).await;
    eventually("a view made around the proxies is noticed", async || count().await == Some(12)).await;
}
