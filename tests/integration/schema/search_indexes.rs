//! Atlas Search indexes belong to one collection, so a collection that has some cannot roll.

use std::io;

use bson::{DateTime, Document, doc};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::fixture::{Commands, EVENTS, HOURLY, Reply, Scene, Server, code, expiring_after, hours_ago};
use crate::support::{Config, eventually};

/// The mock's search indexes are the documents of this collection.
const INDEXES: &str = "search_indexes";
/// The header, the flags and the first section's kind.
const BEFORE_BODY: usize = 21;

/// Relays requests to `mongod`, turning `$listSearchIndexes` into a read of [`INDEXES`].
async fn relay(mut client: TcpStream, backend: String) -> io::Result<()> {
    let mut server = TcpStream::connect(backend).await?;
    [&client, &server].iter().try_for_each(|socket| socket.set_nodelay(true))?;
    let ((mut requests, mut to_client), (mut replies, mut to_server)) = (client.split(), server.split());
    let forward = async {
        loop {
            let mut frame = vec![0; requests.read_u32_le().await? as usize];
            requests.read_exact(&mut frame[4..]).await?;
            if let Ok(mut command) = Document::from_reader(&frame[BEFORE_BODY..])
                && command.at("pipeline.0.$listSearchIndexes").is_some()
            {
                let collection = command.insert("aggregate", INDEXES);
                command.insert("pipeline", [doc! { "$match": { "on": collection } }].to_vec());
                frame.splice(BEFORE_BODY.., command.to_vec().unwrap());
            }
            let length = frame.len() as u32;
            frame[..4].copy_from_slice(&length.to_le_bytes());
            to_server.write_all(&frame).await?;
        }
    };
    tokio::select! {
        ended = forward => ended,
        ended = tokio::io::copy(&mut replies, &mut to_client) => ended.map(drop),
    }
}

/// The scene's config without rules, on an upstream that has search.
async fn with_search(scene: &Scene) -> Config {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (uri, backend) = (format!("mongodb://{}", listener.local_addr().unwrap()), scene.upstream.address().to_owned());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(relay(client, backend.clone()));
        }
    });
    scene.bare_config().set("upstream", &uri)
}

async fn add_search_index(scene: &Scene) {
    scene.direct.ok(doc! { "insert": INDEXES, "documents": [{ "on": EVENTS, "name": "titles" }] }).await;
}

#[tokio::test]
async fn collection_with_a_search_index_does_not_roll_with_or_without_data() {
    let mut scene = Scene::without_rules(Server::Standalone).await;
    scene.direct.ok(doc! { "create": EVENTS }).await;
    add_search_index(&scene).await;
    scene.restart_proxy(with_search(&scene).await.rule(&scene.namespace(), HOURLY)).await;

    scene.app.insert(doc! { "_id": 0, "ts": hours_ago(1) }).await.succeeded();

    assert!(scene.proxy.process().stderr().contains("Atlas Search indexes (titles)"));
    assert!(scene.refusal_of("apply --yes").await.contains("Atlas Search indexes (titles)"));
    assert_eq!(scene.direct.collections().await, [EVENTS, INDEXES]);
}

#[tokio::test]
async fn search_index_is_not_made_on_a_rolling_collection_but_can_be_dropped() {
    let scene = Scene::with_rule(Server::Standalone, &[HOURLY, &[("retention", "forever")]].concat()).await;
    scene.app.insert(doc! {}).await.succeeded();

    for name in ["createSearchIndexes", "updateSearchIndex"] {
        let refusal = scene.app.reply(doc! { name: EVENTS }).await;
        assert_eq!(refusal.code(), Some(code::NOT_SUPPORTED));
        assert!(refusal.text("errmsg").unwrap().contains("Atlas Search"), "{refusal}");
    }
    scene.fill(1).await;
    let drop = doc! { "dropSearchIndex": EVENTS, "name": "titles" };
    assert_eq!(scene.app.reply(drop.clone()).await.text("errmsg"), scene.direct.reply(drop).await.text("errmsg"));
}

#[tokio::test]
async fn base_that_has_gained_a_search_index_expires_without_being_replaced() {
    let mut scene = Scene::without_rules(Server::Standalone).await;
    scene.app.ok(doc! { "insert": EVENTS, "documents": [{ "_id": 0, "ts": DateTime::now() }, { "_id": 1 }] }).await;
    scene.restart_proxy(with_search(&scene).await.rule(&scene.namespace(), &expiring_after("1s"))).await;
    let base = async || scene.direct.rows(doc! { "listCollections": 1, "filter": { "name": EVENTS } }).await;
    let uuid = base().await[0].at("info.uuid").cloned();
    scene.operate("pause").await;
    scene.operate("apply --yes").await;
    add_search_index(&scene).await;

    scene.operate("resume --yes").await;

    eventually("the expired document has gone", async || scene.holders(doc! { "_id": 0 }).await.is_empty()).await;
    assert_eq!(base().await[0].at("info.uuid").cloned(), uuid);
    assert_eq!(scene.app.ids(doc! {}).await, [1]);
    assert!(scene.operate("status").await.contains("Atlas Search indexes (titles)"));
}
