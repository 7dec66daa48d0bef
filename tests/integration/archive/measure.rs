//! The speed and the memory of writing an archive, and the speed of querying its Parquet copy.
//! `tests/outside/archive/run` runs these on a release build.

use std::fs;
use std::process::Command;
use std::time::Instant;

use bson::{Binary, DateTime, RawDocumentBuf, doc, oid::ObjectId, rawdoc, spec::BinarySubtype};

use super::site::{Site, begun, duckdb, files, noise, succeeded, url_of, written};
use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, expired, setting};
use crate::support::store::{Bucket, Fault};
use crate::support::{Config, Spec, eventually_within, find_tool};

const HOUR: std::time::Duration = std::time::Duration::from_secs(3600);

const PARQUET: &str = ", parquet = true";

/// That of the largest period, as BSON.
fn megabytes() -> usize {
    setting("ARCHIVE_MB", 5000) as usize
}

/// A line of a web server's log, of about 350 bytes.
fn event(time: DateTime) -> RawDocumentBuf {
    let pick = |choices: &[&'static str]| choices[rand::random_range(0..choices.len())];
    let version = rand::random_range(90..140);
    rawdoc! {
        "_id": ObjectId::new(),
        "ts": time,
        "level": pick(&["info", "info", "info", "warn", "error"]),
        "service": pick(&["checkout", "search", "accounts", "gateway", "billing"]),
        "trace": format!("{:032x}", rand::random::<u128>()),
        "user": rand::random_range(0..1_000_000),
        "request": {
            "method": pick(&["GET", "GET", "POST", "PUT"]),
            "path": format!("/api/v2/{}/{}", pick(&["orders", "items", "carts"]), rand::random::<u32>()),
            "address": std::net::Ipv4Addr::from(rand::random::<u32>()).to_string(),
            "agent": format!("Mozilla/5.0 (X11; Linux x86_64) Gecko/20100101 Firefox/{version}.0"),
        },
        "status": 200,
        "millis": rand::random::<f64>() * 250.0,
        "message": pick(&["request completed", "cache miss, fetched from origin", "retried after a timeout"]),
    }
}

fn count_for(megabytes: usize, make: impl Fn(DateTime) -> RawDocumentBuf) -> usize {
    (megabytes * 1_000_000).div_ceil(make(expired()).as_bytes().len())
}

/// An adopted collection whose documents have all expired, and which waits for a store that is not there yet.
/// `keys` are as for [`Site::new`].
async fn waiting(
    url: &str,
    keys: &str,
    reach: impl FnOnce(Config) -> Config,
    count: usize,
    make: impl Fn(DateTime) -> RawDocumentBuf,
) -> Site {
    let mut scene = Scene::without_rules(Server::Private(Spec { cache_gb: 4.0, ..Spec::STANDALONE })).await;
    let size = make(expired()).as_bytes().len();
    let per_batch = (4_000_000 / size).max(1);
    for first in (0..count).step_by(per_batch) {
        let time = |n| expired().saturating_add_millis(n as i64);
        let documents: Vec<_> = (first..count.min(first + per_batch)).map(|n| make(time(n))).collect();
        scene.direct.collection::<RawDocumentBuf>(EVENTS).insert_many(documents).await.unwrap();
    }
    let archive = format!("{{ url = '{url}', max_mb_per_s = 100000{keys} }}");
    let config = reach(scene.config_with(&[HOURLY, &[("archive", &archive)]].concat()).set("lease", "10s"));
    config.run_ok(&["apply", "--yes"]).await;
    scene.replace_proxy(config).await;
    let site = Site { scene, url: url.into() };
    eventually_within(HOUR, "the period waits", async || site.metric("pending_periods").await == Some(1.0)).await;
    site
}

/// Gives the manifest.
async fn until_archived(site: &Site) -> serde_json::Value {
    eventually_within(HOUR, "the period is archived", async || {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        site.metric("pending_periods").await == Some(0.0)
    })
    .await;
    site.manifests().await.remove(0)
}

#[tokio::test]
#[ignore = "a measurement"]
async fn writing_is_twice_as_fast_as_mongodump() {
    let scratch = tempfile::tempdir().unwrap();
    let (store, dump) = (scratch.path().join("store"), scratch.path().join("dump"));
    let site = waiting(&url_of(&store), "", |config| config, count_for(megabytes() / 5, event), event).await;
    let mut mongodump = Command::new(find_tool("mongodump", None));
    mongodump.args(["--uri", &site.upstream.uri(), "--db", site.name(), "--collection", EVENTS, "--gzip", "--out"]);
    mongodump.arg(&dump);
    let mut run = || {
        let started = Instant::now();
        succeeded(mongodump.output().unwrap());
        started.elapsed().as_secs_f64()
    };
    // The better of two, so that it has the warm cache that the proxy will have.
    let theirs = run().min(run());

    fs::create_dir(&store).unwrap();
    let manifest = until_archived(&site).await;
    let [our_file, their_file] = [&store, &dump].map(|root| files(root, ".bson.gz")[0].metadata().unwrap());
    let took = |end: i64| (end - begun(&manifest).as_millisecond()) as f64 / 1000.0;
    let stored = DateTime::from_system_time(our_file.modified().unwrap()).timestamp_millis();
    let (ours, whole) = (took(stored), took(written(&manifest).as_millisecond()));
    println!("{} bytes of BSON, to a directory", manifest["volumes"][0]["bson_bytes"]);
    println!("mongodump --gzip: {theirs:.1} s, {} bytes", their_file.len());
    println!("mongoroll, writing: {ours:.1} s ({:.2} times as fast), {} bytes", theirs / ours, our_file.len());
    println!("mongoroll, with reading back and counting: {whole:.1} s ({:.2} times as fast)", theirs / whole);
    assert!(cfg!(debug_assertions) || theirs / ours >= 2.0);
}

/// The proxy's peak memory in megabytes, once it has archived so much.
async fn peak_memory(keys: &str, megabytes: usize, make: impl Fn(DateTime) -> RawDocumentBuf) -> f64 {
    let bucket = Bucket::new().await;
    bucket.set(Fault::Down);
    let site = waiting(&bucket.url, keys, |config| bucket.reach(config), count_for(megabytes, &make), make).await;
    let peak = || {
        let status = fs::read_to_string(format!("/proc/{}/status", site.proxy.process().id())).unwrap();
        let peak = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next()?.parse::<f64>().ok());
        peak.unwrap() * 1024.0 / 1e6
    };
    let before = peak();
    bucket.set(None);
    let (volume, peak) = (&until_archived(&site).await["volumes"][0], peak());
    println!("{} documents, {} bytes of BSON, to S3{keys}", volume["documents"], volume["bson_bytes"]);
    println!("the proxy's peak memory: {before:.0} MB before, {peak:.0} MB after");
    peak
}

fn largest(time: DateTime) -> RawDocumentBuf {
    rawdoc! { "ts": time, "noise": noise(16_000_000) }
}

#[tokio::test]
#[ignore = "a measurement"]
async fn memory_stays_under_100_mb_for_a_large_period() {
    assert!(peak_memory("", megabytes(), event).await < 100.0 || cfg!(debug_assertions));
}

#[tokio::test]
#[ignore = "a measurement"]
async fn memory_stays_under_100_mb_for_the_largest_documents() {
    assert!(peak_memory("", megabytes() / 5, largest).await < 100.0 || cfg!(debug_assertions));
}

#[tokio::test]
#[ignore = "a measurement"]
async fn parquet_takes_under_150_mb_for_a_large_period() {
    assert!(peak_memory(PARQUET, megabytes(), event).await < 150.0 || cfg!(debug_assertions));
}

#[tokio::test]
#[ignore = "a measurement"]
async fn parquet_takes_under_150_mb_for_the_largest_documents() {
    assert!(peak_memory(PARQUET, megabytes() / 5, largest).await < 150.0 || cfg!(debug_assertions));
    // A subtype without a column goes to the JSON column, a third larger.
    let untyped =
        |time| rawdoc! { "ts": time, "noise": Binary { subtype: BinarySubtype::Encrypted, ..noise(16_000_000) } };
    assert!(peak_memory(PARQUET, megabytes() / 5, untyped).await < 150.0 || cfg!(debug_assertions));
}

/// The seconds of the quickest of three runs, and its result.
async fn best_of_three<T>(run: impl AsyncFn() -> T) -> (f64, T) {
    let mut runs = Vec::new();
    for _ in 0..3 {
        let started = Instant::now();
        let result = run().await;
        runs.push((started.elapsed().as_secs_f64(), result));
    }
    runs.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).unwrap()
}

#[tokio::test]
#[ignore = "a measurement"]
async fn parquet_is_smaller_than_the_dump_and_duckdb_groups_it_20_times_as_fast() {
    let (scratch, events) = (tempfile::tempdir().unwrap(), setting("ARCHIVE_EVENTS", 5_000_000) as usize);
    let store = scratch.path().join("store");
    let site = waiting(&url_of(&store), PARQUET, |config| config, events, event).await;
    // The adopted collection is a plain one to a direct client, and waits for the store.
    let group = doc! { "_id": { "service": "$service", "level": "$level" }, "n": { "$sum": 1 }, "millis": { "$avg": "$millis" } };
    let aggregate =
        doc! { "aggregate": EVENTS, "pipeline": [{ "$group": group }, { "$sort": { "_id": 1 } }], "cursor": {} };
    let (theirs, groups) = best_of_three(async || site.direct.rows(aggregate.clone()).await).await;

    fs::create_dir(&store).unwrap();
    let manifest = until_archived(&site).await;
    let copies = format!("read_parquet('{}/parquet/*/*/*/*.parquet', union_by_name = true)", store.display());
    let query = format!("SELECT service, level, count(*) AS n, avg(millis) FROM {copies} GROUP BY ALL ORDER BY ALL");
    let (whole, rows) = best_of_three(async || duckdb(&query)).await;
    // The server is running already, so DuckDB's start does not count either.
    let ours = whole - best_of_three(async || duckdb("SELECT 1")).await.0;

    let counts: Vec<_> = rows.as_array().unwrap().iter().map(|row| row["n"].as_i64()).collect();
    assert_eq!(counts, groups.iter().map(|group| group.number("n")).collect::<Vec<_>>());
    let size = |ending| files(&store, ending).iter().map(|file| file.metadata().unwrap().len()).sum::<u64>();
    let seconds = written(&manifest).duration_since(begun(&manifest)).as_secs_f64();
    println!("{events} events, archived with a Parquet copy in {seconds:.1} s");
    println!("the dump: {} bytes; the Parquet copy: {} bytes", size(".bson.gz"), size(".parquet"));
    println!(
        "$group: {theirs:.3} s; DuckDB: {ours:.3} s ({:.1} times as fast), and {whole:.3} s with its start",
        theirs / ours
    );
    assert!(size(".parquet") < size(".bson.gz"));
    assert!(events < 5_000_000 || theirs / ours >= 20.0);
}
