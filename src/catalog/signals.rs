//! Waking the other proxies when a change is announced, so that it settles in milliseconds.
//!
//! Every proxy tails a capped collection. A signal is only a hint: each renewal of a lease reads the epoch too.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use anyhow::Result;
use bson::{Document, doc};
use futures_util::{FutureExt, TryStreamExt};
use mongodb::{Cursor, error::ErrorKind, options::CursorType};
use tokio::time::sleep;

use super::{Catalog, with_timeout};
use crate::wire::Code;

const SIGNALS: &str = "signals";
/// How often the epoch is read where the upstream has no capped collections.
const POLL: Duration = Duration::from_millis(100);

impl Catalog {
    /// Only a proxy that is tailing the collection signals, since an insert into a missing one makes it without a cap.
    pub(super) fn signal(&self) {
        if self.listening.load(SeqCst) {
            let signals = self.unreplicated(SIGNALS);
            tokio::spawn(async move { with_timeout(signals.insert_one(doc! {})).await.ok() });
        }
    }

    /// Reads the catalog whenever a change is announced, for as long as it is polled.
    pub(super) async fn listen(&self) -> anyhow::Error {
        loop {
            if let Err(error) = self.follow_signals().await {
                tracing::debug!("not listening for changes: {error:#}");
            }
            self.listening.store(false, SeqCst);
            sleep(Duration::from_millis(500)).await;
        }
    }

    async fn follow_signals(&self) -> Result<()> {
        while !self.upstream.can().await.has_capped_collections() {
            self.refresh_if_announced().await?;
            sleep(POLL).await;
        }
        let mut tail = match self.tail().await {
            // The collection has no cap: it was dropped, and a signal that was on its way made it again.
            Err(error) if is_uncapped(&error) => {
                with_timeout(self.unreplicated::<Document>(SIGNALS).drop()).await?;
                self.tail().await?
            }
            tail => tail?,
        };
        self.listening.store(true, SeqCst);
        while tail.try_next().await?.is_some() {
            // Signals that came together need only one look at the catalog.
            while matches!(tail.try_next().now_or_never(), Some(Ok(Some(_)))) {}
            self.refresh().await?;
        }
        Ok(())
    }

    /// Opens a tailable cursor on the collection, which it makes if need be.
    async fn tail(&self) -> Result<Cursor<Document>> {
        let signals = self.unreplicated(SIGNALS);
        if with_timeout(signals.find_one(doc! {})).await?.is_none() {
            // Another proxy may make it first.
            with_timeout(self.db.create_collection(SIGNALS).capped(true).size(16_384)).await.ok();
            // A tailable cursor on an empty collection is dead at once.
            with_timeout(signals.insert_one(doc! {})).await?;
        }
        let find = signals.find(doc! {}).cursor_type(CursorType::TailableAwait);
        with_timeout(find.max_await_time(Duration::from_secs(30))).await
    }
}

/// Whether the server refused a tailable cursor as it does on a collection without a cap.
fn is_uncapped(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(ErrorKind::Command(refusal)) if refusal.code == Code::BadValue as i32)
}
