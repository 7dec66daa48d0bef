//! Keeping automatic key filters right: a command withdraws those that its statements could make wrong.

use std::{sync::Arc, time::Duration};

use super::{Attempt, Attempted, wait::through_election};
use crate::{
    exec::{Call, Result, Scope},
    model::{Announcement, Layout},
    plan::{Statement, automatic_filters::withdrawal_for},
};

/// All statements of one command, checked once against each version of the layout.
pub struct FilterGuard<'s> {
    statements: &'s [Statement<'s>],
    checked: Option<Arc<Layout>>,
}

impl<'s> FilterGuard<'s> {
    pub fn new(statements: &'s [Statement<'s>]) -> Self {
        FilterGuard { statements, checked: None }
    }

    fn has_checked(&self, layout: &Arc<Layout>) -> bool {
        self.checked.as_ref().is_some_and(|checked| Arc::ptr_eq(checked, layout))
    }

    /// Ends the attempt unless no proxy uses or builds a filter that the statements could make wrong.
    pub fn before(&mut self, attempt: &Attempt) -> Attempted<()> {
        let (cx, layout) = (attempt.cx, &attempt.scope.current);
        if !self.statements.is_empty() && !self.has_checked(layout) {
            if let Some(withdrawal) = withdrawal_for(cx.routing, cx.current, self.statements, cx.in_transaction) {
                attempt.require(Announcement::WithdrawFilters(withdrawal))?;
            }
            self.checked = Some(layout.clone());
        }
        Ok(())
    }

    /// Whether a build may have gone ahead without waiting for the attempt under `scope`, which had no lease.
    pub fn may_be_overtaken(&self, call: &Call, scope: &Scope) -> bool {
        !call.proxy.catalog.covers(&scope.pin)
            && !call.request().in_transaction()
            && self.statements.iter().any(|statement| !statement.is_delete())
    }

    /// Withdraws the filters that such a build has made, before the client hears of its write.
    pub async fn repair(&self, call: &Call<'_>, scope: &Scope) -> Result<()> {
        let latest = through_election(|| call.latest(scope)).await?;
        if !self.has_checked(&latest)
            && let Some(withdrawal) = withdrawal_for(&scope.routing, &latest, self.statements, false)
        {
            let announcement = Announcement::WithdrawFilters(withdrawal);
            through_election(|| call.proxy.catalog.make_known(&latest.namespace, &announcement, Duration::MAX)).await?;
        }
        Ok(())
    }
}
