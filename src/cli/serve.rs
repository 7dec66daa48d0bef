//! `mongoroll serve`.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};

use crate::{
    admin::Admin,
    catalog::NewerFormat,
    command::Proxy,
    config::Config,
    roller::Roller,
    server::{Presentation, Server},
    upstream::{Unsupported, Upstream},
};

async fn bind(key: &str, address: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}; change `{key}`"))
}

/// A sidecar starts before its database, so only what waiting cannot mend is an error.
async fn connect_patiently(config: &Config, upstream: Arc<Upstream>) -> Result<Arc<Roller>> {
    loop {
        match super::connect(config, upstream.clone()).await {
            Err(error) if !error.is::<NewerFormat>() && !error.is::<Unsupported>() => {
                tracing::warn!("waiting for the database: {error:#}")
            }
            outcome => return outcome,
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

pub async fn serve(config: &Config, upstream: Arc<Upstream>) -> Result<()> {
    let (listener, metrics) = (bind("listen", &config.listen).await?, bind("metrics", &config.metrics).await?);
    let (admin, metrics_address) = (Admin::install()?, metrics.local_addr()?);
    tokio::spawn(admin.clone().serve(metrics));
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop = std::pin::pin!(async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    });

    let roller = tokio::select! {
        roller = connect_patiently(config, upstream.clone()) => roller?,
        () = &mut stop => return Ok(()),
    };
    let presentation = Presentation::new(config, listener.local_addr()?, &upstream.primary().await.kind)?;
    super::leased(&roller.catalog, async {
        // Reads are served without a lease too, as when the database takes no writes.
        tokio::time::timeout(Duration::from_secs(3), tokio::spawn(roller.clone().reconcile())).await.ok();
        admin.set_ready(roller.clone());
        println!("Connect with {}\nMetrics at http://{metrics_address}/metrics", presentation.connection_string());
        let server = Server::new(Proxy::new(roller.clone()), presentation);
        tokio::select! { () = server.serve(listener, stop) => {}, () = roller.clone().run() => {} }
        roller.quiesce().await;
        Ok(())
    })
    .await
}
