//! The proxy behind a stand-in for a free cluster of Atlas.

use std::sync::Arc;

use bson::{Document, doc};

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, code, hours_ago};
use crate::support::atlas::FreeCluster;
use crate::support::{Config, eventually};

fn config_at(address: &str, scene: &Scene) -> Config {
    Config::new(&format!("mongodb://{address}/?directConnection=true"), scene.catalog().name())
}

/// Has the scene's proxy serve all of its database under `rule`, through a new stand-in.
async fn move_to_free_cluster(scene: &mut Scene, rule: &[(&str, &str)]) -> (Arc<FreeCluster>, String) {
    let (cluster, address) = FreeCluster::start(scene.upstream.address(), scene.name()).await;
    let config = config_at(&address, scene).rule(&format!("{}.events*", scene.name()), rule);
    config.run_ok(&["apply", "--yes"]).await;
    scene.restart_proxy(config).await;
    (cluster, address)
}

/// It needs 244 periods.
fn ten_days() -> Vec<(&'static str, &'static str)> {
    [HOURLY, &[("retention", "10d")]].concat()
}

/// Only asking shows what kind of cluster it is, and that it lists neither search indexes nor direct clients.
fn assert_within_limits(cluster: &FreeCluster) {
    let mut refusals = cluster.refusals();
    refusals.retain(|message| {
        !["getEngineVersion", "$listSearchIndexes", "$currentOp"].iter().any(|name| message.contains(name))
    });
    assert_eq!(refusals, [""; 0]);
}

async fn long_pipelines_agree_with_a_plain_collection(periods: i32) {
    let mut scene = Scene::without_rules(Server::ReplicaSet).await;
    let (cluster, _) = move_to_free_cluster(&mut scene, &ten_days()).await;
    scene.fill(periods).await;
    scene.app.ok(doc! { "insert": "plain", "documents": scene.app.find(doc! {}).await }).await;

    let count_up = vec![doc! { "$set": { "n": { "$add": ["$n", "$_id"] } } }; 47];
    let join =
        |from: &str| doc! { "$lookup": { "from": from, "localField": "_id", "foreignField": "_id", "as": "same" } };
    let pipelines = |name: &str| {
        let buckets = doc! { "$bucketAuto": { "groupBy": "$n", "buckets": 2 } };
        let total = doc! { "$group": { "_id": null, "n": { "$sum": "$n" } } };
        [
            (name.to_owned(), [&count_up[..], &[buckets]].concat()),
            (name.to_owned(), [&count_up[..], &[total]].concat()),
            ("plain".to_owned(), [&[join(name)], &count_up[..]].concat()),
        ]
    };
    let aggregate = |(on, stages): (String, Vec<Document>)| doc! { "aggregate": on, "pipeline": stages, "cursor": {} };
    for (rolling, plain) in pipelines(EVENTS).into_iter().zip(pipelines("plain")) {
        assert_eq!(scene.app.rows(aggregate(rolling)).await, scene.direct.rows(aggregate(plain)).await);
    }
    let update = doc! { "update": EVENTS, "updates": [{ "q": {}, "u": { "$inc": { "n": 1 } }, "multi": true }] };
    assert_eq!(scene.app.ok(update).await.number("n"), Some(periods.into()));
    scene.app.create_index("key", doc! { "key": { "ts": 1 }, "unique": true }).await.succeeded();
    assert_eq!(scene.app.insert(doc! { "_id": 0 }).await.code(), Some(code::DUPLICATE_KEY));
    scene.operate("repair --yes").await;
    assert_within_limits(&cluster);

    // An unusual request is first judged under a name that is too long.
    let unusual = doc! { "find": EVENTS, "limit": "2".parse::<bson::Decimal128>().unwrap() };
    assert_eq!(scene.app.rows(unusual).await.len(), 2);
    assert!(cluster.refusals().iter().any(|message| message.contains("too long")));
}

#[tokio::test]
async fn pipelines_and_listings_stay_within_the_limits() {
    long_pipelines_agree_with_a_plain_collection(5).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn more_periods_than_stages_stay_within_the_limits() {
    long_pipelines_agree_with_a_plain_collection(52).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn longest_name_rolls_and_a_rule_that_cannot_fit_is_refused() {
    let mut scene = Scene::without_rules(Server::ReplicaSet).await;
    let (cluster, address) = move_to_free_cluster(&mut scene, &ten_days()).await;
    let name = format!("{EVENTS:n<0$}", 94 - scene.name().len());

    scene.app.ok(doc! { "insert": &name, "documents": [{ "ts": hours_ago(3) }] }).await;
    eventually("it has rolled", async || {
        scene.app.ok(doc! { "insert": &name, "documents": [{ "ts": scene.next_hour() }] }).await;
        scene.direct.collections().await.len() > 1
    })
    .await;
    assert_eq!(scene.app.collections().await, [name]);
    assert_within_limits(&cluster);

    let long_name = format!("{}%Y%m%d%H", "n".repeat(90));
    for (key, cause) in [(("retention", "30d"), "needs 724 periods"), (("name", &long_name), "names of 100 bytes")] {
        let config =
            config_at(&address, &scene).rule(&format!("{}.other", scene.name()), &[&ten_days()[..], &[key]].concat());
        let output = config.run(&["check"]).await;
        assert!(String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).contains(cause), "{output:?}");
    }
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn rolls_wait_near_the_limit_on_collections_and_status_says_so() {
    let mut scene = Scene::without_rules(Server::ReplicaSet).await;
    let (cluster, _) = move_to_free_cluster(&mut scene, &ten_days()).await;
    scene.fill(2).await;
    cluster.crowd(480 - scene.direct.collections().await.len());

    scene.app.insert(doc! { "_id": 2, "ts": scene.next_hour() }).await.succeeded();
    eventually("status says why", async || scene.operate("status").await.contains("limit on collections")).await;
    assert_eq!((scene.home(2).await, scene.periods().await.len()), (scene.home(1).await, 2));

    cluster.crowd(0);
    eventually("it rolls again", async || scene.periods().await.len() == 3).await;
    assert_within_limits(&cluster);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn base_whose_search_indexes_cannot_be_listed_is_adopted_and_never_replaced() {
    let mut scene = Scene::without_rules(Server::ReplicaSet).await;
    scene.app.insert(doc! { "_id": 0, "ts": hours_ago(900) }).await.succeeded();
    let describe = doc! { "listCollections": 1, "filter": { "name": EVENTS } };
    let before = scene.direct.rows(describe.clone()).await;

    let (cluster, _) = move_to_free_cluster(&mut scene, &ten_days()).await;
    scene.spread([doc! { "_id": 1 }]).await;

    eventually("it has expired", async || scene.holders(doc! { "_id": 0 }).await.is_empty()).await;
    assert_eq!(scene.direct.rows(describe).await[0].at("info.uuid"), before[0].at("info.uuid"));
    assert_within_limits(&cluster);
}
