//! `mongoroll status`.

use std::{io::IsTerminal, time::Duration};

use anyhow::{Result, ensure};
use futures_util::TryFutureExt;
use serde::Serialize;

use super::output::{print, table, tame};
use crate::{
    admin::status::{COLUMNS, Collection, Proxy, Sizes, Time, format_notice, live_proxies, units},
    model::Format,
    roller::Roller,
};

const WATCH_PAUSE: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  mongoroll status app.events --watch
  mongoroll status --json | jq '.collections[] | {namespace, disk_bytes}'

With MONGOROLL_UPSTREAM set, it needs no config file.")]
pub struct Arguments {
    /// Show only this collection, or this database's
    namespace: Option<String>,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    /// Show it again every two seconds; with --json, one object a line
    #[arg(long)]
    watch: bool,
}

#[derive(Serialize)]
struct Status<'a> {
    now: Time,
    format: Format,
    proxies: Vec<Proxy>,
    collections: Vec<Collection<'a>>,
}

pub async fn run(roller: &Roller, arguments: Arguments) -> Result<()> {
    let sizes = Sizes::default();
    let clear = if arguments.watch && !arguments.json && std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
    let mut text = report(roller, &sizes, &arguments).await?;
    while print(&format!("{clear}{text}\n"))? && arguments.watch {
        text = loop {
            tokio::time::sleep(WATCH_PAUSE).await;
            let again = roller.catalog.refresh().and_then(|_| report(roller, &sizes, &arguments));
            // A failure does not end the watch, since an election may be just what the operator is watching.
            match again.await {
                Ok(text) => break text,
                Err(error) => tracing::warn!("cannot read the status: {error:#}"),
            }
        };
    }
    Ok(())
}

async fn report(roller: &Roller, sizes: &Sizes, arguments: &Arguments) -> Result<String> {
    let (catalog, notices) = (&roller.catalog, roller.rules.notices().await?);
    let mut layouts: Vec<_> = catalog.snapshot().layouts().cloned().collect();
    if let Some(wanted) = arguments.namespace.as_deref() {
        layouts.retain(|layout| [layout.namespace.as_str(), layout.namespace.db()].contains(&wanted));
        let is_found = !layouts.is_empty();
        ensure!(is_found || arguments.watch, "nothing named {wanted} rolls; `mongoroll status` lists what does");
    }
    layouts.sort_by_key(|layout| layout.namespace.clone());
    sizes.refresh(&catalog.upstream, &layouts, usize::MAX).await?;
    let (proxies, now) = (live_proxies(catalog).await?, catalog.upstream.now());
    let collections = layouts.iter().map(|layout| Collection::new(layout, &catalog.clock(), sizes, &notices)).collect();
    let status = Status { now: Time(now), format: catalog.snapshot().format(), proxies, collections };
    Ok(match (arguments.json, arguments.watch) {
        (true, true) => serde_json::to_string(&status)?,
        (true, false) => serde_json::to_string_pretty(&status)?,
        (false, _) => tables(&status),
    })
}

fn tables(Status { now, format, proxies, collections }: &Status) -> String {
    let mut lines = Vec::new();
    for collection in collections {
        lines.push(tame(&format!("{} keeps {}", collection.namespace, collection.rule)));
        lines.extend(collection.size.map(|size| {
            format!("Documents: {}. On disk: {}.", units::count(size.documents), units::bytes(size.disk_bytes))
        }));
        lines.extend(collection.adjustments(now.0));
        lines.extend(collection.notices().iter().map(|notice| format!("! {}", tame(notice))));
        lines.extend([table(COLUMNS, collection.rows(now.0)), String::new()]);
    }
    lines.extend(format_notice(*format).map(|notice| format!("! {notice}")));
    lines.push(format!("Rolling collections: {}. Live proxies: {}. {now} UTC.", collections.len(), proxies.len()));
    lines.join("\n")
}
