//! What an operator sees: health, `status`, the page, the collections' gauges and the slow-request log.

use std::net::{TcpListener, TcpStream};

use bson::{DateTime, doc};
use serde_json::{Value, json};

use crate::fixture::{Commands, DAY, EVENTS, HOUR, HOURLY, Scene, Server, hours_ago};
use crate::support::{Config, PASSWORD, Process, Proxy, Signal, Spec, eventually, free_port, http_get};

fn spawn(config: &Config, args: &[&str]) -> Process {
    let (mut command, dir) = config.command(args);
    Process::spawn(&mut command, dir)
}

/// The complete lines of a log or a stream of JSON.
fn objects(text: &str) -> Vec<Value> {
    let lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    lines.map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}"))).collect()
}

async fn gauge(proxy: &Proxy, name: &str) -> Option<f64> {
    proxy.metrics().await.series(name, &[]).next()
}

#[tokio::test]
async fn proxy_without_a_database_is_live_and_not_ready() {
    let silent = TcpListener::bind("127.0.0.1:0").expect("a port");
    let (upstream, address) = (silent.local_addr().expect("its address"), format!("127.0.0.1:{}", free_port()));
    let _proxy = spawn(&Config::new(&format!("mongodb://{upstream}"), "unused").set("metrics", &address), &["serve"]);
    eventually("it listens", async || TcpStream::connect(&address).is_ok()).await;

    for (path, status) in [("/live", 200), ("/ready", 503), ("/", 503)] {
        assert_eq!(http_get(&address, path).await.0, status, "{path}");
    }
    assert!(http_get(&address, "/metrics").await.1.contains("\nmongoroll_lease_held 0\n"));
}

#[tokio::test]
async fn frozen_database_stops_neither_probes_nor_scrapes_nor_the_page() {
    let scene = Scene::hourly(Server::Private(Spec::STANDALONE)).await;
    scene.fill(1).await;
    let period = scene.home(0).await;

    scene.upstream.processes().for_each(|mongod| mongod.signal(Signal::STOP));

    eventually("the lease is lost", async || gauge(&scene.proxy, "mongoroll_lease_held").await == Some(0.0)).await;
    assert_eq!((scene.proxy.page("/live").await.0, scene.proxy.page("/ready").await.0), (200, 200));
    let page = scene.proxy.page("/").await.1;
    assert!(page.contains("The database does not answer") && page.contains(&period), "{page}");
}

#[tokio::test]
async fn only_the_oldest_proxy_measures_and_a_closed_period_only_once() {
    let scene = Scene::configured(Server::Standalone, |config, db| {
        config.set("lease", "30s").rule(&format!("{db}.{EVENTS}"), HOURLY)
    })
    .await;
    scene.fill(3).await;
    let closed = scene.home(0).await;
    let second = Proxy::start(&scene.config).await;
    scene.direct.ok(doc! { "profile": 1, "filter": { "command.collStats": &closed } }).await;

    // Two that start within one second may be ranked either way.
    let (proxies, mut measurer) = ([&scene.proxy, &second], None);
    eventually("both have looked", async || {
        let mut documents = Vec::new();
        for proxy in proxies {
            if gauge(proxy, "mongoroll_proxies").await == Some(2.0) {
                documents.push(gauge(proxy, "mongoroll_collection_documents").await);
            }
        }
        measurer = [[Some(3.0), None], [None, Some(3.0)]].iter().position(|expected| documents == expected);
        measurer.is_some()
    })
    .await;
    let measurer = proxies[measurer.expect("one of the two")];
    scene.app.insert(doc! { "_id": 3 }).await;
    eventually("it follows", async || gauge(measurer, "mongoroll_collection_documents").await == Some(4.0)).await;

    assert_eq!(scene.direct.rows(doc! { "find": "system.profile" }).await.len(), 1);
    let age = gauge(measurer, "mongoroll_collection_age_seconds").await.expect("an age") / 3600.0;
    assert!((200.0..202.0).contains(&age), "{age} hours");
    assert_eq!(gauge(measurer, "mongoroll_retention_seconds").await, Some(30.0 * 86_400.0));
}

#[tokio::test]
async fn status_has_sizes_and_the_next_drop_with_the_least_rights() {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.fill(2).await;
    let roles = [scene.name().to_owned(), format!("catalog_of_{}", scene.name())]
        .map(|db| ["readWrite", "dbAdmin"].map(|role| doc! { "role": role, "db": &db }));
    scene.direct.ok(doc! { "createUser": "proxy", "pwd": PASSWORD, "roles": roles.concat() }).await;
    let uri = scene.upstream.uri().replace("root:", "proxy:") + "&authSource=" + scene.name();

    let watch = spawn(&scene.config.clone().set("upstream", &uri), &["status", "--json", "--watch"]);
    eventually("it has printed once", async || !objects(&watch.stdout()).is_empty()).await;
    scene.spread([doc! { "_id": 2 }]).await;

    let drop = DateTime::from_millis(hours_ago(200).timestamp_millis() + 30 * DAY).try_to_rfc3339_string();
    let expected = json!([3, drop.expect("a time"), 1]);
    eventually("it shows the new period", async || {
        assert!(!watch.has_exited(), "{}", watch.last_words());
        objects(&watch.stdout()).iter().any(|status| {
            let collection = &status["collections"][0];
            json!([collection["documents"], collection["next_drop"], status["proxies"].as_array().map(Vec::len)])
                == expected
        })
    })
    .await;
}

#[tokio::test]
async fn what_holds_a_drop_back_is_shown() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(2).await;
    scene.settled().await;
    scene.proxy.process().signal(Signal::TERM);
    eventually("the proxy has stopped", async || scene.proxy.process().has_exited()).await;

    scene.edit_layout(doc! { "rule.retention": "1h" }).await;
    assert!(scene.config.run_ok(&["status"]).await.contains("! A drop is 8d "));

    let left = doc! { "name": "events_pold", "since": 1_i64, "deadline": HOUR, "contents": "all", "unarchived": true };
    scene.edit_layout(doc! { "paused": true, "mismatch": "a period is missing", "leftovers": [left] }).await;
    let status = scene.config.run_ok(&["status"]).await;
    let proxy = Proxy::start(&scene.bare_config()).await;

    assert!(status.contains("wait for the archive: 1") && status.contains("events_pold"), "{status}");
    for shown in [status, proxy.page("/").await.1] {
        assert!(shown.contains("Paused") && shown.contains("Needs repair: a period is missing"), "{shown}");
    }
    for name in ["mongoroll_paused", "mongoroll_needs_repair"] {
        assert_eq!(gauge(&proxy, name).await, Some(1.0), "{name}");
    }
}

#[tokio::test]
async fn names_from_the_database_stay_text() {
    let scene = Scene::configured(Server::Standalone, |config, db| config.rule(&format!("{db}.*"), HOURLY)).await;
    scene.app.ok(doc! { "insert": "<img src=x>\\\"\n\x1b[2J", "documents": [{ "ts": hours_ago(1) }] }).await;

    let page = scene.proxy.page("/?q=%3Cimg").await.1;
    assert!(page.contains(&format!("<h2>{}.&lt;img src=x&gt;", scene.name())) && !page.contains("<img"), "{page}");
    assert!(!scene.proxy.page("/?q=absent").await.1.contains("&lt;img"));
    let label = format!(r#"{}.<img src=x>\\\"\n{}[2J"#, scene.name(), '\x1b');
    assert_eq!(scene.proxy.metrics().await.series("mongoroll_periods", &[("namespace", &label)]).count(), 1);
    let status = scene.config.run_ok(&["status"]).await;
    assert!(status.contains(r"\n\u{1b}[2J") && !status.contains('\x1b'), "{status}");
}

#[tokio::test]
async fn slow_request_is_logged_by_its_shape_and_its_periods() {
    let scene = Scene::configured(Server::Standalone, |config, db| {
        config.set("slow_request_ms", "0").env("MONGOROLL_LOG_FORMAT", "json").rule(&format!("{db}.{EVENTS}"), HOURLY)
    })
    .await;
    scene.fill(3).await;

    let mut wire = scene.wire().await;
    let expected = json!([scene.namespace(), "filter: {email: {$ne: ?}}", true]);
    eventually("the find is logged", async || {
        wire.run(doc! { "find": EVENTS, "filter": { "email": { "$ne": "private@example.com" } } }).await;
        objects(&scene.proxy.process().stderr()).iter().any(|line| {
            json!([line["namespace"], line["shape"], line["periods_touched"].as_u64() >= Some(3)]) == expected
        })
    })
    .await;
    assert!(!scene.proxy.process().stderr().contains("private@"));
}
