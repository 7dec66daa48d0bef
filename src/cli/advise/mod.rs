//! `mongoroll advise`: which of a deployment's TTL collections would gain from rolling. It only reads.

mod find;
mod report;
mod verdict;

use anyhow::{Context, Result};

use crate::{catalog::Catalog, config::Config, model::Namespace};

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
    upstream.examine().await?;
    let is_own = |db: &String| !Namespace::new(db, "any").is_internal() && *db != catalog;
    let mut databases = match crate::upstream::parse_address(&uri)?.default_database.filter(is_own) {
        Some(named) => vec![named],
        None => upstream.client().list_database_names().authorized_databases(true).await?,
    };
    databases.retain(is_own);
    // A user who may not read the catalog still gets advice.
    let catalog = Catalog::open(upstream.clone(), &catalog, config.lease()).await;
    let snapshot = catalog.map(|catalog| catalog.snapshot()).unwrap_or_default();
    let mut found = Vec::new();
    for db in &databases {
        found.extend(
            find::ttl_collections(&upstream, &snapshot, db).await.with_context(|| format!("cannot read {db}"))?,
        );
    }
    found.sort_by_key(|candidate| candidate.namespace.clone());
    super::output::print(&report::config(&uri, &found, upstream.now())).map(drop)
}
