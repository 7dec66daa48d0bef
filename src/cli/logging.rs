//! The log, as text or as one JSON object a line.

use std::io::{self, IsTerminal, Write, stderr};

use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// Writes each log entry to standard error as one line, so that a line break in a name cannot forge another entry.
struct OneLine;

impl Write for OneLine {
    fn write(&mut self, entry: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(entry).trim_end().replace('\n', r"\n").replace('\r', r"\r") + "\n";
        stderr().write_all(line.as_bytes()).map(|()| entry.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl LogFormat {
    /// A subcommand that ends by itself logs only what is wrong.
    pub fn install(self, is_serving: bool) {
        let level = if is_serving { "mongoroll=info" } else { "mongoroll=warn" };
        let filter = EnvFilter::try_from_env("MONGOROLL_LOG").unwrap_or_else(|_| level.into());
        let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(|| OneLine);
        match self {
            LogFormat::Text => log.with_ansi(stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none()).init(),
            LogFormat::Json => log.json().flatten_event(true).init(),
        }
    }

    /// Prints the error that ends the process.
    pub fn report(self, message: &str) {
        match self {
            LogFormat::Json if tracing::enabled!(tracing::Level::ERROR) => tracing::error!("{message}"),
            _ => eprintln!("mongoroll: {message}"),
        }
    }
}
