//! A store that goes away, comes back as another, or loses archives.

use std::fs;
use std::path::{Path, PathBuf};

use bson::doc;
use tempfile::TempDir;

use super::site::{Site, assert_fails, files, url_of};
use crate::fixture::{HOUR, HOURLY, SHORT_LEASE, Server, expiring_after, from_now};
use crate::support::eventually;
use crate::support::store::Fault;

/// A directory that can be taken away, as an unmount does.
struct Volume {
    root: TempDir,
    path: PathBuf,
}

impl Volume {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let path = root.path().join("mounted");
        fs::create_dir(&path).unwrap();
        Volume { root, path }
    }

    async fn site(&self, rule: &[(&str, &str)], keys: &str, lease: &str) -> Site {
        Site::new(Server::ReplicaSet, rule, &url_of(&self.path), keys, |config| config.set("lease", lease)).await
    }

    fn unmount(&self, name: &str) {
        fs::rename(&self.path, self.root.path().join(name)).unwrap();
    }

    fn mount(&self, name: &str) {
        fs::rename(self.root.path().join(name), &self.path).unwrap();
    }
}

fn copy(from: &Path, to: &Path) {
    // A marker's draft can vanish between the listing and the copy.
    for file in files(from, "json").into_iter().chain(files(from, ".gz")) {
        let target = to.join(file.strip_prefix(from).unwrap());
        fs::create_dir_all(target.parent().unwrap()).unwrap();
        fs::copy(file, target).unwrap();
    }
}

async fn until_verify_says(site: &Site, text: &str) {
    eventually(&format!("verify says {text:?}"), async || {
        let output = site.config.run(&["archive", "verify", &site.namespace()]).await;
        !output.status.success() && String::from_utf8_lossy(&output.stdout).contains(text)
    })
    .await;
}

#[tokio::test]
async fn unmounted_volume_is_not_made_again_and_nothing_is_dropped_meanwhile() {
    let volume = Volume::new();
    // The store was last found sound well within this lease.
    let mut site = volume.site(&expiring_after("1s"), "", "30s").await;
    let mut written = site.write_ids(0..1).await;
    site.until_dropped(0).await;

    volume.unmount("away");
    written.extend(site.write_ids(1..2).await);
    site.until_metric("store_up", |up| up == 0.0).await;
    assert!(site.is_stored(1).await && !volume.path.exists());

    // A proxy starts, and finds the bare mount point.
    fs::create_dir(&volume.path).unwrap();
    site.scene.restart_proxy(site.config.clone()).await;
    site.until_logged("has lost its owner.json").await;
    assert_fails(site.config.run(&["archive", "verify", &site.namespace()]).await, "MISSING");
    assert!(site.is_stored(1).await);
    fs::remove_dir(&volume.path).expect("nothing was written there");

    volume.mount("away");
    site.until_dropped(1).await;
    site.assert_archived(&written).await;
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn older_copy_of_the_store_is_refused_until_it_is_taken_over() {
    let volume = Volume::new();
    let site = volume.site(&expiring_after("1s"), "", SHORT_LEASE).await;
    let mut written = site.write_ids(0..1).await;
    site.until_dropped(0).await;
    copy(&volume.path, &volume.root.path().join("backup"));
    site.write_ids(1..2).await;
    site.until_dropped(1).await;

    volume.unmount("lost");
    volume.mount("backup");
    written.extend(site.write_ids(2..3).await);
    site.until_logged("is an older copy").await;
    until_verify_says(&site, "MISSING").await;
    assert!(site.is_stored(2).await);

    fs::write(volume.path.join("owner.json"), "damaged too").unwrap();
    assert_eq!(site.operate("archive take-over NS").await.matches("MISSING").count(), 1);
    site.until_dropped(2).await;
    site.assert_archived(&written).await;
    assert!(site.operate("archive verify NS").await.contains("Archives verified: 2."));

    // The archive from before the take-over is expected still, as one of the first release would be.
    let (inventory, first) = (site.records("archive_inventory"), &site.manifests().await[0]);
    let owner = site.records("archive_owners").find_one(doc! { "url": &site.url }).await.unwrap().unwrap();
    let listed = doc! { "_id": first["id"].as_str(), "store": owner.get("_id") };
    eventually("it is listed", async || inventory.find_one(listed.clone()).await.unwrap().is_some()).await;
    fs::remove_dir_all(files(&volume.path, "manifest.json")[0].parent().unwrap()).unwrap();
    until_verify_says(&site, &format!("MISSING {} {}", site.namespace(), first["id"].as_str().unwrap())).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn archive_is_looked_for_again_just_before_the_drop() {
    let (site, bucket) = Site::in_bucket().await;
    let mut written = Vec::new();
    // The first release lists no archive in the inventory.
    let cases = [(Some(Fault::Down), true), (None, true), (Some(Fault::Down), false), (None, false)];
    for ((fault, is_listed), round) in cases.into_iter().zip(0..) {
        let ids = round * 3..round * 3 + 3;
        // A proxy with an open cursor holds the drop back once the archive is finished.
        let (leases, reader) = (site.records("leases"), doc! { "_id": bson::oid::ObjectId::new() });
        let mut lease = doc! {
            "renewed": from_now(0), "millis": HOUR, "serves": false, "epoch": i64::MAX,
            "behind": [{ "namespace": site.namespace(), "level": "read", "version": 0 }],
        };
        lease.extend(reader.clone());
        leases.insert_one(lease).await.unwrap();
        written.extend(site.write_ids(ids.clone()).await);
        let period = site.home(ids.start).await;
        let is_released = doc! { "leftovers": { "$elemMatch": { "name": &period, "unarchived": false } } };
        let layouts = site.records("collections");
        eventually("it is archived", async || layouts.find_one(is_released.clone()).await.unwrap().is_some()).await;
        if !is_listed {
            site.records("archive_inventory").delete_many(doc! {}).await.unwrap();
        }
        // Where the first release wrote under an unmounted volume, the store has nothing of the archive.
        let lost = if is_listed { &[".bson.gz"][..] } else { &[".bson.gz", "metadata.json.gz", "manifest.json"] };
        for ending in lost.iter().filter(|_| fault.is_none()) {
            bucket.delete(bucket.keys().await.iter().rfind(|key| key.ends_with(ending)).unwrap()).await;
        }
        bucket.set(fault);
        leases.delete_one(reader).await.unwrap();
        site.until_logged(&format!("{period} is not dropped")).await;
        if fault.is_some() {
            assert!(site.is_stored(ids.start).await);
            bucket.set(None);
        }
        site.until_dropped(ids.start).await;
        site.assert_archived(&written).await;
    }
}

#[tokio::test]
async fn stream_of_changes_waits_for_an_unmounted_volume() {
    let volume = Volume::new();
    let site = volume.site(HOURLY, ", stream = true, stream_interval = '1s'", "30s").await;
    site.write_ids(0..1).await;
    site.until_logged("stored a snapshot").await;
    volume.unmount("away");
    site.write([doc! { "_id": "meanwhile" }]).await;
    site.until_metric("store_up", |up| up == 0.0).await;
    assert!(!volume.path.exists());

    volume.mount("away");
    let has_change = |file: &PathBuf| {
        let lines = std::io::read_to_string(flate2::read::GzDecoder::new(fs::File::open(file).unwrap()));
        lines.unwrap().contains("meanwhile")
    };
    eventually("the change is stored", async || files(&volume.path, ".jsonl.gz").iter().any(has_change)).await;
}
