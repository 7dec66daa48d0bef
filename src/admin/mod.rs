//! What tells operators how things stand: `/metrics`, `/live`, `/ready`, the status page at `/`, and notices in the log.

mod log;
mod metrics;
mod page;
mod running;
pub mod status;
mod survey;

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use axum::{
    Router,
    extract::State,
    http::{StatusCode, Uri, header},
    response::{Html, IntoResponse, Response},
    routing::get,
};
use tokio::net::TcpListener;

use self::{metrics::Recorder, running::Running};
use crate::roller::Roller;

const NOT_READY: (StatusCode, &str) = (StatusCode::SERVICE_UNAVAILABLE, "waiting for the database\n");

pub struct Admin {
    recorder: Arc<Recorder>,
    /// Set once the catalog has been read.
    running: OnceLock<Arc<Running>>,
}

impl Admin {
    /// Installs the process's metrics recorder.
    pub fn install() -> Result<Arc<Self>> {
        Ok(Arc::new(Admin { recorder: metrics::install()?, running: OnceLock::new() }))
    }

    /// `connection_string` is the one by which clients reach this proxy.
    pub fn set_ready(&self, roller: Arc<Roller>, connection_string: String) {
        let running = Arc::new(Running::new(roller, connection_string));
        if self.running.set(running.clone()).is_ok() {
            tokio::spawn(async move { tokio::join!(running.keep_report(), survey::run(&running), log::run(&running)) });
        }
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener) -> Result<()> {
        let routes = Router::new()
            .route("/", get(page))
            .route("/metrics", get(scrape))
            .route("/live", get("live\n"))
            .route("/ready", get(ready));
        Ok(axum::serve(listener, routes.with_state(self)).await?)
    }
}

/// A sidecar's readiness decides its pod's, so neither a lost lease nor a lost database ends it.
async fn ready(State(admin): State<Arc<Admin>>) -> (StatusCode, &'static str) {
    if admin.running.get().is_some() { (StatusCode::OK, "ready\n") } else { NOT_READY }
}

async fn scrape(State(admin): State<Arc<Admin>>) -> Response {
    admin.running.get().inspect(|running| running.survey_wanted.notify_one());
    let text = render_blocking(move || metrics::render(&admin.recorder, admin.running.get().map(Arc::as_ref))).await;
    text.map(|text| ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)).into_response()
}

async fn page(State(admin): State<Arc<Admin>>, uri: Uri) -> Response {
    let Some(running) = admin.running.get() else { return ([(header::REFRESH, "2")], NOT_READY).into_response() };
    running.survey_wanted.notify_one();
    let page = page::Page::gather(running, page::Query::parse(uri.query().unwrap_or_default())).await;
    let html = render_blocking(move || page.render().into_string()).await;
    let headers = [(header::CONTENT_SECURITY_POLICY, page::POLICY.as_str()), (header::CACHE_CONTROL, "no-store")];
    html.map(|html| (headers, Html(html))).into_response()
}

/// Renders on a thread of its own, since the text of a thousand collections would hold up the clients.
async fn render_blocking(render: impl FnOnce() -> String + Send + 'static) -> Result<String, StatusCode> {
    tokio::task::spawn_blocking(render).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}
