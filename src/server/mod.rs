//! The listener and its connections.

mod clients;
mod connection;
mod hello;
mod metering;
mod secondary;

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwapOption;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::hello::Presentation;
use self::{clients::Clients, metering::RequestMetrics, secondary::CursorHosts};
use crate::{config::Config, exec::Proxy};

/// How long requests in flight may take once the proxy is told to stop.
const DRAIN_LIMIT: Duration = Duration::from_secs(20);

/// How many connections beyond the limit are being told why; more are closed at once.
const MOST_REFUSALS: usize = 64;

pub struct Server {
    proxy: Proxy,
    presentation: Presentation,
    /// Replaced when the certificate is reloaded; open connections keep theirs.
    pub tls: ArcSwapOption<TlsAcceptor>,
    max_connections: usize,
    metrics: RequestMetrics,
    clients: Clients,
    cursor_hosts: CursorHosts,
    stopping: CancellationToken,
}

impl Server {
    pub fn new(proxy: Proxy, presentation: Presentation, tls: Option<TlsAcceptor>, config: &Config) -> Arc<Self> {
        let tls = ArcSwapOption::from_pointee(tls);
        proxy.catalog.upstream.budget.set_limit(config.max_buffered_mb << 20);
        Arc::new(Server {
            proxy,
            presentation,
            tls,
            max_connections: config.max_connections,
            metrics: RequestMetrics::new(config.slow_request()),
            clients: Clients::default(),
            cursor_hosts: CursorHosts::default(),
            stopping: CancellationToken::new(),
        })
    }

    /// Serves until `stop` completes, and then lets requests in flight finish.
    pub async fn serve(self: Arc<Self>, listener: TcpListener, stop: impl Future<Output = ()>) {
        let (connections, refusals) = (TaskTracker::new(), TaskTracker::new());
        let accept = async {
            loop {
                match listener.accept().await {
                    Ok((stream, peer)) if connections.len() >= self.max_connections => {
                        metrics::counter!("mongoroll_connections_refused_total").increment(1);
                        tracing::warn!(%peer, "closed a new connection: `max_connections` is reached");
                        if refusals.len() < MOST_REFUSALS {
                            let refusal = connection::refuse(self.clone(), stream);
                            refusals.spawn(tokio::time::timeout(Duration::from_secs(1), refusal));
                        }
                    }
                    Ok((stream, peer)) => drop(connections.spawn(connection::serve(self.clone(), stream, peer))),
                    Err(error) => {
                        tracing::warn!("cannot accept a connection: {error}");
                        tokio::time::sleep(Duration::from_millis(100)).await;
                    }
                }
            }
        };
        let housekeep = async {
            loop {
                self.clients.expire(self.proxy.catalog.lease_length());
                self.proxy.expire(|client| self.clients.has(client));
                self.cursor_hosts.expire();
                metrics::gauge!("mongoroll_buffered_bytes").set(self.proxy.catalog.upstream.budget.used() as f64);
                metrics::gauge!("mongoroll_connections").set(connections.len() as f64);
                metrics::gauge!("mongoroll_cursors").set(self.proxy.cursors.count() as f64);
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! { () = accept => {}, () = housekeep => {}, () = stop => {} }
        drop(listener);
        self.stopping.cancel();
        connections.close();
        tokio::time::timeout(DRAIN_LIMIT, connections.wait()).await.ok();
    }
}
