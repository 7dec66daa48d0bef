//! `mongoroll check` and `mongoroll apply`.

use std::io::{IsTerminal, Write};

use anyhow::{Result, ensure};

use crate::roller::{Action, Proposal, Roller};

async fn show(roller: &Roller) -> Result<Vec<Proposal>> {
    let proposals = roller.proposals(true).await?;
    for proposal in &proposals {
        println!("{proposal}{}", if proposal.needs_apply() { " (needs `mongoroll apply`)" } else { "" });
    }
    if proposals.is_empty() {
        println!("The catalog matches the config.");
    }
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
    let proposals = show(roller).await?;
    if !yes && proposals.iter().any(Proposal::needs_apply) {
        ensure!(std::io::stdin().is_terminal(), "nothing was changed: there is no terminal to ask on, so pass --yes");
        print!("Expired documents will be destroyed. Type yes to go on: ");
        std::io::stdout().flush()?;
        let mut answer = String::new();
        std::io::stdin().read_line(&mut answer)?;
        ensure!(answer.trim().eq_ignore_ascii_case("yes"), "nothing was changed");
    }
    super::leased(&roller.catalog, async {
        roller.catalog.await_lease().await;
        for proposal in
            proposals.iter().filter(|proposal| !matches!(proposal.action, Action::Start | Action::Refuse(_)))
        {
            roller.apply(proposal).await?;
            println!("{}: done", proposal.namespace);
        }
        Ok(())
    })
    .await?;
    ensure_usable(&proposals)
}
