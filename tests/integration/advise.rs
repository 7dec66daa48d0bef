//! `mongoroll advise`.

use bson::{DateTime, Document, doc};

use crate::fixture::{Commands, DAY, EVENTS, Reply, Scene, Server, from_now, now_millis};
use crate::packaging::{mongoroll, printed, without_config};
use crate::support::{PASSWORD, Spec, output_of};

/// A collection with a TTL of one day, and a document for every `gap` milliseconds.
async fn fill(scene: &Scene, name: &str, count: i64, gap: i64, mut index: Document) {
    let now = now_millis();
    let documents: Vec<_> = (0..count).map(|n| doc! { "at": { "ts": DateTime::from_millis(now - n * gap) } }).collect();
    scene.direct.ok(doc! { "insert": name, "documents": documents }).await;
    index.extend(doc! { "name": "ttl", "key": { "at.ts": 1 }, "expireAfterSeconds": 86_400 });
    scene.direct.ok(doc! { "createIndexes": name, "indexes": [index] }).await;
}

/// The scene's database, for a user with every right.
fn uri_of(scene: &Scene) -> String {
    let (uri, options) = (scene.upstream.uri(), if scene.upstream.spec().auth { "?authSource=admin" } else { "" });
    format!("{}/{}{options}", uri.rsplit_once('/').expect("a path").0, scene.name())
}

async fn advise(scene: &Scene) -> String {
    let catalog = format!("catalog_of_{}", scene.name());
    printed(without_config(&["advise", &uri_of(scene), "--seconds", "1", "--catalog", &catalog], &[]).await)
}

/// The first line that has `text`, with single spaces.
#[track_caller]
fn line(advice: &str, text: &str) -> String {
    let line = advice.lines().find(|line| line.contains(text)).unwrap_or_else(|| panic!("no {text:?} in\n{advice}"));
    line.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn advice_is_a_config_for_the_collections_that_would_gain() {
    let scene = Scene::hourly(Server::Authenticated).await;
    let (db, catalog) = (scene.name(), format!("catalog_of_{}", scene.name()));
    fill(&scene, "young", 3000, 50, doc! {}).await;
    fill(&scene, "quiet", 100, 60_000, doc! {}).await;
    fill(&scene, "partial", 10, 1, doc! { "partialFilterExpression": { "a": { "b": 1 } } }).await;
    scene.direct.ok(doc! { "create": "untimed" }).await;
    scene.direct.ok(doc! { "create": "view", "viewOn": "young" }).await;
    scene.direct.ok(doc! { "create": "series", "timeseries": { "timeField": "ts" }, "expireAfterSeconds": 60 }).await;
    scene.fill(1).await;
    scene.upstream.create_user(db, "reader", &["read"]).await;
    let reader = scene.upstream.uri().replace("root:", "reader:") + "&authSource=" + db;
    let as_reader = [("MONGOROLL_UPSTREAM", reader.as_str())];

    // With only the read role, and no database named, the rules are the same.
    let (advice, config) = tokio::join!(advise(&scene), without_config(&["advise", "--seconds", "1"], &as_reader));

    let young = line(&advice, ".young ");
    let later: f64 =
        young.split(" 0.0, later ").nth(1).and_then(|rest| rest.split(' ').next()?.parse().ok()).expect(&advice);
    assert!(
        (17.0..23.0).contains(&later) && young.contains("1d on at.ts 3,000") && young.contains("yes, from"),
        "{young}"
    );
    for (name, verdict) in [
        ("quiet", "little"),
        ("partial", "whose filter no rule can follow"),
        (EVENTS, "rolls already"),
        ("untimed", "has no TTL index"),
        ("view", "is a view"),
        ("series", "is a time-series collection"),
    ] {
        assert!(line(&advice, &format!("{db}.{name} ")).contains(verdict), "{advice}");
    }
    assert!(!advice.contains("events_p") && !advice.contains(PASSWORD), "{advice}");

    let dir = tempfile::tempdir().expect("a directory");
    std::fs::write(dir.path().join("proxy.toml"), printed(config)).expect("write the config");
    let mut check = mongoroll(dir.path(), &["check", "--strict"]);
    check.envs([("MONGOROLL_UPSTREAM", uri_of(&scene)), ("MONGOROLL_CATALOG", catalog)]);
    let check = printed(output_of(check).await);
    assert!(check.contains(&format!("{db}.young: adopt")) && check.contains("1d by at.ts"), "{check}");
    assert!(!check.contains("quiet"), "{check}");
}

#[tokio::test]
async fn rate_is_measured_whatever_the_lifetimes() {
    let scene = Scene::without_rules(Server::Standalone).await;
    // For the next minute 40 expire in every second, and most of the documents live for up to a year.
    let start = now_millis();
    let brief = (0..2400).map(|n| doc! { "expireAt": DateTime::from_millis(start + n * 25), "brief": n % 4 != 0 });
    let documents: Vec<_> =
        brief.chain((1..2600).map(|n| doc! { "expireAt": from_now(n * DAY / 7), "brief": true })).collect();
    for (name, mut index) in [("tokens", doc! {}), ("some", doc! { "partialFilterExpression": { "brief": true } })] {
        scene.direct.ok(doc! { "insert": name, "documents": &documents }).await;
        index.extend(doc! { "name": "ttl", "key": { "expireAt": 1 }, "expireAfterSeconds": 0 });
        scene.direct.ok(doc! { "createIndexes": name, "indexes": [index] }).await;
    }

    let advice = advise(&scene).await;

    assert!(line(&advice, ".tokens ").contains(" 40.0 yes"), "{advice}");
    assert!(line(&advice, ".some ").contains(" 30.0 yes"), "{advice}");
}

async fn run_queries(scene: &Scene) {
    fill(scene, "log", 10, 1, doc! {}).await;
    scene.direct.ok(doc! { "createIndexes": "log", "indexes": [{ "name": "user", "key": { "user": 1 } }] }).await;
    for user in ["private", "personal"] {
        scene.direct.ok(doc! { "find": "log", "filter": { "user": user } }).await;
    }
    scene.direct.ok(doc! { "find": "log", "filter": { "_id": 1 } }).await;
    let pipeline = [doc! { "$match": { "at.ts": { "$gt": from_now(0) } } }, doc! { "$group": { "_id": "$user" } }];
    scene.direct.ok(doc! { "aggregate": "log", "pipeline": pipeline.to_vec(), "cursor": {} }).await;
}

#[track_caller]
fn assert_queries_judged(advice: &str) {
    assert!(line(advice, "find by user").contains(" 2 slower"), "{advice}");
    assert!(line(advice, "$group by at.ts").contains(" 1 faster"), "{advice}");
    assert!(!advice.contains("private"), "{advice}");
}

#[tokio::test]
async fn profiled_queries_are_judged() {
    let scene = Scene::without_rules(Server::Standalone).await;
    scene.direct.ok(doc! { "profile": 2 }).await;
    run_queries(&scene).await;
    scene
        .direct
        .ok(doc! { "update": "log", "updates": [{ "q": { "_id": 1 }, "u": { "$set": { "at.ts": 1 } } }] })
        .await;

    let advice = advise(&scene).await;

    assert_queries_judged(&advice);
    assert!(line(&advice, "find by _id").contains(" 1 same"), "{advice}");
    assert!(line(&advice, "updateOne by _id").contains("slower a new time moves"), "{advice}");
    assert!(advice.contains("20% would get faster and 60% slower"), "{advice}");
}

#[tokio::test]
#[ignore = "starts a server of its own"]
async fn queries_in_query_stats_are_judged() {
    let scene = Scene::without_rules(Server::Private(Spec::STANDALONE)).await;
    let record_all = doc! { "setParameter": 1, "internalQueryStatsRateLimit": -1 };
    scene.direct.client().database("admin").reply(record_all).await.succeeded();
    run_queries(&scene).await;

    assert_queries_judged(&advise(&scene).await);
}
