//! The stand-in for DocumentDB itself: what passes through it proves nothing unless it refuses.

use bson::{Document, doc};
use mongodb::Database;
use tokio::sync::OnceCell;

use crate::fixture::{Commands, EVENTS, Reply, Wire, code};
use crate::support::gateway::{Gateway, Version};
use crate::support::{Spec, Upstream, eventually};

/// A gateway of the test's own, and a database behind it.
async fn start(version: Version, database: &str) -> (Gateway, Database) {
    static UPSTREAM: OnceCell<Upstream> = OnceCell::const_new();
    let gateway = Gateway::start(UPSTREAM.get_or_init(|| Upstream::start(Spec::AUTHENTICATED)).await, version);
    let database = gateway.client().await.database(database);
    (gateway, database)
}

fn aggregate(stages: &[Document]) -> Document {
    doc! { "aggregate": EVENTS, "pipeline": stages, "cursor": {} }
}

#[tokio::test]
async fn gateway_names_itself_as_the_only_member() {
    let (gateway, database) = start(Version::V5_0, "hello").await;
    let mut wire = Wire::connect(gateway.address(), "admin").await.expect("connect");
    wire.send_legacy(doc! { "isMaster": 1, "compression": ["zlib"] }).await;
    let hello = wire.receive().await.body.succeeded();
    assert_eq!(hello.list("hosts"), [gateway.address().into()]);
    assert_eq!(hello.number("maxWireVersion"), Some(13));
    assert!(["topologyVersion", "$clusterTime", "compression"].iter().all(|field| !hello.contains_key(field)));
    assert_eq!(database.ok(doc! { "buildInfo": 1 }).await.text("version"), Some("5.0.0"));
    assert_eq!(database.ok(doc! { "getEngineVersion": 1 }).await.text("engineVersion"), Some("3.0.17983"));

    let address = gateway.address().to_owned();
    drop(gateway);
    // A child that another test is starting holds the listener until it executes.
    eventually("it has stopped listening", async || Wire::connect(&address, "admin").await.is_err()).await;
}

#[tokio::test]
async fn unsupported_commands_are_refused_and_listed() {
    let (gateway, database) = start(Version::V5_0, "refused").await;
    let nested = [doc! { "$match": { "$or": [{ "$expr": { "$not": { "$isNumber": "$a" } } }] } }];
    let refused = [
        (303, doc! { "validate": EVENTS }),
        (303, doc! { "create": "signals", "capped": true, "size": 4096 }),
        (303, doc! { "collMod": EVENTS, "validator": { "$expr": false } }),
        (303, doc! { "find": EVENTS, "projection": { "key": { "$meta": "sortKey" } } }),
        (303, doc! { "find": EVENTS, "hint": { "$natural": -1 } }),
        (303, doc! { "explain": { "find": EVENTS, "collation": { "locale": "simple" } } }),
        (303, doc! { "update": EVENTS, "updates": [{ "q": {}, "u": [{ "$addFields": { "a": 1 } }] }] }),
        (303, doc! { "listCollections": 1, "filter": { "type": "view" } }),
        (303, doc! { "createIndexes": EVENTS, "indexes": [{ "key": { "a": 1 }, "name": "a".repeat(256) }] }),
        (303, aggregate(&[doc! { "$project": { "a": "$$CURRENT.a" } }])),
        (304, aggregate(&[doc! { "$unionWith": "other" }])),
        (305, aggregate(&[doc! { "$lookup": { "from": "other", "as": "rows", "pipeline": &nested[..] } }])),
        (301, doc! { "insert": EVENTS, "documents": [{}], "txnNumber": 1_i64 }),
    ];
    for (code, command) in &refused {
        assert_eq!(database.reply(command.clone()).await.code(), Some(*code), "{command}");
    }
    // A driver sends statements as a document sequence.
    let deletion = database.collection::<Document>(EVENTS).delete_many(doc! { "$where": "true" }).await;
    assert!(deletion.is_err());
    let refusals = gateway.refusals();
    assert_eq!(refusals.len(), refused.len() + 1);
    assert_eq!(refusals[refused.len()].command.text("deletes.0.q.$where"), Some("true"));
}

#[tokio::test]
async fn data_that_looks_like_an_operator_passes() {
    let (gateway, database) = start(Version::V5_0, "data").await;
    database.insert(doc! { "_id": 1, "a": { "$round": 1 }, "b": "$$REMOVE" }).await.succeeded();
    assert_eq!(database.ids(doc! { "a": { "$eq": { "$round": 1 } }, "b": "$$REMOVE" }).await, [1]);
    let rows = database.rows(aggregate(&[doc! { "$project": { "a": { "$literal": { "$isNumber": 1 } } } }])).await;
    assert_eq!(rows, [doc! { "_id": 1, "a": { "$isNumber": 1 } }]);
    assert_eq!(gateway.refusals(), []);
}

#[tokio::test]
async fn later_versions_take_more() {
    let expected = [(Version::V8_0, [None, Some(304)]), (Version::V8_0_3, [None, None])];
    for (version, codes) in expected {
        let (_gateway, database) = start(version, "versions").await;
        for (stage, code) in [doc! { "$unset": "a" }, doc! { "$unionWith": "other" }].into_iter().zip(codes) {
            assert_eq!(database.reply(aggregate(&[stage])).await.code(), code, "{version:?}");
        }
    }
}

#[tokio::test]
async fn replies_lack_the_details_that_only_mongodb_gives() {
    let (_gateway, database) = start(Version::V5_0, "details").await;
    database.ok(doc! { "create": EVENTS, "validator": { "$jsonSchema": { "required": ["a"] } } }).await;
    database.insert(doc! { "_id": 1, "a": 1 }).await.succeeded();
    let failures = [
        (doc! { "_id": 2 }, 121, "Document failed validation"),
        (doc! { "_id": 1, "a": 1 }, 11000, "E11000 duplicate key error collection: events index: _id_"),
    ];
    for (document, code, message) in failures {
        let error = doc! { "index": 0, "code": code, "errmsg": message };
        assert_eq!(database.insert(document).await.list("writeErrors"), [error.into()]);
    }
    let listed = database.rows(doc! { "listCollections": 1 }).await;
    assert_eq!(listed[0].at("info"), Some(&doc! { "readOnly": false }.into()));
}

#[tokio::test]
async fn thirty_first_cursor_is_refused_until_one_closes() {
    let (gateway, database) = start(Version::V5_0, "cursors").await;
    database.insert(doc! {}).await.succeeded();
    let (mut session, find) = (database.session().await, doc! { "find": EVENTS, "batchSize": 0 });
    let mut cursors = Vec::new();
    for _ in 0..30 {
        cursors.push(session.run(find.clone()).await.number("cursor.id").expect("a cursor"));
    }
    assert_eq!(session.run(find.clone()).await.code(), Some(code::BAD_VALUE));
    database.run_command(doc! { "killCursors": EVENTS, "cursors": [cursors[0]] }).await.expect("kill a cursor");
    session.run(doc! { "getMore": cursors[1], "collection": EVENTS }).await.succeeded();
    assert_eq!(gateway.open_cursors(), 28);
    session.run(find).await.succeeded();
}

#[tokio::test]
async fn transaction_has_no_cursors_and_no_missing_collections() {
    let (_gateway, database) = start(Version::V5_0, "transactions").await;
    database.insert(doc! { "_id": 1 }).await.succeeded();
    let mut session = database.session().await;
    for refused in [doc! { "find": "missing" }, doc! { "find": EVENTS, "batchSize": 1 }] {
        session.begin();
        session.run(doc! { "insert": EVENTS, "documents": [{ "_id": 2 }] }).await.succeeded();
        assert_eq!(session.drain(refused).await.last().and_then(Reply::code), Some(303));
        assert_eq!(session.commit().await.code(), Some(code::NO_SUCH_TRANSACTION));
    }
    session.begin();
    session.run(doc! { "insert": EVENTS, "documents": [{ "_id": 3 }] }).await.succeeded();
    session.commit().await.succeeded();
    assert_eq!(database.ids(doc! {}).await, [1, 3]);
}

#[tokio::test]
async fn update_of_many_changes_all_or_none() {
    let (_gateway, database) = start(Version::V5_0, "atomic").await;
    database.ok(doc! { "insert": EVENTS, "documents": [{ "_id": 0, "n": 0 }, { "_id": 1, "n": "one" }] }).await;
    let count_up = |filter: Document| doc! { "q": filter, "u": { "$inc": { "n": 1 } }, "multi": true };
    let reply =
        database.reply(doc! { "update": EVENTS, "updates": [count_up(doc! { "_id": 0 }), count_up(doc! {})] }).await;
    assert_eq!((reply.number("n"), reply.number("writeErrors.0.index")), (Some(1), Some(1)));
    assert_eq!(database.ids(doc! { "n": 1 }).await, [0]);
}

#[tokio::test]
async fn stream_has_only_the_events_of_collections_that_were_switched_on() {
    let (_gateway, database) = start(Version::V5_0, "streams").await;
    let admin = database.client().database("admin");
    let switch_on = async |name: &str| {
        admin.ok(doc! { "modifyChangeStreams": 1, "database": "streams", "collection": name, "enable": true }).await
    };
    let watch = doc! { "aggregate": 1, "pipeline": [{ "$changeStream": {} }], "cursor": {} };
    assert_eq!(database.reply(watch.clone()).await.code(), Some(136));
    switch_on("other").await;
    let list = doc! { "aggregate": 1, "pipeline": [{ "$listChangeStreams": 1 }], "cursor": {} };
    assert_eq!(admin.rows(list).await, [doc! { "database": "streams", "collection": "other" }]);

    let (mut reader, mut writer) = (database.session().await, database.session().await);
    let stream = reader.run(watch).await.number("cursor.id").expect("a cursor");
    database.insert(doc! { "_id": 1 }).await.succeeded();
    switch_on(EVENTS).await;
    writer.begin();
    writer.run(doc! { "insert": EVENTS, "documents": [{ "_id": 2 }] }).await.succeeded();
    writer.commit().await.succeeded();
    let mut events = Vec::new();
    eventually("an event arrives", async || {
        events = reader.run(doc! { "getMore": stream, "collection": "$cmd.aggregate" }).await.succeeded().batch();
        !events.is_empty()
    })
    .await;
    assert_eq!(events[0].number("documentKey._id"), Some(2));
    assert_eq!(events[0].get("txnNumber"), None);
}
