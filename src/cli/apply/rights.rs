//! Whether the proxy's user may do all that maintenance does.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use crate::{doc, roller::Roller, value::Doc};

const ON_CATALOG: [&str; 5] = ["find", "insert", "update", "remove", "createCollection"];
const ON_DATA: [&str; 11] = [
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
    "renameCollectionSameDB",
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

pub async fn check(roller: &Roller) -> Result<()> {
    let (catalog, upstream) = (&roller.catalog, &roller.catalog.upstream);
    if upstream.is_anonymous {
        return Ok(());
    }
    let status = upstream.run("admin", doc! { "connectionStatus": 1, "showPrivileges": true }).await?;
    let privileges =
        status.as_doc().doc("authInfo").and_then(|info| info.get("authenticatedUserPrivileges")?.as_array());
    let Some(privileges) = privileges else { return Ok(()) };
    let (snapshot, rules) = (catalog.snapshot(), roller.rules.load());
    let listed = snapshot.layouts().map(|layout| layout.namespace.db().to_owned());
    let dbs: BTreeSet<_> = listed.chain(rules.databases()).collect();
    for (db, needed) in dbs.iter().map(|db| (db.as_str(), &ON_DATA[..])).chain([(catalog.name(), &ON_CATALOG[..])]) {
        let lacking: Vec<_> = needed.iter().copied().filter(|action| !allows(privileges, db, action)).collect();
        ensure!(
            lacking.is_empty(),
            "the proxy's user may not {} on {db}; give it readWrite and dbAdmin there",
            lacking.join(", ")
        );
    }
    Ok(())
}
