//! `mongoroll check` and `mongoroll apply`.

mod preflight;

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{
    connect::{once_leased, prove_if_possible},
    operate::Consent,
};
use crate::{
    model::{Format, Retention, Rule},
    plan::{
        maintenance::PATIENCE_IN_PERIODS,
        rules::{Action, Proposal},
    },
    roller::{Roller, rules},
};

/// Tells the operator how long an expired document can stay on disk.
fn on_disk(rule: &Rule) -> Option<String> {
    let (Some(Retention::For(retention)), period) =
        (rule.retentions().filter(|kept| *kept != Retention::Forever).last(), rule.period)
    else {
        return None;
    };
    let local = if rule.time_format.slack().1 > 0 { " + 36h" } else { "" };
    Some(format!(
        "Expired documents are hidden at once, and leave the disk within {period}{local}. One that arrives late or is \
         adopted can stay {retention} longer, and any {PATIENCE_IN_PERIODS} periods longer if very many around it are still live."
    ))
}

/// Prints what `apply` would do, and fails if it could not.
async fn show(roller: &Roller) -> Result<Vec<Proposal>> {
    preflight::check_rights(roller).await?;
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
    preflight::show_clients(&roller.catalog.upstream).await;
    Ok(proposals)
}

fn ensure_usable(proposals: &[Proposal]) -> Result<()> {
    ensure!(!proposals.iter().any(|proposal| matches!(proposal.action, Action::Refuse(_))), "a rule cannot be used");
    Ok(())
}

pub async fn check(roller: &Roller) -> Result<()> {
    prove_if_possible(&roller.catalog).await?;
    ensure_usable(&show(roller).await?)
}

pub async fn apply(roller: &Roller, yes: bool) -> Result<()> {
    roller.catalog.upstream.ensure_trusted_clock()?;
    let proposals = show(roller).await?;
    if proposals.iter().any(Proposal::risks_data) {
        Consent { yes }.ask("Expired documents will be destroyed").await?;
    }
    let is_to_do = |proposal: &&Proposal| !matches!(proposal.action, Action::Start | Action::Refuse(_));
    let work = async {
        for proposal in proposals.iter().filter(is_to_do) {
            rules::apply(roller, proposal).await?;
            println!("{}: done", proposal.namespace);
        }
        Ok(())
    };
    once_leased(&roller.catalog, work).await?;
    ensure_usable(&proposals)
}

pub async fn upgrade(Roller { catalog, .. }: &Roller) -> Result<()> {
    catalog.begin_upgrade().await?;
    if !catalog.complete_upgrade().await? {
        println!("Waiting for the lease of an older proxy to end.");
        while !catalog.complete_upgrade().await? {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
    println!("The catalog has {}. Older proxies can no longer use it.", Format::NEWEST);
    Ok(())
}
