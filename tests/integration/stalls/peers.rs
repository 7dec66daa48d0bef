//! Dead proxies, blocked writes and idle cursors.

use bson::{DateTime, doc};

use super::{ENDLESS_LEASE, ends, scene, stored_layout};
use crate::fixture::{Commands, EVENTS, Reply, SECOND, Server, code, from_now};
use crate::support::{Signal, eventually};

#[tokio::test]
async fn dead_peer_holds_up_only_the_first_announcement() {
    let scene = scene(Server::ReplicaSet, ENDLESS_LEASE, &[]).await;
    scene.fill(3).await;
    scene.settled().await;
    let touch = |id: i32| {
        let update = doc! { "q": { "_id": id }, "u": { "$set": { "ts": from_now(-197 * 3600 * SECOND) } } };
        doc! { "update": EVENTS, "updates": [update] }
    };
    let (peer, through_peer) = scene.another_proxy(&scene.config).await;
    through_peer.ok(touch(0)).await;
    // The update has rolled, and a proxy that dies in the middle of that leaves a fence.
    scene.settled().await;
    peer.process().signal(Signal::KILL);

    ends("an update of the time", scene.app.ok(touch(1))).await;
    ends("an index", scene.app.create_index("n", doc! { "key": { "n": 1 } })).await.succeeded();
}

#[tokio::test]
async fn roll_that_waits_for_a_dead_peer_holds_up_no_request() {
    let scene = scene(Server::ReplicaSet, ENDLESS_LEASE, &[]).await;
    scene.fill(1).await;
    scene.settled().await;
    scene.another_proxy(&scene.config).await.0.process().signal(Signal::KILL);

    ends("an insert that calls for a roll", scene.app.insert(doc! { "ts": scene.next_hour() })).await.succeeded();

    // The roll is tried again and again, and makes nothing wait for its fence.
    eventually("the roll is put off", async || stored_layout(&scene).await.text("delay.cause") == Some("slow_proxy"))
        .await;
    let first = stored_layout(&scene).await;
    eventually("it has been tried again", async || {
        let layout = stored_layout(&scene).await;
        assert_eq!(layout.at("fencing"), Some(&false.into()));
        layout.at("delay") != first.at("delay")
    })
    .await;
}

#[tokio::test]
async fn max_time_holds_while_a_request_waits_for_a_dead_peer() {
    let scene = scene(Server::ReplicaSet, ENDLESS_LEASE, &[]).await;
    scene.fill(2).await;
    scene.settled().await;
    scene.another_proxy(&scene.config).await.0.process().signal(Signal::KILL);

    for mut command in [
        doc! { "update": EVENTS, "updates": [{ "q": { "_id": 0 }, "u": { "$set": { "ts": from_now(-199 * 3600 * SECOND) } } }] },
        doc! { "create": "view", "viewOn": EVENTS },
        doc! { "collMod": EVENTS, "validator": { "n": 0 } },
        doc! { "drop": EVENTS },
    ] {
        command.insert("maxTimeMS", 200);
        let reply = ends(&command.to_string(), scene.app.reply(command)).await;
        assert!(matches!(reply.code(), None | Some(code::MAX_TIME_EXPIRED)), "{reply}");
    }
}

#[tokio::test]
async fn new_proxy_does_not_wait_for_a_lease_that_ran_out_before_it_started() {
    let mut scene = scene(Server::Standalone, "40s", &[]).await;
    scene.fill(1).await;
    scene.settled().await;
    scene.proxy.process().signal(Signal::KILL);
    eventually("the proxy has ended", async || scene.proxy.process().has_exited()).await;
    let then = from_now(-41 * SECOND);
    let aged = doc! { "renewed": then, "time": then.timestamp_millis(), "host_time": then.timestamp_millis() };
    scene.catalog().ok(doc! { "update": "leases", "updates": [{ "q": {}, "u": { "$set": aged } }] }).await;

    scene.replace_proxy(scene.config.clone()).await;

    ends("a roll", scene.spread([doc! { "_id": 1 }])).await;
}

#[tokio::test]
async fn write_behind_a_transaction_holds_up_no_other_request() {
    let scene = scene(Server::ReplicaSet, ENDLESS_LEASE, &[]).await;
    scene.fill(3).await;
    scene.settled().await;
    let (mut holder, home) = (scene.direct.session().await, scene.home(0).await);
    holder.begin();
    holder
        .run(doc! { "update": &home, "updates": [{ "q": { "_id": 0 }, "u": { "$inc": { "n": 1 } } }] })
        .await
        .succeeded();

    let others = async {
        let waiting = doc! { "currentOp": 1, "ns": format!("{}.{home}", scene.name()), "op": "update" };
        let admin = scene.direct.client().database("admin");
        eventually("the write waits", async || !admin.ok(waiting.clone()).await.list("inprog").is_empty()).await;
        ends("an insert", scene.app.insert(doc! { "_id": 3, "ts": scene.next_hour() })).await.succeeded();
        ends("a listing", scene.app.reply(doc! { "listIndexes": EVENTS })).await.succeeded();
        let unvalidated =
            doc! { "insert": EVENTS, "documents": [{ "ts": DateTime::MAX }], "bypassDocumentValidation": true };
        ends("a write that must not meet a fence", scene.app.ok(unvalidated)).await;
        holder.commit().await.succeeded();
    };
    let (blocked, ()) = tokio::join!(scene.app.update_one(doc! { "_id": 0 }, doc! { "$inc": { "n": 1 } }), others);

    blocked.succeeded();
    assert_eq!(scene.app.ids(doc! { "n": 2 }).await, [0]);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn unroll_closes_a_cursor_that_stays_idle() {
    let scene = scene(Server::Standalone, "2s", &[]).await;
    scene.fill(3).await;
    let mut reader = scene.app.session().await;
    let first = reader.run(doc! { "find": EVENTS, "batchSize": 1, "noCursorTimeout": true }).await.succeeded();

    scene.operate("unroll NS --yes").await;

    let more = reader.run(doc! { "getMore": first.number("cursor.id"), "collection": EVENTS }).await;
    assert_eq!(more.code(), Some(code::CURSOR_NOT_FOUND));
    assert_eq!(scene.direct.ids(doc! {}).await, [0, 1, 2]);
}
