//! Changing a document that has been located: move it if its time or a key changes, then apply.

use std::time::Duration;

use super::{
    Attempt, Stall, Stop,
    single::Reach,
    statement::{Outcome, Statement},
    writer::Writer,
};
use crate::{
    array,
    catalog::Level,
    doc,
    exec::{transaction, unsupported},
    model::{Period, Placement, UniqueIndex},
    plan::{Change, one_of},
    upstream::Fault,
    value::{
        ArrayBuf, Doc, DocBuf, ValueBuf,
        filter::{both, no_match},
        path,
    },
    wire::Code,
};

/// How long a change of time waits for `updateMany`s to let it move, before it is made in place.
const HOLD_PATIENCE: Duration = Duration::from_secs(1);

const BYPASS: &str = "bypassDocumentValidation";

impl<'w> Writer<'w, '_> {
    /// Changes `doc`, which was found in `period`. Stalls if it is no longer as it was found.
    pub async fn change(
        &mut self,
        statement: &Statement<'_>,
        reach: Reach,
        mut period: &'w Period,
        doc: Doc<'_>,
    ) -> Attempt<Outcome> {
        let (routing, id) = (self.routing(), doc.get("_id"));
        let (layout, open) = (&routing.layout, routing.layout.open());
        if period.is_next() {
            // The roll is further on than this proxy knows, and the open period's keys are not probed.
            return Err(self.blocked(None));
        }
        let mut filter = statement.pinned_to(id);
        let differs = |after: &DocBuf, paths: &[&str]| {
            let paths: Vec<_> = paths.iter().map(|path| path.as_bytes()).collect();
            path::index_keys(doc, &paths) != path::index_keys(after.as_doc(), &paths)
        };
        let zoned: Vec<_> = layout.rule.zoned_paths().collect();
        let is_rezoned = |after: DocBuf| zoned.iter().any(|path| differs(&after, &[path]));
        let time = reach.time && statement.change.applied_to(doc, &zoned).is_none_or(is_rezoned);
        let (mut keys, mut probes_after, mut fixed) = (false, false, None);
        if self.needs_foresight(reach) {
            let paths = self.guarded_paths();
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
                    after => {
                        let after = after?;
                        fixed = self.is_volatile(statement).then(|| statement.with_result(doc, after.as_doc()));
                        Some((after, one_of(std::iter::once(doc))))
                    }
                },
            };
            probes_after = after.is_none() && layout.rule.placement == Placement::Current;
            keys = probes_after;
            if let Some((after, guard)) = after {
                filter = both(filter.as_doc(), Some(guard.as_doc()));
                if let (Placement::Time, Some(slot)) = (layout.rule.placement, period.slot)
                    && !layout.rule.place_of(after.as_doc()).is_some_and(|(time, part)| {
                        slot.holds(time)
                            && slot.part == part
                            && (Some(time) > period.hidden_until
                                || Some(time) <= layout.rule.retention.edge(routing.now))
                    })
                {
                    let cause = "an update that takes a document out of its period under `placement = \"time\"`; \
                                 delete it and insert it again";
                    return self.fail_unless_retry(statement, no_match().as_doc(), unsupported(cause).0).await;
                }
                let changed = |index: &UniqueIndex| {
                    index.paths().any(|path| differs(&after, &[path])) || index.keys(doc) != index.keys(after.as_doc())
                };
                keys = layout.rule.placement == Placement::Current && layout.template.unique()[1..].iter().any(changed);
                if keys && let Some(error) = self.duplicate_of(after.as_doc(), open, id).await? {
                    return self.fail_unless_retry(statement, no_match().as_doc(), error).await;
                }
            }
        }
        if period.is_closed() && (keys || time) {
            period = match self
                .make_changeable(
                    period,
                    doc,
                    keys,
                    statement.fields.flag(BYPASS) || self.work.options.as_doc().flag(BYPASS),
                )
                .await
            {
                Err(Stop::Failed(error)) => return self.fail_unless_retry(statement, no_match().as_doc(), error).await,
                period => period?,
            };
        }
        let statement = &Statement { fields: fixed.as_ref().map_or(statement.fields, DocBuf::as_doc), ..*statement };
        let outcome = match probes_after {
            true => self.apply_then_probe(statement, period, filter.as_doc(), id).await?,
            false => self.apply_judged(statement, period, filter.as_doc(), false).await?,
        };
        let outcome = Outcome { located: id.filter(|_| statement.is_delete()).map(ValueBuf::new), ..outcome };
        if outcome.is_final() { Ok(outcome) } else { Err(Stall::Again.into()) }
    }

    /// The period in which a document of a closed one may get a new time, or new `keys`.
    async fn make_changeable(
        &mut self,
        period: &'w Period,
        doc: Doc<'_>,
        keys: bool,
        bypass: bool,
    ) -> Attempt<&'w Period> {
        if keys && !self.has_transactions() {
            return Err(Stop::Failed(
                unsupported(
                    "a change to a unique key of a document in a closed period, on a \
                standalone server; use a replica set, or delete the document and insert it again",
                )
                .0,
            ));
        }
        let is_held_up = !self.scope.current.move_holds.is_empty() && self.work.stalled_for() > HOLD_PATIENCE;
        if keys || (self.has_transactions() && !self.in_transaction() && !is_held_up) {
            self.await_moves()?;
            if self.in_transaction() {
                self.call.exchange.abort_transaction().await?;
                return match self.move_to_open(period, doc, bypass).await {
                    Ok(()) | Err(Stop::Stall(_)) => {
                        Err(transaction::conflict("a document had to move to the open period first").into())
                    }
                    Err(stop) => Err(stop),
                };
            }
            match self.move_to_open(period, doc, bypass).await {
                // The open period refuses it as it is, or the user may not delete.
                Err(Stop::Failed(_)) if !keys => {}
                Err(Stop::Fault(Fault::Refused(refusal))) if !keys && Code::Unauthorized.is_in(refusal.0.as_doc()) => {}
                moved => return moved.map(|()| self.routing().layout.open()),
            }
        }
        self.await_loosening(period).map(|()| period)
    }

    /// Stalls until no reader relies on the times in `period`.
    pub fn await_loosening(&self, period: &Period) -> Attempt<()> {
        let layout = &self.scope.current;
        let now = layout.period(&period.name).ok_or_else(|| self.blocked(None))?;
        if layout.hides_kept_times(period, self.routing().now) {
            return Err(if now.hidden_until.is_some() {
                Stall::RemoveFloor(period.name.clone()).into()
            } else {
                self.blocked(None)
            });
        }
        let since = now.unbounded_since;
        match since.is_some_and(|since| self.call.proxy.catalog.is_settled(&layout.namespace, since, Level::Seen)) {
            true => Ok(()),
            false => Err(Stall::Loosen(period.name.clone()).into()),
        }
    }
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
