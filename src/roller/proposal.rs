//! From the config to the catalog: what a rule would change, and whether that needs `apply`.

use std::{collections::BTreeSet, fmt};

use anyhow::Result;

use super::{Roller, collections::Collections};
use crate::{
    doc,
    route::{Layout, Namespace, Placement, Rule, Template, View},
    value::Doc,
};

pub struct Proposal {
    pub namespace: Namespace,
    pub action: Action,
    pub(super) rule: Rule,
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
    pub(super) fn collections<'a>(&'a self, namespace: &'a Namespace) -> Collections<'a> {
        Collections::new(&self.catalog.upstream, namespace.db())
    }

    /// The configured rule for `namespace`. No rule matches a period, or the catalog itself.
    pub fn rule_for(&self, namespace: &Namespace) -> Option<Rule> {
        let is_ours = || namespace.db() == self.catalog.name() || self.catalog.snapshot().owner_of(namespace).is_some();
        self.rules.load().find(namespace).filter(|_| !is_ours()).cloned()
    }

    /// How the catalog differs from the config. With `count`, this reads every expiring document.
    pub async fn proposals(&self, count: bool) -> Result<Vec<Proposal>> {
        let (upstream, rules) = (&self.catalog.upstream, self.rules.load_full());
        let mut namespaces: BTreeSet<_> =
            self.catalog.snapshot().layouts().map(|layout| layout.namespace.clone()).chain(rules.named()).collect();
        for db in upstream
            .client()
            .list_database_names()
            .authorized_databases(true)
            .await?
            .iter()
            .filter(|db| rules.reach(db))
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

    pub(super) async fn propose(&self, namespace: Namespace, count: bool) -> Result<Option<Proposal>> {
        let Some(rule) = self.rule_for(&namespace) else { return Ok(None) };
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
                    "`time_field`, `time_format` and `placement` cannot change while there are data; copy them \
                     through the proxy to a collection with the new rule",
                )
            }
            Some(from) if rule.placement == Placement::Time && from.period != rule.period => Action::Refuse(
                "`period` cannot change under `placement = \"time\"`; copy the data through the proxy to a \
                 collection with the new rule",
            ),
            Some(from) if rule.retention.covers(from.retention) => Action::Change { from },
            Some(from) => Action::Shorten { from, expiring },
        };
        Ok(Some(Proposal { namespace, action, rule }))
    }
}
