//! Erasure: deleting, uncounted and without change events, what matches a delete although no client can see it.

use super::{
    attempt::{Attempt, Step},
    own_transaction::remove,
    pages::matching_ids,
    stop::{Attempted, Stop},
};
use crate::{
    array, doc,
    plan::{
        Removal,
        erasure::{BATCH, ErasurePlan, owner_of},
    },
    upstream::Role,
    value::{
        Doc, DocBuf,
        filter::{among_ids, no_match},
    },
};

/// The erasure of the expired documents and old versions that match `filter`.
pub struct Erasure<'e> {
    pub filter: Doc<'e>,
    /// The collation and `let`.
    pub options: Doc<'e>,
}

/// As a step of its own it follows the client's delete.
impl Step for Erasure<'_> {
    type Output = ();

    async fn attempt(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<()> {
        if self.run(attempt).await? > 0 && !attempt.cx.in_transaction() {
            // The write concern of that delete does not cover what came after it.
            let nothing = doc! {
                "delete": &attempt.cx.layout().open().name,
                "deletes": array![doc! { "q": no_match(), "limit": 0 }],
                "writeConcern": attempt.call.request().write_concern,
            };
            attempt.call.exchange.run(Role::NoSession, nothing).await?;
        }
        Ok(())
    }
}

impl Erasure<'_> {
    /// Gives how many documents went.
    pub async fn run(&self, attempt: &mut Attempt<'_, '_>) -> Attempted<usize> {
        let mut erased = 0;
        for plan in ErasurePlan::all(attempt.cx, self.filter, self.options).map_err(Stop::unsupported)? {
            let mut next = Some((Role::Read, plan.search.clone()));
            while let Some((role, command)) = next {
                let reply = attempt.call.exchange.run(role, command).await.map_err(Stop::of_read)?;
                let cursor = reply.body().doc("cursor").unwrap_or(Doc::EMPTY);
                let rows: Vec<_> = cursor.array("firstBatch").docs().chain(cursor.array("nextBatch").docs()).collect();
                let (removed, id) =
                    (self.remove_rows(attempt, &plan, &rows).await, cursor.int("id").filter(|id| *id != 0));
                if removed.is_err() && id.is_some() {
                    attempt
                        .call
                        .exchange
                        .send(Role::Cursor, doc! { "killCursors": plan.collection, "cursors": array![id] }, None)
                        .await?;
                }
                erased += removed?;
                next = id.map(|id| {
                    (Role::Cursor, doc! { "getMore": id, "collection": plan.collection, "batchSize": BATCH })
                });
            }
        }
        Ok(erased)
    }

    async fn remove_rows(
        &self,
        attempt: &mut Attempt<'_, '_>,
        plan: &ErasurePlan<'_>,
        rows: &[Doc<'_>],
    ) -> Attempted<usize> {
        let (variables, mut erased) = (self.options.doc("let").unwrap_or(Doc::EMPTY), 0);
        for chunk in rows.chunks(BATCH) {
            let mut rows = chunk.to_vec();
            if attempt.cx.layout().rule.lineage {
                // Old versions stay for as long as their document does.
                let owners = among_ids(chunk.iter().copied().filter_map(owner_of));
                let (live, _) = matching_ids(attempt, owners.as_doc(), DocBuf::new(), 2 * BATCH).await?;
                rows.retain(|row| live.iter().all(|id| Some(id.as_value()) != owner_of(*row)));
            }
            if !rows.is_empty() {
                let removal = Removal::new(plan.collection, rows.into_iter(), plan.guard.as_doc(), variables);
                erased += remove(attempt, plan.period, removal, attempt.cx.in_transaction()).await?;
            }
        }
        Ok(erased)
    }
}
