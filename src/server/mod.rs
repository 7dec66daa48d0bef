//! The listener and its connections.

mod clients;
mod connection;
mod hello;
mod metering;
mod ports;
mod secondary;

use std::{io, sync::Arc, time::Duration};

use arc_swap::ArcSwapOption;
use tokio::{net::TcpListener, sync::mpsc};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::hello::Presentation;
use self::{clients::Clients, metering::RequestMetrics, ports::Accepted, secondary::CursorHosts};
use crate::{config::Config, exec::Proxy};

/// How long requests in flight may take once the proxy is told to stop.
const DRAIN_LIMIT: Duration = Duration::from_secs(20);

/// How many connections beyond the limit are being told why; more are closed at once.
const MOST_REFUSALS: usize = 64;

/// The sockets on which the proxy listens for clients.
pub struct Listeners {
    pub primary: TcpListener,
    /// Those of `member_ports`.
    pub members: Vec<TcpListener>,
}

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
    /// The server, and the work of serving until `stop` completes and the requests in flight have ended.
    pub fn start<Stop: Future<Output = ()>>(
        proxy: Proxy,
        mut presentation: Presentation,
        listeners: Listeners,
        tls: Option<TlsAcceptor>,
        config: &Config,
        stop: Stop,
    ) -> io::Result<(Arc<Self>, impl Future<Output = ()> + use<Stop>)> {
        let (sender, accepted) = mpsc::channel(1);
        if !proxy.catalog.upstream.is_direct {
            presentation.open_ports(listeners.primary.local_addr()?, listeners.members, sender.clone());
        }
        let tls = ArcSwapOption::from_pointee(tls);
        proxy.catalog.upstream.budget.set_limit(config.max_buffered_mb << 20);
        let server = Arc::new(Server {
            proxy,
            presentation,
            tls,
            max_connections: config.max_connections,
            metrics: RequestMetrics::new(config.slow_request()),
            clients: Clients::default(),
            cursor_hosts: CursorHosts::default(),
            stopping: CancellationToken::new(),
        });
        let listen = async move {
            tokio::select! { () = ports::accept(&listeners.primary, None, sender) => {}, () = stop => {} }
        };
        Ok((server.clone(), server.serve(accepted, listen)))
    }

    async fn serve(self: Arc<Self>, mut accepted: mpsc::Receiver<Accepted>, listen: impl Future<Output = ()>) {
        let (connections, refusals) = (TaskTracker::new(), TaskTracker::new());
        let accept = async {
            while let Some((connection, destination)) = accepted.recv().await {
                match connection {
                    Ok((stream, peer)) if connections.len() >= self.max_connections => {
                        metrics::counter!("mongoroll_connections_refused_total").increment(1);
                        tracing::warn!(%peer, "closed a new connection: `max_connections` is reached");
                        if refusals.len() < MOST_REFUSALS {
                            let refusal = connection::refuse(self.clone(), stream);
                            refusals.spawn(tokio::time::timeout(Duration::from_secs(1), refusal));
                        }
                    }
                    Ok((stream, peer)) => {
                        drop(connections.spawn(connection::serve(self.clone(), stream, peer, destination)))
                    }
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
        tokio::select! { () = accept => {}, () = housekeep => {}, () = listen => {} }
        drop(accepted);
        self.presentation.ports.iter().for_each(|ports| ports.assign(&[]));
        self.stopping.cancel();
        connections.close();
        tokio::time::timeout(DRAIN_LIMIT, connections.wait()).await.ok();
    }
}
