//! The other commands, through the Rust driver with TLS and authentication, on small and large
//! documents. `growth` runs the same at one and at ten times the data.

mod operation;
mod site;

use std::time::{Duration, Instant};

use operation::Operation;
use site::Site;

use crate::dataset::{Dataset, LARGE, PERIODS, Shape};
use crate::procfs::CpuClock;
use crate::report::Table;
use crate::rounds::{Figures, Plan, Turn};
use crate::selection::Selection;
use crate::settings::ROUNDS;
use crate::summary::{Summary, Target};

/// Above this, the proxy's time grows faster than the job does, by more than noise explains.
const PROPORTIONATE: Target = Target::AtMost(1.5);
/// A change stream that loses an event would wait for ever.
const PATIENCE: Duration = Duration::from_secs(300);

const SMALL_PER_PERIOD: u64 = 1_000;
const LARGE_PER_PERIOD: u64 = 50;

pub async fn run(selection: &Selection, summary: &Summary) {
    let columns = ["Plain", "mongoroll", "Speed", "Proxy's CPU"];
    let mut table = Table::new("Through the Rust driver, µs", &note(), &columns);
    measure(selection, [1], |work, operation, [[proxy, plain]]| {
        let speed = plain.micros() / proxy.micros();
        table.row(work, &[plain.micros(), proxy.micros(), speed, proxy.cpu_micros]);
        if operation == Operation::Group {
            summary.judge(work, "speed ÷ plain", speed, Target::AtLeast(0.9));
        }
    })
    .await;
}

pub async fn run_growth(selection: &Selection, summary: &Summary) {
    let columns = ["Plain", "mongoroll", "Plain at 10×", "mongoroll at 10×", "Plain's growth", "mongoroll's growth"];
    let mut table = Table::new("At ten times the data, µs", &note(), &columns);
    measure(selection, [1, 10], |work, _, sizes| {
        let [[proxy, plain], [big_proxy, big_plain]] = sizes.map(|peers| peers.map(|peer| peer.micros()));
        let (growth, plain_growth) = (big_proxy / proxy, big_plain / plain);
        table.row(work, &[plain, proxy, big_plain, big_proxy, plain_growth, growth]);
        summary.judge(work, "growth at ten times the data ÷ plain's", growth / plain_growth, PROPORTIONATE);
    })
    .await;
}

fn datasets(times: u64) -> [Dataset; 2] {
    [
        Dataset::new(&format!("small_{times}x"), Shape::Event, SMALL_PER_PERIOD * times),
        Dataset::new(&format!("large_{times}x"), Shape::Event, LARGE_PER_PERIOD * times).with_text(LARGE),
    ]
}

fn note() -> String {
    let [small, large] = datasets(1).map(|dataset| dataset.per_period);
    format!(
        "One operation at a time, with TLS and a user who has `readWrite`. {PERIODS} periods of {small} events of \
         about 200 bytes, or of {large} of 16 kB. The plain collection is behind HAProxy, which passes TLS through."
    )
}

/// Gives `report` the figures of the proxy and of the plain collection at each multiple of the data.
async fn measure<const N: usize>(
    selection: &Selection,
    multiples: [u64; N],
    mut report: impl FnMut(&str, Operation, [[Figures; 2]; N]),
) {
    let datasets = multiples.map(datasets);
    for (size, label) in ["200 B", "16 kB"].into_iter().enumerate() {
        let rows = Operation::ALL.into_iter().filter(|(_, operation)| size == 0 || operation.handles_documents());
        let rows = rows.map(|(work, operation)| (format!("{work}, {label}"), operation));
        let rows: Vec<_> = rows.filter(|row| selection.wants(&row.0)).collect();
        if rows.is_empty() {
            continue;
        }
        let datasets = datasets.each_ref().map(|sizes| &sizes[size]);
        let site = Site::start(&datasets).await;
        for (work, operation) in rows {
            let figures = compare(&site, &work, operation, &datasets).await;
            report(&work, operation, std::array::from_fn(|at| [figures[2 * at], figures[2 * at + 1]]));
        }
    }
}

/// The peers are the proxy and the plain collection for each dataset. Panics unless each pair agrees.
async fn compare(site: &Site, work: &str, operation: Operation, datasets: &[&Dataset]) -> Vec<Figures> {
    let collections: Vec<_> = datasets.iter().flat_map(|dataset| site.collections(dataset)).collect();
    let mut answers = vec![Vec::new(); collections.len()];
    let supply = operation.supply(datasets[0]);
    let plan = Plan { peers: collections.len(), rounds: ROUNDS.div_ceil(2) | 1, in_step: true, supply };
    let play = async |peer: usize, operations| {
        let (clock, start) = (CpuClock::start(site.lab.proxy.process()), Instant::now());
        for _ in 0..operations {
            let running = operation.run(&collections[peer], datasets[peer / 2], answers[peer].len() as u64);
            let answer = tokio::time::timeout(PATIENCE, running).await.expect("an answer in time");
            answers[peer].push(answer.unwrap_or_else(|error| panic!("{work}: {error}")));
        }
        Turn { operations, elapsed: start.elapsed(), cpu: clock.elapsed() }
    };
    let figures = plan.run(play).await;
    for pair in answers.chunks(2) {
        assert!(pair[0] == pair[1] && !pair[0].contains(&0), "{work}: the answers differ or are empty: {pair:?}");
    }
    figures
}
