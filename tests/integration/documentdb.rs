//! The proxy behind the gateway that stands in for Amazon DocumentDB. The differential harness has the rest.

mod maintenance;

use std::time::Duration;

use bson::{DateTime, Document, doc};
use futures_util::TryStreamExt;

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, code, expiring_after, from_now, hours_ago};
use crate::support::gateway::{Behaviour, Version};
use crate::support::{PASSWORD, eventually, in_time};

const SERVER: Server = Server::DocumentDb(Version::V5_0);

fn assert_sent_nothing_unsupported(scene: &Scene) {
    let refusals = scene.gateway.as_ref().unwrap().refusals();
    assert!(refusals.is_empty(), "{refusals:?}");
}

#[tokio::test]
async fn periods_are_fenced_beside_a_validator_carried_and_dropped() {
    let scene = Scene::with_rule(SERVER, &expiring_after("2s")).await;
    scene.app.ok(doc! { "create": EVENTS, "validator": { "$jsonSchema": { "required": ["n"] } } }).await;
    scene.app.insert(doc! { "_id": 0, "n": 0, "ts": from_now(0) }).await.succeeded();
    scene.app.insert(doc! { "_id": 1, "n": 0 }).await.succeeded();

    eventually("the first period is dropped", async || {
        scene.app.insert(doc! { "n": 1, "ts": from_now(0) }).await.succeeded();
        assert_eq!(scene.app.insert(doc! { "ts": from_now(0) }).await.code(), Some(code::DOCUMENT_VALIDATION_FAILURE));
        scene.holders(doc! { "_id": 0 }).await.is_empty()
    })
    .await;

    assert_eq!(scene.app.ids(doc! { "n": 0 }).await, [1]);
    for command in ["status", "check", "repair --yes"] {
        scene.operate(command).await;
    }
    assert_sent_nothing_unsupported(&scene);
}

#[tokio::test]
async fn sorted_read_over_more_periods_than_there_are_cursors_keeps_few_open() {
    let scene = Scene::hourly(SERVER).await;
    let documents =
        (0..32 * 1100).map(|id| doc! { "_id": id, "n": id * 7919 % 35_201, "ts": hours_ago(100 - id / 1100) });
    scene.app.ok(doc! { "insert": EVENTS, "documents": documents.collect::<Vec<_>>() }).await;
    // Measuring a period takes a cursor too.
    scene.settled().await;

    let mut cursor = scene.events().find(doc! {}).sort(doc! { "n": 1 }).projection(doc! { "ts": 0 }).await.unwrap();
    let first = cursor.try_next().await.unwrap().unwrap();
    assert!(scene.gateway.as_ref().unwrap().open_cursors() <= 3);

    let rest: Vec<_> = cursor.try_collect().await.unwrap();
    assert_eq!((first.number("n"), rest.len() + 1), (Some(0), 32 * 1100));
    assert!(rest.is_sorted_by_key(|row| row.number("n")));
    assert_sent_nothing_unsupported(&scene);
}

#[tokio::test]
async fn change_streams_are_switched_on_for_every_period() {
    let scene = Scene::hourly(SERVER).await;
    scene.fill(2).await;
    let as_root = format!("mongodb://root:{PASSWORD}@{}/?retryWrites=false", scene.proxy.address());
    let admin = mongodb::Client::with_uri_str(as_root).await.unwrap().database("admin");
    admin.ok(doc! { "modifyChangeStreams": 1, "database": scene.name(), "collection": EVENTS, "enable": true }).await;
    let mut stream =
        scene.events().watch().pipeline([doc! { "$match": { "documentKey._id": { "$ne": 2 } } }]).await.unwrap();

    scene.app.update_one(doc! { "_id": 0 }, doc! { "$inc": { "n": 1 } }).await.succeeded();
    scene.spread([doc! { "_id": 2 }, doc! { "_id": 3 }]).await;

    for id in [0, 3] {
        assert_eq!(
            in_time("an event", stream.try_next()).await.unwrap().unwrap().document_key,
            Some(doc! { "_id": id })
        );
    }
    assert_sent_nothing_unsupported(&scene);
}

#[tokio::test]
async fn adopted_base_is_replaced_under_the_least_roles_and_its_stream_goes_on() {
    let mut scene = Scene::without_rules(SERVER).await;
    scene.app.insert(doc! { "_id": 0, "ts": hours_ago(900) }).await.succeeded();
    let admin = scene.gateway.as_ref().unwrap().client().await.database("admin");
    admin.ok(doc! { "modifyChangeStreams": 1, "database": scene.name(), "collection": EVENTS, "enable": true }).await;
    let config = scene.config_with(HOURLY);
    config.run_ok(&["apply", "--yes"]).await;
    scene.restart_proxy(config).await;

    scene.spread([doc! { "_id": 1 }]).await;
    eventually("the base is emptied", async || scene.holders(doc! { "_id": 0 }).await.is_empty()).await;
    scene.settled().await;

    let list = doc! { "aggregate": 1, "pipeline": [{ "$listChangeStreams": 1 }], "cursor": {} };
    let switches = admin.rows(list.clone()).await;
    for name in [EVENTS, &scene.home(1).await] {
        assert!(switches.contains(&doc! { "database": scene.name(), "collection": name }), "{name}: {switches:?}");
    }
    assert_sent_nothing_unsupported(&scene);
    assert_eq!(scene.app.reply(list).await.code(), Some(code::UNAUTHORIZED));
}

#[tokio::test]
async fn write_of_many_changes_every_period_or_none() {
    let scene = Scene::hourly(SERVER).await;
    scene.app.create_index("key", doc! { "key": { "key": 1 }, "unique": true }).await.succeeded();
    let n = |id| if id == 2 { bson::bson!("two") } else { 0.into() };
    scene.spread((0..4).map(|id| doc! { "_id": id, "key": 10 * id, "n": n(id) })).await;
    let update = |filter: Document, change: Document| {
        doc! { "update": EVENTS, "updates": [{ "q": filter, "u": change, "multi": true }] }
    };
    let fails_at_2 = doc! { "$expr": { "$divide": [1, { "$subtract": ["$_id", 2] }] } };

    for moves in [false, true] {
        if moves {
            scene.app.update_one(doc! { "_id": 3 }, doc! { "$set": { "ts": DateTime::now() } }).await.succeeded();
        }
        let before = scene.app.find(doc! {}).await;
        for failing in [
            update(doc! {}, doc! { "$inc": { "n": 1 } }),
            update(doc! {}, doc! { "$set": { "key": 5 } }),
            doc! { "delete": EVENTS, "deletes": [{ "q": &fails_at_2, "limit": 0 }] },
        ] {
            let reply = scene.app.reply(failing.clone()).await;
            assert!(reply.number("writeErrors.0.code").is_some() && reply.number("n") == Some(0), "{reply}");
            assert!(!reply.to_string().contains("events_p") && !reply.is_transient(), "{reply}");
            assert_eq!(scene.app.find(doc! {}).await, before, "{failing}");
        }
        let changed = scene.app.ok(update(doc! {}, doc! { "$inc": { "key": 1 } })).await;
        assert_eq!(changed.number("nModified"), Some(4));
    }
    assert_sent_nothing_unsupported(&scene);
}

#[tokio::test]
async fn write_of_many_that_waits_for_the_last_period_shows_no_change_in_the_first() {
    let scene = Scene::hourly(SERVER).await;
    scene.fill(4).await;
    let mut holder = scene.app.session().await;
    holder.begin();
    holder
        .run(doc! { "update": EVENTS, "updates": [{ "q": { "_id": 3 }, "u": { "$inc": { "n": 1 } } }] })
        .await
        .succeeded();
    let see = doc! { "q": {}, "u": { "$set": { "seen": 1 } }, "multi": true };
    let limited = doc! { "update": EVENTS, "updates": [see], "maxTimeMS": 300 };
    assert_eq!(scene.app.reply(limited).await.code(), Some(code::MAX_TIME_EXPIRED));
    let (deleted, ()) =
        tokio::join!(scene.app.ok(doc! { "delete": EVENTS, "deletes": [{ "q": {}, "limit": 0 }] }), async {
            tokio::time::sleep(Duration::from_millis(200)).await;
            assert_eq!(scene.app.ids(doc! { "seen": null }).await, [0, 1, 2, 3]);
            holder.commit().await.succeeded();
        });
    assert_eq!(deleted.number("n"), Some(4));
    assert_sent_nothing_unsupported(&scene);
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn time_limit_starts_again_with_each_batch() {
    let scene = Scene::hourly(SERVER).await;
    for period in 0..5 {
        let time = scene.next_hour();
        scene.store_apart(&[0, 1].map(|at| doc! { "_id": 2 * period + at, "ts": time })).await;
    }
    let read_time = Duration::from_millis(400);
    scene.gateway.as_ref().unwrap().behave(Behaviour { read_time, ..Behaviour::default() });
    let mut session = scene.app.session().await;
    let find = |limit: i32| doc! { "find": EVENTS, "batchSize": 2, "maxTimeMS": limit, "comment": "slow" };

    let (mut reply, mut rows) = (session.run(find(1500)).await.succeeded(), 0);
    while let Some(id) = reply.number("cursor.id").filter(|id| *id != 0) {
        rows += reply.batch().len();
        reply = session
            .run(doc! { "getMore": id, "collection": EVENTS, "batchSize": 1, "comment": "slow" })
            .await
            .succeeded();
    }

    assert_eq!(rows + reply.batch().len(), 10);
    assert_eq!(session.run(find(200)).await.code(), Some(code::MAX_TIME_EXPIRED));
}

#[tokio::test]
async fn retried_write_applies_once_although_it_spans_periods_and_a_roll_came_between() {
    let scene = Scene::hourly(Server::DocumentDb(Version::V8_0_3)).await;
    scene.fill(2).await;
    let mut session = scene.app.session().await;
    let new = |id: i32| doc! { "_id": id, "n": 0, "ts": scene.next_hour() };
    let count_up = |id: i32| doc! { "q": { "_id": id }, "u": { "$inc": { "n": 1 } } };
    let writes = [
        (doc! { "insert": EVENTS, "documents": [new(2), new(0), new(3)], "ordered": false }, 2),
        (doc! { "insert": EVENTS, "documents": [new(4), new(5), new(1), new(6)] }, 2),
        // After the roll its first document is found in a closed period, and its last has no `_id` to be known by.
        (doc! { "insert": EVENTS, "documents": [new(8), { "n": 9 }] }, 2),
        (doc! { "update": EVENTS, "updates": [count_up(3), count_up(9), count_up(0), count_up(3)] }, 3),
        (doc! { "delete": EVENTS, "deletes": [{ "q": { "n": 1 }, "limit": 1 }, { "q": { "_id": 4 }, "limit": 1 }] }, 2),
    ];

    for (mut write, count) in writes {
        write.insert("txnNumber", session.next_txn_number());
        let first = session.run(write.clone()).await;
        scene.roll().await;
        let retry = session.run(write).await;
        assert_eq!([first.number("n"), retry.number("n")], [Some(count); 2], "{first} {retry}");
        assert_eq!(first.number("writeErrors.0.index"), retry.number("writeErrors.0.index"));
    }

    assert_eq!(scene.app.find(doc! { "n": 9 }).await.len(), 1);
    assert_eq!(scene.app.ids(doc! { "n": { "$ne": 9 } }).await, [1, 2, 3, 5, 8]);
    assert_eq!(scene.app.ids(doc! { "n": 2 }).await, [3]);
    assert!(!scene.catalog().collections().await.iter().any(|name| name.starts_with("retry_proof")));
    assert_sent_nothing_unsupported(&scene);

    let numbered =
        doc! { "insert": EVENTS, "documents": [new(7)], "stmtIds": [i32::MAX], "txnNumber": session.next_txn_number() };
    assert_eq!(session.run(numbered).await.code(), Some(code::NOT_SUPPORTED));
}

#[tokio::test]
async fn retryable_write_is_refused_with_the_way_out_unless_the_engine_records_it_as_mongodb_does() {
    for version in [Version::V8_0, Version::V8_0_3] {
        let scene = Scene::hourly(Server::DocumentDb(version)).await;
        scene.gateway.as_ref().unwrap().behave(Behaviour { records_misses: true, ..Behaviour::default() });

        let error = scene.events().insert_one(doc! { "ts": hours_ago(1) }).await.unwrap_err();

        assert!(error.to_string().contains("retryWrites=false"), "{error}");
        assert_eq!(scene.app.find(doc! {}).await, []);
    }
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn replicas_serve_the_reads_of_amazons_connection_string_and_lag_as_for_a_plain_collection() {
    let scene = Scene::hourly(Server::DocumentDbWithReplicas).await;
    scene.fill(3).await;
    scene.settled().await;
    let replicate =
        async || scene.direct.ok(doc! { "insert": "marks", "documents": [{}], "writeConcern": { "w": 3 } }).await;
    replicate().await;
    let mut replicas = Vec::new();
    for address in scene.upstream.addresses() {
        let uri = format!("mongodb://root:{PASSWORD}@{address}/?directConnection=true");
        let member = mongodb::Client::with_uri_str(uri).await.unwrap();
        if member.database("admin").ok(doc! { "hello": 1 }).await.get_bool("secondary").unwrap() {
            member.database(scene.name()).ok(doc! { "profile": 2 }).await;
            replicas.push(member);
        }
    }
    let options = "replicaSet=rs0&readPreference=secondaryPreferred&retryWrites=false&authMechanism=SCRAM-SHA-256";
    let uri = format!("mongodb://app:{PASSWORD}@{}/{}?{options}", scene.proxy.address(), scene.name());
    let events =
        mongodb::Client::with_uri_str(uri).await.unwrap().database(scene.name()).collection::<Document>(EVENTS);
    let read = async || {
        let rows = events.find(doc! {}).sort(doc! { "_id": -1 }).batch_size(1).comment("replica").await.unwrap();
        rows.map_ok(|row| row.number("_id").unwrap()).try_collect::<Vec<_>>().await.unwrap()
    };

    eventually("a replica has served a read", async || {
        assert_eq!(read().await, [2, 1, 0]);
        let mut served = 0;
        for replica in &replicas {
            let profile = replica.database(scene.name()).collection::<Document>("system.profile");
            served += profile.count_documents(doc! { "command.comment": "replica" }).await.unwrap();
        }
        served > 0
    })
    .await;

    // Writes still find a majority while one replica lags through a roll and a move.
    replicas[0].database("admin").ok(doc! { "fsync": 1, "lock": true }).await;
    scene.spread([doc! { "_id": 3 }]).await;
    scene.app.update_one(doc! { "_id": 0 }, doc! { "$set": { "ts": scene.next_hour() } }).await.succeeded();
    scene.settled().await;
    let mut seen = std::collections::BTreeSet::new();
    eventually("both replicas have answered", async || {
        seen.insert(read().await);
        seen.len() > 1
    })
    .await;
    assert_eq!(Vec::from_iter(seen), [vec![2, 1, 0], vec![3, 2, 1, 0]]);
    replicas[0].database("admin").ok(doc! { "fsyncUnlock": 1 }).await;
    assert_sent_nothing_unsupported(&scene);
}

#[tokio::test]
async fn longest_name_still_rolls() {
    let scene = Scene::configured(SERVER, |config, database| config.rule(&format!("{database}.*"), HOURLY)).await;
    let name = "n".repeat(254 - scene.name().len());

    scene.app.ok(doc! { "insert": &name, "documents": [{ "ts": hours_ago(3) }, { "ts": hours_ago(2) }] }).await;

    assert_eq!((scene.direct.collections().await.len(), scene.app.collections().await), (3, vec![name.clone()]));
    assert_eq!(scene.app.rows(doc! { "find": name }).await.len(), 2);
    assert_sent_nothing_unsupported(&scene);
}
