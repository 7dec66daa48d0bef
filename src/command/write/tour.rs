//! The periods that a write tries in turn. Once it has missed in a few, the following are scouted.

use std::collections::VecDeque;

use super::{Attempt, scout::SCOUTED, statement::Statement, writer::Writer};
use crate::{model::Period, plan::pipeline::mentions, value::Value};

/// After this many misses in a row, more are likely.
const MISSES: usize = 2;

pub struct Tour<'w> {
    left: VecDeque<&'w Period>,
    /// The periods given since the last hit.
    misses: usize,
    /// False once scouting has turned out to be impossible.
    may_scout: bool,
}

impl<'w> Tour<'w> {
    pub fn new(periods: Vec<&'w Period>) -> Self {
        Tour { left: periods.into(), misses: 0, may_scout: true }
    }

    /// Notes that the period last given had a match.
    pub fn hit(&mut self) {
        self.misses = 0;
    }

    pub async fn next(
        &mut self,
        writer: &mut Writer<'w, '_>,
        statement: &Statement<'_>,
    ) -> Attempt<Option<&'w Period>> {
        while self.misses >= MISSES && self.may_scout && Box::pin(self.skip_ahead(writer, statement)).await? {}
        self.misses += 1;
        Ok(self.left.pop_front())
    }

    /// Scouts the next periods, and leaves out those with no match. True if none had one.
    async fn skip_ahead(&mut self, writer: &mut Writer<'w, '_>, statement: &Statement<'_>) -> Attempt<bool> {
        // Documents move into the periods that are not closed. And a write must come last, to wait for the write concern.
        let most = self.left.len().saturating_sub(1).min(*SCOUTED.end());
        let closed = self.left.iter().copied().take(most).take_while(|period| period.is_closed());
        let (closed, routing, filter): (Vec<_>, _, _) = (closed.collect(), writer.routing(), statement.filter);
        // Only a shard that gets the write can answer its retry, or wait for its write concern.
        if writer.call.exchange.can().is_router()
            || !writer.can_scout(closed.len(), closed.len() * filter.bytes().len())
        {
            return Ok(false);
        }
        // A union takes no hint, and these can match other documents each time.
        let varies = |value: Value| value.as_doc().is_some_and(|doc| doc.has("$expr") || doc.has("$sampleRate"));
        let options = writer.query(statement).arguments.as_doc().without(&["sort"]);
        let matching = match options.as_doc().has("hint") || mentions(filter.into(), &varies) {
            true => None,
            false => {
                writer.scout(&closed, |period| routing.live(period, filter), options.as_doc(), !statement.multi).await?
            }
        };
        let Some(matching) = matching else {
            self.may_scout = false;
            return Ok(false);
        };
        // A union reads its branches in order, so those before the first match have none.
        let known = matching.first().filter(|_| !statement.multi).map_or(closed.len(), |first| first + 1);
        let mut places = 0..;
        self.left.retain(|_| places.next().is_some_and(|place| place >= known || matching.contains(&place)));
        Ok(matching.is_empty())
    }
}
