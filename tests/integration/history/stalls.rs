//! A request must not wait for a dead proxy, or for an unrelated request. Here neither goes away before the clients have
//! done their work, so a request that waits for one gets no answer, however fast or slow the machine is.

use bson::doc;
use futures_util::future::join_all;

use super::checker::check;
use super::client::{Client, Target};
use super::event::COUNTERS;
use super::workload::Worker;
use crate::fixture::{Commands, DAY, EVENTS, HOURLY, Reply, Scene, Server, from_now, setting};
use crate::support::{Signal, eventually};

const CLIENTS: u64 = 8;
const STEPS: usize = 10;

#[tokio::test]
async fn clients_wait_neither_for_a_killed_proxy_nor_for_a_blocked_write() {
    // The lease, and the server's limit on a transaction, are longer than a client's patience.
    let scene = Scene::configured(Server::ReplicaSet, |config, database| {
        config.set("lease", "60s").rule(&format!("{database}.{EVENTS}"), HOURLY)
    })
    .await;
    scene.app.create_index("key", doc! { "key": { "key": 1 }, "unique": true }).await.succeeded();
    for first in (0..COUNTERS).step_by(4) {
        let time = scene.next_hour();
        let counters: Vec<_> = (first..first + 4).map(|id| doc! { "_id": id, "key": id, "n": 0, "ts": time }).collect();
        scene.store_apart(&counters).await;
    }
    // The first move is announced to every proxy.
    let (held, touch) = (doc! { "_id": -1 }, doc! { "$set": { "ts": from_now(DAY) } });
    scene.app.insert(doc! { "_id": -1, "key": -1 }).await.succeeded();
    scene.app.update_one(held.clone(), touch).await.succeeded();
    scene.settled().await;
    let (peer, _) = scene.another_proxy(&scene.config).await;
    peer.process().signal(Signal::KILL);
    let (mut holder, change) = (scene.app.session().await, doc! { "$inc": { "m": 1 } });
    holder.begin();
    holder.run(doc! { "update": EVENTS, "updates": [{ "q": &held, "u": &change }] }).await.succeeded();

    let target = Target::new(&scene, vec![scene.proxy.address().into()]);
    let work = async |number| {
        let mut worker = Worker::new(Client::new(&target, 0, false), number, setting("HISTORY_SEED", 1));
        for _ in 0..STEPS {
            worker.step_on_counters().await;
        }
        worker.history
    };
    let clients = async {
        let waiting = doc! { "currentOp": 1, "op": "update", "ns": { "$regex": format!("^{}\\.", scene.name()) }, "writeConflicts": { "$gt": 0 } };
        let admin = scene.direct.client().database("admin");
        eventually("the write waits", async || !admin.ok(waiting.clone()).await.list("inprog").is_empty()).await;
        let histories = join_all((0..CLIENTS).map(work)).await;
        holder.abort().await.succeeded();
        histories.concat()
    };
    let (_, history) = tokio::join!(scene.app.update_one(held, change), clients);

    let violations: Vec<_> = check(&history).iter().map(ToString::to_string).collect();
    assert!(violations.is_empty(), "{}", violations.join("\n"));
}
