//! Measuring a closed period's zone.

use anyhow::Result;
use bson::oid::ObjectId;

use super::{Job, collections::code_of};
use crate::{
    doc,
    model::{Layout, Range, Times, UniqueIndex, Zone, bits_for, hash_key},
    value::{Doc, DocBuf, Tag, Value, ValueBuf, compare, path},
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

pub(super) async fn zone_of(job: &Job<'_>, layout: &Layout, name: &str) -> Result<Zone> {
    let mut zone = bounds_of(job, layout, name).await?;
    let is_comparable = layout.template.collation().is_none();
    let unique = layout.template.unique().iter().filter(|index| needs_filter(layout, &zone, index));
    let mut keys: Vec<_> = unique.map(|index| &index.fields[..]).collect();
    let lookups = layout.rule.lookup_keys.iter().map(std::slice::from_ref);
    let lookups: Vec<_> = lookups.filter(|key| is_comparable && !keys.contains(key)).collect();
    keys.extend(lookups);
    if keys.is_empty() || zone.is_empty() {
        return Ok(zone);
    }
    let mut filters = vec![bits_for(zone.documents as usize); keys.len()];
    let paths: Vec<Vec<_>> = keys.iter().map(|fields| fields.iter().map(String::as_bytes).collect()).collect();
    let fields = path::projection(keys.iter().copied().flatten().map(String::as_str));
    let add_keys = |row: Doc| {
        for (paths, bits) in paths.iter().zip(&mut filters) {
            for key in path::index_keys(row, paths) {
                let key: Vec<_> = key.into_iter().map(|value| value.unwrap_or(Value::NULL)).collect();
                bits.insert_hash(hash_key(&key));
            }
        }
    };
    job.db()?.scan(name, fields, add_keys).await?;
    for (fields, bits) in keys.iter().zip(&filters) {
        zone.filters.push(job.catalog.store_filter(layout, ObjectId::new(), fields, bits).await?);
    }
    Ok(zone)
}

async fn bounds_of(job: &Job<'_>, layout: &Layout, name: &str) -> Result<Zone> {
    let mut zone = Zone { documents: job.db()?.estimate(name).await?, ..Zone::default() };
    for path in layout.ranged_paths().filter(|path| !path::has_position(path)) {
        if zone.range(path.as_bytes()).is_none()
            && let (Some(min), Some(max)) = tokio::try_join!(end(job, name, path, 1), end(job, name, path, -1))?
        {
            zone.ranges.push(Range { path: path.to_owned(), min, max });
        }
    }
    let rule = &layout.rule;
    if let Some(own) = rule.with_own_retention() {
        zone.undated = job.db()?.has_match(name, own.as_doc()).await?;
    }
    let range = zone.range(rule.time_field.as_bytes());
    let ends = range.map(|range| [&range.min, &range.max].map(|end| rule.time_format.read(end.as_value())));
    if let Some([Some(earliest), Some(latest)]) = ends.filter(|_| rule.time_format.is_ordered()) {
        // What sorts between two readable times is one too.
        return Ok(Zone { times: Some(Times { earliest, latest }), ..zone });
    }
    let add_times = |row: Doc| {
        zone.undated |= rule.time_of(row).is_none();
        rule.each_time(row, |time| {
            let times = zone.times.get_or_insert(Times { earliest: time, latest: time });
            (times.earliest, times.latest) = (times.earliest.min(time), times.latest.max(time));
        });
    };
    job.db()?.scan(name, path::projection([rule.time_field.as_str()].into_iter()), add_times).await?;
    Ok(zone)
}

/// The first sort key of `path` in one direction; none if there is none, or it is too long to keep.
async fn end(job: &Job<'_>, name: &str, path: &str, direction: i32) -> Result<Option<ValueBuf>> {
    let has_keys = job.catalog.upstream.can().await.has_sort_keys();
    let sort_key = doc! { "_id": 1, "key": doc! { "$meta": "sortKey" } };
    let projection = if has_keys { sort_key } else { path::projection([path].into_iter()) };
    let find = doc! { "find": name, "sort": doc! { path: direction }, "limit": 1, "projection": projection };
    let rows = match job.db()?.rows(find).await {
        // Some documents have no sort key, such as those with ambiguous field names in arrays.
        Err(error) if matches!(code_of(&error), Some(2 | 16746)) => return Ok(None),
        rows => rows?,
    };
    let key = rows.first().map(DocBuf::as_doc).and_then(|row| match has_keys {
        true => row.get("key")?.nested()?.values().next(),
        false => Some(path::sort_key(row, path.as_bytes(), direction < 0)),
    });
    Ok(key.filter(|key| key.bytes.len() <= 256).map(ValueBuf::new))
}
