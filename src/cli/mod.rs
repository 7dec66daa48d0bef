//! The command line.

mod advise;
mod apply;
mod archive;
mod arguments;
mod connect;
mod exit;
mod failure;
mod logging;
mod operate;
mod output;
mod sample;
mod serve;
mod status;
mod values;

use std::{path::Path, process::ExitCode};

use anyhow::Result;
use clap::Parser;
use tokio::runtime::Builder;

use self::{
    arguments::{Cli, Command, DEFAULT_CONFIG},
    exit::BadConfig,
    operate::accept_clock,
};
use crate::{config::Config, roller::Roller};

pub fn main() -> ExitCode {
    let Cli { config, log_format, command } = Cli::parse();
    log_format.install(matches!(command, Command::Serve));
    let Err(error) = run(&config, command) else { return ExitCode::SUCCESS };
    log_format.report(&exit::message_of(&error));
    exit::code_of(&error)
}

fn run(path: &Path, command: Command) -> Result<()> {
    let load = || Config::load(path).map_err(BadConfig);
    match command {
        Command::Serve => {
            let config = load()?;
            block_on(config.threads, serve::serve(path, &config))
        }
        Command::Check { strict } => {
            let config = load()?;
            with_roller(&config, async |roller| apply::check(roller, &config, strict).await)
        }
        Command::Apply { upgrade: true, .. } => with_roller(&load()?, apply::upgrade),
        Command::Apply { yes, .. } => with_roller(&load()?, async |roller| apply::apply(roller, yes).await),
        Command::Status(arguments) => {
            // `status` needs no rules, so without a file the environment variables are enough.
            let has_no_file = path == Path::new(DEFAULT_CONFIG) && !path.exists();
            let from_environment = || Config::parse("", |name| std::env::var(name).ok()).map_err(BadConfig);
            let config = if has_no_file { from_environment()? } else { load()? };
            with_roller(&config, async |roller| status::run(roller, arguments).await)
        }
        Command::Operate(command) => with_roller(&load()?, async |roller| operate::run(roller, command).await),
        Command::AcceptClock(consent) => with_roller(&load()?, async |roller| accept_clock(roller, consent).await),
        Command::Advise(arguments) => block_on(1, advise::run(arguments)),
        Command::Archive(arguments) => tokio::runtime::Runtime::new()?.block_on(archive::run(path, arguments)),
        Command::Completions { shell } => output::print(&arguments::completions(shell)).map(drop),
    }
}

fn block_on(threads: usize, work: impl Future<Output = Result<()>>) -> Result<()> {
    let mut runtime = if threads == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    runtime.worker_threads(threads).enable_all().build()?.block_on(work)
}

fn with_roller(config: &Config, work: impl AsyncFnOnce(&Roller) -> Result<()>) -> Result<()> {
    block_on(config.threads, async { work(&*connect::roller(config, connect::upstream(config).await?).await?).await })
}
