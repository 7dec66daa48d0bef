//! `archive erase` and `archive restore --filter`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Output;

use bson::{Bson, Document, doc};
use futures_util::TryStreamExt;
use mongodb::change_stream::event::OperationType;
use serde_json::json;

use super::site::{Site, assert_fails, duckdb, files, holds, noise, succeeded, url_of};
use crate::fixture::{Commands, EVENTS, HOURLY, Reply, SHORT_LEASE, Server, expired};
use crate::support::gateway::Version;
use crate::support::store::{Bucket, Fault};
use crate::support::{Process, Signal, eventually};

const ANN: &str = "ann@example.com";
const BY_ADDRESS: &str = r#"{"email": "ann@example.com"}"#;
/// The stream lags, so that an erasure must have it store the latest changes first.
const EVERYTHING: &str = ", stream = true, stream_interval = '8s', parquet = true";

/// The content of each object, by its key.
type Objects = BTreeMap<String, Vec<u8>>;

fn in_directory(root: &Path) -> Objects {
    let read = |file: &Path| Some((file.strip_prefix(root).ok()?.to_str()?.to_owned(), fs::read(file).ok()?));
    files(root, "").iter().filter_map(|file| read(file)).filter(|(key, _)| !key.starts_with("owner.json")).collect()
}

async fn in_bucket(bucket: &Bucket) -> Objects {
    let mut objects = Objects::new();
    for key in bucket.keys().await.into_iter().filter(|key| key != "owner.json") {
        objects.insert(key.clone(), bucket.get(&key).await.into());
    }
    objects
}

fn holders<'a>(objects: &'a Objects, text: &str) -> Vec<&'a String> {
    objects.iter().filter(|(key, bytes)| holds(key, bytes, text)).map(|(key, _)| key).collect()
}

async fn erase(site: &Site, filter: &str, more: &[&str]) -> Output {
    site.config.run(&[&["archive", "erase", &site.namespace(), "--filter", filter], more].concat()).await
}

/// Stores three archives: with some of Ann's documents, with none, and with nothing else. Gives the others' documents.
async fn three_archives(site: &Site) -> Vec<Document> {
    site.app.insert(doc! { "_id": "first" }).await.succeeded();
    site.until_logged("stored a snapshot").await;
    let mut others = Vec::new();
    for (ids, is_anns) in [(0..30, (|id| id % 10 == 3) as fn(i32) -> bool), (30..35, |_| false), (35..37, |_| true)] {
        let ts = site.next_hour();
        let odd = doc! { "z": -0.0, "long": 1_i64, "decimal": Bson::Decimal128("1.50".parse().unwrap()), "a.b": [[]] };
        let document = |id| {
            let (email, name) = if is_anns(id) { (ANN, "Ann Secret") } else { ("bob@example.com", "Bob") };
            doc! { "_id": id, "ts": ts, "email": email, "name": name, "odd": &odd }
        };
        site.archive(&ids.clone().map(document).collect::<Vec<_>>()).await;
        others.extend(ids.filter(|id| !is_anns(*id)).map(document));
    }
    others
}

/// A document that gets Ann's address by an update, and is deleted before the stream can look it up.
async fn short_lived_document(site: &Site) {
    site.app.insert(doc! { "_id": 100, "name": "Ann Secret" }).await.succeeded();
    site.app.update_one(doc! { "_id": 100 }, doc! { "$set": { "email": ANN } }).await.succeeded();
    site.events().delete_many(doc! { "_id": 100 }).await.unwrap();
}

async fn assert_erased(site: &Site, objects: &Objects, others: &[Document]) {
    for secret in [ANN, "Ann Secret", r#""id":"100""#] {
        assert_eq!(holders(objects, secret), [""; 0], "{secret} is still stored");
    }
    for id in others.iter().map(|other| other.number("_id").unwrap()) {
        assert!(!holders(objects, &format!(r#""document":{{"_id":{id},"#)).is_empty(), "the change of {id} is lost");
    }
    let copies = tempfile::tempdir().unwrap();
    for (at, (_, bytes)) in objects.iter().filter(|(key, _)| key.starts_with("parquet/")).enumerate() {
        fs::write(copies.path().join(format!("{at}.parquet")), bytes).unwrap();
    }
    let counts =
        duckdb(&format!("SELECT name, count(*) AS n FROM '{}/*.parquet' GROUP BY ALL", copies.path().display()));
    assert_eq!(counts, json!([{ "name": "Bob", "n": others.len() }]));
    assert!(site.operate("archive verify NS").await.contains("Archives verified: 2."));
    site.assert_archived(others).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn matches_go_from_the_store_and_the_database_and_all_else_stays() {
    let directory = tempfile::tempdir().unwrap();
    let site = Site::new(Server::Authenticated, HOURLY, &url_of(directory.path()), EVERYTHING, |config| config).await;
    let others = three_archives(&site).await;
    let said =
        succeeded(site.restore("anns", &["--filter", r#"{"email": {"$regex": "^ann"}, "_id": {"$ne": 13}}"#]).await);
    assert!(said.contains("Restored 4 documents"), "{said}");
    let restored = site.direct.rows(doc! { "find": "anns", "sort": { "_id": 1 } }).await;
    assert_eq!(restored.iter().filter_map(|row| row.number("_id")).collect::<Vec<_>>(), [3, 23, 35, 36]);
    site.direct.ok(doc! { "drop": "anns" }).await;

    short_lived_document(&site).await;
    site.operate("pause NS").await;
    // The second sets the first aside.
    for (id, email) in [(200, ANN), (200, ANN), (201, "bob@example.com")] {
        site.app.insert(doc! { "_id": id, "ts": expired(), "email": email }).await.succeeded();
    }
    site.app.insert(doc! { "_id": 300, "email": ANN }).await.succeeded();
    let day = directory.path().join(holders(&in_directory(directory.path()), "snapshot_end")[0]);
    fs::write(day.with_file_name("of-a-dead-proxy.jsonl.gz#1"), ANN).unwrap();

    assert_fails(erase(&site, r#"{"email": {"$near": 1}}"#, &["--yes"]).await, "refuses the filter");
    assert_fails(erase(&site, "{email: 1}", &["--yes"]).await, "double quotes");
    assert_fails(erase(&site, BY_ADDRESS, &[]).await, "5 archived documents, 11 lines of change files and 2 expired");
    assert_eq!(site.archived().await, 37);
    let (before, mut events) = (in_directory(directory.path()), site.events().watch().await.unwrap());
    let said = succeeded(erase(&site, BY_ADDRESS, &["--yes"]).await);

    assert!(said.contains("Erased 5 archived") && said.contains("also matches 1 live document"), "{said}");
    let after = in_directory(directory.path());
    assert_erased(&site, &after, &others).await;
    let kept = before.iter().filter(|(key, bytes)| !key.starts_with("changes/") && after.get(*key) == Some(bytes));
    assert_eq!(kept.count(), 4, "just the archive without a match stays as it was");
    let on_disk = doc! { "$or": [{ "email": ANN }, { "document.email": ANN }], "_id": { "$ne": 300 } };
    assert_eq!(site.holders(on_disk).await, [""; 0]);
    assert!(site.is_stored(201).await && site.is_stored(300).await);
    site.app.insert(doc! { "_id": 301 }).await.succeeded();
    let mut event = events.try_next().await.unwrap().unwrap();
    // The pause has held back the delete event of the document that had expired.
    if event.operation_type == OperationType::Delete && event.document_key == Some(doc! { "_id": 200 }) {
        event = events.try_next().await.unwrap().unwrap();
    }
    assert_eq!(event.document_key, Some(doc! { "_id": 301 }));
}

#[tokio::test]
#[ignore = "waits for the lease of each erasure that it kills"]
async fn erasure_in_s3_can_be_killed_at_any_write() {
    let bucket = Bucket::new().await;
    let reach = |config| bucket.reach(config).set("lease", SHORT_LEASE);
    let site = Site::new(Server::ReplicaSet, HOURLY, &bucket.url, EVERYTHING, reach).await;
    let others = three_archives(&site).await;
    // Its lines are in two files, and only those of the first match.
    site.app.insert(doc! { "_id": 101, "email": ANN }).await.succeeded();
    assert_fails(erase(&site, BY_ADDRESS, &[]).await, "pass --yes");
    site.events().delete_many(doc! { "_id": 101 }).await.unwrap();
    short_lived_document(&site).await;

    let deletion = ("POST", "?delete");
    let writes = [
        ("PUT", ".bson.gz"),
        ("PUT", ".parquet"),
        ("PUT", "manifest.json"),
        deletion,
        ("PUT", "erasure.json"),
        deletion,
        deletion,
    ];
    for request in writes {
        bucket.set(Fault::Hold(request));
        let (mut command, dir) =
            site.config.command(&["archive", "erase", &site.namespace(), "--filter", BY_ADDRESS, "--yes"]);
        let erasure = Process::spawn(&mut command, dir);
        bucket.until_hit(1).await;
        erasure.signal(Signal::KILL);
        bucket.set(None);
        site.operate("archive verify NS").await;
    }
    let said = succeeded(erase(&site, BY_ADDRESS, &["--yes"]).await);

    assert!(said.contains("versioning"), "{said}");
    let objects = in_bucket(&bucket).await;
    assert_erased(&site, &objects, &others).await;
    assert_eq!(holders(&objects, r#""id":"101""#), [""; 0]);
    assert_eq!(objects.keys().filter(|key| key.ends_with(".bson.gz") || key.ends_with("erasure.json")).count(), 2);
}

#[tokio::test]
#[ignore = "slow"]
async fn erasure_waits_for_an_archive_that_is_being_written() {
    let (site, bucket) = Site::in_bucket().await;
    bucket.set(Fault::Hold(("PUT", "manifest.json")));
    let written = site.write([doc! { "_id": 0, "email": "bob" }, doc! { "_id": 1, "email": ANN }]).await;
    bucket.until_hit(1).await;
    let release = async {
        let held = doc! { "_id": format!("prune {}", site.namespace()), "owner": { "$ne": null } };
        let duties = site.records("archive_duties");
        eventually("the erasure has begun", async || duties.count_documents(held.clone()).await.unwrap() == 1).await;
        bucket.set(None);
    };
    succeeded(tokio::join!(erase(&site, BY_ADDRESS, &["--yes"]), release).0);

    site.until_dropped(0).await;
    assert_eq!(holders(&in_bucket(&bucket).await, ANN), [""; 0]);
    site.assert_archived(&written[..1]).await;
}

/// The survivors of such a period have been copied, so a copy could outlive the erasure of its original.
#[tokio::test]
#[ignore = "slow"]
async fn erasure_does_not_end_while_a_match_is_in_a_retiring_period() {
    let directory = tempfile::tempdir().unwrap();
    let site = Site::new(Server::ReplicaSet, HOURLY, &url_of(directory.path()), "", |config| config).await;
    site.app.insert(doc! { "_id": 0 }).await.succeeded();
    site.operate("pause NS").await;
    site.app.insert(doc! { "_id": 1, "ts": expired(), "email": ANN }).await.succeeded();
    site.roll().await;
    site.settled().await;
    eventually("the proxy has marked the store", async || directory.path().join("owner.json").exists()).await;
    site.proxy.process().signal(Signal::TERM);
    eventually("the proxy has ended", async || site.proxy.process().has_exited()).await;

    site.edit_layout(doc! { "periods.$[].held": true }).await;
    assert_fails(erase(&site, BY_ADDRESS, &["--yes"]).await, "their period is being retired");
    site.edit_layout(doc! { "periods.$[].held": false }).await;
    succeeded(erase(&site, BY_ADDRESS, &["--yes"]).await);
    assert!(!site.is_stored(1).await);
}

#[tokio::test]
#[ignore = "slow"]
async fn damaged_archive_is_named_and_the_others_are_erased_from() {
    let directory = tempfile::tempdir().unwrap();
    let site = Site::new(Server::ReplicaSet, HOURLY, &url_of(directory.path()), EVERYTHING, |config| config).await;
    three_archives(&site).await;
    let damaged = files(directory.path(), ".bson.gz").remove(1);
    fs::write(&damaged, "rot").unwrap();

    assert_fails(erase(&site, BY_ADDRESS, &["--yes"]).await, "events.bson.gz is damaged");

    assert_eq!(fs::read(&damaged).unwrap(), b"rot");
    fs::remove_dir_all(damaged.ancestors().nth(3).unwrap()).unwrap();
    assert_eq!(holders(&in_directory(directory.path()), ANN), [""; 0]);
    // Its Parquet copy is left, and could hold matches.
    assert_fails(erase(&site, BY_ADDRESS, &["--yes"]).await, "is the Parquet copy of an archive that cannot be read");
}

#[tokio::test]
#[ignore = "slow"]
async fn filter_has_the_collation_and_takes_the_largest_documents_on_every_kind_of_server() {
    for server in [Server::Standalone, Server::Sharded, Server::DocumentDb(Version::V8_0)] {
        let directory = tempfile::tempdir().unwrap();
        let site = Site::new(server, HOURLY, &url_of(directory.path()), ", parquet = true", |config| config).await;
        site.app.ok(doc! { "create": EVENTS, "collation": { "locale": "en", "strength": 2 } }).await;
        let ts = site.next_hour();
        let documents = [
            doc! { "_id": 0, "ts": ts, "email": "bob" },
            doc! { "_id": 1, "ts": ts, "email": ANN.to_uppercase(), "noise": noise(16_700_000) },
        ];
        site.archive(&documents).await;

        succeeded(site.restore("anns", &["--filter", BY_ADDRESS]).await);
        site.assert_holds("anns", &documents[1..]).await;
        succeeded(erase(&site, BY_ADDRESS, &["--yes"]).await);
        site.assert_archived(&documents[..1]).await;
    }
}
