//! Expiry: retire a period whose documents have expired, and copy its survivors to a period of their own.

use anyhow::{Result, ensure};

use super::{BRIEF_WAIT, Io, acknowledged, fence::raise_fence, replicated, roll};
use crate::{
    doc,
    model::{CLOCK_MARGIN, Contents, DelayCause, Layout, Level, Period, READER_GRACE},
    plan::maintenance::Backlog,
    value::{Doc, DocBuf, Millis, ValueBuf, filter::no_match},
};

/// More survivors than this are not worth holding writes back for.
pub(super) const FEW: usize = 10_000;

/// How long ahead an early expiry is announced.
const NOTICE: Millis = 500;

/// What becomes of the live documents of a period that is retired.
#[derive(Clone, Copy, PartialEq)]
pub enum Survivors {
    /// There must be none.
    None,
    Copied,
    /// An operator has asked for it.
    Dropped,
}

/// Takes the `leaving` periods, which follow each other, out of the layout. If that is given up half way,
/// [`super::Step::Lift`] undoes the rest.
pub async fn retire(io: &impl Io, leaving: &[&Period], fate: Survivors) -> Result<()> {
    for period in leaving {
        if fate == Survivors::Dropped {
            hide_for_events(io, period).await?;
        }
        io.catch_up_events(&period.name).await?;
    }
    let (layout, copies_survivors) = (io.layout()?, fate == Survivors::Copied);
    // What an unroll has left behind has expired by its own clock, and nobody can see it again.
    let now = io.clock().now - if layout.is_unrolling() { 0 } else { CLOCK_MARGIN };
    // The search for survivors took time, in which a longer TTL may have saved what has expired since.
    if copies_survivors && !io.follow_direct_changes().await? {
        return Ok(());
    }
    let mut kept = match copies_survivors {
        true => Some(create_for_survivors(io, leaving, &layout.helper_name("kept")).await?),
        false => None,
    };
    let mut copied_at = None;
    hold(io, leaving).await?;
    for period in leaving {
        if fate == Survivors::Dropped {
            io.finish_events(&period.name, DocBuf::new()).await?;
            continue;
        }
        // More than before: a write that was still in flight has given documents a later time.
        let survivors = io.survivors(&period.name, layout.cutoff(period, now), if copies_survivors { FEW } else { 0 });
        let survivors = survivors.await?.ok_or(DelayCause::SlowProxy)?;
        finish_events(io, period, now).await?;
        if let Some(kept) = kept.as_ref().filter(|_| !survivors.is_empty()) {
            metrics::counter!("mongoroll_carried_documents_total").increment(survivors.len() as u64);
            copied_at = io.insert(&kept.name, survivors).await?;
        }
    }
    if let Some(kept) = &mut kept {
        kept.zone = Some(io.measure(&kept.name).await?);
    }
    replace(io, leaving, now, kept.map(|kept| (kept, copied_at))).await
}

/// Hides the documents of a period that an operator drops, since only those that are hidden for good can be reported in
/// batches.
async fn hide_for_events(io: &impl Io, period: &Period) -> Result<()> {
    if !io.layout()?.has_delete_events() {
        return Ok(());
    }
    let latest = period.zone.as_ref().and_then(|zone| zone.times).map(|times| times.latest);
    let now = io.clock().now - CLOCK_MARGIN;
    let hide = |layout: &mut Layout| match layout.rule.retention_for.is_empty() {
        true => layout.edit(&period.name, |period| period.hidden_until = period.hidden_until.max(latest)),
        false => layout.expire_early(&period.name, now),
    };
    io.change(hide).await.map(drop)
}

/// Gives the last delete events of a period that is held, for what had expired at the time `at`.
pub async fn finish_events(io: &impl Io, period: &Period, at: Millis) -> Result<()> {
    let layout = io.layout()?;
    let period = layout.period(&period.name).unwrap_or(period);
    match layout.rule.expired(layout.cutoff(period, at)) {
        Some(expired) => io.finish_events(&period.name, expired).await,
        None => Ok(()),
    }
}

fn is_among(periods: &[&Period], period: &Period) -> bool {
    periods.iter().any(|other| other.name == period.name)
}

/// Makes writes to the `leaving` periods wait, and fences them.
pub async fn hold(io: &impl Io, leaving: &[&Period]) -> Result<()> {
    let hold_writes = |hold: bool| {
        io.change(move |layout| {
            layout
                .periods
                .iter_mut()
                .filter(|period| is_among(leaving, period))
                .for_each(|period| period.retiring = hold)
        })
    };
    // Writes must not be held back while a dead proxy's lease runs out.
    acknowledged(io).await?;
    hold_writes(true).await?;
    if let Err(error) = acknowledged(io).await {
        // No fence is up yet, so the writes that wait need not also wait for the slow one.
        hold_writes(false).await?;
        return io.announce().await.and(Err(error));
    }
    for period in leaving {
        ensure!(raise_fence(io, &period.name).await?, DelayCause::Transactions);
    }
    Ok(())
}

/// Retires the `leaving` periods, which are held. If their documents that were live at the time `at` have been copied,
/// `kept` is the period of the copies, and the cluster time of the last.
pub async fn replace(
    io: &impl Io,
    leaving: &[&Period],
    at: Millis,
    kept: Option<(Period, Option<ValueBuf>)>,
) -> Result<()> {
    let layout = io.layout()?;
    if let Some((kept, _)) = &kept {
        ensure!(io.set_validation(&kept.name, layout.template.validation()).await?, DelayCause::Transactions);
    }
    replicated(io).await?;
    let is_urgent = kept.is_some() && !leaving.iter().all(|period| layout.may_keep_originals(period));
    let grace_until = (!layout.is_unrolling() && !is_urgent).then(|| io.clock().now - CLOCK_MARGIN + READER_GRACE);
    let replace = |layout: &mut Layout| {
        if let Some((kept, copied_at)) = &kept {
            layout.retired.retain(|reserved| reserved.name != kept.name);
            layout.carry.take_if(|carry| carry.into.name == kept.name);
            let place = layout.periods.iter().position(|period| is_among(leaving, period)).unwrap_or(0);
            layout.edit_periods(|periods| periods.insert(place, kept.clone()));
            // Nobody may write to the copies while others still read the originals.
            layout.edit(&kept.name, |kept| kept.retiring = true);
            layout.carried_at = copied_at.clone().or(layout.carried_at.take());
            layout.invalidate_reads();
        }
        layout.edit_periods(|periods| periods.retain(|period| !is_among(leaving, period)));
        for period in leaving {
            let expired = layout.rule.expired(layout.cutoff(period, at)).filter(|_| kept.is_some());
            let none = kept.is_some().then(no_match);
            let contents = expired.or(none).map_or(Contents::All, Contents::Matching);
            layout.retire(&period.name, period.uuid, contents, grace_until);
        }
    };
    io.change(replace).await.map(drop)
}

/// Has the periods that are beyond `max_size` expire at one moment, which is far enough ahead for every proxy to hear of
/// it, since each has just been seen to answer.
pub(super) async fn expire_early(io: &impl Io) -> Result<()> {
    replicated(io).await?;
    let version = io.layout()?.version;
    ensure!(io.settle_within(version, Level::Seen, BRIEF_WAIT).await?, DelayCause::SlowProxy);
    let at = io.clock().now + NOTICE;
    io.change(|layout| {
        if !layout.is_halted() {
            layout.expire_surplus(at);
        }
    })
    .await?;
    io.announce().await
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

/// A period for the survivors of the `leaving` ones, not yet listed. It validates nothing for now, since they may be older
/// than the validator. It does without the indexes that they all do without.
pub(super) async fn create_for_survivors(io: &impl Io, leaving: &[&Period], prefix: &str) -> Result<Period> {
    let (layout, now) = (io.layout()?, io.clock().now);
    let is_dropped = |name: &String| {
        layout.retention_of_index(name).is_some() && leaving.iter().all(|period| period.dropped_indexes.contains(name))
    };
    let dropped: Vec<_> = layout.template.index_names().map(str::to_owned).filter(is_dropped).collect();
    let is_kept = |index: Doc| dropped.iter().all(|name| index.str("name") != Some(name.as_str()));
    let template = layout.period_template().retaining(is_kept);
    let (name, uuid) = roll::create_reserved(io, prefix, &template).await?;
    ensure!(io.set_validation(&name, doc! { "validationLevel": "off" }).await?, DelayCause::Transactions);
    let slot = leaving.iter().find_map(|period| Backlog::of(&layout, period, now)).map(|backlog| backlog.live);
    let mut period = Period::new(name, Some(uuid), slot).closed(io.clock().now);
    period.dropped_indexes = dropped;
    Ok(period)
}
