//! What outlasts the attempts of one command, and the clearing of stalls between them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bson::oid::ObjectId;

use super::{Stall, Stop};
use crate::{
    catalog::{Catalog, Level},
    exec::{Call, Result, transaction, unavailable},
    model::{Layout, MoveHold, Namespace, Period, Placement, Slot},
    plan::Routing,
    value::{DocBuf, Millis},
    wire::Code,
};

/// How long a write waits for a fence or a hold: twice the server's default limit on a transaction.
const STALL_LIMIT: Duration = Duration::from_secs(120);
/// How long a write that must change the catalog waits for the proxy to have a lease.
const LEASE_PATIENCE: Duration = Duration::from_secs(10);
/// How long a fence may stand unexplained before the roller is asked to look at it.
const FENCE_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Work {
    /// What every backend write gets: `let`, `bypassDocumentValidation` and the like.
    pub options: DocBuf,
    /// Only the first write and a last one wait for the write concern, and not each in between.
    pub defers_concern: bool,
    pub writes: usize,
    /// A roll did not come in time, so the rest of the command goes to the open period.
    roll_is_blocked: bool,
    /// When the command first waited for a roll.
    first_roll: Option<Millis>,
    /// How often the statement has been run again after a duplicate key.
    pub duplicates: usize,
    /// Periods that were written to while the lease did not vouch that they were open.
    pub doubts: Vec<Period>,
    pub hold: Option<Hold>,
    /// The layout as the roll whose fence was met will leave it, under the version that it has now.
    pub switched: Option<Arc<Layout>>,
    stalled_since: Option<Instant>,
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
            let release = |layout: &mut Layout| {
                layout.move_holds.retain(|hold| *hold != entry);
                Ok(())
            };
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

impl Work {
    pub fn new(options: DocBuf) -> Self {
        Work { options, ..Work::default() }
    }

    /// Forgets the last statement.
    pub fn next_statement(&mut self) {
        (self.duplicates, self.stalled_since, self.hold) = (0, None, None);
    }

    /// Whether to wait for the period of `slot`. The present and the retention edge move on during a wait. A write
    /// that followed them would never end where rolls outlast their periods.
    pub fn awaits_roll(&self, slot: Slot, routing: &Routing) -> bool {
        let rule = &routing.layout.rule;
        let was_outrun = |first: Millis| {
            let is_at_edge = rule.retention.edge(routing.now).is_some_and(|edge| slot.holds(edge));
            slot.start > first || (is_at_edge && Some(slot.start) > rule.retention.edge(first))
        };
        !(self.roll_is_blocked || (rule.placement == Placement::Current && self.first_roll.is_some_and(was_outrun)))
    }

    /// How long the statement has been stalled.
    pub fn stalled_for(&self) -> Duration {
        self.stalled_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// Clears the way for another attempt, or gives the write error that ends the statement.
    pub async fn recover(&mut self, call: &mut Call<'_>, stop: Stop) -> Result<Option<DocBuf>> {
        match stop {
            Stop::Fault(fault) => Err(fault),
            Stop::Failed(error) => Ok(Some(error)),
            Stop::Stall(stall) => Box::pin(self.clear(call, stall)).await.map(|()| None),
        }
    }

    async fn clear(&mut self, call: &mut Call<'_>, stall: Stall) -> Result<()> {
        let (namespace, proxy) = (call.namespace(), call.proxy);
        // What fails from here on is not the write that stalled.
        call.exchange.write_failed = false;
        let waited = self.stalled_since.get_or_insert_with(Instant::now).elapsed();
        let patience = call.exchange.time_left()?.unwrap_or(STALL_LIMIT).min(STALL_LIMIT.saturating_sub(waited));
        if patience.is_zero() {
            let cause = "the write waited two minutes for maintenance of a rolling collection; see the proxies' logs";
            return Err(Code::ExceededTimeLimit.refuse(cause).into());
        }
        let changes_catalog = !matches!(stall, Stall::Again | Stall::Contended | Stall::Blocked { .. });
        // That is work under the proxy's own rights.
        if changes_catalog && self.authorised.as_ref() != Some(&namespace) {
            call.authorise_write().await?;
            self.authorised = Some(namespace.clone());
        }
        // While the catalog takes no writes, attempts would only use up the connections that reads need.
        if changes_catalog && !matches!(stall, Stall::Roll(_)) {
            let lease = tokio::time::timeout(patience.min(LEASE_PATIENCE), proxy.catalog.await_lease());
            lease.await.map_err(|elapsed| unavailable(elapsed.into()))?;
        }
        let catalog = &proxy.catalog;
        let (version, level) = match stall {
            Stall::Again => return Ok(()),
            Stall::Contended | Stall::Blocked { .. }
                if call.request().in_transaction() && !call.exchange.is_before_transaction() =>
            {
                return Err(transaction::conflict("a period that it writes to is closing").into());
            }
            Stall::Contended => {
                tokio::time::sleep((waited / 4).min(Duration::from_millis(50))).await;
                return Ok(());
            }
            Stall::Blocked { version, fenced } => {
                if self.switched.is_none()
                    && let Some(layout) = catalog.layout(&namespace).filter(|layout| layout.version == version)
                {
                    self.switched = fenced
                        .as_ref()
                        .and_then(|period| switched(&layout, period, catalog))
                        .filter(|_| !call.request().in_transaction());
                    if self.switched.is_some() {
                        return Ok(());
                    }
                }
                if let Some(period) = fenced.filter(|_| waited > FENCE_PATIENCE) {
                    proxy.roller.report_fence(&namespace, &period);
                }
                catalog.changed(&namespace, version, (waited + Duration::from_millis(5)).min(FENCE_PATIENCE)).await;
                return Ok(());
            }
            Stall::Roll(slot) => {
                let now = catalog.upstream.now();
                let is_live =
                    catalog.layout(&namespace).is_some_and(|layout| Routing::new(layout, now).has_just_begun(slot));
                self.first_roll.get_or_insert(now);
                self.roll_is_blocked = !proxy.roller.reach(&namespace, slot, !is_live).await;
                self.stalled_since = None;
                return Ok(());
            }
            Stall::Loosen(name) => {
                let since = |layout: &Layout| layout.period(&name).map_or(Some(0), |period| period.unbounded_since);
                let loosen =
                    |layout: &mut Layout, version| layout.edit(&name, |period| period.unbounded_since = Some(version));
                (switch_on(catalog, &namespace, since, loosen).await?, Level::Seen)
            }
            Stall::RemoveFloor(name) => {
                return Ok(proxy.roller.remove_floor(&namespace, &name).await.map_err(unavailable)?);
            }
            Stall::OpenAside => return Ok(proxy.roller.open_aside(&namespace).await.map_err(unavailable)?),
            Stall::AllowMoves => {
                let allow = |layout: &mut Layout, version| layout.moves_since = Some(version);
                (switch_on(catalog, &namespace, |layout| layout.moves_since, allow).await?, Level::Write)
            }
            Stall::HoldMoves => {
                let entry = MoveHold { id: ObjectId::new(), proxy: catalog.id };
                self.hold = Some(Hold { catalog: catalog.clone(), namespace: namespace.clone(), entry });
                let held = catalog.change(&namespace, |layout| {
                    layout.move_holds.push(entry);
                    Ok(())
                });
                (held.await.map_err(unavailable)?.version, Level::Write)
            }
        };
        if !catalog.settle(&namespace, version, level, patience).await.map_err(unavailable)? {
            self.hold = None;
        }
        Ok(())
    }
}

/// `layout` after its roll, if the fence on `period` is that roll's. Nothing can undo it then, and every reader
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

/// The version since which a switch that readers must know of is on. Turns it on if it is not.
async fn switch_on(
    catalog: &Catalog,
    namespace: &Namespace,
    since: impl Fn(&Layout) -> Option<i64>,
    set: impl Fn(&mut Layout, i64),
) -> Result<i64> {
    if let Some(version) = catalog.layout(namespace).and_then(|layout| since(&layout)) {
        return Ok(version);
    }
    let changed = catalog.change(namespace, |layout| {
        if since(layout).is_none() {
            set(layout, layout.version);
            layout.invalidate_reads();
        }
        Ok(())
    });
    Ok(since(&*changed.await.map_err(unavailable)?).unwrap_or(0))
}
