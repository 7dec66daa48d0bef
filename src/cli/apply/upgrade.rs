//! `mongoroll apply --upgrade`.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::{catalog::Catalog, model::Format};

pub async fn upgrade(catalog: &Catalog) -> Result<()> {
    let older: Vec<_> = catalog.older_proxies().await?.iter().map(|id| id.to_hex()).collect();
    ensure!(
        older.is_empty(),
        "proxies of an older version have a lease ({}); replace them with this version, then run this again",
        older.join(", ")
    );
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
