//! The roll: make the next period, fence the open one, switch, and measure the one that has closed.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bson::Uuid;
use futures_util::future::try_join;

use super::{
    BRIEF_WAIT, Io, acknowledged,
    fence::{can_fence_inserts, fence_on, raise_fence},
    replicated,
};
use crate::{
    catalog::Level,
    model::{DelayCause, Fence, Period, Retired, Slot, Template},
    sabotage,
};

/// A server that only stalled for a moment gets a second try, since a roll that is put off misplaces history.
const FENCE_TRIES: usize = 2;

/// Makes a collection under a free name that starts with `prefix`, and gives its name and UUID. The name is first listed
/// as retired, so the collection is hidden from clients, and is dropped if this proxy dies before listing it otherwise.
pub async fn create_reserved(io: &impl Io, prefix: &str, template: &Template) -> Result<(String, Uuid)> {
    reserve_and_create(io, io.free_name(prefix).await?, template).await
}

async fn reserve_and_create(io: &impl Io, name: String, template: &Template) -> Result<(String, Uuid)> {
    io.change(|layout| layout.retired.push(Retired::reserved(&name))).await?;
    io.create(&name, template).await.map(|uuid| (name, uuid))
}

/// Makes and lists the next period, unless there is one or the base has changed.
pub async fn prepare(io: &impl Io, slot: Slot) -> Result<()> {
    if io.delays_majority_reads().await {
        replicated(io).await?;
    }
    let ((), name) = try_join(io.ensure_base(), io.free_name(&io.layout()?.period_name(slot))).await?;
    if io.layout()?.next().is_some() || !io.follow_direct_changes().await? {
        return Ok(());
    }
    ensure!(io.has_room_for_period().await?, DelayCause::CollectionLimit);
    let (name, uuid) = reserve_and_create(io, name, &io.layout()?.period_template()).await?;
    let next = Period::new(name, Some(uuid), Some(slot));
    io.change(|layout| layout.list_next(next.clone())).await.map(drop)
}

pub(super) async fn switch(io: &impl Io) -> Result<()> {
    let layout = io.layout()?;
    let ready = match layout.closing() {
        Some(open) => fence_open(io, &open.name).await,
        None => acknowledged(io).await,
    };
    if let Err(error) = ready {
        // After any other failure the fence may be up, so writes must go on expecting it.
        if error.is::<DelayCause>() {
            io.change(|layout| layout.fencing = false).await?;
        }
        return Err(error);
    }
    let now = io.clock().now;
    io.change(|layout| layout.switch(now)).await?;
    if sabotage::removes("fence") {
        // What the fence guards against is a slow announcement.
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
    metrics::counter!("mongoroll_rolls_total").increment(1);
    tracing::info!(namespace = %layout.namespace, period = layout.next().map(|next| next.name.as_str()), "rolled");
    Ok(())
}

/// Raises the fence on the open period, once every reader includes the next.
async fn fence_open(io: &impl Io, open: &str) -> Result<()> {
    // While `fencing` is set, some requests wait. So the first try is brief, and later ones set it only once no dead
    // proxy or blocked write stands in the way.
    let layout = io.layout()?;
    let brief = async { Ok(layout.fencing && io.settle_within(layout.version, Level::Write, BRIEF_WAIT).await?) };
    let (found, has_settled) = try_join(fence_on(io, open), brief).await?;
    if found == Some(Fence::Full) {
        return Ok(());
    }
    ensure!(has_settled || !layout.fencing, DelayCause::SlowProxy);
    if !has_settled {
        acknowledged(io).await?;
        ensure_no_late_write(io).await?;
        io.change(|layout| layout.fencing = true).await?;
        acknowledged(io).await?;
    }
    ensure_no_late_write(io).await?;
    for _ in 0..FENCE_TRIES {
        if sabotage::removes("fence") || raise_fence(io, open).await? {
            return Ok(());
        }
    }
    bail!(DelayCause::Transactions)
}

/// A late write does no harm in a period that is still open, or that keeps a fence against inserts.
async fn ensure_no_late_write(io: &impl Io) -> Result<()> {
    ensure!(can_fence_inserts(io).await? || io.late_writes().await?.is_none(), DelayCause::LateWrites);
    Ok(())
}

pub(super) async fn measure(io: &impl Io, name: &str) -> Result<()> {
    let Some(reset) = io.layout()?.period(name).map(|period| period.zone_reset) else { return Ok(()) };
    // Its closing settled before the fence was lifted, but a new unique key may not have.
    let is_settled = reset == 0 || io.settle_within(reset, Level::Write, super::ACKNOWLEDGEMENT_WAIT).await?;
    ensure!(is_settled, DelayCause::SlowProxy);
    // The first spares a scan that would be in vain. The second covers deletes that the scan has seen.
    replicated(io).await?;
    let zone = io.measure(name).await?;
    replicated(io).await?;
    let store = |period: &mut Period| period.zone = (period.zone_reset == reset).then(|| zone.clone());
    io.change(|layout| layout.edit(name, store)).await.map(drop)
}
