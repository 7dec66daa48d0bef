//! `mongoroll archive erase`.

use std::sync::Arc;

use anyhow::Result;

use super::progress::Bar;
use crate::{
    archive::{Erasure, Matches, Store},
    catalog::Catalog,
    cli::{connect::once_leased, operate::Consent, values::filter},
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
    format!(
        "{archived} archived documents, {changes} lines of change files and {expired} expired documents in the database"
    )
}

pub async fn run(store: &Store, catalog: &Arc<Catalog>, arguments: Arguments) -> Result<()> {
    let (Arguments { namespace, filter, consent }, bar) = (arguments, Bar::new());
    let erasure = Erasure::new(catalog, store, &namespace, filter.as_doc(), &bar);
    let agree = async |found| {
        println!("Found {}.", in_words(found));
        consent.ask("They will be erased for good").await
    };
    let work = async {
        match erasure.run(agree).await? {
            erased if erased == Matches::default() => {
                println!("Nothing that has expired or is in {} matches.", store.url)
            }
            erased => println!("Erased {}.", in_words(erased)),
        }
        match erasure.live_matches().await? {
            0 => {}
            live => println!(
                "{live} documents that match have not expired. They stay in {namespace}, and will be archived. To \
                 erase them too, delete them with deleteMany and run this again."
            ),
        }
        if store.url.starts_with("s3:") {
            println!("A bucket with versioning keeps the earlier objects until their noncurrent versions are deleted.");
        }
        Ok(())
    };
    once_leased(catalog, work).await
}
