//! Which period a document goes to.

use bson::{Bson, DateTime, doc};

use crate::fixture::{Commands, DAY, EVENTS, HOURLY, Reply, Scene, Server, expired, from_now, hours_ago, object_id};

const BY_TIME: (&str, &str) = ("placement", "time");

#[tokio::test]
async fn history_in_one_batch_fills_a_period_for_each_hour() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    let documents: Vec<_> = (0..8).map(|id| doc! { "_id": id, "ts": hours_ago(9 - id / 2) }).collect();

    scene.events().insert_many(documents).await.unwrap();

    let periods = scene.periods().await;
    for id in 0..8 {
        assert_eq!(scene.home(id).await, periods[id as usize / 2]);
    }
}

#[tokio::test]
async fn late_expired_and_undated_documents_join_the_current_period() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(2).await;

    let times = [hours_ago(500).into(), expired().into(), Bson::Null];
    scene.events().insert_many(times.map(|time| doc! { "ts": time, "odd": true })).await.unwrap();

    assert_eq!(scene.holders(doc! { "odd": true }).await, [scene.home(1).await]);
}

#[tokio::test]
async fn unsorted_read_gives_older_periods_first() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    let ids = [3, 0, 4, 1, 2];
    scene.spread(ids.map(|id| doc! { "_id": id })).await;

    for batch_size in [2, 100] {
        let rows = scene.app.rows(doc! { "find": EVENTS, "projection": { "ts": 0 }, "batchSize": batch_size }).await;
        assert_eq!(rows, ids.map(|id| doc! { "_id": id }));
    }
}

#[tokio::test]
async fn odd_times_make_no_flood_of_periods() {
    let scene = Scene::hourly(Server::Standalone).await;
    let far = (1..200).flat_map(|days| [from_now(days * DAY), from_now(-(30 + days) * DAY)]);
    let times = far.chain([DateTime::MIN, DateTime::MAX]);

    scene.events().insert_many(times.map(|time| doc! { "ts": time })).await.unwrap();

    assert!(scene.periods().await.len() <= 3);
    assert_eq!(scene.events().count_documents(doc! {}).await.unwrap(), 200);
}

#[tokio::test]
async fn document_without_an_id_gets_one() {
    let scene = Scene::with_rule(Server::ReplicaSet, &[HOURLY, &[("time_field", "_id")]].concat()).await;
    scene.app.insert(doc! { "_id": object_id(hours_ago(5), 1) }).await.succeeded();

    scene.app.insert(doc! { "fresh": true }).await.succeeded();
    let upsert = doc! { "q": { "made": true }, "u": { "$set": { "fresh": true } }, "upsert": true };
    let upserted = scene.app.ok(doc! { "update": EVENTS, "updates": [upsert] }).await;

    let rows = scene.app.find(doc! { "fresh": true }).await;
    assert!(rows.len() == 2 && rows.iter().all(|row| row.get_object_id("_id").is_ok()), "{rows:?}");
    assert_eq!(scene.app.find(doc! { "_id": upserted.at("upserted.0._id") }).await.len(), 1);
}

#[tokio::test]
async fn placed_by_time_a_late_document_goes_to_its_own_period() {
    let scene = Scene::with_rule(Server::ReplicaSet, &[HOURLY, &[BY_TIME]].concat()).await;

    let documents = (0..).zip([2, 9, 2, 9]).map(|(id, hours)| doc! { "_id": id, "ts": hours_ago(hours) });
    scene.events().insert_many(documents.chain([doc! { "_id": 4 }])).await.unwrap();

    assert_eq!(scene.home(0).await, scene.home(2).await);
    assert_eq!(scene.home(1).await, scene.home(3).await);
    assert!(scene.home(1).await < scene.home(0).await);
    assert_eq!(scene.home(4).await, EVENTS);
}

#[tokio::test]
async fn placed_by_time_an_update_may_not_leave_its_period() {
    let scene = Scene::with_rule(Server::ReplicaSet, &[HOURLY, &[BY_TIME]].concat()).await;
    scene.fill(2).await;
    let before = scene.app.find(doc! {}).await;

    let reply = scene.app.update_one(doc! { "_id": 0 }, doc! { "$set": { "ts": hours_ago(1) } }).await;

    assert!(reply.code().is_some() && reply.to_string().contains("placement"), "{reply}");
    assert_eq!(scene.app.find(doc! {}).await, before);
}
