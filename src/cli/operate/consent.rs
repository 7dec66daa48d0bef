//! Asking before data are put at risk.

use std::io::{IsTerminal, Write};

use anyhow::{Result, ensure};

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
        ensure!(answer.trim().eq_ignore_ascii_case("yes"), "nothing was changed");
        Ok(())
    }
}
