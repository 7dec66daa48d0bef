//! A rule that needed `mongoroll apply` stays until the next.

use bson::doc;

use crate::fixture::{Commands, HOURLY, Reply, Scene, Server, hours_ago};
use crate::support::eventually;

#[tokio::test]
async fn pod_with_the_old_retention_does_not_undo_apply_and_says_so() {
    let mut scene = Scene::hourly(Server::Standalone).await;
    scene.app.insert(doc! { "_id": 0, "ts": hours_ago(1) }).await.succeeded();
    scene.config_with(&[HOURLY, &[("retention", "1d")]].concat()).run_ok(&["apply", "--yes"]).await;

    scene.restart_proxy(scene.config_with(HOURLY)).await;

    eventually("the log tells", async || scene.proxy.process().stderr().contains("that `mongoroll apply` set")).await;
    scene.app.insert(doc! { "_id": 1, "ts": hours_ago(48) }).await.succeeded();
    assert_eq!(scene.app.ids(doc! {}).await, [0]);
    assert_eq!(scene.proxy.metrics().await.total("mongoroll_changes_waiting"), 1.0);
    assert!(scene.operate("check").await.contains("needs `mongoroll apply`"));
    assert!(scene.operate("status").await.contains("The config asks to keep 30d"));

    // It destroys nothing, so it needs no `--yes`.
    scene.operate("apply").await;
    scene.app.insert(doc! { "_id": 2, "ts": hours_ago(48) }).await.succeeded();
    assert_eq!(scene.app.ids(doc! {}).await, [0, 2]);
    eventually("nothing waits", async || scene.proxy.metrics().await.total("mongoroll_changes_waiting") == 0.0).await;
}

#[tokio::test]
async fn pod_with_a_longer_retention_does_not_undo_an_adoption() {
    let mut scene = Scene::without_rules(Server::Standalone).await;
    scene.app.insert(doc! { "_id": 0, "ts": hours_ago(1) }).await.succeeded();
    scene.config_with(&[HOURLY, &[("retention", "1d")]].concat()).run_ok(&["apply", "--yes"]).await;

    scene.restart_proxy(scene.config_with(HOURLY)).await;

    eventually("the log tells", async || scene.proxy.process().stderr().contains("that `mongoroll apply` set")).await;
    assert!(scene.operate("status").await.contains("keeps 1d"));
}
