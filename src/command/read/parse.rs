//! Reads the fields of `find`, `count`, `distinct` and `aggregate`. Each function gives none for a field that it
//! cannot read, and the caller then has the server say what is wrong.

use crate::{
    command::Kind,
    exec::read::FirstBatch,
    plan::{
        pipeline::{self, Window},
        read::{Aggregation, FIRST_BATCH, Query, Read},
    },
    value::{Doc, DocBuf, Tag, Value, ValueBuf},
};

/// The server takes a null or undefined option for an absent one.
fn option<'a>(command: Doc<'a>, key: &str) -> Option<Value<'a>> {
    command.get(key).filter(|value| !matches!(value.tag, Tag::Null | Tag::Undefined))
}

/// A document, which reads as empty if it is absent.
pub fn document<'a>(command: Doc<'a>, key: &str) -> Option<Doc<'a>> {
    option(command, key).map_or(Some(Doc::EMPTY), Value::as_doc)
}

/// A number from zero up, or `default` if it is absent.
fn amount(command: Doc, key: &str, default: i64) -> Option<i64> {
    option(command, key).map_or(Some(default), Value::as_int).filter(|amount| *amount >= 0)
}

/// The size of the first batch of a command that has a `cursor` option.
pub fn first_batch_size(command: Doc, default: usize) -> Option<usize> {
    let cursor = command.doc("cursor").unwrap_or(Doc::EMPTY);
    amount(cursor, "batchSize", default.try_into().unwrap_or(i64::MAX)).map(|size| size as usize)
}

/// The argument of the `$changeStream` that an `aggregate` starts with, if it does.
pub fn change_stream(command: Doc<'_>) -> Option<Value<'_>> {
    let (name, options) = pipeline::parts(command.array("pipeline").docs().next()?);
    (name == b"$changeStream").then_some(options)
}

/// `others` gives the options that the periods get unchanged: all but those named, which are read here.
pub fn read<'a>(
    kind: Kind,
    command: Doc<'a>,
    others: impl FnOnce(&[&str]) -> DocBuf,
) -> Option<(Read<'a>, FirstBatch)> {
    let window = |limit: i64| Some(Window { skip: amount(command, "skip", 0)?, limit: (limit > 0).then_some(limit) });
    Some(match kind {
        Kind::Find => {
            let query = Query {
                filter: document(command, "filter")?,
                projection: document(command, "projection")?,
                window: window(amount(command, "limit", 0)?)?,
                arguments: others(&["filter", "projection", "skip", "limit", "batchSize", "singleBatch"]),
            };
            let size = amount(command, "batchSize", FIRST_BATCH as i64)? as usize;
            (Read::Find(query), FirstBatch { size, is_last: command.flag("singleBatch") })
        }
        Kind::Count => {
            // The limit of a `count` may be negative.
            let window = window(option(command, "limit").map_or(Some(0), Value::as_int)?.saturating_abs())?;
            let query = Query::new(document(command, "query")?, others(&["query", "skip", "limit"]));
            (Read::Count(Query { window, ..query }), FirstBatch::ONLY)
        }
        Kind::Distinct => {
            command.str("key")?;
            (Read::Distinct(Query::new(document(command, "query")?, others(&["query"]))), FirstBatch::ONLY)
        }
        _ => aggregate(command, others).map(|(aggregation, first)| (Read::Aggregate(aggregation), first))?,
    })
}

pub fn aggregate(command: Doc, others: impl FnOnce(&[&str]) -> DocBuf) -> Option<(Aggregation, FirstBatch)> {
    let aggregation = Aggregation {
        target: ValueBuf::new(command.first()?.1),
        stages: command.get("pipeline")?.as_array()?.values().map(Value::as_doc).collect::<Option<_>>()?,
        arguments: others(&["pipeline", "cursor", "explain"]),
    };
    let first = FirstBatch { size: first_batch_size(command, FIRST_BATCH)?, is_last: false };
    (command.doc("cursor").is_some() || command.has("explain")).then_some((aggregation, first))
}
