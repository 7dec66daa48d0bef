//! `compression` and `index_retention`, which make old periods take less disk.

use bson::{Document, doc};

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, Twins, code, expired, from_now, hours_ago};
use crate::support::eventually;

const CHEAPER: [(&str, &str); 2] = [("compression", "zstd"), ("index_retention", r#"{ user = "1d" }"#)];

fn rule() -> Vec<(&'static str, &'static str)> {
    [HOURLY, &CHEAPER].concat()
}

fn create_index() -> Document {
    doc! { "createIndexes": EVENTS, "indexes": [{ "name": "user", "key": { "user": 1, "n": 1 } }] }
}

fn modify(mut change: Document) -> Document {
    change.insert("name", "user");
    doc! { "collMod": EVENTS, "index": change }
}

/// The index as each period has it, oldest first.
async fn stored_indexes(scene: &Scene) -> Vec<Option<Document>> {
    let mut stored = Vec::new();
    for period in scene.periods().await {
        let indexes = scene.direct.reply(doc! { "listIndexes": period }).await.batch();
        stored.push(indexes.into_iter().find(|index| index.text("name") == Some("user")));
    }
    stored
}

async fn until_indexed(scene: &Scene, expected: &[bool]) {
    eventually(&format!("the periods that have the index are {expected:?}"), async || {
        stored_indexes(scene).await.iter().map(Option::is_some).eq(expected.iter().copied())
    })
    .await;
    scene.settled().await;
}

/// Four periods, of which the three closed ones have lost the index.
async fn aged(server: Server) -> Twins {
    let scene = Scene::with_rule(server, &rule()).await;
    let plain = scene.direct.client().database(&format!("{}_plain", scene.name()));
    let twins = Twins { scene, plain };
    twins.both(create_index()).await;
    let twins = twins.fill().await;
    until_indexed(&twins.scene, &[false, false, false, true]).await;
    twins
}

fn hinted_find() -> Document {
    doc! { "find": EVENTS, "filter": { "user": 1 }, "sort": { "n": 1 }, "hint": "user" }
}

#[tokio::test]
async fn application_sees_and_hints_an_index_that_old_periods_lack() {
    let twins = aged(Server::Authenticated).await;
    let scene = &twins.scene;
    for period in scene.periods().await {
        let stats = scene.direct.ok(doc! { "collStats": period }).await;
        assert!(stats.text("wiredTiger.creationString").unwrap().contains("block_compressor=zstd"));
    }
    let options = scene.app.rows(doc! { "listCollections": 1, "filter": { "name": EVENTS } }).await;
    assert_eq!(options[0].at("options.storageEngine"), None);
    twins.same_rows(doc! { "listIndexes": EVENTS }).await;

    let (hint, of_user, count) = (doc! { "user": 1, "n": 1 }, doc! { "user": 1 }, doc! { "$inc": { "seen": 1 } });
    twins.same_rows(hinted_find()).await;
    let ranks = doc! { "$setWindowFields": { "sortBy": { "n": 1 }, "output": { "rank": { "$rank": {} } } } };
    twins.same_rows(doc! { "aggregate": EVENTS, "pipeline": [ranks], "hint": &hint, "cursor": {} }).await;
    twins.same_reply(doc! { "count": EVENTS, "hint": "user" }, &["n"]).await;
    scene.app.ok(doc! { "explain": hinted_find() }).await;
    let by_id = |id| doc! { "q": { "_id": id }, "u": &count, "hint": "user" };
    let many = doc! { "q": &of_user, "u": &count, "multi": true, "hint": &hint };
    for updates in [vec![by_id(0)], vec![by_id(1), by_id(4), by_id(10)], vec![many]] {
        twins.same_reply(doc! { "update": EVENTS, "updates": updates }, &["n", "nModified", "writeErrors"]).await;
    }
    let first = doc! { "findAndModify": EVENTS, "query": &of_user, "sort": { "n": 1 }, "remove": true, "hint": "user" };
    twins.same_reply(first, &["value"]).await;
    twins
        .same_reply(doc! { "delete": EVENTS, "deletes": [{ "q": { "user": 2 }, "limit": 0, "hint": "user" }] }, &["n"])
        .await;
    twins.same_rows(doc! { "find": EVENTS, "sort": { "_id": 1 } }).await;

    // These read the index's own keys.
    for (option, value) in [("min", bson::Bson::from(&hint)), ("returnKey", true.into())] {
        let mut find = doc! { "find": EVENTS, "hint": "user", "sort": { "user": 1, "n": 1 }, option: value };
        let refusal = scene.app.reply(find.clone()).await;
        assert!(
            refusal.code() == Some(code::NOT_SUPPORTED) && refusal.to_string().contains("index_retention"),
            "{refusal}"
        );
        find.insert("filter", doc! { "ts": { "$gte": hours_ago(97) } });
        twins.same_rows(find).await;
    }
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn index_that_old_periods_lack_can_be_changed_dropped_and_unrolled() {
    let twins = aged(Server::ReplicaSet).await;
    let (scene, of_old_periods) = (&twins.scene, doc! { "find": EVENTS, "filter": { "_id": 0 }, "hint": "user" });
    twins.both(modify(doc! { "hidden": true })).await;
    twins.same_reply(of_old_periods.clone(), &["code"]).await;
    twins.both(modify(doc! { "hidden": false })).await;
    twins.both(create_index()).await;
    scene.operate("repair NS --yes").await;
    twins.same_rows(of_old_periods.clone()).await;
    assert_eq!(stored_indexes(scene).await.iter().flatten().count(), 1);

    twins.both(modify(doc! { "prepareUnique": true })).await;
    twins.both(modify(doc! { "unique": true })).await;
    let is_unique = |index: &Option<Document>| index.as_ref().is_some_and(|index| index.contains_key("unique"));
    assert!(stored_indexes(scene).await.iter().all(is_unique));
    let duplicate = doc! { "q": { "_id": 1 }, "u": { "$set": { "user": 0, "n": 0 } } };
    twins.same_reply(doc! { "update": EVENTS, "updates": [duplicate] }, &["writeErrors.0.code"]).await;
    assert!(scene.operate("status").await.contains("every period needs the index user, since it is unique"));

    twins.both(doc! { "dropIndexes": EVENTS, "index": "user" }).await;
    twins.both(create_index()).await;
    until_indexed(scene, &[false, false, false, true]).await;
    twins.both(doc! { "dropIndexes": EVENTS, "index": "user" }).await;
    twins.same_reply(of_old_periods, &["code"]).await;
    assert!(scene.operate("status").await.contains("no index is named user"));

    twins.both(create_index()).await;
    until_indexed(scene, &[false, false, false, true]).await;
    scene.operate("unroll NS --yes").await;
    assert_eq!(scene.direct.rows(hinted_find()).await, twins.plain.rows(hinted_find()).await);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn needed_index_is_refused_and_a_longer_retention_builds_one_again() {
    let mut twins = aged(Server::Standalone).await;
    twins.scene.app.create_index("words", doc! { "key": { "text": "text" } }).await.succeeded();
    let config = twins.scene.config_with(&[HOURLY, &[("index_retention", r#"{ words = "1d" }"#)]].concat());
    let refused = config.run(&["apply", "--yes"]).await;
    let said = String::from_utf8_lossy(&refused.stdout);
    assert!(!refused.status.success() && said.contains("every period needs the index words"), "{said}");

    let longer = twins.scene.config_with(&[HOURLY, &[("index_retention", r#"{ user = "20d" }"#)]].concat());
    twins.scene.restart_proxy(longer).await;
    until_indexed(&twins.scene, &[true; 4]).await;
    twins.same_rows(hinted_find().into_iter().chain(doc! { "returnKey": true }).collect()).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn cursor_that_reads_the_index_outlasts_its_drop() {
    let scene = Scene::with_rule(Server::ReplicaSet, &rule()).await;
    scene.app.ok(create_index()).await;
    let ts = scene.next_hour();
    scene.store_apart(&(0..500).map(|id| doc! { "_id": id, "ts": ts, "user": 1, "n": id }).collect::<Vec<_>>()).await;
    scene.operate("pause NS").await;
    scene.roll().await;
    scene.settled().await;
    let mut session = scene.app.session().await;
    let find = doc! { "find": EVENTS, "filter": { "user": 1, "ts": ts }, "batchSize": 1 };
    let rest_of = |first: &Document| doc! { "getMore": first.at("cursor.id"), "collection": EVENTS };
    let is_at = async |is_hidden| {
        let stage = doc! { "periods.index_drop.is_hidden": is_hidden };
        scene.catalog().ok(doc! { "count": "collections", "query": stage }).await.number("n") == Some(1)
    };

    let hinted = session.run(find.clone().into_iter().chain(doc! { "hint": "user" }).collect()).await;
    scene.operate("resume NS --yes").await;
    eventually("the index is listed as dropped", async || is_at(false).await).await;
    // The server still picks the index for this one.
    let unhinted = session.run(find.clone()).await;
    assert_eq!(session.run(rest_of(&hinted)).await.succeeded().batch().len(), 499);
    eventually("the index is hidden", async || is_at(true).await).await;
    assert_eq!(session.run(rest_of(&unhinted)).await.succeeded().batch().len(), 499);
    until_indexed(&scene, &[false, true]).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn survivors_of_a_period_without_the_index_do_without_it_too() {
    let rule =
        [&rule()[..], &[("retention", "5s"), ("period", "1s"), ("index_retention", r#"{ user = "0s" }"#)]].concat();
    let scene = Scene::with_rule(Server::ReplicaSet, &rule).await;
    scene.app.ok(create_index()).await;
    scene.app.insert(doc! { "_id": 0, "ts": expired() }).await.succeeded();
    scene.store_apart(&[doc! { "_id": 1, "ts": from_now(0) }, doc! { "_id": 2 }]).await;
    let period = scene.home(2).await;
    eventually("the period has lost the index", async || {
        scene.app.insert(doc! { "ts": from_now(0) }).await.succeeded();
        scene.direct.rows(doc! { "listIndexes": &period }).await.len() == 1
    })
    .await;
    // The index would refuse this document.
    scene.app.update_one(doc! { "_id": 2 }, doc! { "$set": { "user": [1, 2], "n": [1, 2] } }).await.succeeded();

    eventually("the period is dropped", async || !scene.periods().await.contains(&period)).await;
    assert_eq!(scene.app.rows(hinted_find()).await.len(), 1);
}
