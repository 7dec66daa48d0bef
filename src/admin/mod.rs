//! The metrics port: `/metrics`, `/live`, `/ready` and the status page at `/`.

mod metrics;
mod page;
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

use self::{metrics::Recorder, status::Sizes, survey::Survey};
use crate::roller::Roller;

/// The page is one document with no script, whatever the names in it.
const PAGE_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'";
const NOT_READY: (StatusCode, &str) = (StatusCode::SERVICE_UNAVAILABLE, "waiting for the database\n");

pub struct Admin {
    recorder: Arc<Recorder>,
    sizes: Sizes,
    survey: Survey,
    /// Set once the catalog has been read.
    roller: OnceLock<Arc<Roller>>,
}

impl Admin {
    /// Installs the process's metrics recorder.
    pub fn install() -> Result<Arc<Self>> {
        let (sizes, survey, roller) = Default::default();
        Ok(Arc::new(Admin { recorder: metrics::install()?, sizes, survey, roller }))
    }

    pub fn set_ready(self: &Arc<Self>, roller: Arc<Roller>) {
        let (admin, catalog) = (self.clone(), roller.catalog.clone());
        if self.roller.set(roller).is_ok() {
            tokio::spawn(async move { admin.survey.run(&catalog, &admin.sizes).await });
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
    if admin.roller.get().is_some() { (StatusCode::OK, "ready\n") } else { NOT_READY }
}

async fn scrape(State(admin): State<Arc<Admin>>) -> Response {
    let findings = admin.survey.latest();
    let text =
        render_blocking(move || metrics::render(&admin.recorder, admin.roller.get().map(Arc::as_ref), &findings)).await;
    text.map(|text| ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)).into_response()
}

async fn page(State(admin): State<Arc<Admin>>, uri: Uri) -> Response {
    let Some(roller) = admin.roller.get() else { return NOT_READY.into_response() };
    let mut query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let search = query.find(|(name, _)| name == "q").map(|(_, search)| search.into_owned()).unwrap_or_default();
    let page = page::Page::gather(roller, &admin.sizes, search).await;
    let html = render_blocking(move || page.render(&admin.sizes).into_string()).await;
    let headers = [(header::CONTENT_SECURITY_POLICY, PAGE_POLICY), (header::CACHE_CONTROL, "no-store")];
    html.map(|html| (headers, Html(html))).into_response()
}

/// Renders on a thread of its own, since the text of a thousand collections would hold up the clients.
async fn render_blocking(render: impl FnOnce() -> String + Send + 'static) -> Result<String, StatusCode> {
    tokio::task::spawn_blocking(render).await.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
}
