//! A stock driver through elections, beside one that connects directly.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bson::{Document, doc};
use mongodb::Collection;

use crate::fixture::{Commands, HOURLY, Reply, Scene, Server, from_now};
use crate::support::{Config, Process, Signal, Spec, eventually, find_tool, free_port, http_get};

/// Writes and reads until told to stop. Any error fails the test. Gives the longest wait for one round.
async fn work(collection: Collection<Document>, stop: &AtomicBool) -> Duration {
    let (mut longest, mut id) = (Duration::ZERO, 0);
    while !stop.load(Ordering::Relaxed) {
        let started = Instant::now();
        collection.insert_one(doc! { "_id": id, "n": 0, "ts": from_now(0) }).await.unwrap();
        collection
            .update_one(doc! { "_id": id / 2 }, doc! { "$inc": { "n": 1 }, "$set": { "ts": from_now(0) } })
            .await
            .unwrap();
        assert_eq!(collection.find_one(doc! { "_id": id / 2 }).await.unwrap().unwrap().number("n"), Some(1 + id % 2));
        (longest, id) = (longest.max(started.elapsed()), id + 1);
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    assert_eq!(collection.count_documents(doc! {}).await.unwrap(), id as u64);
    longest
}

/// Run with `--nocapture`, it prints how long each client waited.
#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn driver_sees_no_error_across_a_step_down_and_a_killed_primary() {
    let rule = [HOURLY, &[("period", "2s"), ("retention", "10min")]].concat();
    let scene = Scene::with_rule(Server::Private(Spec::replica_set(3)), &rule).await;
    let admin = scene.direct.client().database("admin");
    let primary = async || admin.run_command(doc! { "hello": 1 }).await.ok()?.text("primary").map(String::from);

    for (fault, events) in [("step-down", scene.events()), ("kill", scene.events())] {
        events.delete_many(doc! {}).await.unwrap();
        let (stop, old) = (AtomicBool::new(false), primary().await.unwrap());
        let disturb = async {
            tokio::time::sleep(Duration::from_secs(1)).await;
            match fault {
                "kill" => scene
                    .upstream
                    .addresses()
                    .zip(scene.upstream.processes())
                    .find(|(address, _)| *address == old)
                    .unwrap()
                    .1
                    .signal(Signal::KILL),
                _ => drop(admin.ok(doc! { "replSetStepDown": 3, "secondaryCatchUpPeriodSecs": 3 }).await),
            }
            eventually("another member is primary", async || primary().await.is_some_and(|new| new != old)).await;
            tokio::time::sleep(Duration::from_secs(1)).await;
            stop.store(true, Ordering::Relaxed);
        };
        scene.app.ok(doc! { "insert": "read", "documents": [{}, {}, {}], "writeConcern": { "w": "majority" } }).await;
        let mut cursor = scene.app.collection::<Document>("read").find(doc! {}).batch_size(1).await.unwrap();
        let (through, direct, ()) =
            tokio::join!(work(events, &stop), work(scene.direct.collection(fault), &stop), disturb);
        // As on a direct connection, a cursor outlives a step-down.
        if fault == "step-down" {
            assert!(cursor.advance().await.unwrap() && cursor.advance().await.unwrap());
        }
        println!("{fault}: waited {through:.2?} through the proxy, and {direct:.2?} directly");
    }
}

#[tokio::test]
async fn proxy_that_starts_before_the_database_is_ready_when_that_is() {
    let [port, listen, metrics] = [free_port(); 3].map(|_| free_port());
    let metrics = format!("127.0.0.1:{metrics}");
    let config = Config::new(&format!("mongodb://127.0.0.1:{port}"), "catalog").set("metrics", &metrics);
    let (mut command, dir) = config.set("listen", &format!("127.0.0.1:{listen}")).command(&["serve"]);
    let _proxy = Process::spawn(&mut command, dir);
    eventually("the proxy listens", async || std::net::TcpStream::connect(&metrics).is_ok()).await;
    assert_eq!((http_get(&metrics, "/live").await.0, http_get(&metrics, "/ready").await.0), (200, 503));

    let mut mongod = std::process::Command::new(find_tool("mongod", None));
    mongod.args([
        "--dbpath",
        ".",
        "--bind_ip",
        "127.0.0.1",
        "--nounixsocket",
        "--wiredTigerCacheSizeGB",
        "0.25",
        "--port",
        &port.to_string(),
    ]);
    let _mongod = Process::spawn(&mut mongod, tempfile::tempdir().unwrap());

    eventually("it is ready", async || http_get(&metrics, "/ready").await.0 == 200).await;
    mongodb::Client::with_uri_str(format!("mongodb://127.0.0.1:{listen}"))
        .await
        .unwrap()
        .database("app")
        .ok(doc! { "ping": 1 })
        .await;
}
