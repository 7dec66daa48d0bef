//! Whether the deployment is ready for its collections to roll.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};

use crate::{
    array,
    cli::{
        exit::{LackingRights, is_denied},
        failure::describe,
        output::{counted, tame},
    },
    doc,
    roller::Roller,
    upstream::{Upstream, VIA},
    value::{Doc, DocBuf},
};

const ON_CATALOG: [&str; 5] = ["find", "insert", "update", "remove", "createCollection"];
/// They allow a rename too. Amazon DocumentDB has no `renameCollectionSameDB`, which would be the other way.
const ON_DATA: [&str; 10] = [
    "find",
    "insert",
    "remove",
    "listCollections",
    "listIndexes",
    "createCollection",
    "createIndex",
    "dropIndex",
    "collMod",
    "dropCollection",
];

/// Whether one of `privileges` allows `action` on every collection of `db`.
fn allows(privileges: Doc, db: &str, action: &str) -> bool {
    privileges.docs().any(|privilege| {
        let resource = privilege.doc("resource").unwrap_or(Doc::EMPTY);
        let is_whole =
            resource.str("collection") == Some("") && resource.str("db").is_some_and(|own| own.is_empty() || own == db);
        let mut actions = privilege.array("actions").values().filter_map(|action| action.as_str());
        (is_whole || resource.flag("anyResource")) && actions.any(|own| own == action || own == "anyAction")
    })
}

/// Fails unless the proxy's user may do all that maintenance does.
pub async fn check_rights(roller: &Roller) -> Result<()> {
    let (catalog, upstream) = (&roller.catalog, &roller.catalog.upstream);
    if upstream.is_anonymous {
        return Ok(());
    }
    let status = upstream.run("admin", doc! { "connectionStatus": 1, "showPrivileges": true }).await?;
    let privileges =
        status.as_doc().doc("authInfo").and_then(|info| info.get("authenticatedUserPrivileges")?.as_array());
    // The open-source DocumentDB lists neither the user nor any privilege.
    let is_told = status.as_doc().doc("authInfo").is_some_and(|info| !info.array("authenticatedUsers").is_empty());
    let Some(privileges) = privileges.filter(|_| is_told) else { return Ok(()) };
    let (snapshot, rules) = (catalog.snapshot(), roller.rules.load());
    let listed = snapshot.layouts().map(|layout| layout.namespace.db().to_owned());
    let dbs: BTreeSet<_> = listed.chain(rules.databases()).collect();
    for (db, needed) in dbs.iter().map(|db| (db.as_str(), &ON_DATA[..])).chain([(catalog.name(), &ON_CATALOG[..])]) {
        let lacking: Vec<_> = needed.iter().copied().filter(|action| !allows(privileges, db, action)).collect();
        let lacking = lacking.join(", ");
        let roles = if needed == ON_CATALOG { "the role readWrite" } else { "the roles readWrite and dbAdmin" };
        ensure!(
            lacking.is_empty(),
            LackingRights(format!("the proxy's user may not {lacking} on {db}; give it {roles} there"))
        );
    }
    Ok(())
}

/// Describes each client that is connected directly, and counts its connections.
async fn direct_clients(upstream: &Upstream) -> Result<BTreeMap<String, usize>> {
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

/// Prints the clients that reach the database without a proxy, and so would see only the base.
pub async fn show_clients(upstream: &Upstream) {
    match direct_clients(upstream).await {
        Ok(clients) if clients.is_empty() => println!("No client is connected directly."),
        Ok(clients) => {
            println!("These clients are connected directly. Any that uses a rolling collection must move to a proxy:");
            clients.iter().for_each(|(client, count)| println!("  {client}: {}", counted(*count, "connection")));
        }
        Err(error) if is_denied(&error) => println!(
            "Cannot list the clients that are connected directly. For that, give the proxy's user the `inprog` action."
        ),
        Err(error) => println!("Cannot list the clients that are connected directly: {}", describe(&error)),
    }
}
