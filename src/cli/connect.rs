//! Connecting to the database and the catalog.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures_util::{FutureExt, future::join};

use super::exit::BadConfig;
use crate::{
    catalog::Catalog,
    config::Config,
    roller::Roller,
    upstream::{Unsupported, Upstream, with_cause},
};

pub async fn upstream(config: &Config) -> Result<Arc<Upstream>> {
    Ok(Arc::new(Upstream::new(&config.upstream, config.max_clock_skew()).await.map_err(BadConfig)?))
}

pub async fn roller(config: &Config, upstream: Arc<Upstream>) -> Result<Arc<Roller>> {
    let catalog = Catalog::open(upstream, &config.catalog, config.lease()).await;
    Ok(Roller::new(catalog.context("cannot read the catalog").map_err(with_cause)?, config.rules.clone()))
}

/// Fails if the upstream proves unsafe for rolling. Tries for as long as it takes to learn that, or the opposite.
pub async fn prove(catalog: &Catalog) -> Result<()> {
    let mut pause = Duration::from_millis(250);
    loop {
        match catalog.upstream.prove(catalog.name()).await {
            Err(error) if !error.is::<Unsupported>() => {
                tracing::info!("cannot yet test that the database enforces validators: {error:#}")
            }
            outcome => return outcome,
        }
        tokio::time::sleep(pause).await;
        pause = (2 * pause).min(Duration::from_secs(60));
    }
}

/// [`prove`] for a subcommand, which goes on if the proof is only held up: its own writes then say what by.
pub async fn prove_if_possible(catalog: &Catalog) -> Result<()> {
    match tokio::time::timeout(Duration::from_secs(5), catalog.upstream.prove(catalog.name())).await {
        Ok(Err(error)) if error.is::<Unsupported>() => Err(error),
        _ => Ok(()),
    }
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

/// Like [`with_lease`], but `work` starts only once the lease is held, and not on an upstream that is unsafe.
pub async fn once_leased(catalog: &Arc<Catalog>, work: impl Future<Output = Result<()>>) -> Result<()> {
    prove_if_possible(catalog).await?;
    with_lease(catalog, catalog.await_lease().then(|_| work)).await
}
