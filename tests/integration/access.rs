//! A client can do nothing through the proxy that the database would refuse it directly.

use bson::{Document, doc};
use mongodb::Client;

use crate::fixture::{Commands, DAY, EVENTS, Reply, Scene, Server, code, expiring_after, from_now, hours_ago};
use crate::support::{Config, PASSWORD, Proxy, Spec, Upstream, eventually};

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
    scene.settled().await;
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

#[tokio::test]
async fn documented_roles_are_enough_for_the_proxy_and_the_application() {
    let upstream = Upstream::start(Spec::AUTHENTICATED).await;
    let root = upstream.client().await;
    let roles = ["app", "catalog"]
        .map(|db| {
            ["readWrite", "dbAdmin"].map(|role| {
                doc! {
                    "role": role,
                    "db": db,
                }
            })
        })
        .concat();
    root.database("admin").ok(doc! { "createUser": "proxy", "pwd": PASSWORD, "roles": roles }).await;
    root.database("app")
        .ok(doc! {
            "createUser": "app",
            "pwd": PASSWORD,
            "roles": ["readWrite"],
            "mechanisms": ["SCRAM-SHA-1"],
        })
        .await;
    let config =
        Config::new(&upstream.uri().replace("root:", "proxy:"), "catalog").rule("app.events", &expiring_after("5s"));
    let proxy = Proxy::start(&config).await;
    let login = format!("mongodb://app:{PASSWORD}@{}/app?authMechanism=SCRAM-SHA-1", proxy.address());
    let app = Client::with_uri_str(login).await.unwrap().database("app");

    app.insert(doc! { "_id": 0, "k": "survivor" }).await.succeeded();
    app.insert(doc! { "_id": 3, "k": "rolls", "ts": from_now(-1500) }).await.succeeded();
    app.insert(doc! { "_id": 1, "k": "moves" }).await.succeeded();
    app.insert(doc! { "_id": 2, "k": "expires", "ts": from_now(0) }).await.succeeded();
    app.create_index("k", doc! { "key": { "k": 1 }, "unique": true }).await.succeeded();
    app.update_one(doc! { "_id": 1 }, doc! { "$set": { "ts": from_now(DAY) } }).await.succeeded();
    let (direct, stored) = (root.database("app"), async |name: String| {
        root.database("app")
            .ok(doc! {
                "count": name,
            })
            .await
            .number("n")
    });
    eventually("only the survivors are stored, in one period", async || {
        let mut counts = Vec::new();
        for name in direct.collections().await {
            counts.extend(stored(name).await.filter(|count| *count > 0));
        }
        counts == [2]
    })
    .await;

    assert_eq!(app.ids(doc! {}).await, [0, 1]);
    let log = proxy.process().stderr();
    assert!(!log.contains("WARN") && !log.contains(PASSWORD), "{log}");
}

#[tokio::test]
async fn refusal_tells_nothing_to_a_client_that_may_not_read() {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.fill(2).await;
    let (anonymous, version) =
        (scene.as_user(None).await, doc! { "find": "collections", "projection": { "version": 1 } });
    scene.settled().await;
    let before = scene.catalog().rows(version.clone()).await;

    for command in [
        doc! { "insert": scene.home(0).await, "documents": [{}] },
        doc! { "compact": EVENTS },
        doc! { "convertToCapped": EVENTS, "size": 1000 },
        doc! { "aggregate": "plain", "pipeline": [{ "$out": EVENTS }], "cursor": {} },
        doc! { "dropDatabase": 1, "maxTimeMS": -1 },
        doc! { "createIndexes": EVENTS, "indexes": [{ "key": { "k": 1 }, "name": "k" }], "maxTimeMS": -1 },
    ] {
        assert_eq!(anonymous.reply(command.clone()).await.code(), Some(code::UNAUTHORIZED), "{command}");
    }
    assert_eq!(scene.catalog().rows(version).await, before);
}
