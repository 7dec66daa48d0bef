//! The subcommands that change a rolling collection, or let its expiry go on, by hand.

mod consent;
mod export;
mod period;
mod unroll;

use anyhow::{Result, bail};

pub use self::consent::{Consent, fate};
use super::{
    connect::once_leased,
    output::{counted, tame},
};
use crate::{
    model::Namespace,
    plan::rules::Action,
    roller::{
        Roller,
        operator::{self, repair},
        rules,
    },
    upstream::ClockDoubt,
    value::instant,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List, add, attach or drop periods
    #[command(subcommand)]
    Period(period::Command),
    /// Stop deleting expired documents, on every proxy. They stay hidden
    Pause {
        /// db.collection; by default all, and those that start to roll later
        namespace: Option<Namespace>,
    },
    /// Go on deleting expired documents after a pause
    Resume {
        /// db.collection; by default all
        namespace: Option<Namespace>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Write what has expired but is still on disk to a file that mongorestore reads
    Export(export::Arguments),
    /// Make the catalog match the database, as after a restore, and report duplicates
    Repair {
        /// db.collection; by default all
        namespace: Option<Namespace>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Turn a rolling collection back into a plain one with a TTL index
    Unroll(unroll::Arguments),
}

/// The one that is named, which must roll, or else all.
fn chosen(roller: &Roller, namespace: Option<&Namespace>) -> Result<Vec<Namespace>> {
    let mut all = match namespace {
        Some(namespace) => vec![roller.rolling(namespace)?.namespace.clone()],
        None => roller.catalog.snapshot().layouts().map(|layout| layout.namespace.clone()).collect(),
    };
    all.sort();
    Ok(all)
}

/// What becomes of the expired documents of the [`chosen`] collections.
fn fate_in(roller: &Roller, namespace: Option<&Namespace>) -> Result<&'static str> {
    let layouts = chosen(roller, namespace)?.iter().map(|name| roller.rolling(name)).collect::<Result<Vec<_>>>()?;
    Ok(fate(layouts.iter().map(|layout| &layout.rule)))
}

async fn set_paused(roller: &Roller, namespace: Option<Namespace>, paused: bool) -> Result<()> {
    if namespace.is_none() {
        roller.catalog.pause_all(paused).await?;
    }
    let namespaces = chosen(roller, namespace.as_ref())?;
    operator::set_paused(roller, &namespaces, paused).await?;
    let state = if paused { "is paused until you run `mongoroll resume`" } else { "goes on" };
    namespaces.iter().for_each(|namespace| println!("{namespace}: expiry {state}."));
    if namespace.is_none() {
        println!("For any collection that starts to roll later, expiry {state}.");
    }
    Ok(())
}

async fn repair(roller: &Roller, namespace: Option<Namespace>, consent: Consent) -> Result<()> {
    for proposal in rules::proposals(roller, false).await? {
        if proposal.action == Action::Recover && namespace.as_ref().is_none_or(|only| *only == proposal.namespace) {
            rules::apply(roller, &proposal).await?;
        }
    }
    let namespaces = chosen(roller, namespace.as_ref())?;
    if namespaces.is_empty() {
        println!("No collection rolls, so there is nothing to repair.");
        return Ok(());
    }
    for namespace in &namespaces {
        let findings = repair::examine(roller, namespace).await?;
        let layout = roller.rolling(namespace)?;
        let state = layout.mismatch.as_deref().unwrap_or("the catalog matches the database");
        println!(
            "{namespace}: {state}. It has {}, and keeps {}.",
            counted(layout.periods.len(), "period"),
            layout.rule
        );
        findings.iter().for_each(|line| println!("  {}", tame(line)));
    }
    let fate = fate_in(roller, namespace.as_ref())?;
    consent
        .ask(&format!("Any missing period will be taken out of the catalog. Expired documents will be {fate}"))
        .await?;
    for namespace in &namespaces {
        repair::accept(roller, namespace).await?;
        println!("{namespace}: repaired");
    }
    Ok(())
}

pub async fn run(roller: &Roller, command: Command) -> Result<()> {
    // These only read, and so work while the database takes no writes.
    let only_reads = matches!(command, Command::Export(_) | Command::Period(period::Command::List { .. }));
    let work = async {
        match command {
            Command::Period(command) => period::run(roller, command).await,
            Command::Pause { namespace } => set_paused(roller, namespace, true).await,
            Command::Resume { namespace, consent } => {
                let fate = fate_in(roller, namespace.as_ref())?;
                consent.ask(&format!("Documents that have expired during the pause will be {fate}")).await?;
                set_paused(roller, namespace, false).await
            }
            Command::Export(arguments) => export::run(roller, arguments).await,
            Command::Repair { namespace, consent } => repair(roller, namespace, consent).await,
            Command::Unroll(arguments) => unroll::run(roller, arguments).await,
        }
    };
    if only_reads { work.await } else { once_leased(&roller.catalog, work).await }
}

pub async fn accept_clock(roller: &Roller, consent: Consent) -> Result<()> {
    let catalog = &roller.catalog;
    let jump = match catalog.upstream.clock_doubt() {
        Some(ClockDoubt::Jumped(jump)) => jump,
        Some(doubt) => bail!("there is no jump of the clock to accept, but {doubt}"),
        None => bail!("no proxy has recorded a jump of the database's clock, so there is nothing to accept"),
    };
    let shown = instant(catalog.upstream.moment().shown);
    let fate = fate_in(roller, None)?;
    consent
        .ask(&format!("The database's clock shows {shown}. Documents that have expired by then will be {fate}"))
        .await?;
    catalog.accept_jump(jump).await?;
    println!("The proxies now go by the database's clock, which shows {shown}.");
    Ok(())
}
