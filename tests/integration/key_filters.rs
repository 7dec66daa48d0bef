//! Automatic key filters: where they are built, and how they give way to updates.

use bson::{Bson, DateTime, Document, doc};

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server};
use crate::support::eventually;

/// Five periods, each with one document whose `trace` is its `_id`. The indexes come once four of them have closed.
async fn traced(scene: Scene) -> Scene {
    scene.spread((0..5).map(|id| doc! { "_id": id, "trace": id, "span": id, "level": "info" })).await;
    for field in ["trace", "span", "level"] {
        scene.app.create_index(field, doc! { "key": { field: 1 } }).await.succeeded();
    }
    scene.settled().await;
    scene
}

fn absent() -> Document {
    doc! { "trace": -1 }
}

#[tokio::test]
async fn only_a_field_that_is_looked_up_and_that_few_periods_hold_gets_filters() {
    let scene = traced(Scene::hourly(Server::Authenticated).await).await;
    let stranger = scene.as_user(None).await;
    for _ in 0..16 {
        scene.app.find(doc! { "level": "info" }).await;
        assert!(stranger.reply(doc! { "find": EVENTS, "filter": { "span": -1 } }).await.code().is_some());
    }

    scene.look_up_until_pruned(&scene.app, absent(), 1).await;

    let before = scene.proxy.metrics().await;
    assert_eq!(scene.app.ids(doc! { "trace": 2 }).await, [2]);
    let updated = scene.app.update_one(doc! { "trace": 2 }, doc! { "$set": { "level": "warn" } }).await;
    assert_eq!(updated.number("nModified"), Some(1));
    let after = scene.proxy.metrics().await;
    let touched = after.total("mongoroll_periods_touched_total") - before.total("mongoroll_periods_touched_total");
    assert_eq!((touched, after.total("mongoroll_key_filters_built_total")), (3.0, 4.0));
    let explained = scene.app.ok(doc! { "explain": { "find": EVENTS, "filter": { "trace": 2 } } }).await;
    let periods = explained.list("mongoroll.periods").iter().filter_map(Bson::as_document);
    let pruned = periods.filter(|period| period.text("reason") == Some("its automatic key filter lacks the value"));
    assert_eq!(pruned.count(), 3, "{explained}");
}

#[tokio::test]
async fn update_of_the_field_stays_in_place_and_the_filter_is_built_again() {
    let scene = traced(Scene::hourly(Server::ReplicaSet).await).await;
    let (_proxy, other) = scene.another_proxy(&scene.config).await;
    // A replacement would open the period of the present.
    scene.store_apart(&[doc! { "_id": 5, "ts": DateTime::now() }]).await;
    scene.settled().await;
    scene.look_up_until_pruned(&other, absent(), 1).await;
    let home = scene.home(1).await;

    let mut same_key = scene.app.find(doc! { "_id": 2 }).await.remove(0);
    same_key.insert("level", "warn");
    other.update_one(doc! { "trace": 2 }, same_key).await.succeeded();
    other.update_one(doc! { "trace": 1 }, doc! { "$inc": { "trace": 100 } }).await.succeeded();

    assert_eq!(scene.app.ids(doc! { "trace": 101 }).await, [1]);
    assert_eq!((scene.read_by(absent()).await.len(), scene.home(1).await), (2, home));
    eventually("the metric shows it", async || {
        scene.proxy.metrics().await.total("mongoroll_key_filters_withdrawn") == 1.0
    })
    .await;
    // A lookup that touches only two periods is not worth counting.
    scene.look_up_until_pruned(&scene.app, doc! { "trace": 3 }, 2).await;
    assert_eq!(other.ids(doc! { "trace": 101 }).await, [1]);
}

#[tokio::test]
async fn period_that_an_open_transaction_has_updated_gets_no_filter() {
    let scene = traced(Scene::hourly(Server::ReplicaSet).await).await;
    let (_proxy, other) = scene.another_proxy(&scene.config).await;
    let mut session = other.session().await;
    let rekey =
        |id: i32| doc! { "update": EVENTS, "updates": [{ "q": { "_id": id }, "u": { "$inc": { "trace": 100 } } }] };
    session.begin();
    session.run(rekey(1)).await.succeeded();

    scene.look_up_until_pruned(&scene.app, absent(), 2).await;
    session.run(rekey(2)).await.succeeded();

    let rekeyed = doc! { "trace": { "$in": [101, 102] } };
    assert_eq!(session.rows(doc! { "find": EVENTS, "filter": &rekeyed }).await.len(), 2);
    session.commit().await.succeeded();
    assert_eq!(scene.app.ids(rekeyed).await, [1, 2]);
}
