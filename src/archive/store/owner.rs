//! Whether a store is the right one: this catalog's, the one that belongs at its URL, and no older copy of it.
//!
//! The store's marker, `owner.json`, names a record in the catalog. The owner keeps raising a count, in the record
//! first and then in the marker, which shows a copy of either for what it is:
//! - A catalog restored from a dump has new UUIDs. One from a disk snapshot has a count below the marker's.
//! - An older copy of the store has a marker from before the latest write, and lacks what was written.

use anyhow::{Result, ensure};
use bson::doc;
use futures_util::TryStreamExt;
use mongodb::{Collection, options::ReturnDocument};
use object_store::{Error, PutMode, path::Path};
use serde::{Deserialize, Serialize};

use super::{FORMAT, Store, StoreError, keys, store_error};
use crate::{
    archive::db::{catalog_collection, driver_error, uuid_of},
    catalog::Catalog,
    model::{Archive, Namespace},
};

const OWNERS: &str = "archive_owners";

#[derive(Serialize, Deserialize)]
struct Marker {
    format: u32,
    /// The `_id` of the [`Record`], which is also the store's identity.
    record: String,
    /// The UUID of the collection that holds the record.
    catalog: Option<String>,
    count: i64,
}

/// What the catalog knows of one store.
#[derive(Default, Deserialize)]
struct Record {
    #[serde(rename = "_id")]
    id: String,
    count: i64,
    /// Where the store was last used. The first release writes only this.
    url: Option<String>,
    /// Everywhere that it has been used.
    #[serde(default)]
    urls: Vec<String>,
    latest_write: Option<Write>,
}

#[derive(Deserialize)]
struct Write {
    key: String,
    /// The marker's count just after it.
    count: i64,
}

impl Record {
    /// The spellings of `url` under which this store has been used.
    fn uses<'a>(&'a self, url: &'a str) -> impl Iterator<Item = &'a String> {
        self.url.iter().chain(&self.urls).filter(move |used| Archive::locate(used) == Archive::locate(url))
    }

    fn was_at(&self, url: &str) -> bool {
        self.uses(url).next().is_some()
    }
}

/// Why a store must not be used.
#[derive(Debug, PartialEq, thiserror::Error)]
enum Mismatch {
    #[error("has lost its owner.json; mount or restore it, or to go on without its archives")]
    Unmarked,
    #[error(
        "belongs to another deployment, of which this one may be a copy; give this one its own `archive.url`, or if \
         it replaces the other"
    )]
    Foreign,
    #[error("is not the store that was there before; put that back, or to go on with this one")]
    Swapped,
    #[error("is an older copy of the store, and lacks what was written last; bring it up to date, or to go on without")]
    Outdated,
}

impl Mismatch {
    fn at(self, store: &Store) -> StoreError {
        StoreError(format!("{} {self}, run `mongoroll archive take-over`", store.url))
    }
}

/// The record of the store with `marker` at `url`. `catalog` is the UUID of the collection of `records`.
fn record_of<'r>(
    marker: &Marker,
    url: &str,
    catalog: Option<&str>,
    records: &'r [Record],
) -> Result<&'r Record, Mismatch> {
    let is_ours = |record: &&Record| marker.catalog.as_deref() == catalog && record.count >= marker.count;
    let record = records.iter().find(|record| record.id == marker.record).filter(is_ours).ok_or(Mismatch::Foreign)?;
    // A store may move to a URL that no other has had.
    let belongs = record.was_at(url) || !records.iter().any(|other| other.was_at(url));
    belongs.then_some(record).ok_or(Mismatch::Swapped)
}

/// The collection of records. It has a document once any store has passed [`check`].
pub fn records(catalog: &Catalog) -> Namespace {
    Namespace::new(catalog.name(), OWNERS)
}

fn owners(catalog: &Catalog) -> Collection<Record> {
    catalog_collection(catalog, OWNERS)
}

async fn all_records(catalog: &Catalog) -> Result<Vec<Record>> {
    owners(catalog).find(doc! {}).await.map_err(driver_error)?.try_collect().await.map_err(driver_error)
}

async fn catalog_uuid(catalog: &Catalog) -> Result<Option<String>> {
    let uuid = uuid_of(&catalog.upstream, &records(catalog)).await?;
    Ok(uuid.map(|uuid| uuid.to_string()))
}

async fn read_marker(store: &Store) -> Result<Option<Marker>> {
    store.get_json(&keys::OWNER.into()).await
}

/// The identity that the store claims, whoever owns it.
pub async fn identity(store: &Store) -> Result<Option<String>> {
    Ok(read_marker(store).await?.map(|marker| marker.record))
}

/// The identities of the stores whose archives should be at this one's URL.
pub async fn expected_identities(store: &Store, catalog: &Catalog) -> Result<Vec<String>> {
    let earlier = all_records(catalog).await?.into_iter().filter(|record| record.was_at(&store.url));
    // A damaged marker must not prevent the take-over that replaces it.
    Ok(earlier.map(|record| record.id).chain(identity(store).await.ok().flatten()).collect())
}

async fn checked_marker(store: &Store, catalog: &Catalog) -> Result<Marker> {
    let marker = read_marker(store).await?.ok_or_else(|| Mismatch::Unmarked.at(store))?;
    let (uuid, records) = (catalog_uuid(catalog).await?, all_records(catalog).await?);
    let record = record_of(&marker, &store.url, uuid.as_deref(), &records).map_err(|mismatch| mismatch.at(store))?;
    // A low count alone proves nothing, since proxies can write the marker out of turn.
    if let Some(write) = record.latest_write.as_ref().filter(|write| write.count > marker.count) {
        ensure!(store.size(&Path::parse(&write.key)?).await?.is_some(), Mismatch::Outdated.at(store));
    }
    Ok(marker)
}

/// Fails unless the store is the right one. It writes nothing, and gives the identity.
pub async fn check(store: &Store, catalog: &Catalog) -> Result<String> {
    Ok(checked_marker(store, catalog).await?.record)
}

async fn raise_count(store: &Store, catalog: &Catalog, mut marker: Marker) -> Result<Marker> {
    let raise = doc! { "$inc": { "count": 1_i64 }, "$set": { "url": &store.url }, "$addToSet": { "urls": &store.url } };
    let owners = owners(catalog);
    let raising = owners.find_one_and_update(doc! { "_id": &marker.record }, raise);
    let raised = raising.return_document(ReturnDocument::After).await.map_err(driver_error)?;
    marker.count = raised.ok_or_else(|| Mismatch::Foreign.at(store))?.count;
    store.replace_marker(serde_json::to_vec(&marker)?).await?;
    Ok(marker)
}

/// Makes sure that the store is the right one and takes writes, and gives its identity. An unmarked store
/// becomes this catalog's only at a URL that was never used: at any other, its volume may just be unmounted.
pub async fn own(store: &Store, catalog: &Catalog) -> Result<String> {
    if read_marker(store).await?.is_none() && !all_records(catalog).await?.iter().any(|used| used.was_at(&store.url)) {
        mark(store, catalog, &format!("{} {}", catalog.id, store.url), PutMode::Create).await?;
    }
    Ok(raise_count(store, catalog, checked_marker(store, catalog).await?).await?.record)
}

/// Makes sure that `key`, which has just been written, is in the right store. Only then may anything rely on it.
/// Gives the store's identity.
pub async fn confirm_write(store: &Store, catalog: &Catalog, key: &Path) -> Result<String> {
    let marker = checked_marker(store, catalog).await?;
    let is_there = store.size(key).await?.is_some();
    ensure!(is_there, StoreError(format!("{key} has gone from {} since it was written", store.url)));
    let Marker { record, count, .. } = raise_count(store, catalog, marker).await?;
    let note = doc! { "$set": { "latest_write": { "key": key.as_ref(), "count": count } } };
    owners(catalog).update_one(doc! { "_id": &record }, note).await.map_err(driver_error)?;
    Ok(record)
}

/// Must precede the deletion of `keys`, or the store could be taken for an older copy that lacks one of them.
pub async fn forget_writes<'k>(catalog: &Catalog, keys: impl IntoIterator<Item = &'k Path>) -> Result<()> {
    let keys: Vec<&str> = keys.into_iter().map(AsRef::as_ref).collect();
    let (noted, forget) = (doc! { "latest_write.key": { "$in": keys } }, doc! { "$unset": { "latest_write": true } });
    owners(catalog).update_many(noted, forget).await.map(drop).map_err(driver_error)
}

/// Gives the store a new identity, as this catalog's and as the only one that belongs at its URL.
pub async fn take_over(store: &Store, catalog: &Catalog) -> Result<()> {
    let id = bson::oid::ObjectId::new().to_hex();
    while identity(store).await.ok().flatten().as_ref() != Some(&id) {
        mark(store, catalog, &id, PutMode::Overwrite).await?;
        // The old owner may have read the marker just before, and be about to write it back.
        tokio::time::sleep(catalog.lease_length() / 2).await;
    }
    for record in all_records(catalog).await?.iter().filter(|record| record.id != id && record.was_at(&store.url)) {
        let spellings: Vec<_> = record.uses(&store.url).collect();
        let forget = doc! { "$unset": { "url": true }, "$pull": { "urls": { "$in": spellings } } };
        owners(catalog).update_one(doc! { "_id": &record.id }, forget).await.map_err(driver_error)?;
    }
    own(store, catalog).await.map(drop)
}

/// Writes a marker, unless `mode` lets another proxy's come first.
async fn mark(store: &Store, catalog: &Catalog, id: &str, mode: PutMode) -> Result<()> {
    let start = doc! { "$setOnInsert": { "count": 0_i64 } };
    owners(catalog).update_one(doc! { "_id": id }, start).upsert(true).await.map_err(driver_error)?;
    let marker = Marker { format: FORMAT, record: id.to_owned(), catalog: catalog_uuid(catalog).await?, count: 0 };
    // This fails for a directory that has gone, which the write would make again.
    Store::open(&store.url)?;
    match store.objects.put_opts(&keys::OWNER.into(), serde_json::to_vec(&marker)?.into(), mode.into()).await {
        Err(Error::AlreadyExists { .. }) => Ok(()),
        written => written.map(drop).map_err(store_error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn store_must_be_this_catalogs_and_belong_at_its_url() {
        let records = [
            Record { id: "first release".into(), count: 5, url: Some("file:///a".into()), ..Record::default() },
            Record {
                id: "moved".into(),
                count: 5,
                urls: vec!["s3://b".into(), "s3://c/d".into()],
                ..Record::default()
            },
        ];
        for (record, count, catalog, url, expected) in [
            ("first release", 5, "ours", "file:///a", Ok(())),
            ("first release", 4, "ours", "file:///a/", Ok(())),
            ("first release", 5, "ours", "file:///new", Ok(())),
            ("moved", 5, "ours", "s3://b", Ok(())),
            ("moved", 5, "ours", "file:///a/", Err(Mismatch::Swapped)),
            ("first release", 5, "ours", "s3://c/d", Err(Mismatch::Swapped)),
            ("moved", 6, "ours", "s3://b", Err(Mismatch::Foreign)),
            ("moved", 5, "theirs", "s3://b", Err(Mismatch::Foreign)),
            ("unknown", 0, "ours", "s3://new", Err(Mismatch::Foreign)),
        ] {
            let marker = Marker { format: FORMAT, record: record.into(), catalog: Some(catalog.into()), count };
            assert_eq!(record_of(&marker, url, Some("ours"), &records).map(drop), expected, "{record} at {url}");
        }
    }
}
