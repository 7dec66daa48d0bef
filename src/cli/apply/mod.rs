//! `mongoroll check` and `mongoroll apply`.

mod clients;
mod rights;
mod upgrade;

use anyhow::{Result, ensure};

pub use self::upgrade::upgrade;
use super::operate::Consent;
use crate::{
    model::{Retention, Rule},
    plan::{
        maintenance::PATIENCE_IN_PERIODS,
        rules::{Action, Proposal},
    },
    roller::{Roller, rules},
};

/// Tells the operator how long an expired document can stay on disk.
fn on_disk(rule: &Rule) -> Option<String> {
    let (Retention::For(retention), period) = (rule.retention, rule.period) else { return None };
    let local = if rule.time_format.slack().1 > 0 { " + 36h" } else { "" };
    Some(format!(
        "Expired documents are hidden at once, and leave the disk within {period}{local}. One that arrives late or is \
         adopted can stay {retention} longer, and any {PATIENCE_IN_PERIODS} periods longer if very many around it are still live."
    ))
}

/// Prints what `apply` would do, and fails if it could not.
async fn show(roller: &Roller) -> Result<Vec<Proposal>> {
    rights::check(roller).await?;
    let proposals = rules::proposals(roller, true).await?;
    for proposal in &proposals {
        println!("{proposal}{}", if proposal.needs_apply() { " (needs `mongoroll apply`)" } else { "" });
        if !matches!(proposal.action, Action::Refuse(_)) {
            on_disk(&proposal.rule).inspect(|limit| println!("  {limit}"));
        }
    }
    if proposals.is_empty() {
        println!("The catalog matches the config.");
    }
    clients::show(&roller.catalog.upstream).await;
    Ok(proposals)
}

fn ensure_usable(proposals: &[Proposal]) -> Result<()> {
    ensure!(!proposals.iter().any(|proposal| matches!(proposal.action, Action::Refuse(_))), "a rule cannot be used");
    Ok(())
}

pub async fn check(roller: &Roller) -> Result<()> {
    ensure_usable(&show(roller).await?)
}

pub async fn apply(roller: &Roller, yes: bool) -> Result<()> {
    roller.catalog.upstream.ensure_trusted_clock()?;
    let proposals = show(roller).await?;
    if proposals.iter().any(Proposal::risks_data) {
        Consent { yes }.ask("Expired documents will be destroyed").await?;
    }
    super::connect::with_lease(&roller.catalog, async {
        roller.catalog.await_lease().await;
        for proposal in
            proposals.iter().filter(|proposal| !matches!(proposal.action, Action::Start | Action::Refuse(_)))
        {
            rules::apply(roller, proposal).await?;
            println!("{}: done", proposal.namespace);
        }
        Ok(())
    })
    .await?;
    ensure_usable(&proposals)
}
