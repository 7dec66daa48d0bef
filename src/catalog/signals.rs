//! Waking the other proxies when a change is announced, so that it settles in milliseconds.
//!
//! Every proxy tails a capped collection. A signal is only a hint: each renewal of a lease reads the epoch too.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use anyhow::Result;
use bson::{Document, doc};
use futures_util::TryStreamExt;
use mongodb::options::CursorType;
use tokio::time::sleep;

use super::{Catalog, patiently};

const SIGNALS: &str = "signals";

const POLL: Duration = Duration::from_millis(100);

impl Catalog {
    pub(super) async fn signal(&self) {
        // An insert would make the collection without its cap, so the first listener makes it.
        if self.listening.load(SeqCst) {
            patiently(self.unreplicated(SIGNALS).insert_one(doc! {})).await.ok();
        }
    }

    pub(super) async fn listen(&self) -> anyhow::Error {
        loop {
            if let Err(error) = self.tail().await {
                tracing::debug!("not listening for changes: {error:#}");
            }
            sleep(Duration::from_millis(500)).await;
        }
    }

    async fn tail(&self) -> Result<()> {
        // Without capped collections there is nothing to wait on.
        while !self.upstream.can().await.has_capped_collections() {
            self.follow().await?;
            sleep(POLL).await;
        }
        let signals = self.unreplicated::<Document>(SIGNALS);
        if patiently(signals.find_one(doc! {})).await?.is_none() {
            patiently(self.db.create_collection(SIGNALS).capped(true).size(16_384)).await.ok();
            // A tailable cursor on an empty collection is dead at once.
            patiently(signals.insert_one(doc! {})).await?;
        }
        self.listening.store(true, SeqCst);
        let mut tail = patiently(
            signals.find(doc! {}).cursor_type(CursorType::TailableAwait).max_await_time(Duration::from_secs(30)),
        )
        .await?;
        while tail.try_next().await?.is_some() {
            // Signals that came together need one look.
            while futures_util::FutureExt::now_or_never(tail.try_next()).is_some_and(|next| matches!(next, Ok(Some(_))))
            {
            }
            self.follow().await?;
        }
        Ok(())
    }
}
