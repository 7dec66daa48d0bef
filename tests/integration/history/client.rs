//! A client that retries as a driver does, but through the next proxy and until it has an answer.

use std::time::{Duration, Instant};

use bson::{Document, doc};
use mongodb::options::Credential;

use crate::fixture::{Reply, Scene, Wire, code, new_session_id};

/// Longer than any outage that a run causes.
const GIVE_UP: Duration = Duration::from_secs(40);
const BACKOFF: Duration = Duration::from_millis(20);

/// Where the clients of a run connect.
#[derive(Clone)]
pub struct Target {
    pub addresses: Vec<String>,
    pub database: String,
    pub retryable_writes: bool,
    login: Option<Credential>,
}

impl Target {
    pub fn new(scene: &Scene, addresses: Vec<String>) -> Self {
        let (retryable_writes, login) = (scene.upstream.set_name().is_some(), scene.upstream.external_login());
        Self { addresses, database: scene.name().into(), retryable_writes, login }
    }

    async fn connect(&self, proxy: usize) -> std::io::Result<Wire> {
        let mut wire = Wire::connect(&self.addresses[proxy], &self.database).await?;
        if let Some(login) = &self.login {
            wire.log_in(login).await?;
        }
        Ok(wire)
    }
}

pub struct Client {
    target: Target,
    home: usize,
    wires: Vec<Option<Wire>>,
    /// How long to wait for one proxy before trying the next.
    patience: Duration,
    session: Document,
    txn_number: i64,
}

impl Client {
    /// Every request goes first to the proxy at position `home`. An impatient client abandons a
    /// paused proxy, which still runs the request when it wakes; only retryable writes allow that.
    pub fn new(target: &Target, home: usize, impatient: bool) -> Self {
        Self {
            target: target.clone(),
            home,
            wires: target.addresses.iter().map(|_| None).collect(),
            patience: if impatient && target.retryable_writes { Duration::from_millis(900) } else { GIVE_UP / 2 },
            session: new_session_id(),
            txn_number: 0,
        }
    }

    pub async fn read(&mut self, command: Document) -> Document {
        self.persist(command, |reply| reply.code().is_some_and(|code| code::RETRYABLE.contains(&code))).await
    }

    pub async fn write(&mut self, mut command: Document) -> Document {
        if self.target.retryable_writes {
            self.txn_number += 1;
            command.extend(
                doc! { "lsid": &self.session, "txnNumber": self.txn_number, "writeConcern": { "w": "majority" } },
            );
        }
        self.write_as_given(command).await
    }

    /// For a write that has its session and number already.
    pub async fn write_as_given(&mut self, command: Document) -> Document {
        self.persist(command, |reply| reply.has_label("RetryableWriteError")).await
    }

    /// Sends a write that no driver would retry, such as an `updateMany`. None if the connection fails.
    pub async fn write_once(&mut self, mut command: Document) -> Option<Document> {
        if self.target.retryable_writes {
            command.insert("writeConcern", doc! { "w": "majority" });
        }
        let reply = tokio::time::timeout(GIVE_UP, self.attempt(self.home, command.clone())).await;
        reply.unwrap_or_else(|_| panic!("no answer to {command} in {GIVE_UP:?}"))
    }

    async fn persist(&mut self, command: Document, retryable: fn(&Document) -> bool) -> Document {
        let deadline = Instant::now() + GIVE_UP;
        let mut proxy = self.home;
        loop {
            let reply = tokio::time::timeout(self.patience, self.attempt(proxy, command.clone())).await;
            // Sent again, a write that cannot be retried would apply twice.
            assert!(reply.is_ok() || self.target.retryable_writes, "no answer to {command} in {:?}", self.patience);
            match reply.ok().flatten() {
                Some(reply) if !retryable(&reply) => return reply,
                last => assert!(Instant::now() < deadline, "no proxy answers {command}; last came {last:?}"),
            }
            proxy = (proxy + 1) % self.wires.len();
            tokio::time::sleep(BACKOFF).await;
        }
    }

    /// Keeps the connection only if the exchange on it was completed.
    async fn attempt(&mut self, proxy: usize, command: Document) -> Option<Document> {
        let mut wire = match self.wires[proxy].take() {
            Some(wire) => wire,
            None => self.target.connect(proxy).await.ok()?,
        };
        let reply = wire.try_run(command).await.ok()?;
        self.wires[proxy] = Some(wire);
        Some(reply)
    }
}
