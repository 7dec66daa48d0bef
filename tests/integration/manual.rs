//! The manual, the dashboard and the alerts, held against the program.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use mongodb::options::ConnectionString;

use crate::packaging::mongoroll;

/// The files at or under each of `paths`, with their text.
fn read(paths: &[&str]) -> Vec<(PathBuf, String)> {
    let mut pending: Vec<_> = paths.iter().map(|path| Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).collect();
    let mut files = Vec::new();
    while let Some(path) = pending.pop() {
        match fs::read_dir(&path) {
            Ok(entries) => pending.extend(entries.map(|entry| entry.expect("an entry").path())),
            Err(_) => files.extend(String::from_utf8(fs::read(&path).expect("a file")).map(|text| (path, text))),
        }
    }
    files
}

/// Loads a config without connecting anywhere: the upstream is the first thing used, and it is made unusable.
fn load(config: &str) -> Result<(), String> {
    let dir = tempfile::tempdir().expect("a directory");
    fs::write(dir.path().join("proxy.toml"), config).expect("write the config");
    let output = mongoroll(dir.path(), &["check"]).env("MONGOROLL_UPSTREAM", "nowhere").output().expect("run");
    let message = String::from_utf8_lossy(&output.stderr);
    if !message.contains("is not a MongoDB connection string") {
        return Err(message.into());
    }
    let keys: toml::Table = config.parse().expect("TOML");
    let upstream = keys.get("upstream").and_then(toml::Value::as_str);
    upstream.map(ConnectionString::parse).transpose().map(drop).map_err(|error| error.to_string())
}

#[test]
fn every_config_example_loads() {
    let mut examples = read(&["proxy.toml", "deploy/compose/proxy.toml"]);
    for (path, text) in read(&["README.md", "docs"]) {
        let blocks = text.split("```toml\n").skip(1).filter_map(|rest| rest.split_once("```"));
        examples.extend(blocks.map(|(block, _)| (path.clone(), block.to_owned())));
    }

    assert!(examples.iter().any(|(path, _)| path.ends_with("README.md")));
    assert!(load("retension = '30d'").is_err() && load("upstream = 'localhost'").is_err());
    for (path, example) in examples {
        load(&example).unwrap_or_else(|error| panic!("in {}:\n{example}\n{error}", path.display()));
    }
}

fn names(text: &str) -> impl Iterator<Item = String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| word.starts_with("mongoroll_")).map(|name| name.trim_end_matches("_bucket").to_owned())
}

fn metrics_in(paths: &[&str]) -> BTreeSet<String> {
    read(paths).iter().flat_map(|(_, text)| names(text)).collect()
}

/// The first argument of each `metrics` macro in the source.
fn recorded() -> BTreeSet<String> {
    let source: String = read(&["src"]).into_iter().map(|(_, text)| text).collect();
    let calls = ["counter!(", "gauge!(", "histogram!("].into_iter().flat_map(|call| source.split(call).skip(1));
    calls.flat_map(|rest| names(rest.split([',', ')']).next().unwrap_or_default())).collect()
}

#[test]
fn every_alert_has_its_cause_and_mend_in_the_manual() {
    let [(_, alerts), (_, manual)] =
        ["deploy/monitoring/alerts.yml", "docs/monitoring.md"].map(|path| read(&[path]).remove(0));
    let defined: BTreeSet<_> = alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    let rows = manual.lines().filter_map(|line| Some(line.strip_prefix("| `")?.split_once('`')?.0));

    assert!(defined.contains("MongorollDown"));
    assert_eq!(rows.filter(|name| name.starts_with("Mongoroll")).collect::<BTreeSet<_>>(), defined);
}

#[test]
fn every_metric_is_described_and_documented_and_no_other_is_used() {
    let (described, recorded) = (metrics_in(&["src/admin/metrics"]), recorded());

    assert!(recorded.contains("mongoroll_rolls_total"));
    assert_eq!(&recorded - &described, [].into(), "describe these in src/admin/metrics/names.rs");
    assert_eq!(&metrics_in(&["deploy/monitoring", "docs/monitoring.md"]) - &described, [].into(), "these do not exist");
    assert_eq!(&described - &metrics_in(&["docs/monitoring.md"]), [].into(), "add these to docs/monitoring.md");
}
