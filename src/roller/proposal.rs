//! From the config to the catalog: what a rule would change, and whether that needs `apply`.

use std::{collections::BTreeSet, fmt};

use anyhow::Result;

use super::{Roller, collections::Collections};
use crate::{
    model::{Namespace, Rule, Shift, Template},
    plan::Routing,
    value::Doc,
};

pub struct Proposal {
    pub namespace: Namespace,
    pub action: Action,
    pub rule: Rule,
}

pub enum Action {
    /// The collection is absent or empty, and rolls from its first write.
    Start,
    /// The collection has data, this much of which the rule would expire at once.
    Adopt {
        expiring: i64,
    },
    /// The collection has periods, and the catalog has lost its entry.
    Recover,
    /// The rule changes, and expires nothing sooner.
    Change {
        from: Rule,
    },
    /// The rule changes in a way that can hide or destroy what is kept now.
    Shorten {
        from: Rule,
        expiring: i64,
    },
    Refuse(String),
}

impl Proposal {
    /// Whether it puts existing data at risk, and so waits for an operator.
    pub fn needs_apply(&self) -> bool {
        matches!(self.action, Action::Adopt { .. } | Action::Shorten { .. })
    }
}

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let rule = &self.rule;
        write!(f, "{}: ", self.namespace)?;
        match &self.action {
            Action::Start => write!(f, "keep {rule}, from the first write"),
            Action::Recover => write!(f, "list its periods again, which the catalog has lost, and keep {rule}"),
            Action::Adopt { expiring } => {
                write!(f, "adopt its data and keep {rule}; {expiring} documents expire at once")
            }
            Action::Change { from } => write!(f, "keep {rule}, not {from}"),
            Action::Shorten { from, expiring } => {
                write!(f, "keep {rule}, not {from}; {expiring} documents expire at once")
            }
            Action::Refuse(cause) => write!(f, "the rule is not used: {cause}"),
        }
    }
}

impl Roller {
    pub fn collections<'a>(&'a self, namespace: &'a Namespace) -> Collections<'a> {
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
            let listed = Collections::new(upstream, db).of_type("collection", true).await?;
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
        let Some(configured) = self.rule_for(&namespace) else { return Ok(None) };
        let (db, base, listed) =
            (self.collections(&namespace), namespace.collection(), self.catalog.layout(&namespace));
        let from = listed.as_ref().map(|layout| layout.coming_rule().clone());
        if listed.as_ref().is_some_and(|layout| configured.following(&layout.template, from.as_ref(), true) == from) {
            return Ok(None);
        }
        let stored = db.template(base).await?;
        let exists = stored.is_some();
        let can_roll = stored.as_ref().is_none_or(Template::can_roll);
        // The catalog's template has a parked TTL index as the application made it.
        let template = listed.as_ref().map_or(stored.unwrap_or_default(), |layout| layout.template.clone());
        let has_data = listed.as_ref().is_some_and(|layout| !layout.is_base_only())
            || (exists && can_roll && db.has_match(base, Doc::EMPTY).await?);
        let Some(rule) =
            configured.following(&template, from.as_ref(), has_data).filter(|rule| Some(rule) != from.as_ref())
        else {
            return Ok(None);
        };
        let layout = match listed {
            Some(layout) => layout,
            None => self.catalog.new_layout(&namespace, &rule, template).await.into(),
        };

        let (mut expiring, now) = (0, self.catalog.upstream.now());
        if let Some(expired) = rule.expired(rule.cutoff(now)).filter(|_| count && has_data) {
            let routing = Routing::new(layout.clone(), now);
            for period in &layout.periods {
                let filter = if from.is_some() { routing.live(period, expired.as_doc()) } else { expired.clone() };
                expiring += db.count(&period.name, filter.as_doc()).await?;
            }
        }
        let action = match from {
            _ if !can_roll => {
                Action::Refuse("views and capped, time-series and encrypted collections do not roll".into())
            }
            None if exists && self.recovered(&layout).await?.is_some() => Action::Recover,
            None if has_data => Action::Adopt { expiring },
            None => Action::Start,
            Some(from) => match rule.shift_from(&from, has_data) {
                Shift::Impossible(key) => Action::Refuse(format!(
                    "{key} cannot change while there are data; run `mongoroll unroll {namespace}`, then `mongoroll apply` \
                     with the new rule"
                )),
                Shift::Risky => Action::Shorten { from, expiring },
                Shift::Safe => Action::Change { from },
            },
        };
        Ok(Some(Proposal { namespace, action, rule }))
    }
}
