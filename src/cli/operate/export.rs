//! `mongoroll export`.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;

use super::namespace;
use crate::{
    doc,
    roller::Roller,
    route::{Contents, Namespace},
};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_parser = namespace)]
    namespace: Namespace,
    /// A new file, such as expired.bson
    file: PathBuf,
}

pub async fn run(roller: &Roller, Arguments { namespace, file }: Arguments) -> Result<()> {
    let (layout, now) = (roller.rolling(&namespace)?, roller.catalog.upstream.now());
    ensure!(layout.is_halted(), "expiry could destroy documents meanwhile; run `mongoroll pause {namespace}` first");
    let periods =
        layout.periods.iter().map(|period| (&period.name, layout.rule.expired(layout.cutoff(period, now)), false));
    // A retired period's live documents are copies of those that were carried on.
    let retired = layout.leftovers.iter().filter(|left| left.has_expired());
    let retired = retired.map(|left| (&left.name, layout.rule.expired(layout.rule.cutoff(now)), left.was_aside));
    // Last, so that it has what is set aside meanwhile.
    let aside = layout.aside.iter().map(|aside| (&aside.name, None, true));

    let mut output =
        BufWriter::new(File::create_new(&file).with_context(|| format!("cannot create {}", file.display()))?);
    let mut count = 0_u64;
    for (name, expired, is_aside) in
        retired.chain(periods).chain(aside).filter(|(_, expired, is_aside)| expired.is_some() || *is_aside)
    {
        let find = doc! { "find": name, "filter": expired.filter(|_| !is_aside) };
        let mut rows = std::pin::pin!(roller.catalog.upstream.stream(namespace.db(), find).await?);
        while let Some(row) = rows.try_next().await? {
            let document = row.as_doc().doc(Contents::SET_ASIDE).filter(|_| is_aside).unwrap_or(row.as_doc());
            output.write_all(document.bytes())?;
            count += 1;
        }
    }
    output.into_inner()?.sync_all()?;
    println!("{namespace}: wrote {count} expired documents to {}", file.display());
    Ok(())
}
