//! Opening the catalog, periods and archive that 0.1.0 wrote. `docs/testing.md` says how the fixture was made.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use bson::{Bson, Document, doc};
use mongodb::{Client, Database};

use crate::fixture::{Commands, Reply, Server, code, from_now};
use crate::support::{Config, Proxy, eventually, output_of};

const DATABASE: &str = "released";
const CATALOG: &str = "released_catalog";

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/b7b8c79").join(name)
}

/// The fixture, loaded into a server and a directory, with a proxy of this version.
struct Loaded {
    store: PathBuf,
    config: Config,
    proxy: Proxy,
    app: Database,
    direct: Database,
}

/// A file of the fixture, with `store` as the archive's directory.
fn text(name: &str, store: &Path) -> String {
    fs::read_to_string(fixture(name)).unwrap().replace("/ARCHIVE", store.to_str().unwrap())
}

/// The collections in a file of the fixture, each with its `name`, `options`, `indexes` and `documents`.
fn collections(name: &str, store: &Path) -> Vec<Document> {
    text(name, store).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn documents(collection: &Document, list: &str) -> Vec<Document> {
    collection.list(list).iter().filter_map(Bson::as_document).cloned().collect()
}

async fn restore(client: &Client, collection: Document) {
    let (db, name) = (client.database(collection.text("db").unwrap()), collection.text("name").unwrap());
    let mut create = doc! { "create": name };
    create.extend(collection.get_document("options").unwrap().clone());
    if create.contains_key("viewOn") {
        db.ok(create).await;
        return;
    }
    create.insert("idIndex", collection.at("indexes.0"));
    // The catalog knows a period by its UUID, which only `applyOps` lets a client choose.
    let entry = doc! { "op": "c", "ns": format!("{}.$cmd", db.name()), "ui": collection.get("uuid"), "o": create };
    client.database("admin").ok(doc! { "applyOps": [entry] }).await;
    db.ok(doc! { "createIndexes": name, "indexes": collection.list("indexes") }).await;
    if !collection.list("documents").is_empty() {
        let documents = collection.list("documents");
        db.ok(doc! { "insert": name, "documents": documents, "bypassDocumentValidation": true }).await;
    }
}

impl Loaded {
    async fn new(store: PathBuf) -> Self {
        let mut copy = Command::new("cp");
        copy.arg("-R").arg(fixture("archive")).arg(&store);
        assert!(output_of(copy).await.status.success());
        fs::write(store.join("owner.json"), text("archive/owner.json", &store)).unwrap();

        let upstream = Server::ReplicaSet.get().await;
        let client = upstream.client().await;
        for collection in collections("stored.jsonl", &store) {
            restore(&client, collection).await;
        }
        let rules = text("proxy.toml", &store);
        let config = Config::new(&upstream.uri(), CATALOG).set("lease", "4s");
        let config = config.rules_in_toml(&rules[rules.find("[[collection]]").unwrap()..]);
        let proxy = Proxy::start(&config).await;
        Self { app: proxy.client().await.database(DATABASE), direct: client.database(DATABASE), store, config, proxy }
    }

    async fn find(&self, collection: &str, filter: Document) -> Vec<Document> {
        self.app.rows(doc! { "find": collection, "filter": filter, "sort": { "_id": 1 } }).await
    }

    async fn insert(&self, collection: &str, document: Document) -> Option<i64> {
        self.app.reply(doc! { "insert": collection, "documents": [document] }).await.code()
    }

    /// Every collection and view shows what it showed through 0.1.0, also where zones and key filters prune.
    async fn gives_the_same_answers(&self) {
        let key_filters = async || self.proxy.metrics().await.series("mongoroll_key_filter_bytes", &[]).next();
        eventually("the key filters are loaded", async || key_filters().await > Some(0.0)).await;
        let answers = collections("answers.jsonl", &self.store);
        let mut names = self.app.collections().await;
        names.retain(|name| name != "system.views");
        assert_eq!(names, answers.iter().map(|answer| answer.text("name").unwrap()).collect::<Vec<_>>());

        for (name, answer) in names.iter().zip(&answers) {
            let expected = documents(answer, "documents");
            assert_eq!(self.find(name, doc! {}).await, expected, "{name}");
            for (field, value) in expected.iter().flatten() {
                let matching: Vec<_> = expected.iter().filter(|row| row.get(field) == Some(value)).cloned().collect();
                assert_eq!(self.find(name, doc! { field: value }).await, matching, "{name} with {field}: {value}");
            }
            if !answer.list("indexes").is_empty() {
                assert_eq!(self.app.rows(doc! { "listIndexes": name }).await, documents(answer, "indexes"), "{name}");
            }
        }

        let explain =
            doc! { "explain": { "find": "events", "filter": { "trace": "t7" } }, "verbosity": "queryPlanner" };
        let periods = documents(&self.app.ok(explain).await, "mongoroll.periods");
        let read = periods.iter().filter(|period| period.get_bool("kept").unwrap()).map(|period| period.text("name"));
        // Key filters rule out the others. The second is always read, since its times were changed in place.
        assert_eq!(read.flatten().collect::<Vec<_>>(), ["events_p20200101", "events_p20210101", "events_p20250101"]);
    }

    /// What 0.1.0 had retired is archived if it must be, and dropped.
    async fn finishes_what_was_left(&self) {
        let catalog = collections("stored.jsonl", &self.store).into_iter();
        let layouts = catalog.filter(|collection| collection.text("name") == Some("collections"));
        let layouts: Vec<_> = layouts.flat_map(|collection| documents(&collection, "documents")).collect();
        let retired: Vec<_> = layouts.iter().flat_map(|layout| documents(layout, "leftovers")).collect();
        assert!(retired.len() >= 3, "{retired:?}");
        eventually("the retired collections are dropped", async || {
            let stored = self.direct.collections().await;
            retired.iter().all(|left| !stored.iter().any(|name| left.text("name") == Some(name)))
        })
        .await;

        self.config.run_ok(&["archive", "verify", "released.audit"]).await;
        self.config.run_ok(&["archive", "restore", "released.audit", "--into", "released_back.audit"]).await;
        let restored = self.direct.client().database("released_back");
        let rows = restored.rows(doc! { "find": "audit", "sort": { "_id": 1 } }).await;
        assert_eq!(rows.iter().filter_map(|row| row.number("_id")).collect::<Vec<_>>(), [0, 1, 2, 10, 11, 12, 20]);

        let set_aside = self.direct.rows(doc! { "find": "paused_paside" }).await;
        assert_eq!(set_aside.iter().map(|row| row.number("document._id")).collect::<Vec<_>>(), [Some(2)]);
    }

    /// Document 1 is in the archive and in the change files that 0.1.0 wrote.
    async fn filters_and_erases_its_archive(&self) {
        let restored = async |into: &str, filter| {
            let target = format!("released_back.{into}");
            self.config.run_ok(&["archive", "restore", "released.audit", "--into", &target, "--filter", filter]).await;
            let rows = self.direct.client().database("released_back").rows(doc! { "find": into }).await;
            rows.iter().filter_map(|row| row.number("_id")).collect::<Vec<_>>()
        };
        assert_eq!(restored("before", r#"{"_id": {"$lt": 2}}"#).await, [0, 1]);
        let erase = ["archive", "erase", "released.audit", "--filter", r#"{"_id": 1}"#, "--yes"];
        let said = self.config.run_ok(&erase).await;
        assert!(said.contains("Erased 1 archived document, 2 lines of change files"), "{said}");
        self.config.run_ok(&["archive", "verify", "released.audit"]).await;
        assert_eq!(restored("after", r#"{"_id": {"$lt": 3}}"#).await, [0, 2]);
    }

    async fn takes_writes(&self) {
        for event in self.find("events", doc! {}).await {
            for duplicate in [doc! { "_id": event.get("_id") }, doc! { "key": event.get("key") }] {
                let duplicate = duplicate.into_iter().chain(doc! { "level": 0 }).collect();
                assert_eq!(self.insert("events", duplicate).await, Some(code::DUPLICATE_KEY), "{event}");
            }
        }
        assert_eq!(self.insert("events", doc! { "level": -1 }).await, Some(code::DOCUMENT_VALIDATION_FAILURE));
        // This one's keys are those of an expired document.
        assert_eq!(self.insert("events", doc! { "_id": 12, "key": "k6", "level": 1, "ts": from_now(0) }).await, None);
        self.app.update_one(doc! { "_id": 0 }, doc! { "$set": { "ts": from_now(0), "level": 1 } }).await.succeeded();
        assert_eq!(self.find("errors", doc! {}).await.len(), 8);
        assert_eq!(self.insert("sessions", doc! { "_id": 3 }).await, Some(code::DUPLICATE_KEY));

        assert_eq!(self.insert("readings", doc! { "kind": "heat", "at": "2020-01-20" }).await, None);
        assert_eq!(self.direct.rows(doc! { "find": "readings_heat_2020_01" }).await.len(), 2);

        let written = self.change_files();
        assert_eq!(self.insert("audit", doc! { "_id": 30 }).await, None);
        eventually("the stream of changes goes on", async || self.change_files() > written).await;
    }

    fn change_files(&self) -> usize {
        let days = fs::read_dir(self.store.join("changes/released/audit")).unwrap();
        days.map(|day| fs::read_dir(day.unwrap().path()).unwrap().count()).sum()
    }

    async fn needs_nothing_from_the_operator(&self) {
        let status: Document = serde_json::from_str(&self.config.run_ok(&["status", "--json"]).await).unwrap();
        for collection in documents(&status, "collections") {
            assert_eq!(collection.get("needs_repair"), Some(&Bson::Null), "{collection}");
        }
        let indexes = self.direct.rows(doc! { "listIndexes": "events" }).await;
        let ttls: Vec<_> = indexes.iter().filter_map(|index| index.number("expireAfterSeconds")).collect();
        assert_eq!(ttls, [i64::from(i32::MAX)], "the base's TTL index must stay disabled");
        let layouts = self.direct.client().database(CATALOG).rows(doc! { "find": "collections" }).await;
        assert!(layouts.iter().all(|layout| layout.number("format") == Some(1)), "0.1.0 could not come back");
    }
}

/// One test, since a server takes each UUID once.
#[tokio::test]
async fn what_the_last_release_stored_opens_and_goes_on() {
    let directory = tempfile::tempdir().unwrap();
    let loaded = Loaded::new(directory.path().join("archive")).await;

    loaded.gives_the_same_answers().await;
    loaded.finishes_what_was_left().await;
    loaded.filters_and_erases_its_archive().await;
    loaded.takes_writes().await;
    loaded.needs_nothing_from_the_operator().await;
}
