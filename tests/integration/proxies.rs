//! Several proxies on one catalog, coming and going.

use bson::{DateTime, doc};

use crate::fixture::{
    Commands, EVENTS, HOURLY, Reply, SECOND, SHORT_LEASE, Scene, Server, code, expiring_after, from_now,
};
use crate::support::{Signal, Spec, eventually};

#[tokio::test]
async fn proxy_without_the_rule_routes_by_the_catalog() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    let (_proxy, old) = scene.another_proxy(&scene.bare_config()).await;
    assert_eq!(old.find(doc! {}).await, []);

    scene.fill(3).await;

    assert_eq!(old.ids(doc! {}).await, [0, 1, 2]);
    assert_eq!(old.insert(doc! { "_id": 0 }).await.code(), Some(code::DUPLICATE_KEY));
    old.insert(doc! { "_id": 3, "ts": scene.next_hour() }).await.succeeded();
    assert!(scene.home(3).await > scene.home(2).await);
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1, 2, 3]);
}

#[tokio::test]
async fn proxies_with_different_rules_give_the_same_answers() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(2).await;
    let config = scene.config_with(&[HOURLY, &[("retention", "2d"), ("period", "6h")]].concat());
    let (_proxy, new) = scene.another_proxy(&config).await;

    for (id, app) in (2..6).zip([&new, &scene.app].repeat(2)) {
        app.insert(doc! { "_id": id, "ts": scene.next_hour() }).await.succeeded();
        assert_eq!(app.insert(doc! { "_id": id - 1 }).await.code(), Some(code::DUPLICATE_KEY));
    }

    for app in [&new, &scene.app] {
        assert_eq!(app.ids(doc! {}).await, [0, 1, 2, 3, 4, 5]);
    }
}

#[tokio::test]
async fn successor_of_a_killed_proxy_serves_its_data_and_drops_its_periods() {
    let mut scene = Scene::with_rule(Server::Standalone, &expiring_after("4s")).await;
    let documents =
        [doc! { "_id": 0, "ts": from_now(-2 * SECOND) }, doc! { "_id": 1 }, doc! { "_id": 2, "ts": DateTime::now() }];
    scene.events().insert_many(documents).await.unwrap();
    let period = scene.home(0).await;

    scene.replace_proxy(scene.config.clone()).await;

    eventually("the period is dropped", async || {
        !scene.periods().await.contains(&period) && scene.holders(doc! { "_id": 0 }).await.is_empty()
    })
    .await;
    assert_eq!(scene.app.ids(doc! { "_id": { "$lt": 2 } }).await, [1]);
}

#[tokio::test]
async fn proxy_paused_beyond_its_lease_answers_waiting_requests_by_the_new_layout() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(2).await;
    let (sleeper, stale) = scene.another_proxy(&scene.config.clone().set("lease", SHORT_LEASE)).await;
    // Three at once, so that each request below finds a connection open.
    tokio::join!(stale.find(doc! {}), stale.find(doc! {}), stale.find(doc! {}));
    sleeper.process().signal(Signal::STOP);

    let mut id = 10;
    let open = scene.home(1).await;
    eventually("the others roll without it", async || {
        id += 1;
        scene.app.insert(doc! { "_id": id, "ts": scene.next_hour() }).await.succeeded();
        id > 12 && scene.home(id).await > open
    })
    .await;
    scene.app.update_one(doc! { "_id": 0 }, doc! { "$set": { "ts": DateTime::now() } }).await.succeeded();
    let (duplicate, moved, updated, ()) = tokio::join!(
        stale.insert(doc! { "_id": id }),
        stale.ids(doc! { "_id": 0 }),
        stale.update_one(doc! { "_id": id }, doc! { "$inc": { "n": 1 } }),
        async { sleeper.process().signal(Signal::CONT) },
    );

    assert_eq!(duplicate.code(), Some(code::DUPLICATE_KEY), "{duplicate}");
    assert_eq!(moved, [0]);
    assert_eq!(updated.number("nModified"), Some(1), "{updated}");
}

#[tokio::test]
async fn reads_go_on_while_the_database_takes_no_writes() {
    let scene = Scene::configured(Server::Private(Spec::replica_set(1)), |config, database| {
        config.set("lease", SHORT_LEASE).rule(&format!("{database}.{EVENTS}"), HOURLY)
    })
    .await;
    scene.fill(3).await;
    let admin = scene.direct.client().database("admin");
    admin.ok(doc! { "fsync": 1, "lock": true }).await;

    // Longer than the lease, which cannot be renewed.
    let end = from_now(3 * SECOND);
    eventually("the lease has run out", async || {
        let read = tokio::time::timeout(std::time::Duration::from_secs(10), scene.app.ids(doc! {}));
        assert_eq!(read.await.expect("a read that does not hang"), [0, 1, 2]);
        DateTime::now() > end
    })
    .await;

    admin.ok(doc! { "fsyncUnlock": 1 }).await;
    scene.app.insert(doc! { "_id": 3 }).await.succeeded();
}
