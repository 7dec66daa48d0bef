//! The one loop that retries writes.

use std::collections::BTreeMap;

use futures_util::future::BoxFuture;

use super::{
    Attempt, Failure, Stop, WriteStep, attempt::Progress, filters::FilterGuard, in_doubt, receipts::RemovalGuard,
    wait::through_election,
};
use crate::{
    catalog::Level,
    exec::{Call, Result, Scope, transaction},
    plan::{Rolls, Routing, Statement, TargetPeriod, WriteContext},
    sabotage,
    upstream::{Capabilities, Fault},
    value::DocBuf,
};

/// Runs the steps of one command.
pub struct Executor<'e, 'a> {
    pub(super) call: &'e mut Call<'a>,
    pub(super) progress: Progress,
    filters: FilterGuard<'e>,
    removals: RemovalGuard<'e>,
}

impl<'e, 'a> Executor<'e, 'a> {
    /// `statements` must include every update and delete that its steps will make, whole or in parts.
    pub fn new(call: &'e mut Call<'a>, statements: &'e [Statement<'e>]) -> Self {
        Executor {
            call,
            progress: Progress::default(),
            filters: FilterGuard::new(statements),
            removals: RemovalGuard::new(statements),
        }
    }

    /// Attempts `step` until it has a result.
    pub(super) async fn run<S: WriteStep>(&mut self, step: &mut S) -> Result<S::Output, Failure> {
        let ended = loop {
            let (scope, can) = (self.scope().await?, self.call.exchange.can().clone());
            let (cx, call, progress) = (self.context(&scope, &can), &mut *self.call, &mut self.progress);
            let mut attempt = Attempt { call, progress, scope: &scope, cx };
            let (mut result, was_attempted) =
                match self.filters.before(&attempt).and_then(|()| self.removals.before(&attempt)) {
                    Ok(()) => (step.attempt(&mut attempt).await, true),
                    Err(stop) => (Err(stop), false),
                };
            if matches!(result, Err(Stop::Fault(Fault::Io(_)))) {
                // The write may yet reach the server. Its marks stay, and the pin holds rolls back until the catalog
                // says so.
                self.progress.marks = Default::default();
                let catalog = self.call.proxy.catalog.clone();
                tokio::spawn(async move { (through_election(|| catalog.record_late_writes()).await, scope) });
            } else {
                if self.progress.marks.need_ending(self.call, &scope) {
                    Box::pin(self.progress.marks.end(self.call, &scope)).await?;
                }
                if was_attempted && self.filters.may_be_overtaken(self.call, &scope) {
                    Box::pin(self.filters.repair(self.call, &scope)).await?;
                }
                // What is waited for may itself wait for this pin.
                drop(scope);
            }
            if !self.progress.late.is_empty()
                && let Some(error) = step.take_back(self.repair().await?)
                && result.is_ok()
            {
                // Another attempt finds the holder of the key, unless the server answers it from its record.
                result = Err(if self.call.request().is_retryable_write() { Stop::Failed(error) } else { Stop::AGAIN });
            }
            match result {
                Ok(output) => break Ok(output),
                Err(Stop::Failed(error)) => break Err(Stop::Failed(error)),
                Err(Stop::Fault(fault)) => break Err(Stop::Fault(fault)),
                Err(Stop::Retry(cause)) => Box::pin(self.progress.waits.wait_out(self.call, cause)).await?,
            }
        };
        (self.progress.duplicates, self.progress.waits.since, self.progress.waits.hold) = (0, None, None);
        ended
    }

    /// Pins the layout for one attempt.
    async fn scope(&mut self) -> Result<Scope> {
        let mut scope = self.call.scope(Level::Write).await?;
        scope.routing.prepare_for_writing();
        if let Some(switched) = &self.progress.waits.switched
            && (switched.version, &switched.namespace) == (scope.current.version, &scope.current.namespace)
        {
            (scope.routing, scope.current) = (Routing::at(switched.clone(), scope.routing.moment()), switched.clone());
        }
        let (pinned, current) = (&scope.routing.layout, &scope.current);
        let has_rolled = || pinned.open().name != current.open().name || pinned.template != current.template;
        if pinned.version != current.version && has_rolled() {
            return Err(transaction::conflict("it rolled since the transaction began").into());
        }
        Ok(scope)
    }

    fn context<'c>(&self, Scope { routing, current, .. }: &'c Scope, can: &'c Capabilities) -> WriteContext<'c> {
        let is_under_way = matches!(routing.target_at(Some(routing.now)), TargetPeriod::New(slot)
            if routing.has_just_begun(slot) && self.call.proxy.roller.is_roll_requested(current, slot));
        let (request, rolls) = (self.call.request(), Rolls { is_under_way, ..self.progress.waits.rolls });
        let (in_transaction, is_retryable) = (request.in_transaction(), request.is_retryable_write());
        let (probes_keys, has_time_limit) = (!sabotage::removes("probe"), self.call.exchange.deadline.is_some());
        WriteContext { routing, current, can, in_transaction, is_retryable, has_time_limit, probes_keys, rolls }
    }

    /// Repairs after late writes, and gives the errors of the documents that it has taken back.
    fn repair(&mut self) -> BoxFuture<'_, Result<BTreeMap<usize, DocBuf>>> {
        Box::pin(async {
            let mut taken_back = BTreeMap::new();
            for mut late in std::mem::take(&mut self.progress.late) {
                late.distrust_zone(self.call).await?;
                Executor::new(self.call, &[]).run(&mut late).await.map_err(|_| in_doubt())?;
                taken_back.append(&mut late.taken_back);
            }
            Ok(taken_back)
        })
    }
}
