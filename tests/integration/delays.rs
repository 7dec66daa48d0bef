//! Rolls and drops while transactions, slow writes and dead proxies are in their way.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bson::{Document, doc};
use futures_util::future::join_all;
use mongodb::Database;

use crate::fixture::{
    Commands, EVENTS, HOURLY, Reply, SECOND, Scene, Server, code, expiring_after, from_now, hours_ago, until,
};
use crate::support::{Config, Proxy, Signal, Spec, eventually, eventually_within};

/// How long the server holds a late insert: long enough for a lease to lapse and a roll to follow.
const HELD: i64 = 6 * SECOND;

async fn stored_layout(scene: &Scene) -> Document {
    scene.catalog().rows(doc! { "find": "collections", "filter": { "_id": scene.namespace() } }).await.remove(0)
}

async fn states(scene: &Scene) -> Vec<String> {
    let layout = stored_layout(scene).await;
    layout.list("periods").iter().filter_map(|period| Some(period.as_document()?.text("state")?.to_owned())).collect()
}

async fn has_fence(scene: &Scene, period: &str) -> bool {
    let listed = scene.direct.rows(doc! { "listCollections": 1, "filter": { "name": period } }).await;
    listed[0].to_string().contains("fenced by mongoroll")
}

#[tokio::test]
async fn roll_that_is_held_up_for_several_periods_leaves_one_open() {
    let scene = Scene::with_rule(Server::ReplicaSet, &expiring_after("0s")).await;
    let later = || doc! { "ts": from_now(3600 * SECOND) };
    scene.app.insert(later()).await.succeeded();
    let mut long = scene.app.session().await;
    long.begin();
    long.run(doc! { "find": EVENTS }).await.succeeded();

    eventually("`status` names the cause", async || {
        scene.app.insert(later()).await.succeeded();
        let states = states(&scene).await;
        assert!(states.iter().filter(|state| *state != "closed").count() <= 2, "{states:?}");
        scene.operate("status").await.contains("wait for open transactions")
    })
    .await;
    assert!(scene.proxy.page("/metrics").await.1.contains("cause=\"transactions\"} 1"));
    long.commit().await.succeeded();

    eventually("the roll has ended", async || !states(&scene).await.contains(&"next".into())).await;
    assert_eq!(states(&scene).await.iter().filter(|state| *state == "open").count(), 1);
}

#[tokio::test]
async fn catalog_with_several_open_periods_is_repaired() {
    let mut scene = Scene::hourly(Server::Standalone).await;
    scene.fill(3).await;
    scene.settled().await;
    scene.proxy.process().signal(Signal::TERM);
    eventually("the proxy has ended", async || scene.proxy.process().has_exited()).await;
    let last = states(&scene).await.len() - 1;
    let reopen = |at: usize| ["state", "closed_at", "zone"].map(|field| format!("periods.{at}.{field}"));
    let [state, closed_at, zone] = reopen(last - 1);
    scene.edit_layout(doc! { state: "open", closed_at: null, zone: null }).await;

    scene.replace_proxy(scene.config.clone()).await;

    assert_eq!(scene.app.insert(doc! { "_id": 1 }).await.code(), Some(code::DUPLICATE_KEY));
    eventually("it is stored so", async || states(&scene).await.iter().filter(|state| *state == "open").count() == 1)
        .await;
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1, 2]);
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn transactions_without_a_gap_are_drained_for_rolls_and_drops() {
    let scene = Scene::with_rule(Server::ReplicaSet, &expiring_after("1s")).await;
    scene.app.insert(doc! { "_id": "first", "ts": from_now(0) }).await.succeeded();
    let (first, is_done) = (scene.home("first").await, AtomicBool::new(false));

    let transact = async |client: u64| {
        tokio::time::sleep(Duration::from_millis(client * 500)).await;
        let mut session = scene.app.session().await;
        while !is_done.load(Relaxed) {
            session.begin();
            session.run(doc! { "find": EVENTS }).await;
            session.run(doc! { "insert": EVENTS, "documents": [{ "ts": from_now(0) }] }).await;
            tokio::time::sleep(Duration::from_secs(2)).await;
            session.commit().await;
        }
    };
    let write = async {
        eventually_within(Duration::from_secs(90), "the first period is dropped", async || {
            scene.app.insert(doc! { "ts": from_now(0) }).await.succeeded();
            !scene.periods().await.contains(&first)
        })
        .await;
        is_done.store(true, Relaxed);
    };
    tokio::join!(join_all((0..4).map(transact)), write);
}

/// Has the server hold an insert of `_id: "late"`, and kills its proxy. Gives the application's way through another.
async fn kill_proxy_under_an_insert(scene: &Scene) -> (Proxy, Database) {
    let (other, app) = scene.another_proxy(&scene.config).await;
    let (admin, open) = (scene.direct.client().database("admin"), scene.home(0).await);
    let namespace = format!("{}.{open}", scene.name());
    let hold =
        doc! { "failCommands": ["insert"], "namespace": namespace, "blockConnection": true, "blockTimeMS": HELD };
    let armed = admin.ok(doc! { "configureFailPoint": "failCommand", "mode": { "times": 1 }, "data": hold }).await;
    let insert = doc! { "insert": EVENTS, "documents": [{ "_id": "late", "n": 1 }] };
    let mut wire = scene.wire().await;
    wire.send(0, insert, None).await;
    let entered = armed.number("count").unwrap() + 1;
    admin.ok(doc! { "waitForFailPoint": "failCommand", "timesEntered": entered, "maxTimeMS": 10_000 }).await;
    scene.proxy.process().signal(Signal::KILL);
    (other, app)
}

async fn with_short_lease() -> Scene {
    let configure = |config: Config, db: &str| config.set("lease", "2s").rule(&format!("{db}.{EVENTS}"), HOURLY);
    Scene::configured(Server::Private(Spec::STANDALONE), configure).await
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn insert_of_a_dead_proxy_does_not_land_after_the_roll() {
    let scene = with_short_lease().await;
    scene.fill(1).await;
    let old = scene.home(0).await;
    let (_other, app) = kill_proxy_under_an_insert(&scene).await;
    let landed = from_now(HELD + SECOND);

    let time = scene.next_hour();
    eventually("the other proxy has rolled", async || {
        app.insert(doc! { "ts": time }).await.succeeded();
        scene.holders(doc! { "ts": time }).await.iter().any(|period| *period != old)
    })
    .await;
    let second = app.insert(doc! { "_id": "late", "n": 2 }).await;
    until(landed).await;

    // On a machine so slow that the first landed before the roll, the second is the duplicate.
    assert_eq!(scene.holders(doc! { "_id": "late" }).await.len(), 1, "the second insert gave {second}");
    assert!(has_fence(&scene, &old).await);
    assert_eq!(app.update_one(doc! { "_id": 0 }, doc! { "$set": { "n": 1 } }).await.number("nModified"), Some(1));

    scene
        .catalog()
        .ok(doc! { "update": "state", "updates": [{ "q": { "_id": "late_writes" }, "u": { "until": 1_i64 } }] })
        .await;
    eventually("the fence is gone, which a dump would record", async || !has_fence(&scene, &old).await).await;
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn collection_with_a_validator_stays_open_for_a_dead_proxys_insert() {
    let scene = with_short_lease().await;
    scene.app.ok(doc! { "create": EVENTS, "validator": { "n": { "$ne": "invalid" } } }).await;
    scene.fill(1).await;
    let old = scene.home(0).await;
    let (_other, app) = kill_proxy_under_an_insert(&scene).await;
    let landed = from_now(HELD + SECOND);

    let time = scene.next_hour();
    eventually("the roll is known to wait", async || {
        app.insert(doc! { "ts": time }).await.succeeded();
        stored_layout(&scene).await.text("delay.cause") == Some("late_writes")
    })
    .await;
    app.insert(doc! { "_id": "late", "n": 2 }).await;
    until(landed).await;

    assert_eq!(scene.holders(doc! { "_id": "late" }).await, [old]);
    let invalid = app.update_one(doc! { "_id": 0 }, doc! { "$set": { "n": "invalid" } }).await;
    assert_eq!(invalid.code(), Some(code::DOCUMENT_VALIDATION_FAILURE));
}

#[tokio::test]
async fn period_that_clients_have_emptied_goes_although_the_rule_keeps_forever() {
    let scene = Scene::with_rule(Server::Standalone, &[HOURLY, &[("retention", "forever")]].concat()).await;
    scene.fill(4).await;
    scene.settled().await;

    scene.app.ok(doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": { "$in": [0, 2] } }, "limit": 0 }] }).await;

    eventually("two periods are left", async || scene.periods().await.len() == 2).await;
    assert_eq!(scene.app.ids(doc! { "ts": { "$lt": hours_ago(0) } }).await, [1, 3]);
}

#[tokio::test]
async fn open_period_expires_without_another_write_after_max_periods_was_reached() {
    let scene =
        Scene::with_rule(Server::Standalone, &[&expiring_after("2s")[..], &[("max_periods", "6")]].concat()).await;
    scene.app.insert(doc! { "ts": from_now(0) }).await.succeeded();
    scene.operate("pause NS").await;
    eventually("the limit is reached", async || {
        scene.app.insert(doc! { "ts": from_now(0) }).await.succeeded();
        scene.proxy.page("/metrics").await.1.contains("cause=\"period_limit\"} 1")
    })
    .await;
    until(from_now(4 * SECOND)).await;

    scene.operate("resume NS --yes").await;

    eventually("nothing is stored", async || scene.holders(doc! {}).await.is_empty()).await;
}
