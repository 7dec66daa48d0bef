//! The wire protocol, frame by frame.

use bson::{Document, doc};

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, code, flag};
use crate::support::eventually;

const PLAIN: &str = "plain";

#[tokio::test]
async fn document_sequence_is_split_across_periods() {
    let scene = Scene::hourly(Server::Standalone).await;
    let mut wire = scene.wire().await;
    let documents: Vec<_> = (0..3).map(|id| doc! { "_id": id, "ts": scene.next_hour() }).collect();
    let updates = [0, 2].map(|id| doc! { "q": { "_id": id }, "u": { "$set": { "seen": true } } });
    let deletes = [doc! { "q": { "_id": 0 }, "limit": 1 }];

    wire.send(0, doc! { "insert": EVENTS }, Some(("documents", &documents))).await;
    assert_eq!(wire.receive().await.body.succeeded().number("n"), Some(3));
    assert_eq!(scene.holders(doc! {}).await.len(), 3);
    wire.send(0, doc! { "update": EVENTS }, Some(("updates", &updates))).await;
    assert_eq!(wire.receive().await.body.succeeded().number("nModified"), Some(2));
    wire.send(0, doc! { "delete": EVENTS }, Some(("deletes", &deletes))).await;
    assert_eq!(wire.receive().await.body.succeeded().number("n"), Some(1));

    assert_eq!(scene.app.ids(doc! { "seen": true }).await, [2]);
}

#[tokio::test]
async fn unacknowledged_writes_apply_in_order_and_get_no_reply() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(2).await;
    let mut wire = scene.wire().await;
    for collection in [EVENTS, PLAIN] {
        let documents = [0, 1, 2].map(|id| doc! { "_id": id, "n": 0 });
        for mut command in [
            doc! { "insert": collection, "documents": documents.to_vec(), "ordered": false },
            doc! { "update": collection, "updates": [{ "q": {}, "u": { "$inc": { "n": 1 } }, "multi": true }] },
            doc! { "delete": collection, "deletes": [{ "q": { "_id": 1 }, "limit": 1 }] },
        ] {
            command.insert("writeConcern", doc! { "w": 0 });
            wire.send(flag::MORE_TO_COME, command, None).await;
        }

        let found = wire.run(doc! { "find": collection, "projection": { "n": 1 }, "sort": { "_id": 1 } }).await;
        assert_eq!(found.batch(), [doc! { "_id": 0, "n": 1 }, doc! { "_id": 2, "n": 1 }], "in {collection}");
    }
}

#[tokio::test]
async fn checksummed_requests_are_answered() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(2).await;
    let mut wire = scene.wire().await;
    for (collection, total) in [(EVENTS, 3), (PLAIN, 1)] {
        wire.send(flag::CHECKSUM, doc! { "insert": collection }, Some(("documents", &[doc! { "_id": 9 }]))).await;
        wire.receive().await.body.succeeded();
        wire.send(flag::CHECKSUM, doc! { "find": collection }, None).await;
        assert_eq!(wire.receive().await.body.succeeded().batch().len(), total);
    }
}

#[tokio::test]
async fn request_with_a_wrong_checksum_is_not_run() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(1).await;
    let mut wire = scene.wire().await;
    let mut frame = wire.op_msg(flag::CHECKSUM, doc! { "insert": EVENTS, "documents": [{ "_id": 9 }] }, None);
    *frame.last_mut().unwrap() ^= 1;

    wire.send_bytes(&frame).await;

    assert!(!wire.try_receive().await.is_ok_and(|reply| reply.body.code().is_none()));
    assert_eq!(scene.app.ids(doc! {}).await, [0]);
}

#[tokio::test]
async fn malformed_frame_costs_only_its_own_connection() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(2).await;
    let sound = scene.wire().await.op_msg(0, doc! { "find": EVENTS, "filter": { "a": "b" } }, None);
    let (frame_length, op_code, section_kind, body_length, first_type) = (0, 12, 20, 21, 25);
    for (offset, patch) in [
        (frame_length, &3_i32.to_le_bytes()[..]),
        (frame_length, &(-1_i32).to_le_bytes()),
        (frame_length, &i32::MAX.to_le_bytes()),
        (op_code, &9999_i32.to_le_bytes()),
        (section_kind, &[7]),
        (body_length, &4000_i32.to_le_bytes()),
        (body_length, &0_i32.to_le_bytes()),
        (first_type, &[0x77]),
    ] {
        let mut frame = sound.clone();
        frame[offset..offset + patch.len()].copy_from_slice(patch);
        let mut wire = scene.wire().await;
        wire.send_bytes(&frame).await;
        let answer = wire.try_receive().await;
        assert!(!answer.is_ok_and(|reply| reply.body.number("ok") == Some(1)), "{patch:?} at {offset} was accepted");
    }

    assert_eq!(scene.app.ids(doc! {}).await, [0, 1]);
    assert!(!scene.proxy.process().stderr().contains("panicked"));
}

#[tokio::test]
async fn exhaust_cursor_streams_to_its_end() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(5).await;
    let documents: Vec<_> = (0..5).map(|id| doc! { "_id": id }).collect();
    scene.app.ok(doc! { "insert": PLAIN, "documents": documents }).await;
    let mut wire = scene.wire().await;
    for collection in [EVENTS, PLAIN] {
        let first = wire.run(doc! { "find": collection, "sort": { "_id": 1 }, "batchSize": 1 }).await;
        let more = doc! { "getMore": first.number("cursor.id"), "collection": collection, "batchSize": 1 };
        let mut previous = wire.send(flag::EXHAUST_ALLOWED, more, None).await;
        let mut rows = first.batch();
        loop {
            let message = wire.receive().await;
            assert_eq!(message.response_to, previous, "each reply answers the one before");
            assert_eq!(message.more_to_come, message.body.number("cursor.id") != Some(0), "in {collection}");
            rows.extend(message.body.batch());
            previous = message.id;
            if !message.more_to_come {
                break;
            }
        }

        let ids: Vec<_> = rows.iter().filter_map(|row| row.number("_id")).collect();
        assert_eq!(ids, [0, 1, 2, 3, 4]);
        wire.run(doc! { "ping": 1 }).await.succeeded();
    }
}

#[tokio::test]
async fn cursor_goes_on_and_is_killed_on_any_connection() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(5).await;
    let first = scene.wire().await.run(doc! { "find": EVENTS, "sort": { "_id": -1 }, "batchSize": 1 }).await;
    let id = first.number("cursor.id").unwrap();
    let more = doc! { "getMore": id, "collection": EVENTS, "batchSize": 1 };

    let next = scene.wire().await.run(more.clone()).await;
    let killed = scene.wire().await.run(doc! { "killCursors": EVENTS, "cursors": [id] }).await;

    assert_eq!(next.number("cursor.nextBatch.0._id"), Some(3));
    assert_eq!(killed.list("cursorsKilled"), [id.into()]);
    assert_eq!(scene.wire().await.run(more).await.code(), Some(code::CURSOR_NOT_FOUND));
}

#[tokio::test]
async fn killed_cursor_leaves_none_open_upstream() {
    let scene = Scene::hourly(Server::Standalone).await;
    for _ in 0..3 {
        let documents = vec![doc! { "ts": scene.next_hour(), "n": 0 }; 3_000];
        scene.app.ok(doc! { "insert": EVENTS, "documents": documents }).await;
    }
    let admin = scene.direct.client().database("admin");
    let open_upstream = async || {
        let ours = doc! { "type": "idleCursor", "ns": { "$regex": format!("^{}\\.", scene.name()) } };
        let pipeline = [doc! { "$currentOp": { "idleCursors": true, "allUsers": true } }, doc! { "$match": ours }];
        admin.rows(doc! { "aggregate": 1, "pipeline": pipeline.to_vec(), "cursor": {} }).await.len()
    };
    let mut wire = scene.wire().await;
    let first = wire.run(doc! { "find": EVENTS, "sort": { "n": 1 }, "batchSize": 2 }).await;
    assert!(open_upstream().await > 0);

    wire.run(doc! { "killCursors": EVENTS, "cursors": [first.number("cursor.id")] }).await.succeeded();

    eventually("no cursor is open upstream", async || open_upstream().await == 0).await;
}

#[tokio::test]
async fn large_documents_are_merged_into_replies_that_fit() {
    const MEGABYTE: usize = 1 << 20;
    let scene = Scene::hourly(Server::Standalone).await;
    for id in 0..3 {
        scene
            .app
            .insert(doc! { "_id": id, "ts": scene.next_hour(), "body": "x".repeat(9 * MEGABYTE) })
            .await
            .succeeded();
    }

    let replies = scene.app.session().await.drain(doc! { "find": EVENTS, "sort": { "_id": -1 } }).await;

    let ids: Vec<_> = replies.iter().flat_map(Document::batch).filter_map(|row| row.number("_id")).collect();
    assert_eq!(ids, [2, 1, 0]);
    assert!(replies.iter().all(|reply| reply.batch().len() <= 1), "two such documents exceed 16 MB");
}
