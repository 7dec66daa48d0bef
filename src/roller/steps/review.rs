//! Looking at what has expired in a period: whether to retire it, carry its survivors, wait, or sweep it.

use anyhow::{Result, ensure};

use super::{
    Io, replicated,
    retire::{FEW, Survivors, close_aside, create_for_survivors, retire},
    roll,
};
use crate::{
    model::{CLOCK_MARGIN, Carry, DelayCause, Layout, Period},
    plan::{
        maintenance::{Backlog, Forecast, Review, Verdict, may_carry},
        moves::outlasts_survivors,
    },
    sabotage,
    value::Millis,
    wire::Refusal,
};

/// The shortest pause between two batches of a sweep. Each document beyond a thousand adds a millisecond.
const SWEEP_PAUSE: Millis = 1000;
/// The shortest pause of a period that waits for the carry of others to end. It grows as that carry goes on.
const CARRY_PAUSE: Millis = 2000;
/// A period of so few survivors is copied along with any others, unless that takes a carry.
const ALWAYS_MERGED: i64 = 1000;
/// `mongoroll apply` takes the first steps after an adoption, and would not stay for a carry. It has ended by then.
const ADOPTION_PAUSE: Millis = 1000;
/// The longest pause after a review that failed, short enough to keep the alert on failures firing.
const FAILURE_PAUSE: Millis = 60_000;

pub(super) async fn review(io: &impl Io, name: &str) -> Result<()> {
    let outcome = retire_or_sweep(io, name).await;
    let pause = match &outcome {
        Ok(pause) => *pause,
        // A period on which the server refuses a review must not keep the later ones from theirs.
        Err(error) if error.downcast_ref::<Refusal>().is_some_and(|refusal| !refusal.is_retryable()) => {
            Some(io.layout()?.period_length().longest().min(FAILURE_PAUSE))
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
    let mut pause = review.pause(&layout);
    match review {
        Review::Close(_) if io.is_empty(name).await? => return Ok(Some(pause)),
        Review::Close(slot) => return roll::prepare(io, slot).await.map(|()| None),
        Review::Sweep => {}
        Review::Backlog(backlog) => return clear_backlog(io, &layout, period, backlog).await,
        _ if layout.is_base(period) && !io.may_replace_base().await? => {}
        Review::RetireIfExpired if io.survivors(name, cutoff, 0).await?.is_none() => {}
        Review::RetireIfExpired => return retire(io, &[period], Survivors::None).await.map(|()| None),
        Review::Retire { patience } => {
            let few = io.survivors(name, cutoff, if sabotage::removes("direct-copy") { 0 } else { FEW }).await?;
            if few.as_ref().is_some_and(|few| few.is_empty()) {
                return retire(io, &[period], Survivors::None).await.map(|()| None);
            } else if outlasts_survivors(&layout, period, cutoff.edge, few.as_ref()) {
                return Ok(Some(pause));
            }
            let (rule, documents) = (&layout.rule, io.count(name).await?);
            let forecast = match &few {
                Some(few) => Forecast::exact(rule, cutoff, few.as_doc().docs(), documents),
                None => Forecast::sampled(rule, cutoff, io.sample(name, cutoff).await?.as_doc(), documents),
            };
            let pause_until = |time| review.pause_until(&layout, period, now, time);
            // A few survivors leave their period in any case, so that such periods do not pile up.
            let is_spare = few.is_some() && !layout.is_of_survivors(period) && layout.rule.edge_of_any(now).is_some();
            let copy = Copying { layout: &layout, period, forecast: &forecast, are_few: few.is_some() };
            let other_carry = layout.carry.as_ref().filter(|_| few.is_none());
            match forecast.verdict(layout.period_length().longest(), patience) {
                Verdict::Wait(time) => return Ok(Some(pause_until(Some(time)))),
                Verdict::TooMany if !is_spare => {}
                // One carry goes at a time.
                _ if other_carry.is_some() => return Ok(other_carry.map(|other| CARRY_PAUSE.max((now - other.at) / 4))),
                _ if copy.run(io, documents).await? => return Ok(None),
                _ => {}
            }
            pause = pause.max(pause_until(forecast.next_end()));
        }
    }
    if period.expires_early_at.is_some() && !period.is_swept_early {
        io.change(|layout| layout.edit(name, |period| period.is_swept_early = true)).await?;
    }
    let (swept, has_more) = io.sweep(name, cutoff).await?;
    if has_more && matches!(review, Review::Retire { .. }) && period.review_at.is_none() {
        let namespace = &layout.namespace;
        tracing::warn!(%namespace, period = name, "too many documents outlive this period, so it is swept and not dropped");
    }
    Ok(Some(if has_more { SWEEP_PAUSE.max(swept as Millis) } else { pause }))
}

/// [`retire_or_sweep`] for the `base`, which is not due yet.
async fn clear_backlog(io: &impl Io, layout: &Layout, base: &Period, backlog: Backlog) -> Result<Option<Millis>> {
    if base.review_at.is_none() {
        return Ok(Some(ADOPTION_PAUSE));
    }
    let (name, now) = (&base.name, io.clock().now);
    let (cutoff, documents) = (Review::cutoff(layout, base, now), io.count(name).await?);
    let forecast = Forecast::sampled(&layout.rule, cutoff, io.sample(name, cutoff).await?.as_doc(), documents);
    if backlog.is_worth_a_copy(forecast.survivors(), documents) && layout.room() > 0 && io.may_replace_base().await? {
        // The search is costly, and is repeated between the batches of a sweep.
        let are_few = forecast.survivors() <= 2 * FEW as i64 && io.survivors(name, cutoff, FEW).await?.is_some();
        if (Copying { layout, period: base, forecast: &forecast, are_few }).run(io, documents).await? {
            return Ok(None);
        }
    }
    if backlog.is_archived {
        if let (swept, true) = io.sweep(name, backlog.cutoff(layout, base, now)).await? {
            return Ok(Some(SWEEP_PAUSE.max(swept as Millis)));
        }
        ensure!(close_aside(io).await?, DelayCause::Transactions);
    }
    let finish = |base: &mut Period| (base.is_backlog_reviewed, base.review_at) = (true, None);
    io.change(|layout| layout.edit(name, finish)).await.map(|_| None)
}

/// The copying of the survivors of `period`, and of those in the periods of survivors that come just before it.
struct Copying<'a> {
    layout: &'a Layout,
    period: &'a Period,
    forecast: &'a Forecast,
    /// Those of `period` fit one command.
    are_few: bool,
}

impl Copying<'_> {
    /// Retires the periods at once if their survivors are few, and else begins a carry. Says whether it could do either.
    async fn run(&self, io: &impl Io, mut documents: i64) -> Result<bool> {
        let Copying { layout, period, forecast, mut are_few } = *self;
        let (at, is_free) = (io.clock().now - CLOCK_MARGIN, may_carry(layout, period) && layout.carry.is_none());
        if !(are_few || (is_free && io.can_carry(documents).await)) {
            return Ok(false);
        }
        let (mut leaving, mut copied) = (vec![period], forecast.survivors());
        // Copies would not expire at the moment that their originals are about to.
        let is_pending = |period: &Period| period.expires_early_at > Some(at);
        let is_mergeable =
            |earlier: &&Period| layout.is_of_survivors(earlier) && !layout.is_carried(earlier) && !is_pending(earlier);
        for earlier in layout.periods[..layout.position(period)].iter().rev().take_while(is_mergeable) {
            let count = io.count(&earlier.name).await?;
            let is_worth_it = forecast.takes_along(count, copied);
            (documents, copied) = (documents + count, copied + count);
            let stay_few = are_few
                && (is_worth_it || count <= ALWAYS_MERGED)
                && copied <= FEW as i64
                && io.survivors(&earlier.name, layout.cutoff(earlier, at), FEW).await?.is_some();
            let is_worth_a_carry = is_free && may_carry(layout, earlier) && is_worth_it;
            if !(stay_few || (is_worth_a_carry && io.can_carry(documents).await)) {
                break;
            }
            are_few = stay_few;
            leaving.insert(0, earlier);
        }
        if are_few {
            return retire(io, &leaving, Survivors::Copied).await.map(|()| true);
        }
        // No batch can report from a period while it is carried. The time is read again, so that nothing reported is copied.
        for period in &leaving {
            io.catch_up_events(&period.name).await?;
        }
        let at = io.clock().now - CLOCK_MARGIN;
        // No two carries have one name, so a copy that a stalled proxy sends late cannot reach another's period.
        let into =
            create_for_survivors(io, &leaving, &format!("{}_{}", layout.helper_name("kept"), layout.version)).await?;
        let from = leaving.iter().map(|period| period.name.clone()).collect();
        let carry = layout.owner.map(|proxy| Carry { proxy, from, into: into.clone(), at });
        let begin = |layout: &mut Layout| {
            layout.retired.retain(|reserved| reserved.name != into.name);
            layout.carry.clone_from(&carry);
        };
        io.change(begin).await.map(|_| true)
    }
}
