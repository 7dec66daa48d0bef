//! `mongoroll apply --upgrade`.

use std::time::Duration;

use anyhow::Result;

use crate::{catalog::Catalog, model::Format};

pub async fn upgrade(catalog: &Catalog) -> Result<()> {
    catalog.begin_upgrade().await?;
    if !catalog.complete_upgrade().await? {
        println!("Waiting for the lease of an older proxy to end.");
        while !catalog.complete_upgrade().await? {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
    println!("The catalog has {}. Older proxies can no longer use it.", Format::NEWEST);
    Ok(())
}
