//! `direct_view`, and `$graphLookup` from a rolling collection, which reads a view of the same kind.

use bson::{Document, doc};

use crate::fixture::{
    Commands, DAY, EVENTS, HOURLY, Reply, SECOND, SHORT_LEASE, Scene, Server, Twins, code, expired, expiring_after,
    from_now, hours_ago, until,
};
use crate::support::eventually;

const VIEW: &str = "events_live";

async fn viewed(scene: &Scene) -> Vec<Document> {
    scene.direct.rows(doc! { "find": VIEW, "sort": { "_id": 1 } }).await
}

#[tokio::test]
async fn direct_view_has_the_live_documents_through_rolls_and_drops_and_with_no_proxy() {
    let rule = [&expiring_after("3s")[..], &[("direct_view", "{collection}_live")]].concat();
    let scene = Scene::with_rule(Server::Authenticated, &rule).await;
    let (app, past) = (&scene.app, from_now(-1000));
    let first = [doc! { "_id": 0, "ts": past }, doc! { "_id": 1 }, doc! { "_id": 2, "ts": [from_now(DAY), past] }];
    app.ok(doc! { "insert": EVENTS, "documents": first.to_vec() }).await;
    let oldest = scene.home(0).await;
    scene.store_apart(&[doc! { "_id": 3, "ts": from_now(DAY) }]).await;
    assert_eq!(viewed(&scene).await.pop().and_then(|last| last.number("_id")), Some(3));

    // The undated document survives its period, and shows once throughout.
    eventually("the first period is dropped", async || {
        let reply = scene.direct.reply(doc! { "count": VIEW, "query": { "_id": 1 } }).await;
        assert!(reply.code().is_some() || reply.number("n") == Some(1), "{reply}");
        !scene.periods().await.contains(&oldest)
    })
    .await;
    assert_eq!(viewed(&scene).await, app.find(doc! {}).await);
    assert_eq!(app.ids(doc! {}).await, [1, 3]);
    assert_eq!(app.collections().await, [EVENTS, "system.views"]);
    assert_eq!(app.rows(doc! { "find": VIEW, "sort": { "_id": 1 } }).await, app.find(doc! {}).await);

    let (time, end) = (from_now(-2 * SECOND), from_now(SECOND + 50));
    app.insert(doc! { "_id": 4, "ts": time }).await.succeeded();
    let Scene { proxy, direct, .. } = scene;
    drop(proxy);
    until(end).await;
    let ids = direct.ok(doc! { "distinct": VIEW, "key": "_id" }).await;
    assert_eq!(ids.list("values").len(), 2, "{ids}");
}

#[tokio::test]
async fn direct_view_agrees_with_the_proxy_under_each_kind_of_rule() {
    let classes = r#"[{ match = { level = "debug" }, retention = "1d" }, { match = { level = "audit" }, retention = "forever" }]"#;
    let keys = [
        ("retention", "1mo"),
        ("ttl_field", "ttl"),
        ("lineage", "true"),
        ("retention_for", classes),
        ("direct_view", VIEW),
    ];
    let scene = Scene::with_rule(Server::ReplicaSet, &[HOURLY, &keys].concat()).await;
    scene.fill(2).await;
    let fields = [
        doc! {},
        doc! { "level": "debug" },
        doc! { "level": "audit" },
        doc! { "ttl": -1 },
        doc! { "ttl": 36_000 },
        doc! { "isArchived": true },
    ];
    let timed = fields.iter().flat_map(|fields| {
        [2, 50, 27 * 24, 32 * 24]
            .map(|hours| doc! { "ts": hours_ago(hours) }.into_iter().chain(fields.clone()).collect::<Document>())
    });
    scene.app.ok(doc! { "insert": EVENTS, "documents": timed.collect::<Vec<_>>() }).await;

    let live = scene.app.find(doc! {}).await;
    assert_eq!(live.len(), 2 + 3 + 1 + 4 + 4 + 1);
    assert_eq!(viewed(&scene).await, live);
}

/// A pause keeps the period, as the copying of many survivors would.
#[tokio::test]
async fn direct_view_hides_a_period_that_has_expired_early() {
    let mut scene = Scene::with_rule(Server::ReplicaSet, &[HOURLY, &[("direct_view", VIEW)]].concat()).await;
    scene.store_apart(&[doc! { "_id": 0, "ts": hours_ago(300) }, doc! { "_id": 1 }]).await;
    scene.spread([doc! { "_id": 2 }]).await;
    scene.operate("pause NS").await;
    scene.settled().await;
    let layout = scene.catalog().rows(doc! { "find": "collections", "filter": { "_id": scene.namespace() } }).await;
    let field = format!("periods.{}.expires_early_at", layout[0].list("periods").len() - 2);
    scene.edit_layout(doc! { field: from_now(0).timestamp_millis() }).await;
    scene.restart_proxy(scene.config.clone()).await;

    assert_eq!(scene.app.ids(doc! {}).await, [1, 2]);
    eventually("the view agrees", async || viewed(&scene).await == scene.app.find(doc! {}).await).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn direct_view_takes_no_name_that_is_in_use_and_comes_back_when_dropped() {
    let scene = Scene::configured(Server::ReplicaSet, |config, database| {
        config
            .set("lease", SHORT_LEASE)
            .rule(&format!("{database}.{EVENTS}"), &[HOURLY, &[("direct_view", VIEW)]].concat())
    })
    .await;
    scene.app.ok(doc! { "insert": VIEW, "documents": [{ "_id": "theirs" }] }).await;
    scene.fill(2).await;
    assert_eq!(viewed(&scene).await, [doc! { "_id": "theirs" }]);
    assert_eq!(scene.app.collections().await, [EVENTS, VIEW]);
    assert!(scene.operate("status").await.contains("another collection or view has that name"));

    for _ in 0..2 {
        scene.direct.ok(doc! { "drop": VIEW }).await;
        eventually("the view is there", async || viewed(&scene).await.len() == 2).await;
    }
    scene.app.ok(doc! { "dropDatabase": 1 }).await;
    assert_eq!(scene.direct.collections().await, [""; 0]);
}

fn search(from: &str, options: Document) -> Vec<Document> {
    let mut search =
        doc! { "from": from, "startWith": "$_id", "connectFromField": "next", "connectToField": "_id", "as": "found" };
    search.extend(options);
    let sort = doc! { "$sort": { "_id": 1, "found._id": 1 } };
    vec![doc! { "$graphLookup": search }, doc! { "$unwind": "$found" }, sort]
}

#[tokio::test]
async fn graph_lookup_follows_paths_from_period_to_period() {
    let twins = Twins::filled(Server::Authenticated).await;
    let (app, link) = (&twins.scene.app, doc! { "$set": { "next": [{ "$mod": [{ "$add": ["$n", 5] }, 13] }, 99] } });
    twins.both(doc! { "update": EVENTS, "updates": [{ "q": {}, "u": [link], "multi": true }] }).await;
    twins.both(doc! { "create": "most", "viewOn": EVENTS, "pipeline": [{ "$match": { "n": { "$ne": 7 } } }] }).await;
    twins.both(doc! { "create": "words", "collation": { "locale": "en", "strength": 2 } }).await;
    twins.both(doc! { "insert": "words", "documents": [{ "_id": "RED FOX " }] }).await;

    twins.same_pipeline("users", search(EVENTS, doc! { "depthField": "depth" })).await;
    twins
        .same_pipeline(
            EVENTS,
            search(EVENTS, doc! { "maxDepth": 2, "restrictSearchWithMatch": { "user": { "$ne": 1 } } }),
        )
        .await;
    twins.same_pipeline("users", search("most", doc! {})).await;
    twins.same_pipeline("words", search(EVENTS, doc! { "connectToField": "text" })).await;
    let joined = doc! { "$unionWith": { "coll": "users", "pipeline": search(EVENTS, doc! {}) } };
    twins.same_pipeline("users", [joined]).await;

    // The view follows a roll, and an expired document has been no link all along.
    let last = doc! { "_id": 12, "ts": hours_ago(3), "next": 98 };
    twins.scene.store_apart(std::slice::from_ref(&last)).await;
    twins.plain.insert(last).await.succeeded();
    app.insert(doc! { "_id": 98, "ts": expired() }).await.succeeded();
    twins.same_pipeline("users", search(EVENTS, doc! {})).await;
    assert_eq!(app.collections().await, twins.plain.collections().await);
    twins.same_reply(doc! { "dbStats": 1 }, &["views", "collections", "indexes"]).await;

    let mut session = app.session().await;
    session.begin();
    let reply = session.run(doc! { "aggregate": "users", "pipeline": search(EVENTS, doc! {}), "cursor": {} }).await;
    assert_eq!(reply.code(), Some(code::NOT_SUPPORTED), "{reply}");
    twins.both(doc! { "drop": EVENTS }).await;
    assert_eq!(twins.scene.direct.collections().await, twins.plain.collections().await);
}
