//! Keeping the sources of a merge supplied: which to refill, when, and with how many rows.

use super::{BUFFER, Merge};
use crate::{
    exec::cursor::Source,
    upstream::{Exchange, Fault, LARGE},
    wire::Code,
};

/// What takes the place of [`BUFFER`] in a long sorted read or far from the server. As much again is held ahead of time.
const LONG_BUFFER: usize = 8 << 20;
/// The most bytes of rows that a read holds beyond its buffer: to be exact while documents move, or since it has opened
/// many periods before it knew the size of their rows.
pub(super) const READ_AHEAD: usize = 32 << 20;
/// Rows asked of a period before the size of any is known.
const FIRST_GUESS: usize = 1000;
/// The cursors that one read keeps open where they are scarce, for as long as it has room to do without more.
const FEW_CURSORS: usize = 2;

impl Merge {
    /// How many rows to ask each of `sharing` periods for, when `wanted` more are to be given.
    pub(super) fn fetch_size(&self, exchange: &Exchange, wanted: usize, sharing: usize) -> usize {
        let spends_memory = self.is_long(exchange) || (exchange.link.distance().is_far() && self.has_room(exchange));
        let buffer = if spends_memory { LONG_BUFFER } else { BUFFER };
        let needed = wanted.saturating_add(self.plan.window.skip as usize);
        let affordable = match self.row_size {
            _ if self.is_reading_ahead() => usize::MAX,
            Some(size) => (buffer / sharing.max(1) / size.max(1)).max(2),
            None if sharing > 1 => FIRST_GUESS,
            None => usize::MAX,
        };
        // Where cursors are scarce, asking for more than is needed ends most of them at once.
        let least = if exchange.can().has_cheap_cursors() { 0 } else { FIRST_GUESS };
        needed.min(affordable).clamp(least, i32::MAX as usize)
    }

    /// Whether a sorted period must give all that the batch may need before the next is opened.
    fn is_reading_ahead(&self) -> bool {
        self.plan.drops_repeats && self.plan.order.is_some() && !self.plan.periods.is_empty()
    }

    pub(super) fn must_refill(&self) -> bool {
        self.active.last().is_some_and(|source| source.left() == 0)
    }

    /// Whether the next period must be opened before a row can be given.
    pub(super) fn must_open(&self) -> bool {
        let next = || self.active.last().and_then(|source| source.next());
        !self.plan.periods.is_empty() && !next().is_some_and(|row| self.plan.precedes_unopened(&self.routing, row.key))
    }

    /// Opens and refills sources until the next row is known, or there is none. A command that fails leaves every
    /// source and unopened period where it was, so that a repeated `getMore` can go on.
    pub(super) async fn prepare(&mut self, exchange: &mut Exchange<'_>, wanted: usize) -> Result<(), Fault> {
        while self.must_refill() || self.must_open() {
            // Only a batch that has come already needs no socket.
            if !(self.must_refill() && self.active.last().is_some_and(|source| source.has_ahead())) {
                self.receive_prefetch(exchange).await?;
            }
            if self.must_refill() {
                Box::pin(self.refill(exchange, wanted)).await?;
            } else {
                self.open(exchange, wanted).await?;
            }
            let held = || self.active.iter().map(|source| source.left() * source.row_size.unwrap_or(0)).sum::<usize>();
            if self.is_reading_ahead() && held() > READ_AHEAD {
                self.stop_allowing_for_moves();
            }
        }
        Ok(())
    }

    /// Gives the source that is out of rows its next batch. Far from the server, others that are running low fetch
    /// theirs in the same round trip.
    async fn refill(&mut self, exchange: &mut Exchange<'_>, wanted: usize) -> Result<(), Fault> {
        let size = self.fetch_size(exchange, wanted, self.active.len());
        let must_wait = self.active.last().is_some_and(|source| !source.has_ahead());
        if must_wait {
            self.check_time(exchange)?;
        }
        if must_wait && self.plan.at_once > 1 && exchange.link.distance().is_far() {
            let is_low = |source: &&mut Source| source.has_cursor() && !source.has_ahead() && source.left() <= size;
            Source::fetch_all(exchange, self.active.iter_mut().map(Box::as_mut).filter(is_low).collect(), size).await?;
        }
        let Some(source) = self.active.last_mut() else { return Ok(()) };
        source.refill(exchange, Some(size)).await?;
        source.drop_expired(&self.routing);
        let source = self.active.remove(self.active.len() - 1);
        self.admit(exchange, source).await
    }

    /// Fails once `maxTimeMS` has passed. The server counts each cursor's time apart, which is enough only for one.
    fn check_time(&self, exchange: &Exchange) -> Result<(), Fault> {
        if self.progress.opened > 1 {
            exchange.time_left()?;
        }
        Ok(())
    }

    /// Takes in a source that has a new batch.
    pub(super) async fn admit(&mut self, exchange: &mut Exchange<'_>, mut source: Box<Source>) -> Result<(), Fault> {
        self.row_size = source.row_size.or(self.row_size);
        let is_scarce = !exchange.can().has_cheap_cursors();
        let spared = if is_scarce { Box::pin(self.spare_cursors(exchange, &mut source)).await } else { Ok(()) };
        self.place(source);
        spared
    }

    /// Reads a source to its end, if others have cursors open and there is room for its rows.
    async fn spare_cursors(&mut self, exchange: &mut Exchange<'_>, source: &mut Source) -> Result<(), Fault> {
        if self.plan.order.as_ref().is_some_and(|order| source.batch().docs().any(|row| order.cannot_compare(row))) {
            source.cursor.kill(exchange).await?;
            let cause = "mongoroll cannot merge periods by strings under a collation on DocumentDB; sort in a pipeline";
            return Err(Code::CommandNotSupported.refuse(cause).into());
        }
        if self.active.iter().filter(|source| source.has_cursor()).count() >= FEW_CURSORS {
            let held: usize = self.active.iter().map(|source| source.bytes_ahead()).sum();
            source.read_ahead(exchange, READ_AHEAD.saturating_sub(held)).await?;
        }
        Ok(())
    }

    /// Whether a sorted read has gone on for long enough to spend memory on its speed.
    pub(super) fn is_long(&self, exchange: &Exchange) -> bool {
        self.plan.order.is_some() && self.given > BUFFER && self.has_room(exchange)
    }

    fn has_room(&self, exchange: &Exchange) -> bool {
        // Only large batches are counted against the budget.
        let is_counted = (self.active.len() + self.plan.periods.len()) * 2 * LARGE <= LONG_BUFFER;
        is_counted && exchange.link.has_ample_memory() && exchange.can().has_cheap_cursors()
    }

    /// Keeps the server busy while a long sorted read merges. Takes in the batch that was last asked for, and asks the
    /// period that will run out first for another. Gives how many bytes to merge meanwhile.
    pub(super) async fn prefetch(&mut self, exchange: &mut Exchange<'_>, count: usize) -> Result<usize, Fault> {
        self.receive_prefetch(exchange).await?;
        // Far from the server, a round trip for each batch would take longer than the merge that it hides.
        let helps = self.active.len() > 1 && self.is_long(exchange) && !exchange.link.distance().is_far();
        let Some(order) = self.plan.order.as_ref().filter(|_| helps) else { return Ok(BUFFER) };
        // No more than the client takes at once, or a slow one would leave its session idle until that expires.
        let size = self.fetch_size(exchange, count, self.active.len());
        let short = self.active.iter().rev().filter(|source| source.has_cursor() && !source.has_ahead());
        let ends = short.filter_map(|source| Some((source, source.last_row()?.key)));
        if let Some((source, _)) = ends.min_by(|(_, a), (_, b)| order.compare(*a, *b, 0)) {
            self.check_time(exchange)?;
            exchange.ask_cursor(source.cursor.get_more(Some(size))).await?;
            self.prefetching = Some(source.period);
        }
        Ok(size.saturating_mul(self.row_size.unwrap_or(1)).min(BUFFER))
    }

    /// Frees the socket of the reply that is due on it, if one is.
    pub(super) async fn receive_prefetch(&mut self, exchange: &mut Exchange<'_>) -> Result<(), Fault> {
        match self.prefetching.take().and_then(|period| self.active.iter_mut().find(|source| source.period == period)) {
            Some(source) => source.receive(exchange.cursor_reply().await),
            None => Ok(()),
        }
    }
}
