//! `mongoroll repair`.

use anyhow::Result;

use super::{Consent, chosen};
use crate::{
    cli::output::tame,
    model::Namespace,
    roller::{Action, MOST_DUPLICATES, Roller},
};

pub async fn run(roller: &Roller, namespace: Option<Namespace>, consent: Consent) -> Result<()> {
    for proposal in roller.proposals(false).await? {
        if matches!(proposal.action, Action::Recover)
            && namespace.as_ref().is_none_or(|only| *only == proposal.namespace)
        {
            roller.apply(&proposal).await?;
        }
    }
    let namespaces = chosen(roller, namespace.as_ref())?;
    for namespace in &namespaces {
        let findings = roller.examine(namespace).await?;
        let layout = roller.rolling(namespace)?;
        let state = findings.mismatch.as_deref().unwrap_or("the catalog matches the database");
        println!("{namespace}: {state}. It has {} periods, and keeps {}.", layout.periods.len(), layout.rule);
        findings.missing.iter().for_each(|name| println!("  missing: {name}"));
        findings
            .namesakes
            .iter()
            .for_each(|name| println!("  not attached: {name}; `mongoroll period attach` would make it a period"));
        findings.duplicates.iter().for_each(|duplicate| println!("  duplicate: {}", tame(duplicate)));
        match findings.duplicates.len() {
            0 => {}
            MOST_DUPLICATES => {
                println!("  There may be more duplicates. Delete these through the proxy, and repair again.")
            }
            _ => println!("  Both holders of each key stay until you delete one."),
        }
    }
    consent.ask("Missing periods will be forgotten, and what has expired will be destroyed").await?;
    for namespace in &namespaces {
        roller.repair(namespace).await?;
        println!("{namespace}: repaired");
    }
    Ok(())
}
