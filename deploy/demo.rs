//! The application of `deploy/demo`. It uses one collection through the stock driver, and looks
//! behind the proxy on a second connection to show what is really stored.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use mongodb::bson::{DateTime, Document, doc};
use mongodb::{Client, Collection, Database};

const EVENTS_PER_SECOND: u32 = 10;
const DROPS_TO_SHOW: usize = 3;
const MOST_SECONDS: u32 = 40;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [proxy, mongod] = &arguments[..] else {
        bail!("usage: demo PROXY_URI MONGOD_URI");
    };
    let application = Client::with_uri_str(proxy).await?.database("demo");
    let storage = Client::with_uri_str(mongod).await?.database("demo");
    let events = application.collection("events");

    println!("Inserting {EVENTS_PER_SECOND} events a second into demo.events.\n");
    println!("Written  Visible  Oldest  Behind the proxy");
    let mut pace = tokio::time::interval(Duration::from_secs(1) / EVENTS_PER_SECOND);
    let (mut known, mut dropped) = (BTreeSet::new(), 0);
    for second in 1..=MOST_SECONDS {
        for _ in 0..EVENTS_PER_SECOND {
            pace.tick().await;
            events.insert_one(doc! { "ts": DateTime::now(), "second": second }).await?;
        }
        let written = second * EVENTS_PER_SECOND;
        let visible = events.count_documents(doc! {}).await?;
        let oldest = oldest_age(&events).await?.as_secs_f64();

        let periods = periods(&storage).await?;
        let made = periods.difference(&known).map(|name| format!("  made {name}"));
        let gone = known.difference(&periods).map(|name| format!("  dropped {name}"));
        let changes: String = made.chain(gone).collect();
        println!("{written:7}  {visible:7}  {oldest:4.1} s{changes}");
        dropped += known.difference(&periods).count();
        known = periods;

        if dropped >= DROPS_TO_SHOW {
            let names = application.list_collection_names().await?;
            println!("\nThe application only ever saw {names:?}.");
            return Ok(());
        }
    }
    bail!("only {dropped} periods were dropped in {MOST_SECONDS} seconds")
}

async fn oldest_age(events: &Collection<Document>) -> Result<Duration> {
    let oldest = events.find_one(doc! {}).sort(doc! { "ts": 1 }).await?;
    let time = *oldest.context("no event is visible")?.get_datetime("ts")?;
    Ok(DateTime::now().saturating_duration_since(time))
}

async fn periods(storage: &Database) -> Result<BTreeSet<String>> {
    let names = storage.list_collection_names().await?;
    Ok(names.into_iter().filter(|name| name.starts_with("events_p")).collect())
}
