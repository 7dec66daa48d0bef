//! A client can do nothing through the proxy that the database would refuse it directly.

use bson::{Document, doc};

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, code, hours_ago};

/// Writes that would have the proxy roll, move or change every period under its own rights.
fn writes() -> [Document; 7] {
    let touch = doc! { "$set": { "ts": hours_ago(1) } };
    [
        doc! { "insert": EVENTS, "documents": [{ "_id": 9, "ts": hours_ago(1) }] },
        doc! { "insert": EVENTS, "documents": [{ "_id": 0 }] },
        doc! { "update": EVENTS, "updates": [{ "q": { "_id": 0 }, "u": &touch }] },
        doc! { "findAndModify": EVENTS, "query": { "_id": 0 }, "update": touch },
        doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": 77 }, "limit": 1 }] },
        doc! { "createIndexes": EVENTS, "indexes": [{ "key": { "n": 1 }, "name": "n" }] },
        doc! { "drop": EVENTS },
    ]
}

async fn assert_refused(scene: &Scene, user: Option<&str>, commands: &[Document]) {
    let stored = async || (scene.home(0).await, scene.holders(doc! {}).await, scene.app.find(doc! {}).await);
    let before = stored().await;
    let rolls = scene.proxy.metrics().await.total("mongoroll_rolls_total");
    let database = scene.as_user(user).await;

    for command in commands {
        let reply = database.reply(command.clone()).await;
        assert_eq!(reply.code(), Some(code::UNAUTHORIZED), "{command} gave {reply}");
        assert!(!reply.to_string().contains("events_p"), "{reply}");
    }

    assert_eq!(stored().await, before);
    assert_eq!(scene.proxy.metrics().await.total("mongoroll_rolls_total"), rolls);
}

#[tokio::test]
async fn client_that_has_not_logged_in_can_do_nothing() {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.fill(3).await;
    let reads = [
        doc! { "find": EVENTS },
        // Every period is pruned, so the proxy could answer by itself.
        doc! { "find": EVENTS, "filter": { "ts": hours_ago(5_000) } },
        doc! { "count": EVENTS },
        doc! { "listIndexes": EVENTS },
        doc! { "listCollections": 1 },
    ];

    assert_refused(&scene, None, &[&reads[..], &writes()].concat()).await;
}

#[tokio::test]
async fn reader_can_read_and_cause_no_write() {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.fill(3).await;
    scene.upstream.create_user(scene.name(), "reader", &["read"]).await;

    assert_eq!(scene.as_user(Some("reader")).await.ids(doc! {}).await, [0, 1, 2]);
    assert_refused(&scene, Some("reader"), &writes()).await;
}

#[tokio::test]
async fn cursor_serves_only_the_user_who_opened_it() {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.fill(4).await;
    scene.upstream.create_user(scene.name(), "other", &["read"]).await;
    let mut owner = scene.app.session().await;
    let first = owner.run(doc! { "find": EVENTS, "sort": { "n": 1 }, "batchSize": 1 }).await;
    let more = doc! { "getMore": first.number("cursor.id"), "collection": EVENTS };

    for user in [Some("other"), None] {
        let stranger = scene.as_user(user).await;
        assert_eq!(stranger.reply(more.clone()).await.code(), Some(code::UNAUTHORIZED));
        let kill = stranger.run_command(doc! { "killCursors": EVENTS, "cursors": [first.number("cursor.id")] }).await;
        assert!(!kill.is_ok_and(|reply| !reply.list("cursorsKilled").is_empty()));
    }

    assert!(!owner.run(more).await.succeeded().batch().is_empty());
}

#[tokio::test]
async fn unknown_user_cannot_log_in() {
    let scene = Scene::hourly(Server::Authenticated).await;

    let error = scene.as_user(Some("nobody")).await.run_command(doc! { "ping": 1 }).await.unwrap_err();

    assert!(matches!(*error.kind, mongodb::error::ErrorKind::Authentication { .. }), "{error}");
}
