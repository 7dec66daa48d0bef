//! `lookup_keys`: key filters for fields that are not unique.

use bson::doc;

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server};
use crate::support::eventually;

#[tokio::test]
async fn lookup_reads_only_the_periods_that_hold_the_key_and_misses_none() {
    for server in [Server::Standalone, Server::ReplicaSet] {
        let scene = Scene::with_rule(server, &[HOURLY, &[("lookup_keys", "['trace.id']")]].concat()).await;
        let traces = [
            bson::bson!({ "id": "a" }),
            bson::bson!([{ "id": ["b", 7] }]),
            bson::bson!({ "id": "a" }),
            "c".into(),
            0.into(),
        ];
        scene.spread((0..).zip(traces).map(|(id, trace)| doc! { "_id": id, "trace": trace })).await;

        eventually("the filters prune", async || scene.read_by(doc! { "trace.id": "a" }).await.len() == 3).await;
        assert_eq!(scene.app.ids(doc! { "trace.id": "a" }).await, [0, 2]);
        assert_eq!(scene.app.ids(doc! { "trace.id": { "$in": [7.0, "z"] } }).await, [1]);
        assert_eq!(scene.app.ids(doc! { "trace.id": null }).await, [3, 4]);

        scene.app.update_one(doc! { "_id": 0 }, doc! { "$set": { "trace.id": "new" } }).await.succeeded();
        let many = doc! { "q": { "_id": 2 }, "u": { "$set": { "trace": { "id": "new" } } }, "multi": true };
        scene.app.ok(doc! { "update": EVENTS, "updates": [many] }).await;
        assert_eq!(scene.app.ids(doc! { "trace.id": "new" }).await, [0, 2]);
    }
}
