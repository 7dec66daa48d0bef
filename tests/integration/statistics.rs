//! Statistics are summed under the logical name.

use bson::doc;

use crate::fixture::{Commands, EVENTS, Reply, Server, Twins};

#[tokio::test]
async fn statistics_are_those_of_one_collection() {
    let twins = Twins::filled(Server::Standalone).await;
    // They describe the disk, so the oracle gets the expired document too.
    let stored = twins.scene.direct.rows(doc! { "find": twins.scene.home(99).await, "filter": { "_id": 99 } }).await;
    twins.plain.ok(doc! { "insert": EVENTS, "documents": stored }).await;
    twins
        .both(doc! {
            "createIndexes": EVENTS,
            "indexes": [{ "key": { "ts": 1 }, "name": "ts", "expireAfterSeconds": 400_000_000 }],
        })
        .await;

    twins.same_reply(doc! { "collStats": EVENTS }, &["count", "size", "avgObjSize", "nindexes"]).await;
    twins.same_reply(doc! { "validate": EVENTS }, &["nrecords", "valid", "nIndexes", "keysPerIndex"]).await;
    twins.same_reply(doc! { "dbStats": 1 }, &["collections", "objects", "indexes", "dataSize"]).await;
    let shown = doc! {
        "$project": {
            "count": 1,
            "size": "$storageStats.size",
            "indexes": { "$size": { "$objectToArray": "$storageStats.indexSizes" } },
        },
    };
    twins.same_pipeline(EVENTS, [doc! { "$collStats": { "count": {}, "storageStats": {} } }, shown]).await;
    twins
        .same_pipeline(
            EVENTS,
            [doc! { "$indexStats": {} }, doc! { "$project": { "spec": 1 } }, doc! { "$sort": { "spec.name": 1 } }],
        )
        .await;
    assert_eq!(twins.scene.app.ok(doc! { "collStats": EVENTS }).await.text("ns"), Some(&*twins.scene.namespace()));
}
