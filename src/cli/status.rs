//! `mongoroll status`.

use anyhow::Result;
use comfy_table::{Table, presets::NOTHING};
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    catalog::Catalog,
    doc,
    route::{Layout, Namespace, Rule, State},
    value::Millis,
};

#[derive(Serialize)]
struct Status<'a> {
    proxies: usize,
    collections: Vec<Collection<'a>>,
}

#[derive(Serialize)]
struct Collection<'a> {
    namespace: &'a Namespace,
    #[serde(flatten)]
    rule: &'a Rule,
    periods: Vec<Period<'a>>,
}

#[derive(Serialize)]
struct Period<'a> {
    name: &'a str,
    state: State,
    /// On disk, expired ones included.
    documents: i64,
    earliest: Option<String>,
    latest: Option<String>,
}

fn instant(time: Millis) -> String {
    Timestamp::from_millisecond(time).map_or_else(|_| format!("{time} ms"), |time| format!("{time:.0}"))
}

async fn describe<'a>(catalog: &Catalog, layout: &'a Layout) -> Result<Collection<'a>> {
    let mut periods = Vec::new();
    for period in &layout.periods {
        let counted = catalog.upstream.run(layout.namespace.db(), doc! { "count": &period.name }).await?;
        let times = period.zone.as_ref().and_then(|zone| zone.times).filter(|_| period.loose_since.is_none());
        periods.push(Period {
            name: &period.name,
            state: period.state,
            documents: counted.as_doc().int("n").unwrap_or(0),
            earliest: times.map(|times| instant(times.earliest)),
            latest: times.map(|times| instant(times.latest)),
        });
    }
    Ok(Collection { namespace: &layout.namespace, rule: &layout.rule, periods })
}

pub async fn status(catalog: &Catalog, json: bool) -> Result<()> {
    let snapshot = catalog.snapshot();
    let mut status = Status { proxies: catalog.live_proxies().await?.len(), collections: Vec::new() };
    for layout in snapshot.layouts() {
        status.collections.push(describe(catalog, layout).await?);
    }
    status.collections.sort_by_key(|collection| collection.namespace);
    if json {
        println!("{}", serde_json::to_string_pretty(&status)?);
        return Ok(());
    }
    for Collection { namespace, rule, periods } in &status.collections {
        let mut table = Table::new();
        table.load_style(NOTHING).set_header(["period", "state", "documents", "earliest", "latest"]);
        for period in periods {
            let [earliest, latest] = [&period.earliest, &period.latest].map(|time| time.clone().unwrap_or_default());
            table.add_row([
                period.name.to_owned(),
                format!("{:?}", period.state).to_lowercase(),
                period.documents.to_string(),
                earliest,
                latest,
            ]);
        }
        println!(
            "{namespace} keeps {} by {} in periods of {}\n{}\n",
            rule.retention,
            rule.time_field,
            rule.period,
            table.trim_fmt()
        );
    }
    println!("Rolling collections: {}. Live proxies: {}.", status.collections.len(), status.proxies);
    Ok(())
}
