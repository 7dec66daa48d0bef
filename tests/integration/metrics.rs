//! The metrics, and through them what requests cost.

use bson::{DateTime, Document, doc};

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, hours_ago, object_id};
use crate::support::eventually;

/// Five periods whose zones are all known, under a lease that a busy machine does not lose.
async fn settled(documents: impl Fn(i32) -> Document) -> Scene {
    let scene = Scene::configured(Server::ReplicaSet, |config, database| {
        config.set("lease", "30s").rule(&format!("{database}.{EVENTS}"), HOURLY)
    })
    .await;
    scene.app.create_index("time", doc! { "key": { "ts": 1 } }).await.succeeded();
    scene.spread((0..5).map(documents)).await;
    scene
}

/// Waits until a command costs that many backend commands: a period is measured after its roll.
async fn comes_to_cost(scene: &Scene, expected: f64, mut command: impl FnMut() -> Document) {
    let mut wire = scene.wire().await;
    let sent = async || scene.proxy.metrics().await.total("mongoroll_backend_commands_total");
    let what = format!("{} costs {expected} backend commands", command());
    eventually(&what, async || {
        let before = sent().await;
        wire.run(command()).await.succeeded();
        sent().await - before == expected
    })
    .await;
}

#[tokio::test]
async fn touch_in_the_current_period_is_one_backend_command() {
    let scene = settled(|id| doc! { "_id": format!("session{id}") }).await;
    let touch = || doc! { "$set": { "ts": DateTime::now() } };
    scene.app.update_one(doc! { "_id": "session1" }, touch()).await.succeeded();

    comes_to_cost(
        &scene,
        1.0,
        || doc! { "update": EVENTS, "updates": [{ "q": { "_id": "session1" }, "u": touch(), "upsert": true }] },
    )
    .await;
    comes_to_cost(&scene, 1.0, || doc! { "findAndModify": EVENTS, "query": { "_id": "session1" }, "update": touch() })
        .await;
}

#[tokio::test]
async fn insert_with_a_fresh_object_id_is_one_backend_command() {
    let scene = settled(|id| doc! { "_id": object_id(hours_ago(9), id as u64) }).await;

    comes_to_cost(&scene, 1.0, || doc! { "insert": EVENTS, "documents": [{ "_id": bson::oid::ObjectId::new() }] })
        .await;
}

#[tokio::test]
async fn reads_skip_the_periods_that_cannot_match() {
    let scene = settled(|id| doc! { "_id": id }).await;
    let newest = scene.app.find(doc! { "_id": 4 }).await.remove(0);

    comes_to_cost(&scene, 1.0, || doc! { "find": EVENTS, "filter": { "_id": 4 } }).await;
    comes_to_cost(&scene, 1.0, || doc! { "find": EVENTS, "filter": { "ts": { "$gte": newest.get("ts") } } }).await;
    comes_to_cost(&scene, 1.0, || doc! { "find": EVENTS, "sort": { "ts": -1 }, "limit": 1 }).await;
}

#[tokio::test]
async fn metrics_count_requests_rolls_probes_moves_and_periods() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(3).await;
    scene.settled().await;
    let before = scene.proxy.metrics().await;

    scene.app.insert(doc! { "_id": 0 }).await;
    scene.app.update_one(doc! { "_id": 0 }, doc! { "$set": { "ts": DateTime::now() } }).await.succeeded();

    let after = scene.proxy.metrics().await;
    let growth = |name| after.total(name) - before.total(name);
    assert_eq!(after.series("mongoroll_requests_total", &[("command", "insert")]).sum::<f64>(), 4.0);
    assert_eq!((growth("mongoroll_rolls_total"), growth("mongoroll_moves_total")), (1.0, 1.0));
    assert!(growth("mongoroll_probes_total") >= 1.0);
    eventually("the gauge shows the periods", async || {
        let metrics = scene.proxy.metrics().await;
        metrics.series("mongoroll_periods", &[("namespace", &scene.namespace())]).any(|periods| periods >= 4.0)
    })
    .await;
    let log = scene.proxy.process().stderr();
    assert!(!log.contains("WARN") && !log.contains("ERROR"), "{log}");
}

#[tokio::test]
async fn read_counts_the_periods_that_it_touched_and_pruned() {
    let scene = settled(|id| doc! { "_id": id }).await;
    let counts = async || {
        let metrics = scene.proxy.metrics().await;
        ["mongoroll_periods_touched_total", "mongoroll_periods_pruned_total"]
            .map(|name| metrics.series(name, &[("command", "find")]).sum::<f64>())
    };

    eventually("a find by _id touches one period of five or more", async || {
        let before = counts().await;
        scene.app.find(doc! { "_id": 4 }).await;
        let after = counts().await;
        after[0] - before[0] == 1.0 && after[1] - before[1] >= 4.0
    })
    .await;
}

#[tokio::test]
async fn overhead_leaves_out_the_time_that_the_database_takes() {
    let scene = Scene::without_rules(Server::Standalone).await;

    let admin = scene.app.client().database("admin");
    admin.ok(doc! { "sleep": 1, "millis": 300, "lock": "none" }).await;

    eventually("the request is counted", async || {
        let metrics = scene.proxy.metrics().await;
        let overhead = metrics.total("mongoroll_request_overhead_seconds_sum");
        overhead > 0.0 && metrics.total("mongoroll_request_duration_seconds_sum") - overhead >= 0.29
    })
    .await;
}
