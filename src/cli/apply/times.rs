//! Whether the fields that a rule names are in the documents, judged from a sample. Pure.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    cli::output::counted,
    config::closest,
    model::Rule,
    value::{Doc, DocBuf, Tag, TimeFormat, Value, path},
};

/// Fewer documents than this without a time are taken to be meant to stay.
const NOTABLE_SHARE: f64 = 0.1;
/// How deep the search for a field of a similar name goes.
const DEEPEST: usize = 4;

pub struct Sample {
    /// Many documents, with only the fields that the rule names.
    pub projected: Vec<DocBuf>,
    /// A few with all their fields.
    pub whole: Vec<DocBuf>,
}

/// What a value looks like, whatever the rule says.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Content {
    Dates,
    ObjectIds,
    Seconds,
    Milliseconds,
    IsoStrings,
    OtherStrings,
    SmallNumbers,
    LargeNumbers,
    Other,
}

impl Content {
    fn of(value: Value) -> Self {
        match (value.tag, value.as_f64()) {
            (Tag::DateTime, _) => Content::Dates,
            (Tag::ObjectId, _) => Content::ObjectIds,
            (Tag::String, _) if TimeFormat::Iso8601.read(value).is_some() => Content::IsoStrings,
            (Tag::String, _) => Content::OtherStrings,
            // In its unit, each of the next two ranges reaches from 1973 to 5138.
            (_, Some(1e8..1e11)) => Content::Seconds,
            (_, Some(1e11..1e14)) => Content::Milliseconds,
            (_, Some(1e14..)) => Content::LargeNumbers,
            (_, Some(_)) => Content::SmallNumbers,
            _ => Content::Other,
        }
    }

    /// Its name, and the `time_format` that reads it, as a value and as the config spells it.
    fn meaning(self) -> (&'static str, Option<(TimeFormat, &'static str)>) {
        match self {
            Content::Dates => ("dates", Some((TimeFormat::Date, "date"))),
            Content::ObjectIds => ("ObjectIds", Some((TimeFormat::ObjectId, "object_id"))),
            Content::Seconds => ("numbers that look like seconds since 1970", Some((TimeFormat::EpochS, "epoch_s"))),
            Content::Milliseconds => {
                ("numbers that look like milliseconds since 1970", Some((TimeFormat::EpochMs, "epoch_ms")))
            }
            Content::IsoStrings => ("ISO 8601 strings", Some((TimeFormat::Iso8601, "iso8601"))),
            Content::OtherStrings => ("strings that are not ISO 8601 times", None),
            Content::SmallNumbers => ("numbers too small for a time since 1970", None),
            Content::LargeNumbers => ("numbers too large for milliseconds since 1970", None),
            Content::Other => ("values that are not times", None),
        }
    }

    fn format(self) -> Option<TimeFormat> {
        self.meaning().1.map(|(format, _)| format)
    }
}

/// The paths whose presence [`warnings`] judges, each with the key that names it.
pub fn named_paths(rule: &Rule) -> impl Iterator<Item = (&'static str, &str)> {
    let classes = rule.retention_for.iter().flat_map(|class| class.members.paths());
    [("time_field", rule.time_field.as_str())]
        .into_iter()
        .chain(rule.ttl_field.as_deref().map(|field| ("ttl_field", field)))
        .chain(rule.split_by.as_ref().map(|split| ("split_by", split.field.as_str())))
        .chain(rule.lookup_keys.iter().map(|field| ("lookup_keys", field.as_str())))
        .chain(classes.map(|field| ("retention_for", field)))
}

/// What each value at `field` looks like. Null counts as absent.
fn contents(doc: &DocBuf, field: &str) -> Vec<Content> {
    let mut found = Vec::new();
    path::visit(doc.as_doc(), field.as_bytes(), &mut |value| {
        found.extend((!value.is_nullish()).then(|| Content::of(value)))
    });
    found
}

fn collect_paths(doc: Doc, prefix: &str, paths: &mut BTreeSet<String>) {
    for (name, value) in doc.iter() {
        let path = format!("{prefix}{}", String::from_utf8_lossy(name));
        if path.matches('.').count() < DEEPEST {
            let inner = value.as_doc().or_else(|| value.as_array()?.docs().next());
            inner.into_iter().for_each(|inner| collect_paths(inner, &format!("{path}."), paths));
        }
        paths.insert(path);
    }
}

/// The path that `field` may be a misspelling of, or the last part of.
fn similar<'a>(field: &str, paths: &'a BTreeSet<String>) -> Option<&'a str> {
    let paths = || paths.iter().map(String::as_str);
    closest(field, paths()).or_else(|| paths().find(|path| path.ends_with(&format!(".{field}"))))
}

pub fn warnings(rule: &Rule, sample: &Sample) -> Vec<String> {
    let mut paths = BTreeSet::new();
    sample.whole.iter().for_each(|doc| collect_paths(doc.as_doc(), "", &mut paths));
    let mut warnings = if rule.keeps_forever() { Vec::new() } else { time_warnings(rule, sample, &paths) };
    // The other fields may well be rare, so only a similar name makes their absence suspect.
    for (key, field) in named_paths(rule).skip(1).collect::<BTreeSet<_>>() {
        let is_absent = sample.projected.iter().all(|doc| contents(doc, field).is_empty());
        let meant = similar(field, &paths).filter(|_| is_absent);
        warnings.extend(meant.map(|meant| {
            format!("`{key}` names \"{field}\", which no sampled document has. Did you mean \"{meant}\"?")
        }));
    }
    warnings
}

fn time_warnings(rule: &Rule, sample: &Sample, paths: &BTreeSet<String>) -> Vec<String> {
    let (field, total) = (&rule.time_field, sample.projected.len());
    // The documents without a value in the rule's format, by what they have instead.
    let mut wrong: BTreeMap<Option<Content>, usize> = BTreeMap::new();
    for found in sample.projected.iter().map(|doc| contents(doc, field)) {
        if found.iter().all(|content| content.format() != Some(rule.time_format)) {
            *wrong.entry(found.first().copied()).or_default() += 1;
        }
    }
    let warning = |(content, count): (Option<Content>, usize)| {
        let share = format!("{count} of {}", counted(total, "sampled document"));
        let Some(content) = content else {
            let advice = if count == total && !rule.stamp { better_field(rule, sample, paths) } else { String::new() };
            let is_notable = count as f64 >= NOTABLE_SHARE * total as f64;
            return is_notable.then(|| format!("\"{field}\" is missing in {share}, so they never expire.{advice}"));
        };
        let (what, format) = content.meaning();
        let is_misread = rule.time_format == TimeFormat::EpochS && content == Content::SmallNumbers;
        let effect = if is_misread { "expire at once" } else { "never expire" };
        let has_retention = !rule.follows.field && !rule.follows.retention;
        let advice = match format {
            _ if count * 2 <= total => "Convert those values, since a rule reads only one `time_format`.".to_owned(),
            Some((_, name)) if has_retention => format!("Set `time_format = \"{name}\"`."),
            Some((_, name)) => format!("Set `time_format = \"{name}\"`, and with it `time_field` and `retention`."),
            None => "No `time_format` reads those, so choose another `time_field`.".to_owned(),
        };
        Some(format!("\"{field}\" holds {what} in {share}, so they {effect}. {advice}"))
    };
    wrong.into_iter().filter_map(warning).collect()
}

/// What to write instead of a `time_field` that no document has.
fn better_field(rule: &Rule, sample: &Sample, paths: &BTreeSet<String>) -> String {
    if let Some(meant) = similar(&rule.time_field, paths) {
        return format!(" Did you mean `time_field = \"{meant}\"`?");
    }
    let holds_times = |path: &&String| {
        let mut found = sample.whole.iter().flat_map(|doc| contents(doc, path));
        found.any(|content| content.format().is_some() && (content != Content::ObjectIds || *path == "_id"))
    };
    match paths.iter().filter(holds_times).take(10).map(String::as_str).collect::<Vec<_>>().join(", ") {
        fields if fields.is_empty() => " To have the proxy write the time, set `stamp = true`.".into(),
        fields => format!(" These fields could be the `time_field`: {fields}."),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{array, doc, model::testing::rule, value::Date};

    fn said(keys: &str, docs: Vec<DocBuf>) -> String {
        warnings(&rule(keys), &Sample { projected: docs.clone(), whole: docs }).join("\n")
    }

    #[test]
    fn each_mistake_about_a_field_gets_its_mend() {
        let seconds = "time_format = 'epoch_s'";
        for (keys, doc, expected) in [
            ("time_field = 'createdat'", doc! { "createdAt": Date(0) }, "mean `time_field = \"createdAt\"`"),
            ("", doc! { "meta": doc! { "ts": Date(0) } }, "mean `time_field = \"meta.ts\"`"),
            ("", doc! { "n": 1, "seen": Date(0), "ts": Value::NULL }, "could be the `time_field`: seen."),
            ("", doc! { "n": 1 }, "`stamp = true`"),
            ("", doc! { "ts": "2027-01-02T10:00:00Z" }, "`time_format = \"iso8601\"`"),
            ("", doc! { "ts": "02/01/2027" }, "No `time_format` reads those"),
            ("", doc! { "ts": 1.8e9 }, "`time_format = \"epoch_s\"`"),
            (seconds, doc! { "ts": 1.8e12 }, "never expire. Set `time_format = \"epoch_ms\"`"),
            (seconds, doc! { "ts": 3600 }, "expire at once"),
            (seconds, doc! { "ts": Date(0) }, "`time_format = \"date\"`"),
            ("ttl_field = 'ttl'", doc! { "ts": Date(0), "TTL": 5 }, "Did you mean \"TTL\"?"),
        ] {
            let said = said(keys, vec![doc]);
            assert!(said.contains(expected), "{keys}: {said}");
        }
    }

    #[test]
    fn few_undated_documents_pass_and_few_of_another_type_do_not() {
        let with = |odd| [vec![doc! { "ts": array!["x", Date(0)] }; 19], vec![odd]].concat();
        assert_eq!(said("ttl_field = 'life'", with(doc! {})), "");
        assert!(said("", with(doc! { "ts": "2027-01-02" })).contains("1 of 20 sampled documents, so they never"));
        assert_eq!(said("retention = 'forever'", vec![doc! {}]), "");
    }
}
