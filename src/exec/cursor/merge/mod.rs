//! Runs a [`MergePlan`]. A period is opened only when its rows could come next, so a limit that the first period
//! meets costs one command.

mod fetch;
mod open;

use std::{cmp::Ordering, collections::HashSet};

use super::source::{Row, Source, fits, is_repeatable};
use crate::{
    plan::{
        Routing,
        read::{FIRST_BATCH, Matches, MergePlan, Progress, Selection},
    },
    upstream::{Exchange, Fault},
    value::{ArrayBuf, Doc, DocBuf, Value},
};

/// The bytes of rows that one cursor aims to hold over all its periods, and to give in a later batch.
const BUFFER: usize = 4 << 20;
/// The most `_id`s remembered to tell a moved document from a new one: more than one batch has.
const REMEMBERED: usize = 1_000_000;

pub struct Merge {
    routing: Routing,
    /// What is left to read.
    plan: MergePlan,
    /// Sources with a row or a cursor. Only the last can be out of rows, and its row comes next.
    #[expect(clippy::vec_box, reason = "they change places for every row")]
    active: Vec<Box<Source>>,
    /// The `_id`s met so far, while the plan drops repeats.
    seen: HashSet<Vec<u8>>,
    progress: Progress,
    /// The periods that have been opened, where the plan has a shape. In the end, only those that were needed.
    opened: Option<Vec<usize>>,
    /// Periods that were opened as part of a union, which the server reads when it comes to them.
    united: Vec<usize>,
    row_size: Option<usize>,
    /// The bytes of the batches given so far. Even an empty batch has some, so it is zero only for the first.
    given: usize,
    /// The period whose next batch has been asked for ahead of time. There is none between batches.
    prefetching: Option<usize>,
}

fn without(doc: Doc, hidden: &[String]) -> DocBuf {
    doc.iter().filter(|(name, _)| hidden.iter().all(|hidden| hidden.as_bytes() != *name)).collect()
}

impl Merge {
    pub fn new(routing: &Routing, plan: MergePlan) -> Self {
        Merge {
            routing: routing.clone(),
            opened: plan.shape.map(|_| Vec::new()),
            plan,
            progress: Progress::default(),
            active: Vec::new(),
            seen: HashSet::new(),
            united: Vec::new(),
            row_size: None,
            given: 0,
            prefetching: None,
        }
    }

    pub fn is_done(&self) -> bool {
        self.plan.window.limit == Some(0) || (self.plan.periods.is_empty() && self.active.is_empty())
    }

    /// The periods that the server has yet to open; none if that may be any of them.
    pub fn unread(&self) -> Option<Vec<usize>> {
        let is_known = !matches!(self.plan.scan.selection, Selection::Prepared(..));
        is_known.then(|| self.plan.periods.iter().chain(&self.united).copied().collect())
    }

    /// The size of a pipeline that is yet to be sent, and may have gathered rows in it.
    pub(super) fn copied_bytes(&self) -> usize {
        if let Selection::Prepared(_, stages) = &self.plan.scan.selection { stages.size() } else { 0 }
    }

    /// The shape of a read that has ended, and how many periods it could not have done without.
    pub fn periods_needed(&self) -> Option<(u64, usize)> {
        self.plan.shape.zip(self.opened.as_ref().filter(|_| self.is_done()).map(Vec::len))
    }

    fn stop_allowing_for_moves(&mut self) {
        if self.plan.stop_allowing_for_moves(&self.routing) {
            self.seen = HashSet::new();
        }
    }

    /// Puts a source where its next row belongs. Of equal rows the older comes first, or last going down.
    fn place(&mut self, mut source: Box<Source>) {
        if source.left() == 0 && !source.is_open() {
            return;
        }
        let Some(order) = self.plan.order.as_ref().filter(|_| source.left() > 0) else {
            return self.active.push(source);
        };
        source.note_lead(order);
        let comes_later = |other: &Source| {
            let rest =
                || other.next().zip(source.next()).map_or(Ordering::Less, |(a, b)| order.compare(a.key, b.key, 1));
            let age = || match order.leading() {
                Some((_, true)) => source.period.cmp(&other.period),
                _ => other.period.cmp(&source.period),
            };
            other.left() > 0 && order.compare_leads(other.lead(), source.lead()).then_with(rest).then_with(age).is_gt()
        };
        // Mostly the source that gave the last row has the next one too.
        let is_next = self.active.last().is_none_or(|last| comes_later(last));
        let at = if is_next { self.active.len() } else { self.active.partition_point(|other| comes_later(other)) };
        self.active.insert(at, source);
    }

    /// Takes the next row, which [`Merge::prepare`] has found, and gives it with its period to `emit`
    /// unless it is a repeat or is skipped.
    fn take(&mut self, emit: impl FnOnce(usize, Doc, &[String])) {
        let Some(source) = self.active.last() else { return };
        let Some(Row { doc, .. }) = source.next() else { return };
        let remember = |id: Value| self.seen.insert([&[id.tag as u8], id.bytes].concat());
        let is_new = !self.plan.drops_repeats || doc.get("_id").is_none_or(remember);
        let is_given = is_new && self.plan.window.skip == 0;
        if is_given {
            emit(source.period, doc, &self.plan.hidden);
        }
        self.plan.window.skip -= i64::from(is_new && !is_given);
        self.advance(1, usize::from(is_given));
        if self.seen.len() > REMEMBERED {
            self.stop_allowing_for_moves();
        }
    }

    /// Takes a period's whole batch as it came, if all of it is next and needs no change.
    fn take_whole(&mut self, count: usize) -> Option<ArrayBuf> {
        let [source] = &self.active[..] else { return None };
        let ((batch, last), rows) = (source.untouched()?, source.left());
        let is_plain = self.plan.hidden.is_empty() && !self.plan.drops_repeats && self.plan.window.skip == 0;
        let is_wanted = rows <= count && self.plan.window.limit.is_none_or(|limit| rows as i64 <= limit);
        let whole = (is_plain && is_wanted && self.plan.precedes_unopened(&self.routing, last.key))
            .then(|| ArrayBuf::copy_of(batch, rows))?;
        self.advance(rows, rows);
        Some(whole)
    }

    fn advance(&mut self, taken: usize, given: usize) {
        self.plan.window.limit = self.plan.window.limit.map(|limit| limit - given as i64);
        self.progress.taken += taken;
        if let Some(mut source) = self.active.pop() {
            if let (Some(opened), Some(0)) = (&mut self.opened, self.plan.window.limit)
                && let Some(last) = source.peek(taken - 1)
            {
                opened.retain(|period| !self.plan.precedes(&self.routing, last.key, *period));
            }
            source.advance(taken);
            self.place(source);
        }
        if self.plan.matches == Matches::One {
            self.plan.window.limit = Some(0);
        }
    }

    pub(super) async fn batch(&mut self, exchange: &mut Exchange<'_>, count: usize) -> Result<ArrayBuf, Fault> {
        let mut batch = ArrayBuf::default();
        match self.fill(exchange, &mut batch, count).await {
            // The rows that were merged have left their sources, so they go out as a short batch.
            Err(fault) if self.given > 0 && !batch.is_empty() && is_repeatable(&fault) => {}
            filled => filled?,
        }
        self.stop_allowing_for_moves();
        self.given += batch.size();
        Ok(batch)
    }

    async fn fill(&mut self, exchange: &mut Exchange<'_>, batch: &mut ArrayBuf, count: usize) -> Result<(), Fault> {
        // Even a request for no rows goes to the database, which alone can authorise it.
        let wants_none = count == 0 || self.plan.window.limit == Some(0);
        if wants_none && self.progress.opened == 0 && !self.plan.periods.is_empty() {
            Box::pin(self.open_each(exchange, 1, 0)).await?;
        }
        let most = if self.given > 0 { BUFFER } else { usize::MAX };
        let mut due = if self.is_long(exchange) { 0 } else { usize::MAX };
        while batch.len() < count && batch.size() < most && !self.is_done() {
            if batch.size() >= due {
                due = batch.size() + Box::pin(self.prefetch(exchange, count)).await?;
            }
            if self.must_refill() || self.must_open() {
                self.prepare(exchange, count - batch.len()).await?;
                if batch.is_empty()
                    && let Some(whole) = self.take_whole(count)
                {
                    *batch = whole;
                    // The client can take this in while the next period is read.
                    if most == BUFFER && batch.size() > BUFFER / 16 {
                        break;
                    }
                    continue;
                }
                batch.reserve(self.active.last().map_or(0, |source| source.batch().bytes().len()));
            }
            let next = self.active.last().and_then(|source| source.next());
            if next.is_some_and(|row| !fits(batch, row.doc.bytes().len())) {
                break;
            }
            self.take(
                |_, doc, hidden| if hidden.is_empty() { batch.push(doc) } else { batch.push(without(doc, hidden)) },
            );
        }
        self.receive_prefetch(exchange).await
    }

    /// Passes the rows that are skipped, and gives the key of the row that comes next.
    pub async fn skip(&mut self, exchange: &mut Exchange<'_>) -> Result<Option<Doc<'_>>, Fault> {
        loop {
            if self.must_refill() || self.must_open() {
                self.prepare(exchange, FIRST_BATCH).await?;
            }
            if self.plan.window.skip == 0 || self.is_done() {
                return Ok(self.active.last().and_then(|source| source.next()).map(|row| row.key));
            }
            self.take(|_, _, _| {});
        }
    }

    /// The first row and the period it is in.
    pub async fn first(mut self, exchange: &mut Exchange<'_>) -> Result<Option<(usize, DocBuf)>, Fault> {
        // The rows of a union do not say which period they are from.
        self.plan.union_width = 1;
        self.prepare(exchange, 1).await?;
        let mut first = None;
        self.take(|period, doc, hidden| first = Some((period, without(doc, hidden))));
        self.close(exchange).await.map(|()| first)
    }

    pub(super) fn kill_commands(&self) -> Vec<DocBuf> {
        self.active.iter().filter_map(|source| source.cursor.kill_command()).collect()
    }

    pub async fn close(&mut self, exchange: &mut Exchange<'_>) -> Result<(), Fault> {
        let kills = self.kill_commands();
        self.active.iter_mut().for_each(|source| source.cursor.id = 0);
        exchange.kill_cursors(kills).await
    }
}
