//! The exact window, the dropping of periods, and the documents that outlive theirs.

use bson::{Bson, DateTime, Document, bson, doc};

use crate::fixture::{
    Commands, DAY, EVENTS, HOURLY, Reply, SECOND, Scene, Server, code, expired, expiring_after, from_now, hours_ago,
    now_millis, until,
};
use crate::support::{Spec, eventually, gateway::Version};

/// The contract allows the proxy's clock to be this far off.
const CLOCK_ERROR: i64 = 100;

/// Closes the open period by writing the present time in a later second, and waits for the drop.
async fn outlive(scene: &Scene, period: &str) {
    until(from_now(SECOND)).await;
    scene.app.insert(doc! { "ts": DateTime::now() }).await.succeeded();
    eventually("the period is dropped", async || !scene.periods().await.iter().any(|name| name == period)).await;
}

#[tokio::test]
async fn document_is_visible_exactly_until_its_retention_ends() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(1).await;
    let expiry = now_millis() + 1_500;
    scene.app.insert(doc! { "_id": 9, "ts": DateTime::from_millis(expiry - 30 * DAY) }).await.succeeded();
    scene.roll().await;

    eventually("the document expires", async || {
        let began = now_millis();
        let visible = scene.app.ids(doc! { "_id": 9 }).await == [9];
        assert!(visible || now_millis() >= expiry - CLOCK_ERROR, "it expired early");
        assert!(!visible || began <= expiry + CLOCK_ERROR, "it expired late");
        !visible
    })
    .await;
}

#[tokio::test]
async fn expired_document_on_disk_is_seen_by_no_command() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(1).await;
    scene.app.insert(doc! { "_id": 8, "ts": expired(), "gone": true }).await.succeeded();
    scene.roll().await;
    scene.app.insert(doc! { "_id": 9, "ts": [from_now(DAY), expired()], "gone": true }).await.succeeded();
    let gone = doc! { "gone": true };
    let revive = doc! { "$set": { "ts": hours_ago(1) } };

    assert_eq!(scene.app.ids(doc! {}).await, [0]);
    assert_eq!(scene.events().estimated_document_count().await.unwrap(), 1);
    assert_eq!(scene.events().count_documents(doc! {}).await.unwrap(), 1);
    assert_eq!(scene.events().distinct("gone", doc! {}).await.unwrap(), []);
    assert_eq!(scene.events().find_one_and_update(gone.clone(), revive.clone()).await.unwrap(), None);
    assert_eq!(scene.events().update_many(gone.clone(), revive).await.unwrap().matched_count, 0);
    assert_eq!(scene.events().delete_many(gone).await.unwrap().deleted_count, 0);
}

#[tokio::test]
async fn positional_update_hits_the_matched_element_of_an_array_of_times() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.fill(1).await;
    let document = doc! { "_id": 9, "ts": [hours_ago(300), hours_ago(301)], "tags": ["a", "b"] };
    scene.app.insert(document).await.succeeded();

    scene.app.update_one(doc! { "tags": "b" }, doc! { "$set": { "tags.$": "c" } }).await.succeeded();

    assert_eq!(scene.app.ids(doc! { "tags": ["a", "c"] }).await, [9]);
}

#[tokio::test]
async fn expired_periods_are_dropped_whole_and_no_request_fails() {
    let scene = Scene::with_rule(Server::ReplicaSet, &expiring_after("2s")).await;
    let mut written = Vec::new();

    eventually("three periods are dropped", async || {
        let time = DateTime::now();
        scene.app.insert(doc! { "_id": written.len() as i64, "ts": time }).await.succeeded();
        written.push(time);
        let found = scene.app.ids(doc! {}).await;
        let edge = from_now(CLOCK_ERROR - 2 * SECOND);
        let alive: Vec<_> = (written.partition_point(|&time| time <= edge) as i64..written.len() as i64).collect();
        assert!(found.ends_with(&alive), "found {found:?} while {alive:?} live");
        scene.proxy.metrics().await.total("mongoroll_periods_dropped_total") >= 3.0
    })
    .await;

    assert_eq!(scene.holders(doc! { "_id": 0 }).await, [""; 0]);
    let deletes = doc! { "op": "d", "ns": { "$regex": format!("^{}\\.", scene.name()) } };
    let oplog = scene.direct.client().database("local");
    assert_eq!(oplog.ok(doc! { "count": "oplog.rs", "query": deletes }).await.number("n"), Some(0));
}

async fn survivors_outlive_their_period(server: Server) {
    let scene = Scene::with_rule(server, &expiring_after("3s")).await;
    scene.app.create_index("key", doc! { "key": { "key": 1 }, "unique": true, "sparse": true }).await.succeeded();
    let times = [bson!(DateTime::now()), Bson::Null, bson!("soon"), bson!(from_now(DAY)), bson!([])];
    let documents = (0..).zip(times).map(|(id, time)| doc! { "_id": id, "key": id, "ts": time });
    let documents: Vec<_> = documents.chain([doc! { "_id": 5, "key": 5 }]).collect();
    scene.events().insert_many(&documents).await.unwrap();

    outlive(&scene, &scene.home(1).await).await;

    assert_eq!(scene.app.find(doc! { "key": { "$exists": true } }).await, documents[1..]);
    assert_eq!(scene.app.insert(doc! { "_id": 1 }).await.code(), Some(code::DUPLICATE_KEY));
    assert_eq!(scene.app.insert(doc! { "key": 2 }).await.code(), Some(code::DUPLICATE_KEY));
    // As a task queue does when the task ends.
    let dated = scene.app.update_one(doc! { "_id": 1 }, doc! { "$set": { "ts": DateTime::now() } }).await;
    assert_eq!(dated.number("nModified"), Some(1), "{dated}");
    eventually("the survivor expires", async || scene.app.ids(doc! { "_id": 1 }).await.is_empty()).await;
}

#[tokio::test]
async fn survivors_outlive_their_period_on_a_standalone() {
    survivors_outlive_their_period(Server::Standalone).await;
}

#[tokio::test]
async fn survivors_outlive_their_period_on_a_replica_set() {
    survivors_outlive_their_period(Server::Authenticated).await;
}

/// Retires a period of 2,000 expired documents and these `survivors`. Gives how many documents, or index keys
/// where those are more, the server examined for that.
async fn examined_by_a_drop(server: Server, survivors: &[Document]) -> i64 {
    let scene = Scene::hourly(server).await;
    scene.app.create_index("ts", doc! { "key": { "ts": 1 } }).await.succeeded();
    scene.spread([doc! { "_id": "first" }]).await;
    let (period, time) = (scene.home("first").await, hours_ago(200));
    let mut documents: Vec<_> = (100..2100).map(|id| doc! { "_id": id, "ts": time }).collect();
    documents.push(doc! { "_id": "array", "ts": [null, time, from_now(DAY)] });
    documents.splice(1000..1000, survivors.iter().cloned());
    // Through the proxy, a later time would cause a roll.
    scene.direct.ok(doc! { "insert": &period, "documents": documents }).await;
    scene.app.insert(doc! { "_id": "last", "ts": hours_ago(0) }).await.succeeded();
    scene.settled().await;

    scene.direct.ok(doc! { "profile": 2 }).await;
    scene.config_with(&[HOURLY, &[("retention", "100h")]].concat()).run_ok(&["apply", "--yes"]).await;
    eventually("the period is dropped", async || !scene.periods().await.contains(&period)).await;
    scene.direct.ok(doc! { "profile": 0 }).await;

    let stored = scene.app.rows(doc! { "find": EVENTS, "hint": { "$natural": 1 } }).await;
    assert_eq!(stored[..stored.len() - 1], *survivors);
    let by_proxy = doc! { "command.find": &period, "command.comment": { "$ne": "mongoroll sample" } };
    let profile = scene.direct.rows(doc! { "find": "system.profile", "filter": by_proxy }).await;
    assert!(profile.iter().all(|entry| entry.text("planSummary") != Some("COLLSCAN")), "{profile:?}");
    profile.iter().filter_map(|entry| entry.number("docsExamined").max(entry.number("keysExamined"))).sum()
}

#[tokio::test]
async fn drop_examines_only_the_ends_of_the_index_on_the_time() {
    let odd = [
        Bson::MaxKey,
        Bson::Null,
        bson!(from_now(DAY)),
        bson!("soon"),
        bson!(f64::NEG_INFINITY),
        bson!([]),
        bson!([[hours_ago(200)]]),
        Bson::Timestamp(bson::Timestamp { time: 1, increment: 1 }),
        Bson::MinKey,
    ];
    // They keep the order in which they were stored, which is that of neither index.
    let odd = (1..10).rev().zip(odd).map(|(id, time)| doc! { "_id": id, "ts": time });
    let odd: Vec<_> = odd.chain([doc! { "_id": 50 }]).collect();

    let (none, some, on_documentdb) = tokio::join!(
        examined_by_a_drop(Server::ReplicaSet, &[]),
        examined_by_a_drop(Server::Standalone, &odd),
        examined_by_a_drop(Server::DocumentDb(Version::V5_0), &odd[9..]),
    );

    assert!((1..=40).contains(&none) && (1..=150).contains(&some), "{none} and {some}");
    assert!((1..=40).contains(&on_documentdb), "{on_documentdb}");
}

#[tokio::test]
async fn time_extended_in_place_saves_the_document_from_the_drop() {
    let scene = Scene::with_rule(Server::ReplicaSet, &expiring_after("6s")).await;
    scene.events().insert_many([0, 1].map(|id| doc! { "_id": id, "ts": from_now(-2 * SECOND) })).await.unwrap();
    let period = scene.home(0).await;
    scene.app.insert(doc! { "ts": DateTime::now() }).await.succeeded();

    let extended = scene.events().update_many(doc! { "_id": 0 }, doc! { "$set": { "ts": from_now(DAY) } }).await;
    assert_eq!(extended.unwrap().modified_count, 1);
    outlive(&scene, &period).await;

    assert_eq!(scene.app.ids(doc! { "_id": { "$in": [0, 1] } }).await, [0]);
}

#[tokio::test]
async fn open_cursor_outlives_the_expiry_of_a_period_it_has_yet_to_read() {
    let scene = Scene::with_rule(Server::Standalone, &expiring_after("3s")).await;
    let times = [
        from_now(-2 * SECOND).into(),
        Bson::Null,
        Bson::Null,
        from_now(-SECOND).into(),
        Bson::Null,
        DateTime::now().into(),
    ];
    let documents = (0..).zip(times).map(|(id, time)| doc! { "_id": id, "undated": time == Bson::Null, "ts": time });
    scene.events().insert_many(documents).await.unwrap();
    let mut cursor = scene.events().find(doc! { "undated": true }).batch_size(1).await.unwrap();

    // Nothing should happen, so there is no condition to wait on: the drop is due a second before.
    until(from_now(4 * SECOND)).await;

    let mut ids = Vec::new();
    while cursor.advance().await.unwrap() {
        ids.push(cursor.current().get_i32("_id").unwrap());
    }
    assert_eq!(ids, [1, 2, 4]);
}

#[tokio::test]
async fn with_no_retention_the_field_is_the_time_of_expiry() {
    let scene = Scene::with_rule(Server::ReplicaSet, &[("time_field", "session.expires"), ("retention", "0s")]).await;
    let documents =
        (0..).zip([-SECOND, DAY]).map(|(id, left)| doc! { "_id": id, "session": { "expires": from_now(left) } });

    scene.app.ok(doc! { "insert": EVENTS, "documents": documents.collect::<Vec<_>>() }).await;

    assert_eq!(scene.app.ids(doc! {}).await, [1]);
}

#[tokio::test]
async fn write_at_the_present_time_does_not_chase_rolls_that_outlast_their_periods() {
    let scene = Scene::with_rule(Server::Private(Spec::STANDALONE), &expiring_after("100s")).await;
    scene.app.insert(doc! { "_id": 0, "ts": DateTime::now() }).await.succeeded();
    let slow = doc! { "failCommands": ["create"], "blockConnection": true, "blockTimeMS": 2_100 };
    let admin = scene.direct.client().database("admin");
    admin.ok(doc! { "configureFailPoint": "failCommand", "mode": "alwaysOn", "data": slow }).await;
    until(from_now(2 * SECOND)).await;

    let (touch, future) = tokio::join!(
        scene.app.reply(doc! {
            "update": EVENTS,
            "updates": [{ "q": { "_id": 0 }, "u": { "$currentDate": { "ts": true } } }],
            "maxTimeMS": 15_000,
        }),
        scene.app.reply(doc! { "insert": EVENTS, "documents": [{ "ts": from_now(DAY) }], "maxTimeMS": 15_000 }),
    );

    assert_eq!([touch, future].map(|reply| reply.succeeded().number("n")), [Some(1); 2]);
}
