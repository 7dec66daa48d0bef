//! A statement that changes one document: finding the period that has it.

use std::collections::VecDeque;

use super::snapshot::Snapshot;
use super::{Attempt, Attempted, Outcome, Stop, apply, document, find, moves};
use crate::{
    model::Period,
    plan::{
        OnMiss, SearchPlan, Statement, Writes, numbering, read::MergePlan, retry_record::needs_every_period, seeding,
    },
    upstream::Role,
    value::ValueBuf,
    wire::WriteReply,
};

/// Sends the statement to `periods` in turn, under one statement id, until one has a match. The server keeps no record
/// of a miss. Where that would take several round trips, one read tells which periods to leave out.
pub async fn try_in_turn<'w>(
    attempt: &mut Attempt<'w, '_>,
    statement: &Statement<'_>,
    periods: Vec<&'w Period>,
    writes_time: bool,
    on_miss: OnMiss,
) -> Attempted<Outcome> {
    let (layout, mut left) = (attempt.cx.layout(), VecDeque::from(periods));
    let is_guess = layout.rule.closes_periods() && left.len() > 1 && !left[0].is_closed();
    if is_guess && !attempt.call.exchange.link.open_period_hits.are_likely() {
        left.retain(|period| period.is_closed());
        // An upsert is itself a look at the open period.
        left.extend((!statement.upsert).then_some(layout.open()).into_iter().chain(layout.next()));
    }
    let mut turns = Turns { statement, left, writes_time, may_search: true, last: None };
    let outcome = turns.run(attempt, on_miss).await?;
    if is_guess {
        let is_in_open = outcome.count > 0 && turns.last.is_none_or(|period| !period.is_closed());
        attempt.call.exchange.link.open_period_hits.note(is_in_open && outcome.upserted.is_none());
    }
    Ok(outcome)
}

struct Turns<'s, 'w> {
    statement: &'s Statement<'s>,
    left: VecDeque<&'w Period>,
    writes_time: bool,
    /// False once a search has failed.
    may_search: bool,
    /// The period that had the match, unless that was found by an upsert.
    last: Option<&'w Period>,
}

impl<'w> Turns<'_, 'w> {
    async fn run(&mut self, attempt: &mut Attempt<'w, '_>, on_miss: OnMiss) -> Attempted<Outcome> {
        let (statement, mut miss) = (self.statement, None);
        while let Some(&period) = self.left.front() {
            let settled = self.settled(attempt);
            if settled > 1 || self.must_read(attempt, period) {
                // A write must come after the read, to wait for the write concern.
                miss = None;
                if let Some(outcome) = Box::pin(self.read_ahead(attempt, settled)).await? {
                    return Ok(outcome);
                }
            }
            let Some(period) = self.left.pop_front() else { break };
            if miss.insert(apply(attempt, statement, period, statement.filter, false).await?).is_final() {
                self.last = Some(period);
                return Ok(miss.unwrap_or_default());
            }
        }
        attempt.check_layout().await?;
        match (on_miss, miss) {
            (OnMiss::Nothing, Some(miss)) => Ok(miss),
            (OnMiss::Upsert, _) => Box::pin(document::upsert(attempt, statement, statement.filter)).await,
            _ => apply(attempt, statement, attempt.cx.layout().open(), statement.filter, statement.upsert).await,
        }
    }

    /// How many of the next periods no document can move into, so that a read can rule them out.
    fn settled(&self, attempt: &Attempt) -> usize {
        let closes = attempt.cx.layout().rule.closes_periods();
        self.left.iter().take_while(|period| period.is_closed() || !closes).count()
    }

    /// Whether a match in `period` may have to move first.
    fn must_read(&self, attempt: &Attempt, period: &Period) -> bool {
        self.writes_time && period.is_closed() && !moves::stays(attempt, period)
    }

    /// Leaves out those of the next `count` periods that come before the first match. Changes that match if it must be
    /// read first.
    async fn read_ahead(&mut self, attempt: &mut Attempt<'w, '_>, count: usize) -> Attempted<Option<Outcome>> {
        let (cx, statement) = (attempt.cx, self.statement);
        let periods: Vec<_> = self.left.range(..count).copied().collect();
        let selector = statement.query().selector(cx.routing);
        let find = |attempt: &Attempt| statement.query().find_in(cx.routing, attempt.call.context(), &periods);
        if periods.iter().any(|period| self.must_read(attempt, period)) {
            // The key filters of the periods that a document has left still have its key, but it is in the newest.
            if !self.must_read(attempt, periods[0]) && selector.is_point {
                return Ok(None);
            }
            let plan = find(attempt);
            let changed = read_and_change(attempt, statement, plan).await?;
            self.left.drain(..count);
            self.last = changed.as_ref().map(|changed| changed.period);
            return Ok(changed.map(|changed| changed.outcome));
        }
        // The user may have no right to read, and any other failure is left for the write to meet.
        let first = match SearchPlan::for_first_match(cx, statement, &periods) {
            _ if !self.may_search || statement.matches_by_chance() || needs_every_period(cx, &selector) => None,
            Some(plan) => find::matching_periods(attempt, plan).await?.map(|matching| matching.first().copied()),
            None if !cx.can.takes_pipelined_commands() => None,
            None => {
                let plan = find(attempt);
                match find::first(attempt, statement, plan, &mut Snapshot::None).await {
                    Ok(found) => Some(found.and_then(|(with, _)| periods.iter().position(|p| p.name == with.name))),
                    Err(stop) if cx.in_transaction || stop.is_io() => return Err(stop),
                    Err(_) => None,
                }
            }
        };
        self.may_search = first.is_some();
        self.left.drain(..first.map_or(0, |first| first.unwrap_or(count)));
        Ok(None)
    }
}

/// A document that was read, and then changed.
pub struct Changed<'w> {
    pub outcome: Outcome,
    pub id: Option<ValueBuf>,
    /// Where it was found.
    period: &'w Period,
}

/// Changes the first document that `plan` finds, if it finds one.
pub async fn read_and_change<'w>(
    attempt: &mut Attempt<'w, '_>,
    statement: &Statement<'_>,
    plan: MergePlan,
) -> Attempted<Option<Changed<'w>>> {
    let (Writes { time, keys }, periods) = (Writes::of(attempt.cx, statement), &attempt.cx.layout().periods);
    let may_move = |period: &Period| period.is_closed() && (keys || (time && !moves::stays(attempt, period)));
    // A snapshot does not tell why a move has failed, so a second attempt does without. And it moves rows as they come.
    let is_simple = attempt.progress.waits.since.is_none() && plan.hidden.is_empty();
    let wants_snapshot = is_simple && plan.periods.iter().any(|at| may_move(&periods[*at]));
    let mut snapshot = if wants_snapshot { Snapshot::for_moves(attempt) } else { Snapshot::None };
    let change = async {
        let Some((period, doc)) = find::first(attempt, statement, plan, &mut snapshot).await? else { return Ok(None) };
        let outcome = document::change(attempt, statement, period, doc.as_doc(), &mut snapshot).await?;
        Ok::<_, Stop>(Some((period, doc, outcome)))
    };
    let changed = change.await;
    if changed.as_ref().is_err_and(Stop::is_io) {
        return changed.map(|_| None);
    }
    let has_matched = matches!(&changed, Ok(Some((.., outcome))) if outcome.count > 0);
    let has_moved = snapshot.close(attempt, has_matched).await?;
    Ok(changed?.map(|(period, doc, outcome)| {
        if has_moved {
            moves::weigh(attempt, &[(period, doc.as_doc())]);
        }
        Changed { outcome, id: doc.as_doc().get("_id").map(ValueBuf::new), period }
    }))
}

/// The result of an earlier try of the statement, if the shard of one of `holders` has it on record. Each is sent the
/// statement with a filter that matches nothing.
pub async fn recorded(
    attempt: &mut Attempt<'_, '_>,
    statement: &Statement<'_>,
    holders: &[&Period],
) -> Attempted<Option<Outcome>> {
    let nothing = seeding(statement.filter);
    // Nothing is searched, and not every holder need have the hinted index.
    let entry = statement.entry(nothing.as_doc(), false).as_doc().without(&["hint"]);
    let (entries, ids) = ([entry.as_doc()], numbering(true, [statement.id].into_iter()));
    let question = |period: &&Period| {
        let (command, sequence) = statement.command(&period.name, &entries, ids.clone());
        (Role::Write, command, sequence)
    };
    let replies = attempt.call.exchange.send_all(holders.iter().map(question).collect()).await?;
    // Any other reply takes the usual way, which knows what to make of errors.
    for (period, _) in holders.iter().zip(&replies).filter(|(_, reply)| !WriteReply(reply.body()).matched_nothing()) {
        let outcome = apply(attempt, statement, period, nothing.as_doc(), false).await?;
        if outcome.is_final() {
            return Ok(Some(outcome));
        }
    }
    Ok(None)
}
