//! Pipelines that the differential harness does not draw: searches, joins, output and `explain`.

mod groups;
mod output;
mod sample;

use bson::{Document, doc};

use crate::fixture::{Commands, EVENTS, Reply, Server, Twins, hours_ago};
use crate::support::Spec;

#[tokio::test]
async fn text_search_ranks_across_periods() {
    let twins = Twins::filled(Server::Standalone).await;
    twins.both(doc! { "createIndexes": EVENTS, "indexes": [{ "key": { "text": "text" }, "name": "text" }] }).await;
    let (search, score) = (doc! { "$text": { "$search": "red" } }, doc! { "$meta": "textScore" });

    twins
        .same_rows(
            doc! { "find": EVENTS, "filter": &search, "projection": { "score": &score }, "sort": { "score": &score } },
        )
        .await;
    let ranked = [doc! { "$match": &search }, doc! { "$sort": { "score": &score } }, doc! { "$limit": 4 }];
    twins.same_pipeline(EVENTS, ranked.clone()).await;
    twins
        .same_pipeline(
            EVENTS,
            [&ranked[..], &[doc! { "$project": { "twice": { "$multiply": [2, &score] } } }]].concat(),
        )
        .await;
    twins
        .same_pipeline(
            EVENTS,
            [&ranked[..], &[doc! { "$group": { "_id": null, "ids": { "$push": "$_id" } } }]].concat(),
        )
        .await;
}

#[tokio::test]
async fn pipeline_inside_a_union_keeps_its_own_text_score() {
    let twins = Twins::filled(Server::Standalone).await;
    twins.both(doc! { "insert": "users", "documents": [{ "_id": 50, "text": "red" }] }).await;
    for name in [EVENTS, "users"] {
        twins.both(doc! { "createIndexes": name, "indexes": [{ "key": { "text": "text" }, "name": "text" }] }).await;
    }
    let scored = vec![
        doc! { "$match": { "$text": { "$search": "red" } } },
        doc! { "$set": { "score": { "$meta": "textScore" } } },
    ];
    let rest = vec![
        doc! { "$unionWith": { "coll": "users", "pipeline": &scored } },
        doc! { "$sort": { "score": -1, "_id": 1 } },
    ];
    twins.same_pipeline(EVENTS, [scored, rest].concat()).await;
}

#[tokio::test]
async fn pipeline_too_large_to_repeat_for_each_period_is_still_answered() {
    let twins = Twins::filled(Server::Standalone).await;
    let many: Vec<_> = (0..400_000).collect();
    twins
        .same_pipeline(
            EVENTS,
            [
                doc! { "$match": { "n": { "$in": many } } },
                doc! {
                    "$group": { "_id": null, "n": { "$max": "$n" } },
                },
            ],
        )
        .await;
}

#[tokio::test]
async fn natural_order_can_be_reversed() {
    let twins = Twins::filled(Server::Standalone).await;
    twins.both(doc! { "create": "view", "viewOn": EVENTS, "pipeline": [] }).await;
    twins.same_rows(doc! { "find": "view", "sort": { "$natural": -1 }, "limit": 5 }).await;
    let all = doc! { "$group": { "_id": null, "ids": { "$push": "$_id" } } };
    twins.same_rows(doc! { "aggregate": EVENTS, "pipeline": [all], "hint": { "$natural": -1 }, "cursor": {} }).await;
}

#[tokio::test]
async fn nearest_come_first_across_periods() {
    let twins = Twins::filled(Server::Standalone).await;
    twins.both(doc! { "createIndexes": EVENTS, "indexes": [{ "key": { "at": "2d" }, "name": "at" }] }).await;

    twins
        .same_rows(doc! { "find": EVENTS, "filter": { "at": { "$near": [0.1, 0.0] } }, "limit": 7, "batchSize": 2 })
        .await;
    let near = doc! { "$geoNear": { "near": [0.1, 0.0], "distanceField": "far", "query": { "n": { "$gt": 0 } } } };
    twins.same_pipeline(EVENTS, [near.clone()]).await;
    twins.same_pipeline(EVENTS, [near, doc! { "$skip": 1 }, doc! { "$limit": 3 }]).await;
}

#[tokio::test]
async fn stages_over_the_whole_collection_see_every_live_document() {
    let twins = Twins::filled(Server::Standalone).await;
    let by_id = doc! { "$sort": { "_id": 1 } };
    let running = doc! {
        "sortBy": { "n": 1 },
        "output": { "sum": { "$sum": "$n", "window": { "documents": ["unbounded", 0] } } },
    };
    for pipeline in [
        vec![doc! { "$sample": { "size": 50 } }, by_id.clone()],
        vec![doc! { "$bucket": { "groupBy": "$n", "boundaries": [0, 5, 200] } }],
        vec![doc! { "$setWindowFields": running }, by_id.clone()],
        vec![doc! { "$facet": { "count": [{ "$count": "n" }], "top": [{ "$sort": { "n": -1 } }, { "$limit": 2 }] } }],
        vec![
            doc! {
                "$group": {
                    "_id": "$user",
                    "mean": { "$avg": "$n" },
                    "none": { "$avg": "$no" },
                    "first": { "$first": "$n" },
                },
            },
            by_id,
        ],
    ] {
        twins.same_pipeline(EVENTS, pipeline).await;
    }
}

fn joins() -> [Vec<Document>; 5] {
    let by_user = doc! {
        "$lookup": {
            "from": EVENTS,
            "localField": "friends",
            "foreignField": "user",
            "as": "seen",
            "pipeline": [{ "$sort": { "n": -1 } }, { "$limit": 4 }],
        },
    };
    let plain = doc! { "$lookup": { "from": EVENTS, "localField": "_id", "foreignField": "user", "as": "seen" } };
    let correlated = doc! { "from": EVENTS, "let": { "id": "$_id" }, "as": "total", "pipeline": [
        { "$match": { "$expr": { "$eq": ["$user", "$$id"] } } },
        { "$group": { "_id": null, "n": { "$sum": "$n" } } },
    ] };
    [
        vec![plain.clone()],
        vec![by_user.clone()],
        vec![doc! { "$lookup": correlated }],
        vec![doc! { "$facet": { "inner": [&plain] } }],
        vec![doc! {
            "$lookup": {
                "from": "users",
                "localField": "friends",
                "foreignField": "_id",
                "as": "deep",
                "pipeline": [by_user],
            },
        }],
    ]
}

#[tokio::test]
async fn lookup_and_union_read_all_periods_at_any_depth() {
    let twins = Twins::filled(Server::Standalone).await;
    for pipeline in joins() {
        twins.same_pipeline("users", pipeline.clone()).await;
        if !pipeline[0].contains_key("$facet") {
            twins.same_pipeline("users", [doc! { "$facet": { "all": pipeline } }]).await;
        }
    }
    let own = doc! { "$lookup": { "from": EVENTS, "localField": "user", "foreignField": "_id", "as": "own" } };
    twins.same_pipeline(EVENTS, [own]).await;
    twins.same_pipeline("users", [doc! { "$unionWith": EVENTS }]).await;
    twins
        .same_pipeline(
            "users",
            [doc! { "$unionWith": { "coll": "users", "pipeline": [{ "$unionWith": EVENTS }, { "$count": "n" }] } }],
        )
        .await;
}

#[tokio::test]
async fn lookup_works_in_a_transaction() {
    let twins = Twins::filled(Server::Authenticated).await;
    let mut session = twins.scene.app.session().await;
    session.begin();
    for pipeline in joins() {
        let command = doc! { "aggregate": "users", "pipeline": pipeline, "cursor": {} };
        assert_eq!(session.rows(command.clone()).await, twins.plain.rows(command).await);
    }
    session.commit().await.succeeded();
}

#[tokio::test]
async fn output_goes_to_a_plain_collection() {
    let twins = Twins::filled(Server::ReplicaSet).await;
    for stage in [doc! { "$out": "copy" }, doc! { "$merge": { "into": "users" } }] {
        twins
            .both(doc! { "aggregate": EVENTS, "pipeline": [stage], "cursor": {}, "writeConcern": { "w": "majority" } })
            .await;
    }
    twins.same_rows(doc! { "find": "copy" }).await;
    twins.same_rows(doc! { "find": "users", "sort": { "_id": 1 } }).await;
}

#[tokio::test]
async fn pipeline_may_have_as_many_stages_as_the_server_allows() {
    let twins = Twins::filled(Server::ReplicaSet).await;
    let limit = doc! { "getParameter": 1, "internalPipelineLengthLimit": 1 };
    if twins.plain.client().database("admin").ok(limit).await.number("internalPipelineLengthLimit") != Some(1000) {
        // A debug build.
        return;
    }
    let filler = |count| vec![doc! { "$unset": "text" }; count];
    let (sort, number) =
        (doc! { "$sort": { "n": -1 } }, doc! { "$setWindowFields": { "output": { "all": { "$count": {} } } } });
    let pipelines = [filler(1000), [vec![sort.clone(), number], filler(998)].concat()];
    for pipeline in &pipelines {
        twins.same_pipeline(EVENTS, pipeline.clone()).await;
    }
    twins.same_pipeline("users", [doc! { "$unionWith": { "coll": EVENTS, "pipeline": filler(1000) } }]).await;
    let (mut session, command) =
        (twins.scene.app.session().await, |stages| doc! { "aggregate": EVENTS, "pipeline": stages, "cursor": {} });
    session.begin();
    assert_eq!(
        session.rows(command(pipelines[1].clone())).await,
        twins.plain.rows(command(pipelines[1].clone())).await
    );
    session.commit().await.succeeded();
    for last in [sort, doc! { "$merge": EVENTS }] {
        twins.same_reply(command([filler(1000), vec![last]].concat()), &["code", "errmsg"]).await;
    }
}

#[tokio::test]
async fn explain_says_which_periods_are_pruned_and_why() {
    let twins = Twins::filled(Server::Standalone).await;
    let filter = doc! { "ts": hours_ago(99) };
    for command in [
        doc! { "find": EVENTS, "filter": &filter },
        doc! { "aggregate": EVENTS, "pipeline": [{ "$match": &filter }], "cursor": {} },
        doc! { "delete": EVENTS, "deletes": [{ "q": &filter, "limit": 0 }] },
    ] {
        let reply = twins.scene.app.ok(doc! { "explain": &command, "verbosity": "executionStats" }).await;
        let verdicts = reply.list("mongoroll.periods").iter().filter_map(|period| period.as_document());
        let verdicts: Vec<_> =
            verdicts.map(|period| (period.get_bool("kept").unwrap(), period.get_str("reason").unwrap())).collect();
        let outside = (false, "the filter lies outside its zone");
        assert_eq!(
            verdicts,
            [(false, "it is empty"), outside, (true, "its zone allows a match"), outside, (true, "it is open")]
        );
        assert_eq!(reply.text("mongoroll.method"), Some("merge"));
        assert!(!command.contains_key("find") || reply.number("executionStats.nReturned") == Some(3), "{reply}");
    }
    twins.same_rows(doc! { "find": EVENTS }).await;
}

#[tokio::test]
async fn time_limit_is_one_budget_for_all_periods() {
    let twins = Twins::filled(Server::Private(Spec::STANDALONE)).await;
    let app = &twins.scene.app;
    let slow = doc! { "failCommands": ["distinct"], "blockConnection": true, "blockTimeMS": 200 };
    twins
        .plain
        .client()
        .database("admin")
        .ok(doc! { "configureFailPoint": "failCommand", "mode": "alwaysOn", "data": slow })
        .await;

    // Each of the four periods alone is well within the limit.
    assert_eq!(app.reply(doc! { "distinct": EVENTS, "key": "user", "maxTimeMS": 500 }).await.code(), Some(50));
    assert_eq!(app.ok(doc! { "distinct": EVENTS, "key": "user", "maxTimeMS": 60_000 }).await.list("values").len(), 4);
}

#[tokio::test]
async fn snapshot_read_sees_all_periods_at_one_time() {
    let twins = Twins::filled(Server::ReplicaSet).await;
    let app = &twins.scene.app;
    app.ok(doc! { "insert": "users", "documents": [{}], "writeConcern": { "w": "majority" } }).await;
    let first = app.ok(doc! { "find": EVENTS, "readConcern": { "level": "snapshot" } }).await;
    app.update_one(doc! { "_id": 0 }, doc! { "$set": { "ts": hours_ago(1) } }).await.succeeded();
    app.ok(doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": 4 }, "limit": 1 }] }).await;

    let concern = doc! { "level": "snapshot", "atClusterTime": first.at("cursor.atClusterTime").expect("its time") };
    let again = app.rows(doc! { "find": EVENTS, "readConcern": concern, "batchSize": 2 }).await;
    assert_eq!((again.len(), again), (12, first.batch()));
}
