//! `proxy.toml`, read into validated settings and rules.

mod rules;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

pub use self::rules::Rules;
use crate::model::Span;

/// Those that the environment can set.
const KEYS: [&str; 14] = [
    "listen",
    "upstream",
    "metrics",
    "advertise",
    "present_as",
    "catalog",
    "lease",
    "max_clock_skew",
    "slow_request_ms",
    "threads",
    "max_connections",
    "max_buffered_mb",
    "tls_cert",
    "tls_key",
];

/// Not `Debug`: `upstream` may hold a password.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Config {
    pub listen: String,
    pub upstream: String,
    pub metrics: String,
    /// The `host:port` under which clients reach the listener.
    pub advertise: Option<String>,
    pub present_as: Option<PresentAs>,
    /// The database that holds the catalog.
    pub catalog: String,
    lease: Span,
    /// How far this host's clock may be from the upstream's before expiry stops destroying.
    max_clock_skew: Span,
    /// A request that takes longer is logged.
    slow_request_ms: u64,
    pub threads: usize,
    pub max_connections: usize,
    /// The most that large requests, replies and the batches in cursors may hold together.
    pub max_buffered_mb: usize,
    /// The listener's certificate chain, and its key if that is in another file.
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    #[serde(rename = "collection")]
    pub rules: Rules,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PresentAs {
    Router,
    ReplicaSet,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            listen: "127.0.0.1:27018".into(),
            upstream: String::new(),
            metrics: "127.0.0.1:9218".into(),
            advertise: None,
            present_as: None,
            catalog: "mongoroll".into(),
            lease: Span::Seconds(10),
            max_clock_skew: Span::Seconds(60),
            slow_request_ms: 1000,
            threads: 1,
            max_connections: 10_000,
            max_buffered_mb: 512,
            tls_cert: None,
            tls_key: None,
            rules: Rules::default(),
        }
    }
}

/// The name of a character that comes along with text copied from a page, and that TOML refuses.
fn pasted(character: char) -> Option<&'static str> {
    match character {
        '`' => Some("a backtick, as of a code fence"),
        '‘' | '’' | '“' | '”' => Some("a curly quote"),
        '\u{200b}' => Some("a zero-width space"),
        _ => (character.is_whitespace() && !character.is_ascii()).then_some("a non-breaking or other special space"),
    }
}

impl Config {
    /// Reads the file, then lets `MONGOROLL_*` variables override its top-level keys.
    pub fn load(path: &Path) -> Result<Self> {
        let read = || Self::parse(&std::fs::read_to_string(path)?, |name| std::env::var(name).ok());
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn parse(text: &str, environment: impl Fn(&str) -> Option<String>) -> Result<Self> {
        // The parser's own message quotes the line, which may hold the password.
        let mut config: Config = toml::from_str(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            let line = before.matches('\n').count();
            let pasted = text.lines().nth(line).and_then(|line| line.chars().find_map(pasted));
            let hint = pasted.map(|what| format!("; the line has {what}")).unwrap_or_default();
            anyhow!("line {}: {}{hint}", line + 1, error.message())
        })?;
        for key in KEYS {
            let name = format!("MONGOROLL_{}", key.to_uppercase());
            if let Some(value) = environment(&name) {
                config.set(key, value).context(name)?;
            }
        }
        ensure!(
            !config.upstream.is_empty(),
            "no upstream: set `upstream` or MONGOROLL_UPSTREAM to the database's connection string"
        );
        ensure!((1000..=300_000).contains(&config.lease.longest()), "`lease` must be from 1s to 5min");
        ensure!(config.max_clock_skew.longest() > 0, "`max_clock_skew` must be at least 1s");
        ensure!((1..=256).contains(&config.threads), "`threads` must be from 1 to 256");
        ensure!(
            !config.catalog.is_empty() && !config.catalog.contains(['.', '$', '/', '\\', ' ', '"']),
            "`catalog` must be the name of a database"
        );
        ensure!(
            (128..1 << 30).contains(&config.max_buffered_mb),
            "`max_buffered_mb` must be at least 128, to hold the largest message"
        );
        ensure!(config.max_connections > 0, "`max_connections` must be at least 1");
        ensure!(config.tls_cert.is_some() || config.tls_key.is_none(), "`tls_key` needs `tls_cert`");
        let port = |address: &String| address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        for (key, address) in [
            ("listen", Some(&config.listen)),
            ("metrics", Some(&config.metrics)),
            ("advertise", config.advertise.as_ref()),
        ] {
            ensure!(address.is_none_or(port), "`{key}` must be host:port");
        }
        Ok(config)
    }

    fn set(&mut self, key: &str, value: String) -> Result<()> {
        match key {
            "listen" => self.listen = value,
            "upstream" => self.upstream = value,
            "metrics" => self.metrics = value,
            "advertise" => self.advertise = Some(value),
            "present_as" => self.present_as = Some(toml::Value::String(value).try_into()?),
            "catalog" => self.catalog = value,
            "lease" => self.lease = value.parse().map_err(anyhow::Error::msg)?,
            "max_clock_skew" => self.max_clock_skew = value.parse().map_err(anyhow::Error::msg)?,
            "slow_request_ms" => self.slow_request_ms = value.parse()?,
            "max_buffered_mb" => self.max_buffered_mb = value.parse()?,
            "max_connections" => self.max_connections = value.parse()?,
            "tls_cert" => self.tls_cert = Some(value.into()),
            "tls_key" => self.tls_key = Some(value.into()),
            _ => self.threads = value.parse()?,
        }
        Ok(())
    }

    /// Whether the two agree in all that a running proxy cannot change.
    pub fn runs_like(&self, other: &Config) -> bool {
        let fixed = |config: &Config| {
            let names = [&config.listen, &config.upstream, &config.metrics, &config.catalog].map(String::clone);
            (
                names,
                config.advertise.clone(),
                config.present_as,
                (config.lease, config.max_clock_skew, config.slow_request_ms),
                config.threads,
                (config.max_connections, config.max_buffered_mb),
                config.tls_cert.is_some(),
            )
        };
        fixed(self) == fixed(other)
    }

    pub fn lease(&self) -> Duration {
        Duration::from_millis(self.lease.longest().unsigned_abs())
    }

    pub fn max_clock_skew(&self) -> Duration {
        Duration::from_millis(self.max_clock_skew.longest().unsigned_abs())
    }

    pub fn slow_request(&self) -> Duration {
        Duration::from_millis(self.slow_request_ms)
    }

    /// The address that the proxy gives clients as its own.
    pub fn own_address(&self, listener: SocketAddr) -> String {
        self.advertise.as_ref().map_or_else(|| listener.to_string(), |address| address.to_lowercase())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Namespace;

    const FILE: &str = r#"upstream = "mongodb://127.0.0.1"

[[collection]]
namespace = "app.e*"
time_field = "ts"
retention = "30d"
"#;

    fn error(text: &str) -> String {
        format!("{:#}", Config::parse(text, |_| None).err().expect("an error"))
    }

    #[test]
    fn character_pasted_from_a_page_is_named() {
        assert!(error(&format!("```toml\n{FILE}```")).contains("code fence"));
        assert!(error(&FILE.replace("retention =", "retention\u{a0}=")).contains("non-breaking"));
        assert!(error(&FILE.replace("\"30d\"", "“30d”")).contains("curly quote"));
    }

    #[test]
    fn file_saved_on_windows_reads_like_a_clean_one() {
        let rule =
            |text: &str| Config::parse(text, |_| None).unwrap().rules.find(&Namespace::new("app", "events")).cloned();
        assert_eq!(rule(&format!("\u{feff}{}", FILE.replace('\n', "\r\n").replace("30d", "30 Days"))), rule(FILE));
        assert_eq!(rule(FILE).unwrap().period.to_string(), "3d");
    }

    #[test]
    fn errors_name_the_line_and_the_cause() {
        assert!(error(&format!("{FILE}retension = 1\n")).starts_with("line 7: unknown field `retension`"));
        assert!(error(&FILE.replace("30d", "30m")).starts_with("line 6: \"30m\" is ambiguous"));
        assert!(error(&format!("{FILE}period = \"1s\"\n")).contains("max_periods"));
    }

    #[test]
    fn keys_that_cannot_go_together_are_refused_by_name() {
        for (keys, cause) in [
            ("placement = 'time'\nstamp = true", "`stamp` cannot go with `placement"),
            ("placement = 'time'\nlineage = true", "`lineage` cannot go with `placement"),
            ("placement = 'time'\nlookup_keys = ['k']", "`lookup_keys` cannot go with `placement"),
            ("split_by = { field = 'p', values = ['a'] }", "`split_by` needs `placement"),
            ("placement = 'time'\nsplit_by = { field = 'p', values = ['a', 'a'] }", "different `values`"),
            ("name = '{collection}_%Y_%m'", "`name` needs %d"),
            ("name = 'x_%Y%m%d'", "needs {collection}"),
            ("name = '{collection}_%Y%m%d%Q'", "`name` can hold only"),
            ("name = '{collection}_{value}_%Y%m%d'", "{value} exactly if"),
            ("ttl_field = 'ts'", "`ttl_field` names \"ts\""),
            ("stamp = true\ntime_format = 'object_id'", "`stamp` needs"),
        ] {
            let message = error(&format!("{FILE}{keys}"));
            assert!(message.contains(cause), "{keys} gave {message}");
        }
        assert!(error(&FILE.replace("retention = \"30d\"", "time_format = 'epoch_ms'")).contains("only on dates"));
    }

    #[test]
    fn error_does_not_quote_the_password() {
        assert!(!error("upstream = \"mongodb://u:hunter2@h").contains("hunter2"));
    }

    #[test]
    fn environment_overrides_the_file() {
        let environment = |name: &str| (name == "MONGOROLL_UPSTREAM").then(|| "mongodb://localhost:1".to_owned());
        assert_eq!(Config::parse(FILE, environment).unwrap().upstream, "mongodb://localhost:1");
    }
}
