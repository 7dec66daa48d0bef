//! Opening the next periods of a merge, in the way that [`MergePlan::opening`] says.
//!
//! [`MergePlan::opening`]: crate::plan::read::MergePlan::opening

use super::{Merge, fetch::READ_AHEAD};
use crate::{
    exec::cursor::Source,
    plan::{
        pipeline::Window,
        read::{Matches, Opening, SORTED_HERE, Selection},
    },
    upstream::{Exchange, Fault},
    value::{ArrayBuf, Doc, DocBuf},
};

impl Merge {
    /// Opens one or more of the periods that are left, of which there must be one, or else rules a way of opening out.
    pub(super) async fn open(&mut self, exchange: &mut Exchange<'_>, wanted: usize) -> Result<(), Fault> {
        if self.plan.landing == Some(self.plan.periods[0]) {
            return Box::pin(self.land(exchange, wanted)).await;
        }
        let (limit, distance) = (self.limit_of_each(), exchange.link.distance());
        let rows = self.fetch_size(exchange, wanted, 1).min(limit.map_or(usize::MAX, |limit| limit as usize));
        let (opening, count) = self.plan.opening(&self.routing, self.progress, distance, rows, limit);
        if opening != Opening::Each {
            return Box::pin(self.open_union(exchange, (opening, count), wanted)).await;
        }
        let sharing = self.active.len() + count.max(self.plan.required(&self.routing));
        self.open_each(exchange, count, self.fetch_size(exchange, wanted, sharing)).await
    }

    /// The most rows that one period needs to give.
    fn limit_of_each(&self) -> Option<i64> {
        match self.plan.matches == Matches::One && self.plan.server_skip == 0 {
            true => Some(1),
            // A repeat takes the place of no other row only if each period can fill the window alone.
            false => self.plan.window.end().map(|end| end.saturating_add(self.seen.len() as i64)),
        }
    }

    fn is_keyed(&self) -> bool {
        self.plan.order.as_ref().is_some_and(|order| order.is_keyed)
    }

    fn command(&self, period: usize, window: Window, size: usize, with_expired: bool) -> DocBuf {
        self.plan.scan.command(&self.routing, &self.routing.layout.periods[period], window, size, with_expired)
    }

    /// Takes the next `count` periods, which `source` reads, out of the plan.
    fn note_opened(&mut self, source: &Source, count: usize) {
        self.progress.note_opened(count, (!source.is_open()).then(|| source.left()));
        if count == self.plan.periods.len()
            && let Selection::Prepared(_, stages) = &mut self.plan.scan.selection
        {
            // An idle cursor must not keep the rows that it has sent to the server.
            *stages = ArrayBuf::default();
        }
        let periods = self.plan.periods.drain(..count);
        if let Some(opened) = &mut self.opened {
            opened.extend(periods);
        }
    }

    /// Opens up to `count` periods, each with a command of its own for `size` rows.
    pub(super) async fn open_each(
        &mut self,
        exchange: &mut Exchange<'_>,
        count: usize,
        size: usize,
    ) -> Result<(), Fault> {
        let (window, keyed) = (Window { skip: self.plan.server_skip, limit: self.limit_of_each() }, self.is_keyed());
        // A period may have to be asked again, and a moving document is met only if periods are read in order.
        let may_ask_again = |limit| size as i64 >= limit && (count == 1 || self.routing.layout.moves_since.is_none());
        let with_expired = self.plan.drops_expired && window.limit.is_none_or(may_ask_again);
        let command = |period: &usize| self.command(*period, window, size, with_expired);
        if count == 1 {
            let period = self.plan.periods[0];
            let source = Source::open(exchange, period, command(&period), keyed).await?;
            let mut source = Box::new(source.with_expired(with_expired, &self.routing));
            if with_expired && self.is_short(&source) {
                source.cursor.kill(exchange).await?;
                *source = Source::open(exchange, period, self.command(period, window, size, false), keyed).await?;
            }
            self.note_opened(&source, 1);
            return self.admit(exchange, source).await;
        }
        let commands = self.plan.periods.range(..count).map(command).collect();
        Box::pin(self.open_pipelined(exchange, commands, with_expired)).await
    }

    /// Whether expired rows have used up the limit of a source that was asked for them too, or may yet.
    fn is_short(&self, source: &Source) -> bool {
        let is_used_up = |limit| self.plan.matches != Matches::One && (source.left() + source.dropped) as i64 >= limit;
        self.limit_of_each().is_some_and(|limit| source.has_cursor() || (source.dropped > 0 && is_used_up(limit)))
    }

    async fn open_pipelined(
        &mut self,
        exchange: &mut Exchange<'_>,
        commands: Vec<DocBuf>,
        with_expired: bool,
    ) -> Result<(), Fault> {
        let replies = exchange.run_within(commands, READ_AHEAD).await?;
        let source = |(period, reply): (&usize, _)| {
            Source::from_reply(*period, &reply, self.is_keyed()).with_expired(with_expired, &self.routing)
        };
        let sources: Vec<_> = self.plan.periods.iter().zip(replies).map(source).collect();
        if with_expired && sources.iter().any(|source| self.is_short(source)) {
            self.plan.drops_expired = false;
            return exchange
                .kill_cursors(sources.iter().filter_map(|source| source.cursor.kill_command()).collect())
                .await;
        }
        sources.iter().for_each(|source| self.note_opened(source, 1));
        // Without an order, the source that is placed last comes first.
        for source in sources.into_iter().rev() {
            self.admit(exchange, source.into()).await?;
        }
        Ok(())
    }

    async fn open_union(
        &mut self,
        exchange: &mut Exchange<'_>,
        how: (Opening, usize),
        wanted: usize,
    ) -> Result<(), Fault> {
        let ((opening, count), size) = (how, self.fetch_size(exchange, wanted, self.active.len() + 1));
        let command = self.plan.union(&self.routing, how, self.limit_of_each(), size);
        let mut source = Source::open(exchange, self.plan.periods[0], command, self.is_keyed()).await?;
        if let (Opening::UnsortedUnion, Some(order)) = (opening, &self.plan.order) {
            if source.has_cursor() || source.left() > SORTED_HERE {
                (self.plan.union_width, self.row_size) = (1, source.row_size);
                return source.cursor.kill(exchange).await;
            }
            source.sort(order);
        }
        exchange.touch(count - 1);
        self.united.extend(self.plan.periods.range(1..count));
        self.note_opened(&source, count);
        self.admit(exchange, source.into()).await
    }

    /// Opens the period in which a long skip ends, and has the server do most of what is left of the skip. That is
    /// right only if few enough rows of other periods come before the first that it gives. Otherwise the period stays
    /// unopened.
    async fn land(&mut self, exchange: &mut Exchange<'_>, wanted: usize) -> Result<(), Fault> {
        let (period, next) = (self.plan.periods[0], self.plan.periods.get(1));
        let precedes_later = |key: Doc| next.is_none_or(|next| self.plan.precedes(&self.routing, key, *next));
        let may_interleave = |source: &&Source| source.next().is_some_and(|row| precedes_later(row.key));
        let rivals: Vec<_> = self.active.iter().map(Box::as_ref).filter(may_interleave).collect();
        let interleaving: usize = rivals.iter().map(|source| source.left()).sum();
        let skip = (self.plan.window.skip - interleaving as i64).max(0);
        let window = Window { skip, limit: self.plan.window.end().map(|end| end - skip) };
        let size = wanted.saturating_add(interleaving).min(self.fetch_size(exchange, wanted, self.active.len() + 1));
        let mut source =
            Source::open(exchange, period, self.command(period, window, size, false), self.is_keyed()).await?;
        let is_right = source.next().is_some_and(|first| {
            let has_shown_all_before = |rival: &&Source| {
                let last = self.plan.order.as_ref().zip(rival.last_row());
                !rival.is_open() || last.is_some_and(|(order, last)| order.compare(first.key, last.key, 0).is_le())
            };
            precedes_later(first.key) && rivals.iter().all(has_shown_all_before)
        });
        self.plan.landing = None;
        if skip > 0 && !is_right {
            return source.cursor.kill(exchange).await;
        }
        self.plan.window.skip -= skip;
        self.progress.taken += skip as usize;
        self.note_opened(&source, 1);
        self.admit(exchange, source.into()).await
    }
}
