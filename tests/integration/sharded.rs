//! Behind a mongos with two shards. These run from `tests/full`.

use bson::{Document, doc};
use mongodb::Client;

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, expiring_after, from_now, hours_ago};
use crate::support::{PASSWORD, eventually};

async fn shard(scene: &Scene, key: Document) {
    let root = Client::with_uri_str(format!("mongodb://root:{PASSWORD}@{}", scene.proxy.address())).await.unwrap();
    root.database("admin").ok(doc! { "enableSharding": scene.name() }).await;
    root.database("admin").ok(doc! { "shardCollection": scene.namespace(), "key": key }).await;
}

async fn key_of(scene: &Scene, name: &str) -> Option<Document> {
    let find = doc! { "find": "collections", "filter": { "_id": format!("{}.{name}", scene.name()) } };
    scene.direct.client().database("config").rows(find).await.pop()?.get_document("key").ok().cloned()
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn every_period_is_sharded_like_the_base_and_dropped_in_time() {
    let scene = Scene::with_rule(Server::Sharded, &expiring_after("20s")).await;
    scene.app.insert(doc! { "_id": 0, "k": 0, "ts": from_now(-15_000) }).await.succeeded();
    scene.app.insert(doc! { "_id": 1, "k": 1 }).await.succeeded();
    shard(&scene, doc! { "k": "hashed" }).await;
    scene.app.insert(doc! { "_id": 2, "k": 2, "ts": from_now(60_000) }).await.succeeded();

    eventually("the first period is dropped", async || scene.holders(doc! { "_id": 0 }).await.is_empty()).await;

    assert_eq!(scene.app.ids(doc! {}).await, [1, 2]);
    for id in [1, 2] {
        assert_eq!(key_of(&scene, &scene.home(id).await).await, Some(doc! { "k": "hashed" }));
    }
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn retry_after_a_roll_applies_once_although_the_key_is_now_on_another_shard() {
    let scene = Scene::with_rule(Server::Sharded, HOURLY).await;
    shard(&scene, doc! { "k": 1 }).await;
    scene.spread([doc! { "_id": 0, "k": 0, "n": 0 }]).await;
    scene.app.insert(doc! { "_id": 1, "k": 0 }).await.succeeded();
    let writes = [
        doc! { "insert": EVENTS, "documents": [{ "_id": 2, "k": 0 }] },
        doc! { "update": EVENTS, "updates": [{ "q": { "_id": 0, "k": 0 }, "u": { "$inc": { "n": 1 } } }] },
        doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": 1, "k": 0 }, "limit": 1 }] },
    ];
    let mut sent = Vec::new();
    for mut write in writes {
        let mut session = scene.app.session().await;
        write.insert("txnNumber", session.next_txn_number());
        assert_eq!(session.run(write.clone()).await.succeeded().number("n"), Some(1));
        sent.push((session, write));
    }

    scene.app.insert(doc! { "_id": 3, "k": 0, "ts": from_now(0) }).await.succeeded();
    let (client, open) = (scene.direct.client(), format!("{}.{}", scene.name(), scene.home(3).await));
    let primary = client.database("config").rows(doc! { "find": "databases", "filter": { "_id": scene.name() } }).await;
    let other = if primary[0].text("primary") == Some("shard1") { "shard2" } else { "shard1" };
    client.database("admin").ok(doc! { "moveChunk": open, "find": { "k": 0 }, "to": other }).await;
    scene.app.update_one(doc! { "_id": 0, "k": 0 }, doc! { "$set": { "ts": from_now(0) } }).await.succeeded();
    assert_eq!(scene.home(0).await, scene.home(3).await);

    for (mut session, write) in sent {
        assert_eq!(session.run(write.clone()).await.succeeded().number("n"), Some(1), "{write}");
    }
    assert_eq!((scene.app.ids(doc! {}).await, scene.app.ids(doc! { "n": 1 }).await), (vec![0, 2, 3], vec![0]));
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn batch_that_spans_periods_is_retried_once_after_its_document_has_moved() {
    let scene = Scene::with_rule(Server::Sharded, HOURLY).await;
    let documents: Vec<_> = (0..6).map(|id| doc! { "_id": id, "ts": hours_ago(3 - id / 2) }).collect();
    let mut session = scene.app.session().await;
    let write = doc! { "insert": EVENTS, "documents": documents, "txnNumber": session.next_txn_number() };
    assert_eq!(session.run(write.clone()).await.succeeded().number("n"), Some(6));
    assert_ne!(scene.home(0).await, scene.home(5).await);

    scene.app.insert(doc! { "_id": 6, "ts": from_now(0) }).await.succeeded();
    scene.app.update_one(doc! { "_id": 0 }, doc! { "$set": { "ts": from_now(0) } }).await.succeeded();
    assert_eq!(scene.home(0).await, scene.home(6).await);
    assert_eq!(session.run(write).await.succeeded().number("n"), Some(6));
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1, 2, 3, 4, 5, 6]);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn documented_roles_adopt_index_unroll_and_drop() {
    let mut scene = Scene::without_rules(Server::Sharded).await;
    shard(&scene, doc! { "_id": "hashed" }).await;
    scene.app.insert(doc! { "_id": -1, "ts": hours_ago(500) }).await.succeeded();
    let (admin, name, catalog) =
        (scene.direct.client().database("admin"), scene.name().to_owned(), scene.catalog().name().to_owned());
    let privileges = [
        doc! { "resource": { "db": &name, "collection": "" }, "actions": ["enableSharding"] },
        doc! { "resource": { "db": "config", "collection": "collections" }, "actions": ["find"] },
    ];
    admin.ok(doc! { "createRole": &name, "privileges": privileges.to_vec(), "roles": [] }).await;
    let roles = [("readWrite", &name), ("dbAdmin", &name), ("readWrite", &catalog), (&name, &"admin".into())];
    let roles: Vec<_> = roles.iter().map(|(role, db)| doc! { "role": role, "db": db }).collect();
    admin.ok(doc! { "createUser": &name, "pwd": PASSWORD, "roles": roles }).await;
    scene.replace_proxy(scene.config_with(HOURLY).set("upstream", &scene.upstream.uri().replace("root", &name))).await;

    scene.operate("apply --yes").await;
    scene.fill(2).await;
    scene.app.create_index("n", doc! { "key": { "n": 1 } }).await.succeeded();
    assert_eq!(key_of(&scene, &scene.home(1).await).await, Some(doc! { "_id": "hashed" }));
    scene.operate("unroll NS --yes").await;
    assert_eq!(
        (scene.direct.ids(doc! {}).await, scene.direct.collections().await),
        (vec![-1, 0, 1], vec![EVENTS.into()])
    );

    scene.operate("apply --yes").await;
    scene.app.ok(doc! { "dropDatabase": 1 }).await;
    assert_eq!(scene.direct.collections().await, [""; 0]);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn unroll_loses_neither_of_two_documents_that_have_one_id_on_two_shards() {
    let scene = Scene::with_rule(Server::Sharded, HOURLY).await;
    shard(&scene, doc! { "k": "hashed" }).await;
    let mut stored = 0;
    for k in 0..20 {
        stored += usize::from(scene.app.insert(doc! { "_id": 0, "k": k, "ts": hours_ago(9) }).await.code().is_none());
    }
    assert_eq!(stored, 2);

    // It fails if the base would have both on one shard.
    scene.config.run(&["unroll", &scene.namespace(), "--yes"]).await;

    assert_eq!(scene.app.ids(doc! {}).await, [0, 0]);
}
