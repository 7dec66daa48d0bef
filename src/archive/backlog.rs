//! How long leftovers have waited for their archives. The times are stored, so that a restart hides no delay.

use std::time::Duration;

use anyhow::Result;
use bson::{Document, doc};
use mongodb::options::ReturnDocument;

use super::{
    TICK,
    claim::record_of,
    clerk::{Clerk, Duty},
    period::pending,
    scan::cause,
};

/// Notes when each waiting leftover was first seen, and returns once others are waiting.
pub async fn watch(clerk: &Clerk) -> Result<Duration> {
    // A leftover is known here by the version that retired it.
    let waiting = || -> Vec<i64> {
        clerk.layout().map(|layout| pending(&layout).map(|left| left.since).collect()).unwrap_or_default()
    };
    let noted = waiting();
    let since = match noted.iter().min() {
        Some(oldest) => note(clerk, &noted, *oldest).await?,
        None => None,
    };
    clerk.waiting_since.set(since);
    while waiting() == noted {
        tokio::time::sleep(TICK).await;
    }
    Ok(Duration::ZERO)
}

/// Gives the time at which `oldest` was first seen.
async fn note(clerk: &Clerk, versions: &[i64], oldest: i64) -> Result<Option<i64>> {
    let (records, id) = record_of::<Document>(clerk, Duty::Backlog);
    let seen: Document = versions.iter().map(|version| (format!("v{version}"), clerk.now().into())).collect();
    let noting = records.find_one_and_update(id.clone(), doc! { "$min": seen }).upsert(true);
    let stored = noting.return_document(ReturnDocument::After).await.map_err(cause)?.unwrap_or_default();
    let is_done = |key: &&String| key[1..].parse().is_ok_and(|version: i64| version < oldest);
    let done: Document = stored.keys().filter(is_done).map(|key| (key.clone(), true.into())).collect();
    if !done.is_empty() {
        records.update_one(id, doc! { "$unset": done }).await.map_err(cause)?;
    }
    Ok(stored.get_i64(format!("v{oldest}")).ok())
}
