//! Sending an `updateMany` or `deleteMany` to its periods, in the way that its plan gives.

use super::{Attempt, Attempted, Outcome, Retry, Stop, apply, in_doubt};
use super::{find::PeriodSearch, matches::Begun, moves::await_unbounded_times, pages::Page};
use super::{
    own_transaction::OwnTransaction, removal::Erasure, search::has_no_rows, search::read_all, search::search_beside,
};
use crate::{
    doc,
    model::{Layout, Period},
    plan::Statement,
    plan::many::{IdSearch, Part, Row, Sending, entry_for, find_ids, ids_of, parts_of},
    upstream::Role,
    value::{Doc, DocBuf, filter::by_ids, filter::no_match},
    wire::{Reply, WriteReply, was_not_run},
};

/// Whatever can end the attempt for a retry comes before the first write, since an update cannot be run twice.
pub struct ManyWrite<'m, 'w, 'a> {
    pub attempt: &'m mut Attempt<'w, 'a>,
    pub statement: &'m Statement<'m>,
    pub writes_time: bool,
    /// A document could move past the statement, if that went to the periods in turn.
    pub holds_moves: bool,
}

impl<'w> ManyWrite<'_, 'w, '_> {
    /// Writes to the matches in `periods`, after any `erasure`. It upserts nothing.
    pub async fn run(
        mut self,
        periods: Vec<&'w Period>,
        sending: Sending,
        erasure: Option<Erasure<'_>>,
    ) -> Attempted<Begun> {
        let (cx, statement) = (self.attempt.cx, self.statement);
        // With a hold, an earlier attempt has found too many matches.
        let searches = sending != Sending::InTurn && !cx.in_transaction && self.attempt.progress.waits.hold.is_none();
        let search = searches.then(|| IdSearch::new(cx, statement, &periods, doc! { "_id": 1 }.as_doc()));
        if let Some(rows) = search_beside(self.attempt, search.as_ref(), erasure).await? {
            return self.write_found(&periods, &rows).await;
        }
        if searches && self.holds_moves {
            // The search may have failed on a statement that the server refuses, which is no reason for a hold.
            let nothing = statement.narrowed(no_match().as_doc());
            let judged = apply(self.attempt, statement, cx.layout().open(), nothing.as_doc(), false).await?;
            if judged.is_final() {
                return Ok(Begun::Done(judged));
            }
        }
        let periods = self.with_unbounded_times(periods).await?;
        if sending == Sending::Pipelined && cx.in_transaction {
            let entries = periods.iter().map(|period| entry_for(cx, statement, period, None)).collect();
            return self.pipelined(&periods, entries, None).await.map(Begun::Done);
        }
        if self.holds_moves && periods.len() > 1 && !self.is_held(cx.current) {
            return Err(Stop::Retry(Retry::HoldMoves));
        }
        self.in_turn(periods, statement).await.map(Begun::Done)
    }

    async fn write_found(&mut self, searched: &[&'w Period], rows: &[Row<'w>]) -> Attempted<Begun> {
        let (cx, statement) = (self.attempt.cx, self.statement);
        let parts = parts_of(cx, searched, rows, cx.routing.moves_among(searched));
        let periods: Vec<_> = parts.iter().map(|(period, _)| *period).collect();
        await_unbounded_times(self.attempt, &self.gaining_times(&periods))?;
        // Without a lease, the search may have missed a period.
        self.attempt.check_layout().await?;

        let entries =
            || parts.iter().map(|(period, ids): &Part| entry_for(cx, statement, period, Some(ids.as_doc()))).collect();
        match Sending::to(cx, statement, &periods) {
            Sending::InTurn => {}
            Sending::Pipelined => return self.pipelined(&periods, entries(), Some(rows.len())).await.map(Begun::Done),
            Sending::InTransaction { is_required } => {
                if Sending::fits(statement, &periods)
                    && let Some(outcome) = self.in_transaction(&periods, entries(), rows.len()).await?
                {
                    return Ok(Begun::Done(outcome));
                } else if is_required && !rows.is_empty() {
                    return Ok(Begun::ById(Page::of(ids_of(rows))));
                }
            }
        }
        let filter = statement.narrowed(by_ids(rows.iter().map(|(_, row)| row.as_doc())).as_doc());
        self.in_turn(periods, &Statement { filter: filter.as_doc(), ..*statement }).await.map(Begun::Done)
    }

    /// `periods`, once times may change in those where the statement would change some. One without a match can keep its
    /// zone, and is left out.
    async fn with_unbounded_times(&mut self, mut periods: Vec<&'w Period>) -> Attempted<Vec<&'w Period>> {
        let mut bounded = self.gaining_times(&periods);
        bounded.retain(|period| await_unbounded_times(self.attempt, &[period]).is_err());
        let looks: Vec<_> = bounded.iter().map(|period| find_ids(self.attempt.cx, self.statement, period, 1)).collect();
        for (period, reply) in bounded.into_iter().zip(read_all(self.attempt, &looks).await?) {
            if has_no_rows(&reply)? {
                periods.retain(|other| other.name != period.name);
            }
        }
        await_unbounded_times(self.attempt, &self.gaining_times(&periods)).map(|()| periods)
    }

    /// Those of `periods` whose zones would no longer bound their times after the statement.
    fn gaining_times(&self, periods: &[&'w Period]) -> Vec<&'w Period> {
        periods.iter().copied().filter(|period| self.writes_time && period.is_closed()).collect()
    }

    fn is_held(&self, layout: &Layout) -> bool {
        self.attempt.progress.waits.hold.as_ref().is_some_and(|hold| layout.move_holds.contains(&hold.entry))
    }

    async fn in_turn(&mut self, periods: Vec<&'w Period>, statement: &Statement<'_>) -> Attempted<Outcome> {
        self.attempt.admit_all(&periods, !statement.is_delete()).await?;
        let (mut search, mut total) = (PeriodSearch::new(periods, statement), Outcome::default());
        let sent = async {
            while total.error.is_none()
                && let Some(period) = search.next(self.attempt).await?
            {
                let outcome = apply(self.attempt, statement, period, statement.filter, false).await?;
                search.note_hits(outcome.count);
                total.add(outcome);
            }
            if total.error.is_some() {
                return Ok(());
            }
            // Without a lease, the others may have ended the hold, and documents may have moved past the statement.
            let may_have_lost_hold = self.attempt.progress.waits.hold.is_some() && !self.attempt.has_lease();
            match may_have_lost_hold && !self.is_held(&*self.attempt.latest().await?) {
                true => Err(Stop::AGAIN),
                false => self.attempt.check_layout().await,
            }
        };
        match sent.await {
            Err(Stop::Retry(_)) if total.count > 0 => Err(in_doubt().into()),
            sent => sent.map(|()| total),
        }
    }

    /// Sends each of `periods` its entry, all at once. `found` is the number of matches, if they have been searched for.
    async fn pipelined(
        &mut self,
        periods: &[&'w Period],
        entries: Vec<DocBuf>,
        found: Option<usize>,
    ) -> Attempted<Outcome> {
        let (attempt, statement) = (&mut *self.attempt, self.statement);
        attempt.admit_all(periods, !statement.is_delete()).await?;
        attempt.check_lease()?;
        // On a replica set, the last command's wait for the write concern covers the others.
        let (last, can) = (attempt.progress.next_role(), attempt.cx.can);
        let early = if can.has_one_write_history() && can.has_transactions() { Role::EarlyWrite } else { last };
        let entries: Vec<_> = entries.iter().map(DocBuf::as_doc).collect();
        let command = |(at, period): (usize, &&Period)| {
            let (command, sequence) = statement.command(&period.name, &entries[at..=at], None);
            (if at + 1 == periods.len() { last } else { early }, command, sequence)
        };
        attempt.progress.writes += 1;
        let replies = attempt.call.exchange.send_all(periods.iter().enumerate().map(command).collect()).await?;
        let mut total = Outcome::default();
        for (period, reply) in periods.iter().zip(replies) {
            if total.error.is_none() {
                total.add(Outcome::read(statement.form, reply)?);
            }
            if total.error.as_ref().is_some_and(|error| attempt.met_fence(period, error.as_doc())) {
                return Err(in_doubt().into());
            }
        }
        self.confirmed(periods, total, found).await
    }

    /// The same in a transaction. None if that was aborted, by an error or because another writer had a document.
    async fn in_transaction(
        &mut self,
        periods: &[&'w Period],
        entries: Vec<DocBuf>,
        found: usize,
    ) -> Attempted<Option<Outcome>> {
        let (attempt, statement) = (&mut *self.attempt, self.statement);
        attempt.admit_all(periods, statement.bypasses_validation()).await?;
        let entries: Vec<_> = entries.iter().map(DocBuf::as_doc).collect();
        let step = |at: usize| {
            let (command, sequence) = statement.command(&periods[at].name, &entries[at..=at], None);
            (periods[at], command, sequence)
        };
        let steps: Vec<_> = (0..periods.len()).map(step).collect();
        let Some(replies) = OwnTransaction::run_for_client(attempt, &steps).await? else { return Ok(None) };
        let mut total = Outcome::default();
        for (mut reply, (period, command, sequence)) in replies.into_iter().zip(steps) {
            // The others have been committed. While documents move, one could now escape this part or be met again.
            if was_not_run(reply.body()) && !attempt.cx.routing.moves_among(periods) {
                reply = written_late(attempt.write(period, !statement.is_delete(), command, sequence).await)?;
            }
            total.add(Outcome::read(statement.form, reply)?);
            if total.error.is_some() {
                break;
            }
        }
        self.confirmed(periods, total, Some(found)).await.map(Some)
    }

    /// Gives `total` unless the proxy was without its lease, and a change of layout may have cut the statement short.
    async fn confirmed(&mut self, periods: &[&'w Period], total: Outcome, found: Option<usize>) -> Attempted<Outcome> {
        let attempt = &mut *self.attempt;
        if attempt.has_lease() || total.error.is_some() {
            return Ok(total);
        }
        let latest = attempt.latest().await?;
        for period in periods.iter().filter(|_| total.count > 0) {
            if !self.statement.is_delete() {
                attempt.note_gain(period, WriteReply(Doc::EMPTY), &[]).await?;
            } else if latest.period(&period.name).is_none_or(|now| now.retiring) {
                // A delete passes the fence, so the period's survivors may have been copied before it came.
                return Err(in_doubt().into());
            }
        }
        match if found == Some(total.count) { Ok(()) } else { attempt.check_layout().await } {
            Err(Stop::Retry(_)) if total.count > 0 => Err(in_doubt().into()),
            checked => checked.map(|()| total),
        }
    }
}

/// The reply to the rest of a statement of which a part has been committed, so that it cannot be attempted again.
fn written_late(written: Attempted<Reply>) -> Attempted<Reply> {
    if matches!(written, Err(Stop::Retry(_))) { Err(in_doubt().into()) } else { written }
}
