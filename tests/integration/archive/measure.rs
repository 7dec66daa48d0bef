//! The speed and the memory of writing an archive. `tests/outside/archive/run` runs these on a release build.

use std::fs;
use std::process::Command;
use std::time::Instant;

use bson::{DateTime, RawDocumentBuf, oid::ObjectId, rawdoc};

use super::site::{Site, begun, files, noise, succeeded, url_of, written};
use crate::fixture::{EVENTS, HOURLY, Scene, Server, expired, setting};
use crate::support::store::{Bucket, Fault};
use crate::support::{Config, Spec, eventually_within, find_tool};

const HOUR: std::time::Duration = std::time::Duration::from_secs(3600);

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

/// An adopted collection whose documents have all expired, and which waits for a store that is not there yet.
async fn waiting(
    url: &str,
    reach: impl FnOnce(Config) -> Config,
    megabytes: usize,
    make: impl Fn(DateTime) -> RawDocumentBuf,
) -> Site {
    let mut scene = Scene::without_rules(Server::Private(Spec { cache_gb: 2.0, ..Spec::STANDALONE })).await;
    let size = make(expired()).as_bytes().len();
    let per_batch = (4_000_000 / size).max(1);
    for batch in 0..(megabytes * 1_000_000).div_ceil(size * per_batch) {
        let time = |n| expired().saturating_add_millis((batch * per_batch + n) as i64);
        let documents: Vec<_> = (0..per_batch).map(|n| make(time(n))).collect();
        scene.direct.collection::<RawDocumentBuf>(EVENTS).insert_many(documents).await.unwrap();
    }
    let archive = format!("{{ url = '{url}' }}");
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
    let site = waiting(&url_of(&store), |config| config, megabytes() / 5, event).await;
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

async fn assert_little_memory(megabytes: usize, make: impl Fn(DateTime) -> RawDocumentBuf) {
    let bucket = Bucket::new().await;
    bucket.set(Fault::Down);
    let site = waiting(&bucket.url, |config| bucket.reach(config), megabytes, make).await;
    let peak = || {
        let status = fs::read_to_string(format!("/proc/{}/status", site.proxy.process().id())).unwrap();
        let peak = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next()?.parse::<f64>().ok());
        peak.unwrap() * 1024.0 / 1e6
    };
    let before = peak();
    bucket.set(None);
    let (volume, peak) = (&until_archived(&site).await["volumes"][0], peak());
    println!("{} documents, {} bytes of BSON, to S3", volume["documents"], volume["bson_bytes"]);
    println!("the proxy's peak memory: {before:.0} MB before, {peak:.0} MB after");
    assert!(cfg!(debug_assertions) || peak < 100.0);
}

#[tokio::test]
#[ignore = "a measurement"]
async fn memory_stays_under_100_mb_for_a_large_period() {
    assert_little_memory(megabytes(), event).await;
}

#[tokio::test]
#[ignore = "a measurement"]
async fn memory_stays_under_100_mb_for_the_largest_documents() {
    assert_little_memory(megabytes() / 5, |time| rawdoc! { "ts": time, "noise": noise(16_000_000) }).await;
}
