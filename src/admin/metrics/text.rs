//! Lines of Prometheus's text format.

use std::fmt::{Display, Write};

pub fn family(text: &mut String, name: &str, kind: &str, meaning: &str) {
    writeln!(text, "# HELP {name} {meaning}\n# TYPE {name} {kind}").ok();
}

pub fn sample<'a>(
    text: &mut String,
    name: impl Display,
    labels: impl IntoIterator<Item = (&'a str, &'a str)>,
    value: impl Display,
) {
    // The exporter's own escaping takes a backslash for an escape, and can give two names one series.
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    let labels: Vec<_> = labels.into_iter().map(|(key, value)| format!("{key}=\"{}\"", escape(value))).collect();
    let (open, close) = if labels.is_empty() { ("", "") } else { ("{", "}") };
    writeln!(text, "{name}{open}{}{close} {value}", labels.join(",")).ok();
}
