//! Updates whose result differs each time they run: the value that was checked is the one that is stored.

use bson::{Bson, Document, bson, doc};

use crate::fixture::{Commands, EVENTS, HOUR, HOURLY, Reply, Scene, Server, code, hours_ago};

const ROUNDS: i32 = 25;

/// Closed periods hold the `_id`s and keys 0 to 2.
async fn three_keys_taken() -> Scene {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    scene.app.create_index("key", doc! { "key": { "key": 1 }, "unique": true, "sparse": true }).await.succeeded();
    scene.store_apart(&[0, 1, 2].map(|key| doc! { "_id": key, "key": key, "ts": hours_ago(9) })).await;
    scene.store_apart(&[doc! { "_id": 10, "ts": hours_ago(8) }]).await;
    scene
}

fn random_below(limit: i32) -> Document {
    doc! { "$toInt": { "$multiply": [{ "$rand": {} }, limit] } }
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn random_key_never_doubles_one_of_a_closed_period() {
    let scene = three_keys_taken().await;
    let set = |key: Bson| bson!([{ "$set": { "key": key } }, { "$set": { "copy": "$key" } }]);
    let (random, own) = (set(random_below(6).into()), doc! { "_id": 10 });
    let function = doc! { "body": "function () { return Math.floor(Math.random() * 6); }", "args": [], "lang": "js" };
    let update = |statement: Document| doc! { "update": EVENTS, "updates": [statement] };
    let variable = doc! { "r": random_below(6) };
    let commands = [
        (false, update(doc! { "q": &own, "u": &random })),
        (false, update(doc! { "q": &own, "u": &random, "multi": true })),
        (false, update(doc! { "q": &own, "u": set(bson!({ "$function": function })) })),
        (false, update(doc! { "q": { "fresh": true }, "u": &random, "upsert": true })),
        (false, doc! { "update": EVENTS, "updates": [{ "q": &own, "u": set("$$r".into()) }], "let": variable }),
        (false, doc! { "findAndModify": EVENTS, "query": &own, "update": &random }),
        (true, update(doc! { "q": &own, "u": &random })),
    ];
    let mut session = scene.app.session().await;

    for (in_transaction, command) in commands {
        let mut codes = Vec::new();
        for _ in 0..ROUNDS {
            in_transaction.then(|| session.begin());
            codes.push(session.run(command.clone()).await.code());
            if in_transaction {
                session.commit().await;
            }
            assert_eq!(scene.app.ids(doc! { "key": { "$lt": 3 }, "copy": { "$exists": true } }).await, [0; 0]);
            assert_eq!(scene.app.find(doc! { "key": { "$gte": 3 }, "$expr": { "$ne": ["$key", "$copy"] } }).await, []);
            scene.events().delete_one(doc! { "fresh": true }).await.unwrap();
        }
        codes.sort_unstable();
        codes.dedup();
        assert_eq!(codes, [None, Some(code::DUPLICATE_KEY)], "{command}");
    }
}

#[tokio::test]
async fn upsert_with_a_random_id_never_doubles_one_and_still_updates_a_match() {
    let scene = three_keys_taken().await;
    scene.app.ok(doc! { "dropIndexes": EVENTS, "index": "key" }).await;
    let update = bson!([{ "$set": { "_id": { "$ifNull": ["$_id", random_below(6)] }, "n": { "$sum": ["$n", 1] } } }]);
    let upsert = doc! { "update": EVENTS, "updates": [{ "q": { "fresh": true }, "u": update, "upsert": true }] };

    for _ in 0..ROUNDS {
        if scene.app.reply(upsert.clone()).await.code().is_none() {
            scene.app.ok(upsert.clone()).await;
            assert_eq!(scene.app.ids(doc! { "n": 2, "_id": { "$gte": 3 } }).await.len(), 1);
            scene.events().delete_one(doc! { "fresh": true }).await.unwrap();
        }
    }
}

/// The clock gives a key that is taken in one millisecond of two.
#[tokio::test]
async fn key_from_the_clock_never_doubles_one_of_a_closed_period() {
    let scene = three_keys_taken().await;
    let key = doc! { "$multiply": [7, { "$mod": [{ "$toLong": "$$NOW" }, 2] }] };

    for _ in 0..2 * ROUNDS {
        scene.app.update_one(doc! { "_id": 10 }, bson!([{ "$set": { "key": &key } }])).await;
        assert_eq!(scene.app.ids(doc! { "key": { "$lt": 3 } }).await, [0, 1, 2]);
    }
}

#[tokio::test]
async fn current_date_as_a_key_keeps_its_type_and_the_rest_of_the_update() {
    let scene = three_keys_taken().await;

    for (id, kind, upsert) in [(0, "date", false), (1, "timestamp", false), (20, "timestamp", true)] {
        let update = doc! { "$currentDate": { "key": { "$type": kind } }, "$inc": { "a.n": 1 }, "$unset": { "ts": 1 } };
        let command = doc! { "findAndModify": EVENTS, "query": { "_id": id }, "update": update, "upsert": upsert };
        scene.app.ok(command).await;
        let stored = doc! { "_id": id, "key": { "$type": kind }, "a": { "n": 1 }, "ts": { "$exists": false } };
        assert_eq!(scene.app.ids(stored).await, [id]);
    }
}

#[tokio::test]
async fn placed_by_time_a_random_time_never_leaves_a_document_in_the_wrong_period() {
    let scene = Scene::with_rule(Server::ReplicaSet, &[HOURLY, &[("placement", "time")]].concat()).await;
    scene.store_apart(&[doc! { "_id": 0, "ts": hours_ago(9) }]).await;
    let time = doc! { "$add": [hours_ago(9), { "$multiply": [HOUR, random_below(2)] }] };

    for _ in 0..ROUNDS {
        scene.app.update_one(doc! { "_id": 0 }, bson!([{ "$set": { "ts": &time } }])).await;
        assert_eq!(scene.app.find(doc! {}).await, [doc! { "_id": 0, "ts": hours_ago(9) }]);
    }
}

#[tokio::test]
async fn key_that_cannot_be_computed_fails_a_transaction_for_good() {
    let scene = three_keys_taken().await;
    let (own, update) = (doc! { "_id": 10 }, bson!([{ "$set": { "key": { "$toInt": { "$type": "$ts" } } } }]));
    let mut session = scene.app.session().await;

    for command in [
        doc! { "update": EVENTS, "updates": [{ "q": &own, "u": &update }] },
        doc! { "findAndModify": EVENTS, "query": &own, "update": &update },
    ] {
        session.begin();
        let reply = session.run(command).await;
        session.abort().await;
        assert_eq!((reply.code(), reply.is_transient()), (Some(241), false), "{reply}");
    }
}
