//! The status page. It is rendered here, loads nothing else, and `maud` escapes every name in it.

mod card;
mod panels;
mod query;
mod timeline;

use std::{
    collections::HashSet,
    sync::{Arc, LazyLock},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use maud::{DOCTYPE, Markup, PreEscaped, html};
use sha2::{Digest, Sha256};
use tokio::time::{Instant, timeout_at};

pub use self::query::Query;
use super::{
    running::Running,
    status::{Collection, Notice, Overview, Pace, Time, units},
};
use crate::{
    model::{Layout, WaitingRule},
    plan::maintenance::Now,
};

/// One page has no more collections than this, so that a view measures few periods.
const PAGE_SIZE: usize = 20;
/// The page matters most when the database is away, so it waits no longer than this.
const DATABASE_WAIT: Duration = Duration::from_secs(2);

const SCRIPT: &str = include_str!("refresh.js");

/// Lets no script run but the page's own, whatever the names in it.
pub static POLICY: LazyLock<String> = LazyLock::new(|| {
    let hash = BASE64_STANDARD.encode(Sha256::digest(SCRIPT));
    format!(
        "default-src 'none'; script-src 'sha256-{hash}'; connect-src 'self'; style-src 'unsafe-inline'; img-src data:; \
         form-action 'self'; base-uri 'none'"
    )
});

/// The collections of one page: those whose rule waits come first, and then those that have a notice.
#[derive(Default)]
struct Selection {
    waiting: Vec<WaitingRule>,
    layouts: Vec<Arc<Layout>>,
    page: usize,
    /// How many entries match the search, on all pages.
    matching: usize,
    /// How many collections roll, and how many of any kind need attention, whatever the search.
    rolling: usize,
    troubled: usize,
}

impl Selection {
    fn new(running: &Running, overview: &Overview, query: &Query) -> Self {
        let catalog = &running.roller.catalog;
        let (clock, mut waiting) = (catalog.clock(), overview.waiting(&running.roller, &[]));
        let mut layouts: Vec<_> = catalog.snapshot().layouts().cloned().collect();
        let has_notice = |layout: &&Arc<Layout>| {
            Collection::new(layout, &clock, &running.sizes, overview).notices().next().is_some()
        };
        let mut troubled: HashSet<_> =
            layouts.iter().filter(has_notice).map(|layout| layout.namespace.clone()).collect();
        troubled.extend(waiting.iter().map(|waiting| waiting.namespace.clone()));
        let rolling = layouts.len();

        waiting.retain(|waiting| query.matches(waiting.namespace.as_str()));
        layouts.retain(|layout| query.matches(layout.namespace.as_str()));
        layouts.sort_by_cached_key(|layout| (!troubled.contains(&layout.namespace), layout.namespace.clone()));
        let matching = waiting.len() + layouts.len();
        let page = query.page.min(matching.div_ceil(PAGE_SIZE)).max(1);
        let skipped = (page - 1) * PAGE_SIZE;
        let layouts = layouts.into_iter().skip(skipped.saturating_sub(waiting.len()));
        let waiting: Vec<_> = waiting.into_iter().skip(skipped).take(PAGE_SIZE).collect();
        let layouts = layouts.take(PAGE_SIZE - waiting.len()).collect();
        Selection { waiting, layouts, page, matching, rolling, troubled: troubled.len() }
    }
}

pub struct Page {
    running: Arc<Running>,
    query: Query,
    overview: Arc<Overview>,
    has_database: bool,
    shown: Selection,
}

impl Page {
    /// Picks the collections that `query` asks for, and measures them.
    pub async fn gather(running: &Arc<Running>, query: Query) -> Self {
        let (catalog, deadline) = (&running.roller.catalog, Instant::now() + DATABASE_WAIT);
        let read = timeout_at(deadline, Overview::read(&running.roller)).await.ok().and_then(Result::ok);
        let has_database = read.is_some();
        let overview = Arc::new(read.map_or_else(|| running.last_overview(), |read| running.with_own_report(read)));
        // Sorting many collections would hold up the clients, so it gets a thread of its own.
        let inputs = (running.clone(), overview.clone(), query.clone());
        let select = tokio::task::spawn_blocking(move || Selection::new(&inputs.0, &inputs.1, &inputs.2));
        let shown = select.await.unwrap_or_default();
        if has_database {
            // What is not measured in time shows with its age, and is measured at the next refresh.
            let sizes = running.sizes.refresh(&catalog.upstream, &shown.layouts, Pace::Viewed);
            let expiring = running.expiring.refresh(catalog, &shown.waiting);
            timeout_at(deadline, futures_util::future::join(sizes, expiring)).await.ok();
        }
        Page { running: running.clone(), query, overview, has_database, shown }
    }

    pub fn render(&self) -> Markup {
        let (running, clock) = (&self.running, self.running.roller.catalog.clock());
        let collection = |layout| Collection::new(layout, &clock, &running.sizes, &self.overview);
        let collections: Vec<_> = self.shown.layouts.iter().map(|layout| collection(layout)).collect();
        let notices = self.notices(&clock);
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    link rel="icon" href="data:,";
                    title { "mongoroll on " (running.host) }
                    style { (PreEscaped(include_str!("style.css"))) }
                    noscript { meta http-equiv="refresh" content="15"; }
                }
                body {
                    (self.header())
                    p #stale.notice.grave role="alert" hidden {}
                    main {
                        (self.summary(&collections, &notices, Time(clock.now)))
                        @for notice in &notices { (card::notice(notice)) }
                        @for waiting in &self.shown.waiting { (card::waiting(&running.expiring.describe(waiting))) }
                        @for collection in &collections { (card::card(collection, clock.now, collections.len() == 1)) }
                        (self.footer(!collections.is_empty()))
                        div #panels {
                            (panels::rules(&self.overview.rules()))
                            (panels::proxies(&self.overview.proxies, running.roller.catalog.id, clock.now))
                        }
                    }
                    script { (PreEscaped(SCRIPT)) }
                }
            }
        }
    }

    fn header(&self) -> Markup {
        html! {
            header {
                h1 { a href="." { "mongoroll" } }
                span.quiet { (env!("CARGO_PKG_VERSION")) " on " (self.running.host) " · " a href="metrics" { "metrics" } }
                form role="search" {
                    input type="search" name="q" value=(self.query.search) placeholder="Find a collection"
                        aria-label="Find a collection" autocomplete="off" autocapitalize="off" spellcheck="false";
                }
            }
        }
    }

    fn summary(&self, collections: &[Collection], notices: &[Notice], now: Time) -> Markup {
        // Measuring may just have found what the selection did not know.
        let seen = collections.iter().filter(|collection| collection.notices().next().is_some()).count();
        let is_halted = notices.iter().any(|notice| notice.halts_drops);
        let (class, verdict) = match (self.shown.troubled.max(seen), self.shown.rolling) {
            _ if is_halted => ("grave", "This proxy cannot roll or drop".into()),
            (0, 0) => ("idle", "No collection rolls yet".into()),
            (0, 1) => ("well", "1 collection rolls as its rule says".into()),
            (0, all) => ("well", format!("{} collections roll as their rules say", units::count(all as i64))),
            (1, _) => ("troubled", "1 collection needs attention".into()),
            (troubled, _) => ("troubled", format!("{} collections need attention", units::count(troubled as i64))),
        };
        html! {
            div #summary {
                div {
                    p.verdict.(class) { (verdict) }
                    p.quiet { "Updated " time #updated { (now) " UTC" } }
                }
                p.connect { span.quiet { "Connect with" } code { (self.running.connection_string) } }
            }
        }
    }

    fn notices(&self, clock: &Now) -> Vec<Notice> {
        let catalog = &self.running.roller.catalog;
        let away = "The database does not answer. This is what the proxy last knew.";
        let no_lease = "This proxy has no lease, so it neither rolls nor drops. See that the database takes writes, and \
                        that the proxy's user may write to the catalog. Its log has the error.";
        let own = [(!self.has_database, "no_database", away), (catalog.term().is_none(), "no_lease", no_lease)];
        let own = own.into_iter().filter(|(applies, ..)| *applies);
        let own = own.map(|(_, cause, text)| Notice::new(cause, text.into()).halting());
        own.chain(self.overview.notices(catalog.snapshot().format(), clock)).collect()
    }

    /// The chart's legend, and the way to the collections that are not shown.
    fn footer(&self, has_charts: bool) -> Markup {
        let Selection { page, matching, .. } = self.shown;
        let (first, last) = (page.saturating_sub(1) * PAGE_SIZE + 1, (page * PAGE_SIZE).min(matching));
        html! {
            div #footer {
                @if has_charts { (card::legend()) }
                @if matching > PAGE_SIZE {
                    nav aria-label="Pages" {
                        @if page > 1 { a rel="prev" href=(self.query.link_to(page - 1)) { "Previous" } }
                        span.quiet { (first) " to " (last) " of " (matching) }
                        @if last < matching { a rel="next" href=(self.query.link_to(page + 1)) { "Next" } }
                    }
                } @else if matching == 0 && self.query.search.trim().is_empty() {
                    p.empty { "A collection that has a rule starts to roll with its first write." }
                } @else if matching == 0 {
                    p.empty { "No collection matches the search. " a href="." { "Show all" } }
                }
            }
        }
    }
}
