//! From the config to the catalog: what a rule would change, and whether that needs `apply`.

use std::{
    collections::BTreeSet,
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};

use super::{Roller, collections::Collections, roll::ACKNOWLEDGEMENT_WAIT, views};
use crate::{
    catalog::Level,
    doc,
    route::{Home, Layout, Namespace, Placement, Rule, Slot, Template, View},
    value::{Doc, Millis},
};

/// How long a collection that could not start by itself is served as it is before the next look.
const DECLINED_FOR: Duration = Duration::from_secs(30);

pub struct Proposal {
    pub namespace: Namespace,
    pub action: Action,
    rule: Rule,
}

pub enum Action {
    /// The collection is absent or empty, and rolls from its first write.
    Start,
    /// The collection has data, this much of which the rule would expire at once.
    Adopt {
        expiring: i64,
    },
    /// The rule changes, and expires nothing sooner.
    Change {
        from: Rule,
    },
    Shorten {
        from: Rule,
        expiring: i64,
    },
    Refuse(&'static str),
}

impl Proposal {
    /// Whether it puts existing data at risk, and so waits for an operator.
    pub fn needs_apply(&self) -> bool {
        matches!(self.action, Action::Adopt { .. } | Action::Shorten { .. })
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let terms = |rule: &Rule| format!("{} by {} in periods of {}", rule.retention, rule.time_field, rule.period);
        write!(f, "{}: ", self.namespace)?;
        match &self.action {
            Action::Start => write!(f, "keep {}, from the first write", terms(&self.rule)),
            Action::Adopt { expiring } => {
                write!(f, "adopt its data and keep {}; {expiring} documents expire at once", terms(&self.rule))
            }
            Action::Change { from } => write!(f, "keep {}, not {}", terms(&self.rule), terms(from)),
            Action::Shorten { from, expiring } => {
                write!(f, "keep {}, not {}; {expiring} documents expire at once", terms(&self.rule), terms(from))
            }
            Action::Refuse(cause) => write!(f, "the rule is not used: {cause}"),
        }
    }
}

impl Roller {
    fn collections<'a>(&'a self, namespace: &'a Namespace) -> Collections<'a> {
        Collections::new(&self.catalog.upstream, namespace.db())
    }

    /// The configured rule for `namespace`. No rule matches a period, or the catalog itself.
    pub fn rule_for(&self, namespace: &Namespace) -> Option<&Rule> {
        self.rules
            .find(namespace)
            .filter(|_| namespace.db() != self.catalog.name() && self.catalog.snapshot().owner_of(namespace).is_none())
    }

    /// How the catalog differs from the config. With `count`, this reads every expiring document.
    pub async fn proposals(&self, count: bool) -> Result<Vec<Proposal>> {
        let upstream = &self.catalog.upstream;
        let mut namespaces: BTreeSet<_> = self
            .catalog
            .snapshot()
            .layouts()
            .map(|layout| layout.namespace.clone())
            .chain(self.rules.named())
            .collect();
        for db in upstream
            .client()
            .list_database_names()
            .authorized_databases(true)
            .await?
            .iter()
            .filter(|db| self.rules.reach(db))
        {
            let listed = upstream
                .rows(db, doc! { "listCollections": 1, "nameOnly": true, "filter": doc! { "type": "collection" } })
                .await?;
            namespaces.extend(
                listed.iter().filter_map(|entry| entry.as_doc().str("name")).map(|name| Namespace::new(db, name)),
            );
        }
        self.catalog.refresh().await?;
        let mut proposals = Vec::new();
        for namespace in namespaces {
            proposals.extend(self.propose(namespace, count).await?);
        }
        Ok(proposals)
    }

    async fn propose(&self, namespace: Namespace, count: bool) -> Result<Option<Proposal>> {
        let Some(rule) = self.rule_for(&namespace).cloned() else { return Ok(None) };
        let (db, layout) = (self.collections(&namespace), self.catalog.layout(&namespace));
        let from = layout.as_ref().map(|layout| layout.next_rule.as_ref().unwrap_or(&layout.rule).clone());
        if from.as_ref() == Some(&rule) {
            return Ok(None);
        }
        if db.template(namespace.collection()).await?.is_some_and(|template| !template.can_roll()) {
            let action = Action::Refuse("views and capped, time-series and encrypted collections do not roll");
            return Ok(Some(Proposal { namespace, action, rule }));
        }
        let layout = layout.unwrap_or_else(|| Layout::new(namespace.clone(), rule.clone(), Template::default()).into());
        let is_empty = layout.is_base_only() && !db.has_match(namespace.collection(), Doc::EMPTY).await?;
        let mut expiring = 0;
        let now = self.catalog.upstream.now();
        if let Some(expired) = rule.retention.edge(now).and_then(|edge| rule.expired_at(edge)).filter(|_| count) {
            let view = View::new(layout.clone(), now);
            for period in &layout.periods {
                let filter = if from.is_some() { view.live(period, expired.as_doc()) } else { expired.clone() };
                let counted =
                    self.catalog.upstream.run(namespace.db(), doc! { "count": &period.name, "query": filter }).await?;
                expiring += counted.as_doc().int("n").unwrap_or(0);
            }
        }
        let action = match from {
            None if is_empty => Action::Start,
            None => Action::Adopt { expiring },
            Some(from) if is_empty => Action::Change { from },
            Some(from)
                if (&from.time_field, from.time_format, from.placement)
                    != (&rule.time_field, rule.time_format, rule.placement) =>
            {
                Action::Refuse(
                    "`time_field`, `time_format` and `placement` cannot change while there are data; copy them through the proxy to a collection with the new rule",
                )
            }
            Some(from) if rule.placement == Placement::Time && from.period != rule.period => Action::Refuse(
                "`period` cannot change under `placement = \"time\"`; copy the data through the proxy to a collection with the new rule",
            ),
            Some(from) if rule.retention.covers(from.retention) => Action::Change { from },
            Some(from) => Action::Shorten { from, expiring },
        };
        Ok(Some(Proposal { namespace, action, rule }))
    }

    /// Carries a proposal out, whether or not it [`Proposal::needs_apply`].
    pub async fn apply(&self, proposal: &Proposal) -> Result<()> {
        let Proposal { namespace, rule, .. } = proposal;
        let mut slots = BTreeSet::new();
        match proposal.action {
            Action::Start => return Ok(()),
            Action::Refuse(_) => bail!("{proposal}"),
            Action::Adopt { .. } => {
                self.list(namespace, rule).await?;
                slots.extend(self.first_slot(namespace).await?);
            }
            Action::Change { .. } | Action::Shorten { .. } => {
                self.change_rule(namespace, rule, proposal.needs_apply()).await?
            }
        }
        self.finish(namespace, slots).await
    }

    /// The period that follows an adopted base: that of the newest time in it, if it has any.
    async fn first_slot(&self, namespace: &Namespace) -> Result<Option<Slot>> {
        let layout = self.catalog.layout(namespace).filter(|layout| layout.rule.placement == Placement::Current);
        let Some(view) = layout.map(|layout| View::new(layout, self.catalog.upstream.now())) else { return Ok(None) };
        let (rule, mut newest) = (&view.layout.rule, None);
        let dated = rule.expired_at(Millis::MAX);
        let find = doc! { "find": namespace.collection(), "filter": dated, "sort": doc! { (&rule.time_field): -1 }, "limit": 1 };
        for row in self.collections(namespace).rows(find).await? {
            rule.each_time(row.as_doc(), |time| newest = newest.max(Some(time)));
        }
        Ok(if let Home::New(slot) = view.home_at(newest) { Some(slot) } else { None })
    }

    async fn change_rule(&self, namespace: &Namespace, rule: &Rule, approved: bool) -> Result<()> {
        let job = self.take(namespace).await?;
        let (layout, base) = (job.layout()?, namespace.collection());
        let is_empty = layout.is_base_only() && !job.db()?.has_match(base, Doc::EMPTY).await?;
        let old = layout.next_rule.as_ref().unwrap_or(&layout.rule);
        // Data may have arrived since the proposal was made.
        let same_reading =
            (&old.time_field, old.time_format, old.placement) == (&rule.time_field, rule.time_format, rule.placement);
        if is_empty || same_reading && (approved || rule.retention.covers(old.retention)) {
            let keeps_more = !is_empty && !layout.rule.retention.covers(rule.retention);
            if keeps_more && rule.placement == Placement::Time {
                job.purge(base).await?;
            }
            let now = self.catalog.upstream.now();
            let changed = job.change(|layout| {
                layout.next_rule = None;
                layout.periods.iter_mut().for_each(|period| period.review_at = None);
                match rule.placement {
                    Placement::Current if keeps_more => layout.next_rule = Some(rule.clone()),
                    Placement::Time if keeps_more => layout.lengthen(rule.clone(), now),
                    _ => {
                        layout.rule = rule.clone();
                        layout.alter();
                    }
                }
            });
            self.catalog.settle(namespace, changed.await?.version, Level::Seen, ACKNOWLEDGEMENT_WAIT).await?;
        }
        job.release().await
    }

    /// Lists `namespace` in the catalog, with the base as its open period.
    async fn list(&self, namespace: &Namespace, rule: &Rule) -> Result<()> {
        let template = self.collections(namespace).template(namespace.collection()).await?.unwrap_or_default();
        let mut layout = Layout::new(namespace.clone(), rule.clone(), template);
        if layout.template.indexes().any(|index| rule.must_park(index)) {
            layout.alter();
        }
        let must_park = layout.altering.is_some();
        layout.views = views::reading(namespace, &views::list(&self.catalog, namespace.db()).await?);
        self.catalog.add(layout).await?;
        self.catalog.settle(namespace, 1, Level::Seen, ACKNOWLEDGEMENT_WAIT).await?;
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
        let Some(proposal) = self.propose(namespace.clone(), false).await? else { return Ok(()) };
        if matches!(proposal.action, Action::Start) {
            return self.list(namespace, &proposal.rule).await;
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
        let attempt = || async {
            for proposal in self.proposals(false).await? {
                match proposal.action {
                    Action::Start => {}
                    Action::Change { .. } => self.apply(&proposal).await?,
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
            Action::Shorten { .. } => {
                tracing::warn!("{namespace} keeps its longer retention until you run `mongoroll apply`")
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
