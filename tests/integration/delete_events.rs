//! Change streams give one delete event for each document that expires, and none for a live one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use bson::{DateTime, Document, doc};
use futures_util::future::join_all;
use mongodb::Database;

use crate::fixture::{
    Commands, DAY, Dice, EVENTS, HOUR, HOURLY, Reply, SHORT_LEASE, Scene, Server, Stream, expired, expiring_after,
    from_now, hours_ago, outline, setting, until,
};
use crate::support::{Config, Signal, Spec, eventually};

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

/// Pauses expiry under [`LASTING`], and stores `ids` in a closed period. They expire in `millis`, and the document 0 keeps
/// the period for minutes longer.
async fn pause_and_store(scene: &Scene, ids: impl IntoIterator<Item = i64>, millis: i64) {
    scene.app.create_index("ts", doc! { "key": { "ts": 1 } }).await.succeeded();
    scene.operate("pause NS").await;
    scene.store_apart(&dated([-2], from_now(-LIFE / 2))).await;
    let documents = [dated([0], from_now(-LIFE / 2)), dated(ids, from_now(millis - LIFE))].concat();
    scene.app.ok(doc! { "insert": EVENTS, "documents": documents }).await;
    scene.store_apart(&dated([-3], DateTime::now())).await;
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
    let reuse = async |first: i64| {
        app.insert(doc! { "_id": first }).await.succeeded();
        let mut session = app.session().await;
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
        scene.app.create_index("ts", doc! { "key": { "ts": 1 } }).await.succeeded();
        scene.operate("pause NS").await;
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
    admin.ok(doc! { "configureFailPoint": "failCommand", "mode": { "times": 2 }, "data": slow }).await;
    scene.operate("resume NS --yes").await;
    eventually("a batch has been written", async || scene.proxy.metrics().await.total(BATCHED) > 0.0).await;
    scene.proxy.process().signal(Signal::KILL);
    let unfinished = doc! { "count": "collections", "query": { "watch.unfinished": { "$type": "object" } } };
    assert_eq!(scene.catalog().ok(unfinished).await.number("n"), Some(1));

    scene.replace_proxy(scene.config.clone()).await;
    let mut stream = Stream::open(&scene.app, EVENTS, doc! { "resumeAfter": start }, &[]).await;
    let events = read_deletes(&scene.app, &mut stream, COUNT as usize).await;
    assert_eq!(deleted(&events), (1..=COUNT).collect::<Vec<_>>());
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

        let (mut mirror, mut inserted) = (BTreeSet::new(), BTreeMap::new());
        for event in read_rest(&scene.app, &mut stream).await {
            let is_in_order = match event.text("operationType") {
                Some("insert") => {
                    *inserted.entry(id_of(&event)).or_insert(0) += 1;
                    mirror.insert(id_of(&event))
                }
                Some("delete") => mirror.remove(&id_of(&event)),
                _ => mirror.contains(&id_of(&event)),
            };
            assert!(is_in_order, "{server:?}, {placement}: {event}");
        }
        assert_eq!(inserted.values().sum::<usize>(), inserts.iter().sum::<usize>() + 1);
        assert!(inserted.values().any(|times| *times > 1), "no key was reused");
        let stored: BTreeSet<_> = scene.app.ids(doc! { "_id": { "$ne": LAST } }).await.into_iter().collect();
        assert_eq!(mirror, stored, "{server:?}, {placement}");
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
