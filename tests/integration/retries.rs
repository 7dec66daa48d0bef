//! A retried write applies once and returns its first result.

use bson::{Document, doc};

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, Wire, code, hours_ago, new_session_id};
use crate::support::Spec;

const OWN_SERVER: Server = Server::Private(Spec::replica_set(1));

/// Writes on four filled periods, each of which would do harm if it applied twice, with the
/// field that holds its result and what that must be.
fn writes(scene: &Scene) -> Vec<(Document, &'static str, i64)> {
    let increment = |id: i32| doc! { "q": { "_id": id }, "u": { "$inc": { "n": 1 } } };
    let upsert = doc! { "q": { "_id": 20, "n": 0 }, "u": { "$inc": { "n": 1 } }, "upsert": true };
    let documents: Vec<_> = (10..12).map(|id| doc! { "_id": id, "n": 0, "ts": scene.next_hour() }).collect();
    let touch = doc! { "$inc": { "n": 1 }, "$set": { "ts": hours_ago(1) } };
    let writes = [
        (doc! { "insert": EVENTS, "documents": documents }, "n", 2),
        (doc! { "update": EVENTS, "updates": [increment(0), increment(1), increment(0)] }, "nModified", 3),
        (doc! { "update": EVENTS, "updates": [increment(99), upsert] }, "upserted.0.index", 1),
        (doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": { "$in": [2, 3] } }, "limit": 1 }] }, "n", 1),
        (doc! { "findAndModify": EVENTS, "query": { "_id": 1 }, "update": touch }, "value.n", 1),
    ];
    let retryable = writes.map(|(mut command, field, result)| {
        command.extend(doc! { "lsid": new_session_id(), "txnNumber": 1_i64 });
        (command, field, result)
    });
    retryable.into()
}

async fn assert_each_applied_once(scene: &Scene) {
    assert_eq!(scene.app.ids(doc! { "n": 2 }).await, [0, 1]);
    assert_eq!(scene.app.ids(doc! { "n": 1 }).await, [20]);
    assert_eq!(scene.app.ids(doc! { "n": 0 }).await.len(), 3);
}

/// Sends each write until it is answered, as a driver would, with a fail point on meanwhile.
async fn write_through(fail_point: Document) {
    let scene = Scene::hourly(OWN_SERVER).await;
    scene.fill(4).await;
    // Maintenance would use up the fail point.
    scene.settled().await;
    let admin = scene.direct.client().database("admin");
    let off = doc! { "configureFailPoint": fail_point.get("configureFailPoint"), "mode": "off" };
    let mut interruptions = 0;

    for (command, field, result) in writes(&scene) {
        admin.ok(fail_point.clone()).await;
        let mut attempts = 0..10;
        let reply = loop {
            attempts.next().expect("an answer within ten attempts");
            match scene.wire().await.try_run(command.clone()).await {
                Ok(reply) if !reply.has_label("RetryableWriteError") => break reply,
                _ => interruptions += 1,
            }
        };
        admin.ok(off.clone()).await;
        assert_eq!(reply.clone().succeeded().number(field), Some(result), "{command} gave {reply}");
    }

    assert!(interruptions > 0, "the fail point never reached the client");
    assert_each_applied_once(&scene).await;
}

fn fail_command(mut data: Document) -> Document {
    data.insert("failCommands", ["insert", "update", "delete", "findAndModify"].to_vec());
    doc! { "configureFailPoint": "failCommand", "mode": { "times": 2 }, "data": data }
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn write_applies_once_when_the_connection_is_cut_after_each_statement() {
    let data = doc! { "closeConnection": true };
    write_through(doc! { "configureFailPoint": "onPrimaryTransactionalWrite", "mode": "alwaysOn", "data": data }).await;
}

#[tokio::test]
async fn write_applies_once_when_the_connection_is_cut_before_it() {
    write_through(fail_command(doc! { "closeConnection": true })).await;
}

#[tokio::test]
async fn write_applies_once_after_a_retryable_error() {
    write_through(fail_command(doc! { "errorCode": 262 })).await;
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn write_applies_once_after_a_retryable_write_concern_error() {
    let error = doc! { "code": 91, "errmsg": "shutting down" };
    write_through(fail_command(doc! { "writeConcernError": error, "errorLabels": ["RetryableWriteError"] })).await;
}

#[tokio::test]
async fn retry_after_later_rolls_and_through_another_proxy_returns_the_first_result() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(4).await;
    let (other, _) = scene.another_proxy(&scene.config).await;
    let mut first = scene.wire().await;
    let mut second = Wire::connect(other.address(), scene.name()).await.unwrap();
    let writes = writes(&scene);

    // The last write counts as now, so it rolls past all the others.
    for (command, ..) in &writes {
        first.run(command.clone()).await.succeeded();
    }

    for wire in [&mut first, &mut second] {
        for (command, field, result) in &writes {
            let reply = wire.run(command.clone()).await.succeeded();
            assert_eq!(reply.number(field), Some(*result), "{command} gave {reply}");
        }
    }
    assert_each_applied_once(&scene).await;
}

#[tokio::test]
async fn same_insert_under_a_new_number_is_a_duplicate_and_no_retry() {
    let scene = Scene::hourly(Server::Authenticated).await;
    let mut session = scene.app.session().await;
    let mut insert = doc! {
        "insert": EVENTS,
        "documents": [{ "_id": 0, "ts": scene.next_hour() }],
        "txnNumber": session.next_txn_number(),
    };
    session.run(insert.clone()).await.succeeded();
    scene.roll().await;

    assert_eq!(session.run(insert.clone()).await.succeeded().number("n"), Some(1));
    insert.insert("txnNumber", session.next_txn_number());
    assert_eq!(session.run(insert).await.code(), Some(code::DUPLICATE_KEY));
}

#[tokio::test]
async fn retry_returns_the_first_result_when_nothing_matches_any_more() {
    let scene = Scene::hourly(Server::Authenticated).await;
    scene.fill(3).await;
    let mut session = scene.app.session().await;
    let remove = doc! {
        "findAndModify": EVENTS,
        "query": {},
        "sort": { "_id": 1 },
        "remove": true,
        "txnNumber": session.next_txn_number(),
    };
    let first = session.run(remove.clone()).await.succeeded();
    scene.events().delete_many(doc! {}).await.unwrap();

    assert_eq!(session.run(remove).await.succeeded().at("value"), first.at("value"));
}

#[tokio::test]
async fn unmet_write_concern_is_reported_for_a_split_batch_and_a_failed_rename() {
    const UNSATISFIABLE_WRITE_CONCERN: i64 = 100;
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(3).await;
    let all = doc! { "q": {}, "u": { "$inc": { "n": 1 } }, "multi": true };

    let reply = scene.app.reply(doc! { "update": EVENTS, "updates": [all], "writeConcern": { "w": 2 } }).await;

    assert_eq!(reply.number("writeConcernError.code"), Some(UNSATISFIABLE_WRITE_CONCERN), "{reply}");
    assert_eq!(reply.number("nModified"), Some(3));

    scene.app.ok(doc! { "create": "taken" }).await;
    let (admin, to) = (scene.app.client().database("admin"), format!("{}.taken", scene.name()));
    let reply = admin.reply(doc! { "renameCollection": scene.namespace(), "to": to, "writeConcern": { "w": 2 } }).await;
    assert_eq!(reply.text("codeName"), Some("NamespaceExists"));
    assert_eq!(reply.number("writeConcernError.code"), Some(UNSATISFIABLE_WRITE_CONCERN), "{reply}");
}
