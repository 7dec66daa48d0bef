//! A claim: one proxy's sole right to do a duty for a collection, and the duty's stored progress.

use anyhow::{Result, ensure};
use bson::{Document, doc, oid::ObjectId};
use mongodb::{
    Collection,
    options::{CollectionOptions, ReadConcern, ReturnDocument, WriteConcern},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    clerk::{Clerk, Duty},
    scan::cause,
};
use crate::{catalog::Catalog, model::ProxyId};

/// One of the archive's collections in the catalog's database.
pub fn records<T: Send + Sync>(catalog: &Catalog, name: &str) -> Collection<T> {
    let durable =
        CollectionOptions::builder().read_concern(ReadConcern::majority()).write_concern(WriteConcern::majority());
    catalog.upstream.client().database(catalog.name()).collection_with_options(name, durable.build())
}

/// The collection that holds a duty's record, and the filter that finds it.
pub fn record_of<T: Send + Sync>(clerk: &Clerk, duty: Duty) -> (Collection<T>, Document) {
    let id = format!("{} {}", <&str>::from(duty), clerk.namespace);
    (records(&clerk.catalog, "archive_duties"), doc! { "_id": id })
}

#[derive(Deserialize)]
struct Record<S> {
    owner: Option<ProxyId>,
    state: Option<S>,
}

#[derive(Debug, thiserror::Error)]
#[error("another proxy has taken over")]
pub struct Lost;

/// It lasts until its holder's lease has run out and another proxy takes it.
pub struct Claim<S: Send + Sync> {
    records: Collection<Record<S>>,
    /// Matches the record for as long as this claim stands.
    held: Document,
    pub state: Option<S>,
}

impl<S: Serialize + DeserializeOwned + Send + Sync> Claim<S> {
    /// How far `duty` has come, whoever does it.
    pub async fn peek(clerk: &Clerk, duty: Duty) -> Result<Option<S>> {
        let (records, id) = record_of::<Record<S>>(clerk, duty);
        Ok(records.find_one(id).await.map_err(cause)?.and_then(|record| record.state))
    }

    /// Does `work` under the claim, unless another live proxy has that.
    pub async fn with(clerk: &Clerk, duty: Duty, work: impl AsyncFnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let Some(mut claim) = Self::take(clerk, duty).await? else { return Ok(()) };
        let outcome = work(&mut claim).await;
        // Given up after a failure too: another proxy may be able to reach the store.
        let released = claim.set(doc! { "owner": null }).await;
        outcome.and(released).or_else(|error| if error.is::<Lost>() { Ok(()) } else { Err(error) })
    }

    async fn take(clerk: &Clerk, duty: Duty) -> Result<Option<Self>> {
        let (catalog, (records, id)) = (&clerk.catalog, record_of::<Record<S>>(clerk, duty));
        let (mut free, mut held, ticket) = (id.clone(), id.clone(), ObjectId::new());
        let made = records.find_one_and_update(id, doc! { "$setOnInsert": { "owner": null } }).upsert(true);
        let owner = made.await.map_err(cause)?.and_then(|record| record.owner);
        if let Some(owner) = owner.filter(|owner| *owner != catalog.id)
            && catalog.live_proxies().await?.contains(&owner)
        {
            return Ok(None);
        }
        free.insert("owner", owner);
        held.insert("ticket", ticket);
        let taken = records.find_one_and_update(free, doc! { "$set": { "owner": catalog.id, "ticket": ticket } });
        let taken = taken.return_document(ReturnDocument::After).await.map_err(cause)?;
        Ok(taken.map(|record| Claim { records, held, state: record.state }))
    }

    async fn set(&self, fields: Document) -> Result<()> {
        let result = self.records.update_one(self.held.clone(), doc! { "$set": fields }).await.map_err(cause)?;
        ensure!(result.matched_count == 1, Lost);
        Ok(())
    }

    /// Fails with [`Lost`] if the claim no longer stands.
    pub async fn confirm(&self) -> Result<()> {
        self.set(doc! { "confirmed": ObjectId::new() }).await
    }

    /// Stores progress, if the claim still stands.
    pub async fn save(&mut self, state: Option<S>) -> Result<()> {
        self.set(doc! { "state": bson::serialize_to_bson(&state)? }).await?;
        self.state = state;
        Ok(())
    }
}
