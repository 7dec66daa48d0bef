//! Reads several periods as one: in turn when unsorted, and interleaved when sorted.
//!
//! A period is opened only when its rows could come next, so a limit that the first period meets
//! costs one command.

use std::{
    cmp::Ordering,
    collections::{HashSet, VecDeque},
    sync::Arc,
};

use super::{
    Order, Scan, Selection, fits,
    source::{Row, Source},
};
use crate::{
    doc,
    route::{Bound, Layout, Period, View, pipeline, pipeline::Window},
    upstream::{Exchange, Fault},
    value::{ArrayBuf, Doc, DocBuf, Value, compare},
    wire::Code,
};

/// The bytes of rows that one cursor aims to hold over all its periods, and to give in a later batch.
const BUFFER: usize = 4 << 20;
/// The bytes of rows that a sorted read holds at most to be exact while documents move.
const READ_AHEAD: usize = 32 << 20;
/// Rows asked of a period before the size of any is known.
const FIRST_GUESS: usize = 1000;
/// The most `_id`s remembered to tell a moved document from a new one: more than one batch has.
const REMEMBERED: usize = 1_000_000;

/// A period with fewer rows than this costs more in its round trip than in its rows.
const FEW_ROWS: usize = 100;
/// The cursors that one read keeps open where they are scarce, for as long as it has room to do without more.
const FEW_CURSORS: usize = 2;
/// The most periods in one union.
const UNION: usize = 32;

pub struct Merge {
    view: View,
    scan: Scan,
    order: Option<Order>,
    /// What is left of it.
    window: Window,
    /// The only period's own server does the skipping.
    delegated_skip: i64,
    /// Periods not yet opened, by their place in the layout.
    waiting: VecDeque<usize>,
    /// Sources with a row or a cursor. Only the last can be out of rows, and its row comes next.
    #[expect(clippy::vec_box, reason = "they change places for every row")]
    active: Vec<Box<Source>>,
    /// Set while a document may be met in two periods.
    seen: Option<HashSet<Vec<u8>>>,
    /// How many periods at the end of `waiting` are there for the second time.
    second_looks: usize,
    /// Fields that the proxy asked for and the client did not.
    hidden: Vec<String>,
    /// No more than one row can match.
    is_single: bool,
    /// Rows are being given in batches, which need not say what period each is from.
    has_begun: bool,
    /// How many periods in a row have had few rows, or none.
    sparse: usize,
    /// Periods that were opened as part of a union, which the server reads when it comes to them.
    united: Vec<usize>,
    row_size: Option<usize>,
}

fn without(doc: Doc, hidden: &[String]) -> DocBuf {
    doc.iter().filter(|(name, _)| hidden.iter().all(|hidden| hidden.as_bytes() != *name)).collect()
}

impl Merge {
    /// Unsorted, `periods` are read in the order given.
    pub fn new(view: &View, periods: &[&Period], scan: Scan, order: Option<Order>, mut window: Window) -> Self {
        let alone = periods.len() == 1 && matches!(scan.selection, Selection::Filter(_));
        let mut merge = Merge {
            view: view.clone(),
            scan,
            hidden: order.iter().filter_map(Order::key_projection).map(|_| Order::KEY.into()).collect(),
            order,
            delegated_skip: if alone { std::mem::take(&mut window.skip) } else { 0 },
            window,
            waiting: periods.iter().map(|period| view.layout.position(period)).collect(),
            active: Vec::new(),
            seen: None,
            second_looks: 0,
            is_single: false,
            has_begun: false,
            sparse: 0,
            united: Vec::new(),
            row_size: None,
        };
        merge.sort_waiting();
        merge
    }

    /// Puts the periods in the order in which their rows can first come, those with no bound first.
    fn sort_waiting(&mut self) {
        if let Some((path, descending)) = self.order.as_ref().and_then(Order::leading) {
            let is_trusted = self.seen.is_none()
                && self.order.as_ref().is_some_and(Order::trusts_all)
                && self.waiting.iter().is_sorted();
            if let Some(unknown) = self.view.rises(path).filter(|_| is_trusted) {
                // They are in order already, but for those of which nothing is known.
                let (mut first, mut rest): (VecDeque<_>, VecDeque<_>) =
                    self.waiting.iter().partition(|at| unknown.binary_search(at).is_ok());
                if descending {
                    first.make_contiguous().reverse();
                    rest.make_contiguous().reverse();
                }
                first.append(&mut rest);
                self.waiting = first;
                return;
            }
            let mut bounded: Vec<_> = self.waiting.iter().map(|period| (*period, self.bound(*period))).collect();
            // Periods are nearly in order already, which the sort notices.
            if descending {
                bounded.reverse();
            }
            bounded.sort_by(|(_, a), (_, b)| match (a, b) {
                (Some(a), Some(b)) if descending => compare(b.as_value(), a.as_value()),
                (Some(a), Some(b)) => compare(a.as_value(), b.as_value()),
                _ => a.is_some().cmp(&b.is_some()),
            });
            self.waiting = bounded.into_iter().map(|(period, _)| period).collect();
        }
    }

    pub fn hiding(mut self, fields: Vec<String>) -> Self {
        self.hidden.extend(fields);
        self
    }

    /// Reads the periods together from the start, since each will have few rows.
    pub fn sparse(self) -> Self {
        Merge { sparse: UNION, ..self }
    }

    /// Ends at the first row, since no other can match.
    pub fn single(self) -> Self {
        Merge { is_single: true, ..self }
    }

    /// Makes the first batch exact while documents move. Periods are read oldest first, each before
    /// the next, so a moving document is met at least once; repeats are dropped by `_id`.
    pub fn despite_moves(mut self, hide_id: bool) -> Self {
        if self.order.is_some() {
            self.waiting.make_contiguous().sort_unstable();
        } else if let (Some(&first), Some(&last)) = (self.waiting.front(), self.waiting.back()) {
            // Read backwards, the newest period is read again at the end.
            let periods = &self.view.layout.periods;
            let open: Vec<_> =
                self.waiting.iter().copied().filter(|period| first > last && !periods[*period].is_closed()).collect();
            self.second_looks = open.len();
            self.waiting.extend(open);
        }
        self.hidden.extend(hide_id.then(|| "_id".into()));
        Merge { seen: Some(HashSet::new()), ..self }
    }

    /// A result that is longer than one batch need not be exact, and must not be remembered whole.
    fn stop_tracking(&mut self) {
        if let Some(first_looks) = self.waiting.len().checked_sub(self.second_looks).filter(|_| self.seen.is_some()) {
            self.waiting.truncate(first_looks);
            (self.seen, self.second_looks) = (None, 0);
            self.sort_waiting();
        }
    }

    fn bound(&self, period: usize) -> Option<Bound<'_>> {
        let order = self.order.as_ref().filter(|_| self.seen.is_none())?;
        let (path, descending) = order.leading()?;
        self.view
            .bound(&self.view.layout.periods[period], path, descending)
            .filter(|bound| order.trusts(bound.as_value()))
    }

    pub fn is_done(&self) -> bool {
        self.window.limit == Some(0) || (self.waiting.is_empty() && self.active.is_empty())
    }

    /// The layout, and the places in it of the periods that may yet be opened.
    pub fn unread(&self) -> (Arc<Layout>, Vec<usize>) {
        let layout = self.view.layout.clone();
        match self.scan.selection {
            Selection::Prepared(..) => (layout.clone(), (0..layout.periods.len()).collect()),
            _ => (layout, self.waiting.iter().chain(&self.united).copied().collect()),
        }
    }

    /// Whether `row` comes before all that the periods not yet opened can have.
    fn is_clear(&self, row: Row) -> bool {
        let (Some(&next), Some(order)) = (self.waiting.front(), &self.order) else { return true };
        self.bound(next).is_some_and(|bound| order.precedes(row.key, bound.as_value()))
    }

    /// Whether the next period must be opened before a row can be given.
    fn must_open(&self) -> bool {
        !self.waiting.is_empty()
            && !self.active.last().and_then(|source| source.next()).is_some_and(|row| self.is_clear(row))
    }

    /// Whether a sorted period must give all that the batch may need before the next is opened.
    fn is_reading_ahead(&self) -> bool {
        self.seen.is_some() && self.order.is_some() && !self.waiting.is_empty()
    }

    fn must_refill(&self) -> bool {
        self.active.last().is_some_and(|source| source.left() == 0)
    }

    /// How many rows to ask a period for, when `wanted` more are to be given.
    fn fetch_size(&self, wanted: usize) -> Option<usize> {
        let needed = wanted.saturating_add(self.window.skip as usize);
        let sharing = if self.order.is_some() { self.active.len() + self.waiting.len() } else { 1 };
        let affordable = match self.row_size {
            _ if self.is_reading_ahead() => usize::MAX,
            Some(size) => (BUFFER / sharing.max(1) / size.max(1)).max(2),
            None if sharing > 1 => FIRST_GUESS,
            None => usize::MAX,
        };
        Some(needed.min(affordable).min(i32::MAX as usize))
    }

    /// Opens and refills sources until the next row is known, or there is none.
    async fn prepare(&mut self, exchange: &mut Exchange<'_>, wanted: usize) -> Result<(), Fault> {
        let keyed = self.order.as_ref().is_some_and(|order| order.is_keyed);
        loop {
            // Where cursors are scarce, asking for more than is needed ends most of them at once.
            let is_scarce = !exchange.can().is_mongodb();
            let size = self.fetch_size(wanted).map(|size| if is_scarce { size.max(FIRST_GUESS) } else { size });
            let mut source = if self.must_refill()
                && let Some(mut source) = self.active.pop()
            {
                source.refill(exchange, size, keyed).await?;
                source
            } else if self.must_open()
                && let Some(period) = self.waiting.pop_front()
            {
                Box::new(self.open(exchange, period, size).await?)
            } else {
                return Ok(());
            };
            self.row_size = source.row_size.or(self.row_size);
            if is_scarce {
                self.spare_cursors(exchange, &mut source).await?;
            }
            self.place(source);
            if self.is_reading_ahead()
                && self.active.iter().map(|source| source.left() * source.row_size.unwrap_or(0)).sum::<usize>()
                    > READ_AHEAD
            {
                self.stop_tracking();
            }
        }
    }

    /// Reads a source to its end, if others have cursors open and there is room for its rows.
    async fn spare_cursors(&mut self, exchange: &mut Exchange<'_>, source: &mut Source) -> Result<(), Fault> {
        if self.active.iter().filter(|source| source.has_cursor()).count() >= FEW_CURSORS {
            source
                .read_ahead(
                    exchange,
                    READ_AHEAD.saturating_sub(self.active.iter().map(|source| source.bytes_ahead()).sum()),
                )
                .await?;
        }
        if self.order.as_ref().is_some_and(|order| source.batch().docs().any(|row| order.is_blind_to(row))) {
            source.kill(exchange).await?;
            let cause =
                "mongoroll cannot merge periods by strings under a collation on Amazon DocumentDB; sort in a pipeline";
            return Err(Code::CommandNotSupported.refuse(cause).into());
        }
        Ok(())
    }

    async fn open(&mut self, exchange: &mut Exchange<'_>, period: usize, size: Option<usize>) -> Result<Source, Fault> {
        // A repeat takes the place of no other row only if each period can fill the window alone.
        let repeats = self.seen.as_ref().map_or(0, HashSet::len) as i64;
        let limit = if self.is_single && self.delegated_skip == 0 {
            Some(1)
        } else {
            self.window.end().map(|end| end.saturating_add(repeats))
        };
        let (first, united) = (&self.view.layout.periods[period], self.united.len());
        let command = match self
            .union_from(period, limit)
            .filter(|_| self.has_begun && !exchange.request.in_transaction() && exchange.can().is_mongodb())
        {
            Some((stages, more)) => {
                let command = self.scan.union_command(first, stages, size);
                self.united.extend(self.waiting.drain(..more));
                exchange.touch(more);
                command
            }
            None => self.scan.command(&self.view, first, Window { skip: self.delegated_skip, limit }, size),
        };
        let source =
            Source::open(exchange, period, command, self.order.as_ref().is_some_and(|order| order.is_keyed)).await?;
        let periods = 1 + self.united.len() - united;
        self.sparse = if !source.is_open() && source.left() < FEW_ROWS * periods { self.sparse + periods } else { 0 };
        Ok(source)
    }

    /// Once periods have turned out to have few rows each: the pipeline that reads `first` and some
    /// of those that wait in one round trip, and how many of those. A limit may be met soon, so then
    /// the unions grow by steps.
    fn union_from(&self, first: usize, limit: Option<i64>) -> Option<(ArrayBuf, usize)> {
        // One sparse period proves little: the open one often is, having only just begun.
        let wanted = if limit.is_some() { self.sparse.saturating_sub(1) * 8 } else { self.sparse * UNION };
        let branch = (wanted > 0 && !self.is_single && self.second_looks == 0).then(|| self.scan.branch(limit))??;
        let more = wanted.min(UNION - 1).min(self.waiting.len()).min(BUFFER / branch.size());
        let periods: Vec<_> = [&first]
            .into_iter()
            .chain(self.waiting.iter().take(more))
            .map(|at| &self.view.layout.periods[*at])
            .collect();
        let mut stages = pipeline::union(&self.view, &periods, branch.as_doc());
        if let Some(order) = &self.order {
            // The server's sort of a union uses no index, so it needs a limit to stay cheap.
            stages.push(order.stage().filter(|_| limit.is_some())?);
        }
        // Repeats are dropped afterwards, so they must not use the limit up.
        let limit = limit.filter(|_| self.seen.is_none()).map(|limit| doc! { "$limit": limit.max(1) });
        (more > 0).then(|| (stages.with(limit), more))
    }

    /// Puts a source where its next row belongs. Of equal rows the older comes first, or last going down.
    fn place(&mut self, mut source: Box<Source>) {
        if source.left() == 0 && !source.is_open() {
            return;
        }
        let at = match self.order.as_ref().filter(|_| source.left() > 0) {
            Some(order) => {
                source.note_lead(order);
                let comes_later = |other: &Source| {
                    let rest = || {
                        other
                            .next()
                            .zip(source.next())
                            .map_or(Ordering::Less, |(next, row)| order.compare(next.key, row.key))
                    };
                    let age = if order.descends() {
                        source.period.cmp(&other.period)
                    } else {
                        other.period.cmp(&source.period)
                    };
                    other.left() > 0
                        && order.compare_leads(other.lead(), source.lead()).then_with(rest).then(age).is_gt()
                };
                match self.active.last().is_none_or(|last| comes_later(last)) {
                    true => self.active.len(),
                    false => self.active.partition_point(|other| comes_later(other)),
                }
            }
            None => self.active.len(),
        };
        self.active.insert(at, source);
    }

    /// Takes the next row, which [`Merge::prepare`] has found, and gives it with its period to `emit`
    /// unless it is a repeat or is skipped.
    fn take(&mut self, emit: impl FnOnce(usize, Doc, &[String])) {
        let Some(source) = self.active.last() else { return };
        let Some(Row { doc, .. }) = source.next() else { return };
        let remember = |(seen, id): (&mut HashSet<_>, Value)| seen.insert([&[id.tag as u8], id.bytes].concat());
        let is_new = self.seen.as_mut().and_then(|seen| Some((seen, doc.get("_id")?))).is_none_or(remember);
        let is_given = is_new && self.window.skip == 0;
        if is_given {
            emit(source.period, doc, &self.hidden);
        }
        self.window.skip -= i64::from(is_new && !is_given);
        self.advance(1, usize::from(is_given));
        if self.seen.as_ref().is_some_and(|seen| seen.len() > REMEMBERED) {
            self.stop_tracking();
        }
    }

    /// Takes a period's whole batch as it came, if all of it is next and needs no change.
    fn take_whole(&mut self, count: usize) -> Option<ArrayBuf> {
        let [source] = &self.active[..] else { return None };
        let ((batch, last), rows) = (source.untouched()?, source.left());
        let is_plain = self.hidden.is_empty() && self.seen.is_none() && self.window.skip == 0;
        let is_wanted = rows <= count && self.window.limit.is_none_or(|limit| rows as i64 <= limit);
        let whole = (is_plain && is_wanted && self.is_clear(last)).then(|| ArrayBuf::copy_of(batch, rows))?;
        self.advance(rows, rows);
        Some(whole)
    }

    fn advance(&mut self, taken: usize, given: usize) {
        if let Some(mut source) = self.active.pop() {
            source.advance(taken);
            self.place(source);
        }
        self.window.limit = self.window.limit.map(|limit| limit - given as i64);
        if self.is_single {
            self.waiting.clear();
        }
    }

    pub(super) async fn batch(&mut self, exchange: &mut Exchange<'_>, count: usize) -> Result<ArrayBuf, Fault> {
        let mut batch = ArrayBuf::default();
        // Even a request for no rows goes to the database, which alone can authorise it.
        if self.active.is_empty()
            && (count == 0 || self.window.limit == Some(0))
            && let Some(period) = self.waiting.pop_front()
        {
            let source = self.open(exchange, period, Some(0)).await?;
            self.place(source.into());
        }
        let most = if std::mem::replace(&mut self.has_begun, true) { BUFFER } else { usize::MAX };
        while batch.len() < count && batch.size() < most && !self.is_done() {
            if self.must_refill() || self.must_open() {
                self.prepare(exchange, count - batch.len()).await?;
                if batch.is_empty()
                    && let Some(whole) = self.take_whole(count)
                {
                    batch = whole;
                    // The client can take this in while the next period is read.
                    if most == BUFFER && batch.size() > BUFFER / 16 {
                        break;
                    }
                    continue;
                }
                batch.reserve(self.active.last().map_or(0, |source| source.batch().bytes().len()));
            }
            if self
                .active
                .last()
                .and_then(|source| source.next())
                .is_some_and(|row| !fits(&batch, row.doc.bytes().len()))
            {
                break;
            }
            self.take(
                |_, doc, hidden| if hidden.is_empty() { batch.push(doc) } else { batch.push(without(doc, hidden)) },
            );
        }
        self.stop_tracking();
        Ok(batch)
    }

    /// The first row and the period it is in.
    pub async fn first(mut self, exchange: &mut Exchange<'_>) -> Result<Option<(usize, DocBuf)>, Fault> {
        self.prepare(exchange, 1).await?;
        let mut first = None;
        self.take(|period, doc, hidden| first = Some((period, without(doc, hidden))));
        self.close(exchange).await.map(|()| first)
    }

    pub(super) fn kill_commands(&self) -> Vec<DocBuf> {
        self.active.iter().filter_map(|source| source.kill_command()).collect()
    }

    pub(super) async fn close(&mut self, exchange: &mut Exchange<'_>) -> Result<(), Fault> {
        for source in &mut self.active {
            source.kill(exchange).await?;
        }
        Ok(())
    }
}
