//! Opening and refilling the sources of a merge: which next, for how many rows, and in what command.

use std::collections::HashSet;

use super::{BUFFER, Merge, UNION, forecast::LONG_BUFFER};
use crate::{
    doc,
    exec::cursor::source::Source,
    plan::pipeline::{self, Window},
    upstream::{Exchange, Fault},
    value::ArrayBuf,
    wire::Code,
};

/// The bytes of rows that a sorted read holds at most to be exact while documents move.
const READ_AHEAD: usize = 32 << 20;
/// Rows asked of a period before the size of any is known.
const FIRST_GUESS: usize = 1000;
/// A period with fewer rows than this costs more in its round trip than in its rows.
const FEW_ROWS: usize = 100;
/// The cursors that one read keeps open where they are scarce, for as long as it has room to do without more.
const FEW_CURSORS: usize = 2;

/// Up to this many periods, a command for each costs less than a union.
const PIPELINED: usize = 4;

impl Merge {
    /// How many rows to ask a period for, when `wanted` more are to be given.
    pub(super) fn fetch_size(&self, exchange: &Exchange, wanted: usize) -> usize {
        let buffer = if self.is_long(exchange) { LONG_BUFFER } else { BUFFER };
        let needed = wanted.saturating_add(self.window.skip as usize);
        let sharing = if self.order.is_some() { self.active.len() + self.waiting.len() } else { 1 };
        let affordable = match self.row_size {
            _ if self.is_reading_ahead() => usize::MAX,
            Some(size) => (buffer / sharing.max(1) / size.max(1)).max(2),
            None if sharing > 1 => FIRST_GUESS,
            None => usize::MAX,
        };
        needed.min(affordable).min(i32::MAX as usize)
    }

    /// Opens and refills sources until the next row is known, or there is none. A command that fails leaves every
    /// source and waiting period where it was, so that a repeated `getMore` can go on.
    pub(super) async fn prepare(&mut self, exchange: &mut Exchange<'_>, wanted: usize) -> Result<(), Fault> {
        let keyed = self.order.as_ref().is_some_and(|order| order.is_keyed);
        if self.is_lookup
            && self.active.is_empty()
            && (2..=PIPELINED).contains(&self.waiting.len())
            && !self.is_single
            && exchange.can().has_cheap_cursors()
        {
            Box::pin(self.open_all(exchange, wanted, keyed)).await?;
        }
        loop {
            let must_refill = self.must_refill();
            if !must_refill && !self.must_open() {
                return Ok(());
            }
            // Only a batch that has come already needs no socket.
            if !(must_refill && self.active.last().is_some_and(|source| source.has_ahead())) {
                self.collect(exchange).await?;
            }
            // Where cursors are scarce, asking for more than is needed ends most of them at once.
            let is_scarce = !exchange.can().has_cheap_cursors();
            let size = self.fetch_size(exchange, wanted).max(if is_scarce { FIRST_GUESS } else { 0 });
            let mut source = if must_refill && let Some(mut source) = self.active.pop() {
                if let Err(fault) = source.refill(exchange, Some(size), keyed).await {
                    self.active.push(source);
                    return Err(fault);
                }
                source.sift(&self.routing);
                source
            } else if let Some(period) = self.waiting.pop_front() {
                Box::new(self.open(exchange, period, size).await.inspect_err(|_| self.waiting.push_front(period))?)
            } else {
                return Ok(());
            };
            self.row_size = source.row_size.or(self.row_size);
            let spared = if is_scarce { self.spare_cursors(exchange, &mut source).await } else { Ok(()) };
            self.place(source);
            spared?;
            if self.is_reading_ahead()
                && self.active.iter().map(|source| source.left() * source.row_size.unwrap_or(0)).sum::<usize>()
                    > READ_AHEAD
            {
                self.stop_tracking();
            }
        }
    }

    /// Opens every period that waits, without waiting for the one before.
    async fn open_all(&mut self, exchange: &mut Exchange<'_>, wanted: usize, keyed: bool) -> Result<(), Fault> {
        let size = self.fetch_size(exchange, wanted);
        let command = |at: &usize| {
            self.scan.command(&self.routing, &self.routing.layout.periods[*at], Window::default(), size, self.sifts)
        };
        let replies = exchange.run_all(self.waiting.iter().map(command).collect()).await?;
        self.second_looks = 0;
        // The source that is placed last comes first.
        for (period, reply) in std::mem::take(&mut self.waiting).into_iter().zip(replies).rev() {
            self.place(Source::from_reply(period, &reply, keyed).sifting(self.sifts, &self.routing).into());
        }
        Ok(())
    }

    /// Reads a source to its end, if others have cursors open and there is room for its rows.
    async fn spare_cursors(&mut self, exchange: &mut Exchange<'_>, source: &mut Source) -> Result<(), Fault> {
        if self.order.as_ref().is_some_and(|order| source.batch().docs().any(|row| order.is_blind_to(row))) {
            source.kill(exchange).await?;
            let cause =
                "mongoroll cannot merge periods by strings under a collation on Amazon DocumentDB; sort in a pipeline";
            return Err(Code::CommandNotSupported.refuse(cause).into());
        }
        if self.active.iter().filter(|source| source.has_cursor()).count() >= FEW_CURSORS {
            source
                .read_ahead(
                    exchange,
                    READ_AHEAD.saturating_sub(self.active.iter().map(|source| source.bytes_ahead()).sum()),
                )
                .await?;
        }
        Ok(())
    }

    pub(super) async fn open(
        &mut self,
        exchange: &mut Exchange<'_>,
        period: usize,
        size: usize,
    ) -> Result<Source, Fault> {
        // A repeat takes the place of no other row only if each period can fill the window alone.
        let repeats = self.seen.as_ref().map_or(0, HashSet::len) as i64;
        let limit = if self.is_single && self.delegated_skip == 0 {
            Some(1)
        } else {
            self.window.end().map(|end| end.saturating_add(repeats))
        };
        let keyed = self.order.as_ref().is_some_and(|order| order.is_keyed);
        let may_unite = self.has_begun && !exchange.request.in_transaction() && exchange.can().has_cheap_unions();
        let (source, periods) = match self.union_from(period, limit).filter(|_| may_unite) {
            Some((stages, more)) => {
                let command = self.scan.union_command(&self.routing.layout.periods[period], stages, size);
                exchange.touch(more);
                let source = Source::open(exchange, period, command, keyed).await?;
                self.united.extend(self.waiting.drain(..more));
                (source, 1 + more)
            }
            None => {
                let (own, window) = (&self.routing.layout.periods[period], Window { skip: self.delegated_skip, limit });
                let command = |sifts| self.scan.command(&self.routing, own, window, size, sifts);
                let sifts = self.sifts && limit.is_none_or(|limit| size as i64 >= limit);
                let mut source =
                    Source::open(exchange, period, command(sifts), keyed).await?.sifting(sifts, &self.routing);
                let is_short = |limit: i64| source.dropped > 0 && (source.left() + source.dropped) as i64 >= limit;
                if sifts && limit.is_some_and(|limit| source.has_cursor() || (is_short(limit) && !self.is_single)) {
                    // Expired rows have used the limit up, or may yet.
                    source.kill(exchange).await?;
                    source = Source::open(exchange, period, command(false), keyed).await?;
                }
                (source, 1)
            }
        };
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
            .map(|at| &self.routing.layout.periods[*at])
            .collect();
        let mut stages = pipeline::union(&self.routing, &periods, &branch);
        if let Some(order) = &self.order {
            // The server's sort of a union uses no index, so it needs a limit to stay cheap.
            stages.push(order.stage().filter(|_| limit.is_some())?);
        }
        // Repeats are dropped afterwards, so they must not use the limit up.
        let limit = limit.filter(|_| self.seen.is_none()).map(|limit| doc! { "$limit": limit.max(1) });
        (more > 0).then(|| (stages.with(limit), more))
    }
}
