//! The oplog of a session store, all of whose documents are touched in every period.
//!
//! The proxy is charged with all that its server logs: moves, copies of survivors, rolls and the catalog's writes.

use std::time::Duration;

use bson::{DateTime, doc};

use crate::command::{Command, DATABASE, raw};
use crate::lab::Lab;
use crate::measure::Peer;
use crate::mongod::{Mongod, SPEC};
use crate::report::Table;
use crate::selection::Selection;
use crate::settings::scaled;
use crate::summary::{Summary, Target};

const SESSIONS: u64 = 1000;
const BYTES: usize = 4000;
const PERIOD: Duration = Duration::from_secs(1);
/// A session lasts for so many periods after it was last touched.
const LIFE: u32 = 10;
/// Long enough for each session to move three times, and for the first periods to be dropped.
const ROUNDS: u32 = 30;
const BULK: usize = 50;

pub async fn run(selection: &Selection, summary: &Summary) {
    let [period, life] = [PERIOD, PERIOD * LIFE].map(|span| format!("{}s", span.as_secs()));
    // The name, the rule's own keys, how far ahead a touch sets the time, and the target.
    let rows = [
        ("Sessions by their last use", vec![("retention", &*life)], Duration::ZERO, Some(4.0)),
        ("Sessions by their end", vec![("retention", "0s")], PERIOD * LIFE, Some(4.0)),
        ("Sessions that always move", vec![("retention", &*life), ("lookup_keys", "['user']")], Duration::ZERO, None),
    ];
    let note =
        format!("{} sessions of {BYTES} bytes, each touched once in each of {ROUNDS} periods.", scaled(SESSIONS));
    let columns = ["TTL collection, bytes a touch", "mongoroll", "Ratio", "Documents swept"];
    let mut table = Table::new("The oplog of a session store", &note, &columns);
    for (work, keys, ahead, most) in rows.into_iter().filter(|row| selection.wants(row.0)) {
        let rule = [&[("time_field", "ts"), ("period", &*period)][..], &keys].concat();
        let namespace = format!("{DATABASE}.rolling");
        let lab = Lab::configured(Mongod::start(SPEC).await, |config| config.rule(&namespace, &rule)).await;
        let plain = bytes_per_touch(&lab, &Peer::behind(&lab.haproxy, "plain"), ahead, 1).await;
        let rolling = bytes_per_touch(&lab, &Peer::behind(&lab.proxy.server, "rolling"), ahead, ROUNDS).await;
        let swept = lab.proxy.metric("swept_documents_total").await;
        table.row(work, &[plain, rolling, rolling / plain, swept]);
        if let Some(most) = most {
            summary.judge(work, "oplog ÷ a TTL collection's", rolling / plain, Target::AtMost(most));
            summary.judge(work, "documents swept", swept, Target::AtMost(0.0));
        }
    }
}

async fn bytes_per_touch(lab: &Lab, peer: &Peer<'_>, ahead: Duration, rounds: u32) -> f64 {
    let (mut connection, time) = (peer.connect(), || DateTime::now().saturating_add_duration(ahead));
    let ids: Vec<_> = (0..scaled(SESSIONS)).map(|_| format!("{:032x}", rand::random::<u128>())).collect();
    let sessions = ids.iter().map(|id| raw(&doc! { "_id": id, "user": id, "ts": time(), "data": "x".repeat(BYTES) }));
    connection.run(Command::insert(&peer.collection, sessions.collect()));

    let (since, mut periods) = (lab.mongod.oplog_end().await, tokio::time::interval(PERIOD));
    periods.tick().await;
    for _ in 0..rounds {
        let late = periods.tick().await.elapsed();
        assert!(late < PERIOD * LIFE / 2, "the server is too slow to touch every session in every period");
        for ids in ids.chunks(BULK) {
            let touches = ids.iter().map(|id| raw(&doc! { "q": { "_id": id }, "u": { "$set": { "ts": time() } } }));
            let mut bulk = Command::write("update", &peer.collection, "updates", touches.collect());
            bulk.body.insert("ordered", false);
            connection.run(bulk);
        }
    }
    lab.mongod.oplog_bytes(since).await / (ids.len() as f64 * f64::from(rounds))
}
