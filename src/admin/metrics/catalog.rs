//! Gauges of the catalog. They are written afresh for each scrape, so none outlives its collection.

use super::text;
use crate::admin::{running::Running, status::Collection};

pub fn write(out: &mut String, running: &Running) {
    let (catalog, findings, overview) = (&running.roller.catalog, running.findings(), running.last_overview());
    if let Some(read) = &findings.overview {
        text::family(out, "mongoroll_proxies", "gauge", "Proxies that have a lease on the catalog.");
        text::sample(out, "mongoroll_proxies", [], read.proxies.len());
    }
    let (snapshot, clock) = (catalog.snapshot(), catalog.clock());
    let now = clock.now;
    let collections: Vec<_> =
        snapshot.layouts().map(|layout| Collection::new(layout, &clock, running.surveyed_sizes(), &overview)).collect();
    let meaning = "1 for each cause that keeps a collection from rolling, expiring or being archived.";
    text::family(out, "mongoroll_obstacle", "gauge", meaning);
    let mut obstacle = |namespace: &str, cause| {
        text::sample(out, "mongoroll_obstacle", [("namespace", namespace), ("cause", cause)], 1);
    };
    for Collection { namespace, obstacles, .. } in &collections {
        obstacles.iter().for_each(|notice| obstacle(namespace.as_str(), notice.cause));
    }
    for waiting in running.roller.rules.waiting() {
        obstacle(waiting.namespace.as_str(), if waiting.needs_apply() { "needs_apply" } else { "rule_refused" });
    }
    let undated = "mongoroll_collection_undated_ratio";
    text::family(out, undated, "gauge", "The share of documents that have no readable time, and so never expire.");
    for collection in &collections {
        if let Some(found) = collection.undated {
            text::sample(out, undated, [("namespace", collection.namespace.as_str())], found.count.share());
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
    gauge("mongoroll_periods", "Periods of a rolling collection.", &|of| Some(of.periods.len() as i64));
    gauge("mongoroll_period_limit_reached", "1 while max_periods keeps a collection from rolling.", &|of| {
        Some(of.period_limit_reached.into())
    });
    gauge("mongoroll_paused", "1 while an operator has stopped destruction.", &|of| Some(of.paused.into()));
    gauge("mongoroll_needs_repair", "1 while the periods differ from the catalog.", &|of| {
        Some(of.needs_repair.is_some().into())
    });
    gauge("mongoroll_schema_conflicts", "Changes made on a direct connection that could not be applied.", &|of| {
        Some(overview.conflicts.get(of.namespace).map_or(0, |conflicts| conflicts.notices().len() as i64))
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
    gauge("mongoroll_collection_documents", "Documents stored, expired or not.", &|of| Some(of.size?.documents));
    gauge("mongoroll_collection_data_bytes", "Their size, uncompressed.", &|of| Some(of.size?.data_bytes));
    gauge("mongoroll_collection_disk_bytes", "Storage used by periods and indexes.", &|of| Some(of.size?.disk_bytes));
    gauge("mongoroll_next_drop_disk_bytes", "Storage that the next drop frees.", &|of| {
        of.size.and(of.next_drop_disk_bytes)
    });
    gauge("mongoroll_size_age_seconds", "The age of the oldest figure in a collection's sizes.", &|of| {
        of.size.and(of.measured_at).map(|measured| measured.seconds_until(now))
    });
}
