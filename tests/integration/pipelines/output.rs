//! `$merge` and `$out` into a rolling collection. The differential harness covers their modes.

use std::cell::Cell;

use bson::{Document, doc};

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, Twins, code, hours_ago};
use crate::support::eventually;

const ROLLUPS: &str = "rollups";

fn aggregate(collection: &str, pipeline: impl Into<Vec<Document>>) -> Document {
    doc! { "aggregate": collection, "pipeline": pipeline.into(), "cursor": {} }
}

/// The recipe in the manual.
#[tokio::test]
async fn hourly_rollups_go_to_a_collection_that_rolls_under_its_own_rule() {
    let scene = Scene::configured(Server::ReplicaSet, |config, database| {
        let rollups = [("time_field", "_id.hour"), ("retention", "400d"), ("period", "1d")];
        config.rule(&format!("{database}.{EVENTS}"), HOURLY).rule(&format!("{database}.{ROLLUPS}"), &rollups)
    })
    .await;
    let plain = scene.direct.client().database(&format!("{}_plain", scene.name()));
    let twins = Twins { scene, plain };
    let group = doc! { "_id": { "hour": { "$dateTrunc": { "date": "$ts", "unit": "hour" } }, "page": "$page" }, "views": { "$sum": 1 } };
    let rollup =
        aggregate(EVENTS, [doc! { "$group": group }, doc! { "$merge": { "into": ROLLUPS, "whenMatched": "replace" } }]);
    for hours in [100, 70, 100, 40] {
        let events = ["a", "b", "a"].map(|page| doc! { "ts": hours_ago(hours), "page": page });
        twins.both(doc! { "insert": EVENTS, "documents": events.to_vec() }).await;
        twins.both(rollup.clone()).await;
        twins.same_rows(doc! { "find": ROLLUPS, "sort": { "_id": 1 } }).await;
    }
    let stored = twins.scene.direct.collections().await;
    assert!(stored.iter().any(|name| name.starts_with("rollups_p")), "{stored:?}");
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn merge_of_many_batches_into_itself_changes_each_document_once() {
    const COUNT: i32 = 10_400;
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.store_apart(&(0..200).map(|id| doc! { "_id": id, "ts": hours_ago(300), "n": 0 }).collect::<Vec<_>>()).await;
    scene.store_apart(&[doc! { "_id": 200, "ts": hours_ago(299), "n": 0 }]).await;
    let numbers =
        [doc! { "$limit": 1 }, doc! { "$project": { "id": { "$range": [201, COUNT] } } }, doc! { "$unwind": "$id" }];
    let rows = doc! { "$replaceWith": { "_id": "$id", "ts": hours_ago(299), "n": 0 } };
    let insert = doc! { "$merge": { "into": EVENTS, "whenMatched": "fail" } };
    scene.app.ok(aggregate(EVENTS, [&numbers[..], &[rows, insert]].concat())).await;

    // Each new document is one that the cursor has yet to come to.
    let copy = doc! { "$set": { "_id": { "$add": ["$_id", COUNT] }, "n": { "$add": ["$n", 1] } } };
    scene.app.ok(aggregate(EVENTS, [copy, doc! { "$merge": { "into": EVENTS, "whenMatched": "fail" } }])).await;

    let counts = [doc! { "$group": { "_id": "$n", "count": { "$sum": 1 } } }, doc! { "$sort": { "_id": 1 } }];
    let expected = [0, 1].map(|n| doc! { "_id": n, "count": COUNT });
    assert_eq!(scene.app.rows(aggregate(EVENTS, counts)).await, expected);
}

#[tokio::test]
async fn large_merge_changes_each_match_once_also_if_a_row_fails() {
    let twins = Twins::empty(Server::Authenticated).await;
    for (period, hours) in [100, 99, 98].into_iter().enumerate() {
        let ids = (period as i32..240).step_by(3);
        let documents: Vec<_> = ids.map(|id| doc! { "_id": id, "ts": hours_ago(hours), "n": 1 }).collect();
        twins.scene.store_apart(&documents).await;
        twins.plain.ok(doc! { "insert": EVENTS, "documents": documents }).await;
    }
    twins.scene.settled().await;
    twins
        .both(doc! { "insert": "rows", "documents": (0..260).map(|id| doc! { "_id": id, "n": 1 }).collect::<Vec<_>>() })
        .await;
    let merge = |sum: Document| {
        aggregate("rows", [doc! { "$merge": { "into": EVENTS, "whenMatched": [{ "$set": { "n": sum } }] } }])
    };

    twins.both(merge(doc! { "$add": ["$n", "$$new.n"] })).await;
    twins.same_rows(doc! { "find": EVENTS, "sort": { "_id": 1 } }).await;
    let oplog = twins.plain.client().database("local");
    let together = doc! { "o.applyOps": { "$size": 260 }, "o.applyOps.ns": { "$regex": format!("^{}_p", twins.scene.namespace()) } };
    assert_eq!(oplog.ok(doc! { "count": "oplog.rs", "query": together }).await.number("n"), Some(1));

    let fails_once = doc! { "$add": ["$n", { "$divide": [1, { "$subtract": ["$_id", 130] }] }] };
    twins.same_reply(merge(fails_once), &["code", "errmsg"]).await;
    twins.same_rows(doc! { "find": EVENTS, "sort": { "_id": 1 } }).await;
}

#[tokio::test]
async fn out_keeps_the_definition_and_changes_nothing_if_it_fails() {
    let twins = Twins::filled(Server::Authenticated).await;
    let (app, scene) = (&twins.scene.app, &twins.scene);
    // The rule keeps more than this TTL, so the base has it disabled.
    let indexes = [
        doc! { "key": { "n": 1 }, "name": "n", "unique": true },
        doc! { "key": { "ts": 1 }, "name": "ts", "expireAfterSeconds": 2_000_000 },
    ];
    twins.both(doc! { "createIndexes": EVENTS, "indexes": indexes.to_vec() }).await;
    let out = |n: Document| aggregate("users", [doc! { "$set": n }, doc! { "$out": EVENTS }]);

    twins.same_reply(out(doc! { "n": 1 }), &["code", "keyValue"]).await;
    twins.same_rows(doc! { "find": EVENTS }).await;

    let mut stream = app.session().await;
    let opened = stream.run(aggregate(EVENTS, [doc! { "$changeStream": {} }])).await.succeeded();
    twins.both(out(doc! { "n": "$_id", "ts": hours_ago(50) })).await;
    twins.same_rows(doc! { "find": EVENTS }).await;
    twins.same_rows(doc! { "listIndexes": EVENTS }).await;
    eventually("the periods have gone", async || scene.direct.collections().await == [EVENTS, "users"]).await;
    let more = doc! { "getMore": opened.number("cursor.id"), "collection": EVENTS };
    let mut events = Vec::new();
    while events.len() < 2 {
        events.extend(stream.run(more.clone()).await.succeeded().batch());
    }
    assert_eq!(
        events.iter().map(|event| event.text("operationType")).collect::<Vec<_>>(),
        [Some("rename"), Some("invalidate")]
    );

    scene.store_apart(&[doc! { "_id": 50, "n": 50, "ts": hours_ago(2) }]).await;
    assert_eq!(app.insert(doc! { "n": 1 }).await.code(), Some(code::DUPLICATE_KEY));
}

#[tokio::test]
async fn no_read_mixes_the_periods_with_the_collection_that_replaces_an_adopted_base() {
    let check = async |is_rename: bool| {
        let mut scene = Scene::without_rules(Server::ReplicaSet).await;
        scene.app.insert(doc! { "_id": 0, "ts": hours_ago(1) }).await.succeeded();
        let config = scene.config_with(HOURLY);
        config.run_ok(&["apply", "--yes"]).await;
        scene.restart_proxy(config).await;
        scene.store_apart(&[1, 2].map(|id| doc! { "_id": id, "ts": hours_ago(0) })).await;
        let (_proxy, other) = scene.another_proxy(&scene.config).await;

        let is_replaced = Cell::new(false);
        let replace = async {
            scene.app.ok(aggregate(EVENTS, [doc! { "$out": if is_rename { "copy" } else { EVENTS } }])).await;
            if is_rename {
                let (from, to) = (format!("{}.copy", scene.name()), scene.namespace());
                let admin = scene.app.client().database("admin");
                admin.ok(doc! { "renameCollection": from, "to": to, "dropTarget": true }).await;
            }
            is_replaced.set(true);
        };
        let read = async {
            while !is_replaced.get() {
                // A plain collection, too, can fail a read that its replacement overtakes.
                let reply = other.reply(doc! { "find": EVENTS }).await;
                assert!(reply.code() == Some(175) || reply.batch().len() == 3, "{reply}");
            }
        };
        tokio::join!(replace, read);
    };
    tokio::join!(check(false), check(true));
}

#[tokio::test]
async fn output_that_the_server_would_refuse_has_no_effect() {
    let twins = Twins::filled(Server::Authenticated).await;
    let merge = |options: Document| aggregate("users", [doc! { "$merge": options }]);
    let mut linearizable = merge(doc! { "into": EVENTS });
    linearizable.insert("readConcern", doc! { "level": "linearizable" });
    for command in [
        merge(doc! { "into": EVENTS, "on": "user" }),
        merge(doc! { "into": EVENTS, "whenMatched": "guess" }),
        merge(doc! { "into": EVENTS, "let": { "a": 1 } }),
        aggregate("users", [doc! { "$unknown": 1 }, doc! { "$out": EVENTS }]),
        linearizable,
    ] {
        twins.same_reply(command, &["code", "codeName"]).await;
    }
    twins.scene.upstream.create_user(twins.scene.name(), "reader", &["read"]).await;
    let (reader, mut session) = (twins.scene.as_user(Some("reader")).await, twins.scene.app.session().await);
    for stage in [doc! { "$out": EVENTS }, doc! { "$merge": EVENTS }] {
        assert_eq!(reader.reply(aggregate("users", [stage.clone()])).await.code(), Some(code::UNAUTHORIZED));
        session.begin();
        assert_eq!(
            session.run(aggregate(EVENTS, [stage])).await.text("codeName"),
            Some("OperationNotSupportedInTransaction")
        );
        session.abort().await;
    }
    twins.same_rows(doc! { "find": EVENTS }).await;
}

#[tokio::test]
async fn rows_are_stamped_as_inserts_are() {
    let scene = Scene::with_rule(Server::Standalone, &[HOURLY, &[("stamp", "true")]].concat()).await;
    scene.app.ok(doc! { "insert": "users", "documents": [{ "_id": 1 }, { "_id": 2 }] }).await;
    let by_pipeline = doc! { "$merge": { "into": EVENTS, "whenMatched": [{ "$set": { "n": 1 } }] } };
    for stage in [by_pipeline, doc! { "$out": EVENTS }] {
        scene.app.ok(aggregate("users", [stage])).await;
        assert_eq!(scene.app.ids(doc! { "ts": { "$gt": hours_ago(1) } }).await, [1, 2]);
    }
}
