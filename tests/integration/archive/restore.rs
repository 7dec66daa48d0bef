//! `mongoroll archive list`, `verify` and `restore`.

use std::collections::BTreeSet;
use std::fs;

use bson::{Document, doc};

use super::site::{Site, assert_fails, begun, files, succeeded, url_of, written};
use crate::fixture::{Commands, EVENTS, Reply, Server, expired, expiring_after, from_now};
use crate::support::{Spec, eventually};

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn restore_refuses_damage_and_resumes_where_it_stopped() {
    let (site, directory) = Site::in_directory(", max_mb_per_s = 1").await;
    let documents = site.write((0..6000).map(|id| doc! { "_id": id, "pad": "x".repeat(300) })).await;
    site.until_dropped(0).await;
    let listed = site.config.run_ok(&["archive", "list", &site.namespace()]).await;
    assert!(listed.contains(&site.namespace()) && listed.contains(" 6000 "), "{listed}");
    assert!(site.config.run_ok(&["archive", "verify", &site.namespace()]).await.contains("Archives verified: 1."));

    // Two megabytes at the capped rate.
    let manifest = &site.manifests().await[0];
    assert!(written(manifest).duration_since(begun(manifest)).as_millis() > 1700, "{manifest}");

    for (ending, damage, cause) in [
        ("manifest.json", (|bytes| replace(bytes, "\"format\": 1", "\"format\": 2")) as fn(&mut Vec<u8>), "upgrade"),
        ("manifest.json", |bytes| replace(bytes, "6000", "6001"), "count of documents differs"),
        (".metadata.json.gz", |bytes| bytes[20] ^= 1, "checksum differs"),
        // The time in gzip's header, which only the checksum covers.
        (".bson.gz", |bytes| bytes[4] ^= 1, "checksum differs"),
        (".bson.gz", |bytes| bytes.truncate(bytes.len() - 9), "is damaged"),
    ] {
        let file = &files(directory.path(), ending)[0];
        let sound = fs::read(file).unwrap();
        let mut damaged = sound.clone();
        damage(&mut damaged);
        fs::write(file, damaged).unwrap();
        assert_fails(site.config.run(&["archive", "verify", &site.namespace()]).await, cause);
        assert_fails(site.restore("back", &[]).await, cause);
        site.assert_holds("back", &[]).await;
        fs::write(file, sound).unwrap();
    }

    site.direct.ok(doc! { "collMod": "back", "validator": { "_id": { "$ne": 5500 } } }).await;
    assert_fails(site.restore("back", &[]).await, "cannot insert");
    assert_fails(site.restore("back", &["--to", "2999-01-01"]).await, "part of another restore");
    site.direct.ok(doc! { "collMod": "back", "validator": {} }).await;
    // What was finished is not read again.
    site.direct.collection::<Document>("back").delete_one(doc! { "_id": 0 }).await.unwrap();
    assert!(!succeeded(site.restore("back", &[]).await).contains("share an _id"));
    site.assert_holds("back", &documents[1..]).await;
    assert!(!site.direct.collections().await.iter().any(|name| name.starts_with("back_")));

    assert_fails(site.restore("back", &[]).await, "exists; restore into a new collection");
    assert_fails(site.restore(EVENTS, &[]).await, "would expire the documents again");
    assert_fails(site.restore("none", &["--to", "2001-01-01"]).await, "has no archive");
}

fn replace(bytes: &mut Vec<u8>, old: &str, new: &str) {
    let text = String::from_utf8(bytes.clone()).unwrap();
    // The id and the checksums are random, and may hold the same digits.
    *bytes = text.replace(&format!(" {old},"), &format!(" {new},")).into();
}

#[tokio::test]
async fn restore_takes_a_range_and_keeps_every_holder_of_an_id() {
    let (site, _directory) = Site::in_directory("").await;
    let start = from_now(0).timestamp_millis() / 1000 * 1000;
    let time = |offset| bson::DateTime::from_millis(start + offset);
    let first: Vec<_> = (0..4).map(|id| doc! { "_id": id, "ts": time(id.into()) }).collect();
    site.events().insert_many(&first).await.unwrap();
    site.until_dropped(0).await;
    let second = site.write([doc! { "_id": 0, "again": true }]).await;
    site.until_dropped(0).await;

    let [from, to] = [1, 3].map(|offset| time(offset).try_to_rfc3339_string().unwrap());
    succeeded(site.restore("part", &["--from", &from, "--to", &to]).await);
    site.assert_holds("part", &first[1..3]).await;

    assert!(succeeded(site.restore("all", &[]).await).contains("Restored 1 older document into"));
    site.assert_holds("all", &[&second, &first[1..]].concat()).await;
    let versions = site.direct.rows(doc! { "find": "all_versions" }).await;
    assert_eq!(versions.iter().map(|row| row.at("document")).collect::<Vec<_>>(), [Some(&first[0].clone().into())]);
}

#[tokio::test]
async fn swept_documents_and_expired_holders_of_a_key_are_archived_too() {
    let directory = tempfile::tempdir().unwrap();
    // Placed by time, what has expired goes to the base, which is swept.
    let rule = [&expiring_after("5s")[..], &[("placement", "time")]].concat();
    let site = Site::new(Server::ReplicaSet, &rule, &url_of(directory.path()), "", |config| config).await;
    let holders = [1, 2, 3].map(|n| doc! { "_id": 0, "n": n, "ts": expired() });
    let swept = doc! { "_id": 1, "ts": expired() };
    for document in holders.iter().chain([&swept]) {
        site.events().insert_one(document).await.unwrap();
    }
    eventually("all four are archived", async || site.archived().await == 4).await;
    assert!(succeeded(site.restore("back", &[]).await).contains("Restored 2 older documents into"));
    let mut found = site.direct.rows(doc! { "find": "back" }).await;
    let versions = site.direct.rows(doc! { "find": "back_versions" }).await;
    found.extend(versions.iter().map(|row| row.get_document("document").unwrap().clone()));
    found.sort_by_key(|document| document.number("n"));
    assert_eq!(found, [&[swept][..], &holders].concat());
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn holder_that_takes_an_id_while_the_last_one_is_swept_is_archived_too() {
    for spec in [Spec::STANDALONE, Spec::replica_set(1)] {
        let directory = tempfile::tempdir().unwrap();
        let rule = [&expiring_after("5s")[..], &[("placement", "time")]].concat();
        let site = Site::new(Server::Private(spec), &rule, &url_of(directory.path()), "", |config| config).await;
        let (admin, aside) = (site.direct.client().database("admin"), format!("{}_paside", site.namespace()));
        let slow = doc! {
            "failCommands": ["insert"],
            "namespace": aside,
            "appName": "mongoroll",
            "blockConnection": true,
            "blockTimeMS": 1500,
        };
        admin.ok(doc! { "configureFailPoint": "failCommand", "mode": { "times": 1 }, "data": slow }).await;
        site.events().insert_one(doc! { "_id": 0, "n": 1, "ts": expired() }).await.unwrap();
        admin.ok(doc! { "waitForFailPoint": "failCommand", "timesEntered": 1, "maxTimeMS": 30_000 }).await;

        site.events().insert_one(doc! { "_id": 0, "n": 2, "ts": expired() }).await.unwrap();

        // Without a transaction, the sweep's copy of the first stays too.
        let copies = if spec.members == 0 { 3 } else { 2 };
        eventually("all are archived", async || site.archived().await == copies).await;
        succeeded(site.restore("back", &[]).await);
        let mut rows = site.direct.rows(doc! { "find": "back" }).await;
        rows.extend(site.direct.rows(doc! { "find": "back_versions" }).await);
        let found: BTreeSet<_> = rows.iter().filter_map(|row| row.number("n").or(row.number("document.n"))).collect();
        assert_eq!(found, [1, 2].into());
    }
}
