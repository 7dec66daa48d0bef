//! Storing key filters, and loading those that the layouts refer to.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use anyhow::Result;
use bson::{Binary, Document, doc, oid::ObjectId, spec::BinarySubtype};
use mongodb::Collection;

use super::{Catalog, with_timeout};
use crate::model::{Bits, KeyFilter, Layout};

/// The memory that one proxy gives to key filters. A period whose filter does not fit is queried for every key.
const BUDGET: usize = 256 << 20;

fn filters_of(layout: &Layout) -> impl Iterator<Item = &KeyFilter> {
    layout.periods.iter().flat_map(|period| &period.zone).flat_map(|zone| &zone.filters)
}

/// Gives a layout that was just read the filters that were loaded for its earlier version, so none is loaded twice.
pub(super) fn share(new: &mut Layout, old: &Layout) {
    let loaded: std::collections::HashMap<_, _> = filters_of(old).map(|filter| (filter.id, &filter.bits)).collect();
    for filter in new.periods.iter_mut().flat_map(|period| &mut period.zone).flat_map(|zone| &mut zone.filters) {
        if let Some(bits) = loaded.get(&filter.id) {
            filter.bits = Arc::clone(bits);
        }
    }
}

impl Catalog {
    fn filters(&self) -> Collection<Document> {
        self.db.collection("filters")
    }

    /// Only the layout's `owner` may call this or [`Catalog::discard_filters`], which would delete a filter not yet listed.
    pub async fn store_filter(&self, layout: &Layout, fields: &[String], bits: &Bits) -> Result<KeyFilter> {
        let (id, bytes) = (ObjectId::new(), bits.as_bytes().to_vec());
        let filter = KeyFilter { fields: fields.to_vec(), id, bytes: bytes.len(), bits: Arc::default() };
        let bits = Binary { subtype: BinarySubtype::Generic, bytes };
        let stored = doc! { "_id": id, "namespace": layout.namespace.as_str(), "bits": bits };
        with_timeout(self.filters().insert_one(stored)).await?;
        Ok(filter)
    }

    /// Deletes the collection's filters that `layout` no longer refers to.
    pub async fn discard_filters(&self, layout: &Layout) -> Result<()> {
        let used: Vec<_> = filters_of(layout).map(|filter| filter.id).collect();
        let unused = doc! { "namespace": layout.namespace.as_str(), "_id": { "$nin": used } };
        with_timeout(self.filters().delete_many(unused)).await.map(drop)
    }

    /// Loads each filter that a layout refers to, the newest first. It runs for as long as it is polled.
    pub async fn load_filters(&self) {
        let mut installed = self.installed.subscribe();
        loop {
            if let Err(error) = self.load_missing().await {
                tracing::debug!("cannot load a key filter: {error:#}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            } else {
                installed.changed().await.ok();
            }
        }
    }

    async fn load_missing(&self) -> Result<()> {
        let snapshot = self.snapshot();
        let all = snapshot.layouts().flat_map(|layout| filters_of(layout));
        let (loaded, mut missing): (Vec<_>, Vec<_>) = all.partition(|filter| filter.bits.get().is_some());
        let mut used: usize = loaded.iter().map(|filter| filter.bytes).sum();
        missing.sort_by_key(|filter| Reverse(filter.id));
        for filter in missing {
            if used + filter.bytes <= BUDGET
                && let Some(stored) = with_timeout(self.filters().find_one(doc! { "_id": filter.id })).await?
                && let Some(bits) = Bits::from_bytes(stored.get_binary_generic("bits")?)
            {
                filter.bits.get_or_init(|| bits);
                used += filter.bytes;
            }
        }
        metrics::gauge!("mongoroll_key_filter_bytes").set(used as f64);
        Ok(())
    }
}
