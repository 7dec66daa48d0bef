//! Which clients are still there. A cursor outlives its connection, but not its whole client.

use std::{
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    time::{Duration, Instant},
};

use dashmap::DashMap;

use crate::value::Doc;

/// A client is all connections from one address with one handshake. Each has a count and a last farewell.
#[derive(Default)]
pub struct Clients(DashMap<u64, (usize, Instant)>, RandomState);

/// One connection of a client.
pub struct Presence<'a> {
    clients: &'a Clients,
    pub client: u64,
}

impl Clients {
    pub fn enter(&self, address: IpAddr, metadata: Doc) -> Presence<'_> {
        let client =
            self.1.hash_one((address, metadata.doc("application").map(Doc::bytes), metadata.doc("os").map(Doc::bytes)));
        self.0.entry(client).or_insert((0, Instant::now())).0 += 1;
        Presence { clients: self, client }
    }

    /// Forgets those that have had no connection for `grace`.
    pub fn expire(&self, grace: Duration) {
        self.0.retain(|_, (connections, left)| *connections > 0 || left.elapsed() < grace);
    }

    pub fn has(&self, client: u64) -> bool {
        self.0.contains_key(&client)
    }
}

impl Drop for Presence<'_> {
    fn drop(&mut self) {
        self.clients.0.alter(&self.client, |_, (connections, _)| (connections - 1, Instant::now()));
    }
}
