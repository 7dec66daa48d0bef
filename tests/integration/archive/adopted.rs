//! What had expired in a collection when it was adopted.

use bson::{Document, doc};
use tempfile::TempDir;

use super::site::{Site, url_of};
use crate::fixture::{Commands, DAY, EVENTS, HOUR, HOURLY, Reply, Scene, Server, from_now};
use crate::support::eventually;

/// Fills a plain collection with so many documents of the last 500 days that have expired, and so many of the last 29
/// days. Gives each kind.
async fn load(scene: &Scene, expired: i64, live: i64) -> [Vec<Document>; 2] {
    let (oldest, edge) = (from_now(-500 * DAY), from_now(-29 * DAY));
    let old = (0..expired).map(|at| doc! { "_id": at, "ts": oldest.saturating_add_millis(at * 469 * DAY / expired) });
    let new = (0..live)
        .map(|at| doc! { "_id": expired + at, "ts": edge.saturating_add_millis(at * (29 * DAY - HOUR) / live) });
    let kinds: [Vec<_>; 2] = [old.collect(), new.collect()];
    scene.direct.create_index("time", doc! { "key": { "ts": 1 } }).await.succeeded();
    scene.direct.ok(doc! { "insert": EVENTS, "documents": kinds.concat() }).await;
    kinds
}

async fn adopt_with_archive(mut scene: Scene) -> (Site, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let url = url_of(directory.path());
    scene.config = scene.config_with(&[HOURLY, &[("archive", &format!("{{ url = '{url}' }}"))]].concat());
    scene.operate("apply --yes").await;
    (Site { scene, url }, directory)
}

async fn in_base(scene: &Scene) -> i64 {
    scene.direct.ok(doc! { "count": EVENTS }).await.number("n").unwrap()
}

/// Waits until no review is under way or pending.
async fn until_reviewed(scene: &Scene) {
    let pending = doc! { "$or": [
        { "periods": { "$elemMatch": { "name": EVENTS, "is_backlog_reviewed": null } } },
        { "periods.review_at": { "$type": "number" } },
    ] };
    scene.settled().await;
    eventually("the reviews have ended", async || {
        scene.catalog().ok(doc! { "count": "collections", "query": &pending }).await.number("n") == Some(0)
    })
    .await;
}

async fn assert_live(scene: &Scene, live: &[Document]) {
    assert!(scene.app.rows(doc! { "find": EVENTS, "batchSize": 100_000 }).await == live);
}

#[tokio::test]
#[ignore = "slow"]
async fn long_history_is_archived_and_freed_at_once_and_the_live_part_expires_whole() {
    // The live documents fit one command, and need a carry.
    for (server, expired, live) in [(Server::Standalone, 4700, 300), (Server::ReplicaSet, 30_000, 10_500)] {
        let scene = Scene::without_rules(server).await;
        let [expired, live] = load(&scene, expired, live).await;
        let (site, _directory) = adopt_with_archive(scene).await;

        eventually("the base is empty", async || in_base(&site).await == 0).await;
        site.assert_archived(&expired).await;
        assert_live(&site, &live).await;
        until_reviewed(&site).await;
        let status: serde_json::Value = serde_json::from_str(&site.operate("status --json").await).unwrap();
        assert!(status["collections"][0]["periods"][0]["drop_at"].is_string(), "{status}");
        assert_eq!(site.proxy.metrics().await.total("mongoroll_swept_documents_total"), 0.0);
    }
}

#[tokio::test]
#[ignore = "slow"]
async fn short_history_is_archived_without_a_copy_of_the_live_documents() {
    let scene = Scene::without_rules(Server::ReplicaSet).await;
    let [expired, live] = load(&scene, 1500, 9000).await;
    let (site, _directory) = adopt_with_archive(scene).await;

    until_reviewed(&site).await;
    eventually("the archive has it all", async || site.archived().await == 1500).await;
    site.assert_archived(&expired).await;
    assert_eq!(in_base(&site).await, 9000);
    assert_live(&site, &live).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn without_an_archive_the_disk_is_freed_only_where_that_pays() {
    for (expired, live, left) in [(4700, 300, 0), (1500, 9000, 10_500)] {
        let scene = Scene::without_rules(Server::ReplicaSet).await;
        let [_, live] = load(&scene, expired, live).await;
        scene.config_with(HOURLY).run_ok(&["apply", "--yes"]).await;

        until_reviewed(&scene).await;
        eventually(&format!("the base has {left} documents"), async || in_base(&scene).await == left).await;
        assert_live(&scene, &live).await;
    }
}
