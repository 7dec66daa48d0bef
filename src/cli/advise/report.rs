//! The advice, as a `proxy.toml` whose comments hold the findings. Pure.

use super::verdict::{Candidate, Verdict};
use crate::{
    admin::status::units,
    cli::output::{table, tame},
    model::Span,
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

const NOTES: &str = "
deletes/s is estimated from a sample. Adopting copies nothing, so what a collection holds then is still
deleted one by one; the gain starts when that has expired. A query that neither the time, _id nor a unique
key narrows asks every period: if most are such, keep the TTL index.

Next: `mongoroll check`, `mongoroll serve`, point every client at the proxy, and `mongoroll apply`.";

pub fn config(uri: &str, found: &[Candidate], now: Millis) -> String {
    let findings = match found {
        [] => "No collection that could roll has a TTL index.".to_owned(),
        _ => format!("{}\n{NOTES}", table(COLUMNS, found.iter().map(|candidate| row(candidate, now)))),
    };
    let mut sections = vec![comment(&findings), upstream(uri)];
    for candidate in found {
        let rule = format!("[[collection]]\n{}\n", key("namespace", candidate.namespace.as_str()));
        match candidate.verdict(now) {
            Verdict::Gains { .. } => sections.push(rule),
            Verdict::Little => sections.push(comment(&rule)),
            Verdict::No(_) => {}
        }
    }
    sections.join("\n")
}

fn row(candidate: &Candidate, now: Millis) -> [String; COLUMNS.len()] {
    let verdict = match candidate.verdict(now) {
        Verdict::Gains { from, is_behind } => {
            let behind = if is_behind { "; its TTL index is behind" } else { "" };
            format!("yes, from {} UTC{behind}", from.format("%F %R"))
        }
        Verdict::Little => "little: it deletes few".into(),
        Verdict::No(cause) => format!("no: {cause}"),
    };
    [
        candidate.namespace.to_string(),
        format!("{} on {}", Span::Seconds(candidate.seconds), candidate.field),
        candidate.size.map(|size| units::count(size.documents)).unwrap_or_default(),
        candidate.size.map(|size| units::bytes(size.disk_bytes)).unwrap_or_default(),
        candidate.deletes_per_second().map(|rate| format!("{rate:.1}")).unwrap_or_default(),
        verdict,
    ]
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
        let text = config("mongodb://db", &[written(name, 1 << 30, 1), written(name, 1, 1)], NOW);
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
            assert!(!config(uri, &[], NOW).contains("hunter2"), "{uri}");
        }
    }
}
