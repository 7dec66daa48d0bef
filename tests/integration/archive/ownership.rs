//! The archive's own retention, and whose the store is.

use std::fs;

use bson::doc;
use serde_json::Value;

use super::site::{Site, files};
use crate::fixture::{Server, expiring_after};
use crate::support::eventually;

#[tokio::test]
async fn retention_removes_only_our_own_files_and_not_while_paused() {
    let (mut site, directory) = Site::in_directory(", retention = '1h'").await;
    site.write_ids(0..1).await;
    site.until_dropped(0).await;
    let manifest = files(directory.path(), "manifest.json").remove(0);
    let folder = manifest.parent().unwrap();
    let copy = folder.with_file_name("20010101T000000000Z-0123456789abcdef01234567").join("manifest.json");
    fs::create_dir(copy.parent().unwrap()).unwrap();
    let theirs = [directory.path().join("notes.txt"), copy, folder.join("dump1/notes.txt")];
    for file in &theirs {
        fs::copy(&manifest, file).unwrap();
    }

    site.config.run_ok(&["pause"]).await;
    let archive = format!("{{ url = '{}', retention = '1s' }}", site.url);
    let shorter = site.config_with(&[&expiring_after("1s")[..], &[("archive", &archive)]].concat());
    shorter.run_ok(&["apply", "--yes"]).await;
    site.scene.restart_proxy(shorter).await;
    // A pruning would come in the first second after the archive has outlived its retention.
    tokio::time::sleep(std::time::Duration::from_millis(2000)).await;
    assert!(manifest.exists());
    site.config.run_ok(&["resume", "--yes"]).await;
    let mut kept = [&theirs[..], &[directory.path().join("owner.json")]].concat();
    kept.sort();
    eventually(&format!("just {kept:?} are left"), async || files(directory.path(), "") == kept).await;
    let noted = site.records("archive_owners").find_one(doc! { "latest_write": { "$exists": true } }).await.unwrap();
    assert_eq!(noted, None, "the store could be taken for a copy that lacks the pruned archive");
}

#[tokio::test]
#[ignore = "slow; tests/full runs it"]
async fn copy_of_a_deployment_neither_writes_nor_prunes_until_it_takes_over() {
    let (production, directory) = Site::in_directory("").await;
    production.write_ids(0..1).await;
    production.until_dropped(0).await;
    let objects = files(directory.path(), "");

    // A restored dump has the owner's record, however far it has counted, and would prune at once.
    let (rule, url) = (expiring_after("1s"), &production.url);
    let copy = Site::new(Server::ReplicaSet, &rule, url, ", retention = '1s'", |config| config).await;
    let mut record = production.records("archive_owners").find_one(doc! {}).await.unwrap().unwrap();
    record.insert("count", 1_000_000_i64);
    copy.records("archive_owners").insert_one(record).await.unwrap();
    // It has the same collection too, in a real copy.
    let (ours, theirs) = (directory.path().join("periods").join(copy.name()), objects.last().unwrap());
    let old = ours.join(theirs.strip_prefix(ours.with_file_name(production.name())).unwrap());
    fs::create_dir_all(old.parent().unwrap()).unwrap();
    fs::write(&old, fs::read_to_string(theirs).unwrap().replace(&production.namespace(), &copy.namespace())).unwrap();
    let objects = files(directory.path(), "z");

    copy.write_ids(0..1).await;
    copy.until_logged("belongs to another deployment").await;
    copy.until_metric("lag_seconds", |lag| lag > 0.5).await;
    assert_eq!(copy.metric("store_up").await, Some(0.0));
    assert!(copy.is_stored(0).await && old.exists());
    assert_eq!(files(directory.path(), "z"), objects);

    // A disk snapshot has the same UUIDs, and a count that the owner has passed since.
    let marker: Value = serde_json::from_slice(&fs::read(directory.path().join("owner.json")).unwrap()).unwrap();
    let behind = doc! { "$set": { "count": marker["count"].as_i64().unwrap() - 100 } };
    production.records("archive_owners").update_many(doc! {}, behind).await.unwrap();
    production.write_ids(1..2).await;
    production.until_logged("belongs to another deployment").await;

    copy.config.run_ok(&["archive", "take-over", &copy.namespace()]).await;
    copy.until_dropped(0).await;
    eventually("the new owner prunes", async || !old.exists()).await;
}
