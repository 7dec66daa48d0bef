//! Measures the proxy beside its peers in one run and prints Markdown tables. Needs Linux, for
//! `/proc`, and `haproxy`.
//!
//! `cargo bench -- hop reads` runs only those groups. `BENCH_SCALE` (default 1) multiplies the
//! amount of data and the length of each round.

#[path = "../../tests/support/mod.rs"]
mod support;

mod command;
mod connection;
mod dataset;
mod groups;
mod hops;
mod lab;
mod measure;
mod procfs;
mod report;

use std::process::ExitCode;
use std::sync::LazyLock;

const DEFAULT_GROUPS: [&str; 4] = ["hop", "ingest", "writes", "reads"];
const SLOW_GROUPS: [&str; 1] = ["memory"];

static SCALE: LazyLock<f64> = LazyLock::new(|| match std::env::var("BENCH_SCALE") {
    Ok(text) => {
        (text.parse().ok()).filter(|scale| *scale > 0.0).expect("BENCH_SCALE must be a positive number, such as 0.1")
    }
    Err(_) => 1.0,
});

fn scaled(count: u64) -> u64 {
    (count as f64 * *SCALE).ceil() as u64
}

#[tokio::main]
async fn main() -> ExitCode {
    // Cargo passes flags meant for its own harness, such as `--bench`.
    let mut chosen: Vec<_> = (std::env::args().skip(1)).filter(|argument| !argument.starts_with('-')).collect();
    if chosen.is_empty() {
        chosen = DEFAULT_GROUPS.map(String::from).into();
    }
    let known = [DEFAULT_GROUPS.as_slice(), &SLOW_GROUPS].concat();
    if let Some(name) = chosen.iter().find(|name| !known.contains(&name.as_str())) {
        eprintln!("no group is called {name}; choose from {}", known.join(", "));
        return ExitCode::FAILURE;
    }

    report::print_setting();
    for name in chosen {
        match name.as_str() {
            "hop" => groups::hop::run().await,
            "ingest" => groups::ingest::run().await,
            "writes" => groups::writes::run().await,
            "reads" => groups::reads::run().await,
            "memory" => groups::memory::run().await,
            _ => unreachable!("the names were checked"),
        }
    }
    ExitCode::SUCCESS
}
