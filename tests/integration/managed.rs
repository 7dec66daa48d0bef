//! How managed services are reached: by an IAM login, or through a load balancer.

use std::process::Command;

use bson::{Document, doc};
use futures_util::TryStreamExt;
use mongodb::Client;

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Server, hours_ago};
use crate::support::{Config, PASSWORD, Process, Proxy, Spec, eventually, free_port, iam};

#[tokio::test]
async fn proxy_and_client_log_in_by_iam() {
    let address = iam::start(Server::Standalone.get().await.address()).await;
    let uri = |key: &str, address: &str| {
        let login =
            format!("authMechanism=MONGODB-AWS&authMechanismProperties=AWS_SESSION_TOKEN:{}", iam::SESSION_TOKEN);
        format!("mongodb://{key}:{PASSWORD}@{address}/?{login}")
    };
    let config = |key| {
        let config = Config::new(&uri(key, &address), "iam_catalog").env("AWS_EC2_METADATA_DISABLED", "true");
        config.rule(&format!("iam.{EVENTS}"), HOURLY)
    };
    let proxy = Proxy::start(&config(iam::ACCESS_KEY)).await;
    let app = Client::with_uri_str(uri(iam::ACCESS_KEY, proxy.address())).await.unwrap().database("iam");
    for id in 0..3 {
        app.insert(doc! { "_id": id, "ts": hours_ago(9 - id) }).await.succeeded();
    }
    assert_eq!(app.ids(doc! {}).await, [0, 1, 2]);
    assert!(proxy.metrics().await.total("mongoroll_rolls_total") > 0.0);
    assert_eq!(proxy.client().await.database("iam").reply(doc! { "find": EVENTS }).await.code(), Some(13));
    assert_eq!(config("AKIDOTHER").run(&["check"]).await.status.code(), Some(77));
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn cursors_transactions_and_expiry_work_through_a_load_balancer() {
    let upstream = Server::Private(Spec::SHARDED).get().await;
    let (ports, front, dir) = ([free_port(), free_port()], free_port(), tempfile::tempdir().unwrap());
    let _routers = [upstream.balanced_router(ports[0]).await, upstream.balanced_router(ports[1]).await];
    let servers = ports.map(|port| format!("server r{port} 127.0.0.1:{port} send-proxy-v2\n")).concat();
    let balancer = format!("listen routers\nmode tcp\nbind 127.0.0.1:{front}\nbalance roundrobin\n{servers}");
    std::fs::write(dir.path().join("haproxy.cfg"), balancer).unwrap();
    let _balancer = Process::spawn(Command::new("haproxy").args(["-db", "-f", "haproxy.cfg"]), dir);

    let config = Config::new(&format!("mongodb://root:{PASSWORD}@127.0.0.1:{front}/?loadBalanced=true"), "catalog");
    let proxy = Proxy::start(&config.clone().rule(&format!("app.{EVENTS}"), HOURLY)).await;
    assert!(proxy.uri().ends_with("loadBalanced=true"), "{}", proxy.uri());
    let client = Client::with_uri_str(proxy.uri().replace("//", &format!("//root:{PASSWORD}@"))).await.unwrap();
    let (app, events) = (client.database("app"), client.database("app").collection::<Document>(EVENTS));
    for id in 0..6 {
        events.insert_one(doc! { "_id": id, "ts": hours_ago(20 - id / 2) }).await.unwrap();
    }
    // The driver opens further connections, which lead to either router.
    let read = async || events.find(doc! {}).batch_size(1).await?.try_collect::<Vec<_>>().await;
    let all = futures_util::future::try_join_all((0..8).map(|_| read())).await.unwrap();
    assert!(all.iter().all(|rows| rows.len() == 6));
    let mut session = client.start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    events.update_many(doc! {}, doc! { "$set": { "n": 1 } }).session(&mut session).await.unwrap();
    session.commit_transaction().await.unwrap();
    events.update_one(doc! { "_id": 0 }, doc! { "$currentDate": { "ts": true } }).await.unwrap();
    assert_eq!(events.count_documents(doc! { "n": 1 }).await.unwrap(), 6);

    let shorter = config.rule(&format!("app.{EVENTS}"), &[HOURLY, &[("retention", "1h")]].concat());
    shorter.run_ok(&["apply", "--yes"]).await;
    assert_eq!(app.ids(doc! {}).await, [0]);
    // Either the proxy or `apply` itself drops them.
    let direct = upstream.client().await.database("app");
    eventually("only the base and the open period are left", async || direct.collections().await.len() == 2).await;
}
