//! Reads the fields of `find`, `count`, `distinct` and `aggregate`. Their types need no check here: a request with
//! an unusual value has been accepted by the server before it is read.

use crate::{
    command::Kind,
    exec::{Call, Result, read::FirstBatch},
    plan::{
        pipeline::{self, Window},
        read::{Aggregation, FIRST_BATCH, Query, Read},
    },
    value::{Doc, DocBuf, ValueBuf},
};

/// The size of the first batch of a command that has a `cursor` option.
pub fn first_batch_size(command: Doc, default: usize) -> usize {
    command.doc("cursor").and_then(|cursor| cursor.int("batchSize")).map_or(default, |size| size as usize)
}

/// The options of the `$changeStream` that an `aggregate` starts with, if it does.
pub fn change_stream(command: Doc<'_>) -> Option<Doc<'_>> {
    pipeline::argument(command.array("pipeline").docs().next().as_ref(), "$changeStream")
}

/// `others` gives the options that the periods get unchanged: all but those named, which are read here.
pub fn query<'a>(kind: Kind, command: Doc<'a>, others: impl FnOnce(&[&str]) -> DocBuf) -> (Read<'a>, FirstBatch) {
    let filter = if kind == Kind::Find { "filter" } else { "query" };
    // The limit of a `count` may be negative.
    let limit = command.int("limit").map(i64::saturating_abs).filter(|limit| *limit > 0);
    let query = Query {
        filter: command.doc(filter).unwrap_or(Doc::EMPTY),
        projection: command.doc("projection").unwrap_or(Doc::EMPTY),
        window: Window { skip: command.int("skip").unwrap_or(0), limit },
        arguments: others(&[filter, "projection", "skip", "limit", "batchSize", "singleBatch"]),
    };
    let size = command.int("batchSize").map_or(FIRST_BATCH, |size| size as usize);
    match kind {
        Kind::Count => (Read::Count(query), FirstBatch { size, is_last: true }),
        Kind::Distinct => (Read::Distinct(query), FirstBatch { size, is_last: true }),
        _ => (Read::Find(query), FirstBatch { size, is_last: command.flag("singleBatch") }),
    }
}

/// Reads `command`, which is the request or what it explains, once the server has accepted all that is unusual in it.
pub async fn aggregate(call: &mut Call<'_>, command: Doc<'_>, arguments: DocBuf) -> Result<(Aggregation, FirstBatch)> {
    call.check_wellformed()?;
    let is_complete = command.has("pipeline") && (command.has("cursor") || command.has("explain"));
    let Some((_, target)) = command.first().filter(|_| is_complete) else {
        return Err(call.malformed().await);
    };
    let stages = command.array("pipeline").values().collect();
    let arguments = arguments.as_doc().without(&["pipeline", "cursor", "explain"]);
    let first = FirstBatch { size: first_batch_size(command, FIRST_BATCH), is_last: false };
    Ok((Aggregation { target: ValueBuf::new(target), stages, arguments }, first))
}
