//! `mongoroll unroll`.

use std::cell::RefCell;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

use super::{Consent, fate};
use crate::{
    model::Namespace,
    roller::{Progress, Roller, Unroller, Wait},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// db.collection
    namespace: Namespace,
    /// The most documents to move in a second. It must exceed what the application inserts
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..))]
    rate: u32,
    /// Give up an unroll that was interrupted, so that the collection rolls again
    #[arg(long)]
    cancel: bool,
    #[command(flatten)]
    consent: Consent,
}

fn explain(wait: Wait, namespace: &Namespace) -> String {
    match wait {
        Wait::Readers => format!(
            "Waiting for the open cursors and transactions on {namespace} to end, or for a dead proxy's lease to run out."
        ),
        Wait::Archive => format!(
            "Waiting for a proxy to archive the expired documents of {namespace}. One must be running. If this takes \
             long, `mongoroll status {namespace}` says why."
        ),
    }
}

pub async fn run(roller: &Roller, Arguments { namespace, rate, cancel, consent }: Arguments) -> Result<()> {
    let layout = roller.rolling(&namespace)?;
    if cancel {
        Unroller { roller, namespace: &namespace, report: &|_| {} }.cancel().await?;
        println!("{namespace} goes on rolling.");
        return Ok(());
    }
    let fate = fate([&layout.rule].into_iter());
    consent.ask(&format!("{namespace} will become a plain collection. Its expired documents will be {fate}")).await?;
    let mut documents = 0;
    for period in layout.periods.iter().filter(|period| !layout.is_base(period)) {
        documents += roller.collections(&namespace).estimate(&period.name).await?.unsigned_abs();
    }
    let style = ProgressStyle::with_template("{wide_bar} {human_pos} of {human_len}, {eta} left")?;
    let bar = ProgressBar::new(documents).with_style(style);
    let told = RefCell::new(Vec::new());
    let report = |progress| match progress {
        Progress::Moved(count) => bar.inc(count as u64),
        Progress::Waiting(wait) if told.borrow().contains(&wait) => {}
        Progress::Waiting(wait) => {
            told.borrow_mut().push(wait);
            bar.suspend(|| eprintln!("{}", explain(wait, &namespace)));
        }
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
