//! A `$sample` that is drawn by record ids.

use std::collections::BTreeSet;

use bson::{Document, doc};

use crate::fixture::{Commands, EVENTS, Reply, Scene, Server, expired};

#[tokio::test]
async fn sample_is_uniform_over_the_live_documents() {
    let scene = Scene::hourly(Server::Authenticated).await;
    let mut stored = 0;
    for count in [1000, 4000, 2000] {
        let time = scene.next_hour();
        scene.store_apart(&(stored..stored + count).map(|id| doc! { "_id": id, "ts": time }).collect::<Vec<_>>()).await;
        stored += count;
    }
    // The documents that follow a gap, or lie among expired ones, must be no likelier than others.
    let gaps = doc! { "_id": { "$gte": 1000, "$lt": 3000, "$mod": [2, 0] } };
    scene.app.ok(doc! { "delete": EVENTS, "deletes": [{ "q": gaps, "limit": 0 }] }).await;
    let mixed = (7000..9000).map(|id| doc! { "_id": id, "ts": (id % 2 == 0).then(expired) });
    scene.app.ok(doc! { "insert": EVENTS, "documents": mixed.collect::<Vec<_>>() }).await;

    let command = doc! { "aggregate": EVENTS, "pipeline": [{ "$sample": { "size": 50 } }], "cursor": {} };
    // Each of these ranges has 1,000 live documents.
    let (starts, mut drawn) = ([0, 1000, 3000, 4000, 5000, 6000, 7000], [0; 7]);
    for _ in 0..42 {
        let rows = scene.app.rows(command.clone()).await;
        let ids: BTreeSet<_> = rows.iter().filter_map(|row| row.number("_id")).collect();
        assert_eq!((rows.len(), ids.len()), (50, 50));
        for id in ids {
            assert!(id < 7000 || id % 2 == 1, "{id} has expired");
            drawn[starts.partition_point(|start| *start <= id) - 1] += 1;
        }
    }
    // The mean is 300, and the standard deviation 16.
    assert!(drawn.iter().all(|count| (205..395).contains(count)), "{drawn:?}");

    scene.direct.ok(doc! { "profile": 2 }).await;
    scene.app.rows(command).await;
    let by_client = doc! { "command.comment": { "$ne": "mongoroll sample" } };
    let profile = scene.direct.rows(doc! { "find": "system.profile", "filter": by_client }).await;
    let examined: i64 = profile.iter().filter_map(|entry: &Document| entry.number("docsExamined")).sum();
    assert!((50..1000).contains(&examined), "{examined} documents were read");
}
