//! Corners where splitting one command into several could change its meaning.

use bson::{DateTime, doc};

use crate::fixture::{Commands, DAY, EVENTS, HOURLY, Reply, Scene, Server, Twins, code, from_now, hours_ago};
use crate::support::eventually;

async fn with_sparse_key() -> Twins {
    let twins = Twins::filled(Server::ReplicaSet).await;
    let index = doc! { "key": { "k": 1 }, "name": "k", "unique": true, "sparse": true };
    twins.both(doc! { "createIndexes": EVENTS, "indexes": [index] }).await;
    twins
}

#[tokio::test]
async fn replacement_of_many_is_refused_as_by_the_server() {
    let twins = with_sparse_key().await;

    twins
        .same_reply(
            doc! { "update": EVENTS, "updates": [{ "q": {}, "u": { "gone": true }, "multi": true }] },
            &["writeErrors.0.code", "n"],
        )
        .await;
    twins.same_rows(doc! { "find": EVENTS }).await;
}

#[tokio::test]
async fn ids_that_a_collation_makes_equal_are_each_updated_once() {
    let twins = with_sparse_key().await;
    twins.both(doc! { "insert": EVENTS, "documents": [{ "_id": "a", "k": 1 }, { "_id": "A", "k": 2 }] }).await;

    let update = doc! {
        "q": { "_id": "a" },
        "u": { "$inc": { "k": 10 } },
        "multi": true,
        "collation": { "locale": "en", "strength": 2 },
    };
    twins.both(doc! { "update": EVENTS, "updates": [update] }).await;
    twins.same_rows(doc! { "find": EVENTS }).await;
}

#[tokio::test]
async fn cursors_keep_their_order_once_documents_have_moved() {
    let twins = Twins::filled(Server::ReplicaSet).await;
    twins
        .both(doc! { "update": EVENTS, "updates": [{ "q": { "_id": 8 }, "u": { "$set": { "ts": hours_ago(97) } } }] })
        .await;

    for size in [0, 1, 100] {
        twins.same_rows(doc! { "find": EVENTS, "sort": { "_id": -1 }, "batchSize": size }).await;
        let backwards =
            twins.scene.app.rows(doc! { "find": EVENTS, "sort": { "$natural": -1 }, "batchSize": size }).await;
        let ids: Vec<_> = backwards.iter().filter_map(|row| row.number("_id")).collect();
        assert_eq!(ids, [8, 11, 10, 9, 7, 6, 5, 4, 3, 2, 1, 0], "batches of {size}");
    }
}

#[tokio::test]
async fn time_set_under_an_old_retention_edge_is_kept_by_the_longer_one() {
    let scene = Scene::with_rule(Server::Standalone, &[HOURLY, &[("retention", "10d")]].concat()).await;
    scene.fill(2).await;
    scene.config_with(HOURLY).run_ok(&["apply", "--yes"]).await;

    scene.app.update_one(doc! { "_id": 0 }, doc! { "$set": { "ts": from_now(-20 * DAY) } }).await.succeeded();
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1]);
}

#[tokio::test]
async fn refused_write_in_a_transaction_causes_no_roll() {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.fill(2).await;
    scene.upstream.create_user(scene.name(), "reader", &["read"]).await;
    scene.settled().await;
    let mut session = scene.as_user(Some("reader")).await.session().await;

    session.begin();
    session.run(doc! { "find": EVENTS }).await.succeeded();
    assert_eq!(
        session.run(doc! { "insert": EVENTS, "documents": [{ "ts": DateTime::now() }] }).await.code(),
        Some(code::UNAUTHORIZED)
    );
    session.commit().await;
    assert_eq!(scene.periods().await.len(), 2);
}

#[tokio::test]
async fn random_keys_are_not_probed_where_a_filter_rules_them_out() {
    let scene = Scene::hourly(Server::Standalone).await;
    for period in 0..6 {
        let documents =
            ["a", "m", "z"].map(|start| doc! { "_id": format!("{start}{period}"), "ts": hours_ago(100 - period) });
        scene.app.ok(doc! { "insert": EVENTS, "documents": documents.to_vec() }).await;
    }
    let (probes, mut fresh) = (async || scene.proxy.metrics().await.total("mongoroll_probes_total"), 0);

    eventually("a new key costs no probe", async || {
        let before = probes().await;
        fresh += 1;
        scene.app.insert(doc! { "_id": format!("k{fresh}") }).await.succeeded();
        probes().await == before
    })
    .await;
    assert_eq!(scene.app.insert(doc! { "_id": "m2" }).await.number("writeErrors.0.code"), Some(code::DUPLICATE_KEY));
}

/// `tests/full` runs this, with the path of libfaketime in `LIBFAKETIME`.
#[tokio::test]
#[ignore = "needs libfaketime"]
async fn proxies_whose_clocks_are_years_off_keep_the_upstreams_time() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(2).await;
    for (id, offset) in [(2, "+3y"), (3, "-3y")] {
        let config = scene.config.clone().env("LD_PRELOAD", &std::env::var("LIBFAKETIME").expect("LIBFAKETIME"));
        let (proxy, app) =
            scene.another_proxy(&config.env("FAKETIME", offset).env("FAKETIME_DONT_FAKE_MONOTONIC", "1")).await;
        app.insert(doc! { "_id": id, "ts": scene.next_hour() }).await.succeeded();
        app.insert(doc! { "ts": from_now(-31 * DAY) }).await.succeeded();

        assert_eq!(app.ids(doc! {}).await, Vec::from_iter(0..=id));
        eventually("the insert has caused a roll", async || scene.periods().await.len() as i64 == id + 1).await;
        let this_year = &DateTime::now().try_to_rfc3339_string().unwrap()[..4];
        assert!(!proxy.process().stderr().contains(&format!("{this_year}-")), "its clock was not faked");
    }
}
