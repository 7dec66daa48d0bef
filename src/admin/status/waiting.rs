//! The rules that are not in force, and what each would expire if it were.

use std::time::{Duration, Instant};

use anyhow::Result;
use dashmap::DashMap;
use serde::Serialize;

use super::sample::{Estimate, Sample};
use crate::{
    catalog::Catalog,
    model::{Namespace, Period, Rule, WaitReason, WaitingRule},
    upstream::refusal_of,
    value::path,
};

const ESTIMATE_LIFE: Duration = Duration::from_secs(30);

#[derive(Serialize)]
pub struct Waiting<'a> {
    pub namespace: &'a Namespace,
    pub rule: &'a Rule,
    /// False if `mongoroll apply` would refuse the rule.
    pub needs_apply: bool,
    /// The live documents that the rule would expire at once.
    pub expiring: Option<Estimate>,
    /// The reason and the way out.
    pub message: String,
}

/// The latest estimate for each collection, with the rule and the time for which it was made.
#[derive(Default)]
pub struct Expiring(DashMap<Namespace, (Rule, Instant, Option<Estimate>)>);

fn may_expire(waiting: &WaitingRule) -> bool {
    matches!(waiting.reason, WaitReason::Adopt | WaitReason::Shorten)
}

impl Expiring {
    /// Makes the estimates for `all` that are missing or old.
    pub async fn refresh(&self, catalog: &Catalog, all: &[WaitingRule]) -> Result<()> {
        self.0.retain(|_, (_, taken, _)| taken.elapsed() < ESTIMATE_LIFE);
        for waiting in all.iter().filter(|waiting| may_expire(waiting) && self.known(waiting).is_none()) {
            let estimate = match estimate(catalog, waiting).await {
                Err(error) if refusal_of(&error).is_some() => None,
                estimate => Some(estimate?),
            };
            self.0.insert(waiting.namespace.clone(), (waiting.rule.clone(), Instant::now(), estimate));
        }
        Ok(())
    }

    fn known(&self, waiting: &WaitingRule) -> Option<Option<Estimate>> {
        self.0.get(&waiting.namespace).filter(|known| known.0 == waiting.rule).map(|known| known.2)
    }

    pub fn describe<'a>(&self, waiting: &'a WaitingRule) -> Waiting<'a> {
        let WaitingRule { namespace, rule, reason } = waiting;
        let expiring = self.known(waiting).flatten().filter(|_| may_expire(waiting));
        let beyond = if rule.max_size.is_some() { ", and then the oldest periods beyond `max_size`" } else { "" };
        let loss = match expiring {
            Some(expiring) => format!("That would expire {expiring} at once{beyond}."),
            None => "`mongoroll check` counts what that would expire.".into(),
        };
        let asked = format!("The config asks to keep {rule}.");
        let message = match reason {
            WaitReason::Adopt => {
                format!("{asked} The collection has data, so it does not roll until you run `mongoroll apply`. {loss}")
            }
            WaitReason::Shorten => format!("{asked} The present rule stays until you run `mongoroll apply`. {loss}"),
            WaitReason::Change => {
                format!("{asked} The present rule stays until you run `mongoroll apply`. Nothing would expire sooner.")
            }
            WaitReason::Refused(cause) => {
                format!("Its rule is not used: {cause}. Remove that cause, or change the config.")
            }
        };
        Waiting { namespace, rule, needs_apply: waiting.needs_apply(), expiring, message }
    }
}

async fn estimate(catalog: &Catalog, WaitingRule { namespace, rule, .. }: &WaitingRule) -> Result<Estimate> {
    let (upstream, layout, base) = (&catalog.upstream, catalog.layout(namespace), [Period::base(namespace)]);
    let (now, mut parts) = (upstream.now(), Vec::new());
    for period in layout.as_ref().map_or(&base[..], |layout| &layout.periods[..]) {
        let present = layout.as_ref().map(|layout| (&layout.rule, layout.cutoff(period, now)));
        let present_paths: Vec<_> = present.iter().flat_map(|(rule, cutoff)| rule.paths_at(*cutoff)).collect();
        let fields = path::projection(rule.expiry_paths().chain(present_paths));
        let size = upstream.size_of(namespace.db(), &period.name).await?;
        let sample = Sample::draw(upstream, namespace.db(), &period.name, size, fields).await?;
        parts.push(sample.estimate(|doc| {
            present.is_none_or(|(rule, cutoff)| rule.is_live(doc, cutoff)) && !rule.is_live(doc, rule.cutoff(now))
        }));
    }
    Ok(parts.into_iter().sum())
}
