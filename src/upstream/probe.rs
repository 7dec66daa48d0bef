//! Finding out which engine the upstream is and what it can do. Nothing here writes.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::{TryFutureExt, future::try_join4};

use super::{
    Upstream,
    capabilities::{DocumentDb, Engine, Probed, Tier},
    link, refusal_of,
};
use crate::{
    array, doc,
    value::{Doc, DocBuf},
    wire::{Code, Refusal},
};

/// MongoDB 5.0.
const OLDEST_WIRE_VERSION: i32 = 13;
/// `NoQueryExecutionPlans`, with which a server under `notablescan` refuses a scan.
const NO_PLAN: i64 = 291;
/// A collection that is only named in probes, and never made.
const ABSENT: &str = "no_such_collection";

/// Why the proxy cannot run on an upstream. Waiting does not cure it.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Unsupported {
    #[error("the upstream is older than MongoDB 5.0, which this version does not support")]
    TooOld,
    #[error("the upstream has `notablescan` set, and the proxy must scan its catalog and the periods; turn it off")]
    NoTableScans,
    #[error(
        "the upstream has `requireApiVersion` set, and the proxy needs commands beyond the Stable API; turn it off"
    )]
    RequiresApiVersion,
    #[error(
        "the upstream does not enforce validators ({0}), without which a roll could store a key twice; on the \
         open-source DocumentDB, set `documentdb.enableSchemaValidation = on`"
    )]
    NoFence(String),
    #[error("the upstream kept a write of an aborted transaction, so documents could not move safely between periods")]
    NoRollback,
}

/// `error`, or the setting of the server that has caused it.
pub fn with_cause(error: anyhow::Error) -> anyhow::Error {
    // The handshake is refused too, and the driver then gives the server's words only as a part of its own.
    if format!("{error:#}").contains("apiVersion parameter is required") {
        return Unsupported::RequiresApiVersion.into();
    }
    let code = refusal_of(&error).and_then(|refusal| refusal.int("code")).or(match error.downcast_ref() {
        Some(mongodb::error::ErrorKind::Command(refusal)) => Some(refusal.code.into()),
        _ => None,
    });
    if code == Some(NO_PLAN) { Unsupported::NoTableScans.into() } else { error }
}

/// Whether `error` is the server's word that it lacks something, and says nothing of its state or of the user's rights.
pub(super) fn is_lacking(error: &anyhow::Error) -> bool {
    /// `BadValue`, `FailedToParse`, `CommandNotFound`, `InvalidOptions`, `CommandNotSupported`, `NotImplemented`,
    /// DocumentDB's "feature not supported", an unknown stage, and an unknown field.
    const CODES: [i64; 9] = [2, 9, 59, 72, 115, 238, 303, 40324, 40415];
    refusal_of(error).and_then(|refusal| refusal.int("code")).is_some_and(|code| CODES.contains(&code))
}

impl Upstream {
    /// Finds out what the deployment is, and refuses one that is too old. Any probes read `db`.
    pub async fn examine(&self, db: &str) -> Result<()> {
        let ask = |command: &str| self.run("admin", doc! { command: 1 });
        let (status, hello) = (ask("connectionStatus").await?, ask("hello").await?);
        // A server that names nobody would make every client pass for the proxy's user.
        let is_named = |user: &bytes::Bytes| self.is_anonymous || &user[..] != Doc::EMPTY.bytes();
        self.pool.user.get_or_init(|| link::user_in(status.as_doc()).filter(is_named).unwrap_or_default());
        if self.is_load_balanced() {
            self.wire_version.get_or_init(|| hello.as_doc().int("maxWireVersion").unwrap_or(0) as i32);
        }
        let primary = tokio::time::timeout(Duration::from_secs(5), self.primary()).await;
        let primary = primary.context("no server in `upstream` takes writes; name the whole replica set")?;
        ensure!(primary.can.wire_version >= OLDEST_WIRE_VERSION, Unsupported::TooOld);
        let engine = self.identify(hello.as_doc(), db).await?;
        self.engine.get_or_init(|| engine);
        Ok(())
    }

    async fn identify(&self, hello: Doc<'_>, db: &str) -> Result<Engine> {
        let is_mongodb = match self.run("admin", doc! { "getEngineVersion": 1 }).await {
            Ok(reply) => match reply.as_doc().str("engineVersion") {
                Some(version) => return Ok(Engine::Amazon(DocumentDb::of_engine(version))),
                None => false,
            },
            Err(error) if refusal_of(&error).is_some_and(|refusal| Code::AtlasError.is_in(refusal)) => {
                return Ok(Engine::MongoDb(Tier::Shared));
            }
            // Other engines give MongoDB's version numbers too, but not these fields.
            Err(error) if refusal_of(&error).is_some_and(|refusal| Code::CommandNotFound.is_in(refusal)) => {
                if self.is_shared_tier().await? {
                    return Ok(Engine::MongoDb(Tier::Shared));
                }
                hello.has("topologyVersion")
                    || self.run("admin", doc! { "buildInfo": 1 }).await?.as_doc().has("javascriptEngine")
            }
            Err(error) if is_lacking(&error) => false,
            Err(error) => return Err(error),
        };
        Ok(if is_mongodb { Engine::MongoDb(Tier::Dedicated) } else { Engine::Other(self.probe(db).await?) })
    }

    /// Only the proxy that Atlas puts in front of its free and Flex clusters has this command.
    async fn is_shared_tier(&self) -> Result<bool> {
        match self.run("admin", doc! { "atlasVersion": 1 }).await {
            Err(error) if is_lacking(&error) => Ok(false),
            reply => reply.map(|_| true),
        }
    }

    async fn probe(&self, db: &str) -> Result<Probed> {
        let any = array![doc! { "$limit": 1 }];
        let union = doc! { "$unionWith": doc! { "coll": ABSENT, "pipeline": &any } };
        let join = doc! { "from": ABSENT, "localField": "a", "foreignField": "a", "pipeline": &any, "as": "a" };
        let (unions, facets, counts, streams) = try_join4(
            self.first_batch(db, &[union, doc! { "$lookup": join }]),
            self.first_batch(db, &[doc! { "$facet": doc! { "a": &any } }]),
            self.first_batch(db, &[doc! { "$count": "a" }]),
            // An engine that has them may want them switched on first, which the archive then reports.
            self.first_batch(db, &[doc! { "$changeStream": doc! {} }]).or_else(async |error| {
                let is_answer = error.downcast_ref().is_some_and(|refusal: &Refusal| !refusal.is_retryable());
                if is_answer { Ok(Some(0)) } else { Err(error) }
            }),
        )
        .await?;
        Ok(Probed {
            unions: unions.is_some(),
            facets: facets == Some(1),
            zero_counts: counts == Some(1),
            change_streams: streams.is_some(),
        })
    }

    /// How many rows `stages` make at once of a missing collection. None if the server lacks one of them.
    async fn first_batch(&self, db: &str, stages: &[DocBuf]) -> Result<Option<usize>> {
        let aggregate = doc! { "aggregate": ABSENT, "pipeline": array![].and(stages), "cursor": doc! {} };
        let reply = match self.run(db, aggregate).await {
            Err(error) if is_lacking(&error) => return Ok(None),
            reply => reply?,
        };
        let cursor = reply.as_doc().doc("cursor").unwrap_or(Doc::EMPTY);
        if let Some(id) = cursor.int("id").filter(|id| *id != 0) {
            self.run(db, doc! { "killCursors": ABSENT, "cursors": array![id] }).await.ok();
        }
        Ok(Some(cursor.array("firstBatch").docs().count()))
    }
}
