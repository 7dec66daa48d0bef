//! Making it safe for a document of a closed period to get a new time or key.

use std::{collections::BTreeSet, time::Duration};

use super::{
    Attempt, Attempted, Retry, Stop, own_transaction::OwnTransaction, removal::evict_named, snapshot::Snapshot,
};
use crate::{
    doc,
    exec::{UNSUPPORTED, transaction},
    model::{Announcement, OLD_VERSION, Period},
    plan::{Relocation, moves},
    upstream::Fault,
    value::{Doc, filter::by_id},
    wire::{Code, WriteReply},
};

/// How long a change of time waits for `updateMany`s to let it move, before it is made in place.
const HOLD_PATIENCE: Duration = Duration::from_secs(1);

/// How long an announcement that no request waits for is given to settle.
const SETTLE_PATIENCE: Duration = Duration::from_secs(60);

/// The move of `doc`, unchanged, from a closed period to the open one.
pub struct Move<'w, 'd> {
    pub from: &'w Period,
    pub doc: Doc<'d>,
    pub bypasses_validation: bool,
}

impl<'w> Move<'w, '_> {
    /// Does what `relocation` calls for, and gives the period in which the document may then be updated.
    pub async fn relocate(
        &self,
        attempt: &mut Attempt<'w, '_>,
        relocation: Relocation,
        snapshot: &mut Snapshot,
    ) -> Attempted<&'w Period> {
        let is_spared = relocation == Relocation::MoveIfPossible && stays(attempt, self.from);
        let relocation = if is_spared { Relocation::None } else { relocation };
        if matches!(relocation, Relocation::Move | Relocation::MoveIfPossible)
            && snapshot.move_to_open(attempt, &[(self.from, self.doc)], self.bypasses_validation).await?
        {
            return Ok(attempt.cx.layout().open());
        }
        snapshot.release(attempt).await?;
        let has_waited = attempt.progress.waits.since.is_some_and(|since| since.elapsed() > HOLD_PATIENCE);
        match relocation {
            Relocation::None => return Ok(self.from),
            Relocation::Impossible(cause) => return Err(Stop::unsupported(cause)),
            Relocation::Move if attempt.cx.in_transaction => {
                // The transaction's snapshot would not show the move, so it is run again afterwards.
                await_moves(attempt)?;
                attempt.call.exchange.abort_transaction().await?;
                if let Err(failed @ (Stop::Fault(_) | Stop::Failed(_))) = self.run(attempt).await {
                    return Err(failed);
                }
                return Err(transaction::conflict("a document had to move to the open period first").into());
            }
            Relocation::Move => return self.run(attempt).await,
            Relocation::MoveIfPossible if !has_waited || attempt.cx.current.move_holds.is_empty() => {
                match self.run(attempt).await {
                    // The open period refuses it as it is, or the user may not delete.
                    Err(Stop::Failed(_)) => {}
                    Err(Stop::Fault(Fault::Refused(refusal))) if Code::Unauthorized.is_in(refusal.0.as_doc()) => {}
                    moved => return moved,
                }
            }
            Relocation::MoveIfPossible | Relocation::UnboundTimes => {}
        }
        await_unbounded_times(attempt, &[self.from]).map(|()| self.from)
    }

    async fn run(&self, attempt: &mut Attempt<'w, '_>) -> Attempted<&'w Period> {
        let (layout, bypass) = (attempt.cx.layout(), self.bypasses_validation.then_some(true));
        let open = layout.open();
        await_moves(attempt)?;
        attempt.admit(open, self.bypasses_validation).await?;
        let (shard, id) = (layout.template.shard_of(self.doc).as_doc().without(&["_id"]), by_id(self.doc.get("_id")));
        let live = attempt.cx.routing.live(self.from, shard.and(id.as_doc()).as_doc());
        let (take, mark) = (doc! { "findAndModify": &self.from.name, "query": live }, doc! { OLD_VERSION: true });
        let take = match layout.rule.lineage {
            true => take.with("update", doc! { "$set": mark }).with("bypassDocumentValidation", bypass),
            false => take.with("remove", true),
        };
        let mut transaction = OwnTransaction::begin(attempt, self.from, take).await?;
        let taken = transaction.reply().clone();
        let Some(doc) = taken.body().doc("value") else { return transaction.abort().await.and(Err(Stop::AGAIN)) };
        let put = doc! { "insert": &open.name, "bypassDocumentValidation": bypass };
        let error = match transaction.write(open, put, Some(("documents", &[doc]))).await {
            Err(Stop::Failed(error)) => error,
            written => {
                written?.commit().await?;
                metrics::counter!("mongoroll_moves_total").increment(1);
                weigh(attempt, &[(self.from, doc)]);
                return attempt.note_gain(open, WriteReply(Doc::EMPTY), &[]).await.map(|()| open);
            }
        };
        // A document there can have the key only if this one looked expired to its writer. It may have expired too.
        if Code::DuplicateKey.is_in(error.as_doc()) && evict_named(attempt, open, error.as_doc()).await? {
            return Err(Stop::AGAIN);
        }
        // This is not counted as a refusal, since a change of time goes on in place.
        let cause = "a change to a unique key of an old document that fails the validator; make it valid first";
        let refusal = Code::CommandNotSupported.refuse(format!("{UNSUPPORTED}{cause}"));
        Err(Stop::Failed(if Code::DocumentValidationFailure.is_in(error.as_doc()) { refusal.0 } else { error }))
    }
}

/// Ends the attempt unless every reader allows for moves and no `updateMany` holds them.
pub fn await_moves(attempt: &Attempt) -> Attempted<()> {
    attempt.require(Announcement::Moves)?;
    if attempt.cx.current.move_holds.is_empty() { Ok(()) } else { Err(attempt.blocked(None)) }
}

/// Ends the attempt unless no reader relies on the times in `periods`.
pub fn await_unbounded_times(attempt: &Attempt, periods: &[&Period]) -> Attempted<()> {
    for period in periods {
        let now = attempt.cx.current.period(&period.name).ok_or_else(|| attempt.blocked(None))?;
        match attempt.cx.current.hides_kept_times(period, attempt.cx.routing.now) {
            true if now.has_earlier_expiry() => return Err(Stop::Retry(Retry::UnhideTimes(period.name.clone()))),
            true => return Err(attempt.blocked(None)),
            false => {}
        }
    }
    let names = || periods.iter().map(|period| period.name.clone()).collect();
    if periods.is_empty() { Ok(()) } else { attempt.require(Announcement::UnboundTimes(names())) }
}

/// Whether a document of `period` gets a new time in place, which spares the oplog a copy of it.
pub fn stays(attempt: &Attempt, period: &Period) -> bool {
    period.unbounded_since.is_some()
        && moves::prefers_in_place(attempt.cx, period)
        && await_unbounded_times(attempt, &[period]).is_ok()
}

/// Takes in that documents have `moved` out of their periods. If that has come to cost too much, the periods' times are
/// unbounded in the background, and documents go on moving until every proxy knows.
pub fn weigh(attempt: &Attempt, moved: &[(&Period, Doc)]) {
    let costly = moved.iter().filter(|(period, doc)| moves::ends_moves(attempt.cx, period, *doc));
    for name in costly.map(|(period, _)| period.name.clone()).collect::<BTreeSet<_>>() {
        let (catalog, namespace) = (attempt.call.proxy.catalog.clone(), attempt.cx.current.namespace.clone());
        let announcement = Announcement::UnboundTimes(vec![name]);
        tokio::spawn(async move { catalog.make_known(&namespace, &announcement, SETTLE_PATIENCE).await });
    }
}
