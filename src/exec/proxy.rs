//! The state of one proxy process that outlasts a request.

use std::sync::Arc;

use super::{
    cache::Cache,
    cursor::{Cursors, RelayedStreams},
    read::History,
    transaction::Transactions,
    write::InsertGroups,
};
use crate::{catalog::Catalog, roller::Roller};

/// An unroll moves nothing while a cursor is open, so a cursor may then be idle for only so many leases: a minute by default.
const IDLE_LEASES_IN_UNROLL: u32 = 6;

/// What all connections share.
pub struct Proxy {
    pub catalog: Arc<Catalog>,
    pub roller: Arc<Roller>,
    pub cache: Cache,
    pub cursors: Cursors,
    pub transactions: Transactions,
    pub insert_groups: InsertGroups,
    pub(super) history: History,
    pub relayed_streams: RelayedStreams,
}

impl Proxy {
    pub fn new(roller: Arc<Roller>, cache_bytes: usize) -> Self {
        Proxy {
            catalog: roller.catalog.clone(),
            roller,
            cache: Cache::new(cache_bytes),
            cursors: Cursors::default(),
            history: History::default(),
            transactions: Transactions::default(),
            insert_groups: InsertGroups::default(),
            relayed_streams: RelayedStreams::default(),
        }
    }

    /// Forgets cursors and transactions that clients have abandoned.
    pub fn expire(&self, is_connected: impl Fn(u64) -> bool) {
        for cursor in self.cursors.forget(|_, cursor| !is_connected(cursor.client) && !cursor.never_times_out) {
            let (upstream, kills) = (self.catalog.upstream.clone(), cursor.rows.kill_commands());
            // The server allows it for the proxy's own user, and ends the others when they time out.
            tokio::spawn(async move {
                for kill in kills {
                    upstream.run(cursor.namespace.db(), kill).await.ok();
                }
            });
        }
        self.cursors.expire(|cursor| {
            let mut latest = cursor.pinned.iter().filter_map(|(layout, _)| self.catalog.layout(&layout.namespace));
            latest.any(|layout| layout.is_unrolling()).then(|| self.catalog.lease_length() * IDLE_LEASES_IN_UNROLL)
        });
        self.transactions.expire();
        self.insert_groups.expire();
        self.relayed_streams.expire();
    }
}
