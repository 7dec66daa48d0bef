//! Under `lineage`, old versions go only with the document that they belong to.

use bson::{DateTime, doc};

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server};
use crate::support::eventually;

/// The documents 0 and 1 have `n: 1`, and each an old version with `n: 0`.
async fn with_old_versions() -> Scene {
    let scene = Scene::with_rule(Server::ReplicaSet, &[HOURLY, &[("lineage", "true")]].concat()).await;
    scene.fill(2).await;
    for id in 0..2 {
        scene.app.update_one(doc! { "_id": id }, doc! { "$set": { "n": 1, "ts": DateTime::now() } }).await.succeeded();
    }
    assert_eq!(scene.holders(doc! { "n": 0 }).await.len(), 2);
    scene
}

#[tokio::test]
async fn delete_that_another_write_keeps_from_matching_spares_the_old_versions() {
    let scene = with_old_versions().await;
    let open = scene.holders(doc! { "n": 1 }).await.remove(0);
    let mut other = scene.direct.session().await;
    let admin = scene.direct.client().database("admin");
    let waiting = doc! { "currentOp": 1, "ns": format!("{}.{open}", scene.name()), "op": "remove" };

    for (id, limit) in [(0, 1), (1, 0)] {
        other.begin();
        let update = doc! { "q": { "_id": id }, "u": { "$set": { "n": 2 } } };
        other.run(doc! { "update": &open, "updates": [update] }).await.succeeded();
        let delete = doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": id, "n": 1 }, "limit": limit }] };
        let (reply, _) = tokio::join!(scene.app.ok(delete), async {
            eventually("the delete waits", async || !admin.ok(waiting.clone()).await.list("inprog").is_empty()).await;
            other.commit().await.succeeded()
        });

        assert_eq!(reply.number("n"), Some(0));
        assert_eq!(scene.holders(doc! { "_id": id }).await.len(), 2);
    }
}

#[tokio::test]
async fn delete_many_takes_the_old_versions_of_what_it_deletes_and_no_others() {
    let scene = with_old_versions().await;

    assert_eq!(scene.events().delete_many(doc! { "n": 0 }).await.unwrap().deleted_count, 0);
    assert_eq!(scene.holders(doc! { "n": 0 }).await.len(), 2);

    assert_eq!(scene.events().delete_many(doc! { "_id": 0, "n": 1 }).await.unwrap().deleted_count, 1);
    assert_eq!(scene.holders(doc! { "_id": 0 }).await, [""; 0]);
    assert_eq!(scene.holders(doc! { "_id": 1 }).await.len(), 2);
}
