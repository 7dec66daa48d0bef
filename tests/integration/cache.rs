//! The cache of closed periods' results: when it answers, and that it never hides a change.

use bson::{Bson, Document, bson, doc};
use mongodb::{Client, Database};

use crate::fixture::{Commands, EVENTS, HOUR, HOURLY, Reply, Scene, Server, code, expired, from_now, until};
use crate::support::{PASSWORD, Spec, eventually};

fn total() -> Document {
    doc! { "aggregate": EVENTS, "pipeline": [{ "$group": { "_id": null, "n": { "$sum": "$n" } } }], "cursor": {} }
}

pub async fn sum(app: &Database) -> i64 {
    app.rows(total()).await[0].number("n").expect("a sum")
}

/// Repeats `read` until `explain` says that so many `periods` come from the cache.
async fn until_cached(app: &Database, read: &Document, periods: i64) {
    eventually(&format!("{periods} periods are cached for {read}"), async || {
        app.ok(read.clone()).await;
        let explained = app.ok(doc! { "explain": read, "verbosity": "queryPlanner" }).await;
        explained.number("mongoroll.cache.hits") == Some(periods)
    })
    .await;
}

pub async fn until_sum_is_cached(app: &Database, periods: i64) {
    until_cached(app, &total(), periods).await;
}

async fn hits(scene: &Scene) -> f64 {
    scene.proxy.metrics().await.total("mongoroll_cache_hits_total")
}

/// Documents 0 to 3, with an `n` of 0, in three closed periods and the open one.
async fn filled(server: Server) -> Scene {
    let scene = Scene::hourly(server).await;
    scene.fill(4).await;
    scene.settled().await;
    scene
}

#[tokio::test]
async fn repeated_read_leaves_closed_periods_alone_while_its_window_moves() {
    let scene = Scene::hourly(Server::Authenticated).await;
    for id in 0..4 {
        // A document that arrives expired must not keep its period out of the cache.
        let (live, late) =
            (doc! { "_id": id, "n": id, "ts": scene.next_hour() }, doc! { "_id": -1 - id, "ts": expired() });
        scene.store_apart(&[live, late][..if id == 1 { 2 } else { 1 }]).await;
    }
    scene.settled().await;
    let reads = |millis: i64| {
        let window = doc! { "ts": { "$lt": from_now(millis) } };
        let group = |id: Bson| vec![doc! { "$match": &window }, doc! { "$group": { "_id": id, "n": { "$sum": 1 } } }];
        let by_parity = [group(doc! { "$mod": ["$n", 2] }.into()), vec![doc! { "$sort": { "_id": 1 } }]].concat();
        [
            (doc! { "count": EVENTS, "query": &window }, "n", Bson::from(4)),
            (doc! { "distinct": EVENTS, "key": "n", "query": &window }, "values", vec![0, 1, 2, 3].into()),
            (
                doc! { "aggregate": EVENTS, "pipeline": group(1.into()), "cursor": {} },
                "cursor.firstBatch.0.n",
                4.into(),
            ),
            (doc! { "aggregate": EVENTS, "pipeline": by_parity, "cursor": {} }, "cursor.firstBatch.1.n", 2.into()),
        ]
    };
    for (read, ..) in reads(0) {
        until_cached(&scene.app, &read, 3).await;
    }

    let (open, before) = (format!("{}.{}", scene.name(), scene.home(3).await), hits(&scene).await);
    scene.direct.ok(doc! { "profile": 2 }).await;
    for (read, path, expected) in reads(1000) {
        assert_eq!(scene.app.ok(read.clone()).await.at(path), Some(&expected), "{read}");
    }
    let on_closed = doc! { "ns": { "$regex": "events_p", "$ne": open }, "user": format!("app@{}", scene.name()) };
    assert_eq!(scene.direct.rows(doc! { "find": "system.profile", "filter": on_closed }).await, []);
    assert_eq!(hits(&scene).await - before, 12.0);
}

#[tokio::test]
async fn window_that_starts_within_a_period_counts_each_document_once() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.app.create_index("ts", doc! { "key": { "ts": 1 } }).await.succeeded();
    let hour = scene.next_hour().timestamp_millis() / HOUR * HOUR;
    let at = |seconds: i64| bson::DateTime::from_millis(hour + seconds * 1000);
    // The start is rounded up to 225 s.
    let times = [bson!(at(0)), bson!(at(100)), bson!(at(225)), bson!(at(900)), bson!([at(150), at(900)])];
    let documents: Vec<_> = (0..).zip(times).map(|(id, ts)| doc! { "_id": id, "ts": ts, "n": 1 << id }).collect();
    scene.store_apart(&documents).await;
    scene.roll().await;
    scene.settled().await;
    let since = |seconds| {
        let stages = [
            doc! { "$match": { "ts": { "$gte": at(seconds) } } },
            doc! { "$group": { "_id": 0, "n": { "$sum": "$n" } } },
        ];
        doc! { "aggregate": EVENTS, "pipeline": &stages[..], "cursor": {} }
    };
    until_cached(&scene.app, &since(1), 1).await;

    let before = hits(&scene).await;
    for (seconds, expected) in [(100, 0b11110), (101, 0b11100), (224, 0b11100)] {
        assert_eq!(scene.app.rows(since(seconds)).await[0].number("n"), Some(expected), "from {seconds} s");
    }
    assert_eq!(hits(&scene).await - before, 3.0);
}

#[tokio::test]
async fn every_kind_of_write_through_another_proxy_shows_at_once() {
    let scene = filled(Server::ReplicaSet).await;
    let (_proxy, other) = scene.another_proxy(&scene.config.clone().set("lease", "1s")).await;
    let add = |id: i32| doc! { "update": EVENTS, "updates": [{ "q": { "_id": id }, "u": { "$inc": { "n": 1 } } }] };
    scene.app.ok(add(0)).await;
    assert!(!scene.catalog().collections().await.contains(&"generations".into()), "nobody caches, but a write marked");
    until_sum_is_cached(&scene.app, 3).await;

    other.ok(add(0)).await;
    assert_eq!(sum(&scene.app).await, 2);

    // The transaction's mark outlasts those of later writes, so its period is not cached before the commit.
    let mut session = other.session().await;
    session.begin();
    session.run(add(1)).await.succeeded();
    other.ok(add(0)).await;
    until_sum_is_cached(&scene.app, 2).await;
    session.commit().await.succeeded();
    assert_eq!(sum(&scene.app).await, 4);

    // Nobody reads while these marks are set, so only the generations tell of the writes.
    until_sum_is_cached(&scene.app, 3).await;
    other.update_one(doc! { "_id": 0 }, doc! { "$set": { "ts": from_now(0) } }).await.succeeded();
    other.ok(doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": 1 }, "limit": 0 }] }).await;
    scene.unmarked().await;
    assert_eq!(sum(&scene.app).await, 3);
}

#[tokio::test]
async fn document_leaves_a_cached_result_when_it_expires() {
    let scene = Scene::with_rule(Server::Standalone, &[HOURLY, &[("retention", "300h")]].concat()).await;
    let end = from_now(2000);
    let nearly_expired = bson::DateTime::from_millis(end.timestamp_millis() - 300 * 3_600_000);
    let first = [doc! { "_id": 0, "n": 1, "ts": scene.next_hour() }, doc! { "_id": 1, "n": 10, "ts": nearly_expired }];
    scene.store_apart(&[&first[..], &[doc! { "_id": 2, "ts": expired() }]].concat()).await;
    scene.spread([3, 4].map(|id| doc! { "_id": id })).await;
    eventually("results are cached", async || sum(&scene.app).await > 0 && hits(&scene).await > 0.0).await;

    until(bson::DateTime::from_millis(end.timestamp_millis() + 100)).await;
    assert_eq!(sum(&scene.app).await, 1);
}

#[tokio::test]
async fn cached_rows_and_marks_need_the_rights_that_the_database_asks_for() {
    let scene = filled(Server::Authenticated).await;
    scene.upstream.create_user(scene.name(), "viewer", &["read"]).await;
    let viewer = scene.as_user(Some("viewer")).await;
    until_sum_is_cached(&viewer, 3).await;

    let refused = viewer.update_one(doc! { "_id": 0 }, doc! { "$inc": { "n": 1 } }).await;
    assert_eq!(refused.code(), Some(code::UNAUTHORIZED));
    assert_eq!(scene.catalog().rows(doc! { "find": "generations" }).await, []);

    // A role for the open period alone gets through the only read of a period that a hit needs.
    let open = doc! { "resource": { "db": scene.name(), "collection": scene.home(3).await }, "actions": ["find"] };
    scene.direct.ok(doc! { "createRole": "latest", "privileges": [open], "roles": [] }).await;
    scene.upstream.create_user(scene.name(), "narrow", &["latest"]).await;
    scene.direct.ok(doc! { "updateUser": "viewer", "roles": ["latest"] }).await;
    for user in [viewer, scene.as_user(Some("narrow")).await, scene.as_user(None).await] {
        for _ in 0..3 {
            assert_eq!(user.reply(total()).await.code(), Some(code::UNAUTHORIZED));
        }
    }
}

#[tokio::test]
async fn repair_takes_in_a_direct_write_and_a_drop_leaves_nothing_cached() {
    let scene = filled(Server::Standalone).await;
    until_sum_is_cached(&scene.app, 3).await;
    let direct = doc! { "update": scene.home(0).await, "updates": [{ "q": {}, "u": { "$set": { "n": 5 } } }] };
    scene.direct.ok(direct).await;
    scene.operate("repair NS --yes").await;
    eventually("the repair has settled", async || sum(&scene.app).await == 5).await;

    until_sum_is_cached(&scene.app, 3).await;
    scene.app.update_one(doc! { "_id": 1 }, doc! { "$set": { "n": 1 } }).await.succeeded();
    scene.app.ok(doc! { "drop": EVENTS }).await;
    scene.fill(3).await;
    assert_eq!(sum(&scene.app).await, 0);
    let generations = async || scene.catalog().rows(doc! { "find": "generations" }).await;
    eventually("the dropped period's generation has gone", async || generations().await.is_empty()).await;
}

#[tokio::test]
async fn nothing_is_cached_or_marked_under_a_cache_mb_of_zero() {
    let configure = |config: crate::support::Config, name: &str| {
        config.set("cache_mb", "0").rule(&format!("{name}.{EVENTS}"), HOURLY)
    };
    let scene = Scene::configured(Server::Standalone, configure).await;
    scene.fill(2).await;
    scene.settled().await;
    for _ in 0..4 {
        sum(&scene.app).await;
    }
    let explained = scene.app.ok(doc! { "explain": total() }).await;
    assert!(explained.to_string().contains("cache_mb is 0"), "{explained}");
    let layout = &scene.catalog().rows(doc! { "find": "collections", "filter": { "_id": scene.namespace() } }).await[0];
    assert_eq!((layout.get("marks_since"), scene.proxy.metrics().await.total("mongoroll_cache_bytes")), (None, 0.0));
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn lagging_secondary_and_majority_reader_get_what_they_would_without_the_cache() {
    let configure = |config: crate::support::Config, name: &str| {
        config.set("present_as", "router").rule(&format!("{name}.{EVENTS}"), HOURLY)
    };
    let scene = Scene::configured(Server::Private(Spec { auth: true, ..Spec::replica_set(3) }), configure).await;
    scene.fill(4).await;
    scene.settled().await;
    let login = format!("mongodb://root:{PASSWORD}@");
    let own = Client::with_uri_str(format!("{login}{}", scene.proxy.address())).await.unwrap().database(scene.name());
    let on_secondary = async || {
        let secondary = mongodb::options::ReadPreference::Secondary { options: None };
        own.run_command(total()).selection_criteria(secondary.into()).await.unwrap().batch()[0].number("n")
    };
    let mut at_majority = total();
    at_majority.insert("readConcern", doc! { "level": "majority" });
    let at_majority = async || own.rows(at_majority.clone()).await[0].number("n");
    let until_both_hit = async |expected: i64| {
        eventually("both reads hit", async || {
            let before = hits(&scene).await;
            let sums = [on_secondary().await, at_majority().await];
            sums == [Some(expected); 2] && hits(&scene).await - before == 6.0
        })
        .await;
    };
    until_both_hit(0).await;

    let mut secondaries = Vec::new();
    for address in scene.upstream.addresses() {
        let admin =
            Client::with_uri_str(format!("{login}{address}/?directConnection=true")).await.unwrap().database("admin");
        let is_secondary = admin.ok(doc! { "hello": 1 }).await.get_bool("secondary").unwrap();
        secondaries.extend(is_secondary.then_some(admin));
    }
    let replication = async |mode: &str| {
        for admin in &secondaries {
            admin.ok(doc! { "configureFailPoint": "rsSyncApplyStop", "mode": mode }).await;
        }
    };
    replication("alwaysOn").await;
    let add = doc! { "update": EVENTS, "updates": [{ "q": { "_id": 0 }, "u": { "$inc": { "n": 1 } } }], "writeConcern": { "w": 1 } };
    own.ok(add).await;
    assert_eq!(sum(&own).await, 1);
    for _ in 0..5 {
        assert_eq!([on_secondary().await, at_majority().await], [Some(0); 2]);
    }
    replication("off").await;
    until_both_hit(1).await;
}
