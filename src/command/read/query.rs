//! `find`, `count` and `distinct`, on a rolling collection or on a view of one.

use super::{cursors, parse};
use crate::{
    command::{Kind, query_settings},
    doc,
    exec::{Call, Result, cursor::dry_run, read},
    plan::{query_settings::Settings, read::Read},
    value::{Doc, DocBuf, Tag, Value, filter::no_match},
};

pub async fn query(call: &mut Call<'_>, is_on_view: bool) -> Result<DocBuf> {
    let request = call.request();
    let settings = match request.kind != Kind::Count && query_settings::may_apply(call) {
        true => Box::pin(query_settings::of_request(call)).await?,
        false => Settings::default(),
    };
    let (mut read, first) = parse::query(request.kind, request.body(), |own| settings.apply(request.arguments(own)));
    if is_on_view {
        Box::pin(check_on_view(call)).await?;
        read = Read::Aggregate(read.on_view(request.target));
    }
    let batch = read::run(call, &read, &first).await?;
    let field = |name: &str| batch.rows.as_doc().docs().next()?.get(name);
    Ok(match request.kind {
        Kind::Count => doc! { "n": field("n").and_then(Value::as_int).unwrap_or(0) as usize },
        Kind::Distinct => {
            let values = field("values").unwrap_or(Value { tag: Tag::Array, bytes: Doc::EMPTY.bytes() });
            doc! { "values": values, "atClusterTime": call.exchange.snapshot_time() }
        }
        _ => cursors::reply(call, "firstBatch", &batch),
    })
}

/// The view's pipeline leaves some options out, so the server must say whether a view allows them.
async fn check_on_view(call: &mut Call<'_>) -> Result<()> {
    let (request, options) = (call.request(), call.request().arguments(&[]));
    let (kind, options) = (request.kind, options.as_doc());
    let all_suit = options.iter().all(|option| suits_views(options, kind, option));
    if all_suit && options.has("key") == (kind == Kind::Distinct) {
        return Ok(());
    }
    let options = if kind == Kind::Find { options.set("batchSize", 0) } else { options.set("query", no_match()) };
    dry_run(&mut call.exchange, doc! { (request.name): request.target }.and(options.as_doc())).await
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
