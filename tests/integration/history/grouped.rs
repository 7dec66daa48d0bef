//! A crowd of clients inserts single documents, so that the proxies group them. Now and then a client acts as if it
//! had missed the reply, and retries through another proxy, by when a consumer may have changed or deleted the document.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bson::{DateTime, Document, doc, oid::ObjectId};
use futures_util::future::join_all;
use tokio::sync::RwLock;
use tokio::time::sleep;

use super::client::{Client, Target};
use super::faults::{Fault, Fleet};
use crate::fixture::{Commands, Dice, EVENTS, Reply, Scene, Server, code, new_session_id, setting};
use crate::support::{Spec, eventually_within};

/// They share the first proxy, which suffers the faults. The others take retries, and all inserts while it is away.
const WRITERS: usize = 48;
/// How many deletes a run must see.
const DELETES: usize = 40;
/// On a busy machine, one burst of all writers can take seconds.
const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
struct History {
    /// What each document's `n` must be in the end; none if it was deleted.
    expected: RefCell<BTreeMap<ObjectId, Option<i64>>>,
    violations: RefCell<Vec<String>>,
    /// Each writer holds this for reading while it works.
    turn: RwLock<()>,
    has_deletes: Cell<bool>,
    is_over: Cell<bool>,
}

impl History {
    fn expect(&self, what: &str, reply: &Document, code: Option<i64>, count: i64) {
        if (reply.code(), reply.number("n")) != (code, Some(count)) {
            self.violations.borrow_mut().push(format!("{what}: {reply}"));
        }
    }

    async fn write(&self, target: &Target, mut dice: Dice) {
        // If all gave up on a slow proxy, their retries would swamp the others.
        let is_impatient = dice.below(8) == 0;
        let [mut first, mut second, mut consumer] = [0, 2, 1].map(|at| Client::new(target, at, is_impatient));
        let session = new_session_id();
        for number in (1_i64..).take_while(|_| !self.is_over.get()) {
            let _turn = self.turn.read().await;
            let id = ObjectId::new();
            let documents = doc! { "insert": EVENTS, "documents": [{ "_id": id, "ts": DateTime::now(), "n": 0 }] };
            let mut insert = documents.clone();
            insert.extend(doc! { "lsid": &session, "txnNumber": number, "writeConcern": { "w": "majority" } });
            self.expect("an insert", &first.write_as_given(insert.clone()).await, None, 1);
            let (choice, mut n) = (dice.below(40), Some(0));
            if choice == 0 {
                self.expect("a duplicate", &consumer.write(documents).await, Some(code::DUPLICATE_KEY), 0);
            } else if choice == 1 {
                let update =
                    doc! { "update": EVENTS, "updates": [{ "q": { "_id": id }, "u": { "$inc": { "n": 1 } } }] };
                self.expect("an update", &consumer.write(update).await, None, 1);
                n = Some(1);
            } else if self.has_deletes.get() {
                let delete = doc! { "delete": EVENTS, "deletes": [{ "q": { "_id": id }, "limit": 1 }] };
                self.expect("a delete", &consumer.write(delete).await, None, 1);
                n = None;
            }
            if choice < 20 || n.is_none() {
                self.expect("a retry", &second.write_as_given(insert).await, None, 1);
            }
            self.expected.borrow_mut().insert(id, n);
        }
    }

    /// Has all writers send at one moment. They share one thread, and are otherwise too slow to keep the database busy.
    async fn burst(&self, target: &Target, fleet: &Fleet) {
        let turn = self.turn.write().await;
        // On a busy machine, only an insert by itself shows the proxy how quick the database can be.
        let mut insert =
            doc! { "insert": EVENTS, "documents": [{ "_id": ObjectId::new() }], "writeConcern": { "w": 1 } };
        insert.extend(doc! { "lsid": new_session_id(), "txnNumber": 1_i64 });
        self.expect("an insert", &Client::new(target, 0, false).write_as_given(insert).await, None, 1);
        drop(turn);
        fleet.stutter(0).await;
    }

    fn compare_with(&self, stored: &[Document]) {
        let (expected, mut violations, mut seen) =
            (self.expected.borrow(), self.violations.borrow_mut(), BTreeSet::new());
        for row in stored {
            let id = row.get_object_id("_id").expect("an ObjectId");
            if !seen.insert(id) || expected.get(&id) != Some(&row.number("n")) {
                violations.push(format!("{row} is there twice, or should be {:?}", expected.get(&id)));
            }
        }
        let lost = expected.iter().filter(|(id, n)| n.is_some() && !seen.contains(*id));
        violations.extend(lost.map(|(id, _)| format!("{id} is lost")));
    }
}

/// Counts the receipts of several inserts that are stored from now on.
fn count_groups() -> Document {
    let is_several = doc! { "$gt": [{ "$size": { "$objectToArray": "$writes" } }, 3] };
    doc! { "count": "events_preceipts", "query": { "at": { "$gt": DateTime::now() }, "$expr": is_several } }
}

/// Each of the `faults` strikes while groups are in flight. Deletes begin during the last. Gives the violations.
pub async fn run(server: Server, faults: &[Fault], sabotage: &str) -> Vec<String> {
    let scene = Scene::configured(server, |config, database| {
        let config = config.set("lease", "3s").env("MONGOROLL_SABOTAGE", sabotage);
        config.rule(&format!("{database}.{EVENTS}"), &[("time_field", "ts"), ("retention", "20min"), ("period", "2s")])
    })
    .await;
    let (mut fleet, history, seed) =
        (Fleet::start(&scene.config).await, History::default(), setting("HISTORY_SEED", 1));
    let target = Target::new(&scene, fleet.addresses());
    scene.app.insert(doc! {}).await.succeeded();
    let writers = (0..WRITERS).map(|at| history.write(&target, Dice::new(seed * 100 + at as u64)));
    let suffer = async {
        let mut dice = Dice::new(seed);
        for (at, fault) in faults.iter().enumerate() {
            let count = count_groups();
            eventually_within(PATIENCE, "inserts are grouped", async || {
                history.burst(&target, &fleet).await;
                scene.direct.reply(count.clone()).await.number("n") > Some(0)
            })
            .await;
            history.burst(&target, &fleet).await;
            history.has_deletes.set(at + 1 == faults.len());
            sleep(Duration::from_millis(dice.below(20) as u64)).await;
            fleet.suffer(*fault, 0, &scene).await;
        }
        let deleted = || history.expected.borrow().values().filter(|n| n.is_none()).count();
        eventually_within(PATIENCE, "documents are deleted", async || deleted() >= DELETES).await;
        history.is_over.set(true);
    };
    tokio::join!(join_all(writers), suffer);
    fleet.assert_alive();
    history.compare_with(&scene.app.find(doc! { "n": { "$exists": true } }).await);
    history.violations.take()
}

async fn holds(server: Server, faults: &[Fault]) {
    let violations = run(server, faults, "").await;
    assert!(
        violations.is_empty(),
        "{} violations, first {:#?}",
        violations.len(),
        &violations[..violations.len().min(5)]
    );
}

#[tokio::test]
async fn survives_kills() {
    holds(Server::ReplicaSet, &[Fault::Kill, Fault::Kill]).await;
}

#[tokio::test]
#[ignore = "runs from tests/full"]
async fn survives_elections_and_pauses() {
    let faults = [Fault::StepDown, Fault::Kill, Fault::PauseBeyondLease, Fault::Pause, Fault::StepDown];
    holds(Server::Private(Spec::replica_set(3)), &[&faults[..], &[Fault::PauseBeyondLease]].concat()).await;
}
