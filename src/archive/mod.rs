//! Archives: what expires is written to a store before it is dropped.

use std::sync::Arc;

use crate::catalog::Catalog;

/// Does this proxy's share of the archiving, for as long as it is polled.
pub async fn run(_catalog: Arc<Catalog>) {
    std::future::pending().await
}
