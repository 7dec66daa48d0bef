//! The command line.

mod apply;
mod archive;
mod operate;
mod serve;
mod status;

use std::{io::IsTerminal, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use crate::{catalog::Catalog, config::Config, roller::Roller, upstream::Upstream};

/// A MongoDB proxy that expires data by dropping period collections, for unmodified applications.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// The config file
    #[arg(long, global = true, value_name = "FILE", default_value = "proxy.toml")]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the proxy
    Serve,
    /// Show what the config would change
    Check,
    /// Make those changes, including the ones that put existing data at risk
    Apply {
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
    /// Show each rolling collection and its periods
    Status {
        /// Print JSON instead of tables
        #[arg(long)]
        json: bool,
    },
    #[command(flatten)]
    Operate(operate::Command),
    /// List, verify or restore archives
    Archive(archive::Arguments),
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let level = if matches!(cli.command, Command::Serve) { "mongoroll=info" } else { "mongoroll=warn" };
    let filter = EnvFilter::try_from_env("MONGOROLL_LOG").unwrap_or_else(|_| level.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_target(false)
        .with_ansi(std::io::stderr().is_terminal())
        .with_writer(std::io::stderr)
        .init();
    match run(cli) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("mongoroll: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> Result<()> {
    if let Command::Archive(arguments) = cli.command {
        return tokio::runtime::Runtime::new()?.block_on(archive::run(&cli.config, arguments));
    }
    let config = Config::load(&cli.config)?;
    let mut runtime = match config.threads {
        1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    runtime.worker_threads(config.threads).enable_all().build()?.block_on(async {
        let upstream = Arc::new(Upstream::new(&config.upstream).await?);
        match cli.command {
            Command::Serve => serve::serve(&cli.config, &config, upstream).await,
            Command::Archive(_) => unreachable!(),
            Command::Operate(command) => operate::run(&connect(&config, upstream).await?, command).await,
            Command::Check => apply::check(&*connect(&config, upstream).await?).await,
            Command::Apply { yes } => apply::apply(&*connect(&config, upstream).await?, yes).await,
            Command::Status { json } => status::status(&connect(&config, upstream).await?.catalog, json).await,
        }
    })
}

async fn connect(config: &Config, upstream: Arc<Upstream>) -> Result<Arc<Roller>> {
    let catalog = Catalog::open(upstream, &config.catalog, config.lease()).await.context("cannot read the catalog")?;
    catalog.upstream.check_supported().await?;
    Ok(Roller::new(catalog, config.rules.clone()))
}

/// Runs `work` under a lease, and gives the lease up afterwards.
async fn leased(catalog: &Arc<Catalog>, work: impl Future<Output = Result<()>>) -> Result<()> {
    let outcome = tokio::select! { outcome = work => outcome, fatal = catalog.clone().keep_lease() => Err(fatal) };
    // If the database is away, the lease runs out by itself.
    tokio::time::timeout(std::time::Duration::from_secs(2), catalog.resign()).await.ok();
    outcome
}
