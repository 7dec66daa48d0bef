//! The first step of an update, delete or `findAndModify`: finding its documents by the method that its plan gives.

use super::{Attempt, Attempted, Outcome, Retry, Stop, WriteStep, apply, document, find, in_doubt};
use super::{find::PeriodSearch, moves::await_unbounded_times, pages::Page, removal::Erasure};
use crate::{
    model::{Layout, Period},
    plan::{Method, OnMiss, Statement, UpdatePlan, named_id, seeding},
    value::{Doc, DocBuf, filter::by_id},
};

/// How far the first step has come.
pub enum Begun {
    Done(Outcome),
    /// It has deleted the document whose `_id` this filter names, and its old versions must go too.
    Deleted(Outcome, DocBuf),
    ById(Page),
}

impl WriteStep for Statement<'_> {
    type Output = Begun;

    async fn attempt(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<Begun> {
        let plan = UpdatePlan::new(attempt.cx, self);
        attempt.request_rolls(plan.roll)?;
        for period in plan.record_holders {
            // This changes nothing, and gives the first result if the period's shard has one on record.
            let recorded = Box::pin(apply(attempt, self, period, seeding(self.filter).as_doc(), false)).await?;
            if recorded.is_final() {
                return Ok(Begun::Done(recorded));
            }
        }
        if plan.erases_expired {
            let options = self.query().arguments.as_doc().only(&["collation", "let"]);
            Box::pin(Erasure { filter: self.filter, options: options.as_doc() }.run(attempt)).await?;
        }
        let mut finder = Finder { attempt, statement: self, writes_time: plan.writes.time };
        Ok(Begun::Done(match plan.method {
            Method::FirstMatch(periods, on_miss) => finder.first_match(periods, on_miss).await?,
            Method::EachPeriod { periods, holds_moves } => Box::pin(finder.each_period(periods, holds_moves)).await?,
            Method::Locate => return Box::pin(finder.locate(plan.erases_versions)).await,
            Method::ById => match Box::pin(Page::first(finder.attempt, finder.statement)).await? {
                page if page.ids.is_empty() => Box::pin(finder.match_nothing()).await?,
                page => return Ok(Begun::ById(page)),
            },
        }))
    }
}

struct Finder<'f, 'w, 'a> {
    attempt: &'f mut Attempt<'w, 'a>,
    statement: &'f Statement<'f>,
    writes_time: bool,
}

impl<'w> Finder<'_, 'w, '_> {
    /// Tries `periods` in turn under one statement id. The server keeps no record of a miss.
    async fn first_match(&mut self, periods: Vec<&'w Period>, on_miss: OnMiss) -> Attempted<Outcome> {
        let (statement, mut search, mut miss) = (self.statement, PeriodSearch::new(periods, self.statement), None);
        while let Some(period) = search.next(self.attempt).await? {
            if self.writes_time && period.is_closed() {
                // The document may have to move first.
                if let Some(doc) = Box::pin(find::first_in(self.attempt, statement, period)).await? {
                    return Box::pin(document::change(self.attempt, statement, period, doc.as_doc())).await;
                }
            } else if miss.insert(apply(self.attempt, statement, period, statement.filter, false).await?).is_final() {
                return Ok(miss.unwrap_or_default());
            }
        }
        self.attempt.check_layout().await?;
        match (on_miss, miss) {
            (OnMiss::UpsertInOpen, _) => self.apply_in_open(statement.filter).await,
            (OnMiss::Upsert, _) => Box::pin(document::upsert(self.attempt, statement, statement.filter)).await,
            (OnMiss::Nothing, Some(miss)) => Ok(miss),
            (OnMiss::Nothing, None) => Box::pin(self.apply_in_open(statement.filter)).await,
        }
    }

    async fn locate(&mut self, erases_versions: bool) -> Attempted<Begun> {
        let found = find::first(self.attempt, self.statement, self.writes_time).await?;
        let outcome = match &found {
            Some((period, doc)) => document::change(self.attempt, self.statement, period, doc.as_doc()).await?,
            None => {
                self.attempt.check_layout().await?;
                // For a document that has come since, nothing was predicted.
                self.match_nothing().await?
            }
        };
        // A retry finds no document, and may follow a try that ended before the old versions were erased.
        let id = found.as_ref().map_or(named_id(self.statement.filter), |(_, doc)| doc.as_doc().get("_id"));
        Ok(match id.filter(|_| erases_versions && outcome.count > 0) {
            Some(id) => Begun::Deleted(outcome, by_id(Some(id))),
            None => Begun::Done(outcome),
        })
    }

    /// Whatever can end the attempt for a retry comes before the first write, since an update cannot be run twice.
    async fn each_period(&mut self, mut periods: Vec<&'w Period>, holds_moves: bool) -> Attempted<Outcome> {
        let (attempt, statement, writes_time) = (&mut *self.attempt, self.statement, self.writes_time);
        for at in (0..periods.len()).rev() {
            let may_leave_zone = writes_time && periods[at].is_closed();
            if may_leave_zone && let Err(retry) = await_unbounded_times(attempt, periods[at]) {
                // A period without a match can keep its zone.
                if find::first_in(attempt, statement, periods.remove(at)).await?.is_some() {
                    return Err(retry);
                }
            }
        }
        let hold = attempt.progress.waits.hold.as_ref().map(|hold| hold.entry);
        let is_held = |layout: &Layout| hold.is_some_and(|hold| layout.move_holds.contains(&hold));
        if holds_moves && periods.len() > 1 && !is_held(attempt.cx.current) {
            return Err(Stop::Retry(Retry::HoldMoves));
        }
        attempt.admit_all(&periods, !statement.is_delete()).await?;

        let (mut search, mut total) = (PeriodSearch::new(periods, statement), Outcome::default());
        let sent = async {
            while total.error.is_none()
                && let Some(period) = search.next(attempt).await?
            {
                let outcome = apply(attempt, statement, period, statement.filter, false).await?;
                search.note_hits(outcome.count);
                total.add(outcome);
            }
            if total.error.is_some() {
                return Ok(());
            }
            // Without a lease, the others may have ended the hold, and documents may have moved past the statement.
            let has_lost_hold = hold.is_some() && !attempt.has_lease() && !is_held(&*attempt.latest().await?);
            if has_lost_hold { Err(Stop::AGAIN) } else { attempt.check_layout().await }
        };
        match sent.await {
            Err(Stop::Retry(_)) if total.count > 0 => Err(in_doubt().into()),
            Ok(()) if statement.upsert && !total.is_final() => self.match_nothing().await,
            sent => sent.map(|()| total),
        }
    }

    /// Ends a statement that is known to have no match. Even without an upsert it is sent, since it may be a retry and
    /// only the database can authorise it.
    async fn match_nothing(&mut self) -> Attempted<Outcome> {
        let nothing = seeding(self.statement.filter);
        match self.statement.upsert {
            true => document::upsert(self.attempt, self.statement, nothing.as_doc()).await,
            false => self.apply_in_open(nothing.as_doc()).await,
        }
    }

    async fn apply_in_open(&mut self, filter: Doc<'_>) -> Attempted<Outcome> {
        apply(self.attempt, self.statement, self.attempt.cx.layout().open(), filter, self.statement.upsert).await
    }
}
