//! The roll: make the next period, fence the open one, switch, and lift the fence.

use std::time::Duration;

use anyhow::Result;
use bson::Uuid;

use super::Job;
use crate::{
    doc,
    model::{Period, Placement, Retired, Slot, State, fence, is_fence},
    sabotage,
};

/// How long writes that must not meet a fence are kept waiting for other proxies to acknowledge it.
pub(super) const ACKNOWLEDGEMENT_WAIT: Duration = Duration::from_secs(1);
/// A server that only stalled for a moment gets a second try, since a roll that is put off misplaces history.
const FENCE_TRIES: usize = 2;

impl Job<'_> {
    /// Lists a free name as a leftover, so that a collection made under it is hidden from clients,
    /// and dropped if this job dies.
    pub(super) async fn reserve(&self, stem: &str) -> Result<String> {
        let layout = self.layout()?;
        let mut name = stem.to_owned();
        for suffix in 2.. {
            if layout.hidden_names().all(|taken| taken != name) && self.db()?.describe(&name).await?.is_none() {
                break;
            }
            name = format!("{stem}_{suffix}");
        }
        self.change(|layout| layout.retired.push(Retired::reserved(&name))).await?;
        Ok(name)
    }

    pub(super) async fn create_period(&self, name: &str) -> Result<Uuid> {
        self.db()?.create(name, &self.layout()?.period_template()).await
    }

    pub(super) async fn prepare(&self, slot: Slot) -> Result<()> {
        self.ensure_base(&*self.layout()?).await?;
        // The base may have been made just now, or changed around the proxy.
        let (template, known) = (self.read_template(&[]).await?, self.layout()?);
        if template != known.template {
            let is_all = known.is_base_only() && template.can_roll() && template.secondary().next().is_none();
            self.change(|layout| if is_all { layout.template = template.clone() } else { layout.alter() }).await?;
            return Ok(());
        }
        let layout = self.layout()?;
        let name = self.reserve(&layout.period_name(slot)).await?;
        let next = Period::new(name.clone(), Some(self.create_period(&name).await?), Some(slot)).in_state(State::Next);
        self.change(|layout| {
            layout.retired.retain(|left| left.name != name);
            layout.edit_periods(|periods| periods.push(next.clone()));
            layout.fencing = layout.rule.placement == Placement::Current;
            layout.invalidate_reads();
        })
        .await
        .map(drop)
    }

    pub(super) async fn switch(&self) -> Result<bool> {
        let layout = self.layout()?;
        let closing = (layout.rule.placement == Placement::Current).then(|| layout.open().name.clone());
        let ready = match &closing {
            Some(open) => self.fence_open(open).await?,
            None => self.settle_within(layout.version, ACKNOWLEDGEMENT_WAIT).await?,
        };
        let now = self.catalog.upstream.now();
        self.change(|layout| {
            layout.fencing = false;
            if ready {
                layout.switch(now);
            }
        })
        .await?;
        if ready && sabotage::removes("fence") {
            // What the fence guards against is a slow announcement.
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
        if ready {
            metrics::counter!("mongoroll_rolls_total").increment(1);
            tracing::info!(
                namespace = %self.namespace,
                period = layout.next().map(|next| next.name.as_str()),
                "rolled"
            );
        }
        Ok(ready)
    }

    /// Raises the fence on the open period once every reader includes the next. Says whether it is up.
    async fn fence_open(&self, open: &str) -> Result<bool> {
        if self.is_fenced(open).await? {
            return Ok(true);
        }
        let mut layout = self.layout()?;
        if !layout.is_fencing() {
            layout = self.change(|layout| layout.fencing = true).await?;
        }
        if !self.settle_within(layout.version, ACKNOWLEDGEMENT_WAIT).await? {
            return Ok(false);
        }
        for _ in 0..FENCE_TRIES {
            if sabotage::removes("fence") || self.raise_fence(open).await? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) async fn is_fenced(&self, name: &str) -> Result<bool> {
        Ok(self.db()?.describe(name).await?.is_some_and(|period| is_fence(period.options.as_doc())))
    }

    /// Says whether the fence is up. An open transaction on the period keeps it down.
    pub(super) async fn raise_fence(&self, name: &str) -> Result<bool> {
        // The time limit can strike just after the command has taken effect.
        Ok(self.db()?.run_briefly(doc! { "collMod": name }.and(fence().as_doc())).await?
            || self.is_fenced(name).await?)
    }

    pub(super) async fn lower_fence(&self, name: &str) -> Result<bool> {
        let validation = self.layout()?.template.validation();
        Ok(!self.is_fenced(name).await?
            || self.db()?.run_briefly(self.db()?.modification(name, validation.as_doc()).await).await?)
    }

    /// Lets writes reach a period again, once none of them can take it for what it was before.
    pub(super) async fn lift(&self, name: &str) -> Result<bool> {
        self.settle().await?;
        let lowered = self.lower_fence(name).await?;
        if lowered {
            self.change(|layout| layout.edit(name, |period| (period.fenced, period.retiring) = (false, false))).await?;
            self.catalog.announce().await?;
        }
        Ok(lowered)
    }

    /// Deals with a fence that the catalog does not account for.
    pub(super) async fn heal(&self, name: &str) -> Result<bool> {
        let layout = self.layout()?;
        match layout.period(name) {
            Some(period) if period.is_open() && layout.next().is_some() => self.switch().await,
            Some(_) => self.lift(name).await,
            None => Ok(true),
        }
    }
}
