//! The change streams that cover no rolling collection yet, and so pass through unchanged.

use std::time::{Duration, Instant};

use dashmap::DashMap;

use crate::model::Namespace;

/// What a stream watches.
#[derive(Clone)]
pub enum Watched {
    Collection(Namespace),
    Database(String),
    Cluster,
}

/// The streams that are relayed as they are, by cursor id, and when each was last used.
#[derive(Default)]
pub struct RelayedStreams(DashMap<i64, (Watched, Instant)>);

impl RelayedStreams {
    pub fn add(&self, id: i64, watched: Watched) {
        self.0.insert(id, (watched, Instant::now()));
    }

    /// Notes that a cursor is in use, and gives what it watches if it is a stream.
    pub fn touch(&self, id: i64) -> Option<Watched> {
        let mut stream = self.0.get_mut(&id)?;
        stream.1 = Instant::now();
        Some(stream.0.clone())
    }

    pub fn expire(&self) {
        self.0.retain(|_, (_, used)| used.elapsed() < Duration::from_secs(30 * 60));
    }
}
