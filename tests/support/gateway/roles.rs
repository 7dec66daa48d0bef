//! DocumentDB's built-in roles, from the guide's page on role-based access control. `mongod` judges each command too,
//! by its own roles of the same names.

use mongoroll::value::{ArrayBuf, Doc, DocBuf};
use mongoroll::{array, doc};

use super::commands::Command;
use super::refusal::{Objection, Verdict};
use super::tables::{Names, lists};

const READ: Names = "changeStream collStats dbStats find killCursors listIndexes listCollections";
const WRITE: Names = "createCollection dropCollection createIndex dropIndex insert remove update";
const ADMINISTER: Names = "bypassDocumentValidation collMod collStats createCollection createIndex dropCollection
    dropDatabase dropIndex dbStats find killCursors listIndexes listCollections modifyChangeStreams";
/// These hold for the whole cluster.
const LIST: Names = "listChangeStreams listDatabases";

/// Each role's actions, and whether it has them on every database. Other roles are left to `mongod`.
const ROLES: &[(&str, bool, &[Names])] = &[
    ("read", false, &[READ]),
    ("readWrite", false, &[READ, WRITE]),
    ("dbAdmin", false, &[ADMINISTER]),
    ("dbOwner", false, &[READ, WRITE, ADMINISTER]),
    ("readAnyDatabase", true, &[READ, LIST]),
    ("readWriteAnyDatabase", true, &[READ, WRITE, LIST]),
    ("dbAdminAnyDatabase", true, &[ADMINISTER, LIST]),
    ("root", true, &[READ, WRITE, ADMINISTER, LIST]),
];

/// The actions that a command takes. Assumed: a rename takes what MongoDB asks in place of `renameCollectionSameDB`.
fn actions_of(command: Command) -> Names {
    match command.name {
        "aggregate" if command.first_stage("$listChangeStreams").is_some() => "listChangeStreams",
        "aggregate" if command.first_stage("$changeStream").is_some() => "changeStream",
        "find" | "count" | "distinct" => "find",
        "insert" => "insert",
        "update" => "update",
        "delete" => "remove",
        "create" => "createCollection",
        "createIndexes" => "createIndex",
        "drop" => "dropCollection",
        "dropIndexes" => "dropIndex",
        "renameCollection" => "find dropCollection insert createIndex",
        "collMod" => "collMod",
        "collStats" => "collStats",
        "dropDatabase" => "dropDatabase",
        "modifyChangeStreams" => "modifyChangeStreams",
        _ => "",
    }
}

/// The actions of one user, each with its database. An empty name stands for all.
pub struct Rights(Vec<(String, &'static [Names])>);

impl Rights {
    /// Reads the reply to `connectionStatus`. None if nobody has logged in, or the user has a role that is not built in.
    pub fn of(status: Doc) -> Option<Self> {
        let grant = |role: Doc| {
            let (_, is_for_all, actions) = ROLES.iter().find(|(name, ..)| role.str("role") == Some(name))?;
            Some((if *is_for_all { String::new() } else { role.str("db")?.to_owned() }, *actions))
        };
        let grants: Option<Vec<_>> =
            status.doc("authInfo")?.array("authenticatedUserRoles").docs().map(grant).collect();
        grants.filter(|grants| !grants.is_empty()).map(Rights)
    }

    pub fn check(&self, command: Command) -> Verdict {
        let database = match command.name {
            "modifyChangeStreams" => command.body.str("database").unwrap_or_default(),
            "renameCollection" => command.target.as_str().and_then(|from| from.split('.').next()).unwrap_or_default(),
            _ => command.database,
        };
        let grants = self.0.iter().filter(|(own, _)| own.is_empty() || own == database);
        let has = |action| grants.clone().flat_map(|(_, actions)| *actions).any(|names| lists(names, action));
        if actions_of(command).split_whitespace().all(has) { Ok(()) } else { Err(Objection::Unauthorized) }
    }

    /// The reply to `connectionStatus`, with these rights in place of MongoDB's.
    pub fn shown_in(&self, status: Doc) -> DocBuf {
        let privilege = |(database, actions): &(String, &[Names])| {
            let actions = array![].and(actions.iter().flat_map(|names| names.split_whitespace()));
            doc! { "resource": doc! { "db": database, "collection": "" }, "actions": actions }
        };
        let privileges: ArrayBuf = self.0.iter().map(privilege).collect();
        let info = status.doc("authInfo").unwrap_or(Doc::EMPTY);
        status.set("authInfo", info.set("authenticatedUserPrivileges", privileges))
    }
}
