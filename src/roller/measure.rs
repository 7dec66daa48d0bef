//! Measuring a closed period's zone.

use std::time::Duration;

use anyhow::Result;
use futures_util::TryStreamExt;

use super::Job;
use crate::{
    doc,
    route::{Layout, Range, Times, UniqueIndex, Zone, bits_for, hash_key},
    upstream::refusal_of,
    value::{Doc, Tag, Value, ValueBuf, compare, path},
};

/// Whether the keys of `index` are too scattered for the new zone's range to rule the period out.
/// Only the server can compare collated keys, so those get no filter.
fn needs_filter(layout: &Layout, zone: &Zone, index: &UniqueIndex) -> bool {
    let Some(first) = index.fields.first().map(String::as_bytes) else { return false };
    let earlier = layout.periods.iter().rev().find_map(|period| period.zone.as_ref()?.range(first));
    let is_rising = zone.range(first).is_some_and(|Range { min, max, .. }| {
        let are_object_ids = [min, max].iter().all(|end| end.as_value().tag == Tag::ObjectId);
        are_object_ids || earlier.is_some_and(|earlier| compare(earlier.max.as_value(), min.as_value()).is_lt())
    });
    !is_rising
        && index.collation().is_none()
        && layout.template.collation().is_none()
        && !index.fields.iter().any(|field| path::has_position(field))
}

impl Job<'_> {
    pub(super) async fn measure(&self, name: &str) -> Result<()> {
        let layout = self.layout()?;
        let Some(disturbed) = layout.period(name).map(|period| period.disturbed) else { return Ok(()) };
        // Its closing settled before the fence was lifted, but a new unique key may not have.
        if disturbed > 0 {
            self.settle_within(disturbed, Duration::MAX).await?;
        }
        let zone = self.zone_of(&layout, name).await?;
        let store = |layout: &mut Layout| {
            layout.edit(name, |period| period.zone = (period.disturbed == disturbed).then(|| zone.clone()))
        };
        self.change(store).await.map(drop)
    }

    pub(super) async fn zone_of(&self, layout: &Layout, name: &str) -> Result<Zone> {
        let mut zone = self.bounds_of(layout, name).await?;
        let indexes: Vec<_> = layout
            .template
            .unique()
            .iter()
            .filter(|index| !zone.is_empty() && needs_filter(layout, &zone, index))
            .collect();
        if indexes.is_empty() {
            return Ok(zone);
        }
        let counted = self.catalog.upstream.run(self.namespace.db(), doc! { "count": name }).await?;
        let mut filters = vec![bits_for(counted.as_doc().int("n").unwrap_or(0) as usize); indexes.len()];
        let fields = indexes.iter().flat_map(|index| &index.fields).map(String::as_str);
        self.scan(name, fields, |row| {
            for (index, bits) in indexes.iter().zip(&mut filters) {
                for key in index.all_keys(row) {
                    bits.insert_hash(hash_key(
                        &key.into_iter().map(|value| value.unwrap_or(Value::NULL)).collect::<Vec<_>>(),
                    ));
                }
            }
        })
        .await?;
        for (index, bits) in indexes.iter().zip(&filters) {
            zone.filters.push(self.catalog.store_filter(layout, &index.fields, bits).await?);
        }
        Ok(zone)
    }

    /// Calls `each` with every document of a period, cut down to what `paths` need.
    async fn scan(&self, name: &str, paths: impl Iterator<Item = &str>, mut each: impl FnMut(Doc)) -> Result<()> {
        let scan = doc! { "find": name, "projection": path::projection(paths), "batchSize": 20_000 };
        let mut rows = std::pin::pin!(self.catalog.upstream.stream(self.namespace.db(), scan).await?);
        while let Some(row) = rows.try_next().await? {
            each(row.as_doc());
            tokio::task::coop::consume_budget().await;
        }
        Ok(())
    }

    async fn bounds_of(&self, layout: &Layout, name: &str) -> Result<Zone> {
        let mut zone = Zone::default();
        for path in layout.zoned_paths().filter(|path| !path::has_position(path)) {
            if zone.range(path.as_bytes()).is_none()
                && let (Some(min), Some(max)) = tokio::try_join!(self.end(name, path, 1), self.end(name, path, -1))?
            {
                zone.ranges.push(Range { path: path.to_owned(), min, max });
            }
        }
        let rule = &layout.rule;
        let ends = zone
            .range(rule.time_field.as_bytes())
            .map(|range| [&range.min, &range.max].map(|end| rule.time_format.read(end.as_value())));
        if let Some([Some(earliest), Some(latest)]) = ends {
            // What sorts between two readable times is one too.
            return Ok(Zone { times: Some(Times { earliest, latest }), ..zone });
        }
        self.scan(name, [rule.time_field.as_str()].into_iter(), |row| {
            zone.undated |= rule.time_of(row).is_none();
            rule.each_time(row, |time| {
                let times = zone.times.get_or_insert(Times { earliest: time, latest: time });
                (times.earliest, times.latest) = (times.earliest.min(time), times.latest.max(time));
            });
        })
        .await?;
        Ok(zone)
    }

    /// The first sort key of `path` in one direction; none if there is none, or it is too long to keep.
    async fn end(&self, name: &str, path: &str, direction: i32) -> Result<Option<ValueBuf>> {
        let projection = doc! { "_id": 1, "key": doc! { "$meta": "sortKey" } };
        let rows = match self
            .db()?
            .rows(doc! { "find": name, "sort": doc! { path: direction }, "limit": 1, "projection": projection })
            .await
        {
            // Some documents have no sort key, such as those with ambiguous field names in arrays.
            Err(error) if refusal_of(&error).is_some_and(|refusal| matches!(refusal.int("code"), Some(2 | 16746))) => {
                Vec::new()
            }
            rows => rows?,
        };
        let key = rows.first().and_then(|row| row.as_doc().get("key")?.nested()?.values().next());
        Ok(key.filter(|key| key.bytes.len() <= 256).map(ValueBuf::new))
    }
}
