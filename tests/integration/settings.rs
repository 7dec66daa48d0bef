//! Settings of deployments and drivers that the other tests leave at their defaults.

use std::time::Duration;

use bson::{DateTime, Document, doc};
use futures_util::TryStreamExt;
use mongodb::Client;
use mongodb::options::{ClientOptions, ServerApi, ServerApiVersion};

use crate::fixture::{
    Commands, EVENTS, HOURLY, Reply, SECOND, Scene, Server, Twins, code, expiring_after, from_now, hours_ago,
};
use crate::shortcuts::tagged;
use crate::support::{Signal, Spec, eventually};

/// A write with `w: 1` is not majority-committed until the journal is next flushed.
#[tokio::test]
async fn write_sees_the_one_before_it_whatever_the_default_read_concern() {
    let twins = tagged(Server::Private(Spec::replica_set(1))).await;
    let admin = twins.plain.client().database("admin");
    admin.ok(doc! { "setDefaultRWConcern": 1, "defaultReadConcern": { "level": "majority" } }).await;
    let quickly = |mut command: Document| {
        command.insert("writeConcern", doc! { "w": 1 });
        command
    };

    for id in 10..20 {
        let update =
            |filter, fields| quickly(doc! { "update": EVENTS, "updates": [{ "q": filter, "u": { "$set": fields } }] });
        twins.both(update(doc! { "_id": id }, doc! { "state": "new" })).await;
        twins.same_reply(update(doc! { "state": "new" }, doc! { "state": "due" }), &["n"]).await;
        let take = doc! { "findAndModify": EVENTS, "query": { "state": "due" }, "sort": { "tag": 1 }, "remove": true };
        twins.same_reply(quickly(take), &["value._id"]).await;
        twins.both(quickly(doc! { "insert": EVENTS, "documents": [{ "_id": id }] })).await;
    }
}

#[tokio::test]
async fn client_of_the_stable_api_reads_writes_and_cannot_commit_a_duplicate() {
    let twins = Twins::filled(Server::ReplicaSet).await;
    twins.scene.app.create_index("n", doc! { "key": { "n": 1 }, "unique": true }).await.succeeded();
    twins.scene.settled().await;
    let mut options = ClientOptions::parse(twins.scene.proxy.uri()).await.unwrap();
    options.server_api = Some(ServerApi::builder().version(ServerApiVersion::V1).strict(true).build());
    let client = Client::with_options(options).unwrap();
    let events = client.database(twins.scene.name()).collection::<Document>(EVENTS);

    let sorted =
        events.find(doc! {}).sort(doc! { "n": -1 }).projection(doc! { "user": 1 }).batch_size(2).await.unwrap();
    assert_eq!(sorted.try_collect::<Vec<_>>().await.unwrap().len(), 12);
    assert_eq!(events.count_documents(doc! { "user": 1 }).await.unwrap(), 3);
    let touched = events.update_one(doc! { "_id": 1 }, doc! { "$set": { "ts": hours_ago(97) } }).await.unwrap();
    assert_eq!(touched.modified_count, 1);
    twins.scene.settled().await;

    let mut session = client.start_session().await.unwrap();
    session.start_transaction().await.unwrap();
    let taken = events.update_one(doc! { "_id": 1 }, doc! { "$inc": { "n": -1 } }).session(&mut session).await;
    let error = taken.expect_err("the key is taken").to_string();
    assert!(error.contains(&code::DUPLICATE_KEY.to_string()), "{error}");
    assert!(session.commit_transaction().await.is_err());
    assert_eq!(twins.scene.app.ids(doc! { "n": 0 }).await, [0]);
}

#[tokio::test]
async fn request_with_its_own_concern_and_quorum_does_not_wait_for_a_member_that_is_down() {
    let scene = Scene::hourly(Server::Private(Spec { members: 3, ..Spec::AUTHENTICATED })).await;
    scene.fill(2).await;
    let admin = scene.direct.client().database("admin");
    admin.ok(doc! { "setDefaultRWConcern": 1, "defaultWriteConcern": { "w": 3 } }).await;
    let hello = admin.ok(doc! { "hello": 1 }).await;
    let mut members = scene.upstream.addresses().zip(scene.upstream.processes());
    members.find(|(address, _)| Some(*address) != hello.text("primary")).expect("a secondary").1.signal(Signal::KILL);

    for mut command in [
        doc! { "insert": EVENTS, "documents": [{ "_id": 2, "ts": hours_ago(1) }] },
        doc! { "createIndexes": EVENTS, "indexes": [{ "key": { "n": 1 }, "name": "n" }], "commitQuorum": "majority" },
    ] {
        command.insert("writeConcern", doc! { "w": "majority" });
        let reply = tokio::time::timeout(Duration::from_secs(30), scene.app.reply(command.clone())).await;
        reply.unwrap_or_else(|_| panic!("{command} waited")).succeeded();
    }
    eventually("it has rolled", async || scene.periods().await.len() == 3).await;
}

#[tokio::test]
async fn period_that_cannot_be_reviewed_holds_no_later_one_back() {
    let scene = Scene::with_rule(Server::Private(Spec::STANDALONE), &expiring_after("4s")).await;
    let documents = [doc! { "_id": 0, "ts": from_now(-2 * SECOND) }];
    scene.store_apart(&documents).await;
    let refused = scene.home(0).await;
    let failing =
        doc! { "failCommands": ["find"], "namespace": format!("{}.{refused}", scene.name()), "errorCode": 291 };
    scene.store_apart(&[doc! { "_id": 1, "ts": DateTime::now() }]).await;
    scene.settled().await;
    let later = scene.home(1).await;
    let admin = scene.direct.client().database("admin");
    admin.ok(doc! { "configureFailPoint": "failCommand", "mode": "alwaysOn", "data": failing }).await;

    eventually("the later period is dropped", async || !scene.periods().await.contains(&later)).await;

    assert!(scene.proxy.metrics().await.total("mongoroll_maintenance_failures_total") > 0.0);
}

#[tokio::test]
async fn upstream_may_have_the_options_of_other_drivers() {
    let scene = Scene::with_rule(Server::ReplicaSet, HOURLY).await;
    let options =
        "&compressors=zstd,zlib&zlibCompressionLevel=1&SocketTimeoutMS=5000&timeoutMS=1&w=0&readPreference=secondary";
    let config = scene.config.clone().set("upstream", &(scene.upstream.uri() + options));

    let (_proxy, app) = scene.another_proxy(&config).await;

    app.insert(doc! { "_id": 0, "ts": hours_ago(1) }).await.succeeded();
    assert_eq!(app.ids(doc! {}).await, [0]);
}
