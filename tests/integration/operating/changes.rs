//! Changing a rule on live data.

use bson::doc;

use crate::fixture::{Commands, HOURLY, Reply, Scene, Server, hours_ago};

#[tokio::test]
async fn period_changes_from_the_next_roll() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(2).await;

    scene.config_with(&[HOURLY, &[("period", "1d")]].concat()).run_ok(&["apply"]).await;
    scene.app.insert(doc! { "_id": 2, "ts": hours_ago(30) }).await.succeeded();

    assert_eq!(scene.home(2).await.len(), "events_p20270102".len());
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1, 2]);
}

#[tokio::test]
async fn old_pod_with_an_old_config_destroys_nothing() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(3).await;

    for keys in [[("retention", "1h")], [("time_field", "other")], [("ttl_field", "n")], [("lineage", "true")]] {
        let (proxy, app) = scene.another_proxy(&scene.config_with(&[HOURLY, &keys].concat())).await;
        assert_eq!(app.ids(doc! {}).await, [0, 1, 2], "{keys:?}");
        crate::support::eventually("it says so", async || proxy.process().stderr().contains("mongoroll apply")).await;
    }
    assert!(scene.operate("check").await.contains("The catalog matches the config"));
}

#[tokio::test]
async fn time_field_changes_by_the_way_that_its_refusal_names() {
    let mut scene = Scene::hourly(Server::ReplicaSet).await;
    scene.spread([doc! { "_id": 0, "at": hours_ago(2000) }, doc! { "_id": 1, "at": hours_ago(3) }]).await;
    scene.config = scene.config_with(&[HOURLY, &[("time_field", "at")]].concat());

    assert!(
        scene
            .refusal_of("apply --yes")
            .await
            .contains("`time_field` cannot change while there are data; run `mongoroll unroll")
    );
    scene.operate("unroll NS --yes").await;
    scene.operate("apply --yes").await;

    assert_eq!(scene.app.ids(doc! {}).await, [1]);
}

#[tokio::test]
async fn archive_is_not_shortened_by_a_config_alone_even_without_data() {
    let dir = tempfile::tempdir().unwrap();
    let archive = |retention: &str| format!("{{ url = 'file://{}', retention = '{retention}' }}", dir.path().display());
    let scene = Scene::with_rule(Server::ReplicaSet, &[HOURLY, &[("archive", &archive("7y"))]].concat()).await;
    scene.fill(1).await;
    scene.app.ok(doc! { "drop": crate::fixture::EVENTS }).await;

    for rule in [[HOURLY, &[("archive", &archive("7d"))]].concat(), HOURLY.to_vec()] {
        assert!(scene.config_with(&rule).run_ok(&["check"]).await.contains("needs `mongoroll apply`"));
    }
}
