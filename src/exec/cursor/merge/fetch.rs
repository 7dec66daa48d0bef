//! Opening and refilling the sources of a merge: which next, and for how many rows.

use super::{BUFFER, Merge};
use crate::{
    exec::cursor::Source,
    plan::{pipeline::Window, read::Matches},
    upstream::{Exchange, Fault, LARGE},
    wire::Code,
};

/// What takes the place of [`BUFFER`] in a long sorted read, which holds as much again ahead of time.
const LONG_BUFFER: usize = 8 << 20;
/// The bytes of rows that a sorted read holds at most to be exact while documents move.
const READ_AHEAD: usize = 32 << 20;
/// Rows asked of a period before the size of any is known.
const FIRST_GUESS: usize = 1000;
/// A period with fewer rows than this costs more in its round trip than in its rows.
const FEW_ROWS: usize = 100;
/// The cursors that one read keeps open where they are scarce, for as long as it has room to do without more.
const FEW_CURSORS: usize = 2;

impl Merge {
    /// How many rows to ask a period for, when `wanted` more are to be given.
    fn fetch_size(&self, exchange: &Exchange, wanted: usize) -> usize {
        let buffer = if self.is_long(exchange) { LONG_BUFFER } else { BUFFER };
        let needed = wanted.saturating_add(self.plan.window.skip as usize);
        let sharing = if self.plan.order.is_some() { self.active.len() + self.plan.periods.len() } else { 1 };
        let affordable = match self.row_size {
            _ if self.is_reading_ahead() => usize::MAX,
            Some(size) => (buffer / sharing.max(1) / size.max(1)).max(2),
            None if sharing > 1 => FIRST_GUESS,
            None => usize::MAX,
        };
        needed.min(affordable).min(i32::MAX as usize)
    }

    /// Whether a sorted period must give all that the batch may need before the next is opened.
    fn is_reading_ahead(&self) -> bool {
        self.plan.drops_repeats && self.plan.order.is_some() && !self.plan.periods.is_empty()
    }

    fn is_keyed(&self) -> bool {
        self.plan.order.as_ref().is_some_and(|order| order.is_keyed)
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
        if self.active.is_empty() && self.plan.opens_all() {
            Box::pin(self.open_all(exchange, wanted)).await?;
        }
        while self.must_refill() || self.must_open() {
            // Only a batch that has come already needs no socket.
            if !(self.must_refill() && self.active.last().is_some_and(|source| source.has_ahead())) {
                self.receive_prefetch(exchange).await?;
            }
            // Where cursors are scarce, asking for more than is needed ends most of them at once.
            let is_scarce = !exchange.can().has_cheap_cursors();
            let size = self.fetch_size(exchange, wanted).max(if is_scarce { FIRST_GUESS } else { 0 });
            let mut source = match self.active.last_mut().filter(|source| source.left() == 0) {
                Some(source) => {
                    source.refill(exchange, Some(size)).await?;
                    source.drop_expired(&self.routing);
                    self.active.remove(self.active.len() - 1)
                }
                None => Box::new(self.open_next(exchange, size).await?),
            };
            self.row_size = source.row_size.or(self.row_size);
            let spared = if is_scarce { self.spare_cursors(exchange, &mut source).await } else { Ok(()) };
            self.place(source);
            spared?;
            let held = || self.active.iter().map(|source| source.left() * source.row_size.unwrap_or(0)).sum::<usize>();
            if self.is_reading_ahead() && held() > READ_AHEAD {
                self.stop_allowing_for_moves();
            }
        }
        Ok(())
    }

    /// Opens every remaining period, without waiting for the one before.
    async fn open_all(&mut self, exchange: &mut Exchange<'_>, wanted: usize) -> Result<(), Fault> {
        let (size, with_expired) = (self.fetch_size(exchange, wanted), self.plan.drops_expired);
        let command = |period| self.plan.scan.command(&self.routing, period, Window::default(), size, with_expired);
        let commands = self.routing.periods(&self.plan.periods).into_iter().map(command).collect();
        let replies = exchange.run_all(commands).await?;
        self.plan.second_looks = 0;
        // The source that is placed last comes first.
        for (period, reply) in std::mem::take(&mut self.plan.periods).into_iter().zip(replies).rev() {
            let source = Source::from_reply(period, &reply, self.is_keyed());
            self.place(source.with_expired(with_expired, &self.routing).into());
        }
        Ok(())
    }

    /// Reads a source to its end, if others have cursors open and there is room for its rows.
    async fn spare_cursors(&mut self, exchange: &mut Exchange<'_>, source: &mut Source) -> Result<(), Fault> {
        if self.plan.order.as_ref().is_some_and(|order| source.batch().docs().any(|row| order.cannot_compare(row))) {
            source.cursor.kill(exchange).await?;
            let cause =
                "mongoroll cannot merge periods by strings under a collation on Amazon DocumentDB; sort in a pipeline";
            return Err(Code::CommandNotSupported.refuse(cause).into());
        }
        if self.active.iter().filter(|source| source.has_cursor()).count() >= FEW_CURSORS {
            let held: usize = self.active.iter().map(|source| source.bytes_ahead()).sum();
            source.read_ahead(exchange, READ_AHEAD.saturating_sub(held)).await?;
        }
        Ok(())
    }

    /// Opens the next period, which there must be, or the next few in a union.
    pub(super) async fn open_next(&mut self, exchange: &mut Exchange<'_>, size: usize) -> Result<Source, Fault> {
        let (plan, period) = (&self.plan, self.plan.periods[0]);
        // A repeat takes the place of no other row only if each period can fill the window alone.
        let limit = match plan.matches == Matches::One && plan.server_skip == 0 {
            true => Some(1),
            false => plan.window.end().map(|end| end.saturating_add(self.seen.len() as i64)),
        };
        let (source, count) = match plan.union(&self.routing, self.sparse, limit, size) {
            Some((command, count)) => {
                exchange.touch(count - 1);
                (Source::open(exchange, period, command, self.is_keyed()).await?, count)
            }
            None => (self.open_one(exchange, limit, size).await?, 1),
        };
        self.united.extend(self.plan.periods.drain(..count).skip(1));
        let is_sparse = !source.is_open() && source.left() < FEW_ROWS * count;
        self.sparse = if is_sparse { self.sparse + count } else { 0 };
        Ok(source)
    }

    /// Opens the next period alone.
    async fn open_one(&self, exchange: &mut Exchange<'_>, limit: Option<i64>, size: usize) -> Result<Source, Fault> {
        let (Merge { plan, routing, .. }, period, keyed) = (self, self.plan.periods[0], self.is_keyed());
        let window = Window { skip: plan.server_skip, limit };
        let command = |expired| plan.scan.command(routing, &routing.layout.periods[period], window, size, expired);
        let expired = plan.drops_expired && limit.is_none_or(|limit| size as i64 >= limit);
        let mut source = Source::open(exchange, period, command(expired), keyed).await?.with_expired(expired, routing);
        let is_short = |limit| plan.matches != Matches::One && (source.left() + source.dropped) as i64 >= limit;
        if expired && limit.is_some_and(|limit| source.has_cursor() || (source.dropped > 0 && is_short(limit))) {
            // Expired rows have used the limit up, or may yet.
            source.cursor.kill(exchange).await?;
            source = Source::open(exchange, period, command(false), keyed).await?;
        }
        Ok(source)
    }

    /// Whether a sorted read has gone on for long enough to spend memory on its speed.
    pub(super) fn is_long(&self, exchange: &Exchange) -> bool {
        // Only large batches are counted against the budget.
        let is_counted = (self.active.len() + self.plan.periods.len()) * 2 * LARGE <= LONG_BUFFER;
        let has_room = is_counted && exchange.link.has_ample_memory();
        self.plan.order.is_some() && self.given > BUFFER && exchange.can().has_cheap_cursors() && has_room
    }

    /// Keeps the server busy while a long sorted read merges. Takes in the batch that was last asked for, and asks the
    /// period that will run out first for another. Gives how many bytes to merge meanwhile.
    pub(super) async fn prefetch(&mut self, exchange: &mut Exchange<'_>, count: usize) -> Result<usize, Fault> {
        self.receive_prefetch(exchange).await?;
        let Some(order) = self.plan.order.as_ref().filter(|_| self.active.len() > 1 && self.is_long(exchange)) else {
            return Ok(BUFFER);
        };
        // No more than the client takes at once, or a slow one would leave its session idle until that expires.
        let size = self.fetch_size(exchange, count);
        let short = self.active.iter().rev().filter(|source| source.has_cursor() && !source.has_ahead());
        let ends = short.filter_map(|source| Some((source, source.last_row()?.key)));
        if let Some((source, _)) = ends.min_by(|(_, a), (_, b)| order.compare(*a, *b, 0)) {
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
