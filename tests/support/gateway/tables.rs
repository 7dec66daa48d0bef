//! What DocumentDB takes, as data. The source is the developer guide's pages on supported APIs,
//! functional differences, quotas, transactions, change streams and schema validation.

use Version::{V5_0, V8_0, V8_0_3};

/// An engine version. The first two stand for the first release of their line, which takes least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Version {
    V5_0,
    V8_0,
    /// With the additions of 8.0.1 to 8.0.3, such as `$facet`, `$unionWith` and retryable writes.
    V8_0_3,
}

pub struct Identity {
    pub release: [i32; 3],
    /// Assumed to be that of the MongoDB release.
    pub wire_version: i32,
    /// The answer to `getEngineVersion`.
    pub engine: &'static str,
}

impl Version {
    pub fn identity(self) -> Identity {
        match self {
            V5_0 => Identity { release: [5, 0, 0], wire_version: 13, engine: "3.0.17983" },
            V8_0 => Identity { release: [8, 0, 0], wire_version: 25, engine: "4.0.6940" },
            V8_0_3 => Identity { release: [8, 0, 3], wire_version: 25, engine: "8.0.3+4.0.12345" },
        }
    }

    /// Whether this version has what came with `since`.
    pub fn has(self, since: Since) -> bool {
        since.is_some_and(|first| first <= self)
    }

    /// Whether this version has `name`; none if the table does not list it.
    pub fn finds(self, table: Table, name: &str) -> Option<bool> {
        table.iter().find(|(_, names)| lists(names, name)).map(|(since, _)| self.has(*since))
    }
}

/// The first version that has something; none if no version does.
pub type Since = Option<Version>;
/// Names, separated by white space.
pub type Names = &'static str;
pub type Table = &'static [(Since, Names)];

pub fn lists(names: Names, name: &str) -> bool {
    names.split_ascii_whitespace().any(|listed| listed == name)
}

/// Any other command is refused. The guide says both yes and no of `endSessions`, which every driver sends.
pub const COMMANDS: Table = &[
    (
        Some(V5_0),
        "find insert update delete getMore aggregate findAndModify findandmodify count distinct killCursors explain
         hello isMaster ismaster ping saslStart saslContinue authenticate logout
         abortTransaction commitTransaction startSession endSessions killSessions killAllSessions
         collMod create createIndexes drop dropDatabase dropIndexes reIndex renameCollection
         listCollections listDatabases listIndexes currentOp killOp getEngineVersion modifyChangeStreams
         buildInfo buildinfo collStats connectionStatus dataSize dbStats hostInfo listCommands serverStatus top
         createRole dropAllRolesFromDatabase dropRole grantRolesToRole revokeRolesFromRole revokePrivilegesFromRole
         rolesInfo updateRole createUser dropAllUsersFromDatabase dropUser grantRolesToUser revokeRolesFromUser
         updateUser usersInfo",
    ),
    (Some(V8_0), "mapReduce"),
];

/// Fields of any command or write statement. Assumed: the last row, which the guide never mentions.
pub const OPTIONS: Table = &[(Some(V8_0), "collation"), (None, "let c collectionUUID stmtId stmtIds")];

/// Fields of one command. Assumed: the collection options after `capped`.
pub const COMMAND_OPTIONS: &[(&str, Table)] = &[
    (
        "find",
        &[(Some(V8_0_3), "min max"), (None, "allowDiskUse awaitData noCursorTimeout returnKey showRecordId tailable")],
    ),
    (
        "create",
        &[
            (Some(V8_0), "viewOn"),
            (None, "capped timeseries clusteredIndex expireAfterSeconds changeStreamPreAndPostImages"),
        ],
    ),
    ("collMod", &[(Some(V8_0), "viewOn"), (None, "cappedSize cappedMax timeseries changeStreamPreAndPostImages")]),
];

/// Fields of an index, in `createIndexes` or `collMod`. Assumed: `prepareUnique`.
pub const INDEX_OPTIONS: Table =
    &[(Some(V8_0), "collation"), (Some(V8_0_3), "hidden wildcardProjection"), (None, "storageEngine prepareUnique")];
pub const MISSING_INDEX_TYPES: Names = "2d geoHaystack hashed";
pub const WILDCARD_INDEXES: Since = Some(V8_0_3);
pub const RETRYABLE_WRITES: Since = Some(V8_0_3);
pub const CORRELATED_LOOKUP: Since = Some(V8_0_3);

/// Any other stage is refused.
pub const STAGES: Table = &[
    (
        Some(V5_0),
        "$match $project $addFields $sort $limit $skip $group $count $unwind $replaceRoot $lookup $redact $sample
         $geoNear $out $changeStream $listChangeStreams $collStats $currentOp $indexStats $search",
    ),
    (Some(V8_0), "$set $unset $replaceWith $merge $bucket $vectorSearch"),
    (
        Some(V8_0_3),
        "$sortByCount $listSearchIndexes $facet $graphLookup $bucketAuto $setWindowFields $unionWith
         $changeStreamSplitLargeEvent",
    ),
];

/// The stages that may follow `$changeStream`.
pub const STREAM_STAGES: Names = "$match $project $redact $addFields $replaceRoot $changeStreamSplitLargeEvent";
/// Any other option of `$changeStream`, `startAfter` among them, is assumed to be refused.
pub const STREAM_OPTIONS: Names = "fullDocument resumeAfter startAtOperationTime allChangesForCluster";

/// The query operators that some version lacks.
pub const QUERY_OPERATORS: Table =
    &[(Some(V8_0_3), "$sampleRate"), (None, "$where $box $center $centerSphere $polygon $uniqueDocs")];

pub const NEGATIONS: Names = "$not $ne $nin $exists";

/// The expression operators and accumulators that some version lacks.
pub const EXPRESSIONS: Table = &[
    (Some(V8_0), "$dateTrunc $pow $rand"),
    (
        Some(V8_0_3),
        "$isNumber $count $round $trunc $sortArray $binarySize $bsonSize $toUUID $sigmoid $tsIncrement $tsSecond
         $top $topN $bottom $bottomN $firstN $lastN $minN $maxN $median $percentile $stdDevPop $stdDevSamp
         $bitAnd $bitNot $bitOr $bitXor $sin $sinh $cos $cosh $tan $tanh $asin $asinh $acos $acosh $atan $atan2
         $atanh $degreesToRadians $radiansToDegrees",
    ),
    (
        None,
        "$accumulator $function $getField $setField $unsetField $dateFromParts $dateToParts $toHashedIndexKey
         $covariancePop $covarianceSamp $denseRank $derivative $documentNumber $expMovingAvg $integral $linearFill
         $locf $rank $shift",
    ),
];

/// Assumed: all but the first two.
pub const MISSING_VARIABLES: Names = "$$CURRENT $$REMOVE $$NOW $$CLUSTER_TIME $$USER_ROLES";
/// The only argument of `$meta` that the guide gives.
pub const METADATA: &str = "textScore";

/// Commands and stages that a transaction cannot hold.
pub const NOT_IN_TRANSACTIONS: Names = "getMore create createIndexes $collStats $currentOp $indexStats $out";
/// Commands that read or write the documents of the collection that they name.
pub const DATA_COMMANDS: Names = "find insert update delete aggregate findAndModify findandmodify count distinct";
pub const MISSING_DATABASES: Names = "admin local";

/// The quotas of the smallest instances, t3.medium and t4g.medium.
pub mod limit {
    use std::time::Duration;

    pub const CURSORS: usize = 30;
    pub const TRANSACTIONS: usize = 50;
    pub const TRANSACTION_BYTES: usize = 32 << 20;
    pub const TRANSACTION_TIME: Duration = Duration::from_secs(60);
    pub const STAGES: usize = 500;
    pub const DATABASE_NAME: usize = 63;
    /// Of `<database>.<collection>`.
    pub const NAMESPACE: usize = 255;
    pub const INDEX_NAME: usize = 255;
}

/// Fields that no reply, write error or write concern error has. Assumed: `retriedStmtIds`.
pub const WITHHELD: &[&str] =
    &["$clusterTime", "codeName", "errInfo", "keyPattern", "keyValue", "hexEncoded", "collation", "retriedStmtIds"];
/// Assumed: no streaming `hello`, no speculative login and no compression.
pub const WITHHELD_FROM_HELLO: &[&str] =
    &["topologyVersion", "maxAwaitTimeMS", "speculativeAuthenticate", "compression"];
/// Assumed: the guide's change events have none of these.
pub const WITHHELD_FROM_EVENTS: &[&str] = &["lsid", "txnNumber", "wallTime"];
