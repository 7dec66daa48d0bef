//! `deleteMany` also removes what has expired but is still on disk.

use bson::doc;
use futures_util::TryStreamExt;

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, expired};
use crate::support::in_time;

#[tokio::test]
async fn expired_matches_go_too_uncounted() {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.spread([doc! { "_id": 0, "user": "a" }]).await;
    scene.operate("pause NS").await;
    let hidden = (1..1500).map(|id| doc! { "_id": id, "user": if id == 1 { "b" } else { "a" }, "ts": expired() });
    scene.app.ok(doc! { "insert": EVENTS, "documents": hidden.collect::<Vec<_>>() }).await;
    scene.roll().await;
    // This sets the first holder of its key aside.
    scene.app.insert(doc! { "_id": 2, "user": "a", "ts": expired() }).await.succeeded();
    scene.app.insert(doc! { "_id": 2, "user": "a", "ts": expired() }).await.succeeded();
    let anywhere = doc! { "$or": [{ "user": "a" }, { "document.user": "a" }] };
    assert_eq!(scene.holders(anywhere.clone()).await.len(), 3);
    let mut stream = scene.events().watch().await.unwrap();

    assert_eq!(scene.events().delete_many(doc! { "user": "a" }).await.unwrap().deleted_count, 1);

    assert_eq!(scene.holders(anywhere).await, [""; 0]);
    assert_eq!(scene.holders(doc! { "user": "b" }).await.len(), 1);
    scene.app.insert(doc! { "_id": -1 }).await.succeeded();
    // The others had expired in a closed period before the stream began.
    let mut ids = Vec::new();
    while ids.last() != Some(&-1) {
        let event = in_time("an event", stream.try_next()).await.unwrap().unwrap();
        ids.push(event.document_key.unwrap().get_i32("_id").unwrap());
    }
    ids.sort_unstable();
    assert_eq!(ids, [-1, 0, 2]);
}
