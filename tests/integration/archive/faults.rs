//! Nothing is dropped before its archive is sound, whatever becomes of the store or the proxy.

use std::fs;
use std::path::PathBuf;

use bson::doc;

use super::site::{Site, files, noise, url_of};
use crate::fixture::{Commands, Server, expiring_after};
use crate::support::store::{Bucket, Fault, Request, SECRET_KEY};
use crate::support::{Proxy, Signal, eventually};

const PUT_DATA: Request = ("PUT", ".bson.gz");
const GET_DATA: Request = ("GET", ".bson.gz");
const PUT_MANIFEST: Request = ("PUT", "manifest.json");
const GET_MANIFEST: Request = ("GET", "manifest.json");

/// One archive has three objects, beside the owner's marker.
async fn until_one_archive_is_left(bucket: &Bucket) {
    eventually("no attempt has left anything behind", async || bucket.keys().await.len() == 4).await;
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn period_stays_while_the_store_is_down_refuses_or_corrupts() {
    let (mut site, bucket) = Site::in_bucket().await;
    bucket.set(Fault::Down);
    let written = site.write([doc! { "_id": 0, "note": "confidential" }]).await;
    site.until_metric("store_up", |up| up == 0.0).await;
    site.until_metric("pending_periods", |pending| pending == 1.0).await;
    site.events().insert_one(doc! { "_id": 1 }).await.unwrap();
    assert_eq!(site.app.ids(doc! {}).await, [1]);
    site.until_metric("lag_seconds", |lag| lag > 0.5).await;

    let log = site.proxy.process().stderr();
    assert!(log.contains("archiving failed") && !log.contains(SECRET_KEY) && !log.contains("confidential"), "{log}");
    let waited = site.metric("lag_seconds").await.unwrap();
    site.scene.replace_proxy(site.config.clone()).await;
    site.until_metric("lag_seconds", |lag| lag > 0.0).await;
    assert!(site.metric("lag_seconds").await > Some(waited), "a restart hid the delay");

    for (fault, complaint) in [
        (Fault::Refuse(PUT_DATA), "507 Insufficient Storage"),
        (Fault::Corrupt(GET_DATA), "bson.gz is damaged"),
        (Fault::Corrupt(GET_MANIFEST), "manifest.json does not read back"),
    ] {
        bucket.set(fault);
        site.until_logged(complaint).await;
        site.until_metric("store_up", |up| up == 0.0).await;
        assert!(site.is_stored(0).await, "dropped under {fault:?}");
    }
    assert!(site.metric("failures_total").await >= Some(3.0));
    bucket.set(None);
    site.until_dropped(0).await;
    site.until_metric("store_up", |up| up == 1.0).await;
    site.until_metric("lag_seconds", |lag| lag == 0.0).await;
    site.assert_archived(&written).await;
    until_one_archive_is_left(&bucket).await;
}

#[tokio::test]
async fn proxy_killed_at_every_step_is_followed_by_another() {
    let (mut site, bucket) = Site::in_bucket().await;
    let steps = [
        PUT_DATA,
        ("PUT", ".metadata.json.gz"),
        GET_DATA,
        // The next proxy is deleting what the last one left.
        ("POST", "?delete"),
        PUT_MANIFEST,
        GET_MANIFEST,
    ];
    bucket.set(Fault::Hold(steps[0]));
    let written = site.write_ids(0..100).await;
    for next in steps[1..].iter().map(|step| Some(Fault::Hold(*step))).chain([None]) {
        bucket.until_hit(1).await;
        site.proxy.process().signal(Signal::KILL);
        eventually("the proxy is dead", async || site.proxy.process().has_exited()).await;
        assert!(site.is_stored(0).await);
        bucket.set(next);
        // Only the last lease is waited out.
        if next.is_some() {
            site.records("leases").delete_many(doc! {}).await.unwrap();
        }
        site.scene.replace_proxy(site.config.clone()).await;
    }
    site.until_dropped(0).await;
    site.assert_archived(&written).await;
    assert_eq!(bucket.keys().await.iter().filter(|key| key.ends_with("manifest.json")).count(), 1);
}

#[tokio::test]
#[ignore = "slow; tests/full runs it"]
async fn proxy_that_wakes_after_another_took_over_releases_nothing() {
    let (site, bucket) = Site::in_bucket().await;
    bucket.set(Fault::Hold(GET_MANIFEST));
    let written = site.write_ids(0..100).await;
    bucket.until_hit(1).await;
    site.proxy.process().signal(Signal::STOP);
    // The sleeper has its manifest back, and the other has deleted its archive but not yet written a new one.
    bucket.set(Fault::Hold(PUT_DATA));
    let _other = Proxy::start(&site.config).await;
    bucket.until_hit(1).await;
    assert_eq!(bucket.keys().await, ["owner.json"]);
    site.proxy.process().signal(Signal::CONT);
    eventually("the sleeper is back", async || site.proxy.metrics().await.total("mongoroll_lease_held") == 1.0).await;
    site.until_metric("lag_seconds", |lag| lag > 3.0).await;
    assert!(!site.proxy.process().stderr().contains("archived"), "{}", site.proxy.process().stderr());
    bucket.set(None);
    site.until_dropped(0).await;
    site.assert_archived(&written).await;
    until_one_archive_is_left(&bucket).await;
}

#[tokio::test]
async fn document_erased_while_its_period_is_written_is_not_archived() {
    let (site, bucket) = Site::in_bucket().await;
    bucket.set(Fault::Hold(GET_DATA));
    let written = site.write_ids(0..3).await;
    bucket.until_hit(1).await;
    site.events().delete_many(doc! { "_id": 2 }).await.unwrap();
    bucket.set(None);
    site.until_dropped(0).await;
    site.assert_archived(&written[..2]).await;
    until_one_archive_is_left(&bucket).await;
}

#[tokio::test]
#[ignore = "needs SMALL_DISK, an empty file system of 4 MB; tests/full mounts one"]
async fn period_stays_while_the_disk_is_full() {
    let disk = PathBuf::from(std::env::var_os("SMALL_DISK").expect("SMALL_DISK"));
    fs::write(disk.join("ballast"), vec![1; 3 << 20]).unwrap();
    let site = Site::new(Server::ReplicaSet, &expiring_after("1s"), &url_of(&disk), "", |config| config).await;
    let written = site.write((0..20).map(|id| doc! { "_id": id, "noise": noise(100_000) })).await;
    site.until_logged("No space left on device").await;
    site.until_metric("store_up", |up| up == 0.0).await;
    assert!(site.is_stored(0).await);
    fs::remove_file(disk.join("ballast")).unwrap();
    site.until_dropped(0).await;
    site.assert_archived(&written).await;
    assert_eq!(files(&disk, "").len(), 4);
}
