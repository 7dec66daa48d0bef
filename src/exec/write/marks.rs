//! The marks under which one command writes to closed periods, so that no reader uses what it has cached of them.

use super::wait::through_election;
use crate::{
    catalog::{Marked, PeriodId},
    exec::{Call, Result, Scope, transaction, unavailable},
    model::{Layout, Namespace, Period},
};

#[derive(Default)]
pub struct Marks {
    /// Those of the present attempt.
    held: Vec<Marked>,
    /// Whether the present attempt may have written to any period, marked or not.
    pub has_written: bool,
    /// The collection to which the database has confirmed that the user may write.
    authorised: Option<Namespace>,
}

impl Marks {
    /// Marks those of `periods` that need it under `layout`.
    pub async fn set(&mut self, call: &mut Call<'_>, layout: &Layout, periods: &[&Period]) -> Result<()> {
        let (catalog, mut missing) = (&call.proxy.catalog, Vec::new());
        let listed = periods.iter().filter_map(|period| layout.period(&period.name));
        for period in listed.filter(|period| layout.needs_mark(period)).map(|period| PeriodId::of(layout, period)) {
            if !self.held.iter().any(|marked| marked.is_on(&period)) && !missing.contains(&period) {
                match catalog.held_mark(&period, call.exchange.link) {
                    Some(marked) => self.held.push(marked),
                    None => missing.push(period),
                }
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        // A mark is work under the proxy's own rights.
        if self.authorised.as_ref() != Some(&layout.namespace) {
            call.authorise_write_without_locks().await?;
            self.authorised = Some(layout.namespace.clone());
        }
        self.held.extend(call.in_time(catalog.mark(missing, &call.exchange.link.member)).await?.map_err(unavailable)?);
        Ok(())
    }

    /// Whether [`Marks::end`] has anything to do for an attempt under `scope`.
    pub fn need_ending(&mut self, call: &Call, scope: &Scope) -> bool {
        std::mem::take(&mut self.has_written)
            && (!self.held.is_empty() || call.request().in_transaction() || !call.proxy.catalog.covers(&scope.pin))
    }

    /// To be called once the database has answered all writes of the attempt, and before the client hears of them.
    pub async fn end(&mut self, call: &Call<'_>, scope: &Scope) -> Result<()> {
        let (catalog, held) = (&call.proxy.catalog, std::mem::take(&mut self.held));
        if call.request().in_transaction() {
            transaction::note_write(call, held);
            return Ok(());
        }
        let mut outcome = Ok(());
        if !catalog.covers(&scope.pin) && scope.current.may_be_cached() {
            outcome = through_election(|| catalog.mark_afterwards(&scope.current, &scope.pin, &held)).await;
        }
        held.into_iter().for_each(Marked::end);
        Ok(outcome?)
    }
}
