//! Putting a proposed rule into the catalog.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};

use super::{Action, Job, Proposal, Roller, steps::ACKNOWLEDGEMENT_WAIT, views};
use crate::{
    catalog::Level,
    doc,
    model::{Layout, Namespace, Placement, Rule, Shift, Slot},
    plan::{Home, Routing},
    value::Millis,
};

/// How long a collection that could not start by itself is served as it is before the next look.
const DECLINED_FOR: Duration = Duration::from_secs(30);

impl Roller {
    /// Carries a proposal out, whether or not it [`Proposal::needs_apply`].
    pub async fn apply(&self, proposal: &Proposal) -> Result<()> {
        let Proposal { namespace, rule, .. } = proposal;
        let mut slot = None;
        match proposal.action {
            Action::Start => return Ok(()),
            Action::Refuse(_) => bail!("{proposal}"),
            Action::Recover => self.list(namespace, rule, true).await?,
            Action::Adopt { .. } => {
                self.list(namespace, rule, false).await?;
                slot = self.first_slot(namespace).await?;
            }
            Action::Change { .. } | Action::Overrule { .. } | Action::Shorten { .. } => {
                self.change_rule(proposal).await?
            }
        }
        self.finish(namespace, slot).await
    }

    /// The period that follows an adopted base: that of the newest time in it, if it has any.
    async fn first_slot(&self, namespace: &Namespace) -> Result<Option<Slot>> {
        let layout = self.catalog.layout(namespace).filter(|layout| layout.rule.placement == Placement::Current);
        let Some(routing) = layout.map(|layout| Routing::new(layout, self.catalog.upstream.now())) else {
            return Ok(None);
        };
        let (rule, mut newest) = (&routing.layout.rule, None);
        let dated = rule.dated_until(Millis::MAX);
        let find = doc! {
            "find": namespace.collection(),
            "filter": dated,
            "sort": doc! { (&rule.time_field): -1 },
            "limit": 1,
        };
        for row in self.collections(namespace).rows(find).await? {
            rule.each_time(row.as_doc(), |time| newest = newest.max(Some(time)));
        }
        Ok(if let Home::New(slot) = routing.home_at(newest) { Some(slot) } else { None })
    }

    async fn change_rule(&self, proposal: &Proposal) -> Result<()> {
        let Proposal { namespace, rule, .. } = proposal;
        let job = self.take(namespace).await?;
        // Data may have arrived, or `apply` may have run, since the proposal was made.
        let has_data = super::schema::base::has_data(&job).await?;
        let shift = rule.shift_from(job.layout()?.coming_rule(), has_data);
        let may_change = match shift {
            Shift::Safe => proposal.needs_apply() || !self.catalog.is_rule_applied(namespace).await?,
            Shift::Risky => proposal.risks_data(),
            Shift::Impossible(_) => false,
        };
        if may_change {
            if proposal.risks_data() {
                self.catalog.record_applied_rule(namespace).await?;
            }
            let version = job.set_rule(rule, has_data).await?;
            self.catalog.settle(namespace, version, Level::Seen, ACKNOWLEDGEMENT_WAIT).await?;
        }
        job.release().await
    }

    /// Deletes what a period's floor hides, so that it needs the floor no longer.
    pub async fn remove_floor(&self, namespace: &Namespace, period: &str) -> Result<()> {
        let job = self.take(namespace).await?;
        super::schema::catch_up(&job).await?;
        super::purge(&job, period).await?;
        job.change(|layout| {
            let version = layout.version;
            layout.edit(period, |period| (period.hidden_until, period.unbounded_since) = (None, Some(version)));
            layout.invalidate_reads();
        })
        .await?;
        job.release().await
    }

    /// Lists `namespace` in the catalog, with the base as its open period unless it `has_periods` already.
    async fn list(&self, namespace: &Namespace, rule: &Rule, has_periods: bool) -> Result<()> {
        let template = self.collections(namespace).template(namespace.collection()).await?.unwrap_or_default();
        let mut layout = self.catalog.new_layout(namespace, rule, template).await;
        layout.paused = self.catalog.pauses_all().await?;
        if has_periods && let Some(found) = self.recovered(&layout).await? {
            layout = Layout { mismatch: Some("the catalog had no entry for its periods".into()), ..found };
            layout.note_aliases();
            layout.alter();
        }
        if layout.base_template(&layout.template) != layout.template {
            layout.alter();
        }
        let must_park = layout.altering.is_some();
        layout.views = views::reading(namespace, &views::list(&self.catalog, namespace.db()).await?);
        if self.catalog.snapshot().entry(namespace.as_str()).is_some_and(|entry| entry.is_unrolled()) {
            self.catalog.forget_records(namespace).await?;
        }
        self.catalog.add(layout).await?;
        self.catalog
            .settle(namespace, self.catalog.snapshot().version(namespace), Level::Seen, ACKNOWLEDGEMENT_WAIT)
            .await?;
        if must_park { self.take(namespace).await?.release().await } else { Ok(()) }
    }

    /// Whether a write to `namespace`, which is not in the catalog, should [`Roller::start`] it.
    pub fn may_start(&self, namespace: &Namespace) -> bool {
        self.rule_for(namespace).is_some()
            && self.declined.get(namespace).is_none_or(|when| when.elapsed() > DECLINED_FOR)
    }

    /// To be called when a collection may have lost its data.
    pub fn reconsider(&self, namespace: impl Fn(&Namespace) -> bool) {
        self.declined.retain(|declined, _| !namespace(declined));
    }

    /// Makes `namespace` roll, if it is absent or empty.
    pub async fn start(&self, namespace: &Namespace) -> Result<()> {
        let Some(proposal) = self.propose(namespace.clone(), false).await? else {
            // It has no TTL index to follow, or has just been started.
            if self.catalog.layout(namespace).is_none() {
                self.declined.insert(namespace.clone(), Instant::now());
            }
            return Ok(());
        };
        match proposal.action {
            Action::Start => return self.list(namespace, &proposal.rule, false).await,
            Action::Recover => return self.apply(&proposal).await,
            _ => {}
        }
        // Its data may be those of a proxy that started it a moment ago.
        self.catalog.refresh().await?;
        if self.catalog.layout(namespace).is_none() && self.declined.insert(namespace.clone(), Instant::now()).is_none()
        {
            self.report(proposal);
        }
        Ok(())
    }

    /// Makes the safe changes that the config asks for, and reports the others. It does so once, so
    /// that proxies with different configs do not undo each other's work for ever.
    pub async fn reconcile(self: Arc<Self>) {
        self.catalog.await_lease().await;
        self.waiting.clear();
        let attempt = || async {
            let now = self.catalog.upstream.now();
            self.survey().await?;
            if self.catalog.snapshot().layouts().next().is_none() {
                self.catalog.record_bases_checked(now).await?;
            }
            for proposal in self.proposals(false).await? {
                match proposal.action {
                    Action::Start => {}
                    Action::Change { .. } | Action::Recover => self.apply(&proposal).await?,
                    _ => self.report(proposal),
                }
            }
            anyhow::Ok(())
        };
        while let Err(error) = attempt().await {
            tracing::warn!("cannot yet compare the config with the catalog: {error:#}");
            tokio::time::sleep(self.catalog.lease_length() / 2).await;
        }
    }

    fn report(&self, proposal: Proposal) {
        let namespace = &proposal.namespace;
        match proposal.action {
            Action::Adopt { .. } => {
                tracing::warn!("{namespace} has data, and is served as it is until you run `mongoroll apply`")
            }
            Action::Overrule { .. } => tracing::warn!(
                "{namespace} keeps the rule that `mongoroll apply` set, and not this config's; update the config, or run \
                 `mongoroll apply` with it"
            ),
            Action::Shorten { .. } => {
                tracing::warn!("{namespace} keeps its old rule until you run `mongoroll apply`")
            }
            _ => return tracing::warn!("{proposal}"),
        }
        self.waiting.insert(proposal.namespace, proposal.rule);
    }

    /// How many of the changes reported as needing `apply` have not been made.
    pub fn waiting(&self) -> usize {
        self.waiting.retain(|namespace, rule| self.catalog.layout(namespace).is_none_or(|layout| layout.rule != *rule));
        self.waiting.len()
    }
}

impl Job<'_> {
    /// Makes `rule` the layout's, so that nothing which has expired comes back. Gives the version that says so.
    pub(super) async fn set_rule(&self, rule: &Rule, has_data: bool) -> Result<i64> {
        let keeps_more = has_data && !self.layout()?.rule.retention.covers(rule.retention);
        if keeps_more && rule.placement == Placement::Time {
            // The base gets no floor. The second pass takes what has expired during the first.
            for _ in 0..2 {
                super::purge(self, self.namespace.collection()).await?;
            }
        }
        let now = self.catalog.upstream.now();
        let changed = self.change(|layout| {
            // A roll that late documents need must still come.
            layout.next_rule = layout.next_rule.take().filter(|next| *next == layout.rule).map(|_| rule.clone());
            layout.periods.iter_mut().for_each(|period| period.review_at = None);
            match rule.placement {
                Placement::Current if keeps_more => layout.next_rule = Some(rule.clone()),
                Placement::Time if keeps_more => layout.lengthen(rule.clone(), now),
                _ => layout.take_rule(rule.clone()),
            }
        });
        Ok(changed.await?.version)
    }
}
