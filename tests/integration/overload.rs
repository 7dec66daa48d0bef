//! Errors which promise that nothing was done, 462 for overload and OIDC's 391, when they meet one of a request's
//! several backend commands. Drivers repeat any command after these.

use bson::{Document, doc};

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, Twins, Wire, code, new_session_id};
use crate::support::Spec;

const OVERLOADED: i64 = 462;
const REAUTHENTICATE: i64 = 391;
const INTERRUPTED: i64 = 11601;
const WRITE_CONCERN_FAILED: i64 = 64;

/// Makes the server refuse the commands that `scope` selects.
async fn refuse(scene: &Scene, code: i64, mode: impl Into<bson::Bson>, mut scope: Document) {
    scope.insert("errorCode", code);
    if code == OVERLOADED {
        scope.insert("errorLabels", ["SystemOverloadedError", "RetryableError", "NoWritesPerformed"].as_slice());
    }
    let admin = scene.direct.client().database("admin");
    admin.ok(doc! { "configureFailPoint": "failCommand", "mode": mode.into(), "data": scope }).await;
}

fn count_up() -> Document {
    doc! { "update": EVENTS, "updates": [{ "q": {}, "u": { "$inc": { "n": 1 } }, "multi": true }] }
}

/// With that label on a retry's error, a driver reports the first attempt's error instead.
#[tokio::test]
async fn write_that_has_changed_nothing_keeps_the_label_that_says_so() {
    let scene = Scene::with_rule(Server::Private(Spec::replica_set(1)), HOURLY).await;
    scene.app.insert(doc! { "_id": 0, "n": 0 }).await.succeeded();
    let (label, period) = ("NoWritesPerformed", format!("{}.{}", scene.name(), scene.home(0).await));
    let scope = doc! { "failCommands": ["insert", "update"], "namespace": period, "errorLabels": [label] };
    refuse(&scene, WRITE_CONCERN_FAILED, "alwaysOn", scope).await;
    for write in [doc! { "insert": EVENTS, "documents": [{ "_id": 1 }] }, count_up()] {
        let reply = scene.app.session().await.run(write).await;
        assert_eq!((reply.code(), reply.has_label(label)), (Some(WRITE_CONCERN_FAILED), true), "{reply}");
    }
}

/// The Rust driver repeats a command twice for overload, and the server refuses three times.
#[tokio::test]
async fn overload_half_way_is_waited_out() {
    let twins = Twins::filled(Server::Private(Spec::replica_set(1))).await;
    let (scene, inc) = (&twins.scene, doc! { "$inc": { "n": 1 } });
    let second = format!("{}.{}", scene.name(), scene.periods().await[1]);
    let batch = [0, 3].map(|id| doc! { "q": { "_id": id }, "u": &inc });
    let everything = doc! { "find": EVENTS, "sort": { "_id": 1 } };
    for command in [
        count_up(),
        doc! { "update": EVENTS, "updates": &batch[..] },
        doc! { "findAndModify": EVENTS, "query": { "_id": { "$in": [3, 4] } }, "sort": { "n": 1 }, "update": &inc },
        doc! { "createIndexes": EVENTS, "indexes": [{ "key": { "n": 1 }, "name": "n" }] },
        doc! { "delete": EVENTS, "deletes": [{ "q": { "user": 1 }, "limit": 0 }] },
    ] {
        let name = command.keys().next().expect("a name");
        refuse(scene, OVERLOADED, doc! { "times": 3 }, doc! { "failCommands": [name], "namespace": &second }).await;
        let proof = if name == "findAndModify" { "value" } else { "ok" };
        twins.same_reply(command, &[proof, "n", "nModified", "numIndexesBefore"]).await;
        twins.same_rows(everything.clone()).await;
    }
    twins.same_rows(doc! { "find": EVENTS, "sort": { "n": 1, "_id": 1 }, "hint": "n" }).await;

    // Run twice, this would count twice. Its first backend command is refused, so it is the driver that repeats it.
    let merge = doc! { "$merge": { "into": "users", "whenMatched": [{ "$set": { "n": { "$sum": ["$n", 1] } } }] } };
    let aggregate = doc! { "aggregate": EVENTS, "pipeline": [{ "$project": { "_id": 1 } }, merge], "cursor": {} };
    twins.plain.ok(aggregate.clone()).await;
    refuse(scene, OVERLOADED, doc! { "times": 2 }, doc! { "failCommands": ["aggregate"] }).await;
    scene.app.ok(aggregate).await;
    twins.same_rows(doc! { "find": "users", "sort": { "_id": 1 } }).await;

    refuse(scene, OVERLOADED, doc! { "times": 3 }, doc! { "failCommands": ["update"], "namespace": second }).await;
    let mut session = scene.app.session().await;
    session.begin();
    session.run(count_up()).await.succeeded();
    session.commit().await.succeeded();
    twins.plain.ok(count_up()).await;
    twins.same_rows(everything).await;
}

#[tokio::test]
async fn client_hears_that_nothing_was_done_only_if_that_is_so() {
    let scene = Scene::hourly(Server::Private(Spec::replica_set(1))).await;
    scene.fill(3).await;
    scene.settled().await;
    let mut wire = scene.wire().await;
    wire.run(doc! { "hello": 1, "client": client_named("app") }).await.succeeded();
    let scope = || doc! { "failCommands": ["update", "findAndModify", "abortTransaction"], "appName": "app" };
    let total = async || scene.app.find(doc! {}).await.iter().filter_map(|row| row.number("n")).sum::<i64>();
    let with = |mut command: Document, fields: Document| {
        command.extend(fields);
        command
    };

    for code in [OVERLOADED, REAUTHENTICATE] {
        let before = total().await;
        refuse(&scene, code, "alwaysOn", scope()).await;
        let reply = wire.run(count_up()).await;
        assert_eq!((reply.code(), reply.has_label("RetryableError")), (Some(code), code == OVERLOADED), "{reply}");
        assert_eq!(total().await, before);

        refuse(&scene, code, doc! { "skip": 1 }, scope()).await;
        let reply = wire.run(with(count_up(), doc! { "maxTimeMS": 1500 })).await;
        assert!(matches!(reply.code(), Some(INTERRUPTED | 50)) && !reply.contains_key("errorLabels"), "{reply}");
        assert_eq!(total().await, before + 1);
    }

    // A retryable write can be repeated whatever it has done.
    let before = total().await;
    let batch = [0, 1].map(|id| doc! { "q": { "_id": id }, "u": { "$inc": { "n": 1 } } });
    let retryable = doc! { "update": EVENTS, "updates": &batch[..], "lsid": new_session_id(), "txnNumber": 1_i64 };
    refuse(&scene, OVERLOADED, doc! { "skip": 1 }, scope()).await;
    let reply = wire.run(with(retryable.clone(), doc! { "maxTimeMS": 1500 })).await;
    assert!(reply.code().is_some() && !reply.has_label("NoWritesPerformed"), "{reply}");
    refuse(&scene, OVERLOADED, "off", scope()).await;
    assert_eq!(wire.run(retryable).await.number("n"), Some(2));
    assert_eq!(total().await, before + 2);

    // A transaction goes on after a statement that did not run.
    let transaction = doc! { "lsid": new_session_id(), "txnNumber": 1_i64, "autocommit": false };
    let statement = async |wire: &mut Wire, command| wire.run(with(command, transaction.clone())).await;
    statement(&mut wire, with(count_up(), doc! { "startTransaction": true })).await.succeeded();
    let modify = doc! { "findAndModify": EVENTS, "query": { "_id": 2 }, "update": { "$inc": { "n": 1 } } };
    refuse(&scene, REAUTHENTICATE, doc! { "times": 1 }, scope()).await;
    assert_eq!(statement(&mut wire, modify.clone()).await.code(), Some(REAUTHENTICATE));
    statement(&mut wire, modify).await.succeeded();

    // It cannot commit half a statement, although the server refuses the abort too.
    refuse(&scene, REAUTHENTICATE, doc! { "skip": 1 }, scope()).await;
    let reply = statement(&mut wire, count_up()).await;
    assert!(reply.code() == Some(INTERRUPTED) && reply.is_transient(), "{reply}");
    refuse(&scene, REAUTHENTICATE, "off", scope()).await;
    let commit = statement(&mut wire, doc! { "commitTransaction": 1, "$db": "admin" }).await;
    assert_eq!(commit.code(), Some(code::NO_SUCH_TRANSACTION), "{commit}");
    assert_eq!(total().await, before + 2);

    // The proxy's own commands, for its catalog and its rolls, meet both errors too.
    let commands = ["find", "insert", "update", "findAndModify", "aggregate", "create", "collMod", "listCollections"];
    for (id, code) in [(10, OVERLOADED), (11, REAUTHENTICATE)] {
        let own = doc! { "failCommands": &commands[..], "appName": "mongoroll" };
        refuse(&scene, code, doc! { "times": 6 }, own).await;
        scene.spread([doc! { "_id": id }]).await;
        scene.settled().await;
    }
    assert_eq!(scene.app.ids(doc! {}).await, [0, 1, 2, 10, 11]);
}

fn client_named(name: &str) -> Document {
    doc! { "application": { "name": name }, "driver": { "name": "test", "version": "1" }, "os": { "type": "test" } }
}
