//! One batch of an `updateMany` that writes a unique key.
//!
//! The batch is written first, in a transaction, and read back there, so its new keys need no prediction. It commits if
//! those are free in the closed periods, and if no document that has gained one lies in a closed period. Such documents
//! are moved, and the batch is attempted again.

use super::{Attempt, Attempted, Outcome, Retry, Stop, moves::await_moves, unique::KeyProbe};
use super::{own_transaction::OwnTransaction, search::search_beside, search::whole_result, snapshot::rows_of};
use crate::{
    doc,
    model::{Events, Period},
    plan::many::{IdSearch, Row, entry_for, parts_of},
    plan::{KeyChanges, Statement, moves::MovePlan, probes_for},
    upstream::Fault,
    value::{Doc, DocBuf},
    wire::{Code, MAX_DOCUMENT, WriteReply},
};

/// The most periods that documents leave in one transaction. Each can give a reply of 16 MB.
const MOST_SOURCES: usize = 8;

pub struct KeyBatch<'k, 'w, 'a> {
    pub attempt: &'k mut Attempt<'w, 'a>,
    /// Its filter names the documents.
    pub statement: &'k Statement<'k>,
    /// All old documents of the last batch had to move, so the next ones are moved without being tried where they are.
    pub moves_first: &'k mut bool,
}

impl<'w> KeyBatch<'_, 'w, '_> {
    /// None if nothing was written, for a cause that a smaller batch, or at last one document alone, will show.
    pub async fn run(mut self) -> Attempted<Option<Outcome>> {
        match self.write().await {
            Err(Stop::Failed(_) | Stop::Retry(Retry::Backoff)) => Ok(None),
            Err(Stop::Fault(Fault::Refused(refusal))) if Code::Unauthorized.is_in(refusal.0.as_doc()) => Ok(None),
            written => written,
        }
    }

    async fn write(&mut self) -> Attempted<Option<Outcome>> {
        let (cx, statement) = (self.attempt.cx, self.statement);
        let (periods, fields) =
            (cx.routing.candidates(&statement.query().selector(cx.routing)), KeyChanges::fields(cx));
        let search = IdSearch::new(cx, statement, &periods, fields.as_doc());
        let rows = search_beside(self.attempt, Some(&search), None).await?;
        // A document in the next period shows that the roll is further on than this proxy knows.
        let Some(rows) = rows.filter(|rows| !rows.iter().any(|(period, _)| period.is_next())) else { return Ok(None) };
        let old: Vec<_> = rows.iter().filter(|(period, _)| period.is_closed()).cloned().collect();
        if *self.moves_first && !old.is_empty() {
            return self.move_to_open(&periods, &old).await.and(Err(Stop::AGAIN));
        }

        let parts = parts_of(cx, &periods, &rows, false);
        let written: Vec<_> = parts.iter().map(|(period, _)| *period).collect();
        self.attempt.admit_all(&written, statement.bypasses_validation()).await?;
        let entries: Vec<_> =
            parts.iter().map(|(period, ids)| entry_for(cx, statement, period, Some(ids.as_doc()))).collect();
        let (entries, mut steps): (Vec<_>, _) = (entries.iter().map(DocBuf::as_doc).collect(), Vec::new());
        for (at, (period, ids)) in parts.iter().enumerate() {
            let (update, sequence) = statement.command(&period.name, &entries[at..=at], None);
            let find = doc! { "find": &period.name, "filter": ids, "projection": &fields, "batchSize": rows.len() + 1 };
            steps.extend([(*period, update, sequence), (*period, find, None)]);
        }
        let mut transaction = OwnTransaction::begin_all(self.attempt, Events::Shown, &steps).await?;
        let (replies, mut total, mut after) =
            (std::mem::take(&mut transaction.replies), Outcome::default(), Vec::new());
        for pair in replies.chunks(2) {
            total.add(Outcome::read(statement.form, pair[0].clone())?);
            after.extend(whole_result(&pair[1]).unwrap_or(Doc::EMPTY).docs());
        }
        // A document that was not matched may have moved since the search.
        let changes = KeyChanges::new(cx, statement, &rows, &after).filter(|_| total.count == rows.len());
        let is_right = match &changes {
            Some(changes) if changes.must_move.is_empty() => are_free(transaction.attempt, &changes.rekeyed).await,
            _ => Ok(false),
        };
        if let Ok(true) = is_right {
            return transaction.commit().await.map(|()| Some(total));
        } else if !matches!(is_right, Err(Stop::Fault(Fault::Io(_)))) {
            transaction.abort().await?;
        }
        is_right?;
        let Some(KeyChanges { must_move, .. }) = changes.filter(|changes| !changes.must_move.is_empty()) else {
            return Ok(None);
        };
        *self.moves_first = must_move.len() == old.len();
        self.move_to_open(&periods, &must_move).await.and(Err(Stop::AGAIN))
    }

    /// Moves the documents of `rows`, or as many as one transaction holds.
    async fn move_to_open(&mut self, periods: &[&'w Period], rows: &[Row<'w>]) -> Attempted<()> {
        let (cx, bypasses_validation) = (self.attempt.cx, self.statement.bypasses_validation());
        let (open, mut parts) = (cx.layout().open(), parts_of(cx, periods, rows, false));
        parts.truncate(MOST_SOURCES);
        await_moves(self.attempt)?;
        self.attempt.admit(open, bypasses_validation).await?;
        self.attempt.admit_all(&parts.iter().map(|(period, _)| *period).collect::<Vec<_>>(), false).await?;
        let find = |(period, ids): &(&'w Period, DocBuf)| {
            let filter = cx.routing.live(period, ids.as_doc());
            (*period, doc! { "find": &period.name, "filter": filter, "batchSize": rows.len() + 1 }, None)
        };
        let finds: Vec<_> = parts.iter().map(find).collect();
        let mut transaction = OwnTransaction::begin_all(self.attempt, Events::Hidden, &finds).await?;
        let (replies, mut moving, mut bytes) = (std::mem::take(&mut transaction.replies), Vec::new(), 0);
        for ((period, _), reply) in parts.iter().zip(&replies) {
            for doc in rows_of(reply)?.0.docs() {
                if bytes < MAX_DOCUMENT {
                    bytes += doc.bytes().len();
                    moving.push((*period, doc));
                }
            }
        }
        if moving.is_empty() {
            return transaction.abort().await;
        }
        let (plan, docs): (_, Vec<_>) =
            (MovePlan::new(&moving, bypasses_validation), moving.iter().map(|(_, doc)| *doc).collect());
        let mut steps = vec![(open, plan.insert(cx), Some(("documents", &docs[..])))];
        steps.extend(plan.sources.iter().zip(plan.removals(cx)).map(|((period, _), removal)| (*period, removal, None)));
        transaction.write_all(&steps).await?.commit().await?;
        metrics::counter!("mongoroll_moves_total").increment(docs.len() as u64);
        self.attempt.note_gain(open, WriteReply(Doc::EMPTY), &[]).await
    }
}

/// Whether no live document of a closed period holds a key of `docs`, which are in the open one.
async fn are_free(attempt: &mut Attempt<'_, '_>, docs: &[Doc<'_>]) -> Attempted<bool> {
    let Some(own) = docs.first().map(|doc| doc.get("_id")) else { return Ok(true) };
    let probes = probes_for(attempt.cx, docs, attempt.cx.layout().open());
    Ok(KeyProbe { attempt, docs, own }.run(&probes).await?.is_empty())
}
