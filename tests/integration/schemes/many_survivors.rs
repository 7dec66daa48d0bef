//! More survivors than one command can copy are carried to a period of their own, while clients change them.

use std::time::Duration;

use bson::{DateTime, Document, doc};
use futures_util::StreamExt;

use crate::fixture::{
    Commands, DAY, EVENTS, HOURLY, Reply, SECOND, Scene, Server, code, expiring_after, from_now, setting,
};
use crate::support::eventually;
use crate::support::gateway::Version;

pub const AUDITS: [(&str, &str); 1] = [("retention_for", r#"[{ match.audit = true, retention = "forever" }]"#)];
const SURVIVORS: i32 = 10_500;

/// Stores a period in which over half has expired, and its survivors in a plain collection too. Gives its name.
/// Expiry is left paused.
async fn load(scene: &Scene, first: i32, days_ago: i64) -> String {
    scene.operate("pause").await;
    let ts = from_now(-days_ago * DAY);
    let document = |id: i32| doc! { "_id": first + id, "ts": ts, "audit": id % 5 < 2, "n": 0 };
    // They are stored against the order of their `_id`s.
    let documents: Vec<_> = (0..SURVIVORS * 5 / 2).rev().map(document).collect();
    scene.app.ok(doc! { "insert": EVENTS, "documents": &documents }).await;
    let live: Vec<_> = documents.iter().filter(|document| document.get("audit") == Some(&true.into())).collect();
    scene.direct.client().database(&oracle(scene)).ok(doc! { "insert": EVENTS, "documents": live }).await;
    scene.home(first).await
}

fn oracle(scene: &Scene) -> String {
    format!("{}_oracle", scene.name())
}

/// The new period of the carry that is under way.
pub async fn carried_into(scene: &Scene) -> Option<String> {
    let layouts = scene.catalog().rows(doc! { "find": "collections", "filter": { "_id": scene.namespace() } }).await;
    layouts[0].text("carry.into.name").map(String::from)
}

async fn assert_as_the_oracle(scene: &Scene) {
    let find = doc! { "find": EVENTS, "filter": { "n": { "$exists": true } }, "batchSize": 100_000 };
    let expected = scene.direct.client().database(&oracle(scene)).rows(find.clone()).await;
    let found = scene.app.rows(find).await;
    assert_eq!((found.len(), found.iter().zip(&expected).find(|(a, b)| a != b)), (expected.len(), None));
}

async fn writes_during_a_carry_are_kept(server: Server) {
    let scene = Scene::with_rule(server, &[HOURLY, &AUDITS].concat()).await;
    let (period, plain) = (load(&scene, 0, 40).await, scene.direct.client().database(&oracle(&scene)));
    scene.app.insert(doc! { "ts": DateTime::now() }).await.succeeded();

    // The first documents in the order of storage are copied first.
    let (mut ids, mut overlaps) = ((0..SURVIVORS / 2).rev().map(|at| at * 5), 0);
    let write_until_dropped = eventually("the period is dropped", async || {
        for change in [doc! { "$inc": { "n": 1 } }, doc! { "$set": { "audit": false } }, doc! {}] {
            let filter = doc! { "_id": ids.next() };
            let delete = doc! { "delete": EVENTS, "deletes": [{ "q": &filter, "limit": 1 }] };
            let update = doc! { "update": EVENTS, "updates": [{ "q": &filter, "u": &change }] };
            let reply = scene.app.ok(if change.is_empty() { delete.clone() } else { update.clone() }).await;
            assert_eq!(reply.number("n"), Some(1), "{filter}");
            plain.ok(if change.contains_key("$inc") { update } else { delete }).await;
        }
        overlaps += usize::from(carried_into(&scene).await.is_some());
        !scene.periods().await.contains(&period)
    });
    tokio::join!(write_until_dropped, scene.operate("resume --yes"));

    assert!(overlaps > 0, "no write met the carry");
    assert_as_the_oracle(&scene).await;
    assert_eq!(scene.app.insert(doc! { "_id": 1 }).await.code(), Some(code::DUPLICATE_KEY));
    let metrics = scene.proxy.metrics().await;
    assert_eq!(metrics.total("mongoroll_maintenance_failures_total"), 0.0);
    // The few that the client has made expire in their new period are swept.
    assert!(metrics.total("mongoroll_swept_documents_total") < 100.0);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn writes_during_a_carry_are_kept_on_a_replica_set() {
    writes_during_a_carry_are_kept(Server::Authenticated).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn writes_during_a_carry_are_kept_without_a_change_stream() {
    writes_during_a_carry_are_kept(Server::Standalone).await;
    writes_during_a_carry_are_kept(Server::DocumentDb(Version::V5_0)).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn carries_merge_their_periods_and_show_no_insert() {
    let scene = Scene::with_rule(Server::ReplicaSet, &[HOURLY, &AUDITS].concat()).await;
    load(&scene, 0, 50).await;
    load(&scene, 100_000, 40).await;
    let inserts = doc! { "$match": { "operationType": { "$ne": "delete" } } };
    let mut stream = scene.events().watch().pipeline([inserts]).await.expect("a stream").with_type::<Document>();
    scene.app.insert(doc! { "_id": -1, "ts": DateTime::now() }).await.succeeded();

    scene.operate("resume --yes").await;
    eventually("one period has all survivors", async || {
        scene.holders(doc! { "n": 0 }).await.len() == 1 && scene.holders(doc! { "audit": false }).await.is_empty()
    })
    .await;
    assert_as_the_oracle(&scene).await;
    scene.app.insert(doc! { "_id": -2 }).await.succeeded();
    for id in [-1, -2] {
        assert_eq!(stream.next().await.expect("an event").expect("no error").number("documentKey._id"), Some(id));
    }
}

/// Lifetimes run from a second to 194 days, with as many in each doubling. Most documents outlive their period.
#[tokio::test]
#[ignore = "runs from tests/full"]
async fn spread_lifetimes_leave_few_collections() {
    let scene = Scene::with_rule(Server::ReplicaSet, &expiring_after("0s")).await;
    let (mut lasting, mut most) = (0, 0);
    while scene.proxy.metrics().await.total("mongoroll_rolls_total") < setting("SPREAD_ROLLS", 91) as f64 {
        let document = |at: i64| doc! { "ts": from_now(SECOND << (at % 25)), "lasts": at % 25 >= 12 };
        scene.app.ok(doc! { "insert": EVENTS, "documents": (0..125).map(document).collect::<Vec<_>>() }).await;
        (lasting, most) = (lasting + 65, most.max(scene.periods().await.len()));
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    println!("at most {most} collections, and {} at the end", scene.periods().await.len());
    assert!(most <= 12, "{most} collections");
    assert_eq!(scene.app.ok(doc! { "count": EVENTS, "query": { "lasts": true } }).await.number("n"), Some(lasting));
}
