//! The database: where it is, what time it has, and the two ways to talk to it.
//!
//! A client's commands run on that client's own [`Link`], under its own rights. [`Upstream::run`]
//! and its kin use the proxy's rights, and serve only the catalog and the roller.

mod clock;
mod control;
mod exchange;
mod link;
mod request;
mod socket;
pub mod tls;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mongodb::{
    Client, ServerType,
    event::{EventHandler, sdam::SdamEvent},
    options::{ClientOptions, ReadPreference, ServerAddress, Tls},
};
use tokio::sync::watch;

use self::clock::Clock;
pub use self::{
    control::refusal_of,
    exchange::{Exchange, Fault, Role, accepted},
    link::{Link, OWN_TRANSACTIONS, Usage},
    request::Request,
    socket::Socket,
};
use crate::value::Millis;

/// The field of a client's metadata by which the database's listings show that it came through a proxy.
pub const VIA: &str = "mongoroll";

/// MongoDB 5.0.
const OLDEST_WIRE_VERSION: i32 = 13;

#[derive(Debug, thiserror::Error)]
#[error("the upstream is {0}, which this version does not support")]
pub struct Unsupported(&'static str);

/// The server that takes writes, and what it can do.
#[derive(Clone, PartialEq, Eq)]
pub struct Primary {
    address: ServerAddress,
    pub kind: Kind,
    wire_version: i32,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Kind {
    Standalone,
    ReplicaSet(String),
    Router,
}

impl Primary {
    pub fn has_transactions(&self) -> bool {
        self.kind != Kind::Standalone
    }

    pub fn is_router(&self) -> bool {
        self.kind == Kind::Router
    }

    /// The most bytes in the name of a collection of `db`.
    pub fn longest_name(&self, db: &str) -> usize {
        (if self.is_router() { 235_usize } else { 255 }).saturating_sub(db.len() + 1)
    }

    /// Whether `drop` can be told which collection it is meant for (6.0).
    pub fn drops_by_uuid(&self) -> bool {
        self.wire_version >= 17
    }

    /// Whether the `bulkWrite` command exists (8.0).
    pub fn has_bulk_write(&self) -> bool {
        self.wire_version >= 25
    }

    /// Whether a duplicate key's message says that a string is a collation key (7.0).
    pub fn names_collation_keys(&self) -> bool {
        self.wire_version >= 21
    }
}

pub struct Upstream {
    client: Client,
    /// The last server known to take writes.
    primary: watch::Receiver<Option<Primary>>,
    tls: Option<tokio_rustls::TlsConnector>,
    clock: Clock,
    /// The session of [`Upstream::run_unseen`], and its last transaction's number.
    unseen: tokio::sync::Mutex<Option<(mongodb::ClientSession, i64)>>,
    /// The proxy has no credentials, so it has no right that a client lacks.
    pub is_anonymous: bool,
}

impl Upstream {
    /// Starts watching the deployment. The database need not be up yet.
    pub async fn new(connection_string: &str) -> Result<Self> {
        let mut options = ClientOptions::parse(connection_string)
            .await
            .map_err(|error| *error.kind)
            .context("`upstream` is not a MongoDB connection string")?;
        let tls = match &options.tls {
            Some(Tls::Enabled(options)) => Some(tls::connector(options)?),
            _ => None,
        };
        let (found, primary) = watch::channel(None);
        options.sdam_event_handler = Some(EventHandler::callback(move |event| follow(&found, &event)));
        options.app_name = Some("mongoroll".into());
        options.selection_criteria = Some(ReadPreference::Primary.into());
        options.server_selection_timeout = Some(Duration::from_secs(5));
        // A server that has answered with an error of its state is not used until the next heartbeat.
        options.heartbeat_freq.get_or_insert(Duration::from_secs(2));
        options.max_pool_size = Some(32);
        (options.read_concern, options.write_concern) = (None, None);
        let is_anonymous = options.credential.is_none();
        Ok(Upstream {
            client: Client::with_options(options)?,
            primary,
            tls,
            clock: Clock::new(),
            unseen: Default::default(),
            is_anonymous,
        })
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The last server known to take writes; waits until there has been one.
    pub async fn primary(&self) -> Primary {
        self.primary_where(|_| true).await
    }

    /// Waits until another server than `old` takes writes.
    pub async fn successor(&self, old: &Primary) -> Primary {
        self.primary_where(|new| new.address != old.address).await
    }

    async fn primary_where(&self, wanted: impl Fn(&Primary) -> bool) -> Primary {
        let mut primary = self.primary.clone();
        let found = primary
            .wait_for(|primary| primary.as_ref().is_some_and(&wanted))
            .await
            .ok()
            .and_then(|found| found.clone());
        match found {
            Some(primary) => primary,
            None => std::future::pending().await,
        }
    }

    /// Refuses a deployment on which the promises would not hold.
    pub async fn check_supported(&self) -> Result<()> {
        let primary = tokio::time::timeout(Duration::from_secs(5), self.primary()).await;
        let primary = primary.context("no server in `upstream` takes writes; name the whole replica set")?;
        ensure!(primary.wire_version >= OLDEST_WIRE_VERSION, Unsupported("MongoDB before 5.0"));
        Ok(())
    }

    /// The upstream's time.
    pub fn now(&self) -> Millis {
        self.clock.now()
    }
}

fn follow(found: &watch::Sender<Option<Primary>>, event: &SdamEvent) {
    let SdamEvent::TopologyDescriptionChanged(change) = event else { return };
    let writable = change.new_description.servers().into_values().find_map(|server| {
        let kind = match server.server_type() {
            ServerType::Standalone => Kind::Standalone,
            ServerType::RsPrimary => Kind::ReplicaSet(server.replica_set_name()?.to_owned()),
            ServerType::Mongos => Kind::Router,
            _ => return None,
        };
        Some(Primary { address: server.address().clone(), kind, wire_version: server.max_wire_version()? })
    });
    if writable.is_some() {
        found.send_if_modified(|known| std::mem::replace(known, writable.clone()) != writable);
    }
}
