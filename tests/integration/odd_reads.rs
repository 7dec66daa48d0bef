//! Reads that the server would refuse, or that hold values which no driver sends, get the server's answer.

use bson::{Bson, Document, doc};

use crate::fixture::{Commands, EVENTS, Reply, Server, Twins, Wire, code};

fn aggregate(collection: &str, pipeline: Bson) -> Document {
    doc! { "aggregate": collection, "pipeline": pipeline, "cursor": {} }
}

fn with(mut command: Document, fields: Document) -> Document {
    command.extend(fields);
    command
}

#[tokio::test]
async fn odd_read_gets_the_servers_answer() {
    let twins = Twins::filled(Server::ReplicaSet).await;
    let nested = doc! { "$set": { "a": [{ "b": "$user" }, [{ "b": 9 }]] } };
    twins.both(doc! { "create": "view", "viewOn": EVENTS, "pipeline": [nested] }).await;
    let watch = |stage: Bson| aggregate(EVENTS, bson::bson!([{ "$changeStream": {} }, stage]));
    let bare_watch = aggregate(EVENTS, bson::bson!([{ "$changeStream": {} }]));
    let on_view = |options: Document| with(doc! { "find": "view" }, options);

    for refused in [
        doc! { "count": EVENTS, "limit": 1.5 },
        aggregate(EVENTS, bson::bson!([{ "$geoNear": { "near": [0, 0], "distanceField": "far", "query": 1 } }])),
        aggregate(EVENTS, bson::bson!([{ "$facet": { "all": [null] } }])),
        aggregate("users", bson::bson!([{ "$unionWith": { "coll": EVENTS, "pipeline": [1] } }])),
        on_view(doc! { "returnKey": true }),
        on_view(doc! { "showRecordId": true }),
        on_view(doc! { "tailable": true }),
        on_view(doc! { "singleBatch": true }),
        on_view(doc! { "min": { "n": 1 } }),
        on_view(doc! { "collation": { "locale": "en" } }),
        on_view(doc! { "collation": { "locale": "nowhere" } }),
        doc! { "count": "view", "limit": 0 },
        with(aggregate("users", bson::bson!([{ "$unionWith": "view" }])), doc! { "collation": { "locale": "en" } }),
        watch(Bson::Null),
        with(bare_watch.clone(), doc! { "collation": { "locale": "nowhere" } }),
        doc! { "explain": { "find": EVENTS, "filter": null } },
        doc! { "explain": { "aggregate": EVENTS, "pipeline": [] } },
        doc! { "explain": aggregate(EVENTS, bson::bson!([null])) },
        doc! { "explain": { "delete": EVENTS, "deletes": [{ "limit": 0 }] } },
    ] {
        twins.same_reply(refused, &["code"]).await;
    }
    twins.same_rows(on_view(doc! { "singleBatch": true, "limit": 1, "collation": { "locale": "simple" } })).await;
    twins.same_reply(doc! { "count": EVENTS, "query": Bson::Undefined, "limit": -5.0 }, &["n"]).await;
    twins.same_reply(doc! { "distinct": "view", "key": "a.b", "query": { "user": 1 } }, &["values"]).await;
    twins.same_reply(with(bare_watch, doc! { "explain": true }), &["explainVersion", "cursor"]).await;
}

#[tokio::test]
async fn refused_cursor_command_leaves_the_cursor_as_it_was() {
    let twins = Twins::filled(Server::Standalone).await;
    let direct = Wire::connect(twins.scene.upstream.address(), twins.plain.name()).await.unwrap();
    let commands = |id: i64| {
        [
            doc! { "getMore": id, "collection": EVENTS, "unknown": 1 },
            doc! { "getMore": id, "collection": 1 },
            doc! { "getMore": id, "collection": "" },
            doc! { "getMore": id, "collection": EVENTS, "batchSize": -1 },
            doc! { "getMore": id, "collection": EVENTS, "maxTimeMS": "soon" },
            doc! { "killCursors": EVENTS, "cursors": [id, "other"] },
            doc! { "killCursors": EVENTS, "cursors": [id], "unknown": 1 },
            doc! { "killCursors": 1, "cursors": [id] },
            doc! { "getMore": id, "collection": EVENTS, "batchSize": 2.5 },
            doc! { "getMore": id, "collection": EVENTS, "batchSize": null },
        ]
    };
    let mut answers = Vec::new();
    for mut wire in [twins.scene.wire().await, direct] {
        let id = wire.run(doc! { "find": EVENTS, "batchSize": 1 }).await.number("cursor.id").unwrap();
        for command in commands(id) {
            let reply = wire.run(command).await;
            answers.push((reply.code(), reply.batch()));
        }
    }
    let (ours, theirs) = answers.split_at(answers.len() / 2);
    assert_eq!(ours, theirs);
}

#[tokio::test]
async fn search_stage_is_refused_by_name_wherever_it_reads_a_rolling_collection() {
    let twins = Twins::filled(Server::Standalone).await;
    twins.both(doc! { "create": "view", "viewOn": EVENTS, "pipeline": [{ "$set": { "n": 1 } }] }).await;
    for name in ["$search", "$searchMeta", "$vectorSearch", "$rankFusion", "$listSearchIndexes"] {
        let stages = bson::bson!([{ name: {} }]);
        for command in [
            aggregate(EVENTS, stages.clone()),
            aggregate("view", stages.clone()),
            aggregate("users", bson::bson!([{ "$unionWith": { "coll": EVENTS, "pipeline": &stages } }])),
            aggregate("users", bson::bson!([{ "$lookup": { "from": "view", "pipeline": &stages, "as": "found" } }])),
        ] {
            let reply = twins.scene.app.reply(command).await;
            let message = reply.text("errmsg").unwrap_or_default();
            assert_eq!(reply.code(), Some(code::NOT_SUPPORTED), "{reply}");
            assert!(message.contains(&format!("{name},")) && message.contains("mongoroll unroll"), "{message}");
        }
        // On a plain collection it is the server's to answer, whatever else the pipeline reads.
        twins.same_reply(aggregate("users", bson::bson!([{ name: {} }, { "$unionWith": EVENTS }])), &["code"]).await;
    }
}
