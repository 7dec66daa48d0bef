//! The commands that the proxy tells apart.

use strum::{EnumCount, EnumString, IntoStaticStr};

/// A variant's name is its command's, unless it stands for several, and is its `command` label in the metrics.
#[derive(Clone, Copy, PartialEq, Eq, EnumCount, EnumString, IntoStaticStr)]
#[strum(serialize_all = "camelCase")]
pub enum Kind {
    Hello,
    /// It can log a user in or out.
    Authenticate,
    Find,
    Aggregate,
    Count,
    Distinct,
    GetMore,
    KillCursors,
    Insert,
    Update,
    Delete,
    FindAndModify,
    BulkWrite,
    EndTransaction,
    Sessions,
    ListCollections,
    ListIndexes,
    Create,
    CreateIndexes,
    DropIndexes,
    CollMod,
    Drop,
    DropDatabase,
    RenameCollection,
    /// `shardCollection` or `modifyChangeStreams`.
    Administer,
    Explain,
    /// `collStats` or `validate`.
    CollStats,
    DbStats,
    /// Its first field may be a string, but is no collection's name.
    Unrelated,
    /// Refused if its first field names a rolling collection.
    Other,
}

impl Kind {
    pub fn of(name: &str) -> Self {
        match name {
            "findAndModify" | "findandmodify" => Kind::FindAndModify,
            "hello" | "isMaster" | "ismaster" => Kind::Hello,
            "saslStart" | "saslContinue" | "authenticate" | "logout" => Kind::Authenticate,
            "commitTransaction" | "abortTransaction" => Kind::EndTransaction,
            "endSessions" | "killSessions" | "refreshSessions" => Kind::Sessions,
            "dropIndexes" | "deleteIndexes" => Kind::DropIndexes,
            "shardCollection" | "shardcollection" | "modifyChangeStreams" => Kind::Administer,
            "collStats" | "collstats" | "validate" => Kind::CollStats,
            "dbStats" | "dbstats" => Kind::DbStats,
            "ping" | "usersInfo" | "rolesInfo" | "getLog" | "configureFailPoint" | "enableSharding" | "movePrimary" => {
                Kind::Unrelated
            }
            _ if name.ends_with("User") || name.ends_with("Role") => Kind::Unrelated,
            // These variants are named for a group, and no command has their name.
            "endTransaction" | "sessions" | "administer" | "unrelated" => Kind::Other,
            _ => name.parse().unwrap_or(Kind::Other),
        }
    }

    pub fn is_read(self) -> bool {
        matches!(self, Kind::Find | Kind::Count | Kind::Distinct | Kind::ListIndexes | Kind::CollStats)
    }

    /// Whether the server stops it when its client hangs up.
    pub fn dies_with_client(self) -> bool {
        matches!(self, Kind::Find | Kind::Aggregate | Kind::Count | Kind::Distinct)
    }

    /// Whether it inserts, updates or deletes documents.
    pub fn is_write(self) -> bool {
        self.may_insert() || matches!(self, Kind::Delete | Kind::BulkWrite)
    }

    pub fn may_insert(self) -> bool {
        matches!(self, Kind::Insert | Kind::Update | Kind::FindAndModify)
    }
}
