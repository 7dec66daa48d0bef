//! What happens between two attempts: waiting for maintenance, or changing the catalog so that the write is allowed.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bson::oid::ObjectId;

use super::{Retry, in_doubt};
use crate::{
    catalog::{Catalog, Level},
    exec::{Call, Result, transaction, unavailable},
    model::{Layout, MoveHold, Namespace},
    plan::{Rolls, Routing},
    roller::schema::purge_hidden_times,
    wire::{Code, Refusal},
};

/// How long a statement waits for a fence or a hold: twice the server's default limit on a transaction.
const LONGEST_WAIT: Duration = Duration::from_secs(120);
/// How long a write that must change the catalog waits for the proxy to have a lease.
const LEASE_PATIENCE: Duration = Duration::from_secs(10);
/// How long a fence may stand unexplained before the roller is asked to look at it.
const FENCE_PATIENCE: Duration = Duration::from_millis(250);
/// How long an open transaction waits for an announcement. A write that holds that back may be waiting for the transaction.
const TRANSACTION_PATIENCE: Duration = Duration::from_secs(2);
/// As long as drivers wait for a primary.
const ELECTION_PATIENCE: Duration = Duration::from_secs(30);

/// What one command has waited for so far.
#[derive(Default)]
pub struct Waits {
    pub rolls: Rolls,
    /// After a write met a roll's fence: the layout that the roll is about to store, still under the old version.
    pub switched: Option<Arc<Layout>>,
    /// The present statement's hold on moves.
    pub hold: Option<Hold>,
    /// When the present statement began to wait.
    pub since: Option<Instant>,
    /// The collection to which the database has confirmed that the user may write.
    authorised: Option<Namespace>,
}

/// Keeps documents from moving until it is dropped.
pub struct Hold {
    catalog: Arc<Catalog>,
    namespace: Namespace,
    pub entry: MoveHold,
}

impl Drop for Hold {
    fn drop(&mut self) {
        let (catalog, namespace, entry) = (self.catalog.clone(), self.namespace.clone(), self.entry);
        tokio::spawn(async move {
            let release = |layout: &mut Layout| layout.move_holds.retain(|hold| *hold != entry);
            loop {
                catalog.await_lease().await;
                if catalog.change(&namespace, release).await.is_ok() {
                    break;
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            catalog.announce().await.ok();
        });
    }
}

impl Retry {
    fn changes_catalog(&self) -> bool {
        !matches!(self, Retry::Again | Retry::Backoff | Retry::Blocked { .. })
    }
}

impl Waits {
    /// Clears the way for another attempt.
    pub async fn wait_out(&mut self, call: &mut Call<'_>, cause: Retry) -> Result<()> {
        let namespace = call.namespace();
        // What fails from here on is not the write that is being retried.
        call.exchange.write_failed = false;
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        let patience = LONGEST_WAIT.saturating_sub(waited);
        call.exchange.time_left()?;
        if patience.is_zero() {
            let cause = "the write waited two minutes for maintenance of a rolling collection; see the proxies' logs";
            return Err(Code::ExceededTimeLimit.refuse(cause).into());
        }
        // A change to the catalog is work under the proxy's own rights.
        if cause.changes_catalog() && self.authorised.as_ref() != Some(&namespace) {
            call.authorise_write().await?;
            self.authorised = Some(namespace.clone());
        }
        call.in_time(self.clear(call, cause, waited, patience)).await?
    }

    /// Everything here may be given up at any point.
    async fn clear(&mut self, call: &Call<'_>, cause: Retry, waited: Duration, patience: Duration) -> Result<()> {
        let (namespace, catalog, roller) = (call.namespace(), &call.proxy.catalog, &call.proxy.roller);
        // While the catalog takes no writes, attempts would only use up the connections that reads need.
        if cause.changes_catalog() && !matches!(cause, Retry::Roll(_)) {
            let lease = tokio::time::timeout(patience.min(LEASE_PATIENCE), catalog.await_lease());
            lease.await.map_err(|elapsed| unavailable(elapsed.into()))?;
        }
        let has_transaction_begun = call.request().in_transaction() && !call.exchange.is_before_transaction();
        let mut to_settle = None;
        match cause {
            Retry::Again => {}
            Retry::Backoff | Retry::Blocked { .. } if has_transaction_begun => {
                return Err(transaction::conflict("a period that it writes to is closing").into());
            }
            Retry::Backoff => tokio::time::sleep((waited / 4).min(Duration::from_millis(50))).await,
            Retry::Blocked { version, fenced } => {
                if self.switched.is_none() && !call.request().in_transaction() {
                    let layout = catalog.layout(&namespace).filter(|layout| layout.version == version);
                    self.switched =
                        layout.zip(fenced.as_ref()).and_then(|(layout, period)| switched(&layout, period, catalog));
                    if self.switched.is_some() {
                        return Ok(());
                    }
                }
                if let Some(period) = fenced.filter(|_| waited > FENCE_PATIENCE) {
                    roller.report_fence(&namespace, &period);
                }
                catalog.changed(&namespace, version, (waited + Duration::from_millis(5)).min(FENCE_PATIENCE)).await;
            }
            Retry::Roll(slot) => {
                let now = catalog.upstream.now();
                let has_just_begun =
                    catalog.layout(&namespace).is_some_and(|layout| Routing::new(layout, now).has_just_begun(slot));
                self.rolls.first_wait.get_or_insert(now);
                self.rolls.timed_out = !roller.request_roll(&namespace, slot, !has_just_begun).await;
                self.since = None;
            }
            Retry::UnhideTimes(name) => purge_hidden_times(roller, &namespace, &name).await.map_err(unavailable)?,
            Retry::OpenAside => {
                roller.open_aside(&namespace).await.map_err(unavailable)?;
                // Its snapshot lacks the new collection, so the server would fail it at the commit.
                if has_transaction_begun {
                    return Err(transaction::conflict("an expired document had to be set aside first").into());
                }
            }
            Retry::Announce(announcement) => {
                let limit = if has_transaction_begun { patience.min(TRANSACTION_PATIENCE) } else { patience };
                let is_known = catalog.make_known(&namespace, &announcement, limit).await.map_err(unavailable)?;
                if has_transaction_begun && !is_known {
                    return Err(transaction::conflict("earlier writes must end before this one").into());
                }
            }
            Retry::HoldMoves => {
                let entry = MoveHold { id: ObjectId::new(), proxy: catalog.id };
                self.hold = Some(Hold { catalog: catalog.clone(), namespace: namespace.clone(), entry });
                let held = catalog.change(&namespace, |layout| layout.move_holds.push(entry));
                to_settle = Some((held.await.map_err(unavailable)?.version, Level::Write));
            }
        }
        if let Some((version, level)) = to_settle
            && !catalog.settle(&namespace, version, level, patience).await.map_err(unavailable)?
        {
            self.hold = None;
        }
        Ok(())
    }
}

/// `layout` after its roll, if the fence on `period` is that roll's. Nothing can undo the roll then, and every reader
/// includes the next period, so a write need not wait for the catalog.
fn switched(layout: &Layout, period: &str, catalog: &Catalog) -> Option<Arc<Layout>> {
    let is_rolling = layout.is_fencing() && layout.next_rule.is_none() && layout.open().name == period;
    // An error that does not name the fence may be the validator's, and a dump can have left a fence too.
    let is_settled = || catalog.is_settled(&layout.namespace, layout.version, Level::Write);
    (is_rolling && layout.template.strict_validator().is_none() && is_settled()).then(|| {
        let mut switched = layout.clone();
        switched.switch(catalog.upstream.now());
        switched.into()
    })
}

/// Uses the catalog on behalf of a write that has been made already, and so waits through an election if it must.
pub async fn through_election<T, E, F: Future<Output = Result<T, E>>>(ask: impl Fn() -> F) -> Result<T, Refusal> {
    let started = Instant::now();
    loop {
        match ask().await.ok() {
            None if started.elapsed() < ELECTION_PATIENCE => tokio::time::sleep(Duration::from_millis(100)).await,
            outcome => return outcome.ok_or_else(in_doubt),
        }
    }
}
