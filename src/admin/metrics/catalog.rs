//! Gauges of the catalog. They are written afresh for each scrape, so none outlives its collection.

use super::text;
use crate::{
    admin::{status::Collection, survey::Findings},
    catalog::Catalog,
};

pub fn write(out: &mut String, catalog: &Catalog, findings: &Findings) {
    if let Some(proxies) = findings.proxies {
        text::family(out, "mongoroll_proxies", "gauge", "Proxies that have a lease on the catalog.");
        text::sample(out, "mongoroll_proxies", [], proxies);
    }
    let (snapshot, clock) = (catalog.snapshot(), catalog.clock());
    let now = clock.now;
    let collections: Vec<_> = snapshot.layouts().map(|layout| Collection::unmeasured(layout, &clock)).collect();
    let meaning = "1 for each cause that keeps a collection from rolling or expiring.";
    text::family(out, "mongoroll_obstacle", "gauge", meaning);
    for Collection { namespace, obstacles, .. } in &collections {
        for obstacle in obstacles {
            text::sample(
                out,
                "mongoroll_obstacle",
                [("namespace", namespace.as_str()), ("cause", obstacle.label())],
                1,
            );
        }
    }
    let mut gauge = |name: &str, meaning: &str, read: &dyn Fn(&Collection) -> Option<i64>| {
        text::family(out, name, "gauge", meaning);
        for collection in &collections {
            if let Some(value) = read(collection) {
                text::sample(out, name, [("namespace", collection.namespace.as_str())], value);
            }
        }
    };
    let size = |of: &Collection| findings.sizes.get(of.namespace);
    gauge("mongoroll_periods", "Periods of a rolling collection.", &|of| Some(of.periods.len() as i64));
    gauge("mongoroll_period_limit_reached", "1 while max_periods keeps a collection from rolling.", &|of| {
        Some(of.period_limit_reached.into())
    });
    gauge("mongoroll_paused", "1 while an operator has stopped destruction.", &|of| Some(of.paused.into()));
    gauge("mongoroll_needs_repair", "1 while the periods differ from the catalog.", &|of| {
        Some(of.needs_repair.is_some().into())
    });
    gauge("mongoroll_schema_conflicts", "Changes made on a direct connection that could not be applied.", &|of| {
        Some(findings.conflicts.get(of.namespace).map_or(0, |conflicts| conflicts.notices().len() as i64))
    });
    gauge("mongoroll_drop_overdue_seconds", "How long the most overdue period has waited to be dropped.", &|of| {
        Some(of.overdue_seconds)
    });
    gauge("mongoroll_retention_seconds", "How long the rule and max_size keep a document.", &|of| {
        of.kept_since.or(of.edge).map(|edge| edge.seconds_until(now))
    });
    gauge("mongoroll_collection_age_seconds", "Time since the start of the oldest period.", &|of| {
        of.oldest.map(|oldest| oldest.seconds_until(now).max(0))
    });
    gauge("mongoroll_collection_documents", "Documents stored, expired or not.", &|of| Some(size(of)?.documents));
    gauge("mongoroll_collection_data_bytes", "Their size, uncompressed.", &|of| Some(size(of)?.data_bytes));
    gauge("mongoroll_collection_disk_bytes", "Storage used by periods and indexes.", &|of| Some(size(of)?.disk_bytes));
}
