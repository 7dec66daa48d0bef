//! A scene whose rule has an archive, and what the tests of archives ask of it.

use std::fs;
use std::io::Read;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use bson::{Document, RawDocumentBuf, doc};
use flate2::read::MultiGzDecoder;
use futures_util::TryStreamExt;
use jiff::Timestamp;
use mongodb::{Collection, Database};
use serde_json::Value;
use tempfile::TempDir;

use crate::fixture::{Commands, EVENTS, Reply, SHORT_LEASE, Scene, Server, expiring_after, from_now};
use crate::support::store::Bucket;
use crate::support::{Config, eventually, find_tool};

pub struct Site {
    pub scene: Scene,
    pub url: String,
}

impl Deref for Site {
    type Target = Scene;

    fn deref(&self) -> &Scene {
        &self.scene
    }
}

pub fn url_of(directory: &Path) -> String {
    format!("file://{}", directory.display())
}

impl Site {
    /// `keys` are those of the `archive` table beside `url`, each after a comma.
    pub async fn new(
        server: Server,
        rule: &[(&str, &str)],
        url: &str,
        keys: &str,
        reach: impl FnOnce(Config) -> Config,
    ) -> Self {
        let archive = format!("{{ url = '{url}'{keys} }}");
        let rule = [rule, &[("archive", &archive)]].concat();
        let configure = |config: Config, db: &str| reach(config.rule(&format!("{db}.{EVENTS}"), &rule));
        Self { scene: Scene::configured(server, configure).await, url: url.into() }
    }

    /// Its documents expire after a second.
    pub async fn in_bucket() -> (Self, Bucket) {
        let bucket = Bucket::new().await;
        // The pause after a failure grows to a lease.
        let reach = |config| bucket.reach(config).set("lease", SHORT_LEASE);
        (Self::new(Server::ReplicaSet, &expiring_after("1s"), &bucket.url, "", reach).await, bucket)
    }

    /// Its documents expire after a second.
    pub async fn in_directory(keys: &str) -> (Self, TempDir) {
        let directory = tempfile::tempdir().unwrap();
        let url = url_of(directory.path());
        (Self::new(Server::ReplicaSet, &expiring_after("1s"), &url, keys, |config| config).await, directory)
    }

    /// Inserts documents with one time, which is now, and gives them as they were sent.
    pub async fn write(&self, documents: impl IntoIterator<Item = Document>) -> Vec<Document> {
        let (mut documents, now): (Vec<_>, _) = (documents.into_iter().collect(), from_now(0));
        documents.iter_mut().for_each(|document| drop(document.insert("ts", now)));
        self.events().insert_many(&documents).await.unwrap();
        documents
    }

    pub async fn write_ids(&self, ids: std::ops::Range<i32>) -> Vec<Document> {
        self.write(ids.map(|id| doc! { "_id": id })).await
    }

    /// Has the proxy archive `documents` as a period of their own. The first must call for a roll, and no other.
    pub async fn archive(&self, documents: &[Document]) {
        self.store_apart(documents).await;
        let period = self.home(documents[0].get("_id").unwrap()).await;
        self.roll().await;
        self.operate(&format!("period drop NS {period} --yes")).await;
        eventually("the period is dropped", async || !self.periods().await.contains(&period)).await;
    }

    pub async fn is_stored(&self, id: i32) -> bool {
        !self.holders(doc! { "_id": id }).await.is_empty()
    }

    pub async fn until_dropped(&self, id: i32) {
        eventually(&format!("{id} has left the database"), async || !self.is_stored(id).await).await;
    }

    pub fn catalog(&self) -> Database {
        self.direct.client().database(&format!("catalog_of_{}", self.name()))
    }

    pub fn records(&self, name: &str) -> Collection<Document> {
        self.catalog().collection(name)
    }

    /// A metric's value for this collection; none before it is first set.
    pub async fn metric(&self, name: &str) -> Option<f64> {
        let (metrics, namespace) = (self.proxy.metrics().await, self.namespace());
        metrics.series(&format!("mongoroll_archive_{name}"), &[("namespace", &namespace)]).next()
    }

    pub async fn until_metric(&self, name: &str, wanted: impl Fn(f64) -> bool) {
        eventually(&format!("{name} is as expected"), async || self.metric(name).await.is_some_and(&wanted)).await;
    }

    pub async fn until_logged(&self, text: &str) {
        eventually(&format!("the log has {text:?}"), async || self.proxy.process().stderr().contains(text)).await;
    }

    pub async fn manifests(&self) -> Vec<Value> {
        serde_json::from_str(&self.config.run_ok(&["archive", "list", "--json", "--url", &self.url]).await).unwrap()
    }

    /// How many documents the manifests list.
    pub async fn archived(&self) -> u64 {
        self.manifests().await.iter().map(documents_of).sum()
    }

    /// Runs `archive restore` into a collection of the scene's database.
    pub async fn restore(&self, into: &str, more: &[&str]) -> Output {
        let (from, into) = (self.namespace(), format!("{}.{into}", self.name()));
        self.config.run(&[&["archive", "restore", &from, "--into", &into], more].concat()).await
    }

    /// Asserts that the archives hold exactly these documents, byte for byte.
    pub async fn assert_archived(&self, expected: &[Document]) {
        let into = format!("restored_{}", bson::oid::ObjectId::new());
        succeeded(self.restore(&into, &[]).await);
        self.assert_holds(&into, expected).await;
        self.direct.ok(doc! { "drop": into }).await.succeeded();
        assert_eq!(self.archived().await, expected.len() as u64, "some documents are archived twice");
    }

    /// `expected` is in the order of `_id`.
    pub async fn assert_holds(&self, collection: &str, expected: &[Document]) {
        let found = self.direct.collection::<RawDocumentBuf>(collection);
        let found: Vec<_> = found.find(doc! {}).sort(doc! { "_id": 1 }).await.unwrap().try_collect().await.unwrap();
        assert_eq!(found.len(), expected.len());
        for (found, expected) in found.iter().zip(expected) {
            assert!(found.as_bytes() == expected.to_vec().unwrap(), "{:?} differs", expected.get("_id"));
        }
    }
}

fn documents_of(manifest: &Value) -> u64 {
    manifest["volumes"].as_array().unwrap().iter().map(|volume| volume["documents"].as_u64().unwrap()).sum()
}

/// An archive's id starts with the time at which it was begun.
pub fn begun(manifest: &Value) -> Timestamp {
    let stamp = manifest["id"].as_str().unwrap().split('Z').next().unwrap();
    Timestamp::strptime("%Y%m%dT%H%M%S%3f %z", format!("{stamp} +0000")).unwrap()
}

pub fn written(manifest: &Value) -> Timestamp {
    manifest["written"].as_str().unwrap().parse().unwrap()
}

/// What a program that must have succeeded printed.
#[track_caller]
pub fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn assert_fails(output: Output, cause: &str) {
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(!output.status.success() && said.contains(cause), "expected a failure with {cause:?}: {said}");
}

/// The files under a directory whose names end so, in order.
pub fn files(directory: &Path, ending: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut found: Vec<_> =
        entries.flat_map(|path| if path.is_dir() { files(&path, ending) } else { vec![path] }).collect();
    found.retain(|path| path.to_string_lossy().ends_with(ending));
    found.sort();
    found
}

/// The rows of a query.
#[track_caller]
pub fn duckdb(query: &str) -> Value {
    let script = format!("SET autoinstall_known_extensions = false; {query}");
    let mut duckdb = Command::new(find_tool("duckdb", None));
    let printed = succeeded(duckdb.args(["-init", "/dev/null", "-json", "-c", &script]).output().unwrap());
    serde_json::from_str(&printed).unwrap()
}

/// Whether an object of a store has `text` in it, once it is decompressed.
pub fn holds(key: &str, stored: &[u8], text: &str) -> bool {
    let mut plain = Vec::new();
    if key.ends_with(".gz") {
        MultiGzDecoder::new(stored).read_to_end(&mut plain).unwrap();
    }
    [stored, &plain].iter().any(|bytes| String::from_utf8_lossy(bytes).contains(text))
}

/// A value that does not compress.
pub fn noise(length: usize) -> bson::Binary {
    let mut bytes = vec![0; length];
    rand::fill(&mut bytes[..]);
    bson::Binary { subtype: bson::spec::BinarySubtype::Generic, bytes }
}
