//! The archiving tasks, and the lock by which one proxy at a time runs a task for a collection.

use anyhow::{Result, ensure};
use bson::{Document, doc, oid::ObjectId};
use mongodb::{Collection, options::ReturnDocument};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use strum::{EnumIter, IntoStaticStr};

use super::{
    archiver::{Archiver, TICK},
    db::{catalog_collection, driver_error},
};
use crate::model::ProxyId;

/// The collection with a record for each task of each collection.
pub const TASKS: &str = "archive_duties";

/// A variant's name is part of its record's `_id`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Task {
    Inventory,
    Backlog,
    Periods,
    Changes,
    Snapshot,
    Prune,
}

/// The collection that holds a task's record, and the filter that finds it.
pub fn record_of<T: Send + Sync>(archiver: &Archiver, task: Task) -> (Collection<T>, Document) {
    let id = format!("{} {}", <&str>::from(task), archiver.namespace);
    (catalog_collection(&archiver.catalog, TASKS), doc! { "_id": id })
}

#[derive(Deserialize)]
struct Record<S> {
    owner: Option<ProxyId>,
    state: Option<S>,
}

#[derive(Debug, thiserror::Error)]
#[error("another proxy has taken over")]
pub struct LockLost;

/// One proxy's sole right to run a task, with the task's stored progress. Another proxy may take the lock
/// once the holder's lease has run out.
pub struct TaskLock<S: Send + Sync> {
    records: Collection<Record<S>>,
    /// Matches the record for as long as this lock stands.
    held: Document,
    pub state: Option<S>,
}

impl<S: Serialize + DeserializeOwned + Send + Sync> TaskLock<S> {
    /// How far `task` has come, whichever proxy runs it.
    pub async fn peek(archiver: &Archiver, task: Task) -> Result<Option<S>> {
        let (records, id) = record_of::<Record<S>>(archiver, task);
        Ok(records.find_one(id).await.map_err(driver_error)?.and_then(|record| record.state))
    }

    /// Does `work` under the lock, unless another live proxy holds it.
    pub async fn with(archiver: &Archiver, task: Task, work: impl AsyncFnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let Some(lock) = Self::take(archiver, task).await? else { return Ok(()) };
        lock.hold_for(work).await.or_else(|error| if error.is::<LockLost>() { Ok(()) } else { Err(error) })
    }

    /// Does `work` under the lock, as soon as no other live proxy holds it. Fails if the lock is lost meanwhile.
    pub async fn wait<T>(archiver: &Archiver, task: Task, work: impl AsyncFnOnce(&mut Self) -> Result<T>) -> Result<T> {
        loop {
            match Self::take(archiver, task).await? {
                Some(lock) => return lock.hold_for(work).await,
                None => tokio::time::sleep(TICK / 2).await,
            }
        }
    }

    async fn hold_for<T>(mut self, work: impl AsyncFnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = work(&mut self).await;
        // The lock is released after a failure too: another proxy may be able to reach the store.
        let released = self.set(doc! { "owner": null }).await;
        outcome.and_then(|value| released.map(|()| value))
    }

    async fn take(archiver: &Archiver, task: Task) -> Result<Option<Self>> {
        let (catalog, (records, id)) = (&archiver.catalog, record_of::<Record<S>>(archiver, task));
        let (mut free, mut held, ticket) = (id.clone(), id.clone(), ObjectId::new());
        let made = records.find_one_and_update(id, doc! { "$setOnInsert": { "owner": null } }).upsert(true);
        let owner = made.await.map_err(driver_error)?.and_then(|record| record.owner);
        if let Some(owner) = owner.filter(|owner| *owner != catalog.id)
            && catalog.live_proxies().await?.contains(&owner)
        {
            return Ok(None);
        }
        free.insert("owner", owner);
        held.insert("ticket", ticket);
        let taken = records.find_one_and_update(free, doc! { "$set": { "owner": catalog.id, "ticket": ticket } });
        let taken = taken.return_document(ReturnDocument::After).await.map_err(driver_error)?;
        Ok(taken.map(|record| TaskLock { records, held, state: record.state }))
    }

    async fn set(&self, fields: Document) -> Result<()> {
        let result = self.records.update_one(self.held.clone(), doc! { "$set": fields }).await.map_err(driver_error)?;
        ensure!(result.matched_count == 1, LockLost);
        Ok(())
    }

    /// Fails with [`LockLost`] if the lock no longer stands.
    pub async fn confirm(&self) -> Result<()> {
        self.set(doc! { "confirmed": ObjectId::new() }).await
    }

    /// Stores progress, if the lock still stands.
    pub async fn save(&mut self, state: Option<S>) -> Result<()> {
        self.set(doc! { "state": bson::serialize_to_bson(&state)? }).await?;
        self.state = state;
        Ok(())
    }
}
