//! Reading what only the database knows, for the metrics and the log. A scrape takes the last findings and asks for
//! new ones, so it never waits.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{sleep, timeout};

use super::{
    running::{Findings, Running},
    status::{Overview, Pace},
};
use crate::roller::rules::recheck_waiting;

const SHORTEST_PAUSE: Duration = Duration::from_secs(5);
/// How much longer it waits while nobody scrapes the proxy or looks at its page. The log still needs the findings.
const UNWANTED_PAUSE: Duration = Duration::from_secs(15);
/// How many periods one round measures, which paces the first pass over a large catalog.
const WANTED: Pace = Pace::Background(250);
const UNWANTED: Pace = Pace::Background(50);

pub async fn run(running: &Running) {
    loop {
        let is_wanted = timeout(UNWANTED_PAUSE, running.survey_wanted.notified()).await.is_ok();
        if let Err(error) = recheck_waiting(&running.roller).await {
            tracing::debug!("cannot check the rules that wait: {error:#}");
        }
        let findings = find_out(running, if is_wanted { WANTED } else { UNWANTED }).await;
        running.set_findings(findings.unwrap_or_else(|error| {
            tracing::debug!("cannot measure the collections: {error:#}");
            Findings::default()
        }));
        sleep(SHORTEST_PAUSE).await;
    }
}

async fn find_out(running: &Running, pace: Pace) -> Result<Findings> {
    let (catalog, overview) = (&running.roller.catalog, Overview::read(&running.roller).await?);
    let measures = overview.proxies.iter().all(|proxy| proxy.id >= catalog.id);
    if measures {
        let layouts: Vec<_> = catalog.snapshot().layouts().cloned().collect();
        running.sizes.refresh(&catalog.upstream, &layouts, pace).await?;
    }
    Ok(Findings { overview: Some(overview), measures })
}
