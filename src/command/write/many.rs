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
    array, doc,
    exec::{
        cursor::{Merge, Rows},
        unsupported,
    },
    plan::{pipeline::Window, read::Query},
    value::{Doc, DocBuf, ValueBuf, filter::both},
};

/// The most `_id`s held at once. They are fewer if they do not fit in one reply.
const PAGE: usize = 25_000;

pub enum Many {
    Done(Outcome),
    /// The matches must be changed by their `_id`s, since their new keys must be probed or their old versions erased.
    ById(Page),
}

/// Some of a statement's matches.
pub struct Page {
    pub ids: Vec<ValueBuf>,
    pub rest: Option<Rest>,
}

/// The matches that are left, by their `_id`s. No update changes those, so no document is met twice or missed.
pub struct Rest {
    /// The last page, if any. Under a collation `_id`s can tie, so the next page starts at its last one.
    previous: Vec<ValueBuf>,
    /// The greatest at the start. Later inserts must not keep the statement running for ever.
    last: ValueBuf,
}

pub fn ids_only(filter: Doc<'_>, arguments: DocBuf) -> Query<'_> {
    static ONLY_ID: std::sync::LazyLock<DocBuf> = std::sync::LazyLock::new(|| doc! { "_id": 1 });
    Query { filter, projection: ONLY_ID.as_doc(), window: Window { skip: 0, limit: Some(PAGE as i64) }, arguments }
}

impl Writer<'_, '_> {
    /// Everything that can stall does so before the first write, since an update cannot be run twice.
    pub async fn many(&mut self, statement: &Statement<'_>, is_by_id: bool) -> Attempt<Many> {
        let (routing, reach, query) = (self.routing(), self.reach(statement), self.query(statement));
        self.roll_for(reach)?;
        let selector = query.selector(routing);
        let mut periods = routing.candidates(&selector);
        // A duplicate key that an expired document causes would stop it half way.
        let one_by_one = self.needs_foresight(reach)
            || (reach.keys && periods.iter().any(|period| routing.expired(period).is_some()));
        if statement.is_delete() && !is_by_id {
            periods.iter().try_for_each(|period| self.admit(period, false))?;
            self.erase_unseen(statement).await?;
        }
        if one_by_one || (self.erases_versions(statement) && !is_by_id) {
            let page = self.first_page(statement).await?;
            return Ok(match page.ids.is_empty() {
                true if statement.upsert => {
                    Many::Done(self.upsert(statement, seeding(statement.filter).as_doc()).await?)
                }
                true => Many::Done(
                    self.apply(statement, routing.layout.open(), seeding(statement.filter).as_doc(), false).await?,
                ),
                false => Many::ById(page),
            });
        }
        for at in (0..periods.len()).rev().filter(|_| reach.time) {
            if periods[at].is_closed()
                && let Err(stall) = self.await_loosening(periods[at])
            {
                match Merge::new(routing, query.find_in(routing, self.call.context(), &periods[at..=at]))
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

    /// All matches in the order in which they are stored, if they fit one page; else the first page by `_id`.
    async fn first_page(&mut self, statement: &Statement<'_>) -> Attempt<Page> {
        let arguments = self.query(statement).arguments;
        let (ids, is_all) = self.unordered_ids(ids_only(statement.filter, arguments.clone())).await?;
        if is_all {
            return Ok(Page { ids, rest: None });
        }
        let greatest = Query { window: Window { skip: 0, limit: Some(1) }, ..ids_only(statement.filter, arguments) };
        match self.ordered_ids(greatest, -1).await?.0.pop() {
            Some(last) => self.next_page(statement, &Rest { previous: Vec::new(), last }).await,
            None => Ok(Page { ids: Vec::new(), rest: None }),
        }
    }

    pub async fn next_page(&mut self, statement: &Statement<'_>, rest: &Rest) -> Attempt<Page> {
        // Unlike a query operator, an expression compares values of different types.
        let bound = |operator: &str, id: &ValueBuf| doc! { "$expr": doc! { operator: array!["$_id", doc! { "$literal": id }] } };
        let range =
            doc! { "$and": array![rest.previous.last().map(|id| bound("$gte", id)), bound("$lte", &rest.last)] };
        let filter = both(statement.filter, Some(range.as_doc()));
        let (found, is_all) = self.ordered_ids(ids_only(filter.as_doc(), self.query(statement).arguments), 1).await?;
        let done: HashSet<_> = rest.previous.iter().map(key_of).collect();
        let ids: Vec<_> = found.iter().filter(|id| !done.contains(&key_of(id))).cloned().collect();
        if ids.is_empty() && !is_all {
            let cause =
                "a write to more `_id`s than fit one reply and are equal under its collation; narrow the filter";
            return Err(Stop::Failed(unsupported(cause).0));
        }
        Ok(Page { ids, rest: (!is_all).then(|| Rest { previous: found, last: rest.last.clone() }) })
    }

    pub async fn unordered_ids(&mut self, query: Query<'_>) -> Attempt<(Vec<ValueBuf>, bool)> {
        let routing = self.routing();
        let plan = query.find_in(routing, self.call.context(), &routing.candidates(&query.selector(routing)));
        self.ids_of(Merge::new(routing, plan).into()).await
    }

    async fn ordered_ids(&mut self, query: Query<'_>, direction: i32) -> Attempt<(Vec<ValueBuf>, bool)> {
        let query = Query { arguments: query.arguments.with("sort", doc! { "_id": direction }), ..query };
        let plan = query.find(self.routing(), self.call.context(), false).map_err(unsupported)?;
        self.ids_of(Merge::new(self.routing(), plan).into()).await
    }

    /// The `_id`s of the first batch, and whether those are all.
    async fn ids_of(&mut self, mut rows: Rows) -> Attempt<(Vec<ValueBuf>, bool)> {
        let batch = rows.batch(&mut self.call.exchange, usize::MAX).await.map_err(for_statement)?;
        let is_all = rows.is_done() && batch.len() < PAGE;
        rows.close(&mut self.call.exchange).await?;
        // A document that moves meanwhile is met twice.
        let mut seen = HashSet::new();
        let new = batch.as_doc().docs().filter(|row| seen.insert(row.bytes()));
        Ok((new.map(|row| ValueBuf::new(row.get("_id"))).collect(), is_all))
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

fn key_of(id: &ValueBuf) -> (u8, &[u8]) {
    (id.as_value().tag as u8, id.as_value().bytes)
}
