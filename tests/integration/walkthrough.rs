//! Runs the commands in the `console` blocks of docs/walkthrough.md, and compares what they print with the page.
//!
//! With `UPDATE_WALKTHROUGH=1` it writes what they print into the page instead.

use std::fs;
use std::path::Path;
use std::process::Command;

use bson::{DateTime, doc};
use mongodb::Client;
use regex_lite::Regex;
use tempfile::TempDir;

use crate::fixture::{Commands, HOUR, now_millis};
use crate::support::{Process, Spec, Upstream, eventually, free_port, output_of};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/walkthrough.md");
const OPENING: &str = "```console\n";

/// What differs from run to run, and what stands for it.
const MASKS: [(&str, &str); 9] = [
    (r"(?:\d{4}-\d\d-\d\d[ T])?\b\d\d:\d\d(?::\d\d)?Z?\b", "TIME"),
    (r"_p\d{8}\w*", "_PERIOD"),
    (r"\bin(?: \d+(?:d|h|min|s))+|(?:\d+(?:d|h|min|s) )+ago|\bnow\b", "WHEN"),
    (r"\b[\d.]+ [kMG]?B\b", "SIZE"),
    (r"\b\d\d,\d{3}\b", "MANY"),
    (r"\d+ documents? expires? at once", "SOME expire at once"),
    (r"\d+ connections?", "CONNECTIONS"),
    (r" Measured WHEN\.", ""),
    (r"[ \t]+", " "),
];

fn masked(text: &str) -> String {
    let mask = |text: String, (pattern, name)| Regex::new(pattern).unwrap().replace_all(&text, name).into_owned();
    MASKS.into_iter().fold(text.to_owned(), mask)
}

/// The reader's machine.
struct Machine {
    dir: TempDir,
    /// The page's addresses of the database, the proxy and its status page, each with the real one.
    addresses: [(&'static str, String); 3],
    /// Its name, for which the page has `app-1`.
    host: String,
    proxy: Option<Process>,
}

impl Machine {
    fn shell(&self, line: &str) -> Command {
        let line = self.addresses.iter().fold(line.to_owned(), |line, (shown, real)| line.replace(shown, real));
        let programs = Path::new(env!("CARGO_BIN_EXE_mongoroll")).parent().unwrap().display();
        let mut shell = Command::new("sh");
        shell.args(["-c", &line]).current_dir(self.dir.path()).env_clear();
        shell.env("PATH", format!("{programs}:{}", std::env::var("PATH").unwrap()));
        shell.env("MONGOROLL_CONFIG", self.dir.path().join("proxy.toml"));
        shell.env("MONGOROLL_LISTEN", &self.addresses[1].1).env("MONGOROLL_METRICS", &self.addresses[2].1);
        shell
    }

    /// What `line` prints. The proxy stays running.
    async fn run(&mut self, line: &str) -> String {
        let printed = if line == "mongoroll serve" {
            let proxy = Process::spawn(&mut self.shell("exec mongoroll serve"), tempfile::tempdir().unwrap());
            eventually("the proxy is ready", async || proxy.stdout().contains("/metrics\n")).await;
            self.proxy.insert(proxy).stdout()
        } else {
            let output = output_of(self.shell(line)).await;
            assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
        };
        let printed = printed.replace(&format!("\n {:<5} ", self.host), "\n app-1 ");
        self.addresses.iter().fold(printed, |text, (shown, real)| text.replace(real, shown))
    }
}

async fn application(address: &str) -> Client {
    Client::with_uri_str(format!("mongodb://{address}/?replicaSet=rs0&appName=shop")).await.unwrap()
}

/// Fills `shop` as the page describes it, with the profiler's record of some queries.
async fn open_shop(client: &Client) {
    let (shop, now) = (client.database("shop"), now_millis());
    let click =
        |n: i64| doc! { "createdAt": DateTime::from_millis(now - HOUR + n * 50), "user": n % 500, "page": n % 7 };
    shop.collection("clicks").insert_many((0..72_000).map(click)).await.unwrap();
    let ttl = doc! { "name": "createdAt_1", "key": { "createdAt": 1 }, "expireAfterSeconds": 3600 };
    shop.ok(doc! { "createIndexes": "clicks", "indexes": [ttl, { "name": "user_1", "key": { "user": 1 } }] }).await;
    shop.ok(doc! { "insert": "orders", "documents": [{ "total": 12 }] }).await;

    let recent = doc! { "$match": { "createdAt": { "$gte": DateTime::from_millis(now - HOUR / 6) } } };
    shop.ok(doc! { "profile": 2 }).await;
    for (runs, query) in [
        (12, doc! { "find": "clicks", "filter": { "user": 7 }, "sort": { "createdAt": -1 }, "limit": 20 }),
        (6, doc! { "aggregate": "clicks", "pipeline": [recent, { "$sortByCount": "$page" }], "cursor": {} }),
        (2, doc! { "find": "clicks", "filter": { "user": 7 }, "singleBatch": true }),
    ] {
        for _ in 0..runs {
            shop.ok(query.clone()).await;
        }
    }
    shop.ok(doc! { "profile": 0 }).await;
}

#[tokio::test]
#[ignore = "starts a server of its own, and takes a quarter of a minute"]
async fn commands_print_what_the_page_shows() {
    let upstream = Upstream::start(Spec::replica_set(1)).await;
    let mut shop = application(upstream.address()).await;
    // Nothing but the application may show among the direct clients.
    let unnamed = doc! { "clientMetadata.driver.name": "mongo-rust-driver", "appName": { "$exists": false } };
    let pipeline = vec![doc! { "$currentOp": { "idleConnections": true } }, doc! { "$match": unnamed }];
    let listing = doc! { "aggregate": 1, "pipeline": pipeline, "cursor": {} };
    open_shop(&shop).await;
    eventually("the clients that set the server up have gone", async || {
        shop.database("admin").rows(listing.clone()).await.is_empty()
    })
    .await;
    let [listen, metrics] = [free_port(), free_port()].map(|port| format!("127.0.0.1:{port}"));
    let addresses = [
        ("127.0.0.1:27017", upstream.address().into()),
        ("127.0.0.1:27018", listen.clone()),
        ("127.0.0.1:9218", metrics),
    ];
    let host = String::from_utf8(Command::new("uname").arg("-n").output().unwrap().stdout).unwrap().trim().to_owned();
    let mut machine = Machine { dir: tempfile::tempdir().unwrap(), addresses, host, proxy: None };

    let page = fs::read_to_string(PAGE).unwrap();
    let mut parts = page.split(OPENING);
    let mut actual = parts.next().unwrap().to_owned();
    for part in parts {
        let (block, prose) = part.split_once("```\n").expect("the end of a block");
        actual += OPENING;
        for line in block.lines().filter_map(|line| line.strip_prefix("$ ")) {
            if line.starts_with("mongoroll apply") {
                std::mem::replace(&mut shop, application(&listen).await).shutdown().await;
                shop.database("shop").ok(doc! { "count": "clicks" }).await;
            }
            if line == "mongoroll status" {
                eventually("the proxy has reported that the collection rolls", async || {
                    let status: serde_json::Value =
                        serde_json::from_str(&machine.run("mongoroll status --json").await).unwrap();
                    status["rules"][0]["collections"] == 1
                })
                .await;
            }
            actual += &format!("$ {line}\n{}", machine.run(line).await);
        }
        actual += &format!("```\n{prose}");
    }

    assert!(machine.proxy.is_some(), "the page starts no proxy");
    if std::env::var_os("UPDATE_WALKTHROUGH").is_some() {
        return fs::write(PAGE, actual).unwrap();
    }
    let (shown, printed) = (masked(&page), masked(&actual));
    for (number, (shown, printed)) in (1..).zip(shown.lines().zip(printed.lines())) {
        assert_eq!(
            printed, shown,
            "line {number} of the page is not what was printed; UPDATE_WALKTHROUGH=1 rewrites it"
        );
    }
    assert_eq!(printed.lines().count(), shown.lines().count());
}
