//! `mongoroll serve`.

use std::{net::SocketAddr, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use tokio::{
    net::{TcpListener, lookup_host},
    signal::unix::{SignalKind, signal},
};
use tokio_rustls::TlsAcceptor;

use super::{
    connect,
    exit::{BadConfig, message_of},
};
use crate::{
    admin::Admin,
    catalog::NewerFormat,
    config::Config,
    exec::Proxy,
    roller::{Roller, rules::reconcile},
    server::{Listeners, Presentation, Server},
    upstream::{Unsupported, Upstream, tls},
};

/// How long the start waits to learn that rolling is safe.
const PROOF_WAIT: Duration = Duration::from_secs(1);

async fn bind(key: &str, address: &str) -> Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}; change `{key}`"))
}

/// Waits for the database, since a sidecar can start before it. Only an error that waiting cannot cure ends this.
async fn await_database(config: &Config, upstream: Arc<Upstream>) -> Result<Arc<Roller>> {
    loop {
        match connect::roller(config, upstream.clone()).await {
            Err(error) if !error.is::<NewerFormat>() && !error.is::<Unsupported>() => {
                tracing::warn!("waiting for the database: {}", message_of(&error))
            }
            outcome => return outcome,
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn acceptor(config: &Config) -> Result<Option<TlsAcceptor>> {
    config.tls_cert.as_ref().map(|chain| tls::acceptor(chain, config.tls_key.as_ref().unwrap_or(chain))).transpose()
}

/// The errors with which [`serve`] would refuse the listener's settings, on this host.
pub async fn listener_faults(config: &Config, upstream: &Upstream) -> Vec<anyhow::Error> {
    let (topology, addresses) = (upstream.can().await.topology, lookup_host(&config.listen).await);
    let address = addresses.ok().and_then(|mut addresses| addresses.next());
    let presentation = address.and_then(|address| Presentation::new(config, address, &topology).err());
    presentation.into_iter().chain(acceptor(config).err()).collect()
}

/// Reloads the rules and the certificate from the file. If either cannot be used, both stay as they are.
fn reload(path: &Path, running: &Config, roller: &Arc<Roller>, server: &Server) -> Result<()> {
    let config = Config::load(path)?;
    let can_reload = config.can_replace(running);
    ensure!(can_reload, "only rules and certificates can be reloaded; restart the proxy to change another key");
    server.tls.store(acceptor(&config)?.map(Arc::new));
    roller.rules.replace(config.rules);
    tokio::spawn(reconcile(roller.clone()));
    Ok(())
}

pub async fn serve(path: &Path, config: &Config) -> Result<()> {
    let upstream = connect::upstream(config).await?;
    let (tls, mut hangup) = (acceptor(config).map_err(BadConfig)?, signal(SignalKind::hangup())?);
    let (listener, metrics) = (bind("listen", &config.listen).await?, bind("metrics", &config.metrics).await?);
    let (address, mut members) = (listener.local_addr()?, Vec::new());
    for port in &config.member_ports {
        members.push(bind("member_ports", &SocketAddr::new(address.ip(), *port).to_string()).await?);
    }
    let (admin, metrics_address) = (Admin::install()?, metrics.local_addr()?);
    tokio::spawn(admin.clone().serve(metrics));
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop = std::pin::pin!(async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    });

    let roller = tokio::select! {
        roller = await_database(config, upstream.clone()) => roller?,
        () = &mut stop => return Ok(()),
    };
    // A database that takes no writes holds the proof up. Reads are served meanwhile, and no roll can succeed.
    let mut proof = std::pin::pin!(connect::prove(&roller.catalog).fuse());
    tokio::time::timeout(PROOF_WAIT, &mut proof).await.unwrap_or(Ok(()))?;
    roller.catalog.begin_serving().await;
    let presentation = Presentation::new(config, address, &upstream.can().await.topology).map_err(BadConfig)?;
    let work = async {
        // Reads are served without a lease too, as when the database takes no writes.
        tokio::time::timeout(Duration::from_secs(3), tokio::spawn(reconcile(roller.clone()))).await.ok();
        let (uri, site) =
            (presentation.connection_string(upstream.is_load_balanced()), format!("http://{metrics_address}"));
        admin.set_ready(roller.clone(), uri.clone());
        println!("Connect with {uri}\nStatus at {site}/\nMetrics at {site}/metrics");
        let listeners = Listeners { primary: listener, members };
        let (server, serving) = Server::start(
            Proxy::new(roller.clone(), config.cache_mb << 20),
            presentation,
            listeners,
            tls,
            config,
            stop,
        )?;
        let reloads = async {
            while hangup.recv().await.is_some() {
                match reload(path, config, &roller, &server) {
                    Ok(()) => tracing::info!("reloaded {}", path.display()),
                    Err(error) => tracing::error!("kept the old rules and certificate: {error:#}"),
                }
            }
        };
        tokio::select! {
            () = serving => {},
            () = roller.clone().run() => {},
            () = crate::archive::run(roller.catalog.clone()) => {},
            () = reloads => {},
        }
        roller.quiesce().await;
        Ok(())
    };
    connect::with_lease(&roller.catalog, async {
        tokio::select! {
            outcome = work => outcome,
            Err(unsafe_upstream) = proof => Err(unsafe_upstream),
        }
    })
    .await
}
