//! Expiry: retire a period whose documents have expired, and copy its survivors to a period of their own.

use anyhow::{Result, ensure};

use super::{Io, acknowledged, fence::raise_fence, replicated, roll};
use crate::{
    doc,
    model::{CLOCK_MARGIN, Contents, DelayCause, Layout, Period, READER_GRACE},
    plan::{maintenance::Review, moves::outlasts_survivors},
    value::Millis,
    wire::Refusal,
};

/// More survivors than this are not worth holding writes back for.
const FEW: usize = 10_000;
/// The pause between two batches of a sweep.
const SWEEP_PAUSE: Millis = 1000;
/// The longest pause after a review that failed, short enough to keep the alert on failures firing.
const FAILURE_PAUSE: Millis = 60_000;

/// What becomes of the live documents of a period that is retired.
#[derive(Clone, Copy, PartialEq)]
pub enum Survivors {
    /// There must be none.
    None,
    Copied,
    /// An operator has asked for it.
    Dropped,
}

pub(super) async fn review(io: &impl Io, name: &str) -> Result<()> {
    let outcome = retire_or_sweep(io, name).await;
    let pause = match &outcome {
        Ok(pause) => *pause,
        // A period on which the server refuses a review must not keep the later ones from theirs.
        Err(error) if error.downcast_ref::<Refusal>().is_some_and(|refusal| !refusal.is_retryable()) => {
            Some(io.layout()?.rule.period.longest().min(FAILURE_PAUSE))
        }
        Err(_) => None,
    };
    if let Some(later) = pause.map(|pause| io.clock().now + pause) {
        io.change(|layout| layout.edit(name, |period| period.review_at = Some(later))).await?;
    }
    outcome.map(drop)
}

/// Gives the pause before the next review, if the period stays. Only the period itself is asked what it holds: a zone
/// is never trusted for destruction.
async fn retire_or_sweep(io: &impl Io, name: &str) -> Result<Option<Millis>> {
    replicated(io).await?;
    if !io.follow_direct_changes().await? {
        return Ok(None);
    }
    let (layout, now) = (io.layout()?, io.clock().now);
    let Some(period) = layout.period(name) else { return Ok(None) };
    if !layout.is_base(period) && io.describe(name).await?.and_then(|found| found.uuid) != period.uuid {
        return io.audit().await.map(|()| None);
    }
    let (review, cutoff) = (Review::of(&layout, period, now), Review::cutoff(&layout, period, now));
    let pause = review.pause(&layout);
    let (most, worth_waiting_for) = match review {
        Review::Close(_) if io.is_empty(name).await? => return Ok(Some(pause)),
        Review::Close(slot) => return roll::prepare(io, slot).await.map(|()| None),
        Review::Sweep => (None, None),
        _ if layout.is_base(period) && !io.may_replace_base().await? => (None, None),
        Review::RetireIfExpired => (Some(0), None),
        Review::Retire { worth_waiting_for } => (Some(FEW), worth_waiting_for),
    };
    if let Some(most) = most
        && let Some(survivors) = io.survivors(name, cutoff, most).await?
    {
        if outlasts_survivors(&layout, period, cutoff.edge, &survivors) {
            return Ok(Some(pause));
        }
        let fate = if survivors.is_empty() { Survivors::None } else { Survivors::Copied };
        return retire(io, period, fate).await.map(|()| None);
    }
    if let Some(later) = worth_waiting_for
        && io.survivors(name, layout.cutoff(period, later), FEW).await?.is_some()
    {
        return Ok(Some(pause));
    }
    let (swept, has_more) = io.sweep(name, cutoff).await?;
    if swept > 0 && most == Some(FEW) && period.review_at.is_none() {
        let namespace = &layout.namespace;
        tracing::warn!(%namespace, period = name, "too many documents outlive this period, so it is swept and not dropped");
    }
    Ok(Some(if has_more { SWEEP_PAUSE } else { pause }))
}

/// Takes `period` out of the layout. If that is given up half way, [`super::Step::Lift`] undoes the rest.
pub async fn retire(io: &impl Io, period: &Period, fate: Survivors) -> Result<()> {
    let (layout, copies_survivors) = (io.layout()?, fate == Survivors::Copied);
    // What an unroll has left behind has expired by its own clock, and nobody can see it again.
    let now = io.clock().now - if layout.is_unrolling() { 0 } else { CLOCK_MARGIN };
    let cutoff = layout.cutoff(period, now);
    // The search for survivors took time, in which a longer TTL may have saved what has expired since.
    if copies_survivors && !io.follow_direct_changes().await? {
        return Ok(());
    }
    let mut leaving = vec![(period, cutoff)];
    // The survivors of earlier periods come along, so that there is one small period and not many.
    let earlier = layout.periods.iter().take_while(|other| other.name != period.name).last();
    if let Some(earlier) =
        earlier.filter(|earlier| copies_survivors && earlier.slot.is_none() && !layout.is_base(earlier))
    {
        let cutoff = layout.cutoff(earlier, now);
        if io.survivors(&earlier.name, cutoff, FEW / 2).await?.is_some() {
            leaving.insert(0, (earlier, cutoff));
        }
    }
    let is_leaving = |period: &Period| leaving.iter().any(|(other, _)| other.name == period.name);
    let hold_writes = |hold: bool| {
        io.change(move |layout| {
            layout.periods.iter_mut().filter(|period| is_leaving(period)).for_each(|period| period.retiring = hold)
        })
    };

    // Writes must not be held back while a dead proxy's lease runs out.
    acknowledged(io).await?;
    let mut kept = if copies_survivors { Some(create_for_survivors(io).await?) } else { None };
    hold_writes(true).await?;
    if let Err(error) = acknowledged(io).await {
        // No fence is up yet, so the writes that wait need not also wait for the slow one.
        hold_writes(false).await?;
        return io.announce().await.and(Err(error));
    }

    let mut copied_at = None;
    for (period, cutoff) in &leaving {
        ensure!(raise_fence(io, &period.name).await?, DelayCause::Transactions);
        if fate == Survivors::Dropped {
            continue;
        }
        // More than before: a write that was still in flight has given documents a later time.
        let survivors = io.survivors(&period.name, *cutoff, if copies_survivors { FEW } else { 0 }).await?;
        let survivors = survivors.ok_or(DelayCause::SlowProxy)?;
        if let Some(kept) = kept.as_ref().filter(|_| !survivors.is_empty()) {
            metrics::counter!("mongoroll_carried_documents_total").increment(survivors.len() as u64);
            copied_at = io.insert(&kept.name, survivors).await?;
        }
    }
    if let Some(kept) = &mut kept {
        ensure!(io.set_validation(&kept.name, layout.template.validation()).await?, DelayCause::Transactions);
        // Nobody may write to the copies while others still read the originals.
        (kept.zone, kept.retiring) = (Some(io.measure(&kept.name).await?), true);
    }

    replicated(io).await?;
    let grace_until = (!layout.is_unrolling()).then_some(now + READER_GRACE);
    let replace = |layout: &mut Layout| {
        if let Some(kept) = &kept {
            layout.retired.retain(|reserved| reserved.name != kept.name);
            let at = layout.periods.iter().position(is_leaving).unwrap_or(0);
            layout.edit_periods(|periods| periods.insert(at, kept.clone()));
            layout.carried_at = copied_at.clone().or(layout.carried_at.take());
            layout.invalidate_reads();
        }
        layout.edit_periods(|periods| periods.retain(|period| !is_leaving(period)));
        for (period, cutoff) in &leaving {
            let expired = layout.rule.expired(*cutoff).filter(|_| copies_survivors);
            layout.retire(&period.name, period.uuid, expired.map_or(Contents::All, Contents::Matching), grace_until);
        }
    };
    io.change(replace).await.map(drop)
}

/// Retires the collection in which documents have been set aside. Says whether it could, as [`raise_fence`] does.
pub async fn close_aside(io: &impl Io) -> Result<bool> {
    let Some(aside) = io.layout()?.aside.clone() else { return Ok(true) };
    if !raise_fence(io, &aside.name).await? {
        return Ok(false);
    }
    let now = io.clock().now;
    io.change(|layout| {
        layout.aside = None;
        layout.retire(&aside.name, Some(aside.uuid), Contents::SetAside, Some(now));
    })
    .await?;
    io.announce().await.map(|()| true)
}

/// A period for survivors, not yet listed. It validates nothing for now, since they may be older than the validator.
async fn create_for_survivors(io: &impl Io) -> Result<Period> {
    let layout = io.layout()?;
    let (name, uuid) = roll::create_reserved(io, &layout.helper_name("kept"), &layout.period_template()).await?;
    ensure!(io.set_validation(&name, doc! { "validationLevel": "off" }).await?, DelayCause::Transactions);
    Ok(Period::new(name, Some(uuid), None).closed(io.clock().now))
}
