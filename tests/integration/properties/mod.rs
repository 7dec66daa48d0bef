//! The proxy's own order of values, and its pruning, held to the server's answers.

mod values;

use bson::{Bson, DateTime, Document, doc};
use mongoroll::value::{Doc, Value, compare, write_canonical};
use proptest::prelude::*;
use proptest::sample::select;

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, hours_ago};
use values::{Sampler, nested, scalar};

const ORACLE: &str = "oracle";
const PERIODS: i64 = 8;

#[tokio::test]
async fn values_compare_as_the_server_compares_them() {
    let scene = Scene::without_rules(Server::Standalone).await;
    let (mut sampler, value) = (Sampler::new(), prop_oneof![3 => scalar(), 1 => nested(scalar())]);
    let pairs: Vec<_> =
        (0..20_000).map(|id| doc! { "_id": id, "a": sampler.draw(&value), "b": sampler.draw(&value) }).collect();
    scene.direct.ok(doc! { "insert": ORACLE, "documents": &pairs }).await;
    let pipeline = [doc! { "$project": { "order": { "$cmp": ["$a", "$b"] } } }, doc! { "$sort": { "_id": 1 } }];
    let answers = scene.direct.rows(doc! { "aggregate": ORACLE, "pipeline": pipeline.to_vec(), "cursor": {} }).await;

    assert_eq!(answers.len(), pairs.len());
    for (pair, answer) in pairs.iter().zip(&answers) {
        let bytes = pair.to_vec().unwrap();
        let [a, b] = ["a", "b"].map(|key| Doc::at(&bytes).unwrap().get(key).unwrap());
        assert_eq!(Some(compare(a, b) as i64), answer.number("order"), "{pair:?}");
        // A key filter that told equal values apart would say that a present key is absent.
        assert!(compare(a, b).is_ne() || canonical(a) == canonical(b), "{pair:?}");
    }
}

fn canonical(value: Value) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_canonical(value, &mut |part| bytes.extend_from_slice(part));
    bytes
}

/// A time in the hour of one of the periods.
fn time(hours: impl Strategy<Value = i64>) -> impl Strategy<Value = Bson> {
    (hours, -1..2_i64)
        .prop_map(|(hour, millis)| DateTime::from_millis(hours_ago(100 - hour).timestamp_millis() + millis).into())
}

/// Fills the rolling collection and the oracle alike. Every other period holds only tidy documents,
/// so that its zone is narrow; the rest hold anything in the fields that zones describe.
async fn fill(scene: &Scene, sampler: &mut Sampler) {
    for (db, name) in [(&scene.app, EVENTS), (&scene.direct, ORACLE)] {
        // Partial, so that it gives `k.a` a zone and refuses nothing.
        let index =
            doc! { "key": { "k.a": 1 }, "name": "k", "unique": true, "partialFilterExpression": { "never": 1 } };
        db.ok(doc! { "createIndexes": name, "indexes": [index] }).await;
    }
    for hour in 0..PERIODS {
        let tidy =
            (time(Just(hour)), 0..10_i64).prop_map(move |(ts, k)| doc! { "ts": ts, "k": { "a": hour * 10 + k } });
        let odd_time =
            nested(prop_oneof![time(0..=hour), scalar().prop_filter("live", |value| value.as_datetime().is_none())]);
        let odd = (prop::option::of(odd_time), nested(scalar()), nested(scalar()), any::<bool>()).prop_map(
            |(ts, k, a, wrap)| {
                let k = if wrap { doc! { "a": a }.into() } else { k };
                ts.map(|ts| ("ts".to_owned(), ts)).into_iter().chain([("k".to_owned(), k)]).collect::<Document>()
            },
        );
        let documents = (0..12).map(|at| {
            let mut document = if at == 0 || hour % 2 == 0 { sampler.draw(&tidy) } else { sampler.draw(&odd) };
            document.insert("_id", hour * 100 + at);
            document
        });
        let documents: Vec<_> = documents.collect();
        scene.store_apart(&documents).await;
        assert_eq!(scene.direct.ok(doc! { "insert": ORACLE, "documents": documents }).await.number("n"), Some(12));
    }
    assert_eq!(scene.periods().await.len() as i64, PERIODS);
    scene.settled().await;
}

fn filter() -> impl Strategy<Value = Document> {
    let operand = || {
        prop_oneof![
            3 => time(0..PERIODS),
            3 => (0..80_i64).prop_map(Bson::from),
            2 => (0..800).prop_map(Bson::Int32),
            3 => nested(scalar()),
        ]
    };
    let test = prop_oneof![
        (select(vec!["$eq", "$ne", "$gt", "$gte", "$lt", "$lte"]), operand())
            .prop_map(|(operator, value)| doc! { operator: value }),
        (operand(), operand()).prop_map(|(low, high)| doc! { "$gte": low, "$lt": high }),
        prop::collection::vec(operand(), 0..3).prop_map(|values| doc! { "$in": values }),
    ];
    let condition = prop_oneof![3 => test.prop_map(Bson::from), 1 => operand()];
    let clause = (select(vec!["ts", "_id", "k.a"]), condition).prop_map(|(path, condition)| doc! { path: condition });
    clause.prop_recursive(2, 4, 2, |inner| {
        (select(vec!["$and", "$or", "$nor"]), prop::collection::vec(inner, 1..3))
            .prop_map(|(operator, clauses)| doc! { operator: clauses })
    })
}

#[tokio::test]
async fn pruning_and_merging_never_change_an_answer() {
    let (scene, mut sampler) = (Scene::hourly(Server::Standalone).await, Sampler::new());
    fill(&scene, &mut sampler).await;
    let sort = (select(vec!["ts", "k.a", "k", "_id"]), select(vec![1, -1]));
    let query = (filter(), sort, select(vec![0, 1, 5]));
    let (mut answered, mut pruned) = (0, 0);
    for round in 0..1500 {
        let (filter, (path, direction), limit) = sampler.draw(&query);
        let find = |name| {
            doc! {
                "find": name,
                "filter": &filter,
                "sort": { path: direction, "_id": direction },
                "limit": limit,
            }
        };
        let (ours, theirs) = (scene.app.reply(find(EVENTS)).await, scene.direct.reply(find(ORACLE)).await);
        let ids = |reply: &Document| {
            reply.code().is_none().then(|| reply.batch().iter().map(|row| row.number("_id")).collect::<Vec<_>>())
        };
        assert_eq!((ours.code(), ids(&ours)), (theirs.code(), ids(&theirs)), "{:?}", find(EVENTS));
        answered += i64::from(ours.code().is_none());
        if round % 15 == 0 {
            let plan = scene.app.reply(doc! { "explain": find(EVENTS), "verbosity": "queryPlanner" }).await;
            let periods = plan.list("mongoroll.periods").iter().filter_map(Bson::as_document);
            pruned +=
                periods.filter(|period| period.text("reason") == Some("the filter lies outside its zone")).count();
        }
    }
    assert!(answered > 1000, "only {answered} queries were valid");
    assert!(pruned > 100, "100 queries pruned only {pruned} periods, which proves nothing");
}
