//! The `[[collection]]` tables.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Error, Result, anyhow, ensure};
use bytesize::ByteSize;
use serde::Deserialize;
use wildmatch::WildMatchPattern;

use crate::{
    model::{
        Archive, Class, Compression, Follows, IndexRetention, LoadedRule, Namespace, OLD_VERSION, Placement, Retention,
        Rule, Span, SplitBy, names,
    },
    plan::sizing::PERIODS_IN_A_CAP,
    value::{ArrayBuf, Date, DocBuf, Matcher, TimeFormat, ValueBuf, path},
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
    has_period: bool,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    namespace: String,
    time_field: Option<String>,
    time_format: Option<TimeFormat>,
    retention: Option<Retention>,
    #[serde(default)]
    retention_for: Vec<ClassTable>,
    period: Option<Span>,
    max_periods: Option<usize>,
    max_size: Option<String>,
    compression: Option<Compression>,
    #[serde(default)]
    index_retention: BTreeMap<String, Span>,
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
    direct_view: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ClassTable {
    #[serde(rename = "match")]
    filter: toml::Table,
    retention: Retention,
}

/// Every command on an older period carries a test of each class.
const MOST_CLASSES: usize = 32;

impl Rules {
    /// The first rule that matches.
    pub fn find(&self, namespace: &Namespace) -> Option<&Rule> {
        self.entry(namespace).map(|entry| &entry.rule)
    }

    /// Whether that rule is there, and says nothing of `period`.
    pub fn leave_period_out(&self, namespace: &Namespace) -> bool {
        self.entry(namespace).is_some_and(|entry| !entry.has_period)
    }

    fn entry(&self, namespace: &Namespace) -> Option<&Entry> {
        self.0.get(self.position(namespace)?)
    }

    /// The place in the file of the first rule that matches, counted from zero.
    pub fn position(&self, namespace: &Namespace) -> Option<usize> {
        let matches =
            |entry: &Entry| entry.db.matches(namespace.db()) && entry.collection.matches(namespace.collection());
        self.0.iter().position(matches).filter(|_| !namespace.is_internal())
    }

    /// The `namespace` of each rule.
    pub fn patterns(&self) -> impl Iterator<Item = Namespace> {
        self.0.iter().map(|entry| Namespace::new(&entry.db.pattern(), &entry.collection.pattern()))
    }

    /// The `namespace` of an earlier rule that matches all that the one `at` this place does.
    pub fn shadowing(&self, at: usize) -> Option<Namespace> {
        // Only a wildcard matches the `*` in a pattern, and so it matches whatever that stands for.
        let first = self.position(&self.patterns().nth(at)?).filter(|first| *first < at)?;
        self.patterns().nth(first)
    }

    /// The rule of a table that has only a `namespace`, and so leaves everything to the collection's TTL indexes.
    pub fn blank() -> Rule {
        Table::default().into_rule().expect("no key is set, so none is wrong")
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

    /// Each rule in words, with the number of the `rolling` collections that it matches.
    pub fn describe(&self, rolling: &HashSet<&Namespace>) -> Vec<LoadedRule> {
        let describe = |Entry { db, collection, rule, .. }: &Entry| {
            let name = Namespace::new(&db.pattern(), &collection.pattern());
            let matches = |other: &&&Namespace| db.matches(other.db()) && collection.matches(other.collection());
            let collections = match name.as_str().contains('*') {
                true => rolling.iter().filter(matches).count(),
                false => rolling.contains(&name).into(),
            };
            let keeps = match (rule.follows.retention, rule.follows.field) {
                (true, true) => "what its TTL index keeps".to_owned(),
                (true, false) => format!("what its TTL index on {} keeps", rule.time_field),
                (false, true) => format!("{} by the field of its TTL index", rule.retention),
                (false, false) => rule.to_string(),
            };
            LoadedRule { namespace: name.to_string(), keeps, collections }
        };
        self.0.iter().map(describe).collect()
    }

    /// The namespaces that rules name without a wildcard.
    pub fn named(&self) -> impl Iterator<Item = Namespace> {
        self.patterns().filter(|namespace| !namespace.as_str().contains('*'))
    }
}

impl TryFrom<Table> for Entry {
    type Error = Error;

    fn try_from(table: Table) -> Result<Self> {
        let text = table.namespace.clone();
        let entry = || {
            let namespace = Namespace::parse(&text)
                .context("`namespace` must name the database and the collection, as in \"app.events\"")?;
            ensure!(!namespace.is_internal(), "`namespace` is one of the server's own collections, which cannot roll");
            ensure!(text.trim() == text, "`namespace` starts or ends with a space; remove it");
            let (has_period, rule) = (table.period.is_some(), table.into_rule()?);
            check_size(&rule)?;
            check_fields(&rule)?;
            check_pairs(&rule)?;
            check_periods(&rule, namespace.collection().contains('*'))?;
            rule.direct_view.iter().try_for_each(|name| check_view(name, &namespace))?;
            rule.archive.iter().try_for_each(Archive::check).map_err(Error::msg)?;
            Ok(Entry {
                db: Pattern::new(namespace.db()),
                collection: Pattern::new(namespace.collection()),
                rule,
                has_period,
            })
        };
        entry().map_err(|cause| anyhow!("in the rule for \"{text}\": {cause}"))
    }
}

/// A TOML value in BSON. A date needs its time and offset.
fn bson_of(value: &toml::Value) -> Result<ValueBuf> {
    Ok(match value {
        toml::Value::String(text) => ValueBuf::new(text),
        toml::Value::Integer(number) => ValueBuf::new(number),
        toml::Value::Float(number) => ValueBuf::new(number),
        toml::Value::Boolean(flag) => ValueBuf::new(flag),
        toml::Value::Datetime(date) => {
            let time = date.to_string().parse::<jiff::Timestamp>();
            let time = time.map_err(|_| anyhow!("a date needs its time and offset, as in 2027-01-02T00:00:00Z"))?;
            ValueBuf::new(Date(time.as_millisecond()))
        }
        toml::Value::Array(values) => ValueBuf::new(values.iter().map(bson_of).collect::<Result<ArrayBuf>>()?),
        toml::Value::Table(table) => ValueBuf::new(document_of(table)?),
    })
}

fn document_of(table: &toml::Table) -> Result<DocBuf> {
    ensure!(table.keys().all(|name| !name.contains('\0')), "a field's name cannot hold a NUL");
    table.iter().map(|(name, value)| Ok((name, bson_of(value)?))).collect()
}

impl ClassTable {
    fn to_class(&self) -> Result<Class> {
        ensure!(!self.filter.is_empty(), "it is empty; `retention` is for all documents");
        let members = Matcher::new(document_of(&self.filter)?.as_doc()).map_err(Error::msg)?;
        Ok(Class { members, retention: self.retention })
    }
}

impl Table {
    fn into_rule(self) -> Result<Rule> {
        let classes = self.retention_for.iter().map(ClassTable::to_class).collect::<Result<_>>();
        let retention_for = classes.map_err(|cause| anyhow!("in a `match` of `retention_for`: {cause}"))?;
        let max_size = self
            .max_size
            .map(|text| text.parse::<ByteSize>().map_err(|_| anyhow!("`max_size` must be a size such as \"50GB\"")));
        let max_size = max_size.transpose()?.map(|size| i64::try_from(size.as_u64()).unwrap_or(i64::MAX));
        let (retention, by_id) =
            (self.retention.unwrap_or(Retention::Forever), self.time_field.as_deref() == Some("_id"));
        let indexes = self.index_retention.into_iter();
        let rule = Rule {
            follows: Follows {
                field: self.time_field.is_none(),
                retention: self.retention.is_none(),
                period: self.retention.is_none() && self.period.is_none(),
            },
            time_field: self.time_field.unwrap_or_default(),
            time_format: self.time_format.unwrap_or(if by_id { TimeFormat::ObjectId } else { TimeFormat::Date }),
            retention,
            retention_for,
            period: Span::Seconds(0),
            max_periods: self.max_periods.unwrap_or(1000),
            max_size,
            compression: self.compression,
            index_retention: indexes.map(|(index, retention)| IndexRetention { index, retention }).collect(),
            placement: self.placement,
            name: self.name,
            split_by: self.split_by,
            lookup_keys: self.lookup_keys,
            stamp: self.stamp,
            lineage: self.lineage,
            ttl_field: self.ttl_field,
            archive: self.archive,
            direct_view: self.direct_view,
        };
        Ok(Rule { period: self.period.unwrap_or(rule.default_period()), ..rule })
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
        ensure!(
            path::is_of_names(field),
            "`{key}` must name a field, as in \"ts\" or \"meta.ts\", with no $ and no position in an array"
        );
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

fn check_view(name: &str, namespace: &Namespace) -> Result<()> {
    let example = name.replace("{collection}", namespace.collection());
    let is_name =
        names::is_nameable(&example) && !example.starts_with('.') && !namespace.sibling(&example).is_internal();
    ensure!(
        is_name && !example.contains(['{', '}']),
        "`direct_view` must be a name that a view can have, and may hold {{collection}}"
    );
    ensure!(name.trim() == name, "`direct_view` starts or ends with a space; remove it");
    let has_db = name.split_once('.').is_some_and(|(db, _)| db == namespace.db() && db != namespace.collection());
    ensure!(!has_db, "`direct_view` is always in the collection's database; give its name without the database");
    ensure!(example != namespace.collection(), "`direct_view` must differ from the collection's name");
    let is_pattern = namespace.collection().contains('*');
    ensure!(!is_pattern || example != name, "`direct_view` needs {{collection}}, since `namespace` matches several");
    Ok(())
}

/// Refuses keys that cannot go together.
fn check_pairs(rule: &Rule) -> Result<()> {
    let by_time = rule.placement == Placement::Time;
    let has_classes = !rule.retention_for.is_empty();
    ensure!(!(has_classes && rule.follows.retention), "`retention_for` needs `retention`, for all other documents");
    ensure!(rule.retention_for.len() <= MOST_CLASSES, "`retention_for` can have {MOST_CLASSES} classes at most");
    let needs_current = [
        ("retention_for", has_classes),
        ("index_retention", !rule.index_retention.is_empty()),
        ("stamp", rule.stamp),
        ("lineage", rule.lineage),
        ("lookup_keys", !rule.lookup_keys.is_empty()),
    ];
    for (key, is_set) in needs_current {
        ensure!(!(is_set && by_time), "`{key}` cannot go with `placement = \"time\"`, whose periods never close");
    }
    ensure!(rule.index_retention.iter().all(|entry| entry.index != "_id_"), "`index_retention` cannot name _id_");
    ensure!(rule.split_by.is_none() || by_time, "`split_by` needs `placement = \"time\"`");
    if rule.stamp {
        ensure!(
            rule.time_field != "_id" && !rule.time_field.contains('.') && rule.time_format != TimeFormat::ObjectId,
            "`stamp` needs a top-level `time_field` other than _id, and cannot go with `time_format = \"object_id\"`"
        );
        ensure!(!rule.follows.field, "`stamp` needs `time_field`");
        let lasts = !rule.has_one_retention() || rule.retention != Retention::For(Span::Seconds(0));
        ensure!(lasts, "`stamp` cannot go with `retention = \"0s\"`: every document would expire as it is written");
    }
    ensure!(
        rule.time_format == TimeFormat::Date || !(rule.follows.field || rule.follows.retention),
        "a TTL index works only on dates, so this `time_format` needs both `time_field` and `retention`"
    );
    ensure!(rule.name.is_none() || !rule.follows.period, "`name` needs `period` or `retention`");
    Ok(())
}

fn check_size(rule: &Rule) -> Result<()> {
    let Some(max_size) = rule.max_size else { return Ok(()) };
    // An empty period takes some tens of kB for each index.
    ensure!(max_size >= 10_000_000, "`max_size` must be at least \"10MB\"");
    ensure!(rule.closes_periods(), "`max_size` cannot go with `placement = \"time\"`, whose periods never close");
    let needed = 2 * PERIODS_IN_A_CAP as usize;
    ensure!(rule.max_periods >= needed, "`max_size` needs a `max_periods` of at least {needed}");
    ensure!(
        rule.follows.retention || !rule.keeps_forever(),
        "`max_size` spares what never expires, which under `retention = \"forever\"` is everything; write \"100y\" instead"
    );
    Ok(())
}

fn check_periods(rule: &Rule, is_pattern: bool) -> Result<()> {
    let Rule { retention, period, max_periods, .. } = *rule;
    ensure!(period.shortest() != 0, "`period` must be at least 1s");
    if let Some(name) = &rule.name {
        names::check(name, period, rule.split_by.is_some(), is_pattern).map_err(Error::msg)?;
    }
    let needed = rule.periods_needed();
    ensure!(
        needed <= max_periods,
        "a retention of {retention} needs {needed} periods of {period}, and `max_periods` is {max_periods}; \
         lengthen `period` or raise `max_periods`"
    );
    Ok(())
}
