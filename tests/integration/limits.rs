//! Bad input and heavy load, against a proxy whose memory is capped.

use std::io::Write;
use std::time::Duration;

use bson::{Binary, Document, doc, spec::BinarySubtype};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::fixture::{Commands, Dice, EVENTS, HOURLY, Reply, Scene, Server, Wire, code, hours_ago, setting};
use crate::support::{Spec, eventually};

const MB: usize = 1 << 20;
const MINUTE: Duration = Duration::from_secs(60);

const MOST: usize = 400 * MB;

fn memory(scene: &Scene, field: &str) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", scene.proxy.process().id())).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() * 1024
}

/// A scene whose proxy may buffer 128 MB, and dies if it asks for [`MOST`] more than it has.
async fn capped(server: Server) -> Scene {
    let scene = Scene::configured(server, |config, name| {
        config.set("max_buffered_mb", "128").rule(&format!("{name}.{EVENTS}"), HOURLY)
    })
    .await;
    // Its allocator has reserved addresses already, so what it really takes is checked as well.
    let cap = Some((memory(&scene, "VmData") + MOST) as u64);
    prlimit(Pid::from_raw(scene.proxy.process().id() as i32), Resource::Data, Rlimit { current: cap, maximum: cap })
        .unwrap();
    scene
}

fn padded(id: i64, bytes: usize, age: i64) -> Document {
    doc! { "_id": id, "ts": hours_ago(age), "pad": Binary { subtype: BinarySubtype::Generic, bytes: vec![7; bytes] } }
}

fn frame(opcode: u32, payload: &[u8]) -> Vec<u8> {
    [[16 + payload.len() as u32, 1, 0, opcode].map(u32::to_le_bytes).as_flattened(), payload].concat()
}

async fn assert_serves(scene: &Scene) {
    assert!(!scene.proxy.process().stderr().contains("panicked"));
    assert!(memory(scene, "VmHWM") < MOST, "the proxy took {} MB", memory(scene, "VmHWM") / MB);
    scene.wire().await.run(doc! { "count": EVENTS }).await.succeeded();
}

#[tokio::test]
async fn bombs_and_deep_nesting_cost_one_connection_at_most() {
    let scene = capped(Server::Standalone).await;
    scene.fill(2).await;
    let mut zeros = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    zeros.write_all(&vec![0; 2 * MB]).unwrap();
    // Frames of zstd may follow each other, so this one unpacks to 2 GB.
    let bombs = [(2, zeros.finish().unwrap()), (3, zstd::bulk::compress(&vec![0; MB], 1).unwrap().repeat(2000))];
    for (compressor, bomb) in &bombs {
        for declared in [1000, 47_000_000, u32::MAX] {
            let mut wire = scene.wire().await;
            wire.send_bytes(&frame(
                2012,
                &[&2013_u32.to_le_bytes()[..], &declared.to_le_bytes(), &[*compressor], bomb].concat(),
            ))
            .await;
            assert!(wire.try_receive().await.is_err());
        }
    }

    let depth = 500_000;
    let opening =
        (0..depth).flat_map(|level| [&(5 + 8 * (depth - level) as u32).to_le_bytes()[..], b"\x03a\0"].concat());
    let nested: Vec<u8> = opening.chain([5, 0, 0, 0]).chain(std::iter::repeat_n(0, depth + 1)).collect();
    let head = doc! { "find": EVENTS, "$db": scene.name() }.to_vec().unwrap();
    let fields = [&head[4..head.len() - 1], b"\x03filter\0", &nested, &[0]].concat();
    let mut wire = scene.wire().await;
    wire.send_bytes(&frame(2013, &[&[0; 5][..], &(fields.len() as u32 + 4).to_le_bytes(), &fields].concat())).await;
    assert!(wire.receive().await.body.text("errmsg").unwrap().contains("nested"));
    assert_serves(&scene).await;
}

#[tokio::test]
async fn mutated_commands_never_take_the_proxy_down() {
    let (scene, mut dice) = (capped(Server::Private(Spec::STANDALONE)).await, Dice::new(setting("FUZZ_SEED", 1)));
    scene.fill(3).await;
    let commands = [
        doc! { "find": EVENTS, "filter": { "_id": { "$in": [0, 2] } }, "sort": { "n": 1 }, "projection": { "n": 1 }, "skip": 1, "limit": 5, "batchSize": 1 },
        doc! { "aggregate": EVENTS, "pipeline": [{ "$sort": { "ts": -1 } }, { "$limit": 2 }, { "$group": { "_id": "$n", "m": { "$avg": 1 } } }], "cursor": { "batchSize": 1 } },
        doc! { "update": EVENTS, "updates": [{ "q": { "_id": 1 }, "u": { "$set": { "a.b": 1 } }, "upsert": true }], "stmtIds": [4], "maxTimeMS": 9000 },
        doc! { "findAndModify": EVENTS, "query": { "n": 0 }, "sort": { "_id": 1 }, "update": [{ "$set": { "m": 1 } }] },
        doc! { "explain": { "count": EVENTS, "query": { "n": 0 }, "limit": 2 } },
        doc! { "insert": EVENTS, "documents": [{ "_id": 1 }, { "_id": { "k": [1.5] } }], "ordered": false },
    ];
    for _ in 0..setting("FUZZ_CASES", 400) {
        let mut wire = scene.wire().await;
        let mut bytes = wire.op_msg(0, dice.pick(&commands), None);
        let at = dice.within(21..bytes.len() as i32) as usize;
        bytes[at] = if dice.percent(50) { dice.within(0..20) } else { dice.within(0..256) } as u8;
        wire.send_bytes(&bytes).await;
        // The server may quote bytes that are no text.
        tokio::time::timeout(MINUTE, wire.read_frame()).await.expect("an answer or a hang-up").ok();
    }
    assert_serves(&scene).await;
}

#[tokio::test]
async fn key_with_a_misnumbered_array_is_a_duplicate_of_the_proper_one() {
    let scene = Scene::hourly(Server::Private(Spec::STANDALONE)).await;
    scene.spread([doc! { "_id": { "k": [1.5] } }, doc! { "_id": 1 }]).await;
    let mut wire = scene.wire().await;
    let documents = [doc! { "_id": 2 }, doc! { "_id": { "k": [1.5] } }];
    let mut bytes = wire.op_msg(0, doc! { "insert": EVENTS, "documents": documents.to_vec() }, None);
    let name = bytes.windows(8).position(|bytes| bytes == 1.5_f64.to_le_bytes()).unwrap() - 2;
    bytes[name] = b'W';
    wire.send_bytes(&bytes).await;
    let reply = wire.receive().await.body;
    assert_eq!((reply.number("n"), reply.code()), (Some(1), Some(code::DUPLICATE_KEY)), "{reply}");
}

#[tokio::test]
#[ignore = "runs from .ci/run"]
async fn clients_that_stall_hold_bounded_memory_and_are_dropped_for_others() {
    let scene = capped(Server::Standalone).await;
    scene.app.insert(padded(0, 15 * MB, 1)).await.succeeded();
    let mut stalled = Vec::new();
    for at in 0..40 {
        let mut wire = scene.wire().await;
        match at % 8 {
            0 => {
                wire.send_bytes(&[[47_000_000, 1, 0, 2013].map(u32::to_le_bytes).as_flattened(), &[0; 100]].concat())
                    .await
            }
            _ => drop(wire.send(0, doc! { "find": EVENTS }, None).await),
        }
        stalled.push(wire);
    }

    assert_serves(&scene).await;
    eventually("a large read gets through", async || {
        let reply = scene.wire().await.run(doc! { "find": EVENTS }).await;
        assert!([None, Some(code::EXCEEDED_MEMORY_LIMIT)].contains(&reply.code()), "{reply}");
        reply.code().is_none()
    })
    .await;
    assert!(scene.proxy.process().stderr().contains("`max_buffered_mb` is reached"));
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn cursors_are_limited_and_go_with_their_client() {
    let scene = capped(Server::Standalone).await;
    scene.app.ok(doc! { "insert": EVENTS, "documents": [{ "ts": hours_ago(2) }, { "ts": hours_ago(1) }] }).await;
    scene.settled().await;
    let mut wire = scene.wire().await;
    let client = doc! { "application": { "name": "doomed" }, "driver": { "name": "test", "version": "1" }, "os": { "type": "any" } };
    wire.run(doc! { "hello": 1, "client": client }).await.succeeded();
    // Its first period is read to the end, so the server keeps no cursor.
    let find =
        doc! { "listCollections": 1, "nameOnly": true, "filter": { "name": EVENTS }, "cursor": { "batchSize": 0 } };
    for _ in 0..20_000 {
        wire.run(find.clone()).await.succeeded();
    }

    let refused = wire.run(find.clone()).await;
    assert!(
        refused.code() == Some(code::EXCEEDED_MEMORY_LIMIT) && refused.to_string().contains("20000 cursors"),
        "{refused}"
    );
    drop(wire);
    eventually("they are freed", async || scene.proxy.metrics().await.total("mongoroll_cursors") == 0.0).await;
}

#[tokio::test]
async fn largest_documents_and_batches_work_across_periods() {
    let scene = Scene::hourly(Server::ReplicaSet).await;
    let mut wire: Wire = scene.wire().await;
    let mut run = async |command: Document, list: &str, entries: Vec<Document>| {
        let retryable = doc! { "lsid": crate::fixture::new_session_id(), "txnNumber": 1_i64 };
        wire.send(0, command.into_iter().chain(retryable).collect(), Some((list, &entries))).await;
        wire.try_receive_within(5 * MINUTE).await.unwrap().body
    };
    let largest = 16 * MB - padded(0, 0, 0).to_vec().unwrap().len();
    let large = vec![padded(-1, largest, 9), padded(-2, largest, 8), padded(-3, 47_990_000 - 32 * MB, 7)];
    assert_eq!(run(doc! { "insert": EVENTS }, "documents", large).await.succeeded().number("n"), Some(3));
    let many = || (0..100_000).map(|id| doc! { "_id": id, "ts": hours_ago(6 - id / 40_000) }).collect::<Vec<_>>();
    assert_eq!(run(doc! { "insert": EVENTS }, "documents", many()).await.succeeded().number("n"), Some(100_000));
    assert_eq!(scene.periods().await.len(), 6);

    let moved = scene.app.update_one(doc! { "_id": -1 }, doc! { "$set": { "ts": hours_ago(0) } }).await.succeeded();
    assert_eq!(moved.number("nModified"), Some(1));
    let sorted = scene.app.rows(doc! { "find": EVENTS, "filter": { "_id": { "$lt": 0 } }, "sort": { "_id": 1 } }).await;
    assert_eq!(sorted.iter().map(|row| row.to_vec().unwrap().len()).max(), Some(16 * MB));
    let deletes =
        (0..100_000).map(|id| doc! { "q": { "_id": id }, "limit": 1 }).take(setting("LARGEST_BATCH", 3000) as usize);
    let deletes: Vec<_> = deletes.collect();
    let count = deletes.len() as i64;
    assert_eq!(run(doc! { "delete": EVENTS }, "deletes", deletes).await.succeeded().number("n"), Some(count));
    let too_many = [many(), vec![doc! {}]].concat();
    assert!(run(doc! { "insert": EVENTS }, "documents", too_many).await.to_string().contains("between 1 and 100000"));
}
