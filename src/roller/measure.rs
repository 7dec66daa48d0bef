//! Measuring a closed period's zone.

use std::time::Duration;

use anyhow::Result;
use futures_util::TryStreamExt;

use super::Job;
use crate::{
    doc,
    route::{Layout, Range, Times, Zone},
    upstream::refusal_of,
    value::{ValueBuf, path},
};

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
        let scan = doc! { "find": name, "projection": doc! { (path::root(&rule.time_field)): 1 }, "batchSize": 10_000 };
        let mut rows = std::pin::pin!(self.catalog.upstream.stream(self.namespace.db(), scan).await?);
        while let Some(row) = rows.try_next().await? {
            zone.undated |= rule.time_of(row.as_doc()).is_none();
            rule.each_time(row.as_doc(), |time| {
                let times = zone.times.get_or_insert(Times { earliest: time, latest: time });
                (times.earliest, times.latest) = (times.earliest.min(time), times.latest.max(time));
            });
            tokio::task::coop::consume_budget().await;
        }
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
