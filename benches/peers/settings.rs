//! The environment variables.

use std::env;
use std::path::{self, PathBuf};
use std::str::FromStr;
use std::sync::LazyLock;

/// `BENCH_SCALE` multiplies the amount of data and the length of each round.
pub static SCALE: LazyLock<f64> = LazyLock::new(|| positive("BENCH_SCALE", 1.0));
/// `BENCH_ROUNDS` is how many turns each peer gets at a quick operation.
pub static ROUNDS: LazyLock<u64> = LazyLock::new(|| positive("BENCH_ROUNDS", 15));

pub fn scaled(count: u64) -> u64 {
    (count as f64 * *SCALE).ceil() as u64
}

/// `BENCH_PROXY` names a `mongoroll` binary to measure in place of the one that Cargo built.
pub fn proxy_binary() -> Option<PathBuf> {
    env::var_os("BENCH_PROXY").map(|name| path::absolute(name).expect("BENCH_PROXY must be a path"))
}

/// `BENCH_CHART` names a file for an SVG chart of the headline ratios.
pub fn chart() -> Option<PathBuf> {
    env::var_os("BENCH_CHART").map(PathBuf::from)
}

fn positive<T: FromStr + PartialOrd + Default>(name: &str, default: T) -> T {
    let Ok(text) = env::var(name) else { return default };
    let number = text.parse().ok().filter(|number| *number > T::default());
    number.unwrap_or_else(|| panic!("{name} must be a positive number, not {text:?}"))
}
