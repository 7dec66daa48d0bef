//! The metrics port: `/metrics`, `/live` and `/ready`.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::Result;
use axum::{Router, http::StatusCode, routing::get};
use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use tokio::net::TcpListener;

use crate::roller::Roller;

const BUCKETS: [f64; 12] = [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.05, 0.25, 1.0, 5.0, 30.0];

/// Counters without labels, which show as zero from the start.
const COUNTERS: [(&str, &str); 10] = [
    ("mongoroll_connections_refused_total", "Connections closed because max_connections was reached."),
    ("mongoroll_backend_commands_total", "Commands sent to the database for clients."),
    ("mongoroll_probes_total", "Searches of a period for the holder of a unique key."),
    ("mongoroll_moves_total", "Documents moved to the open period."),
    ("mongoroll_refusals_total", "Requests refused because they cannot be answered rightly."),
    ("mongoroll_rolls_total", "Periods that this proxy opened."),
    ("mongoroll_periods_dropped_total", "Periods that this proxy dropped."),
    ("mongoroll_carried_documents_total", "Survivors copied out of a period that was being retired."),
    ("mongoroll_swept_documents_total", "Expired documents deleted one by one."),
    ("mongoroll_maintenance_failures_total", "Maintenance steps that failed and will be tried again."),
];

#[derive(Clone)]
pub struct Admin {
    metrics: PrometheusHandle,
    /// Set once the catalog has been read.
    roller: Arc<OnceLock<Arc<Roller>>>,
}

impl Admin {
    /// Installs the process's metrics recorder.
    pub fn install() -> Result<Self> {
        let metrics = PrometheusBuilder::new().set_buckets(&BUCKETS)?.install_recorder()?;
        for (name, meaning) in COUNTERS {
            describe_counter!(name, meaning);
            counter!(name).absolute(0);
        }
        describe_counter!("mongoroll_requests_total", "Client requests.");
        describe_counter!("mongoroll_request_errors_total", "Client requests that failed as a whole.");
        describe_histogram!("mongoroll_request_duration_seconds", "Time from a request to its reply.");
        describe_gauge!("mongoroll_connections", "Open client connections.");
        describe_gauge!("mongoroll_cursors", "Open cursors on rolling collections.");
        describe_gauge!("mongoroll_lease_held", "1 while this proxy has its lease on the catalog.");
        describe_gauge!("mongoroll_key_filter_bytes", "Memory held by key filters.");
        describe_gauge!("mongoroll_periods", "Periods of a rolling collection.");
        describe_gauge!("mongoroll_period_limit_reached", "1 while max_periods keeps a collection from rolling.");
        describe_gauge!(
            "mongoroll_changes_waiting",
            "Changes that waited for `mongoroll apply` when this proxy last looked."
        );
        Ok(Admin { metrics, roller: Arc::default() })
    }

    pub fn set_ready(&self, roller: Arc<Roller>) {
        self.roller.get_or_init(|| roller);
    }

    fn render(&self) -> String {
        if let Some(roller) = self.roller.get() {
            gauge!("mongoroll_lease_held").set(u8::from(roller.catalog.term().is_some()));
            gauge!("mongoroll_changes_waiting").set(roller.waiting() as f64);
            for layout in roller.catalog.snapshot().layouts() {
                let labels = [("namespace", layout.namespace.to_string())];
                gauge!("mongoroll_periods", &labels).set(layout.periods.len() as f64);
                gauge!("mongoroll_period_limit_reached", &labels).set(u8::from(!layout.has_room()));
            }
        }
        self.metrics.render()
    }

    pub async fn serve(self, listener: TcpListener) -> Result<()> {
        let (for_metrics, for_ready) = (self.clone(), self.clone());
        let ready = move || {
            std::future::ready(if for_ready.roller.get().is_some() {
                StatusCode::OK
            } else {
                StatusCode::SERVICE_UNAVAILABLE
            })
        };
        let routes = Router::new()
            .route(
                "/metrics",
                get(move || {
                    std::future::ready(([("content-type", "text/plain; version=0.0.4")], for_metrics.render()))
                }),
            )
            .route("/live", get(StatusCode::OK))
            .route("/ready", get(ready));
        // Samples pile up in histograms until they are scraped or folded in.
        let upkeep = async {
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                self.metrics.run_upkeep();
            }
        };
        tokio::select! { served = axum::serve(listener, routes) => Ok(served?), never = upkeep => never }
    }
}
