//! `mongoroll advise`: which of a deployment's TTL collections would gain from rolling. It only reads.

mod history;
mod queries;
mod rate;
mod report;
mod verdict;

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};

use self::{history::History, report::Findings, verdict::Candidate};
use super::{
    failure::describe,
    sample::{SAMPLE, sample},
};
use crate::{
    catalog::{Catalog, Snapshot},
    config::{Config, Rules},
    doc,
    model::{DISABLED_TTL, Format, Namespace, Rule, Template, TtlIndex, stored_ttl},
    upstream::Upstream,
    value::{Doc, path},
};

/// Each takes one small count a second while it is watched.
const CONCURRENT_COLLECTIONS: usize = 64;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  mongoroll advise mongodb://127.0.0.1:27017/app
  MONGOROLL_UPSTREAM=mongodb://user:password@db/?replicaSet=rs0 mongoroll advise > proxy.toml

It needs no config file and only the read role. With clusterMonitor too, it judges the queries that
$queryStats or the profiler has recorded.")]
pub struct Arguments {
    /// The connection string. If it names no database, all that its user can read are examined
    #[arg(env = "MONGOROLL_UPSTREAM", hide_env_values = true)]
    uri: String,
    /// How long to count the documents that expire
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=3600))]
    seconds: u32,
    /// The catalog that lists the collections that roll already
    #[arg(long, value_name = "DATABASE", env = "MONGOROLL_CATALOG", default_value_t = Config::default().catalog)]
    catalog: String,
}

pub async fn run(Arguments { uri, seconds, catalog }: Arguments) -> Result<()> {
    let mut config = Config::default();
    config.upstream.clone_from(&uri);
    let upstream = super::connect::upstream(&config).await?;
    upstream.read_clock().await.context("cannot connect")?;
    let is_own = |db: &String| !Namespace::new(db, "any").is_internal() && *db != catalog;
    let mut databases = match crate::upstream::parse_address(&uri)?.default_database.filter(is_own) {
        Some(named) => vec![named],
        None => {
            let listing = upstream.client().list_database_names().authorized_databases(true);
            listing.await.context("cannot list the databases")?
        }
    };
    databases.retain(is_own);
    upstream.examine(databases.first().unwrap_or(&catalog)).await?;
    // A user who may not read the catalog still gets advice.
    let catalog = Catalog::open(upstream.clone(), &catalog, config.lease()).await;
    let snapshot = catalog.map(|catalog| catalog.snapshot()).unwrap_or_default();

    let (mut findings, mut listed) = (Findings { seconds, ..Findings::default() }, Vec::new());
    for db in &databases {
        match upstream.rows(db, doc! { "listCollections": 1 }).await {
            Ok(entries) => listed.extend(entries.iter().map(|entry| {
                let (name, options) = (entry.as_doc().str("name"), entry.as_doc().doc("options"));
                (Namespace::new(db, name.unwrap_or_default()), options.unwrap_or(Doc::EMPTY).to_buf())
            })),
            Err(error) if databases.len() == 1 => return Err(error.context(format!("cannot read {db}"))),
            Err(error) => findings.leave_out(format!("{db}.*"), unreadable(&error)),
        }
    }
    listed.retain(|(namespace, _)| !namespace.is_internal() && snapshot.owner_of(namespace).is_none());
    listed.sort_by_key(|(namespace, _)| namespace.clone());

    let history = History::open(&upstream).await;
    let survey = Survey { upstream: &upstream, catalog: &snapshot, history: &history, seconds };
    let examined = listed.iter().map(|(namespace, options)| survey.examine(namespace, options.as_doc()));
    let outcomes: Vec<_> = stream::iter(examined).buffer_unordered(CONCURRENT_COLLECTIONS).collect().await;
    for (namespace, outcome) in outcomes {
        match outcome {
            Outcome::Candidate(candidate) => findings.candidates.push(*candidate),
            Outcome::LeftOut(reason) => findings.leave_out(namespace.to_string(), reason),
        }
    }
    findings.candidates.sort_by_key(|candidate| candidate.namespace.clone());
    super::output::print(&findings.config(&uri, upstream.now())).map(drop)
}

fn unreadable(error: &anyhow::Error) -> String {
    format!("cannot be read ({})", describe(error))
}

enum Outcome {
    Candidate(Box<Candidate>),
    /// For this reason, which follows "it".
    LeftOut(String),
}

struct Survey<'a> {
    upstream: &'a Upstream,
    catalog: &'a Snapshot,
    history: &'a History<'a>,
    seconds: u32,
}

impl Survey<'_> {
    async fn examine<'n>(&self, namespace: &'n Namespace, options: Doc<'_>) -> (&'n Namespace, Outcome) {
        let outcome = self.outcome(namespace, options).await;
        (namespace, outcome.unwrap_or_else(|error| Outcome::LeftOut(unreadable(&error))))
    }

    async fn outcome(&self, namespace: &Namespace, options: Doc<'_>) -> Result<Outcome> {
        let (upstream, db, name) = (self.upstream, namespace.db(), namespace.collection());
        if self.catalog.rolling(namespace).is_some() {
            return Ok(Outcome::LeftOut("rolls already".into()));
        }
        if let Some(kind) = Template::new(options.to_buf(), Vec::new()).unrollable_kind() {
            return Ok(Outcome::LeftOut(format!("is {kind}, which cannot roll")));
        }
        let template = Template::new(options.to_buf(), upstream.rows(db, doc! { "listIndexes": name }).await?);
        let rule = match rule_for(namespace, &template) {
            Ok(rule) => rule,
            Err(reason) => return Ok(Outcome::LeftOut(reason.into())),
        };
        let fields = path::projection(rule.expiry_paths());
        let sampled = sample(upstream, namespace, SAMPLE, Some(fields.as_doc())).await?;
        Ok(Outcome::Candidate(Box::new(Candidate {
            namespace: namespace.clone(),
            size: upstream.size_of(db, name).await?,
            expiries: sampled.iter().map(|doc| rule.end_of(doc.as_doc())).collect(),
            measured_rate: rate::measure(upstream, namespace, &template, self.seconds).await,
            queries: queries::judge(&self.history.of(namespace).await, &rule.time_field, &template),
            rule,
        })))
    }
}

/// The rule that does the work of a collection's TTL indexes, or why there is none.
fn rule_for(namespace: &Namespace, template: &Template) -> Result<Rule, &'static str> {
    let runs = |definition: &Doc| stored_ttl(*definition).is_some_and(|seconds| seconds != i64::from(DISABLED_TTL));
    let ttls: Vec<_> = template.indexes().filter(runs).map(TtlIndex::of).collect();
    let name = namespace.collection();
    let obstacles = [
        (runs(&template.options.as_doc()), "is clustered, so its rule needs `time_field = \"_id\"` and a `retention`"),
        (template.indexes().all(|index| stored_ttl(index).is_none()), "has no TTL index"),
        (ttls.is_empty(), "has a TTL index that is switched off"),
        (ttls.iter().any(Option::is_none), "has a partial TTL index whose filter no rule can follow"),
        (ttls.iter().flatten().any(|ttl| path::has_position(ttl.field)), "has a TTL index on a position in an array"),
        (name.contains('*') || name.trim() != name, "has a name that no rule can match exactly"),
    ];
    if let Some((_, reason)) = obstacles.into_iter().find(|(applies, _)| *applies) {
        return Err(reason);
    }
    let rule = Rules::blank().following(template, None, true, Format::NEWEST).ok_or("has no TTL index")?;
    let is_on_one_field = ttls.iter().flatten().all(|ttl| ttl.field == rule.time_field);
    is_on_one_field.then_some(rule).ok_or("has TTL indexes on two fields, and a rule replaces only one")
}
