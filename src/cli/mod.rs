//! The command line.

mod advise;
mod apply;
mod archive;
mod arguments;
mod clock;
mod exit;
mod logging;
mod operate;
mod output;
mod serve;
mod status;
mod values;

use std::{path::Path, process::ExitCode, sync::Arc};

use anyhow::{Context, Result};
use clap::Parser;
use tokio::runtime::Builder;

use self::{
    arguments::{Cli, Command, DEFAULT_CONFIG},
    exit::BadConfig,
};
use crate::{catalog::Catalog, config::Config, roller::Roller, upstream::Upstream};

pub fn main() -> ExitCode {
    let Cli { config, log_format, command } = Cli::parse();
    log_format.install(matches!(command, Command::Serve));
    let Err(error) = run(&config, command) else { return ExitCode::SUCCESS };
    log_format.report(&error);
    exit::code_of(&error)
}

fn run(path: &Path, command: Command) -> Result<()> {
    let load = || Config::load(path).map_err(BadConfig);
    match command {
        Command::Serve => {
            let config = load()?;
            block_on(config.threads, async { serve::serve(path, &config, upstream(&config).await?).await })
        }
        Command::Check => with_roller(&load()?, async |roller| apply::check(roller).await),
        Command::Apply { upgrade: true, .. } => {
            with_roller(&load()?, async |roller| apply::upgrade(&roller.catalog).await)
        }
        Command::Apply { yes, .. } => with_roller(&load()?, async |roller| apply::apply(roller, yes).await),
        Command::Status(arguments) => {
            // It shows the catalog and needs no rules, so the environment is config enough.
            let has_no_file = path == Path::new(DEFAULT_CONFIG) && !path.exists();
            let config = if has_no_file {
                Config::parse("", |name| std::env::var(name).ok()).map_err(BadConfig)
            } else {
                load()
            };
            with_roller(&config?, async |roller| status::run(roller, arguments).await)
        }
        Command::Operate(command) => with_roller(&load()?, async |roller| operate::run(roller, command).await),
        Command::AcceptClock(consent) => {
            with_roller(&load()?, async |roller| clock::accept(&roller.catalog, consent).await)
        }
        Command::Advise(arguments) => block_on(1, advise::run(arguments)),
        Command::Archive(arguments) => tokio::runtime::Runtime::new()?.block_on(archive::run(path, arguments)),
        Command::Completions { shell } => output::print(&arguments::completions(shell)).map(drop),
    }
}

fn block_on(threads: usize, work: impl Future<Output = Result<()>>) -> Result<()> {
    let mut runtime = if threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    runtime.worker_threads(threads).enable_all().build()?.block_on(work)
}

fn with_roller(config: &Config, work: impl AsyncFnOnce(&Arc<Roller>) -> Result<()>) -> Result<()> {
    block_on(config.threads, async { work(&connect(config, upstream(config).await?).await?).await })
}

async fn upstream(config: &Config) -> Result<Arc<Upstream>> {
    Ok(Arc::new(Upstream::new(&config.upstream, config.max_clock_skew()).await.map_err(BadConfig)?))
}

async fn connect(config: &Config, upstream: Arc<Upstream>) -> Result<Arc<Roller>> {
    let catalog = Catalog::open(upstream, &config.catalog, config.lease()).await.context("cannot read the catalog")?;
    Ok(Roller::new(catalog, config.rules.clone()))
}

/// Runs `work` under a lease, and gives the lease up afterwards.
async fn leased(catalog: &Arc<Catalog>, work: impl Future<Output = Result<()>>) -> Result<()> {
    let outcome = tokio::select! { outcome = work => outcome, fatal = catalog.clone().keep_lease() => Err(fatal) };
    // If the database is away, the lease runs out by itself.
    tokio::time::timeout(std::time::Duration::from_secs(2), catalog.resign()).await.ok();
    outcome
}
