//! `mongoroll archive`: listing, verifying and restoring archives, erasing from them, and taking a store over.

mod erase;
mod progress;

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use indicatif::HumanBytes;

use self::progress::Bar;
use super::{
    connect,
    exit::{BadConfig, LackingRights, is_denied},
    failure::describe,
    output::{counted, table, tame},
    values::{filter, time},
};
use crate::{
    archive::{
        Expired, Inventory, Progress, Restore, Store,
        dump::{self, Manifest, Range},
        take_over,
    },
    array,
    catalog::Catalog,
    config::Config,
    doc,
    model::Namespace,
    plan::Routing,
    value::{DocBuf, Millis, instant},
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
    /// Erase the documents that match a filter from the store, and from what has expired in the database
    Erase(erase::Arguments),
    /// Let this deployment use a store that has been replaced, or that belonged to another deployment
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
    /// Only documents that match this query, in Extended JSON: '{"customer": 42}'
    #[arg(long, value_name = "JSON", value_parser = filter)]
    filter: Option<DocBuf>,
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
        Command::Erase(request) => Some(request.namespace.clone()),
    };
    let has_url = url.is_some();
    let store = Store::open(&url.map_or_else(|| configured_url(config, namespace.as_ref()), Ok)?)?;
    match command {
        Command::List { times, json, .. } => list(&store, namespace.as_ref(), times.range()?, json).await,
        Command::Verify { times, .. } => {
            let catalog = match open_catalog(config).await {
                // With --url, neither the config nor the catalog need exist.
                Err(error) if has_url => {
                    eprintln!(
                        "Without the catalog, archives that are missing altogether go unnoticed: {}",
                        describe(&error)
                    );
                    None
                }
                catalog => Some(catalog.context("cannot read the catalog; to verify without it, give --url")?),
            };
            verify(&store, catalog.as_deref(), namespace.as_ref(), times.range()?).await
        }
        Command::Restore(request) => restore(&store, config, request).await,
        Command::Erase(request) => erase::run(&store, &open_catalog(config).await?, request).await,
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
            let size = HumanBytes(manifest.files().map(|(_, file)| file.bytes).sum()).to_string();
            let documents = manifest.documents().to_string();
            [namespace.to_string(), id.clone(), period.clone(), documents, size, earliest, latest]
        };
        let columns = ["collection", "archive", "period", "documents", "size", "earliest", "latest"];
        let table = table(columns.map(|name| (name, matches!(name, "documents" | "size"))), manifests.iter().map(row));
        println!("{table}\nArchives: {}.", manifests.len());
    }
    ensure!(unreadable == 0, "cannot read {}; the causes are above", counted(unreadable, "manifest"));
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
            println!("ok      {namespace} {id}: {}", counted(manifest.documents(), "document"));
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

/// The collections that hold expired documents of `range` which no archive has yet.
async fn not_yet_archived(catalog: &Catalog, namespace: &Namespace, range: Range) -> Result<Vec<String>> {
    let Some(layout) = catalog.layout(namespace) else { return Ok(Vec::new()) };
    let [earlier, within] = [range.from, range.to].map(|end| layout.rule.dated_until(end? - 1));
    let times = doc! { "$and": within.map(|within| array![within]), "$nor": earlier.map(|earlier| array![earlier]) };
    let is_archived = |name| layout.retired.iter().any(|retired| retired.name == name && !retired.unarchived);
    let (routing, mut holders) = (Routing::new(layout.clone(), catalog.upstream.now()), Vec::new());
    for expired in Expired::all(&routing).filter(|expired| !is_archived(expired.name)) {
        if expired.count(&catalog.upstream, times.as_doc(), Some(1)).await? > 0 {
            holders.push(namespace.sibling(expired.name).to_string());
        }
    }
    Ok(holders)
}

async fn restore(store: &Store, config: &Path, request: RestoreArguments) -> Result<()> {
    let RestoreArguments { namespace, into, times, filter, upstream, no_indexes } = request;
    let (range, config) = (times.range()?, (upstream.is_none() || config.exists()).then(|| Config::load(config)));
    let config = config.transpose().context("name the database with --upstream, or give a config")?;
    let mut config = config.unwrap_or_default();
    let has_rule = config.rules.find(&into).is_some();
    ensure!(!has_rule, "a rule covers {into}, and would expire the documents again; restore into another collection");
    let (manifests, unreadable) = find(store, Some(&namespace), range).await?;
    ensure!(unreadable == 0, "the restore could miss documents, since not every manifest can be read");
    config.upstream = upstream.unwrap_or(config.upstream);
    let upstream = connect::upstream(&config).await?;
    // A restore works without the catalog, which may be gone or closed to this user.
    let catalog = Catalog::open(upstream.clone(), &config.catalog, config.lease()).await.ok();
    let rolls = catalog.as_ref().is_some_and(|catalog| catalog.layout(&into).is_some());
    ensure!(!rolls, "{into} rolls, and would expire the documents again; restore into another collection");
    if let Some(catalog) = &catalog
        && let Ok(holders) = not_yet_archived(catalog, &namespace, range).await
        && !holders.is_empty()
    {
        eprintln!(
            "Some expired documents of those times are not archived yet, and are not restored. They wait in the \
             database, in {}. To get them now, run `mongoroll pause {namespace}` and `mongoroll export`.",
            tame(&holders.join(", "))
        );
    }
    let newest =
        manifests.last().with_context(|| format!("{} has no archive of {namespace} for those times", store.url))?;
    let restore = Restore::new(store, range, filter.as_ref().map(DocBuf::as_doc), &upstream, &into);
    match restore.begin(&namespace).await {
        Err(error) if is_denied(&error) => {
            let (cause, db) = (describe(&error), into.db());
            bail!(LackingRights(format!(
                "cannot restore into {into}: {cause}. Give the user the role readWrite on {db}, or name one who has it \
                 with --upstream"
            )));
        }
        begun => begun?,
    }

    let bar = Bar::new();
    bar.begin("Reading archived documents", manifests.iter().map(Manifest::documents).sum());
    // Newest first, so that an `_id` goes to the document that had it last.
    for manifest in manifests.iter().rev() {
        restore.add(manifest, |read| bar.advance(read)).await?;
    }
    bar.end();
    if !no_indexes {
        restore.index_like(newest).await?;
    }
    let (documents, versions) = restore.finish().await?;
    println!("Restored {} into {into}.", counted(documents, "document"));
    if versions > 0 {
        let (versions, place) = (counted(versions, "older document"), restore.versions.namespace());
        println!("Restored {versions} into {place}, because a newer one has the same _id.");
    }
    Ok(())
}
