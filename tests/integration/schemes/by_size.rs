//! `max_size`, in place of a capped collection.

use std::time::Duration;

use bson::{Document, doc};
use mongodb::Database;

use crate::archive::site::{Site, noise, url_of};
use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, from_now};
use crate::support::{Spec, eventually};

const CAP: i64 = 20_000_000;
/// Documents of 10 kB that are written at a time, which is 1% of the cap.
const BATCH: i64 = 20;

/// On a server of its own, since the test asks for checkpoints. The first document never expires.
async fn capped(spec: Spec) -> Scene {
    let rule = [("time_field", "ts"), ("retention", "100y"), ("max_size", "20MB")];
    let scene = Scene::with_rule(Server::Private(spec), &rule).await;
    scene.app.insert(doc! { "_id": 0, "ts": from_now(0) }).await.succeeded();
    scene.app.insert(doc! { "_id": -1 }).await.succeeded();
    scene
}

/// Writes the `nth` batch and waits for a checkpoint. With no `time`, it never expires.
async fn write(scene: &Scene, nth: i64, time: bool) {
    let document = |id: i64| doc! { "_id": id, "ts": time.then(|| from_now(0)), "noise": noise(10_000) };
    let documents: Vec<Document> = (1..=BATCH).map(|at| document(nth * BATCH + at)).collect();
    scene.app.ok(doc! { "insert": EVENTS, "documents": documents }).await;
    scene.direct.client().database("admin").ok(doc! { "fsync": 1 }).await;
    tokio::time::sleep(Duration::from_millis(200)).await;
}

async fn on_disk(scene: &Scene) -> i64 {
    let stats = scene.direct.ok(doc! { "dbStats": 1 }).await;
    ["storageSize", "indexSize"].iter().filter_map(|name| stats.number(name)).sum()
}

/// The oldest document that can expire, after checking that all from there up to `newest` show, and the undated one.
async fn oldest(app: &Database, newest: i64) -> i64 {
    let rows = app.rows(doc! { "find": EVENTS, "projection": { "_id": 1 }, "batchSize": 100_000 }).await;
    let mut ids: Vec<_> = rows.iter().filter_map(|row| row.number("_id")).collect();
    ids.sort_unstable();
    assert_eq!(ids, [-1].into_iter().chain(ids[1]..=newest).collect::<Vec<_>>());
    ids[1]
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn under_steady_overload_the_newest_documents_fill_the_cap() {
    let scene = capped(Spec::replica_set(1)).await;
    let (_other, other) = scene.another_proxy(&scene.config).await;
    let (mut first, mut sizes) = (0, Vec::new());
    for nth in 0..160 {
        write(&scene, nth, true).await;
        let newest = (nth + 1) * BATCH;
        for app in [&scene.app, &other] {
            let before = oldest(app, newest).await;
            assert!(before >= first, "document {before} has come back");
            // This count comes from the cache.
            let count = app.ok(doc! { "count": EVENTS, "query": { "_id": { "$gte": 0 } } }).await.number("n");
            first = oldest(app, newest).await;
            assert!((Some(newest + 1 - first)..=Some(newest + 1 - before)).contains(&count), "{count:?} from {first}");
        }
        if first > 0 {
            sizes.push(100 * on_disk(&scene).await / CAP);
        }
    }
    println!("per cent of the cap: from {:?} to {:?}", sizes.iter().min(), sizes.iter().max());
    assert!(sizes.len() > 30 && sizes.iter().all(|size| (70..=110).contains(size)), "per cent of the cap: {sizes:?}");
    assert!(scene.operate("status").await.contains("fit `max_size`, and are kept"));
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn nothing_goes_while_paused_and_what_never_expires_is_reported() {
    let scene = capped(Spec::STANDALONE).await;
    scene.operate("pause NS").await;
    for nth in 0..110 {
        write(&scene, nth, nth < 30).await;
    }
    assert!(on_disk(&scene).await > CAP);
    assert_eq!(oldest(&scene.app, 110 * BATCH).await, 0);

    scene.operate("resume NS --yes").await;
    eventually("the oldest go", async || scene.holders(doc! { "_id": 1 }).await.is_empty()).await;
    assert!((2..=30 * BATCH + 1).contains(&oldest(&scene.app, 110 * BATCH).await));
    eventually("status says why", async || scene.operate("status").await.contains("never expire fill `max_size`"))
        .await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn cap_on_existing_data_waits_for_apply_and_what_goes_is_archived() {
    let directory = tempfile::tempdir().unwrap();
    let url = url_of(directory.path());
    let mut site = Site::new(Server::Private(Spec::STANDALONE), HOURLY, &url, "", |config| config).await;
    let document = |id: i32| doc! { "_id": id, "ts": site.next_hour(), "noise": noise(1_000_000) };
    let documents: Vec<_> = (0..14).map(document).collect();
    for document in documents.chunks(1) {
        site.store_apart(document).await;
    }
    site.direct.client().database("admin").ok(doc! { "fsync": 1 }).await;
    let archive = format!("{{ url = '{url}' }}");
    let config = site.config_with(&[HOURLY, &[("archive", &archive), ("max_size", "10MB")]].concat());
    site.scene.restart_proxy(config).await;
    let live = async || site.app.ok(doc! { "count": EVENTS }).await.number("n").expect("a count") as usize;

    site.until_logged("keeps its old rule until").await;
    // A cap that is in force takes effect within this time.
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(live().await, documents.len());

    site.operate("apply --yes").await;
    let is_archived = async || live().await < 10 && live().await + site.archived().await as usize == documents.len();
    eventually("the oldest are archived", is_archived).await;
    let kept = live().await;
    assert!(kept >= 7, "{kept} MB are left");
    site.assert_archived(&documents[..documents.len() - kept]).await;
}
