//! Change streams give one delete event for each document that expires, and none for a live one.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use bson::{Binary, DateTime, Document, doc, spec::BinarySubtype};
use futures_util::future::join_all;
use mongodb::Database;

use crate::fixture::{
    Commands, DAY, Dice, EVENTS, HOUR, HOURLY, Reply, SHORT_LEASE, Scene, Server, Stream, expired, expiring_after,
    from_now, hours_ago, outline, setting, until,
};
use crate::support::{Config, Signal, Spec, eventually, eventually_within};

const VIEW: &str = "events_live";
const BATCHED: &str = "mongoroll_batched_delete_events_total";
/// The `_id` of a document whose write shows that a stream has given all earlier events. No negative one is looked at.
const LAST: i64 = -1;

/// Keeps a document for [`LIFE`], so that a test decides by its time when it expires. Events are looked for each second.
const LASTING: &[(&str, &str)] = &[("time_field", "ts"), ("retention", "10min"), ("period", "1s")];
const LIFE: i64 = 600_000;

fn dated(ids: impl IntoIterator<Item = i64>, time: DateTime) -> Vec<Document> {
    ids.into_iter().map(|id| doc! { "_id": id, "ts": time }).collect()
}

fn is_delete(event: &Document) -> bool {
    event.text("operationType") == Some("delete") && id_of(event) >= 0
}

fn deleted(events: &[Document]) -> Vec<i64> {
    let mut ids: Vec<_> = events.iter().filter(|event| is_delete(event)).map(id_of).collect();
    ids.sort_unstable();
    ids
}

fn id_of(event: &Document) -> i64 {
    event.number("documentKey._id").expect("a documentKey")
}

/// Makes the collection roll, and pauses its expiry.
async fn pause(scene: &Scene) {
    scene.app.create_index("ts", doc! { "key": { "ts": 1 } }).await.succeeded();
    scene.app.insert(doc! { "_id": -2 }).await.succeeded();
    scene.operate("pause NS").await;
}

/// Stores `documents` under [`LASTING`] in a closed period.
async fn store_closed(scene: &Scene, documents: &[Document]) {
    scene.store_apart(documents).await;
    scene.store_apart(&dated([-3], DateTime::now())).await;
    scene.settled().await;
}

/// Pauses expiry, and stores `ids` in a closed period. They expire in `millis`, and the document 0 keeps the period for
/// minutes longer.
async fn pause_and_store(scene: &Scene, ids: impl IntoIterator<Item = i64>, millis: i64) {
    pause(scene).await;
    store_closed(scene, &[dated([0], from_now(-LIFE / 2)), dated(ids, from_now(millis - LIFE))].concat()).await;
}

/// [`LASTING`] with a direct view, and another retention for audit records.
async fn with_audits(retention: &str) -> Scene {
    let classes = format!(r#"[{{ match.audit = true, retention = "{retention}" }}]"#);
    Scene::with_rule(Server::ReplicaSet, &[LASTING, &[("retention_for", &classes), ("direct_view", VIEW)]].concat())
        .await
}

fn audit(id: i64, time: DateTime) -> Document {
    doc! { "_id": id, "ts": time, "audit": true }
}

/// The `_id`s from 0 on that show in `collection`, in order.
async fn shown(database: &Database, collection: &str) -> Vec<i64> {
    let find = doc! { "find": collection, "filter": { "_id": { "$gte": 0 } }, "projection": { "_id": 1 } };
    let mut ids: Vec<_> = database.rows(find).await.iter().filter_map(|row| row.number("_id")).collect();
    ids.sort_unstable();
    ids
}

/// The `_id`s that a mirror holds after `events`, each of which must fit what it held before.
fn mirror_of(events: &[Document]) -> Vec<i64> {
    let mut mirror = BTreeSet::new();
    for event in events {
        let is_in_order = match event.text("operationType") {
            Some("insert") => mirror.insert(id_of(event)),
            Some("delete") => mirror.remove(&id_of(event)),
            _ => mirror.contains(&id_of(event)),
        };
        assert!(is_in_order, "{event}");
    }
    mirror.into_iter().collect()
}

/// Reads until `count` deletes have come, and then up to a write made after that.
async fn read_deletes(app: &Database, stream: &mut Stream, count: usize) -> Vec<Document> {
    let mut events = Vec::new();
    while events.iter().filter(|event| is_delete(event)).count() < count {
        events.extend(stream.until(is_delete).await);
    }
    events.extend(read_rest(app, stream).await);
    events
}

async fn read_rest(app: &Database, stream: &mut Stream) -> Vec<Document> {
    let mark = bson::oid::ObjectId::new();
    let touch = doc! { "q": { "_id": LAST }, "u": { "mark": mark }, "upsert": true };
    app.ok(doc! { "update": EVENTS, "updates": [touch] }).await;
    let mut events = stream.until(|event| event.at("fullDocument.mark") == Some(&mark.into())).await;
    events.retain(|event| id_of(event) >= 0);
    events
}

#[tokio::test]
#[ignore = "waits for expiry; tests/full runs it"]
async fn expiry_shows_once_on_every_kind_of_stream_and_maintenance_does_not() {
    let scene = Scene::with_rule(Server::ReplicaSet, &expiring_after("1s")).await;
    let (app, own) = (&scene.app, [doc! { "$match": { "ns.db": scene.name() } }]);
    let mut streams = [
        Stream::open(app, 1, doc! {}, &[]).await,
        Stream::open(app, EVENTS, doc! {}, &[]).await,
        Stream::open(&app.client().database("admin"), 1, doc! { "allChangesForCluster": true }, &own).await,
    ];
    // The second is carried when its period goes, and the last arrives expired.
    for (id, time) in [(0, DateTime::now()), (1, from_now(2000)), (2, from_now(DAY)), (3, expired())] {
        app.insert(doc! { "_id": id, "ts": time }).await.succeeded();
    }
    eventually("they have left the disk", async || {
        scene.holders(doc! { "_id": { "$in": [0, 1, 3] } }).await.is_empty()
    })
    .await;

    for stream in &mut streams {
        let mut lines = outline(&read_rest(app, stream).await);
        lines.sort();
        let expected = [0, 1, 3].map(|id| format!("delete events {id}")).into_iter();
        assert_eq!(lines, expected.chain((0..4).map(|id| format!("insert events {id}"))).collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn batched_events_look_like_the_servers_and_resume_anywhere_through_any_proxy() {
    const COUNT: i64 = 5200;
    let scene = Scene::with_rule(Server::Authenticated, LASTING).await;
    let options = doc! { "fullDocumentBeforeChange": "whenAvailable" };
    let only_deletes = [doc! { "$match": { "operationType": { "$ne": "insert" } } }];
    let mut stream = Stream::open(&scene.app, EVENTS, options.clone(), &[]).await;
    pause_and_store(&scene, 1..=COUNT, -1000).await;
    scene.operate("resume NS --yes").await;
    let mut events = read_deletes(&scene.app, &mut stream, COUNT as usize).await;
    events.retain(is_delete);
    assert_eq!(deleted(&events), (1..=COUNT).collect::<Vec<_>>());
    assert_eq!(scene.proxy.metrics().await.total(BATCHED), COUNT as f64);
    assert_eq!(scene.holders(doc! { "_id": COUNT }).await.len(), 1, "they stay until their period goes");
    assert_eq!(scene.app.collections().await, [EVENTS]);

    scene.app.ok(doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": 0 }, "limit": 1 }] }).await;
    let real = stream.until(is_delete).await.remove(0);
    let shape =
        |event: &Document| event.iter().map(|(key, value)| (key.clone(), value.element_type())).collect::<Vec<_>>();
    assert_eq!((shape(&events[0]), events[0].get("ns")), (shape(&real), real.get("ns")));
    events.push(real);
    let token = |at: usize| events[at].get_document("_id").unwrap().clone();
    assert!((0..events.len()).map(token).is_sorted_by(|a, b| a.text("_data") < b.text("_data")));

    let (_other, app) = scene.another_proxy(&scene.config).await;
    for (at, how) in [(4997, "resumeAfter"), (4999, "startAfter"), (5100, "resumeAfter"), (5199, "resumeAfter")] {
        let start = |token: Document| options.clone().into_iter().chain([(how.to_owned(), token.into())]).collect();
        // A driver that has had no event yet resumes from the token of the first reply.
        let unread = Stream::open(&app, EVENTS, start(token(at)), &[]).await;
        let mut resumed = Stream::open(&app, 1, start(unread.token), &only_deletes).await;
        resumed.batch_size = Some(2);
        let mut rest = resumed.until(is_delete).await;
        if rest.iter().all(|event| id_of(event) != 0) {
            rest.extend(Stream::open(&app, EVENTS, start(resumed.token), &[]).await.until_id(0).await);
        }
        rest.retain(is_delete);
        assert_eq!(rest, events[at + 1..], "after event {at}");
    }
    let direct = doc! { "aggregate": 1, "pipeline": [{ "$changeStream": { "resumeAfter": token(0) } }], "cursor": {} };
    assert!(scene.direct.reply(direct).await.code().is_some(), "the server would skip the rest of the batch");
}

#[tokio::test]
async fn reused_key_gives_one_delete_and_then_its_insert() {
    let scene = Scene::with_rule(Server::ReplicaSet, LASTING).await;
    let (app, mut stream) = (&scene.app, Stream::open(&scene.app, EVENTS, doc! {}, &[]).await);
    pause_and_store(&scene, 1..=7, -1000).await;
    read_rest(app, &mut stream).await;
    let mut session = app.session().await;
    let mut reuse = async |first: i64| {
        app.insert(doc! { "_id": first }).await.succeeded();
        session.begin();
        session.run(doc! { "insert": EVENTS, "documents": [{ "_id": first + 1 }] }).await.succeeded();
        session.commit().await.succeeded();
        app.ok(doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": first + 2 }, "limit": 0 }] }).await;
    };
    reuse(1).await;
    let expected = ["delete events 1", "insert events 1", "delete events 2", "insert events 2", "delete events 3"];
    assert_eq!(outline(&read_rest(app, &mut stream).await), expected, "a pause holds the others back");

    scene.operate("resume NS --yes").await;
    assert_eq!(deleted(&read_deletes(app, &mut stream, 4).await), [4, 5, 6, 7]);
    reuse(4).await;
    assert_eq!(outline(&read_rest(app, &mut stream).await), ["insert events 4", "insert events 5"]);

    // Its new time lies among those that have been reported.
    let backdate = doc! { "q": { "_id": 0 }, "u": { "$set": { "ts": expired() } }, "multi": true };
    app.ok(doc! { "update": EVENTS, "updates": [backdate] }).await;
    assert_eq!(deleted(&read_deletes(app, &mut stream, 1).await), [0]);
}

#[tokio::test]
async fn early_expiry_gives_events_and_an_unwatched_collection_writes_none() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.fill(4).await;
    let drop_home = async |id: i32| scene.operate(&format!("period drop NS {} --yes", scene.home(id).await)).await;
    drop_home(0).await;
    let layout = scene.catalog().rows(doc! { "find": "collections", "filter": { "_id": scene.namespace() } }).await;
    assert!(!layout[0].contains_key("watch") && scene.periods().await.iter().all(|name| !name.contains("expired")));

    let mut stream = Stream::open(&scene.app, EVENTS, doc! {}, &[]).await;
    drop_home(1).await;
    assert_eq!(outline(&read_rest(&scene.app, &mut stream).await), ["delete events 1"]);

    // The consumer is away from here on.
    scene.app.insert(doc! { "_id": 4, "ts": hours_ago(1) }).await.succeeded();
    let shorter = scene.config_with(&[HOURLY, &[("retention", "1d")]].concat());
    shorter.run_ok(&["apply", "--yes"]).await;
    scene.app.insert(doc! { "_id": 5, "ts": hours_ago(48) }).await.succeeded();
    shorter.run_ok(&["unroll", &scene.namespace(), "--yes"]).await;
    let mut resumed = Stream::open(&scene.app, EVENTS, doc! { "resumeAfter": stream.token }, &[]).await;
    let events = read_rest(&scene.app, &mut resumed).await;
    assert_eq!((deleted(&events), events.len()), (vec![2, 3, 5], 5));
    assert_eq!(scene.direct.collections().await, [EVENTS]);
}

#[tokio::test]
#[ignore = "waits for expiry; tests/full runs it"]
async fn events_have_pre_images_where_the_collection_keeps_them() {
    let scene = Scene::with_rule(Server::ReplicaSet, LASTING).await;
    scene.app.ok(doc! { "create": EVENTS, "changeStreamPreAndPostImages": { "enabled": true } }).await;
    let mut stream = Stream::open(&scene.app, EVENTS, doc! { "fullDocumentBeforeChange": "required" }, &[]).await;
    pause_and_store(&scene, 1..=3, -1000).await;
    scene.operate("resume NS --yes").await;

    let events = read_deletes(&scene.app, &mut stream, 3).await;
    let image = |id, kind, field| {
        let is_it = |event: &&Document| id_of(event) == id && event.text("operationType") == Some(kind);
        events.iter().find(is_it).and_then(|event| event.get_document(field).ok()).expect("an image")
    };
    for id in 1..=3 {
        assert_eq!(image(id, "delete", "fullDocumentBeforeChange"), image(id, "insert", "fullDocument"));
    }
}

#[tokio::test]
#[ignore = "waits for expiry; tests/full runs it"]
async fn key_that_was_reused_before_the_first_stream_or_in_another_period_stays() {
    for placement in ["current", "time"] {
        let rule = [LASTING, &[("placement", placement)]].concat();
        let scene = Scene::with_rule(Server::ReplicaSet, &rule).await;
        pause(&scene).await;
        let (app, end) = (&scene.app, from_now(3200));
        scene.store_apart(&dated([1, 2], from_now(3000 - LIFE))).await;
        scene.store_apart(&dated([3], DateTime::now())).await;
        scene.settled().await;
        until(end).await;
        app.insert(doc! { "_id": 1, "ts": DateTime::now() }).await.succeeded();
        assert_eq!(scene.holders(doc! { "_id": 1 }).await.len(), 2);

        let mut stream = Stream::open(app, EVENTS, doc! {}, &[]).await;
        app.insert(doc! { "_id": 2, "ts": DateTime::now() }).await.succeeded();
        scene.operate("resume NS --yes").await;
        eventually("the old one has left the disk", async || scene.holders(doc! { "_id": 1 }).await.len() == 1).await;
        let lines = outline(&read_rest(app, &mut stream).await);
        let expected = &["delete events 2", "insert events 2"][usize::from(placement == "current")..];
        assert_eq!(lines, expected, "{placement}");
    }
}

#[tokio::test]
#[ignore = "waits for expiry; tests/full runs it"]
async fn reused_id_is_not_left_for_a_ttl_index_to_delete_before_a_later_stream() {
    let scene = Scene::with_rule(Server::ReplicaSet, LASTING).await;
    pause(&scene).await;
    scene.app.create_index("seen", doc! { "key": { "seen": 1 }, "expireAfterSeconds": 3600 }).await.succeeded();
    let end = from_now(3200);
    store_closed(&scene, &dated([1], from_now(3000 - LIFE))).await;
    until(end).await;
    scene.app.insert(doc! { "_id": 1, "ts": DateTime::now() }).await.succeeded();
    assert_eq!(scene.holders(doc! { "_id": 1 }).await.len(), 1);
}

#[tokio::test]
#[ignore = "waits for expiry; tests/full runs it"]
async fn transaction_that_outlasts_a_documents_time_comes_before_its_event() {
    let scene = Scene::with_rule(Server::ReplicaSet, LASTING).await;
    let mut stream = Stream::open(&scene.app, EVENTS, doc! {}, &[]).await;
    pause_and_store(&scene, 1..=3, 6000).await;
    scene.operate("resume NS --yes").await;
    read_rest(&scene.app, &mut stream).await;
    let mut session = scene.app.session().await;
    session.begin();
    session.run(doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": 1 }, "limit": 1 }] }).await.succeeded();
    session.run(doc! { "insert": EVENTS, "documents": [{ "_id": 1 }] }).await.succeeded();

    assert_eq!(deleted(&read_deletes(&scene.app, &mut stream, 2).await), [2, 3]);
    session.commit().await.succeeded();
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(outline(&read_rest(&scene.app, &mut stream).await), ["delete events 1", "insert events 1"]);
}

#[tokio::test]
#[ignore = "waits out a lease; tests/full runs it"]
async fn proxy_that_dies_between_two_batches_leaves_one_event_for_each() {
    const COUNT: i64 = 20_000;
    let rule = |config: Config, db: &str| config.set("lease", SHORT_LEASE).rule(&format!("{db}.{EVENTS}"), LASTING);
    let mut scene = Scene::configured(Server::Private(Spec::replica_set(1)), rule).await;
    let start = Stream::open(&scene.app, EVENTS, doc! {}, &[]).await.token;
    pause_and_store(&scene, 1..=COUNT, -1000).await;
    let slow = doc! { "failCommands": ["commitTransaction"], "blockConnection": true, "blockTimeMS": 3000 };
    let admin = scene.direct.client().database("admin");
    admin.ok(doc! { "configureFailPoint": "failCommand", "mode": "alwaysOn", "data": slow }).await;
    scene.operate("resume NS --yes").await;
    eventually("a batch has been written", async || scene.proxy.metrics().await.total(BATCHED) > 0.0).await;
    scene.proxy.process().signal(Signal::KILL);
    let unfinished = doc! { "count": "collections", "query": { "watch.unfinished": { "$type": "object" } } };
    assert_eq!(scene.catalog().ok(unfinished).await.number("n"), Some(1));
    admin.ok(doc! { "configureFailPoint": "failCommand", "mode": "off" }).await;

    scene.replace_proxy(scene.config.clone()).await;
    let mut stream = Stream::open(&scene.app, EVENTS, doc! { "resumeAfter": start }, &[]).await;
    let events = read_deletes(&scene.app, &mut stream, COUNT as usize).await;
    assert_eq!(deleted(&events), (1..=COUNT).collect::<Vec<_>>());
}

#[tokio::test]
async fn document_gets_its_event_when_its_class_expires_or_changes_or_its_period_is_dropped() {
    let scene = with_audits("1h").await;
    let (app, old) = (&scene.app, from_now(-2 * LIFE));
    pause(&scene).await;
    store_closed(
        &scene,
        &[dated([0], from_now(-LIFE / 2)), dated([1], old), vec![audit(2, old), audit(3, old)]].concat(),
    )
    .await;
    let mut stream = Stream::open(app, EVENTS, doc! {}, &[]).await;
    app.update_one(doc! { "_id": 3 }, doc! { "$set": { "audit": false } }).await.succeeded();
    scene.operate("resume NS --yes").await;
    assert_eq!(deleted(&read_deletes(app, &mut stream, 2).await), [1, 3]);
    assert_eq!(shown(&scene.direct, VIEW).await, [0, 2]);

    scene.operate(&format!("period drop NS {} --yes", scene.home(0).await)).await;
    assert_eq!(deleted(&read_rest(app, &mut stream).await), [0, 2]);
    assert_eq!(shown(&scene.direct, VIEW).await, [0; 0]);
}

#[tokio::test]
async fn no_way_of_removing_an_expired_document_deletes_the_live_one_that_has_its_id() {
    let scene = with_audits("1min").await;
    let app = &scene.app;
    app.create_index("key", doc! { "key": { "key": 1 }, "unique": true, "sparse": true }).await.succeeded();
    pause(&scene).await;
    let old: Vec<_> = (1..=4).map(|id| doc! { "_id": id, "ts": from_now(-2 * LIFE), "key": id }).collect();
    store_closed(&scene, &old).await;
    app.ok(doc! { "insert": EVENTS, "documents": dated(1..=3, DateTime::now()) }).await;
    assert_eq!(scene.holders(doc! { "_id": 1 }).await.len(), 2);

    // A delete erases the first, a write takes the key of the second, and a batch has the others.
    let mut stream = Stream::open(app, EVENTS, doc! {}, &[]).await;
    app.ok(doc! { "delete": EVENTS, "deletes": [{ "q": { "key": 1 }, "limit": 0 }] }).await;
    app.insert(doc! { "_id": 9, "key": 2 }).await.succeeded();
    scene.operate("resume NS --yes").await;
    assert_eq!(outline(&read_deletes(app, &mut stream, 1).await), ["insert events 9", "delete events 4"]);
    assert_eq!(shown(app, EVENTS).await, [1, 2, 3, 9]);
}

#[tokio::test]
#[ignore = "runs for many seconds; tests/full runs it"]
async fn survivors_that_expire_before_during_and_after_their_carry_get_one_event() {
    const SURVIVORS: i64 = 10_500;
    const COUNT: i64 = 28_000;
    let scene =
        Scene::with_rule(Server::ReplicaSet, &[&expiring_after("15s")[..], &[("direct_view", VIEW)]].concat()).await;
    let mut stream = Stream::open(&scene.app, EVENTS, doc! {}, &[]).await;
    scene.app.create_index("ts", doc! { "key": { "ts": 1 } }).await.succeeded();
    let (now, end) = (DateTime::now(), from_now(31_000));
    let document = |id: i64| match id {
        ..SURVIVORS => doc! { "_id": id },
        _ if id < SURVIVORS + 1000 => doc! { "_id": id, "ts": from_now((id - SURVIVORS) * 15) },
        _ => doc! { "_id": id, "ts": now },
    };
    store_closed(&scene, &(0..COUNT).rev().map(document).collect::<Vec<_>>()).await;
    let period = scene.home(0).await;
    let is_dropped = async || !scene.periods().await.contains(&period);
    eventually_within(Duration::from_secs(70), "the period is dropped", is_dropped).await;
    until(end).await;

    let events = read_deletes(&scene.app, &mut stream, (COUNT - SURVIVORS) as usize).await;
    let survivors: Vec<_> = (0..SURVIVORS).collect();
    assert!(mirror_of(&events) == survivors && shown(&scene.direct, VIEW).await == survivors);
    let metrics = scene.proxy.metrics().await;
    assert!(metrics.total("mongoroll_carried_documents_total") >= SURVIVORS as f64 && metrics.total(BATCHED) > 0.0);
}

#[tokio::test]
#[ignore = "fills a cap; tests/full runs it"]
async fn mirror_and_direct_view_follow_a_collection_that_max_size_caps() {
    let classes = r#"[{ match.audit = true, retention = "forever" }]"#;
    let rule = [
        ("time_field", "ts"),
        ("retention", "100y"),
        ("max_size", "20MB"),
        ("retention_for", classes),
        ("direct_view", VIEW),
    ];
    let scene = Scene::with_rule(Server::Private(Spec::replica_set(1)), &rule).await;
    let brief = [doc! { "$unset": "fullDocument.noise" }];
    let (app, mut stream) = (&scene.app, Stream::open(&scene.app, EVENTS, doc! {}, &brief).await);
    for batch in 0..70 {
        let document = |id: i64| {
            let mut bytes = vec![0; 10_000];
            rand::fill(&mut bytes[..]);
            let noise = Binary { subtype: BinarySubtype::Generic, bytes };
            doc! { "_id": id, "ts": DateTime::now(), "audit": id % 100 == 0, "noise": noise }
        };
        app.ok(
            doc! { "insert": EVENTS, "documents": (batch * 50..(batch + 1) * 50).map(document).collect::<Vec<_>>() },
        )
        .await;
        scene.direct.client().database("admin").ok(doc! { "fsync": 1 }).await;
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    let mut events = Vec::new();
    eventually("all three agree", async || {
        events.extend(read_rest(app, &mut stream).await);
        let live = shown(app, EVENTS).await;
        live.starts_with(&[0, 100]) && mirror_of(&events) == live && shown(&scene.direct, VIEW).await == live
    })
    .await;
    let metrics = scene.proxy.metrics().await;
    assert!(metrics.total(BATCHED) > 0.0 && metrics.total("mongoroll_swept_documents_total") == 0.0);
}

#[tokio::test]
#[ignore = "runs for many seconds; tests/full runs it"]
async fn unroll_keeps_a_document_that_has_the_id_of_one_reported_from_the_base() {
    let scene = Scene::with_rule(Server::ReplicaSet, LASTING).await;
    let (app, ending) = (&scene.app, from_now(10_000 - LIFE));
    scene.direct.create_index("ts", doc! { "key": { "ts": 1 } }).await.succeeded();
    scene.direct.ok(doc! { "insert": EVENTS, "documents": dated([0], from_now(-LIFE / 2)) }).await;
    scene.direct.ok(doc! { "insert": EVENTS, "documents": dated(1..=2, ending) }).await;
    scene.operate("apply --yes").await;
    let mut stream = Stream::open(app, EVENTS, doc! {}, &[]).await;
    scene.store_apart(&dated([-3], DateTime::now())).await;
    assert_eq!(deleted(&read_deletes(app, &mut stream, 2).await), [1, 2]);
    assert_eq!(scene.proxy.metrics().await.total(BATCHED), 2.0);

    // The unroll is slow enough for a look for expired documents to come after the first has moved.
    app.ok(doc! { "insert": EVENTS, "documents": dated([1, 3, 4, 5], DateTime::now()) }).await;
    scene.operate("unroll NS --yes --rate 1").await;
    assert_eq!(shown(&scene.direct, EVENTS).await, [0, 1, 3, 4, 5]);
    assert_eq!(deleted(&read_rest(app, &mut stream).await), [0; 0]);
}

/// Clients of two proxies insert, extend and delete a few keys at about the time that those expire.
#[tokio::test]
#[ignore = "runs for many seconds; tests/full runs it"]
async fn mirror_follows_keys_that_race_with_their_expiry() {
    for (server, placement) in
        [(Server::ReplicaSet, "current"), (Server::Sharded, "current"), (Server::ReplicaSet, "time")]
    {
        let rule = [&expiring_after("2s")[..], &[("placement", placement)]].concat();
        let scene = Scene::with_rule(server, &rule).await;
        let (other, other_app) = scene.another_proxy(&scene.config).await;
        scene.app.create_index("ts", doc! { "key": { "ts": 1 } }).await.succeeded();
        let mut stream = Stream::open(&scene.app, EVENTS, doc! {}, &[]).await;
        let end = Instant::now() + Duration::from_secs(setting("EVENTS_SECONDS", 12));
        let (apps, moves) = ([&scene.app, &other_app], placement == "current");
        let inserts = join_all((0..4).map(|client| race(apps[client % 2], client as i64, moves, end))).await;
        scene.app.ok(doc! { "insert": EVENTS, "documents": dated([1000], DateTime::now()) }).await;
        let gone = doc! { "ts": { "$lt": from_now(HOUR) } };
        eventually("all that expires has left the disk", async || scene.holders(gone.clone()).await.is_empty()).await;

        let events = read_rest(&scene.app, &mut stream).await;
        assert_eq!(mirror_of(&events), shown(&scene.app, EVENTS).await, "{server:?}, {placement}");
        let inserted: Vec<_> =
            events.iter().filter(|event| event.text("operationType") == Some("insert")).map(id_of).collect();
        assert_eq!(inserted.len(), inserts.iter().sum::<usize>() + 1);
        assert!(inserted.iter().collect::<BTreeSet<_>>().len() < inserted.len(), "no key was reused");
        if moves && matches!(server, Server::ReplicaSet) {
            assert!(scene.proxy.metrics().await.total(BATCHED) + other.metrics().await.total(BATCHED) > 0.0);
        }
    }
}

/// Writes keys of its own until `end`, and gives how many it has inserted.
async fn race(app: &Database, client: i64, moves: bool, end: Instant) -> usize {
    let (mut dice, mut inserts) = (Dice::new(setting("EVENTS_SEED", 1) + client as u64), 0);
    while Instant::now() < end {
        let key = doc! { "_id": client * 100 + dice.below(60) as i64 };
        let time = match dice.below(40) {
            0 if Instant::now() + Duration::from_secs(2) > end => from_now(DAY),
            1 => expired(),
            _ => DateTime::now(),
        };
        match dice.below(10) {
            0 => drop(app.ok(doc! { "delete": EVENTS, "deletes": [{ "q": key, "limit": 0 }] }).await),
            1..4 if moves => drop(app.update_one(key, doc! { "$set": { "ts": time } }).await.succeeded()),
            // Under `placement = "time"` an insert would not meet a live holder.
            _ if app.find(key.clone()).await.is_empty() => {
                app.insert(doc! { "_id": key.get("_id"), "ts": time }).await.succeeded();
                inserts += 1;
            }
            _ => {}
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    inserts
}
