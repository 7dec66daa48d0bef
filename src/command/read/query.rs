//! `find`, `count` and `distinct`, on a rolling collection or on a view of one.

use super::{cursors, parse};
use crate::{
    command::Kind,
    doc,
    exec::{
        Call, Result,
        cursor::dry_run,
        read::{self, cursors::Batch},
    },
    plan::read::Read,
    value::{ArrayBuf, Doc, DocBuf, Value, filter::no_match},
};

pub async fn on_collection(call: &mut Call<'_>, kind: Kind) -> Result<DocBuf> {
    let request = call.request();
    let Some((read, first)) = parse::read(kind, request.body(), |own| request.arguments(own)) else {
        return Err(Box::pin(call.malformed()).await);
    };
    let batch = read::run(call, &read, &first).await?;
    Ok(reply(call, kind, batch))
}

pub async fn on_view(call: &mut Call<'_>, kind: Kind) -> Result<DocBuf> {
    let (request, options) = (call.request(), call.request().arguments(&[]));
    let options = options.as_doc();
    // The view's pipeline leaves other options out, so the server must say whether a view allows them.
    if !options.iter().all(|option| suits_views(options, kind, option)) {
        let options = if kind == Kind::Find { options.set("batchSize", 0) } else { options.set("query", no_match()) };
        dry_run(&mut call.exchange, doc! { (request.name): request.target }.and(options.as_doc())).await?;
    }
    let Some((read, first)) = parse::read(kind, request.body(), |own| request.arguments(own)) else {
        return Err(call.malformed().await);
    };
    let batch = read::run(call, &Read::Aggregate(read.on_view(request.target)), &first).await?;
    Ok(reply(call, kind, batch))
}

/// Whether the server takes this one of `options` on a view as it does on a collection.
fn suits_views(options: Doc, kind: Kind, (name, value): (&[u8], Value)) -> bool {
    match name {
        b"singleBatch" => !value.is_truthy() || options.int("limit") == Some(1),
        b"limit" => kind == Kind::Find || value.is_truthy(),
        b"filter" | b"query" | b"key" | b"projection" | b"sort" | b"skip" | b"batchSize" => true,
        name => matches!(name, b"hint" | b"collation" | b"let" | b"allowDiskUse"),
    }
}

fn reply(call: &Call, kind: Kind, batch: Batch) -> DocBuf {
    let field = |name: &str| batch.rows.as_doc().docs().next()?.get(name);
    match kind {
        Kind::Count => doc! { "n": field("n").and_then(Value::as_int).unwrap_or(0) as usize },
        Kind::Distinct => {
            let values =
                field("values").map_or_else(|| doc! { "values": ArrayBuf::default() }, |all| doc! { "values": all });
            values.with("atClusterTime", call.exchange.snapshot_time())
        }
        _ => cursors::reply(call, "firstBatch", &batch),
    }
}
