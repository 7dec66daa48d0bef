//! Connecting to the database and the catalog.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures_util::{FutureExt, future::join};

use super::exit::BadConfig;
use crate::{catalog::Catalog, config::Config, roller::Roller, upstream::Upstream};

pub async fn upstream(config: &Config) -> Result<Arc<Upstream>> {
    Ok(Arc::new(Upstream::new(&config.upstream, config.max_clock_skew()).await.map_err(BadConfig)?))
}

pub async fn roller(config: &Config, upstream: Arc<Upstream>) -> Result<Arc<Roller>> {
    let catalog = Catalog::open(upstream, &config.catalog, config.lease()).await.context("cannot read the catalog")?;
    Ok(Roller::new(catalog, config.rules.clone()))
}

/// Runs `work` under a lease, and gives the lease up afterwards.
pub async fn with_lease(catalog: &Arc<Catalog>, work: impl Future<Output = Result<()>>) -> Result<()> {
    let outcome = tokio::select! {
        outcome = work => outcome,
        fatal = catalog.clone().keep_lease() => Err(fatal),
        never = catalog.keep_marks() => Err(never),
    };
    // If the database is away, the marks and the lease run out by themselves.
    tokio::time::timeout(Duration::from_secs(2), join(catalog.tend_marks(Duration::ZERO), catalog.resign())).await.ok();
    outcome
}

/// Like [`with_lease`], but `work` starts only once the lease is held.
pub async fn once_leased(catalog: &Arc<Catalog>, work: impl Future<Output = Result<()>>) -> Result<()> {
    with_lease(catalog, catalog.await_lease().then(|_| work)).await
}
