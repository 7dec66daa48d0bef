//! The state of the rolling collections, as `mongoroll status`, the page and the gauges all show it.

mod collection;
mod expiry;
mod report;
mod sizes;
pub mod units;

use anyhow::Result;
use serde::Serialize;

pub use self::{
    collection::{Collection, Period},
    report::COLUMNS,
    sizes::Sizes,
    units::Time,
};
pub use crate::model::Size;
use crate::{catalog::Catalog, model::Format};

/// A holder of a lease: a running proxy, or a subcommand that is changing the catalog.
#[derive(Serialize)]
pub struct Proxy {
    pub id: String,
    pub started: Time,
    pub renewed: Time,
}

/// What the operator should know of a catalog of this format, if anything.
pub fn format_notice(format: Format) -> Option<String> {
    (format < Format::NEWEST).then(|| {
        format!(
            "The catalog has {format}, so older proxies, which lack this version's safeguards, can still use it, \
             and grouped retryable inserts, the cache, automatic key filters, delete events for expiry, retention by \
             class, `max_size`, `direct_view` and Parquet copies are off. \
             Once none is left, run `mongoroll apply --upgrade`."
        )
    })
}

/// Oldest first.
pub async fn live_proxies(catalog: &Catalog) -> Result<Vec<Proxy>> {
    let (now, mut leases) = (catalog.upstream.moment().shown, catalog.leases().await?);
    leases.sort_by_key(|lease| lease.id);
    let proxies = leases.iter().filter(|lease| lease.looks_live(now)).map(|lease| Proxy {
        id: lease.id.to_hex(),
        started: Time(lease.id.timestamp().timestamp_millis()),
        renewed: Time(lease.renewed.timestamp_millis()),
    });
    Ok(proxies.collect())
}
