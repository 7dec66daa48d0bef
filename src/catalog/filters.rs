//! Storing key filters, and loading those that the layouts refer to.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use anyhow::Result;
use bson::{Binary, Document, doc, oid::ObjectId, spec::BinarySubtype};
use mongodb::Collection;

use super::{Catalog, with_timeout};
use crate::model::{AutomaticFilter, Bits, FilterState, KeyFilter, Layout, bytes_for};

/// The memory that one proxy gives to key filters. A period whose filter does not fit is queried for every key.
const BUDGET: usize = 256 << 20;

/// No automatic filter is built beyond this. The rest is kept for the filters of zones, and for the keys of a build.
const AUTOMATIC_BUDGET: usize = BUDGET / 4 * 3;

fn automatic_filters_of(layout: &Layout) -> impl Iterator<Item = &AutomaticFilter> {
    layout.periods.iter().flat_map(|period| &period.automatic_filters)
}

fn filters_of(layout: &Layout) -> impl Iterator<Item = &KeyFilter> {
    let of_zones = layout.periods.iter().flat_map(|period| &period.zone).flat_map(|zone| &zone.filters);
    of_zones.chain(automatic_filters_of(layout).filter_map(AutomaticFilter::built))
}

/// Gives a layout that was just read the filters that were loaded for its earlier version, so none is loaded twice.
pub(super) fn share(new: &mut Layout, old: &Layout) {
    let loaded: std::collections::HashMap<_, _> = filters_of(old).map(|filter| (filter.id, &filter.bits)).collect();
    for period in new.periods.iter_mut() {
        let automatic = period.automatic_filters.iter_mut().filter_map(|filter| match &mut filter.state {
            FilterState::Built(filter) => Some(filter),
            _ => None,
        });
        for filter in period.zone.iter_mut().flat_map(|zone| &mut zone.filters).chain(automatic) {
            if let Some(bits) = loaded.get(&filter.id) {
                filter.bits = Arc::clone(bits);
            }
        }
    }
}

impl Catalog {
    fn filters(&self) -> Collection<Document> {
        self.db.collection("filters")
    }

    /// Whether the filters of so many more keys fit beside those that the layouts refer to.
    pub fn has_room_for_automatic_filters(&self, keys: i64) -> bool {
        let used: usize =
            self.snapshot().layouts().flat_map(|layout| filters_of(layout)).map(|filter| filter.bytes).sum();
        used + bytes_for(keys as usize) <= AUTOMATIC_BUDGET
    }

    /// Only the layout's `owner` may store a filter whose `id` it does not list yet, since the owner discards such filters.
    pub async fn store_filter(
        &self,
        layout: &Layout,
        id: ObjectId,
        fields: &[String],
        bits: &Bits,
    ) -> Result<KeyFilter> {
        let bytes = bits.as_bytes().to_vec();
        let filter = KeyFilter { fields: fields.to_vec(), id, bytes: bytes.len(), bits: Arc::default() };
        let bits = Binary { subtype: BinarySubtype::Generic, bytes };
        let stored = doc! { "_id": id, "namespace": layout.namespace.as_str(), "bits": bits };
        with_timeout(self.filters().insert_one(stored)).await?;
        Ok(filter)
    }

    /// Deletes the collection's filters that `layout` no longer refers to.
    pub async fn discard_filters(&self, layout: &Layout) -> Result<()> {
        let begun =
            automatic_filters_of(layout).filter(|filter| filter.built().is_none()).filter_map(AutomaticFilter::id);
        let used: Vec<_> = filters_of(layout).map(|filter| filter.id).chain(begun).collect();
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
        let automatic = snapshot.layouts().flat_map(|layout| automatic_filters_of(layout));
        let withdrawn =
            automatic.filter(|filter| matches!(filter.state, FilterState::Withdrawn { since: 1.. })).count();
        metrics::gauge!("mongoroll_key_filters_withdrawn").set(withdrawn as f64);
        metrics::gauge!("mongoroll_key_filter_bytes").set(used as f64);
        Ok(())
    }
}
