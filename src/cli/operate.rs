//! The subcommands that change a rolling collection by hand.

use anyhow::Result;

use crate::roller::Roller;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Stop all destruction, on every proxy
    Pause,
}

pub async fn run(_roller: &std::sync::Arc<Roller>, _command: Command) -> Result<()> {
    anyhow::bail!("not built yet")
}
