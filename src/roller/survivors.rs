//! Asking a period which of its documents are still live.

use std::collections::HashMap;

use anyhow::Result;
use futures_util::TryStreamExt;

use super::{Job, collections::failed_with};
use crate::{
    array, doc,
    model::{Cutoff, Rule},
    plan::maintenance::IndexEnds,
    value::{ArrayBuf, Doc, DocBuf, filter::by_ids},
    wire::Code,
};

/// Survivors are copied with one command.
const MOST_BYTES: usize = 15 << 20;
/// A scan costs less than reading on through more expired documents than this, such as those with arrays of times.
const MOST_EXPIRED_AT_ENDS: usize = 1000;
/// How many times more rows each read of an end asks for than the one before.
const GROWTH: usize = 4;

/// What the ends of an index show.
enum Found {
    /// The documents that may be live, each as its `_id` alone, with their record ids.
    Candidates(Candidates),
    TooMany,
    /// Only a scan can tell.
    Unknown,
}

#[derive(Default)]
struct Candidates {
    by_id: HashMap<Vec<u8>, Option<i64>>,
    live: usize,
    bytes: usize,
}

/// The documents of `period` that are live at `cutoff`, in the order of storage. None if there are more than `most`, or
/// too many bytes.
pub(super) async fn survivors(
    job: &Job<'_>,
    period: &str,
    cutoff: Cutoff<'_>,
    most: usize,
) -> Result<Option<ArrayBuf>> {
    let layout = job.layout()?;
    let found = match read_ends(job, &layout.rule, period, cutoff, most).await {
        // The index is still being built, or has just been dropped.
        Err(error) if failed_with(&error, Code::BadValue) => Found::Unknown,
        found => found?,
    };
    let (candidates, filter, hint) = match found {
        Found::TooMany => return Ok(None),
        Found::Unknown => (HashMap::new(), DocBuf::new(), doc! { "$natural": 1 }),
        Found::Candidates(Candidates { by_id, .. }) if by_id.is_empty() => return Ok(Some(ArrayBuf::default())),
        Found::Candidates(Candidates { by_id, .. }) => {
            let filter = by_ids(by_id.keys().filter_map(|id| Doc::at(id)));
            (by_id, filter, doc! { "_id": 1 })
        }
    };
    let filter = filter.with("$nor", layout.rule.expired(cutoff).map(|expired| array![expired]));
    let find = doc! { "find": period, "filter": filter, "hint": hint, "limit": most + 1 };
    let mut rows = std::pin::pin!(job.catalog.upstream.stream(job.namespace.db(), find).await?);
    let (mut survivors, mut bytes) = (Vec::new(), 0);
    while let Some(row) = rows.try_next().await? {
        bytes += row.size();
        survivors.push(row);
        if survivors.len() > most || bytes > MOST_BYTES {
            return Ok(None);
        }
    }
    survivors.sort_by_cached_key(|row| candidates.get(id_of(row.as_doc()).as_doc().bytes()).copied());
    Ok(Some(survivors.iter().collect()))
}

fn id_of(row: Doc) -> DocBuf {
    row.only(&["_id"])
}

async fn read_ends(job: &Job<'_>, rule: &Rule, period: &str, cutoff: Cutoff<'_>, most: usize) -> Result<Found> {
    let (upstream, indexes) = (&job.catalog.upstream, job.db()?.indexes(period).await?);
    let Some(ends) = IndexEnds::of(rule, cutoff, &indexes, &upstream.can().await) else { return Ok(Found::Unknown) };
    let mut found = Candidates::default();
    'ends: for direction in [-1, 1] {
        // Each read starts at the end again: a cursor's later batches have no limit, and a delete would shift a `skip`.
        for limit in std::iter::successors(Some(1), |limit| Some(limit * GROWTH)) {
            let rows = upstream.stream(job.namespace.db(), ends.find(period, direction, limit)).await?;
            let (mut rows, mut count) = (std::pin::pin!(rows), 0);
            while let Some(row) = rows.try_next().await? {
                let row = row.as_doc();
                if ends.has_reached_expired(row) {
                    continue 'ends;
                }
                let id = id_of(row);
                if found.by_id.insert(id.as_doc().bytes().to_vec(), IndexEnds::record_id(row)).is_none() {
                    found.live += usize::from(rule.is_live(row, cutoff));
                    found.bytes += id.size();
                }
                if found.live > most {
                    return Ok(Found::TooMany);
                } else if found.by_id.len() - found.live > MOST_EXPIRED_AT_ENDS || found.bytes > MOST_BYTES {
                    return Ok(Found::Unknown);
                }
                count += 1;
            }
            if count < limit {
                // That was the whole index.
                break 'ends;
            }
        }
    }
    Ok(Found::Candidates(found))
}
