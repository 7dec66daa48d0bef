//! A store has one owner, which a copy of the catalog cannot pass for.
//!
//! The store's marker names a record in the catalog. A dump that is restored gives that record's
//! collection a new UUID. A disk snapshot keeps the UUID, but its record falls behind: the owner
//! keeps counting, in the catalog first and then in the marker, and a count below the marker's is refused.

use anyhow::{Result, bail, ensure};
use bson::{Document, doc};
use mongodb::{Collection, options::ReturnDocument};
use object_store::{Error, ObjectStoreExt, PutMode, path::Path};
use serde::{Deserialize, Serialize};

use super::{FORMAT, Store, StoreError, decode, failed, keys};
use crate::{
    archive::{claim::records, period::uuid_of, scan::cause},
    catalog::Catalog,
    model::Namespace,
};

const OWNERS: &str = "archive_owners";

#[derive(Serialize, Deserialize)]
struct Marker {
    format: u32,
    record: String,
    /// The UUID of the collection that holds the record.
    catalog: Option<String>,
    count: i64,
}

fn owners(catalog: &Catalog) -> Collection<Document> {
    records(catalog, OWNERS)
}

async fn identity(catalog: &Catalog) -> Result<Option<String>> {
    let uuid = uuid_of(&catalog.upstream, &Namespace::new(catalog.name(), OWNERS)).await?;
    Ok(uuid.map(|uuid| uuid.to_string()))
}

/// Makes sure that the store is this catalog's, and that it takes writes. One without an owner becomes its.
pub async fn own(store: &Store, catalog: &Catalog) -> Result<()> {
    let key = Path::from(keys::OWNER);
    let mut marker: Marker = loop {
        match store.get(&key).await? {
            Some(bytes) => break decode(&key, &bytes)?,
            None => {
                // An unmounted volume, say, which must not become a new store on another disk.
                let lost = format!(
                    "{} has lost its {}; if it is the right store, run `mongoroll archive take-over`",
                    store.url,
                    keys::OWNER
                );
                if owners(catalog).find_one(doc! { "url": &store.url }).await.map_err(cause)?.is_some()
                    && store.get(&key).await?.is_none()
                {
                    bail!(StoreError(lost));
                }
                // Fails for a directory that has gone, which a write would make again.
                Store::open(&store.url)?;
                mark(store, catalog, &format!("{} {}", catalog.id, store.url), PutMode::Create).await?;
            }
        }
    };
    let foreign = || {
        StoreError(format!(
            "{} belongs to another deployment, of which this one may be a copy; give this one its own `archive.url`, \
             or if it replaces the other, run `mongoroll archive take-over`",
            store.url
        ))
    };
    ensure!(marker.catalog == identity(catalog).await?, foreign());
    let (owners, current) = (owners(catalog), doc! { "_id": &marker.record, "count": { "$gte": marker.count } });
    let counting =
        owners.find_one_and_update(current, doc! { "$inc": { "count": 1_i64 }, "$set": { "url": &store.url } });
    let Some(record) = counting.return_document(ReturnDocument::After).await.map_err(cause)? else { bail!(foreign()) };
    marker.count = record.get_i64("count")?;
    store.objects.put(&key, serde_json::to_vec(&marker)?.into()).await.map(drop).map_err(failed)
}

/// Makes this catalog the store's owner, whoever was.
pub async fn take_over(store: &Store, catalog: &Catalog) -> Result<()> {
    let (record, key) = (bson::oid::ObjectId::new().to_hex(), Path::from(keys::OWNER));
    loop {
        mark(store, catalog, &record, PutMode::Overwrite).await?;
        // The old owner may have read the marker just before, and be about to write it back.
        tokio::time::sleep(catalog.lease_length() / 2).await;
        if let Some(bytes) = store.get(&key).await?
            && decode::<Marker>(&key, &bytes)?.record == record
        {
            return Ok(());
        }
    }
}

/// Writes a marker, unless `mode` lets another proxy's come first.
async fn mark(store: &Store, catalog: &Catalog, record: &str, mode: PutMode) -> Result<()> {
    let start = doc! { "$setOnInsert": { "count": 0_i64 } };
    owners(catalog).update_one(doc! { "_id": record }, start).upsert(true).await.map_err(cause)?;
    let marker = Marker { format: FORMAT, record: record.to_owned(), catalog: identity(catalog).await?, count: 0 };
    match store.objects.put_opts(&keys::OWNER.into(), serde_json::to_vec(&marker)?.into(), mode.into()).await {
        Err(Error::AlreadyExists { .. }) => Ok(()),
        written => written.map(drop).map_err(failed),
    }
}
