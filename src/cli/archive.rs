//! `mongoroll archive`.

use std::path::Path;

use anyhow::Result;

#[derive(clap::Args)]
pub struct Arguments {}

pub async fn run(_config: &Path, _arguments: Arguments) -> Result<()> {
    anyhow::bail!("not built yet")
}
