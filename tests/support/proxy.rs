//! The `mongoroll` binary: its config file, `serve`, and the other subcommands.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output};

use mongodb::Client;
use tempfile::TempDir;

use super::{Metrics, Process, eventually, http_get, output_of};

/// A `proxy.toml`, and the binary and environment to run it with.
#[derive(Clone, Debug)]
pub struct Config {
    keys: toml::Table,
    rules: Vec<String>,
    env: Vec<(String, String)>,
    program: PathBuf,
}

fn typed(value: &str) -> toml::Value {
    value.parse().unwrap_or_else(|_| value.into())
}

impl Config {
    /// No rules, and any free ports.
    pub fn new(upstream: &str, catalog: &str) -> Self {
        let program = env!("CARGO_BIN_EXE_mongoroll").into();
        Self { keys: toml::Table::new(), rules: Vec::new(), env: Vec::new(), program }
            .set("listen", "127.0.0.1:0")
            .set("metrics", "127.0.0.1:0")
            .set("upstream", upstream)
            .set("catalog", catalog)
    }

    /// Sets a top-level key.
    pub fn set(mut self, key: &str, value: &str) -> Self {
        self.keys.insert(key.into(), typed(value));
        self
    }

    /// Adds a `[[collection]]` table with these keys. A value that is a TOML table, array, number or
    /// boolean is taken as that, and any other as a string.
    pub fn rule(mut self, namespace: &str, keys: &[(&str, &str)]) -> Self {
        let keys: BTreeMap<_, _> = keys.iter().copied().chain([("namespace", namespace)]).collect();
        let lines: Vec<_> = keys.into_iter().map(|(key, value)| format!("{key} = {}\n", typed(value))).collect();
        self.rules.push(format!("\n[[collection]]\n{}", lines.concat()));
        self
    }

    /// Adds `[[collection]]` tables as they are written in a file.
    pub fn rules_in_toml(mut self, tables: &str) -> Self {
        self.rules.push(format!("\n{tables}"));
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Runs the last release's binary in place of this version's.
    pub fn for_last_release(self) -> Self {
        let program = std::env::var_os("LAST_RELEASE").expect("LAST_RELEASE names a binary; run `tests/full release`");
        Self { program: program.into(), ..self }
    }

    /// Runs a subcommand to its end.
    pub async fn run(&self, args: &[&str]) -> Output {
        let (command, _dir) = self.command(args);
        output_of(command).await
    }

    /// Runs a subcommand that must succeed, and returns what it printed.
    pub async fn run_ok(&self, args: &[&str]) -> String {
        let output = self.run(args).await;
        let stdout = String::from_utf8_lossy(&output.stdout);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "mongoroll {args:?} failed:\n{stdout}{stderr}");
        stdout.into_owned()
    }

    /// The command that runs a subcommand, and the directory of its config file.
    pub fn command(&self, args: &[&str]) -> (Command, TempDir) {
        let dir = tempfile::tempdir().expect("a directory for the config");
        let path = dir.path().join("proxy.toml");
        fs::write(&path, self.keys.to_string() + &self.rules.concat()).expect("write the config");
        let mut command = Command::new(&self.program);
        // The developer's own MONGOROLL_UPSTREAM would override the file.
        for (name, _) in std::env::vars_os() {
            if name.to_string_lossy().starts_with("MONGOROLL_") {
                command.env_remove(name);
            }
        }
        command.args(args).arg("--config").arg(path).envs(self.env.clone());
        (command, dir)
    }
}

/// A running `mongoroll serve`. Dropping it is `kill -9`.
pub struct Proxy {
    process: Process,
    uri: String,
    metrics_address: String,
}

impl Proxy {
    /// Returns once the proxy listens and has read the catalog.
    pub async fn start(config: &Config) -> Self {
        let (mut command, dir) = config.command(&["serve"]);
        let process = Process::spawn(&mut command, dir);
        eventually("the proxy announces itself", async || {
            assert!(!process.has_exited(), "the proxy exited:\n{}", process.last_words());
            process.stdout().contains("/metrics\n")
        })
        .await;
        let stdout = process.stdout();
        let announced = |prefix: &str| {
            let rest = stdout.lines().find_map(|line| line.strip_prefix(prefix));
            rest.unwrap_or_else(|| panic!("no {prefix:?} in:\n{stdout}"))
        };
        let uri = announced("Connect with ").into();
        let metrics_address = announced("Metrics at http://").replace("/metrics", "");
        Self { process, uri, metrics_address }
    }

    /// The connection string that the proxy printed.
    pub fn uri(&self) -> &str {
        &self.uri
    }

    /// `host:port` of the listener.
    pub fn address(&self) -> &str {
        let authority = self.uri.split('/').nth(2).expect("a host in the connection string");
        authority.rsplit_once('@').map_or(authority, |(_, address)| address)
    }

    pub fn process(&self) -> &Process {
        &self.process
    }

    /// A client that does not log in.
    pub async fn client(&self) -> Client {
        Client::with_uri_str(&self.uri).await.expect("a valid connection string")
    }

    /// Status and body of a page on the metrics listener.
    pub async fn page(&self, path: &str) -> (u16, String) {
        http_get(&self.metrics_address, path).await
    }

    pub async fn metrics(&self) -> Metrics {
        Metrics::new(self.page("/metrics").await.1)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- proxy at {} ---\n{}", self.address(), self.process.last_words());
        }
    }
}
