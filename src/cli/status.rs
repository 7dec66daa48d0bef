//! `mongoroll status`.

use std::{
    io::IsTerminal,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde::Serialize;

use super::output::{print, table, tame};
use crate::{
    admin::status::{COLUMNS, Collection, Expiring, Overview, Pace, Proxy, Sizes, Time, Waiting, loaded_rules, units},
    model::{Format, LoadedRule, Namespace, WaitingRule},
    roller::{Roller, rules},
    value::Millis,
};

const WATCH_PAUSE: Duration = Duration::from_secs(2);
/// How long `--watch` goes without comparing the config with the database, which lists its collections.
const COMPARISON_LIFE: Duration = Duration::from_secs(10);
/// Older figures are printed with their age.
const NOTABLE_AGE_SECONDS: i64 = 5;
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
    /// What concerns no one collection.
    notices: Vec<String>,
    proxies: &'a [Proxy],
    rules: Vec<LoadedRule>,
    waiting: Vec<Waiting<'a>>,
    collections: Vec<Collection<'a>>,
}

/// What `--watch` keeps from one report to the next.
#[derive(Default)]
struct Memory {
    sizes: Sizes,
    expiring: Expiring,
    /// The rules of this command's own config that are not in force, and when they were found.
    waiting: Vec<WaitingRule>,
    compared: Option<Instant>,
}

pub async fn run(roller: &Roller, arguments: Arguments) -> Result<()> {
    let mut memory = Memory::default();
    let clear = if arguments.watch && !arguments.json && std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
    let mut text = report(roller, &mut memory, &arguments).await?;
    while print(&format!("{clear}{text}\n"))? && arguments.watch {
        text = loop {
            tokio::time::sleep(WATCH_PAUSE).await;
            let again = async {
                roller.catalog.refresh().await?;
                report(roller, &mut memory, &arguments).await
            };
            // A failure does not end the watch, since an election may be just what the operator is watching.
            match again.await {
                Ok(text) => break text,
                Err(error) => tracing::warn!("cannot read the status: {error:#}"),
            }
        };
    }
    Ok(())
}

async fn report(roller: &Roller, memory: &mut Memory, arguments: &Arguments) -> Result<String> {
    if memory.compared.is_none_or(|at| at.elapsed() >= COMPARISON_LIFE) {
        let found = rules::find_waiting(roller).await;
        let found = found.inspect_err(|error| tracing::warn!("cannot compare the config with the database: {error:#}"));
        (memory.waiting, memory.compared) = (found.unwrap_or_default(), Some(Instant::now()));
    }
    let (catalog, overview) = (&roller.catalog, Overview::read(roller).await?.with_waiting(&memory.waiting));
    let mut layouts: Vec<_> = catalog.snapshot().layouts().cloned().collect();
    let mut waiting = overview.waiting(roller, &memory.waiting);
    if let Some(wanted) = arguments.namespace.as_deref() {
        let is_wanted = |namespace: &Namespace| [namespace.as_str(), namespace.db()].contains(&wanted);
        layouts.retain(|layout| is_wanted(&layout.namespace));
        waiting.retain(|waiting| is_wanted(&waiting.namespace));
        let is_found = !(layouts.is_empty() && waiting.is_empty());
        ensure!(is_found || arguments.watch, "nothing named {wanted} rolls; `mongoroll status` lists what does");
    }
    layouts.sort_by_key(|layout| layout.namespace.clone());
    memory.sizes.refresh(&catalog.upstream, &layouts, Pace::Viewed).await?;
    memory.expiring.refresh(catalog, &waiting).await?;
    let (clock, format) = (catalog.clock(), catalog.snapshot().format());
    let status = Status {
        now: Time(clock.now),
        format,
        notices: overview.notices(format, &clock).into_iter().map(|notice| notice.text).collect(),
        proxies: &overview.proxies,
        rules: if overview.proxies.is_empty() { loaded_rules(roller) } else { overview.rules() },
        waiting: waiting.iter().map(|waiting| memory.expiring.describe(waiting)).collect(),
        collections: layouts.iter().map(|layout| Collection::new(layout, &clock, &memory.sizes, &overview)).collect(),
    };
    Ok(match (arguments.json, arguments.watch) {
        (true, true) => serde_json::to_string(&status)?,
        (true, false) => serde_json::to_string_pretty(&status)?,
        (false, _) => tables(&status, arguments.namespace.is_none()),
    })
}

/// Unless it `shows_all`, the rules and the proxies are left out.
fn tables(status: &Status, shows_all: bool) -> String {
    let Status { now, notices, proxies, rules, waiting, collections, .. } = status;
    let mut blocks: Vec<_> = collections.iter().map(|collection| collection_block(collection, now.0)).collect();
    blocks.extend(waiting.iter().map(|waiting| {
        let state = if waiting.needs_apply { "waits for `mongoroll apply`" } else { "does not follow the config" };
        format!("{} {state}\n! {}", tame(waiting.namespace.as_str()), tame(&waiting.message))
    }));
    if shows_all && !rules.is_empty() {
        let row = |rule: &LoadedRule| [rule.namespace.clone(), rule.keeps.clone(), rule.collections.to_string()];
        blocks.push(table([("rule", false), ("keeps", false), ("rolling collections", true)], rules.iter().map(row)));
    }
    if shows_all && !proxies.is_empty() {
        let row = |proxy: &Proxy| {
            let [version, address] =
                [&proxy.version, &proxy.connection_string].map(|text| text.clone().unwrap_or_default());
            [proxy.name(), version, address, proxy.started.relative_to(now.0)]
        };
        let columns = ["proxy", "version", "connect with", "started"].map(|heading| (heading, false));
        blocks.push(table(columns, proxies.iter().map(row)));
    }
    let mut last: Vec<_> = notices.iter().map(|notice| format!("! {}", tame(notice))).collect();
    last.push(format!("Rolling collections: {}. Live proxies: {}. {now} UTC.", collections.len(), proxies.len()));
    blocks.push(last.join("\n"));
    blocks.join("\n\n")
}

fn collection_block(collection: &Collection, now: Millis) -> String {
    let amounts = collection.size.map(|size| {
        format!("Documents: {}. On disk: {}.", units::count(size.documents), units::bytes(size.disk_bytes))
    });
    let freed = collection.next_drop_disk_bytes.map(|bytes| format!(", frees {}", units::bytes(bytes)));
    let next_drop =
        collection.next_drop_in_words(now).map(|when| format!("Next drop: {when}{}.", freed.unwrap_or_default()));
    let age = collection.measured_at.filter(|at| at.seconds_until(now) >= NOTABLE_AGE_SECONDS);
    let age = age.map(|at| format!("Measured {}.", at.relative_to(now)));
    let figures: Vec<_> = [amounts, next_drop, age].into_iter().flatten().collect();

    let mut lines = vec![format!("{} keeps {}", collection.namespace, collection.rule)];
    lines.extend((!figures.is_empty()).then(|| figures.join(" ")));
    lines.extend(collection.remarks(now));
    lines.extend(collection.notices().map(|notice| format!("! {}", notice.text)));
    let lines: Vec<_> = lines.iter().map(|line| tame(line)).chain([table(COLUMNS, collection.rows(now))]).collect();
    lines.join("\n")
}
