//! Asking before data are put at risk.

use std::io::{IsTerminal, Write};

use anyhow::{Result, ensure};

use crate::model::Rule;

/// What becomes of the expired documents under these rules. It follows "will be".
pub fn fate<'a>(rules: impl Iterator<Item = &'a Rule>) -> &'static str {
    let archives: Vec<_> = rules.map(|rule| rule.archive.is_some()).collect();
    match (archives.contains(&true), archives.contains(&false)) {
        (false, _) => "deleted for good",
        (true, false) => "archived, and then deleted from the database",
        (true, true) => "deleted from the database, and kept only where a rule has an archive",
    }
}

#[derive(clap::Args)]
pub struct Consent {
    /// Do not ask first
    #[arg(long)]
    pub yes: bool,
}

impl Consent {
    /// Fails unless the operator agrees to `consequence`.
    pub async fn ask(&self, consequence: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        let can_ask = std::io::stdin().is_terminal();
        ensure!(can_ask, "{consequence}. Nothing was changed: there is no terminal to ask on, so pass --yes");
        print!("{consequence}. Type yes to go on: ");
        std::io::stdout().flush()?;
        // On a thread of its own, so that the lease is kept meanwhile.
        let answer =
            tokio::task::spawn_blocking(|| std::io::stdin().lines().next().transpose()).await??.unwrap_or_default();
        ensure!(answer.trim().eq_ignore_ascii_case("yes"), "the answer was not yes, so nothing was changed");
        Ok(())
    }
}
