//! `updateMany` and `deleteMany`, which reach several periods at once and must still end as on one collection.

use bson::{DateTime, Document, doc};
use futures_util::StreamExt;

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, Twins, hours_ago};
use crate::support::{eventually, in_time};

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

/// The keys lie in the order of the documents, of which the last three are in the open period.
#[tokio::test]
async fn update_of_a_unique_key_ends_as_on_one_collection_and_moves_only_what_gets_a_new_key() {
    let twins = Twins::filled(Server::Authenticated).await;
    let (scene, index) = (&twins.scene, doc! { "key": { "n": 1 }, "name": "n", "unique": true });
    twins.both(doc! { "createIndexes": EVENTS, "indexes": [index] }).await;
    let add = |filter: Document, amount: i32| update_many(filter, doc! { "$inc": { "n": amount } });
    let same_end = async |command: Document, proof: &str| {
        twins.same_reply(command, &[proof, "n", "nModified", "writeErrors.0.keyValue"]).await;
        same_contents(&twins).await;
    };
    let homes = [scene.home(5).await, scene.home(6).await];

    same_end(update_many(doc! {}, doc! { "$mul": { "n": 1 }, "$set": { "seen": true } }), "n").await;
    // The first takes the key of the second, which is in the same batch, and then one that is held outside the batch.
    same_end(add(doc! {}, 1), "writeErrors.0.code").await;
    same_end(add(doc! { "_id": { "$gte": 9 } }, -9), "writeErrors.0.code").await;
    assert_eq!([scene.home(5).await, scene.home(6).await], homes);

    // Two documents get their new keys before the third meets a key of the last period.
    same_end(add(doc! { "_id": { "$in": [9, 10, 11] } }, 100), "n").await;
    same_end(add(doc! { "_id": { "$in": [6, 7, 8] } }, 101), "writeErrors.0.code").await;
    let before = scene.proxy.metrics().await.total("mongoroll_moves_total");
    same_end(add(doc! {}, 1000), "n").await;
    assert_eq!(scene.home(5).await, scene.home(11).await);
    assert!(scene.proxy.metrics().await.total("mongoroll_moves_total") >= before + 6.0);
    twins.same_reply(doc! { "insert": EVENTS, "documents": [{ "_id": 50, "n": 1000 }] }, &["writeErrors.0.code"]).await;
}

#[tokio::test]
async fn update_of_a_unique_key_takes_few_commands() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.app.create_index("n", doc! { "key": { "n": 1 }, "unique": true }).await.succeeded();
    for period in 0..3 {
        let time = scene.next_hour();
        let documents: Vec<_> = (period * 500..).take(500).map(|id| doc! { "_id": id, "n": id, "ts": time }).collect();
        scene.store_apart(&documents).await;
    }
    let commands = async || scene.proxy.metrics().await.total("mongoroll_backend_commands_total");
    let before = commands().await;

    let reply = scene.app.ok(update_many(doc! {}, doc! { "$inc": { "n": 10_000 } })).await;

    assert_eq!(reply.number("nModified"), Some(1500));
    assert!(commands().await - before < 150.0, "{} commands", commands().await - before);
    assert_eq!(scene.app.ids(doc! { "$expr": { "$eq": ["$n", { "$add": ["$_id", 10_000] }] } }).await.len(), 1500);
}

#[tokio::test]
async fn long_list_of_ids_finds_the_same_documents() {
    let twins = Twins::filled(Server::ReplicaSet).await;
    let listed = doc! { "_id": { "$in": (-300..300).map(|id| f64::from(id) * 1.5).collect::<Vec<_>>() } };
    twins.same_rows(doc! { "find": EVENTS, "filter": { "$and": [&listed, { "_id": { "$ne": 99 } }] } }).await;
    twins.same_reply(count_up(listed.clone()), &["n"]).await;
    twins.same_reply(doc! { "count": EVENTS, "query": &listed }, &["n"]).await;
    twins.same_reply(doc! { "delete": EVENTS, "deletes": [{ "q": listed, "limit": 0 }] }, &["n"]).await;
    same_contents(&twins).await;
}

#[tokio::test]
async fn update_of_the_time_unbounds_the_periods_with_a_match_in_one_announcement() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(5).await;
    allow_moves(&scene, 4).await;
    let touch = |ids: [i32; 2]| {
        update_many(doc! { "$expr": { "$in": ["$_id", ids.to_vec()] } }, doc! { "$set": { "ts": DateTime::now() } })
    };

    assert_eq!(scene.app.ok(touch([0, 1])).await.number("nModified"), Some(2));
    let mut session = scene.app.session().await;
    session.begin();
    assert_eq!(session.run(touch([1, 2])).await.succeeded().number("n"), Some(2));
    session.commit().await.succeeded();

    let layout =
        scene.catalog().rows(doc! { "find": "collections", "filter": { "_id": scene.namespace() } }).await.remove(0);
    let periods = layout.list("periods").iter().filter_map(|period| period.as_document());
    let since: Vec<_> = periods.filter_map(|period| period.number("loose_since")).collect();
    assert!(matches!(since[..], [first, second, third] if first == second && second < third), "{layout}");
    assert_eq!(scene.app.ids(doc! { "ts": { "$gte": hours_ago(1) } }).await, [0, 1, 2, 4]);
}
