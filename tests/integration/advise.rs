//! `mongoroll advise`.

use bson::{DateTime, Document, doc};

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, now_millis};
use crate::packaging::{mongoroll, printed, without_config};
use crate::support::{PASSWORD, output_of};

/// A collection with a TTL of one day, and a document for every `gap` milliseconds.
async fn fill(scene: &Scene, name: &str, count: i64, gap: i64, mut index: Document) {
    let now = now_millis();
    let documents: Vec<_> = (0..count).map(|n| doc! { "at": { "ts": DateTime::from_millis(now - n * gap) } }).collect();
    scene.direct.ok(doc! { "insert": name, "documents": documents }).await;
    index.extend(doc! { "name": "ttl", "key": { "at.ts": 1 }, "expireAfterSeconds": 86_400 });
    scene.direct.ok(doc! { "createIndexes": name, "indexes": [index] }).await;
}

#[tokio::test]
async fn advice_is_a_config_for_the_collections_that_would_gain() {
    let scene = Scene::hourly(Server::Authenticated).await;
    let (db, catalog) = (scene.name(), format!("catalog_of_{}", scene.name()));
    fill(&scene, "busy", 3000, 50, doc! {}).await;
    fill(&scene, "quiet", 100, 60_000, doc! {}).await;
    fill(&scene, "partial", 10, 1, doc! { "partialFilterExpression": { "a": { "b": 1 } } }).await;
    scene.direct.ok(doc! { "create": "untimed" }).await;
    scene.direct.ok(doc! { "create": "view", "viewOn": "busy" }).await;
    scene.app.create_index("ttl", doc! { "key": { "ts": 1 }, "expireAfterSeconds": 60 }).await.succeeded();
    scene.fill(1).await;
    scene.upstream.create_user(db, "reader", &["read"]).await;
    let root = scene.upstream.uri().replace("/?", &format!("/{db}?authSource=admin&"));
    let reader = scene.upstream.uri().replace("root:", "reader:") + "&authSource=" + db;

    let advice = printed(without_config(&["advise", &root, "--catalog", &catalog], &[]).await);

    let row = |name: &str| advice.lines().find(|line| line.contains(&format!(" {db}.{name} "))).unwrap_or_default();
    let rate: f64 = row("busy")
        .split(" yes, from 2")
        .next()
        .and_then(|left| left.split_whitespace().last()?.parse().ok())
        .expect(&advice);
    assert!(
        (17.0..23.0).contains(&rate) && row("busy").contains("1d on at.ts") && row("busy").contains("3,000"),
        "{advice}"
    );
    for (name, verdict) in [("quiet", "little"), ("partial", "no: no rule can follow"), (EVENTS, "rolls already")] {
        assert!(row(name).contains(verdict), "{advice}");
    }
    assert!(!advice.contains("untimed") && !advice.contains(PASSWORD), "{advice}");

    // With only the read role, and no database named, the rules are the same.
    let advice = printed(without_config(&["advise"], &[("MONGOROLL_UPSTREAM", &reader)]).await);
    let dir = tempfile::tempdir().expect("a directory");
    std::fs::write(dir.path().join("proxy.toml"), advice).expect("write the config");
    let env = [("MONGOROLL_UPSTREAM", root), ("MONGOROLL_CATALOG", catalog)];
    let mut check = mongoroll(dir.path(), &["check"]);
    check.envs(env);
    let check = printed(output_of(check).await);
    assert!(check.contains(&format!("{db}.busy: adopt")) && check.contains("1d by at.ts"), "{check}");
    assert!(!check.contains("quiet"), "{check}");
}
