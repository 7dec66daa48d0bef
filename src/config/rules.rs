//! The `[[collection]]` tables.

use std::collections::HashSet;

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde::Deserialize;
use wildmatch::WildMatchPattern;

use crate::{
    model::{Archive, Follows, Namespace, OLD_VERSION, Placement, Retention, Rule, Span, SplitBy, names},
    value::{TimeFormat, path},
};

/// A pattern in which only `*` is a wildcard. The one for a single character is set to NUL, which no name holds.
type Pattern = WildMatchPattern<'*', '\0'>;

/// The configured rules, in the order of the file.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(transparent)]
pub struct Rules(Vec<Entry>);

#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "Table")]
struct Entry {
    db: Pattern,
    collection: Pattern,
    rule: Rule,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    namespace: String,
    time_field: Option<String>,
    time_format: Option<TimeFormat>,
    retention: Option<Retention>,
    period: Option<Span>,
    max_periods: Option<usize>,
    #[serde(default)]
    placement: Placement,
    name: Option<String>,
    split_by: Option<SplitBy>,
    #[serde(default)]
    lookup_keys: Vec<String>,
    #[serde(default)]
    stamp: bool,
    #[serde(default)]
    lineage: bool,
    ttl_field: Option<String>,
    archive: Option<Archive>,
}

impl Rules {
    /// The first rule that matches.
    pub fn find(&self, namespace: &Namespace) -> Option<&Rule> {
        let matches =
            |entry: &&Entry| entry.db.matches(namespace.db()) && entry.collection.matches(namespace.collection());
        self.0.iter().find(matches).map(|entry| &entry.rule).filter(|_| !namespace.is_internal())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a rule could match a collection of `db`.
    pub fn reach(&self, db: &str) -> bool {
        self.0.iter().any(|entry| entry.db.matches(db))
    }

    /// The databases that rules name without a wildcard.
    pub fn databases(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|entry| entry.db.pattern()).filter(|db| !db.contains('*'))
    }

    /// The namespaces that rules name without a wildcard.
    pub fn named(&self) -> impl Iterator<Item = Namespace> {
        let names = self.0.iter().map(|entry| Namespace::new(&entry.db.pattern(), &entry.collection.pattern()));
        names.filter(|namespace| !namespace.as_str().contains('*'))
    }
}

impl TryFrom<Table> for Entry {
    type Error = Error;

    fn try_from(table: Table) -> Result<Self> {
        let text = table.namespace.clone();
        let entry = || {
            let namespace = Namespace::parse(&text).filter(|namespace| !namespace.is_internal());
            let namespace = namespace.context("`namespace` must be db.collection, and none of the server's own")?;
            ensure!(text.trim() == text, "`namespace` starts or ends with a space; remove it");
            let rule = table.into_rule();
            check_fields(&rule)?;
            check_pairs(&rule)?;
            check_periods(&rule, namespace.collection().contains('*'))?;
            rule.archive.iter().try_for_each(Archive::check).map_err(Error::msg)?;
            Ok(Entry { db: Pattern::new(namespace.db()), collection: Pattern::new(namespace.collection()), rule })
        };
        entry().map_err(|cause| anyhow!("in the rule for \"{text}\": {cause}"))
    }
}

impl Table {
    fn into_rule(self) -> Rule {
        let (retention, by_id) =
            (self.retention.unwrap_or(Retention::Forever), self.time_field.as_deref() == Some("_id"));
        Rule {
            follows: Follows {
                field: self.time_field.is_none(),
                retention: self.retention.is_none(),
                period: self.retention.is_none() && self.period.is_none(),
            },
            time_field: self.time_field.unwrap_or_default(),
            time_format: self.time_format.unwrap_or(if by_id { TimeFormat::ObjectId } else { TimeFormat::Date }),
            retention,
            period: self.period.unwrap_or(retention.default_period()),
            max_periods: self.max_periods.unwrap_or(1000),
            placement: self.placement,
            name: self.name,
            split_by: self.split_by,
            lookup_keys: self.lookup_keys,
            stamp: self.stamp,
            lineage: self.lineage,
            ttl_field: self.ttl_field,
            archive: self.archive,
        }
    }
}

fn check_fields(rule: &Rule) -> Result<()> {
    let single = [
        ("time_field", Some(&rule.time_field).filter(|_| !rule.follows.field)),
        ("ttl_field", rule.ttl_field.as_ref()),
        ("split_by", rule.split_by.as_ref().map(|split| &split.field)),
    ];
    let single = single.into_iter().filter_map(|(key, field)| Some((key, field?)));
    let mut taken = HashSet::from([if rule.lineage { OLD_VERSION } else { "" }]);
    for (key, field) in single.chain(rule.lookup_keys.iter().map(|field| ("lookup_keys", field))) {
        let is_odd = |name: &str| name.is_empty() || name.starts_with('$') || name.contains('\0');
        let is_path = !field.split('.').any(is_odd) && !path::has_position(field);
        ensure!(is_path, "`{key}` must be a dotted path of field names");
        ensure!(field.trim() == field, "`{key}` starts or ends with a space; remove it");
        ensure!(taken.insert(field), "`{key}` names \"{field}\", which the rule uses already");
    }
    ensure!(rule.ttl_field.as_ref().is_none_or(|field| !field.contains('.')), "`ttl_field` must be a top-level field");
    let Some(SplitBy { values, .. }) = &rule.split_by else { return Ok(()) };
    let other = names::OTHER_VALUES;
    let distinct: HashSet<_> = values.iter().filter(|value| names::is_nameable(value) && *value != other).collect();
    let are_usable = distinct.len() == values.len() && (1..=1000).contains(&values.len());
    ensure!(are_usable, "`split_by` needs 1 to 1,000 different `values`, none empty, with a $, or \"{other}\"");
    Ok(())
}

/// Refuses keys that cannot go together.
fn check_pairs(rule: &Rule) -> Result<()> {
    let by_time = rule.placement == Placement::Time;
    let needs_current =
        [("stamp", rule.stamp), ("lineage", rule.lineage), ("lookup_keys", !rule.lookup_keys.is_empty())];
    for (key, is_set) in needs_current {
        ensure!(!(is_set && by_time), "`{key}` cannot go with `placement = \"time\"`, whose periods never close");
    }
    ensure!(rule.split_by.is_none() || by_time, "`split_by` needs `placement = \"time\"`");
    if rule.stamp {
        ensure!(
            rule.time_field != "_id" && !rule.time_field.contains('.') && rule.time_format != TimeFormat::ObjectId,
            "`stamp` needs a top-level `time_field` other than _id, and cannot go with `time_format = \"object_id\"`"
        );
        ensure!(!rule.follows.field, "`stamp` needs `time_field`");
        let lasts = rule.ttl_field.is_some() || rule.retention != Retention::For(Span::Seconds(0));
        ensure!(lasts, "`stamp` cannot go with `retention = \"0s\"`: every document would expire as it is written");
    }
    ensure!(
        rule.time_format == TimeFormat::Date || !(rule.follows.field || rule.follows.retention),
        "a TTL index works only on dates, so this `time_format` needs both `time_field` and `retention`"
    );
    ensure!(rule.name.is_none() || !rule.follows.period, "`name` needs `period` or `retention`");
    Ok(())
}

fn check_periods(rule: &Rule, is_pattern: bool) -> Result<()> {
    let Rule { retention, period, max_periods, .. } = *rule;
    ensure!(period.shortest() != 0, "`period` must be at least 1s");
    if let Some(name) = &rule.name {
        names::check(name, period, rule.split_by.is_some(), is_pattern).map_err(Error::msg)?;
    }
    let whole = match retention {
        Retention::For(span) => (span.longest() / period.shortest()) as usize,
        Retention::Forever => 0,
    };
    // The retention also overlaps part of a period at each end, and the base and a spare for survivors count too.
    let needed = (whole + 2) * rule.split_by.as_ref().map_or(1, |split| split.values.len() + 1) + 2;
    ensure!(
        needed <= max_periods,
        "a retention of {retention} needs {needed} periods of {period}, and `max_periods` is {max_periods}; \
         lengthen `period` or raise `max_periods`"
    );
    Ok(())
}
