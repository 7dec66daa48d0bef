//! Statistics, summed under the logical name. They describe what is on disk, expired or not.

use super::{
    aggregate::Aggregation,
    cursors::{self, Opening},
};
use crate::{
    array,
    catalog::Level,
    command::Answer,
    doc,
    exec::{Call, Result, cursor::drain},
    model::Layout,
    upstream::Role,
    value::{ArrayBuf, Doc, DocBuf, Tag},
};

/// The figures that add up, and the documents that hold only such.
const ADDITIVE: [&str; 20] = [
    "count",
    "size",
    "storageSize",
    "freeStorageSize",
    "totalIndexSize",
    "totalSize",
    "indexSizes",
    "numOrphanDocs",
    "nrecords",
    "nInvalidDocuments",
    "nNonCompliantDocuments",
    "keysPerIndex",
    "warnings",
    "errors",
    "corruptRecords",
    "extraIndexEntries",
    "missingIndexEntries",
    "latencyStats",
    "queryExecStats",
    "accesses",
];

/// `a` with `b` added to those numbers and lists that `adds` picks, and to all within them.
pub fn sum(a: Doc, b: Doc, adds: &dyn Fn(&[u8]) -> bool) -> DocBuf {
    let mut total = DocBuf::new();
    for (name, ours) in a.iter() {
        match (ours.tag, b.get(name)) {
            (Tag::EmbeddedDocument, Some(theirs)) if adds(name) || name == b"storageStats" => {
                let [ours, theirs] = [ours, theirs].map(|value| value.nested().unwrap_or(Doc::EMPTY));
                total.push(
                    name,
                    if adds(name) { sum(ours, theirs, &|name| name != b"histogram") } else { sum(ours, theirs, adds) },
                );
            }
            (Tag::Boolean, Some(theirs)) if name == b"valid" => {
                total.push(name, ours.is_truthy() && theirs.is_truthy())
            }
            (Tag::Array, Some(theirs)) if adds(name) => {
                total.push(
                    name,
                    [ours, theirs].iter().filter_map(|list| list.nested()).flat_map(Doc::values).collect::<ArrayBuf>(),
                );
            }
            (Tag::Int64, Some(theirs)) if adds(name) => {
                total.push(name, ours.as_int().zip(theirs.as_int()).map(|(a, b)| a.saturating_add(b)))
            }
            (Tag::Int32 | Tag::Double, Some(theirs)) if adds(name) => {
                total.push(name, ours.as_int().zip(theirs.as_int()).map(|(a, b)| a.saturating_add(b) as usize));
            }
            _ => total.push(name, ours),
        }
    }
    total.extend(b.iter().filter(|(name, _)| adds(name) && a.get(name).is_none()));
    total
}

fn add(a: Doc, b: Doc) -> DocBuf {
    sum(a, b, &|name| ADDITIVE.iter().any(|key| key.as_bytes() == name))
}

/// Sets the mean size of a document from the sums.
fn with_mean(stats: Doc) -> DocBuf {
    let bytes = stats.int("size").unwrap_or(0).saturating_mul(stats.int("scaleFactor").unwrap_or(1));
    stats.set("avgObjSize", stats.int("count").and_then(|count| bytes.checked_div(count)).map(|mean| mean as usize))
}

/// The base, which says what the collection is, and then every other period.
fn parts(layout: &Layout) -> impl Iterator<Item = &str> {
    let others = layout.periods.iter().filter(|period| !layout.is_base(period)).map(|period| period.name.as_str());
    [layout.namespace.collection()].into_iter().chain(others)
}

/// `collStats` and `validate`.
pub async fn collection(call: &mut Call<'_>) -> Result<DocBuf> {
    let (request, scope) = (call.request(), call.scope(Level::Read).await?);
    let mut total: Option<DocBuf> = None;
    for name in parts(&scope.current) {
        let reply =
            call.exchange.run(Role::Read, doc! { (request.name): name }.and(request.arguments(&[]).as_doc())).await?;
        total = Some(total.map_or_else(|| reply.body().to_buf(), |total| add(total.as_doc(), reply.body())));
    }
    let mut total = total.unwrap_or_default();
    for list in ["warnings", "errors"].into_iter().filter(|_| request.name == "validate") {
        let logical = total
            .as_doc()
            .array(list)
            .values()
            .filter_map(|text| text.as_str())
            .map(|text| scope.current.logical(text));
        total = total.as_doc().set(list, logical.collect::<ArrayBuf>());
    }
    Ok(if total.as_doc().has("count") { with_mean(total.as_doc()) } else { total })
}

/// A pipeline that starts with `$collStats` or `$indexStats`.
pub async fn stage(call: &mut Call<'_>, aggregation: &Aggregation<'_>, batch_size: usize) -> Result<DocBuf> {
    let resolved = aggregation.resolve(call, Level::Read).await?;
    let (stages, routing): (Vec<_>, _) = (resolved.stages.as_doc().docs().collect(), resolved.routing.as_ref());
    let (Some((first, tail)), Some(routing)) = (stages.split_first(), routing) else {
        return Err(call.malformed().await);
    };
    let mut totals: Vec<DocBuf> = Vec::new();
    for name in parts(&routing.layout) {
        let rows =
            drain(&mut call.exchange, doc! { "aggregate": name, "pipeline": array![first], "cursor": doc! {} }).await?;
        // A router gives a row for each shard.
        let key = |row: &DocBuf| row.as_doc().only(&["name", "shard"]);
        for row in rows {
            match totals.iter_mut().find(|total| key(total) == key(&row)) {
                Some(total) => *total = add(total.as_doc(), row.as_doc()),
                None => totals
                    .push(row.as_doc().set("ns", row.as_doc().has("ns").then(|| routing.layout.namespace.as_str()))),
            }
        }
    }
    let finished = |row: &DocBuf| {
        let (row, template) = (row.as_doc(), &routing.layout.template);
        let made = row.str("name").and_then(|name| template.index(name)).or(row.doc("spec"));
        row.set("storageStats", row.doc("storageStats").map(with_mean)).as_doc().set("spec", made)
    };
    let (rows, tail) = (totals.iter().map(finished).collect(), tail.iter().collect());
    let rows = resolved.on_rows(call, routing, rows, tail).await?;
    let reply = cursors::open(call, resolved.scopes, rows, &Opening { batch_size, ..Opening::default() }).await?;
    reply.ok_or_else(|| crate::wire::Code::QueryPlanKilled.refuse("the collection was dropped").into())
}

/// `dbStats`, in which a rolling collection and each of its indexes count once.
pub async fn database(call: &mut Call<'_>) -> Result<Answer> {
    let snapshot = call.pin(Level::Read).await?.snapshot.clone();
    let hidden = || {
        snapshot
            .in_db(call.request().db)
            .map(|layout| (layout.hidden_names().count() as i64, layout.template.indexes().count() as i64))
    };
    let (collections, indexes) =
        (hidden().map(|(names, _)| names).sum::<i64>(), hidden().map(|(names, each)| names * each).sum::<i64>());
    if collections == 0 {
        return Ok(Answer::Relay(None));
    }
    let mut stats = call.exchange.forward().await?.body().to_buf();
    for (field, surplus) in [("collections", collections), ("indexes", indexes)] {
        stats = stats.as_doc().set(field, stats.as_doc().int(field).map(|count| (count - surplus).max(0)));
    }
    Ok(Answer::Body(stats))
}
