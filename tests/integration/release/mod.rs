//! Taking over from the last release, and running beside it.

mod format;
mod last_release;
mod stored;

use bson::doc;

use crate::fixture::{Commands, Reply, Scene};
use crate::support::{Proxy, Signal, eventually};

/// The formats of the catalog's entries: of the marker, if there is one, and then of the layouts.
async fn formats(scene: &Scene) -> Vec<i64> {
    let entries = scene.catalog().rows(doc! { "find": "collections", "sort": { "_id": 1 } }).await;
    entries.iter().filter_map(|entry| entry.number("format")).collect()
}

async fn stop(proxy: &Proxy) {
    proxy.process().signal(Signal::TERM);
    eventually("the proxy has ended", async || proxy.process().has_exited()).await;
}
