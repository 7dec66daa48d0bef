//! The subcommands and options, with their help and completions.

use std::path::PathBuf;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use super::{advise, archive, exit, logging::LogFormat, operate, status};

pub const DEFAULT_CONFIG: &str = "proxy.toml";

const EXAMPLES: &str = "\
Examples:
  mongoroll advise mongodb://127.0.0.1:27017 > proxy.toml   Find the TTL collections that would gain
  mongoroll check                                           See what that config would change
  mongoroll serve                                           Run the proxy; it prints where to connect
  mongoroll apply                                           Adopt collections that have data
  mongoroll status --watch                                  Watch periods come and go

Environment:
  MONGOROLL_UPSTREAM and the like override the config's top-level keys.
  MONGOROLL_LOG sets the log level, such as mongoroll=debug.";

/// A MongoDB proxy that expires data by dropping period collections, for unmodified applications
#[derive(Parser)]
#[command(version, after_help = format!("{EXAMPLES}\n\n{}", exit::help()))]
pub struct Cli {
    /// The config file
    #[arg(long, global = true, value_name = "FILE", env = "MONGOROLL_CONFIG", default_value = DEFAULT_CONFIG)]
    #[arg(help_heading = "Global options")]
    pub config: PathBuf,
    /// How to write the log, which goes to standard error
    #[arg(long, global = true, value_name = "FORMAT", env = "MONGOROLL_LOG_FORMAT", default_value = "text")]
    #[arg(help_heading = "Global options")]
    pub log_format: LogFormat,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the proxy
    #[command(after_help = "SIGHUP reloads the rules and the certificate. SIGTERM lets requests finish first.")]
    Serve,
    /// Show what the config would change, and warn of rules that do not fit the data
    Check {
        /// Fail if there is a warning
        #[arg(long)]
        strict: bool,
    },
    /// Make the config's changes, including those that put existing data at risk
    Apply {
        /// Do not ask first
        #[arg(long)]
        yes: bool,
        /// Instead, upgrade the catalog to this version's format. Older proxies can then no longer use it
        #[arg(long)]
        upgrade: bool,
    },
    /// Show each rolling collection and its periods
    Status(status::Arguments),
    /// List a database's TTL collections, say which would gain, and print a config for them
    Advise(advise::Arguments),
    #[command(flatten)]
    Operate(operate::Command),
    /// After the database's clock has jumped, confirm that it is correct, so that expiry goes on
    AcceptClock(operate::Consent),
    /// List, verify or restore archives, or erase documents from them
    Archive(archive::Arguments),
    /// Print completions for a shell
    #[command(after_help = "Example:\n  source <(mongoroll completions bash)")]
    Completions { shell: Shell },
}

pub fn completions(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "mongoroll", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}
