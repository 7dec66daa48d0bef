//! Whatever happens while survivors are being carried, each is kept once and no expired document comes back.

use bson::{Document, doc};
use mongodb::Database;

use super::many_survivors::{AUDITS, carried_into};
use crate::archive::site::{Site, url_of};
use crate::fixture::{Commands, DAY, EVENTS, HOURLY, Reply, SHORT_LEASE, Scene, Server, code, from_now};
use crate::support::{Signal, Spec, eventually};

/// They have a megabyte each, so the capped rate makes their carry last for four seconds.
const SURVIVORS: i64 = 40;
const EXPIRED: i64 = 60;

async fn scene(server: Server) -> Scene {
    Scene::with_rule(server, &[HOURLY, &AUDITS].concat()).await
}

struct Carry {
    from: String,
    into: String,
    expired: Vec<Document>,
}

/// Returns once the survivors 0 and 1 have been copied. The open period has the document -1.
async fn begin(scene: &Scene) -> Carry {
    scene.operate("pause").await;
    let ts = from_now(-40 * DAY);
    let expired: Vec<_> = (SURVIVORS..SURVIVORS + EXPIRED).map(|id| doc! { "_id": id, "ts": ts, "key": id }).collect();
    scene.store_apart(&expired).await;
    for id in 0..SURVIVORS {
        let survivor = doc! { "_id": id, "ts": ts, "key": id, "audit": true, "text": "x".repeat(1_000_000) };
        scene.app.insert(survivor).await.succeeded();
    }
    scene.store_apart(&[doc! { "_id": -1, "ts": from_now(0) }]).await;
    let (from, mut into) = (scene.home(0).await, None);
    scene.operate("resume --yes").await;
    eventually("the first survivors are copied", async || {
        into = carried_into(scene).await;
        into.is_some() && scene.direct.ok(doc! { "count": &into }).await.number("n") >= Some(2)
    })
    .await;
    Carry { from, into: into.expect("a period for survivors"), expired }
}

async fn ids(database: &Database, collection: &str) -> Vec<i64> {
    let rows = database.rows(doc! { "find": collection, "projection": { "_id": 1 }, "sort": { "_id": 1 } }).await;
    rows.iter().filter_map(|row| row.number("_id")).collect()
}

fn all_but(deleted: &[i64]) -> Vec<i64> {
    (-1..SURVIVORS).filter(|id| !deleted.contains(id)).collect()
}

async fn delete(app: &Database, id: i64) {
    app.ok(doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": id }, "limit": 1 }] }).await;
}

impl Carry {
    /// Waits until the period has been dropped and the database has one copy of its survivors.
    async fn assert_ends_without(&self, scene: &Scene, deleted: &[i64]) {
        eventually("the period is dropped", async || {
            !scene.periods().await.contains(&self.from) && scene.holders(doc! { "_id": 2 }).await.len() == 1
        })
        .await;
        assert_eq!(ids(&scene.app, EVENTS).await, all_but(deleted));
    }
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn move_and_transaction_that_outlasts_the_copying_are_kept() {
    let scene = scene(Server::Authenticated).await;
    let (carry, mut session) = (begin(&scene).await, scene.app.session().await);
    scene.app.update_one(doc! { "_id": 1 }, doc! { "$set": { "ts": from_now(0) } }).await.succeeded();
    session.begin();
    let update = doc! { "q": { "_id": 0 }, "u": { "$set": { "key": "new" } } };
    session.run(doc! { "update": EVENTS, "updates": [update] }).await.succeeded();
    let waits = doc! { "count": "collections", "query": { "delay.cause": "transactions" } };
    eventually("the carry waits", async || scene.catalog().ok(waits.clone()).await.number("n") == Some(1)).await;
    session.commit().await.succeeded();

    carry.assert_ends_without(&scene, &[]).await;
    assert_eq!(scene.holders(doc! { "key": "new" }).await, [carry.into]);
    assert_eq!(scene.home(1).await, scene.home(-1).await);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn new_unique_index_holds_for_the_survivors() {
    let scene = scene(Server::ReplicaSet).await;
    let carry = begin(&scene).await;
    scene.app.create_index("key", doc! { "key": { "key": 1 }, "unique": true }).await.succeeded();

    carry.assert_ends_without(&scene, &[]).await;
    assert_eq!(scene.app.insert(doc! { "key": 7 }).await.code(), Some(code::DUPLICATE_KEY));
    assert_eq!(scene.direct.rows(doc! { "listIndexes": scene.home(2).await }).await.len(), 2);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn longer_retention_brings_nothing_back() {
    let scene = scene(Server::ReplicaSet).await;
    let carry = begin(&scene).await;
    scene.config_with(&[HOURLY, &AUDITS, &[("retention", "41d")]].concat()).run_ok(&["apply", "--yes"]).await;

    assert_eq!(ids(&scene.app, EVENTS).await, all_but(&[]));
    scene.app.update_one(doc! { "_id": 0 }, doc! { "$unset": { "audit": 1 } }).await.succeeded();
    assert_eq!(ids(&scene.app, EVENTS).await, all_but(&[]));
    eventually("the expired documents go", async || scene.holders(carry.expired[0].clone()).await.is_empty()).await;
    assert_eq!(ids(&scene.app, EVENTS).await, all_but(&[]));
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn drop_rename_and_unroll_leave_no_copy_behind() {
    for change in ["drop", "rename", "unroll"] {
        let scene = scene(Server::ReplicaSet).await;
        let (_, renamed) = (begin(&scene).await, format!("{}.renamed", scene.name()));
        let (found, expected) = match change {
            "drop" => {
                scene.app.ok(doc! { "drop": EVENTS }).await;
                (ids(&scene.app, EVENTS).await, Vec::new())
            }
            "rename" => {
                let admin = scene.app.client().database("admin");
                admin.ok(doc! { "renameCollection": scene.namespace(), "to": renamed }).await;
                (ids(&scene.app, "renamed").await, all_but(&[]))
            }
            _ => {
                scene.operate("unroll NS --yes").await;
                (ids(&scene.direct, EVENTS).await, all_but(&[]))
            }
        };
        assert_eq!(found, expected, "{change}");
        eventually("no period has the old name", async || scene.periods().await.is_empty()).await;
    }
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn another_proxy_begins_again_for_one_that_is_killed_or_paused() {
    for signal in [Signal::KILL, Signal::STOP] {
        let mut scene = Scene::configured(Server::ReplicaSet, |config, database| {
            config.set("lease", SHORT_LEASE).rule(&format!("{database}.{EVENTS}"), &[HOURLY, &AUDITS].concat())
        })
        .await;
        let carry = begin(&scene).await;
        scene.proxy.process().signal(signal);
        let (other, app) = scene.another_proxy(&scene.config).await;
        scene.app = app;
        let first = std::mem::replace(&mut scene.proxy, other);
        delete(&scene.app, 0).await;
        eventually("its copies are dropped", async || !scene.periods().await.contains(&carry.into)).await;
        if signal == Signal::STOP {
            first.process().signal(Signal::CONT);
        }
        carry.assert_ends_without(&scene, &[0]).await;
    }
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn election_begins_it_again() {
    let scene = scene(Server::Private(Spec::replica_set(1))).await;
    let (carry, admin) = (begin(&scene).await, scene.direct.client().database("admin"));
    delete(&scene.app, 0).await;
    admin.ok(doc! { "replSetStepDown": 1, "force": true }).await;
    let has_primary = async || scene.events().find_one(doc! { "_id": -1 }).await.is_ok();
    eventually("there is a primary", has_primary).await;

    carry.assert_ends_without(&scene, &[0]).await;
    assert_ne!(scene.home(2).await, carry.into);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn copies_that_were_lost_do_not_replace_the_originals() {
    for is_dropped in [false, true] {
        let scene = scene(if is_dropped { Server::ReplicaSet } else { Server::Standalone }).await;
        let (carry, mut session) = (begin(&scene).await, scene.app.session().await);
        if is_dropped {
            // The transaction holds the carry back after its last copy.
            session.begin();
            session
                .run(doc! { "update": EVENTS, "updates": [{ "q": { "_id": 0 }, "u": { "$set": { "n": 1 } } }] })
                .await;
            let copies = async || scene.direct.ok(doc! { "count": &carry.into }).await.number("n");
            eventually("all are copied", async || copies().await == Some(SURVIVORS)).await;
            scene.direct.ok(doc! { "drop": &carry.into }).await;
            session.abort().await;
        } else {
            scene.direct.ok(doc! { "delete": &carry.into, "deletes": [{ "q": { "_id": 0 }, "limit": 1 }] }).await;
        }
        eventually("the carry has ended", async || carried_into(&scene).await.as_ref() != Some(&carry.into)).await;
        assert_eq!(ids(&scene.app, EVENTS).await, all_but(&[]));
        assert!(scene.proxy.process().stderr().contains("cannot carry the survivors"));
    }
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn archive_gets_what_has_expired_and_no_survivor() {
    let (directory, rule) = (tempfile::tempdir().unwrap(), [HOURLY, &AUDITS].concat());
    let site = Site::new(Server::ReplicaSet, &rule, &url_of(directory.path()), "", |config| config).await;
    let mut carry = begin(&site).await;
    let demote = doc! { "$unset": { "audit": 1, "text": 1 } };
    site.app.update_one(doc! { "_id": 0_i64 }, demote).await.succeeded();
    carry.expired.insert(0, doc! { "_id": 0_i64, "ts": carry.expired[0].get("ts"), "key": 0_i64 });

    carry.assert_ends_without(&site, &[0]).await;
    site.assert_archived(&carry.expired).await;
}
