//! The clients that reach the database without a proxy, and so would see only the base.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::{
    array,
    cli::output::tame,
    doc,
    upstream::{Upstream, VIA},
    value::{Doc, DocBuf},
};

/// Describes each client that is connected directly, and counts its connections.
async fn direct(upstream: &Upstream) -> Result<BTreeMap<String, usize>> {
    let is_router = upstream.can().await.is_router();
    let all = doc! { "allUsers": true, "idleConnections": true, "localOps": is_router.then_some(true) };
    let listing = doc! { "aggregate": 1, "pipeline": array![doc! { "$currentOp": all }], "cursor": doc! {} };
    let mut clients = BTreeMap::new();
    for connection in upstream.rows("admin", listing).await?.iter().map(DocBuf::as_doc) {
        let Some(metadata) = connection.doc("clientMetadata").filter(|metadata| !metadata.has(VIA)) else { continue };
        let [application, driver] =
            ["application", "driver"].map(|part| metadata.doc(part).unwrap_or(Doc::EMPTY).str("name"));
        let is_internal =
            driver.is_some_and(|name| name.starts_with("NetworkInterface") || name == "MongoDB Internal Client");
        if application != Some("mongoroll") && !is_internal {
            let host = connection.str("client").and_then(|client| client.rsplit_once(':')).unwrap_or_default().0;
            let names = [application, driver].into_iter().flatten().map(tame);
            *clients.entry(format!("{host} ({})", names.collect::<Vec<_>>().join(", "))).or_default() += 1;
        }
    }
    Ok(clients)
}

pub async fn show(upstream: &Upstream) {
    match direct(upstream).await {
        Ok(clients) if clients.is_empty() => println!("No client is connected directly."),
        Ok(clients) => {
            println!("Connected directly, and so unable to read a rolling collection:");
            clients.iter().for_each(|(client, connections)| println!("  {client}: {connections} connections"));
        }
        Err(error) => {
            println!("Cannot see which clients are connected directly, which takes the `inprog` action: {error:#}")
        }
    }
}
