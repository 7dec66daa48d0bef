//! From the config to the catalog: starting collections, and changing their rules.

mod apply;
mod propose;
mod waiting;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use arc_swap::ArcSwap;
use dashmap::DashMap;

pub use self::{
    apply::{apply, reconcile, start},
    propose::{proposals, propose},
    waiting::{find_waiting, recheck_waiting},
};
use crate::{
    catalog::{Catalog, Mark},
    config::Rules,
    model::{Namespace, Rule, WaitingRule},
    plan::rules::differing_rule,
};

/// How long a collection that could not start by itself is served as it is before the next try.
const DECLINED_FOR: Duration = Duration::from_secs(30);

/// This proxy's own rules, and what it remembers of those that are not in force.
pub struct Configured {
    catalog: Arc<Catalog>,
    rules: ArcSwap<Rules>,
    /// Collections that match a rule but could not start by themselves, and when that was found.
    declined: DashMap<Namespace, Instant>,
    /// Rules that are not in force, and when that was last checked.
    waiting: DashMap<Namespace, (WaitingRule, Instant)>,
}

impl Configured {
    pub fn new(catalog: Arc<Catalog>, rules: Rules) -> Self {
        Configured { catalog, rules: ArcSwap::from_pointee(rules), declined: DashMap::new(), waiting: DashMap::new() }
    }

    pub fn load(&self) -> Arc<Rules> {
        self.rules.load_full()
    }

    pub fn replace(&self, rules: Rules) {
        self.rules.store(Arc::new(rules));
        self.declined.clear();
        self.waiting.clear();
    }

    /// The rule for `namespace`. No rule matches a period, or the catalog itself.
    pub fn rule_for(&self, namespace: &Namespace) -> Option<Rule> {
        let is_ours = || namespace.db() == self.catalog.name() || self.catalog.snapshot().owner_of(namespace).is_some();
        self.rules.load().find(namespace).filter(|_| !is_ours()).cloned()
    }

    /// Whether a write to `namespace`, which is not in the catalog, should try to [`start`] it.
    pub fn may_start(&self, namespace: &Namespace) -> bool {
        self.rule_for(namespace).is_some() && self.declined.get(namespace).is_none_or(|at| at.elapsed() > DECLINED_FOR)
    }

    /// Notes that `namespace` could not start. Says whether that is news.
    fn decline(&self, namespace: &Namespace) -> bool {
        self.catalog.layout(namespace).is_none() && self.declined.insert(namespace.clone(), Instant::now()).is_none()
    }

    /// Lets these collections try again, since they may have lost their data or gained a TTL index.
    pub fn reconsider(&self, is_meant: impl Fn(&Namespace) -> bool) {
        self.declined.retain(|declined, _| !is_meant(declined));
    }

    /// The collections whose rule `apply` has set, and for which this config asks for another.
    pub async fn overruled(&self) -> Result<HashMap<Namespace, Rule>> {
        let mut overruled = HashMap::new();
        for layout in self.catalog.snapshot().layouts() {
            if let Some(wanted) = self.rule_for(&layout.namespace).and_then(|rule| differing_rule(&rule, layout))
                && self.catalog.has_mark(Mark::AppliedRule, &layout.namespace).await?
            {
                overruled.insert(layout.namespace.clone(), wanted);
            }
        }
        Ok(overruled)
    }
}
