//! Upstreams that are not a usual MongoDB: what the proxy finds out about them, and when it refuses to start.

use bson::doc;
use mongoroll::value::DocBuf;

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, code, hours_ago};
use crate::support::{Config, Proxy, Spec, eventually, stand_in};

/// How a stand-in departs from the server behind it.
type Quirk = fn(&mut DocBuf) -> Option<DocBuf>;

fn lacking(code: i32) -> Option<DocBuf> {
    Some(mongoroll::doc! { "ok": 0.0, "code": code, "errmsg": "not supported" })
}

/// A config for an engine that is not MongoDB, with its catalog and data named after `test`.
async fn other_engine(server: Server, test: &str, quirk: Quirk) -> Config {
    let intercept = move |command: &mut DocBuf| match command.as_doc().has("getEngineVersion") {
        true => lacking(115),
        false => quirk(command),
    };
    let address = stand_in::start(server.get().await.address(), intercept).await;
    Config::new(&format!("mongodb://{address}/?directConnection=true"), &format!("catalog_of_{test}"))
        .rule(&format!("{test}.{EVENTS}"), HOURLY)
}

async fn assert_refused(config: &Config, subcommands: &[&str], cause: &str) {
    for subcommand in subcommands {
        let output = config.run(&subcommand.split(' ').collect::<Vec<_>>()).await;
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(76) && message.contains(cause), "{subcommand}: {output:?}");
    }
}

#[tokio::test]
async fn other_engine_rolls_without_what_it_lacks() {
    let config = other_engine(Server::Standalone, "lacks", |command| {
        let text = command.as_doc().to_string();
        ["$unionWith", "$facet", "$jsonSchema", "sortKey"].iter().find(|word| text.contains(*word)).and(lacking(9))
    });
    let proxy = Proxy::start(&config.await).await;
    let app = proxy.client().await.database("lacks");
    let mut count = 0;
    eventually("it has rolled three times", async || {
        count += 1;
        app.insert(doc! { "_id": count, "n": -count, "ts": hours_ago(200 - i64::from(count)) }).await.succeeded();
        proxy.metrics().await.total("mongoroll_rolls_total") >= 3.0
    })
    .await;

    assert_eq!(app.insert(doc! { "_id": 1 }).await.code(), Some(code::DUPLICATE_KEY));
    let rows = app.rows(doc! { "find": EVENTS, "sort": { "n": 1 }, "limit": 2 }).await;
    assert_eq!(rows.iter().map(|row| row.get_i32("_id").unwrap()).collect::<Vec<_>>(), [count, count - 1]);
    let halves =
        doc! { "aggregate": EVENTS, "pipeline": [{ "$bucketAuto": { "groupBy": "$n", "buckets": 2 } }], "cursor": {} };
    assert_eq!(app.rows(halves).await.iter().filter_map(|half| half.number("count")).sum::<i64>(), i64::from(count));
}

#[tokio::test]
async fn engine_that_ignores_or_refuses_validators_is_refused() {
    let ignores: Quirk = |command| {
        *command = command.as_doc().without(&["validator"]);
        None
    };
    let refuses: Quirk = |command| command.as_doc().get("validator").and(lacking(115));
    for (test, quirk) in [("ignores", ignores), ("refuses", refuses)] {
        let config = other_engine(Server::Standalone, test, quirk).await;
        assert_refused(&config, &["serve", "check", "apply --yes"], "does not enforce validators").await;
    }
}

#[tokio::test]
async fn engine_that_ignores_transactions_is_refused() {
    let config = other_engine(Server::ReplicaSet, "no_rollback", |command| {
        *command = command.as_doc().without(&["txnNumber", "autocommit", "startTransaction"]);
        command.as_doc().has("abortTransaction").then(|| mongoroll::doc! { "ok": 1.0 })
    });
    assert_refused(&config.await, &["serve"], "aborted transaction").await;
}

#[tokio::test]
async fn fence_is_proved_although_its_collection_was_restored_without_it() {
    let scene = Scene::hourly(Server::Standalone).await;
    eventually("the proof is made", async || scene.catalog().collections().await.contains(&"fence_proof".into())).await;
    scene.catalog().ok(doc! { "collMod": "fence_proof", "validator": {} }).await;

    scene.operate("check").await;
}

#[tokio::test]
async fn start_waits_for_no_write_and_names_a_setting_that_is_in_its_way() {
    let upstream = Server::Private(Spec::STANDALONE).get().await;
    let admin = upstream.client().await.database("admin");
    let config = |catalog| Config::new(&upstream.uri(), catalog).rule(&format!("app.{EVENTS}"), HOURLY);
    admin.ok(doc! { "setParameter": 1, "notablescan": true }).await;
    assert_refused(&config("catalog"), &["serve", "check"], "notablescan").await;

    // The proof is held up, so the proxy serves reads until it can be made.
    admin.ok(doc! { "fsync": 1, "lock": true }).await;
    let proxy = Proxy::start(&config("another_catalog")).await;
    assert!(proxy.client().await.database("app").ids(doc! {}).await.is_empty());
    admin.ok(doc! { "fsyncUnlock": 1 }).await;
    eventually("the proxy has ended", async || proxy.process().has_exited()).await;
    assert!(proxy.process().stderr().contains("notablescan"), "{}", proxy.process().last_words());
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn server_that_requires_an_api_version_is_refused() {
    let upstream = Server::Private(Spec::STANDALONE).get().await;
    upstream.client().await.database("admin").ok(doc! { "setParameter": 1, "requireApiVersion": true }).await;

    assert_refused(&Config::new(&upstream.uri(), "catalog"), &["serve", "check"], "requireApiVersion").await;
}
