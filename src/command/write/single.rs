//! A write to one document: try the periods in turn, or locate the document if it must be known first.

use super::{
    Attempt, MOST_TRIES, Stall, Stop,
    statement::{Outcome, Statement},
    tour::Tour,
    upsert::seeding,
    writer::{Writer, for_statement},
};
use crate::{
    exec::{cursor::Merge, transaction, unsupported},
    model::{Period, Placement},
    plan::{pipeline::Window, read::Query},
    value::{Doc, DocBuf},
    wire::Code,
};

/// Which of the fields that routing depends on a statement may write.
#[derive(Clone, Copy)]
pub struct Reach {
    /// The time, or anything else in [`crate::model::Rule::zoned_paths`].
    pub time: bool,
    pub keys: bool,
}

impl<'w> Writer<'w, '_> {
    pub fn reach(&self, statement: &Statement) -> Reach {
        let layout = &self.routing().layout;
        Reach {
            time: layout.rule.zoned_paths().any(|path| statement.change.writes(path)),
            keys: layout.template.key_paths().any(|path| statement.change.writes(path)),
        }
    }

    /// The search for a statement's documents.
    pub fn query<'s>(&self, statement: &Statement<'s>) -> Query<'s> {
        let arguments = statement
            .fields
            .only(&["sort", "collation", "hint", "let"])
            .and(self.work.options.as_doc().only(&["let"]).as_doc());
        Query {
            filter: statement.filter,
            projection: Doc::EMPTY,
            window: Window { skip: 0, limit: Some(1) },
            arguments,
        }
    }

    /// Whether what the statement does to a document must be known before it is sent.
    pub fn needs_foresight(&self, reach: Reach) -> bool {
        let layout = &self.routing().layout;
        (reach.keys && (layout.next().is_some() || self.has_rivals(layout.open())))
            || (reach.time && layout.rule.placement == Placement::Time && !layout.is_base_only())
    }

    /// Whether the statement deletes documents that may have left old versions.
    pub fn erases_versions(&self, statement: &Statement) -> bool {
        self.routing().layout.rule.lineage && statement.is_delete()
    }

    /// An update of the time counts as now.
    pub fn roll_for(&self, reach: Reach) -> Attempt<()> {
        if reach.time && self.routing().layout.rule.placement == Placement::Current {
            self.settle_on(self.routing().home_at(Some(self.routing().now)))?;
        }
        Ok(())
    }

    pub async fn one(&mut self, statement: &Statement<'_>) -> Attempt<Outcome> {
        let (routing, reach, query) = (self.routing(), self.reach(statement), self.query(statement));
        self.roll_for(reach)?;
        let (selector, open) = (query.selector(routing), routing.layout.open());
        let witnesses = self.witnesses(&selector);
        if !witnesses.is_empty()
            && let Some(first) = Box::pin(self.recall(statement, witnesses)).await?
        {
            return Ok(first);
        }
        let mut periods = routing.search_order(&selector, reach.time);
        let locates = self.needs_foresight(reach)
            || self.erases_versions(statement)
            || (query.is_ordered() && periods.len() > 1 && !selector.is_point);
        let mut is_free = false;
        if locates {
            let plan = query
                .find(routing, self.call.context(), reach.time)
                .map_err(|cause| Stop::Failed(unsupported(cause).0))?;
            let found = Merge::new(routing, plan).first(&mut self.call.exchange).await.map_err(for_statement)?;
            if let Some((at, doc)) = found {
                return Box::pin(self.change(statement, reach, &routing.layout.periods[at], doc.as_doc())).await;
            }
            periods.clear();
        } else if statement.upsert && periods.last().is_some_and(|last| last.name == open.name) {
            let is_second_look = periods.len() > 1 && periods[0].name == open.name;
            is_free = !is_second_look && self.upserts_freely(statement);
            if is_second_look || is_free {
                // The upsert is itself the last look at the open period.
                periods.pop();
            }
        }
        let (mut tour, mut miss) = (Tour::new(periods), None);
        while let Some(period) = tour.next(self, statement).await? {
            if reach.time && period.is_closed() {
                let found = Merge::new(routing, query.find_in(routing, self.call.context(), &[period]))
                    .first(&mut self.call.exchange)
                    .await
                    .map_err(for_statement)?;
                if let Some((_, doc)) = found {
                    return Box::pin(self.change(statement, reach, period, doc.as_doc())).await;
                }
                continue;
            }
            let outcome = self.apply_judged(statement, period, statement.filter, false).await?;
            if outcome.is_final() {
                return Ok(outcome);
            }
            miss = Some(outcome);
        }
        if !self.call.proxy.catalog.covers(&self.scope.pin) && !self.call.stands(self.scope, true).await? {
            return Err(Stall::Again.into());
        }
        // Once located as absent, it may only insert: a document that has come since is unforeseen.
        let only_inserts = locates.then(|| seeding(statement.filter));
        let filter = only_inserts.as_ref().map_or(statement.filter, DocBuf::as_doc);
        match miss {
            _ if is_free => self.apply_judged(statement, open, filter, true).await,
            _ if statement.upsert => Box::pin(self.upsert(statement, filter)).await,
            Some(miss) => Ok(miss),
            // It may be a retry, and only the database can authorise it.
            None => self.apply(statement, open, filter, false).await,
        }
    }

    /// Applies a statement, and runs it again if an expired document or a racing upsert held its key.
    pub async fn apply_judged(
        &mut self,
        statement: &Statement<'_>,
        period: &Period,
        filter: Doc<'_>,
        upsert: bool,
    ) -> Attempt<Outcome> {
        let outcome = self.apply(statement, period, filter, upsert).await?;
        if let Some(error) = outcome.failed_with(Code::DuplicateKey) {
            Box::pin(self.run_again_if_duplicate(period, error)).await?;
        }
        Ok(outcome)
    }

    /// A duplicate stands only if a live document holds the key. The first is tried again even then,
    /// since it may be that of a racing upsert.
    pub async fn run_again_if_duplicate(&mut self, period: &Period, error: Doc<'_>) -> Attempt<()> {
        if !Code::DuplicateKey.is_in(error) {
            return Ok(());
        }
        let evicted = self.evict_named(period, error).await?;
        if self.in_transaction() {
            return if evicted {
                Err(transaction::conflict("an expired document held its key").into())
            } else {
                Ok(())
            };
        }
        self.work.duplicates += usize::from(!evicted);
        let is_doubtful = self.work.duplicates < MOST_TRIES && self.routing().expired(period).is_some();
        match evicted || self.work.duplicates == 1 || (is_doubtful && self.has_lost_holder(period, error).await?) {
            true => Err(Stall::Again.into()),
            false => Ok(()),
        }
    }
}
