//! Keeping the server busy while a long sorted read merges: the next batch of the period that will
//! run out first is asked for ahead of time.

use super::{BUFFER, Merge};
use crate::upstream::{Exchange, Fault, LARGE};

/// What takes the place of [`BUFFER`] in a long sorted read, which holds as much again ahead of time.
pub(super) const LONG_BUFFER: usize = 8 << 20;

impl Merge {
    /// Whether a sorted read has gone on for long enough to spend memory on its speed.
    pub(super) fn is_long(&self, exchange: &Exchange) -> bool {
        // Only large batches are counted against the budget.
        let is_counted = (self.active.len() + self.plan.periods.len()) * 2 * LARGE <= LONG_BUFFER;
        let has_room = is_counted && exchange.link.has_ample_memory();
        self.plan.order.is_some() && self.given > BUFFER && exchange.can().has_cheap_cursors() && has_room
    }

    /// Takes in the batch that was last asked for, and asks for another. Gives how many bytes to merge meanwhile.
    pub(super) async fn prefetch(&mut self, exchange: &mut Exchange<'_>, count: usize) -> Result<usize, Fault> {
        self.receive_prefetch(exchange).await?;
        let Some(order) = self.plan.order.as_ref().filter(|_| self.active.len() > 1 && self.is_long(exchange)) else {
            return Ok(BUFFER);
        };
        // No more than the client takes at once, or a slow one would leave its session idle until that expires.
        let size = self.fetch_size(exchange, count);
        let short =
            self.active.iter().enumerate().rev().filter(|(_, source)| source.has_cursor() && !source.has_ahead());
        let ends = short.filter_map(|(at, source)| Some((at, source.last_row()?.key)));
        if let Some((at, _)) = ends.min_by(|(_, a), (_, b)| order.compare(*a, *b, 0)) {
            self.active[at].ask(exchange, size).await?;
            self.prefetching = Some(self.active[at].period);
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
