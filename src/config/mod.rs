//! `proxy.toml`, read into validated settings and rules.

mod errors;
mod rules;
mod spelling;

use std::{
    fmt::Display,
    io::ErrorKind,
    net::SocketAddr,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;

use self::errors::Levels;
pub use self::{rules::Rules, spelling::closest};
use crate::model::Span;

/// Sets a top-level key from the text of its environment variable.
type Setter = fn(&mut Config, &str) -> Result<()>;

const OVERRIDES: &[(&str, Setter)] = &[
    ("MONGOROLL_LISTEN", |config, text| set(&mut config.listen, text)),
    ("MONGOROLL_UPSTREAM", |config, text| set(&mut config.upstream, text)),
    ("MONGOROLL_METRICS", |config, text| set(&mut config.metrics, text)),
    ("MONGOROLL_ADVERTISE", |config, text| set(config.advertise.get_or_insert_default(), text)),
    ("MONGOROLL_MEMBER_PORTS", |config, text| {
        config.member_ports = text.split(',').map(|port| port.trim().parse()).collect::<Result<_, _>>()?;
        Ok(())
    }),
    ("MONGOROLL_PRESENT_AS", |config, text| {
        Ok(toml::Value::from(text).try_into().map(|how| config.present_as = how)?)
    }),
    ("MONGOROLL_CATALOG", |config, text| set(&mut config.catalog, text)),
    ("MONGOROLL_LEASE", |config, text| set(&mut config.lease, text)),
    ("MONGOROLL_MAX_CLOCK_SKEW", |config, text| set(&mut config.max_clock_skew, text)),
    ("MONGOROLL_SLOW_REQUEST_MS", |config, text| set(&mut config.slow_request_ms, text)),
    ("MONGOROLL_THREADS", |config, text| set(&mut config.threads, text)),
    ("MONGOROLL_MAX_CONNECTIONS", |config, text| set(&mut config.max_connections, text)),
    ("MONGOROLL_MAX_BUFFERED_MB", |config, text| set(&mut config.max_buffered_mb, text)),
    ("MONGOROLL_CACHE_MB", |config, text| set(&mut config.cache_mb, text)),
    ("MONGOROLL_TLS_CERT", |config, text| set(config.tls_cert.get_or_insert_default(), text)),
    ("MONGOROLL_TLS_KEY", |config, text| set(config.tls_key.get_or_insert_default(), text)),
];

fn set<T: FromStr<Err: Display>>(key: &mut T, text: &str) -> Result<()> {
    *key = text.parse().map_err(|error| anyhow!("{error}"))?;
    Ok(())
}

/// It does not implement `Debug`, since `upstream` may hold a password.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Config {
    pub listen: String,
    pub upstream: String,
    pub metrics: String,
    /// The `host:port` under which clients reach the listener.
    pub advertise: Option<String>,
    /// A port for each member of the replica set, by which clients reach it while it is a secondary.
    pub member_ports: Vec<u16>,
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
    /// The memory for cached results of closed periods. Zero turns the cache off.
    pub cache_mb: usize,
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
            member_ports: Vec::new(),
            present_as: None,
            catalog: "mongoroll".into(),
            lease: Span::Seconds(10),
            max_clock_skew: Span::Seconds(60),
            slow_request_ms: 1000,
            threads: 1,
            max_connections: 10_000,
            max_buffered_mb: 512,
            cache_mb: 64,
            tls_cert: None,
            tls_key: None,
            rules: Rules::default(),
        }
    }
}

/// Whether the parser takes `key` after `text`.
fn has_key(text: &str, key: &str) -> bool {
    let error = toml::from_str::<Config>(&format!("{text}{} = []", toml::Value::from(key))).err();
    error.is_none_or(|error| !error.message().starts_with("unknown field"))
}

fn read(path: &Path) -> Result<String> {
    std::fs::read_to_string(path).map_err(|error| match error.kind() {
        ErrorKind::NotFound => {
            anyhow!("there is no such file; name one with --config, or have `mongoroll advise` write one")
        }
        ErrorKind::InvalidData => anyhow!("it is not UTF-8 text; save it as UTF-8"),
        _ => error.into(),
    })
}

impl Config {
    /// Reads the file, then lets `MONGOROLL_*` variables override its top-level keys.
    pub fn load(path: &Path) -> Result<Self> {
        let config = read(path).and_then(|text| Self::parse(&text, |name| std::env::var(name).ok()));
        config.with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn parse(text: &str, environment: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let levels =
            Levels { is_top_level_key: |key| has_key("", key), is_rule_key: |key| has_key("[[collection]]\n", key) };
        let mut config: Config =
            toml::from_str(text).map_err(|error| anyhow!(errors::explain(text, &error, levels)))?;
        for (name, set) in OVERRIDES {
            environment(name)
                .map(|text| set(&mut config, &text).with_context(|| format!("cannot use {name}")))
                .transpose()?;
        }
        let has_upstream = !config.upstream.is_empty();
        ensure!(has_upstream, "no upstream: set `upstream` or MONGOROLL_UPSTREAM to the database's connection string");
        ensure!((1000..=300_000).contains(&config.lease.longest()), "`lease` must be from 1s to 5min");
        ensure!(config.max_clock_skew.longest() > 0, "`max_clock_skew` must be at least 1s");
        ensure!((1..=256).contains(&config.threads), "`threads` must be from 1 to 256");
        let is_database = !config.catalog.is_empty() && !config.catalog.contains(['.', '$', '/', '\\', ' ', '"']);
        ensure!(is_database, "`catalog` must be the name of a database");
        let holds_any_message = (128..1 << 30).contains(&config.max_buffered_mb);
        ensure!(holds_any_message, "`max_buffered_mb` must be at least 128, to hold the largest message");
        ensure!(config.cache_mb < 1 << 30, "`cache_mb` is in megabytes, and must be less than 2^30");
        ensure!(config.max_connections > 0, "`max_connections` must be at least 1");
        ensure!(config.tls_cert.is_some() || config.tls_key.is_none(), "`tls_key` needs `tls_cert`");
        let has_port = |address: &str| address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        ensure!(has_port(&config.listen), "`listen` must be host:port, as in \"127.0.0.1:27018\"");
        ensure!(has_port(&config.metrics), "`metrics` must be host:port, as in \"127.0.0.1:9218\"");
        ensure!(config.advertise.as_deref().is_none_or(has_port), "`advertise` must be host:port");
        ensure!(!config.member_ports.contains(&0), "each of `member_ports` must be from 1 to 65535");
        Ok(config)
    }

    /// Whether this differs from `running` only in what a reload can change: the rules, and the certificate's files.
    pub fn can_replace(&self, running: &Config) -> bool {
        let Config { rules, tls_cert, tls_key, .. } = running.clone();
        self.tls_cert.is_some() == tls_cert.is_some() && Config { rules, tls_cert, tls_key, ..self.clone() } == *running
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
        assert!(error(&format!("{FILE}retension = 1\n")).starts_with("line 7: unknown key `retension`"));
        assert!(error(&FILE.replace("30d", "30m")).starts_with("line 6: \"30m\" is ambiguous"));
        assert!(error(&format!("{FILE}period = \"1s\"\n")).contains("max_periods"));
    }

    #[test]
    fn common_slips_get_their_mend() {
        let (with, plus) = (|old, new| FILE.replace(old, new), |line| format!("{FILE}{line}"));
        for (text, expected) in [
            (
                with("\"30d\"", "2592000"),
                "line 6: `retention` must be a number with a unit, in quotes; for 2592000 seconds, write \"30d\"",
            ),
            (with("\"30d\"", "30d"), "line 6: the value of `retention` needs double quotes"),
            (with("[[collection]]", "[collection]"), "line 3: each rule starts with [[collection]]"),
            (
                with("[[collection]]", "[[collections]]"),
                "line 3: unknown key `collections`; did you mean `collection`?",
            ),
            (with("[[collection]]", ""), "line 4: `namespace` is a key of a rule"),
            (with("namespace = \"app.e*\"", ""), "line 3: [[collection]] needs the key `namespace`"),
            (with("time_field", "timeField"), "line 5: unknown key `timeField`; did you mean `time_field`?"),
            (
                with("retention", "expireAfterSeconds"),
                "line 6: unknown key `expireAfterSeconds`; did you mean `retention`?",
            ),
            (with("retention =", "retention:"), "line 6: write key = value"),
            (plus("cache_mb = 1"), "line 7: `cache_mb` is not a key of a rule; move it above"),
            (plus("namespace = 'a.b'"), "line 7: `namespace` is set twice"),
            (plus("stamp = 'true'"), "line 7: `stamp` must be true or false"),
            (plus("max_size = 50"), "line 7: `max_size` must be a size with a unit"),
            (plus("archive = 's3://cold'"), "line 7: `archive` must be a table"),
            (plus("time_format = 'unix'"), "line 7: `time_format` must be one of \"date\", "),
            (plus("[[collection]]\nnamespace = 'a.b'\nmax_size = 'x'"), "line 9: in the rule for \"a.b\": `max_size`"),
        ] {
            assert!(error(&text).starts_with(expected), "{}\nis not\n{expected}", error(&text));
        }
    }

    #[test]
    fn rule_is_shadowed_only_by_an_earlier_one_that_matches_all_of_it() {
        let tables =
            ["app.e*", "app.events", "app.*", "app.x*y", "*.log"].map(|name| format!("{{ namespace = '{name}' }}"));
        let rules =
            Config::parse(&format!("upstream = 'x'\ncollection = [{}]", tables.join(",")), |_| None).unwrap().rules;
        let shadows = [0, 1, 2, 3, 4].map(|at| rules.shadowing(at).map(|name| name.to_string()).unwrap_or_default());
        assert_eq!(shadows, ["", "app.e*", "", "app.*", ""]);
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
            ("retention_for = [{ match = {}, retention = '1d' }]", "it is empty"),
            ("retention_for = [{ match.n.'$ne' = 1, retention = '1d' }]", "$ne: 1 cannot be used"),
            ("retention_for = [{ match.a.b = 1, retention = '1d' }]", "cannot be compared with"),
            ("placement = 'time'\nretention_for = [{ match.n = 1, retention = '1d' }]", "`retention_for` cannot go"),
            ("max_size = 'large'", "`max_size` must be a size"),
            ("max_size = '50'", "`max_size` must be at least"),
            ("max_size = '1GB'\nmax_periods = 20", "`max_size` needs a `max_periods`"),
            ("max_size = '1GB'\nplacement = 'time'", "`max_size` cannot go"),
            ("direct_view = 'app.{collection}_live'", "without the database"),
            ("direct_view = '{collection}_live '", "with a space"),
            ("retention_for = [{ match.n = { $gte = 1 }, retention = '1d' }]", "an operator needs quotes"),
            ("retention_for = [{ match = { 'n': 1 }, retention = '1d' }]", "where JSON has a colon"),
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
    fn only_rules_and_certificates_can_be_reloaded() {
        let with = |keys: &str| Config::parse(&format!("{keys}\n{FILE}"), |_| None).unwrap();
        let running = with("tls_cert = 'a'");
        assert!(with("tls_cert = 'b'\ntls_key = 'c'").can_replace(&running));
        assert!(Config::parse(&FILE.replace("30d", "7d"), |_| None).unwrap().can_replace(&with("")));
        assert!(!with("").can_replace(&running) && !with("threads = 2").can_replace(&with("")));
    }

    #[test]
    fn environment_overrides_the_file() {
        let with = |key: &str, text: &str| Config::parse(FILE, |name| (name == key).then(|| text.to_owned()));
        assert_eq!(with("MONGOROLL_UPSTREAM", "mongodb://localhost:1").unwrap().upstream, "mongodb://localhost:1");
        assert!(with("MONGOROLL_PRESENT_AS", "router").unwrap().present_as == Some(PresentAs::Router));
        assert!(with("MONGOROLL_LEASE", "5m").is_err_and(|error| error.to_string() == "cannot use MONGOROLL_LEASE"));
    }
}
