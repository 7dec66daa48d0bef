//! `updateMany` and `deleteMany`, which reach several periods at once and must still end as on one collection.

use bson::{DateTime, Document, doc};
use futures_util::StreamExt;

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, Twins};
use crate::support::{eventually, gateway::Version, in_time};

fn update_many(filter: Document, update: Document) -> Document {
    doc! { "update": EVENTS, "updates": [{ "q": filter, "u": update, "multi": true }] }
}

fn count_up(filter: Document) -> Document {
    update_many(filter, doc! { "$inc": { "n": 1 } })
}

/// Moves the last document, which keeps the order of all. From then on, a write must allow for moves.
async fn allow_moves(scene: &Scene, last: i32) {
    scene.app.update_one(doc! { "_id": last }, doc! { "$set": { "ts": DateTime::now() } }).await.succeeded();
    scene.settled().await;
}

async fn same_contents(twins: &Twins) {
    twins.same_rows(doc! { "find": EVENTS, "sort": { "_id": 1 }, "projection": { "ts": 0 } }).await;
}

async fn error_stops_it_at_the_same_document(server: Server) {
    let twins = Twins::filled(server).await;
    twins.both(doc! { "update": EVENTS, "updates": [{ "q": { "_id": 7 }, "u": { "$set": { "n": "seven" } } }] }).await;
    for moves in [false, true] {
        if moves {
            allow_moves(&twins.scene, 11).await;
        }
        let fails_at_4 = doc! { "$expr": { "$divide": [1, { "$subtract": ["$_id", 4] }] } };
        for command in [
            count_up(doc! {}),
            count_up(fails_at_4),
            count_up(doc! { "n": { "$unknown": 1 } }),
            update_many(doc! {}, doc! { "$unknown": { "n": 1 } }),
            update_many(doc! { "user": 9 }, doc! { "$unknown": { "n": 1 } }),
        ] {
            twins.same_reply(command, &["writeErrors.0.code", "n", "nModified"]).await;
            same_contents(&twins).await;
        }
        let (seen, user) = (doc! { "$set": { "seen": moves } }, doc! { "user": i32::from(moves) });
        twins.same_reply(update_many(doc! { "user": { "$lt": 3 } }, seen), &["n", "nModified"]).await;
        twins.same_reply(doc! { "delete": EVENTS, "deletes": [{ "q": { "$and": [user, { "_id": { "$ne": 4 } }] }, "limit": 0 }] }, &["n"]).await;
        same_contents(&twins).await;
    }
}

#[tokio::test]
async fn error_stops_it_at_the_same_document_on_a_replica_set() {
    error_stops_it_at_the_same_document(Server::Authenticated).await;
}

#[tokio::test]
async fn error_stops_it_at_the_same_document_on_a_standalone() {
    error_stops_it_at_the_same_document(Server::Standalone).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn error_stops_it_at_the_same_document_on_other_backends() {
    error_stops_it_at_the_same_document(Server::Sharded).await;
    error_stops_it_at_the_same_document(Server::DocumentDb(Version::V5_0)).await;
}

/// A hold on moves would change the layout, and would wait for the write that is waiting.
#[tokio::test]
async fn update_many_waits_only_for_a_document_of_its_own_and_changes_no_layout() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(6).await;
    allow_moves(&scene, 5).await;
    let version = async || {
        scene.catalog().rows(doc! { "find": "collections", "filter": { "_id": scene.namespace() } }).await[0]
            .number("version")
    };
    let (before, mut holder) = (version().await, scene.app.session().await);
    holder.begin();
    holder.run(count_up(doc! { "_id": 3 })).await.succeeded();

    let waiting = scene.app.ok(count_up(doc! {}));
    let beside = async {
        eventually("it has come to the held document", async || scene.app.ids(doc! { "n": 1 }).await == [0, 1, 2])
            .await;
        assert_eq!(scene.app.ok(count_up(doc! { "_id": { "$ne": 3 } })).await.number("nModified"), Some(5));
        // One document moves that the waiting statement has updated, and one that it has yet to.
        for id in [0, 4] {
            scene.app.update_one(doc! { "_id": id }, doc! { "$set": { "ts": DateTime::now() } }).await.succeeded();
            assert_eq!(scene.home(id).await, scene.home(5).await);
        }
        holder.commit().await.succeeded();
    };
    let (reply, ()) = tokio::join!(waiting, beside);

    assert_eq!(reply.number("nModified"), Some(6));
    assert_eq!(scene.app.ids(doc! { "n": 2 }).await, [0, 1, 2, 3, 4, 5]);
    assert_eq!(version().await, before);
}

#[tokio::test]
async fn change_events_are_those_of_a_write_outside_a_transaction() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(4).await;
    allow_moves(&scene, 3).await;
    let mut stream = scene.events().watch().await.unwrap().with_type::<Document>();

    let reply = scene.app.ok(count_up(doc! {})).await;
    scene.events().delete_many(doc! {}).await.unwrap();

    for (operation, id) in ["update", "delete"].into_iter().flat_map(|operation| (0..4).map(move |id| (operation, id)))
    {
        let event = in_time("an event", stream.next()).await.unwrap().unwrap();
        assert_eq!((event.text("operationType"), event.number("documentKey._id")), (Some(operation), Some(id)));
        assert!(!event.contains_key("lsid") && !event.contains_key("txnNumber"), "{event}");
        let is_after_reply =
            event.get_timestamp("clusterTime").unwrap() > reply.get_timestamp("operationTime").unwrap();
        assert_eq!(is_after_reply, operation == "delete", "{event} and {reply}");
    }
}

#[tokio::test]
async fn write_concern_is_the_clients() {
    let twins = Twins::filled(Server::ReplicaSet).await;
    let delete = doc! { "delete": EVENTS, "deletes": [{ "q": { "user": 1 }, "limit": 0 }] };
    for mut command in [count_up(doc! {}), delete] {
        command.insert("writeConcern", doc! { "w": 2 });
        twins.same_reply(command, &["writeConcernError.code", "n", "errorLabels"]).await;
        same_contents(&twins).await;
    }
}

#[tokio::test]
async fn upsert_inserts_only_if_nothing_has_matched() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(4).await;
    allow_moves(&scene, 3).await;
    let upsert = |n: i32| {
        doc! { "update": EVENTS, "updates": [{ "q": { "n": n }, "u": { "$inc": { "m": 1 } }, "multi": true, "upsert": true }] }
    };
    // The last document stops matching while the statement waits for it.
    let mut holder = scene.app.session().await;
    holder.begin();
    holder.run(count_up(doc! { "_id": 3 })).await.succeeded();
    let release = async {
        eventually("it has come to the held document", async || scene.app.ids(doc! { "m": 1 }).await == [0, 1, 2])
            .await;
        holder.commit().await.succeeded();
    };

    let (matched, ()) = tokio::join!(scene.app.ok(upsert(0)), release);
    let unmatched = scene.app.ok(upsert(7)).await;

    assert_eq!((matched.number("n"), matched.list("upserted").len()), (Some(3), 0));
    assert_eq!((unmatched.number("n"), unmatched.list("upserted").len()), (Some(1), 1));
    assert_eq!(scene.app.find(doc! {}).await.len(), 5);
}
