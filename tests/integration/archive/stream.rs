//! The stream of changes, read with the DuckDB query that the manual shows.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Command;

use bson::{Document, doc};
use flate2::read::GzDecoder;
use serde_json::Value;

use super::site::{Site, files, url_of};
use crate::fixture::{Commands, EVENTS, HOUR, HOURLY, Reply, Scene, Server, expired, expiring_after, from_now};
use crate::support::gateway::{Gateway, Version};
use crate::support::store::{Bucket, Fault};
use crate::support::{Spec, eventually, find_tool};

const STREAMING: &str = ", stream = true, stream_interval = '1s'";

/// Each live document's `_id` and `n`, by the manual's query; none while the files cannot be read.
fn rebuild(duckdb: &Path, changes: &Path) -> Option<BTreeSet<(i64, i64)>> {
    let manual = include_str!("../../../docs/archive.md");
    let query = manual[manual.find("WITH lines AS").unwrap()..].split(";\n```").next().unwrap();
    let query = query.replace("s3://bucket/prefix/changes/app/events", changes.to_str().unwrap());
    let script = format!("SET autoinstall_known_extensions = false; SELECT document FROM ({query})");
    let mut duckdb = Command::new(duckdb);
    let output = duckdb.args(["-init", "/dev/null", "-list", "-noheader", "-c", &script]).output().unwrap();
    eprint!("{}", String::from_utf8_lossy(&output.stderr));
    let rows = output.stdout.lines().map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let rows: Vec<_> = rows.map(|row| (row["_id"].as_i64().unwrap(), row["n"].as_i64().unwrap())).collect();
    let state = BTreeSet::from_iter(rows.iter().copied());
    assert_eq!(state.len(), rows.len(), "the query gives a document twice");
    output.status.success().then_some(state)
}

fn lines(directory: &Path) -> Vec<Value> {
    let opened = files(directory, ".jsonl.gz").into_iter().filter_map(|file| File::open(file).ok());
    let lines = opened.flat_map(|file| BufReader::new(GzDecoder::new(file)).lines());
    lines.map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
}

/// Waits until the files in `root`, which `fetch` may bring up to date, give what the application sees.
async fn until_rebuilt(site: &Site, root: &Path, fetch: impl AsyncFn()) {
    let duckdb = find_tool("duckdb", None);
    let pair = |row: &Document| (row.number("_id").unwrap(), row.number("n").unwrap());
    let state = site.app.find(doc! {}).await.iter().map(pair).collect();
    let changes = root.join("changes").join(site.name()).join(EVENTS);
    eventually(&format!("the files give {state:?}"), async || {
        tokio::time::sleep(std::time::Duration::from_millis(300)).await;
        fetch().await;
        rebuild(&duckdb, &changes).as_ref() == Some(&state)
    })
    .await;
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn changes_have_no_gap_across_rolls_restarts_and_elections_and_a_lost_position_is_repaired() {
    let (bucket, mirror) = (Bucket::new().await, tempfile::tempdir().unwrap());
    let server = Server::Private(Spec::replica_set(1));
    let mut site = Site::new(server, HOURLY, &bucket.url, STREAMING, |config| bucket.reach(config)).await;
    let fetch = async || {
        for key in bucket.keys().await.iter().filter(|key| !mirror.path().join(key).exists()) {
            let path = mirror.path().join(key);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, bucket.get(key).await).unwrap();
        }
    };
    site.fill(3).await;
    until_rebuilt(&site, mirror.path(), fetch).await;
    site.until_logged("stored a snapshot").await;

    // The proxy dies with a file stored and its position not.
    bucket.set(Fault::Hold(("GET", ".jsonl.gz")));
    site.spread([doc! { "_id": 3, "n": 0 }]).await;
    bucket.until_hit(1).await;
    // Before this update is read, its document moves, and the move itself is no change.
    site.app.update_one(doc! { "_id": 0 }, doc! { "$inc": { "n": 1 } }).await.succeeded();
    site.app.update_one(doc! { "_id": 0 }, doc! { "$set": { "ts": site.next_hour() } }).await.succeeded();
    site.app.update_one(doc! { "_id": 1 }, doc! { "n": 7, "ts": from_now(0) }).await.succeeded();
    site.events().delete_one(doc! { "_id": 2 }).await.unwrap();
    site.events().insert_many([doc! { "_id": 4, "n": 0 }, doc! { "_id": 5, "n": 0, "ts": expired() }]).await.unwrap();
    site.scene.replace_proxy(site.config.clone()).await;
    let admin = site.direct.client().database("admin");
    admin.ok(doc! { "replSetStepDown": 1, "force": true }).await;
    eventually("the server leads again", async || admin.run_command(doc! { "replSetStepUp": 1 }).await.is_ok()).await;
    site.events().insert_one(doc! { "_id": 6, "n": 0 }).await.unwrap();
    until_rebuilt(&site, mirror.path(), fetch).await;

    let mut changes = lines(mirror.path());
    changes.retain(|line| line["token"] != "");
    changes.sort_by_key(|line| line["token"].to_string());
    let stored = changes.len();
    changes.dedup_by_key(|line| line["token"].clone());
    assert!(changes.len() < stored, "no change was stored twice");
    let told = |line: &Value| format!("{} {} {}", line["op"], line["id"], line["document"]["n"]).replace('"', "");
    let told: Vec<_> = changes.iter().map(told).skip_while(|change| change != "insert 3 0").collect();
    let all = "insert 3 0,update 0 1,update 0 1,replace 1 7,delete 2 null,insert 4 0,insert 5 0,insert 6 0";
    assert_eq!(told.join(","), all);
    assert_eq!(site.metric("stream_gaps_total").await, Some(0.0));

    // While no turn gets through, the application goes on and the server forgets the position.
    bucket.set(Fault::Refuse(("PUT", ".jsonl.gz")));
    site.events().delete_one(doc! { "_id": 3 }).await.unwrap();
    site.app.update_one(doc! { "_id": 4 }, doc! { "$inc": { "n": 1 } }).await.succeeded();
    site.until_metric("stream_lag_seconds", |lag| lag > 1.5).await;
    let watched = format!("{}.$cmd.aggregate", site.name());
    let lost = doc! { "failCommands": ["aggregate"], "errorCode": 286, "namespace": watched };
    admin.ok(doc! { "configureFailPoint": "failCommand", "mode": { "times": 1 }, "data": lost }).await;
    site.until_metric("stream_gaps_total", |gaps| gaps == 1.0).await;
    bucket.set(None);
    until_rebuilt(&site, mirror.path(), fetch).await;
    assert!(!lines(mirror.path()).iter().any(|line| line["op"] == "delete" && line["id"] == "3"));
}

#[tokio::test]
#[ignore = "slow; tests/full runs it"]
async fn current_state_outlives_the_retention_of_the_files() {
    let directory = tempfile::tempdir().unwrap();
    let keys = format!("{STREAMING}, retention = '1s'");
    let site = Site::new(Server::ReplicaSet, HOURLY, &url_of(directory.path()), &keys, |config| config).await;
    site.fill(2).await;
    until_rebuilt(&site, directory.path(), async || {}).await;
    site.until_logged("stored a snapshot").await;

    // Another proxy, which stays alive, takes the next snapshot and gets nowhere.
    let (leases, stuck) = (site.records("leases"), bson::oid::ObjectId::new());
    let mut lease = leases.find_one(doc! {}).await.unwrap().unwrap();
    lease.extend(doc! { "_id": stuck, "millis": HOUR, "epoch": i64::MAX, "behind": [] });
    leases.insert_one(lease).await.unwrap();
    let (duty, taken) = (format!("snapshot {}", site.namespace()), doc! { "owner": stuck, "ticket": stuck });
    site.records("archive_duties").update_one(doc! { "_id": duty }, doc! { "$set": taken }).await.unwrap();
    let outlived = from_now(1500);
    let has_pruned = async || {
        let later = doc! { "state": { "$gt": outlived.timestamp_millis() } };
        site.records("archive_duties").find_one(later).await.unwrap().is_some()
    };
    eventually("a pruning has met files past their retention", has_pruned).await;
    until_rebuilt(&site, directory.path(), async || {}).await;

    let first = files(directory.path(), ".jsonl.gz");
    leases.delete_one(doc! { "_id": stuck }).await.unwrap();
    eventually("the first files are removed", async || first.iter().all(|file| !file.exists())).await;
    until_rebuilt(&site, directory.path(), async || {}).await;
}

#[tokio::test]
#[ignore = "slow; tests/full runs it"]
async fn dropped_collection_or_database_starts_a_new_generation() {
    let directory = tempfile::tempdir().unwrap();
    let rule = [HOURLY, &[("name", "hour-%Y%m%d%H")]].concat();
    let site = Site::new(Server::ReplicaSet, &rule, &url_of(directory.path()), STREAMING, |config| config).await;
    site.fill(2).await;
    for (id, command) in [(2, doc! { "drop": EVENTS }), (3, doc! { "dropDatabase": 1 })] {
        until_rebuilt(&site, directory.path(), async || {}).await;
        site.app.ok(command).await;
        site.spread([doc! { "_id": id, "n": 0 }]).await;
    }
    until_rebuilt(&site, directory.path(), async || {}).await;
    let has_insert = async || lines(directory.path()).iter().any(|line| line["op"] == "insert" && line["id"] == "3");
    eventually("the stream has gone on", has_insert).await;
    assert_eq!(site.metric("stream_gaps_total").await, Some(0.0));
}

#[tokio::test]
async fn standalone_server_is_told_what_streaming_needs() {
    let directory = tempfile::tempdir().unwrap();
    let site = Site::new(Server::Standalone, HOURLY, &url_of(directory.path()), STREAMING, |config| config).await;
    site.fill(1).await;
    site.until_logged("make it a replica set").await;
}

#[tokio::test]
#[ignore = "slow; tests/full runs it"]
async fn archive_and_stream_need_nothing_that_documentdb_lacks() {
    let (mut scene, directory) = (Scene::without_rules(Server::ReplicaSet).await, tempfile::tempdir().unwrap());
    let gateway = Gateway::start(&scene.upstream, Version::V5_0);
    let switch = doc! { "modifyChangeStreams": 1, "database": scene.name(), "collection": "", "enable": true };
    gateway.client().await.database("admin").run_command(switch).await.unwrap();
    let url = url_of(directory.path());
    let archive = format!("{{ url = '{url}'{STREAMING} }}");
    let config = scene.config_with(&[&expiring_after("1s")[..], &[("archive", &archive)]].concat());
    scene.restart_proxy(config.set("upstream", gateway.uri())).await;
    let site = Site { scene, url };

    site.app.insert(doc! { "_id": 0, "n": 0 }).await.succeeded();
    until_rebuilt(&site, directory.path(), async || {}).await;
    let expiring = doc! { "_id": 1, "ts": from_now(0) };
    site.app.insert(expiring.clone()).await.succeeded();
    site.app.update_one(doc! { "_id": 0 }, doc! { "$inc": { "n": 1 } }).await.succeeded();
    site.until_dropped(1).await;
    site.assert_archived(&[expiring]).await;
    let has_update = async || lines(directory.path()).iter().any(|line| line["document"]["n"] == 1);
    eventually("the update is stored", has_update).await;
    assert_eq!(site.metric("failures_total").await, Some(0.0), "{:?}", gateway.refusals());
}
