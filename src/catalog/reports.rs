//! The proxies' reports to operators, and the failures that this proxy has to report.

use std::time::{Duration, Instant};

use anyhow::Result;
use bson::{Document, doc};
use dashmap::DashMap;

use super::{Catalog, find_all, lease::LeaseRecord, with_timeout};
use crate::model::{Failure, FailureKind, Namespace, ProxyReport};

/// The most rules, waiting rules and failures that a stored report has, of each.
const MOST_STORED: usize = 200;
const LONGEST_CAUSE: usize = 500;

/// The latest failure of each kind for each collection, and when it happened.
#[derive(Default)]
pub struct Failures(DashMap<(Namespace, FailureKind), (String, Instant)>);

/// How long a failure is reported unless it is cleared.
fn lifetime(kind: FailureKind) -> Duration {
    match kind {
        // The longest pause before a step that failed is tried again is a minute.
        FailureKind::Maintenance => Duration::from_secs(75),
        FailureKind::Archive => Duration::MAX,
        FailureKind::ArchiveGap => Duration::from_secs(30 * 60),
    }
}

impl Failures {
    pub fn note(&self, namespace: &Namespace, kind: FailureKind, cause: &str) {
        let cause = cause.trim_end_matches(['.', ':']).chars().take(LONGEST_CAUSE).collect();
        self.0.insert((namespace.clone(), kind), (cause, Instant::now()));
    }

    pub fn clear(&self, namespace: &Namespace, kind: FailureKind) {
        self.0.remove(&(namespace.clone(), kind));
    }

    pub fn recent(&self) -> Vec<Failure> {
        let mut recent = Vec::new();
        self.0.retain(|(namespace, kind), (cause, at)| {
            let is_recent = at.elapsed() < lifetime(*kind);
            recent.extend(is_recent.then(|| Failure {
                namespace: namespace.clone(),
                kind: *kind,
                cause: cause.clone(),
            }));
            is_recent
        });
        recent.sort_by_key(|failure| (failure.namespace.clone(), failure.kind));
        recent
    }
}

impl Catalog {
    /// Stores `report` in this proxy's lease, so that it goes when the lease does.
    pub async fn store_report(&self, mut report: ProxyReport) -> Result<()> {
        report.rules.truncate(MOST_STORED);
        report.waiting.truncate(MOST_STORED);
        report.failures.truncate(MOST_STORED);
        let update = doc! { "$set": { "report": bson::serialize_to_bson(&report)? } };
        with_timeout(self.unreplicated::<Document>("leases").update_one(doc! { "_id": self.id }, update))
            .await
            .map(drop)
    }

    /// The leases of the proxies that run, oldest first, each with its report if it has one that this version can read.
    /// Subcommands are left out.
    pub async fn serving_proxies(&self) -> Result<Vec<(LeaseRecord, Option<ProxyReport>)>> {
        let (now, mut leases) = (self.upstream.moment().shown, self.leases().await?);
        leases.retain(|lease| lease.serves && lease.looks_live(now));
        leases.sort_by_key(|lease| lease.id);
        let stored: Vec<Document> = find_all(self.unreplicated("leases").find(doc! {})).await?;
        let report_of = |id| {
            let lease = stored.iter().find(|lease| lease.get_object_id("_id").ok() == Some(id))?;
            bson::deserialize_from_bson(lease.get("report")?.clone()).ok()
        };
        let reports: Vec<_> = leases.iter().map(|lease| report_of(lease.id)).collect();
        Ok(leases.into_iter().zip(reports).collect())
    }
}
