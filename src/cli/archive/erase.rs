//! `mongoroll archive erase`.

use std::sync::Arc;

use anyhow::Result;

use super::progress::Bar;
use crate::{
    archive::{Erasure, Matches, Outcome, Store},
    catalog::Catalog,
    cli::{connect::once_leased, operate::Consent, output::counted, values::filter},
    model::Namespace,
    value::DocBuf,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// The db.collection that was archived
    pub namespace: Namespace,
    /// The documents to erase, as a query in Extended JSON: '{"email": "ann@example.com"}'
    #[arg(long, value_name = "JSON", value_parser = filter)]
    filter: DocBuf,
    #[command(flatten)]
    consent: Consent,
}

fn in_words(Matches { archived, changes, expired }: Matches) -> String {
    let (archived, changes) = (counted(archived, "archived document"), counted(changes, "line"));
    format!("{archived}, {changes} of change files and {} in the database", counted(expired, "expired document"))
}

pub async fn run(store: &Store, catalog: &Arc<Catalog>, arguments: Arguments) -> Result<()> {
    let (Arguments { namespace, filter, consent }, bar) = (arguments, Bar::new());
    let erasure = Erasure::new(catalog, store, &namespace, filter.as_doc(), &bar);
    let agree = async |found| {
        println!("Found {}.", in_words(found));
        consent.ask("They will be erased for good").await
    };
    let work = async {
        let Outcome { erased, live } = erasure.run(agree).await?;
        if erased == Matches::default() {
            println!("Nothing was erased: no document in {} matches, and no expired one in the database.", store.url);
        } else {
            println!("Erased {}.", in_words(erased));
        }
        if live > 0 {
            println!(
                "The filter also matches {} in {namespace}, which will be archived on expiry. To erase those too, \
                 delete them with deleteMany and run this again.",
                counted(live, "live document")
            );
        }
        if store.url.starts_with("s3:") {
            println!("A bucket with versioning keeps the earlier objects until their noncurrent versions are deleted.");
        }
        Ok(())
    };
    once_leased(catalog, work).await
}
