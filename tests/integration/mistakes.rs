//! What `check`, and the other commands, tell an operator who has made a mistake.

use std::net::TcpListener;

use bson::doc;

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, hours_ago};
use crate::packaging::without_config;
use crate::support::{PASSWORD, eventually};

#[track_caller]
fn assert_says(said: &str, expected: &str) {
    assert!(said.contains(expected), "no {expected:?} in\n{said}");
}

#[tokio::test]
async fn check_says_what_it_found_and_the_likely_mend() {
    let scene = Scene::without_rules(Server::Standalone).await;
    let (db, now) = (scene.name(), hours_ago(1));
    for name in ["typo", "strings", "orders", "plain", "held", "other", "viewed", "indexed"] {
        let document = |hold| doc! { "createdAt": now, "day": "2027-01-02", "hold": hold };
        scene.direct.ok(doc! { "insert": name, "documents": [document(true), document(false)] }).await;
    }
    let ttl = doc! { "name": "ttl", "key": { "createdAt": 1 }, "expireAfterSeconds": 86_400 };
    let partial =
        bson::Document::from_iter(ttl.clone().into_iter().chain(doc! { "partialFilterExpression": { "hold": false } }));
    scene.direct.ok(doc! { "createIndexes": "held", "indexes": [partial] }).await;
    scene.direct.ok(doc! { "createIndexes": "other", "indexes": [ttl] }).await;
    scene.direct.ok(doc! { "create": "series", "timeseries": { "timeField": "ts" } }).await;
    let by = |field| vec![("time_field", field), ("retention", "30d")];
    let cases = [
        (
            "typo",
            by("createdat"),
            "in 2 of 2 sampled documents, so they never expire. Did you mean `time_field = \"createdAt\"`?",
        ),
        ("strings", by("day"), "Set `time_format = \"iso8601\"`."),
        ("Orders", by("createdAt"), &format!("Did you mean \"{db}.orders\"?")),
        ("to_be_made_later", by("createdAt"), "later\" yet"),
        ("plain", vec![], "plain will not roll, because it has no TTL index to follow"),
        ("series", vec![], "series will not roll, because it is a time-series collection"),
        ("held", by("createdAt"), "will expire 1 document that the partial TTL index ttl spares"),
        ("other", vec![("time_field", "day")], "its TTL index is on \"createdAt\", not on \"day\""),
        ("viewed", [by("createdAt"), vec![("direct_view", "plain")]].concat(), "cannot be made, because plain exists"),
        (
            "indexed",
            [by("createdAt"), vec![("index_retention", "{ day = '1d' }")]].concat(),
            "but its indexes are _id_.",
        ),
        ("typo", vec![], "is never used"),
    ];
    let config =
        cases.iter().fold(scene.bare_config(), |config, (name, keys, _)| config.rule(&format!("{db}.{name}"), keys));

    let (said, strict) = tokio::join!(config.run_ok(&["check"]), config.run(&["check", "--strict"]));

    cases.iter().for_each(|(.., expected)| assert_says(&said, expected));
    assert_eq!(strict.status.code(), Some(1));
    // A rule that follows the partial index spares the same documents.
    scene.bare_config().rule(&format!("{db}.held"), &[]).run_ok(&["check", "--strict"]).await;
}

#[tokio::test]
async fn check_warns_of_what_serve_would_refuse() {
    let scene = Scene::without_rules(Server::Standalone).await;
    let config = scene.bare_config().set("present_as", "router").set("tls_cert", "absent.pem");

    let said = config.run_ok(&["check"]).await;

    assert_says(&said, "remove `present_as`");
    assert_says(&said, "absent.pem");
}

#[tokio::test]
async fn wrong_time_field_is_found_once_the_collection_rolls() {
    let scene = Scene::with_rule(Server::Standalone, &[HOURLY, &[("time_field", "createdat")]].concat()).await;
    scene.app.insert(doc! { "createdAt": hours_ago(1) }).await.succeeded();

    let said = scene.operate("check").await;

    assert_says(&said, "Did you mean `time_field = \"createdAt\"`?");
    assert!(!said.contains("matches the config"), "{said}");
    assert_says(&scene.bare_config().run_ok(&["check"]).await, "goes on rolling under the one in the catalog");
}

#[tokio::test]
async fn apply_says_what_it_will_do_and_has_done() {
    let mut scene = Scene::without_rules(Server::Standalone).await;
    scene.app.insert(doc! { "ts": hours_ago(1) }).await.succeeded();
    let dir = tempfile::tempdir().unwrap();
    let archive = format!("{{ url = 'file://{}/unmounted' }}", dir.path().display());
    scene.config = scene.config_with(&[HOURLY, &[("archive", &archive)]].concat());

    let (asked, done) = (scene.refusal_of("apply").await, scene.operate("apply --yes").await);

    assert_says(&asked, "will be archived, and then deleted");
    assert_says(&asked, "unmounted is not a directory");
    assert_says(&done, "is adopted");
    assert!(!(asked + &done).contains("needs `mongoroll apply`"));
    assert_says(&scene.refusal_of("unroll NS").await, "will be archived, and then deleted");
}

#[tokio::test]
async fn failed_login_gets_words_and_no_dump() {
    let upstream = Server::Authenticated.get().await;
    let login = |login| upstream.uri().replace(&format!("root:{PASSWORD}@"), login);
    for (uri, advice) in
        [(login(""), "Put a user and password"), (login("root:wrong@"), "Check the user, the password")]
    {
        let output = without_config(&["advise", &uri], &[]).await;

        let said = String::from_utf8_lossy(&output.stderr);
        assert_says(&said, advice);
        assert!(output.status.code() == Some(77) && !said.contains(['{', '(']), "{said}");
    }
}

#[tokio::test]
#[ignore = "waits five seconds for a server"]
async fn silent_server_gets_words_and_no_dump() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap();

    let output = without_config(&["advise", &format!("mongodb://{address}")], &[]).await;

    assert_says(&String::from_utf8_lossy(&output.stderr), &format!("connect: {address} does not answer. Check that"));
}

#[tokio::test]
async fn right_that_the_proxy_lacks_is_not_called_an_outage() {
    let scene = Scene::without_rules(Server::Authenticated).await;
    let roles = [doc! { "role": "readWrite", "db": scene.catalog().name() }];
    scene.direct.ok(doc! { "createUser": "weak", "pwd": PASSWORD, "roles": roles.to_vec() }).await;
    let uri = format!("mongodb://weak:{PASSWORD}@{}/?authSource={}", scene.upstream.address(), scene.name());
    let (proxy, app) = scene.another_proxy(&scene.config_with(HOURLY).set("upstream", &uri)).await;

    let reply = app.reply(doc! { "insert": EVENTS, "documents": [{ "ts": hours_ago(1) }] }).await;

    assert_says(reply.text("errmsg").unwrap_or_default(), "mongoroll's own user lacks a right");
    eventually("the log has the cause", async || proxy.process().stderr().contains("own user did: not authorized"))
        .await;
}
