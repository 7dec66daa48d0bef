//! Period names never show, and other collections are left alone.

use bson::doc;

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, code, expired};

#[tokio::test]
async fn listing_shows_the_logical_name_alone() {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.fill(3).await;
    // A name like a period's that the catalog does not list is the application's own.
    scene.app.ok(doc! { "create": "events_p19990101" }).await;

    for options in
        [doc! {}, doc! { "nameOnly": true, "authorizedCollections": true }, doc! { "cursor": { "batchSize": 1 } }]
    {
        let mut command = doc! { "listCollections": 1 };
        command.extend(options);
        let rows = scene.app.rows(command).await;
        let mut names: Vec<_> = rows.iter().filter_map(|row| row.text("name")).collect();
        names.sort_unstable();
        assert_eq!(names, [EVENTS, "events_p19990101"]);
    }
    let by_name = doc! { "listCollections": 1, "filter": { "name": scene.home(0).await } };
    assert_eq!(scene.app.rows(by_name).await, []);
}

#[tokio::test]
async fn no_reply_names_a_period() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(3).await;
    let failing = doc! { "$expr": { "$divide": [1, "$n"] } };
    let commands = [
        (doc! { "find": EVENTS, "batchSize": 1 }, None),
        (doc! { "find": EVENTS, "filter": { "_id": 2 }, "batchSize": 0 }, None),
        (doc! { "aggregate": EVENTS, "pipeline": [{ "$sortByCount": "$_id" }], "cursor": { "batchSize": 1 } }, None),
        (doc! { "listIndexes": EVENTS, "cursor": { "batchSize": 0 } }, None),
        (doc! { "find": EVENTS, "hint": "absent" }, Some(code::BAD_VALUE)),
        (doc! { "find": EVENTS, "filter": &failing }, Some(code::BAD_VALUE)),
        (
            doc! { "update": EVENTS, "updates": [{ "q": {}, "u": { "$inc": { "n": 1 } }, "hint": "absent" }] },
            Some(code::BAD_VALUE),
        ),
        (
            doc! { "insert": EVENTS, "documents": [{ "_id": 0 }, { "_id": 2 }], "ordered": false },
            Some(code::DUPLICATE_KEY),
        ),
        (
            doc! { "findAndModify": EVENTS, "query": { "_id": 2, "n": 9 }, "update": {}, "upsert": true },
            Some(code::DUPLICATE_KEY),
        ),
        (
            doc! { "createIndexes": EVENTS, "indexes": [{ "key": { "n": 1 }, "name": "n", "unique": true }] },
            Some(code::DUPLICATE_KEY),
        ),
    ];

    for (command, expected) in commands {
        let replies = scene.app.session().await.drain(command.clone()).await;
        assert_eq!(replies[0].code(), expected, "{command} gave {}", replies[0]);
        for reply in replies {
            assert!(!reply.to_string().contains("events_p"), "{command} gave {reply}");
        }
    }
}

#[tokio::test]
async fn data_that_spells_a_period_name_is_not_rewritten() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(1).await;
    let name = format!("{}.{}", scene.name(), scene.home(0).await);
    let document = doc! { "_id": &name, "ns": &name, "errmsg": &name };
    scene.app.insert(document.clone()).await.succeeded();

    assert_eq!(scene.app.insert(document.clone()).await.text("writeErrors.0.keyValue._id"), Some(&*name));
    assert_eq!(scene.app.find(doc! { "_id": name }).await, [document]);
}

#[tokio::test]
async fn collection_without_a_rule_passes_through() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(2).await;
    scene.app.ok(doc! { "insert": "plain", "documents": [{ "_id": 1, "ts": expired() }] }).await;

    for command in [
        doc! { "find": "plain" },
        doc! { "listIndexes": "plain" },
        doc! { "count": "plain" },
        doc! { "noSuchCommand": "plain" },
    ] {
        assert_eq!(scene.app.reply(command.clone()).await, scene.direct.reply(command).await);
    }
    assert_eq!(scene.holders(doc! { "ts": expired() }).await, ["plain"]);
}

#[tokio::test]
async fn pattern_covers_later_collections_but_no_period() {
    let scene =
        Scene::configured(Server::Standalone, |config, database| config.rule(&format!("{database}.*"), HOURLY)).await;

    scene.fill(3).await;

    assert!(scene.periods().await.iter().all(|name| name.matches("_p").count() == 1));
    assert_eq!(scene.app.collections().await, [EVENTS]);
}

#[tokio::test]
async fn capped_collection_is_never_rolled() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.app.ok(doc! { "create": EVENTS, "capped": true, "size": 65_536 }).await;

    for id in 0..2 {
        scene.app.insert(doc! { "_id": id, "ts": scene.next_hour() }).await.succeeded();
    }

    assert_eq!(scene.holders(doc! {}).await, [EVENTS]);
}

#[tokio::test]
async fn command_that_would_see_only_the_base_is_refused() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(2).await;

    let reply = scene.app.reply(doc! { "convertToCapped": EVENTS, "size": 65_536 }).await;

    assert!(reply.code().is_some() && reply.text("errmsg").unwrap().contains("convertToCapped"), "{reply}");
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1]);
}
