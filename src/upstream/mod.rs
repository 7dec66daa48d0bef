//! The database: where it is, what time it has, and the two ways to talk to it.
//!
//! A client's commands run on that client's own [`Link`], under its own rights. [`Upstream::run`]
//! and the like use the proxy's rights, and serve only the catalog and the roller.

mod address;
mod backoff;
mod budget;
mod capabilities;
mod clock;
mod control;
mod distance;
mod elections;
mod envelope;
mod exchange;
mod hits;
mod link;
mod login;
mod pool;
mod probe;
mod proof;
mod reads;
mod replies;
pub mod request;
mod retry_proof;
mod socket;
mod stage_limit;
mod statement_ids;
pub mod tls;
mod transactions;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Result;
use arc_swap::ArcSwap;
use mongodb::{
    Client, ServerType,
    event::{EventHandler, sdam::SdamEvent},
    options::{ReadPreference, SelectionCriteria, ServerAddress, Tls},
};
use tokio::sync::watch;

pub use self::{
    address::parse_address,
    budget::{Budget, Charge, LARGE},
    capabilities::{Capabilities, Topology},
    clock::{ClockDoubt, Jump, uptime},
    control::refusal_of,
    elections::ElectedPrimary,
    envelope::{CONCERN_WAIT, Role, backend_concern, shortened_concern},
    exchange::{Exchange, Fault, accepted},
    link::{Link, Usage},
    pool::tag_sets,
    probe::{Unsupported, with_cause},
    request::{Kind, Request},
    socket::{Received, Socket},
    statement_ids::refused_document,
};
use self::{backoff::Backoff, capabilities::Engine, clock::Judge, elections::Elections, pool::Pool};
use crate::value::Millis;

/// The field of a client's metadata by which the database's listings show that it came through a proxy.
pub const VIA: &str = "mongoroll";

/// How many of the proxy's own connections are for commands that go to many periods at once.
pub const SPARE_CONNECTIONS: usize = 64;

/// One server of the deployment.
#[derive(Clone, PartialEq, Eq)]
pub struct Member {
    address: ServerAddress,
    pub is_secondary: bool,
    pub can: Capabilities,
}

impl Member {
    pub fn is(&self, other: &Member) -> bool {
        self.address == other.address
    }

    pub fn name(&self) -> String {
        self.address.to_string()
    }

    #[cfg(test)]
    pub fn any() -> Member {
        Member { address: ServerAddress::default(), is_secondary: false, can: Capabilities::replica_set() }
    }

    pub fn as_secondary(&self) -> Member {
        Member { is_secondary: true, ..self.clone() }
    }

    /// The member of the same set at `address`, taken for a secondary.
    pub fn peer(&self, address: &str) -> std::io::Result<Member> {
        Ok(Member { address: ServerAddress::parse(address).map_err(std::io::Error::other)?, ..self.as_secondary() })
    }

    /// What makes the driver send a command here.
    pub fn selected(&self) -> SelectionCriteria {
        let address = self.address.clone();
        SelectionCriteria::Predicate(Arc::new(move |server| *server.address() == address))
    }
}

pub struct Upstream {
    client: Client,
    /// Behind a load balancer each socket may lead to another router, so a transaction must keep to one.
    one_socket: Option<Client>,
    /// For a load balancer, which nobody monitors.
    wire_version: OnceLock<i32>,
    /// The last server known to take writes.
    primary: watch::Receiver<Option<Member>>,
    pub elections: Arc<Elections>,
    tls: Option<tokio_rustls::TlsConnector>,
    clock: ArcSwap<Judge>,
    engine: OnceLock<Engine>,
    pool: Pool,
    quickest_answers: dashmap::DashMap<ServerAddress, Arc<distance::QuickestAnswer>>,
    pub budget: Arc<Budget>,
    retry_proof: retry_proof::RetryProof,
    /// The sessions of [`Upstream::transact`] by their `Events`, each with its last transaction's number.
    own_sessions: tokio::sync::Mutex<[Option<(mongodb::ClientSession, i64)>; 3]>,
    /// The proxy has no credentials, so it has no right that a client lacks.
    pub is_anonymous: bool,
    /// The connection string allows only the one server that it names.
    pub is_direct: bool,
}

impl Upstream {
    /// Starts watching the deployment. The database need not be up yet.
    pub async fn new(connection_string: &str, max_clock_skew: Duration) -> Result<Self> {
        let mut options = address::options_of(connection_string).await?;
        let tls = match &options.tls {
            Some(Tls::Enabled(options)) => Some(tls::connector(options)?),
            _ => None,
        };
        let (found, primary) = watch::channel(None);
        let elections = Arc::<Elections>::default();
        let counted = elections.clone();
        options.sdam_event_handler = Some(EventHandler::callback(move |event| follow(&found, &counted, &event)));
        options.app_name = Some("mongoroll".into());
        options.selection_criteria = Some(ReadPreference::Primary.into());
        options.server_selection_timeout = Some(Duration::from_secs(5));
        // A server that has answered with an error of its state is not used until the next heartbeat.
        options.heartbeat_freq.get_or_insert(Duration::from_secs(2));
        options.max_pool_size = Some(32 + SPARE_CONNECTIONS as u32);
        options.max_connecting.get_or_insert(32);
        options.max_idle_time.get_or_insert(Duration::from_secs(300));
        (options.read_concern, options.write_concern) = (None, None);
        let is_anonymous = options.credential.is_none();
        let is_load_balanced = options.load_balanced == Some(true);
        let mut one_socket = options.clone();
        (one_socket.max_pool_size, one_socket.min_pool_size) = (Some(1), None);
        Ok(Upstream {
            one_socket: is_load_balanced.then(|| Client::with_options(one_socket)).transpose()?,
            wire_version: OnceLock::new(),
            pool: Pool::new(options.credential.clone()),
            quickest_answers: Default::default(),
            engine: OnceLock::new(),
            budget: Arc::default(),
            retry_proof: Default::default(),
            is_direct: options.direct_connection == Some(true),
            client: Client::with_options(options)?,
            primary,
            elections,
            tls,
            clock: ArcSwap::from_pointee(Judge::new(max_clock_skew.as_millis() as Millis)),
            own_sessions: Default::default(),
            is_anonymous,
        })
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn is_load_balanced(&self) -> bool {
        self.one_socket.is_some()
    }

    /// The last server known to take writes; waits until there has been one.
    pub async fn primary(&self) -> Member {
        self.primary_where(|_| true).await
    }

    /// Waits until another server than `old` takes writes.
    pub async fn successor(&self, old: &Member) -> Member {
        self.primary_where(|new| new.address != old.address).await
    }

    async fn primary_where(&self, wanted: impl Fn(&Member) -> bool) -> Member {
        let is_wanted = |primary: &Option<Member>| primary.as_ref().is_some_and(&wanted);
        let found = self.primary.clone().wait_for(is_wanted).await.ok().and_then(|found| found.clone());
        let Some(mut primary) = found else { return std::future::pending().await };
        primary.can.engine = self.engine.get().copied().unwrap_or_default();
        primary.can.wire_version = self.wire_version.get().copied().unwrap_or(primary.can.wire_version);
        primary
    }

    pub async fn can(&self) -> Capabilities {
        self.primary().await.can
    }
}

fn follow(found: &watch::Sender<Option<Member>>, elections: &Elections, event: &SdamEvent) {
    let SdamEvent::TopologyDescriptionChanged(change) = event else { return };
    let servers = change.new_description.servers();
    let writable = servers.values().filter_map(|server| {
        let topology = match server.server_type() {
            ServerType::Standalone => Topology::Standalone,
            ServerType::RsPrimary => Topology::ReplicaSet(server.replica_set_name()?.into()),
            ServerType::Mongos | ServerType::LoadBalancer => Topology::Router,
            _ => return None,
        };
        let can =
            Capabilities { topology, wire_version: server.max_wire_version().unwrap_or(0), engine: Engine::default() };
        Some(Member { address: server.address().clone(), is_secondary: false, can })
    });
    // Of several routers, the one in use stays for as long as it answers: its cursors and transactions are there.
    let writable: Vec<_> = writable.collect();
    found.send_if_modified(|known| {
        let must_change = !writable.is_empty() && known.as_ref().is_none_or(|known| !writable.contains(known));
        if must_change {
            if known.as_ref().is_some_and(|known| !known.can.is_router()) {
                elections.note();
            }
            *known = writable.first().cloned();
        }
        must_change
    });
}
