//! `updateMany` and `deleteMany`.

use std::collections::HashSet;

use super::{
    Attempt, Stall, Stop,
    statement::{Outcome, Statement},
    tour::Tour,
    upsert::seeding,
    writer::{Writer, for_statement, in_doubt},
};
use crate::{
    command::read::find::Query,
    doc,
    exec::cursor::Rows,
    plan::pipeline::Window,
    value::{DocBuf, ValueBuf, filter::among_ids},
};

pub enum Many {
    Done(Outcome),
    /// Each of these documents must be changed by itself, since its new keys must be probed.
    OneByOne(Vec<ValueBuf>),
}

impl Writer<'_, '_> {
    /// Everything that can stall does so before the first write, since an update cannot be run twice.
    pub async fn many(&mut self, statement: &Statement<'_>) -> Attempt<Many> {
        let (routing, reach, query) = (self.routing(), self.reach(statement), self.query(statement));
        self.roll_for(reach)?;
        let selector = query.selector(routing);
        let mut periods = routing.candidates(&selector);
        // A duplicate key that an expired document causes would stop it half way.
        let one_by_one = self.needs_foresight(reach)
            || (reach.keys && periods.iter().any(|period| routing.expired(period).is_some()));
        if one_by_one {
            let ids = self.matching_ids(Query { window: Window::default(), ..query }).await?;
            return Ok(match ids.is_empty() {
                true if statement.upsert => {
                    Many::Done(self.upsert(statement, seeding(statement.filter).as_doc()).await?)
                }
                true => Many::Done(
                    self.apply(statement, routing.layout.open(), seeding(statement.filter).as_doc(), false).await?,
                ),
                false => Many::OneByOne(ids),
            });
        }
        for at in (0..periods.len()).rev().filter(|_| reach.time) {
            if periods[at].is_closed()
                && let Err(stall) = self.await_loosening(periods[at])
            {
                match query
                    .merge_on(routing, &periods[at..=at])
                    .first(&mut self.call.exchange)
                    .await
                    .map_err(for_statement)?
                {
                    Some(_) => return Err(stall),
                    None => drop(periods.remove(at)),
                }
            }
        }
        let is_held = self.work.hold.as_ref().is_some_and(|hold| self.scope.current.move_holds.contains(&hold.entry));
        // A transaction's snapshot holds every document still.
        if !statement.is_delete() && routing.moves_among(&periods) && !is_held && !self.in_transaction() {
            return Err(Stall::HoldMoves.into());
        }
        for period in &periods {
            self.admit(period, !statement.is_delete())?;
        }
        if statement.is_delete() {
            if self.erases_versions(statement) {
                let ids = self.matching_ids(Query { window: Window::default(), ..query }).await?;
                for chunk in ids.chunks(super::remove::BATCH) {
                    self.erase_versions(among_ids(chunk.iter().map(ValueBuf::as_value))).await?;
                }
            }
            self.erase_unseen(statement).await?;
        }
        let (mut tour, mut total) = (Tour::new(periods), Outcome::default());
        while let Some(period) = tour.next(self, statement).await? {
            let before = total.n;
            match self.apply(statement, period, statement.filter, false).await {
                Err(Stop::Stall(_)) if total.n > 0 => return Err(in_doubt().into()),
                outcome => total.add(outcome?),
            }
            if total.n > before {
                tour.hit();
            }
            if total.error.is_some() {
                // The server counts nothing of a statement that failed.
                return Ok(Many::Done(Outcome { error: total.error, ..Outcome::default() }));
            }
        }
        if !self.call.proxy.catalog.covers(&self.scope.pin) && !self.was_undisturbed().await? {
            return Err(if total.n > 0 { in_doubt().into() } else { Stall::Again.into() });
        }
        if total.n == 0 && statement.upsert {
            total = self.upsert(statement, seeding(statement.filter).as_doc()).await?;
        }
        Ok(Many::Done(total))
    }

    /// Whether no document can have moved under a statement that ran without a lease.
    async fn was_undisturbed(&self) -> Attempt<bool> {
        let latest = self.call.latest(self.scope).await?;
        let is_held = self.work.hold.as_ref().is_none_or(|hold| latest.move_holds.contains(&hold.entry));
        Ok(is_held && self.call.stands(self.scope, true).await?)
    }

    async fn matching_ids(&mut self, query: Query<'_>) -> Attempt<Vec<ValueBuf>> {
        let (routing, only_id) = (self.routing(), doc! { "_id": 1 });
        let query = Query { projection: only_id.as_doc(), ..query };
        let mut rows = Rows::from(query.merge_on(routing, &routing.candidates(&query.selector(routing))));
        let (mut ids, mut seen) = (Vec::new(), HashSet::new());
        while !rows.is_done() {
            let batch = rows.batch(&mut self.call.exchange, usize::MAX).await.map_err(for_statement)?;
            // One that moves meanwhile is met twice.
            let new = batch.as_doc().docs().filter(|row| seen.insert(row.bytes().to_vec()));
            ids.extend(new.map(|row| ValueBuf::new(row.get("_id"))));
        }
        Ok(ids)
    }

    /// The statement's entry for the open period, if it needs no other and nothing done first, so
    /// that it can go in one command with its neighbours.
    pub fn direct_entry(&self, statement: &Statement) -> Option<DocBuf> {
        let (routing, reach, open) = (self.routing(), self.reach(statement), self.routing().layout.open());
        let selector = self.query(statement).selector(routing);
        let periods = routing.candidates(&selector);
        let is_direct = matches!(periods[..], [only] if only.name == open.name)
            && self.roll_for(reach).is_ok()
            && !self.needs_foresight(reach)
            && (!statement.upsert || (self.upserts_freely(statement) && !routing.layout.rule.computes_expiry()))
            && !self.erases_versions(statement)
            && !(statement.multi && statement.is_delete() && self.has_unseen())
            && self.witnesses(&selector).is_empty()
            && !(statement.multi && (reach.keys || self.scope.current.is_fencing()));
        is_direct.then(|| statement.entry(routing.live(open, statement.filter).as_doc(), statement.upsert))
    }
}
