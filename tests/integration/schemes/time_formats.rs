//! Times that are numbers and strings, as stream processors write them.

use bson::{Bson, Document, bson, doc};
use jiff::Timestamp;
use mongoroll::value::{Doc, TimeFormat};

use crate::fixture::{Commands, DAY, Dice, EVENTS, HOUR, Reply, SECOND, Scene, Server, now_millis, setting};
use crate::support::eventually;

fn written(time: i64, format: &str) -> String {
    Timestamp::from_millisecond(time).unwrap().strftime(format).to_string()
}

async fn kept_for_ten_days(field: &str, format: &str) -> Scene {
    let rule = [("time_field", field), ("time_format", format), ("retention", "10d"), ("period", "1d")];
    Scene::with_rule(Server::ReplicaSet, &rule).await
}

#[tokio::test]
async fn collections_made_on_the_fly_roll_and_drop_under_one_pattern() {
    let rule = [("time_field", "ts"), ("time_format", "epoch_ms"), ("retention", "2s"), ("period", "1s")];
    let scene =
        Scene::configured(Server::ReplicaSet, |config, name| config.rule(&format!("{name}.Agg_*"), &rule)).await;
    for name in ["Agg_SECONDS", "Agg_MINUTES"] {
        let documents = [doc! { "_id": 0, "ts": now_millis() }, doc! { "_id": 1, "ts": now_millis() / SECOND }];
        scene.app.ok(doc! { "insert": name, "documents": documents.to_vec() }).await;
    }

    eventually("their periods are dropped", async || scene.holders(doc! { "_id": 0 }).await.is_empty()).await;
    assert_eq!(scene.proxy.metrics().await.total("mongoroll_swept_documents_total"), 0.0);
    assert_eq!(scene.app.rows(doc! { "find": "Agg_MINUTES" }).await[0].number("_id"), Some(1));
}

#[tokio::test]
async fn seconds_in_a_field_of_milliseconds_neither_expire_nor_are_pruned() {
    for field in ["ts", "at.ts"] {
        let (scene, now) = (kept_for_ten_days(field, "epoch_ms").await, now_millis());
        let (old, seconds) = (now - 11 * DAY, now / SECOND);
        let times = [
            bson!(now - 5 * DAY),
            bson!(seconds),
            bson!([seconds, now - 4 * DAY]),
            bson!([seconds, old]),
            bson!(old as f64),
            bson!(now),
        ];
        for (id, time) in (0..).zip(times) {
            let document = if field == "ts" {
                doc! { "_id": id, "ts": time }
            } else {
                doc! { "_id": id, "at": [{ "ts": 7 }, { "ts": time }] }
            };
            scene.app.insert(document).await.succeeded();
        }
        scene.settled().await;

        assert_eq!(scene.app.ids(doc! {}).await, [0, 1, 2, 5], "{field}");
        assert_eq!(
            scene.app.ids(doc! { field: { "$gt": 7, "$lt": now - 9 * DAY }, "_id": { "$in": [1, 2] } }).await,
            [1, 2]
        );
    }
}

#[tokio::test]
async fn local_times_and_offsets_never_expire_early_or_prune_wrongly() {
    let scene = kept_for_ten_days("ts", "iso8601").await;
    let edge = now_millis() - 10 * DAY;
    let cases = [
        (written(edge - HOUR, "%FT%TZ"), false),
        (written(edge + HOUR - 11 * HOUR, "%FT%T-11:00"), true),
        (written(edge - HOUR + 14 * HOUR, "%FT%T.250+1400"), false),
        (written(edge - 11 * HOUR, "%F %T"), true),
        (written(edge - 13 * HOUR, "%FT%R"), false),
        (written(edge - 11 * HOUR, "%F"), true),
        (written(edge - 37 * HOUR, "%F"), false),
        ("01/02/2015".into(), true),
        (written(edge + 5 * DAY, "%FT%T-12:00"), true),
        (written(edge + 8 * DAY, "%FT%TZ"), true),
    ];
    for (id, (time, _)) in (0..).zip(&cases) {
        scene.app.insert(doc! { "_id": id, "ts": time }).await.succeeded();
    }
    scene.settled().await;

    let live = || (0..).zip(&cases).filter(|(_, (_, is_live))| *is_live);
    assert_eq!(scene.app.ids(doc! {}).await, live().map(|(id, _)| id).collect::<Vec<_>>());
    for (bound, _) in &cases {
        let expected: Vec<_> = live().filter(|(_, (time, _))| time <= bound).map(|(id, _)| id).collect();
        assert_eq!(scene.app.ids(doc! { "ts": { "$lte": bound } }).await, expected, "{bound}");
    }
    // An expired holder gives way to an upsert, which the server takes only without `$expr`.
    for (id, upserted) in [(0, 1), (1, 0)] {
        let upsert = doc! { "q": { "_id": id }, "u": { "$set": { "n": 1 } }, "upsert": true };
        assert_eq!(scene.app.ok(doc! { "update": EVENTS, "updates": [upsert] }).await.list("upserted").len(), upserted);
    }
}

/// The proxy's own reading decides what is pruned and probed, and the server's what is hidden.
#[tokio::test]
async fn server_and_proxy_read_every_string_alike() {
    let (scene, mut dice) = (kept_for_ten_days("ts", "iso8601").await, Dice::new(setting("PROPERTY_SEED", 1)));
    let edge = now_millis() - 10 * DAY;
    let mut time = |_| -> Bson {
        let date = dice.pick(&[
            "%F",
            "%F",
            "%F",
            "%F",
            "2015-02-30",
            "2016-02-29",
            "2015-02-29",
            "2015-13-01",
            "0999-01-01",
            "%Y%m%d",
        ]);
        let clock = dice.pick(&[
            "",
            "T%R",
            " %T",
            "T%T.5",
            "T%T.123456789",
            "T%T.1234567890",
            "T%H",
            "T24:00",
            "T23:59:60",
            "t%T",
            "T%T.",
        ]);
        let zone = dice.pick(&[
            "", "", "Z", "z", "+05", "-0930", "+14:00", "-12:00", "+15:00", "+05:60", "-00:00", " ", "\n", "+5",
        ]);
        written(edge + i64::from(dice.within(-60..30)) * HOUR + HOUR / 4, &[date, clock, zone].concat()).into()
    };
    let documents: Vec<Document> = (0..3000).map(|id| doc! { "_id": id, "ts": time(id) }).collect();
    scene.app.ok(doc! { "insert": EVENTS, "documents": &documents }).await;

    let visible = scene.app.ids(doc! {}).await;
    for document in &documents {
        let bytes = document.to_vec().unwrap();
        let read = TimeFormat::Iso8601.read(Doc::at(&bytes).unwrap().get("ts").unwrap());
        // A bare date ends at noon, which the edge may be passing.
        if read.is_none_or(|time| (time - edge).abs() > HOUR / 10) {
            assert_eq!(
                visible.contains(&document.number("_id").unwrap()),
                read.is_none_or(|time| time > edge),
                "{document}"
            );
        }
    }
    assert!((300..2900).contains(&visible.len()), "{} are visible", visible.len());
}
