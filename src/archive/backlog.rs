//! How long retired collections have waited for their archives. The times are stored, so a restart hides no delay.

use std::time::Duration;

use anyhow::Result;
use bson::{Document, doc};
use mongodb::options::ReturnDocument;

use super::{
    archiver::{Archiver, TICK},
    db::driver_error,
    period::pending,
    task::{Task, record_of},
};

/// Notes when each waiting collection was first seen, and returns once that set has changed.
pub async fn watch(archiver: &Archiver) -> Result<Duration> {
    // A retired collection is identified here by the version that retired it.
    let waiting = || -> Vec<i64> {
        archiver.layout().map(|layout| pending(&layout).map(|retired| retired.since).collect()).unwrap_or_default()
    };
    let noted = waiting();
    let since = match noted.iter().min() {
        Some(oldest) => note(archiver, &noted, *oldest).await?,
        None => None,
    };
    archiver.waiting_since.set(since);
    while waiting() == noted {
        tokio::time::sleep(TICK).await;
    }
    Ok(Duration::ZERO)
}

/// Gives the time at which `oldest` was first seen.
async fn note(archiver: &Archiver, versions: &[i64], oldest: i64) -> Result<Option<i64>> {
    let (records, id) = record_of::<Document>(archiver, Task::Backlog);
    let seen: Document = versions.iter().map(|version| (format!("v{version}"), archiver.now().into())).collect();
    let noting = records.find_one_and_update(id.clone(), doc! { "$min": seen }).upsert(true);
    let stored = noting.return_document(ReturnDocument::After).await.map_err(driver_error)?.unwrap_or_default();
    let is_done = |key: &&String| key[1..].parse().is_ok_and(|version: i64| version < oldest);
    let done: Document = stored.keys().filter(is_done).map(|key| (key.clone(), true.into())).collect();
    if !done.is_empty() {
        records.update_one(id, doc! { "$unset": done }).await.map_err(driver_error)?;
    }
    Ok(stored.get_i64(format!("v{oldest}")).ok())
}
