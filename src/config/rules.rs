//! The `[[collection]]` tables.

use serde::{Deserialize, de::IgnoredAny};
use wildmatch::WildMatchPattern;

use crate::{
    route::{Archive, Namespace, Placement, Retention, Rule, Span},
    value::{TimeFormat, path},
};

/// Only `*` is special; no name holds a NUL.
type Pattern = WildMatchPattern<'*', '\0'>;

/// The configured rules, in the order of the file.
#[derive(Clone, Default, Deserialize)]
#[serde(transparent)]
pub struct Rules(Vec<Entry>);

#[derive(Clone, Deserialize)]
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
    time_field: String,
    time_format: Option<TimeFormat>,
    retention: Retention,
    period: Option<Span>,
    max_periods: Option<usize>,
    #[serde(default)]
    placement: Placement,
    name: Option<IgnoredAny>,
    split_by: Option<IgnoredAny>,
    lookup_keys: Option<IgnoredAny>,
    stamp: Option<IgnoredAny>,
    lineage: Option<IgnoredAny>,
    ttl_field: Option<IgnoredAny>,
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

    /// The namespaces that rules name outright.
    pub fn named(&self) -> impl Iterator<Item = Namespace> {
        let names = self.0.iter().map(|entry| Namespace::new(&entry.db.pattern(), &entry.collection.pattern()));
        names.filter(|namespace| !namespace.as_str().contains('*'))
    }
}

impl TryFrom<Table> for Entry {
    type Error = String;

    fn try_from(table: Table) -> Result<Self, String> {
        let refuse = |cause: String| Err(format!("in the rule for \"{}\": {cause}", table.namespace));
        let reserved = [
            ("name", table.name),
            ("split_by", table.split_by),
            ("lookup_keys", table.lookup_keys),
            ("stamp", table.stamp),
            ("lineage", table.lineage),
            ("ttl_field", table.ttl_field),
        ];
        if let Some((key, _)) = reserved.iter().find(|(_, value)| value.is_some()) {
            return refuse(format!("`{key}` is not supported by this version; remove it"));
        }
        let Some(namespace) = Namespace::parse(&table.namespace).filter(|namespace| !namespace.is_internal()) else {
            return refuse("`namespace` must be db.collection, and none of the server's own".into());
        };
        if let Some(Err(cause)) = table.archive.as_ref().map(Archive::check) {
            return refuse(cause);
        }
        let field = &table.time_field;
        if field.split('.').any(|name| name.is_empty() || name.starts_with('$') || name.contains('\0'))
            || path::has_position(field)
        {
            return refuse("`time_field` must be a dotted path of field names".into());
        }
        if table.namespace.trim() != table.namespace || field.trim() != field {
            return refuse("`namespace` or `time_field` starts or ends with a space; remove it".into());
        }
        let period = table.period.unwrap_or(table.retention.default_period());
        if period.shortest() == 0 {
            return refuse("`period` must be at least 1s".into());
        }
        let max_periods = table.max_periods.unwrap_or(1000);
        // Beside the whole periods of the window: a part at each end, the base and a spare.
        let needed = 4 + match table.retention {
            Retention::For(span) => span.longest() / period.shortest(),
            Retention::Forever => 0,
        };
        if needed as usize > max_periods {
            return refuse(format!(
                "a retention of {} needs {needed} periods of {period}, and `max_periods` is {max_periods}; lengthen \
                 `period` or raise `max_periods`",
                table.retention
            ));
        }
        let time_format =
            table.time_format.unwrap_or(if field == "_id" { TimeFormat::ObjectId } else { TimeFormat::Date });
        Ok(Entry {
            db: Pattern::new(namespace.db()),
            collection: Pattern::new(namespace.collection()),
            rule: Rule {
                time_field: field.clone(),
                time_format,
                retention: table.retention,
                period,
                max_periods,
                placement: table.placement,
                archive: table.archive,
            },
        })
    }
}
