//! Trying out, on an empty collection of the catalog's, what a roll relies on: that a fence refuses writes, that an abort
//! undoes them, and that a collection may be scanned.

use anyhow::{Result, anyhow};
use bson::oid::ObjectId;
use futures_util::future::try_join;

use super::{Unsupported, Upstream, probe::is_lacking, refusal_of, with_cause};
use crate::{
    array, doc,
    model::{Events, Fence},
    value::{Doc, DocBuf},
    wire::Code,
};

/// It is made with its fence and then kept, since `collMod` needs more than `readWrite`.
const FENCED: &str = "fence_proof";

impl Upstream {
    /// Fails with [`Unsupported`] if rolling would be unsafe. Any other error leaves that open.
    pub async fn prove(&self, db: &str) -> Result<()> {
        if !self.fence_holds(db, FENCED).await? {
            // Somebody may have dropped that collection just now, or restored it without its validator.
            let fresh = format!("{FENCED}_{}", ObjectId::new());
            let holds = self.fence_holds(db, &fresh).await;
            self.discard(db, &[FENCED, &fresh]).await;
            if !holds? {
                return Err(Unsupported::NoFence("it took a document that one forbids".into()).into());
            }
        }
        let can = self.can().await;
        if can.has_transactions() && !can.has_snapshot_transactions() {
            let scratch = format!("abort_proof_{}", ObjectId::new());
            let undoes = self.abort_undoes(db, &scratch).await;
            self.discard(db, &[&scratch]).await;
            if !undoes? {
                return Err(Unsupported::NoRollback.into());
            }
        }
        Ok(())
    }

    /// Makes the collection `name` with a fence unless it exists, and says whether it refuses an insert and an upsert.
    async fn fence_holds(&self, db: &str, name: &str) -> Result<bool> {
        let can = self.can().await;
        let run = |command| self.run(db, can.without_replication_wait(command));
        let options = can.validation(Fence::Full.options().as_doc());
        match run(doc! { "create": name }.and(options.as_doc())).await {
            Err(error) if is_lacking(&error) => return Err(anyhow!(Unsupported::NoFence(error.to_string()))),
            Err(error) if !has_code(&error, Code::NamespaceExists) => return Err(error),
            _ => {}
        }
        let is_refused = async |write: DocBuf| match run(write).await {
            Err(error) if has_code(&error, Code::DocumentValidationFailure) => Ok(true),
            taken => taken.map(|_| false),
        };
        let upsert = doc! { "q": doc! { "_id": ObjectId::new() }, "u": doc! { "a": 1 }, "upsert": true };
        let writes = try_join(
            is_refused(doc! { "insert": name, "documents": array![doc! { "a": 1 }] }),
            is_refused(doc! { "update": name, "updates": array![upsert] }),
        );
        let scan = self.rows(db, doc! { "find": name, "filter": doc! { "a": 2 } });
        let ((insert, upsert), _) = try_join(writes, scan).await.map_err(with_cause)?;
        Ok(insert && upsert)
    }

    async fn abort_undoes(&self, db: &str, name: &str) -> Result<bool> {
        self.run(db, doc! { "create": name }).await?;
        // It is aborted since it inserts another number of documents than is expected.
        let insert = doc! { "insert": name, "documents": array![Doc::EMPTY] };
        match self.transact(db, Events::Hidden, vec![insert], Some(2)).await {
            Err(error) if !is_lacking(&error) => Err(error),
            _ => Ok(self.rows(db, doc! { "find": name }).await?.is_empty()),
        }
    }

    /// A collection that stays does no harm.
    pub(super) async fn discard(&self, db: &str, names: &[&str]) {
        for name in names {
            self.run(db, self.can().await.without_replication_wait(doc! { "drop": *name })).await.ok();
        }
    }
}

fn has_code(error: &anyhow::Error, code: Code) -> bool {
    refusal_of(error).is_some_and(|refusal| code.is_in(refusal))
}
