//! Measures the proxy beside its peers in one run, prints Markdown tables, and ends with each
//! figure that has a target. Needs Linux, for `/proc`, and `haproxy`.
//!
//! `cargo bench -- hop reads` runs only those groups. Any other word picks the rows whose names
//! have it, as in `cargo bench -- hop insert 16`, and only their data is loaded. `--list` names the
//! rows and runs none. [`settings`] has the environment variables.

#[path = "../../tests/support/mod.rs"]
mod support;

mod chart;
mod clock;
mod command;
mod connection;
mod cores;
mod dataset;
mod groups;
mod hops;
mod lab;
mod measure;
mod mongod;
mod procfs;
mod proxy;
mod read;
mod report;
mod rounds;
mod selection;
mod settings;
mod stock;
mod summary;
mod workloads;

use std::panic::AssertUnwindSafe;
use std::process::ExitCode;
use std::time::Instant;

use futures_util::FutureExt;
use groups::Group;
use selection::Selection;
use stock::Stock;
use summary::Summary;

#[tokio::main]
async fn main() -> ExitCode {
    // Cargo passes flags meant for its own harness, such as `--bench`.
    let (flags, mut words): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).map(|word| word.to_lowercase()).partition(|word| word.starts_with('-'));
    let groups = Group::take_named(&mut words);
    let selection = Selection::new(words, flags.iter().any(|flag| flag == "--list"));
    let (mut stock, summary) = (Stock::new(), Summary::default());
    let mut failed = Vec::new();
    report::print_setting();
    for group in groups {
        if !group.uses_stock() {
            stock.close();
        }
        let (start, picked_before) = (Instant::now(), selection.picked());
        if selection.is_listing {
            println!("\n{group}");
        }
        // A wrong answer ends its group, but is no reason to lose the rest of a long run.
        if AssertUnwindSafe(group.run(&selection, &stock, &summary)).catch_unwind().await.is_err() {
            failed.push(group.to_string());
            stock.close();
        }
        if selection.picked() > picked_before && !selection.is_listing {
            eprintln!("\n`{group}` took {:.0?}", start.elapsed());
        }
    }
    if selection.picked() == 0 {
        eprintln!("no row has all of those words; `cargo bench -- --list {}` names them", Group::names());
        return ExitCode::FAILURE;
    }
    summary.print();
    if let Some(path) = settings::chart().filter(|_| !selection.is_listing) {
        std::fs::write(path, chart::svg(&summary.headlines())).expect("write the chart");
    }
    if !failed.is_empty() {
        println!("\n**These groups failed, and their rows are missing or unchecked: {}.**", failed.join(", "));
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
