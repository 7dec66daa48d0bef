//! The proxy behind the gateway that stands in for Amazon DocumentDB. The differential harness has the rest.

use bson::doc;
use futures_util::TryStreamExt;

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, code, expiring_after, from_now, hours_ago};
use crate::support::{eventually, gateway::Version, in_time};

const SERVER: Server = Server::DocumentDb(Version::V5_0);

fn assert_sent_nothing_unsupported(scene: &Scene) {
    let refusals = scene.gateway.as_ref().unwrap().refusals();
    assert!(refusals.is_empty(), "{refusals:?}");
}

#[tokio::test]
async fn periods_are_fenced_beside_a_validator_carried_and_dropped() {
    let scene = Scene::with_rule(SERVER, &expiring_after("2s")).await;
    scene.app.ok(doc! { "create": EVENTS, "validator": { "$jsonSchema": { "required": ["n"] } } }).await;
    scene.app.insert(doc! { "_id": 0, "n": 0, "ts": from_now(0) }).await.succeeded();
    scene.app.insert(doc! { "_id": 1, "n": 0 }).await.succeeded();

    eventually("the first period is dropped", async || {
        scene.app.insert(doc! { "n": 1, "ts": from_now(0) }).await.succeeded();
        assert_eq!(scene.app.insert(doc! { "ts": from_now(0) }).await.code(), Some(code::DOCUMENT_VALIDATION_FAILURE));
        scene.holders(doc! { "_id": 0 }).await.is_empty()
    })
    .await;

    assert_eq!(scene.app.ids(doc! { "n": 0 }).await, [1]);
    for command in ["status", "check", "repair --yes"] {
        scene.operate(command).await;
    }
    assert_sent_nothing_unsupported(&scene);
}

#[tokio::test]
async fn sorted_read_over_more_periods_than_there_are_cursors_keeps_few_open() {
    let scene = Scene::hourly(SERVER).await;
    let documents =
        (0..32 * 1100).map(|id| doc! { "_id": id, "n": id * 7919 % 35_201, "ts": hours_ago(100 - id / 1100) });
    scene.app.ok(doc! { "insert": EVENTS, "documents": documents.collect::<Vec<_>>() }).await;
    // Measuring a period takes a cursor too.
    scene.settled().await;

    let mut cursor = scene.events().find(doc! {}).sort(doc! { "n": 1 }).projection(doc! { "ts": 0 }).await.unwrap();
    let first = cursor.try_next().await.unwrap().unwrap();
    assert!(scene.gateway.as_ref().unwrap().open_cursors() <= 3);

    let rest: Vec<_> = cursor.try_collect().await.unwrap();
    assert_eq!((first.number("n"), rest.len() + 1), (Some(0), 32 * 1100));
    assert!(rest.is_sorted_by_key(|row| row.number("n")));
    assert_sent_nothing_unsupported(&scene);
}

#[tokio::test]
async fn change_streams_are_switched_on_for_every_period() {
    let scene = Scene::hourly(SERVER).await;
    scene.fill(2).await;
    let as_root = format!("mongodb://root:{}@{}/?retryWrites=false", crate::support::PASSWORD, scene.proxy.address());
    let admin = mongodb::Client::with_uri_str(as_root).await.unwrap().database("admin");
    admin.ok(doc! { "modifyChangeStreams": 1, "database": scene.name(), "collection": EVENTS, "enable": true }).await;
    let mut stream =
        scene.events().watch().pipeline([doc! { "$match": { "documentKey._id": { "$ne": 2 } } }]).await.unwrap();

    scene.app.update_one(doc! { "_id": 0 }, doc! { "$inc": { "n": 1 } }).await.succeeded();
    scene.spread([doc! { "_id": 2 }, doc! { "_id": 3 }]).await;

    for id in [0, 3] {
        assert_eq!(
            in_time("an event", stream.try_next()).await.unwrap().unwrap().document_key,
            Some(doc! { "_id": id })
        );
    }
    assert_sent_nothing_unsupported(&scene);
}

#[tokio::test]
async fn retryable_write_is_refused_with_the_way_out() {
    let scene = Scene::hourly(Server::DocumentDb(Version::V8_0_3)).await;

    let error = scene.events().insert_one(doc! { "ts": hours_ago(1) }).await.unwrap_err();

    assert!(error.to_string().contains("retryWrites=false"), "{error}");
}

#[tokio::test]
async fn longest_name_still_rolls() {
    let scene = Scene::configured(SERVER, |config, database| config.rule(&format!("{database}.*"), HOURLY)).await;
    let name = "n".repeat(254 - scene.name().len());

    scene.app.ok(doc! { "insert": &name, "documents": [{ "ts": hours_ago(3) }, { "ts": hours_ago(2) }] }).await;

    assert_eq!((scene.direct.collections().await.len(), scene.app.collections().await), (3, vec![name.clone()]));
    assert_eq!(scene.app.rows(doc! { "find": name }).await.len(), 2);
    assert_sent_nothing_unsupported(&scene);
}
