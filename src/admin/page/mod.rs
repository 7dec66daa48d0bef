//! The status page. It is rendered here, loads nothing, and `maud` escapes every name in it.

mod card;
mod timeline;

use std::{collections::HashMap, sync::Arc, time::Duration};

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::status::{self, Collection, Proxy, Sizes, Time};
use crate::{
    model::{Layout, Namespace},
    roller::Roller,
    value::Millis,
};

/// More collections than this are reached by searching, so that one view measures few periods.
const SHOWN: usize = 20;
/// The page matters most when the database is away, so it waits no longer than this.
const DATABASE_WAIT: Duration = Duration::from_secs(2);

pub struct Page {
    roller: Arc<Roller>,
    search: String,
    /// How many collections there are, and how many of them match the search.
    total: usize,
    matching: usize,
    shown: Vec<Arc<Layout>>,
    /// None if the database did not answer.
    proxies: Option<Vec<Proxy>>,
    conflicts: HashMap<Namespace, Vec<String>>,
}

impl Page {
    /// Picks the collections whose name contains `search`, those with a notice first, and measures them.
    pub async fn gather(roller: &Arc<Roller>, sizes: &Sizes, search: String) -> Self {
        let (catalog, snapshot) = (&roller.catalog, roller.catalog.snapshot());
        let matches = |layout: &&Arc<Layout>| layout.namespace.as_str().contains(&search);
        let mut shown: Vec<_> = snapshot.layouts().filter(matches).cloned().collect();
        let (total, matching, clock) = (snapshot.layouts().count(), shown.len(), catalog.clock());
        // Sorting many collections would hold up the clients, so it gets a thread of its own.
        let pick = move || {
            shown.sort_by_cached_key(|layout| {
                (Collection::unmeasured(layout, &clock).notices().is_empty(), layout.namespace.clone())
            });
            shown.truncate(SHOWN);
            shown
        };
        let shown = tokio::task::spawn_blocking(pick).await.unwrap_or_default();
        let (mut proxies, mut conflicts) = (None, HashMap::new());
        let ask = async {
            proxies = Some(status::live_proxies(catalog).await?);
            conflicts = roller.rules.notices().await?;
            sizes.refresh(&catalog.upstream, &shown, usize::MAX).await
        };
        tokio::time::timeout(DATABASE_WAIT, ask).await.ok();
        Page { roller: roller.clone(), search, total, matching, shown, proxies, conflicts }
    }

    pub fn render(&self, sizes: &Sizes) -> Markup {
        let clock = self.roller.catalog.clock();
        let now = clock.now;
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    link rel="icon" href="data:,";
                    title { "mongoroll" }
                    style { (PreEscaped(include_str!("style.css"))) }
                }
                body {
                    (self.header(now))
                    main {
                        @for notice in self.notices() { (card::notice(&notice)) }
                        @if !self.shown.is_empty() { (card::legend()) }
                        @for layout in &self.shown {
                            (card::card(&Collection::new(layout, &clock, sizes, &self.conflicts), now, self.shown.len() == 1))
                        }
                        @if self.total == 0 {
                            p.empty { "No collection rolls yet. One that has a rule starts with its first write." }
                        } @else if self.shown.len() < self.total {
                            p.empty { "Showing " (self.shown.len()) " of " (self.matching) " matching collections." }
                        }
                        @if let Some(proxies) = &self.proxies { (self.proxies(proxies, now)) }
                    }
                }
            }
        }
    }

    fn header(&self, now: Millis) -> Markup {
        html! {
            header {
                h1 { "mongoroll" }
                span.quiet { (env!("CARGO_PKG_VERSION")) " · " (Time(now)) " UTC · " a href="metrics" { "metrics" } }
                form role="search" {
                    input type="search" name="q" value=(self.search) placeholder="Find a collection"
                        aria-label="Find a collection";
                }
            }
        }
    }

    fn notices(&self) -> Vec<String> {
        let (catalog, waiting) = (&self.roller.catalog, self.roller.rules.waiting());
        let notices = [
            self.proxies.is_none().then(|| "The database does not answer. This is what the proxy last knew.".into()),
            catalog.term().is_none().then(|| "This proxy has no lease, so it neither rolls nor drops.".into()),
            (waiting > 0).then(|| format!("Changes that wait for `mongoroll apply`: {waiting}.")),
            status::format_notice(catalog.snapshot().format()),
        ];
        notices.into_iter().flatten().collect()
    }

    fn proxies(&self, proxies: &[Proxy], now: Millis) -> Markup {
        let own = self.roller.catalog.id.to_hex();
        html! {
            section.proxies {
                h2 { "Live proxies: " (proxies.len()) }
                ul {
                    @for proxy in proxies {
                        li {
                            code { (proxy.id) }
                            @if proxy.id == own { " " strong { "this one" } }
                            br;
                            span.quiet {
                                "started " (proxy.started.relative_to(now))
                                ", lease renewed " (proxy.renewed.relative_to(now))
                            }
                        }
                    }
                }
            }
        }
    }
}
