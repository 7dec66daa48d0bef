//! A primary, a secondary and an arbiter, of which the secondary is down.

use bson::{Document, doc};
use mongodb::{Client, Database};

use super::{ENDLESS_LEASE, ends, index_builds::have_index, roll, scene, stored_layout};
use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, code};
use crate::support::{Process, Signal, Spec, eventually};

const SET: Spec = Spec { has_arbiter: true, cache_gb: 0.25, ..Spec::replica_set(3) };
const WITH_ARBITER: Server = Server::Private(SET);

/// The primary and the secondary, each with its address.
async fn members(scene: &Scene) -> [(&str, &Process); 2] {
    let admin = scene.direct.client().database("admin");
    let hello = admin.ok(doc! { "hello": 1 }).await;
    let mut members = scene.upstream.addresses().zip(scene.upstream.processes());
    let mut members = [members.next().unwrap(), members.next().unwrap()];
    members.sort_by_key(|(address, _)| hello.text("primary") != Some(address));
    // A member that has yet to sync counts for no majority.
    scene.direct.ok(doc! { "insert": "synced", "documents": [{}], "writeConcern": { "w": 2 } }).await;
    eventually("it votes", async || {
        let config = admin.ok(doc! { "replSetGetConfig": 1, "commitmentStatus": true }).await;
        config.at("commitmentStatus") == Some(&true.into())
    })
    .await;
    members
}

async fn admin_of(address: &str) -> Database {
    Client::with_uri_str(format!("mongodb://{address}/?directConnection=true")).await.unwrap().database("admin")
}

fn insert(document: Document, concern: Document) -> Document {
    doc! { "insert": EVENTS, "documents": [document], "writeConcern": concern }
}

#[tokio::test]
async fn requests_and_rolls_wait_for_no_write_concern_but_their_own() {
    let scene = scene(WITH_ARBITER, ENDLESS_LEASE, &[]).await;
    let [_, (_, secondary)] = members(&scene).await;
    secondary.signal(Signal::STOP);

    // A proxy starts, and so does a collection.
    let config = scene.config.clone().rule(&format!("{}.new*", scene.name()), crate::fixture::HOURLY);
    let (_peer, app) = scene.another_proxy(&config).await;
    ends("the first insert", app.ok(doc! { "insert": "new", "documents": [{ "ts": scene.next_hour() }] })).await;
    ends("a drop", app.ok(doc! { "drop": "new" })).await;
    let timed = app.reply(insert(doc! { "_id": "timed" }, doc! { "w": "majority", "wtimeout": 700 })).await;
    assert_eq!(timed.number("writeConcernError.errInfo.writeConcern.wtimeout"), Some(700), "{timed}");

    let mut waiting = std::pin::pin!(app.reply(insert(doc! { "_id": "waiting" }, doc! { "w": "majority" })));
    let others = async {
        eventually("the write has been made", async || !app.find(doc! { "_id": "waiting" }).await.is_empty()).await;
        roll(&scene, &scene.app, 0).await;
        roll(&scene, &scene.app, 1).await;
        let touch = doc! { "$set": { "ts": scene.next_hour() } };
        ends("the first move", scene.app.update_one(doc! { "_id": 0 }, touch)).await.succeeded();
        let index =
            doc! { "createIndexes": EVENTS, "indexes": [{ "key": { "n": 1 }, "name": "n" }], "commitQuorum": 1 };
        ends("an index", scene.app.ok(index)).await;
        let late = doc! { "dropIndexes": EVENTS, "index": "n", "writeConcern": { "w": "majority", "wtimeout": 100 } };
        let late = ends("an index's drop", scene.app.reply(late)).await;
        assert_eq!(late.at("writeConcernError.errInfo.wtimeout"), Some(&true.into()), "{late}");
        assert!(!have_index(&scene, "n").await.contains(&true));
        eventually("the catalog says why nothing expires", async || {
            stored_layout(&scene).await.text("delay.cause") == Some("no_majority")
        })
        .await;
    };
    tokio::select! {
        reply = &mut waiting => panic!("acknowledged without a majority: {reply}"),
        () = others => {}
    }

    secondary.signal(Signal::CONT);
    waiting.await.succeeded();
    scene.settled().await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn bulk_write_of_an_ordinary_user_waits_out_its_write_concern() {
    let scene = scene(Server::Private(Spec { auth: true, version: Some("8.0.23"), ..SET }), ENDLESS_LEASE, &[]).await;
    let [_, (_, secondary)] = members(&scene).await;
    scene.fill(1).await;
    secondary.signal(Signal::STOP);

    let ops = [doc! { "update": 0, "filter": { "_id": 0 }, "updateMods": { "$set": { "n": 1 } } }];
    let concern = doc! { "w": "majority", "wtimeout": 700 };
    let bulk = doc! { "bulkWrite": 1, "ops": ops.to_vec(), "nsInfo": [EVENTS], "writeConcern": concern };
    let reply = scene.app.reply(bulk).await;

    assert_eq!(reply.at("writeConcernError.errInfo.wtimeout"), Some(&true.into()), "{reply}");
    assert_eq!(reply.number("nModified"), Some(1));
    secondary.signal(Signal::CONT);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn roll_aborts_a_build_that_waits_for_its_commit_quorum() {
    let scene = scene(WITH_ARBITER, ENDLESS_LEASE, &[]).await;
    let [_, (_, secondary)] = members(&scene).await;
    scene.fill(1).await;
    scene.settled().await;
    secondary.signal(Signal::STOP);

    let meanwhile = async {
        eventually("the open period builds", async || have_index(&scene, "n").await == [true]).await;
        roll(&scene, &scene.app, 1).await;
        secondary.signal(Signal::CONT);
    };
    let (built, ()) = tokio::join!(scene.app.create_index("n", doc! { "key": { "n": 1 } }), meanwhile);

    built.succeeded();
    assert_eq!(have_index(&scene, "n").await, [true, true]);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn proxies_follow_a_rollback_of_the_catalog() {
    let scene = scene(WITH_ARBITER, ENDLESS_LEASE, &[]).await;
    let [(_, primary), (address, _)] = members(&scene).await;
    let (_peer, through_peer) = scene.another_proxy(&scene.config).await;
    scene.fill(2).await;
    scene.settled().await;
    scene.app.ok(insert(doc! { "_id": 2 }, doc! { "w": "majority" })).await;
    let secondary = admin_of(address).await;
    let stop_replication = |mode| doc! { "configureFailPoint": "stopReplProducer", "mode": mode };
    let stopped = secondary.ok(stop_replication("alwaysOn")).await.number("count").unwrap() + 1;
    scene.direct.ok(doc! { "insert": "synced", "documents": [{}] }).await;
    secondary.ok(doc! { "waitForFailPoint": "stopReplProducer", "timesEntered": stopped, "maxTimeMS": 20_000 }).await;
    roll(&scene, &scene.app, 3).await;
    roll(&scene, &scene.app, 4).await;
    assert_eq!(through_peer.ids(doc! {}).await, [0, 1, 2, 3, 4]);

    primary.signal(Signal::KILL);
    secondary.ok(stop_replication("off")).await;
    eventually("the secondary is primary", async || {
        secondary.ok(doc! { "hello": 1 }).await.at("isWritablePrimary") == Some(&true.into())
    })
    .await;
    for app in [&scene.app, &through_peer] {
        eventually("the proxy serves", async || app.run_command(doc! { "find": EVENTS }).await.is_ok()).await;
        assert_eq!(app.ids(doc! {}).await, [0, 1, 2]);
    }

    roll(&scene, &scene.app, 3).await;
    for id in 0..4 {
        assert_eq!(through_peer.insert(doc! { "_id": id }).await.code(), Some(code::DUPLICATE_KEY));
    }
    assert_eq!(through_peer.ids(doc! {}).await, [0, 1, 2, 3]);
    assert_eq!(stored_layout(&scene).await.text("mismatch"), None);
}
