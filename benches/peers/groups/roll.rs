//! Latency in the second of a roll, beside that of a second between two rolls.
//!
//! Inserts fall due at a fixed rate and are timed from then. A client that simply waited for each
//! reply would meet a stall once, and leave it out of the 99th percentile.

use std::ops::Range;
use std::time::{Duration, Instant};

use bson::{DateTime, doc};

use crate::clock::{next_boundary, sleep_until};
use crate::command::Command;
use crate::dataset::{Dataset, PERIODS, Shape};
use crate::lab::Lab;
use crate::measure::{Peer, in_parallel};
use crate::report::Table;
use crate::rounds::{median, p99_millis};
use crate::selection::Selection;
use crate::settings::scaled;
use crate::summary::{Summary, Target};

const CONNECTIONS: u32 = 8;
const PER_SECOND: u64 = 1_000;
const PERIOD: Duration = Duration::from_secs(3);
const SECOND: Duration = Duration::from_secs(1);
/// The second of a roll starts this much before the period does.
const LEAD: Duration = Duration::from_millis(100);

struct Insert {
    due: Instant,
    latency: Duration,
}

pub async fn run(selection: &Selection, summary: &Summary) {
    let (per_second, rolls) = (scaled(PER_SECOND).max(50) as u32, scaled(5).max(2) as u32);
    let mut table = Table::new(
        "Latency around a roll, ms",
        &format!(
            "{per_second} inserts a second on {CONNECTIONS} connections, each timed from when it was due, with \
             {PERIODS} periods of {PERIOD:?}. The oldest is dropped as the next opens. Medians of {rolls} rolls."
        ),
        &["Steady p99", "p99 in the second of a roll", "Ratio", "Slowest of all"],
    );
    let rows = [("Roll with ObjectIds", Shape::Event), ("Roll with random ids", Shape::Message)];
    for (work, shape) in rows.into_iter().filter(|row| selection.wants(row.0)) {
        let events = Dataset::new("events", shape, PER_SECOND * PERIOD.as_secs()).over(PERIODS, PERIOD);
        let lab = Lab::start(&[&events]).await;
        let peer = lab.rolling(&events);
        events.load(&peer);
        // The roll that catches up with the clock is not one of those measured.
        peer.connect().run(Command::insert(&peer.collection, events.new_documents(1)));
        let first = next_boundary(PERIOD);
        let first = if first < Instant::now() + SECOND / 2 { first + PERIOD } else { first };

        let (began, rolls_before) = (DateTime::now().saturating_add_millis(1), lab.proxy.metric("rolls_total").await);
        let span = Instant::now() + LEAD..first + PERIOD * rolls - 2 * LEAD;
        let inserts = insert_on_schedule(&peer, &events, span, SECOND / per_second);
        let rolled = lab.proxy.metric("rolls_total").await - rolls_before;
        assert!(rolled >= rolls.into(), "only {rolled} of {rolls} rolls took place");
        let found = peer.connect().count(&peer.collection, doc! { "ts": { "$gte": began } });
        assert_eq!(found as usize, inserts.len(), "documents kept");

        let [rolling, steady] = [first - LEAD, first - LEAD + PERIOD / 2].map(|start| {
            median((0..rolls).map(|roll| {
                let second = start + PERIOD * roll..start + PERIOD * roll + SECOND;
                p99_millis(inserts.iter().filter(|insert| second.contains(&insert.due)).map(|insert| insert.latency))
            }))
        });
        let slowest = inserts.iter().map(|insert| insert.latency).max().expect("an insert");
        table.row(work, &[steady, rolling, rolling / steady, slowest.as_secs_f64() * 1e3]);
        summary.judge(work, "p99 in its second ÷ the steady p99", rolling / steady, Target::AtMost(2.0));
    }
}

fn insert_on_schedule(peer: &Peer, events: &Dataset, span: Range<Instant>, interval: Duration) -> Vec<Insert> {
    let inserts = in_parallel(0..CONNECTIONS, |place| {
        let mut connection = peer.connect();
        let schedule = (0..).map(|n| span.start + interval * (n * CONNECTIONS + place));
        let insert = |due| {
            sleep_until(due);
            let request = connection.encode(Command::insert(&peer.collection, events.new_documents(1)));
            connection.send(&request);
            Insert { due, latency: due.elapsed() }
        };
        schedule.take_while(|due| *due < span.end).map(insert).collect::<Vec<_>>()
    });
    inserts.into_iter().flatten().collect()
}
