//! An `updateMany` or `deleteMany` that goes through the `_id`s of its matches in batches.
//!
//! Each batch of an update is one transaction. One that fails is halved, down to one document, which is updated without
//! a transaction. So the statement stops at the document that has an error, and waits for the one that another writer
//! holds, as it would on a plain collection.

use super::{Attempt, Attempted, Executor, Failure, Outcome, Stop, WriteStep};
use super::{key_batch::KeyBatch, matches::Begun, pages::Page, removal::Erasure};
use crate::{
    plan::{ERASURE_BATCH, KeyChanges, Method, Statement, UpdatePlan, seeding},
    upstream::Fault,
    value::{DocBuf, ValueBuf, filter::among_ids},
    wire::Refusal,
};

/// The first batch of an update is small, since it may well be undone.
const FIRST_BATCH: usize = 64;
const LARGEST_BATCH: usize = 1000;

pub async fn by_ids(
    executor: &mut Executor<'_, '_>,
    whole: &Statement<'_>,
    mut page: Page,
) -> Result<Outcome, Failure> {
    let (mut total, mut size, mut moves_first) = (Outcome::default(), FIRST_BATCH, false);
    loop {
        // Under the statement's collation, one `_id` could match a document of another batch.
        let may_tie = whole.fields.has("collation") && page.ids.iter().any(|id| id.as_value().is_collatable());
        let mut rest = &page.ids[..];
        while !rest.is_empty() {
            let most = if whole.is_delete() {
                ERASURE_BATCH
            } else if may_tie {
                1
            } else {
                size
            };
            let (ids, later) = rest.split_at(most.min(rest.len()));
            let Some(outcome) = executor.run(&mut Batch { whole, ids, moves_first: &mut moves_first }).await? else {
                size = ids.len().div_ceil(2);
                continue;
            };
            total.add(outcome);
            if total.error.is_some() {
                return Ok(total);
            } else if whole.is_delete() {
                erase_versions(executor, among(ids)).await?;
            }
            (rest, size) = (later, LARGEST_BATCH.min(2 * size));
        }
        if page.is_last {
            break;
        }
        executor.run(&mut page).await?;
    }
    // All its matches may have gone since they were read.
    let nothing = seeding(whole.filter);
    if whole.upsert
        && total.count == 0
        && let Begun::Done(upserted) = executor.run(&mut Statement { filter: nothing.as_doc(), ..*whole }).await?
    {
        return Ok(upserted);
    }
    Ok(total)
}

fn among(ids: &[ValueBuf]) -> DocBuf {
    among_ids(ids.iter().map(ValueBuf::as_value))
}

struct Batch<'b> {
    whole: &'b Statement<'b>,
    ids: &'b [ValueBuf],
    /// See [`KeyBatch::moves_first`].
    moves_first: &'b mut bool,
}

impl WriteStep for Batch<'_> {
    /// None if nothing was written, and a smaller batch must be tried. That is never so for a delete or one document.
    type Output = Option<Outcome>;

    async fn attempt(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<Option<Outcome>> {
        let (whole, multi) = (self.whole, self.ids.len() > 1 || self.whole.is_delete());
        let filter = match multi {
            true => whole.narrowed(among(self.ids).as_doc()),
            false => whole.pinned_to(Some(self.ids[0].as_value())),
        };
        let mut part = Statement { filter: filter.as_doc(), multi, upsert: false, is_part: true, ..*whole };
        let plan = UpdatePlan::new(attempt.cx, &part);
        if plan.method != Method::ById {
            return Ok(if let Begun::Done(outcome) = part.attempt(attempt).await? { Some(outcome) } else { None });
        } else if !KeyChanges::can_be_tried(attempt.cx) {
            return Ok(None);
        }
        attempt.request_rolls(plan.roll)?;
        KeyBatch { attempt, statement: &part, moves_first: self.moves_first }.run().await
    }
}

/// Erases the old versions of the deleted documents that the filter `ids` names. The delete stands even if this fails,
/// so the client gets its result, unless the failure has ended its transaction or is one that it retries.
pub async fn erase_versions(executor: &mut Executor<'_, '_>, ids: DocBuf) -> Result<(), Failure> {
    let request = executor.call.request();
    let cause = match executor.run(&mut Erasure { filter: ids.as_doc(), options: DocBuf::new() }).await {
        ended if request.in_transaction() => return ended,
        Err(Stop::Failed(error)) => Refusal(error),
        Err(Stop::Fault(Fault::Refused(cause))) if !(cause.is_retryable() && request.is_retryable_write()) => cause,
        ended => return ended,
    };
    tracing::warn!(namespace = %executor.call.namespace(), "old versions of deleted documents stay until they expire: {cause}");
    Ok(())
}
