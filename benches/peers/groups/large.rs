//! Single commands that concern very many documents, whose time must not grow with the number of periods.

use std::time::Instant;

use bson::{Bson, Document, doc};

use crate::command::{Command, Expect, count, raw};
use crate::dataset::{DAY, Dataset, PERIODS, Shape};
use crate::lab::{Lab, assert_same_writes};
use crate::measure::{Peer, in_parallel};
use crate::report::Table;
use crate::selection::Selection;
use crate::settings::scaled;
use crate::summary::{Summary, Target};

const TARGET: Target = Target::AtMost(4.0);
/// Each command is run so often, and the median counts.
const RUNS: usize = 3;
const REKEY: &str = "`updateMany` of a unique key, on all documents";

/// Makes the command of a run, given a collection's name.
type Work<'a> = &'a dyn Fn(&str) -> Command;

pub async fn run(selection: &Selection, summary: &Summary) {
    // The update moves every document, so each run needs a collection of its own.
    let orders = [0, 1, 2].map(|run| Dataset::new(&format!("orders{run}"), Shape::Order, 2_000).over(10, DAY));
    let lines = Dataset::new("lines", Shape::Line, 5_000);
    let (filter, listed) = long_list(&lines);
    let find =
        |name: &str| Command::new(doc! { "find": name, "filter": &filter }).expecting(Expect::found(listed, doc! {}));
    let update = |name: &str| Command::update_many(name, filter.clone(), count(), listed);
    let total = |name: &str| Command::new(doc! { "count": name, "query": &filter }).expecting(Expect::Written(listed));
    let mut lists: Vec<(_, Work)> = vec![
        ("Find by a long `$in` of ids", &find),
        ("Count by a long `$in` of ids", &total),
        ("`updateMany` by a long `$in` of ids", &update),
    ];
    lists.retain(|(work, _)| selection.wants(work));
    if lists.is_empty() && !selection.wants(REKEY) {
        return;
    }

    let lab = Lab::start(&[&lines, &orders[0], &orders[1], &orders[2]]).await;
    let load = async |dataset: &Dataset| {
        in_parallel([lab.plain(dataset), lab.rolling(dataset)], |peer| dataset.load(&peer));
        lab.settle(dataset).await;
    };
    let note = format!(
        "The unique key is on {} documents in 10 periods. The list has {} ObjectIds, of which {listed} lie in {PERIODS} periods.",
        orders[0].len(),
        scaled(IDS)
    );
    let mut table = Table::new("Large commands, ms", &note, &["Plain", "mongoroll", "Time ÷ plain's"]);
    let mut measure = |name: &str, datasets: [&Dataset; RUNS], work: Work| {
        let runs = datasets.map(|dataset| [lab.plain(dataset), lab.rolling(dataset)].map(|peer| millis(&peer, work)));
        let [plain, rolling] = [0, 1].map(|side| {
            let mut times = runs.map(|run| run[side]);
            times.sort_by(f64::total_cmp);
            times[RUNS / 2]
        });
        table.row(name, &[plain, rolling, rolling / plain]);
        summary.judge(name, "time ÷ plain's", rolling / plain, TARGET);
        assert_same_writes(&[&lab.rolling(datasets[0]), &lab.plain(datasets[0])]);
    };
    if selection.wants(REKEY) {
        for dataset in &orders {
            load(dataset).await;
        }
        let change = doc! { "$set": { "token": { "$concat": ["$token", "-2"] }, "hits": { "$add": ["$hits", 1] } } };
        let statement = doc! { "q": {}, "u": [change], "multi": true };
        measure(REKEY, orders.each_ref(), &|name| Command {
            sequence: Some(("updates", vec![raw(&statement)])),
            ..Command::update_many(name, doc! {}, count(), orders[0].len())
        });
    }
    if !lists.is_empty() {
        load(&lines).await;
    }
    for (name, work) in lists {
        measure(name, [&lines; RUNS], work);
    }
}

const IDS: u64 = 460_000;

/// A filter that lists ids from all periods, most of which no document has, and how many documents it matches.
fn long_list(lines: &Dataset) -> (Document, u64) {
    let id = |n: u64| {
        let mut bytes = lines.by_id(lines.any(n)).get_object_id("_id").expect("an ObjectId").bytes();
        // Every fifth is a document's own, for as long as there are any.
        bytes[4] = if n.is_multiple_of(5) && n < lines.len() { 0 } else { 1 + (n / lines.len()) as u8 };
        Bson::ObjectId(bytes.into())
    };
    let ids: Vec<_> = (0..scaled(IDS)).map(id).collect();
    (doc! { "_id": { "$in": ids } }, scaled(IDS).min(lines.len()).div_ceil(5))
}

fn millis(peer: &Peer, work: Work) -> f64 {
    let mut connection = peer.connect();
    let request = connection.encode(work(&peer.collection));
    let start = Instant::now();
    connection.send(&request);
    start.elapsed().as_secs_f64() * 1e3
}
