//! The logger winston-mongodb as the client, in a Node process.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use bson::DateTime;

use super::sample::Sample;
use super::site::RETENTION;
use crate::command::DATABASE;

const DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/outside/node-libraries");

pub fn is_installed() -> bool {
    let is_installed = Path::new(DIRECTORY).join("node_modules/winston-mongodb").exists();
    if !is_installed {
        eprintln!("winston-mongodb is left out. To measure it, run `npm install --no-package-lock` in {DIRECTORY}.");
    }
    is_installed
}

pub fn run(address: &str, collection: &str, loggers: usize, until: DateTime) -> Vec<Sample> {
    let numbers =
        [RETENTION.as_secs() as i64, loggers as i64, until.timestamp_millis()].map(|number| number.to_string());
    let mut node = Command::new("node");
    node.arg(Path::new(DIRECTORY).join("winston-load.js"));
    node.args([&format!("mongodb://{address}/{DATABASE}?directConnection=true"), collection]).args(numbers);
    let output = node.output().expect("run node");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let entries: Vec<(i64, f64)> = serde_json::from_slice(&output.stdout).expect("a list of entries");
    let sample = |(sent, millis): (i64, f64)| Sample {
        sent: DateTime::from_millis(sent),
        took: Duration::from_secs_f64(millis / 1e3),
        documents: 1,
    };
    entries.into_iter().map(sample).collect()
}
