//! From the config to the catalog: what a rule would change, and whether that needs `apply`.

use std::{
    collections::{BTreeSet, HashMap},
    fmt,
};

use anyhow::Result;

use super::{Roller, collections::Collections, schema::search};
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
    /// The same, but `apply` has set the rule that is in force, so the config may be an outdated one.
    Overrule {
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
    /// Whether it waits for an operator.
    pub fn needs_apply(&self) -> bool {
        self.risks_data() || matches!(self.action, Action::Overrule { .. })
    }

    pub fn risks_data(&self) -> bool {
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
            Action::Change { from } | Action::Overrule { from } => write!(f, "keep {rule}, not {from}"),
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

    /// Why search keeps an existing collection from rolling, if it does.
    async fn search_obstacle(&self, namespace: &Namespace) -> Option<String> {
        match search::indexes_of(&self.catalog.upstream, namespace).await {
            Ok(names) if names.is_empty() => None,
            Ok(names) => Some(format!(
                "it has Atlas Search indexes ({}), which would see no period; drop them, or take the rule out",
                names.join(", ")
            )),
            Err(error) => Some(format!("it may have Atlas Search indexes, which cannot be listed: {error:#}")),
        }
    }

    /// What an operator should know of each collection's definition: conflicts, and a config that `apply` overrules.
    pub async fn notices(&self) -> Result<HashMap<Namespace, Vec<String>>> {
        let conflicts = self.catalog.schema_conflicts().await?.into_iter();
        let mut notices: HashMap<_, _> = conflicts.map(|(namespace, found)| (namespace, found.notices())).collect();
        for layout in self.catalog.snapshot().layouts() {
            let (namespace, current) = (&layout.namespace, layout.coming_rule());
            let wanted =
                self.rule_for(namespace).and_then(|rule| rule.following(&layout.template, Some(current), true));
            if let Some(wanted) = wanted.filter(|wanted| wanted != current)
                && self.catalog.is_rule_applied(namespace).await?
            {
                notices.entry(namespace.clone()).or_default().push(format!(
                    "The config asks to keep {wanted}. The rule that `mongoroll apply` set stays until it is run again."
                ));
            }
        }
        Ok(notices)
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
            None => match if exists { self.search_obstacle(&namespace).await } else { None } {
                Some(cause) => Action::Refuse(cause),
                None if has_data => Action::Adopt { expiring },
                None => Action::Start,
            },
            Some(from) => match rule.shift_from(&from, has_data) {
                Shift::Impossible(key) => Action::Refuse(format!(
                    "{key} cannot change while there are data; run `mongoroll unroll {namespace}`, then `mongoroll apply` \
                     with the new rule"
                )),
                Shift::Risky => Action::Shorten { from, expiring },
                Shift::Safe if self.catalog.is_rule_applied(&namespace).await? => Action::Overrule { from },
                Shift::Safe => Action::Change { from },
            },
        };
        Ok(Some(Proposal { namespace, action, rule }))
    }
}
