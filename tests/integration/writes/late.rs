//! Writes that reach the database after their proxy's lease has ended and the others have rolled.

use std::time::Duration;

use bson::{Document, doc};
use futures_util::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::cache::{sum, until_sum_is_cached};
use crate::fixture::{Commands, EVENTS, Reply, SHORT_LEASE, Scene, Server, Wire, code};
use crate::support::{Proxy, Signal, eventually, eventually_within, in_time};

/// The network holds back every write that mentions this.
const LATE: &str = "late-key";

#[derive(Default)]
struct Traffic {
    held: usize,
    is_released: bool,
    answered: usize,
}

/// A proxy whose way to the database delays writes until the test lets them go.
struct SlowProxy {
    proxy: Proxy,
    traffic: watch::Sender<Traffic>,
}

async fn read_frame(socket: &mut TcpStream) -> std::io::Result<Vec<u8>> {
    use tokio::io::AsyncReadExt;
    let length = socket.read_u32_le().await?;
    let mut frame = length.to_le_bytes().to_vec();
    frame.resize(length as usize, 0);
    socket.read_exact(&mut frame[4..]).await.map(|_| frame)
}

async fn relay(mut proxy: TcpStream, mut server: TcpStream, traffic: watch::Sender<Traffic>) -> std::io::Result<()> {
    loop {
        let mut byte = [0];
        tokio::select! {
            _ = server.peek(&mut byte) => proxy.write_all(&read_frame(&mut server).await?).await?,
            _ = async { proxy.peek(&mut [0]).await } => {
                let frame = read_frame(&mut proxy).await?;
                let has = |text: &str| frame.windows(text.len()).any(|window| window == text.as_bytes());
                if !has(LATE) || has("\x02find\0") || has("\x02aggregate\0") {
                    server.write_all(&frame).await?;
                    continue;
                }
                traffic.send_modify(|traffic| traffic.held += 1);
                traffic.subscribe().wait_for(|traffic| traffic.is_released).await.ok();
                server.write_all(&frame).await?;
                let reply = read_frame(&mut server).await?;
                traffic.send_modify(|traffic| traffic.answered += 1);
                proxy.write_all(&reply).await?;
            }
        }
    }
}

impl SlowProxy {
    async fn start(scene: &Scene) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let uri = format!("mongodb://{}/?directConnection=true", listener.local_addr().unwrap());
        let (traffic, server) = (watch::Sender::default(), scene.upstream.address().to_owned());
        let shared = traffic.clone();
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let server = TcpStream::connect(&server).await.unwrap();
                tokio::spawn(relay(socket, server, shared.clone()));
            }
        });
        let config = scene.config.clone().set("upstream", &uri).set("lease", SHORT_LEASE);
        SlowProxy { proxy: Proxy::start(&config).await, traffic }
    }

    async fn run(&self, scene: &Scene, command: Document) -> std::io::Result<Document> {
        Wire::connect(self.proxy.address(), scene.name()).await?.try_run(command).await
    }

    async fn until(&self, condition: impl FnMut(&Traffic) -> bool) {
        in_time("the late writes", self.traffic.subscribe().wait_for(condition)).await.unwrap();
    }

    /// Once `writes` are under way, sends the proxy `signal`, rolls without it, and takes their keys.
    async fn overtake(&self, scene: &Scene, writes: usize, signal: Signal) {
        self.until(|traffic| traffic.held == writes).await;
        self.proxy.process().signal(signal);
        let rivals: Vec<_> =
            (0..writes as i32).map(|at| doc! { "_id": 100 + at, "key": key(at), "ts": scene.next_hour() }).collect();
        scene.roll().await;
        scene.settled().await;
        // A fence that refuses late inserts does not stay for ever.
        let closed = scene.home(0).await;
        eventually("the fence is down", async || {
            scene.direct.ok(doc! { "collMod": &closed, "validator": {} }).await;
            scene
                .direct
                .reply(doc! { "update": &closed, "updates": [{ "q": {}, "u": { "$inc": { "n": 1 } } }] })
                .await
                .code()
                .is_none()
        })
        .await;
        scene.app.ok(doc! { "insert": EVENTS, "documents": rivals }).await;
        self.traffic.send_modify(|traffic| traffic.is_released = true);
        self.until(|traffic| traffic.answered >= writes).await;
    }
}

fn key(number: i32) -> String {
    format!("{LATE}{number}")
}

/// One open period with the documents 0 to 3.
async fn keyed_scene() -> Scene {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.app.create_index("key", doc! { "key": { "key": 1 }, "unique": true, "sparse": true }).await.succeeded();
    let time = scene.next_hour();
    scene.store_apart(&[0, 1, 2, 3].map(|id| doc! { "_id": id, "ts": time })).await;
    scene.settled().await;
    scene
}

#[tokio::test]
async fn update_of_a_key_from_a_dead_proxy_does_not_land() {
    let scene = keyed_scene().await;
    let slow = SlowProxy::start(&scene).await;
    let set = |id: i32| doc! { "q": { "_id": id }, "u": { "$set": { "key": key(id) } } };
    let commands = [
        doc! { "update": EVENTS, "updates": [set(0)] },
        doc! { "update": EVENTS, "updates": [{ "q": { "_id": 1 }, "u": { "key": key(1) }, "upsert": true }] },
        doc! { "findAndModify": EVENTS, "query": { "_id": 2 }, "update": { "$set": { "key": key(2) } } },
        doc! { "update": EVENTS, "updates": [set(3), set(3)] },
    ];

    let writes = join_all(commands.map(|command| slow.run(&scene, command)));
    tokio::join!(writes, slow.overtake(&scene, 4, Signal::KILL));

    assert_eq!(scene.holders(doc! { "key": { "$exists": true }, "_id": { "$lt": 100 } }).await, [""; 0]);
}

#[tokio::test]
async fn paused_proxy_takes_back_an_insert_without_id_and_tries_an_update_again() {
    let scene = keyed_scene().await;
    let slow = SlowProxy::start(&scene).await;
    let upsert =
        |number: i32| doc! { "q": { "key": key(number), "new": true }, "u": { "$set": { "n": 1 } }, "upsert": true };
    let commands = [
        doc! { "insert": EVENTS, "documents": [{ "key": key(0) }] },
        doc! { "update": EVENTS, "updates": [upsert(1)] },
        doc! { "update": EVENTS, "updates": [{ "q": { "_id": 2 }, "u": { "$set": { "key": key(2) } } }] },
        doc! { "update": EVENTS, "updates": [upsert(3), upsert(3)] },
    ];

    let (replies, ()) = tokio::join!(join_all(commands.map(|command| slow.run(&scene, command))), async {
        slow.overtake(&scene, 4, Signal::STOP).await;
        slow.proxy.process().signal(Signal::CONT);
    });

    let codes: Vec<_> = replies.into_iter().map(|reply| reply.unwrap().code()).collect();
    // The update finds its document in a closed period now, and a standalone server cannot move it.
    assert_eq!(codes[..3], [code::DUPLICATE_KEY, code::DUPLICATE_KEY, code::NOT_SUPPORTED].map(Some));
    assert!(codes[3].is_some());
    for number in 0..4 {
        assert_eq!(scene.holders(doc! { "key": key(number) }).await.len(), 1, "key {number}");
    }
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn key_filter_is_not_built_while_a_late_write_is_expected_and_a_paused_proxy_withdraws_one_that_was() {
    let scene = Scene::hourly(Server::Standalone).await;
    scene.app.create_index("key", doc! { "key": { "key": 1 } }).await.succeeded();
    scene.fill(4).await;
    scene.settled().await;
    let (slow, absent) = (SlowProxy::start(&scene).await, doc! { "key": "absent" });
    let update = doc! { "update": EVENTS, "updates": [{ "q": { "_id": 1 }, "u": { "$set": { "key": key(1) } } }] };

    let (reply, ()) = tokio::join!(slow.run(&scene, update), async {
        slow.until(|traffic| traffic.held == 1).await;
        slow.proxy.process().signal(Signal::STOP);
        eventually("the proxy is taken for dead", async || {
            scene.app.find(absent.clone()).await;
            scene.catalog().ok(doc! { "count": "leases" }).await.number("n") == Some(1)
        })
        .await;
        assert_eq!(scene.read_by(absent.clone()).await.len(), 4);
        // As if the pause had outlasted the time for which late writes are expected.
        let forget = doc! { "q": { "_id": "late_writes" }, "limit": 1 };
        scene.catalog().ok(doc! { "delete": "state", "deletes": [forget] }).await;
        scene.look_up_until_pruned(&scene.app, absent.clone(), 1).await;
        slow.traffic.send_modify(|traffic| traffic.is_released = true);
        slow.until(|traffic| traffic.answered == 1).await;
        slow.proxy.process().signal(Signal::CONT);
    });

    assert_eq!(reply.unwrap().number("nModified"), Some(1));
    assert_eq!(scene.app.ids(doc! { "key": key(1) }).await, [1]);
}

/// Kills a proxy that has an update of the document `id` under way, rolls, and lets the update land once readers have
/// cached all that they will. Document 0 lies in a closed period, and 11 in the one that was open.
async fn late_update_shows_despite_the_cache(id: i32, cached_periods: i64) -> Scene {
    let scene = keyed_scene().await;
    scene.spread([10, 11].map(|id| doc! { "_id": id })).await;
    until_sum_is_cached(&scene.app, 2).await;
    let slow = SlowProxy::start(&scene).await;
    let update =
        doc! { "update": EVENTS, "updates": [{ "q": { "_id": id }, "u": { "$set": { "n": 7, "by": LATE } } }] };
    let overtake = async {
        slow.until(|traffic| traffic.held == 1).await;
        slow.proxy.process().signal(Signal::KILL);
        scene.roll().await;
        scene.settled().await;
        for _ in 0..3 {
            until_sum_is_cached(&scene.app, cached_periods).await;
        }
        slow.traffic.send_modify(|traffic| traffic.is_released = true);
        slow.until(|traffic| traffic.answered == 1).await;
    };
    assert!(tokio::join!(slow.run(&scene, update), overtake).0.is_err());
    assert_eq!(sum(&scene.app).await, 7);
    scene
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn period_that_closes_after_a_death_is_not_cached() {
    late_update_shows_despite_the_cache(11, 2).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn dead_proxys_mark_stays_until_no_write_can_arrive() {
    let scene = late_update_shows_despite_the_cache(0, 1).await;
    let count = doc! { "count": "generations", "query": { "marks": {} } };
    let has_gone = async || scene.catalog().ok(count.clone()).await.number("n") == Some(1);
    assert!(!has_gone().await);
    eventually_within(Duration::from_secs(90), "32 leases have passed", has_gone).await;
    until_sum_is_cached(&scene.app, 2).await;
    assert_eq!(sum(&scene.app).await, 7);
}
