//! Groups that are combined from the periods' own, in the cases that random pipelines cannot judge or do not reach.

use bson::{Document, doc};

use crate::fixture::{Commands, EVENTS, Reply, Server, Twins, expired, hours_ago};

fn aggregate(pipeline: &[Document]) -> Document {
    doc! { "aggregate": EVENTS, "pipeline": pipeline, "cursor": {} }
}

#[tokio::test]
async fn groups_are_combined_alike_by_the_proxy_and_by_the_server() {
    let twins = Twins::filled(Server::Standalone).await;
    let word = doc! { "$arrayElemAt": [["a", "A", "b"], { "$mod": ["$n", 3] }] };
    let in_stored_order = doc! {
        "_id": &word,
        "all": { "$push": "$n" },
        "first": { "$firstN": { "input": "$n", "n": 3 } },
        "last": { "$lastN": { "input": "$none", "n": 3 } },
        "object": { "$mergeObjects": { "$arrayToObject": [[[{ "$toString": "$user" }, "$n"]]] } },
        "words": { "$addToSet": &word },
        "constant": { "$stdDevSamp": 0.1 },
        "too_large": { "$sum": i64::MAX / 3 },
        "widened": { "$sum": i32::MAX / 3 },
    };
    let by_id = doc! { "$sort": { "_id": 1 } };
    // Documents that tie in the sort must have the same places in both lists.
    let series = doc! { "_id": &word, "n": { "$push": "$n" }, "negative": { "$push": { "$subtract": [0, "$n"] } } };
    let sums = doc! { "$map": { "input": { "$zip": { "inputs": ["$n", "$negative"] } }, "in": { "$sum": "$$this" } } };
    let ties = [doc! { "$sort": { "user": 1 } }, doc! { "$group": series }, doc! { "$project": { "zeros": sums } }];
    for stages in [&[doc! { "$group": in_stored_order }][..], &ties] {
        let pipeline = [stages, std::slice::from_ref(&by_id)].concat();
        for collation in [doc! { "locale": "simple" }, doc! { "locale": "en", "strength": 1 }] {
            let mut command = aggregate(&pipeline);
            command.insert("collation", collation);
            twins.same_rows(command.clone()).await;
            let explained = twins.scene.app.ok(doc! { "explain": command }).await;
            assert_eq!(explained.text("mongoroll.method"), Some("group"));
        }
    }
}

#[tokio::test]
async fn malformed_or_failing_group_gets_the_servers_error() {
    let twins = Twins::filled(Server::Standalone).await;
    let group = |accumulator: Document| doc! { "$group": { "_id": "$user", "a": accumulator } };
    let (sort, count) = (doc! { "$sort": { "n": 1 } }, doc! { "$count": "n" });
    for pipeline in [
        vec![sort.clone(), group(doc! { "$first": ["$n"] })],
        vec![sort.clone(), group(doc! { "$firstN": { "n": 2 } })],
        vec![doc! { "$sort": { "n": 2 } }, group(doc! { "$first": "$n" })],
        vec![group(doc! { "$topN": { "n": 0, "sortBy": { "n": 1 }, "output": "$n" } })],
        vec![group(doc! { "$top": { "n": 1, "sortBy": { "n": 1 }, "output": "$n" } })],
        vec![group(doc! { "$mergeObjects": "$n" })],
        vec![group(doc! { "$sum": 1 }), doc! { "$limit": 0 }],
        vec![group(doc! { "$sum": 1 }), doc! { "$sort": { "$a": 1 } }],
        vec![doc! { "$sortByCount": { "a": "$n" } }],
        vec![doc! { "$bucket": { "groupBy": "$n", "boundaries": [0, 11] } }],
        vec![doc! { "$facet": {} }],
        vec![doc! { "$facet": { "a": [&count, { "$facet": { "b": [&count] } }] } }],
        vec![doc! { "$sample": { "size": 1, "other": 1 } }],
    ] {
        twins.same_reply(aggregate(&pipeline), &["code"]).await;
    }
}

#[tokio::test]
async fn partial_result_may_be_larger_than_a_document() {
    let twins = Twins::filled(Server::Standalone).await;
    let large = doc! { "$concat": ["$text", "x".repeat(6 << 20)] };
    let (first_two, size) =
        (doc! { "$match": { "n": { "$lt": 4 } } }, doc! { "$project": { "n": { "$size": "$all" } } });
    let set = doc! { "$group": { "_id": null, "all": { "$addToSet": large } } };
    twins.same_rows(aggregate(&[first_two, set, size])).await;
}

#[tokio::test]
async fn latest_of_each_host_reads_one_live_document_for_each_host_and_period() {
    let twins = Twins::empty(Server::Standalone).await;
    let index = doc! { "key": { "host": 1, "ts": -1 }, "name": "host" };
    twins.both(doc! { "createIndexes": EVENTS, "indexes": [index] }).await;
    for period in 0..3 {
        let reading = |n| doc! { "_id": period * 100 + n, "ts": hours_ago(9 - period), "host": n % (5 - period) };
        let readings: Vec<_> = (0..50).map(reading).collect();
        twins.scene.store_apart(&readings).await;
        twins.plain.ok(doc! { "insert": EVENTS, "documents": readings }).await;
    }
    // An undated document sorts after an expired one.
    twins.both(doc! { "insert": EVENTS, "documents": [{ "_id": -1, "host": 8 }, { "_id": -2 }] }).await;
    let gone = [8, 9].map(|host| doc! { "host": host, "ts": expired() });
    twins.scene.app.ok(doc! { "insert": EVENTS, "documents": gone.to_vec() }).await;

    let latest = doc! { "$group": { "_id": "$host", "ts": { "$first": "$ts" } } };
    let (hosts, by_id) = (doc! { "$group": { "_id": "$host" } }, doc! { "$sort": { "_id": 1 } });
    let pipelines =
        [aggregate(&[doc! { "$sort": { "host": 1, "ts": -1 } }, latest, by_id.clone()]), aggregate(&[hosts, by_id])];
    for pipeline in &pipelines {
        twins.same_rows(pipeline.clone()).await;
    }
    let distinct = doc! { "distinct": EVENTS, "key": "host" };
    assert_eq!(
        twins.scene.app.ok(distinct.clone()).await.get("values"),
        twins.plain.ok(distinct.clone()).await.get("values")
    );
    for command in pipelines.into_iter().chain([distinct]) {
        let plans = twins.scene.app.ok(doc! { "explain": command }).await.to_string();
        let scans = plans.split("\"winningPlan\"").skip(1).filter_map(|plan| plan.split("\"rejectedPlans\"").next());
        let is_distinct: Vec<_> = scans.map(|plan| plan.contains("DISTINCT_SCAN")).collect();
        assert!(is_distinct.len() >= 3 && !is_distinct.contains(&false), "{plans}");
    }
}
