//! How the statistics of the base and the periods add up. They describe what is on disk, expired or not.

use crate::{
    model::Layout,
    value::{ArrayBuf, Doc, DocBuf, Tag, Value},
};

/// The figures that add up, and the documents that hold only such.
const ADDITIVE: [&[&str]; 4] = [
    // Of `collStats`.
    &["count", "size", "storageSize", "freeStorageSize", "totalIndexSize", "totalSize", "indexSizes", "numOrphanDocs"],
    // Of `validate`: its counts, and its lists.
    &["nrecords", "nInvalidDocuments", "nNonCompliantDocuments", "keysPerIndex"],
    &["warnings", "errors", "corruptRecords", "extraIndexEntries", "missingIndexEntries"],
    // Of `$collStats` and `$indexStats`.
    &["latencyStats", "queryExecStats", "accesses"],
];

/// `a` with `b` added to those numbers and lists that `adds` picks, and to all within them.
pub fn sum(a: Doc, b: Doc, adds: &dyn Fn(&[u8]) -> bool) -> DocBuf {
    let mut total = DocBuf::new();
    for (name, ours) in a.iter() {
        let theirs = b.get(name).filter(|_| adds(name) || matches!(name, b"storageStats" | b"valid"));
        let our_parts = ours.nested().unwrap_or(Doc::EMPTY);
        let their_parts = theirs.and_then(Value::nested).unwrap_or(Doc::EMPTY);
        let number = ours.as_int().zip(theirs.and_then(Value::as_int)).map(|(a, b)| a.saturating_add(b));
        match ours.tag {
            _ if theirs.is_none() => total.push(name, ours),
            Tag::EmbeddedDocument if name == b"storageStats" => total.push(name, sum(our_parts, their_parts, adds)),
            Tag::EmbeddedDocument => total.push(name, sum(our_parts, their_parts, &|name| name != b"histogram")),
            Tag::Boolean if name == b"valid" => total.push(name, ours.is_truthy() && b.flag("valid")),
            Tag::Array => total.push(name, our_parts.values().chain(their_parts.values()).collect::<ArrayBuf>()),
            Tag::Int64 => total.push(name, number),
            Tag::Int32 | Tag::Double => total.push(name, number.map(|number| number as usize)),
            _ => total.push(name, ours),
        }
    }
    total.extend(b.iter().filter(|(name, _)| adds(name) && a.get(name).is_none()));
    total
}

fn add(a: Doc, b: Doc) -> DocBuf {
    sum(a, b, &|name| ADDITIVE.into_iter().flatten().any(|key| key.as_bytes() == name))
}

/// Sets the mean size of a document from the sums.
fn with_mean(stats: Doc) -> DocBuf {
    let bytes = stats.int("size").unwrap_or(0).saturating_mul(stats.int("scaleFactor").unwrap_or(1));
    stats.set("avgObjSize", stats.int("count").and_then(|count| bytes.checked_div(count)).map(|mean| mean as usize))
}

/// The collections to ask. The base comes first, since its answer gives all that is not summed.
pub fn collections(layout: &Layout) -> impl Iterator<Item = &str> {
    let others = layout.periods.iter().filter(|period| !layout.is_base(period)).map(|period| period.name.as_str());
    [layout.namespace.collection()].into_iter().chain(others)
}

/// The reply to `collStats` or `validate`, from the replies for [`collections`].
pub fn total_reply(layout: &Layout, replies: Doc) -> DocBuf {
    let total = replies.docs().map(Doc::to_buf).reduce(|total, reply| add(total.as_doc(), reply.as_doc()));
    let mut total = total.unwrap_or_default();
    for list in ["warnings", "errors"] {
        if let Some(texts) = total.as_doc().get(list).and_then(|texts| texts.as_array()) {
            let logical: ArrayBuf = texts.values().filter_map(|text| Some(layout.logical(text.as_str()?))).collect();
            total = total.as_doc().set(list, logical);
        }
    }
    if total.as_doc().has("count") { with_mean(total.as_doc()) } else { total }
}

/// The rows of `$collStats` or `$indexStats`, from the rows for [`collections`].
pub fn total_rows(layout: &Layout, rows: Doc) -> ArrayBuf {
    // There is a row for each index, and behind a router for each shard.
    let key = |row: Doc| row.only(&["name", "shard"]);
    let mut totals: Vec<DocBuf> = Vec::new();
    for row in rows.docs() {
        match totals.iter_mut().find(|total| key(total.as_doc()) == key(row)) {
            Some(total) => *total = add(total.as_doc(), row),
            None => totals.push(row.set("ns", row.has("ns").then(|| layout.namespace.as_str()))),
        }
    }
    let finished = |row: Doc| {
        let as_made = row.str("name").and_then(|name| layout.template.index(name)).or(row.doc("spec"));
        row.set("storageStats", row.doc("storageStats").map(with_mean)).as_doc().set("spec", as_made)
    };
    totals.iter().map(|row| finished(row.as_doc())).collect()
}
