//! The first step of an update, delete or `findAndModify`: finding its documents by the method that its plan gives.

use super::{Attempt, Attempted, Outcome, Stop, WriteStep, apply, document, first_match};
use super::{atomic::Matches, atomic::matches_in, many::ManyWrite, pages::Page, removal::Erasure};
use crate::{
    model::Period,
    plan::{Method, Statement, UpdatePlan, many::Sending, named_id, seeding},
    value::{Doc, DocBuf, ValueBuf, filter::by_id},
};

/// How far the first step has come.
pub enum Begun {
    Done(Outcome),
    /// It has deleted the document whose `_id` this filter names, and its old versions must go too.
    Deleted(Outcome, DocBuf),
    ById(Page),
    /// Nothing has been written, and it must run in a transaction.
    NeedsTransaction,
}

impl WriteStep for Statement<'_> {
    type Output = Begun;

    async fn attempt(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<Begun> {
        let plan = UpdatePlan::new(attempt.cx, self);
        attempt.request_rolls(plan.roll)?;
        if !plan.record_holders.is_empty()
            && let Some(outcome) = Box::pin(first_match::recorded(attempt, self, &plan.record_holders)).await?
        {
            return Ok(Begun::Done(outcome));
        }
        let mut erasure = plan.erases_expired.then(|| Erasure::of(self));
        if let Some(erasure) = erasure.take_if(|_| matches!(plan.method, Method::ById | Method::Atomic { .. })) {
            Box::pin(erasure.run(attempt)).await?;
        }
        let mut finder = Finder { attempt, statement: self, writes_time: plan.writes.time };
        Ok(Begun::Done(match plan.method {
            Method::FirstMatch(periods, on_miss) => {
                first_match::try_in_turn(finder.attempt, finder.statement, periods, plan.writes.time, on_miss).await?
            }
            Method::EachPeriod { periods, holds_moves, sending } => {
                return Box::pin(finder.each_period(periods, holds_moves, sending, erasure)).await;
            }
            Method::Atomic { periods, is_one_command } => {
                return Box::pin(finder.all_or_none(periods, is_one_command)).await;
            }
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
    async fn locate(&mut self, erases_versions: bool) -> Attempted<Begun> {
        let (routing, context) = (self.attempt.cx.routing, self.attempt.call.context());
        let plan = self.statement.query().find(routing, context, self.writes_time).map_err(Stop::unsupported)?;
        let (outcome, id) = match first_match::read_and_change(self.attempt, self.statement, plan).await? {
            Some(changed) => (changed.outcome, changed.id),
            None => {
                self.attempt.check_layout().await?;
                // For a document that has come since, nothing was predicted.
                (self.match_nothing().await?, None)
            }
        };
        // A retry finds no document, and may follow a try that ended before the old versions were erased.
        let id = id.as_ref().map(ValueBuf::as_value).or(named_id(self.statement.filter));
        Ok(match id.filter(|_| erases_versions && outcome.count > 0) {
            Some(id) => Begun::Deleted(outcome, by_id(Some(id))),
            None => Begun::Done(outcome),
        })
    }

    async fn each_period(
        &mut self,
        periods: Vec<&'w Period>,
        holds_moves: bool,
        sending: Sending,
        erasure: Option<Erasure<'_>>,
    ) -> Attempted<Begun> {
        let (statement, writes_time) = (self.statement, self.writes_time);
        let write = ManyWrite { attempt: self.attempt, statement, writes_time, holds_moves };
        match write.run(periods, sending, erasure).await? {
            Begun::Done(total) if statement.upsert && !total.is_final() => self.match_nothing().await.map(Begun::Done),
            begun => Ok(begun),
        }
    }

    async fn all_or_none(&mut self, periods: Vec<&'w Period>, is_one_command: bool) -> Attempted<Begun> {
        let moves = self.attempt.cx.routing.moves_among(&periods);
        match matches_in(self.attempt, self.statement, &periods).await? {
            Matches::None => self.match_nothing().await.map(Begun::Done),
            // A document that moved out of a closed period just before the command would escape it.
            Matches::OnlyIn(period) if is_one_command && !(moves && period.is_closed()) => {
                self.each_period(vec![period], false, Sending::InTurn, None).await
            }
            _ => Ok(Begun::NeedsTransaction),
        }
    }

    /// Ends a statement that is known to have no match. Even without an upsert it is sent, since it may be a retry and
    /// only the database can authorise it.
    async fn match_nothing(&mut self) -> Attempted<Outcome> {
        let nothing = seeding(self.statement.filter);
        match self.statement.upsert {
            // It writes one document at most, so it can be attempted again if it meets a fence.
            true => {
                document::upsert(self.attempt, &Statement { multi: false, ..*self.statement }, nothing.as_doc()).await
            }
            false => self.apply_in_open(nothing.as_doc()).await,
        }
    }

    async fn apply_in_open(&mut self, filter: Doc<'_>) -> Attempted<Outcome> {
        apply(self.attempt, self.statement, self.attempt.cx.layout().open(), filter, self.statement.upsert).await
    }
}
