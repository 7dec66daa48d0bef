//! Which clients are connected. A cursor outlives the connection that opened it, but not all of its client's.

use std::{
    hash::{BuildHasher, RandomState},
    net::IpAddr,
    time::{Duration, Instant},
};

use dashmap::DashMap;

use crate::value::Doc;

/// A client is all connections from one address whose handshakes name the same application and system. For each
/// client this has how many are open, and when one last closed.
#[derive(Default)]
pub struct Clients(DashMap<u64, (usize, Instant)>, RandomState);

/// Counts as one of a client's connections until it is dropped.
pub struct Connected<'a> {
    clients: &'a Clients,
    pub client: u64,
}

impl Clients {
    pub fn connect(&self, address: IpAddr, metadata: Doc) -> Connected<'_> {
        let client =
            self.1.hash_one((address, metadata.doc("application").map(Doc::bytes), metadata.doc("os").map(Doc::bytes)));
        self.0.entry(client).or_insert((0, Instant::now())).0 += 1;
        Connected { clients: self, client }
    }

    /// Forgets the clients that have had no connection for `grace`.
    pub fn expire(&self, grace: Duration) {
        self.0.retain(|_, (connections, left)| *connections > 0 || left.elapsed() < grace);
    }

    pub fn has(&self, client: u64) -> bool {
        self.0.contains_key(&client)
    }
}

impl Drop for Connected<'_> {
    fn drop(&mut self) {
        self.clients.0.alter(&self.client, |_, (connections, _)| (connections - 1, Instant::now()));
    }
}
