//! Change streams show the logical collection, and nothing of its maintenance.

use bson::doc;

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, Stream, code, hours_ago, outline};

#[tokio::test]
async fn rolls_and_moves_show_only_as_the_applications_writes() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    let (app, own) = (&scene.app, [doc! { "$match": { "ns": { "db": scene.name(), "coll": EVENTS } } }]);
    let lookup = doc! { "fullDocument": "updateLookup" };
    let mut streams = [
        Stream::open(app, EVENTS, lookup.clone(), &[]).await,
        Stream::open(app, 1, lookup, &[]).await,
        Stream::open(
            &app.client().database("admin"),
            1,
            doc! { "fullDocument": "updateLookup", "allChangesForCluster": true },
            &own,
        )
        .await,
    ];
    scene.fill(3).await;
    app.update_one(doc! { "_id": 0 }, doc! { "$inc": { "n": 1 } }).await.succeeded();
    app.update_one(doc! { "_id": 0 }, doc! { "$set": { "ts": hours_ago(1) } }).await.succeeded();
    app.update_one(doc! { "_id": 1 }, doc! { "ts": hours_ago(1) }).await.succeeded();
    app.insert(doc! { "_id": 9 }).await.succeeded();

    for stream in &mut streams {
        let events = stream.until_id(9).await;
        let expected = [
            "insert events 0",
            "insert events 1",
            "insert events 2",
            "update events 0",
            "update events 0",
            "replace events 1",
            "insert events 9",
        ];
        assert_eq!(outline(&events), expected);
        // The first update was made in a period that the document has left since.
        assert_eq!(events[3].number("fullDocument.n"), Some(1));
    }
}

#[tokio::test]
async fn stream_resumes_after_a_roll_and_a_restart() {
    let mut scene = Scene::hourly(Server::Authenticated).await;
    let odd = [doc! { "$match": { "fullDocument.n": 0 } }];
    let mut stream = Stream::open(&scene.app, EVENTS, doc! {}, &odd).await;
    scene.fill(2).await;
    let first = stream.until_id(1).await[0].get_document("_id").unwrap().clone();
    scene.replace_proxy(scene.config.clone()).await;
    scene.app.insert(doc! { "_id": 2, "n": 1 }).await.succeeded();
    scene.app.insert(doc! { "_id": 3, "n": 0, "ts": scene.next_hour() }).await.succeeded();

    for (token, expected) in
        [(first, &["insert events 1", "insert events 3"][..]), (stream.token, &["insert events 3"])]
    {
        let mut resumed = Stream::open(&scene.app, EVENTS, doc! { "resumeAfter": token }, &odd).await;
        assert_eq!(outline(&resumed.until_id(3).await), expected);
    }
}

#[tokio::test]
async fn drop_invalidates_the_stream_and_a_new_one_can_start_after_it() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(2).await;
    let mut stream = Stream::open(&scene.app, EVENTS, doc! {}, &[]).await;
    scene.app.ok(doc! { "drop": EVENTS }).await;
    scene.app.insert(doc! { "_id": 9, "ts": scene.next_hour() }).await.succeeded();

    let events = stream.until(|event| event.text("operationType") == Some("invalidate")).await;
    assert_eq!((outline(&events), stream.id), (vec!["drop events".to_owned(), "invalidate -".to_owned()], 0));
    let mut after = Stream::open(&scene.app, EVENTS, doc! { "startAfter": &stream.token }, &[]).await;
    assert_eq!(outline(&after.until_id(9).await), ["insert events 9"]);
}

#[tokio::test]
async fn stream_opened_before_its_collection_rolls_is_made_to_resume() {
    let scene = Scene::without_rules(Server::ReplicaSet).await;
    let mut stream = Stream::open(&scene.app, EVENTS, doc! {}, &[]).await;
    scene.app.insert(doc! { "_id": 0, "ts": scene.next_hour() }).await.succeeded();
    stream.until_id(0).await;
    scene.config_with(crate::fixture::HOURLY).run_ok(&["apply", "--yes"]).await;
    scene.app.insert(doc! { "_id": 1, "ts": scene.next_hour() }).await.succeeded();

    assert_eq!(stream.more().await.code(), Some(code::CURSOR_NOT_FOUND));
    let mut resumed = Stream::open(&scene.app, EVENTS, doc! { "resumeAfter": &stream.token }, &[]).await;
    assert_eq!(outline(&resumed.until_id(1).await), ["insert events 1"]);
}
