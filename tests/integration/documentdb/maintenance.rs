//! The keys of a rule that make the proxy send further commands of its own.

use bson::{DateTime, Document, doc};
use futures_util::TryStreamExt;

use super::{SERVER, assert_sent_nothing_unsupported};
use crate::fixture::{Commands, DAY, EVENTS, HOURLY, Reply, SECOND, Scene, Server, code, expiring_after, from_now};
use crate::support::gateway::Version;
use crate::support::{eventually, in_time};

async fn switch_streams_on(scene: &Scene) {
    let admin = scene.gateway.as_ref().unwrap().client().await.database("admin");
    admin.ok(doc! { "modifyChangeStreams": 1, "database": scene.name(), "collection": "", "enable": true }).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn periods_follow_lifetimes_under_max_size_and_get_a_parquet_copy() {
    let store = tempfile::tempdir().unwrap();
    let archive = format!("{{ url = 'file://{}', parquet = true }}", store.path().display());
    let rule = [("time_field", "expires"), ("retention", "0s"), ("max_size", "1GB"), ("archive", &archive)];
    let scene = Scene::with_rule(SERVER, &rule).await;
    scene.app.insert(doc! { "_id": 0, "expires": from_now(DAY) }).await.succeeded();
    let codes = vec![doc! { "code": true, "expires": from_now(SECOND) }; 300];
    scene.app.ok(doc! { "insert": EVENTS, "documents": codes }).await;

    eventually("the codes are gone", async || {
        assert_sent_nothing_unsupported(&scene);
        scene.holders(doc! { "code": true }).await.is_empty()
    })
    .await;

    assert_eq!(scene.app.ids(doc! {}).await, [0]);
    assert!(store.path().join("parquet").is_dir());
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn each_expired_document_gets_one_delete_event() {
    let scene = Scene::with_rule(SERVER, &expiring_after("1s")).await;
    switch_streams_on(&scene).await;
    scene.app.insert(doc! { "_id": "kept" }).await.succeeded();
    let mut stream = scene.events().watch().await.unwrap().with_type::<Document>();
    let documents = (0..3).map(|id| doc! { "_id": id, "ts": from_now(300 * id) });
    scene.app.ok(doc! { "insert": EVENTS, "documents": documents.collect::<Vec<_>>() }).await;

    eventually("they have gone", async || scene.holders(doc! { "_id": { "$gte": 0 } }).await.is_empty()).await;
    scene.app.insert(doc! { "_id": -1 }).await.succeeded();

    let mut deleted = Vec::new();
    while let Some(event) = in_time("an event", stream.try_next()).await.unwrap()
        && event.number("documentKey._id") != Some(-1)
    {
        deleted.extend((event.text("operationType") == Some("delete")).then(|| event.number("documentKey._id")));
    }
    deleted.sort_unstable();
    assert_eq!(deleted, [0, 1, 2].map(Some));
    assert_sent_nothing_unsupported(&scene);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn many_survivors_are_not_copied_where_streams_would_show_the_copies() {
    let scene = Scene::hourly(SERVER).await;
    switch_streams_on(&scene).await;
    scene.operate("pause").await;
    let document = |id: i32| doc! { "_id": id, "ts": (id % 5 < 3).then(|| from_now(-40 * DAY)) };
    scene.app.ok(doc! { "insert": EVENTS, "documents": (0..26_000).map(document).collect::<Vec<_>>() }).await;
    let period = scene.home(4).await;
    scene.store_apart(&[doc! { "_id": -1, "ts": DateTime::now() }]).await;

    scene.operate("resume --yes").await;

    eventually("expiry has begun", async || scene.holders(doc! { "_id": 0 }).await.is_empty()).await;
    assert_eq!(scene.home(4).await, period);
    assert_sent_nothing_unsupported(&scene);
}

#[tokio::test]
async fn live_views_are_refused_by_name_and_other_views_pass() {
    let scene = Scene::configured(Server::DocumentDb(Version::V8_0_3), |config, database| {
        config.rule(&format!("{database}.*"), &[HOURLY, &[("direct_view", "{collection}_live")]].concat())
    })
    .await;
    switch_streams_on(&scene).await;
    scene.fill(2).await;
    scene.direct.ok(doc! { "create": "view", "viewOn": "plain", "pipeline": [] }).await;

    let search =
        doc! { "from": EVENTS, "startWith": "$n", "connectFromField": "n", "connectToField": "_id", "as": "a" };
    let reply =
        scene.app.reply(doc! { "aggregate": EVENTS, "pipeline": [{ "$graphLookup": search }], "cursor": {} }).await;
    assert!(reply.code() == Some(code::NOT_SUPPORTED) && reply.to_string().contains("$$NOW"), "{reply}");
    assert!(scene.operate("status").await.contains("events_live is not kept up to date"));
    assert!(scene.app.rows(doc! { "find": "view" }).await.is_empty());
    scene.app.insert(doc! { "_id": 2 }).await.succeeded();
    assert_sent_nothing_unsupported(&scene);
}
