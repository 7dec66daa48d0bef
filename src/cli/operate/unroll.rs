//! `mongoroll unroll`.

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

use super::Consent;
use crate::{
    model::Namespace,
    roller::{Progress, Roller, Unroller},
};

#[derive(clap::Args)]
pub struct Arguments {
    namespace: Namespace,
    /// The most documents to move in a second; more than the application inserts
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
    /// Let a collection whose unroll was interrupted roll on
    #[arg(long)]
    cancel: bool,
    #[command(flatten)]
    consent: Consent,
}

pub async fn run(roller: &Roller, Arguments { namespace, rate, cancel, consent }: Arguments) -> Result<()> {
    let layout = roller.rolling(&namespace)?;
    if cancel {
        Unroller { roller, namespace: &namespace, report: &|_| {} }.cancel().await?;
        println!("{namespace}: rolls on");
        return Ok(());
    }
    let effect = format!("{namespace} will become a plain collection, and what has expired in it will be destroyed");
    consent.ask(&effect).await?;
    let mut documents = 0;
    for period in layout.periods.iter().filter(|period| !layout.is_base(period)) {
        documents += roller.collections(&namespace).estimate(&period.name).await?.unsigned_abs();
    }
    let style = ProgressStyle::with_template("{wide_bar} {human_pos} of {human_len}, {eta} left {msg}")?;
    let bar = ProgressBar::new(documents).with_style(style);
    let report = |progress| match progress {
        Progress::Moved(count) => {
            bar.set_message("");
            bar.inc(count as u64);
        }
        Progress::Waiting => bar.set_message("(waiting for a cursor, a transaction or the archive)"),
    };
    let has_ttl = Unroller { roller, namespace: &namespace, report: &report }.run(rate).await?;
    bar.finish_and_clear();
    let expiry = match layout.rule.keeps_forever() {
        _ if has_ttl => format!("a TTL index on {}", layout.rule.time_field),
        true => "no expiry".to_owned(),
        false => "no expiry, since no TTL index can do what its rule did".to_owned(),
    };
    println!("{namespace} is a plain collection with {expiry}. Take its rule out of the config.");
    Ok(())
}
