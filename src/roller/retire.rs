//! Expiry: retire a period whose documents have expired, carry its survivors, and drop it.

use std::time::Duration;

use anyhow::Result;
use futures_util::TryStreamExt;

use super::{Job, aside::SWEEP_RATE, roll::ACKNOWLEDGEMENT_WAIT};
use crate::{
    catalog::Level,
    doc,
    model::{CLOCK_MARGIN, Contents, Cutoff, Layout, Period, Placement, Retired, Rule},
    value::{ArrayBuf, DAY, Doc, Millis, ValueBuf},
    wire::Refusal,
};

/// More survivors than this, by count or by size, are not worth holding writes for.
const FEW: usize = 10_000;
const FEW_BYTES: usize = 15 << 20;
/// A period whose many survivors will have expired within this many period lengths is not swept.
pub const PATIENCE_IN_PERIODS: Millis = 32;
/// How long a cursor or transaction can keep a retired period from being dropped.
const PIN_LIMIT: Millis = 10 * 60_000;
/// The longest pause between two looks at a period that could not be dropped.
const REVIEW_PAUSE: Millis = 10 * 60_000;

/// The longest pause after a look that failed, short enough to keep the alert on failures firing.
const FAILURE_PAUSE: Millis = 60_000;

/// What becomes of the live documents of a period that is retired.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Survivors {
    /// There must be none.
    None,
    Carried,
    /// An operator has asked for it.
    Dropped,
}

impl Job<'_> {
    /// A period on which the server refuses a review must not keep the later ones from theirs.
    pub(super) async fn review_or_put_off(&self, name: &str) -> Result<bool> {
        let outcome = self.review(name).await;
        let refusal = outcome.as_ref().err().and_then(|error| error.downcast_ref::<Refusal>());
        if refusal.is_some_and(|refusal| !refusal.is_retryable()) {
            let later = self.catalog.upstream.now() + self.layout()?.rule.period.longest().min(FAILURE_PAUSE);
            self.change(|layout| layout.edit(name, |period| period.review_at = Some(later))).await?;
        }
        outcome
    }

    /// Only the period itself is asked what it holds: a zone is never trusted for destruction.
    async fn review(&self, name: &str) -> Result<bool> {
        let layout = self.layout()?;
        let Some(period) = layout.period(name) else { return Ok(true) };
        if !layout.is_base(period) && self.db()?.describe(name).await?.and_then(|found| found.uuid) != period.uuid {
            return self.audit().await.map(|()| true);
        }
        let now = self.catalog.upstream.now();
        let cutoff = layout.cutoff(period, now - CLOCK_MARGIN);
        let by_time = layout.rule.placement == Placement::Time;
        let mut pause = layout.rule.period.longest().min(REVIEW_PAUSE);
        if period.is_open()
            && !by_time
            && let Some(edge) = cutoff.edge
        {
            // Nobody has written for a whole retention. Only a closed period can be dropped.
            if let Some(slot) = layout.rule.period.slot(edge)
                && self.db()?.has_match(name, Doc::EMPTY).await?
                && layout.has_room()
            {
                return self.prepare(slot).await.map(|()| true);
            }
            // Whatever gives it a time to expire by also rolls.
            pause = if layout.has_room() { DAY } else { REVIEW_PAUSE };
        } else {
            let holds_survivors =
                cutoff.edge.is_none() || (period.slot.is_none() && (by_time || !layout.is_base(period)));
            let can_carry = !holds_survivors && !by_time && layout.room() > 0;
            let survivors =
                if name == layout.open().name { None } else { self.survivors(period, cutoff, can_carry).await? };
            if let Some(survivors) = survivors {
                return self
                    .retire(period, if survivors.is_empty() { Survivors::None } else { Survivors::Carried })
                    .await;
            }
            let patience = period.closed_at.map(|closed| closed + PATIENCE_IN_PERIODS * layout.rule.period.longest());
            let wait =
                patience.zip(cutoff.edge).map(|(patience, edge)| patience - edge).filter(|wait| can_carry && *wait > 0);
            let will_go_whole = match wait {
                Some(wait) => {
                    self.survivors(period, Cutoff { now: cutoff.now + wait, edge: patience }, true).await?.is_some()
                }
                None => false,
            };
            if !will_go_whole && self.sweep(period, cutoff, holds_survivors).await? {
                pause = 1000;
            }
        }
        self.change(|layout| layout.edit(name, |period| period.review_at = Some(now + pause))).await.map(|_| true)
    }

    /// The documents that are live at `cutoff`, in their order, if there are none, or few and `can_carry`.
    async fn survivors(&self, period: &Period, cutoff: Cutoff, can_carry: bool) -> Result<Option<ArrayBuf>> {
        let (live, mut survivors) = (self.layout()?.rule.surviving(cutoff), ArrayBuf::default());
        if !self.db()?.has_match(&period.name, live.as_doc()).await? {
            return Ok(Some(survivors));
        }
        if !can_carry {
            return Ok(None);
        }
        let scan = doc! { "find": &period.name, "filter": live, "hint": doc! { "$natural": 1 }, "limit": FEW + 1 };
        let mut rows = std::pin::pin!(self.catalog.upstream.stream(self.namespace.db(), scan).await?);
        while let Some(row) = rows.try_next().await? {
            survivors.push(row);
            if survivors.len() > FEW || survivors.size() > FEW_BYTES {
                return Ok(None);
            }
        }
        Ok(Some(survivors))
    }

    /// Removes one batch of expired documents. Says whether there may be more.
    async fn sweep(&self, period: &Period, cutoff: Cutoff, as_planned: bool) -> Result<bool> {
        // Old versions stay for as long as their times do.
        let rule = Rule { lineage: false, ..self.layout()?.rule.clone() };
        let Some(expired) = rule.expired(cutoff) else { return Ok(false) };
        let (swept, is_complete) = self.remove_expired(&period.name, expired.as_doc(), Some(SWEEP_RATE)).await?;
        if swept > 0 && !as_planned && period.review_at.is_none() {
            let namespace = &self.namespace;
            tracing::warn!(
                %namespace,
                period = period.name,
                "too many documents outlive this period, so it is swept and not dropped"
            );
        }
        Ok(swept == SWEEP_RATE || !is_complete)
    }

    /// Takes `period` out of the layout. On any failure, the step that lifts holds undoes the rest.
    pub(super) async fn retire(&self, period: &Period, fate: Survivors) -> Result<bool> {
        let (layout, carrying) = (self.layout()?, fate == Survivors::Carried);
        // What an unroll has left behind has expired by its own clock, and nobody can see it again.
        let now = self.catalog.upstream.now() - if layout.is_unrolling() { 0 } else { CLOCK_MARGIN };
        let cutoff = layout.cutoff(period, now);
        let mut leaving = vec![(period, cutoff)];
        // The survivors of earlier periods come along, so that there is one small period and not many.
        let at = layout.periods.iter().position(|other| other.name == period.name).unwrap_or(0);
        if let Some(earlier) =
            layout.periods[..at].last().filter(|earlier| carrying && earlier.slot.is_none() && !layout.is_base(earlier))
        {
            let cutoff = Cutoff { now, edge: cutoff.edge.max(earlier.hidden_until) };
            if self.survivors(earlier, cutoff, true).await?.is_some_and(|survivors| survivors.len() <= FEW / 2) {
                leaving.insert(0, (earlier, cutoff));
            }
        }
        let is_leaving = |period: &Period| leaving.iter().any(|(other, _)| other.name == period.name);
        // A hold must not be kept up while a dead proxy's lease runs out.
        if !self.settle_within(layout.version, ACKNOWLEDGEMENT_WAIT).await? {
            return Ok(false);
        }
        let heir = if carrying { Some(self.make_heir().await?) } else { None };
        let held = self
            .change(|layout| {
                layout.periods.iter_mut().filter(|period| is_leaving(period)).for_each(|period| period.retiring = true)
            })
            .await?;
        if !self.settle_within(held.version, ACKNOWLEDGEMENT_WAIT).await? {
            // Nothing has been done yet, so the writes that wait need not also wait for the slow one.
            self.change(|layout| layout.periods.iter_mut().for_each(|period| period.retiring = false)).await?;
            return self.catalog.announce().await.map(|_| false);
        }
        let mut carried_at = None;
        for (period, cutoff) in &leaving {
            if !self.raise_fence(&period.name).await? {
                return Ok(false);
            }
            if fate == Survivors::Dropped {
                continue;
            }
            let Some(survivors) = self.survivors(period, *cutoff, carrying).await? else { return Ok(false) };
            if let Some(heir) = heir.as_ref().filter(|_| !survivors.is_empty()) {
                metrics::counter!("mongoroll_carried_documents_total").increment(survivors.len() as u64);
                let copied = self.db()?.run(doc! { "insert": &heir.name, "documents": survivors }).await?;
                carried_at = copied.as_doc().get("operationTime").map(ValueBuf::new);
            }
        }
        let heir = match heir {
            Some(heir) => Some(self.seal_heir(&layout, heir).await?),
            None => None,
        };
        let grace_until = (!layout.is_unrolling()).then_some(now + PIN_LIMIT);
        self.change(|layout| {
            if let Some(heir) = &heir {
                layout.retired.retain(|left| left.name != heir.name);
                let at = layout.periods.iter().position(&is_leaving).unwrap_or(0);
                layout.edit_periods(|periods| periods.insert(at, heir.clone()));
                layout.carried_at = carried_at.clone().or(layout.carried_at.take());
                layout.invalidate_reads();
            }
            layout.edit_periods(|periods| periods.retain(|period| !is_leaving(period)));
            for (period, cutoff) in &leaving {
                let expired = layout.rule.expired(*cutoff).filter(|_| carrying);
                layout.retire(
                    &period.name,
                    period.uuid,
                    expired.map_or(Contents::All, Contents::Matching),
                    grace_until,
                );
            }
        })
        .await
        .map(|_| true)
    }

    /// An unlisted period for survivors. It has no validator yet, since they may be older than that.
    async fn make_heir(&self) -> Result<Period> {
        let name = self.reserve(&self.layout()?.helper_name("kept")).await?;
        let uuid = self.create_period(&name).await?;
        self.db()?.run(doc! { "collMod": &name, "validationLevel": "off" }).await?;
        Ok(Period::new(name, Some(uuid), None))
    }

    /// It is listed as held, so that nobody writes to it while others still read the original.
    async fn seal_heir(&self, layout: &Layout, heir: Period) -> Result<Period> {
        self.db()?.run(self.db()?.modification(&heir.name, layout.template.validation().as_doc()).await).await?;
        let zone = Some(self.zone_of(layout, &heir.name).await?);
        let mut heir = heir.closed(self.catalog.upstream.now());
        (heir.zone, heir.retiring) = (zone, true);
        Ok(heir)
    }

    /// Drops a leftover, or empties it if it is the base, once nothing reads it.
    pub(super) async fn discard(&self, left: &Retired) -> Result<bool> {
        let is_overdue = !left.awaits_readers(self.catalog.upstream.now());
        let level = if is_overdue { Level::Write } else { Level::Read };
        if !left.is_reserved()
            && !self.catalog.settle(&self.namespace, left.since, level, Duration::from_millis(250)).await?
        {
            return Ok(false);
        }
        if !self.layout()?.may_drop(left) {
            return Ok(false);
        }
        let gone = match self.db()?.describe(&left.name).await? {
            Some(_) if left.name == self.namespace.collection() => self.empty_base().await?,
            Some(found) if left.uuid.is_none() || left.uuid == found.uuid => {
                let by_uuid = self.catalog.upstream.can().await.drops_by_uuid();
                self.db()?
                    .run_briefly(doc! { "drop": &left.name, "collectionUUID": found.uuid.filter(|_| by_uuid) })
                    .await?
            }
            Some(_) => {
                tracing::warn!(
                    namespace = %self.namespace,
                    period = left.name,
                    "not dropped: the collection of that name is not the one that the catalog lists"
                );
                true
            }
            None => true,
        };
        if gone {
            let layout = self.change(|layout| layout.retired.retain(|other| other.name != left.name)).await?;
            if !left.is_reserved() {
                self.catalog.discard_filters(&layout).await?;
                metrics::counter!("mongoroll_periods_dropped_total").increment(1);
                tracing::info!(namespace = %self.namespace, period = left.name, "dropped");
            }
        }
        Ok(gone)
    }

    /// Puts an empty twin in the base's place, in one step.
    async fn empty_base(&self) -> Result<bool> {
        let (layout, base) = (self.layout()?, self.namespace.collection());
        if !self.db()?.has_match(base, Doc::EMPTY).await? {
            return self.lower_fence(base).await;
        }
        let template = self.read_template(&[]).await?;
        let twin = self.reserve(&layout.helper_name("empty")).await?;
        self.db()?.create(&twin, &layout.base_template(&template)).await?;
        let from = self.namespace.sibling(&twin);
        self.db()?
            .run_briefly(doc! { "renameCollection": from.as_str(), "to": self.namespace.as_str(), "dropTarget": true })
            .await
    }
}
