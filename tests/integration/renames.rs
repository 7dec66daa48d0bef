//! `renameCollection`, and changes to a collection that are cut short.

use bson::{Document, doc};
use mongodb::Database;

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, Twins, code};
use crate::support::{Signal, Spec, eventually};

async fn rename(db: &Database, from: &str, to: &str, drop_target: bool) -> Document {
    let name = |collection| format!("{}.{collection}", db.name());
    db.client()
        .database("admin")
        .reply(doc! { "renameCollection": name(from), "to": name(to), "dropTarget": drop_target })
        .await
}

#[tokio::test]
async fn renamed_collection_keeps_its_documents_keys_and_rule() {
    let twins = Twins::filled(Server::Authenticated).await;
    let app = &twins.scene.app;
    assert_eq!(rename(app, EVENTS, "users", false).await.code(), Some(code::NAMESPACE_EXISTS));
    twins.same_rows(doc! { "find": "users" }).await;

    for db in [app, &twins.plain] {
        rename(db, EVENTS, "users", true).await.succeeded();
    }
    twins.same_rows(doc! { "find": "users" }).await;
    twins.same_reply(doc! { "insert": "users", "documents": [{ "_id": 0 }] }, &["writeErrors.0.code"]).await;
    assert_eq!((app.collections().await, app.find(doc! {}).await), (vec!["users".to_owned()], vec![]));
    eventually("no period is left", async || twins.scene.periods().await.is_empty()).await;
    twins.scene.spread([doc! { "_id": 50 }, doc! { "_id": 51 }]).await;
}

#[tokio::test]
async fn collection_renamed_over_a_rolling_one_replaces_all_of_it() {
    let twins = Twins::filled(Server::Standalone).await;
    for db in [&twins.scene.app, &twins.plain] {
        rename(db, "users", EVENTS, true).await.succeeded();
    }
    twins.same_rows(doc! { "find": EVENTS }).await;
    eventually("no period is left", async || twins.scene.periods().await.is_empty()).await;
}

#[tokio::test]
async fn options_and_hidden_indexes_reach_every_period() {
    let twins = Twins::filled(Server::Standalone).await;
    twins.both(doc! { "createIndexes": EVENTS, "indexes": [{ "key": { "n": 1 }, "name": "n" }] }).await;
    twins
        .both(doc! { "collMod": EVENTS, "index": { "name": "n", "hidden": true }, "validator": { "n": { "$gte": 0 } } })
        .await;

    twins.same_rows(doc! { "listIndexes": EVENTS }).await;
    twins.same_reply(doc! { "find": EVENTS, "hint": "n", "filter": { "_id": 0 } }, &["code"]).await;
    let invalid = doc! { "update": EVENTS, "updates": [{ "q": { "_id": 0 }, "u": { "$set": { "n": -1 } } }] };
    twins.same_reply(invalid, &["writeErrors.0.code"]).await;
}

#[tokio::test]
async fn index_build_whose_proxy_is_killed_is_finished_by_another() {
    let scene = Scene::hourly(Server::Private(Spec::STANDALONE)).await;
    scene.fill(4).await;
    let _survivor = scene.another_proxy(&scene.bare_config()).await;
    let admin = scene.direct.client().database("admin");
    // One period's build hangs and then fails, so only the survivor can make that index.
    let slow = doc! {
        "failCommands": ["createIndexes"],
        "namespace": format!("{}.{}", scene.name(), scene.home(2).await),
        "blockConnection": true,
        "blockTimeMS": 3000,
        "errorCode": 262,
    };
    admin.ok(doc! { "configureFailPoint": "failCommand", "mode": "alwaysOn", "data": slow }).await;
    let built = async || {
        let mut count = 0;
        for period in scene.periods().await {
            count += scene.direct.rows(doc! { "listIndexes": period }).await.len() - 1;
        }
        count
    };

    let create =
        scene.app.run_command(doc! { "createIndexes": EVENTS, "indexes": [{ "key": { "n": 1 }, "name": "n" }] });
    let kill = async {
        eventually("one period has the index", async || built().await > 0).await;
        scene.proxy.process().signal(Signal::KILL);
        admin.ok(doc! { "configureFailPoint": "failCommand", "mode": "off" }).await;
    };
    assert!(tokio::join!(create.into_future(), kill).0.is_err());
    eventually("every period has the index", async || built().await == 4).await;
}
