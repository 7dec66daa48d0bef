//! Concurrent inserts go to the database in groups, and no client can tell.

use std::time::Duration;

use bson::{Bson, DateTime, Document, doc, oid::ObjectId};
use futures_util::future::join_all;
use mongodb::Database;

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, Wire, code, expired, new_session_id};
use crate::support::{Proxy, Signal, Spec, eventually};

const CLIENTS: usize = 40;
const RECEIPTS: &str = "events_preceipts";
const GROUPED: &str = "mongoroll_insert_group_size_sum";
const FAILED: &str = "mongoroll_insert_groups_failed_total";
const INVALID_BSON: i64 = 22;
const TRANSACTION_TOO_OLD: i64 = 225;
const UNSATISFIABLE_WRITE_CONCERN: i64 = 100;

/// Clients that all send at one moment. The first few go alone, and the last are the likeliest to be grouped.
struct Crowd<'a> {
    proxy: &'a Proxy,
    wires: Vec<Wire>,
    sessions: Vec<Document>,
    /// The last `txnNumber`; none if writes are not retryable.
    number: Option<i64>,
}

impl<'a> Crowd<'a> {
    async fn at(proxy: &'a Proxy, database: &str, is_retryable: bool) -> Self {
        let wires = join_all((0..CLIENTS).map(|_| Wire::connect(proxy.address(), database))).await;
        let wires = wires.into_iter().map(|wire| wire.expect("connect")).collect();
        let sessions = (0..CLIENTS).map(|_| new_session_id()).collect();
        Crowd { proxy, wires, sessions, number: is_retryable.then_some(0) }
    }

    /// A new insert for each client, of one to three documents where the server can group such batches.
    fn inserts(&mut self) -> Vec<Document> {
        self.number = self.number.map(|number| number + 1);
        let insert = |(at, session): (usize, &Document)| {
            let documents: Vec<_> = (0..=at % 3).map(|_| doc! { "_id": ObjectId::new(), "n": 0 }).collect();
            let mut insert = doc! { "insert": EVENTS, "documents": documents, "ordered": at % 2 == 0, "lsid": session };
            insert.extend(self.number.map(|number| ("txnNumber".to_owned(), number.into())));
            insert
        };
        self.sessions.iter().enumerate().map(insert).collect()
    }

    async fn send(&mut self, commands: &[Document]) {
        self.proxy.process().signal(Signal::STOP);
        for (wire, command) in self.wires.iter_mut().zip(commands) {
            wire.send(0, command.clone(), None).await;
        }
        self.proxy.process().signal(Signal::CONT);
    }

    async fn replies(&mut self, count: usize) -> Vec<Document> {
        join_all(self.wires[..count].iter_mut().map(async |wire| wire.receive().await.body)).await
    }

    async fn run(&mut self, commands: &[Document]) -> Vec<Document> {
        self.send(commands).await;
        self.replies(commands.len()).await
    }

    async fn metric(&self, name: &str) -> f64 {
        self.proxy.metrics().await.total(name)
    }

    /// Does `round` until one makes the metric rise by at least `rise`.
    async fn until(&mut self, metric: &str, rise: f64, mut round: impl AsyncFnMut(&mut Self)) {
        eventually(&format!("{metric} rises"), async || {
            // On a busy machine, only an insert by itself shows the proxy how quick the database can be.
            self.wires[0].run(doc! { "insert": EVENTS, "documents": [{ "n": 0 }], "writeConcern": { "w": 1 } }).await;
            let before = self.metric(metric).await;
            round(self).await;
            self.metric(metric).await >= before + rise
        })
        .await;
    }

    /// Inserts that have succeeded, many of them in groups, and their replies.
    async fn grouped(&mut self) -> (Vec<Document>, Vec<Document>) {
        let mut last = (Vec::new(), Vec::new());
        self.until(GROUPED, 10.0, async |crowd| {
            let inserts = crowd.inserts();
            let replies = crowd.run(&inserts).await;
            assert_inserted(&inserts, &replies);
            last = (inserts, replies);
        })
        .await;
        last
    }

    async fn retry(&mut self, inserts: &[Document]) {
        assert_inserted(inserts, &self.run(inserts).await);
    }
}

#[track_caller]
fn assert_inserted(inserts: &[Document], replies: &[Document]) {
    for (insert, reply) in inserts.iter().zip(replies) {
        assert_eq!((reply.code(), reply.number("n")), (None, Some(insert.list("documents").len() as i64)), "{reply}");
    }
}

fn ids(inserts: &[Document]) -> Vec<Bson> {
    let documents = inserts.iter().flat_map(|insert| insert.list("documents"));
    documents.filter_map(|document| document.as_document()?.get("_id").cloned()).collect()
}

fn among(inserts: &[Document]) -> Document {
    doc! { "_id": { "$in": ids(inserts) } }
}

async fn begun(server: Server) -> Scene {
    let scene = Scene::hourly(server).await;
    scene.app.insert(doc! { "_id": 0, "n": 0, "ts": scene.next_hour() }).await.succeeded();
    scene
}

#[tokio::test]
async fn retry_gives_the_first_result_whatever_has_become_of_its_documents() {
    let scene = begun(Server::ReplicaSet).await;
    let (other, _) = scene.another_proxy(&scene.config).await;
    let mut crowd = Crowd::at(&scene.proxy, scene.name(), true).await;
    let mut elsewhere = Crowd::at(&other, scene.name(), true).await;
    let ((earlier, _), (inserts, _)) = (crowd.grouped().await, crowd.grouped().await);
    elsewhere.retry(&inserts).await;
    crowd.retry(&inserts).await;

    let mut duplicates = inserts.clone();
    duplicates.iter_mut().for_each(|insert| _ = insert.insert("lsid", new_session_id()));
    assert!(elsewhere.run(&duplicates).await.iter().all(|reply| reply.code() == Some(code::DUPLICATE_KEY)));
    assert!(crowd.run(&earlier).await.iter().all(|reply| reply.code() == Some(TRANSACTION_TOO_OLD)));

    let count_up = doc! { "q": among(&inserts), "u": { "$inc": { "n": 1 } }, "multi": true };
    scene.app.ok(doc! { "update": EVENTS, "updates": [count_up] }).await;
    scene.keep_rolling(2).await;
    elsewhere.retry(&inserts).await;
    let stored = scene.app.find(among(&inserts)).await;
    assert!(stored.len() == ids(&inserts).len() && stored.iter().all(|row| row.number("n") == Some(1)), "{stored:?}");

    // These have not been retried before, so no session has a trace of them.
    let (inserts, _) = crowd.grouped().await;
    scene.app.ok(doc! { "delete": EVENTS, "deletes": [{ "q": among(&inserts), "limit": 0 }] }).await;
    elsewhere.retry(&inserts).await;
    assert_eq!(scene.app.find(among(&inserts)).await, []);

    let (grouped, new) = (crowd.metric(GROUPED).await, crowd.inserts());
    crowd.retry(&new).await;
    assert_eq!((scene.app.find(among(&new)).await.len(), crowd.metric(GROUPED).await), (ids(&new).len(), grouped));
}

#[tokio::test]
async fn retry_brings_nothing_back_after_a_drop_or_an_update_that_made_it_expire() {
    let backdate = doc! { "q": {}, "u": { "$set": { "ts": expired() } }, "multi": true };
    let check = async |removal: Document| {
        let scene = begun(Server::ReplicaSet).await;
        let mut crowd = Crowd::at(&scene.proxy, scene.name(), true).await;
        let (inserts, _) = crowd.grouped().await;
        scene.app.ok(removal).await;
        scene.keep_rolling(2).await;
        crowd.retry(&inserts).await;
        assert_eq!(scene.app.find(among(&inserts)).await, []);
    };
    tokio::join!(check(doc! { "drop": EVENTS }), check(doc! { "update": EVENTS, "updates": [backdate] }));
}

#[tokio::test]
async fn retry_brings_nothing_back_after_its_period_was_dropped_by_hand() {
    let scene = begun(Server::ReplicaSet).await;
    let mut crowd = Crowd::at(&scene.proxy, scene.name(), true).await;
    let (inserts, _) = crowd.grouped().await;
    let homes = scene.holders(among(&inserts)).await;
    scene.keep_rolling(2).await;
    scene.settled().await;
    for period in homes {
        scene.operate(&format!("period drop NS {period} --yes")).await;
    }
    scene.settled().await;
    crowd.retry(&inserts).await;
    assert_eq!(scene.app.find(among(&inserts)).await, []);
}

#[tokio::test]
async fn groups_show_as_ordinary_inserts_and_their_receipts_not_at_all() {
    let scene = begun(Server::ReplicaSet).await;
    let mut stream = scene.app.watch().await.expect("a change stream").with_type::<Document>();
    let mut crowd = Crowd::at(&scene.proxy, scene.name(), true).await;
    let (inserts, replies) = crowd.grouped().await;

    let mut awaited: Vec<_> = inserts.chunks(1).map(ids).zip(&replies).collect();
    while awaited.iter().any(|(ids, _)| !ids.is_empty()) {
        let Some(event) = stream.next_if_any().await.expect("an event") else { continue };
        assert_eq!((event.text("operationType"), event.text("ns.coll")), (Some("insert"), Some(EVENTS)));
        assert!(!event.contains_key("lsid") && !event.contains_key("txnNumber"), "{event}");
        for (ids, reply) in &mut awaited {
            if let Some(at) = ids.iter().position(|id| Some(id) == event.at("documentKey._id")) {
                ids.remove(at);
                assert!(reply.get_timestamp("operationTime").unwrap() >= event.get_timestamp("clusterTime").unwrap());
            }
        }
    }
    assert_eq!(scene.app.collections().await, [EVENTS]);
    let stats = scene.app.ok(doc! { "dbStats": 1 }).await;
    assert_eq!((stats.number("collections"), stats.number("indexes")), (Some(1), Some(1)));
    let forged = scene.app.reply(doc! { "insert": RECEIPTS, "documents": [{}] }).await;
    assert_eq!(forged.code(), Some(code::NOT_SUPPORTED));

    for _ in 0..20 {
        crowd.grouped().await;
    }
    let receipts = scene.direct.rows(doc! { "find": RECEIPTS }).await.len();
    assert!(receipts < 20, "{receipts} receipts are kept");
}

#[tokio::test]
async fn trouble_of_one_insert_touches_no_other() {
    let check = async |server, is_retryable| {
        let scene = begun(server).await;
        scene.app.ok(doc! { "collMod": EVENTS, "validator": { "n": 0 } }).await;
        let mut crowd = Crowd::at(&scene.proxy, scene.name(), is_retryable).await;
        let taken = ids(&crowd.grouped().await.0).remove(0);
        let metric = if matches!(server, Server::Standalone) { GROUPED } else { FAILED };
        for (id, n, error) in [(Some(taken), 0, code::DUPLICATE_KEY), (None, 1, code::DOCUMENT_VALIDATION_FAILURE)] {
            let round = async |crowd: &mut Crowd| {
                let (mut inserts, bad) =
                    (crowd.inserts(), doc! { "_id": id.clone().unwrap_or(ObjectId::new().into()), "n": n });
                // The third from the end is unordered.
                inserts[CLIENTS - 3].insert("documents", vec![doc! { "_id": ObjectId::new(), "n": 0 }, bad]);
                let mut replies = crowd.run(&inserts).await;
                let (_, refused) = (inserts.remove(CLIENTS - 3), replies.remove(CLIENTS - 3));
                let found = (refused.code(), refused.number("writeErrors.0.index"), refused.number("n"));
                assert_eq!(found, (Some(error), Some(1), Some(1)), "{refused}");
                assert_inserted(&inserts, &replies);
                assert_eq!(scene.app.find(among(&inserts)).await.len(), ids(&inserts).len());
            };
            crowd.until(metric, 1.0, round).await;
        }

        // Every other client hangs up before its reply, so the leaders of some groups do.
        let round = async |crowd: &mut Crowd| {
            let mut inserts = crowd.inserts();
            inserts.iter_mut().step_by(3).filter(|_| is_retryable).for_each(|one| _ = one.insert("maxTimeMS", 60_000));
            crowd.send(&inserts).await;
            let mut stays = [false, true].into_iter().cycle();
            crowd.wires.retain(|_| stays.next() == Some(true));
            let kept: Vec<_> = inserts.into_iter().skip(1).step_by(2).collect();
            assert_inserted(&kept, &crowd.replies(kept.len()).await);
            crowd.wires = Crowd::at(&scene.proxy, scene.name(), is_retryable).await.wires;
        };
        crowd.until(GROUPED, 2.0, round).await;
    };
    tokio::join!(check(Server::Standalone, false), check(Server::ReplicaSet, false), check(Server::ReplicaSet, true));
}

#[tokio::test]
async fn document_that_the_server_cannot_parse_fails_only_its_own_insert() {
    let scene = begun(Server::Standalone).await;
    let mut crowd = Crowd::at(&scene.proxy, scene.name(), false).await;
    let round = async |crowd: &mut Crowd| {
        let mut inserts = crowd.inserts();
        inserts[CLIENTS - 3].insert("documents", vec![doc! { "flag": true }]);
        scene.proxy.process().signal(Signal::STOP);
        for (wire, insert) in crowd.wires.iter_mut().zip(&inserts) {
            let mut frame = wire.op_msg(0, insert.clone(), None);
            // A boolean that is neither false nor true.
            if let Some(at) = frame.windows(6).position(|bytes| bytes == b"flag\0\x01") {
                frame[at + 5] = 2;
            }
            wire.send_bytes(&frame).await;
        }
        scene.proxy.process().signal(Signal::CONT);
        let mut replies = crowd.replies(CLIENTS).await;
        let (_, refused) = (inserts.remove(CLIENTS - 3), replies.remove(CLIENTS - 3));
        assert_eq!(refused.code(), Some(INVALID_BSON), "{refused}");
        assert_inserted(&inserts, &replies);
    };
    crowd.until(FAILED, 1.0, round).await;
}

#[tokio::test]
async fn key_that_a_transaction_holds_keeps_only_its_own_insert_waiting() {
    let check = async |is_retryable| {
        let scene = begun(Server::ReplicaSet).await;
        let mut crowd = Crowd::at(&scene.proxy, scene.name(), is_retryable).await;
        crowd.grouped().await;
        let round = async |crowd: &mut Crowd| {
            let (inserts, mut holder) = (crowd.inserts(), scene.app.session().await);
            holder.begin();
            holder
                .run(doc! { "insert": EVENTS, "documents": inserts[CLIENTS - 1].list("documents") })
                .await
                .succeeded();
            crowd.send(&inserts).await;
            assert_inserted(&inserts, &crowd.replies(CLIENTS - 1).await);
            holder.commit().await.succeeded();
            assert_eq!(crowd.wires[CLIENTS - 1].receive().await.body.code(), Some(code::DUPLICATE_KEY));
        };
        crowd.until(FAILED, 1.0, round).await;

        // Every third asks for more members than the set has.
        let round = async |crowd: &mut Crowd| {
            let mut inserts = crowd.inserts();
            inserts.iter_mut().step_by(3).for_each(|insert| _ = insert.insert("writeConcern", doc! { "w": 2 }));
            for (insert, reply) in inserts.iter().zip(crowd.run(&inserts).await) {
                let error = insert.contains_key("writeConcern").then_some(UNSATISFIABLE_WRITE_CONCERN);
                let found = (reply.number("writeConcernError.code"), reply.number("n"), reply.at("errorLabels"));
                assert_eq!(found, (error, Some(insert.list("documents").len() as i64), None), "{reply}");
            }
        };
        crowd.until(GROUPED, 28.0, round).await;
    };
    tokio::join!(check(false), check(true));
}

#[tokio::test]
async fn first_delete_gives_way_to_a_write_that_waits_for_its_transaction() {
    let scene = begun(Server::ReplicaSet).await;
    let mut crowd = Crowd::at(&scene.proxy, scene.name(), true).await;
    crowd.grouped().await;
    let count_up = doc! { "update": EVENTS, "updates": [{ "q": { "_id": 0 }, "u": { "$inc": { "n": 1 } } }] };
    let mut holder = scene.app.session().await;
    holder.begin();
    holder.run(count_up.clone()).await.succeeded();
    crowd.wires[0].send(0, count_up, None).await;
    tokio::time::sleep(Duration::from_millis(300)).await;

    let delete = doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": 0 }, "limit": 1 }], "maxTimeMS": 20_000 };
    let deleted = holder.run(delete.clone()).await;
    // On a busy machine the update may come too late to hold the delete back.
    assert!(matches!(deleted.code(), None | Some(code::WRITE_CONFLICT)), "{deleted}");
    holder.abort().await;
    assert_eq!(crowd.wires[0].receive().await.body.number("n"), Some(1));
    assert_eq!(scene.app.ok(delete).await.number("n"), Some(1));
}

#[tokio::test]
async fn each_user_has_groups_of_its_own_and_only_its_own_rights() {
    let scene = begun(Server::Authenticated).await;
    scene.upstream.create_user(scene.name(), "reader", &["read"]).await;
    for (user, action) in [("appender", "insert"), ("remover", "remove")] {
        let privilege = doc! { "resource": { "db": scene.name(), "collection": "" }, "actions": ["find", action] };
        scene.direct.ok(doc! { "createRole": user, "privileges": [privilege], "roles": [] }).await;
        scene.upstream.create_user(scene.name(), user, &[user]).await;
    }
    // A client has up to ten connections.
    let users = ["app", "reader", "appender", "app"];
    let clients = join_all(users.map(|user| scene.as_user(Some(user)))).await;
    let insert = async |user: &str, client: &Database| {
        let events = client.collection(EVENTS);
        assert_eq!(events.insert_one(doc! { "user": user }).await.is_ok(), user != "reader", "{user}");
    };
    eventually("there have been groups", async || {
        insert("app", &clients[0]).await;
        scene.proxy.process().signal(Signal::STOP);
        let inserts = join_all(users.iter().zip(&clients).cycle().take(40).map(|(user, client)| insert(user, client)));
        tokio::join!(inserts, async {
            tokio::time::sleep(Duration::from_millis(100)).await;
            scene.proxy.process().signal(Signal::CONT);
        });
        scene.proxy.metrics().await.total(GROUPED) > 10.0
    })
    .await;
    assert_eq!(scene.app.find(doc! { "user": "reader" }).await, []);
    // The inserts of one transaction share an entry of the oplog. A user who may not store receipts is in none.
    let is_group = doc! { "o.applyOps.ns": format!("{}.{RECEIPTS}", scene.name()) };
    let oplog = scene.direct.client().database("local").collection::<Document>("oplog.rs");
    assert_eq!(oplog.distinct("o.applyOps.o.user", is_group).await.expect("the oplog"), ["app".into()]);
    let delete = doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": 0 }, "limit": 1 }] };
    assert_eq!(scene.as_user(Some("remover")).await.ok(delete).await.number("n"), Some(1));
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn group_of_which_the_server_refuses_a_part_is_applied_once() {
    let scene = begun(Server::Private(Spec::replica_set(1))).await;
    let mut crowd = Crowd::at(&scene.proxy, scene.name(), true).await;
    crowd.grouped().await;
    let admin = scene.direct.client().database("admin");
    let labels = ["SystemOverloadedError", "RetryableError", "NoWritesPerformed"];
    let receipts = format!("{}.{RECEIPTS}", scene.name());
    for mut data in
        [doc! { "failCommands": ["update"], "namespace": receipts }, doc! { "failCommands": ["commitTransaction"] }]
    {
        data.extend(doc! { "errorCode": 462, "errorLabels": labels.as_slice() });
        admin.ok(doc! { "configureFailPoint": "failCommand", "mode": { "times": 1 }, "data": data }).await;
        let (inserts, _) = crowd.grouped().await;
        crowd.retry(&inserts).await;
        assert_eq!(scene.app.find(among(&inserts)).await.len(), ids(&inserts).len());
    }
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn old_receipts_are_removed_and_groups_begin_again_when_deletes_have_ceased() {
    let mut scene = begun(Server::ReplicaSet).await;
    Crowd::at(&scene.proxy, scene.name(), true).await.grouped().await;
    let age = doc! { "q": {}, "u": { "$set": { "at": DateTime::from_millis(0) } }, "multi": true };
    scene.direct.ok(doc! { "update": RECEIPTS, "updates": [age] }).await;
    eventually("the receipts are gone", async || scene.direct.rows(doc! { "find": RECEIPTS }).await.is_empty()).await;

    scene.app.ok(doc! { "delete": EVENTS, "deletes": [{ "q": {}, "limit": 0 }] }).await;
    scene.edit_layout(doc! { "grouping.ended_at": 0_i64, "grouping.phase.off.at": 0_i64 }).await;
    scene.restart_proxy(scene.config.clone()).await;
    eventually("their collection is gone", async || !scene.periods().await.contains(&RECEIPTS.into())).await;
    let mut crowd = Crowd::at(&scene.proxy, scene.name(), true).await;
    eventually("the proxy watches for deletes", async || {
        let inserts = crowd.inserts();
        crowd.retry(&inserts).await;
        let watching = doc! { "grouping.phase.idle.ready_at": { "$gt": 0 } };
        !scene.catalog().rows(doc! { "find": "collections", "filter": watching }).await.is_empty()
    })
    .await;
    assert_eq!(crowd.metric(GROUPED).await, 0.0);

    scene.edit_layout(doc! { "grouping.phase.idle.ready_at": 1_i64 }).await;
    scene.restart_proxy(scene.config.clone()).await;
    Crowd::at(&scene.proxy, scene.name(), true).await.grouped().await;
}
