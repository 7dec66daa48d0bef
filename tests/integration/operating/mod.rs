//! An operator's bad days.

mod changes;
mod erasure;
mod moving_in;
mod pause;
mod restore;
mod unroll;

use std::sync::atomic::{AtomicBool, Ordering};

use bson::doc;

use crate::fixture::{Commands, EVENTS, Reply, Scene, from_now};

/// Runs `work` while an application inserts, updates and counts, and checks each answer. The
/// collection has `documents` with `_id`s from zero and `n: 0`. Gives how many it has in the end.
async fn under_traffic(scene: &Scene, documents: i64, work: impl Future<Output = ()>) -> i64 {
    let (is_done, mut count) = (AtomicBool::new(false), documents);
    let traffic = async {
        while !is_done.load(Ordering::Relaxed) {
            scene.app.insert(doc! { "_id": count, "n": 0, "ts": from_now(0) }).await.succeeded();
            count += 1;
            let id = (count - documents) * 7919 % count;
            let bump = doc! { "findAndModify": EVENTS, "query": { "_id": id }, "update": { "$inc": { "n": 1 } } };
            assert_eq!(scene.app.ok(bump).await.number("value._id"), Some(id));
            assert_eq!(
                scene
                    .app
                    .ok(doc! { "count": EVENTS, "query": { "_id": { "$gte": documents - 100 } } })
                    .await
                    .number("n"),
                Some(count - documents + 100)
            );
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    };
    tokio::join!(traffic, async {
        work.await;
        is_done.store(true, Ordering::Relaxed);
    });
    let sums = doc! { "$group": { "_id": null, "documents": { "$sum": 1 }, "n": { "$sum": "$n" } } };
    let sums = scene.app.rows(doc! { "aggregate": EVENTS, "pipeline": [sums], "cursor": {} }).await;
    assert_eq!((sums[0].number("documents"), sums[0].number("n")), (Some(count), Some(count - documents)));
    assert!(count > documents, "there was no traffic");
    count
}
