//! Statistics are summed under the logical name, and the commands that tune a collection reach every period.

use bson::doc;

use crate::fixture::{Commands, EVENTS, Reply, Server, Twins, hours_ago};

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
    let sizes = vec![doc! { "$collStats": { "count": {}, "storageStats": {} } }, shown];
    twins.same_pipeline(EVENTS, sizes.clone()).await;
    twins.same_pipeline("users", [doc! { "$unionWith": { "coll": EVENTS, "pipeline": &sizes } }]).await;
    twins
        .same_pipeline(
            EVENTS,
            [doc! { "$lookup": { "from": EVENTS, "pipeline": sizes, "as": "all" } }, doc! { "$match": { "_id": 1 } }],
        )
        .await;
    let by_id = doc! { "keyPattern": { "_id": 1 }, "min": { "_id": 2 }, "max": { "_id": 8 } };
    for options in [doc! {}, by_id, doc! { "maxObjects": 6 }, doc! { "maxSize": 400 }] {
        let mut sizes = Vec::new();
        for database in [&twins.scene.app, &twins.plain] {
            let mut command = doc! { "dataSize": format!("{}.{EVENTS}", database.name()) };
            command.extend(options.clone());
            let reply = database.ok(command).await;
            sizes.push(["size", "numObjects", "maxReached"].map(|field| reply.get(field).cloned()));
        }
        assert_eq!(sizes[0], sizes[1], "{options}");
    }
    twins
        .same_pipeline(
            EVENTS,
            [doc! { "$indexStats": {} }, doc! { "$project": { "spec": 1 } }, doc! { "$sort": { "spec.name": 1 } }],
        )
        .await;
    assert_eq!(twins.scene.app.ok(doc! { "collStats": EVENTS }).await.text("ns"), Some(&*twins.scene.namespace()));
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn plans_index_filters_and_compact_reach_every_period() {
    let twins = Twins::filled(Server::ReplicaSet).await;
    let (scene, query) = (&twins.scene, doc! { "user": 1, "n": { "$gt": 0 } });
    let indexes = ["user", "n"].map(|field| doc! { "key": { field: 1 }, "name": field });
    twins.both(doc! { "createIndexes": EVENTS, "indexes": indexes.to_vec() }).await;
    let stats = |stage: &str| doc! { "aggregate": EVENTS, "pipeline": [{ stage: {} }], "cursor": {} };
    let find = doc! { "find": EVENTS, "filter": &query };

    twins.same_rows(find.clone()).await;
    let plans = scene.app.rows(stats("$planCacheStats")).await;
    assert!(plans.len() == 4 && !format!("{plans:?}").contains("events_p"), "{plans:?}");
    twins.both(doc! { "planCacheClear": EVENTS }).await;
    assert_eq!(scene.app.rows(stats("$planCacheStats")).await, []);

    twins.both(doc! { "planCacheSetFilter": EVENTS, "query": &query, "indexes": ["n"] }).await;
    scene.store_apart(&[doc! { "_id": 50, "ts": hours_ago(2), "user": 2, "n": 1 }]).await;
    twins.same_reply(doc! { "planCacheListFilters": EVENTS }, &["filters.0", "filters"]).await;
    let uses_of_user = async || {
        let indexes = scene.app.rows(stats("$indexStats")).await;
        indexes.iter().find(|index| index.text("name") == Some("user")).and_then(|index| index.number("accesses.ops"))
    };
    let before = uses_of_user().await;
    twins.same_rows(find.clone()).await;
    assert_eq!(uses_of_user().await, before, "a period has ignored the filter");
    twins.both(doc! { "planCacheClearFilters": EVENTS, "query": query }).await;
    twins.same_reply(doc! { "planCacheListFilters": EVENTS }, &["filters"]).await;
    twins.same_rows(find).await;
    assert!(uses_of_user().await > before, "the filter is still there, or has never mattered");

    twins.same_reply(doc! { "compact": EVENTS }, &["code", "errmsg"]).await;
    scene.direct.ok(doc! { "profile": 2 }).await;
    assert!(scene.app.ok(doc! { "compact": EVENTS, "force": true }).await.number("bytesFreed").is_some());
    scene.direct.ok(doc! { "profile": 0 }).await;
    let compacted = scene.direct.ok(doc! { "distinct": "system.profile", "key": "command.compact" }).await;
    assert_eq!(compacted.list("values").len(), scene.periods().await.len() + 1);
}

#[tokio::test]
#[ignore = "needs MongoDB 8.0; tests/full runs it"]
async fn query_settings_reach_every_period() {
    let twins = Twins::filled(Server::ReplicaSet).await;
    let (scene, query) = (&twins.scene, doc! { "user": 1, "n": { "$gt": 0 } });
    let (admin, (_other, other)) = (scene.app.client().database("admin"), scene.another_proxy(&scene.config).await);
    let indexes = ["user", "n"].map(|field| doc! { "key": { field: 1 }, "name": field });
    twins.both(doc! { "createIndexes": EVENTS, "indexes": indexes.to_vec() }).await;
    let uses_of_user = async || {
        let stats = doc! { "aggregate": EVENTS, "pipeline": [{ "$indexStats": {} }], "cursor": {} };
        let indexes = scene.app.rows(stats).await;
        indexes.iter().find(|index| index.text("name") == Some("user")).and_then(|index| index.number("accesses.ops"))
    };
    let pipeline = [doc! { "$match": &query }, doc! { "$sort": { "text": 1 } }];
    for (at, read) in [
        doc! { "find": EVENTS, "filter": &query },
        doc! { "distinct": EVENTS, "key": "text", "query": &query },
        doc! { "aggregate": EVENTS, "pipeline": pipeline.to_vec(), "cursor": {} },
    ]
    .into_iter()
    .enumerate()
    {
        let (mut shape, result) = (read.clone(), [if at == 1 { "values" } else { "cursor.firstBatch" }]);
        shape.insert("$db", scene.name());
        let hints = doc! { "ns": { "db": scene.name(), "coll": EVENTS }, "allowedIndexes": ["n"] };
        let set = admin.ok(doc! { "setQuerySettings": shape, "settings": { "indexHints": hints } }).await;
        let later = doc! { "_id": 50 + at as i32, "ts": hours_ago(10 - at as i64), "user": 1, "n": 1, "text": format!("z{at}") };
        scene.store_apart(std::slice::from_ref(&later)).await;
        twins.plain.insert(later).await.succeeded();
        let before = uses_of_user().await;
        twins.same_reply(read.clone(), &result).await;
        assert_eq!(uses_of_user().await, before, "a period has ignored the settings of {read}");

        let explained = scene.app.ok(doc! { "explain": &read, "verbosity": "queryPlanner" }).await;
        let hash = set.text("queryShapeHash").expect("a hash");
        assert_eq!(explained.text("queryShapeHash"), Some(hash), "{read}");
        admin.ok(doc! { "setQuerySettings": hash, "settings": { "reject": true } }).await;
        let (ours, theirs) = (other.reply(read.clone()).await, scene.direct.reply(read.clone()).await);
        for field in ["code", "codeName", "errmsg"] {
            assert!(theirs.contains_key(field) && ours.get(field) == theirs.get(field), "{ours}, not {theirs}");
        }

        admin.ok(doc! { "removeQuerySettings": hash }).await;
        twins.same_reply(read, &result).await;
        assert!(uses_of_user().await > before, "the settings are still there, or have never mattered");
    }
}
