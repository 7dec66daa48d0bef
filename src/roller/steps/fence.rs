//! Raising and lifting fences.

use anyhow::{Result, ensure};

use super::{ACKNOWLEDGEMENT_WAIT, Io};
use crate::{
    catalog::Level,
    model::{Delay, DelayCause, Fence},
    value::Millis,
};

pub async fn fence_on(io: &impl Io, name: &str) -> Result<Option<Fence>> {
    Ok(io.describe(name).await?.and_then(|found| Fence::of(found.options.as_doc())))
}

/// Says whether the full fence is up. An open transaction on the collection keeps it down.
pub async fn raise_fence(io: &impl Io, name: &str) -> Result<bool> {
    // The time limit can strike just after the command has taken effect.
    Ok(io.set_validation(name, Fence::Full.options()).await? || fence_on(io, name).await? == Some(Fence::Full))
}

/// Says whether the collection has no fence now.
pub async fn lower_fence(io: &impl Io, name: &str) -> Result<bool> {
    Ok(fence_on(io, name).await?.is_none() || io.set_validation(name, io.layout()?.template.validation()).await?)
}

/// Whether a period can keep a fence against inserts alone. Under that fence the server validates no update.
pub(super) async fn can_fence_inserts(io: &impl Io) -> Result<bool> {
    Ok(io.layout()?.template.strict_validator().is_none() && io.has_insert_fences().await?)
}

/// Lets writes reach a period again, once no live proxy can take it for open.
///
/// A dead proxy acknowledges nothing, and an insert that it sent may still be on its way. That must not land after
/// another proxy has found its key free, so a period that has just closed then keeps a fence against inserts.
pub(super) async fn lift(io: &impl Io, name: &str) -> Result<()> {
    // Writes to the period wait until this is done, so there is nothing to gain by giving up.
    let version = io.layout()?.version;
    while !io.settle_within(version, Level::Write, 5 * ACKNOWLEDGEMENT_WAIT).await? {
        let now = io.clock().now;
        io.change(|layout| layout.delay = Some(Delay::after(layout.delay, DelayCause::SlowProxy, now))).await?;
    }
    let (layout, found) = (io.layout()?, fence_on(io, name).await?);
    let Some(period) = layout.period(name) else { return Ok(()) };
    let longest = if found.is_some() && !layout.is_unrolling() { io.late_writes().await? } else { None };
    let closed_within = |length: Millis| period.closed_at.is_some_and(|closed| io.clock().now < closed + length);
    let keeps_fence = longest.is_some_and(closed_within) && can_fence_inserts(io).await?;
    // Where no fence against inserts alone is possible, a roll does not begin while late writes are expected. If some are
    // expected now, a proxy died during the roll, and only the full fence can stop them. That fence also holds up updates
    // and all other maintenance, so it stays for only a tenth of the time that a late write can take.
    let is_exposed = period.fenced && longest.is_some_and(|longest| closed_within(longest / 10));
    ensure!(keeps_fence || !is_exposed, DelayCause::LateWrites);
    let wanted = keeps_fence.then_some(Fence::Inserts);
    let options = wanted.map_or_else(|| layout.template.validation(), Fence::options);
    ensure!(found == wanted || io.set_validation(name, options).await?, DelayCause::Transactions);
    let now = io.clock().now;
    io.change(|layout| {
        layout.edit(name, |period| (period.fenced, period.retiring) = (false, false));
        // A late update or delete has no mark, so the period must not be cached while one may come.
        let until = longest.zip(period.closed_at).map(|(longest, closed)| closed + longest);
        let until = until.filter(|until| layout.may_be_cached() && *until > now);
        layout.edit(name, |period| period.late_writes_until = until.or(period.late_writes_until));
        // A late update passed that fence, and may have changed a time.
        if found == Some(Fence::Inserts) && !keeps_fence {
            layout.forget_zones(|period| period.name == name);
        }
    })
    .await?;
    io.announce().await
}
