//! Client transactions across periods and plain collections.

use std::time::{Duration, Instant};

use bson::{Document, doc};

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, Session, code};
use crate::support::eventually;

fn increment(id: i32) -> Document {
    doc! { "update": EVENTS, "updates": [{ "q": { "_id": id }, "u": { "$inc": { "n": 1 } } }] }
}

fn insert(document: Document) -> Document {
    doc! { "insert": EVENTS, "documents": [document] }
}

/// A transaction that has run one command.
async fn started(scene: &Scene, command: Document) -> Session {
    let mut session = scene.app.session().await;
    session.begin();
    session.run(command).await.succeeded();
    session
}

async fn three_periods() -> Scene {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.fill(3).await;
    scene.app.ok(doc! { "create": "plain" }).await;
    // A transaction that meets a fence is told to start again.
    scene.settled().await;
    scene
}

#[tokio::test]
async fn transaction_reads_its_writes_and_shows_all_or_none() {
    let scene = three_periods().await;
    for commit in [false, true] {
        let mut session = started(&scene, doc! { "insert": "plain", "documents": [{}] }).await;
        for command in [increment(0), increment(2), insert(doc! { "_id": 3, "n": 1, "ts": scene.next_hour() })] {
            session.run(command).await.succeeded();
        }
        assert_eq!(session.rows(doc! { "find": EVENTS, "filter": { "n": 1 }, "batchSize": 1 }).await.len(), 3);
        assert_eq!(scene.app.find(doc! { "n": 1 }).await, []);

        if commit { session.commit().await } else { session.abort().await }.succeeded();

        assert_eq!(scene.app.ids(doc! { "n": 1 }).await, if commit { &[0, 2, 3][..] } else { &[] });
        assert_eq!(scene.app.rows(doc! { "find": "plain" }).await.len(), usize::from(commit));
    }
}

#[tokio::test]
async fn cursor_that_begins_a_transaction_with_a_read_concern_reaches_every_period() {
    let scene = three_periods().await;
    let mut session = scene.app.session().await;
    session.begin();
    let find = doc! { "find": EVENTS, "batchSize": 1, "readConcern": { "level": "majority" } };
    assert_eq!(session.rows(find).await.len(), 3);
    session.commit().await.succeeded();
}

#[tokio::test]
async fn conflict_in_a_closed_period_is_transient() {
    let scene = three_periods().await;
    let mut first = started(&scene, increment(0)).await;
    let mut second = started(&scene, increment(1)).await;

    let conflict = second.run(increment(0)).await;

    assert!(conflict.code() == Some(code::WRITE_CONFLICT) && conflict.is_transient(), "{conflict}");
    first.commit().await.succeeded();
    assert_eq!(scene.app.ids(doc! { "n": 1 }).await, [0]);
}

#[tokio::test]
async fn duplicate_in_a_closed_period_aborts_the_transaction() {
    let scene = three_periods().await;
    let mut session = started(&scene, increment(1)).await;

    assert_eq!(session.run(insert(doc! { "_id": 0 })).await.code(), Some(code::DUPLICATE_KEY));

    assert_eq!(session.commit().await.code(), Some(code::NO_SUCH_TRANSACTION));
    assert_eq!(scene.app.find(doc! { "n": 1 }).await, []);
}

#[tokio::test]
async fn two_transactions_cannot_insert_one_key_on_either_side_of_a_roll() {
    let scene = three_periods().await;
    // Its snapshot is older than the roll and than the other's insert.
    let mut early = started(&scene, doc! { "find": "plain" }).await;
    scene.spread([doc! { "_id": 3 }]).await;
    scene.settled().await;
    let mut late = started(&scene, insert(doc! { "_id": 9, "by": "late" })).await;
    late.commit().await.succeeded();

    let refusal = early.run(insert(doc! { "_id": 9, "by": "early" })).await;

    assert!(refusal.is_transient(), "{refusal}");
    early.abort().await;
    assert_eq!(scene.app.ids(doc! { "_id": 9 }).await, [9]);
}

#[tokio::test]
async fn transaction_keeps_its_snapshot_across_a_roll_and_a_move() {
    let scene = three_periods().await;
    let before = scene.app.find(doc! {}).await;
    let mut session = started(&scene, doc! { "find": "plain" }).await;

    scene.app.insert(doc! { "_id": 3, "ts": scene.next_hour() }).await.succeeded();
    scene.app.update_one(doc! { "_id": 0 }, doc! { "$set": { "ts": scene.next_hour() } }).await.succeeded();
    scene.events().delete_one(doc! { "_id": 2 }).await.unwrap();

    let reply = session.run(doc! { "find": EVENTS, "sort": { "_id": 1 } }).await;
    assert!(reply.is_transient() || reply.batch() == before, "{reply}");
    session.abort().await;
}

#[tokio::test]
async fn long_transaction_delays_the_roll_but_stalls_no_writer() {
    let scene = three_periods().await;
    let open = scene.home(2).await;
    let mut long = started(&scene, insert(doc! { "_id": 3 })).await;

    for id in 10..14 {
        let began = Instant::now();
        scene.app.insert(doc! { "_id": id, "ts": scene.next_hour() }).await.succeeded();
        assert!(began.elapsed() < Duration::from_secs(5), "an insert took {:?}", began.elapsed());
    }

    assert_eq!(scene.app.insert(doc! { "_id": 10 }).await.code(), Some(code::DUPLICATE_KEY));
    long.commit().await.succeeded();
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1, 2, 3, 10, 11, 12, 13]);
    let time = scene.next_hour();
    eventually("rolling goes on", async || {
        scene.app.insert(doc! { "ts": time }).await.succeeded();
        scene.holders(doc! { "ts": time }).await.iter().any(|period| *period > open)
    })
    .await;
}

#[tokio::test]
async fn drivers_transaction_helper_changes_times_and_keys_in_closed_periods() {
    let scene = three_periods().await;
    scene.app.create_index("key", doc! { "key": { "key": 1 }, "unique": true, "sparse": true }).await.succeeded();
    let (events, time) = (scene.events(), scene.next_hour());
    let mut session = scene.app.client().start_session().await.unwrap();

    let committed = session.start_transaction().and_run2(async move |session| {
        events
            .update_one(doc! { "_id": 0 }, doc! { "$set": { "ts": time }, "$inc": { "n": 1 } })
            .session(&mut *session)
            .await?;
        events
            .update_one(doc! { "_id": 1 }, doc! { "$set": { "key": 7 }, "$inc": { "n": 1 } })
            .session(&mut *session)
            .await
    });
    committed.await.unwrap();

    assert_eq!(scene.app.ids(doc! { "ts": time, "n": 1 }).await, [0]);
    assert_eq!(scene.app.ids(doc! { "key": 7, "n": 1 }).await, [1]);
    assert_eq!(scene.app.insert(doc! { "key": 7 }).await.code(), Some(code::DUPLICATE_KEY));
}
