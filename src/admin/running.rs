//! What a running proxy knows for the page, the metrics and the log, and its own report to operators.

use std::{
    process::Command,
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use tokio::sync::Notify;

use super::status::{Expiring, Overview, Sizes, loaded_rules};
use crate::{model::ProxyReport, roller::Roller};

const REPORT_PAUSE: Duration = Duration::from_secs(2);
/// A report that has not changed is stored again after this, in case the catalog has lost it.
const REPORT_LIFE: Duration = Duration::from_secs(30);

/// What the last survey found.
#[derive(Default)]
pub struct Findings {
    /// None if the database did not answer.
    pub overview: Option<Overview>,
    /// Only the oldest live proxy measures the collections, so that fifty proxies cost the database no more than one.
    pub measures: bool,
}

pub struct Running {
    pub roller: Arc<Roller>,
    pub connection_string: String,
    pub host: String,
    pub sizes: Sizes,
    pub expiring: Expiring,
    pub survey_wanted: Notify,
    findings: ArcSwap<Findings>,
    no_sizes: Sizes,
}

/// A container may lack `uname`, and only Linux has the file.
fn host_name() -> String {
    let name = std::fs::read("/proc/sys/kernel/hostname");
    let name = name.or_else(|_| Command::new("uname").arg("-n").output().map(|output| output.stdout));
    name.map_or_else(|_| "an unknown host".into(), |name| String::from_utf8_lossy(&name).trim().into())
}

impl Running {
    pub fn new(roller: Arc<Roller>, connection_string: String) -> Self {
        let (sizes, expiring, survey_wanted, findings, no_sizes) = Default::default();
        Running { roller, connection_string, host: host_name(), sizes, expiring, survey_wanted, findings, no_sizes }
    }

    pub fn findings(&self) -> Arc<Findings> {
        self.findings.load_full()
    }

    /// The sizes that the survey keeps current. On a proxy that does not measure, those of an old view of the page are left out.
    pub fn surveyed_sizes(&self) -> &Sizes {
        if self.findings().measures { &self.sizes } else { &self.no_sizes }
    }

    pub fn set_findings(&self, findings: Findings) {
        self.findings.store(Arc::new(findings));
    }

    fn report(&self) -> ProxyReport {
        let catalog = &self.roller.catalog;
        ProxyReport {
            host: self.host.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            connection_string: self.connection_string.clone(),
            clock_doubt: catalog.clock().doubt,
            rules: loaded_rules(&self.roller),
            waiting: self.roller.rules.waiting(),
            failures: catalog.failures.recent(),
        }
    }

    /// `overview` with this proxy's report as it is now.
    pub fn with_own_report(&self, overview: Overview) -> Overview {
        overview.with_report(self.roller.catalog.id, self.report())
    }

    /// What is known without asking the database.
    pub fn last_overview(&self) -> Overview {
        self.with_own_report(self.findings().overview.clone().unwrap_or_default())
    }

    /// Keeps the report in this proxy's lease up to date, for as long as it is polled.
    pub async fn keep_report(&self) {
        let (catalog, mut stored) = (&self.roller.catalog, None);
        loop {
            catalog.await_lease().await;
            let current = (catalog.term(), self.report());
            let is_stored = |(last, at): &(_, Instant)| *last == current && at.elapsed() < REPORT_LIFE;
            if !stored.as_ref().is_some_and(is_stored) {
                match catalog.store_report(current.1.clone()).await {
                    Ok(()) => stored = Some((current, Instant::now())),
                    Err(error) => tracing::debug!("cannot store this proxy's report: {error:#}"),
                }
            }
            tokio::time::sleep(REPORT_PAUSE).await;
        }
    }
}
