//! A `getMore` that the database refuses without running it is repeated by the driver, and must lose nothing.

use bson::{Document, doc};
use mongodb::Database;

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, Wire};
use crate::support::{Spec, eventually};

const REAUTHENTICATE: i64 = 391;
const OVERLOADED: i64 = 462;

/// The `data` of a `failCommand` that refuses these commands of a [`Reader`].
fn failure(commands: &[&str], code: i64) -> Document {
    let mut data = doc! { "failCommands": commands, "appName": "reader", "errorCode": code };
    if code == OVERLOADED {
        data.insert("errorLabels", ["SystemOverloadedError", "RetryableError"].as_slice());
    }
    data
}

/// A client whose `getMore`s meet a fail point, and which repeats them as a driver would.
struct Reader {
    wire: Wire,
    admin: Database,
    refusals: usize,
}

impl Reader {
    async fn new(scene: &Scene) -> Self {
        let mut wire = scene.wire().await;
        let client = doc! {
            "application": { "name": "reader" },
            "driver": { "name": "test", "version": "1" },
            "os": { "type": "any" },
        };
        wire.run(doc! { "hello": 1, "client": client }).await.succeeded();
        Reader { wire, admin: scene.direct.client().database("admin"), refusals: 0 }
    }

    /// The next batch, for which the database first admits only `admitted` backend commands.
    async fn more(&mut self, cursor: i64, code: i64, admitted: i32) -> Document {
        let data = failure(&["find", "aggregate", "getMore"], code);
        let more = doc! { "getMore": cursor, "collection": EVENTS, "batchSize": 5 };
        self.admin.ok(doc! { "configureFailPoint": "failCommand", "mode": { "skip": admitted }, "data": data }).await;
        let reply = self.wire.run(more.clone()).await;
        self.admin.ok(doc! { "configureFailPoint": "failCommand", "mode": "off" }).await;
        if reply.code().is_none() {
            return reply;
        }
        assert_eq!((reply.code(), reply.has_label("RetryableError")), (Some(code), code == OVERLOADED), "{reply}");
        self.refusals += 1;
        self.wire.run(more).await.succeeded()
    }
}

#[tokio::test]
async fn repeated_get_more_loses_and_doubles_nothing() {
    let scene = Scene::hourly(Server::Private(Spec::replica_set(1))).await;
    let mut reader = Reader::new(&scene).await;
    for period in 0..4 {
        let ts = scene.next_hour();
        let rows: Vec<_> =
            (period * 4..period * 4 + 4).map(|id| doc! { "_id": id, "ts": ts, "n": id * 5 % 16 }).collect();
        scene.store_apart(&rows).await;
    }
    scene.settled().await;

    for command in [
        doc! { "find": EVENTS, "batchSize": 1 },
        doc! { "find": EVENTS, "sort": { "n": 1 }, "batchSize": 1, "skip": 1, "limit": 14 },
        doc! { "find": EVENTS, "filter": { "_id": { "$in": [1, 2, 6, 9, 14] } }, "batchSize": 0 },
        doc! { "aggregate": EVENTS, "pipeline": [{ "$sort": { "n": -1 } }], "cursor": { "batchSize": 2 } },
    ] {
        let expected = scene.app.rows(command.clone()).await;
        for (code, admitted) in [(OVERLOADED, 0), (REAUTHENTICATE, 0), (REAUTHENTICATE, 1), (REAUTHENTICATE, 2)] {
            let mut reply = reader.wire.run(command.clone()).await.succeeded();
            let mut rows = reply.batch();
            while let Some(cursor) = reply.number("cursor.id").filter(|id| *id != 0) {
                reply = reader.more(cursor, code, admitted).await;
                rows.extend(reply.batch());
            }
            assert_eq!(rows, expected, "{command}, {code} after {admitted} commands");
        }
    }
    assert!(reader.refusals >= 8, "only {} requests were refused", reader.refusals);

    admitted_request_outlasts_a_refused_batch(&scene, &mut reader).await;
    stream_goes_on(&scene, &mut reader).await;
}

/// A long skip under a filter needs a second backend batch before the client has a cursor to repeat a `getMore` on.
async fn admitted_request_outlasts_a_refused_batch(scene: &Scene, reader: &mut Reader) {
    let rows: Vec<_> = (1000..2200).map(|id| doc! { "_id": id, "n": id }).collect();
    scene.app.ok(doc! { "insert": EVENTS, "documents": rows }).await;
    // The rows that are skipped do not fit one batch.
    scene
        .events()
        .update_many(doc! { "_id": { "$gte": 1000 } }, doc! { "$set": { "pad": "x".repeat(16_000) } })
        .await
        .unwrap();
    let data = failure(&["getMore"], OVERLOADED);
    let armed =
        reader.admin.ok(doc! { "configureFailPoint": "failCommand", "mode": { "times": 1 }, "data": data }).await;

    let reply = reader
        .wire
        .run(doc! { "find": EVENTS, "filter": { "n": { "$gte": 0 } }, "sort": { "_id": -1 }, "skip": 1100, "limit": 1 })
        .await;

    let off = reader.admin.ok(doc! { "configureFailPoint": "failCommand", "mode": "off" }).await;
    assert_eq!(off.number("count"), armed.number("count").map(|count| count + 1), "nothing was refused");
    assert_eq!(reply.succeeded().number("cursor.firstBatch.0.n"), Some(1099));
}

/// The refused command is in turn the stream's own `getMore`, each lookup of a moved document, and the client's stages.
async fn stream_goes_on(scene: &Scene, reader: &mut Reader) {
    let last = scene.app.insert(doc! { "_id": "last" }).await.get_timestamp("operationTime").unwrap();
    let start = bson::Timestamp { increment: last.increment + 1, ..last };
    for id in [0, 4] {
        scene.app.update_one(doc! { "_id": id }, doc! { "$set": { "n": 100 } }).await.succeeded();
        scene.app.update_one(doc! { "_id": id }, doc! { "$set": { "ts": scene.next_hour() } }).await.succeeded();
    }
    let watch = doc! {
        "aggregate": EVENTS,
        "pipeline": [
            { "$changeStream": { "fullDocument": "updateLookup", "startAtOperationTime": start } },
            { "$match": { "operationType": "update" } },
        ],
        "cursor": { "batchSize": 0 },
    };
    for (code, admitted) in [(OVERLOADED, 0)].into_iter().chain((0..4).map(|admitted| (REAUTHENTICATE, admitted))) {
        let (refusals, mut events) = (reader.refusals, Vec::new());
        let cursor = reader.wire.run(watch.clone()).await.succeeded().number("cursor.id").unwrap();
        eventually("all updates have come", async || {
            events.extend(reader.more(cursor, code, admitted).await.batch());
            events.len() >= 4
        })
        .await;
        let found: Vec<_> =
            events.iter().map(|event| ["_id", "n"].map(|key| event.number(&format!("fullDocument.{key}")))).collect();
        assert_eq!(found, [0, 0, 4, 4].map(|id| [Some(id), Some(100)]), "{code} after {admitted} commands");
        assert!(reader.refusals > refusals, "nothing was refused after {admitted} commands");
    }
}
