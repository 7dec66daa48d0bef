//! Profiles in two 30-day collections, with `stamp` and `lineage`.

use bson::{DateTime, Document, doc};

use crate::fixture::{Commands, DAY, EVENTS, Reply, Scene, Server, code, from_now, now_millis};
use crate::support::gateway::Version;

const RULE: [(&str, &str); 5] =
    [("time_field", "updated_on"), ("retention", "30d"), ("period", "30d"), ("stamp", "true"), ("lineage", "true")];

fn profile(id: i32, days: i64, archived: bool) -> Document {
    doc! { "_id": id, "n": 0, "updated_on": from_now(-days * DAY), "isArchived": archived }
}

async fn attached(server: Server) -> Scene {
    let scene = Scene::with_rule(server, &RULE).await;
    let previous = [profile(0, 40, false), profile(1, 25, false), profile(2, 24, true), profile(3, 23, false)];
    scene.direct.ok(doc! { "insert": "previous_month", "documents": previous.to_vec() }).await;
    scene
        .direct
        .ok(doc! { "insert": "current_month", "documents": [profile(2, 5, false), profile(4, 1, false)] })
        .await;
    let said = scene.operate("period attach NS current_month previous_month --yes").await;
    assert!(said.contains("attached previous_month"), "{said}");
    scene
}

async fn runs_the_pattern(server: Server) {
    let scene = attached(server).await;
    let stored = scene.app.rows(doc! { "find": EVENTS }).await;
    assert_eq!(stored.iter().map(|row| row.number("_id").unwrap()).collect::<Vec<_>>(), [1, 3, 2, 4]);
    assert_eq!(scene.app.collections().await, [EVENTS]);
    assert_eq!(scene.app.insert(doc! { "_id": 1 }).await.code(), Some(code::DUPLICATE_KEY));

    scene.app.update_one(doc! { "_id": 1 }, doc! { "$inc": { "n": 1 } }).await.succeeded();
    let current = scene.periods().await.pop().unwrap();
    assert_eq!(scene.holders(doc! { "_id": 1, "n": 1 }).await, [current]);
    assert_eq!(scene.holders(doc! { "_id": 1, "n": 0, "isArchived": true }).await, ["previous_month"]);
    assert_eq!(scene.app.find(doc! { "updated_on": { "$gt": from_now(-DAY / 2) } }).await.len(), 1);
    assert_eq!(scene.app.ok(doc! { "count": EVENTS }).await.number("n"), Some(4));

    let deletes = [doc! { "q": { "n": 1 }, "limit": 1 }, doc! { "q": { "_id": 2, "isArchived": false }, "limit": 0 }];
    assert_eq!(scene.app.ok(doc! { "delete": EVENTS, "deletes": deletes.to_vec() }).await.number("n"), Some(2));
    assert_eq!(scene.holders(doc! { "_id": { "$in": [1, 2] } }).await, [""; 0]);
    assert_eq!(
        scene.gateway.iter().flat_map(|gateway| gateway.refusals()).map(|refusal| refusal.message).collect::<Vec<_>>(),
        [""; 0]
    );
}

#[tokio::test]
async fn update_brings_a_profile_forward_and_delete_takes_its_old_versions() {
    runs_the_pattern(Server::Authenticated).await;
}

#[tokio::test]
async fn and_so_on_documentdb() {
    runs_the_pattern(Server::DocumentDb(Version::V5_0)).await;
}

#[tokio::test]
async fn every_kind_of_write_is_stamped() {
    let scene = Scene::with_rule(Server::ReplicaSet, &RULE).await;
    let (started, old) = (DateTime::from_millis(now_millis() - 1000), from_now(-90 * DAY));
    let upsert = |id: i32, update: bson::Bson| doc! { "update": EVENTS, "updates": [{ "q": { "_id": id }, "u": update, "upsert": true }] };
    let writes = [
        doc! { "insert": EVENTS, "documents": [{ "_id": 0, "updated_on": old }, { "_id": 1 }] },
        upsert(2, doc! { "updated_on": old }.into()),
        upsert(3, doc! { "$setOnInsert": { "updated_on": old }, "$set": { "n": 1 } }.into()),
        upsert(4, vec![doc! { "$unset": "updated_on" }].into()),
        doc! { "findAndModify": EVENTS, "query": { "_id": 5 }, "update": { "$unset": { "updated_on": 1 } }, "upsert": true },
    ];
    for write in writes {
        scene.app.ok(write).await;
    }
    assert_eq!(scene.app.ids(doc! { "updated_on": { "$gte": started } }).await, [0, 1, 2, 3, 4, 5]);
}

#[tokio::test]
async fn collection_that_shares_a_key_is_not_attached() {
    let scene = attached(Server::ReplicaSet).await;
    scene.direct.ok(doc! { "insert": "third", "documents": [profile(4, 2, false)] }).await;

    assert!(scene.refusal_of("period attach NS third --yes").await.contains("{ _id: 4 }"));
    assert_eq!(scene.app.collections().await, [EVENTS, "third"]);
}
