//! The refusals that follow from a command alone.

use mongoroll::value::{Doc, Tag, Value};

use super::pipelines::{check_expression, check_filter, check_pipeline, fields};
use super::refusal::{Objection, Verdict, require};
use super::tables::{self, Table, Version, limit, lists};

#[derive(Clone, Copy)]
pub struct Command<'a> {
    pub name: &'a str,
    pub target: Value<'a>,
    pub database: &'a str,
    pub body: Doc<'a>,
}

impl<'a> Command<'a> {
    pub fn new(body: Doc<'a>) -> Self {
        let (name, target) = fields(body).next().unwrap_or(("", Value::NULL));
        Self { name, target, database: body.str("$db").unwrap_or_default(), body }
    }

    pub fn is_hello(self) -> bool {
        matches!(self.name, "hello" | "isMaster" | "ismaster")
    }

    pub fn in_transaction(self) -> bool {
        self.body.has("autocommit")
    }

    /// The collection whose documents it reads or writes.
    pub fn collection(self) -> Option<&'a str> {
        self.target.as_str().filter(|_| lists(tables::DATA_COMMANDS, self.name))
    }

    pub fn namespace(self) -> String {
        format!("{}.{}", self.database, self.target.as_str().unwrap_or_default())
    }

    /// The argument of the pipeline's first stage, if that is `name`.
    pub fn first_stage(self, name: &str) -> Option<Value<'a>> {
        self.body.array("pipeline").docs().next()?.get(name)
    }
}

pub fn check(version: Version, command: Command) -> Verdict {
    let Command { name, body, .. } = command;
    require(version.finds(tables::COMMANDS, name) == Some(true), name)?;
    check_session(version, command)?;
    check_names(command)?;
    for (_, options) in tables::COMMAND_OPTIONS.iter().filter(|(owner, _)| *owner == name) {
        check_options(version, options, body)?;
    }
    check_statement(version, body)?;
    match name {
        "explain" => command.target.as_doc().map_or(Ok(()), |explained| check(version, Command::new(explained))),
        "update" => body.array("updates").docs().try_for_each(|statement| check_statement(version, statement)),
        "delete" => body.array("deletes").docs().try_for_each(|statement| check_statement(version, statement)),
        "createIndexes" => body.array("indexes").docs().try_for_each(|index| check_index(version, index)),
        "create" | "collMod" => {
            check_validation(body)?;
            check_options(version, tables::INDEX_OPTIONS, body.doc("index").unwrap_or(Doc::EMPTY))
        }
        "listCollections" => {
            require(!body.doc("filter").is_some_and(|filter| filter.has("type")), "a filter on a collection's type")
        }
        _ => Ok(()),
    }
}

/// An option that is `false` asks for nothing.
fn check_options(version: Version, table: Table, options: Doc) -> Verdict {
    let mut given = fields(options).filter(|(_, value)| value.tag != Tag::Boolean || value.is_truthy());
    given.try_for_each(|(name, _)| require(version.finds(table, name) != Some(false), name))
}

/// The fields that commands and write statements have in common.
fn check_statement(version: Version, statement: Doc) -> Verdict {
    check_options(version, tables::OPTIONS, statement)?;
    fields(statement).try_for_each(|(name, value)| match name {
        "filter" | "query" | "q" | "arrayFilters" => check_filter(version, value),
        "projection" | "fields" => check_expression(version, value),
        "sort" | "hint" => {
            let natural = value.as_doc().and_then(|order| order.int("$natural"));
            require(natural.is_none_or(|direction| direction > 0), "a reverse $natural scan")?;
            check_expression(version, value)
        }
        "u" | "update" => require(value.tag != Tag::Array, "an update with a pipeline"),
        "pipeline" => check_pipeline(version, value),
        _ => Ok(()),
    })
}

fn check_session(version: Version, command: Command) -> Verdict {
    let concern = command.body.doc("readConcern").unwrap_or(Doc::EMPTY);
    require(!concern.has("afterClusterTime"), "'causal consistency'")?;
    require(concern.str("level") != Some("linearizable"), "linearizable reads")?;
    if command.in_transaction() {
        let stages = command.body.array("pipeline").docs().flat_map(fields).map(|(name, _)| name);
        let barred = stages.chain([command.name]).find(|name| lists(tables::NOT_IN_TRANSACTIONS, name));
        return barred.map_or(Ok(()), |name| Err(Objection::Feature(format!("{name} in a transaction"))));
    }
    if command.body.has("txnNumber") && !version.has(tables::RETRYABLE_WRITES) {
        return Err(Objection::RetryableWrite);
    }
    // Assumed: the guide speaks of snapshots only in transactions.
    require(concern.str("level") != Some("snapshot"), "snapshot reads outside a transaction")
}

fn check_names(command: Command) -> Verdict {
    let namespace = match command.name {
        "renameCollection" => command.body.str("to").unwrap_or_default().into(),
        "create" | "createIndexes" => command.namespace(),
        _ if command.collection().is_some() => command.namespace(),
        _ => return Ok(()),
    };
    let (database, collection) = namespace.split_once('.').unwrap_or_default();
    require(!lists(tables::MISSING_DATABASES, database) && !collection.starts_with("system."), &namespace)?;
    let fits = database.chars().count() <= limit::DATABASE_NAME && namespace.chars().count() <= limit::NAMESPACE;
    require(fits, "a namespace of this length")
}

fn check_index(version: Version, index: Doc) -> Verdict {
    check_options(version, tables::INDEX_OPTIONS, index)?;
    let name = index.str("name").unwrap_or_default();
    require(name.chars().count() <= limit::INDEX_NAME, "an index name of this length")?;
    fields(index.doc("key").unwrap_or(Doc::EMPTY)).try_for_each(|(path, kind)| {
        require(!path.ends_with("$**") || version.has(tables::WILDCARD_INDEXES), "wildcard indexes")?;
        kind.as_str().map_or(Ok(()), |kind| require(!lists(tables::MISSING_INDEX_TYPES, kind), kind))
    })
}

/// DocumentDB has every keyword of `$jsonSchema` that MongoDB has. An empty validator is assumed to pass.
fn check_validation(options: Doc) -> Verdict {
    let mut rules = fields(options.doc("validator").unwrap_or(Doc::EMPTY));
    require(rules.all(|(name, _)| name == "$jsonSchema"), "a validator other than $jsonSchema")?;
    require(options.str("validationAction").is_none_or(|action| action == "error"), "this validationAction")
}
