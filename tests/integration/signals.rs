//! The capped collection through which proxies wake each other.

use bson::doc;

use crate::fixture::{Commands, Reply, Scene, Server};
use crate::support::{Signal, eventually};

async fn until_capped(scene: &Scene) {
    let capped = doc! { "listCollections": 1, "filter": { "name": "signals", "options.capped": true } };
    eventually("signals has a cap", async || !scene.catalog().rows(capped.clone()).await.is_empty()).await;
}

#[tokio::test]
async fn signals_get_their_cap_back_after_the_catalog_was_dropped() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    until_capped(&scene).await;

    // The insert stands for another proxy's signal, which comes before this proxy has noticed the drop.
    scene.proxy.process().signal(Signal::STOP);
    scene.catalog().ok(doc! { "dropDatabase": 1 }).await;
    scene.catalog().ok(doc! { "insert": "signals", "documents": [{}] }).await;
    scene.proxy.process().signal(Signal::CONT);

    until_capped(&scene).await;
    scene.fill(1).await;
    assert!(scene.catalog().ok(doc! { "count": "signals" }).await.number("n") > Some(1), "no signal is sent");
}
