//! `collMod` that converts an index to unique and back.

use bson::{Bson, Document, doc};

use crate::fixture::{Commands, EVENTS, Reply, Server, Twins, expired, hours_ago};

fn convert(option: &str) -> Document {
    doc! { "collMod": EVENTS, "index": { "keyPattern": { "n": 1 }, option: true } }
}

#[tokio::test]
async fn index_becomes_unique_across_periods_once_no_live_documents_share_a_key() {
    let twins = Twins::filled(Server::Authenticated).await;
    if twins.plain.ok(doc! { "hello": 1 }).await.number("maxWireVersion") < Some(17) {
        return;
    }
    let insert = |id: i32, n: i32| doc! { "insert": EVENTS, "documents": [{ "_id": id, "n": n, "ts": hours_ago(97) }] };
    twins.both(doc! { "createIndexes": EVENTS, "indexes": [{ "key": { "n": 1 }, "name": "n" }] }).await;
    twins.both(insert(20, 0)).await;
    twins.scene.app.insert(doc! { "_id": 21, "n": 11, "ts": expired() }).await.succeeded();

    twins.same_reply(convert("unique"), &["code", "errmsg"]).await;
    twins.same_reply(convert("prepareUnique"), &["prepareUnique_new"]).await;
    twins.same_reply(insert(22, 1), &["writeErrors.0.code"]).await;
    twins.same_rows(doc! { "find": EVENTS, "filter": { "n": 0 } }).await;
    twins.same_reply(convert("unique"), &["violations", "code", "errmsg"]).await;
    twins.same_rows(doc! { "listIndexes": EVENTS }).await;

    twins.both(doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": 20 }, "limit": 1 }] }).await;
    let mut dry_run = convert("unique");
    dry_run.insert("dryRun", true);
    for (command, is_unique) in [(dry_run, false), (convert("unique"), true), (convert("forceNonUnique"), false)] {
        twins.same_reply(command, &["ok", "unique_new", "forceNonUnique_new"]).await;
        twins.same_rows(doc! { "listIndexes": EVENTS }).await;
        for period in twins.scene.periods().await {
            let indexes = twins.scene.direct.rows(doc! { "listIndexes": &period }).await;
            assert_eq!(indexes[1].get("unique") == Some(&Bson::Boolean(true)), is_unique, "{period}: {indexes:?}");
        }
    }
    twins.both(insert(22, 1)).await;
    twins.both(insert(23, 11)).await;
}
