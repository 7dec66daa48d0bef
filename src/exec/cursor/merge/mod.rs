//! Reads several periods as one: in turn when unsorted, and interleaved when sorted.
//!
//! A period is opened only when its rows could come next, so a limit that the first period meets
//! costs one command.

mod fetch;
mod forecast;
mod waiting;

use std::{
    cmp::Ordering,
    collections::{HashSet, VecDeque},
};

use super::{
    Order, Scan, Selection, fits,
    source::{Row, Source, is_repeatable},
};
use crate::{
    model::Period,
    plan::{Routing, pipeline::Window},
    upstream::{Exchange, Fault},
    value::{ArrayBuf, Doc, DocBuf, Value},
};

/// The bytes of rows that one cursor aims to hold over all its periods, and to give in a later batch.
const BUFFER: usize = 4 << 20;
/// The most `_id`s remembered to tell a moved document from a new one: more than one batch has.
const REMEMBERED: usize = 1_000_000;

/// The most periods in one union.
const UNION: usize = 32;

pub struct Merge {
    routing: Routing,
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
    /// Every period will be read, and will probably have few rows.
    is_lookup: bool,
    /// The proxy tells which rows have expired, and not the server.
    sifts: bool,
    /// Rows are being given in batches, which need not say what period each is from.
    has_begun: bool,
    /// How many periods in a row have had few rows, or none.
    sparse: usize,
    /// Periods that were opened as part of a union, which the server reads when it comes to them.
    united: Vec<usize>,
    row_size: Option<usize>,
    /// The bytes of the batches given so far.
    given: usize,
    /// The period whose next batch has been asked for. There is none between batches.
    asked: Option<usize>,
}

fn without(doc: Doc, hidden: &[String]) -> DocBuf {
    doc.iter().filter(|(name, _)| hidden.iter().all(|hidden| hidden.as_bytes() != *name)).collect()
}

impl Merge {
    /// Unsorted, `periods` are read in the order given.
    pub fn new(routing: &Routing, periods: &[&Period], scan: Scan, order: Option<Order>, mut window: Window) -> Self {
        let alone = periods.len() == 1 && matches!(scan.selection, Selection::Filter(_));
        let mut merge = Merge {
            routing: routing.clone(),
            scan,
            hidden: order.iter().filter_map(Order::key_projection).map(|_| Order::KEY.into()).collect(),
            order,
            delegated_skip: if alone { std::mem::take(&mut window.skip) } else { 0 },
            window,
            waiting: periods.iter().map(|period| routing.layout.position(period)).collect(),
            active: Vec::new(),
            seen: None,
            second_looks: 0,
            is_single: false,
            is_lookup: false,
            sifts: false,
            has_begun: false,
            sparse: 0,
            united: Vec::new(),
            row_size: None,
            given: 0,
            asked: None,
        };
        merge.sort_waiting();
        merge
    }

    pub fn hiding(mut self, fields: Vec<String>) -> Self {
        self.hidden.extend(fields);
        self
    }

    /// Reads the periods together from the start, since each will have few rows.
    pub fn sparse(self) -> Self {
        Merge { is_lookup: true, sparse: UNION, ..self }
    }

    /// Leaves the expiry predicate out, which costs the server more than a few whole rows cost the proxy to test.
    /// If it is [`Merge::single`], no period may have a second match.
    pub fn sifting(self, sifts: bool) -> Self {
        Merge { sifts: sifts && self.delegated_skip == 0, ..self }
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
            let periods = &self.routing.layout.periods;
            let open: Vec<_> =
                self.waiting.iter().copied().filter(|period| first > last && !periods[*period].is_closed()).collect();
            self.second_looks = open.len();
            self.waiting.extend(open);
        }
        self.hidden.extend(hide_id.then(|| "_id".into()));
        Merge { seen: Some(HashSet::new()), ..self }
    }

    pub fn is_done(&self) -> bool {
        self.window.limit == Some(0) || (self.waiting.is_empty() && self.active.is_empty())
    }

    /// Whether a sorted period must give all that the batch may need before the next is opened.
    fn is_reading_ahead(&self) -> bool {
        self.seen.is_some() && self.order.is_some() && !self.waiting.is_empty()
    }

    fn must_refill(&self) -> bool {
        self.active.last().is_some_and(|source| source.left() == 0)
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
                            .map_or(Ordering::Less, |(next, row)| order.compare_rest(next.key, row.key))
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
        let (mut batch, is_later) = (ArrayBuf::default(), self.has_begun);
        match self.fill(exchange, &mut batch, count).await {
            // The rows that were merged have left their sources, so they go out as a short batch.
            Err(fault) if is_later && !batch.is_empty() && is_repeatable(&fault) => {}
            filled => filled?,
        }
        self.stop_tracking();
        self.given += batch.size();
        Ok(batch)
    }

    async fn fill(&mut self, exchange: &mut Exchange<'_>, batch: &mut ArrayBuf, count: usize) -> Result<(), Fault> {
        // Even a request for no rows goes to the database, which alone can authorise it.
        if self.active.is_empty()
            && (count == 0 || self.window.limit == Some(0))
            && let Some(period) = self.waiting.pop_front()
        {
            let source = self.open(exchange, period, 0).await?;
            self.place(source.into());
        }
        let most = if std::mem::replace(&mut self.has_begun, true) { BUFFER } else { usize::MAX };
        let mut due = if self.is_long(exchange) { 0 } else { usize::MAX };
        while batch.len() < count && batch.size() < most && !self.is_done() {
            if batch.size() >= due {
                due = batch.size() + Box::pin(self.ask_ahead(exchange, count)).await?;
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
            if self
                .active
                .last()
                .and_then(|source| source.next())
                .is_some_and(|row| !fits(batch, row.doc.bytes().len()))
            {
                break;
            }
            self.take(
                |_, doc, hidden| if hidden.is_empty() { batch.push(doc) } else { batch.push(without(doc, hidden)) },
            );
        }
        self.collect(exchange).await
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
