//! `mongoroll advise`: which of a deployment's TTL collections would gain from rolling. It only reads.

mod report;
mod verdict;

use anyhow::{Context, Result};

use self::verdict::Candidate;
use crate::{
    array,
    catalog::{Catalog, Snapshot},
    config::Config,
    doc,
    model::{Namespace, Template, TtlIndex},
    upstream::Upstream,
    value::{Doc, DocBuf, Millis, TimeFormat, path},
};

/// How many documents are sampled: enough for a rate to within a few percent, and few enough to need no scan.
const SAMPLE: usize = 1000;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  mongoroll advise mongodb://127.0.0.1:27017/app
  MONGOROLL_UPSTREAM=mongodb://user:password@db/?replicaSet=rs0 mongoroll advise > proxy.toml

It needs no config file and only the read role. It samples 1,000 documents of each TTL collection.")]
pub struct Arguments {
    /// The connection string. If it names no database, all that its user can read are examined
    #[arg(env = "MONGOROLL_UPSTREAM", hide_env_values = true)]
    uri: String,
    /// The catalog that lists the collections that roll already
    #[arg(long, value_name = "DATABASE", env = "MONGOROLL_CATALOG", default_value_t = Config::default().catalog)]
    catalog: String,
}

pub async fn run(Arguments { uri, catalog }: Arguments) -> Result<()> {
    let mut config = Config::default();
    config.upstream.clone_from(&uri);
    let upstream = super::connect::upstream(&config).await?;
    upstream.read_clock().await.context("cannot connect")?;
    let is_own = |db: &String| !Namespace::new(db, "any").is_internal() && *db != catalog;
    let mut databases = match crate::upstream::parse_address(&uri)?.default_database.filter(is_own) {
        Some(named) => vec![named],
        None => upstream.client().list_database_names().authorized_databases(true).await?,
    };
    databases.retain(is_own);
    upstream.examine(databases.first().unwrap_or(&catalog)).await?;
    // A user who may not read the catalog still gets advice.
    let catalog = Catalog::open(upstream.clone(), &catalog, config.lease()).await;
    let snapshot = catalog.map(|catalog| catalog.snapshot()).unwrap_or_default();
    let mut found = Vec::new();
    for db in &databases {
        found.extend(ttl_collections(&upstream, &snapshot, db).await.with_context(|| format!("cannot read {db}"))?);
    }
    found.sort_by_key(|candidate| candidate.namespace.clone());
    super::output::print(&report::config(&uri, &found, upstream.now())).map(drop)
}

async fn ttl_collections(upstream: &Upstream, catalog: &Snapshot, db: &str) -> Result<Vec<Candidate>> {
    let mut found = Vec::new();
    for entry in upstream.rows(db, doc! { "listCollections": 1 }).await? {
        let (entry, name) = (entry.as_doc(), entry.as_doc().str("name").unwrap_or_default());
        let namespace = Namespace::new(db, name);
        let options = entry.doc("options").unwrap_or(Doc::EMPTY).to_buf();
        let is_hidden = namespace.is_internal() || catalog.owner_of(&namespace).is_some();
        if is_hidden || !Template::new(options, Vec::new()).can_roll() {
            continue;
        }
        // The TTL index of a rolling collection may be disabled, and its base says nothing of its size.
        let rolling = catalog.rolling(&namespace);
        let indexes = match rolling {
            Some(layout) => layout.template.indexes().map(Doc::to_buf).collect(),
            None => upstream.rows(db, doc! { "listIndexes": name }).await?,
        };
        let ttls: Vec<_> = indexes.iter().map(DocBuf::as_doc).filter_map(ttl_of).collect();
        let Some(&(_, seconds, field)) = ttls.iter().min() else { continue };
        let obstacle = [
            (rolling.is_some(), "it rolls already"),
            (
                indexes.iter().any(|index| is_left_to_the_server(index.as_doc())),
                "no rule can follow its partial TTL index",
            ),
            (ttls.iter().any(|(.., other)| *other != field), "a second TTL index would go on deleting"),
            (name.contains('*') || name.trim() != name, "no rule can name it"),
            (path::has_position(field), "its TTL index is on a position in an array"),
        ];
        let (size, times) = match rolling {
            Some(_) => (None, Vec::new()),
            None => (Some(upstream.size_of(db, name).await?), sample(upstream, &namespace, field).await?),
        };
        let obstacle = obstacle.into_iter().find_map(|(applies, cause)| applies.then_some(cause));
        found.push(Candidate { namespace, field: field.to_owned(), seconds, size, times, obstacle });
    }
    Ok(found)
}

fn is_left_to_the_server(index: Doc) -> bool {
    ttl_of(index).is_some() && TtlIndex::of(index).is_none()
}

/// Whether a TTL index is partial, its seconds and its field. A rule follows the index for which this sorts first.
fn ttl_of(index: Doc<'_>) -> Option<(bool, i64, &str)> {
    let field = str::from_utf8(index.doc("key")?.first()?.0).ok()?;
    let seconds = index.int("expireAfterSeconds")?.clamp(0, i32::MAX.into());
    Some((index.has("partialFilterExpression"), seconds, field))
}

/// The times by which some documents, picked at random, expire.
async fn sample(upstream: &Upstream, namespace: &Namespace, field: &str) -> Result<Vec<Option<Millis>>> {
    let pipeline = array![
        doc! { "$sample": doc! { "size": SAMPLE } },
        doc! { "$project": doc! { "_id": 0, "time": format!("${field}") } },
    ];
    let command = doc! { "aggregate": namespace.collection(), "pipeline": pipeline, "cursor": doc! {} };
    let earliest = |row: &DocBuf| {
        let mut times = Vec::new();
        path::visit(row.as_doc(), b"time", &mut |value| times.extend(TimeFormat::Date.read(value)));
        times.into_iter().min()
    };
    Ok(upstream.rows(namespace.db(), command).await?.iter().map(earliest).collect())
}
