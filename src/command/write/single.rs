//! A write to one document: locate it, move it if its time or a key changes, and apply.

use std::time::Duration;

use super::{
    Attempt, Stall, Stop,
    moves::by_id,
    no_match,
    probe::Conflicts,
    statement::{Outcome, Statement},
    writer::{Writer, for_statement},
};
use crate::{
    array,
    catalog::Level,
    command::{find::Query, transaction, unsupported},
    doc,
    route::{Change, Home, Period, Placement, both, pipeline::Window},
    value::{ArrayBuf, Doc, DocBuf, Value, path},
    wire::Code,
};

/// How long a change of time waits for `updateMany`s to let it move, before it is made in place.
const HOLD_PATIENCE: Duration = Duration::from_secs(1);

/// Which of the fields that routing depends on a statement may write.
#[derive(Clone, Copy)]
pub struct Reach {
    pub time: bool,
    pub keys: bool,
}

impl<'w> Writer<'w, '_> {
    pub fn reach(&self, statement: &Statement) -> Reach {
        let layout = &self.view().layout;
        Reach {
            time: statement.change.writes(&layout.rule.time_field),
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
        let layout = &self.view().layout;
        (reach.keys && !self.rivals(layout.open()).is_empty())
            || (reach.time && layout.rule.placement == Placement::Time && !layout.is_base_only())
    }

    /// An update of the time counts as now.
    pub fn roll_for(&self, reach: Reach) -> Attempt<()> {
        if reach.time && self.view().layout.rule.placement == Placement::Current {
            self.settle_on(self.view().home_at(Some(self.view().now)))?;
        }
        Ok(())
    }

    pub async fn one(&mut self, statement: &Statement<'_>) -> Attempt<Outcome> {
        let (view, reach, query) = (self.view(), self.reach(statement), self.query(statement));
        self.roll_for(reach)?;
        let (selector, open) = (query.selector(view), view.layout.open());
        let mut periods = view.search_order(&selector, reach.time);
        let locates = self.needs_foresight(reach) || (query.is_ordered() && periods.len() > 1 && !selector.is_point);
        if locates {
            let found = query.merge(view, reach.time).first(&mut self.call.exchange).await.map_err(for_statement)?;
            if let Some((at, doc)) = found {
                return Box::pin(self.change(statement, reach, &view.layout.periods[at], doc.as_doc())).await;
            }
            periods.clear();
        } else if statement.upsert
            && periods.last().is_some_and(|last| last.name == open.name)
            && (periods.len() > 1 && periods[0].name == open.name || self.upserts_freely(statement))
        {
            // The upsert is itself the last look at the open period.
            periods.pop();
        }
        let mut miss = None;
        for period in periods {
            if reach.time && period.is_closed() {
                let found =
                    query.merge_on(view, &[period]).first(&mut self.call.exchange).await.map_err(for_statement)?;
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

    /// Another writer may have deleted the expired holder already, so the first duplicate is always retried.
    pub async fn run_again_if_duplicate(&mut self, period: &Period, error: Doc<'_>) -> Attempt<()> {
        if !Code::DuplicateKey.is_in(error) {
            return Ok(());
        }
        match (self.evict_named(period, error).await?, self.in_transaction()) {
            (true, true) => Err(transaction::conflict("an expired document held its key").into()),
            (evicted, false) if !std::mem::replace(&mut self.work.met_duplicate, true) || evicted => {
                Err(Stall::Again.into())
            }
            _ => Ok(()),
        }
    }

    /// The paths that decide where a document may be: its keys', and its time's if that places it.
    fn guarded_paths(&self) -> Vec<&'w str> {
        let layout = &self.view().layout;
        match layout.rule.placement {
            Placement::Current => self.key_paths(),
            Placement::Time => vec![&layout.rule.time_field],
        }
    }

    fn key_paths(&self) -> Vec<&'w str> {
        ["_id"].into_iter().chain(self.view().layout.template.key_paths()).collect()
    }

    /// Where the document of an upsert belongs, as far as can be told without running it.
    fn upsert_home(&self, statement: &Statement) -> Home<'w> {
        let (view, rule) = (self.view(), &self.view().layout.rule);
        match statement.change.upserted_by(statement.filter, &[&rule.time_field]) {
            Some(doc) => view.home_of(doc.as_doc()),
            None => view.home_at((rule.placement == Placement::Current).then_some(view.now)),
        }
    }

    /// Whether an upsert can go to the open period with no roll and no probe.
    pub fn upserts_freely(&self, statement: &Statement) -> bool {
        let open = self.view().layout.open();
        self.settle_on(self.upsert_home(statement)).is_ok_and(|home| home.name == open.name)
            && (self.rivals(open).is_empty()
                || statement
                    .change
                    .upserted_by(statement.filter, &self.key_paths())
                    .is_some_and(|doc| self.is_free(doc.as_doc(), open)))
    }

    /// The end of an upsert that has found no match in the other periods.
    pub async fn upsert(&mut self, statement: &Statement<'_>, filter: Doc<'_>) -> Attempt<Outcome> {
        let home = self.settle_on(self.upsert_home(statement))?;
        if !self.rivals(home).is_empty() {
            let doc = match statement.change.upserted_by(statement.filter, &self.key_paths()) {
                Some(doc) => doc,
                None if self.in_transaction() => return self.apply_then_probe(statement, home, filter, None).await,
                None => match self.foresee(statement, home, seeding(filter).as_doc(), None).await {
                    Err(Stop::Failed(error)) => return self.fail_unless_retry(statement, filter, error).await,
                    doc => doc?,
                },
            };
            if let Some(error) = self.duplicate_of(doc.as_doc(), home, None).await? {
                return self.fail_unless_retry(statement, filter, error).await;
            }
        }
        self.apply_judged(statement, home, filter, true).await
    }

    /// What a statement that computes its values makes of `before`, or upserts.
    async fn foresee(
        &mut self,
        statement: &Statement<'_>,
        period: &Period,
        filter: Doc<'_>,
        before: Option<Doc<'_>>,
    ) -> Attempt<DocBuf> {
        if let (Some(stages), Some(before)) = (statement.change.reshaping_stages(), before) {
            let mut arguments = self.query(statement).arguments.as_doc().only(&["collation", "let"]);
            if let Some(constants) = statement.fields.doc("c") {
                let literal =
                    constants.iter().map(|(name, value)| (name, doc! { "$literal": value })).collect::<DocBuf>();
                arguments =
                    arguments.as_doc().set("let", literal.and(arguments.as_doc().doc("let").unwrap_or(Doc::EMPTY)));
            }
            return self.evaluate(before, stages, arguments).await?.ok_or(Stall::Again.into());
        }
        if !self.has_transactions() || self.in_transaction() {
            let cause = "an update that computes a unique key, or the time under `placement = \"time\"`, where it cannot be rehearsed in a transaction; give the value with $set, or use a replica set";
            return Err(Stop::Failed(unsupported(cause).0));
        }
        self.rehearse(statement, period, filter, before.is_none()).await
    }

    async fn duplicate_of(
        &mut self,
        doc: Doc<'_>,
        home: &'w Period,
        own: Option<Value<'_>>,
    ) -> Attempt<Option<DocBuf>> {
        let conflicts: Conflicts = self.conflicts(&[doc], home, own).await?;
        let Some(conflict) = conflicts.get(&0) else { return Ok(None) };
        self.duplicate(conflict).await.map(Some)
    }

    /// Gives `error`, unless the statement is a retry of one that succeeded, or `filter` now matches
    /// in the open period. Either way the database has authorised it.
    async fn fail_unless_retry(
        &mut self,
        statement: &Statement<'_>,
        filter: Doc<'_>,
        error: DocBuf,
    ) -> Attempt<Outcome> {
        let outcome = self.apply_judged(statement, self.view().layout.open(), filter, false).await?;
        if outcome.is_final() { Ok(outcome) } else { Err(Stop::Failed(error)) }
    }

    /// In a transaction a computed key can be checked afterwards, since a conflict undoes it.
    async fn apply_then_probe(
        &mut self,
        statement: &Statement<'_>,
        period: &'w Period,
        filter: Doc<'_>,
        id: Option<Value<'_>>,
    ) -> Attempt<Outcome> {
        let outcome = self.apply_judged(statement, period, filter, id.is_none()).await?;
        let Some(own) = id.or(outcome.upserted.as_ref().map(|id| id.as_value())).filter(|_| outcome.error.is_none())
        else {
            return Ok(outcome);
        };
        if let Some(after) = self.read_back(period, own).await? {
            let mut conflicts = Conflicts::new();
            let closed: Vec<_> = self.rivals(period).into_iter().filter(|rival| rival.is_closed()).collect();
            self.probe(&[after.as_doc()], &closed, id, &mut conflicts).await?;
            if let Some(conflict) = conflicts.get(&0) {
                return Err(Stop::Failed(self.duplicate(conflict).await?));
            }
        }
        Ok(outcome)
    }

    pub async fn read_back(&mut self, period: &Period, id: Value<'_>) -> Attempt<Option<DocBuf>> {
        let find = doc! { "find": &period.name, "filter": by_id(Some(id)), "limit": 1 };
        Ok(crate::cursor::drain(&mut self.call.exchange, find).await.map_err(for_statement)?.pop())
    }

    /// Changes `doc`, which was found in `period`. Stalls if it is no longer as it was found.
    async fn change(
        &mut self,
        statement: &Statement<'_>,
        reach: Reach,
        mut period: &'w Period,
        doc: Doc<'_>,
    ) -> Attempt<Outcome> {
        let (view, id) = (self.view(), doc.get("_id"));
        let (layout, open) = (&view.layout, view.layout.open());
        let mut filter = both(statement.filter, Some(by_id(id).as_doc()));
        let differs = |after: &DocBuf, paths: &[&str]| {
            let paths: Vec<_> = paths.iter().map(|path| path.as_bytes()).collect();
            path::index_keys(doc, &paths) != path::index_keys(after.as_doc(), &paths)
        };
        let time_field = layout.rule.time_field.as_str();
        let time = reach.time
            && statement.change.applied_to(doc, &[time_field]).is_none_or(|after| differs(&after, &[time_field]));
        let (mut keys, mut probes_after) = (false, false);
        if self.needs_foresight(reach) {
            let paths = self.guarded_paths();
            let whole = || doc! { "$expr": doc! { "$eq": array!["$$ROOT", doc! { "$literal": doc }] } };
            let after = match statement.change.applied_to(doc, &paths) {
                Some(after) => Some((after, unchanged(statement, doc, &paths))),
                None if layout.rule.placement == Placement::Time && layout.is_base(period) => None,
                None if self.in_transaction()
                    && layout.rule.placement == Placement::Current
                    && statement.change.reshaping_stages().is_none() =>
                {
                    None
                }
                None => match self.foresee(statement, period, filter.as_doc(), Some(doc)).await {
                    Err(Stop::Failed(error)) => {
                        return self.fail_unless_retry(statement, no_match().as_doc(), error).await;
                    }
                    after => Some((after?, whole())),
                },
            };
            probes_after = after.is_none() && layout.rule.placement == Placement::Current;
            keys = probes_after;
            if let Some((after, guard)) = after {
                filter = both(filter.as_doc(), Some(guard.as_doc()));
                if let (Placement::Time, Some(slot)) = (layout.rule.placement, period.slot)
                    && !layout.rule.sole_time_of(after.as_doc()).is_some_and(|time| slot.holds(time))
                {
                    let cause = "an update that takes a document out of its period under `placement = \"time\"`; delete it and insert it again";
                    return self.fail_unless_retry(statement, no_match().as_doc(), unsupported(cause).0).await;
                }
                let changed = |index: &crate::route::UniqueIndex| {
                    index.paths().any(|path| differs(&after, &[path])) || index.keys(doc) != index.keys(after.as_doc())
                };
                keys = layout.rule.placement == Placement::Current && layout.template.unique()[1..].iter().any(changed);
                if keys && let Some(error) = self.duplicate_of(after.as_doc(), open, id).await? {
                    return self.fail_unless_retry(statement, no_match().as_doc(), error).await;
                }
            }
        }
        if period.is_closed() && (keys || time) {
            period = match self.make_changeable(period, id, keys).await {
                Err(Stop::Failed(error)) => return self.fail_unless_retry(statement, no_match().as_doc(), error).await,
                period => period?,
            };
        }
        let outcome = match probes_after {
            true => self.apply_then_probe(statement, period, filter.as_doc(), id).await?,
            false => self.apply_judged(statement, period, filter.as_doc(), false).await?,
        };
        if outcome.is_final() { Ok(outcome) } else { Err(Stall::Again.into()) }
    }

    /// The period in which a document of a closed one may get a new time, or new `keys`.
    async fn make_changeable(&mut self, period: &'w Period, id: Option<Value<'_>>, keys: bool) -> Attempt<&'w Period> {
        if keys && !self.has_transactions() {
            return Err(Stop::Failed(unsupported("a change to a unique key of a document in a closed period, on a standalone server; use a replica set, or delete the document and insert it again").0));
        }
        let is_held_up = !self.scope.current.move_holds.is_empty() && self.work.stalled_for() > HOLD_PATIENCE;
        if keys || (self.has_transactions() && !self.in_transaction() && !is_held_up) {
            self.await_moves()?;
            if self.in_transaction() {
                self.call.exchange.abort_transaction().await?;
                return match self.move_to_open(period, id).await {
                    Ok(()) | Err(Stop::Stall(_)) => {
                        Err(transaction::conflict("a document had to move to the open period first").into())
                    }
                    Err(stop) => Err(stop),
                };
            }
            match self.move_to_open(period, id).await {
                // The open period refuses it as it is, or the user may not delete.
                Err(Stop::Failed(_)) if !keys => {}
                Err(Stop::Fault(crate::upstream::Fault::Refused(refusal)))
                    if !keys && Code::Unauthorized.is_in(refusal.0.as_doc()) => {}
                moved => return moved.map(|()| self.view().layout.open()),
            }
        }
        self.await_loosening(period).map(|()| period)
    }

    /// Stalls until no reader relies on the times in `period`.
    pub fn await_loosening(&self, period: &Period) -> Attempt<()> {
        let layout = &self.scope.current;
        let since = layout.period(&period.name).ok_or_else(|| self.blocked(None))?.loose_since;
        match since.is_some_and(|since| self.call.proxy.catalog.is_settled(&layout.namespace, since, Level::Seen)) {
            true => Ok(()),
            false => Err(Stall::Loosen(period.name.clone()).into()),
        }
    }
}

/// A filter that seeds an upsert as `filter` does, and matches nothing.
pub fn seeding(filter: Doc) -> DocBuf {
    both(filter, Some(doc! { "$nor": array![doc! { "_id": doc! { "$exists": true } }] }.as_doc()))
}

/// A filter that holds while the top-level fields under `paths` are as in `doc`, from which the
/// statement's result was predicted.
fn unchanged(statement: &Statement, doc: Doc, paths: &[&str]) -> DocBuf {
    let same = |root: &str| match doc.get(root) {
        Some(value) => doc! { "$expr": doc! { "$eq": array![format!("${root}"), doc! { "$literal": value }] } },
        None => doc! { root: doc! { "$exists": false } },
    };
    let tests: ArrayBuf = paths.iter().map(|path| path::root(path)).filter(|root| *root != "_id").map(same).collect();
    doc! { "$and": (!tests.is_empty() && !matches!(statement.change, Change::Replace(_))).then_some(tests) }
}
