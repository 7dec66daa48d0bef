//! `mongoroll period`.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::Consent;
use crate::{
    cli::{
        output::{self, counted},
        values::time,
    },
    model::{Layout, Namespace},
    plan::{operator::droppable, rules::Action},
    roller::{
        Roller,
        operator::{self, attach::Attachment},
        rules,
    },
    value::{Millis, ValueBuf, instant},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Show a collection's periods, oldest first
    List {
        /// db.collection
        namespace: Namespace,
    },
    /// Close the open period and start another; under placement = "time", make a period ahead
    Add {
        /// db.collection
        namespace: Namespace,
        /// A time in the period, such as 2027-03-01; only under placement = "time"
        #[arg(long, value_parser = time)]
        at: Option<Millis>,
        /// The period's value of `split_by`
        #[arg(long)]
        value: Option<String>,
    },
    /// Turn existing collections of the same database into periods
    Attach {
        /// db.collection
        namespace: Namespace,
        /// The collections to attach, without their database
        #[arg(required = true)]
        collections: Vec<String>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Drop a period with all its documents
    Drop {
        /// db.collection
        namespace: Namespace,
        /// Its name, as `mongoroll period list` shows it
        period: String,
        #[command(flatten)]
        consent: Consent,
    },
}

async fn list(roller: &Roller, namespace: &Namespace) -> Result<()> {
    let mut rows = Vec::new();
    for period in roller.rolling(namespace)?.periods.iter() {
        let documents = roller.collections(namespace).estimate(&period.name).await?;
        let [from, until] = period.slot.map_or_else(Default::default, |slot| [slot.start, slot.end].map(instant));
        let state = format!("{:?}", period.state()).to_lowercase();
        rows.push([period.name.clone(), state, documents.to_string(), from, until]);
    }
    let columns = [("period", false), ("state", false), ("documents", true), ("from", false), ("until", false)];
    output::print(&(output::table(columns, rows) + "\n")).map(drop)
}

/// The layout of `namespace`, which starts to roll now if the config says so and it has no data.
async fn started(roller: &Roller, namespace: &Namespace) -> Result<Arc<Layout>> {
    if roller.catalog.layout(namespace).is_none() {
        let proposal = rules::propose(roller, namespace.clone(), false).await?;
        let proposal = proposal.with_context(|| format!("no rule of the config covers {namespace}"))?;
        ensure!(!proposal.needs_apply(), "{namespace} has data; run `mongoroll apply` first");
        ensure!(!matches!(proposal.action, Action::Refuse(_)), "{proposal}");
        rules::start(roller, namespace).await?;
    }
    roller.rolling(namespace)
}

pub async fn run(roller: &Roller, command: Command) -> Result<()> {
    match command {
        Command::List { namespace } => list(roller, &namespace).await?,
        Command::Add { namespace, at, value } => {
            let rule = &started(roller, &namespace).await?.rule;
            let is_by_time = !rule.closes_periods();
            ensure!(at.is_none() || is_by_time, "--at needs `placement = \"time\"`; otherwise a period starts now");
            let part = |value: String| {
                Some(rule.split_by.as_ref()?.part_of(ValueBuf::new(value).as_value())).filter(|part| *part > 0)
            };
            let part = value.map_or(Some(0), part).context("--value must be one of the values of `split_by`")?;
            let time = at.unwrap_or_else(|| roller.catalog.upstream.now());
            println!("{namespace}: added {}", operator::add_period(roller, &namespace, time, part).await?);
        }
        Command::Attach { namespace, collections, consent } => {
            let layout = started(roller, &namespace).await?;
            let mut attachments = Vec::new();
            for name in &collections {
                let found = Attachment::measure(roller, &layout, name).await?;
                let [from, until] = [found.slot.start, found.slot.end].map(instant);
                println!(
                    "{name}: from {from} until {until}; {} will expire at once",
                    counted(found.expiring, "document")
                );
                attachments.push(found);
            }
            let effect =
                format!("These collections will get the indexes of {namespace}, and be dropped when they have expired");
            consent.ask(&effect).await?;
            for attachment in &attachments {
                attachment.attach(roller, &namespace).await?;
                println!("{namespace}: attached {}", attachment.name);
            }
        }
        Command::Drop { namespace, period, consent } => {
            droppable(&*roller.rolling(&namespace)?, &period)?;
            let documents = roller.collections(&namespace).estimate(&period).await?;
            let fate = super::fate_in(roller, Some(&namespace))?;
            let documents = counted(documents, "document");
            consent
                .ask(&format!("{period} will be dropped, and its {documents}, expired or not, will be {fate}"))
                .await?;
            operator::drop_period(roller, &namespace, &period).await?;
            println!("{namespace}: dropped {period}");
        }
    }
    Ok(())
}
