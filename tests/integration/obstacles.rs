//! Whatever keeps a collection from rolling, expiring or being archived shows in `status`, the page, a metric and the log.

use std::{fs, time::Duration};

use bson::{DateTime, Document, doc};
use mongodb::Database;
use serde_json::{Value, json};

use crate::fixture::{
    Commands, DAY, EVENTS, HOURLY, Reply, SECOND, Scene, Server, expiring_after, from_now, hours_ago,
};
use crate::support::{Signal, Spec, eventually, eventually_within};

const MINUTE: Duration = Duration::from_secs(60);

async fn has_obstacle(scene: &Scene, cause: &str) -> bool {
    let metrics = scene.proxy.metrics().await;
    metrics.series("mongoroll_obstacle", &[("namespace", &scene.namespace()), ("cause", cause)]).eq([1.0])
}

/// Waits until all four give the obstacle, and returns `status` and the page. `status` gets no rules, so that it can
/// know only what the catalog tells it.
async fn told(scene: &Scene, cause: &str, words: &str) -> [String; 2] {
    eventually_within(MINUTE, &format!("the log has {words:?}"), async || {
        scene.proxy.process().stderr().contains(words)
    })
    .await;
    eventually(&format!("the metric has {cause}"), async || has_obstacle(scene, cause).await).await;
    let mut shown = [String::new(), String::new()];
    eventually(&format!("`status` and the page have {words:?}"), async || {
        shown = [scene.bare_config().run_ok(&["status"]).await, scene.proxy.page("/").await.1];
        shown.iter().all(|text| text.contains(words))
    })
    .await;
    shown
}

async fn status(scene: &Scene) -> Value {
    serde_json::from_str(&scene.config.run_ok(&["status", "--json"]).await).expect("JSON")
}

fn admin(scene: &Scene) -> Database {
    scene.direct.client().database("admin")
}

async fn insert(db: &Database, documents: impl Iterator<Item = Document>) {
    db.collection::<Document>(EVENTS).insert_many(documents).await.expect("insert");
}

#[tokio::test]
async fn share_without_a_readable_time_is_exact_in_small_periods() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(3).await;
    scene.app.insert(doc! { "_id": 3, "ts": "yesterday" }).await.succeeded();

    let collection = &status(&scene).await["collections"][0];

    assert_eq!(collection["undated"], json!({ "documents": 1, "of": 4, "is_exact": true, "holding": "strings" }));
    assert!(collection["obstacles"]["undated"].as_str().is_some_and(|text| text.contains("iso8601")), "{collection}");
    assert!(scene.proxy.page("/").await.1.contains("No readable time in 1 of 4 documents (25%)"));
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn large_share_without_a_time_is_found_with_no_scrape_and_no_scan_and_only_once() {
    let scene = Scene::hourly(Server::Standalone).await;
    let dated = |id| {
        if id % 2 == 0 {
            doc! { "_id": id, "ts": hours_ago(0) }
        } else {
            doc! { "_id": id, "Ts": 1 }
        }
    };
    insert(&scene.app, (0..30_000).map(dated)).await;
    scene.settled().await;
    let [sampling, measuring] =
        [doc! { "command.comment": "mongoroll sample" }, doc! { "command.collStats": { "$exists": true } }];
    scene.direct.ok(doc! { "profile": 1, "filter": { "$or": [&sampling, &measuring] } }).await;
    let profiled =
        async |filter: &Document| scene.direct.rows(doc! { "find": "system.profile", "filter": filter }).await;

    told(&scene, "undated", "which will never expire").await;

    let metrics = scene.proxy.metrics().await;
    let share = metrics.total("mongoroll_collection_undated_ratio");
    assert!((0.3..0.7).contains(&share), "{share}");
    let (taken, measured) = (profiled(&sampling).await, profiled(&measuring).await.len());
    assert!(!taken.is_empty() && taken.iter().all(|read| read.number("docsExamined") < Some(1000)), "{taken:?}");

    eventually("two more scrapes have had the period measured", async || {
        scene.proxy.metrics().await;
        profiled(&measuring).await.len() >= measured + 2
    })
    .await;
    assert_eq!(profiled(&sampling).await.len(), taken.len());
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn missing_archive_directory_is_the_cause_also_when_max_periods_is_reached() {
    let directory = tempfile::tempdir().expect("a directory");
    let store = directory.path().join("unmounted");
    let archive = format!("{{ url = 'file://{}' }}", store.display());
    let rule = [&expiring_after("1s")[..], &[("max_periods", "8"), ("archive", &archive)]].concat();
    let scene = Scene::with_rule(Server::Standalone, &rule).await;
    eventually_within(MINUTE, "rolling has stopped", async || {
        scene.app.insert(doc! { "ts": DateTime::now() }).await.succeeded();
        has_obstacle(&scene, "period_limit").await
    })
    .await;

    for shown in told(&scene, "archive_failure", "unmounted is not a directory; create or mount it").await {
        assert!(shown.contains("held back") && !shown.contains("Raise it"), "{shown}");
    }

    fs::create_dir(store).expect("make the directory");
    eventually("it goes on", async || status(&scene).await["collections"][0]["obstacles"] == json!({})).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn drop_that_the_database_refuses_is_told_with_the_servers_words() {
    let scene = Scene::hourly(Server::Private(Spec::STANDALONE)).await;
    scene.store_apart(&[doc! { "_id": "due", "ts": from_now(4 * SECOND - 30 * DAY) }]).await;
    let refuse = doc! { "failCommands": ["drop"], "errorCode": 13 };
    admin(&scene).ok(doc! { "configureFailPoint": "failCommand", "mode": "alwaysOn", "data": refuse }).await;
    scene.fill(2).await;

    told(&scene, "failure", "Failing command via").await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn index_build_that_waits_is_told() {
    let scene = Scene::hourly(Server::Private(Spec::replica_set(1))).await;
    scene.fill(2).await;
    scene.settled().await;
    let hang = |mode: &str| doc! { "configureFailPoint": "hangAfterIndexBuildFirstDrain", "mode": mode };
    admin(&scene).ok(hang("alwaysOn")).await;

    let meanwhile = async {
        told(&scene, "altering", "shows what a build waits for").await;
        admin(&scene).ok(hang("off")).await;
    };
    tokio::join!(scene.app.create_index("n", doc! { "key": { "n": 1 } }), meanwhile).0.succeeded();
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn writes_around_the_proxy_are_told() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(2).await;
    scene.settled().await;

    scene.direct.insert(doc! { "_id": "stray", "ts": hours_ago(1) }).await.succeeded();

    told(&scene, "stray_writes", "Point that client at the proxy").await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn rule_that_waits_is_told_with_what_it_would_expire_until_its_collection_is_dropped() {
    let mut scene = Scene::without_rules(Server::Standalone).await;
    insert(&scene.direct, [1, 2, 1000, 2000, 3000].into_iter().map(|hours| doc! { "ts": hours_ago(hours) })).await;
    scene.restart_proxy(scene.config_with(HOURLY)).await;

    for shown in told(&scene, "needs_apply", "until you run").await {
        assert!(shown.contains(&scene.namespace()) && shown.contains("would expire 3 of 5 documents"), "{shown}");
    }

    scene.direct.ok(doc! { "drop": EVENTS }).await;
    eventually("nothing waits", async || !has_obstacle(&scene, "needs_apply").await).await;
    assert_eq!(scene.proxy.metrics().await.total("mongoroll_changes_waiting"), 0.0);
    eventually("`status` agrees", async || status(&scene).await["waiting"] == json!([])).await;
}

#[tokio::test]
async fn shorter_retention_is_shown_with_the_live_documents_that_it_would_expire() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(2).await;
    insert(&scene.app, [1, 1000].into_iter().map(|hours| doc! { "ts": hours_ago(hours) })).await;

    let shorter = scene.config_with(&[HOURLY, &[("retention", "1d")]].concat());
    let shown = shorter.run_ok(&["status", &scene.namespace()]).await;

    assert!(
        shown.contains("waits for `mongoroll apply`") && shown.contains("would expire 2 of 4 documents"),
        "{shown}"
    );
}

#[tokio::test]
async fn rule_that_cannot_be_used_is_told() {
    let mut scene = Scene::without_rules(Server::Standalone).await;
    scene.direct.ok(doc! { "create": EVENTS, "capped": true, "size": 4096 }).await;
    scene.restart_proxy(scene.config_with(HOURLY)).await;

    told(&scene, "rule_refused", "it is a capped collection").await;
    assert_eq!(scene.proxy.metrics().await.total("mongoroll_changes_waiting"), 0.0);
}

#[tokio::test]
async fn status_names_the_rules_and_proxies_leaves_subcommands_out_and_misses_a_proxy() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(2).await;
    let subcommand = doc! {
        "_id": bson::oid::ObjectId::new(), "renewed": DateTime::now(), "millis": 60_000, "serves": false,
        "epoch": i64::MAX, "behind": [],
    };
    scene.catalog().ok(doc! { "insert": "leases", "documents": [subcommand] }).await;

    let shown: Value = serde_json::from_str(&scene.bare_config().run_ok(&["status", "--json"]).await).expect("JSON");

    let [proxy] = &shown["proxies"].as_array().expect("a list")[..] else { panic!("not one proxy: {shown}") };
    let host = std::process::Command::new("uname").arg("-n").output().expect("uname").stdout;
    assert_eq!(proxy["host"], String::from_utf8_lossy(&host).trim());
    assert_eq!([&proxy["version"], &proxy["connection_string"]], [env!("CARGO_PKG_VERSION"), scene.proxy.uri()]);
    assert_eq!(
        [&shown["rules"][0]["namespace"], &shown["rules"][0]["keeps"]],
        [&scene.namespace(), "30d by ts in periods of 1h"]
    );
    let (collection, oldest) = (&shown["collections"][0], scene.home(0).await);
    let oldest = collection["periods"].as_array().expect("a list").iter().find(|period| period["name"] == oldest);
    assert_eq!(collection["next_drop_disk_bytes"], oldest.expect("the oldest period")["disk_bytes"]);

    scene.proxy.process().signal(Signal::TERM);
    eventually("`status` misses it", async || scene.operate("status").await.contains("! No proxy has a lease")).await;
}
