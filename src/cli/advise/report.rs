//! The advice, as a `proxy.toml` whose comments hold the findings. Pure.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    queries::Speed,
    verdict::{Candidate, Verdict},
};
use crate::{
    admin::status::{Time, units},
    cli::output::{counted, table, tame},
    model::Retention,
    value::Millis,
};

const COLUMNS: [(&str, bool); 6] = [
    ("collection", false),
    ("TTL index", false),
    ("documents", true),
    ("on disk", true),
    ("deletes/s", true),
    ("would it gain?", false),
];
const QUERY_COLUMNS: [(&str, bool); 4] = [("query", false), ("runs", true), ("speed", false), ("why", false)];

/// How many shapes of queries are listed for a collection.
const MOST_SHAPES: usize = 15;

const GAIN_STARTS: &str = "\
The gain starts once the documents that a collection holds today have expired.
Until then its TTL index goes on deleting them.";
const NO_QUERIES: &str = "\
To learn which queries would get faster or slower, turn the profiler on for a while with
db.setProfilingLevel(2), and run this again as a user who also has the clusterMonitor role.";
const NEXT: &str = "Next: `mongoroll check`, `mongoroll serve`, point every client at the proxy, `mongoroll apply`.";

#[derive(Default)]
pub struct Findings {
    /// How long each candidate was watched.
    pub seconds: u32,
    pub candidates: Vec<Candidate>,
    /// For each reason, the other collections.
    pub left_out: BTreeMap<String, BTreeSet<String>>,
}

impl Findings {
    pub fn leave_out(&mut self, name: String, reason: String) {
        self.left_out.entry(reason).or_default().insert(name);
    }

    pub fn config(&self, uri: &str, now: Millis) -> String {
        let mut sections = vec![comment(&self.paragraphs(now).join("\n\n")), upstream(uri)];
        for candidate in &self.candidates {
            let rule = format!("[[collection]]\n{}\n", key("namespace", candidate.namespace.as_str()));
            match candidate.verdict(now) {
                Verdict::Gains { .. } => sections.push(rule),
                Verdict::Little => sections.push(comment(&rule)),
                Verdict::MostNeverExpire => {}
            }
        }
        sections.join("\n")
    }

    fn paragraphs(&self, now: Millis) -> Vec<String> {
        let Findings { seconds, candidates, left_out } = self;
        let any_gains = candidates.iter().any(|candidate| matches!(candidate.verdict(now), Verdict::Gains { .. }));
        let mut paragraphs = Vec::new();
        if candidates.is_empty() {
            paragraphs.push("Found no collection with a TTL index that a rule could replace.".into());
        } else {
            paragraphs.push(table(COLUMNS, candidates.iter().map(|candidate| row(candidate, now))));
            let mut notes = vec![format!("deletes/s was measured over {}.", counted(*seconds, "second"))];
            if candidates.iter().any(|candidate| candidate.later_rate().is_some()) {
                notes.push("A later rate is the average at which the stored documents will expire.".into());
            }
            notes.extend(any_gains.then(|| GAIN_STARTS.into()));
            paragraphs.push(notes.join("\n"));
            paragraphs.extend(candidates.iter().filter_map(queries));
            paragraphs
                .extend(candidates.iter().all(|candidate| candidate.queries.is_empty()).then(|| NO_QUERIES.into()));
        }
        if !left_out.is_empty() {
            let reasons = left_out.iter().flat_map(|(reason, names)| names.iter().map(move |name| (name, reason)));
            let lines = reasons.map(|(name, reason)| tame(&format!(" {name} {reason}.")));
            paragraphs.push(format!("Left out:\n{}", lines.collect::<Vec<_>>().join("\n")));
        }
        paragraphs.extend(any_gains.then(|| NEXT.into()));
        paragraphs
    }
}

fn row(candidate: &Candidate, now: Millis) -> [String; COLUMNS.len()] {
    let Candidate { namespace, rule, size, measured_rate, .. } = candidate;
    let verdict = match candidate.verdict(now) {
        Verdict::Gains { from, is_behind } => {
            let behind = if is_behind { "; its TTL index is behind" } else { "" };
            format!("yes, from {} UTC{behind}", Time(from).format("%F %R"))
        }
        Verdict::Little => "little: it deletes few".into(),
        Verdict::MostNeverExpire => "no: most of its documents never expire".into(),
    };
    let ttls = rule.retentions().filter(|retention| *retention != Retention::Forever).map(String::from);
    let partial = if rule.retention_for.is_empty() { "" } else { " (partial)" };
    let measured = measured_rate.map_or("unknown".into(), |rate| format!("{rate:.1}"));
    [
        namespace.to_string(),
        format!("{} on {}{partial}", ttls.collect::<Vec<_>>().join(", "), rule.time_field),
        units::count(size.documents),
        units::bytes(size.disk_bytes),
        candidate.later_rate().map_or(measured.clone(), |later| format!("{measured}, later {later:.1}")),
        verdict,
    ]
}

fn queries(Candidate { namespace, queries, .. }: &Candidate) -> Option<String> {
    let total = Some(queries.iter().map(|query| query.runs).sum::<i64>()).filter(|total| *total > 0)?;
    let share = |speed| {
        let runs: i64 = queries.iter().filter(|query| query.speed == speed).map(|query| query.runs).sum();
        runs as f64 * 100.0 / total as f64
    };
    let (faster, slower) = (share(Speed::Faster), share(Speed::Slower));
    let rows = queries.iter().take(MOST_SHAPES);
    let rows =
        rows.map(|query| [query.shape.clone(), units::count(query.runs), query.speed.to_string(), query.reason.into()]);
    let mut lines = vec![
        tame(&format!(
            "Of the recorded queries on {namespace}, {faster:.0}% would get faster and {slower:.0}% slower:"
        )),
        table(QUERY_COLUMNS, rows),
    ];
    let unlisted = queries.len().saturating_sub(MOST_SHAPES);
    lines.extend((unlisted > 0).then(|| format!("Not listed: {}.", counted(unlisted, "rarer kind"))));
    lines.extend(
        (slower > 50.0).then(|| "Most would get slower. Unless deletes cost you more, keep its TTL index.".into()),
    );
    Some(lines.join("\n"))
}

/// Secrets can be in the user info and in several options, so a connection string that may hold one is left out.
fn upstream(uri: &str) -> String {
    if ["@", "%", "password", "properties"].iter().any(|sign| uri.to_lowercase().contains(sign)) {
        comment("The connection string has credentials, so it is not here. Put it in MONGOROLL_UPSTREAM.")
    } else {
        key("upstream", uri) + "\n"
    }
}

/// Quotes the value as JSON, which is valid TOML too and keeps to one line.
fn key(name: &str, value: &str) -> String {
    format!("{name} = {}", serde_json::Value::from(value)).replace('\x7f', r"\u007f")
}

fn comment(text: &str) -> String {
    text.lines().map(|line| format!("# {}", tame(line)).trim_end().to_owned() + "\n").collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::advise::verdict::tests::{NOW, written};

    #[test]
    fn odd_names_stay_in_their_strings_and_comments() {
        let name = "a\"\\\n\x1b\x7f\nlisten = 'x'";
        let candidates = vec![written(name, 1 << 30, 1), written(name, 1, 1)];
        let mut findings = Findings { candidates, ..Findings::default() };
        findings.leave_out(name.into(), name.into());
        let text = findings.config("mongodb://db", NOW);
        let namespace = format!("app.{name}");
        let expected = toml::toml! { upstream = "mongodb://db" [[collection]] namespace = namespace };
        assert_eq!(text.parse::<toml::Table>().unwrap(), expected);
    }

    #[test]
    fn no_kind_of_secret_is_printed() {
        for uri in [
            "mongodb://user:hunter2@db",
            "mongodb://db/?tlsCertificateKeyFilePassword=hunter2",
            "mongodb://db/?authMechanismProperties=AWS_SESSION_TOKEN:hunter2",
        ] {
            assert!(!Findings::default().config(uri, NOW).contains("hunter2"), "{uri}");
        }
    }
}
