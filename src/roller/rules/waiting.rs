//! The rules that are not in force for a collection, because they wait for `mongoroll apply` or cannot be used.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Configured, proposals, propose};
use crate::{
    model::{WaitReason, WaitingRule},
    plan::rules::{Action, Proposal},
    roller::Roller,
};

const RECHECKED_AFTER: Duration = Duration::from_secs(4);
const RECHECKED_AT_ONCE: usize = 5;

/// None for a collection that starts to roll by itself.
fn waiting_rule(proposal: Proposal) -> Option<WaitingRule> {
    let reason = match proposal.action {
        Action::Start => return None,
        Action::Adopt => WaitReason::Adopt,
        Action::Shorten => WaitReason::Shorten,
        Action::Refuse(cause) => WaitReason::Refused(cause),
        Action::Change | Action::Overrule | Action::Recover => WaitReason::Change,
    };
    Some(WaitingRule { namespace: proposal.namespace, rule: proposal.rule, reason })
}

/// Whether a proxy leaves `proposal` undone.
fn is_left(proposal: &Proposal) -> bool {
    proposal.needs_apply() || matches!(proposal.action, Action::Refuse(_))
}

impl Configured {
    /// Says that `proposal` is left undone.
    pub(super) fn report(&self, proposal: Proposal) {
        tracing::warn!("{}", proposal.warning());
        if let Some(waiting) = Some(proposal).filter(is_left).and_then(waiting_rule) {
            self.waiting.insert(waiting.namespace.clone(), (waiting, Instant::now()));
        }
    }

    /// The rules that were reported and are still not in force, by name.
    pub fn waiting(&self) -> Vec<WaitingRule> {
        self.waiting.retain(|_, (waiting, _)| !self.is_in_force(waiting));
        let mut all: Vec<_> = self.waiting.iter().map(|entry| entry.0.clone()).collect();
        all.sort_by_key(|waiting| waiting.namespace.clone());
        all
    }

    pub fn is_in_force(&self, waiting: &WaitingRule) -> bool {
        self.catalog.layout(&waiting.namespace).is_some_and(|layout| *layout.coming_rule() == waiting.rule)
    }
}

/// Looks again at the waiting rules that were checked longest ago, since their collections may have been dropped.
pub async fn recheck_waiting(roller: &Roller) -> Result<()> {
    let all = &roller.rules.waiting;
    let mut due: Vec<_> = all.iter().map(|entry| (entry.1, entry.key().clone())).collect();
    due.retain(|(checked, _)| checked.elapsed() >= RECHECKED_AFTER);
    due.sort();
    for (_, namespace) in due.into_iter().take(RECHECKED_AT_ONCE) {
        // One that cannot be checked must not stay first in line.
        all.alter(&namespace, |_, (waiting, _)| (waiting, Instant::now()));
        match propose(roller, namespace.clone(), false).await?.and_then(waiting_rule) {
            Some(waiting) => all.alter(&namespace, |_, (_, checked)| (waiting, checked)),
            None => drop(all.remove(&namespace)),
        }
    }
    Ok(())
}

/// What a proxy with this config would leave undone. It is for a subcommand, which has reported nothing.
pub async fn find_waiting(roller: &Roller) -> Result<Vec<WaitingRule>> {
    if roller.rules.load().is_empty() {
        return Ok(Vec::new());
    }
    Ok(proposals(roller, false).await?.into_iter().filter(is_left).filter_map(waiting_rule).collect())
}
