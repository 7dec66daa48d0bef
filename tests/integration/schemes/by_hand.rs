//! Partitions that an operator adds and drops.

use bson::doc;

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, hours_ago};
use crate::support::eventually;

#[tokio::test]
async fn periods_are_added_attached_listed_and_dropped() {
    let scene = Scene::with_rule(Server::Authenticated, &[("time_field", "ts"), ("retention", "forever")]).await;
    scene.app.create_index("n", doc! { "key": { "n": 1 } }).await.succeeded();
    for id in 1..4 {
        assert!(scene.operate("period add NS").await.contains("added events_p"));
        scene.app.insert(doc! { "_id": id }).await.succeeded();
    }
    scene.direct.ok(doc! { "insert": "loaded", "documents": [{ "_id": 0, "ts": hours_ago(20_000) }] }).await;
    scene.operate("period attach NS loaded --yes").await;
    assert_eq!(scene.direct.rows(doc! { "listIndexes": "loaded" }).await.len(), 2);
    let (first, open) = (scene.home(1).await, scene.home(3).await);
    let listed = scene.operate("period list NS").await;
    assert!(listed.find("loaded") < listed.find(&first) && listed.contains(&open), "{listed}");

    assert!(scene.refusal_of(&format!("period drop NS {first}")).await.contains("--yes"));
    assert!(scene.refusal_of(&format!("period drop NS {open} --yes")).await.contains("period add"));
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1, 2, 3]);

    scene.operate(&format!("period drop NS {first} --yes")).await;
    eventually("it is gone", async || !scene.direct.collections().await.contains(&first)).await;
    assert_eq!(scene.app.ids(doc! {}).await, [0, 2, 3]);
    assert_eq!(scene.app.collections().await, [EVENTS]);
}
