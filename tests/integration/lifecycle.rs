//! Signals and limits.

use std::fs;

use bson::doc;

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, Wire};
use crate::support::{Proxy, Signal, Spec, eventually};

#[tokio::test]
async fn sighup_takes_new_rules_and_keeps_them_when_the_file_goes_bad() {
    let scene = Scene::without_rules(Server::Standalone).await;
    let (process, namespace) = (scene.proxy.process(), scene.namespace());
    let path = process.dir().join("proxy.toml");
    let rule = format!(
        "[[collection]]\nnamespace = '{namespace}'\ntime_field = 'ts'\nretention = '30d'\nperiod = \
                        '1h'\n"
    );

    for (addition, said) in [(rule.as_str(), "reloaded"), ("retension = 1\n", "kept the old rules")] {
        fs::write(&path, fs::read_to_string(&path).unwrap() + addition).unwrap();
        process.signal(Signal::HUP);
        eventually(said, async || process.stderr().contains(said)).await;
    }
    assert!(process.stderr().contains("unknown key `retension`"));
    scene.fill(2).await;
}

#[tokio::test]
async fn sigterm_finishes_the_request_in_flight_and_gives_up_the_lease() {
    let scene = Scene::hourly(Server::Private(Spec::STANDALONE)).await;
    scene.fill(2).await;
    let (admin, catalog) =
        ["admin", &format!("catalog_of_{}", scene.name())].map(|name| scene.direct.client().database(name)).into();
    let slow = doc! { "failCommands": ["distinct"], "blockConnection": true, "blockTimeMS": 500 };
    let armed = admin.ok(doc! { "configureFailPoint": "failCommand", "mode": "alwaysOn", "data": slow }).await;

    let stop = async {
        let entered = armed.number("count").unwrap() + 1;
        admin.ok(doc! { "waitForFailPoint": "failCommand", "timesEntered": entered, "maxTimeMS": 10_000 }).await;
        scene.proxy.process().signal(Signal::TERM);
    };
    let (reply, ()) = tokio::join!(scene.app.ok(doc! { "distinct": EVENTS, "key": "_id" }), stop);
    assert_eq!(reply.list("values").len(), 2);
    eventually("the proxy has ended", async || scene.proxy.process().has_exited()).await;
    assert_eq!(catalog.ok(doc! { "count": "leases" }).await.number("n"), Some(0));
}

#[tokio::test]
async fn connection_past_the_limit_is_told_so_and_the_others_go_on() {
    let scene = Scene::without_rules(Server::Standalone).await;
    let proxy = Proxy::start(&scene.config.clone().env("MONGOROLL_MAX_CONNECTIONS", "1")).await;
    let connect = async || Wire::connect(proxy.address(), scene.name()).await.unwrap();

    let mut first = connect().await;
    first.try_run(doc! { "ping": 1 }).await.unwrap().succeeded();
    assert!(connect().await.run(doc! { "ping": 1 }).await.to_string().contains("`max_connections`"));
    first.try_run(doc! { "ping": 1 }).await.unwrap().succeeded();
    drop(first);
    eventually("there is room again", async || connect().await.run(doc! { "ping": 1 }).await.code().is_none()).await;
}
