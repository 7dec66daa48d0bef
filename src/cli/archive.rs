//! `mongoroll archive`: listing, verifying and restoring archives, and taking a store over.

use std::{io::IsTerminal, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};

use super::{
    connect,
    exit::BadConfig,
    output::{table, tame},
    values::time,
};
use crate::{
    archive::{
        Inventory, Restore, Store,
        dump::{self, Manifest, Range},
        take_over,
    },
    catalog::Catalog,
    config::Config,
    model::Namespace,
    value::{Millis, instant},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The store, s3://bucket/prefix or file:///directory [default: that of the config's rule]
    #[arg(long, global = true)]
    url: Option<String>,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the archives
    List {
        /// db.collection [default: all in the store that --url names]
        namespace: Option<Namespace>,
        #[command(flatten)]
        times: Times,
        /// Print the manifests instead of a table
        #[arg(long)]
        json: bool,
    },
    /// Read the archives whole, check them against their manifests, and report those that are missing
    Verify {
        /// db.collection [default: all in the store that --url names]
        namespace: Option<Namespace>,
        #[command(flatten)]
        times: Times,
    },
    /// Copy archived documents into a new collection; the same command resumes an interrupted restore
    Restore(RestoreArguments),
    /// Go on with the store as it is now: one that replaces another, or that was another deployment's
    TakeOver {
        /// A db.collection whose rule names the store
        namespace: Option<Namespace>,
    },
}

#[derive(clap::Args)]
struct RestoreArguments {
    /// The db.collection that was archived
    namespace: Namespace,
    /// The db.collection to make
    #[arg(long)]
    into: Namespace,
    #[command(flatten)]
    times: Times,
    /// The database's connection string [default: the config's]
    #[arg(long, env = "MONGOROLL_UPSTREAM", hide_env_values = true)]
    upstream: Option<String>,
    /// Build no indexes
    #[arg(long)]
    no_indexes: bool,
}

#[derive(Clone, Copy, clap::Args)]
struct Times {
    /// Only documents of this time or later: 2027-01-02 or 2027-01-02T15:04:05, in UTC unless it has an offset
    #[arg(long, value_parser = time)]
    from: Option<Millis>,
    /// Only documents before this time
    #[arg(long, value_parser = time)]
    to: Option<Millis>,
}

impl Times {
    fn range(self) -> Result<Range> {
        ensure!(self.from.zip(self.to).is_none_or(|(from, to)| from < to), "--from must be before --to");
        Ok(Range { from: self.from, to: self.to })
    }
}

pub async fn run(config: &Path, Arguments { url, command }: Arguments) -> Result<()> {
    let namespace = match &command {
        Command::List { namespace, .. } | Command::Verify { namespace, .. } => namespace.clone(),
        Command::TakeOver { namespace } => namespace.clone(),
        Command::Restore(request) => Some(request.namespace.clone()),
    };
    let has_url = url.is_some();
    let store = Store::open(&url.map_or_else(|| configured_url(config, namespace.as_ref()), Ok)?)?;
    match command {
        Command::List { times, json, .. } => list(&store, namespace.as_ref(), times.range()?, json).await,
        Command::Verify { times, .. } => {
            let catalog = match open_catalog(config).await {
                // With --url, neither the config nor the catalog need exist.
                Err(error) if has_url => {
                    eprintln!("Without the catalog, archives that are missing altogether go unnoticed: {error:#}");
                    None
                }
                catalog => Some(catalog.context("cannot read the catalog; to verify without it, give --url")?),
            };
            verify(&store, catalog.as_deref(), namespace.as_ref(), times.range()?).await
        }
        Command::Restore(request) => restore(&store, config, request).await,
        Command::TakeOver { .. } => {
            let catalog = open_catalog(config).await?;
            if print_missing(&store, &catalog, None, Range::default()).await? > 0 {
                println!("These archives are no longer expected in this store.");
            }
            take_over(&store, &catalog).await?;
            println!("{} now belongs to this deployment.", store.url);
            Ok(())
        }
    }
}

async fn open_catalog(config: &Path) -> Result<Arc<Catalog>> {
    let config = Config::load(config).map_err(BadConfig)?;
    Catalog::open(connect::upstream(&config).await?, &config.catalog, config.lease()).await
}

/// Gives how many archives the catalog lists that are not in the store.
async fn print_missing(store: &Store, catalog: &Catalog, namespace: Option<&Namespace>, range: Range) -> Result<usize> {
    let missing = Inventory::of(catalog).missing(store, namespace, range).await?;
    for entry in &missing {
        println!("MISSING {} {}: the archive of {}", tame(entry.namespace.as_str()), entry.id, tame(&entry.period));
    }
    Ok(missing.len())
}

fn configured_url(config: &Path, namespace: Option<&Namespace>) -> Result<String> {
    let namespace = namespace.context("name a collection, or the store with --url")?;
    let rules = Config::load(config).context("name the store with --url, or give a config")?.rules;
    let archive = rules.find(namespace).and_then(|rule| rule.archive.as_ref());
    Ok(archive.with_context(|| format!("no rule gives {namespace} an archive; name the store with --url"))?.url.clone())
}

/// The archives that reach into `range`, oldest first, and how many manifests could not be read.
async fn find(store: &Store, namespace: Option<&Namespace>, range: Range) -> Result<(Vec<Manifest>, usize)> {
    let listed = dump::list(store, namespace).await?;
    let errors: Vec<_> = listed.iter().filter_map(|manifest| manifest.as_ref().err()).collect();
    errors.iter().for_each(|error| eprintln!("{error:#}"));
    let unreadable = errors.len();
    let found = listed.into_iter().flatten().filter(|manifest| range.meets(manifest.earliest_ms, manifest.latest_ms));
    Ok((found.collect(), unreadable))
}

async fn list(store: &Store, namespace: Option<&Namespace>, range: Range, json: bool) -> Result<()> {
    let (manifests, unreadable) = find(store, namespace, range).await?;
    if json {
        println!("{}", serde_json::to_string_pretty(&manifests)?);
    } else {
        let row = |manifest: &Manifest| {
            let Manifest { namespace, id, period, earliest_ms, latest_ms, .. } = manifest;
            let [earliest, latest] = [earliest_ms, latest_ms].map(|time| time.map(instant).unwrap_or_default());
            let size = HumanBytes(manifest.files().map(|file| file.bytes).sum()).to_string();
            let documents = manifest.documents().to_string();
            [namespace.to_string(), id.clone(), period.clone(), documents, size, earliest, latest]
        };
        let columns = ["collection", "archive", "period", "documents", "size", "earliest", "latest"];
        let table = table(columns.map(|name| (name, matches!(name, "documents" | "size"))), manifests.iter().map(row));
        println!("{table}\nArchives: {}.", manifests.len());
    }
    ensure!(unreadable == 0, "manifests that cannot be read: {unreadable}");
    Ok(())
}

async fn verify(store: &Store, catalog: Option<&Catalog>, namespace: Option<&Namespace>, range: Range) -> Result<()> {
    let (mut intact, (manifests, mut failed)) = (0, find(store, namespace, range).await?);
    for manifest in manifests {
        let (namespace, id) = (tame(manifest.namespace.as_str()), tame(&manifest.id));
        if let Err(error) = dump::verify(store, &manifest).await {
            println!("FAILED  {namespace} {id}: {error:#}");
            failed += 1;
        } else {
            println!("ok      {namespace} {id}: {} documents", manifest.documents());
            intact += 1;
        }
    }
    if let Some(catalog) = catalog {
        failed += print_missing(store, catalog, namespace, range).await?;
    }
    ensure!(failed == 0, "{failed} of {} archives failed", intact + failed);
    ensure!(intact > 0, "found no archive to verify");
    println!("Archives verified: {intact}.");
    Ok(())
}

async fn restore(store: &Store, config: &Path, request: RestoreArguments) -> Result<()> {
    let RestoreArguments { namespace, into, times, upstream, no_indexes } = request;
    let (range, config) = (times.range()?, (upstream.is_none() || config.exists()).then(|| Config::load(config)));
    let config = config.transpose().context("name the database with --upstream, or give a config")?;
    let mut config = config.unwrap_or_default();
    let has_rule = config.rules.find(&into).is_some();
    ensure!(!has_rule, "a rule covers {into}, and would expire the documents again; restore into another collection");
    let (manifests, unreadable) = find(store, Some(&namespace), range).await?;
    ensure!(unreadable == 0, "the restore could miss documents, since not every manifest can be read");
    let newest =
        manifests.last().with_context(|| format!("{} has no archive of {namespace} for those times", store.url))?;
    config.upstream = upstream.unwrap_or(config.upstream);
    let upstream = connect::upstream(&config).await?;
    // A restore works without the catalog, which may be gone or closed to this user.
    let catalog = Catalog::open(upstream.clone(), &config.catalog, config.lease()).await;
    let rolls = catalog.is_ok_and(|catalog| catalog.layout(&into).is_some());
    ensure!(!rolls, "{into} rolls, and would expire the documents again; restore into another collection");
    let restore = Restore::new(store, range, upstream.client(), &into);
    restore.begin(&namespace).await?;

    let total = manifests.iter().map(Manifest::documents).sum();
    let style = ProgressStyle::with_template("{wide_bar} {human_pos} of {human_len} documents, {eta} left")?;
    let bar = ProgressBar::new(total).with_style(style);
    // Newest first, so that an `_id` goes to the document that had it last.
    for manifest in manifests.iter().rev() {
        restore.add(manifest, |read| bar.inc(read)).await?;
        if !std::io::stderr().is_terminal() {
            eprintln!("Read {} of {total} documents.", bar.position());
        }
    }
    bar.finish_and_clear();
    if !no_indexes {
        restore.index_like(newest).await?;
    }
    let (documents, versions) = restore.finish().await?;
    println!("Restored {documents} documents into {into}.");
    if versions > 0 {
        println!("{versions} more share an _id with one of those, and are in {}.", restore.versions.namespace());
    }
    Ok(())
}
