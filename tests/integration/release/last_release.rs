//! The upgrade, with the last release's own binary.

use bson::doc;

use super::{formats, stop};
use crate::fixture::{Commands, EVENTS, HOURLY, SHORT_LEASE, Scene, Server};
use crate::support::{Config, Signal, eventually};

async fn served_by_last_release() -> Scene {
    Scene::configured(Server::ReplicaSet, |config, db| {
        config.for_last_release().set("lease", SHORT_LEASE).rule(&format!("{db}.{EVENTS}"), HOURLY)
    })
    .await
}

async fn assert_refuses_the_catalog(config: &Config) {
    for subcommand in ["serve", "apply", "pause"] {
        let output = config.run(&[subcommand]).await;
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(76) && message.contains("has format 2"), "{subcommand}: {message}");
    }
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn refuses_a_new_catalog_that_lists_nothing() {
    let scene = Scene::without_rules(Server::ReplicaSet).await;
    eventually("the marker is stored", async || formats(&scene).await == [2]).await;

    assert_refuses_the_catalog(&scene.config.clone().for_last_release()).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn can_come_back_until_the_upgrade() {
    let mut scene = served_by_last_release().await;
    let (old, new) = (scene.config.clone(), scene.config_with(HOURLY));
    // The collection starts to roll under this version, in a catalog that had listed nothing.
    stop(&scene.proxy).await;
    scene.replace_proxy(new.clone()).await;
    scene.fill(2).await;

    scene.restart_proxy(old.clone()).await;
    scene.spread([doc! { "_id": 2 }]).await;
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1, 2]);
    assert!(!new.run(&["apply", "--upgrade"]).await.status.success());
    assert_eq!(formats(&scene).await, [1]);

    scene.restart_proxy(new).await;
    scene.operate("apply --upgrade").await;
    assert_refuses_the_catalog(&old).await;
    scene.spread([doc! { "_id": 3 }]).await;
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1, 2, 3]);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn exits_if_it_was_paused_during_the_upgrade() {
    let scene = served_by_last_release().await;
    scene.fill(1).await;
    scene.settled().await;

    scene.proxy.process().signal(Signal::STOP);
    let new = scene.bare_config();
    eventually("its lease has run out", async || new.run(&["apply", "--upgrade"]).await.status.success()).await;
    scene.proxy.process().signal(Signal::CONT);

    eventually("it has exited", async || scene.proxy.process().has_exited()).await;
    assert!(scene.proxy.process().stderr().contains("has format 2"));
    assert_eq!(formats(&scene).await, [2, 2]);
}
