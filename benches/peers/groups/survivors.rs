//! What expiry costs the server when one document in twenty is kept for ever: by a partial TTL index, and by carrying
//! the survivors out of their period. The proxy is charged as in the group `expiry`, and with the copying.

use std::time::Duration;

use bson::doc;

use super::expiry::bill;
use crate::command::Command;
use crate::dataset::{DAY, Dataset, Shape};
use crate::lab::Lab;
use crate::measure::in_parallel;
use crate::mongod::{Mongod, SPEC};
use crate::report::Table;
use crate::selection::Selection;
use crate::summary::{Summary, Target};
use crate::support::eventually_within;

const DOCUMENTS: u64 = 1_000_000;
const PATIENCE: Duration = Duration::from_secs(900);
const WORK: &str = "Expiry with 5% survivors";

pub async fn run(selection: &Selection, summary: &Summary) {
    if !selection.wants(WORK) {
        return;
    }
    let dataset = Dataset::new("events", Shape::Event, DOCUMENTS).over(1, DAY).ended(3 * DAY);
    // Users are the even numbers, each once, scattered over the period.
    let survivors = dataset.len() / 20;
    let classes = format!(r#"[{{ match.user."$lt" = {}, retention = "forever" }}]"#, 2 * survivors);
    let rule = [("time_field", "ts"), ("retention", "1d"), ("period", "1d"), ("retention_for", &classes)];
    let namespace = format!("*.{}", dataset.rolling_name());
    let (lab, plain) = tokio::join!(
        async { Lab::configured(Mongod::start(SPEC).await, |config| config.rule(&namespace, &rule)).await },
        Lab::start(&[]),
    );
    plain.mongod.expire_every_second().await;
    // Under a pause, the expired period stays open and whole while it is loaded.
    let (rolling, ttl) = (lab.rolling(&dataset), plain.plain(&dataset));
    lab.config.run_ok(&["pause"]).await;
    in_parallel([&rolling, &ttl], |peer| dataset.load(peer));
    let index = doc! {
        "name": "expiry",
        "key": { "ts": 1 },
        "expireAfterSeconds": 365 * 86_400,
        "partialFilterExpression": { "user": { "$gte": 2 * survivors as i64 } },
    };
    ttl.connect().run(Command::new(doc! { "createIndexes": &ttl.collection, "indexes": [index] }));
    // The partial index takes the place of the one on the time, so both peers have three.
    ttl.connect().run(Command::new(doc! { "dropIndexes": &ttl.collection, "index": "ts" }));
    plain.mongod.settle(&[]).await;
    lab.settle(&dataset).await;

    let by_proxy = bill(&lab.mongod, async {
        rolling.connect().run(Command::insert(&rolling.collection, dataset.new_documents(1)));
        lab.config.run_ok(&["resume", "--yes"]).await;
        until_stored(&lab.mongod, survivors + 1).await;
    })
    .await;
    assert!(lab.proxy.metric("swept_documents_total").await == 0.0, "documents were deleted one by one");
    let by_ttl = bill(&plain.mongod, async {
        let index = doc! { "name": "expiry", "expireAfterSeconds": 86_400 };
        ttl.connect().run(Command::new(doc! { "collMod": &ttl.collection, "index": index }));
        until_stored(&plain.mongod, survivors).await;
    })
    .await;

    let mut table = Table::new(
        "The cost of expiry with survivors",
        &format!("{} documents with three secondary indexes, of which {survivors} are kept for ever.", dataset.len()),
        &["Server CPU, ms", "Oplog, kB", "Disk writes, kB"],
    );
    table.row(&format!("{WORK}: partial TTL index"), &by_ttl);
    table.row(&format!("{WORK}: mongoroll"), &by_proxy);
    summary.judge(WORK, "server CPU ÷ a TTL index's", by_proxy[0] / by_ttl[0], Target::AtMost(0.2));
}

/// The server is charged for being asked, so it is asked seldom.
async fn until_stored(mongod: &Mongod, documents: u64) {
    let are_left = async || {
        tokio::time::sleep(Duration::from_millis(250)).await;
        mongod.stored().await == documents
    };
    eventually_within(PATIENCE, "only the survivors are left", are_left).await;
}
