//! The statements of a bulk, in groups: one round trip finds their documents, and another changes them.

use std::collections::VecDeque;

use super::snapshot::{Snapshot, last_start, rows_of};
use super::{Attempt, Attempted, Executor, Outcome, Stop, WriteStep, in_doubt, moves, run_statement};
use super::{apply::check_late_delete, apply::command, own_transaction::OwnTransaction, unique::KeyProbe};
use crate::{
    exec::Result,
    model::Events,
    plan::{
        Entry, Group, Part, PartResult, PartStop, Route, Rows, Sequencing, Statement, missed_deadline, probes_for,
        with_deadline,
    },
    upstream::{Role, accepted},
    value::{ArrayBuf, Doc, DocBuf},
    wire::{Code, Refusal, Reply, WriteReply},
};

/// The most statements in one group. Those after an error are sent again.
const LARGEST_GROUP: usize = 1000;
/// The most in the group after one that has ended early.
const SMALL_GROUP: usize = 16;
/// The most statements that are run alone before another group is tried.
const LONGEST_PAUSE: usize = 64;

/// Runs statements of one form, and gives the outcome of each up to the error that stops an `ordered` bulk. Unless they
/// are `itemised`, the counts of several may be summed in one of them.
pub async fn run_bulk(
    executor: &mut Executor<'_, '_>,
    statements: &[Statement<'_>],
    ordered: bool,
    itemised: bool,
) -> Result<Vec<Outcome>> {
    let mut bulk = Bulk {
        statements,
        ordered,
        itemised,
        pending: (0..statements.len()).map(|at| Pending { at, goes_alone: false }).collect(),
        outcomes: statements.iter().map(|_| Outcome::default()).collect(),
        window: LARGEST_GROUP,
        has_read: false,
        has_aborted: false,
    };
    let mut pause = 1;
    while let Some(&Pending { at, goes_alone }) = bulk.pending.front() {
        if goes_alone {
            bulk.pending.pop_front();
            let outcome = run_statement(executor, &statements[at]).await?;
            bulk.end(at, outcome);
            continue;
        }
        let before = bulk.pending.len();
        bulk.has_read = false;
        match executor.run(&mut bulk).await {
            Err(Stop::Fault(fault)) => return Err(fault),
            // The failure has ended the transaction.
            Err(Stop::Failed(error)) if executor.call.request().in_transaction() => {
                bulk.end(at, Outcome::failed(error))
            }
            _ => {}
        }
        // Reads for statements that then cannot go together must not cost more than the statements do.
        let ended = before - bulk.pending.len();
        bulk.window = (2 * ended).clamp(SMALL_GROUP, LARGEST_GROUP);
        if ended > 1 {
            pause = 1;
        } else if bulk.has_read {
            bulk.pending.iter_mut().take(pause).for_each(|pending| pending.goes_alone = true);
            pause = (2 * pause).min(LONGEST_PAUSE);
        } else if ended == 0 {
            bulk.pending[0].goes_alone = true;
        }
    }
    Ok(bulk.outcomes)
}

#[derive(Clone, Copy)]
struct Pending {
    at: usize,
    goes_alone: bool,
}

struct Bulk<'b> {
    statements: &'b [Statement<'b>],
    ordered: bool,
    itemised: bool,
    /// The statements that have not ended, in the client's order.
    pending: VecDeque<Pending>,
    outcomes: Vec<Outcome>,
    /// The most statements in the next group.
    window: usize,
    /// Whether periods were read for the last group.
    has_read: bool,
    /// A group has failed in a transaction, so later ones do without.
    has_aborted: bool,
}

/// Runs the next group, if there is one.
impl WriteStep for Bulk<'_> {
    type Output = ();

    async fn attempt(&mut self, attempt: &mut Attempt<'_, '_>) -> Attempted<()> {
        let (cx, all) = (attempt.cx, self.statements);
        let next = self.pending.iter().take_while(|pending| !pending.goes_alone).take(LARGEST_GROUP);
        let next: Vec<_> = next.map(|pending| &all[pending.at]).collect();
        if next.len() < 2 || !attempt.has_lease() {
            return Ok(());
        }
        let (sequencing, to_open) = (Sequencing::new(cx, self.ordered), Route::all_to_open(cx, &next));
        let foresees_misses = sequencing == Sequencing::Gated && !self.itemised && cx.can.lists_retried_statements();
        let window = &next[..next.len().min(self.window)];
        let group = (to_open.len() < window.len()).then(|| Group::new(cx, window, foresees_misses));
        let Some(group) = group.filter(|group| group.size() > to_open.len().max(1)) else {
            attempt.request_rolls(to_open.iter().filter_map(|route| route.roll))?;
            return self.send(attempt, &to_open, sequencing).await.map(drop);
        };

        attempt.request_rolls(group.rolls())?;
        let may_move = group.may_move(|period| moves::stays(attempt, period));
        let mut snapshot = if may_move { Snapshot::for_moves(attempt) } else { Snapshot::None };
        let ran = self.run(attempt, &group, sequencing, &mut snapshot).await;
        if !ran.as_ref().is_err_and(Stop::is_io) {
            snapshot.close(attempt, matches!(ran, Ok(true))).await?;
        }
        ran.map(drop)
    }
}

impl Bulk<'_> {
    fn end(&mut self, at: usize, outcome: Outcome) {
        let stops = self.ordered && outcome.error.is_some();
        self.outcomes[at] = outcome;
        if stops {
            self.pending.clear();
            self.outcomes.truncate(at + 1);
        }
    }

    /// Says whether a statement has matched a document that was to move.
    async fn run<'w>(
        &mut self,
        attempt: &mut Attempt<'w, '_>,
        group: &Group<'w, '_>,
        sequencing: Sequencing,
        snapshot: &mut Snapshot,
    ) -> Attempted<bool> {
        let (cx, (periods, finds)): (_, (Vec<_>, Vec<_>)) = (attempt.cx, group.finds().into_iter().unzip());
        self.has_read = !finds.is_empty();
        let (replies, mut read) = (snapshot.read(attempt, finds).await?, Vec::new());
        for (period, reply) in periods.into_iter().zip(&replies) {
            match rows_of(reply) {
                Ok((rows, has_more)) => read.push(Rows { period, rows, has_more }),
                Err(stop) if cx.in_transaction => return Err(stop),
                // The user may have no right to read, and any other failure is left for a statement to meet.
                Err(_) => return Ok(false),
            }
        }
        let mut routes = group.routes(&read, |period| moves::stays(attempt, period));
        if sequencing == Sequencing::OneCommand {
            routes.truncate(sequencing.parts(&routes, self.itemised).iter().map(|part| part.entries.len()).sum());
        }
        let first_move = routes.iter().position(|route| route.moves.is_some()).unwrap_or(routes.len());
        if !snapshot.is_open() {
            routes.truncate(first_move);
        }
        attempt.request_rolls(routes.iter().filter_map(|route| route.roll))?;
        let unbounded: Vec<_> = routes.iter().filter(|route| route.unbounds_times).map(|route| route.period).collect();
        moves::await_unbounded_times(attempt, &unbounded)?;
        routes.truncate(first_conflict(attempt, &routes).await?);

        let moving: Vec<_> = routes.iter().filter_map(|route| route.moves).collect();
        let bypass = self.statements[0].bypasses_validation();
        if moving.is_empty() || routes.len() < 2 || !snapshot.move_to_open(attempt, &moving, bypass).await? {
            snapshot.release(attempt).await?;
            routes.truncate(first_move);
        }
        let ended = self.send(attempt, &routes, sequencing).await?;
        let has_moved = ended.iter().any(|at| routes[*at].moves.is_some());
        if has_moved {
            moves::weigh(attempt, &moving);
        }
        Ok(has_moved)
    }

    /// Sends the first pending statements by their `routes`, if there are several. Gives the positions among them of those
    /// that have ended without an error.
    async fn send(
        &mut self,
        attempt: &mut Attempt<'_, '_>,
        routes: &[Route<'_, '_>],
        sequencing: Sequencing,
    ) -> Attempted<Vec<usize>> {
        if routes.len() < 2 || !attempt.has_lease() {
            return Ok(Vec::new());
        }
        let statements = self.pending.range(..routes.len()).map(|pending| &self.statements[pending.at]);
        let mut committed = None;
        if !self.itemised && !self.has_aborted && sequencing.suits_a_transaction(attempt.cx, statements) {
            let parts = Sequencing::ByPeriod.parts(routes, false);
            committed = Box::pin(self.in_transaction(attempt, routes, &parts)).await?.map(|replies| (parts, replies));
            self.has_aborted = committed.is_none();
        }
        let (parts, replies) = match committed {
            Some(committed) => committed,
            None => {
                let parts = sequencing.parts(routes, self.itemised);
                let replies = self.exchange(attempt, routes, &parts).await?;
                (parts, replies)
            }
        };
        self.note_late_writes(attempt, &parts, &replies).await?;
        let ended = self.take_in(attempt, routes, &parts, &replies)?;
        // Without a lease, a statement may have missed a document in a period that opened meanwhile.
        match attempt.check_layout().await {
            checked if attempt.progress.late.is_empty() && !matches!(checked, Err(Stop::Retry(_))) => checked,
            _ => Err(in_doubt().into()),
        }
        .map(|()| ended)
    }

    /// The replies to `parts`, which are sent at once.
    async fn exchange(
        &self,
        attempt: &mut Attempt<'_, '_>,
        routes: &[Route<'_, '_>],
        parts: &[Part<'_>],
    ) -> Attempted<Vec<Reply>> {
        let (first, statement) = (&self.statements[0], |at: usize| self.statements[self.pending[at].at]);
        self.admit(attempt, parts).await?;

        let (gate, is_gate) = (Entry::gate(first.form), |entry: &Entry| entry.statement().is_none());
        let is_own_record = !attempt.cx.is_retryable && parts.iter().any(|part| part.entries.iter().any(is_gate));
        let doc_of = |entry: &Entry| entry.statement().map_or(&gate, |at| &routes[at].entry).as_doc();
        let entries_of = |part: &Part| -> Vec<Doc> { part.entries.iter().map(doc_of).collect() };
        let (entries, mut commands): (Vec<_>, _) = (parts.iter().map(entries_of).collect(), Vec::new());
        let (can, progress) = (attempt.cx.can, &*attempt.progress);
        // It takes the place of the deadline that a write of a unique key has.
        let lease_end = attempt.call.proxy.catalog.lease_end(&attempt.scope.pin);
        let deadline =
            last_start(attempt)?.map(|last| if attempt.cx.in_transaction { last } else { last.min(lease_end) });
        for (at, (part, entries)) in parts.iter().zip(&entries).enumerate() {
            let positions = part.entries.iter().map(|entry| entry.position());
            let statements: Vec<_> = positions.clone().map(statement).collect();
            let (mut command, sequence) = command(attempt, &statements, part.period, entries);
            if let Some(deadline) = deadline.filter(|_| at > 0) {
                command = with_deadline(command.as_doc(), deadline);
            }
            command.push("stmtIds", is_own_record.then(|| positions.collect::<ArrayBuf>()));
            // The last command waits for them all. A standalone server refuses some write concerns before it writes.
            let is_last = at + 1 == parts.len() && (progress.writes == 0 || routes.len() == self.pending.len());
            let waits = is_last || !can.has_one_write_history() || !can.has_transactions();
            commands.push((if waits { Role::Write } else { Role::EarlyWrite }, command, sequence));
        }
        let exchange = &mut attempt.call.exchange;
        let replies = if is_own_record {
            exchange.send_all_recorded(commands).await?
        } else {
            exchange.send_all(commands).await?
        };
        // In a transaction, nothing keeps a command from overtaking one that the server has refused for overload.
        if exchange.was_reordered && self.ordered && attempt.cx.in_transaction {
            let cause = "the server refused a part of an ordered bulk for overload. Retry the transaction.";
            return Err(Code::WriteConflict.refuse(cause).transient().into());
        }
        // More than one write calls for a last one that waits for the write concern.
        attempt.progress.writes = 1 + usize::from(attempt.call.exchange.replies.owes_concern);
        Ok(replies)
    }

    /// The replies to `parts`, once they have been committed together. None if a statement has failed or missed its match,
    /// and nothing has been written.
    async fn in_transaction(
        &self,
        attempt: &mut Attempt<'_, '_>,
        routes: &[Route<'_, '_>],
        parts: &[Part<'_>],
    ) -> Attempted<Option<Vec<Reply>>> {
        self.admit(attempt, parts).await?;
        let entries_of =
            |part: &Part| part.entries.iter().map(|entry| routes[entry.position()].entry.as_doc()).collect();
        let (entries, mut steps): (Vec<Vec<_>>, _) = (parts.iter().map(entries_of).collect(), Vec::new());
        for (part, entries) in parts.iter().zip(&entries) {
            let statements = part.entries.iter().map(|entry| self.statements[self.pending[entry.position()].at]);
            let (command, sequence) = command(attempt, &statements.collect::<Vec<_>>(), part.period, entries);
            steps.push((part.period, command, sequence));
        }
        let run = async {
            let mut transaction = OwnTransaction::begin_all(attempt, Events::Shown, &steps).await?;
            let replies = std::mem::take(&mut transaction.replies);
            let stands = |(part, reply): (&Part, &Reply)| {
                part.result(routes, WriteReply(reply.body()), |at| at as i32).stop.is_none()
            };
            match parts.iter().zip(&replies).all(stands) {
                true => transaction.commit().await.map(|()| Some(replies)),
                false => transaction.abort().await.map(|()| None),
            }
        };
        match run.await {
            Err(Stop::Failed(_) | Stop::Retry(_)) => Ok(None),
            outcome => outcome,
        }
    }

    async fn admit(&self, attempt: &mut Attempt<'_, '_>, parts: &[Part<'_>]) -> Attempted<()> {
        let first = &self.statements[0];
        let (closed, open): (Vec<_>, Vec<_>) = parts.iter().map(|part| part.period).partition(|p| p.is_closed());
        attempt.admit_all(&open, !first.is_delete() && first.bypasses_validation()).await?;
        attempt.admit_all(&closed, false).await?;
        attempt.check_lease()
    }

    /// Looks at what `parts` have written, in case the lease has ended meanwhile.
    async fn note_late_writes(
        &self,
        attempt: &mut Attempt<'_, '_>,
        parts: &[Part<'_>],
        replies: &[Reply],
    ) -> Attempted<()> {
        for (part, reply) in parts.iter().zip(replies) {
            let written = WriteReply(reply.body());
            if self.statements[0].is_delete() {
                check_late_delete(attempt, part.period, written.count()).await?;
            } else if !attempt.has_lease() && written.count() > 0 {
                attempt.note_gain(part.period, written, &[]).await?;
            }
        }
        Ok(())
    }

    /// Ends the statements whose results stand, and leaves the others pending.
    fn take_in(
        &mut self,
        attempt: &Attempt,
        routes: &[Route],
        parts: &[Part],
        replies: &[Reply],
    ) -> Attempted<Vec<usize>> {
        let (mut sent, mut ended) = (self.pending.iter().take(routes.len()).copied().collect::<Vec<_>>(), Vec::new());
        let (mut errors, in_transaction) = (Vec::new(), attempt.cx.in_transaction);
        for (part, reply) in parts.iter().zip(replies) {
            let reply = accepted(reply.clone())?;
            let id = |at: usize| if attempt.cx.is_retryable { self.statements[sent[at].at].id } else { at as i32 };
            let result = part.result(routes, WriteReply(reply.body()), id);
            self.count(&sent, &result);
            ended.extend(result.ended);
            match result.stop {
                None => {}
                Some(PartStop::Gate) => break,
                Some(PartStop::Missed(at)) => sent[at].goes_alone = true,
                // Each is sent again in a command of its own.
                Some(PartStop::SomeMissed) => self.itemised = true,
                Some(PartStop::Failed(at, error)) => {
                    let cause = error.as_doc();
                    let is_fence = attempt.met_fence(part.period, cause);
                    if is_fence && in_transaction {
                        return Err(attempt.blocked(Some(part.period)));
                    }
                    if in_transaction && missed_deadline(cause) {
                        return Err(Refusal::out_of_time().into());
                    }
                    // These may not stand when the statement is run again alone.
                    let may_pass = is_fence || Code::DuplicateKey.is_in(cause) || missed_deadline(cause);
                    sent[at].goes_alone = true;
                    errors.extend((in_transaction || !may_pass).then_some((at, error)));
                    if self.ordered {
                        break;
                    }
                }
            }
        }
        let mut left: Vec<_> = sent.iter().copied().map(Some).collect();
        ended.iter().chain(errors.iter().map(|(at, _)| at)).for_each(|at| left[*at] = None);
        self.pending.drain(..sent.len());
        left.into_iter().flatten().rev().for_each(|pending| self.pending.push_front(pending));
        errors.into_iter().for_each(|(at, error)| self.end(sent[at].at, Outcome::failed(error)));
        Ok(ended)
    }

    /// Gives each upsert its `_id`, and the first other statement that has ended the rest of the counts.
    fn count(&mut self, sent: &[Pending], result: &PartResult) {
        for (at, id) in &result.upserted {
            self.outcomes[sent[*at].at] = Outcome { count: 1, upserted: Some(id.clone()), ..Outcome::default() };
        }
        if let Some(at) = result.ended.iter().map(|at| sent[*at].at).find(|at| self.outcomes[*at].upserted.is_none()) {
            let count = result.count.saturating_sub(result.upserted.len());
            self.outcomes[at] = Outcome { count, modified: result.modified, ..Outcome::default() };
        }
    }
}

/// The position of the first route that claims a key which a closed period holds, or else their number.
async fn first_conflict(attempt: &mut Attempt<'_, '_>, routes: &[Route<'_, '_>]) -> Attempted<usize> {
    let claims =
        routes.iter().enumerate().filter_map(|(at, route)| Some((at, route.claims.as_ref().map(DocBuf::as_doc)?)));
    let ((positions, docs), cx): ((Vec<_>, Vec<_>), _) = (claims.unzip(), attempt.cx);
    if docs.is_empty() {
        return Ok(routes.len());
    }
    let (open, mut probe) = (cx.layout().open(), KeyProbe { attempt, docs: &docs, own: None });
    let conflicts = probe.reported(&probes_for(cx, &docs, open), open).await?;
    Ok(conflicts.keys().next().map_or(routes.len(), |first| positions[*first]))
}
