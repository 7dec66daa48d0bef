//! The figures in a scrape that only the database knows. A scrape takes the last ones and asks for
//! new ones, so it never waits, and a proxy that nobody scrapes asks nothing.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Result;
use arc_swap::ArcSwap;
use tokio::sync::Notify;

use super::status::{Size, Sizes};
use crate::{
    catalog::Catalog,
    model::{Namespace, SchemaConflicts},
};

const PAUSE: Duration = Duration::from_secs(5);
/// How many periods one round measures, which paces the first pass over a large catalog.
const PERIODS_PER_ROUND: usize = 250;

#[derive(Default)]
pub struct Findings {
    pub proxies: Option<usize>,
    /// Empty on all but the oldest live proxy, so that fifty proxies cost the database no more than one.
    pub sizes: HashMap<Namespace, Size>,
    pub conflicts: HashMap<Namespace, SchemaConflicts>,
}

#[derive(Default)]
pub struct Survey {
    findings: ArcSwap<Findings>,
    wanted: Notify,
}

impl Survey {
    pub fn latest(&self) -> Arc<Findings> {
        self.wanted.notify_one();
        self.findings.load_full()
    }

    pub async fn run(&self, catalog: &Catalog, sizes: &Sizes) {
        loop {
            self.wanted.notified().await;
            let findings = find_out(catalog, sizes).await.unwrap_or_else(|error| {
                tracing::debug!("cannot measure the collections: {error:#}");
                Findings::default()
            });
            self.findings.store(Arc::new(findings));
            tokio::time::sleep(PAUSE).await;
        }
    }
}

async fn find_out(catalog: &Catalog, sizes: &Sizes) -> Result<Findings> {
    let proxies = catalog.live_proxies().await?;
    let mut layouts = Vec::new();
    if proxies.iter().all(|id| *id >= catalog.id) {
        layouts.extend(catalog.snapshot().layouts().cloned());
        sizes.refresh(&catalog.upstream, &layouts, PERIODS_PER_ROUND).await?;
    }
    let totals = layouts.iter().filter_map(|layout| Some((layout.namespace.clone(), sizes.total(layout)?)));
    Ok(Findings { proxies: Some(proxies.len()), sizes: totals.collect(), conflicts: catalog.schema_conflicts().await? })
}
