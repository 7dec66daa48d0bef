//! Retention by class: `retention_for`, and partial TTL indexes.

use bson::{Bson, Document, bson, doc};

use crate::fixture::{Commands, DAY, EVENTS, HOURLY, Reply, Scene, Server, code, from_now, hours_ago};
use crate::support::eventually;

fn partial(filter: Document, days: i64) -> Document {
    doc! { "key": { "ts": 1 }, "expireAfterSeconds": days * 86_400, "partialFilterExpression": filter }
}

fn logged(id: i32, level: &str, days_ago: i64) -> Document {
    doc! { "_id": id, "level": level, "ts": from_now(-days_ago * DAY) }
}

/// The TTLs of the newest period's indexes that still delete.
async fn running_ttls(scene: &Scene) -> Vec<i64> {
    let indexes = scene.direct.rows(doc! { "listIndexes": scene.periods().await.pop() }).await;
    indexes.iter().filter_map(|index| index.number("expireAfterSeconds")).filter(|ttl| *ttl < i32::MAX.into()).collect()
}

#[tokio::test]
async fn first_class_that_matches_gives_the_retention() {
    let classes = r#"[
        { match = { audit = true }, retention = "forever" },
        { match = { level = "error" }, retention = "90d" },
        { match = { level = "debug" }, retention = "7d" },
    ]"#;
    let rule = [HOURLY, &[("retention_for", classes), ("ttl_field", "ttl")]].concat();
    let scene = Scene::with_rule(Server::Authenticated, &rule).await;
    let with = |mut document: Document, extra: Document| {
        document.extend(extra);
        document
    };
    let cases = [
        (with(logged(0, "debug", 900), doc! { "audit": true }), true),
        (logged(1, "error", 80), true),
        (logged(2, "error", 100), false),
        (logged(3, "ERROR", 80), false),
        (logged(4, "info", 20), true),
        (logged(5, "debug", 8), false),
        (with(logged(6, "debug", 8), doc! { "ttl": -1 }), true),
        (logged(7, "debug", 6), true),
    ];
    scene.events().insert_many(cases.iter().map(|(document, _)| document)).await.expect("insert");

    assert_eq!(scene.app.ids(doc! {}).await, [0, 1, 4, 6, 7]);
    for (id, (_, is_live)) in (0..).zip(cases) {
        assert_eq!(scene.app.insert(doc! { "_id": id }).await.code(), is_live.then_some(code::DUPLICATE_KEY), "{id}");
    }
    scene.app.update_one(doc! { "_id": 1 }, doc! { "$set": { "level": "info" } }).await.succeeded();
    assert_eq!(scene.app.ids(doc! { "_id": 1 }).await, [0; 0]);
    assert!(scene.operate("status").await.contains(r#"90d for { level: "error" }"#));
    assert!(scene.operate("status --json").await.contains(r#""level""#));
}

/// A lookup by `_id` is judged by the proxy, and a scan by the server, here under a collation that must not count.
#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn partial_filter_matches_what_it_does_on_the_server() {
    let scene = Scene::with_rule(Server::Standalone, &[("period", "1h")]).await;
    let values = bson!([
        null, 1, 1.5, f64::NAN, 7_i64, true, "", "a", "A", "a\n", "a.", "ab", "b", "é", "z\u{0}", [], [1, "a"], [["a"]],
        [null], { "b": 1 }, { "b": null }, { "b": ["a", 2] }, [{ "b": 1 }, { "c": 1 }], [1, { "b": "b" }], hours_ago(1),
    ]);
    let values = values.as_array().expect("an array").iter().map(|value| doc! { "a": value }).chain([doc! {}]);
    let documents: Vec<_> = (0..)
        .zip(values)
        .map(|(id, mut document)| {
            document.extend(doc! { "_id": id, "ts": hours_ago(100) });
            document
        })
        .collect();
    scene.direct.ok(doc! { "insert": "oracle", "documents": &documents }).await;
    let filters = bson!([
        { "a": "a" }, { "a": null }, { "a.b": null }, { "a": { "$in": ["a.", "é", 7, null] } }, { "a": { "$gt": "" } },
        { "a": { "$gte": "a", "$lt": "b" } }, { "a": { "$lte": "a" } }, { "a": { "$gt": "z" } }, { "a": { "$lt": 2 } },
        { "a": { "$gte": f64::NAN } }, { "a.b": { "$exists": true } }, { "a": { "$type": ["number", "array"] } },
        { "a": { "$type": 10 } }, { "$or": [{ "a.b": { "$gt": 1 } }, { "a": true }, { "a": { "$lte": hours_ago(1) } }] },
    ]);
    for filter in filters.as_array().expect("an array").iter().filter_map(Bson::as_document) {
        scene.app.create_index("ttl", partial(filter.clone(), 1)).await.succeeded();
        scene.app.ok(doc! { "insert": EVENTS, "documents": &documents }).await;
        let ids = |rows: Vec<Document>| rows.iter().filter_map(|row| row.number("_id")).collect::<Vec<_>>();
        let live = ids(scene.direct.rows(doc! { "find": "oracle", "filter": { "$nor": [filter] } }).await);

        let collated = doc! { "find": EVENTS, "collation": { "locale": "en", "strength": 1 } };
        assert_eq!(ids(scene.app.rows(collated).await), live, "the server's verdict on {filter}");
        let mut found = Vec::new();
        for id in 0..documents.len() as i32 {
            found.extend(ids(scene.app.rows(doc! { "find": EVENTS, "filter": { "_id": id } }).await));
        }
        assert_eq!(found, live, "the proxy's verdict on {filter}");
        scene.app.ok(doc! { "drop": EVENTS }).await;
    }
}

#[tokio::test]
async fn rule_follows_partial_indexes_and_brings_nothing_back() {
    let scene = Scene::with_rule(Server::Authenticated, &[("period", "1h")]).await;
    scene.app.create_index("all", doc! { "key": { "ts": 1 }, "expireAfterSeconds": 30 * 86_400 }).await.succeeded();
    scene
        .store_apart(&[logged(0, "debug", 10), logged(1, "debug", 10), logged(2, "info", 10), logged(3, "info", 40)])
        .await;
    scene.spread([doc! { "_id": 4 }]).await;

    scene.app.ok(doc! { "dropIndexes": EVENTS, "index": "all" }).await;
    scene.app.create_index("debug", partial(doc! { "level": "debug" }, 7)).await.succeeded();
    assert_eq!(scene.app.ids(doc! {}).await, [2, 4]);
    assert_eq!(running_ttls(&scene).await, [0; 0]);

    scene.app.ok(doc! { "collMod": EVENTS, "index": { "name": "debug", "expireAfterSeconds": 20 * 86_400 } }).await;
    scene.settled().await;
    scene.app.update_one(doc! { "_id": 2 }, doc! { "$set": { "level": "debug" } }).await.succeeded();
    scene.app.insert(logged(1, "debug", 10)).await.succeeded();
    assert_eq!(scene.app.ids(doc! {}).await, [1, 2, 4]);
}

#[tokio::test]
async fn rule_follows_its_index_to_another_field() {
    for drops_first in [true, false] {
        let scene = Scene::with_rule(Server::Standalone, &[("period", "1h")]).await;
        scene.app.create_index("old", doc! { "key": { "ts": 1 }, "expireAfterSeconds": 30 * 86_400 }).await.succeeded();
        let dated = |id, ts, until| doc! { "_id": id, "ts": from_now(ts * DAY), "until": from_now(until * DAY) };
        scene.store_apart(&[dated(0, -20, 1), dated(1, -20, -1), dated(2, -40, 1)]).await;
        scene.spread([doc! { "_id": 3 }]).await;

        let index = doc! { "name": "new", "key": { "until": 1 }, "expireAfterSeconds": 0 };
        let mut commands =
            [doc! { "createIndexes": EVENTS, "indexes": [index] }, doc! { "dropIndexes": EVENTS, "index": "old" }];
        commands.rotate_left(drops_first.into());
        for command in commands {
            scene.app.ok(command).await;
        }
        scene.settled().await;
        scene.app.insert(dated(4, -40, 1)).await.succeeded();

        assert_eq!(scene.app.ids(doc! {}).await, [0, 3, 4]);
        assert_eq!(running_ttls(&scene).await, [0; 0]);
        eventually("the expired documents leave the disk", async || {
            scene.holders(doc! { "_id": { "$in": [1, 2] } }).await.is_empty()
        })
        .await;
    }
}
