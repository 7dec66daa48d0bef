//! Index builds that do not end.

use bson::{Document, doc};
use mongodb::Database;

use super::{ENDLESS_LEASE, ends, roll, scene};
use crate::fixture::{Commands, DAY, EVENTS, Reply, SECOND, Scene, Server, code, from_now};
use crate::support::{Spec, eventually};

/// A build stops at this fail point with no lock held, as it does while it waits for its commit quorum.
const HANG: &str = "hangAfterIndexBuildFirstDrain";

async fn hang_builds(scene: &Scene, mode: &str) {
    admin(scene).ok(doc! { "configureFailPoint": HANG, "mode": mode }).await;
}

fn admin(scene: &Scene) -> Database {
    scene.direct.client().database("admin")
}

async fn await_build(scene: &Scene) {
    let building = doc! { "currentOp": 1, "desc": { "$regex": "^IndexBuildsCoordinator" } };
    eventually("a build runs", async || !admin(scene).ok(building.clone()).await.list("inprog").is_empty()).await;
}

/// For each period, whether it has the index `name`.
pub async fn have_index(scene: &Scene, name: &str) -> Vec<bool> {
    let mut found = Vec::new();
    for period in scene.periods().await {
        let indexes = scene.direct.rows(doc! { "listIndexes": period }).await;
        found.push(indexes.iter().any(|index| index.text("name") == Some(name)));
    }
    found
}

fn expiring(id: i32, millis: i64) -> Document {
    doc! { "_id": id, "ts": from_now(millis - 30 * DAY) }
}

#[tokio::test]
async fn build_holds_up_no_roll_no_drop_and_no_write_that_sets_a_document_aside() {
    let scene = scene(Server::Private(Spec::replica_set(1)), ENDLESS_LEASE, &[]).await;
    let (_peer, through_peer) = scene.another_proxy(&scene.config).await;
    scene.store_apart(&[expiring(0, 4 * SECOND)]).await;
    let first = scene.home(0).await;
    scene.spread([doc! { "_id": 1 }, doc! { "_id": 2 }]).await;
    scene.settled().await;
    hang_builds(&scene, "alwaysOn").await;

    let meanwhile = async {
        await_build(&scene).await;
        roll(&scene, &scene.app, 3).await;
        roll(&scene, &through_peer, 4).await;
        eventually("the first period is dropped", async || !scene.periods().await.contains(&first)).await;

        through_peer.insert(expiring(5, -SECOND)).await.succeeded();
        let pause = doc! { "q": { "_id": scene.namespace() }, "u": { "$set": { "paused": true }, "$inc": { "version": 1_i64 } } };
        scene.catalog().ok(doc! { "update": "collections", "updates": [pause] }).await;
        // This makes both proxies read the catalog.
        through_peer.ok(doc! { "create": "view", "viewOn": EVENTS }).await;
        let reuse = doc! { "insert": EVENTS, "documents": [{ "_id": 5 }], "maxTimeMS": 10_000 };
        through_peer.ok(reuse).await;
        assert_eq!(scene.holders(doc! { "document._id": 5 }).await.len(), 1);
        hang_builds(&scene, "off").await;
    };
    let (built, ()) = tokio::join!(scene.app.create_index("n", doc! { "key": { "n": 1 } }), meanwhile);

    built.succeeded();
    // The last by name is the collection of documents set aside.
    assert_eq!(have_index(&scene, "n").await, [true, true, true, true, false]);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn build_that_outlasts_max_time_is_taken_back() {
    let scene = scene(Server::Private(Spec::replica_set(1)), ENDLESS_LEASE, &[]).await;
    scene.fill(2).await;
    scene.settled().await;
    hang_builds(&scene, "alwaysOn").await;

    let create = doc! { "createIndexes": EVENTS, "indexes": [{ "key": { "n": 1 }, "name": "n" }], "maxTimeMS": 1500 };
    let reply = ends("createIndexes", scene.app.reply(create)).await;

    assert_eq!(reply.code(), Some(code::MAX_TIME_EXPIRED), "{reply}");
    hang_builds(&scene, "off").await;
    scene.settled().await;
    assert_eq!(have_index(&scene, "n").await, [false, false]);
    assert_eq!(scene.app.rows(doc! { "listIndexes": EVENTS }).await.len(), 1);
}
