//! The Rust driver keeps a cursor and a change stream open across a roll, then writes across it.

use anyhow::{Context, Result};
use futures_util::{FutureExt, TryStreamExt};
use mongodb::bson::{DateTime, Document, doc};
use mongodb::change_stream::event::OperationType;
use mongodb::error::{ErrorKind, WriteFailure};
use mongodb::options::IndexOptions;
use mongodb::{Client, IndexModel};

fn event(id: i32, days_ago: i64) -> Document {
    let time = DateTime::now().saturating_add_millis(-days_ago * 86_400_000);
    doc! { "_id": id, "ts": time, "key": format!("k{id}") }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let client = Client::with_uri_str(std::env::var("MONGODB_URI")?).await?;
    let events = client.database("rust").collection::<Document>("events");
    let unique = IndexOptions::builder().unique(true).build();
    let index = IndexModel::builder().keys(doc! { "key": 1 }).options(unique);
    events.create_index(index.build()).await?;
    events.insert_many((0..6).map(|id| event(id, 6 - i64::from(id)))).await?;

    let cursor = events.find(doc! { "_id": { "$lt": 6 } }).sort(doc! { "key": -1 }).batch_size(2).await?;
    let mut changes = events.watch().await?;
    events.insert_one(event(6, 0)).await?;
    let ids: Vec<_> = cursor.map_ok(|event| event.get_i32("_id").ok()).try_collect().await?;
    assert_eq!(ids, [5, 4, 3, 2, 1, 0].map(Some));

    let twin = events.insert_one(doc! { "ts": DateTime::now(), "key": "k0" }).await;
    let refusal = twin.err().context("a key of a closed period was taken twice")?;
    assert!(
        matches!(&*refusal.kind, ErrorKind::Write(WriteFailure::WriteError(error)) if error.code == 11000),
        "{refusal}"
    );

    let touch = doc! { "$currentDate": { "ts": true } };
    assert_eq!(events.update_one(doc! { "_id": 0 }, touch).await?.modified_count, 1);
    let latest = events.find_one(doc! {}).sort(doc! { "ts": -1, "_id": 1 }).await?;
    assert_eq!(latest.context("no latest event")?.get_i32("_id")?, 0);

    let mut session = client.start_session().await?;
    session
        .start_transaction()
        .and_run(&events, |session, events| {
            async move {
                events.delete_one(doc! { "_id": 1 }).session(&mut *session).await?;
                events.insert_one(event(7, 0)).session(session).await
            }
            .boxed()
        })
        .await?;
    assert_eq!(events.count_documents(doc! {}).await?, 7);

    use OperationType::{Delete, Insert, Update};
    for (operation, id) in [(Insert, 6), (Update, 0), (Delete, 1), (Insert, 7)] {
        let change = tokio::time::timeout(std::time::Duration::from_secs(30), changes.try_next()).await??;
        let change = change.context("the change stream ended")?;
        assert_eq!((change.operation_type, change.document_key), (operation, Some(doc! { "_id": id })));
        assert_eq!(change.ns.and_then(|ns| ns.coll).as_deref(), Some("events"));
    }
    Ok(())
}
