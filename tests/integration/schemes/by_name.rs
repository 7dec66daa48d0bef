//! Monthly tables that others read by name.

use bson::doc;
use futures_util::TryStreamExt;

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, code};
use crate::support::in_time;

const MONTHLY: [(&str, &str); 3] = [("time_field", "ts"), ("retention", "forever"), ("placement", "time")];

#[tokio::test]
async fn tables_are_named_by_month_and_attached_only_by_a_command() {
    let rule = [&MONTHLY[..], &[("time_format", "iso8601"), ("name", "Keyword_Search_Result_%Y-%m")]].concat();
    let scene = Scene::with_rule(Server::ReplicaSet, &rule).await;
    let table = |month: &str| format!("Keyword_Search_Result_{month}");
    scene.direct.ok(doc! { "create": table("2014-11"), "validator": { "ts": { "$exists": true } }, "validationLevel": "strict" }).await;
    scene.direct.ok(doc! { "insert": table("2014-11"), "documents": [{ "_id": 0, "ts": "2014-11-30" }] }).await;
    scene.direct.ok(doc! { "insert": "mixed", "documents": [{ "ts": "2014-01-31" }, { "ts": "2014-02-01" }] }).await;
    let mut stream = scene.events().watch().await.unwrap();
    for (id, time) in [(1, "2014-12-31T23:30:00-08:00"), (2, "2015-01-01"), (3, "2015-03-02 10:00")] {
        scene.app.insert(doc! { "_id": id, "ts": time }).await.succeeded();
    }
    assert_eq!([scene.home(1).await, scene.home(2).await], ["2014-12", "2015-01"].map(table));

    assert!(scene.operate("repair --yes").await.contains("not attached: Keyword_Search_Result_2014-11"));
    assert_eq!(scene.app.ids(doc! {}).await, [1, 2, 3]);
    assert_eq!(scene.app.collections().await, [table("2014-11"), EVENTS.into(), "mixed".into()]);

    assert!(scene.refusal_of("period attach NS mixed --yes").await.contains("not one period of 1mo"));
    scene.operate(&format!("period attach NS {} --yes", table("2014-11"))).await;
    scene.app.insert(doc! { "_id": 4, "ts": "2014-11-02" }).await.succeeded();
    assert_eq!(scene.home(4).await, table("2014-11"));
    assert_eq!(scene.app.ids(doc! { "ts": { "$lt": "2015-01-01" } }).await, [0, 1, 4]);
    assert_eq!(
        scene.read_by(doc! { "ts": { "$gte": "2015-01-01", "$lt": "2015-02-01" } }).await,
        [EVENTS.into(), table("2015-01")]
    );
    let error = scene.app.insert(doc! { "_id": 2, "ts": "2015-01-05" }).await.to_string();
    assert!(error.contains(&scene.namespace()) && !error.contains("Keyword"), "{error}");
    for id in 1..5 {
        let event = in_time("an event", stream.try_next()).await.unwrap().unwrap();
        assert_eq!((event.ns.unwrap().coll.unwrap(), event.document_key), (EVENTS.into(), Some(doc! { "_id": id })));
    }
}

#[tokio::test]
async fn split_field_picks_the_table_and_prunes() {
    let split = [
        ("time_format", "epoch_s"),
        ("name", "Keyword_Search_Result_{value}_%Y_%m"),
        ("split_by", "{ field = 'platform', values = ['iPhone', 'iPad'] }"),
    ];
    let scene = Scene::with_rule(Server::Standalone, &[MONTHLY, split].concat()).await;
    let (january, table) = (1_420_200_000, |value: &str| format!("Keyword_Search_Result_{value}_2015_01"));
    let platforms = [bson::bson!("iPhone"), "iPad".into(), "Web".into(), ["iPhone", "Web"].to_vec().into()];
    let documents: Vec<_> =
        (0..).zip(platforms).map(|(id, platform)| doc! { "_id": id, "ts": january, "platform": platform }).collect();
    scene.app.ok(doc! { "insert": EVENTS, "documents": documents }).await;
    scene.app.ok(doc! { "update": EVENTS, "updates": [{ "q": { "_id": 4, "platform": "iPad" }, "u": { "$set": { "ts": january } }, "upsert": true }] }).await;

    for (id, home) in
        [table("iPhone"), table("iPad"), table("other"), EVENTS.into(), table("iPad")].into_iter().enumerate()
    {
        assert_eq!(scene.home(id as i32).await, home);
    }
    assert_eq!(scene.app.ids(doc! { "platform": "iPhone" }).await, [0, 3]);
    assert_eq!(scene.read_by(doc! { "platform": "iPhone" }).await, [EVENTS.into(), table("iPhone")]);
    assert_eq!(scene.read_by(doc! { "platform": { "$in": ["Web"] } }).await, [EVENTS.into(), table("other")]);
    let moved = scene.app.update_one(doc! { "_id": 0 }, doc! { "$set": { "platform": "iPad" } }).await;
    assert_eq!(moved.code(), Some(code::NOT_SUPPORTED));
}
