//! Erasure: deleting, uncounted and without change events, what matches a delete although no client can see it.

use super::{Attempt, Attempted, Stop, WriteStep, own_transaction::remove, pages::matching_ids};
use crate::{
    array, doc,
    exec::cursor::Source,
    plan::{ERASURE_BATCH, ErasurePlan, Removal, owner_of, read::Query},
    upstream::Role,
    value::Doc,
    value::filter::{among_ids, no_match},
};

/// The erasure of the expired documents and old versions that match `filter`.
pub struct Erasure<'e> {
    pub filter: Doc<'e>,
    /// The collation and `let`.
    pub options: Doc<'e>,
}

/// As a step of its own it follows the client's delete.
impl WriteStep for Erasure<'_> {
    type Output = ();

    async fn attempt(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<()> {
        // The write concern of that delete does not cover what comes after it.
        let must_wait = self.run(attempt).await? > 0 && !attempt.cx.in_transaction;
        attempt.progress.writes += usize::from(must_wait);
        if must_wait && !attempt.progress.defers_concern {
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
            let opened = Source::open(&mut attempt.call.exchange, 0, plan.search.clone(), false).await;
            let mut cursor = opened.map_err(Stop::of_read)?;
            let removed = self.remove_all(attempt, &plan, &mut cursor).await;
            cursor.kill(&mut attempt.call.exchange).await?;
            erased += removed?;
        }
        Ok(erased)
    }

    async fn remove_all(
        &self,
        attempt: &mut Attempt<'_, '_>,
        plan: &ErasurePlan<'_>,
        cursor: &mut Source,
    ) -> Attempted<usize> {
        let (variables, mut erased) = (self.options.doc("let").unwrap_or(Doc::EMPTY), 0);
        loop {
            for chunk in cursor.batch().docs().collect::<Vec<_>>().chunks(ERASURE_BATCH) {
                let mut rows = chunk.to_vec();
                if attempt.cx.layout().rule.lineage {
                    // Old versions stay for as long as their document does.
                    let owners = among_ids(chunk.iter().copied().filter_map(owner_of));
                    let (live, _) =
                        matching_ids(attempt, Query::new(owners.as_doc(), doc! {}), 2 * ERASURE_BATCH).await?;
                    rows.retain(|row| live.iter().all(|id| Some(id.as_value()) != owner_of(*row)));
                }
                if !rows.is_empty() {
                    let removal = Removal::new(plan.collection, rows.into_iter(), plan.guard.as_doc(), variables);
                    erased += remove(attempt, plan.period, removal, attempt.cx.in_transaction).await?;
                }
            }
            if !cursor.is_open() {
                return Ok(erased);
            }
            cursor.refill(&mut attempt.call.exchange, Some(ERASURE_BATCH)).await.map_err(Stop::of_read)?;
        }
    }
}
