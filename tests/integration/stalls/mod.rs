//! Requests, rolls and drops go on while something stands in the way that a plain collection would not wait for.
//!
//! Each obstacle outlasts its test, so a request that waited for it would never end.

mod index_builds;
mod no_majority;
mod peers;

use std::time::Duration;

use bson::{Document, doc};
use mongodb::Database;

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server};
use crate::support::{Config, eventually};

/// A lease that no test waits out.
const ENDLESS_LEASE: &str = "5min";

async fn scene(server: Server, lease: &str, rule: &[(&str, &str)]) -> Scene {
    let rule = [HOURLY, rule].concat();
    Scene::configured(server, |config: Config, db| config.set("lease", lease).rule(&format!("{db}.{EVENTS}"), &rule))
        .await
}

/// Fails sooner than the fixtures do, and names the request that stalls.
async fn ends<T>(what: &str, request: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(20), request).await.unwrap_or_else(|_| panic!("{what} has stalled"))
}

async fn stored_layout(scene: &Scene) -> Document {
    let find = doc! { "find": "collections", "filter": { "_id": scene.namespace() } };
    scene.catalog().rows(find).await.remove(0)
}

/// Stores `{_id: id}` in a new period. Unlike [`Scene::spread`], it does not wait for other maintenance to end.
async fn roll(scene: &Scene, app: &Database, id: i32) {
    let (ts, old) = (scene.next_hour(), scene.direct.collections().await);
    eventually("it has rolled", async || {
        app.ok(doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": id }, "limit": 1 }] }).await;
        app.insert(doc! { "_id": id, "ts": ts }).await.succeeded();
        !old.contains(&scene.home(id).await)
    })
    .await;
}
