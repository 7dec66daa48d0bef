//! `mongoroll export`.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use futures_util::TryStreamExt;

use crate::{archive::Expired, cli::output::counted, doc, model::Namespace, plan::Routing, roller::Roller};

#[derive(clap::Args)]
pub struct Arguments {
    /// db.collection, whose expiry must be paused
    namespace: Namespace,
    /// A new file, such as expired.bson
    file: PathBuf,
}

pub async fn run(roller: &Roller, Arguments { namespace, file }: Arguments) -> Result<()> {
    let (layout, now) = (roller.rolling(&namespace)?, roller.catalog.upstream.now());
    ensure!(layout.is_halted(), "expiry could destroy documents meanwhile; run `mongoroll pause {namespace}` first");
    let routing = Routing::new(layout, now).without_zones();

    let mut output =
        BufWriter::new(File::create_new(&file).with_context(|| format!("cannot create {}", file.display()))?);
    let mut count = 0_u64;
    for Expired { name, contents, .. } in Expired::all(&routing) {
        let find = doc! { "find": name, "filter": contents.filter() };
        let mut rows = std::pin::pin!(roller.catalog.upstream.stream(namespace.db(), find).await?);
        while let Some(row) = rows.try_next().await? {
            output.write_all(contents.document(row.as_doc()).bytes())?;
            count += 1;
        }
    }
    output.into_inner()?.sync_all()?;
    println!("{namespace}: wrote {} to {}", counted(count, "expired document"), file.display());
    Ok(())
}
