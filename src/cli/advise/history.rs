//! The queries that the server has recorded, in `$queryStats` or by its profiler.

use super::queries::Recorded;
use crate::{
    array, doc,
    model::Namespace,
    upstream::Upstream,
    value::{Doc, DocBuf},
};

/// How many of a collection's latest entries in the profiler are read.
const PROFILED: i32 = 5000;
/// The `appName` of this command's own queries, and of a proxy's.
const OWN: &str = "mongoroll";

/// A source that the server lacks, or that the user may not read, counts as empty.
pub struct History<'a> {
    upstream: &'a Upstream,
    query_stats: Vec<DocBuf>,
}

impl<'a> History<'a> {
    pub async fn open(upstream: &'a Upstream) -> Self {
        let pipeline = array![
            doc! { "$queryStats": doc! {} },
            doc! { "$match": doc! { "key.client.application.name": doc! { "$ne": OWN } } },
            doc! { "$project": doc! { "shape": "$key.queryShape", "runs": "$metrics.execCount" } },
        ];
        let query_stats =
            upstream.rows("admin", doc! { "aggregate": 1, "pipeline": pipeline, "cursor": doc! {} }).await;
        History { upstream, query_stats: query_stats.unwrap_or_default() }
    }

    /// The profiler often has only the slow queries, so it adds only the commands of which `$queryStats` has none.
    pub async fn of(&self, namespace: &Namespace) -> Vec<Recorded> {
        let mut recorded: Vec<_> =
            self.query_stats.iter().filter_map(|row| from_stats(row.as_doc(), namespace)).collect();
        let filter = doc! { "ns": namespace.as_str(), "appName": doc! { "$ne": OWN }, "op": doc! { "$ne": "insert" } };
        let find = doc! {
            "find": "system.profile",
            "filter": filter,
            "projection": doc! { "op": 1, "command": 1 },
            "sort": doc! { "$natural": -1 },
            "limit": PROFILED,
        };
        let entries = self.upstream.rows(namespace.db(), find).await.unwrap_or_default();
        let mut profiled: Vec<_> = entries.iter().filter_map(|entry| from_profile(entry.as_doc())).collect();
        profiled.retain(|entry| recorded.iter().all(|other| other.command != entry.command));
        recorded.append(&mut profiled);
        recorded
    }
}

fn from_stats(row: Doc, namespace: &Namespace) -> Option<Recorded> {
    let shape = row.doc("shape")?;
    let target = shape.doc("cmdNs")?;
    (target.str("db")? == namespace.db() && target.str("coll")? == namespace.collection()).then_some(())?;
    Some(Recorded { command: shape.str("command")?.into(), arguments: shape.to_buf(), runs: row.int("runs")? })
}

/// An update or a delete has an entry for each statement. A `findAndModify` can be spelt in lower case.
fn from_profile(entry: Doc) -> Option<Recorded> {
    let arguments = entry.doc("command")?;
    let command = match (entry.str("op")?, str::from_utf8(arguments.first()?.0).ok()?) {
        ("update", _) => "update",
        ("remove", _) => "delete",
        (_, "findandmodify") => "findAndModify",
        (_, read @ ("find" | "aggregate" | "count" | "distinct" | "findAndModify")) => read,
        _ => return None,
    };
    Some(Recorded { command: command.into(), arguments: arguments.to_buf(), runs: 1 })
}
